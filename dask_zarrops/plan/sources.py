"""What a view selects its values from: a stored array, values in memory, or a node of the plan."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from dask.base import tokenize

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.plan.grids import Partition, edges_after_gaps
from dask_zarrops.plan.positions import Positions, is_dense
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region, shape_of, whole

if TYPE_CHECKING:
    from dask_zarrops.plan.views import ArrayView

Chunks: TypeAlias = tuple[tuple[int, ...], ...]


def digest(*parts: object) -> str:
    """Return a quick token for things whose ``repr`` tells them apart."""
    return blake2b(repr(parts).encode(), digest_size=16).hexdigest()


@dataclass(frozen=True, eq=False)
class Computed:
    """A dask array that is computed first, such as weights or the result of an earlier stage.

    Each task is handed the blocks that it needs.
    """

    token: str
    """The array's name."""
    chunks: Chunks
    dtype: DType

    @cached_property
    def partition(self) -> Partition:
        return Partition.of_blocks(self.chunks)

    @property
    def shape(self) -> Shape:
        return self.partition.shape


@dataclass(frozen=True, eq=False)
class Codes:
    """Values that are known before anything runs, as the codes of groups are: from 0, or -1 for none.

    Unlike other labels, tasks can be cut to suit those.
    """

    values: HostArray

    @cached_property
    def token(self) -> str:
        return f"codes-{tokenize(self.values)}"

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def dtype(self) -> DType:
        return self.values.dtype


class DaskBlocks(NamedTuple):
    """A dask array that is reduced a block at a time, since nothing is known of how it is made."""

    token: str
    """The array's name."""
    chunks: tuple[tuple[float, ...], ...]
    dtype: DType
    is_on_device: bool = False
    """By its meta, which may be wrong. It only decides how many blocks a task takes."""

    @property
    def shape(self) -> Shape:
        return Partition.of_blocks(self.chunks).shape


class Spans(NamedTuple):
    """Many ranges along one axis.

    Spans along each axis describe many boxes: every combination, except that axes with the same
    ``line`` go in step, as the coordinates of points do.
    """

    line: object
    starts: HostArray
    stops: HostArray
    resumes: HostArray | None = None
    """Whether each is read straight after the one before, so that a carried state is still in hand."""

    @property
    def resumed(self) -> HostArray:
        return np.zeros(self.starts.size, bool) if self.resumes is None else self.resumes

    @classmethod
    def between(cls, line: object, edges: HostArray) -> "Spans":
        return cls(line, edges[:-1], edges[1:])

    @classmethod
    def whole(cls, line: object, length: int) -> "Spans":
        return cls.between(line, np.array([0, length]))


class Node(ABC):
    """An array that is made from views by more than selections and elementwise steps.

    A view can select from a node as it does from a stored array, so a node works before and after
    any other step. It holds no graph and does no I/O.
    """

    partition: Partition
    """A box that is evaluated at once lies within one of these."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The step, as users know it."""

    @property
    @abstractmethod
    def token(self) -> str:
        """Equal for nodes that have the same values."""

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @property
    @abstractmethod
    def inputs(self) -> tuple["ArrayView", ...]: ...

    @abstractmethod
    def spans_behind(self, spans: Sequence[Spans]) -> list[list[Spans]]:
        """Return, for each input, the boxes that these boxes of the node are made from."""

    @abstractmethod
    def evaluate(self, box: Region, values: Sequence[HostArray], backend: Backend) -> HostArray:
        """Return the values in a box, given those that it ``needs``, which it must not change."""

    @property
    def shape(self) -> Shape:
        return self.partition.shape

    def needs(self, box: Region) -> list[Region]:
        """Return the box of each input that a box of the node is made from."""
        spans = [Spans.between(axis, np.array([s.start, s.stop])) for axis, s in enumerate(box)]
        return [
            tuple(range(int(along.starts[0]), int(along.stops[0])) for along in behind)
            for behind in self.spans_behind(spans)
        ]

    def chunk_edges(self, axis: int) -> HostArray:
        """Return where, along an axis, it goes over from one stored chunk to the next.

        A box of its partition may join many small chunks. By default it is taken to have one.
        """
        return self.partition.edges[axis]

    def breaks_in(self, axis: int, positions: Positions) -> HostArray:
        """Return where some positions along an axis are cut, so that no chunk between them is read."""
        if is_dense(positions):
            return np.empty(0, np.intp)
        return edges_after_gaps(positions, self.all_chunk_edges[axis], self.leads[axis])

    def edges_for(self, axis: int, positions: Positions) -> HostArray:
        """Return where some positions along an axis are cut into the boxes that are evaluated."""
        edges, breaks = self.partition.edges[axis], self.breaks_in(axis, positions)
        return np.union1d(edges, breaks) if breaks.size else edges

    @cached_property
    def all_chunk_edges(self) -> list[HostArray]:
        """The ``chunk_edges`` along every axis, worked out once."""
        return list(map(self.chunk_edges, range(len(self.shape))))

    @property
    def rounds_otherwise(self) -> bool:
        """Whether the last bits of its values may differ from those of the layer that it stands for."""
        return False

    @cached_property
    def leads(self) -> Shape:
        """Along each axis, how many earlier positions a state is carried over, here or in its inputs.

        A reader that starts in the middle has to go through that many first.
        """
        leads = [0] * len(self.shape)
        if any(any(view.leads) for view in self.inputs):
            corner = [Spans.whole(axis, 1) for axis in range(len(leads))]
            for view, behind in zip(self.inputs, self.spans_behind(corner)):
                for spans, lead in zip(behind, view.leads):
                    if isinstance(spans.line, int):
                        leads[spans.line] = max(leads[spans.line], lead)
        return tuple(leads)

    def carried_bytes(self, shape: Shape) -> int:
        """Return the size of the states that are carried through a box of this shape."""
        if not any(view.carries for view in self.inputs):
            return 0
        boxes = map(shape_of, self.needs(whole(shape)))
        return sum(view.carried_bytes(box) for view, box in zip(self.inputs, boxes))


Source: TypeAlias = StoredArray | Computed | Codes | DaskBlocks | Node
"""Each has a ``shape``, a ``dtype`` and a ``token``."""


def cuts_of(source: StoredArray | Computed | Node, axis: int) -> int | HostArray:
    """Return the length of its chunks along an axis, or the edges of its blocks."""
    if isinstance(source, StoredArray):
        return source.layout.chunk_shape[axis]
    return source.partition.edges[axis]
