"""What is asked of a scan, and the scan that answers several requests with one read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from itertools import product
from math import prod

import numpy as np
from dask.base import tokenize
from dask.task_spec import Task
from tlz import groupby, partition_all

from dask_zarrops.config import Settings
from dask_zarrops.kernels.blocks import Block, DType, Shape, suits_device
from dask_zarrops.plan.aggregations import Aggregation, Plan, PlanSegment
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.nodes.map_blocks import MapBlocks
from dask_zarrops.plan.sources import Chunks, Computed, DaskBlocks
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.axes import windows_of
from dask_zarrops.planner.operands import BlockKey, operand_keys
from dask_zarrops.planner.partition import halved_until, partitioned, slabs_for
from dask_zarrops.planner.traffic import visits_of_scan
from dask_zarrops.planner.visits import Traffic, Visited, stored_traffic
from dask_zarrops.planner.windows import Windows
from dask_zarrops.reducers.base import VALUES, Result, Statistic
from dask_zarrops.storage.grid import Region

_TASKS_OF_DEVICE_MEMORY = 8


@dataclass(frozen=True, eq=False)
class Request:
    """One statistic of one aggregation."""

    aggregation: Aggregation
    statistic: Statistic
    settings: Settings
    maker: Task | None = None
    """If the statistic depends on lazy values: the task that makes the real one."""
    maker_needs: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        for view in self.aggregation.terms:
            view.check_size(self.settings.max_chunk_bytes)

    @cached_property
    def token(self) -> str:
        return tokenize(self.aggregation.token, self.statistic, repr(self.settings), self.maker)

    @cached_property
    def scan(self) -> "Scan":
        """The scan that answers it alone."""
        return scan_for([self])

    @cached_property
    def functions(self) -> list[MapBlocks]:
        """The unknown functions that its tasks call."""
        return [node for view in self.aggregation.terms for node in view.sources(MapBlocks)]

    @cached_property
    def needs(self) -> frozenset[str]:
        """The layers whose values it takes."""
        sources = (given.source for given in self.aggregation.all_inputs)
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
    numbers: tuple[tuple[int | None, ...], ...] | None = None
    """If only some of stock's blocks are wanted: each one's number there, or None to leave it out."""

    def indices(self) -> Iterator[Shape]:
        """Yield the index of each block that is wanted."""
        along = self.numbers or [range(len(sizes)) for sizes in self.chunks or ()]
        return product(*([at for at, n in enumerate(own) if n is not None] for own in along))

    def key(self, index: Shape) -> str | tuple[str | int | None, ...]:
        if self.key_axes is None:
            return self.name
        place = [along[at] for along, at in zip(self.numbers, index)] if self.numbers else index
        return self.name, *(0 if axis is None else place[axis] for axis in self.key_axes)


@dataclass(frozen=True)
class Field:
    """The usual finish: one of a result's fields."""

    name: str = VALUES
    leading: int = 0
    """How many of its own axes go before the cells."""
    new_axes: tuple[int, ...] = ()
    dtype: DType | None = None

    def __call__(self, result: Result) -> Block:
        values = result.fields[self.name]
        values = np.moveaxis(values, range(-self.leading, 0), range(self.leading))
        with np.errstate(all="ignore"):
            return np.expand_dims(values, self.new_axes).astype(
                self.dtype or values.dtype, copy=False
            )[()]


@dataclass(frozen=True)
class Edges:
    dimension: int

    def __call__(self, result: Result) -> Block:
        return result.edges[self.dimension]


def labels_of(result: Result) -> Block:
    return result.labels


@dataclass(frozen=True)
class OnDevice:
    """Where stock's block would be a CuPy array, later tasks may rely on that."""

    finish: Callable[[Result], object]

    def __call__(self, result: Result) -> Block:
        return import_module("cupy").asarray(self.finish(result))


