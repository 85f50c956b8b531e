"""The passes that close in on the values of given ranks, for 32- and 64-bit data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import Block, DType, HostArray, kernels_for
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges, to_keys
from dask_zarrops.reducers.base import Reducer
from dask_zarrops.reducers.distinct import Distinct, Table, combined


def _inside(ranges: KeyRanges, values: HostArray) -> tuple[HostArray, HostArray, HostArray]:
    """Which values lie in a range; their keys; and their ranges."""
    keys = to_keys(values)
    which = np.maximum(ranges.lows.searchsorted(keys, "right") - 1, 0)
    inside = (keys >= ranges.lows[which]) & (keys <= ranges.highs[which])
    return inside, keys[inside], which[inside]


class Buckets(NamedTuple):
    table: Table
    """The numbers of the buckets that are not empty, and their counts."""
    least: HostArray
    greatest: HostArray


@dataclass(frozen=True, eq=False)
class CountKeys(Reducer):
    ranges: KeyRanges

    def start(self) -> KeyCounts:
        return KeyCounts.empty(self.ranges)

    def update(self, state: KeyCounts, values: Block) -> KeyCounts:
        kernels_for(values).count_keys(values, self.ranges, state)
        return state

    def update_repeated(self, state: KeyCounts, values: HostArray, repeats: HostArray) -> KeyCounts:
        ranges = self.ranges
        inside, keys, which = _inside(ranges, values)
        buckets = ((keys - ranges.lows[which]) >> ranges.shifts[which]).astype(np.int64)
        np.add.at(state.counts, ranges.offsets[which] + buckets, repeats[inside])
        np.minimum.at(state.least, which, keys)
        np.maximum.at(state.greatest, which, keys)
        return state

    def seal(self, state: KeyCounts) -> Buckets:
        used = np.flatnonzero(state.counts != 0)
        return Buckets(Table(used, state.counts[used]), state.least, state.greatest)

    def merge(self, states: Sequence[Buckets]) -> Buckets:
        tables, least, greatest = zip(*states)
        return Buckets(combined(tables), np.min(least, axis=0), np.max(greatest, axis=0))

    def state_bytes(self, count: int) -> int:
        return 8 * int(self.ranges.offsets[-1])


@dataclass(frozen=True, eq=False)
class CollectKeys(Reducer):
    """The table of the keys in some ranges, for when they are known to be few."""

    ranges: KeyRanges

    @property
    def _keys(self) -> Distinct:
        dtype: DType = self.ranges.lows.dtype
        return Distinct(dtype)

    def start(self) -> list[Table]:
        return self._keys.start()

    def update(self, state: list[Table], values: Block) -> list[Table]:
        keys = kernels_for(values).select_keys(values, self.ranges)
        return self._keys.update_repeated(state, *np.unique(keys, return_counts=True))

    def update_repeated(
        self, state: list[Table], values: HostArray, repeats: HostArray
    ) -> list[Table]:
        inside, keys, _ = _inside(self.ranges, values)
        return self._keys.update_repeated(state, keys, repeats[inside])

    def seal(self, state: list[Table]) -> Table:
        return combined(state)

    def merge(self, states: Sequence[Table]) -> Table:
        return combined(states)
