"""Variances and standard deviations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_zarrops.kernels.batches import Batch, Moments
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.reducers.base import VALUES, DenseReducer, Progress, Reducers, Result, Statistic


@dataclass(frozen=True)
class Spread(DenseReducer[Moments]):
    skipna: bool

    prefers_tables = True
    fits_a_program = True

    @property
    def depends_on_order(self) -> bool:
        return True

    def start(self, cells: int) -> Moments:
        return Moments(*np.zeros((3, cells)))

    def update(self, state: Moments, batch: Batch) -> None:
        batch.kernels.add_moments(batch, state, self.skipna)

    def combine(self, states: Sequence[Moments]) -> Moments:
        whole = Moments(*(array.copy() for array in states[0]))
        for state in states[1:]:
            whole.absorb(state)
        return whole

    def nbytes(self, cells: int) -> int:
        return 24 * cells


@dataclass(frozen=True)
class Variance(Statistic):
    dtype: DType
    skipna: bool
    ddof: float
    min_freedom: float
    """With fewer degrees of freedom the result is NaN. NumPy's two functions and Dask's all differ."""
    is_root: bool = False

    @property
    def label(self) -> str:
        return "std" if self.is_root else "var"

    def first(self) -> Reducers:
        return (Spread(self.skipna),)

    def result(self, progress: Progress) -> Result:
        state = progress.of(Spread)
        freedom = state.weights - self.ddof
        values = np.where(
            freedom < self.min_freedom, np.nan, state.squares / np.maximum(freedom, 0)
        )
        return Result({VALUES: (np.sqrt(values) if self.is_root else values).astype(self.dtype)})
