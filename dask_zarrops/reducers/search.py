"""Closing in on the values of some ranks, a pass at a time.

A pass counts the keys of each open range in up to 65,536 buckets, which settles 16 bits of every
rank. It also finds each range's extreme keys, which ends the search early on ties and on data
that uses few of its bits. Once the candidates are few, one pass collects them all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.kernels.keys import KeyRanges, from_keys, key_limits
from dask_zarrops.reducers.base import Progress, Reducers, data_changed
from dask_zarrops.reducers.distinct import Table
from dask_zarrops.reducers.methods import Quantiles
from dask_zarrops.reducers.ranks import Buckets, CollectKeys, CountKeys

MAX_COUNTERS = 1 << 21
"""The buckets, or the collected keys, of one pass."""


class _Open(NamedTuple):
    """A range of keys known to hold some of the wanted ranks."""

    low: int
    high: int
    before: int
    size: int


class Advance(NamedTuple):
    reducers: Reducers
    """For the next pass."""
    quantiles: HostArray
    """A row for each cell, once there are no reducers."""


def _bits_for(ranges: int) -> int:
    return max(4, min(16, (MAX_COUNTERS // max(1, ranges)).bit_length() - 1))


@dataclass(frozen=True, eq=False)
class Search:
    dtype: DType
    quantiles: Quantiles
    cells: int

    @property
    def passes(self) -> int:
        if not self.quantiles.q.size:
            return 1
        return 1 - (_bits_for(1) - 8 * self.dtype.itemsize) // _bits_for(2 * self.quantiles.q.size)

    @property
    def state_bytes(self) -> int:
        ranges = max(1, 2 * self.quantiles.q.size)
        return 8 * ranges << _bits_for(ranges)

    def first(self) -> CountKeys:
        return CountKeys(self._ranges([_Open(*key_limits(self.dtype), 0, 0)]))

    def advanced(self, progress: Progress, wanted: HostArray) -> Advance:
        """Cells that are not ``wanted`` get zeros. All are large, so a loop over them is cheap."""
        counted: list[KeyRanges | None] = [None] * progress.cells
        collected, sizes = counted.copy(), [0] * progress.cells
        found = np.zeros(
            (progress.cells, self.quantiles.q.size), self.quantiles.dtype_for(self.dtype)
        )
        for cell in np.flatnonzero(wanted).tolist() if self.quantiles.q.size else ():
            spans = self._narrowed(progress, cell, found[cell])
            if spans:
                ranges, sizes[cell] = self._ranges(spans), sum(span.size for span in spans)
                (collected if self._collects(spans, ranges) else counted)[cell] = ranges
        reducers: Reducers = (CountKeys(tuple(counted)),) if any(counted) else ()
        if any(collected):
            reducers += (CollectKeys(tuple(collected), self._key_dtype, tuple(sizes)),)
        return Advance(reducers, found)

    def _narrowed(self, progress: Progress, cell: int, out: HostArray) -> list[_Open]:
        """A cell's open ranges. If there are none, its quantiles are put in ``out``."""
        size = int(progress.of(CountKeys).table.in_cell(cell).counts.sum())
        ranks = self.quantiles.ranks(size)
        found: dict[int, int] = {}
        wanted = {_Open(*key_limits(self.dtype), 0, size): np.unique(ranks).tolist()}
        for number, partial in enumerate(progress.passes):
            ranges = self._ranges(list(wanted))
            if number and self._collects(list(wanted), ranges):
                settled = _looked_up(wanted, partial.of(CollectKeys).in_cell(cell))
            else:
                table, least, greatest = partial.of(CountKeys)
                settled = _split(
                    wanted, ranges, Buckets(table.in_cell(cell), least[cell], greatest[cell])
                )
            narrowed: dict[_Open, list[int]] = {}
            for rank, span in settled:
                if span.low == span.high:
                    found[rank] = span.low
                else:
                    narrowed.setdefault(span, []).append(rank)
            if not (wanted := narrowed):
                values = from_keys([found[rank] for rank in ranks.ravel().tolist()], self.dtype)
                out[:] = self.quantiles.blended(size, values.reshape(ranks.shape))
                break
        return list(wanted)

    def _collects(self, spans: list[_Open], ranges: KeyRanges) -> bool:
        few = sum(span.size for span in spans) <= MAX_COUNTERS // self.cells
        return few and bool(ranges.shifts.any())

    @property
    def _key_dtype(self) -> DType:
        return np.dtype(f"u{self.dtype.itemsize}")

    def _ranges(self, spans: list[_Open]) -> KeyRanges:
        lows, highs = np.array([span[:2] for span in spans], self._key_dtype).T
        return KeyRanges(lows.copy(), highs.copy(), _bits_for(len(spans)))


def _slice_of(table: Table, low: int, high: int, span: _Open) -> tuple[HostArray, HostArray]:
    """The table's entries from ``low`` to ``high``, and the rank that follows each."""
    low, high = np.array([low, high], table.values.dtype)
    within = slice(table.values.searchsorted(low), table.values.searchsorted(high, "right"))
    if table.counts[within].sum() != span.size:
        raise data_changed()
    return table.values[within], span.before + np.cumsum(table.counts[within])


def _split(
    wanted: dict[_Open, list[int]], ranges: KeyRanges, state: Buckets
) -> Iterator[tuple[int, _Open]]:
    for number, (span, ranks) in enumerate(wanted.items()):
        first, shift = int(ranges.offsets[number]), int(ranges.shifts[number])
        buckets, ends = _slice_of(state.table, first, ranges.offsets[number + 1] - 1, span)
        least, greatest = int(state.least[number]), int(state.greatest[number])
        for rank in ranks:
            at = int(ends.searchsorted(rank, "right"))
            low = span.low + (int(buckets[at]) - first << shift)
            low, high = max(low, least), min(low + (1 << shift) - 1, greatest)
            if rank == span.before:
                high = low
            elif rank == span.before + span.size - 1:
                low = high
            before = int(ends[at - 1]) if at else span.before
            yield rank, _Open(low, high, before, int(ends[at]) - before)


def _looked_up(wanted: dict[_Open, list[int]], state: Table) -> Iterator[tuple[int, _Open]]:
    for span, ranks in wanted.items():
        keys, ends = _slice_of(state, span.low, span.high, span)
        for rank, key in zip(ranks, keys[ends.searchsorted(ranks, "right")].tolist()):
            yield rank, _Open(key, key, rank, 1)
