"""All the rules, in the order in which they are applied."""

from typing import NamedTuple

import zarr
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.config import Settings
from dask_zarrops.execute.scans.graph import OutputLayer
from dask_zarrops.frontends.graph.blocks.coarsen import rewrite_coarsenings
from dask_zarrops.frontends.graph.blocks.reads import ReadRewriter
from dask_zarrops.frontends.graph.blocks.stores import rewrite_stores
from dask_zarrops.frontends.graph.choosing.chooser import decide
from dask_zarrops.frontends.graph.choosing.decisions import Decisions
from dask_zarrops.frontends.graph.layers.reads import reads_stored
from dask_zarrops.frontends.graph.layers.stores import is_store, target_of
from dask_zarrops.frontends.graph.match.devices import holds_cupy
from dask_zarrops.frontends.graph.match.reductions import is_reduction
from dask_zarrops.frontends.graph.rewriting.draft import Draft
from dask_zarrops.frontends.graph.rewriting.splice import splice_scans
from dask_zarrops.planner.sharing import SharedScan


class Rewrite(NamedTuple):
    decisions: Decisions
    scans: list[SharedScan]
    draft: Draft


def worth_a_look(graph: HighLevelGraph) -> bool:
    """Whether any rule might apply. This quick pass is all that a graph without Zarr pays for."""
    layers = graph.layers.values()
    return (
        any(reads_stored(graph, layer) for layer in layers)
        or any(is_store(layer) and isinstance(target_of(layer), zarr.Array) for layer in layers)
        or (any(map(is_reduction, graph.layers)) and any(map(holds_cupy, layers)))
        or list(map(type, layers)).count(OutputLayer) > 1
    )


def rewritten(
    graph: HighLevelGraph, keys: object, settings: Settings, explains: bool = False
) -> Rewrite:
    """Apply every rule to a copy of the graph.

    Reads come after scans and stores, which decide what blocks are still needed, and by what.
    """
    decisions = decide(graph, keys, settings, explains)
    draft = Draft(graph, decisions.dependencies, decisions.outputs)
    scans = splice_scans(draft, decisions)
    rewrite_stores(draft, keys)
    ReadRewriter(draft, decisions).rewrite()
    rewrite_coarsenings(draft)
    return Rewrite(decisions, scans, draft)
