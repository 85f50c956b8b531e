"""A node that goes along one axis in order, and carries a state from each position to the next."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import TypeAlias

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import Block, HostArray, Shape
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sources import Node, Spans
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.grid import Region

Stepper: TypeAlias = Callable[[int, Block], Block]
"""Holds the state of some lines. It takes a position and the next rows, with a column for each line.

It casts the rows to the node's dtype, so that one copy serves for that and for its own needs.
"""


@dataclass(frozen=True, eq=False)
class Carried(Node):
    """A step whose value at each position depends on its view's values up to there, along one axis.

    A *line* is all that lies along that axis at one place on the others. Each has its own state.
    """

    view: ArrayView
    axis: int
    partition: Partition

    @property
    @abstractmethod
    def lead(self) -> int:
        """How many earlier positions a value can depend on."""

    @property
    @abstractmethod
    def line_bytes(self) -> int:
        """The size of one line's state."""

    @abstractmethod
    def stepper(self, lines: int, backend: Backend) -> Stepper: ...

    @property
    def inputs(self) -> tuple[ArrayView, ...]:
        return (self.view,)

    @cached_property
    def leads(self) -> Shape:
        leads = list(self.view.leads)
        leads[self.axis] = min(leads[self.axis] + self.lead, self.shape[self.axis] - 1)
        return tuple(leads)

    def carried_bytes(self, shape: Shape) -> int:
        lines = prod(shape) // shape[self.axis]
        return lines * self.line_bytes + self.view.carried_bytes(shape)

    def chunk_edges(self, axis: int) -> HostArray:
        return self.view.chunk_edges(axis)

    def spans_behind(self, spans: Sequence[Spans]) -> list[list[Spans]]:
        """Return spans that go on from where the one before stopped if they can, and else start early."""
        along, behind = spans[self.axis], list(spans)
        earliest, reached = np.maximum(along.starts - self.lead, 0), np.roll(along.stops, 1)
        goes_on = along.resumed & (earliest <= reached) & (reached <= along.starts)
        behind[self.axis] = along._replace(starts=np.where(goes_on, reached, earliest))
        return [behind]

    def evaluate(self, box: Region, values: Sequence[HostArray], backend: Backend) -> HostArray:
        (block,), span = values, box[self.axis]
        length = block.shape[self.axis]
        result = Cursor(self, backend).advance(span.stop - length, block)
        return result[(slice(None),) * self.axis + (slice(length - len(span), None),)]


class Cursor:
    """The state of a node's lines in one box of the other axes. It takes no memory until it is used."""

    def __init__(self, node: Carried, backend: Backend) -> None:
        self._node, self._backend = node, backend
        self._stepper: Stepper | None = None

    def advance(self, position: int, block: HostArray) -> HostArray:
        """Take the view's next values, which start at this position, and return the node's."""
        node = self._node
        moved = np.moveaxis(block, node.axis, 0)
        rows = np.asarray(moved).reshape(len(moved), -1)
        self._stepper = self._stepper or node.stepper(rows.shape[1], self._backend)
        with np.errstate(all="ignore"):
            result = self._stepper(position, rows)
        return np.moveaxis(result.reshape(moved.shape), 0, node.axis)
