"""Recognising xarray's ``polyfit``, which fits one series at a time in a loop of Python's."""

import warnings
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
from dask._task_spec import _execute_subgraph
from dask.array import routines
from dask.array.core import finalize
from dask.blockwise import Blockwise
from dask.core import get
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.layers.trees import unrecognised
from dask_zarrops.frontends.graph.match.matches import Fusion, InputTracer, Match, in_given_order
from dask_zarrops.frontends.graph.tasks import (
    Operand,
    Unfusable,
    blockwise_call,
    call_of,
    is_from,
    is_lazy,
    plain_layer,
)
from dask_zarrops.frontends.graph.tracing.lineage import AS_SERIES
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.planner.requests import Output, Request
from dask_zarrops.reducers.base import VALUES, Result
from dask_zarrops.reducers.trends import IS_DEFICIENT, Factoriser, Fit

_MAX_DEGREE = 5
"""The work for each value grows with its square."""


def is_fit(name: str) -> bool:
    """Whether the layer's name suggests ``polyfit``. The tasks are checked later."""
    return name.startswith("_nanpolyfit_1d-along-axis-")


def match(graph: HighLevelGraph, name: str, settings: Settings) -> Match:
    layer = plain_layer(graph, name)
    function, (operand, *_), keywords = blockwise_call(layer, adds_axes=True)
    is_xarrays = is_from(keywords.get("func1d"), "xarray.core.nputils", "_nanpolyfit_1d")
    is_along_first = function is routines._inner_apply_along_axis and keywords["func1d_axis"] == 0
    if not (is_xarrays and is_along_first and isinstance(operand, Operand)):
        raise unrecognised()
    (design,), options = (_known(graph, keywords[key]) for key in ("func1d_args", "func1d_kwargs"))
    if options.keys() != {"rcond"} or not options["rcond"] or not 0 < options["rcond"] < 1:
        raise Unfusable("its rcond is not between 0 and 1")
    if design.shape[1] > _MAX_DEGREE + 1 or not np.isfinite(design).all():
        raise Unfusable(f"its degree is over {_MAX_DEGREE}, or its coordinate is not finite")
    statistic = Fit(Factoriser(design), float(options["rcond"]))
    fuse = partial(_fused, layer, operand, statistic, settings)
    return Match(operand.name, fuse, takes_device_blocks=False)


def _known(graph: HighLevelGraph, argument: Any) -> Any:
    """Return the value of an argument that holds nothing but arrays in memory."""
    if not is_lazy(argument):
        return argument
    values = {}
    for key in argument.dependencies:
        tasks = dict(plain_layer(graph, key))
        if graph.dependencies[key] or not all(map(_only_joins, tasks.values())):
            raise unrecognised()
        values[key] = get(tasks, key)
    return argument(values)


def _only_joins(task: Any) -> bool:
    """Whether a task holds a block or joins some. For one block, Dask makes one task of both."""
    function, arguments = call_of(task)
    if function is _execute_subgraph:
        return all(map(_only_joins, arguments[0].values()))
    return function in (None, finalize)


def _fused(
    layer: Blockwise, operand: Operand, statistic: Fit, settings: Settings, tracer: InputTracer
) -> Fusion:
    lineage = tracer.trace(operand.name)
    view, chunks = lineage.view, lineage.chunks[1:]
    raveled: tuple[int, ...] = ()
    if lineage.reorderings:
        (how, *before), *later = lineage.reorderings
        if how != AS_SERIES or later or chunks != (tuple(map(prod, product(*before[1:]))),):
            raise Unfusable("it is fitted after a reshape")
        chunks, raveled = tuple(before[1:]), tuple(map(len, before[1:]))
    design = statistic.reducer.design
    if lineage.chunks[0] != (len(design),) or layer.output_indices[1:] != operand.indices[1:]:
        raise unrecognised()
    if view.dtype == np.float16 or design.dtype != np.float64:
        raise unrecognised()
    kept = tuple(range(1, len(view.shape)))
    request = Request(in_given_order(Terms((view,)), kept), statistic, settings)
    key_axes, leading = (None, *range(len(kept))), (design.shape[1] + 1,)
    finish = _Coefficients(is_flat=bool(raveled))
    output = Output(layer.output, request, finish, chunks, key_axes, leading, raveled=raveled)
    return Fusion(output, lineage.reads)


@dataclass(frozen=True)
class _Coefficients:
    is_flat: bool

    def __call__(self, result: Result) -> HostArray:
        if result.fields[IS_DEFICIENT].any():
            warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, 2)
        values = np.ascontiguousarray(np.moveaxis(result.fields[VALUES], -1, 0))
        return values.reshape(len(values), -1) if self.is_flat else values
