"""The Numba loops. They release the GIL, compile on first use and are cached on disk.

Indices are unsigned where it matters: Numba tests a signed index for wrap-around on every use.
"""

from collections import defaultdict
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any

import numba
import numpy as np
from numba.core import entrypoints, event

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.metrics import note_loading

LANE_PAD = 24
"""Counters between two lanes' tables, so that one value's counters fall in different cache sets."""

_TILE = 1024
_u = np.uint64


class _CompileTimer(event.Listener):
    """Numba holds this lock, re-entrantly, while it compiles a loop or loads one from disk."""

    def __init__(self) -> None:
        self._starts: defaultdict[int, list[float]] = defaultdict(list)

    def on_start(self, _: Any) -> None:
        self._starts[get_ident()].append(perf_counter())

    def on_end(self, _: Any) -> None:
        starts = self._starts[get_ident()]
        if starts and (started := starts.pop()) and not starts:
            note_loading(perf_counter() - started)


event.register("numba:compiler_lock", _CompileTimer())
entrypoints.init_all()  # Numba would do it in the first call, where it would look like kernel time.


def _compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(nogil=True, cache=True, **options)(function)
        except RuntimeError:  # No folder is writable, so compile in each process.
            return numba.njit(nogil=True, **options)(function)

    return decorate


@_compiled()
def count_words16(words: HostArray, lanes: HostArray) -> None:
    """Count four values a load, each in its own lane, so that equal values do not wait in turn."""
    a, b, c, d = lanes[0], lanes[1], lanes[2], lanes[3]
    one, low = np.uint32(1), _u(0xFFFF)
    for i in range(words.size):
        word = words[i]
        a[word & low] += one
        b[(word >> _u(16)) & low] += one
        c[(word >> _u(32)) & low] += one
        d[word >> _u(48)] += one


@_compiled()
def count_words8(words: HostArray, lanes: HostArray) -> None:
    one, low = np.uint32(1), _u(0xFF)
    for i in range(words.size):
        word = words[i]
        for lane in range(8):
            lanes[lane, (word >> _u(8 * lane)) & low] += one


