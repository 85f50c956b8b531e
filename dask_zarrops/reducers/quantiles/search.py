"""The steps of the search for quantiles where the cells are few and large.

A pass counts the keys of each span in up to 65,536 buckets, which settles 16 bits of every rank.
It also finds each span's extreme keys, which ends the search early on ties and on data that uses
few of its bits. Once a cell's candidates are few, one pass collects them all.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, merge_at
from dask_zarrops.kernels.keys import KeyRanges, key_limits
from dask_zarrops.reducers.base import Partial, Progress, Reducers, data_changed
from dask_zarrops.reducers.quantiles.methods import Quantiles
from dask_zarrops.reducers.quantiles.narrowing import (
    Advance,
    Counted,
    KeySpanList,
    advanced,
    bits_for,
    bucket_bounds,
)
from dask_zarrops.reducers.quantiles.ranks import CollectKeys, CountKeys

MAX_COUNTERS = 1 << 21
"""The buckets, or the collected keys, of one pass."""


@dataclass(frozen=True, eq=False)
class Search:
    dtype: DType
    quantiles: Quantiles
    cells: int

    @property
    def passes(self) -> int:
        if not self.quantiles.q.size:
            return 1
        first, later = (bits_for(spans, MAX_COUNTERS) for spans in (1, 2 * self.quantiles.q.size))
        return 1 - (first - 8 * self.dtype.itemsize) // later

    @property
    def state_bytes(self) -> int:
        spans = max(1, 2 * self.quantiles.q.size)
        return 8 * spans << bits_for(spans, MAX_COUNTERS)

    def first(self) -> CountKeys:
        return CountKeys(KeyRanges(*self._limits(1), bits_for(1, MAX_COUNTERS)))

    def advanced(self, progress: Progress, has_answer: HostArray) -> Advance:
        """Return the next pass's reducers, or the quantiles of the cells that are ``has_answer``."""
        sizes = np.zeros(progress.cells, np.int64)
        if progress.has(CountKeys):
            table = progress.of(CountKeys).table
            merge_at(np.add, sizes, table.cells, table.counts)
        cells = np.flatnonzero(has_answer & (sizes > 0))
        spans = KeySpanList(cells, *self._limits(cells.size), sizes[cells])
        # The first pass counts, however few the values are, since their number is not yet known.
        most_collected = chain([-1], repeat(MAX_COUNTERS // self.cells))

        def step_for(spans: KeySpanList) -> _Step:
            return _Step(spans, progress.cells, next(most_collected))

        return advanced(self.quantiles, self.dtype, sizes, spans, progress.passes, step_for)

    def _limits(self, count: int) -> tuple[HostArray, HostArray]:
        low, high = (
            np.full(count, key, f"u{self.dtype.itemsize}") for key in key_limits(self.dtype)
        )
        return low, high


class _CellStep(NamedTuple):
    spans: slice
    ranges: KeyRanges
    collects: bool


@dataclass(frozen=True, eq=False)
class _Step:
    """One pass, in which each cell's spans are counted or collected by a kernel call of their own."""

    spans: KeySpanList
    cells: int
    most_collected: int

    @cached_property
    def _by_cell(self) -> dict[int, _CellStep]:
        cells, lows, highs, sizes = self.spans
        steps = {}
        for cell in np.unique(cells).tolist():
            of_cell = slice(*cells.searchsorted([cell, cell + 1]))
            ranges = KeyRanges(
                lows[of_cell], highs[of_cell], bits_for(lows[of_cell].size, MAX_COUNTERS)
            )
            collects = sizes[of_cell].sum() <= self.most_collected and ranges.shifts.any()
            steps[cell] = _CellStep(of_cell, ranges, bool(collects))
        return steps

    @property
    def reducers(self) -> Reducers:
        steps = list(map(self._by_cell.get, range(self.cells)))
        counted = tuple(step.ranges if step and not step.collects else None for step in steps)
        collected = tuple(step.ranges if step and step.collects else None for step in steps)
        reducers: Reducers = (CountKeys(counted),) if any(counted) else ()
        if any(collected):
            sizes = tuple(int(self.spans.sizes[step.spans].sum()) if step else 0 for step in steps)
            reducers += (CollectKeys(collected, self.spans.lows.dtype, sizes),)
        return reducers

    def counted(self, last_pass: Partial) -> Counted:
        spans, lows, highs, counts, least, greatest = map(
            np.concatenate, zip(*self._each_cell(last_pass))
        )
        lows, highs = np.maximum(lows, least[spans]), np.minimum(highs, greatest[spans])
        return Counted(spans, lows, highs, counts, (least, greatest))

    def _each_cell(self, last_pass: Partial) -> Iterator[tuple[HostArray, ...]]:
        """Yield the spans, bounds and counts of each cell's buckets, and the extremes of its spans."""
        for cell, (of_cell, ranges, collects) in self._by_cell.items():
            if collects:
                _, keys, counts = last_pass.of(CollectKeys).in_cell(cell)
                which = ranges.lows.searchsorted(keys, "right") - 1
                firsts = keys.searchsorted(ranges.lows)
                stops = keys.searchsorted(ranges.highs, "right")
                if (firsts == stops).any():
                    raise data_changed()
                yield of_cell.start + which, keys, keys, counts, keys[firsts], keys[stops - 1]
                continue
            table, least, greatest = last_pass.of(CountKeys)
            _, numbers, counts = table.in_cell(cell)
            which = ranges.offsets.searchsorted(numbers, "right") - 1
            spans = KeySpanList(*(array[of_cell] for array in self.spans))
            bounds = bucket_bounds(spans, which, numbers - ranges.offsets[which], ranges.shifts)
            used = slice(ranges.lows.size)
            yield of_cell.start + which, *bounds, counts, least[cell, used], greatest[cell, used]
