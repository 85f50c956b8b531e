"""Where an array can be cut without reading or computing anything twice."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product
from math import isnan
from typing import NamedTuple, TypeAlias

import numpy as np

from dask_zarrops.kernels.blocks import HostArray, Shape, merge_at
from dask_zarrops.plan.positions import Picks, Positions
from dask_zarrops.storage import grid
from dask_zarrops.storage.grid import Region

_FEW_VISITS = 1.5
"""To meet each chunk this many times is better than to leave a whole axis to one task."""


@dataclass(frozen=True)
class Partition:
    """A grid of boxes that fill an array."""

    cuts: tuple[tuple[int, ...], ...]
    """Along each axis, from 0 to its length."""

    @classmethod
    def of_blocks(cls, chunks: Sequence[Sequence[float]]) -> "Partition":
        """Return the boxes of Dask's blocks. A block of unknown length counts as 1."""
        sizes = ([1 if isnan(n) else int(n) for n in along] for along in chunks)
        return cls(tuple((0, *accumulate(along)) for along in sizes))

    @cached_property
    def edges(self) -> tuple[HostArray, ...]:
        """The cuts, as arrays."""
        return tuple(map(np.array, self.cuts))

    @property
    def shape(self) -> Shape:
        return tuple(along[-1] for along in self.cuts)

    @property
    def counts(self) -> Shape:
        return tuple(len(along) - 1 for along in self.cuts)

    @cached_property
    def chunks(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(b - a for a, b in pairwise(along)) for along in self.cuts)

    @property
    def largest(self) -> Shape:
        return tuple(map(max, self.chunks))

    def indices(self) -> Iterator[Shape]:
        return product(*map(range, self.counts))

    def box(self, index: Shape) -> Region:
        return tuple(range(along[i], along[i + 1]) for along, i in zip(self.cuts, index))

    def along(self, axes: Sequence[int]) -> "Partition":
        return Partition(tuple(self.cuts[axis] for axis in axes))

    def meeting(self, box: Region) -> Iterator[Shape]:
        """The indices of the boxes that a box reaches into; of one, even if it is empty."""
        spans = []
        for along, span in zip(self.cuts, box):
            first = min(bisect_right(along, span.start), len(along) - 1) - 1
            spans.append(range(first, max(first + 1, bisect_right(along, span.stop - 1))))
        return product(*spans)


