"""The tasks of a write, and running them between its beginning and its commit."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from dask_zarrops.config import Settings
from dask_zarrops.errors import DataChangedError, TargetError
from dask_zarrops.execute.layers import Compute, LayerBuilder, NamedTask, Skipped, unless_skipped
from dask_zarrops.execute.reading import ViewReader
from dask_zarrops.execute.relayout.graph import Slabs, spilled
from dask_zarrops.execute.relayout.pieces import Relayout
from dask_zarrops.execute.relayout.scratch import Scratch
from dask_zarrops.execute.relayout.tasks import Spill
from dask_zarrops.metrics import metered
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.partition import MAX_BATCHES, share
from dask_zarrops.planner.windows import workload_of_blocks
from dask_zarrops.planner.writing import batches_of, slabs_of_blocks, slabs_of_view
from dask_zarrops.storage.grid import box_of
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.write import relayout
from dask_zarrops.write.commit.destination import Destination
from dask_zarrops.write.commit.progress import WriteProgress
from dask_zarrops.write.conversion import Conversion
from dask_zarrops.write.plan import Gathered, Reader, WritePlan, write_regions
from dask_zarrops.write.relayout import RelayoutNote
from dask_zarrops.write.sizes import staging
from dask_zarrops.write.sizes.pieces import Pieces
from dask_zarrops.write.sizes.tiling import GridTiling, PieceExtent, Tiling

Nodes = dict[str, Node]
PlanFor = Callable[[Tiling], WritePlan]


_MAX_LAYERED = 32
"""The graphs of more sources are made one layer, which Dask culls quickly but the plugin cannot fuse."""


class _LatePlan(NamedTuple):
    """What the write tasks of a staged write share, once every block is staged."""

    plan: WritePlan
    reader: Reader
    progress: WriteProgress


class WriteLayer(MaterializedLayer):
    """The tasks of one write. ``explain`` recognises it, and reports its changes of layout."""

    def __init__(self, mapping: dict[Any, Any], relayouts: list[RelayoutNote]) -> None:
        super().__init__(mapping)
        self.relayouts = relayouts


class WriteGraph:
    """Collects the tasks that write one or several arrays to a destination.

    With ``lazy`` the beginning and the commit are tasks; otherwise the caller's process does them.
    All its tasks are in one layer, since Dask's culling takes quadratic time in their number.
    """

    def __init__(
        self, destination: Destination, settings: Settings, nodes: Nodes, lazy: bool = False
    ) -> None:
        """``nodes`` is empty if the shape will be known only after staging."""
        self._destination, self._settings = destination, settings
        self._nodes, self._lazy = nodes, lazy
        self.progress = WriteProgress(destination)
        self._tasks: dict[Any, Any] = {}
        self._sources: dict[str, HighLevelGraph] = {}
        self._results: list[Any] = []
        self._checks: list[Any] = []
        self._late_plan: str | None = None
        self._planned_bytes = 0
        self._scratches: list[tuple[Scratch, RelayoutNote]] = []
        self._last_removal: list[TaskRef] = []
        self._name_count = 0
        self._begun = self._name("begin")

    def add_reader(self, plan: WritePlan, reader: Reader) -> None:
        """Add tasks that each read a run of regions for themselves."""
        self._results += self._in_batches("write", write_regions, plan, reader, self.progress)

    def add_view(self, plan: WritePlan, view: ArrayView) -> None:
        """Add tasks that read a view, by a change of layout if chunks would be decoded many times."""
        reader = ViewReader(view, workload_of_blocks(view, self._settings))
        if slabs := slabs_of_view(plan.sink, view, self._settings):
            layout = Relayout(slabs, plan.sink.tiles, view.dtype)
            if scratch := self._scratch_for(plan, layout, relayout.note_of(layout, view)):
                shared = self._once_begun(reader)
                reads = {
                    index: (relayout.slab_of_view, shared, DataNode(None, slabs.box(index)))
                    for index in slabs.indices()
                }
                return self._add_relayout(plan, layout, scratch, reads, takes_blocks=False)
        self.add_reader(plan, reader)

    def add_check(self, plan: WritePlan, check: Callable[..., None], reference: object) -> None:
        """Add tasks that call ``check`` on every run of regions, between the write and the commit."""
        self._checks += self._in_batches("verify", check, plan, reference, WriteProgress())

    def add_blocks(
        self,
        plan: WritePlan,
        pieces: Pieces,
        extents: Sequence[PieceExtent],
        tiling: Tiling,
        conversion: Conversion,
    ) -> None:
        """Add a task for each region, which takes the blocks that reach into it."""
        checked = self._name("check")
        self._sources[pieces.array.name] = pieces.array.__dask_graph__()
        for piece, (key, extent) in enumerate(zip(pieces.keys, extents)):
            self._add(Task((checked, piece), conversion, TaskRef(key), extent))
        # No region takes a block that was resolved as empty, but it has to be seen to be empty.
        self._results += [(checked, piece) for piece, extent in enumerate(extents) if 0 in extent]
        is_grid = isinstance(tiling, GridTiling)
        if is_grid and (slabs := slabs_of_blocks(plan.sink, tiling.chunks, self._settings)):
            layout = Relayout(slabs, plan.sink.tiles, plan.layout.dtype)
            if scratch := self._scratch_for(plan, layout, relayout.note_of(layout)):
                reads = {
                    index: (relayout.slab_of_block, TaskRef((checked, piece)))
                    for piece, index in enumerate(slabs.indices())
                }
                return self._add_relayout(plan, layout, scratch, reads, takes_blocks=True)
        shared, name = self._shared(plan, tiling), self._name("write")
        numbers = self.progress.missing(plan, range(plan.sink.region_count))
        self._planned_bytes += plan.sink.bytes_in(numbers)
        for number, region in zip(numbers, plan.sink.regions(numbers)):
            used = tuple(
                dict.fromkeys(portion.piece for portion in tiling.portions(box_of(region)))
            )
            blocks = [TaskRef((checked, piece)) for piece in used]
            task = Task((name, number), _unless_done, _from_blocks, shared, number, used, *blocks)
            self._results.append(self._add(task))

    def add_staged(
        self, plan_for: PlanFor, pieces: Pieces, extents: Sequence[Any], conversion: Conversion
    ) -> None:
        """Stage every block, then work out the layout, then assemble the regions from the store."""
        staged = self._stage(pieces, extents, conversion)
        late = self._shared(self._destination, plan_for, pieces.tiler(), conversion, self.progress)
        self._late_plan = self._single("layout", _unless_done, _lay_out, late, *staged)
        name, count = self._name("write"), min(MAX_BATCHES, max(2, len(staged)))
        for n in range(count):
            arguments = _from_stage, TaskRef(self._late_plan), count, n
            task = NamedTask((name, n), _unless_done, *arguments, _data_producer=True)
            self._results.append(self._add(task))

    def whole(self) -> tuple[str, HighLevelGraph]:
        """Return the last key and the graph of the whole write, for one that was made ``lazy``."""
        destination = self._destination
        self._add(NamedTask(self._begun, _begin, destination, DataNode(None, self._early_nodes)))
        written = TaskRef(self._written(self._results))
        key = self._single("commit", _commit, destination, TaskRef(self._begun), written)
        return key, self._graph(key)

    def run(
        self, compute: Compute, keep_progress: bool, checks: Sequence[Callable[[], None]] = ()
    ) -> None:
        """Begin the write, compute it, verify it by ``add_check``'s tasks and ``checks``, and commit."""
        destination = self._destination
        written, checked = self._written(self._results), self._written(self._checks)
        keep_progress &= not destination.target.is_transactional
        if not destination.begin():
            return
        with metered() as meter:
            meter["planned-bytes"] += self._planned_bytes
        checking = False
        try:
            if self._early_nodes:
                destination.prepare(self._nodes)
            nodes = compute(written, self._graph(written))
            checking = True
            if self._checks:
                compute(checked, self._graph(checked))
            for check in checks:
                check()
        except BaseException as error:
            destination.workspace.stop()
            for scratch, _ in self._scratches:
                scratch.remove()
            # Resuming would trust what may have failed a check, or be refused again.
            suspect = isinstance(error, DataChangedError | TargetError) or (
                checking and isinstance(error, Exception)
            )
            if suspect or not keep_progress:
                with suppress(OSError):  # The first error is the one to report.
                    destination.abandon()
            raise
        destination.commit(nodes)

    @property
    def _early_nodes(self) -> Nodes:
        """The metadata, unless the target must be left alone until every block is staged."""
        return {} if self._late_plan else self._nodes

    def _stage(
        self, pieces: Pieces, extents: Sequence[Any], conversion: Conversion
    ) -> list[TaskRef]:
        """Add the tasks that stage the pieces. Each gives a list of what it staged."""
        workspace, name = self._destination.workspace, self._name("stage")
        tasks: list[Task] = []
        if masked := pieces.masked:
            shared = self._shared(workspace, conversion, masked)
            for n, numbers in enumerate(masked.batches(self._settings.batch_bytes)):
                expected = DataNode(None, {piece: extents[piece] for piece in numbers})
                call = staging.stage_runs, shared, expected
                tasks.append(NamedTask((name, n), _unless_done, *call, _data_producer=True))
        else:
            self._sources[pieces.array.name] = pieces.array.__dask_graph__()
            shared, done = self._shared(workspace, conversion), self.progress.keys
            for piece, (key, extent) in enumerate(zip(pieces.keys, extents)):
                block = [] if staging.note_key(workspace, piece) in done else [TaskRef(key)]
                arguments = staging.stage_block, shared, piece, extent, *block
                tasks.append(Task((name, piece), _unless_done, *arguments))
        return [TaskRef(self._add(task)) for task in tasks]

    def _scratch_for(self, plan: WritePlan, layout: Relayout, note: RelayoutNote) -> Scratch | None:
        scratch = relayout.scratch_for(plan.workspace, layout, self._settings, len(self._scratches))
        if scratch:
            self._scratches.append((scratch, note))
        return scratch

    def _add_relayout(
        self, plan: WritePlan, layout: Relayout, scratch: Scratch, slabs: Slabs, takes_blocks: bool
    ) -> None:
        """Add tasks that save the source's slabs, write each region from those, and remove them.

        A resumed write saves again the slabs that it still needs. One array spills at a time.
        """
        numbers = self.progress.missing(plan, range(plan.sink.region_count))
        self._planned_bytes += plan.sink.bytes_in(numbers)
        key, place = self._name("scratch"), self._shared(scratch, after=self._last_removal)
        folder = TaskRef(self._add(NamedTask(key, _unless_done, _opened, place, key, self._lazy)))
        spill = self._once_begun(Spill([layout], partial(plan.workspace.task, in_area=True)))
        needed = {at: slabs[at] for at in relayout.slabs_meeting(layout, plan.sink, numbers)}
        built = LayerBuilder(self._token(), takes_blocks=takes_blocks, may_skip=True)
        _, tile_at = spilled(built, spill, folder, needed)
        self._tasks |= built.tasks
        shared, name, written = self._once_begun(plan), self._name("write"), []
        indices = list(layout.tiles.indices())
        for n in numbers:
            arguments = relayout.write_tile, shared, n, tile_at(indices[n])
            task = NamedTask((name, n), unless_skipped, *arguments, _data_producer=True)
            written.append(TaskRef(self._add(task)))
        removal = self._single("remove", _remove, folder, *written)
        self._last_removal = [TaskRef(removal)]
        self._results.append(removal)

    def _in_batches(
        self,
        verb: str,
        action: Callable[..., None],
        plan: WritePlan,
        source: object,
        done: WriteProgress,
    ) -> list[Any]:
        shared, name, keys = self._shared(plan, source), self._name(verb), []
        batches = batches_of(plan.sink, self._settings, plan.workspace.location.is_remote)
        for number, batch in enumerate(batches):
            if regions := done.missing(plan, batch):
                self._planned_bytes += plan.sink.bytes_in(regions)
                task = NamedTask(
                    (name, number), _unless_done, action, shared, regions, _data_producer=True
                )
                keys.append(self._add(task))
        return keys

    def _written(self, results: list[Any]) -> str:
        """Add a task that waits for these results and gives the metadata to commit; return its key."""
        late = TaskRef(self._late_plan) if self._late_plan else None
        return self._single(
            "written", _nodes, DataNode(None, self._nodes), late, *map(TaskRef, results)
        )

    def _graph(self, key: str) -> HighLevelGraph:
        sources = self._sources
        layers = {name: layer for graph in sources.values() for name, layer in graph.layers.items()}
        needs = {
            name: used for graph in sources.values() for name, used in graph.dependencies.items()
        }
        if len(sources) > _MAX_LAYERED:
            flat = MaterializedLayer({k: v for layer in layers.values() for k, v in layer.items()})
            layers, needs, sources = {f"{key}-blocks": flat}, {f"{key}-blocks": set()}, {}
        write_layer = WriteLayer(self._tasks, [note for _, note in self._scratches])
        after = set(sources or layers)
        return HighLevelGraph({**layers, key: write_layer}, {**needs, key: after})

    def _name(self, word: str) -> str:
        return f"zarr-{word}-{self._token()}"

    def _token(self) -> str:
        self._name_count += 1
        return f"{self._destination.workspace.attempt}-{self._name_count}"

    def _add(self, task: Task) -> Any:
        self._tasks[task.key] = task
        return task.key

    def _single(self, word: str, function: Any, *arguments: Any) -> str:
        return self._add(NamedTask(self._name(word), function, *arguments))

    def _shared(self, *contents: Any, after: Sequence[TaskRef] = ()) -> TaskRef:
        """Add a task that gives the first arguments for ``_unless_done``."""
        return self._once_begun(contents, after)

    def _once_begun(self, value: object, after: Sequence[TaskRef] = ()) -> TaskRef:
        """Add a task that gives a value once the write has begun, or ``Skipped`` if it is complete."""
        begun = TaskRef(self._begun) if self._lazy else True
        return TaskRef(self._single("plan", _if_begun, DataNode(None, value), begun, *after))


