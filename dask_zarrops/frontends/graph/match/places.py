"""Recognising stock Dask's ``argmin`` and ``argmax``, and their nan forms."""

from functools import partial
from itertools import accumulate, product
from typing import Any, NamedTuple

from dask.array import chunk, reductions
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.layers.trees import Tree, levels_at, merges_in, unrecognised
from dask_zarrops.frontends.graph.match.matches import Fusion, Match, Sources, in_given_order
from dask_zarrops.frontends.graph.tasks import Unfusable, call_of, unwrapped
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.sources import Chunks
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
    """Whether the layer's name suggests one. The tasks are checked later."""
    return name.startswith(("arg_agg-aggregate-", "nanarg_agg-aggregate-"))


def search_tree(graph: HighLevelGraph, name: str) -> Tree:
    levels, bottom, last = levels_at(graph, name)
    function, arguments = call_of(next(iter(graph.layers[bottom].values())))
    first = unwrapped(function, (), {})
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
    graph: HighLevelGraph, name: str, tree: Tree, settings: Settings, sources: Sources
) -> Fusion:
    lineage = sources.trace(tree.source)
    if lineage.reorderings:
        raise Unfusable("it looks for a position after a reshape or a mask")
    if not tree.axes or not all(map(all, lineage.chunks)):
        raise unrecognised()
    tree.check_blocks(lineage.block_counts)
    _check_offsets(graph.layers[tree.bottom], tree, lineage.chunks)
    view, search = lineage.view, _SEARCHES[tree.first.arguments]
    locator = Locator(view.dtype, search.is_greatest, search.skipna, view.shape, tree.axes)
    statistic = PlaceOfExtreme(locator, "All NaN slice encountered")
    request = Request(in_given_order(Terms((view,)), tree.kept), statistic, settings)
    finish = Field(new_axes=tree.axes if tree.keepdims else ())
    chunks = tuple(lineage.chunks[axis] for axis in tree.kept)
    return Fusion(Output(name, request, finish, chunks, tree.key_axes), lineage.reads)


def _check_offsets(layer: Any, tree: Tree, chunks: Chunks) -> None:
    """Each task must search its own block, and be told where that lies."""
    function, shape = call_of(next(iter(layer.values())))[0], tuple(map(sum, chunks))
    corners = product(*([0, *accumulate(sizes[:-1])] for sizes in chunks))
    for index, corner in zip(product(*(range(len(sizes)) for sizes in chunks)), corners):
        offset = corner[tree.axes[0]] if tree.kept else (corner, shape)
        arguments = (tree.source, *index), tree.axes, offset
        if call_of(layer.get((tree.bottom, *index))) != (function, arguments):
            raise unrecognised()
