"""Counting and binning flat CuPy blocks, which may be ``Filtered``.

Each runs on the block's own device, and adds to results that stay there until the task ends.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import (
    Block,
    DType,
    Filtered,
    HostArray,
    arrays_in,
    bits_of,
    is_narrow,
)
from dask_zarrops.kernels.cuda.launch import NULL, device_of
from dask_zarrops.kernels.cuda.residency import beside, copy_back, total_for, uploaded, when_copied
from dask_zarrops.kernels.cuts import Cuts
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges, from_keys

_NO_EXTREMES = np.array([2**64 - 1, 0, 0], np.uint64)


class ValueTable:
    def __init__(self, itemsize: int, class_ends: HostArray | None = None) -> None:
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
    if weights is not None:
        weights = arrays_in(weights)[0]  # The slots say which are kept.
    if sums.dtype.kind == "c" and weights is not None:
        add_at(slots, weights.real, sums.real)
        add_at(slots, weights.imag, sums.imag)
        return
    with beside(slots), total_for(sums, slots) as totals:
        add_on_device(slots, weights, totals)


def add_on_device(slots: Block, weights: Block | None, totals: Block) -> None:
    assert totals.dtype.itemsize == 8
    with device_of(slots) as (_, device):
        window = min(totals.size, device.shared_bytes // 8)
        word = np.dtype("f8" if totals.dtype.kind == "f" else "u8")
        wide_weights = NULL if weights is None else widened(weights, totals.dtype)
        device.run(
            "add_at",
            (word,),
            slots,
            wide_weights,
            np.int32(window),
            totals,
            shared_bytes=8 * window,
        )


def widened(values: Block, dtype: DType) -> Block:
    """Flat values in a 64-bit dtype, contiguous, and with the subnormals that CuPy's cast would lose."""
    with device_of(values) as (cupy, device):
        if values.dtype != np.float32 or dtype != np.float64:
            return cupy.ascontiguousarray(values, dtype=dtype)
        out = cupy.empty(values.size, dtype)
        device.run("widen_all", (values.dtype,), cupy.ascontiguousarray(values), out)
        return out


def with_extremes(
    values: Block, use: Callable[[HostArray, bool], object], finite: bool = False
) -> None:
    dtype = values.dtype
    if is_narrow(dtype):
        wide = values.astype(np.float32)
        return with_extremes(wide, lambda ends, has_nan: use(ends.astype(dtype), has_nan), finite)
    if finite and dtype.kind == "f":
        # To see whether there are infinities would mean waiting, so it always looks a second time.
        with_extremes(values, lambda ends, has_nan: use(ends[:0], has_nan))
        numbers, *keep = arrays_in(values)
        numbers = np.where(np.isinf(numbers), dtype.type(np.nan), numbers)
        numbers = Filtered(numbers, *keep) if keep else numbers
        return with_extremes(numbers, lambda ends, _: use(ends, False))

    def converted(words: HostArray) -> None:
        least, greatest, has_nan = words.tolist()
        use(from_keys([least, greatest] if least <= greatest else [], dtype), bool(has_nan))

    with device_of(values) as (_, device):
        out = uploaded(_NO_EXTREMES, values).copy()
        device.run("extremes", (dtype,), values, out, shared_bytes=8 * device.threads)
        when_copied(converted, out)


def compress(values: Block, keep: Block) -> Filtered:
    return Filtered(values, keep)


def all_equal(bits: Block, word: Any) -> bool:
    """Whether every element is ``word``. The threads stop soon after any of them finds another."""
    with device_of(bits) as (cupy, device):
        differs = cupy.zeros(1, np.uint32)
        device.run("find_other", (bits.dtype,), bits, word, differs)
        return not differs.get()[0]


def count_keys(values: Block, ranges: KeyRanges, state: KeyCounts) -> None:
    with (
        device_of(values) as (_, device),
        total_for(state.counts, values) as totals,
        total_for(state.least, values, np.minimum) as least,
        total_for(state.greatest, values, np.maximum) as greatest,
    ):
        tables = ranges.lows, ranges.highs, ranges.shifts, ranges.offsets
        arguments = *(uploaded(table, values) for table in tables), np.int32(ranges.lows.size)
        types = values.dtype, ranges.lows.dtype
        device.accumulate("count_keys", types, values, totals, *arguments, least, greatest)
