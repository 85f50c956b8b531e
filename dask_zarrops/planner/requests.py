"""What is asked of a scan, and the scan that answers several requests with one read."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product
from math import nan, prod

import numpy as np
from dask.base import tokenize
from dask.task_spec import Task
from tlz import groupby, partition_all

from dask_zarrops.config import Settings
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import Block, DType, Shape
from dask_zarrops.kernels.cuda.placement import blocks_per_task
from dask_zarrops.kernels.workloads import Workload
from dask_zarrops.plan.aggregations import Aggregation, Plan, PlanSegment
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.nodes.map_blocks import MapBlocks
from dask_zarrops.plan.sources import Chunks, Computed, DaskBlocks
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.axes import windows_of
from dask_zarrops.planner.costs.footprint import task_bytes
from dask_zarrops.planner.costs.traffic import visits_of_scan
from dask_zarrops.planner.costs.visits import Traffic, Visited, stored_traffic
from dask_zarrops.planner.operands import BlockKey, operand_keys
from dask_zarrops.planner.partition import halved_until, partitioned, slabs_for
from dask_zarrops.planner.windows import Windows
from dask_zarrops.reducers.base import VALUES, Result, Statistic
from dask_zarrops.storage.grid import Region

_SMALL_STATE = 32
"""A state that is this many times smaller than ``task-memory`` is not worth cutting further."""
_HEAVY = 4
"""The weight of a job that counts, sorts, groups or carries a state."""


@dataclass(frozen=True, eq=False)
class Request:
    """One statistic of one aggregation."""

    aggregation: Aggregation
    statistic: Statistic
    settings: Settings
    maker: Task | None = None
    """If the statistic depends on lazy values: the task that makes the real one."""
    maker_needs: frozenset[str] = frozenset()
    cuts: tuple[tuple[int, ...], ...] = ()
    """Where its tiles must end, so that Dask can cull some. These are the first cuts of a scan's
    ``Partition``: along each of the plan's axes, and then between groups if those are kept apart."""

    def __post_init__(self) -> None:
        for view in self.aggregation.terms:
            view.check_size(self.settings.max_chunk_bytes)

    @cached_property
    def token(self) -> str:
        settings = repr((self.settings, self.cuts))
        return tokenize(self.aggregation.token, self.statistic, settings, self.maker)

    @cached_property
    def scan(self) -> "Scan":
        """The scan that answers it alone."""
        return scan_for([self])

    @property
    def result_fits_a_task(self) -> bool:
        return has_room_for(self.aggregation.result_shape, self.settings.task_bytes)

    @cached_property
    def arrays(self) -> frozenset[str]:
        """The tokens of the stored arrays that it reads."""
        return frozenset(array.token for view in self.aggregation.terms for array in view.stored)

    @cached_property
    def functions(self) -> list[MapBlocks]:
        """The unknown functions that its tasks call."""
        return [node for view in self.aggregation.terms for node in view.sources(MapBlocks)]

    @cached_property
    def needs(self) -> frozenset[str]:
        """The layers whose values it takes."""
        sources = (operand.source for operand in self.aggregation.all_inputs)
        return self.maker_needs.union(
            s.token for s in sources if isinstance(s, Computed | DaskBlocks)
        )


@dataclass(frozen=True, eq=False)
class Output:
    """The keys that a request's result is wanted under."""

    name: str
    request: Request
    finish: Callable[[Result], object]
    """Makes a block from the result for its cells."""
    chunks: Chunks | None
    """Along the kept axes and any numbered groups. None for one block that needs only the result's edges."""
    key_axes: tuple[int | None, ...] | None
    """For each index of a block's key, the kept axis, or None for 0. None if the key is the name."""
    leading: Shape = ()
    """The lengths of the axes that a block has before the kept ones."""
    stock_indices: Mapping[Shape, Shape] | None = None
    """If it has been cropped: each used block's index in ``chunks``, with its index in stock's array."""
    raveled: Shape = ()
    """If stock numbers its blocks along all the kept axes with one index: how many each has."""

    @property
    def stocks_chunks(self) -> Chunks:
        """The blocks' sizes along every axis of stock's array, if that is not raveled."""
        assert self.chunks is not None
        assert self.key_axes is not None
        later = self.key_axes[len(self.leading) :]
        sizes = ((1,) if axis is None else self.chunks[axis] for axis in later)
        return (*((length,) for length in self.leading), *sizes)

    def indices(self) -> Iterable[Shape]:
        """Return the index of each block that is wanted."""
        return self.stock_indices or product(*(range(len(sizes)) for sizes in self.chunks or ()))

    def key(self, index: Shape) -> str | tuple[str | int | None, ...]:
        if self.key_axes is None:
            return self.name
        place = self.stock_indices[index] if self.stock_indices else index
        if self.raveled:
            number = int(np.ravel_multi_index(place, self.raveled))
            return self.name, *[0] * len(self.leading), number
        return self.name, *(0 if axis is None else place[axis] for axis in self.key_axes)


