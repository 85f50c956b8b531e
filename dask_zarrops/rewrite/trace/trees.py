"""The shape of any stock reduction: a function on each block, and a tree that merges the results."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

from dask.array.core import _concatenate2
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from tlz import compose

from dask_zarrops.rewrite.nodes import (
    Invocation,
    Operand,
    Unfusable,
    blockwise_call,
    call_of,
    leaves,
    plain_layer,
    unwrapped,
)

_COMPOSE = type(compose(id, id))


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

    def check(self, merges: Sequence[object], counts: tuple[int, ...]) -> None:
        """Raise unless each block of a grid of this size reaches its own result exactly once."""
        below, kept = set(product([self.bottom], *map(range, counts))), [1 + a for a in self.kept]
        if tuple(sorted(self.first.keywords.get("axis", self.axes))) != self.axes:
            raise unrecognised()
        for level in reversed(self.levels):
            is_last, functions, inputs = level is self.levels[0], {}, []
            for key, node in level.items():
                function, arguments = call_of(node)
                functions[id(function)], own = function, list(leaves(list(arguments)))
                place = key[1:] if is_last and not self.keepdims else tuple([key[i] for i in kept])
                if kept and any(tuple([used[i] for i in kept]) != place for used in own):
                    raise unrecognised()
                inputs += own
            calls = [_merge_call(function) for function in functions.values()]
            if any(
                c.function not in merges or tuple(sorted(c.keywords["axis"])) != self.axes
                for c in calls
            ):
                raise unrecognised()
            if is_last and any(call.keywords != self.last.keywords for call in calls):
                raise unrecognised()
            if len(inputs) != len(below) or set(inputs) != below:
                raise Unfusable("only some of its blocks are reduced")
            below = set(level)
        if len(below) != prod(counts[axis] for axis in self.kept):
            raise unrecognised()


def tree_at(graph: HighLevelGraph, name: str) -> Tree:
    levels: list[Any] = []
    below: Any = (name,)
    while type(below) is tuple and type(layer := plain_layer(graph, below[0])) is MaterializedLayer:
        function, arguments = call_of(next(iter(layer.values()), None))
        if function is None:
            raise Unfusable("it is already computed")
        if any(layer is level for level in levels):
            raise unrecognised()
        levels.append(layer)
        below = next(leaves(list(arguments)), None)
    if type(below) is not tuple or not levels:
        raise unrecognised()
    first = blockwise_call(graph.layers[below[0]])
    last = _merge_call(call_of(next(iter(levels[0].values())))[0])
    operand = first.arguments[0] if len(first.arguments) == 1 else None
    if not isinstance(operand, Operand) or type(last.keywords.get("axis")) is not tuple:
        raise unrecognised()
    return Tree(tuple(levels), below[0], first, last, operand.name, len(operand.indices))


def _merge_call(function: Any) -> Invocation:
    composed = type(function) is _COMPOSE and len(function.funcs) == 1
    if composed and unwrapped(function.first, (), {}).function is _concatenate2:
        function = function.funcs[0]
    return unwrapped(function, (), {})
