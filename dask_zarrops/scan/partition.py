"""Cutting a plan into a grid of boxes, one for each task. It is arithmetic: no chunk is listed.

The kept axes are cut first, into tiles of cells whose state fits a task. The reduced axes are cut
only for more tasks, whose states then have to be merged.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product
from math import isnan, prod
from typing import TypeAlias

from dask_zarrops.config import Settings
from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.aggregations import Part, Plan
from dask_zarrops.plan.expressions import inputs_of
from dask_zarrops.scan.windows import AxisGrid, Windows, reads_for
from dask_zarrops.storage import grid
from dask_zarrops.storage.grid import Region

MAX_BATCHES = 4096
_MAX_TILES = 1 << 20
_MIN_TILE_BYTES = 64 << 10
"""A smaller chunk costs about as much as one of this size."""
_READ_OVER_STATE = 8
"""A task should read this many times its state, or merging would take longer than reading."""

StateBytes: TypeAlias = Callable[[Shape], int]
"""The memory for the states of a box of this shape."""


def batch_count(total_bytes: int, units: int, batch_bytes: int) -> int:
    """Batches of ``batch_bytes``: down to an eighth of that to give a small array 16, and up to four
    times that once there are 64, since a cluster takes some milliseconds over each task."""
    small = min(16, -(-8 * total_bytes // batch_bytes))
    plain = -(-total_bytes // batch_bytes)
    return max(1, min(units, MAX_BATCHES, max(small, min(plain, 64), plain // 4)))


def share(total: int, count: int, number: int) -> range:
    """One of ``count`` near-equal runs of ``range(total)``."""
    return range(total * number // count, total * (number + 1) // count)


@dataclass(frozen=True)
class Partition:
    cuts: tuple[tuple[int, ...], ...]
    """Along each axis, from 0 to its length."""

    @classmethod
    def of_blocks(cls, chunks: Sequence[Sequence[float]]) -> "Partition":
        """A block of unknown length counts as 1."""
        sizes = ([1 if isnan(n) else int(n) for n in along] for along in chunks)
        return cls(tuple((0, *accumulate(along)) for along in sizes))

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


def windows_of(part: Part, settings: Settings) -> Windows:
    inputs = inputs_of(expression for terms in part.terms for expression in terms)
    return Windows(reads_for(inputs), grid.shape_of(part.box), settings)


class _Axis:
    """The places where an axis can be cut without cutting a chunk, and how many to take together."""

    def __init__(self, stretches: list[tuple[int, AxisGrid]], length: int) -> None:
        self._stretches, self._length = sorted(stretches, key=lambda pair: pair[0]), length
        self._firsts = [0, *accumulate(along.size for _, along in self._stretches)]
        self._reach = max(along.reach for _, along in stretches)
        self.units = self._firsts[-1]
        self.together = self.units
        self.pieces = 1
        """For each unit, when even one has too many cells."""

    @property
    def count(self) -> int:
        return -(-self.units // self.together) * self.pieces

    @property
    def extent(self) -> int:
        return min(self._length, -(-self.together * self._reach // self.pieces))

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


def partitioned(
    plan: Plan, windows: Sequence[Windows], state_bytes: StateBytes, settings: Settings
) -> Partition:
    """``windows`` are those of the plan's parts."""
    if not plan.parts:
        return Partition(tuple((0, length) for length in plan.shape))
    axes = [_axis(plan, windows, number) for number in range(len(plan.shape))]

    def state(halved: int | None = None) -> int:
        return state_bytes(tuple(-(-a.extent // (1 + (n == halved))) for n, a in enumerate(axes)))

    def count() -> int:
        return prod(axis.count for axis in axes)

    kept = sorted({number for aggregation in plan.aggregations for number in aggregation.kept})
    while state() > settings.task_bytes and (long := [n for n in kept if state(n) < state()]):
        axes[min(long, key=lambda n: (axes[n].together == 1, state(n) > 0.6 * state()))].halve()
        if count() > _MAX_TILES:
            raise LimitError(
                f"the result would take over {_MAX_TILES:,} tasks of zarrops.task-memory each; "
                "keep fewer axes, or choose a region"
            )
    work = sum(map(_work_bytes, windows))
    target = batch_count(work, prod(axis.units for axis in axes), settings.batch_bytes)
    for number in (*kept, *(n for n in range(len(axes)) if n not in kept)):
        if number not in kept:
            target = min(target, max(4, work // max(1, _READ_OVER_STATE * state())))
        axis, others = axes[number], count() // axes[number].count
        wanted = min(round(target / others), MAX_BATCHES // others)
        if wanted > axis.count:
            axis.together = -(-axis.units // wanted)
    return Partition(tuple(axis.cuts() for axis in axes))


def _axis(plan: Plan, windows: Sequence[Windows], number: int) -> _Axis:
    """From the parts on one line through the first corner."""
    stretches = [
        (part.box[number].start, own.grids[number])
        for part, own in zip(plan.parts, windows)
        if not any(span.start for axis, span in enumerate(part.box) if axis != number)
    ]
    return _Axis(stretches, plan.shape[number])


def _work_bytes(windows: Windows) -> int:
    return sum(
        grid.cell_total(read.region, tile)
        * max(_MIN_TILE_BYTES, prod(tile) * read.array.layout.dtype.itemsize)
        for read, tile in zip(windows.reads, windows.tile_shapes)
    )
