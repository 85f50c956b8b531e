"""Recognising flox's reductions, which are xarray's ``groupby`` and ``resample``."""

from dataclasses import dataclass, replace
from functools import partial
from math import prod
from numbers import Real
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.layers.flox import (
    FloxGraph,
    Numbering,
    check_is_floxs_own,
    unfamiliar,
)
from dask_zarrops.frontends.graph.layers.trees import unrecognised
from dask_zarrops.frontends.graph.match.matches import Fusion, InputTracer, Match, aggregation_of
from dask_zarrops.frontends.graph.match.quantiles import series_of
from dask_zarrops.frontends.graph.tasks import Unfusable
from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.sources import Codes
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.requests import Field, Output, Request
from dask_zarrops.reducers.base import VALUES, Progress, Reducers, Result, Statistic
from dask_zarrops.reducers.extremes import Extreme, Greatest, Least
from dask_zarrops.reducers.groups.grouping import Labelling
from dask_zarrops.reducers.groups.series import SortedGroups
from dask_zarrops.reducers.moments import Variance
from dask_zarrops.reducers.quantiles.methods import WEIGHTED_MEAN, Quantiles
from dask_zarrops.reducers.sums import Count, Counter, Mean, Sum

_KNOWN = {
    *("count", "any", "all"),
    *(
        nan + name
        for nan in ("", "nan")
        for name in ("sum", "mean", "var", "std", "min", "max", "median", "quantile")
    ),
}
_OPTIONS = {"var": {"ddof"}, "std": {"ddof"}, "quantile": {"q", "method"}}


def match(graph: HighLevelGraph, name: str, settings: Settings) -> Match:
    if name.removeprefix("groupby_").partition("-")[0] not in _KNOWN:
        raise unrecognised()
    flox_graph = FloxGraph.at(graph, name)
    check_is_floxs_own(flox_graph.aggregation)
    return Match(
        flox_graph.first.arguments[0].name,
        partial(_fused, flox_graph, settings),
        takes_device_blocks=False,
    )


def _fused(flox_graph: FloxGraph, settings: Settings, tracer: InputTracer) -> Fusion:
    values, kept = tracer.trace(flox_graph.first.arguments[0].name), flox_graph.kept
    if values.reorderings:
        raise Unfusable("it is grouped after a reshape")
    view, numbering = values.view, flox_graph.numbering(values.chunks)
    if not (groups := sum(numbering.sizes)):
        raise Unfusable("it has no groups")
    if numbering.codes is None:
        by = tracer.operands(flox_graph.bottom, flox_graph.first)[1].view
    else:
        axes = [*[None] * len(kept), *range(numbering.codes.ndim)]
        by = ArrayView.of(Codes(numbering.codes)).spread(axes, view.shape)
    if by.dtype.kind != "i":
        raise unfamiliar()
    dtype = np.dtype(flox_graph.aggregation.dtype["final"])
    labelling = Labelling.numbered(groups, settings.max_state_bytes)
    statistic = _statistic(flox_graph, view, dtype, labelling, settings)
    leading: tuple[int, ...] = ()
    if isinstance(statistic, SortedGroups):
        leading = statistic.quantiles.q.shape
        if numbering.codes is not None:
            statistic = replace(statistic, most_members=_most_members(numbering.codes, groups))
    statistic = _with_fills(statistic, flox_graph.aggregation, view.dtype, numbering)
    request = Request(aggregation_of(Terms((view,), by=by), kept, labelling), statistic, settings)
    chunks = (*values.chunks[: len(kept)], numbering.sizes)
    key_axes = (*[None] * len(leading), *range(len(chunks)))
    finish = Field(leading=len(leading), dtype=dtype)
    output = Output(flox_graph.result.output, request, finish, chunks, key_axes, leading)
    return Fusion(output, values.reads)


def _most_members(codes: HostArray, groups: int) -> int:
    """Return the size of the largest group, or 0 if that would be a poor measure of them all."""
    most = int(np.bincount(codes[codes >= 0], minlength=1).max())
    is_along_one_axis = sum(length > 1 for length in codes.shape) == 1
    return most if is_along_one_axis and most * groups <= 1.5 * codes.size else 0


