"""The passes that close in on the values of given ranks, for large cells of 32- or 64-bit data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import DType, HostArray, Receiver
from dask_zarrops.kernels.generic import counting as generic
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges
from dask_zarrops.reducers.base import Reducer, rows_of
from dask_zarrops.reducers.distinct import Table, Tables, combined_tables


class Buckets(NamedTuple):
    table: Table
    """The numbers of the buckets that are not empty, and their counts."""
    least: HostArray
    """For each cell and range."""
    greatest: HostArray


@dataclass(frozen=True, eq=False)
class CountKeys(Reducer[KeyCounts, Buckets]):
    """Counts keys in the buckets of some ranges. Each cell's row is as long as the longest needed."""

    ranges: KeyRanges | tuple[KeyRanges | None, ...]
    """For every cell, or for each."""

    def start(self, cells: int) -> KeyCounts:
        dtype = self._widest.lows.dtype
        ends = cells, max(ranges.lows.size for ranges in self._used)
        counts = np.zeros((cells, self._widest.offsets[-1]), np.int64)
        return KeyCounts(counts, np.full(ends, np.iinfo(dtype).max, dtype), np.zeros(ends, dtype))

    def update(self, state: KeyCounts, batch: Batch) -> None:
        if batch.weights is None:
            self._count(state, batch)
        else:
            batch.when_on_host(partial(self._count, state))

    def _count(self, state: KeyCounts, batch: Batch) -> None:
        for cell, values, weights in rows_of(batch):
            if ranges := self.ranges[cell] if isinstance(self.ranges, tuple) else self.ranges:
                used = slice(ranges.lows.size)
                counts = state.counts[cell, : ranges.offsets[-1]]
                of_cell = KeyCounts(counts, state.least[cell, used], state.greatest[cell, used])
                if weights is None:
                    batch.kernels.count_keys(values, ranges, of_cell)
                else:
                    generic.count_keys(values, ranges, of_cell, weights)

    def compact(self, state: KeyCounts) -> Buckets:
        cells, used = np.divmod(np.flatnonzero(state.counts != 0), state.counts.shape[1])
        table = Table(cells.astype(np.int32), used, state.counts[cells, used])
        return Buckets(table, state.least, state.greatest)

    def combine(self, states: Sequence[Buckets]) -> Buckets:
        tables, least, greatest = zip(*states)
        counts = self.start(len(least[0])).counts
        for table in tables:
            counts[table.cells, table.values] += table.counts
        return self.compact(KeyCounts(counts, np.min(least, axis=0), np.max(greatest, axis=0)))

    def nbytes(self, cells: int) -> int:
        return 8 * int(self._widest.offsets[-1]) * cells

    @cached_property
    def _used(self) -> list[KeyRanges]:
        return [*filter(None, self.ranges)] if isinstance(self.ranges, tuple) else [self.ranges]

    @cached_property
    def _widest(self) -> KeyRanges:
        return max(self._used, key=lambda ranges: ranges.offsets[-1])


@dataclass(frozen=True, eq=False)
class CollectKeys(Reducer[Tables, Table]):
    """The table of the keys in some ranges, for when they are known to be few."""

    ranges: tuple[KeyRanges | None, ...]
    dtype: DType
    """Of the keys."""
    sizes: tuple[int, ...]
    """How many keys each cell's ranges hold, in the whole array."""

    def start(self, cells: int) -> Tables:
        return Tables([Table.of_cell(0, np.empty(0, self.dtype), np.empty(0, np.int64))])

    def update(self, state: Tables, batch: Batch) -> None:
        if batch.weights is None:
            self._collect(state, batch)
        else:
            batch.when_on_host(partial(self._collect, state))

    def _collect(self, state: Tables, batch: Batch) -> None:
        for cell, values, weights in rows_of(batch):
            if (ranges := self.ranges[cell]) and weights is None:
                receiver = Receiver((id(state), cell), partial(_add_keys, state, cell))
                # Room for one more than can be, so that data which has changed is noticed.
                batch.kernels.select_keys(values, ranges, self.sizes[cell] + 1, receiver)
            elif ranges and weights is not None:
                inside, keys, _ = generic.keys_within(values, ranges)
                state.add(Table.of_cell(cell, keys, weights[inside]))

    def compact(self, state: Tables) -> Table:
        return combined_tables(state.tables)

    def combine(self, states: Sequence[Table]) -> Table:
        return combined_tables(states)

    def nbytes(self, cells: int) -> int:
        return 20 << 21


def _add_keys(state: Tables, cell: int, keys: HostArray) -> None:
    state.add(Table.of_cell(cell, *np.unique(keys, return_counts=True)))
