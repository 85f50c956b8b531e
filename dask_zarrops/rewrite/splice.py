"""Putting fused scans into a graph in place of the ends that they answer."""

from collections import defaultdict
from typing import Any

from dask._task_spec import DataNode, GraphNode, Task, TaskRef
from dask.base import tokenize
from dask.core import reverse_dict
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer

from dask_zarrops.rewrite.decisions import Decisions, holds_cupy
from dask_zarrops.rewrite.ends import is_end
from dask_zarrops.rewrite.nodes import ancestors, salted
from dask_zarrops.rewrite.reads import may_read_zarr
from dask_zarrops.scan.graph import Question, ScanLayer, block_tasks, chunk_tasks
from dask_zarrops.scan.plan import ChunkScan

_INNER_LAYERS = ("zarr-shared-", "zarr-answer-", "zarr-reducer-", "zarr-result-")

SharedScans = list[tuple[ChunkScan, list[Question]]]


def worth_a_look(graph: HighLevelGraph) -> bool:
    """One quick pass, which is all that a graph with nothing to fuse pays for."""
    layers = graph.layers
    if any(map(is_end, layers)) and any(may_read_zarr(v) or holds_cupy(v) for v in layers.values()):
        return True
    return list(map(type, layers.values())).count(ScanLayer) > 1


def spliced(graph: HighLevelGraph, decisions: Decisions) -> tuple[HighLevelGraph, SharedScans]:
    """A new graph with the same output keys, and its scans of stored chunks. No layer is changed."""
    layers: dict[str, Layer] = dict(graph.layers)
    needs = dict(decisions.dependencies)
    alike: dict[Any, list[tuple[ChunkScan, Question]]] = defaultdict(list)

    def add(name: str, tasks: dict[Any, Any], after: set[str]) -> None:
        layers[name], needs[name] = MaterializedLayer(tasks), after

    for name, fusion in decisions.fusions.items():
        end, scan = fusion.end, fusion.scan
        token = tokenize(name, scan, fusion.query)
        gate, answer = f"zarr-reducer-{token}", f"zarr-answer-{token}"
        question = Question(end.label, fusion.query, gate, answer)
        lazy = isinstance(fusion.reducer, Task)
        maker = fusion.reducer.substitute({}, key=gate) if lazy else DataNode(gate, fusion.reducer)
        add(gate, {gate: maker}, set(end.waits_for))
        add(name, {end.key: Task(end.key, fusion.finish, TaskRef(answer))}, {answer})
        if isinstance(scan, ChunkScan):
            # Lazy bins may themselves wait for a scan of this source, so they get their own.
            alike[scan.token, answer if lazy else 0].append((scan, question))
        else:
            add(
                answer, block_tasks(scan, [end.source], fusion.chunks, question), {gate, end.source}
            )
    live = ancestors(needs, decisions.outputs)
    for name, layer in graph.layers.items():
        if type(layer) is ScanLayer and name in live:
            turn = name if layer.annotations else layer.depth
            alike[layer.scan.token, turn].append((layer.scan, layer.question))

    scans = []
    for members in alike.values():
        members.sort(key=lambda member: member[1].answer_key)
        scan, questions = members[0][0], [question for _, question in members]
        scans.append((scan, questions))
        if len(questions) == 1 and questions[0].answer_key in layers:
            continue
        tasks, shared = chunk_tasks(scan, questions), f"zarr-shared-{questions[0].answer_key}"
        for question in questions:
            answer = question.answer_key
            add(answer, {answer: tasks.pop(answer)}, {shared, question.reducers_key})
        add(shared, tasks, {question.reducers_key for question in questions})

    if shared_names := [
        name for name in layers if name not in graph.layers and "zarr-shared-" in name
    ]:
        _salt_keys(layers, needs, shared_names, decisions.outputs)
    # Culling would drop these too, but only after materialising and fusing them.
    dead = ancestors(decisions.dependencies, decisions.fusions) - ancestors(
        needs, decisions.outputs
    )
    dead -= ancestors(needs, layers.keys() - dead)
    kept = {name: layer for name, layer in layers.items() if name not in dead}
    return HighLevelGraph(kept, {name: needs[name] for name in kept}), scans


def _salt_keys(
    layers: dict[str, Layer], needs: dict[str, set[str]], shared: list[str], outputs: set[str]
) -> None:
    """Give new keys to our own tasks after a shared scan.

    The scheduler may still hold the same statistic, computed alone or in other company, and one key
    must never stand for two different tasks.
    """
    users = reverse_dict(needs)

    def is_rewritable(name: str) -> bool:
        layer = layers[name]
        return isinstance(layer, MaterializedLayer) and all(
            isinstance(n, GraphNode) for n in layer.values()
        )

    inner = [
        name
        for name in ancestors(users, shared) - outputs
        if str(name).startswith(_INNER_LAYERS) and all(map(is_rewritable, users[name]))
    ]
    salt = tokenize(sorted(str(next(iter(layers[name]))) for name in shared))
    renames = {key: salted(key, salt) for name in inner for key in layers[name]}
    for name in set(inner).union(*(users[name] for name in inner)):
        tasks = {}
        for key, node in layers[name].items():
            own = {used: renames[used] for used in node.dependencies if used in renames}
            tasks[renames.get(key, key)] = node.substitute(own, key=renames.get(key, key))
        layers[name] = MaterializedLayer(tasks, annotations=layers[name].annotations)
