"""Recognising stock Dask's ``histogram``, ``bincount`` and ``unique``."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from dask._task_spec import Task
from dask.array import chunk, routines
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.layers.elementwise import constant_in
from dask_zarrops.frontends.graph.layers.trees import Tree, unrecognised
from dask_zarrops.frontends.graph.match.matches import Fusion, InputTracer, Match, aggregation_of
from dask_zarrops.frontends.graph.tasks import (
    Unfusable,
    block_keys,
    blockwise_call,
    call_of,
    first_call,
    is_lazy,
    leaves,
    plain_layer,
    reference,
)
from dask_zarrops.frontends.graph.tracing.lineage import Lineage, reads_of
from dask_zarrops.kernels.blocks import DType, HostArray, to_host
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.planner.requests import Field, Output, Request
from dask_zarrops.reducers.base import VALUES, Result, Statistic
from dask_zarrops.reducers.binning import Binning, Dimension
from dask_zarrops.reducers.bins import checked_bins, checked_range
from dask_zarrops.reducers.distinct import COUNTS, Distinct, Unique, ValueCounts

_MAX_LAZY_BINS = np.iinfo(np.int32).max - 2


def is_histogram(layer: Any) -> bool:
    return type(layer) is MaterializedLayer and first_call(layer)[0] is routines._block_hist


def histogram(graph: HighLevelGraph, name: str, tree: Tree, settings: Settings) -> Match:
    layer = plain_layer(graph, tree.source)
    block, bins_and_range, *weight_blocks = first_call(layer)[1]
    names = [reference(node)[0] for node in (block, *weight_blocks)]
    if tree.axes != (0,) or tree.keepdims:
        raise unrecognised()

    def check(counts: tuple[int, ...]) -> None:
        places = list(product(*map(range, counts)))
        for number, place in enumerate(places):
            function, arguments = call_of(layer.get((tree.source, number, 0)))
            if function is not routines._block_hist or arguments[1] is not bins_and_range:
                raise unrecognised()
            if [*map(reference, arguments[::2])] != [(source, *place) for source in names]:
                raise unrecognised()
        tree.check((chunk.sum,), (len(places), 1))

    def fuse(tracer: InputTracer) -> Fusion:
        lineages = tracer.side_by_side(names)
        values = lineages[0].view
        weights = lineages[1].view if len(lineages) > 1 else None
        terms = Terms((values,), weights, selection=lineages[0].selection)
        dtypes = values.dtype, weights.dtype if weights else None
        if weights and weights.dtype.kind == "b":
            raise Unfusable("its weights are booleans")
        if is_lazy(bins_and_range) and bins_and_range.dependencies:
            maker = Task(None, _binning, bins_and_range, *dtypes, _MAX_LAZY_BINS)
            needs = frozenset(graph.dependencies[tree.source] - set(names))
            stand_in = _binning((1, (0, 1)), *dtypes, 1)
            request = Request(aggregation_of(terms), stand_in, settings, maker, needs)
        else:
            try:
                known = bins_and_range() if is_lazy(bins_and_range) else bins_and_range
                request = Request(
                    aggregation_of(terms), _binning(known, *dtypes, settings.max_bins), settings
                )
            except (TypeError, ValueError) as error:
                raise Unfusable(str(error)) from None
        check(lineages[0].block_counts)
        finish = Field(dtype=np.dtype(tree.first.keywords["dtype"]))
        return Fusion(Output(name, request, finish, (), (None,)), reads_of(lineages))

    return Match(names[0], fuse)


def _binning(bins_and_range: Any, dtype: DType, weights: DType | None, max_bins: int) -> Binning:
    edges_or_count, limits = bins_and_range
    bins = checked_bins(to_host(edges_or_count), max_bins)
    limits = checked_range([to_host(end) for end in limits]) if isinstance(bins, int) else None
    binning = Binning((Dimension(bins, limits, dtype),), weights)
    binning.first()  # Bad edges are refused now.
    return binning


def bincount(name: str, tree: Tree, settings: Settings) -> Match:
    if tree.first.keywords.keys() - {"minlength"}:
        raise unrecognised()

    def fuse(tracer: InputTracer) -> Fusion:
        lineage = tracer.trace(tree.source)
        if not np.can_cast(dtype := lineage.view.dtype, np.intp):
            raise Unfusable(f"bincount does not take {dtype}")
        tree.check((routines._bincount_agg,), lineage.block_counts)
        finish = _Bincount(tree.first.keywords.get("minlength", 0))
        return _fusion(name, lineage, ValueCounts(Distinct(dtype), "bincount"), finish, settings)

    return Match(tree.source, fuse)


@dataclass(frozen=True)
class _Bincount:
    minlength: int

    def __call__(self, result: Result) -> HostArray:
        values = result.fields[VALUES].astype(np.intp)
        if values.size and values[0] < 0:
            raise ValueError("'list' argument must have no negative elements")
        counts = np.zeros(max(self.minlength, int(values[-1]) + 1 if values.size else 0), np.intp)
        counts[values] = result.fields[COUNTS]
        return counts


def unique(graph: HighLevelGraph, name: str, settings: Settings) -> Match:
    (node,) = graph.layers[name].values()
    values, indices, counts, inverse = call_of(node)[1]
    if indices is not None or inverse is not False:
        raise Unfusable("it returns indices")
    fields = {"values": values} if counts is None else {"values": values, "counts": counts}
    listed, origins = [], set()
    for field, node in fields.items():
        function, (keys,) = call_of(node)
        listed.append(leaves(keys))
        call = blockwise_call(plain_layer(graph, listed[-1][0][0]))
        if function is not np.concatenate or call.arguments[1:] != (field,):
            raise unrecognised()
        origins.add(call.arguments[0].name)
    first = blockwise_call(plain_layer(graph, origins.pop()))
    if origins or first.function is not routines._unique_internal:
        raise unrecognised()
    operand, _, ones = first.arguments
    if counts is not None:
        layer = plain_layer(graph, ones.name)
        constant = type(layer) is Blockwise and constant_in(layer, blockwise_call(layer))
        if not constant or constant[0] != 1:
            raise unrecognised()

    def fuse(tracer: InputTracer) -> Fusion:
        lineage = tracer.trace(operand.name)
        if any(keys != block_keys(keys[0][0], lineage.chunks) for keys in listed):
            raise Unfusable("only some of its blocks are reduced")
        reducer = (Unique if counts is None else Distinct)(lineage.view.dtype)
        return _fusion(name, lineage, ValueCounts(reducer), _unique_records, settings)

    return Match(operand.name, fuse)


def _unique_records(result: Result) -> HostArray:
    values = result.fields[VALUES]
    if COUNTS not in result.fields:
        return values.view([("values", values.dtype)])
    records = np.empty(values.size, [("values", values.dtype), ("counts", np.intp)])
    records["values"] = values
    # Stock counts NaN zero times. Asking it keeps us in step if that ever changes.
    per_nan = routines._unique_internal(np.array([np.nan]), None, np.array([1]))["counts"][0]
    records["counts"] = result.fields[COUNTS] * np.where(values == values, 1, per_nan)
    return records


def _fusion(
    name: str,
    lineage: Lineage,
    statistic: Statistic,
    finish: Callable[[Result], HostArray],
    settings: Settings,
) -> Fusion:
    aggregation = aggregation_of(Terms((lineage.view,), selection=lineage.selection))
    return Fusion(
        Output(name, Request(aggregation, statistic, settings), finish, (), (None,)), lineage.reads
    )
