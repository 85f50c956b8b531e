"""Elementwise expressions over selections of arrays."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

import numpy as np
from dask.base import tokenize

from dask_zarrops.kernels.blocks import Block, DType, Shape
from dask_zarrops.plan.positions import Picks, Positions, Selection, chosen, covering
from dask_zarrops.plan.sources import Node, Source, digest
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region

Index: TypeAlias = tuple[Positions | int | None, ...]
"""For each axis the positions to keep or the one to pick, with None to insert an axis."""


@dataclass(frozen=True, eq=False)
class Input:
    """A selection of one source, with its axes as an expression sees them."""

    source: Source
    positions: Selection
    """Along each of the source's axes, in the order wanted, so a step can be negative."""
    axes: tuple[int | None, ...]
    """The source's axis behind each of the expression's; None where it is broadcast."""

    depth = 0
    is_costly = False

    @cached_property
    def token(self) -> str:
        return digest(self.source.token, self.positions, self.axes)

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @cached_property
    def region(self) -> Region:
        """The least region of the source that has all the selected values."""
        return tuple(map(covering, self.positions))

    @property
    def has_picks(self) -> bool:
        return any(isinstance(positions, Picks) for positions in self.positions)

    @property
    def is_slice_of_stored(self) -> bool:
        return isinstance(self.source, StoredArray) and not self.has_picks

    @cached_property
    def leads(self) -> Shape:
        """The ``Node.leads`` of its source, along the expression's axes."""
        if not isinstance(self.source, Node):
            return (0,) * len(self.axes)
        return tuple(0 if axis is None else self.source.leads[axis] for axis in self.axes)

    def carried_bytes(self, shape: Shape) -> int:
        """Return the size of the states that are carried through a box of the expression."""
        if not isinstance(self.source, Node):
            return 0
        lengths = dict(zip(self.axes, shape))
        reach = (
            min(lengths.get(axis, 1) * span.step, span[-1] + 1 - span[0])
            if isinstance(positions, range)
            else len(span)
            for axis, (positions, span) in enumerate(zip(self.positions, self.region))
        )
        return self.source.carried_bytes(tuple(reach))

    def indexed(self, index: Index) -> "Input":
        """Return the input of an indexed expression. The index selects something along each axis."""
        positions, axes, old = list(self.positions), list[int | None](), iter(self.axes)
        for entry in index:
            axis = None if entry is None else next(old)
            if axis is not None and entry is not None:
                places = range(entry, entry + 1) if isinstance(entry, int) else entry
                positions[axis] = chosen(positions[axis], places)
            if not isinstance(entry, int):
                axes.append(axis)
        return Input(self.source, tuple(positions), tuple(axes))

    def with_axes(self, order: Iterable[int | None]) -> "Input":
        """Return the input with these of its axes, and a broadcast one for each None."""
        axes = tuple(None if axis is None else self.axes[axis] for axis in order)
        return Input(self.source, self.positions, axes)

    def arranged(self, values: Block) -> Block:
        """Return selected values with the expression's axes in place of the source's."""
        if self.axes == tuple(range(len(self.positions))):
            return values
        shown = [axis for axis in self.axes if axis is not None]
        shape = [1 if axis is None else values.shape[axis] for axis in self.axes]
        hidden = [axis for axis in range(values.ndim) if axis not in shown]
        return values.transpose(shown + hidden).reshape(shape)


@dataclass(frozen=True, eq=False)
class Constant:
    value: object

    depth = 0
    is_costly = False

    @cached_property
    def token(self) -> str:
        # The type is spelled out because 1, 1.0 and np.uint8(1) promote differently.
        return tokenize(repr(type(self.value)), self.value)


@dataclass(frozen=True, eq=False)
class Operation:
    function: Callable[..., Block]
    name: str
    """As users know it."""
    keywords: Mapping[str, object] = field(default_factory=dict)
    is_costly: bool = False
    """Whether it takes several passes over the values."""

    @cached_property
    def token(self) -> str:
        return tokenize(self.function, self.keywords)


@dataclass(frozen=True, eq=False)
class Call:
    operation: Operation
    arguments: tuple["Expr", ...]

    def __post_init__(self) -> None:
        # Cache them now, so that none is ever found by deep recursion.
        _ = self.token, self.depth, self.is_costly

    @cached_property
    def token(self) -> str:
        return digest(self.operation.token, [argument.token for argument in self.arguments])

    @cached_property
    def depth(self) -> int:
        return 1 + max(argument.depth for argument in self.arguments)

    @cached_property
    def is_costly(self) -> bool:
        return self.operation.is_costly or any(argument.is_costly for argument in self.arguments)


