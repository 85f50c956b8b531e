"""Which layers of a graph are used, found sooner than by culling it."""

from collections.abc import Iterator
from typing import Any

from dask._task_spec import GraphNode
from dask.highlevelgraph import Layer, MaterializedLayer

from dask_zarrops.frontends.graph.draft import Draft
from dask_zarrops.frontends.graph.nodes import call_of, leaves

_THIN = 8


def takes_little(layer: Layer, source: Layer) -> bool:
    """Whether it has so few tasks that looking at every one of its source's would not pay."""
    is_listed = type(layer) is MaterializedLayer and type(source) is MaterializedLayer
    return is_listed and len(source) > _THIN * len(layer)


def layers_in_use(draft: Draft) -> set[str]:
    """Leaves out the arrays of a large stack that a slice of it does not reach.

    It only saves work: a layer that is left out by mistake stays as it is.
    """
    layers, found = draft.layers, set[str]()
    whole: set[str] = set()
    pending: list[tuple[str, set[Any] | None]] = [(name, None) for name in draft.outputs]
    while pending:
        name, keys = pending.pop()
        if name in whole or name not in layers:
            continue
        found.add(name)
        layer, needs = layers[name], draft.needs[name] & layers.keys()
        is_thin = str(name).startswith("getitem-") and any(
            takes_little(layer, layers[other]) for other in needs
        )
        if keys is None or type(layer) is not MaterializedLayer:
            whole.add(name)
        if type(layer) is MaterializedLayer and (keys or is_thin):
            used = {key for own in keys or layer for key in _keys_behind(layer, own)}
            names = needs & {key[0] for key in used}
            pending += [(other, {key for key in used if key[0] == other}) for other in names]
        else:
            pending += [(other, None) for other in needs]
    return found


def _keys_behind(layer: Layer, key: Any) -> Iterator[tuple[Any, ...]]:
    node = layer.get(key)
    arguments = list(call_of(node)[1]) or node
    for other in node.dependencies if isinstance(node, GraphNode) else leaves(arguments):
        if type(other) is tuple:
            yield from _keys_behind(layer, other) if other in layer and other != key else [other]
