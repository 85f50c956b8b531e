"""Counting, binning and selecting flat values with NumPy's own functions."""

from collections.abc import Callable

import numpy as np

from dask_zarrops.kernels.blocks import (
    DType,
    HostArray,
    Receiver,
    accumulator_for,
    bits_of,
    is_narrow,
    merge_at,
)
from dask_zarrops.kernels.cuts import Cuts
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges, to_keys

SPARSE_VALUES = 1 << 15
"""Up to this many 8- or 16-bit values are sooner sorted than counted in a table."""
_MIN_FOR_TABLE = 1 << 12
"""Fewer 16-bit values are searched for sooner than a table of all their slots is made."""


class ValueTable:
    def __init__(self, itemsize: int, class_ends: HostArray | None = None) -> None:
        self._totals = np.zeros(1 << 8 * itemsize, np.int64)

    def add(self, values: HostArray) -> None:
        merge_at(np.add, self._totals, bits_of(values), 1)

    def totals(self) -> HostArray:
        return self._totals


def count_slots(values: HostArray, cuts: Cuts, counts: HostArray) -> None:
    if cuts.offset_and_scale is not None or values.itemsize <= 2 or values.size < cuts.slots:
        return add_at(find_slots(values, cuts), None, counts)
    ordered = np.sort(values)
    numbers = (
        ordered.searchsorted(values.dtype.type(np.nan)) if values.dtype.kind == "f" else values.size
    )
    starts = ordered.searchsorted(cuts.values)
    counts[: starts.size + 1] += np.diff(starts, prepend=0, append=numbers)
    counts[0] += values.size - numbers


def find_slots(values: HostArray, cuts: Cuts) -> HostArray:
    if values.itemsize <= 2 and values.size >= _MIN_FOR_TABLE:
        return cuts.table.take(bits_of(values))
    if cuts.offset_and_scale is None:
        return cuts.slots_of(values).astype(np.uint32)
    with np.errstate(all="ignore"):
        offset, scale = cuts.offset_and_scale
        position = (values.astype(scale.dtype, copy=False) - offset) * scale
        position += 0.5
        nearest = position.clip(0, cuts.values.size - 1, out=position).astype(np.intp)
    nearest[np.isnan(position)] = 0
    return nearest.astype(np.uint32) + (values >= cuts.values.take(nearest))


def add_at(slots: HostArray, weights: HostArray | None, sums: HostArray) -> None:
    merge_at(np.add, sums, slots, 1 if weights is None else weights)


def extremes(values: HostArray, finite: bool = False) -> tuple[HostArray, bool]:
    """Return the least and the greatest number, if there is one, and whether there is a NaN."""
    if not values.size:
        return values.copy(), False
    least = values.min()
    if least != least:  # fmin lets a signalling NaN displace what came before.
        return extremes(values[values == values], finite)[0], True
    ends = np.array([least, values.max()])
    if finite and np.isinf(ends).any():
        return extremes(values[~np.isinf(values)])
    return ends, False


def with_extremes(
    values: HostArray, use: Callable[[HostArray, bool], object], finite: bool = False
) -> None:
    use(*extremes(values, finite))


def look_up(table: HostArray, values: HostArray) -> HostArray:
    return table[bits_of(values)]


def compress(values: HostArray, keep: HostArray) -> HostArray:
    return values[keep]


def distinct(values: HostArray, receiver: Receiver, weights: HostArray | None = None) -> None:
    if is_narrow(values.dtype) and values.size > SPARSE_VALUES:
        sums = counts = np.bincount(bits_of(values))
        if weights is not None:
            sums = np.zeros(counts.size, accumulator_for(weights.dtype))
            add_at(bits_of(values), weights, sums)
        receiver.use(*listed_patterns(counts, sums, values.dtype))
    elif weights is not None:
        receiver.use(values.copy(), weights.copy())
    else:
        receiver.use(*np.unique(values, return_counts=True))


def listed_patterns(
    counts: HostArray, sums: HostArray, dtype: DType
) -> tuple[HostArray, HostArray]:
    """Return the values whose bit patterns were counted, and the sum for each."""
    present = np.flatnonzero(counts)
    return present.astype(f"u{dtype.itemsize}").view(dtype), sums[present]


def collect(values: HostArray, receiver: Receiver) -> None:
    receiver.use(values.copy())


def count_keys(
    values: HostArray, ranges: KeyRanges, state: KeyCounts, repeats: HostArray | None = None
) -> None:
    inside, keys, which = keys_within(values, ranges)
    buckets = ((keys - ranges.lows[which]) >> ranges.shifts[which]).astype(np.int64)
    add_at(
        ranges.offsets[which] + buckets, None if repeats is None else repeats[inside], state.counts
    )
    merge_at(np.minimum, state.least, which, keys)
    merge_at(np.maximum, state.greatest, which, keys)


def select_keys(values: HostArray, ranges: KeyRanges, room: int, receiver: Receiver) -> None:
    receiver.use(keys_within(values, ranges)[1])


def keys_within(values: HostArray, ranges: KeyRanges) -> tuple[HostArray, HostArray, HostArray]:
    """Which values lie in a range; their keys; and their ranges."""
    keys = to_keys(values)
    which = np.maximum(ranges.lows.searchsorted(keys, "right") - 1, 0)
    inside = (keys >= ranges.lows[which]) & (keys <= ranges.highs[which])
    return inside, keys[inside], which[inside]
