"""Counts, sums and means."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import DType, HostArray, accumulator_for, is_narrow
from dask_zarrops.kernels.generic.cells import narrowest_for_sum
from dask_zarrops.reducers.base import (
    VALUES,
    DenseReducer,
    Progress,
    Reducers,
    Result,
    Statistic,
    added,
)


@dataclass(frozen=True)
class Counter(DenseReducer[HostArray]):
    skipna: bool = False
    dtype: DType = np.dtype(np.int64)  # noqa: RUF009

    is_vectorised = True
    fits_a_program = True

    @property
    def depends_on_order(self) -> bool:
        return self.dtype.kind in "fc"

    def start(self, cells: int) -> HostArray:
        return np.zeros(cells, self.dtype)

    def update(self, state: HostArray, batch: Batch) -> None:
        batch.kernels.add_sums(batch, None, state, self.skipna)

    def combine(self, states: Sequence[HostArray]) -> HostArray:
        return added(states)

    def nbytes(self, cells: int) -> int:
        return 8 * cells


class Sums(NamedTuple):
    totals: HostArray
    weights: HostArray | None


@dataclass(frozen=True)
class Adder(DenseReducer[Sums]):
    """Adds up each cell's values. Integers wrap round, as NumPy's do."""

    dtype: DType
    skipna: bool
    weights_dtype: DType | None = None
    """If it adds up the weights too."""

    is_vectorised = True
    fits_a_program = True

    @property
    def depends_on_order(self) -> bool:
        return self.dtype.kind in "fc"

    def start(self, cells: int) -> Sums:
        weights = None if self.weights_dtype is None else np.zeros(cells, self.weights_dtype)
        return Sums(np.zeros(cells, self.dtype), weights)

    def update(self, state: Sums, batch: Batch) -> None:
        batch.kernels.add_sums(batch, state.totals, state.weights, self.skipna)

    def combine(self, states: Sequence[Sums]) -> Sums:
        weights = [state.weights for state in states if state.weights is not None]
        return Sums(added([state.totals for state in states]), added(weights) if weights else None)

    def nbytes(self, cells: int) -> int:
        weight = 0 if self.weights_dtype is None else self.weights_dtype.itemsize
        return (self.dtype.itemsize + weight) * cells


@dataclass(frozen=True)
class Count(Statistic):
    """The number of values that are not NaN, or the sum of their weights."""

    dtype: DType = np.dtype(np.int64)  # noqa: RUF009

    label = "count"

    def first(self) -> Reducers:
        return (Counter(skipna=True, dtype=accumulator_for(self.dtype)),)

    def result(self, progress: Progress) -> Result:
        return Result({VALUES: progress.of(Counter).astype(self.dtype, copy=False)})


@dataclass(frozen=True)
class Sum(Statistic):
    dtype: DType
    """Of the result."""
    skipna: bool

    label = "sum"

    def first(self) -> Reducers:
        return (Adder(accumulator_for(self.dtype), self.skipna),)

    def result(self, progress: Progress) -> Result:
        return Result({VALUES: progress.of(Adder).totals.astype(self.dtype, copy=False)})


@dataclass(frozen=True)
class Mean(Statistic):
    dtype: DType
    skipna: bool
    of: DType
    """The dtype of the values times their weights."""
    is_weighted: bool = False
    most_values: int | None = None
    """A bound on the number in a cell. With one, the state is as narrow as is still exact, which
    matters where there are many cells, as in a coarsening or a climatology."""

    label = "mean"

    def first(self) -> Reducers:
        # 64 bits hold the exact sum of 2**47 narrow integers, and adding them is quicker.
        is_exact = is_narrow(self.of) and not self.is_weighted
        widest = self.of if is_exact else np.dtype(float)
        totals = weights = accumulator_for(self.of, widest)
        if self.most_values is not None and not self.is_weighted:
            weights = np.min_scalar_type(self.most_values)
            if is_exact:
                totals = narrowest_for_sum(self.of, self.most_values) or totals
        return (Adder(totals, self.skipna, weights),)

    def result(self, progress: Progress) -> Result:
        totals, weights = progress.of(Adder)
        assert weights is not None
        means = np.empty_like(totals, self.dtype)  # With no temporary array in 64 bits.
        return Result({VALUES: np.divide(totals, weights, out=means, casting="unsafe")})
