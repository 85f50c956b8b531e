"""Exact quantiles: from each cell's sorted values or its table, or else by a search."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np

from dask_zarrops.config import Settings
from dask_zarrops.kernels.blocks import DType, HostArray, merge_at
from dask_zarrops.reducers.base import VALUES, Progress, Reducers, Result, Statistic
from dask_zarrops.reducers.distinct import Distinct
from dask_zarrops.reducers.quantiles.methods import Quantiles
from dask_zarrops.reducers.quantiles.ranks import CountKeys
from dask_zarrops.reducers.quantiles.samples import Samples, SortedRows
from dask_zarrops.reducers.quantiles.search import Search
from dask_zarrops.reducers.sums import Counter

_MAX_SAMPLED = 1 << 16
"""With more narrow values than this in a cell, a table of counts is smaller than they are."""
_MAX_SAMPLED_BYTES = 2 << 20
_MAX_SEARCHED = 64
"""More quantiles are sooner found by sorting, if the values fit a task."""


def is_short(samples: Samples, has_few_values: bool) -> bool:
    """Whether a cell's values take less room than the counters that would stand for them."""
    most = _MAX_SAMPLED if has_few_values else _MAX_SAMPLED_BYTES // samples.dtype.itemsize
    return samples.per_cell <= most


def table_for(
    dtype: DType, has_few_values: bool, per_cell: float, max_distinct: int
) -> Distinct | None:
    """The table that finds all of a large cell's order in one pass, if one is small enough."""
    if has_few_values or not per_cell:
        return Distinct(dtype, expected=int(min(per_cell, 1 << 16)))
    return Distinct(dtype, max_distinct) if dtype.itemsize > 8 else None


class Series(NamedTuple):
    """What decides how to find the order of each cell's values."""

    dtype: DType
    has_few_values: bool
    length: float
    """Infinite if it is not known."""
    cells: int
    cells_of_a_chunk: int
    may_be_missing: bool

    def samples(self, skipna: bool, min_cells: int = 2) -> Samples | None:
        if self.cells < min_cells or not 0 < self.length < inf:
            return None
        is_told_by_nan = skipna and self.dtype.kind == "f"
        return Samples(self.dtype, int(self.length), self.may_be_missing and not is_told_by_nan)

    def finders(
        self, quantiles: Quantiles, skipna: bool, settings: Settings
    ) -> tuple[Search, Samples | Distinct | None]:
        """The search, and the reducer that finds the order in one pass instead, if one suits.

        Short series are sorted. So are long ones, where a task could not hold counters for all the
        cells of a chunk.
        """
        search, samples = Search(self.dtype, quantiles, max(1, self.cells)), self.samples(skipna)
        table = table_for(self.dtype, self.has_few_values, self.length, settings.max_distinct)
        counting = (table.nbytes(1) if table else search.state_bytes) * self.cells_of_a_chunk
        if samples and (
            is_short(samples, self.has_few_values)
            or samples.nbytes(1) <= settings.task_bytes < counting
        ):
            return search, samples
        if not table and quantiles.q.size > _MAX_SEARCHED:
            samples = self.samples(skipna, min_cells=1)
            if samples and samples.nbytes(1) <= settings.task_bytes:
                return search, samples
        return search, table


def sorted_rows(holder: Samples | Distinct, progress: Progress) -> Iterator[SortedRows]:
    if isinstance(holder, Samples):
        return holder.sorted_rows(progress.of(Samples))
    return SortedRows.of_table(progress.of(Distinct), progress.cells)


def quantiles_of(rows: SortedRows, quantiles: Quantiles) -> HostArray:
    """Return a row of quantiles for each cell, which means nothing if the cell has no values."""
    sizes = np.maximum(rows.sizes, 1)[:, None]
    sizes = sizes[:1] if (sizes == sizes[:1]).all() else sizes
    return quantiles.blended(sizes, rows.at(quantiles.ranks(sizes)))


def answers_of(rows: SortedRows, quantiles: Quantiles, skipna: bool) -> HostArray:
    return with_nans(quantiles_of(rows, quantiles), (rows.sizes > 0) & (skipna | ~rows.has_nan))


def with_nans(values: HostArray, has_answer: HostArray) -> HostArray:
    if values.size and not has_answer.all():
        if values.dtype.kind != "f":
            raise ValueError(
                f"there are no values to take a quantile of, and {values.dtype} has no NaN"
            )
        values[~has_answer] = np.nan
    return values


@dataclass(frozen=True, eq=False)
class Quantile(Statistic):
    search: Search
    holder: Samples | Distinct | None
    skipna: bool

    label = "quantile"

    @property
    def passes(self) -> int:
        return 1 if self.holder else self.search.passes

    @property
    def held_bytes(self) -> int:
        return self.holder.element_bytes if isinstance(self.holder, Samples) else 0

    def nbytes(self, cells: int) -> int:
        order = super().nbytes(cells) if self.holder else self.search.state_bytes * cells
        return order + 16 * self.search.quantiles.q.size * cells

    def first(self) -> Reducers:
        return (self.holder,) if self.holder else (self.search.first(), Counter())

    def following(self, progress: Progress) -> Reducers:
        return self.search.advanced(progress, self._has_answer(progress)).reducers

    def result(self, progress: Progress) -> Result:
        quantiles = self.search.quantiles
        if self.holder:
            groups = sorted_rows(self.holder, progress)
            values = np.concatenate([answers_of(rows, quantiles, self.skipna) for rows in groups])
        else:
            has_answer = self._has_answer(progress)
            values = with_nans(self.search.advanced(progress, has_answer).quantiles, has_answer)
        return Result({VALUES: values.reshape(progress.cells, *quantiles.q.shape)})

    def _has_answer(self, progress: Progress) -> HostArray:
        table, numbers = progress.of(CountKeys).table, np.zeros(progress.cells, np.int64)
        merge_at(np.add, numbers, table.cells, table.counts)
        return (numbers > 0) & (self.skipna | (numbers == progress.of(Counter)))
