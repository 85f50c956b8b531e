"""The tasks of a scan: for each pass, a task for each box and a tree of merges for each tile."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from operator import getitem
from typing import Protocol, TypeAlias

from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, List, Task, TaskRef

from dask_zarrops.execute.layers import LayerBuilder, NamedTask, Skipped, Tasks
from dask_zarrops.execute.pieces import Piece, pieces_in
from dask_zarrops.execute.relayout.graph import shuffled, spilled
from dask_zarrops.execute.relayout.tasks import Spill, open_scratch
from dask_zarrops.execute.scans import samples as moving
from dask_zarrops.execute.scans import tasks
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.positions import Selection, chosen, hull, shifted
from dask_zarrops.planner.requests import Output, Request, Scan
from dask_zarrops.reducers.quantiles.samples import Samples
from dask_zarrops.storage import grid

TileKey: TypeAlias = tuple[tuple[int, ...], Shape]
"""Some kept axes, in rising order, and an index along each."""

Fallback: TypeAlias = Callable[[Sequence[object]], Sequence[object]]
"""Makes the blocks with some keys in another way, if a function has belied its declaration."""


class OutputLayer(MaterializedLayer):
    """The blocks of a function's result. The plugin makes them again where they can share a read."""

    def __init__(self, mapping: Tasks, output: Output) -> None:
        super().__init__(mapping)
        self.output = output


class Replay(Protocol):
    def __call__(self, condition: str) -> tuple[HighLevelGraph, dict[str, str]]:
        """Return a copy of the plan's dask arrays that waits for this key, and their names in it."""


