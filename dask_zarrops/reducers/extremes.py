"""Least and greatest values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import DType, HostArray, better_of
from dask_zarrops.kernels.generic.cells import worst
from dask_zarrops.kernels.generic.counting import extremes
from dask_zarrops.reducers.base import (
    VALUES,
    DenseReducer,
    Extent,
    Extents,
    Progress,
    Reducer,
    Reducers,
    Result,
    Statistic,
    valid_values,
)
from dask_zarrops.reducers.sums import Counter


@dataclass(frozen=True)
class Least(DenseReducer[HostArray]):
    dtype: DType
    skipna: bool

    is_greatest: ClassVar[bool] = False
    is_vectorised = True
    fits_a_program = True

    def start(self, cells: int) -> HostArray:
        return np.full(
            cells, np.nan if self._skips else worst(self.dtype, self.is_greatest), self.dtype
        )

    def update(self, state: HostArray, batch: Batch) -> None:
        batch.kernels.add_extremes(batch, state, self.is_greatest, self._skips)

    def combine(self, states: Sequence[HostArray]) -> HostArray:
        best = states[0].copy()
        for state in states[1:]:
            better_of(self.is_greatest, self._skips)(best, state, out=best)
        return best

    def nbytes(self, cells: int) -> int:
        return self.dtype.itemsize * cells

    @property
    def _skips(self) -> bool:
        return self.skipna and self.dtype.kind == "f"


class Greatest(Least):
    is_greatest = True


@dataclass(frozen=True)
class Extreme(Statistic):
    reducer: Least
    when_empty: str | None = None
    """The message of the error for a cell without values, or "" for NaN. None if there is no need
    to look: every cell has values, or the reducer's first state is the answer."""

    @property
    def label(self) -> str:
        return "max" if self.reducer.is_greatest else "min"

    def first(self) -> Reducers:
        return (self.reducer,) if self.when_empty is None else (self.reducer, Counter())

    def result(self, progress: Progress) -> Result:
        values = progress.of(type(self.reducer))
        if self.when_empty is not None and not (counts := progress.of(Counter)).all():
            if self.when_empty:
                raise ValueError(self.when_empty)
            values = np.where(counts == 0, values.dtype.type(np.nan), values)
        return Result({VALUES: values})


@dataclass(frozen=True)
class Ranges(Reducer[list[Extent], Extents]):
    """The extent of each column, over all cells together."""

    dtypes: tuple[DType, ...]
    finite: bool = False
    """Whether to leave out infinities."""

    def start(self, cells: int) -> list[Extent]:
        return [Extent(np.empty(0, dtype), False) for dtype in self.dtypes]

    def update(self, state: list[Extent], batch: Batch) -> None:
        def widen(number: int, ends: HostArray, has_nan: bool) -> None:
            state[number] = joined([state[number], Extent(ends, has_nan)])

        for number, column in enumerate(batch.columns):
            kernels, values = batch.backend.kernels_for(column), valid_values(batch, column)
            kernels.with_extremes(values, partial(widen, number), self.finite)

    def compact(self, state: list[Extent]) -> Extents:
        return tuple(state)

    def combine(self, states: Sequence[Extents]) -> Extents:
        return all_joined(states)

    def nbytes(self, cells: int) -> int:
        return 64 * len(self.dtypes)


def extent_of(values: HostArray, finite: bool = False) -> Extent:
    return Extent(*extremes(values, finite))


def joined(extents: Sequence[Extent]) -> Extent:
    ends = extent_of(np.concatenate([extent.ends for extent in extents])).ends
    return Extent(ends, any(extent.has_nan for extent in extents))


def all_joined(extents: Sequence[Extents]) -> Extents:
    return tuple(joined(column) for column in zip(*extents))
