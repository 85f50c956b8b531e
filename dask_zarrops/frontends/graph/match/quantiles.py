"""Recognising stock Dask's medians and quantiles along axes."""

import re
import sys
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.layers.quantiles import (
    DASKS_LONGEST,
    is_numbaggs,
    is_quantile_function,
    sample_block,
)
from dask_zarrops.frontends.graph.layers.trees import unrecognised
from dask_zarrops.frontends.graph.match.matches import Fusion, InputTracer, Match, aggregation_of
from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Operand,
    Unfusable,
    blockwise_call,
    is_lazy,
    literal_array,
    plain_layer,
)
from dask_zarrops.frontends.graph.tracing.lineage import AFTER_A_RESHAPE
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.requests import Field, Output, Request
from dask_zarrops.reducers.quantiles.choosing import Quantile, Series
from dask_zarrops.reducers.quantiles.methods import WEIGHTED_MEAN, Quantiles

_NAME = re.compile(r"_?(custom_|numbagg_)?(nan)?(median|quantile)-[0-9a-f]{32}")
_OPTIONS = {"axis", "keepdims", "method"}


def is_quantile(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def match(graph: HighLevelGraph, name: str, settings: Settings) -> Match:
    layer = plain_layer(graph, name)
    call = blockwise_call(layer, adds_axes=True)
    operand, *rest = call.arguments
    keywords = {
        k: v
        for k, v in call.keywords.items()
        if v is not None and (k, v) != ("overwrite_input", False)
    }
    if "weights" in keywords:
        raise Unfusable("it has weights")
    rest = [_known(graph, q) for q in ([keywords.pop("q")] if "q" in keywords else rest)]
    is_known = is_quantile_function(call.function)
    if not is_known or not isinstance(operand, Operand) or keywords.keys() - _OPTIONS:
        raise unrecognised()
    call = Invocation(call.function, tuple(rest), keywords)
    return Match(
        operand.name, partial(_fused, layer, operand, call, settings), takes_device_blocks=False
    )


def _known(graph: HighLevelGraph, q: Any) -> Any:
    if isinstance(q, Operand):
        q = literal_array(graph, q.name)
    if q is None or is_lazy(q):
        raise Unfusable("its q is lazy")
    return q


def _fused(
    layer: Blockwise, operand: Operand, call: Invocation, settings: Settings, tracer: InputTracer
) -> Fusion:
    lineage, ndim = tracer.trace(operand.name), len(operand.indices)
    view, keepdims = lineage.view, bool(call.keywords.get("keepdims"))
    if lineage.reorderings:
        raise Unfusable(AFTER_A_RESHAPE)
    axes = tuple(sorted(np.lib.array_utils.normalize_axis_tuple(call.keywords["axis"], ndim)))
    kept = tuple(axis for axis in range(ndim) if axis not in axes)
    if view.dtype.kind not in "iuf" or view.dtype == np.float16:
        raise Unfusable(f"its values are {view.dtype}")
    is_swapped = any(not stored.layout.declared_dtype.isnative for stored in view.stored)
    if is_swapped and call.keywords.get("method", "linear") != "linear":
        raise Unfusable("it may keep the byte order of its big-endian values")
    quantiles, sample = _quantiles(call, view, axes), sample_block(call, view.dtype, view.shape)
    shown = range(ndim) if keepdims else kept
    if (
        any(lineage.block_counts[axis] > 1 for axis in axes)
        or tuple(layer.output_indices[quantiles.q.ndim :])
        != tuple(operand.indices[a] for a in shown)
        or quantiles.q.ndim > 1
    ):
        raise unrecognised()
    skipna = call.function not in (np.median, np.quantile)
    statistic = Quantile(*series_of(view, kept).finders(quantiles, skipna, settings), skipna)
    if statistic.passes > 1 and statistic.search.cells > 1:
        raise Unfusable("its series are too long to sort within zarrops.task-memory")
    request = Request(aggregation_of(Terms((view,)), kept), statistic, settings)
    leading = quantiles.q.shape
    finish = Field(
        leading=len(leading),
        new_axes=tuple(len(leading) + a for a in axes if keepdims),
        dtype=sample.dtype,
        may_be_scalar=isinstance(sample, np.generic),
    )
    key_axes = (*[None] * len(leading), *(kept.index(a) if a in kept else None for a in shown))
    chunks = tuple(lineage.chunks[axis] for axis in kept)
    return Fusion(Output(layer.output, request, finish, chunks, key_axes, leading), lineage.reads)


def series_of(view: ArrayView, kept: tuple[int, ...]) -> Series:
    """Describe the series along the reduced axes. Stock holds a whole one, so we sort any that fits."""
    cells = prod(view.shape[axis] for axis in kept)
    return Series(
        view.dtype, view.has_few_values, prod(view.shape) // cells, cells, sys.maxsize, False
    )


def _quantiles(call: Invocation, view: ArrayView, axes: tuple[int, ...]) -> Quantiles:
    """Return the quantiles as stock finds them."""
    method = call.keywords.get("method", "linear")
    try:
        quantiles = (
            Quantiles.checked(call.arguments[0], method) if call.arguments else Quantiles.middle()
        )
    except ValueError as error:
        raise Unfusable(str(error)) from None
    if is_numbaggs(call.function):
        return replace(quantiles, method=WEIGHTED_MEAN)
    is_dasks = (
        call.function.__module__.startswith("dask")
        and method == "linear"
        and quantiles.q.dtype.kind == "f"
    )
    is_along_last = len(view.shape) > 1 and axes == (len(view.shape) - 1,)
    if is_dasks and is_along_last and view.shape[-1] <= DASKS_LONGEST:
        return replace(quantiles, q=quantiles.q.astype(float), method=WEIGHTED_MEAN)
    return quantiles
