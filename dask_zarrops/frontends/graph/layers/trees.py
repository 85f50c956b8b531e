"""The shape of any stock reduction: a function on each block, and a tree that merges the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, Literal

import numpy as np
from dask.array import chunk, reductions
from dask.array.core import _concatenate2
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from tlz import compose

from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Operand,
    Unfusable,
    blockwise_call,
    call_of,
    first_call,
    leaves,
    plain_layer,
    unwrapped,
)

_COMPOSE = type(compose(id, id))
_OPTIONS = {"axis", "keepdims", "dtype", "sum", "numel", "implicit_complex_dtype"}
_MERGE_OPTIONS = {"axis", "keepdims", "dtype", "sum", "numel", "ddof", "order"}

MERGES: dict[object, tuple[object, ...]] = {
    chunk.sum: (chunk.sum,),
    chunk.nansum: (chunk.sum,),
    chunk.prod: (chunk.prod,),
    chunk.nanprod: (chunk.prod,),
    chunk.any: (chunk.any,),
    chunk.all: (chunk.all,),
    reductions.chunk_min: (reductions.chunk_min, chunk.min),
    reductions.chunk_max: (reductions.chunk_max, chunk.max),
    reductions._nanmin_skip: (reductions._nanmin_skip,),
    reductions._nanmax_skip: (reductions._nanmax_skip,),
    reductions.mean_chunk: (reductions.mean_combine, reductions.mean_agg),
    reductions.moment_chunk: (reductions.moment_combine, reductions.moment_agg),
}
"""By the function that runs on each block, those that may merge its results. The last one ends the tree."""


KINDS: dict[object, tuple[Literal["sum", "mean", "var", "min", "max"], bool]] = {
    chunk.sum: ("sum", False),
    chunk.nansum: ("sum", True),
    reductions.mean_chunk: ("mean", False),
    reductions.moment_chunk: ("var", False),
    reductions.chunk_min: ("min", False),
    reductions.chunk_max: ("max", False),
    reductions._nanmin_skip: ("min", True),
    reductions._nanmax_skip: ("max", True),
    chunk.all: ("min", False),
    chunk.any: ("max", False),
}
"""By the function that runs on each block: the statistic, and whether that function itself skips NaN."""


def unrecognised() -> Unfusable:
    return Unfusable("this reduction is not one that can be fused")


@dataclass(frozen=True)
class Tree:
    """The layers of one stock reduction.

    ``tree_at`` looks at only one task in each layer, so that it costs nothing on a graph that will
    be left alone. ``check`` then looks at every task.
    """

    levels: tuple[MaterializedLayer, ...]
    """The merges, from the result's layer down."""
    bottom: str
    """The layer that runs ``first`` on each block of ``source``."""
    first: Invocation
    last: Invocation
    """The merge that gives the result."""
    source: str
    ndim: int

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(sorted(self.last.keywords["axis"]))

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.ndim) if axis not in self.axes)

    @property
    def keepdims(self) -> bool:
        return bool(self.last.keywords.get("keepdims"))

    @property
    def skips_nan(self) -> bool:
        """Whether NaN is left out. A mean or a variance is then given a ``sum`` that does so."""
        return KINDS[self.first.function][1] or "sum" in self.first.keywords

    def check(self, merges: Sequence[object], counts: tuple[int, ...]) -> None:
        self.check_merges(merges)
        self.check_blocks(counts)

    def check_blocks(self, counts: tuple[int, ...]) -> None:
        """Raise unless each block of a grid of this size reaches its own result exactly once."""
        below = set(product([self.bottom], *map(range, counts)))
        kept = [1 + axis for axis in self.kept]
        for level in reversed(self.levels):
            is_last, inputs = level is self.levels[0], []
            for key, node in level.mapping.items():
                taken = leaves(list(call_of(node)[1]))
                place = key[1:] if is_last and not self.keepdims else tuple([key[i] for i in kept])
                if kept and any(tuple([used[i] for i in kept]) != place for used in taken):
                    raise unrecognised()
                inputs += taken
            if len(inputs) != len(below) or set(inputs) != below:
                raise Unfusable("only some of its blocks are reduced")
            below = set(level)
        if len(below) != prod(counts[axis] for axis in self.kept):
            raise unrecognised()

    @property
    def key_axes(self) -> tuple[int | None, ...]:
        """For each index of a result's key, the number of its kept axis, or None if it is reduced."""
        places = (self.kept.index(a) if a in self.kept else None for a in range(self.ndim))
        return tuple(place for place in places if self.keepdims or place is not None)

    def check_merges(self, merges: Sequence[object]) -> None:
        """Raise unless every merge is one of these functions, with no option that changes its result."""
        if tuple(sorted(self.first.keywords.get("axis", self.axes))) != self.axes:
            raise unrecognised()
        for level in self.levels:
            for call in merges_in(level):
                if level is self.levels[0]:
                    fits = call.function is merges[-1] and call.keywords == self.last.keywords
                else:
                    fits = call.function is merges[0] and bool(call.keywords.get("keepdims"))
                if not (fits and self.has_plain_options(call)):
                    raise unrecognised()

    def has_plain_options(self, merge: Invocation) -> bool:
        options, first = merge.keywords, self.first.keywords
        if merge.arguments or options.keys() - _MERGE_OPTIONS or options.get("order", 2) != 2:
            return False
        if options.get("sum", np.sum) not in (np.sum, np.nansum):
            return False
        # Skipping NaN only between blocks, or adding in another dtype there, is not reproduced.
        skips_alike = options.get("sum", np.sum) is np.sum or "sum" in first
        dtype = options.get("dtype")
        adds_alike = dtype is None or "dtype" not in first or np.dtype(first["dtype"]) == dtype
        return skips_alike and adds_alike and tuple(sorted(options["axis"])) == self.axes