@dataclass(frozen=True)
class Field:
    """Makes a block from one of a result's fields, as most outputs do."""

    name: str = VALUES
    leading: int = 0
    """How many of its own axes go before the cells."""
    new_axes: tuple[int, ...] = ()
    dtype: DType | None = None
    may_be_scalar: bool = True

    def __call__(self, result: Result) -> Block:
        values = result.fields[self.name]
        values = np.moveaxis(values, range(-self.leading, 0), range(self.leading))
        with np.errstate(all="ignore"):
            values = values.astype(self.dtype or values.dtype, copy=False)
        values = np.expand_dims(values, self.new_axes)
        return values[()] if self.may_be_scalar else values


@dataclass(frozen=True)
class Edges:
    dimension: int

    def __call__(self, result: Result) -> Block:
        return result.edges[self.dimension]


def has_room_for(shape: Iterable[int], room_bytes: int) -> bool:
    """Whether a result of some shape fits, with the widest values that a statistic gives."""
    return np.dtype(float).itemsize * prod(shape) <= room_bytes


def labels_of(result: Result) -> Block:
    return result.labels


@dataclass(frozen=True, eq=False)
class Scan:
    """All that a task needs, besides its own index and its reducers."""

    plan: Plan
    partition: Partition
    settings: Settings
    workload: Workload
    backend: Backend
    """The workload's best, unless a task has chosen another."""
    state_bytes: int
    """Of the largest task."""
    slabs: Partition | None = None
    """If the values are read in these boxes, and change layout on the way to the partition's."""
    blocks_per_task: int = 1
    """If its inputs are Dask's blocks: how many with the same cells one task takes."""
    _windows: dict[Region, Windows] = field(default_factory=dict, repr=False)

    @cached_property
    def generic(self) -> "Scan":
        """The same scan on the generic back end."""
        return replace(self, backend=Backend.GENERIC, _windows={})

    @property
    def boxes_read(self) -> Partition:
        return self.slabs or self.partition

    @cached_property
    def visits(self) -> list[Visited]:
        return visits_of_scan(self.plan, self.boxes_read, self.settings)

    @property
    def traffic(self) -> Traffic:
        return stored_traffic(self.visits)

    @property
    def merge_width(self) -> int:
        """Narrower than ``split-every`` where the states are large."""
        room = min(self.settings.batch_bytes, self.settings.task_bytes)
        fits = room // max(1, 4 * self.state_bytes)
        return max(2, min(self.settings.split_every, fits))

    def shares(self) -> Iterator[list[Shape]]:
        """Yield the boxes of each task."""
        indices, most = self.partition.indices(), self.blocks_per_task
        if most == 1:
            return ([index] for index in indices)
        kept = sorted({axis for aggregation in self.plan.aggregations for axis in aggregation.kept})
        by_cells = groupby(lambda index: tuple(index[axis] for axis in kept), indices)
        return (list(share) for boxes in by_cells.values() for share in partition_all(most, boxes))

    def operand_keys(self, index: Shape) -> list[BlockKey]:
        """Return the keys of the blocks of computed operands that a box is made from."""
        if not self.plan.computed:
            return []
        return operand_keys(self.plan.views, self.boxes_read.box(index)[: len(self.plan.shape)])

    def windows_in(self, segment: PlanSegment) -> Windows:
        """Return the windows of a whole segment. Every task takes those, so their cost is known."""
        if segment.box not in self._windows:
            windows = replace(
                windows_of(segment, self.settings), may_compile=self.backend.is_compiled
            )
            self._windows[segment.box] = windows
        return self._windows[segment.box]


