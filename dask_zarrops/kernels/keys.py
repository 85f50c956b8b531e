"""Keys: unsigned integers that sort as the values do, and ranges of them to count in.

A signed integer's key is its bits with the sign flipped. A float's is the same, with all other
bits flipped too when it is negative. NaNs land outside the keys of the two infinities.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, bits_of

PREFIX_BITS = 16


def key_masks(dtype: DType) -> tuple[Any, Any]:
    """The bits to flip in every value, and those to flip as well when its top bit is set."""
    unsigned = np.dtype(f"u{dtype.itemsize}").type
    sign = 1 << (8 * dtype.itemsize - 1)
    always = sign if dtype.kind in "if" else 0
    if_negative = sign - 1 if dtype.kind == "f" else 0
    return unsigned(always), unsigned(if_negative)


def to_keys(values: HostArray) -> HostArray:
    always, if_negative = key_masks(values.dtype)
    bits = bits_of(values)
    return bits ^ always ^ (bits >> (8 * values.itemsize - 1)) * if_negative


def from_keys(keys: Any, dtype: DType) -> HostArray:
    always, if_negative = key_masks(dtype)
    bits = np.array(keys, f"u{dtype.itemsize}", ndmin=1) ^ always
    return (bits ^ (bits >> (8 * dtype.itemsize - 1)) * if_negative).view(dtype)


def key_limits(dtype: DType) -> tuple[int, int]:
    """The lowest and highest key of a value that is not NaN."""
    if dtype.kind == "f":
        low, high = to_keys(np.array([-np.inf, np.inf], dtype))
        return int(low), int(high)
    return 0, (1 << 8 * dtype.itemsize) - 1


@dataclass(frozen=True, eq=False)
class KeyRanges:
    """Sorted, disjoint, inclusive ranges of keys, each cut into at most ``2**bits`` buckets."""

    lows: HostArray
    highs: HostArray
    bits: int

    @cached_property
    def shifts(self) -> HostArray:
        """A key's bucket within its range is ``(key - low) >> shift``."""
        widths = (int(width).bit_length() for width in self.highs - self.lows)
        return np.array([max(0, width - self.bits) for width in widths], self.lows.dtype)

    @cached_property
    def offsets(self) -> HostArray:
        """Where each range's buckets start, then their total."""
        sizes = ((self.highs - self.lows) >> self.shifts).astype(np.int64) + 1
        return np.concatenate([[0], np.cumsum(sizes)])

    @cached_property
    def prefixes(self) -> HostArray:
        """For each value of a key's top 16 bits, whether a range holds such a key."""
        shift = 8 * self.lows.itemsize - PREFIX_BITS
        is_held = np.zeros(1 << PREFIX_BITS, np.uint8)
        for low, high in zip(self.lows >> shift, self.highs >> shift):
            is_held[int(low) : int(high) + 1] = 1
        return is_held

    @cached_property
    def directory(self) -> tuple[np.uint64, HostArray]:
        """A shift, and for each ``(key - lows[0]) >> shift`` the first range that it may lie in."""
        width = int(self.highs[-1] - self.lows[0])
        shift = max(0, width.bit_length() - (PREFIX_BITS if self.lows.size > 1 else 0))
        cuts = self.lows[0] + (np.arange((width >> shift) + 1, dtype=np.uint64) << np.uint64(shift))
        firsts = np.append(self.lows.searchsorted(cuts, "right"), self.lows.size) - 1
        return np.uint64(min(shift, 63)), np.append(firsts, firsts[-1]).astype(np.uint32)


class KeySpans(NamedTuple):
    """Disjoint, inclusive ranges of keys for each of many cells, sorted by cell and key."""

    firsts: HostArray
    """Each cell's first span, and then their number."""
    lows: HostArray
    highs: HostArray
    shifts: HostArray | None = None
    """If they are cut into buckets, a key's is ``(key - low) >> shift``."""


@dataclass
class KeyCounts:
    """Keys counted in each bucket of some ranges, and the extreme keys met in each range."""

    counts: HostArray
    least: HostArray
    greatest: HostArray

    @classmethod
    def empty(cls, ranges: KeyRanges) -> "KeyCounts":
        return cls(np.zeros(ranges.offsets[-1], np.int64), ranges.highs.copy(), ranges.lows.copy())