class ScanGraph(LayerBuilder):
    """The layers that answer some requests with one read.

    Its keys depend on all its requests, so that no key ever stands for two different tasks.
    """

    def __init__(
        self, requests: Sequence[Request], scan: Scan, replay: Replay | None = None
    ) -> None:
        self.requests, self.scan = requests, scan
        token = tokenize([request.token for request in requests])
        calls_functions = any(request.functions for request in requests)
        super().__init__(token, takes_blocks=bool(scan.plan.blocks), may_skip=calls_functions)
        self._numbers = {request.token: n for n, request in enumerate(self.requests)}
        self._replay = replay
        self._passes: dict[TileKey, list[TaskRef]] = defaultdict(list)
        self._extents: dict[int, TaskRef] = {}
        self._add_tasks()

    def add_output(
        self, output: Output, is_a_function: bool = False, fallback: Fallback | None = None
    ) -> None:
        """Add the layer of a result's blocks. That of a public function is an ``OutputLayer``."""
        number, aggregation = self._numbers[output.request.token], output.request.aggregation
        tiles = self.scan.partition.along(aggregation.result_axes)
        rising = sorted(aggregation.result_axes)

        # Where one block takes every tile and all their states are small, it finishes them itself.
        is_one = all(len(sizes) == 1 for sizes in output.chunks or [()])
        all_bytes = output.request.statistic.nbytes(prod(aggregation.result_shape))
        is_inline = (
            is_one and all_bytes <= self.scan.settings.batch_bytes and aggregation.result_axes
        )

        def result(index: Shape) -> TaskRef | Task:
            key = (
                self.name("result"),
                number,
                *(index[aggregation.result_axes.index(a)] for a in rising),
            )
            return self.layers[self.name("result")][key] if is_inline else TaskRef(key)

        blocks = Partition.of_blocks(output.chunks or tuple((n[0],) for n in tiles.chunks))
        for index in output.indices() if output.chunks else blocks.indices():
            box = blocks.box(index)
            cells: Selection = box
            if aggregation.places and output.chunks and all(box):
                cells = (*map(chosen, aggregation.places, box), *box[len(aggregation.places) :])
            parts = _parts_of(cells, tiles)
            arguments = (
                DataNode(None, value)
                for value in (output.finish, grid.shape_of(box), [*parts.values()])
            )
            self.add(output.key(index), tasks.block_of, *arguments, *map(result, parts))
        if fallback:
            self._add_check(fallback)
        block_tasks, self.tasks = self.tasks, {}
        self.layers[output.name] = (
            OutputLayer(block_tasks, output) if is_a_function else MaterializedLayer(block_tasks)
        )
        self.dependencies[output.name] = {
            self.name("result"),
            *self.dependencies[self.name("result")],
        }

    def _add_check(self, fallback: Fallback) -> None:
        """Make the blocks just added wait for one task, which sees whether they can all be trusted."""
        keys, blocks = list(self.tasks), list(self.tasks.values())
        name = f"zarr-check-{tokenize(self.token, repr(keys))}"
        spare = DataNode(None, partial(fallback, keys))
        self.tasks = {key: Task(key, getitem, TaskRef(name), n) for n, key in enumerate(keys)}
        self.tasks[name] = Task(name, _or_else, spare, *blocks)

    def _add_tasks(self) -> None:
        plan, first = self.scan.plan, self.name("reducer")
        self.tasks[self.name("plan")] = DataNode(self.name("plan"), self.scan)
        for number, request in enumerate(self.requests):
            key = self._statistic(number).key
            maker = request.maker and request.maker.substitute({}, key=key)
            self.tasks[key] = maker or DataNode(key, request.statistic)
        reducers = self.add(
            first, tasks.first_reducers, *map(self._statistic, range(len(self.requests)))
        )
        self.end_layer(first, {name for request in self.requests for name in request.needs})
        names = {blocks.token: blocks.token for blocks in plan.blocks}
        operands = {source.token for source in plan.computed}
        after = {first, *operands}
        if self.scan.slabs:
            last = self._add_relayout(reducers, names, after | set(names))
        else:
            last = self._add_pass(0, lambda _: [reducers], names, after | set(names))
        for depth in range(1, max(request.statistic.passes for request in self.requests)):
            following, condition = self._add_following(depth), self.name("reducer", depth)
            self.add(
                condition, tasks.any_reducers, *(ref for refs in following.values() for ref in refs)
            )
            self.end_layer(condition, {last})
            after = {condition, *operands}
            if self._replay:
                copy, names = self._replay(condition)
                self.layers |= copy.layers
                self.dependencies |= copy.dependencies
                after |= set(copy.layers)
            last = self._add_pass(depth, following.__getitem__, names, after)
        for number, tile in self._tiles():
            self._add_step(self.name("result"), tasks.result_of, number, tile)
        self.end_layer(self.name("result"), {last})

    def _add_pass(
        self,
        depth: int,
        reducers_for: Callable[[TileKey], list[TaskRef]],
        names: dict[str, str],
        after: set[str],
    ) -> str:
        groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for number, request in enumerate(self.requests):
            if depth < request.statistic.passes:
                groups[tuple(sorted(request.aggregation.result_axes))].append(number)
        labels = {self.requests[n].statistic.label for numbers in groups.values() for n in numbers}
        name = self.name(labels.pop() if len(labels) == 1 else "scan", depth)
        below: dict[TileKey, list[TaskRef]] = defaultdict(list)
        for position, indices in enumerate(self.scan.shares()):
            tiles = [(kept, tuple(indices[0][axis] for axis in kept)) for kept in groups]
            reducers = {ref.key: ref for tile in tiles for ref in reducers_for(tile)}.values()
            each = [self._box_arguments(index, reducers, names) for index in indices]
            if len(each) == 1:
                partials = self.add_reader((name, position), tasks.scan_box, *each[0])
            else:
                plan, _, refs, _ = each[0]
                blocks = List(*(arguments[-1] for arguments in each))
                partials = self.add(
                    (name, position), tasks.scan_blocks, plan, DataNode(None, indices), refs, blocks
                )
            for tile in tiles:
                below[tile].append(partials)
        for position, (tile, parts) in enumerate(below.items()):
            self._passes[tile].append(
                self._add_tree(depth, position, groups[tile[0]], reducers_for(tile), parts)
            )
        if not depth:
            self._add_extents()
        return self.end_layer(name, after)

    def _box_arguments(
        self,
        index: Shape,
        reducers: Iterable[TaskRef],
        names: dict[str, str],
    ) -> tuple[object, ...]:
        blocks = [
            TaskRef((names[b.token], *(i if len(c) > 1 else 0 for i, c in zip(index, b.chunks))))
            for b in self.scan.plan.blocks
        ]
        operands = map(TaskRef, self.scan.operand_keys(index))
        return TaskRef(self.name("plan")), index, List(*reducers), List(*blocks, *operands)

    def _add_relayout(self, reducers: TaskRef, names: dict[str, str], after: set[str]) -> str:
        """Add, in place of a pass, tasks that read the request's samples in slabs and move them to tiles."""
        (request,), scan = self.requests, self.scan
        (samples,), ndim = request.statistic.first(), len(scan.plan.shape)
        assert isinstance(samples, Samples)
        slabs = {
            index[:ndim]: (moving.read_slab, *self._box_arguments(index, [reducers], names))
            for index in scan.boxes_read.indices()
        }
        relayouts = moving.relayouts_for(scan, samples)
        if scan.settings.is_on_cluster:
            remainder, arrays, after = shuffled(self, relayouts, slabs, after)
        else:
            spill, key = DataNode(None, Spill(relayouts)), self.name("scratch")
            scratch = self.add(key, open_scratch, key, scan.settings.scratch, spill)
            remainder, arrays = spilled(self, spill, scratch, slabs)
        name, kept = self.name(request.statistic.label), tuple(sorted(request.aggregation.kept))
        rising = tuple(sorted(request.aggregation.result_axes))
        for position, index in enumerate(scan.partition.indices()):
            partials = self.add(
                (name, position), moving.as_partials, kept, remainder, arrays(index[:ndim])
            )
            self._passes[rising, tuple(index[axis] for axis in rising)].append(partials)
        return self.end_layer(name, after)

    def _add_tree(
        self,
        depth: int,
        tile: int,
        numbers: list[int],
        reducers: list[TaskRef],
        parts: list[TaskRef],
    ) -> TaskRef:
        name, width, level = self.name("merge", depth), self.scan.merge_width, 0
        while len(parts) > 1:
            groups = [parts[start : start + width] for start in range(0, len(parts), width)]
            parts, level = [], level + 1
            for position, group in enumerate(groups):
                key = name, tile, level, position
                self.tasks[key] = NamedTask(
                    key, self.guarded(tasks.merge), tuple(numbers), List(*reducers), *group
                )
                parts.append(TaskRef(key))
        return parts[0]

    def _add_extents(self) -> None:
        name, each = self.name("range"), defaultdict(list)
        for number, tile in self._tiles():
            if self.requests[number].statistic.needs_extents:
                arguments = number, self._statistic(number), self._passes[tile][0]
                each[number].append(
                    self.add((name, number, 0, *tile[1]), tasks.extents_in, *arguments)
                )
        self._extents = {
            n: self.add((name, n), tasks.joined_extents, *refs) for n, refs in each.items()
        }

    def _add_following(self, depth: int) -> dict[TileKey, list[TaskRef]]:
        """For each tile, the tasks that choose its reducers for a later pass."""
        following = defaultdict(list)
        for number, tile in self._tiles():
            if depth < self.requests[number].statistic.passes:
                name = self.name("reducer", depth)
                following[tile].append(self._add_step(name, tasks.following_reducers, number, tile))
        return following

    def _add_step(
        self, name: str, function: Callable[..., object], number: int, tile: TileKey
    ) -> TaskRef:
        """Add a task that takes all that is known of one request's cells in a tile."""
        request, (rising, index) = self.requests[number], tile
        shape = grid.shape_of(self.scan.partition.along(rising).box(index))
        order = tuple(map(rising.index, request.aggregation.result_axes))
        known = self._extents.get(number, ()), *self._passes[tile][: request.statistic.passes]
        cells = tasks.Tile(number, shape, order, self.scan.workload)
        return self.add((name, number, *index), function, cells, self._statistic(number), *known)

    def _tiles(self) -> list[tuple[int, TileKey]]:
        return [
            (number, (kept, index))
            for number, request in enumerate(self.requests)
            for kept in [tuple(sorted(request.aggregation.result_axes))]
            for index in self.scan.partition.along(kept).indices()
        ]

    def _statistic(self, number: int) -> TaskRef:
        return TaskRef((self.name("statistic"), number))


def _or_else(fallback: Callable[[], Sequence[object]], *blocks: object) -> Sequence[object]:
    return fallback() if any(block is Skipped for block in blocks) else blocks


def _parts_of(cells: Selection, tiles: Partition) -> dict[Shape, Piece]:
    """Return, for each tile that has some of these cells, where those go and where it has them."""
    if not all(cells):  # An empty block still takes its dtype from a tile.
        nothing = tuple(range(0) for _ in cells)
        return {(0,) * len(cells): Piece(nothing, nothing)}
    parts = {}
    for places, positions in pieces_in(tiles, cells):
        index = next(tiles.meeting(tuple(map(hull, positions))))
        inside = (shifted(along, -span.start) for along, span in zip(positions, tiles.box(index)))
        parts[index] = Piece(places, tuple(inside))
    return parts
