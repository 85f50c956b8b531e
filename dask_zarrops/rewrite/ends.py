"""Recognising stock Dask's reductions over a whole array.

Finding an end looks at one task a layer, so that it costs nothing on a graph that will be left
alone. ``End.check`` then looks at every task.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from dask._task_spec import Task
from dask.array import chunk, reductions, routines
from dask.array.core import _concatenate2
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from tlz import compose

from dask_zarrops.config import Settings
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.reducers.distinct import Distinct, Unique
from dask_zarrops.reducers.moments import Extremes, Moments, WrappingSum
from dask_zarrops.rewrite import finishes
from dask_zarrops.rewrite.elementwise import constant_in
from dask_zarrops.rewrite.finishes import Finish
from dask_zarrops.rewrite.nodes import (
    Call,
    Operand,
    Unfusable,
    blockwise_call,
    call_of,
    is_lazy,
    leaves,
    plain_layer,
    reference,
    unwrapped,
)

_COMPOSE = type(compose(id, id))
_UNRECOGNISED = "this reduction is not one that can be fused"

Recipe = Callable[[DType], tuple[Any, Finish]]
"""From the values' dtype to a reducer, or a task that makes one, and its finish."""


@dataclass(frozen=True)
class End:
    label: str
    key: Any
    source: str
    """The array that is reduced."""
    recipe: Recipe
    check: Callable[[tuple[int, ...]], None]
    """Raises Unfusable unless the tasks reduce each block of a grid of this size exactly once."""
    waits_for: frozenset[str] = frozenset()
    """The layers behind lazy bins."""


def is_end(name: Any) -> bool:
    """Only a filter: what is fused is decided by the identity of functions."""
    return isinstance(name, str) and "-aggregate-" in name


def end_at(graph: HighLevelGraph, name: str, settings: Settings) -> End:
    layer = plain_layer(graph, name)
    if type(layer) is not MaterializedLayer or len(layer) != 1:
        raise Unfusable("it does not reduce the whole array")
    ((key, node),) = layer.items()
    function, arguments = call_of(node)
    if function is None:
        raise Unfusable("it is already computed")
    if function is routines._unique_internal:
        return _unique(graph, key, arguments)
    levels, below = [layer], _first_input(node)
    while type(below) is tuple and type(plain_layer(graph, below[0])) is MaterializedLayer:
        levels.append(graph.layers[below[0]])
        below = _first_input(next(iter(levels[-1].values())))
    if type(below) is not tuple:
        raise Unfusable(_UNRECOGNISED)
    first = blockwise_call(graph.layers[below[0]])
    operand = first.arguments[0] if len(first.arguments) == 1 else None
    if not isinstance(operand, Operand):
        raise Unfusable(_UNRECOGNISED)
    last = _merge_call(function)
    label, merges, recipe = _reduction(first, last, len(operand.indices))
    check = partial(_check_tree, levels, below[0], merges)
    if label == "sum" and _is_histogram(graph.layers.get(operand.name)):
        return _histogram(graph, key, operand.name, first, last, check, settings)
    if (
        first.keywords.get("axis", (0,)) != tuple(range(len(operand.indices)))
        or not operand.indices
    ):
        raise Unfusable("it does not reduce the whole array")
    return End(label, key, operand.name, recipe, check)


def _first_input(node: Any) -> Any:
    return next(leaves(list(call_of(node)[1])), None)


def _merge_call(function: Any) -> Call:
    composed = type(function) is _COMPOSE and len(function.funcs) == 1
    if composed and unwrapped(function.first, (), {}).function is _concatenate2:
        function = function.funcs[0]
    return unwrapped(function, (), {})


def _reduction(first: Call, last: Call, ndim: int) -> tuple[str, tuple[Any, ...], Recipe]:
    """The label, the functions that may merge, and the recipe, by the function run on blocks."""
    function, options = first.function, first.keywords
    finish = partial(Finish, kept_dimensions=ndim if last.keywords.get("keepdims") else 0)
    accumulator = np.dtype(options.get("dtype"))
    allowed = {"axis", "keepdims", "dtype", "sum", "numel", "implicit_complex_dtype", "minlength"}
    if options.keys() - allowed or last.keywords.get("order", 2) != 2:
        raise Unfusable(_UNRECOGNISED)
    if "dtype" in options and last.keywords.get("dtype") != accumulator:
        raise Unfusable(_UNRECOGNISED)
    skipna = options.get("sum") is chunk.nansum
    counted = options.get("numel") is getattr(reductions, "nannumel" if skipna else "numel")
    if ("sum" in options or "numel" in options) and not (skipna and counted):
        raise Unfusable(_UNRECOGNISED)

    def moments(*how: Any, squares: bool = False) -> tuple[Any, Finish]:
        if accumulator not in (np.float32, np.float64):
            raise Unfusable(f"it accumulates in {accumulator}")
        return Moments(squares), finish(how[0], (accumulator, *how[1:]))

    def total(dtype: DType) -> tuple[Any, Finish]:
        if accumulator.kind in "iu" and dtype.kind in "biu":
            return WrappingSum(accumulator), finish(finishes.itself)
        return moments(finishes.total, function is chunk.nansum)

    def bincount(dtype: DType) -> tuple[Any, Finish]:
        if not np.can_cast(dtype, np.intp):
            raise Unfusable(f"bincount does not take {dtype}")
        return Distinct(dtype), Finish(finishes.bincount, (options.get("minlength", 0),))

    for end, word in enumerate(("min", "max")):
        plain, skipping = (
            getattr(reductions, f"chunk_{word}"),
            getattr(reductions, f"_nan{word}_skip"),
        )
        if function in (plain, skipping):
            how = finish(finishes.extreme, (end, function is skipping))
            merges = (plain, getattr(chunk, word)) if function is plain else (skipping,)
            return word, merges, lambda dtype, how=how: (Extremes(dtype), how)
    if function in (chunk.sum, chunk.nansum):
        return "sum", (chunk.sum,), total
    if function is reductions.mean_chunk:
        merges = reductions.mean_combine, reductions.mean_agg
        return "mean", merges, lambda _: moments(finishes.mean, skipna)
    if function is reductions.moment_chunk:
        merges, ddof = (
            (reductions.moment_combine, reductions.moment_agg),
            last.keywords.get("ddof", 0),
        )
        return "var", merges, lambda _: moments(finishes.variance, skipna, ddof, squares=True)
    if function is np.bincount:
        return "bincount", (routines._bincount_agg,), bincount
    raise Unfusable(_UNRECOGNISED)


