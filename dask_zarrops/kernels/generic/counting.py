"""Counting, binning and selecting flat values with NumPy's own functions."""

from collections.abc import Callable

import numpy as np

from dask_zarrops.kernels.blocks import HostArray, bits_of
from dask_zarrops.kernels.cuts import Cuts
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges, to_keys
from dask_zarrops.kernels.residency import Receiver

_MIN_FOR_TABLE = 1 << 12
"""Fewer 16-bit values are searched for sooner than a table of all their slots is made."""


class ValueTable:
    def __init__(self, itemsize: int, class_ends: HostArray | None = None) -> None:
        self._totals = np.zeros(1 << 8 * itemsize, np.int64)

    def add(self, values: HostArray) -> None:
        np.add.at(self._totals, bits_of(values), 1)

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
    np.add.at(sums, slots, sums.dtype.type(1) if weights is None else weights.astype(sums.dtype))


def extremes(values: HostArray) -> tuple[HostArray, bool]:
    least = values.min()
    if least == least:
        return np.array([least, values.max()]), False
    numbers = values[values == values]  # fmin lets a signalling NaN displace what came before.
    return np.array([numbers.min(), numbers.max()]) if numbers.size else numbers, True


def with_extremes(values: HostArray, use: Callable[[HostArray, bool], object]) -> None:
    use(*extremes(values))


def compress(values: HostArray, keep: HostArray) -> HostArray:
    return values[keep]


def distinct(values: HostArray, receiver: Receiver) -> None:
    receiver.use(*np.unique(values, return_counts=True))


def count_keys(
    values: HostArray, ranges: KeyRanges, found: KeyCounts, repeats: HostArray | None = None
) -> None:
    inside, keys, which = keys_within(values, ranges)
    buckets = ((keys - ranges.lows[which]) >> ranges.shifts[which]).astype(np.int64)
    add_at(
        ranges.offsets[which] + buckets, None if repeats is None else repeats[inside], found.counts
    )
    np.minimum.at(found.least, which, keys)
    np.maximum.at(found.greatest, which, keys)


def select_keys(values: HostArray, ranges: KeyRanges, room: int, receiver: Receiver) -> None:
    receiver.use(keys_within(values, ranges)[1])


def keys_within(values: HostArray, ranges: KeyRanges) -> tuple[HostArray, HostArray, HostArray]:
    """Which values lie in a range; their keys; and their ranges."""
    keys = to_keys(values)
    which = np.maximum(ranges.lows.searchsorted(keys, "right") - 1, 0)
    inside = (keys >= ranges.lows[which]) & (keys <= ranges.highs[which])
    return inside, keys[inside], which[inside]
