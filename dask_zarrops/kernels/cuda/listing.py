"""Results of unknown length: a task's distinct values, and its keys in some ranges.

They grow on the device. When the task ends, one copy brings their lengths and a second their values.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np

from dask_zarrops.kernels.blocks import (
    Block,
    DType,
    Filtered,
    HostArray,
    Receiver,
    accumulator_for,
    bits_of,
    is_narrow,
    namespace,
)
from dask_zarrops.kernels.cuda.counting import add_at
from dask_zarrops.kernels.cuda.launch import device_of
from dask_zarrops.kernels.cuda.residency import (
    accumulating,
    after_copying,
    beside,
    copy_back,
    hold,
    uploaded,
    when_copied,
)
from dask_zarrops.kernels.generic.counting import listed_patterns
from dask_zarrops.kernels.keys import KeyRanges

_TABLE_ROOMS = (1 << 17, 1 << 21, 1 << 24)
"""The distinct values that a hash table holds on each try. The last is above ``max-distinct``'s default."""

_WORD = np.dtype(np.uint64)


class _List:
    """Rows that kernels append to. ``length`` goes on counting once there is no more room."""

    def __init__(self, like: Block, shape: tuple[int, ...], dtype: DType) -> None:
        self.rows = namespace(like).empty(shape, dtype)
        self.length = namespace(like).zeros(1, _WORD)

    @property
    def arguments(self) -> tuple[Block, np.uint64, Block]:
        return self.rows, np.uint64(len(self.rows)), self.length

    def add_pairs(self, firsts: Filtered, seconds: Block) -> None:
        with device_of(firsts) as (_, device):
            device.run("append_pairs", (_WORD,), firsts, seconds, *self.arguments)

    def hand_over(
        self, use: Callable[[HostArray], object], if_full: Callable[[], object] | None = None
    ) -> None:
        """Call ``use`` with the rows that fit; or ``if_full`` instead, if they fill the list."""

        def fetch(length: HostArray) -> None:
            if if_full and length[0] >= len(self.rows):
                if_full()
            else:
                when_copied(use, self.rows[: int(length[0])])

        when_copied(fetch, self.length)


def _list_for(
    receiver: Receiver, like: Block, shape: tuple[int, ...], dtype: DType
) -> AbstractContextManager[_List]:
    make = partial(_List, like, shape, dtype)
    return accumulating(receiver.key, like, make, lambda listed: listed.hand_over(receiver.use))


def select_keys(values: Block, ranges: KeyRanges, room: int, receiver: Receiver) -> None:
    dtype = ranges.lows.dtype
    with device_of(values) as (_, device), _list_for(receiver, values, (room,), dtype) as keys:
        ends = uploaded(ranges.lows, values), uploaded(ranges.highs, values)
        arguments = *ends, np.int32(ranges.lows.size), *keys.arguments
        device.run("select_keys", (values.dtype, dtype), values, *arguments)


def collect_pairs(firsts: Filtered, seconds: Block, room: int, receiver: Receiver) -> None:
    """Give the receiver a row of two uint64 for each element that is kept, up to ``room`` rows."""
    with beside(firsts), _list_for(receiver, firsts, (room, 2), _WORD) as pairs:
        pairs.add_pairs(firsts.astype(_WORD), seconds.astype(_WORD))


def collect(values: Block, receiver: Receiver) -> None:
    distinct(
        values, Receiver(receiver.key, lambda distinct_values, _: receiver.use(distinct_values))
    )


def distinct(values: Block, receiver: Receiver, weights: Block | None = None) -> None:
    if is_narrow(values.dtype):
        _count_patterns(values, receiver, weights)
    elif weights is not None:
        when_copied(receiver.use, values, weights)
    else:
        _count_by_hashing(values, receiver)


def _count_patterns(values: Block, receiver: Receiver, weights: Block | None) -> None:
    """Add 8- or 16-bit values to a table of all bit patterns, and their weights to another."""
    dtype, size = values.dtype, 1 << 8 * values.dtype.itemsize

    def make() -> tuple[HostArray, HostArray]:
        counts = np.zeros(size, np.int64)
        return counts, counts if weights is None else np.zeros(size, accumulator_for(weights.dtype))

    def close(tables: tuple[HostArray, HostArray]) -> None:
        after_copying(lambda: receiver.use(*listed_patterns(*tables, dtype)))

    key = receiver.key, weights is None
    with beside(values), accumulating(key, values, make, close) as (counts, sums):
        slots = bits_of(values).astype(np.uint32)
        add_at(slots, None, counts)
        if weights is not None:
            add_at(slots, weights, sums)


def _count_by_hashing(values: Block, receiver: Receiver) -> None:
    """Count distinct values when the task ends. The blocks are held, since a full table starts again."""
    dtype = values.dtype

    def use(pairs: HostArray) -> None:
        patterns = pairs[:, 0].astype(f"u{dtype.itemsize}")
        receiver.use(patterns.view(dtype), pairs[:, 1].astype(np.int64))

    close = partial(_count_distinct, use=use, rooms=_TABLE_ROOMS)
    with beside(values), accumulating(receiver.key, values, list[Block], close) as parts:
        parts.append(bits_of(values))
        hold(values)


def _count_distinct(
    parts: Sequence[Block], use: Callable[[HostArray], None], rooms: Sequence[int]
) -> None:
    room = min(rooms[0], 1 << (sum(part.size for part in parts) - 1).bit_length())

    def try_again() -> None:
        if len(rooms) > 1:
            return _count_distinct(parts, use, rooms[1:])
        for part in parts:  # A piece at a time, which cannot fill a table.
            for start in range(0, part.size, room):
                _count_distinct([part[start : start + room]], use, rooms)
                copy_back()

    with device_of(parts[0]) as (cupy, device):
        patterns, counts = cupy.zeros((2, 2 * room + 1), _WORD)
        table = patterns, counts, np.uint32(2 * room), cupy.zeros(1, np.uint32)
        for part in parts:
            device.run("count_distinct", (part.dtype,), part, *table)
        pairs = _List(counts, (room + 1, 2), _WORD)
        pairs.add_pairs(Filtered(patterns, counts != 0), counts)
        pairs.hand_over(use, try_again)
