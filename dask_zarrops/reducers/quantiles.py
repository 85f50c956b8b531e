"""Exact quantiles: from each cell's sorted values or its table, or else by a search."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.reducers.base import VALUES, Progress, Reducers, Result, Statistic
from dask_zarrops.reducers.distinct import Distinct
from dask_zarrops.reducers.methods import Quantiles
from dask_zarrops.reducers.ranks import CountKeys
from dask_zarrops.reducers.samples import Samples, SortedRows
from dask_zarrops.reducers.search import Search
from dask_zarrops.reducers.sums import Counter

_MAX_SAMPLED = 1 << 16
"""Values in a cell, beyond which a table of narrow ones is smaller."""
_MAX_SAMPLED_BYTES = 2 << 20


def holder_for(
    dtype: DType, has_few_values: bool, per_cell: float, cells: int, max_distinct: int
) -> Samples | Distinct | None:
    """The reducer that finds all of a cell's order in one pass, if one is small enough."""
    most = _MAX_SAMPLED if has_few_values else _MAX_SAMPLED_BYTES // dtype.itemsize
    if cells > 1 and 0 < per_cell <= most:
        return Samples(dtype, int(per_cell))
    if has_few_values or not per_cell:
        return Distinct(dtype, expected=int(min(per_cell, 1 << 16)))
    return Distinct(dtype, max_distinct) if dtype.itemsize > 8 else None


def holding(holder: Samples | Distinct) -> Reducers:
    return (holder, Counter()) if isinstance(holder, Samples) else (holder,)


def sorted_rows(holder: Samples | Distinct, progress: Progress) -> Iterator[SortedRows]:
    if isinstance(holder, Samples):
        return holder.sorted_rows(progress.of(Samples), progress.of(Counter))
    return SortedRows.of_table(progress.of(Distinct), progress.cells)


def quantiles_of(rows: SortedRows, quantiles: Quantiles) -> HostArray:
    """A row for each cell, which is zero if the cell has no values."""
    found = np.zeros((rows.sizes.size, quantiles.q.size), quantiles.dtype_for(rows.values.dtype))
    order = rows.sizes.argsort(kind="stable")
    sizes, starts = np.unique(rows.sizes[order], return_index=True)
    for size, alike in zip(sizes.tolist(), np.split(order, starts[1:])):
        if size:
            found[alike] = quantiles.blended(size, rows.at(alike, quantiles.ranks(size)))
    return found


@dataclass(frozen=True, eq=False)
class Quantile(Statistic):
    search: Search
    holder: Samples | Distinct | None
    skipna: bool

    label = "quantile"

    @property
    def passes(self) -> int:
        return 1 if self.holder else self.search.passes

    def nbytes(self, cells: int) -> int:
        return super().nbytes(cells) if self.holder else self.search.state_bytes * cells

    def first(self) -> Reducers:
        return holding(self.holder) if self.holder else (self.search.first(), Counter())

    def following(self, progress: Progress) -> Reducers:
        return self.search.advanced(progress, self._has_answer(progress)).reducers

    def result(self, progress: Progress) -> Result:
        quantiles = self.search.quantiles
        if self.holder:
            found = [
                (quantiles_of(rows, quantiles), (rows.sizes > 0) & (self.skipna | ~rows.has_nan))
                for rows in sorted_rows(self.holder, progress)
            ]
            values, has_answer = map(np.concatenate, zip(*found))
        else:
            has_answer = self._has_answer(progress)
            values = self.search.advanced(progress, has_answer).quantiles
        if quantiles.q.size and not has_answer.all():
            if values.dtype.kind != "f":
                raise ValueError(
                    f"there are no values to take a quantile of, and {values.dtype} has no NaN"
                )
            values[~has_answer] = np.nan
        return Result({VALUES: values.reshape(progress.cells, *quantiles.q.shape)})

    def _has_answer(self, progress: Progress) -> HostArray:
        table, numbers = progress.of(CountKeys).table, np.zeros(progress.cells, np.int64)
        np.add.at(numbers, table.cells, table.counts)
        return (numbers > 0) & (self.skipna | (numbers == progress.of(Counter)))