def _statistic(
    flox_graph: FloxGraph, view: ArrayView, dtype: DType, labelling: Labelling, settings: Settings
) -> Statistic:
    aggregation = flox_graph.aggregation
    options = dict(aggregation.finalize_kwargs or {})
    name, skipna = aggregation.name.removeprefix("nan"), aggregation.name.startswith("nan")
    users_dtype = aggregation.dtype["user"]
    if (
        view.dtype == np.float16
        or dtype.kind not in "biuf"
        or not (users_dtype is None or dtype in (np.float32, np.float64))
    ):
        raise Unfusable(f"it accumulates in {dtype}")
    if options.keys() - _OPTIONS.get(name, set()):
        raise Unfusable(f"it is given {', '.join(options)}")
    if name == "count":
        return Count()
    if name == "sum":
        return Sum(dtype, skipna)
    if name == "mean":
        return Mean(dtype, skipna, view.dtype, most_values=prod(view.shape[len(flox_graph.kept) :]))
    if name in ("var", "std"):
        return Variance(dtype, skipna, options.get("ddof", 0), 0, name == "std")
    if name in ("any", "all") and view.dtype != bool:
        raise Unfusable(f"its values are {view.dtype}")
    if name in ("min", "max", "any", "all"):
        return Extreme((Greatest if name in ("max", "any") else Least)(view.dtype, skipna))
    samples = series_of(view, flox_graph.kept).samples(skipna)
    if options.get("method", "linear") != "linear" or np.ndim(options.get("q", 0.5)) > 1:
        raise Unfusable("its method is not linear, or its q has several axes")
    if samples is None or samples.nbytes(1) > settings.task_bytes:
        raise Unfusable(
            "it keeps no axis, or its series are too long; dask_zarrops.groupby takes any"
        )
    quantiles = Quantiles(
        Quantiles.checked(options.get("q", 0.5), "linear").q.astype(float), WEIGHTED_MEAN
    )
    return SortedGroups(quantiles, samples, labelling, skipna)


def _with_fills(
    statistic: Statistic, aggregation: Any, dtype: DType, numbering: Numbering
) -> Statistic:
    fill, min_count = aggregation.fill_value["user"], aggregation.min_count
    if numbering.absent is not None and not min_count:
        if dtype.kind == "f":
            raise Unfusable("a group has no members, and flox is not to reindex each block")
        min_count = 1
    if not min_count:
        if isinstance(statistic, Extreme) and aggregation.dtype["final"] != dtype:
            raise Unfusable("its fill value changes the dtype, and it has no min_count")
        return statistic
    if repr(fill) == "<NA>" and np.dtype(aggregation.dtype["final"]).kind == "f":
        fill = np.nan
    if not isinstance(fill, Real | np.bool_):
        raise Unfusable(f"its fill value is {fill!r}")
    fills_with_nan = fill != fill
    is_nan_anyway = min_count == 1 and fills_with_nan and aggregation.name.startswith("nan")
    if isinstance(statistic, SortedGroups):
        if min_count > 1 or not fills_with_nan:
            raise Unfusable("it has a min_count or a fill value")
        return statistic
    if is_nan_anyway and dtype.kind == "f" and isinstance(statistic, Mean | Extreme):
        return statistic
    return _Filled(statistic, min_count, fill)


@dataclass(frozen=True)
class _Filled(Statistic):
    """A statistic that is ``fill`` for each group with fewer than ``min_count`` values besides NaN."""

    inner: Statistic
    min_count: int
    fill: Any

    @property
    def label(self) -> str:
        return self.inner.label

    def first(self) -> Reducers:
        reducers = self.inner.first()
        return reducers if isinstance(self.inner, Count) else (*reducers, Counter(skipna=True))

    def result(self, progress: Progress) -> Result:
        values = self.inner.result(progress).fields[VALUES]
        if (is_short := progress.of(Counter) < self.min_count).any():
            values = np.where(is_short, self.fill, values)
        return Result({VALUES: values})