@_compiled()
def _locate(
    tile: HostArray, cuts: HostArray, ruler: HostArray, top: Any, nearest: HostArray
) -> None:
    """Find for each value a cut ``k`` such that its slot is ``k + (value >= cuts[k])``.

    With a ruler this is the nearest cut, from a branch-free loop that LLVM vectorises. The one
    comparison that follows is exact, and costs the same for values that sit on an edge.
    """
    if ruler.size:
        origin, scale = ruler[0], ruler[1]
        zero, half = np.float32(0), np.float32(0.5)
        for i in range(tile.size):
            position = (tile[i] - origin) * scale + half
            position = position if position > zero else zero
            nearest[i] = np.int32(position if position < top else top)
        return
    # Bisect the whole tile a level at a time: the loads overlap and nothing is mispredicted.
    nearest[: tile.size] = 0
    width = cuts.size
    while width > 1:
        step = np.uint32(width // 2)
        for i in range(tile.size):
            nearest[i] += step * np.uint32(tile[i] >= cuts[_u(nearest[i] + step)])
        width -= width // 2


@_compiled()
def count_slots(
    values: HostArray, cuts: HostArray, ruler: HostArray, top: Any, table: HostArray, stride: int
) -> None:
    """Count slots in four lanes of ``table`` that lie ``stride`` apart."""
    nearest = np.empty(_TILE, np.uint32)
    for start in range(0, values.size, _TILE):
        tile = values[start : start + _TILE]
        _locate(tile, cuts, ruler, top, nearest)
        for quad in range(tile.size // 4):
            for lane in range(4):
                i = _u(4 * quad + lane)
                k = _u(nearest[i])
                table[_u(lane * stride) + k + _u(tile[i] >= cuts[k])] += 1
        for j in range(tile.size // 4 * 4, tile.size):
            table[nearest[j] + (tile[j] >= cuts[nearest[j]])] += 1


@_compiled()
def find_slots(
    values: HostArray, cuts: HostArray, ruler: HostArray, top: Any, slots: HostArray
) -> None:
    for start in range(0, values.size, _TILE):
        tile, found = values[start : start + _TILE], slots[start : start + _TILE]
        _locate(tile, cuts, ruler, top, found)
        for i in range(tile.size):
            found[i] += tile[i] >= cuts[found[i]]


@_compiled()
def add_at(slots: HostArray, weights: HostArray, sums: HostArray) -> None:
    for i in range(slots.size):
        sums[slots[i]] += weights[i]


@_compiled(fastmath={"reassoc"})
def count_and_sum(values: HostArray) -> tuple[int, float]:
    count, total = 0, 0.0
    for i in range(values.size):
        value = np.float64(values[i])
        count += value == value
        total += value if value == value else 0.0
    return count, total


@_compiled(fastmath={"reassoc"})
def squared_deviations(values: HostArray, mean: float) -> float:
    total = 0.0
    for i in range(values.size):
        value = np.float64(values[i])
        total += (value - mean) * (value - mean) if value == value else 0.0
    return total


@_compiled()
def compress(values: HostArray, keep: HostArray, out: HostArray) -> int:
    """Store every value and advance only past kept ones, which leaves no branch to mispredict."""
    kept = _u(0)
    for i in range(values.size):
        out[kept] = values[i]
        kept += _u(keep[i] != 0)
    return int(kept)


@_compiled()
def _probe(keys: HostArray, counts: HostArray, key: Any) -> Any:
    """The key's place in an open-addressed table, where a count of 0 marks a free place."""
    last = _u(keys.size - 1)
    mixed = (_u(key) ^ (_u(key) >> _u(32))) * _u(0x9E3779B97F4A7C15)
    place = (mixed >> _u(32)) & last
    while counts[place] != 0 and keys[place] != key:
        place = (place + _u(1)) & last
    return place


@_compiled()
def _insert_runs(bits: HostArray, start: int, keys: HostArray, counts: HostArray, room: int) -> int:
    """Add runs of equal values until ``room`` new keys are in; give the first value not added."""
    i, size = _u(start), _u(bits.size)
    while i < size and room:
        key, first = bits[i], i
        i += _u(1)
        while i < size and bits[i] == key:
            i += _u(1)
        place = _probe(keys, counts, key)
        room -= counts[place] == 0
        keys[place] = key
        counts[place] += np.int64(i - first)
    return int(np.int64(i))


@_compiled()
def hash_count(bits: HostArray, most: int) -> tuple[HostArray, HostArray, int]:
    """A table of keys and counts, and how many values it covers: all, unless it outgrew ``most``."""
    keys, counts = np.zeros(2048, bits.dtype), np.zeros(2048, np.int64)
    done = _insert_runs(bits, 0, keys, counts, keys.size // 4)
    while done < bits.size and keys.size < 4 * most:
        old_keys, old_counts = keys, counts
        keys, counts = np.zeros(4 * keys.size, bits.dtype), np.zeros(4 * keys.size, np.int64)
        for i in range(old_keys.size):
            if old_counts[i]:
                place = _probe(keys, counts, old_keys[i])
                keys[place], counts[place] = old_keys[i], old_counts[i]
        done = _insert_runs(bits, done, keys, counts, (keys.size - old_keys.size) // 4)
    return keys, counts, done


@_compiled()
def _keys_of(tile: HostArray, always: Any, if_negative: Any, keys: HostArray) -> None:
    top = _u(8 * tile.itemsize - 1)
    for i in range(tile.size):
        keys[i] = tile[i] ^ always ^ (if_negative if tile[i] >> top else _u(0))


@_compiled()
def _candidates(keys: HostArray, prefixes: HostArray) -> int:
    """Move to the front the keys whose top 16 bits some range shares; give their number."""
    shift, kept = _u(8 * keys.itemsize - 16), _u(0)
    for i in range(keys.size):
        key = keys[i]
        keys[kept] = key
        kept += _u(prefixes[_u(key) >> shift])
    return int(np.int64(kept))


@_compiled()
def _range_of(key: Any, lows: HostArray) -> Any:
    """The last range that starts at or below the key, or the first range."""
    found, width = _u(0), _u(lows.size)
    while width > _u(1):
        step = width >> _u(1)
        found += step * _u(key >= lows[found + step])
        width -= step
    return found


@_compiled()
def count_keys(
    bits: HostArray,
    masks: tuple[Any, Any],
    ranges: tuple[HostArray, HostArray, HostArray, HostArray],
    prefixes: HostArray,
    out: tuple[HostArray, HostArray, HostArray],
) -> None:
    lows, highs, shifts, offsets = ranges
    counts, least, greatest = out
    keys = np.empty(_TILE, bits.dtype)
    for start in range(0, bits.size, _TILE):
        tile = bits[start : start + _TILE]
        _keys_of(tile, masks[0], masks[1], keys)
        if lows.size == 1:
            smallest = largest = keys[0]
            for i in range(tile.size):
                smallest, largest = min(smallest, keys[i]), max(largest, keys[i])
            low, shift = _u(lows[0]), _u(shifts[0])
            if smallest >= lows[0] and largest <= highs[0]:  # Nothing to test for each key.
                least[0], greatest[0] = min(least[0], smallest), max(greatest[0], largest)
                for i in range(tile.size):
                    counts[(_u(keys[i]) - low) >> shift] += 1
                continue
        for i in range(_candidates(keys[: tile.size], prefixes)):
            key = keys[i]
            r = _range_of(key, lows)
            if lows[r] <= key <= highs[r]:
                counts[_u(offsets[r]) + (_u(key - lows[r]) >> _u(shifts[r]))] += 1
                least[r], greatest[r] = min(least[r], key), max(greatest[r], key)


@_compiled()
def select_keys(
    bits: HostArray,
    masks: tuple[Any, Any],
    lows: HostArray,
    highs: HostArray,
    prefixes: HostArray,
    out: HostArray,
) -> int:
    keys, found = np.empty(_TILE, bits.dtype), 0
    for start in range(0, bits.size, _TILE):
        tile = bits[start : start + _TILE]
        _keys_of(tile, masks[0], masks[1], keys)
        for i in range(_candidates(keys[: tile.size], prefixes)):
            r = _range_of(keys[i], lows)
            if lows[r] <= keys[i] <= highs[r]:
                out[found] = keys[i]
                found += 1
    return found
