"""Deciding which ends of a graph may be fused, with a reason for each that may not."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.utils import key_split

from dask_zarrops.config import Settings
from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.blocks import DType, native
from dask_zarrops.rewrite.ends import End, end_at, is_end
from dask_zarrops.rewrite.finishes import Finish
from dask_zarrops.rewrite.lineage import Tracer
from dask_zarrops.rewrite.nodes import Unfusable, ancestors, layer_of
from dask_zarrops.rewrite.reads import may_read_zarr
from dask_zarrops.scan.plan import BlockScan, ChunkScan, Query

logger = logging.getLogger("dask_zarrops")


@dataclass(frozen=True, eq=False)
class Fusion:
    end: End
    scan: ChunkScan | BlockScan
    query: Query
    reducer: Any
    finish: Finish
    chunks: Any = None
    """Of the source, for a scan of blocks."""


@dataclass
class Decisions:
    fusions: dict[str, Fusion]
    reasons: dict[str, str]
    """Both are keyed by the name of an end's last layer."""
    dependencies: dict[str, set[str]]
    """Between the original layers, as they really are."""
    outputs: set[str]

    def needed(self, ends: dict[str, End], stock_sources: Iterable[str] = ()) -> set[str]:
        """The layers that are still run once these ends no longer read their sources."""
        cut = {name: set(end.waits_for) for name, end in ends.items()}
        return ancestors(self.dependencies | cut, {*self.outputs, *stock_sources})


def holds_cupy(layer: Any) -> bool:
    return str((layer.collection_annotations or {}).get("chunk_type")).startswith("cupy.")


def decide(
    graph: HighLevelGraph, keys: Any, settings: Settings, thorough: bool = False
) -> Decisions:
    """With ``thorough``, find the most telling reason for each no, not the quickest."""
    dependencies = _real_dependencies(graph)
    outputs = {layer_of(graph, key) for key in flatten([keys], container=(list, set))}
    if None in outputs:
        outputs |= set(dependencies).difference(*dependencies.values())
    decisions = Decisions({}, {}, dependencies, {name for name in outputs if name is not None})
    ends: dict[str, End] = {}
    on_device: dict[str, End] = {}
    for name in sorted(filter(is_end, decisions.needed({}))):
        if end := _attempt(decisions, name, end_at, graph, name, settings):
            (on_device if holds_cupy(graph.layers[end.source]) else ends)[name] = end
    for name, end in on_device.items():
        if fusion := _attempt(decisions, name, _block_fusion, graph, end, settings):
            decisions.fusions[name] = fusion
    if not thorough:
        _drop_shared(graph, decisions, ends)
    tracer = Tracer(graph)
    # Tracing often fails at once, and then spares other ends the check of every task.
    ends = {
        name: end
        for name, end in ends.items()
        if _attempt(decisions, name, tracer.trace, end.source)
    }
    if not thorough:
        _drop_shared(graph, decisions, ends)
    fusions = {
        name: fusion
        for name, end in ends.items()
        if (fusion := _attempt(decisions, name, _chunk_fusion, tracer, end, settings))
    }
    ends = {name: ends[name] for name in fusions}
    _drop_shared(graph, decisions, ends)
    decisions.fusions |= {name: fusions[name] for name in ends}
    return decisions


def _attempt(decisions: Decisions, name: str, rule: Any, *arguments: Any) -> Any:
    try:
        return rule(*arguments)
    except (Unfusable, LimitError) as reason:
        decisions.reasons[name] = str(reason)
    except Exception as error:  # Stock's graph is still right.
        decisions.reasons[name] = f"a rule failed with {type(error).__name__}: {error}"
        logger.debug("left %s as it is", name, exc_info=True)
    return None


def _chunk_fusion(tracer: Tracer, end: End, settings: Settings) -> Fusion:
    lineage = tracer.trace(end.source)
    view = lineage.view
    for dtype in {view.dtype, *(segment.array.layout.dtype for segment in view.segments)}:
        _check_real(dtype)
    end.check(lineage.block_counts)
    query = Query(tuple(segment.steps for segment in view.segments))
    return Fusion(end, ChunkScan(view, (), settings), query, *end.recipe(view.dtype))


def _block_fusion(graph: HighLevelGraph, end: End, settings: Settings) -> Fusion:
    described: Any = graph.layers[end.source].collection_annotations
    dtype, chunks = native(described["dtype"]), described["chunks"]
    _check_real(dtype)
    end.check(tuple(map(len, chunks)))
    reducer, finish = end.recipe(dtype)
    scan = BlockScan((dtype,), (), (), settings)
    return Fusion(end, scan, Query(), reducer, replace(finish, to_device=True), chunks)


def _check_real(dtype: DType) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise Unfusable(f"its values are {dtype}")


def _drop_shared(graph: HighLevelGraph, decisions: Decisions, ends: dict[str, End]) -> None:
    """Leave alone the ends whose blocks are read anyway; that may in turn keep others' alive."""
    reads = {
        name: [a for a in ancestors(decisions.dependencies, [end.source]) if _is_read(graph, a)]
        for name, end in ends.items()
    }
    while True:
        needed = decisions.needed(ends)
        shared = [name for name in ends if not needed.isdisjoint(reads[name])]
        if not shared:
            return
        for name in shared:
            source = key_split(min(needed.intersection(reads[name])))
            decisions.reasons[name] = f"another consumer needs the blocks of {source}"
            del ends[name]


def _is_read(graph: HighLevelGraph, name: str) -> bool:
    return name in graph.layers and may_read_zarr(graph.layers[name])


def _real_dependencies(graph: HighLevelGraph) -> dict[str, set[str]]:
    """A layer that gathers results lists the graph's leaves, not the layers that it reads."""
    dependencies = dict(graph.dependencies)
    for name, layer in graph.layers.items():
        if (
            type(layer) is MaterializedLayer
            and len(layer) == 1
            and str(name).startswith("finalize")
        ):
            (task,) = layer.values()
            read: set[Any] = {layer_of(graph, key) for key in getattr(task, "dependencies", [None])}
            dependencies[name] = dependencies[name] | read - {None} if None in read else read
    return dependencies
