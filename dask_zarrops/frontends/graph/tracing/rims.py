"""The rules for ``overlap``, which gives each block a *rim* of its neighbours' values, and for trimming."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dask_zarrops.frontends.graph.layers import overlaps
from dask_zarrops.frontends.graph.layers.regroup import regrouping
from dask_zarrops.frontends.graph.tasks import declared_by, plain_layer, unknown
from dask_zarrops.frontends.graph.tracing.lineage import Lineage
from dask_zarrops.plan.blocks import BlockGrid
from dask_zarrops.plan.nodes.map_blocks import MapBlocks
from dask_zarrops.plan.views import ArrayView

if TYPE_CHECKING:
    from dask_zarrops.frontends.graph.tracing.tracer import Tracer


def blocks_of(tracer: "Tracer", name: str) -> tuple[Lineage, BlockGrid]:
    """Return an array, and the box of it that each of a layer's blocks holds.

    For an ``overlap`` that is its input, and the boxes overlap. Any other layer is its own array.
    """
    layer: Any = tracer.graph.layers.get(name)
    if overlaps.is_overlap(layer):
        plain_layer(tracer.graph, name)
        source = tracer.in_place(layer.name)
        return source, overlaps.blocks_with_rims(layer, source.chunks)
    if drops_boundary(tracer, name):
        (below,) = tracer.graph.dependencies[name]
        source, blocks = blocks_of(tracer, below)
        if kept := _whole_blocks(name, plain_layer(tracer.graph, name), blocks):
            return source, kept
    source = tracer.in_place(name)
    return source, BlockGrid.side_by_side(source.chunks)


def drops_boundary(tracer: "Tracer", name: str) -> bool:
    """Whether a layer may be the slice with which ``overlap`` drops the blocks that it added at the ends."""
    below = [tracer.graph.layers.get(other) for other in tracer.graph.dependencies.get(name, ())]
    return str(name).startswith("getitem-") and len(below) == 1 and overlaps.is_overlap(below[0])


def _whole_blocks(name: str, layer: Any, blocks: BlockGrid) -> BlockGrid | None:
    """Return the blocks that a slicing keeps, if it cuts none."""
    taken, _, chunks = regrouping(name, layer, lambda _: blocks.chunks)
    if len(taken) > 1 or len(chunks) != len(taken[0].picks):
        return None
    numbers = []
    for span, sizes, kept in zip(taken[0].picks, blocks.chunks, chunks):
        starts = [0, *np.cumsum(sizes).tolist()]
        if not isinstance(span, range) or span.step != 1 or span.start not in starts:
            return None
        first = starts.index(span.start)
        numbers.append(slice(first, first + len(kept)))
    part = blocks.part(numbers)
    return part if part.chunks == chunks else None


def overlapped(tracer: "Tracer", name: str) -> Lineage:
    """Trace an ``overlap``, as its blocks side by side with their rims."""
    return _side_by_side(*blocks_of(tracer, name))


def trimmed(tracer: "Tracer", name: str, source: str, trimming: dict[str, Any]) -> Lineage:
    """Trace the blocks of ``source`` without their rims.

    If ``source`` runs an unknown function and has no other consumer, that node does the trimming.
    """
    lineage = tracer.in_place(source)
    blocks = overlaps.trimmed_blocks(trimming, lineage.chunks)
    if blocks.chunks != declared_by(tracer.graph.layers[name]).get("chunks"):
        raise unknown(name)
    functions = [node for node in lineage.view.sources(MapBlocks) if node.layer == source]
    if functions and sum(source in needs for needs in tracer.graph.dependencies.values()) == 1:
        view = ArrayView.of(functions[0].trimmed(blocks))
        return replace(lineage, view=view, chunks=blocks.chunks)
    return _side_by_side(lineage, blocks)


def _side_by_side(source: Lineage, blocks: BlockGrid) -> Lineage:
    return replace(source, view=source.view.indexed(blocks.selection), chunks=blocks.chunks)