class RegularGrid(NamedTuple):
    """Some positions along a stored axis, cut wherever they pass a multiple of ``length``.

    The cuts are worked out on demand, since a sparse array may have billions of chunks.
    """

    positions: range
    length: int

    @classmethod
    def whole(cls, length: int) -> "RegularGrid":
        return cls(range(length), length)

    @property
    def size(self) -> int:
        """The number of pieces."""
        return grid.cell_counts((self._rising,), (self.length,))[0]

    @property
    def reach(self) -> int:
        """The most positions between two cuts."""
        return min(len(self.positions), -(-self.length // abs(self.positions.step)))

    @property
    def edges(self) -> HostArray:
        """Every ``cut``."""
        rising, total = self._rising, len(self.positions)
        if total < 2 or rising.step >= self.length:
            return np.arange(total + 1)
        numbers = np.arange(rising[0] // self.length, rising[-1] // self.length + 2)
        before = -((rising.start - numbers * self.length) // rising.step)
        before[0], before[-1] = 0, total
        return before if self.positions.step > 0 else total - before[::-1]

    def cut(self, nth: int) -> int:
        """Return how many positions come before the nth piece."""
        is_rising = self.positions.step > 0
        nth = nth if is_rising else self.size - nth
        total = len(self.positions)
        before = total if nth == self.size else grid.cell_start(self._rising, self.length, nth)
        return before if is_rising else total - before

    def within(self, span: range) -> "RegularGrid":
        return RegularGrid(self.positions[span.start : span.stop], self.length)

    def joined(self, times: int) -> "RegularGrid":
        return RegularGrid(self.positions, times * self.length)

    def halved(self) -> "RegularGrid":
        return RegularGrid(self.positions, -(-self.length // 2))

    @property
    def _rising(self) -> range:
        return self.positions if self.positions.step > 0 else self.positions[::-1]


@dataclass(frozen=True, eq=False)
class ListedGrid:
    """An axis with cuts that follow no rule, as those of picked positions or of Dask's blocks."""

    edges: HostArray
    """From 0 to the number of positions."""

    @property
    def size(self) -> int:
        return self.edges.size - 1

    @cached_property
    def reach(self) -> int:
        return int(np.diff(self.edges).max())

    def cut(self, nth: int) -> int:
        return int(self.edges[nth])

    def within(self, span: range) -> "ListedGrid":
        first, stop = self.edges.searchsorted([span.start + 1, span.stop])
        return ListedGrid(np.concatenate([[0], self.edges[first:stop] - span.start, [len(span)]]))

    def joined(self, times: int) -> "ListedGrid":
        return ListedGrid(np.append(self.edges[:-1:times], self.edges[-1]))

    def halved(self) -> "ListedGrid":
        starts, lengths = self.edges[:-1], np.diff(self.edges)
        middles = (starts + lengths // 2)[2 * lengths > self.reach]
        return ListedGrid(np.union1d(self.edges, middles))


AxisGrid: TypeAlias = RegularGrid | ListedGrid


def grid_for(positions: Positions, cuts: int | HostArray) -> AxisGrid:
    """Return the grid of some positions of an axis, which is cut at these edges or every so often."""
    if isinstance(positions, Picks):
        return _grid_of_picks(cell_numbers(positions.indices, cuts))
    if isinstance(cuts, int):
        return RegularGrid(positions, cuts)
    ends = cuts if positions.step > 0 else cuts - 1
    before = -((positions.start - ends) // positions.step)
    return ListedGrid(np.unique(before.clip(0, len(positions))))


def cell_numbers(indices: HostArray, cuts: int | HostArray) -> HostArray:
    """Return the number of the chunk or block that each index lies in."""
    return indices // cuts if isinstance(cuts, int) else cuts.searchsorted(indices, "right") - 1


def chunks_met(positions: Positions, edges: HostArray) -> HostArray:
    """Return the number of each chunk or block that has some of the positions, in rising order."""
    if isinstance(positions, Picks):
        indices = positions.indices
    else:
        indices = positions.start + positions.step * grid_for(positions, edges).edges[:-1]
    return np.unique(cell_numbers(indices, edges))


def edges_after_gaps(positions: Positions, edges: HostArray, longer_than: int) -> HostArray:
    """Return the edge that ends each long run of chunks which has none of the positions."""
    met = chunks_met(positions, edges)
    starts, earlier_stops = edges[met[1:]], edges[met[:-1] + 1]
    return starts[starts - earlier_stops > longer_than]


def _grid_of_picks(numbers: HostArray) -> ListedGrid:
    """Cut where the chunk changes. If that is often, cut only where no chunk is met again later."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-1))
    distinct, which = np.unique(numbers[starts], return_inverse=True)
    if starts.size > _FEW_VISITS * distinct.size:
        runs, last_runs = np.arange(starts.size), np.zeros(distinct.size, np.intp)
        merge_at(np.maximum, last_runs, which, runs)
        is_finished = np.maximum.accumulate(last_runs[which]) == runs
        starts = starts[np.append(True, is_finished[:-1])]
    return ListedGrid(np.append(starts, numbers.size))


def spans_in(along: AxisGrid) -> list[range]:
    return [range(*ends) for ends in pairwise(along.edges.tolist())]


def has_cuts_of(fine: AxisGrid, coarse: AxisGrid) -> bool:
    """Whether a grid is cut wherever another is."""
    if coarse.size == 1 or fine.reach == 1:
        return True
    if isinstance(fine, RegularGrid) and isinstance(coarse, RegularGrid):
        ours, theirs = fine.positions, coarse.positions
        in_phase = ours.step == theirs.step and (ours.start - theirs.start) % fine.length == 0
        return in_phase and coarse.length % fine.length == 0
    return bool(np.isin(coarse.edges, fine.edges).all())
