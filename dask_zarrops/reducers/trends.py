"""Least-squares fits of each cell's series to the same few columns, leaving out NaN."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
from dask.base import tokenize

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.reducers.base import (
    VALUES,
    DenseReducer,
    Progress,
    Reducers,
    Result,
    Statistic,
    added,
)

IS_DEFICIENT = "is deficient"
"""The field that says of each cell that its values do not settle all the coefficients."""

_STRIP_VALUES = 1 << 15
_STRIP_ROWS = 1 << 12


class Triangles(NamedTuple):
    """For each cell, all that its fit depends on."""

    factors: HostArray
    """R of the QR factorisation of the columns beside the values, by column, row and cell."""
    counts: HostArray


@dataclass(frozen=True, eq=False)
class Factoriser(DenseReducer[Triangles]):
    """Keeps each cell's QR factorisation, and factorises more rows together with the R so far.

    Sums of products would square the condition number, which is large for a series that is mostly missing.
    """

    design: HostArray
    """A row for each position along the first axis, which is the one that is reduced."""

    takes_weights = False
    needs_places = True

    def start(self, cells: int) -> Triangles:
        size = self.design.shape[1] + 1
        return Triangles(np.zeros((size, size, cells)), np.zeros(cells, np.int64))

    def update(self, state: Triangles, batch: Batch) -> None:
        assert batch.place is not None
        length, first = batch.shape[0], batch.place.corner[0]
        values = batch.expanded(batch.values).reshape(length, -1)
        cells = batch.targets.numbers().reshape(-1)
        height = min(length, _STRIP_ROWS)
        width = max(1, _STRIP_VALUES // height)
        for top, left in product(range(0, length, height), range(0, cells.size, width)):
            strip, numbers = values[top : top + height, left : left + width], cells[left:][:width]
            valid = strip == strip
            design = self.design[first + top :][: len(strip)]
            columns = [*(valid * column[:, None] for column in design.T), np.where(valid, strip, 0)]
            state.factors[..., numbers] = _factorised(state.factors[..., numbers], columns)
            state.counts[numbers] += valid.sum(axis=0)

    def combine(self, states: Sequence[Triangles]) -> Triangles:
        factors = reduce(_factorised, (state.factors for state in states))
        return Triangles(factors, added([state.counts for state in states]))

    def nbytes(self, cells: int) -> int:
        return 8 * ((self.design.shape[1] + 1) ** 2 + 1) * cells


def _factorised(factors: HostArray, more_rows: Iterable[HostArray]) -> HostArray:
    """Return R of some R above more rows, by modified Gram-Schmidt, which is as stable as Householder's."""
    columns = [np.concatenate(pair) for pair in zip(factors, more_rows)]
    result = np.zeros_like(factors)
    for row, pivot in enumerate(columns):
        squares = np.einsum("ij,ij->j", pivot, pivot)
        result[row, row] = norms = np.sqrt(squares)
        for number, column in enumerate(columns[row + 1 :], row + 1):
            share = np.einsum("ij,ij->j", pivot, column) / np.where(squares == 0, 1, squares)
            result[number, row] = share * norms
            column -= share * pivot
    return result


@dataclass(frozen=True, eq=False)
class Fit(Statistic):
    """What ``np.linalg.lstsq`` gives: the coefficients, and then the residual if that is defined."""

    reducer: Factoriser
    rcond: float

    label = "polyfit"

    def __dask_tokenize__(self) -> object:
        return self.label, tokenize(self.reducer.design), self.rcond

    def first(self) -> Reducers:
        return (self.reducer,)

    def result(self, progress: Progress) -> Result:
        factors, counts = progress.of(Factoriser)
        triangles, size = factors.T, len(factors) - 1
        left, scales, right = np.linalg.svd(triangles[:, :size, :size])
        is_kept = (scales > self.rcond * scales[:, :1]) & (np.arange(size) < counts[:, None])
        along = np.einsum("cij,ci->cj", left, triangles[:, :size, size])
        coefficients = np.einsum("cji,cj->ci", right, np.where(is_kept, along / scales, 0))
        is_full = is_kept.all(axis=1)
        residuals = np.where(is_full & (counts > size), triangles[:, size, size] ** 2, np.nan)
        values = np.column_stack([coefficients, residuals])
        values[counts == 0] = np.nan
        return Result({VALUES: values, IS_DEFICIENT: ~is_full & (counts > 0)})
