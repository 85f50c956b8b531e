"""The tasks of a scan and its tree of merges."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from math import prod
from typing import Any

from dask.base import tokenize
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from dask_zarrops.scan import tasks
from dask_zarrops.scan.plan import BlockScan, ChunkScan, Query

Tasks = dict[Any, Any]


class NamedTask(Task):
    """A task that Dask does not fuse, so that it keeps its name in the dashboard."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Question:
    """One query of a scan, with the keys that connect it to the rest of the graph."""

    label: str
    """A word for the tasks' names."""
    query: Query
    reducers_key: str
    answer_key: str
    """Receives a list with the outcome of each group."""


class ScanLayer(MaterializedLayer):
    """A scan of stored chunks that answers one question. The plugin joins those that read alike."""

    def __init__(self, scan: ChunkScan, question: Question, depth: int) -> None:
        super().__init__(chunk_tasks(scan, [question]))
        self.scan, self.question = scan, question
        self.depth = depth
        """The number of passes before this one."""


def chunk_tasks(scan: ChunkScan, questions: Sequence[Question]) -> Tasks:
    token = tokenize(scan.token, [question.answer_key for question in questions])
    labels = {question.label for question in questions}
    name = f"zarr-{labels.pop() if len(labels) == 1 else 'scan'}-{token}"
    plan = f"zarr-plan-{token}"
    reducers = [TaskRef(question.reducers_key) for question in questions]
    graph: Tasks = {plan: DataNode(plan, (scan, [question.query for question in questions]))}
    keys = [(name, number) for number in range(scan.batches)]
    for key in keys:
        arguments = TaskRef(plan), key[1], *reducers
        graph[key] = NamedTask(key, tasks.scan_batch, *arguments, _data_producer=True)
    return graph | _tree(scan, keys, questions, token)


def block_tasks(
    scan: BlockScan, names: Sequence[str], chunks: tuple[tuple[Any, ...], ...], question: Question
) -> Tasks:
    """One task for each block of the arrays called ``names``."""
    token = tokenize(names, question.answer_key)
    plan = f"zarr-plan-{token}"
    graph: Tasks = {plan: DataNode(plan, (scan, [question.query]))}
    starts = [[0, *accumulate(chunks[axis])] for axis in scan.kept]
    keys = []
    for number, block in enumerate(product(*(range(len(sizes)) for sizes in chunks))):
        key = f"zarr-{question.label}-{token}", number
        corner = tuple(along[block[axis]] for along, axis in zip(starts, scan.kept))
        blocks = [TaskRef((name, *block)) for name in names]
        reducers = TaskRef(question.reducers_key)
        graph[key] = Task(key, tasks.scan_block, TaskRef(plan), corner, reducers, *blocks)
        keys.append(key)
    return graph | _tree(scan, keys, [question], token)


def _tree(
    scan: ChunkScan | BlockScan, keys: list[Any], questions: Sequence[Question], token: str
) -> Tasks:
    graph: Tasks = {}
    reducers = [TaskRef(question.reducers_key) for question in questions]
    width, level = scan.settings.split_every, 0
    while len(keys) > 1:
        below, keys = keys, []
        for start in range(0, len(below), width):
            key = f"zarr-merge-{token}", level, start // width
            partials = map(TaskRef, below[start : start + width])
            graph[key] = NamedTask(key, tasks.merge, len(reducers), *reducers, *partials)
            keys.append(key)
        level += 1
    for number, question in enumerate(questions):
        arguments = TaskRef(keys[0]), number, reducers[number], prod(scan.kept_shape)
        graph[question.answer_key] = NamedTask(question.answer_key, tasks.pick, *arguments)
    return graph
