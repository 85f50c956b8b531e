"""Results of which only a portion is used. Stock culls block by block, and a scan only tile by tile."""

from collections.abc import Collection, Mapping
from math import prod

from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.frontends.graph.match.matches import Fusion
from dask_zarrops.frontends.graph.nodes import ancestors, flat_keys, is_finalize
from dask_zarrops.plan.grids import Partition
from dask_zarrops.planner.requests import Output, scan_for
from dask_zarrops.storage import grid

INDEXING = ("getitem", "blocks", "vindex", "shuffle")
_MAX_EXCESS = 3
"""A scan is still the faster if it decodes this many times what stock would."""


def sooner_done_by_stock(
    graph: HighLevelGraph,
    dependencies: Mapping[str, set[str]],
    keys: object,
    fusions: Mapping[str, Fusion],
) -> list[str]:
    """The fusions that would read far more than stock does for these keys."""
    indexing = {name for name in dependencies if str(name).startswith(INDEXING)}
    if fusions.keys().isdisjoint(indexed := ancestors(dependencies, indexing)):
        return []
    wanted = set(flat_keys(keys))
    before = (
        ancestors(dependencies, set().union(*map(dependencies.__getitem__, fusions)))
        - fusions.keys()
    )
    after = _needed_keys(graph, graph.layers.keys() - before, wanted)
    shares = {n: _share_read(fusions[n].output, after) for n in fusions.keys() & indexed}
    excessive = {name: share for name, share in shares.items() if share}
    read_whole = {read for n, own in fusions.items() if n not in excessive for read in own.reads}
    excessive = {n: s for n, s in excessive.items() if read_whole.isdisjoint(fusions[n].reads)}
    if not excessive:
        return []
    needed = _needed_keys(graph, graph.layers.keys(), wanted)

    def stock_share(name: str) -> float:
        blocks = [
            key for read in fusions[name].reads for key in graph.layers[read].get_output_keys()
        ]
        return len(needed.intersection(blocks)) / len(blocks)

    return [name for name, share in excessive.items() if share > _MAX_EXCESS * stock_share(name)]


def is_wholly_used(
    graph: HighLevelGraph, dependencies: Mapping[str, set[str]], keys: object, name: str
) -> bool:
    """Whether these keys need every block of a layer."""
    wanted = set(flat_keys(keys))
    if any(is_finalize(key) and name in dependencies.get(key, ()) for key in wanted):
        return True
    blocks = graph.layers[name].get_output_keys()
    return blocks <= wanted or blocks <= _needed_keys(graph, graph.layers.keys(), wanted)


def _needed_keys(graph: HighLevelGraph, names: Collection[str], wanted: set[object]) -> set[object]:
    layers = {name: graph.layers[name] for name in names}
    part = HighLevelGraph(layers, {n: graph.dependencies[n] & layers.keys() for n in layers})
    return set(part.cull(wanted).get_all_external_keys())


def _share_read(output: Output, needed: set[object]) -> float | None:
    """How much of the array the scan decodes, if that is far more than the share that is used."""
    blocks = Partition.of_blocks(output.chunks or ())
    used = [blocks.box(index) for index in blocks.indices() if output.key(index) in needed]
    if not used or len(used) == prod(blocks.counts):
        return None
    aggregation, scan = output.request.aggregation, scan_for([output.request])
    tiles, traffic = scan.partition.along(aggregation.result_axes), scan.traffic
    met = {index for box in used for index in tiles.meeting(box)}
    share = 1 if scan.slabs else len(met) / prod(tiles.counts)
    share *= traffic.decoded_bytes / max(1, traffic.distinct_bytes)
    cells = sum(prod(grid.shape_of(box)) for box in used)
    return share if share * prod(aggregation.result_shape) > _MAX_EXCESS * cells else None
