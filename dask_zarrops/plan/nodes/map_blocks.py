"""A function that we know nothing of, called on each of stock's blocks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.plan.boxes import relative, slices_of
from dask_zarrops.plan.grids import Partition, cell_numbers
from dask_zarrops.plan.sources import Node, Spans, digest
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.grid import Region, shape_of


class UndeclaredBlockError(Exception):
    """The function gave a block of another type, dtype or shape than its array declares.

    The plan was typed by that declaration, so only stock's graph can give stock's answer.
    """


class Argument(NamedTuple):
    view: ArrayView
    blocks: Partition
    follows: tuple[int | None, ...]
    """For each axis, the node's axis whose blocks it goes in step with; None if all are taken."""


@dataclass(frozen=True, eq=False)
class MapBlocks(Node):
    function: Callable[[Shape, Sequence[HostArray]], object]
    """Takes a block's index and, of each argument, the values that the block is made from."""
    arguments: tuple[Argument, ...]
    partition: Partition
    declared_dtype: DType
    layer: str
    """The name of stock's layer."""
    word: str

    @property
    def name(self) -> str:
        return self.word

    @cached_property
    def token(self) -> str:
        return digest(self.layer, [view.token for view in self.inputs])

    @property
    def dtype(self) -> DType:
        return self.declared_dtype

    @property
    def inputs(self) -> tuple[ArrayView, ...]:
        return tuple(argument.view for argument in self.arguments)

    def spans_behind(self, spans: Sequence[Spans]) -> list[list[Spans]]:
        lines = tuple(own.line for own in spans)

        def behind(axis: int, edges: HostArray, followed: int | None) -> Spans:
            if followed is None:
                return Spans.whole((axis, lines), int(edges[-1]))
            own, cuts = spans[followed], self.partition.edges[followed]
            firsts, lasts = cell_numbers(own.starts, cuts), cell_numbers(own.stops - 1, cuts)
            return Spans(own.line, edges[firsts], edges[lasts + 1])

        return [
            list(map(behind, range(len(follows)), blocks.edges, follows))
            for _, blocks, follows in self.arguments
        ]

    def evaluate(self, box: Region, values: Sequence[HostArray], backend: Backend) -> HostArray:
        index = next(self.partition.meeting(box))
        whole, block = self.partition.box(index), self.function(index, values)
        if type(block) is not np.ndarray or (block.dtype, block.shape) != (
            self.dtype,
            shape_of(whole),
        ):
            raise UndeclaredBlockError
        return block[slices_of(relative(box, whole))]
