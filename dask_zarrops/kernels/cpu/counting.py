"""Counting, binning and selecting flat NumPy blocks with compiled loops."""

from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, Receiver, bits_of, flattened, is_narrow
from dask_zarrops.kernels.cpu import counting_loops as loops
from dask_zarrops.kernels.cuts import Cuts
from dask_zarrops.kernels.generic import counting as generic
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges, key_masks

_LANE_CAPACITY = (1 << 32) - 1
_MAX_HASHED = 1 << 16
_MAX_SLOTS_IN_LANES = 4096
_FEW_VALUES = 256
_ALL_DIFFERENT = np.arange(1 << 16, dtype=np.uint16)


class ValueTable:
    def __init__(self, itemsize: int, class_ends: HostArray | None = None) -> None:
        size = 1 << 8 * itemsize
        self._totals = np.zeros(size, np.int64)
        self._class_ends = _ALL_DIFFERENT if class_ends is None else class_ends
        self._lanes = np.zeros((8 // itemsize, size + loops.LANE_PAD), np.uint32)
        self._room = _LANE_CAPACITY

    def add(self, values: HostArray) -> None:
        bits = bits_of(values)
        for start in range(0, bits.size, _LANE_CAPACITY):
            part = bits[start : start + _LANE_CAPACITY]
            loops.count_values(part, *self.lanes_for(part.size))

    def lanes_for(self, count: int) -> tuple[HostArray, HostArray]:
        if count > self._room:
            self._flush()
        self._room -= count
        return self._lanes, self._class_ends

    def totals(self) -> HostArray:
        self._flush()
        return self._totals

    def _flush(self) -> None:
        loops.drain(self._lanes, self._totals)
        self._room = _LANE_CAPACITY


def count_slots(values: HostArray, cuts: Cuts, counts: HostArray) -> None:
    if values.itemsize not in (4, 8):
        return generic.count_slots(values, cuts, counts)
    if cuts.slots > _MAX_SLOTS_IN_LANES:
        loops.count_slots(values, _described(cuts), counts, 0)
        return
    lanes = np.zeros((4, cuts.slots + loops.LANE_PAD), np.int64)
    loops.count_slots(values, _described(cuts), lanes.reshape(-1), lanes.shape[1])
    counts += lanes.sum(axis=0)[: cuts.slots]


def find_slots(values: HostArray, cuts: Cuts) -> HostArray:
    if values.itemsize not in (4, 8):
        return generic.find_slots(values, cuts)
    slots = np.empty(values.size, np.uint32)
    loops.find_slots(values, _described(cuts), slots)
    return slots


def _described(cuts: Cuts) -> tuple[Any, ...]:
    """The cuts as the loops take them. What is missing is an empty array, to keep one type."""
    missing = np.empty(0)
    offset_and_scale = missing if cuts.offset_and_scale is None else cuts.offset_and_scale
    linspace, edges = cuts.linspace or (missing, missing)
    return (
        cuts.values,
        offset_and_scale,
        offset_and_scale.dtype.type(cuts.values.size - 1),
        linspace,
        edges,
    )


def add_at(slots: HostArray, weights: HostArray | None, sums: HostArray) -> None:
    if weights is None:
        weights = np.broadcast_to(np.ones(1, sums.dtype), slots.shape)
    loops.add_at(slots, weights.astype(sums.dtype, copy=False), sums)


def look_up(table: HostArray, values: HostArray) -> HostArray:
    flat, out = bits_of(flattened(values)), np.empty(values.shape, table.dtype)
    flat.flags.writeable = False
    loops.look_up(bits_of(table), flat, bits_of(out.reshape(-1)))
    return out


def compress(values: HostArray, keep: HostArray) -> HostArray:
    if values.size < _FEW_VALUES or not _is_word(values.dtype):
        return values[keep]
    out = np.empty(np.count_nonzero(keep) + 1, values.dtype)
    return out[: loops.compress(bits_of(values), keep.view(np.uint8), bits_of(out))]


def _is_word(dtype: DType) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def distinct(values: HostArray, receiver: Receiver, weights: HostArray | None = None) -> None:
    if weights is not None or is_narrow(values.dtype):
        return generic.distinct(values, receiver, weights)
    keys, counts, done = loops.hash_count(bits_of(values), _MAX_HASHED)
    if done < values.size:  # Sorting beats a hash table that has outgrown the cache.
        return generic.distinct(values, receiver)
    used = np.flatnonzero(counts)
    receiver.use(keys[used].view(values.dtype), counts[used])


def count_keys(values: HostArray, ranges: KeyRanges, state: KeyCounts) -> None:
    loops.count_keys(
        bits_of(values),
        key_masks(values.dtype),
        (ranges.lows, ranges.highs, ranges.shifts, ranges.offsets),
        ranges.prefixes,
        *ranges.directory,
        (state.counts, state.least, state.greatest),
    )


def select_keys(values: HostArray, ranges: KeyRanges, room: int, receiver: Receiver) -> None:
    bits = bits_of(values)
    out = np.empty_like(bits)
    masks = key_masks(values.dtype)
    count = loops.select_keys(
        bits, masks, ranges.lows, ranges.highs, ranges.prefixes, *ranges.directory, out
    )
    receiver.use(out[:count].copy())
