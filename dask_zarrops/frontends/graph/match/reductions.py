"""Recognising stock Dask's sums, means, variances and extremes, along any axes."""

from dataclasses import replace
from functools import partial

import numpy as np
from dask.array import chunk, einsumfuncs, routines
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.layers import flox
from dask_zarrops.frontends.graph.layers.trees import KINDS, MERGES, Tree, check_options, tree_at
from dask_zarrops.frontends.graph.layers.windows import rolling_layers
from dask_zarrops.frontends.graph.match import counting, groups, places, quantiles, simplify, trends
from dask_zarrops.frontends.graph.match.matches import Fusion, InputTracer, Match, aggregation_of
from dask_zarrops.frontends.graph.tasks import Unfusable, blockwise_call, first_call, plain_layer
from dask_zarrops.frontends.graph.tracing.lineage import AFTER_A_RESHAPE, Lineage, reads_of
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.views import ArrayView, cast
from dask_zarrops.planner.requests import Field, Output, Request
from dask_zarrops.reducers.base import Statistic
from dask_zarrops.reducers.extremes import Extreme, Greatest, Least
from dask_zarrops.reducers.moments import Variance
from dask_zarrops.reducers.products import Product
from dask_zarrops.reducers.sums import Count, Mean, Sum


def is_reduction(name: object) -> bool:
    """Whether the layer's name suggests a reduction. Its functions are checked later."""
    return isinstance(name, str) and (
        ("-aggregate-" in name and not name.startswith("groupby_"))
        or flox.is_result(name)
        or quantiles.is_quantile(name)
        or trends.is_fit(name)
    )


def reductions_in(graph: HighLevelGraph) -> set[str]:
    """Return the layers that may be reductions. One of rolling windows is a step, not a reduction."""
    return set(filter(is_reduction, graph.layers)) - rolling_layers(graph)


def match_at(graph: HighLevelGraph, name: str, settings: Settings) -> Match:
    if flox.is_result(name):
        return groups.match(graph, name, settings)
    if quantiles.is_quantile(name):
        return quantiles.match(graph, name, settings)
    if trends.is_fit(name):
        return trends.match(graph, name, settings)
    if places.is_search(name):
        return places.match(graph, name, settings)
    if first_call(plain_layer(graph, name))[0] is routines._unique_internal:
        return counting.unique(graph, name, settings)
    tree = tree_at(graph, name)
    if tree.first.function is np.bincount:
        return counting.bincount(name, tree, settings)
    check_options(tree)
    if tree.first.function is chunk.sum and counting.is_histogram(graph.layers.get(tree.source)):
        return counting.histogram(graph, name, tree, settings)
    return Match(tree.source, partial(_fused, graph, name, tree, settings))


def _fused(
    graph: HighLevelGraph, name: str, tree: Tree, settings: Settings, tracer: InputTracer
) -> Fusion:
    lineages = _factors(graph, tree, tracer) or [tracer.trace(tree.source)]
    first = lineages[0]
    if first.reorderings and tree.kept:
        raise Unfusable(AFTER_A_RESHAPE)
    weights = lineages[1].view if len(lineages) > 1 else None
    terms, statistic = _statistic(tree, Terms((first.view,), weights, None, first.selection))
    request = Request(aggregation_of(terms, tree.kept), statistic, settings)
    tree.check(MERGES[tree.first.function], first.block_counts)
    dtype = np.dtype(bool) if tree.first.function in (chunk.any, chunk.all) else None
    finish = Field(new_axes=tree.axes if tree.keepdims else (), dtype=dtype)
    chunks = tuple(first.chunks[axis] for axis in tree.kept)
    return Fusion(Output(name, request, finish, chunks, tree.key_axes), reads_of(lineages))


