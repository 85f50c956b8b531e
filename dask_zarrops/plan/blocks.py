"""Where Dask's blocks lie in a view, which after ``overlap`` is partly on top of each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.plan.positions import Positions, Selection, positions_of
from dask_zarrops.plan.sources import Chunks, Spans
from dask_zarrops.storage.grid import Region

_MAX_LISTED = 1 << 18
"""To list more positions along one axis would take longer than fusing saves."""


@dataclass(frozen=True, eq=False)
class BlockGrid:
    """Along each axis, where each block starts and stops. Both rise."""

    starts: tuple[HostArray, ...]
    stops: tuple[HostArray, ...]

    @classmethod
    def side_by_side(cls, chunks: Chunks) -> "BlockGrid":
        stops = tuple(np.cumsum(sizes) for sizes in chunks)
        return cls(tuple(ends - sizes for ends, sizes in zip(stops, chunks)), stops)

    @property
    def chunks(self) -> Chunks:
        return tuple(tuple((stops - starts).tolist()) for starts, stops in self._axes)

    @property
    def counts(self) -> Shape:
        return tuple(map(len, self.starts))

    @property
    def overlaps(self) -> bool:
        return any((starts[1:] < stops[:-1]).any() for starts, stops in self._axes)

    @property
    def spans(self) -> list[Spans]:
        return [Spans(axis, *ends) for axis, ends in enumerate(self._axes)]

    @property
    def selection(self) -> Selection:
        """The index that lays the blocks out side by side."""
        return tuple(_in_turn(starts, stops) for starts, stops in self._axes)

    def indices(self) -> "product[Shape]":
        return product(*map(range, self.counts))

    def box(self, index: Shape) -> Region:
        return tuple(range(starts[i], stops[i]) for (starts, stops), i in zip(self._axes, index))

    def part(self, numbers: Sequence[slice]) -> "BlockGrid":
        """Return some of the blocks, where they are."""
        starts = tuple(along[span] for along, span in zip(self.starts, numbers))
        return BlockGrid(starts, tuple(along[span] for along, span in zip(self.stops, numbers)))

    def joined(self, together: Shape) -> "BlockGrid":
        """Return the boxes around this many neighbours along each axis."""
        starts = tuple(along[::n] for along, n in zip(self.starts, together))
        stops = (
            np.append(along[n - 1 : -1 : n], along[-1]) for along, n in zip(self.stops, together)
        )
        return BlockGrid(starts, tuple(stops))

    @property
    def _axes(self) -> list[tuple[HostArray, HostArray]]:
        return list(zip(self.starts, self.stops))


def _in_turn(starts: HostArray, stops: HostArray) -> Positions:
    if np.array_equal(starts[1:], stops[:-1]):
        return range(starts[0], stops[-1])
    if (stops - starts).sum() > _MAX_LISTED:
        raise LimitError("its blocks overlap along too long an axis")
    return positions_of(np.concatenate(list(map(np.arange, starts, stops))))
