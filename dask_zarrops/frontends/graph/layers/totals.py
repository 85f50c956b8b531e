"""Recognising the layers of Dask's ``cumreduction``: running sums and products, and xarray's ``ffill``.

The call is made again on a stand-in for its input, and a layer is taken for what it seems only if the
tasks agree. The names need not: importing ``dask-array`` changes how Dask hashes a function.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array import reductions
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_zarrops.frontends.graph.tasks import (
    Unfusable,
    blockwise_call,
    call_of,
    declared_by,
    plain_layer,
    unknown,
)
from dask_zarrops.frontends.graph.vocabulary import user_word
from dask_zarrops.plan.sources import Chunks

PUSH = "_dtype_push"
_FUNCTIONS = ("cumsum", "nancumsum", "cumprod", "nancumprod", PUSH)


class Accumulation(NamedTuple):
    function: str
    source: str
    axis: int
    dtype: Any
    """As the blocks' function is given it. Older releases of Dask give none."""
    method: str


def is_accumulation(name: object, layer: object) -> bool:
    """Whether the layer's name suggests a running total. ``checked_dtype`` proves it."""
    return type(layer) is MaterializedLayer and str(name).partition("-")[0] in _FUNCTIONS


def accumulation_in(graph: HighLevelGraph, name: str) -> Accumulation:
    """Return what the layer's first block says of the call."""
    layer, function = plain_layer(graph, name), name.partition("-")[0]
    first = layer.get((name, *[0] * len(declared_by(layer).get("shape", ()))))
    if call_of(first)[0] is reductions._prefixscan_first:
        _, (source, *_), axis, dtype = call_of(first)[1]
        return Accumulation(function, source, axis, dtype, "blelloch")
    if len(graph.dependencies[name]) != 1:
        raise unknown(name)
    by_block = blockwise_call(plain_layer(graph, *graph.dependencies[name]))
    axis, dtype = by_block.keywords["axis"], by_block.keywords.get("dtype")
    return Accumulation(function, by_block.arguments[0].name, axis, dtype, "sequential")


def checked_dtype(
    graph: HighLevelGraph, name: str, totals: Accumulation, chunks: Chunks, dtype: np.dtype[Any]
) -> np.dtype[Any]:
    """Return the dtype of the totals, if the layer is that call on an input of these chunks and dtype."""
    nothing = HighLevelGraph.from_collections(totals.source, {})
    again = _call_for(totals)(Array(nothing, totals.source, chunks, dtype))
    if _tasks_of(again.dask, again.name, totals.source) != _tasks_of(graph, name, totals.source):
        raise Unfusable(f"its {user_word(name)} does not join its blocks as Dask's own does")
    return again.dtype


def _tasks_of(graph: HighLevelGraph, name: str, source: str) -> list[object]:
    """Return a running total's tasks, with a role in place of each layer's name.

    They include the call of the layer before it, which accumulates or adds up each block by itself.
    """
    roles = {name: "totals"}
    steps: list[object] = []
    for other in graph.dependencies[name] - {source}:
        by_block = plain_layer(graph, other)
        roles[other] = "by block"
        steps.append((blockwise_call(by_block), by_block.output_indices))

    def comparable(part: Any) -> object:
        if type(part) is tuple:
            return tuple(map(comparable, part))
        if type(part) is str:
            return roles.get(part, part)
        # The only array is the input's meta, and NaN has to equal NaN.
        return repr(part) if type(part) in (np.ndarray, float) else part

    return [*steps, *map(comparable, graph.layers[name].items())]


def _call_for(totals: Accumulation) -> Callable[[Array], Array]:
    options = {"axis": totals.axis, "dtype": totals.dtype, "method": totals.method}
    if totals.function != PUSH:
        return lambda x: getattr(da, totals.function)(x, **options)
    ops, last = sys.modules["xarray.compat.dask_array_ops"], sys.modules["xarray.core.nputils"]
    functions = ops._dtype_push, ops._fill_with_last_one, np.nan
    return lambda x: reductions.cumreduction(*functions, x, preop=last.nanlast, **options)