def scan_for(requests: Sequence[Request]) -> Scan:
    """Choose the tasks' boxes and kernels, for requests of one shape and the same settings.

    The states are halved until they fit ``task-memory`` beside what a task reads or merges. Where the
    chunks alone are too large for that, they keep their size.
    """
    most, statistics = requests[0].settings.task_bytes, [r.statistic for r in requests]
    first = scan = _scan_with(requests, most)
    if scan.state_bytes <= most // _SMALL_STATE or any(
        statistic.held_bytes for statistic in statistics
    ):
        return scan
    max_bytes = scan.state_bytes
    while task_bytes(scan, statistics) > most:
        if max_bytes <= most // _SMALL_STATE:
            return first
        max_bytes //= 2
        scan = _scan_with(requests, max_bytes)
    return scan


def _scan_with(requests: Sequence[Request], max_state_bytes: int) -> Scan:
    plan, settings = Plan(tuple(r.aggregation for r in requests)), requests[0].settings

    def state_bytes(shape: Shape) -> int:
        return sum(
            r.statistic.nbytes(prod(shape[a] for a in r.aggregation.result_axes)) for r in requests
        )

    held = requests[0].statistic.held_bytes if len(requests) == 1 else 0
    slabs, is_unknown = None, False
    if plan.blocks:
        along = zip(*(blocks.chunks for blocks in plan.blocks))
        partition = Partition.of_blocks(
            [next((sizes for sizes in of_axis if sizes != (1,)), (1,)) for of_axis in along]
        )
        is_unknown = any(size != size for blocks in plan.blocks for size in map(sum, blocks.chunks))
        kept = plan.aggregations[0].kept
        is_cut = any(count > 1 for axis, count in enumerate(partition.counts) if axis not in kept)
        if held and is_cut and state_bytes(partition.largest) > 2 * settings.task_bytes:
            slabs = partition
            partition = halved_until(slabs, kept, state_bytes, settings.task_bytes)
    else:
        holds_values = all(request.statistic.held_bytes for request in requests)
        cut = partial(partitioned, plan, state_bytes, max_state_bytes, holds_values, settings)
        cut = partial(cut, required=[request.cuts for request in requests if request.cuts])
        is_by_group = all(r.statistic.most_members and r.aggregation.codes_along for r in requests)
        partition = cut(cuts_groups=is_by_group)
        traffic = stored_traffic(visits_of_scan(plan, partition, settings)) if held else None
        if traffic and traffic.is_excessive(2 * settings.task_bytes):
            partition = cut() if is_by_group else partition
            of_plan = slabs_for(plan, partition.largest, held, settings)
            slabs = Partition(of_plan.cuts + partition.cuts[len(of_plan.cuts) :])
    size = nan if is_unknown else sum(map(_widest_bytes, plan.views))
    workload = Workload.of(size, settings, max(map(_weight_of, requests)))
    return Scan(
        plan,
        partition,
        settings,
        workload,
        workload.best_backend,
        state_bytes(partition.largest),
        slabs,
        _blocks_per_task(plan, partition, requests),
    )


def _widest_bytes(view: ArrayView) -> int:
    """Return the size of the largest array on the way to a view."""
    views = [view, *(inner for node in view.nodes for inner in node.inputs)]
    itemsizes = (max([v.dtype.itemsize, *(i.dtype.itemsize for i in v.inputs)]) for v in views)
    return max(prod(step.shape) * itemsize for step, itemsize in zip(views, itemsizes))


def _weight_of(request: Request) -> int:
    """Return a request's ``Workload.weight``. Stock is quick at extremes and at adding up floats."""
    terms = request.aggregation.terms
    is_arithmetic = all(r.is_vectorised or r.depends_on_order for r in request.statistic.first())
    is_light = is_arithmetic and not terms.by and not any(view.carries for view in terms)
    return 1 if is_light else _HEAVY


def _blocks_per_task(plan: Plan, partition: Partition, requests: Sequence[Request]) -> int:
    if not plan.blocks:
        return 1
    groups_or_sorts = any(r.aggregation.terms.by or r.statistic.held_bytes for r in requests)
    return blocks_per_task(
        requests[0].settings,
        [blocks.dtype for blocks in plan.blocks],
        prod(partition.largest),
        are_on_device=any(blocks.is_on_device for blocks in plan.blocks),
        may_upload=not groups_or_sorts,
    )