def check_options(tree: Tree) -> None:
    """Raise unless the function on each block is a known one, with options that are reproduced."""
    options = tree.first.keywords
    if not any(tree.first.function is known for known in MERGES) or options.keys() - _OPTIONS:
        raise unrecognised()
    if ("dtype" in options) != ("dtype" in tree.last.keywords):
        raise unrecognised()
    skips = options.get("sum") is chunk.nansum and options.get("numel") is reductions.nannumel
    if ("sum" in options or "numel" in options) and not skips:
        raise unrecognised()
    if not tree.has_plain_options(tree.last):
        raise unrecognised()
    if not tree.axes:
        raise Unfusable("it reduces no axis")


def merges_in(level: MaterializedLayer) -> list[Invocation]:
    functions = {id(function): function for function, _ in map(call_of, level.mapping.values())}
    return list(map(_merge_call, functions.values()))


def levels_at(graph: HighLevelGraph, name: str) -> tuple[list[Any], str, Invocation]:
    """Return a tree's merges from the result down, the name of the layer below, and the last merge."""
    levels: list[Any] = []
    below: Any = (name,)
    while type(below) is tuple and type(layer := plain_layer(graph, below[0])) is MaterializedLayer:
        function, arguments = first_call(layer)
        if function is None:
            raise Unfusable("it is already computed")
        if below[0].startswith("arg-reduce-"):  # Its tasks each have an offset, so they are listed.
            break
        if any(layer is level for level in levels):
            raise unrecognised()
        levels.append(layer)
        below = next(iter(leaves(list(arguments))), None)
    if type(below) is not tuple or not levels:
        raise unrecognised()
    return levels, below[0], _merge_call(first_call(levels[0])[0])


def tree_at(graph: HighLevelGraph, name: str) -> Tree:
    levels, bottom, last = levels_at(graph, name)
    first = blockwise_call(graph.layers[bottom])
    operand = first.arguments[0] if len(first.arguments) == 1 else None
    if not isinstance(operand, Operand) or type(last.keywords.get("axis")) is not tuple:
        raise unrecognised()
    if graph.layers[bottom].output_indices != operand.indices:
        raise unrecognised()
    return Tree(tuple(levels), bottom, first, last, operand.name, len(operand.indices))


def _merge_call(function: Any) -> Invocation:
    composed = type(function) is _COMPOSE and len(function.funcs) == 1
    if composed and unwrapped(function.first).function is _concatenate2:
        function = function.funcs[0]
    return unwrapped(function)
