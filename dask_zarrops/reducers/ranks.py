"""The passes that close in on the values of given ranks, for large cells of 32- or 64-bit data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import DType, HostArray, to_host
from dask_zarrops.kernels.generic import counting as generic
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges
from dask_zarrops.reducers.base import Reducer, kernels_of, rows_of
from dask_zarrops.reducers.distinct import Table, Tables, combined_tables


class Buckets(NamedTuple):
    table: Table
    """The numbers of the buckets that are not empty, and their counts."""
    least: HostArray
    """For each cell and range."""
    greatest: HostArray


@dataclass(frozen=True, eq=False)
class CountKeys(Reducer[KeyCounts, Buckets]):
    """Its state's arrays have a row for each cell, as long as the longest that any needs."""

    ranges: KeyRanges | tuple[KeyRanges | None, ...]
    """For every cell, or for each."""

    def start(self, cells: int) -> KeyCounts:
        dtype = self._widest.lows.dtype
        ends = cells, max(ranges.lows.size for ranges in self._used)
        counts = np.zeros((cells, self._widest.offsets[-1]), np.int64)
        return KeyCounts(counts, np.full(ends, np.iinfo(dtype).max, dtype), np.zeros(ends, dtype))

    def update(self, state: KeyCounts, batch: Batch) -> None:
        for cell, values, weights in rows_of(batch):
            if ranges := self.ranges[cell] if isinstance(self.ranges, tuple) else self.ranges:
                used = slice(ranges.lows.size)
                counts = state.counts[cell, : ranges.offsets[-1]]
                own = KeyCounts(counts, state.least[cell, used], state.greatest[cell, used])
                if weights is None:
                    kernels_of(batch).count_keys(values, ranges, own)
                else:
                    generic.count_keys(to_host(values), ranges, own, to_host(weights))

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

    def start(self, cells: int) -> Tables:
        return Tables([Table.of_cell(0, np.empty(0, self.dtype), np.empty(0, np.int64))])

    def update(self, state: Tables, batch: Batch) -> None:
        for cell, values, weights in rows_of(batch):
            if (ranges := self.ranges[cell]) and weights is None:
                keys = kernels_of(batch).select_keys(values, ranges)
                state.add(Table.of_cell(cell, *np.unique(keys, return_counts=True)))
            elif ranges:
                inside, keys, _ = generic.keys_within(to_host(values), ranges)
                state.add(Table.of_cell(cell, keys, to_host(weights)[inside]))

    def compact(self, state: Tables) -> Table:
        return combined_tables(state.tables)

    def combine(self, states: Sequence[Table]) -> Table:
        return combined_tables(states)

    def nbytes(self, cells: int) -> int:
        return 20 << 21
