"""Selection by masks that are kept as bits, where a list of their positions would be too large."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from dask.base import tokenize

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sources import Node, Spans, digest
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.grid import Region, shape_of

_STRIDE = 1 << 14
"""To find a survivor, this many positions are unpacked."""


@dataclass(frozen=True, eq=False)
class PackedMask:
    """The positions along an axis that are kept, which are called its survivors."""

    bits: HostArray
    length: int

    @property
    def survivors(self) -> int:
        return int(self._ends[-1]) if self.length else 0

    def between(self, start: int, stop: int) -> HostArray:
        """Return a part of the mask, as booleans."""
        stop = min(stop, self.length)
        unpacked = np.unpackbits(self.bits[start // 8 : -(-stop // 8)])
        return unpacked[start % 8 :][: stop - start].view(bool)

    def counts_by(self, length: int) -> HostArray:
        """Return the number of survivors in each stretch of this length."""
        starts = range(0, self.length, length)
        counts = [np.count_nonzero(self.between(start, start + length)) for start in starts]
        return np.array(counts, np.int64)

    def positions(self, survivors: range) -> HostArray:
        """Return where some consecutive survivors are."""
        first, last = self._ends.searchsorted([survivors[0], survivors[-1]], "right")
        near = np.flatnonzero(self.between(first * _STRIDE, (last + 1) * _STRIDE))
        earlier = self._ends[first - 1] if first else 0
        return near[survivors[0] - earlier :][: len(survivors)] + first * _STRIDE

    def position(self, survivor: int) -> int:
        return int(self.positions(range(survivor, survivor + 1))[0])

    @cached_property
    def _ends(self) -> HostArray:
        return self.counts_by(_STRIDE).cumsum()


@dataclass(frozen=True, eq=False)
class Compressed(Node):
    """What is left of a view after ``np.compress`` along some of its axes."""

    view: ArrayView
    masks: Sequence[PackedMask | None]
    partition: Partition

    name = "indexing by a mask"

    @classmethod
    def in_pieces(
        cls, view: ArrayView, masks: Sequence[PackedMask | None], piece: Shape
    ) -> "Compressed":
        """Return the node that has a box for what is left of each such piece of the view."""
        chunks = []
        for mask, step, length in zip(masks, piece, view.shape):
            sizes = mask.counts_by(step) if mask else np.diff([*range(0, length, step), length])
            chunks.append(sizes[sizes > 0].tolist() or [0])
        return cls(view, masks, Partition.of_blocks(chunks))

    @cached_property
    def token(self) -> str:
        bits = tokenize([mask and mask.bits for mask in self.masks])
        return digest(self.view.token, bits, self.partition)

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    @property
    def inputs(self) -> tuple[ArrayView, ...]:
        return (self.view,)

    def spans_behind(self, spans: Sequence[Spans]) -> list[list[Spans]]:
        behind = []
        for mask, (line, starts, stops, resumes) in zip(self.masks, spans):
            if mask:
                starts = np.array([mask.position(first) for first in starts])
                stops = np.array([mask.position(last) + 1 for last in stops - 1])
            behind.append(Spans(line, starts, stops, resumes))
        return [behind]

    def evaluate(self, box: Region, values: Sequence[HostArray], backend: Backend) -> HostArray:
        (block,) = values
        if not any(block.strides):  # An absent chunk stays one value.
            return block[tuple(map(slice, shape_of(box)))]
        for axis, (mask, span) in enumerate(zip(self.masks, box)):
            if mask:
                start = mask.position(span.start)
                block = block.compress(mask.between(start, start + block.shape[axis]), axis)
        return block
