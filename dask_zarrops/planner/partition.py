"""Cutting a plan into a grid of boxes, one for each task. It is arithmetic: no chunk is listed.

The kept axes are cut first, into tiles of cells whose state fits a task. The reduced axes are cut
only for more tasks, whose states then have to be merged.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from math import prod
from typing import TypeAlias

from dask_zarrops.config import Settings
from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.aggregations import Plan
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sources import Spans
from dask_zarrops.planner.axes import AxisCuts, GroupAxis, plan_axes, windows_of
from dask_zarrops.planner.costs.visits import stored_traffic, visits_to
from dask_zarrops.planner.windows import Windows

MAX_BATCHES = 4096
_MAX_TILES = 1 << 20
_MIN_TILE_BYTES = 64 << 10
"""A smaller chunk costs about as much as one of this size."""
_LOCAL_BATCHES, _REMOTE_BATCHES = 8, 32
_READ_OVER_STATE = 8
"""A task should read this many times its state, or merging would take longer than reading."""
_HELD_SHARE = 3 / 4
"""Values that are held for sorting leave the rest of a task's memory for reading them."""
_FEW_VISITS = 1.25
"""To read each chunk this many times is faster than to merge large states."""
_MORE_VISITS = 1.6
"""Halving a state by cutting through chunks doubles their decodings, so anything less is a gain."""

StateBytes: TypeAlias = Callable[[Shape], int]
"""The memory for the states of a box of this shape."""


