"""Counting, binning and selecting flat CuPy blocks.

Each runs on the block's own device, and only its small result is copied to the host.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import Block, DType, HostArray, bits_of, namespace
from dask_zarrops.kernels.cuda.launch import Device, describe_device
from dask_zarrops.kernels.cuts import Cuts
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges, from_keys, to_keys


@contextmanager
def device_of(values: Block) -> Iterator[tuple[Any, Device]]:
    with values.device:
        yield namespace(values), describe_device(values.device.id)


class ValueTable:
    def __init__(self, itemsize: int, alike: HostArray | None = None) -> None:
        self._size = 1 << 8 * itemsize
        self._by_device: dict[int, Block] = {}

    def add(self, values: Block) -> None:
        with device_of(values) as (cupy, device):
            if device.number not in self._by_device:
                self._by_device[device.number] = cupy.zeros(self._size, np.int64)
            bits = bits_of(values)
            device.accumulate("count_values", (bits.dtype,), bits, self._by_device[device.number])

    def totals(self) -> HostArray:
        tables = (table.get() for table in self._by_device.values())
        return sum(tables, np.zeros(self._size, np.int64))


def count_slots(values: Block, cuts: Cuts, counts: HostArray) -> None:
    with device_of(values) as (cupy, device):
        totals = cupy.zeros(cuts.slots, np.int64)
        types, arguments = _cut_arguments(cupy, cuts)
        device.accumulate("count_slots", types, values, totals, *arguments)
        counts += totals.get()


def find_slots(values: Block, cuts: Cuts) -> Block:
    with device_of(values) as (cupy, device):
        if values.dtype.itemsize <= 2:
            return cupy.asarray(cuts.table)[bits_of(values)]
        slots = cupy.empty(values.size, np.uint32)
        types, arguments = _cut_arguments(cupy, cuts)
        device.run("find_slots", types, values, slots, *arguments)
        return slots


def _cut_arguments(cupy: Any, cuts: Cuts) -> tuple[tuple[DType, ...], tuple[Any, ...]]:
    offset_and_scale = np.zeros(2) if cuts.offset_and_scale is None else cuts.offset_and_scale
    keys = to_keys(cuts.values)
    types = cuts.values.dtype, offset_and_scale.dtype, keys.dtype
    return types, (cupy.asarray(keys), np.int32(keys.size), *offset_and_scale)


def add_at(slots: Block, weights: Block | None, sums: HostArray) -> None:
    if sums.dtype.kind == "c" and weights is not None:
        add_at(slots, weights.real, sums.real)
        add_at(slots, weights.imag, sums.imag)
        return
    with device_of(slots) as (cupy, device):
        weights = cupy.ones(slots.size, sums.dtype) if weights is None else weights
        weights = cupy.ascontiguousarray(weights, dtype=sums.dtype)
        totals = cupy.zeros(sums.size, sums.dtype)
        window = min(sums.size, device.shared_bytes // 8)
        word = np.dtype("f8" if sums.dtype.kind == "f" else "u8")
        arguments = weights, np.int32(window), totals
        device.run("add_at", (word,), slots, *arguments, shared_bytes=8 * window)
        sums += totals.get()


def extremes(values: Block) -> tuple[HostArray, bool]:
    with device_of(values) as (cupy, device):
        out = cupy.asarray(np.array([2**64 - 1, 0, 0], np.uint64))
        device.run("extremes", (values.dtype,), values, out, shared_bytes=8 * device.threads)
        least, greatest, count = out.get().tolist()
    return from_keys([least, greatest] if count else [], values.dtype), count < values.size


def compress(values: Block, keep: Block) -> Block:
    with values.device:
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
    with device_of(values) as (cupy, device):
        totals = cupy.zeros(found.counts.size, np.int64)
        tables = map(cupy.asarray, (ranges.lows, ranges.highs, ranges.shifts, ranges.offsets))
        least, greatest = cupy.asarray(found.least), cupy.asarray(found.greatest)
        arguments = *tables, np.int32(ranges.lows.size), least, greatest
        device.accumulate(
            "count_keys", (values.dtype, ranges.lows.dtype), values, totals, *arguments
        )
        found.counts += totals.get()
        found.least[:], found.greatest[:] = least.get(), greatest.get()


def select_keys(values: Block, ranges: KeyRanges) -> HostArray:
    with device_of(values) as (cupy, device):
        out, found = cupy.empty(values.size, ranges.lows.dtype), cupy.zeros(1, np.uint64)
        bounds = cupy.asarray(ranges.lows), cupy.asarray(ranges.highs), np.int32(ranges.lows.size)
        device.run("select_keys", (values.dtype, out.dtype), values, *bounds, out, found)
        return out[: int(found.get()[0])].get()
