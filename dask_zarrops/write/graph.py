"""The tasks of a write, and running them between its beginning and its commit."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any

from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from dask_zarrops.config import Settings
from dask_zarrops.errors import DataChangedError
from dask_zarrops.metrics import metered
from dask_zarrops.rewrite.results import ArrayDelayed
from dask_zarrops.scan.graph import NamedTask
from dask_zarrops.scan.plan import MAX_BATCHES, batch_count, share
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.write.commit.destination import Destination
from dask_zarrops.write.commit.progress import Progress
from dask_zarrops.write.conversion import Conversion
from dask_zarrops.write.plan import Gathered, Reader, WritePlan, box_of, verify_units, write_units
from dask_zarrops.write.sizes import staging
from dask_zarrops.write.sizes.pieces import Pieces
from dask_zarrops.write.sizes.tiling import Extent, Tiling

PlanFor = Callable[[Tiling], WritePlan]


class WriteGraph:
    """With ``lazy`` the beginning and the commit are tasks; otherwise the caller's process does them."""

    def __init__(
        self, destination: Destination, settings: Settings, lazy: bool = False, verify: bool = False
    ) -> None:
        self._destination, self._settings = destination, settings
        self._action, self._verb = (verify_units, "verify") if verify else (write_units, "write")
        resuming = not verify and destination.is_resuming()
        self.progress = Progress(destination.workspace if resuming else None)
        self._layers: dict[str, Layer] = {}
        self._needs: dict[str, set[str]] = {}
        self._sources: list[HighLevelGraph] = []
        self._results: list[Any] = []
        self._late_job: str | None = None
        self._planned_bytes = 0
        self._begun = self._single("begin", destination.begin) if lazy else None

    def add_reader(self, job: WritePlan, reader: Reader) -> None:
        """Tasks that each read a run of units for themselves."""
        plan = self._plan(job, reader)
        unit_bytes = max(64 << 10, prod(job.unit) * job.layout.dtype.itemsize)
        count = batch_count(unit_bytes * job.unit_count, job.unit_count, self._settings.batch_bytes)
        name, tasks = self._name(self._verb), {}
        for number in range(count):
            if units := self.progress.missing(job, share(job.unit_count, count, number)):
                self._planned_bytes += job.bytes_in(units)
                arguments = self._action, TaskRef(plan), units
                tasks[name, number] = NamedTask(
                    (name, number), _from_reader, *arguments, _data_producer=True
                )
        self._results += self._add(name, tasks, {plan})

    def add_blocks(
        self,
        job: WritePlan,
        pieces: Pieces,
        extents: Sequence[Extent],
        tiling: Tiling,
        conversion: Conversion,
    ) -> None:
        """A task for each unit, which takes the blocks that reach into it."""
        checked = self._name("check")
        self._sources.append(pieces.array.__dask_graph__())
        checks = {
            (checked, piece): Task((checked, piece), conversion, TaskRef(key), extent)
            for piece, (key, extent) in enumerate(zip(pieces.keys, extents))
        }
        self._add(checked, checks, {pieces.array.name})
        # No unit takes a block that was resolved as empty, but it has to be seen to be empty.
        self._results += [(checked, piece) for piece, extent in enumerate(extents) if 0 in extent]
        plan = self._plan(job, tiling)
        name, tasks = self._name(self._verb), {}
        numbers = self.progress.missing(job, range(job.unit_count))
        self._planned_bytes += job.bytes_in(numbers)
        for number, unit in zip(numbers, job.units(numbers)):
            used = tuple(dict.fromkeys(portion.piece for portion in tiling.portions(box_of(unit))))
            blocks = [TaskRef((checked, piece)) for piece in used]
            tasks[name, number] = Task(
                (name, number), _from_blocks, self._action, TaskRef(plan), number, used, *blocks
            )
        self._results += self._add(name, tasks, {plan, checked})

    def add_staged(
        self, job_for: PlanFor, pieces: Pieces, extents: Sequence[Any], conversion: Conversion
    ) -> None:
        """Stage every block, then work out the layout, then assemble the units from the store."""
        workspace = self._destination.workspace
        self._sources.append(pieces.array.__dask_graph__())
        plan, name, tasks = self._plan(workspace, conversion), self._name("stage"), {}
        for piece, (key, extent) in enumerate(zip(pieces.keys, extents)):
            block = (
                [] if staging.note_key(workspace, piece) in self.progress.keys else [TaskRef(key)]
            )
            tasks[name, piece] = Task(
                (name, piece), staging.stage, TaskRef(plan), piece, extent, *block
            )
        staged = map(TaskRef, self._add(name, tasks, {plan, pieces.array.name}))
        arguments = job_for, pieces.tiler(), conversion, self.progress, *staged
        self._late_job = self._single("layout", _lay_out, *arguments, after={name})
        name, count = self._name("write"), min(MAX_BATCHES, max(2, len(tasks)))
        tasks = {
            (name, n): NamedTask(
                (name, n), _from_stage, TaskRef(self._late_job), count, n, _data_producer=True
            )
            for n in range(count)
        }
        self._results += self._add(name, tasks, {self._late_job})

    def delayed(self, nodes: dict[str, Node]) -> Delayed:
        """The whole write, for a graph that was made ``lazy``."""
        written = self._written(nodes)
        return self._collection(
            self._single("commit", self._destination.commit, TaskRef(written), after={written})
        )

    def run(
        self, nodes: dict[str, Node], keep_progress: bool, check: "WriteGraph | None" = None
    ) -> None:
        """Begin, compute, run the ``check`` if there is one, and commit."""
        destination = self._destination
        work = self._collection(self._written(nodes))
        destination.begin()
        with metered() as meter:
            meter["planned-bytes"] += self._planned_bytes + (check._planned_bytes if check else 0)
        try:
            nodes = work.compute()
            if check is not None:
                keep_progress = False  # Resuming would trust what may have failed the check.
                check._collection(check._written(nodes)).compute()
        except BaseException as error:
            destination.workspace.stop()
            interrupted = check is not None and isinstance(error, KeyboardInterrupt)
            if not (keep_progress or interrupted) or isinstance(error, DataChangedError):
                with suppress(OSError):  # The first error is the one to report.
                    destination.abandon()
            raise
        destination.commit(nodes)

    def _written(self, nodes: dict[str, Node]) -> str:
        late = TaskRef(self._late_job) if self._late_job else None
        results = map(TaskRef, [*self._results, *filter(None, [self._begun])])
        return self._single(
            "written", _nodes, DataNode(None, nodes), late, *results, after=set(self._layers)
        )

    def _collection(self, key: str) -> Delayed:
        return ArrayDelayed(
            key, HighLevelGraph.merge(*self._sources, HighLevelGraph(self._layers, self._needs))
        )

    def _name(self, word: str) -> str:
        token = tokenize(self._destination.workspace.attempt, self._verb, len(self._layers))
        return f"zarr-{word}-{token}"

    def _add(self, name: str, tasks: dict[Any, Any], after: set[str]) -> list[Any]:
        self._layers[name], self._needs[name] = MaterializedLayer(tasks), after
        return list(tasks)

    def _single(
        self, word: str, function: Any, *arguments: Any, after: set[str] | None = None
    ) -> str:
        name = self._name(word)
        self._add(name, {name: NamedTask(name, function, *arguments)}, after or set())
        return name

    def _plan(self, *contents: Any) -> str:
        """What a layer's tasks share, held back until the write has begun."""
        begun = {self._begun} if self._begun else set()
        return self._single(
            "plan", _first, DataNode(None, contents), *map(TaskRef, begun), after=begun
        )


def _first(value: Any, *_: Any) -> Any:
    return value


def _nodes(nodes: dict[str, Node], late: Any, *_: Any) -> dict[str, Node]:
    return nodes if late is None else {"": late[0].node}


def _from_reader(action: Any, plan: tuple[WritePlan, Reader], numbers: Sequence[int]) -> None:
    action(*plan, numbers)


def _from_blocks(
    action: Any, plan: tuple[WritePlan, Tiling], number: int, used: tuple[int, ...], *blocks: Any
) -> None:
    action(plan[0], Gathered(plan[1], dict(zip(used, blocks))), [number])


def _lay_out(
    job_for: PlanFor,
    tiler: Any,
    conversion: Conversion,
    progress: Progress,
    *staged: staging.Staged,
) -> tuple[WritePlan, Reader, Progress]:
    tiling = tiler([piece.extent for piece in staged])
    job = job_for(tiling)
    return (
        job,
        staging.StagedReader(job.workspace, tiling, staged, conversion.dtype, conversion.fill),
        progress,
    )


def _from_stage(plan: tuple[WritePlan, Reader, Progress], count: int, number: int) -> None:
    job, reader, progress = plan
    write_units(job, reader, progress.missing(job, share(job.unit_count, count, number)))
