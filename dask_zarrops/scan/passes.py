"""The graph of a statistic that may need several passes over its source."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from dask.array.core import Array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.task_spec import Task, TaskRef

from dask_zarrops.errors import DataChangedError
from dask_zarrops.scan.graph import Question, ScanLayer, block_tasks
from dask_zarrops.scan.plan import BlockScan, ChunkScan, Outcome, Query, Reducers

Answers: TypeAlias = Sequence[list[Any]]
"""For each pass so far, the Outcome of each group, or None where it had no reducer."""


class Statistic(Protocol):
    @property
    def passes(self) -> int:
        """The most that it can need. A pass whose reducers are None reads nothing."""

    def reducers(self, answers: Answers) -> Reducers: ...

    def result(self, answers: Answers) -> Any: ...

    def state_bytes(self, count: int) -> int:
        """The most memory that a group of this many values needs."""


class Replay(Protocol):
    def __call__(self, arrays: Sequence[Array], gate: str) -> tuple[HighLevelGraph, list[str]]:
        """A second copy of the arrays' graph that waits for ``gate``, and the copies' names."""


@dataclass(frozen=True, eq=False)
class Blocks:
    """Dask arrays to scan block by block."""

    scan: BlockScan
    arrays: tuple[Array, ...]
    replay: Replay


def statistic_graph(
    label: str, statistic: Statistic, source: ChunkScan | Blocks, query: Query
) -> tuple[HighLevelGraph, str]:
    """The graph, and the key of the statistic's result."""
    if isinstance(source, ChunkScan):
        token = tokenize(label, statistic, source.token, query)
        graphs = []
    else:
        token = tokenize(label, statistic, source.scan, [a.name for a in source.arrays], query)
        graphs = [array.__dask_graph__() for array in source.arrays]
    layers: dict[str, Layer] = {}
    needs: dict[str, set[str]] = {}
    answers: list[str] = []

    def add_step(key: str, function: Any) -> None:
        task = Task(key, function, statistic, *map(TaskRef, answers))
        layers[key], needs[key] = MaterializedLayer({key: task}), set(answers)

    for depth in range(statistic.passes):
        gate, answer = (f"zarr-{kind}-{token}-pass-{depth}" for kind in ("reducer", "answer"))
        add_step(gate, _next_reducers)
        question = Question(label, query, gate, answer)
        if isinstance(source, ChunkScan):
            layers[answer], needs[answer] = ScanLayer(source, question, depth), {gate}
        else:
            names = [array.name for array in source.arrays]
            after = set(names)
            if depth:
                copy, names = source.replay(source.arrays, gate)
                graphs.append(copy)
                after = set(copy.layers)
            tasks = block_tasks(source.scan, names, source.arrays[0].chunks, question)
            layers[answer], needs[answer] = MaterializedLayer(tasks), {gate, *after}
        answers.append(answer)
    key = f"zarr-result-{token}"
    add_step(key, _result)
    return HighLevelGraph.merge(*graphs, HighLevelGraph(layers, needs)), key


def _next_reducers(statistic: Statistic, *answers: list[Outcome | None]) -> Reducers:
    _check_steady(answers)
    reducers = statistic.reducers(answers)
    return None if isinstance(reducers, tuple) and not any(reducers) else reducers


def _result(statistic: Statistic, *answers: list[Outcome | None]) -> Any:
    _check_steady(answers)
    return statistic.result(answers)


def data_changed() -> DataChangedError:
    return DataChangedError(
        "the data changed between two passes over it: it is being written to, or its graph gives "
        "other values each time it is computed; persist it or save it first"
    )


def _check_steady(answers: Answers) -> None:
    for outcomes in zip(*answers):
        if len({outcome.seen for outcome in outcomes if outcome is not None}) > 1:
            raise data_changed()
