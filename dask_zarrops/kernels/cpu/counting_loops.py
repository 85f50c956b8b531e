"""The Numba loops that count, bin and select flat values.

Indices are unsigned where it matters: Numba tests a signed index for wrap-around on every use.
"""

from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.cpu.compiling import compiled

LANE_PAD = 24
"""Counters between two lanes' tables, so that one value's counters fall in different cache sets."""

_TILE = 1024
_GROUP, _PATIENCE, _MAX_MISSES = 128, 8, 512
_u = np.uint64


@compiled()
def count_values(bits: HostArray, lanes: HostArray, class_ends: HostArray) -> None:
    """Count 8- or 16-bit values into the lanes, which are several tables to be added up later.

    If the least and the greatest of a group of values are in one class then all are, and they are
    counted at once as the least. If the two are in neighbouring classes, values up to the border are
    counted as the least, and the rest as the greatest. After many misses in a row it tries less
    and less often, so fine bins or noise cost nothing more.
    """
    groups, width = bits.size // _GROUP, _GROUP * bits.itemsize // 8
    words = bits[: groups * _GROUP].view(np.uint64)
    group = misses = 0
    while group < groups:
        start = _u(group * _GROUP)
        least = greatest = bits[start]
        for i in range(_GROUP):
            least, greatest = min(least, bits[start + _u(i)]), max(greatest, bits[start + _u(i)])
        border = class_ends[least]
        if greatest <= border:
            lanes[0, least] += np.uint32(_GROUP)
            group, misses = group + 1, 0
        elif greatest <= class_ends[_u(border) + _u(1)]:
            above = np.uint8(0)  # Bytes fill a vector best, and a group is under 256.
            for i in range(_GROUP):
                above = np.uint8(above + np.uint8(bits[start + _u(i)] > border))
            lanes[0, least] += np.uint32(_GROUP - above)
            lanes[0, greatest] += np.uint32(above)
            group, misses = group + 1, 0
        else:
            stop = min(groups, group + 1 + misses // _PATIENCE)
            _count_words(words, group * width, stop * width, lanes, bits.itemsize)
            group, misses = stop, min(misses + 1, _MAX_MISSES)
    for i in range(groups * _GROUP, bits.size):
        lanes[0, bits[i]] += np.uint32(1)


@compiled(inline="always")
def _count_words(words: HostArray, start: int, stop: int, lanes: HostArray, itemsize: int) -> None:
    """Several values a load, each in its own lane, so that equal values do not wait in turn."""
    one = np.uint32(1)
    if itemsize == 1:
        for i in range(start, stop):
            word = words[_u(i)]
            for lane in range(8):
                lanes[lane, (word >> _u(8 * lane)) & _u(0xFF)] += one
    else:
        for i in range(start, stop):
            word = words[_u(i)]
            for lane in range(4):
                lanes[lane, (word >> _u(16 * lane)) & _u(0xFFFF)] += one


@compiled()
def drain(lanes: HostArray, totals: HostArray) -> None:
    for lane in range(lanes.shape[0]):
        counters = lanes[lane]
        for i in range(totals.size):
            totals[i] += counters[i]
            counters[i] = 0


@compiled(inline="always")
def _nearest_cut(value: Any, origin: Any, scale: Any, top: Any) -> Any:
    position = (value - origin) * scale + np.float32(0.5)
    position = position if position > np.float32(0) else np.float32(0)  # NaN as well.
    return np.int32(position if position < top else top)


@compiled()
def _slots_of(tile: HostArray, described: tuple[Any, ...], slots: HostArray) -> None:
    """A value's slot is ``k + (value >= cuts[k])`` for a neighbouring cut ``k``.

    Arithmetic only has to find ``k``, and may be half a bin out. The comparison is exact, and costs
    the same for a value that sits on an edge. No loop here has a branch that depends on the data.
    """
    cuts, offset_and_scale, top, linspace, edges = described
    if linspace.size:
        # The edge is computed again as linspace did, in place of a load, so that LLVM vectorises.
        origin, scale, start, step = (
            offset_and_scale[0],
            offset_and_scale[1],
            linspace[0],
            linspace[1],
        )
        first, beyond, bins = cuts[0], cuts[-1], np.int32(cuts.size - 1)
        for i in range(tile.size):
            value = tile[i]
            k = _nearest_cut(value, origin, scale, top)
            edge = edges.dtype.type(linspace.dtype.type(k) * step + start)
            slot = np.int32(k + np.int32(edges.dtype.type(value) >= edge))
            slot = min(max(slot, np.int32(1)), bins)
            slots[i] = np.int32(slot + np.int32(value >= beyond)) if value >= first else np.int32(0)
        return
    if offset_and_scale.size:
        origin, scale = offset_and_scale[0], offset_and_scale[1]
        for i in range(tile.size):
            slots[i] = _nearest_cut(tile[i], origin, scale, top)
    else:  # Bisect the whole tile a level at a time, so that the loads overlap.
        slots[: tile.size] = 0
        width = cuts.size
        while width > 1:
            half = np.uint32(width // 2)
            for i in range(tile.size):
                slots[i] += half * np.uint32(tile[i] >= cuts[_u(slots[i] + half)])
            width -= width // 2
    for i in range(tile.size):
        slots[i] += np.uint32(tile[i] >= cuts[slots[i]])


@compiled()
def count_slots(
    values: HostArray, described: tuple[Any, ...], table: HostArray, stride: int
) -> None:
    """Count slots in four lanes of ``table`` that lie ``stride`` apart."""
    slots = np.empty(_TILE, np.uint32)
    pairs, low = slots.view(np.uint64), _u(0xFFFFFFFF)
    a, b, c, d = table, table[stride:], table[2 * stride :], table[3 * stride :]
    for start in range(0, values.size, _TILE):
        tile = values[start : start + _TILE]
        _slots_of(tile, described, slots)
        for quad in range(tile.size // 4):
            one, two = pairs[2 * quad], pairs[2 * quad + 1]
            a[one & low] += 1
            b[one >> _u(32)] += 1
            c[two & low] += 1
            d[two >> _u(32)] += 1
        for i in range(tile.size // 4 * 4, tile.size):
            table[slots[i]] += 1


@compiled()
def find_slots(values: HostArray, described: tuple[Any, ...], slots: HostArray) -> None:
    for start in range(0, values.size, _TILE):
        _slots_of(values[start : start + _TILE], described, slots[start : start + _TILE])


@compiled()
def add_at(slots: HostArray, weights: HostArray, sums: HostArray) -> None:
    for i in range(slots.size):
        sums[slots[i]] += weights[i]


@compiled()
def look_up(table: HostArray, values: HostArray, out: HostArray) -> None:
    for i in range(values.size):
        out[i] = table[values[i]]


@compiled()
def compress(values: HostArray, keep: HostArray, out: HostArray) -> int:
    """Store every value and advance only past kept ones, which leaves no branch to mispredict."""
    kept = _u(0)
    for i in range(values.size):
        out[kept] = values[i]
        kept += _u(keep[i] != 0)
    return int(kept)


@compiled()
def _probe(keys: HostArray, counts: HostArray, key: Any) -> Any:
    """The key's place in an open-addressed table, where a count of 0 marks a free place."""
    last = _u(keys.size - 1)
    mixed = (_u(key) ^ (_u(key) >> _u(32))) * _u(0x9E3779B97F4A7C15)
    place = (mixed >> _u(32)) & last
    while counts[place] != 0 and keys[place] != key:
        place = (place + _u(1)) & last
    return place


@compiled()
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


@compiled()
def hash_count(bits: HostArray, max_keys: int) -> tuple[HostArray, HostArray, int]:
    """A table of keys and counts, and how many values it covers. It stops near ``max_keys``."""
    keys, counts = np.zeros(2048, bits.dtype), np.zeros(2048, np.int64)
    done = _insert_runs(bits, 0, keys, counts, keys.size // 4)
    while done < bits.size and keys.size < 4 * max_keys:
        if keys.size >= 8192 and 16 * done < 5 * keys.size:  # Hardly any value has come twice.
            break
        old_keys, old_counts = keys, counts
        keys, counts = np.zeros(4 * keys.size, bits.dtype), np.zeros(4 * keys.size, np.int64)
        for i in range(old_keys.size):
            if old_counts[i]:
                place = _probe(keys, counts, old_keys[i])
                keys[place], counts[place] = old_keys[i], old_counts[i]
        done = _insert_runs(bits, done, keys, counts, (keys.size - old_keys.size) // 4)
    return keys, counts, done


@compiled()
def _keys_of(tile: HostArray, always: Any, if_negative: Any, keys: HostArray) -> None:
    top = _u(8 * tile.itemsize - 1)
    for i in range(tile.size):
        keys[i] = tile[i] ^ always ^ (if_negative if tile[i] >> top else _u(0))


@compiled()
def _candidates(keys: HostArray, prefixes: HostArray) -> int:
    """Move to the front the keys whose top 16 bits some range shares; give their number."""
    shift, kept = _u(8 * keys.itemsize - 16), _u(0)
    for i in range(keys.size):
        key = keys[i]
        keys[kept] = key
        kept += _u(prefixes[_u(key) >> shift])
    return int(np.int64(kept))


@compiled()
def _range_of(key: Any, lows: HostArray, shift: Any, firsts: HostArray) -> Any:
    """The last range that starts at or below the key, or the first range."""
    at = min((_u(max(key, lows[0])) - _u(lows[0])) >> shift, _u(firsts.size - 2))
    number, width = _u(firsts[at]), _u(firsts[at + _u(1)] - firsts[at] + 1)
    while width > _u(1):
        step = width >> _u(1)
        number += step * _u(key >= lows[number + step])
        width -= step
    return number


@compiled()
def count_keys(
    bits: HostArray,
    masks: tuple[Any, Any],
    ranges: tuple[HostArray, HostArray, HostArray, HostArray],
    prefixes: HostArray,
    shift_to_first: Any,
    firsts: HostArray,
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
            r = _range_of(key, lows, shift_to_first, firsts)
            if lows[r] <= key <= highs[r]:
                counts[_u(offsets[r]) + (_u(key - lows[r]) >> _u(shifts[r]))] += 1
                least[r], greatest[r] = min(least[r], key), max(greatest[r], key)


@compiled()
def select_keys(
    bits: HostArray,
    masks: tuple[Any, Any],
    lows: HostArray,
    highs: HostArray,
    prefixes: HostArray,
    shift_to_first: Any,
    firsts: HostArray,
    out: HostArray,
) -> int:
    keys, count = np.empty(_TILE, bits.dtype), 0
    for start in range(0, bits.size, _TILE):
        tile = bits[start : start + _TILE]
        _keys_of(tile, masks[0], masks[1], keys)
        for i in range(_candidates(keys[: tile.size], prefixes)):
            r = _range_of(keys[i], lows, shift_to_first, firsts)
            if lows[r] <= keys[i] <= highs[r]:
                out[count] = keys[i]
                count += 1
    return count