def _check_tree(
    levels: list[MaterializedLayer], bottom: str, merges: tuple[Any, ...], counts: tuple[int, ...]
) -> None:
    below = set(product([bottom], *map(range, counts)))
    for level in reversed(levels):
        calls = [call_of(node) for node in level.values()]
        functions = {id(function): function for function, _ in calls}.values()
        if any(_merge_call(function).function not in merges for function in functions):
            raise Unfusable(_UNRECOGNISED)
        inputs = [key for _, arguments in calls for key in leaves(list(arguments))]
        if len(inputs) != len(below) or set(inputs) != below:
            raise Unfusable("it does not reduce the whole array")
        below = set(level)


def _is_histogram(layer: Any) -> bool:
    if type(layer) is not MaterializedLayer or not layer:
        return False
    return call_of(next(iter(layer.values())))[0] is routines._block_hist


def _histogram(
    graph: HighLevelGraph,
    key: Any,
    name: str,
    first: Call,
    last: Call,
    check_tree: Callable[[tuple[int, ...]], None],
    settings: Settings,
) -> End:
    layer = plain_layer(graph, name)
    block, bins_and_range, *weights = call_of(next(iter(layer.values())))[1]
    if weights:
        raise Unfusable("it has weights")
    if first.keywords.get("axis") != (0,) or last.keywords.get("keepdims"):
        raise Unfusable(_UNRECOGNISED)
    source, lazy = reference(block)[0], is_lazy(bins_and_range) and bins_and_range.dependencies

    def check(counts: tuple[int, ...]) -> None:
        blocks = list(product([source], *map(range, counts)))
        for number, block in enumerate(blocks):
            function, arguments = call_of(layer.get((name, number, 0)))
            same = len(arguments) == 2 and arguments[1] is bins_and_range
            if function is not routines._block_hist or not same or reference(arguments[0]) != block:
                raise Unfusable(_UNRECOGNISED)
        check_tree((len(blocks), 1))

    def recipe(dtype: DType) -> tuple[Any, Finish]:
        if lazy:
            return Task(None, finishes.histogram_reducer, bins_and_range, dtype), Finish(
                finishes.counts
            )
        given = bins_and_range() if is_lazy(bins_and_range) else bins_and_range
        if np.ndim(given[0]) == 0 and given[0] > settings.max_bins:
            raise Unfusable("it has more bins than zarrops.max-bins")
        try:
            return finishes.histogram_reducer(given, dtype), Finish(finishes.counts)
        except (TypeError, ValueError) as error:
            raise Unfusable(str(error)) from None

    waits_for = graph.dependencies[name] - {source} if lazy else ()
    return End("histogram", key, source, recipe, check, frozenset(waits_for))


def _unique(graph: HighLevelGraph, key: Any, arguments: tuple[Any, ...]) -> End:
    values, indices, counts, inverse = arguments
    if indices is not None or inverse is not False:
        raise Unfusable("it returns indices")
    fields = {"values": values} if counts is None else {"values": values, "counts": counts}
    listed, origins = [], set()
    for field, node in fields.items():
        function, (keys,) = call_of(node)
        listed.append(list(leaves(keys)))
        call = blockwise_call(plain_layer(graph, listed[-1][0][0]))
        if function is not np.concatenate or call.arguments[1:] != (field,):
            raise Unfusable(_UNRECOGNISED)
        origins.add(call.arguments[0].name)
    first = blockwise_call(plain_layer(graph, origins.pop()))
    if origins or first.function is not routines._unique_internal:
        raise Unfusable(_UNRECOGNISED)
    operand, _, ones = first.arguments
    if counts is not None:
        layer = plain_layer(graph, ones.name)
        constant = type(layer) is Blockwise and constant_in(layer, blockwise_call(layer))
        if not constant or constant[0] != 1:
            raise Unfusable(_UNRECOGNISED)

    def check(block_counts: tuple[int, ...]) -> None:
        if any(keys != list(product([keys[0][0]], *map(range, block_counts))) for keys in listed):
            raise Unfusable("it does not reduce the whole array")

    reducer, finish = (
        (Unique, finishes.unique) if counts is None else (Distinct, finishes.unique_with_counts)
    )
    return End("unique", key, operand.name, lambda dtype: (reducer(dtype), Finish(finish)), check)
