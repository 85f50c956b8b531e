"""A source that is needed twice, as in ``x - x.mean()``: keep its blocks, or read it again."""

from collections.abc import Collection, Mapping
from math import prod

from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes

from dask_zarrops.frontends.graph.match.matches import Fusion
from dask_zarrops.frontends.graph.match.reductions import is_reduction
from dask_zarrops.frontends.graph.nodes import ancestors, consumers_in, layer_of
from dask_zarrops.frontends.graph.trace.stores import is_store
from dask_zarrops.planner.requests import scan_for
from dask_zarrops.storage.array import StoredArray

_TASKS_OF_MEMORY = 2


def handed_on(graph: HighLevelGraph, needs: Mapping[str, set[str]], keys: list[object]) -> set[str]:
    """The layers whose blocks, unreduced, go to a graph that is yet to come, as after ``persist``.

    That graph may store into their array while they are still being read. The key of a block is a
    tuple, and that of a finished result, as ``compute`` asks for, is a string.
    """
    names = {layer_of(graph, key) for key in keys if isinstance(key, tuple)}
    open_ended = (name for name in names if name and not is_store(graph.layers[name]))
    return ancestors({n: own for n, own in needs.items() if not is_reduction(n)}, open_ended)


def is_awaited(
    graph: HighLevelGraph, needs: Mapping[str, set[str]], name: str, reads: Collection[str]
) -> bool:
    """Whether a step combines this reduction's result with blocks that come from these reads.

    Stock then holds every such block until the result is known. ``needs`` has the layers that run.
    """
    consumers = consumers_in(needs)
    results = ancestors(consumers, [name])
    unreduced = {own: users for own, users in consumers.items() if not is_reduction(own)}
    blocks = {own for own in ancestors(unreduced, reads) - results if not is_reduction(own)}
    meetings = (own for own in results if not blocks.isdisjoint(needs.get(own, ())))
    return any(type(graph.layers.get(own)) is Blockwise for own in meetings)


def reason_to_keep(graph: HighLevelGraph, source: str, fusion: Fusion) -> str | None:
    """Why the blocks that wait for a reduction of this layer are better kept than read again."""
    output, request = fusion.output, fusion.output.request
    if output.chunks and len(graph.layers[source]) == prod(map(len, output.chunks)):
        return "each block waits only for its own result, so it is read once"
    sources = (given.source for given in request.aggregation.inputs)
    if any(isinstance(own, StoredArray) and own.location.is_remote for own in sources):
        size = scan_for([request]).traffic.distinct_bytes
        if size <= _TASKS_OF_MEMORY * request.settings.task_bytes:
            return f"it is remote and only {format_bytes(size)}, so its blocks are kept, not read again"
    return None