def _factors(graph: HighLevelGraph, tree: Tree, tracer: InputTracer) -> list[Lineage]:
    """The stored array and its weights, if this is the sum that ends ``einsum`` or xarray's ``dot``."""
    layer = graph.layers.get(tree.source)
    if type(layer) is not Blockwise or layer.task.func is not einsumfuncs.chunk_einsum:
        return []
    call = blockwise_call(plain_layer(graph, tree.source))
    contracted = tuple(range(tree.ndim - call.keywords["ncontract_inds"], tree.ndim))
    if tree.first.function is not chunk.sum or tree.axes != contracted:
        raise Unfusable("it reduces the result of a dot")
    if len(call.arguments) > 2 or call.keywords["kernel_dtype"] is not None:
        raise Unfusable("dot is given a dtype, or more than two arrays")
    factors = sorted(tracer.operands(layer, call), key=lambda lineage: not lineage.reads)
    if not factors[0].reads:
        raise Unfusable(factors[0].reason)
    dtype = np.result_type(*(factor.view.dtype for factor in factors))
    if dtype.itemsize < 8 and dtype != np.float32:  # Stock would round or wrap within each block.
        raise Unfusable(f"dot accumulates in {dtype}")
    return factors


def _statistic(tree: Tree, terms: Terms[ArrayView]) -> tuple[Terms[ArrayView], Statistic]:
    function, (view,) = tree.first.function, terms.columns
    if function in (chunk.any, chunk.all):
        # Zero is the least unsigned value, so only their extreme need be tested.
        truth = view if view.dtype.kind in "bu" else cast(view, np.dtype(bool))
        reducer = (Greatest if function is chunk.any else Least)(truth.dtype, False)
        return replace(terms, columns=(truth,)), Extreme(reducer)
    if function in (chunk.sum, chunk.nansum):
        return _sum(terms, np.dtype(tree.first.keywords["dtype"]), function is chunk.nansum)
    if function in (chunk.prod, chunk.nanprod):
        dtype = np.dtype(tree.first.keywords["dtype"])
        is_exact = dtype.kind in "iu" and view.dtype.kind in "biu"
        return terms, Product(dtype if is_exact else _float_dtype(tree), function is chunk.nanprod)
    (kind, _), skipna = KINDS[function], tree.skips_nan
    terms = simplify.with_where(terms) if skipna else terms
    if kind == "mean":
        return terms, Mean(_float_dtype(tree), skipna, view.dtype)
    if kind == "var":
        return terms, Variance(_float_dtype(tree), skipna, tree.last.keywords.get("ddof", 0), 0)
    is_greatest = kind == "max"
    word = "maximum" if is_greatest else "minimum"
    message = f"zero-size array to reduction operation {word} which has no identity"
    when_empty = message if terms.selection and terms.where is None else None
    return terms, Extreme((Greatest if is_greatest else Least)(view.dtype, skipna), when_empty)


def _sum(terms: Terms[ArrayView], dtype: DType, skipna: bool) -> tuple[Terms[ArrayView], Statistic]:
    (view,) = terms.columns
    is_plain = terms.weights is None and dtype in (np.int64, np.float32, np.float64)
    if is_plain and (tested := simplify.tested_for_nan(view)):
        return simplify.with_where(replace(terms, columns=(tested,))), Count(dtype)
    if dtype.kind in "iu" and view.dtype.kind in "biu":
        return replace(terms, columns=(simplify.without_widening(view),)), Sum(dtype, skipna=False)
    if dtype not in (np.float32, np.float64):
        raise Unfusable(f"it accumulates in {dtype}")
    if is_plain and (zeroed := simplify.without_zeroed_nans(view)):
        terms, skipna = replace(terms, columns=(zeroed,)), True
    return simplify.with_where(terms) if skipna else terms, Sum(dtype, skipna)


def _float_dtype(tree: Tree) -> DType:
    dtype = np.dtype(tree.first.keywords["dtype"])
    if dtype not in (np.float32, np.float64):
        raise Unfusable(f"it accumulates in {dtype}")
    return dtype