def _begin(destination: Destination, nodes: Nodes) -> bool:
    if (begun := destination.begin()) and nodes:
        destination.prepare(nodes)
    return begun


def _commit(destination: Destination, begun: bool, nodes: Nodes) -> None:
    if begun:
        destination.commit(nodes)


def _if_begun(contents: Any, begun: bool, *_: object) -> Any:
    return contents if begun else Skipped


def _opened(scratch: Scratch, key: str, lazy: bool) -> Scratch:
    """Make the scratch folder. We never see a lazy write fail, so there it goes with this result."""
    return scratch.made().removed_when_dropped(key) if lazy else scratch.made()


def _remove(scratch: Scratch | type[Skipped], *_: object) -> None:
    if isinstance(scratch, Scratch):
        scratch.remove()


def _unless_done(function: Callable[..., Any], shared: Any, *arguments: Any) -> Any:
    """Call it with what ``_shared`` gave and the other arguments, unless the write is complete."""
    return Skipped if shared is Skipped else function(*shared, *arguments)


def _nodes(nodes: Nodes, late: object, *_: object) -> Nodes:
    return {"": late.plan.node} if isinstance(late, _LatePlan) else nodes


def _from_blocks(
    plan: WritePlan, tiling: Tiling, number: int, used: tuple[int, ...], *blocks: Any
) -> None:
    write_regions(plan, Gathered(tiling, dict(zip(used, blocks))), [number])


def _lay_out(
    destination: Destination,
    plan_for: PlanFor,
    tiler: Callable[[Sequence[PieceExtent]], Tiling],
    conversion: Conversion,
    progress: WriteProgress,
    *batches: list[staging.Staged],
) -> _LatePlan:
    """Plan a staged write from its pieces' extents. The old data may go now that all is read."""
    staged = [piece for batch in batches for piece in batch]
    tiling = tiler([piece.extent for piece in staged])
    plan = plan_for(tiling)
    destination.prepare({"": plan.node})
    reader = staging.StagedReader(plan.workspace, tiling, staged, conversion.dtype, conversion.fill)
    return _LatePlan(plan, reader, progress)


def _from_stage(
    plan: WritePlan, reader: Reader, progress: WriteProgress, count: int, number: int
) -> None:
    write_regions(
        plan, reader, progress.missing(plan, share(plan.sink.region_count, count, number))
    )