@dataclass(frozen=True, eq=False)
class Scan:
    """All that a task needs, besides its own index and its reducers."""

    plan: Plan
    partition: Partition
    settings: Settings
    compiled: bool
    state_bytes: int
    """Of the largest task."""
    slabs: Partition | None = None
    """If the values are read in these boxes, and change layout on the way to the partition's."""
    reduces_blocks_on_gpu: bool = False
    """Whether its inputs are Dask's blocks, and are expected to be reduced on a GPU."""
    _windows: dict[Region, Windows] = field(default_factory=dict, repr=False)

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
        fits = self.settings.batch_bytes // max(1, 4 * self.state_bytes)
        return max(2, min(self.settings.split_every, fits))

    @property
    def device_bytes(self) -> int:
        """The limit on a task's blocks on a GPU, and on the uploads that it holds there."""
        return _TASKS_OF_DEVICE_MEMORY * self.settings.task_bytes

    def shares(self) -> Iterator[list[Shape]]:
        """The boxes of each task: one, or on a GPU several blocks with the same cells."""
        plan, indices = self.plan, self.partition.indices()
        if not self.reduces_blocks_on_gpu:
            return ([index] for index in indices)
        size = prod(self.partition.largest) * sum(blocks.dtype.itemsize for blocks in plan.blocks)
        fits = self.device_bytes // max(1, size)
        most = max(1, min(self.settings.split_every, fits))
        kept = sorted({axis for aggregation in plan.aggregations for axis in aggregation.kept})
        by_cells = groupby(lambda index: tuple(index[axis] for axis in kept), indices)
        return (list(share) for own in by_cells.values() for share in partition_all(most, own))

    def operand_keys(self, index: Shape) -> list[BlockKey]:
        """Return the keys of the blocks of computed operands that a box is made from."""
        if not self.plan.computed:
            return []
        return operand_keys(self.plan.views, self.boxes_read.box(index)[: len(self.plan.shape)])

    def windows_in(self, segment: PlanSegment) -> Windows:
        """Return the windows of a whole segment. Every task takes those, so their cost is known."""
        if segment.box not in self._windows:
            windows = replace(windows_of(segment, self.settings), may_compile=self.compiled)
            self._windows[segment.box] = windows
        return self._windows[segment.box]


def scan_for(requests: Sequence[Request]) -> Scan:
    """Choose the tasks' boxes and kernels, for requests of one shape and the same settings."""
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
            [next((c for c in own if c != (1,)), (1,)) for own in along]
        )
        is_unknown = any(size != size for blocks in plan.blocks for size in map(sum, blocks.chunks))
        kept = plan.aggregations[0].kept
        is_cut = any(count > 1 for axis, count in enumerate(partition.counts) if axis not in kept)
        if held and is_cut and state_bytes(partition.largest) > 2 * settings.task_bytes:
            slabs = partition
            partition = halved_until(slabs, kept, state_bytes, settings.task_bytes)
    else:
        holds_values = all(request.statistic.held_bytes for request in requests)
        partition = partitioned(plan, state_bytes, holds_values, settings)
        if held and stored_traffic(visits_of_scan(plan, partition, settings)).is_excessive(
            2 * settings.task_bytes
        ):
            own = slabs_for(plan, partition.largest, held, settings)
            slabs = Partition(own.cuts + partition.cuts[len(own.cuts) :])
    compiled = is_unknown or sum(map(_widest_bytes, plan.views)) >= settings.min_compile_bytes
    on_gpu = _reduces_blocks_on_gpu(plan, requests)
    return Scan(plan, partition, settings, compiled, state_bytes(partition.largest), slabs, on_gpu)


def _widest_bytes(view: ArrayView) -> int:
    """Return the size of the largest array on the way to a view, itself included."""
    views = [view, *(inner for node in view.nodes for inner in node.inputs)]
    itemsizes = (max([v.dtype.itemsize, *(i.dtype.itemsize for i in v.inputs)]) for v in views)
    return max(prod(own.shape) * itemsize for own, itemsize in zip(views, itemsizes))


def _reduces_blocks_on_gpu(plan: Plan, requests: Sequence[Request]) -> bool:
    """What ``Placement`` will do, as far as the graph tells."""
    device = requests[0].settings.device
    if device == "cpu" or not all(suits_device(blocks.dtype) for blocks in plan.blocks):
        return False
    groups_or_sorts = any(r.aggregation.terms.by or r.statistic.held_bytes for r in requests)
    is_uploaded = device == "gpu" and not groups_or_sorts
    return any(blocks.is_on_device or is_uploaded for blocks in plan.blocks)
