"""A second copy of a dask array's graph, so that a further pass recomputes its blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dask._task_spec import DataNode, GraphNode, Task, TaskRef, convert_legacy_graph
from dask.array.core import Array
from dask.base import tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.utils import ensure_dict

from dask_zarrops.execute.layers import Skipped
from dask_zarrops.frontends.graph.layers.reshapes import is_p2p_rechunk
from dask_zarrops.frontends.graph.tasks import layer_of, salted


@dataclass(frozen=True, eq=False)
class _Again:
    """Runs a task a second time, unless its condition is None or one of its inputs was skipped."""

    node: GraphNode
    inputs: tuple[Any, ...]

    def __call__(self, condition: Any, *values: Any) -> Any:
        if condition is None or any(value is Skipped for value in values):
            return Skipped
        return self.node(dict(zip(self.inputs, values)))


def replay(arrays: Sequence[Array], condition: str) -> tuple[HighLevelGraph, dict[str, str]]:
    """Return a copy of the arrays' graph, and the name that each array has in it.

    The copy runs once the key ``condition`` is computed, and does nothing if that is None.

    Data in the graph, futures and the output of a P2P shuffle cannot be made again, and are shared.
    """
    graph = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
    outputs = [key for array in arrays for key in flatten(array.__dask_keys__())]
    nodes = convert_legacy_graph(ensure_dict(graph.cull(set(outputs))))
    salt = tokenize(condition)

    renamed = partial(salted, salt=salt)

    def is_copied(key: Any) -> bool:
        node, layer = nodes.get(key), layer_of(graph, key)
        if node is None or isinstance(node, DataNode) or key in node.dependencies:
            return False
        return layer is None or not is_p2p_rechunk(graph.layers[layer])

    copies: dict[Any, Any] = {}
    pending = list(outputs)
    while pending:
        key = pending.pop()
        if (new_key := renamed(key)) in copies:
            continue
        if not is_copied(key):
            copies[new_key] = Task(new_key, _second, TaskRef(condition), TaskRef(key))
            continue
        inputs = tuple(sorted(nodes[key].dependencies, key=str))
        copied = [used for used in inputs if is_copied(used)]
        pending += copied
        renames = {used: renamed(used) for used in copied}
        references = [TaskRef(renames.get(used, used)) for used in inputs]
        trigger = True if copied else TaskRef(condition)
        again = _Again(nodes[key], inputs)
        copies[new_key] = Task(new_key, again, trigger, *references, _data_producer=not copied)
    name = f"zarr-replay-{salt}"
    layer = MaterializedLayer(copies, annotations=graph.layers[arrays[0].name].annotations)
    copy = HighLevelGraph({name: layer}, {name: {condition, *(array.name for array in arrays)}})
    return copy, {array.name: renamed(array.name) for array in arrays}


def _second(_: Any, value: Any) -> Any:
    return value
