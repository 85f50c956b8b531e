"""Where each axis of a plan can be cut between tasks without decoding a chunk twice."""

from bisect import bisect_right
from collections.abc import Sequence
from copy import copy
from itertools import accumulate, pairwise
from math import inf, prod

import numpy as np

from dask_zarrops.config import Settings
from dask_zarrops.plan.aggregations import CodesAlong, Plan, PlanSegment
from dask_zarrops.plan.expressions import call_count, inputs_of
from dask_zarrops.plan.grids import AxisGrid, RegularGrid, cell_numbers
from dask_zarrops.planner.windows import WINDOW_BYTES, Windows, reads_for
from dask_zarrops.storage import grid

_TASK_OVER_LEAD = 8
_MANY_FALLS = 1 << 16
"""Labels that go back to a lower group this often are slow to sort, and likely to be in every chunk."""


def windows_of(segment: PlanSegment, settings: Settings) -> Windows:
    expressions = [expression for terms in segment.terms for expression in terms]
    reads = reads_for(inputs_of(expressions))
    # Where one array is reduced as it is, nothing else needs the cache.
    is_plain = len(reads) == 1 and not call_count(expressions)
    joined_bytes = 2 * WINDOW_BYTES if is_plain else WINDOW_BYTES
    return Windows(reads, grid.shape_of(segment.box), settings, joined_bytes=joined_bytes)


class AxisCuts:
    """Where an axis is cut between tasks.

    A unit is the stretch between two neighbouring places at which no chunk would be cut. A task
    takes ``together`` units; or, if even one has too many cells, one of its ``pieces``.
    """

    def __init__(self, stretches: list[tuple[int, AxisGrid]], length: int, lead: int = 0) -> None:
        self._stretches, self._length = sorted(stretches, key=lambda pair: pair[0]), length
        self.most = max(1, length // (_TASK_OVER_LEAD * lead)) if lead else length
        """With more pieces than this, each task would spend too long on what comes before its own."""
        self._firsts = [0, *accumulate(along.size for _, along in self._stretches)]
        self.unit_extent = max(along.reach for _, along in stretches)
        self.units = self._firsts[-1]
        self.together = self.units
        self.pieces = 1

    @property
    def count(self) -> int:
        return -(-self.units // self.together) * self.pieces

    @property
    def extent(self) -> int:
        return min(self._length, -(-self.together * self.unit_extent // self.pieces))

    def halve(self) -> None:
        if self.together > 1:
            self.together = -(-self.units // (2 * self.count))
        else:
            self.pieces *= 2

    def cuts(self) -> tuple[int, ...]:
        whole = [*map(self._cut, range(0, self.units, self.together)), self._length]
        return *(at for a, b in pairwise(whole) for at in range(a, b, self.extent)), self._length

    def _cut(self, unit: int) -> int:
        number = bisect_right(self._firsts, unit) - 1
        start, along = self._stretches[number]
        return start + along.cut(unit - self._firsts[number])


class GroupAxis(AxisCuts):
    """Where numbered groups are cut between tasks.

    That costs nothing as far as their members lie in different chunks, as months do.
    """

    def __init__(self, groups: int, along: CodesAlong | None, chunk_length: int, lead: int) -> None:
        super().__init__([(0, RegularGrid(range(groups), 1))], groups)
        self._lead_chunks = 1 + lead // chunk_length if lead else 0
        """How many more are read before each run of chunks."""
        self._pairs = None
        """Each chunk along the labels' axis with each group in it, sorted.

        None if every chunk is taken to have every group.
        """
        if along is not None and np.count_nonzero(along.codes[1:] < along.codes[:-1]) < _MANY_FALLS:
            codes = along.codes
            starts_a_run = np.append(True, codes[1:] != codes[:-1])
            starts_a_run[::chunk_length] = True
            starts = np.flatnonzero(starts_a_run & (codes >= 0))
            # NumPy's unique hashes, which for a million groups takes fifty times as long as sorting.
            pairs = np.sort(starts // chunk_length * groups + codes[starts])
            self._pairs = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], groups)

    @classmethod
    def of(cls, plan: Plan, settings: Settings) -> "GroupAxis":
        groups, along = plan.aggregations[0].groups, plan.aggregations[0].codes_along
        assert groups is not None
        chunk_length = chunk_reach(plan.segments[0], along.axis, settings) if along else 1
        return cls(groups, along, chunk_length, plan.leads[along.axis] if along else 0)

    def visits(self, cuts: Sequence[int]) -> float:
        """Return how often each chunk would be read, with the groups cut at these places."""
        if len(cuts) == 2:
            return 1
        if self._pairs is None or not self._pairs[0].size:
            return len(cuts) - 1
        chunks, tiles = self._pairs[0], cell_numbers(self._pairs[1], np.array(cuts))
        changes = np.diff(chunks)
        reads = 1 + np.count_nonzero(changes | np.diff(tiles))
        if self._lead_chunks:
            numbers = np.sort(tiles * (chunks[-1] + 2) + chunks)
            reads += self._lead_chunks * (1 + np.count_nonzero(np.diff(numbers) > 1))
        return min(len(cuts) - 1, reads / (1 + np.count_nonzero(changes)))

    def visits_if_halved(self) -> float:
        halved = copy(self)
        halved.halve()
        return self.visits(halved.cuts()) if self.together > 1 else inf


def chunk_reach(segment: PlanSegment, axis: int, settings: Settings) -> int:
    return windows_of(segment, settings).grids[axis].reach


def plan_axes(plan: Plan, settings: Settings) -> list[AxisCuts]:
    """Return where each axis can be cut, going by the segments in line with the largest.

    One that reads nothing, as a padding, is cut as often as the largest.
    """
    largest = max(plan.segments, key=lambda segment: prod(grid.shape_of(segment.box)))
    corner = tuple(span[:1] for span in largest.box)
    usual, axes = windows_of(largest, settings), []
    for axis, length in enumerate(plan.shape):
        stretches: list[tuple[int, AxisGrid]] = []
        for segment in plan.tree.meeting((*corner[:axis], range(length), *corner[axis + 1 :])):
            windows = usual if segment is largest else windows_of(segment, settings)
            span = segment.box[axis]
            evenly = RegularGrid(range(len(span)), usual.grids[axis].reach)
            stretches.append((span.start, windows.grids[axis] if windows.reads else evenly))
        axes.append(AxisCuts(stretches, length, plan.leads[axis]))
    return axes
