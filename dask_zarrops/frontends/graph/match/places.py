"""Recognising stock Dask's ``argmin`` and ``argmax``, and their nan forms."""

import operator
from contextlib import suppress
from functools import partial
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
from dask.array import chunk, reductions
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.layers.trees import (
    Tree,
    check_options,
    levels_at,
    merges_in,
    tree_at,
    unrecognised,
)
from dask_zarrops.frontends.graph.match.matches import Fusion, InputTracer, Match, in_given_order
from dask_zarrops.frontends.graph.match.simplify import argument_of, arguments_of, inside
from dask_zarrops.frontends.graph.tasks import (
    Unfusable,
    block_keys,
    blockwise_call,
    call_of,
    first_call,
    plain_layer,
    unwrapped,
)
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.expressions import Call, Constant, Input
from dask_zarrops.plan.sources import Chunks, Computed
from dask_zarrops.plan.views import ArrayView, applied
from dask_zarrops.planner.requests import Field, Output, Request
from dask_zarrops.reducers.places import Locator, PlaceOfExtreme


class _Search(NamedTuple):
    is_greatest: bool
    skipna: bool


_SEARCHES = {
    (chunk.min, chunk.argmin): _Search(False, False),
    (chunk.max, chunk.argmax): _Search(True, False),
    (chunk.nanmin, reductions._nanargmin): _Search(False, True),
    (chunk.nanmax, reductions._nanargmax): _Search(True, True),
}
"""By the two functions that stock calls on each block."""


def is_search(name: str) -> bool:
    """Whether the layer's name suggests ``argmin`` or ``argmax``. The tasks are checked later."""
    return name.startswith(("arg_agg-aggregate-", "nanarg_agg-aggregate-"))


def search_tree(graph: HighLevelGraph, name: str) -> Tree:
    levels, bottom, last = levels_at(graph, name)
    function, arguments = first_call(graph.layers[bottom])
    first = unwrapped(function)
    if first.function is not reductions.arg_chunk or first.arguments not in _SEARCHES:
        raise unrecognised()
    source, *index = arguments[0]
    tree = Tree(tuple(levels), bottom, first, last, source, len(index))
    final = reductions.nanarg_agg if _SEARCHES[first.arguments].skipna else reductions.arg_agg
    for level in levels:
        expected = (final if level is levels[0] else reductions.arg_combine), first.arguments[1:]
        if any(merge[:2] != expected for merge in merges_in(level)):
            raise unrecognised()
    return tree


def match(graph: HighLevelGraph, name: str, settings: Settings) -> Match:
    tree = search_tree(graph, name)
    fuse = partial(_fused, graph, name, tree, settings)
    return Match(tree.source, fuse, takes_device_blocks=False)


def _fused(
    graph: HighLevelGraph, name: str, tree: Tree, settings: Settings, tracer: InputTracer
) -> Fusion:
    lineage = tracer.trace(tree.source)
    if lineage.reorderings:
        raise Unfusable("it looks for a position after a reshape or a mask")
    if not tree.axes or not all(map(all, lineage.chunks)):
        raise unrecognised()
    tree.check_blocks(lineage.block_counts)
    _check_offsets(graph.layers[tree.bottom], tree, lineage.chunks)
    view, search = lineage.view, _SEARCHES[tree.first.arguments]
    locator = Locator(view.dtype, search.is_greatest, search.skipna, view.shape, tree.axes)
    unguarded = search.skipna and _without_guard(graph, tree, view, tracer)
    statistic = PlaceOfExtreme(locator, None if unguarded else "All NaN slice encountered")
    request = Request(in_given_order(Terms((unguarded or view,)), tree.kept), statistic, settings)
    finish = Field(new_axes=tree.axes if tree.keepdims else ())
    chunks = tuple(lineage.chunks[axis] for axis in tree.kept)
    return Fusion(Output(name, request, finish, chunks, tree.key_axes), lineage.reads)


def _without_guard(
    graph: HighLevelGraph, tree: Tree, view: ArrayView, tracer: InputTracer
) -> ArrayView | None:
    """Return ``x``, if the view is ``where(~isnan(x).all(axis), x, 0)``, as in xarray's ``idxmax``.

    A series of zeros has its extreme in the first place, and so has one of NaN that is skipped. So the
    search need not wait for that reduction, and can share its read.
    """
    condition, _, filler = arguments_of(view.largest.expression, np.where) or (None, None, None)
    if not (isinstance(condition, Input) and isinstance(condition.source, Computed)):
        return None
    if not (isinstance(filler, Constant) and filler.value == 0):
        return None
    with suppress(Unfusable):
        negation = blockwise_call(plain_layer(graph, condition.source.token))
        if negation.function is not operator.invert:
            return None
        if not negation.arguments[0].name.startswith("all-aggregate-"):
            return None
        guard = tree_at(graph, negation.arguments[0].name)
        check_options(guard)
        if (guard.first.function, guard.axes, guard.keepdims) != (chunk.all, tree.axes, False):
            return None
        flags = tracer.trace(guard.source)
        guard.check((chunk.all,), flags.block_counts)
        tested = inside(flags.view, lambda step: argument_of(step, np.isnan))
        if not tested or (tested.shape, tested.dtype) != (view.shape, view.dtype):
            return None
        has_values = ArrayView.of(condition.source).spread(
            [tree.kept.index(a) if a in tree.kept else None for a in range(tree.ndim)], view.shape
        )
        assert isinstance(view.largest.expression, Call)
        again = applied(view.largest.expression.operation, has_values, tested, filler)
        return tested if again.token == view.token and not flags.reorderings else None
    return None


def _check_offsets(layer: Any, tree: Tree, chunks: Chunks) -> None:
    """Raise unless each task searches its own block, and is told where that lies."""
    function, shape = first_call(layer)[0], tuple(map(sum, chunks))
    corners = product(*([0, *accumulate(sizes[:-1])] for sizes in chunks))
    for block, corner in zip(block_keys(tree.source, chunks), corners):
        offset = corner[tree.axes[0]] if tree.kept else (corner, shape)
        if call_of(layer.get((tree.bottom, *block[1:]))) != (function, (block, tree.axes, offset)):
            raise unrecognised()
