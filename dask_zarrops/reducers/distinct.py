"""Every distinct value and its count."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import DType, HostArray, Receiver
from dask_zarrops.reducers.base import (
    VALUES,
    Progress,
    Reducer,
    Reducers,
    Result,
    Statistic,
    rows_of,
    valid_values,
)

COUNTS = "counts"
_MIN_PENDING = 1 << 17


class Table(NamedTuple):
    """Values and their counts, each with its cell.

    Once combined it is sorted by cell and value, with 0.0 and -0.0 as one value, and all of a
    cell's NaNs as its last.
    """

    cells: HostArray
    values: HostArray
    counts: HostArray

    @classmethod
    def of_cell(cls, cell: int, values: HostArray, counts: HostArray) -> "Table":
        return cls(np.full(values.size, cell, np.int32), values, counts)

    def picked(self, index: HostArray | slice) -> "Table":
        return Table(self.cells[index], self.values[index], self.counts[index])

    def in_cell(self, cell: int) -> "Table":
        return self.picked(slice(*self.cells.searchsorted(np.array([cell, cell + 1], np.int32))))


def _firsts(ordered: HostArray) -> HostArray:
    """Which of some sorted values differ from the one before. A NaN does not differ from a NaN."""
    firsts = np.ones(ordered.size, bool)
    firsts[1:] = (ordered[1:] != ordered[:-1]) & (ordered[:-1] == ordered[:-1])
    return firsts


def combined_tables(tables: Sequence[Table]) -> Table:
    table = Table(*map(np.concatenate, zip(*tables)))
    if not table.values.size:
        return table
    # A stable sort is quick on sorted runs, and is a radix sort for 16 bits.
    order = table.values.argsort(kind="stable")
    if last := int(table.cells.max()):
        order = order[table.cells.astype(np.min_scalar_type(last))[order].argsort(kind="stable")]
    table = table.picked(order)
    starts = np.flatnonzero(_firsts(table.values) | _firsts(table.cells))
    return Table(table.cells[starts], table.values[starts], np.add.reduceat(table.counts, starts))


@dataclass
class Tables:
    """The tables so far. They are combined whenever the later ones outgrow the first."""

    tables: list[Table]
    pending: int = 0

    def add(self, table: Table) -> None:
        self.tables.append(table)
        self.pending += table.values.size + 512
        if self.pending > max(_MIN_PENDING, self.tables[0].values.size):
            self.tables, self.pending = [combined_tables(self.tables)], 0


@dataclass(frozen=True, eq=False)
class Distinct(Reducer[Tables, Table]):
    dtype: DType
    max_values: int | None = None
    expected: int = 1 << 16
    """About how many values a cell has at most."""
    counts_dtype: DType = np.dtype(np.int64)  # noqa: RUF009
    wanted: HostArray | None = None
    """Which cells to look at, if not all."""

    prefers_tables = True

    def start(self, cells: int) -> Tables:
        return Tables([Table.of_cell(0, np.empty(0, self.dtype), np.empty(0, self.counts_dtype))])

    def update(self, state: Tables, batch: Batch) -> None:
        for cell, values, weights in rows_of(batch):
            if self.wanted is None or self.wanted[cell]:
                receiver = Receiver((id(state), cell), partial(self._add, state, cell))
                batch.kernels.distinct(values, receiver, weights)

    def compact(self, state: Tables) -> Table:
        return self.combine(state.tables)

    def combine(self, states: Sequence[Table]) -> Table:
        self._check_size(table := combined_tables(states))
        return table

    def nbytes(self, cells: int) -> int:
        return (12 + self.dtype.itemsize) * min(self.expected, 1 << 8 * self.dtype.itemsize) * cells

    def _add(self, state: Tables, cell: int, values: HostArray, counts: HostArray) -> None:
        state.add(Table.of_cell(cell, values, counts.astype(self.counts_dtype, copy=False)))
        self._check_size(state.tables[0])

    def _check_size(self, table: Table) -> None:
        if self.max_values is not None and table.values.size > self.max_values:
            raise LimitError(
                f"there are more than {self.max_values:,} distinct values; use histogram, "
                "or raise zarrops.max-distinct"
            )


@dataclass(frozen=True)
class Unique(Reducer[list[HostArray], HostArray]):
    """The sorted distinct values of all cells together, which a plain sort finds sooner."""

    dtype: DType

    prefers_tables = True

    def start(self, cells: int) -> list[HostArray]:
        return [np.empty(0, self.dtype)]

    def update(self, state: list[HostArray], batch: Batch) -> None:
        receiver = Receiver(id(state), partial(self._add, state))
        batch.kernels.collect(valid_values(batch, batch.values), receiver)

    def _add(self, state: list[HostArray], values: HostArray) -> None:
        state.append(values)
        if sum(more.size + 512 for more in state[1:]) > max(16 * _MIN_PENDING, state[0].size):
            state[:] = [self.combine(state)]

    def compact(self, state: list[HostArray]) -> HostArray:
        return self.combine(state) if len(state) > 1 else state[0]

    def combine(self, states: Sequence[HostArray]) -> HostArray:
        values = np.concatenate(states)
        values.sort()
        firsts = _firsts(values)
        return values if firsts.all() else values.compress(firsts)

    def nbytes(self, cells: int) -> int:
        return self.dtype.itemsize << 16


@dataclass(frozen=True)
class ValueCounts(Statistic):
    """The distinct values of a whole array, and with ``Distinct`` their counts."""

    reducer: Distinct | Unique
    word: str = "unique"

    @property
    def label(self) -> str:
        return self.word

    def first(self) -> Reducers:
        return (self.reducer,)

    def result(self, progress: Progress) -> Result:
        if progress.has(Unique):
            return Result({VALUES: progress.of(Unique)[None]})
        table = progress.of(Distinct)
        return Result({VALUES: table.values[None], COUNTS: table.counts[None]})
