"""The kernels for NumPy blocks. ``cuda`` has the same names; one contract suite tests both."""

from collections import deque
from typing import Any

import numpy as np

from dask_zarrops.kernels import loops
from dask_zarrops.kernels.blocks import DType, HostArray, bits_of
from dask_zarrops.kernels.cuts import Cuts
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges, key_masks

_LANE_CAPACITY = (1 << 32) - 1
_MAX_HASHED = 1 << 16
_MAX_SLOTS_IN_LANES = 4096
_FEW_VALUES = 256

_spare_lanes: dict[int, deque[HostArray]] = {1: deque(maxlen=8), 2: deque(maxlen=8)}
"""Zeroed lanes to use again: faulting in fresh pages takes as long as counting a chunk."""


class ValueTable:
    """A count for every bit pattern of an 8- or 16-bit dtype."""

    def __init__(self, itemsize: int) -> None:
        size = 1 << 8 * itemsize
        self._totals = np.zeros(size, np.int64)
        self._spares = _spare_lanes[itemsize]
        try:
            self._lanes = self._spares.pop()
        except IndexError:
            self._lanes = np.zeros((8 // itemsize, size + loops.LANE_PAD), np.uint32)
        self._loop = loops.count_words8 if itemsize == 1 else loops.count_words16
        self._room = _LANE_CAPACITY

    def add(self, values: HostArray) -> None:
        bits = bits_of(values)
        whole = bits.size - bits.size % len(self._lanes)
        if whole < bits.size:
            np.add.at(self._totals, bits[whole:], 1)
        words = bits[:whole].view(np.uint64)
        while words.size > self._room:  # A word adds at most 1 to any 32-bit counter.
            self._loop(words[: self._room], self._lanes)
            words = words[self._room :]
            self._flush()
        self._loop(words, self._lanes)
        self._room -= words.size

    def totals(self) -> HostArray:
        """The last call on a table."""
        self._flush()
        self._spares.append(self._lanes)
        del self._lanes
        return self._totals

    def _flush(self) -> None:
        loops.drain(self._lanes, self._totals)
        self._room = _LANE_CAPACITY


def count_slots(values: HostArray, cuts: Cuts, counts: HostArray) -> None:
    """Add to ``counts`` the number of values in each slot."""
    if cuts.slots > _MAX_SLOTS_IN_LANES:
        loops.count_slots(values, _described(cuts), counts, 0)
        return
    lanes = np.zeros((4, cuts.slots + loops.LANE_PAD), np.int64)
    loops.count_slots(values, _described(cuts), lanes.reshape(-1), lanes.shape[1])
    counts += lanes.sum(axis=0)[: cuts.slots]


def find_slots(values: HostArray, cuts: Cuts) -> HostArray:
    """Each value's slot, as uint32."""
    if values.itemsize not in (4, 8):
        if values.itemsize > 8 or values.size < 1 << 8 * values.itemsize:
            return cuts.slots_of(values).astype(np.uint32)
        every: HostArray = np.arange(1 << 8 * values.itemsize, dtype=f"u{values.itemsize}")
        return cuts.slots_of(every.view(values.dtype)).astype(np.uint32)[bits_of(values)]
    slots = np.empty(values.size, np.uint32)
    loops.find_slots(values, _described(cuts), slots)
    return slots


def _described(cuts: Cuts) -> tuple[Any, ...]:
    """Numba takes its types from these arrays, so what is missing is an empty one."""
    missing = np.empty(0)
    ruler = missing if cuts.ruler is None else cuts.ruler
    progression, edges = cuts.progression or (missing, missing)
    return cuts.values, ruler, ruler.dtype.type(cuts.values.size - 1), progression, edges


def add_at(slots: HostArray, weights: HostArray | None, sums: HostArray) -> None:
    """Add each weight, or 1, to its slot of ``sums``, which has a 64-bit or complex dtype."""
    if weights is None:
        weights = np.broadcast_to(np.ones(1, sums.dtype), slots.shape)
    loops.add_at(slots, weights.astype(sums.dtype, copy=False), sums)


def extremes(values: HostArray) -> tuple[HostArray, bool]:
    """The least and greatest value that is not NaN, or neither; and whether there is a NaN."""
    least = values.min()
    if least == least:
        return np.array([least, values.max()]), False
    ends = np.array([np.fmin.reduce(values), np.fmax.reduce(values)])
    if np.isnan(ends).any():  # All are NaN, or fmin has let a signalling NaN through.
        numbers = values[values == values]
        ends = np.array([numbers.min(), numbers.max()]) if numbers.size else numbers
    return ends, True


def count_and_sum(values: HostArray) -> tuple[int, float]:
    """The number of values that are not NaN, and their float64 sum."""
    return loops.count_and_sum(values)


def squared_deviations(values: HostArray, mean: float) -> float:
    return loops.squared_deviations(values, mean)


def compress(values: HostArray, keep: HostArray) -> HostArray:
    """``values[keep]``."""
    if values.size < _FEW_VALUES or not _is_word(values.dtype):
        return values[keep]
    out = np.empty(np.count_nonzero(keep) + 1, values.dtype)
    return out[: loops.compress(bits_of(values), keep.view(np.uint8), bits_of(out))]


def _is_word(dtype: DType) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def distinct(values: HostArray) -> tuple[HostArray, HostArray]:
    """Values and their counts, in no order and with a value possibly listed more than once."""
    keys, counts, done = loops.hash_count(bits_of(values), _MAX_HASHED)
    if done < values.size:  # Sorting beats a hash table that has outgrown the cache.
        return np.unique(values, return_counts=True)
    used = np.flatnonzero(counts)
    return keys[used].view(values.dtype), counts[used]


def count_keys(values: HostArray, ranges: KeyRanges, found: KeyCounts) -> None:
    """Add the values' keys to ``found``."""
    loops.count_keys(
        bits_of(values),
        key_masks(values.dtype),
        (ranges.lows, ranges.highs, ranges.shifts, ranges.offsets),
        ranges.prefixes,
        (found.counts, found.least, found.greatest),
    )


def select_keys(values: HostArray, ranges: KeyRanges) -> HostArray:
    """The keys that lie in the ranges, in no order."""
    bits = bits_of(values)
    out = np.empty_like(bits)
    masks = key_masks(values.dtype)
    found = loops.select_keys(bits, masks, ranges.lows, ranges.highs, ranges.prefixes, out)
    return out[:found].copy()
