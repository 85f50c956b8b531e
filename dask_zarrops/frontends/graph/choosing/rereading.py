"""A source that is needed twice, as in ``x - x.mean()``: keep its blocks, or read it again."""

from collections.abc import Collection, Mapping, Set

from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.frontends.graph.layers.stores import is_store
from dask_zarrops.frontends.graph.match.reductions import reductions_in
from dask_zarrops.frontends.graph.tasks import ancestors, consumers_in, descendants, layer_of


def handed_on(graph: HighLevelGraph, needs: Mapping[str, set[str]], keys: list[object]) -> set[str]:
    """The layers whose blocks, unreduced, go to a graph that is yet to come, as after ``persist``.

    That graph may store into their array while they are still being read. The key of a block is a
    tuple, and that of a finished result, as ``compute`` asks for, is a string.
    """
    names = {layer_of(graph, key) for key in keys if isinstance(key, tuple)}
    open_ended = (name for name in names if name and not is_store(graph.layers[name]))
    reductions = reductions_in(graph)
    return ancestors({n: inputs for n, inputs in needs.items() if n not in reductions}, open_ended)


class Waits:
    """Says which reductions hold up the blocks that they are made from."""

    def __init__(self, graph: HighLevelGraph, needs: Mapping[str, set[str]]) -> None:
        self._graph, self._needs = graph, needs
        self._consumers = consumers_in(needs)
        self._reductions = reductions_in(graph)
        self._unreduced = {n: self._consumers[n] for n in self._consumers.keys() - self._reductions}

    def is_awaited(self, name: str, reads: Collection[str], running: Set[str]) -> bool:
        """Whether a running step combines a reduction's result with blocks that come from these reads.

        Stock then holds every such block until the result is known.
        """
        results = descendants(self._consumers, [name])
        blocks = descendants(self._unreduced, reads) - results - self._reductions
        meetings = (step for step in results & running if not blocks.isdisjoint(self._needs[step]))
        return any(type(self._graph.layers.get(step)) is Blockwise for step in meetings)
