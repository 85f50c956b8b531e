"""Extremes, sums and moments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import Block, DType, HostArray, kernels_for, namespace, to_host
from dask_zarrops.reducers.base import Reducer, RowReducer


class Extent(NamedTuple):
    ends: HostArray
    """The least and greatest value that is not NaN. Empty if there is none."""
    has_nan: bool


def extent_of(values: HostArray) -> Extent:
    numbers = values[values == values]
    ends = np.array([numbers.min(), numbers.max()]) if numbers.size else numbers
    return Extent(ends, numbers.size < values.size)


def joined(extents: Sequence[Extent]) -> Extent:
    ends = extent_of(np.concatenate([extent.ends for extent in extents])).ends
    return Extent(ends, any(extent.has_nan for extent in extents))


@dataclass(frozen=True)
class Extremes(Reducer):
    dtype: DType
    finite: bool = False
    """Whether to leave out infinities."""

    def start(self) -> Extent:
        return Extent(np.empty(0, self.dtype), False)

    def update(self, state: Extent, values: Block) -> Extent:
        kernels = kernels_for(values)
        found = Extent(*kernels.extremes(values))
        if self.finite and np.isinf(found.ends).any():
            values = kernels.compress(values, ~namespace(values).isinf(values))
            return self.update(state, values) if values.size else state
        return joined([state, found])

    def update_repeated(self, state: Extent, values: HostArray, repeats: HostArray) -> Extent:
        return joined([state, extent_of(values[~np.isinf(values)] if self.finite else values)])

    def merge(self, states: Sequence[Extent]) -> Extent:
        return joined(states)


@dataclass(frozen=True)
class ColumnExtremes(RowReducer):
    """The extent of each of the first few columns."""

    dtypes: tuple[DType, ...]

    def start(self) -> list[Extent]:
        return [Extremes(dtype).start() for dtype in self.dtypes]

    def update(self, state: list[Extent], values: list[Block]) -> list[Extent]:
        return [joined([extent, _column_extent(column)]) for extent, column in zip(state, values)]

    def merge(self, states: Sequence[list[Extent]]) -> list[Extent]:
        return [joined(column) for column in zip(*states)]


def _column_extent(column: Block) -> Extent:
    dtype = column.dtype
    if dtype.itemsize < 4:
        column = column.astype(np.float32)
    ends, has_nan = kernels_for(column).extremes(column)
    return Extent(ends.astype(dtype), has_nan)


class Spread(NamedTuple):
    """Of the values that are not NaN, in float64."""

    size: int = 0
    total: float = 0.0
    squares: float = 0.0
    """The sum of squared deviations from the mean."""
    nans: int = 0

    @property
    def mean(self) -> float:
        return self.total / self.size if self.size else np.nan


@dataclass(frozen=True)
class Moments(Reducer):
    """Each block is centred on its own mean and merged by Chan's formula, which is stable."""

    with_squares: bool = True

    def start(self) -> Spread:
        return Spread()

    def update(self, state: Spread, values: Block) -> Spread:
        kernels = kernels_for(values)
        size, total = kernels.count_and_sum(values)
        wanted = self.with_squares and size
        squares = kernels.squared_deviations(values, total / size) if wanted else 0.0
        return self.merge([state, Spread(size, total, squares, values.size - size)])

    def update_repeated(self, state: Spread, values: HostArray, repeats: HostArray) -> Spread:
        valid = values == values
        counts, size = repeats[valid], int(repeats[valid].sum())
        with np.errstate(all="ignore"):
            numbers = values[valid].astype(np.float64)
            total = (numbers * counts).sum()
            squares = ((numbers - total / size) ** 2 * counts).sum()
        found = Spread(size, float(total), float(squares), int(repeats.sum()) - size)
        return self.merge([state, found])

    def merge(self, states: Sequence[Spread]) -> Spread:
        whole = Spread(sum(s.size for s in states), sum(s.total for s in states))
        shifts = [(s, s.mean - whole.mean) for s in states if s.size]
        squares = sum((s.squares + s.size * shift * shift for s, shift in shifts), 0.0)
        return Spread(whole.size, whole.total, squares, sum(s.nans for s in states))


@dataclass(frozen=True)
class WrappingSum(Reducer):
    """The sum of integers in an integer dtype, wrapping round as NumPy's does."""

    dtype: DType

    def start(self) -> Any:
        return self.dtype.type(0)

    def update(self, state: Any, values: Block) -> Any:
        return self.merge([state, to_host(values.sum(dtype=self.dtype))])

    def update_repeated(self, state: Any, values: HostArray, repeats: HostArray) -> Any:
        return self.update(state, values.astype(self.dtype) * repeats.astype(self.dtype))

    def merge(self, states: Sequence[Any]) -> Any:
        return np.array(states, self.dtype).sum(dtype=self.dtype)


@dataclass(frozen=True)
class Count(Reducer):
    def start(self) -> int:
        return 0

    def update(self, state: int, values: Block) -> int:
        return state + values.size

    def update_repeated(self, state: int, values: HostArray, repeats: HostArray) -> int:
        return state + int(repeats.sum())

    def merge(self, states: Sequence[int]) -> int:
        return sum(states)