def batch_count(total_bytes: int, units: int, batch_bytes: int) -> int:
    """Return how many batches of about ``batch_bytes`` some work is cut into.

    They shrink to an eighth of that to give a small array 16, and grow to four times that once
    there are 64, since a cluster takes some milliseconds over each task.
    """
    small = min(16, -(-8 * total_bytes // batch_bytes))
    plain = -(-total_bytes // batch_bytes)
    return max(1, min(units, MAX_BATCHES, max(small, min(plain, 64), plain // 4)))


def task_count(total_bytes: int, units: int, is_remote: bool, settings: Settings) -> int:
    """Return how many tasks to use: fewer on one machine, where each costs the known threads time.

    Each thread gets the same number. A task that reads a remote store waits a round trip before it has
    anything to decode, so it gets a few seconds' work.
    """
    usual = batch_count(total_bytes, units, settings.batch_bytes)
    if settings.is_on_cluster:
        return usual
    most = (_REMOTE_BATCHES if is_remote else _LOCAL_BATCHES) * settings.batch_bytes
    turns = max(1 if is_remote else 2, -(-total_bytes // (settings.threads * most)))
    return min(usual, turns * settings.threads)


def share(total: int, count: int, number: int) -> range:
    """One of ``count`` near-equal runs of ``range(total)``."""
    return range(total * number // count, total * (number + 1) // count)


def partitioned(
    plan: Plan,
    state_bytes: StateBytes,
    max_bytes: int,
    holds_values: bool,
    settings: Settings,
    cuts_groups: bool = False,
    required: Sequence[Sequence[Sequence[int]]] = (),
) -> Partition:
    """Return the boxes of a plan's tasks.

    A state that ``holds_values`` is cut only along the kept axes, and with ``cuts_groups`` between
    groups.

    A state has at most ``max_bytes``, unless that would mean cutting through chunks for a single result.
    Each of the ``required`` has cuts along every axis, which are added to those that are chosen.
    """
    group_count = plan.aggregations[0].groups
    numbered = [] if group_count is None else [group_count]
    if not plan.segments:
        return Partition(tuple((0, length) for length in (*plan.shape, *numbered)))
    axes = plan_axes(plan, settings)
    kept = sorted({number for aggregation in plan.aggregations for number in aggregation.kept})
    reduced = [number for number in range(len(axes)) if number not in kept and not holds_values]
    groups = GroupAxis.of(plan, settings) if numbered else None
    cutter = _Cutter([*axes, groups] if groups else axes, state_bytes)
    work = sum(_work_bytes(windows_of(segment, settings)) for segment in plan.segments)
    units = prod(axis.units for axis in axes)
    is_remote = any(array.location.is_remote for view in plan.views for array in view.stored)
    tiles = max((prod(len(along) - 1 for along in cuts) for cuts in required), default=1)
    target = max(1, task_count(work, units, is_remote, settings) // tiles)
    if holds_values:  # Sorting takes longer than decoding twice, so it is shared.
        shared = max(settings.batch_bytes // 4, cutter.state() * 3 // 5)
        max_bytes = tolerated_bytes = min(int(_HELD_SHARE * max_bytes), shared)
        groups = groups if cuts_groups else None
    else:
        one_chunk = (*(axis.unit_extent for axis in axes), *numbered)
        one_result = state_bytes(one_chunk) // len(plan.aggregations)
        tolerated_bytes = min(one_result, settings.task_bytes)
    cutter.fit(kept, groups, max_bytes, tolerated_bytes)
    for number in kept:
        cutter.share_out(number, target)
    # Groups are cut as far as they can be. If the labelled axis is cut too, tasks get unequal shares.
    most_visits = _FEW_VISITS if cutter.state() > settings.batch_bytes // 8 else 1
    while groups and 2 * cutter.count <= target and groups.visits_if_halved() <= most_visits:
        groups.halve()
    for number in reduced:
        target = min(target, max(4, work // max(1, _READ_OVER_STATE * cutter.state())))
        cutter.share_out(number, max(target, _tasks_for_operands(plan, settings)))
    chosen = [axis.cuts() for axis in cutter.axes]
    for cuts in required:
        chosen[: len(cuts)] = (tuple(sorted({*a, *b})) for a, b in zip(chosen, cuts))
    return Partition(tuple(chosen))


@dataclass(frozen=True)
class _Cutter:
    axes: list[AxisCuts]
    state_bytes: StateBytes

    @property
    def count(self) -> int:
        return prod(axis.count for axis in self.axes)

    def state(self, halved: int | None = None) -> int:
        """The bytes of a task's state, as things are or with one axis halved."""
        extents = [axis.extent for axis in self.axes]
        if halved is not None:
            extents[halved] = -(-extents[halved] // 2)
        return self.state_bytes(tuple(extents))

    def fit(
        self, kept: list[int], groups: GroupAxis | None, max_bytes: int, tolerated_bytes: int
    ) -> None:
        """Cut the cells until a task's state fits.

        Between chunks if possible, then between groups that lie apart, and last through chunks.
        No chunk is cut through for a state of up to ``tolerated_bytes``.
        """
        while (state := self.state()) > max_bytes:
            long = [n for n in kept if self.state(n) < state]
            is_free = any(self.axes[n].together > 1 for n in long)
            is_tolerated = state <= tolerated_bytes
            if groups and not is_free and _is_worth_halving(groups, is_tolerated):
                groups.halve()
            elif long and (is_free or not is_tolerated):
                self.axes[min(long, key=self._price_of_halving)].halve()
            else:
                return
            if self.count > _MAX_TILES:
                raise LimitError(
                    f"the result would take over {_MAX_TILES:,} tasks of zarrops.task-memory each; "
                    "keep fewer axes, or choose a region"
                )

    def _price_of_halving(self, number: int) -> tuple[bool, ...]:
        axis, is_small_gain = self.axes[number], self.state(number) > 0.6 * self.state()
        return 2 * axis.count > axis.most, axis.together == 1, is_small_gain

    def share_out(self, number: int, target: int) -> None:
        """Cut one axis further, between chunks, to come near ``target`` tasks."""
        axis, others = self.axes[number], self.count // self.axes[number].count
        count = min(round(target / others), MAX_BATCHES // others, axis.most)
        if count > axis.count:
            axis.together = -(-axis.units // count)


def _is_worth_halving(groups: GroupAxis, is_state_tolerated: bool) -> bool:
    """Whether half the groups in each task would cost few decodings, or fewer than a cut through chunks."""
    if is_state_tolerated:
        return groups.visits_if_halved() <= _FEW_VISITS
    return groups.visits_if_halved() <= _MORE_VISITS * groups.visits(groups.cuts())


def halved_until(
    partition: Partition, kept: Sequence[int], state_bytes: StateBytes, max_bytes: int
) -> Partition:
    """Return tiles that halve blocks along the kept axes until a state fits, and span the others."""
    cuts = [along if a in kept else (0, along[-1]) for a, along in enumerate(partition.cuts)]
    for axis in sorted(kept):
        while (shape := Partition(tuple(cuts)).largest)[axis] > 1:
            if state_bytes(shape) <= max_bytes:
                break
            middles = ((a + b) // 2 for a, b in pairwise(cuts[axis]))
            cuts[axis] = tuple(sorted({*cuts[axis], *middles}))
    return Partition(tuple(cuts))


def slabs_for(plan: Plan, tile: Shape, element_bytes: int, settings: Settings) -> Partition:
    """Boxes of whole chunks, half a task's memory each, that share large pieces with such tiles."""
    axes = plan_axes(plan, settings)
    while prod(axis.extent for axis in axes) * element_bytes > settings.task_bytes // 2:
        long = [
            (axis.extent / n, -a)
            for a, (axis, n) in enumerate(zip(axes, tile))
            if axis.together > 1
        ]
        if not long:
            break
        axes[-max(long)[1]].halve()
    return Partition(tuple(axis.cuts() for axis in axes))


def _tasks_for_operands(plan: Plan, settings: Settings) -> int:
    """Return how many tasks it takes for none to be handed much of a large computed operand."""
    most = settings.task_bytes // 2
    large = [s for s in plan.computed if prod(s.shape) * s.dtype.itemsize > most]
    return -(-prod(plan.shape) * sum(source.dtype.itemsize for source in large) // max(1, most))


def _work_bytes(windows: Windows) -> int:
    """Return the bytes that are decoded, with a small chunk or shard counting as a larger one."""
    total = 0
    for read, tile in zip(windows.reads, windows.tile_shapes):
        if tile is None:
            spans = list(starmap(Spans.whole, enumerate(windows.shape)))
            behind = stored_traffic(visits_to(read.inputs, spans))
            total += max(behind.decoded_bytes, behind.chunks * _MIN_TILE_BYTES)
        else:
            grids = (read.grid_along(axis, tile) for axis in range(len(windows.shape)))
            count = prod(along.size for along in grids if along)
            total += count * max(_MIN_TILE_BYTES, prod(tile) * read.source.dtype.itemsize)
    return total
