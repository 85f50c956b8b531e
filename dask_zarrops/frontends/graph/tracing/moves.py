"""The rules for layers that only move elements: slices, lists, points, joins, reshapes and assignments."""

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import MaterializedLayer

from dask_zarrops.frontends.graph.layers import assignments, reshapes, takes
from dask_zarrops.frontends.graph.layers.elementwise import literal_scalar
from dask_zarrops.frontends.graph.layers.regroup import regrouping
from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Unfusable,
    declared_by,
    outline_of,
    unknown,
)
from dask_zarrops.frontends.graph.tracing.lineage import (
    AS_SERIES,
    BROADCAST_NODE,
    Lineage,
    reads_of,
    reshaping,
    spread,
)
from dask_zarrops.plan.expressions import Constant
from dask_zarrops.plan.positions import Positions, positions_of
from dask_zarrops.plan.views import ArrayView, concatenated, overwritten
from dask_zarrops.planner.costs.outlines import are_picks_worth_tracing, are_segments_worth_planning
from dask_zarrops.planner.staging import at_points
from dask_zarrops.storage.grid import whole

if TYPE_CHECKING:
    from dask_zarrops.frontends.graph.tracing.tracer import Tracer

_FEW_REPEATS = 1.5
"""A list that is this many times as long as its axis looks values up in a table."""


def transposed(tracer: "Tracer", layer: Blockwise, call: Invocation) -> Lineage:
    operand, order = call.arguments[0], reshapes.transposed_order(layer, call)
    source = tracer.operand(operand.name)
    source = replace(source, chunks=tuple(source.chunks[axis] for axis in order))
    if source.reorderings:
        return replace(source, reorderings=(*source.reorderings, ("transpose", order)))
    return replace(source, view=source.view.transposed(order))


def shuffled(tracer: "Tracer", layer: Any) -> Lineage:
    """Trace a P2P rechunk."""
    source = tracer.operand(layer.name_input)
    if layer.chunks_input != source.chunks or not layer.keepmap.all():
        raise unknown(layer.name)
    return replace(source, chunks=layer.chunks)


def reshaped(tracer: "Tracer", name: str, layer: MaterializedLayer) -> Lineage:
    source = tracer.sized(reshapes.first_input(layer))
    chunks = reshapes.reshaped_chunks(name, layer, source.chunks)
    reorderings = *source.reorderings, reshaping(source.chunks, chunks)
    return replace(source, chunks=chunks, reorderings=reorderings)


def as_series(tracer: "Tracer", name: str, layer: MaterializedLayer) -> Lineage:
    """Trace the reshape that flattens all but the first axis of each block, as ``polyfit`` does."""
    source = tracer.in_place(reshapes.first_input(layer))
    chunks = reshapes.series_chunks(name, layer, source.chunks)
    return replace(source, chunks=chunks, reorderings=((AS_SERIES, *source.chunks),))


def repeated(tracer: "Tracer", layer: Blockwise, call: Invocation) -> Lineage:
    (operand, times), axis = call.arguments, call.keywords.get("axis")
    is_plain = isinstance(times, int) and times > 0 and call.keywords.keys() == {"axis"}
    if not (is_plain and isinstance(axis, int) and operand.indices == layer.output_indices):
        raise unknown(layer.output)
    source = tracer.in_place(operand.name)
    index, chunks = list[Positions](whole(source.view.shape)), list(source.chunks)
    index[axis] = positions_of(np.arange(source.view.shape[axis]).repeat(times))
    chunks[axis] = tuple(times * size for size in chunks[axis])
    return replace(source, view=source.view.indexed(tuple(index)), chunks=tuple(chunks))


def broadcast(tracer: "Tracer", name: str, layer: MaterializedLayer) -> Lineage:
    source_name = reshapes.first_input(layer)
    source = tracer.sized(source_name)
    if source.reorderings:
        raise Unfusable("it is broadcast after a reshape")
    if source.view.nodes:
        source = tracer.computed(source_name, BROADCAST_NODE)
    elif not source.chunks and (value := literal_scalar(tracer.graph, source_name)):
        source = replace(source, view=ArrayView.filled(value, (), source.view.dtype))
    chunks = reshapes.broadcast_chunks(name, layer, source.chunks)
    order = [None] * (len(chunks) - len(source.chunks)) + [*range(len(source.chunks))]
    return spread(source, order, chunks)