Expr: TypeAlias = Input | Constant | Call


def within(expressions: Iterable[Expr]) -> list[Expr]:
    """Each distinct expression in these, after its arguments."""
    by_token: dict[str, Expr] = {}
    for expression in expressions:
        _visit(expression, by_token)
    return list(by_token.values())


def _visit(expression: Expr, by_token: dict[str, Expr]) -> None:
    if expression.token not in by_token:
        if isinstance(expression, Call):
            for argument in expression.arguments:
                _visit(argument, by_token)
        by_token[expression.token] = expression


def inputs_of(expressions: Iterable[Expr]) -> list[Input]:
    return [expression for expression in within(expressions) if isinstance(expression, Input)]


def call_count(expressions: Iterable[Expr]) -> int:
    """How many operations it takes to compute them all."""
    return sum(isinstance(expression, Call) for expression in within(expressions))


def with_inputs(expression: Expr, change: Callable[[Input], Input]) -> Expr:
    if isinstance(expression, Input):
        return change(expression)
    changed: dict[str, Expr] = {}
    for old in within([expression]):
        if isinstance(old, Call):
            arguments = tuple(changed[argument.token] for argument in old.arguments)
            changed[old.token] = Call(old.operation, arguments)
        else:
            changed[old.token] = change(old) if isinstance(old, Input) else old
    return changed[expression.token]


def use_counts(expressions: Sequence[Expr]) -> dict[str, int]:
    """Return how often each step's result is taken, in computing each of the expressions once."""
    calls = [step for step in within(expressions) if isinstance(step, Call)]
    taken = (*expressions, *(argument for call in calls for argument in call.arguments))
    return dict(Counter(step.token for step in taken if isinstance(step, Call)))


class Evaluator:
    """Computes each distinct expression once, with NumPy's own functions."""

    def __init__(
        self,
        read: Callable[[Input], Block],
        ndim: int,
        uses: Mapping[str, int] | None = None,
        known: Mapping[str, Block] | None = None,
    ) -> None:
        """Given the ``use_counts``, it frees each step's result after the last.

        ``known`` has the values of inputs that are not to be read, by their tokens.
        """
        self._read, self._ndim, self._uses_left = read, ndim, dict(uses or {})
        self._known = dict(known or {})

    def array(self, expression: Expr) -> Block:
        """Return an expression's values, with length 1 along the axes where nothing varies."""
        value = self._value(expression)
        return (
            value if getattr(value, "ndim", 0) == self._ndim > 0 else _with_ndim(value, self._ndim)
        )

    def _value(self, expression: Expr) -> Block:
        if isinstance(expression, Constant):
            return expression.value
        token = expression.token
        if token not in self._known:
            self._known[token] = self._computed(expression)
        self._uses_left[token] = left = self._uses_left.get(token, 0) - 1
        return self._known[token] if left else self._known.pop(token)

    def _computed(self, expression: Input | Call) -> Block:
        if isinstance(expression, Input):
            return self._read(expression)
        function, keywords = expression.operation.function, expression.operation.keywords
        if function is np.where:
            function = _where
        elif function is operator.pow:
            function = _power
        return function(*map(self._value, expression.arguments), **keywords)


def _power(base: Block, exponent: Block) -> Block:
    """Return ``base**exponent`` while holding a reference to the base.

    NumPy squares a large array in place if nothing else refers to it, which fails for booleans.
    """
    return base**exponent


def _where(condition: Block, chosen: Block, other: Block) -> Block:
    """Do ``np.where``, unless there is nothing to mask, which takes a twentieth as long to see."""
    is_like_result = (
        type(condition) is type(chosen) is np.ndarray
        and np.result_type(chosen, other) == chosen.dtype
        and np.broadcast(condition, chosen, other).shape == chosen.shape
    )
    return chosen if is_like_result and condition.all() else np.where(condition, chosen, other)


def _with_ndim(scalar: Block, ndim: int) -> Block:
    return (scalar if hasattr(scalar, "reshape") else np.asarray(scalar)).reshape((1,) * ndim)[...]
