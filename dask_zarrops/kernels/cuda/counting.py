"""Counting, binning and selecting flat CuPy blocks.

Each runs on the block's own device, and adds to results that stay there until the task ends. Those
that give a varying number of values have to wait for the device.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import Block, DType, HostArray, bits_of, namespace
from dask_zarrops.kernels.cuda.launch import Device, describe_device
from dask_zarrops.kernels.cuts import Cuts
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges, from_keys
from dask_zarrops.kernels.residency import beside, copy_back, total_for, uploaded, when_copied

_NO_EXTREMES = np.array([2**64 - 1, 0, 0], np.uint64)


@contextmanager
def device_of(values: Block) -> Iterator[tuple[Any, Device]]:
    with beside(values):
        yield namespace(values), describe_device(values.device.id)


class ValueTable:
    def __init__(self, itemsize: int, value_classes: HostArray | None = None) -> None:
        self._totals = np.zeros(1 << 8 * itemsize, np.int64)

    def add(self, values: Block) -> None:
        with device_of(values) as (_, device), total_for(self._totals, values) as totals:
            bits = bits_of(values)
            device.accumulate("count_values", (bits.dtype,), bits, totals)

    def totals(self) -> HostArray:
        copy_back()
        return self._totals


def count_slots(values: Block, cuts: Cuts, counts: HostArray) -> None:
    with device_of(values) as (_, device), total_for(counts, values) as totals:
        types, arguments = _cut_arguments(cuts, values)
        device.accumulate("count_slots", types, values, totals, *arguments)


def find_slots(values: Block, cuts: Cuts) -> Block:
    with device_of(values) as (cupy, device):
        if values.dtype.itemsize <= 2:
            return uploaded(cuts.table, values)[bits_of(values)]
        slots = cupy.empty(values.size, np.uint32)
        types, arguments = _cut_arguments(cuts, values)
        device.run("find_slots", types, values, slots, *arguments)
        return slots


def _cut_arguments(cuts: Cuts, like: Block) -> tuple[tuple[DType, ...], tuple[Any, ...]]:
    offset_and_scale = np.zeros(2) if cuts.offset_and_scale is None else cuts.offset_and_scale
    types = cuts.values.dtype, offset_and_scale.dtype, cuts.keys.dtype
    return types, (uploaded(cuts.keys, like), np.int32(cuts.keys.size), *offset_and_scale)


def add_at(slots: Block, weights: Block | None, sums: HostArray) -> None:
    if sums.dtype.kind == "c" and weights is not None:
        add_at(slots, weights.real, sums.real)
        add_at(slots, weights.imag, sums.imag)
        return
    with device_of(slots) as (cupy, device), total_for(sums, slots) as totals:
        weights = cupy.ones(slots.size, sums.dtype) if weights is None else weights
        weights = cupy.ascontiguousarray(weights, dtype=sums.dtype)
        window = min(sums.size, device.shared_bytes // 8)
        word = np.dtype("f8" if sums.dtype.kind == "f" else "u8")
        arguments = weights, np.int32(window), totals
        device.run("add_at", (word,), slots, *arguments, shared_bytes=8 * window)


def with_extremes(values: Block, use: Callable[[HostArray, bool], object]) -> None:
    size, dtype = values.size, values.dtype

    def converted(found: HostArray) -> None:
        least, greatest, count = found.tolist()
        use(from_keys([least, greatest] if count else [], dtype), count < size)

    with device_of(values) as (_, device):
        out = uploaded(_NO_EXTREMES, values).copy()
        device.run("extremes", (dtype,), values, out, shared_bytes=8 * device.threads)
        when_copied(converted, out)


def compress(values: Block, keep: Block) -> Block:
    with beside(values):
        return values[keep]


def distinct(values: Block) -> tuple[HostArray, HostArray]:
    with device_of(values) as (cupy, _):
        bits, counts = cupy.unique(bits_of(values), return_counts=True)
        return bits.get().view(values.dtype), counts.get()


def all_equal(bits: Block, word: Any) -> bool:
    """Whether every element is ``word``. The threads stop soon after any of them finds another."""
    with device_of(bits) as (cupy, device):
        found = cupy.zeros(1, np.uint32)
        device.run("find_other", (bits.dtype,), bits, word, found)
        return not found.get()[0]


def count_keys(values: Block, ranges: KeyRanges, found: KeyCounts) -> None:
    with (
        device_of(values) as (_, device),
        total_for(found.counts, values) as totals,
        total_for(found.least, values, np.minimum) as least,
        total_for(found.greatest, values, np.maximum) as greatest,
    ):
        tables = ranges.lows, ranges.highs, ranges.shifts, ranges.offsets
        arguments = *(uploaded(table, values) for table in tables), np.int32(ranges.lows.size)
        types = values.dtype, ranges.lows.dtype
        device.accumulate("count_keys", types, values, totals, *arguments, least, greatest)


def select_keys(values: Block, ranges: KeyRanges) -> HostArray:
    with device_of(values) as (cupy, device):
        out, found = cupy.empty(values.size, ranges.lows.dtype), cupy.zeros(1, np.uint64)
        ends = uploaded(ranges.lows, values), uploaded(ranges.highs, values)
        bounds = *ends, np.int32(ranges.lows.size)
        device.run("select_keys", (values.dtype, out.dtype), values, *bounds, out, found)
        return out[: int(found.get()[0])].get()