def regrouped(tracer: "Tracer", name: str, layer: MaterializedLayer) -> Lineage:
    """Trace slicing, rechunking, stacking or concatenating."""
    if (renamed := reshapes.renamed_input(name, layer)) is not None:
        source = tracer.operand(renamed)
        if source.block_counts == (len(layer),):
            return source
    parts, axis, chunks = regrouping(name, layer, lambda other: tracer.sized(other).chunks)
    sources = [tracer.operand(part.name) for part in parts]
    if any(source.reorderings for source in sources):
        everything = whole(tuple(map(sum, sources[0].chunks)))
        if len(parts) > 1 or parts[0].picks != everything:
            raise Unfusable("it is sliced or joined after a reshape")
        return replace(sources[0], chunks=chunks)
    views = [source.view.indexed(part.picks) for source, part in zip(sources, parts)]
    view = concatenated(views, axis) if len(views) > 1 else views[0]
    if not view.segments:
        raise Unfusable("the selection is empty")
    if len({piece.dtype for piece in views}) > 1:
        raise Unfusable("it joins arrays of different dtypes")
    return Lineage(view, chunks, reads=reads_of(sources), reason=sources[0].reason)


def taken(tracer: "Tracer", name: str, layer: MaterializedLayer) -> Lineage:
    """Trace indexing along one axis by a list or a known mask."""

    @cache
    def lineage_at(other: str) -> Lineage:
        # Slices beside the list are done first, by tasks of the same layer.
        if other not in tracer.graph.layers:
            return regrouped(tracer, other, layer)
        return tracer.in_place(other)

    _check_index_is_short(layer, takes.source_and_axis(name, layer)[1])
    taking = takes.taking(name, layer, lambda other: lineage_at(other).chunks)
    source = lineage_at(taking.source)
    if source.reorderings:
        raise Unfusable("it is indexed after a reshape")
    if taking.indices.size > _FEW_REPEATS * source.view.shape[taking.axis]:
        source = tracer.as_table(taking.source, source)
    starts = np.unique([segment.box[taking.axis].start for segment in source.view.segments])
    jumps = int(np.count_nonzero(np.diff(starts.searchsorted(taking.indices, "right"))))
    if not are_segments_worth_planning(jumps, len(layer)):
        raise Unfusable("its index jumps too often between arrays that were joined")
    index: list[Positions] = list(whole(source.view.shape))
    index[taking.axis] = positions_of(taking.indices)
    return replace(source, view=source.view.indexed(tuple(index)), chunks=taking.chunks)


def pointed(tracer: "Tracer", name: str, layer: MaterializedLayer) -> Lineage:
    _check_index_is_short(layer, 0)
    pointing = takes.pointing(name, layer, lambda other: tracer.in_place(other).chunks)
    source = tracer.in_place(pointing.source)
    if not source.reads:
        raise Unfusable(source.reason)
    view = at_points(source.view, pointing.coordinates, tracer.settings)
    return replace(source, view=view, chunks=pointing.chunks)


def _check_index_is_short(layer: MaterializedLayer, axis: int) -> None:
    shape = declared_by(layer).get("shape")
    if shape and not are_picks_worth_tracing(shape[axis], outline_of(layer), len(layer)):
        raise Unfusable("each of its many indices takes so few values that planning would not pay")


def assigned(tracer: "Tracer", name: str, layer: MaterializedLayer) -> Lineage:
    change = assignments.assignment(name, layer, lambda other: tracer.in_place(other).chunks)
    source = tracer.in_place(change.source)
    if change.value.dtype != source.view.dtype:
        raise unknown(name)
    return replace(source, view=overwritten(source.view, change.box, Constant(change.value)))
