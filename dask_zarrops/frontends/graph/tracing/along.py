"""The rules for steps along an axis: rolling windows, running totals and filling gaps."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from dask.array import chunk
from dask.blockwise import Blockwise
from numpy.lib.stride_tricks import sliding_window_view

from dask_zarrops.frontends.graph.layers import elementwise, overlaps, totals, windows
from dask_zarrops.frontends.graph.layers.trees import MERGES, check_options, tree_at
from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Operand,
    Unfusable,
    blockwise_call,
    declared_by,
    has_new_axes,
    is_from,
    plain_layer,
    unknown,
)
from dask_zarrops.frontends.graph.tracing import rims
from dask_zarrops.frontends.graph.tracing.lineage import Lineage, reads_of
from dask_zarrops.frontends.graph.tracing.periods import without_filling
from dask_zarrops.kernels.rolling import RollingStatistic
from dask_zarrops.plan.blocks import BlockGrid
from dask_zarrops.plan.expressions import Constant, Operation
from dask_zarrops.plan.nodes.running import Filling, Running
from dask_zarrops.plan.positions import Positions
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.plan.views import ArrayView, applied, cast
from dask_zarrops.planner.rolling import rolled
from dask_zarrops.planner.staging import partition_along
from dask_zarrops.storage.grid import whole

if TYPE_CHECKING:
    from dask_zarrops.frontends.graph.tracing.tracer import Tracer

_ROOT = Operation(np.sqrt, "sqrt")


class _Windows(NamedTuple):
    """A layer that holds every window of some values along one axis."""

    values: Lineage
    """Its chunks are those of the windows, without their own axis."""
    axis: int
    length: int


def rolling(tracer: "Tracer", name: str) -> Lineage:
    """Trace a reduction of ``sliding_window_view`` along the windows."""
    tree = tree_at(tracer.graph, name)
    check_options(tree)
    values, axis, length = _windows_at(tracer, tree.source)
    if tree.axes != (tree.ndim - 1,):
        raise Unfusable("it reduces rolling windows along another axis than their own")
    tree.check(MERGES[tree.first.function], (*values.block_counts, 1))
    view = values.view
    is_logical = tree.first.function in (chunk.any, chunk.all)
    if is_logical:
        view = cast(view, np.dtype(bool))
    # Only sums and means are given a dtype. Extremes of booleans are taken as those of bytes.
    is_extreme_of_flags = is_logical or (view.dtype == bool and "dtype" not in tree.first.keywords)
    dtype = np.dtype(np.uint8) if is_extreme_of_flags else view.dtype
    view, statistic = without_filling(view, windows.statistic_of_tree(tree, length, dtype))
    view = _rolled(tracer, view, axis, statistic)
    index: list[Positions | None] = list(whole(view.shape))
    index[axis] = range(length - 1, view.shape[axis])
    view = view.indexed((*index, None) if tree.keepdims else tuple(index))
    view = cast(view, np.dtype(bool)) if is_extreme_of_flags else view
    chunks = (*values.chunks, (1,)) if tree.keepdims else values.chunks
    return replace(values, view=view, chunks=chunks)


def _windows_at(tracer: "Tracer", name: str) -> _Windows:
    if not isinstance(traced := _stepped_windows(tracer, name, {}), _Windows):
        raise unknown(name)
    return traced


def _stepped_windows(
    tracer: "Tracer", name: str, known: dict[str, _Windows | Constant]
) -> _Windows | Constant:
    """Trace a layer of windows. An elementwise step on them is the same step on their values."""
    layer = plain_layer(tracer.graph, name)
    call = blockwise_call(layer, adds_axes=True)
    if call.function is sliding_window_view:
        return _sliding(tracer, layer, call)
    if constant := elementwise.constant_in(layer, call):
        return Constant(constant[0])
    operation = elementwise.operation_of(name, call)
    elementwise.check_alignment(layer, call)
    for argument in call.operands:
        if argument.name not in known:
            known[argument.name] = _stepped_windows(tracer, argument.name, known)
    operands = [known[a.name] if isinstance(a, Operand) else Constant(a) for a in call.arguments]
    windowed = [operand for operand in operands if isinstance(operand, _Windows)]
    if len({(operand.values.chunks, operand.axis, operand.length) for operand in windowed}) != 1:
        raise unknown(name)
    view = applied(operation, *(a.values.view if isinstance(a, _Windows) else a for a in operands))
    reads = reads_of([operand.values for operand in windowed])
    return windowed[0]._replace(values=replace(windowed[0].values, view=view, reads=reads))


def _sliding(tracer: "Tracer", layer: Blockwise, call: Invocation) -> _Windows:
    (operand,), options = call.arguments, call.keywords
    if options.keys() != {"window_shape", "axis"} or layer.output_indices[:-1] != operand.indices:
        raise Unfusable("its windows roll along more than one axis")
    (length,), (axis,) = map(int, options["window_shape"]), options["axis"]
    source, blocks = rims.blocks_of(tracer, operand.name)
    stops = list(blocks.stops)
    stops[axis] = stops[axis] - (length - 1)
    firsts, shape = replace(blocks, stops=tuple(stops)), list(source.view.shape)
    shape[axis] -= length - 1
    if firsts.selection != whole(tuple(shape)) or min(firsts.chunks[axis]) < 1:
        raise unknown(layer.output)
    return _Windows(replace(source, chunks=firsts.chunks), axis, length)


def by_bottleneck(tracer: "Tracer", name: str, trimming: dict[str, Any]) -> Lineage | None:
    """Return xarray's ``map_overlap`` of bottleneck's rolling windows or of ``ffill``, or else None.

    ``name`` is the function's layer, and ``trimming`` is what follows it.
    """
    layer = plain_layer(tracer.graph, name)
    call = blockwise_call(layer) if type(layer) is Blockwise and not has_new_axes(layer) else None
    if not call or len(call.arguments) != 1:
        return None
    moving = windows.moving_name(call)
    if not (moving or is_from(call.function, "xarray.core.duck_array_ops", "_push")):
        return None
    source, blocks = rims.blocks_of(tracer, call.arguments[0].name)
    view, options = source.view, call.keywords
    axis = range(len(view.shape))[options.get("axis", -1)]
    if moving:
        statistic = windows.statistic_of_bottleneck(moving, options, view.dtype)
        view, lead = _rolled(tracer, view, axis, statistic), statistic.length - 1
        view = applied(_ROOT, view) if moving == "move_std" else view
    else:
        view, lead = _filled(tracer, view, axis, options["n"]), options["n"]
    if not _has_rims_behind(source.chunks, blocks, trimming, axis, lead):
        raise unknown(name)
    if moving and lead >= view.shape[axis]:  # bottleneck raises an error.
        raise unknown(name)
    if view.dtype != declared_by(layer).get("dtype"):
        raise unknown(name)
    return replace(source, view=view)


def _has_rims_behind(
    chunks: Chunks, blocks: BlockGrid, trimming: dict[str, Any], axis: int, lead: int
) -> bool:
    """Whether each block has ``lead`` earlier positions along the axis, and just those are trimmed.

    Only then is the function of each block that of the whole array.
    """
    depths = [(lead, 0) if other == axis else (0, 0) for other in range(len(chunks))]
    starts = np.append(0, blocks.stops[axis][:-1])
    return (
        np.array_equal(blocks.starts[axis], np.maximum(starts - lead, 0))
        and overlaps.depths_of(trimming["axes"], len(chunks)) == depths
        and overlaps.trimmed_blocks(trimming, blocks.chunks).chunks == chunks
    )


def accumulated(tracer: "Tracer", name: str) -> Lineage:
    """Trace a running sum or product, or xarray's ``ffill`` without a limit."""
    accumulation = totals.accumulation_in(tracer.graph, name)
    source = tracer.in_place(accumulation.source)
    view, axis = source.view, accumulation.axis
    if not source.reads:
        raise Unfusable(source.reason)
    dtype = totals.checked_dtype(tracer.graph, name, accumulation, source.chunks, view.dtype)
    if not all(source.chunks[axis]):  # Stock's total is lost in an empty block.
        raise unknown(name)
    if accumulation.function == totals.PUSH:
        return replace(source, view=_filled(tracer, view, axis, view.shape[axis] - 1))
    is_exact = dtype.kind in "iu" and view.dtype.kind in "biu"
    if not (is_exact or dtype in (np.float32, np.float64)) or view.dtype.kind not in "biuf":
        raise Unfusable(f"its {accumulation.function} of {view.dtype} accumulates in {dtype}")
    node = Running(
        view,
        axis,
        partition_along(view, axis, tracer.settings),
        is_product=accumulation.function.endswith("prod"),
        skipna=accumulation.function.startswith("nan"),
        total_dtype=dtype,
        restarts=tuple(np.cumsum(source.chunks[axis][:-1]).tolist()),
        is_sequential=accumulation.method == "sequential",
    )
    return replace(source, view=ArrayView.of(node))


def _filled(tracer: "Tracer", view: ArrayView, axis: int, limit: Any) -> ArrayView:
    if view.dtype not in (np.float32, np.float64) or not isinstance(limit, int) or not view.stored:
        raise Unfusable("ffill is fused only for stored float32 and float64 values")
    return ArrayView.of(Filling(view, axis, partition_along(view, axis, tracer.settings), limit))


def _rolled(tracer: "Tracer", view: ArrayView, axis: int, statistic: RollingStatistic) -> ArrayView:
    if view.inputs and not view.stored:
        raise Unfusable("its rolling windows are not of a Zarr array")
    return rolled(view, axis, statistic, tracer.settings)
