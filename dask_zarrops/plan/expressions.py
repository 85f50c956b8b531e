"""Elementwise expressions over selections of arrays."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from dask.base import tokenize

from dask_zarrops.kernels.blocks import Block, DType, HostArray, Shape
from dask_zarrops.reducers.coarsening import WindowStatistic
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region

if TYPE_CHECKING:
    from dask_zarrops.plan.views import ArrayView

Index: TypeAlias = tuple[range | int | None, ...]
"""For each axis the positions to keep or the one to pick, with None to insert an axis."""

Chunks: TypeAlias = tuple[tuple[int, ...], ...]


def digest(*parts: object) -> str:
    """A quick token for things whose ``repr`` tells them apart."""
    return blake2b(repr(parts).encode(), digest_size=16).hexdigest()


class InMemory(NamedTuple):
    """A small dask array, which is computed first and handed whole to every task."""

    name: str
    chunks: Chunks
    dtype: DType


@dataclass(frozen=True, eq=False)
class Codes:
    """Each position's group, from 0, or -1 for none.

    Unlike other labels these are known before anything runs, so tasks can be cut to suit them.
    """

    values: HostArray

    @cached_property
    def name(self) -> str:
        return f"codes-{tokenize(self.values)}"

    @property
    def dtype(self) -> DType:
        return self.values.dtype


class DaskBlocks(NamedTuple):
    """A dask array whose blocks are handed to the tasks."""

    name: str
    chunks: tuple[tuple[float, ...], ...]
    dtype: DType
    is_on_device: bool = False
    """By its meta, which may be wrong. It only decides how many blocks a task takes."""


@dataclass(frozen=True, eq=False)
class Coarsened:
    """A statistic of each window of a view. It is an input only where blocks are read, not in scans."""

    view: "ArrayView"
    factors: Shape
    statistic: WindowStatistic
    cuts: tuple[tuple[int, ...], ...]
    """Along each axis of the result, from 0 to its length: the boxes that are read in turn."""

    @cached_property
    def name(self) -> str:
        return digest(self.view.token, self.factors, self.statistic)

    @property
    def dtype(self) -> DType:
        return self.statistic.dtype_for(self.view.dtype)

    def behind(self, region: Region) -> Region:
        """The box of the view that holds the windows of a region."""
        pairs = zip(region, self.factors)
        return tuple(range(p[0] * factor, (p[-1] + 1) * factor) for p, factor in pairs)


Source: TypeAlias = StoredArray | InMemory | Codes | DaskBlocks | Coarsened


@dataclass(frozen=True, eq=False)
class Input:
    """A selection of one source, with its axes as an expression sees them."""

    source: Source
    positions: Region
    """Along each of the source's axes, in the order wanted, so a step can be negative."""
    axes: tuple[int | None, ...]
    """The source's axis behind each of the expression's; None where it is broadcast."""

    depth = 0

    @cached_property
    def source_token(self) -> str:
        source = self.source
        return (
            digest(source.__dask_tokenize__()) if isinstance(source, StoredArray) else source.name
        )

    @cached_property
    def token(self) -> str:
        return digest(self.source_token, self.positions, self.axes)

    @property
    def dtype(self) -> DType:
        source = self.source
        return source.layout.dtype if isinstance(source, StoredArray) else source.dtype

    @cached_property
    def region(self) -> Region:
        return tuple([p if p.step > 0 else p[::-1] for p in self.positions])

    def indexed(self, index: Index) -> "Input":
        """No range in the index is empty."""
        positions, axes, old = list(self.positions), list[int | None](), iter(self.axes)
        for entry in index:
            axis = None if entry is None else next(old)
            if axis is not None and entry is not None:
                wanted = entry if isinstance(entry, range) else range(entry, entry + 1)
                first, last = positions[axis][wanted[0]], positions[axis][wanted[-1]]
                step = positions[axis].step * wanted.step if len(wanted) > 1 else 1
                positions[axis] = range(first, last + (1 if step > 0 else -1), step)
            if not isinstance(entry, int):
                axes.append(axis)
        return self.like(positions=tuple(positions), axes=tuple(axes))

    def with_axes(self, order: Iterable[int | None]) -> "Input":
        """Each new axis is one of the old, or None to broadcast."""
        return self.like(axes=tuple(None if a is None else self.axes[a] for a in order))

    def arranged(self, values: Block) -> Block:
        """Values read from a box of ``region``, flipped and transposed to the expression's axes."""
        if self._is_as_stored:
            return values
        values = values[
            (*(slice(None, None, 1 if p.step > 0 else -1) for p in self.positions), ...)
        ]
        shown = [axis for axis in self.axes if axis is not None]
        shape = [1 if axis is None else values.shape[axis] for axis in self.axes]
        hidden = [axis for axis in range(values.ndim) if axis not in shown]
        return values.transpose(shown + hidden).reshape(shape)

    @cached_property
    def _is_as_stored(self) -> bool:
        in_order = self.axes == tuple(range(len(self.positions)))
        return in_order and all(positions.step > 0 for positions in self.positions)

    def like(self, **changes: Any) -> "Input":
        """``replace``, for changes that leave the stored values the same, so the token is kept."""
        other = replace(self, **changes)
        vars(other)["source_token"] = self.source_token
        return other


@dataclass(frozen=True, eq=False)
class Constant:
    value: object

    depth = 0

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

    @cached_property
    def token(self) -> str:
        return tokenize(self.function, self.keywords)


@dataclass(frozen=True, eq=False)
class Call:
    operation: Operation
    arguments: tuple["Expr", ...]

    def __post_init__(self) -> None:
        _ = self.token, self.depth  # Now, so that neither is ever found by deep recursion.

    @cached_property
    def token(self) -> str:
        return digest(self.operation.token, [argument.token for argument in self.arguments])

    @cached_property
    def depth(self) -> int:
        return 1 + max(argument.depth for argument in self.arguments)


Expr: TypeAlias = Input | Constant | Call


def within(expressions: Iterable[Expr]) -> list[Expr]:
    """Each distinct expression in these, after its arguments."""
    found: dict[str, Expr] = {}

    def visit(expression: Expr) -> None:
        if expression.token not in found:
            for argument in expression.arguments if isinstance(expression, Call) else ():
                visit(argument)
            found[expression.token] = expression

    for expression in expressions:
        visit(expression)
    return list(found.values())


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


class Evaluator:
    """Computes each distinct expression once, with NumPy's own functions."""

    def __init__(self, read: Callable[[Input], Block], ndim: int) -> None:
        self._read, self._ndim = read, ndim
        self._known: dict[str, Block] = {}

    def array(self, expression: Expr) -> Block:
        """Of length 1 along the axes where nothing varies."""
        value = self._value(expression)
        return (
            value if getattr(value, "ndim", 0) == self._ndim > 0 else _with_ndim(value, self._ndim)
        )

    def _value(self, expression: Expr) -> Block:
        if isinstance(expression, Constant):
            return expression.value
        if expression.token not in self._known:
            self._known[expression.token] = self._computed(expression)
        return self._known[expression.token]

    def _computed(self, expression: Input | Call) -> Block:
        if isinstance(expression, Input):
            return self._read(expression)
        operation = expression.operation
        return operation.function(*map(self._value, expression.arguments), **operation.keywords)


def _with_ndim(scalar: Block, ndim: int) -> Block:
    return (scalar if hasattr(scalar, "reshape") else np.asarray(scalar)).reshape((1,) * ndim)[...]
