"""The Numba loops that go down the rows of an array in order, with a state for each column.

They take a strip of columns at a time, so that its state stays in the cache. Each inner loop is over
a few rows of one strip, and does not branch on the data, so LLVM vectorises it.

Each row has its ``positions`` along the lines, which never fall, and ``firsts``, the number of its first line.

Rolling windows use van Herk's method. The axis is cut at every multiple of the window's length, so each
window is the *tail* of one stretch and the *head* of the next. The head is a running total. A ring
holds the values of the stretch that is under way, and at its end they become its tails, from the last
one back. So a value costs three merges whatever the length, and nothing is ever subtracted: no error
builds up, and a NaN or a huge value reaches only the windows that hold it.
"""

from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.cpu.cell_loops import better
from dask_zarrops.kernels.cpu.compiling import compiled

_STRIP = 8192
_u = np.uint64


@compiled()
def _merged(one: Any, other: Any, greatest: bool | None) -> Any:
    """Return the greater or the lesser value; or for None, which Numba compiles apart, their sum."""
    if greatest is None:
        return one + other
    return better(other, one, greatest, False)


@compiled(error_model="numpy")
def roll(
    rows: HostArray,
    out: HostArray,
    positions: HostArray,
    firsts: HostArray,
    ring: HostArray,
    heads: HostArray,
    skipna: bool,
    greatest: bool | None,
    identity: Any,
    valid: HostArray | None,
    counts: HostArray | None,
    min_count: int,
    is_mean: bool,
) -> None:
    length = _u(len(ring) - 1)
    for start in range(0, rows.shape[1], _STRIP):
        first, stop = _u(start), _u(min(start + _STRIP, rows.shape[1]))
        for row in range(len(rows)):
            slot, line = positions[row] % length, firsts[row]
            tail = slot + _u(1)
            for i in range(first, stop):
                value = rows[row, i]
                value = identity if skipna & (value != value) else value
                ring[slot, line + i] = value
                heads[line + i] = _merged(heads[line + i], value, greatest)
            if counts is None or valid is None:
                for i in range(first, stop):
                    out[row, i] = _merged(heads[line + i], ring[tail, line + i], greatest)
                if is_mean:
                    for i in range(first, stop):
                        out[row, i] /= out.dtype.type(length)
            else:
                for i in range(first, stop):
                    is_valid = np.uint8((rows[row, i] == rows[row, i]) | (not skipna))
                    counts[line + i] += np.int32(is_valid) - np.int32(valid[slot, line + i])
                    valid[slot, line + i] = is_valid
                for i in range(first, stop):
                    total = out.dtype.type(_merged(heads[line + i], ring[tail, line + i], greatest))
                    total /= out.dtype.type(counts[line + i] if is_mean else 1)
                    out[row, i] = out.dtype.type(np.nan) if counts[line + i] < min_count else total
            if tail == length:
                _make_tails(ring, heads, line + first, line + stop, greatest, identity)


@compiled(inline="always")
def _from_the_end(back: int, length: int) -> Any:
    """Return ``length - back``. The modulo hides from LLVM that rows go backwards, so it uses vectors."""
    return _u((length - back) % length)


@compiled()
def _make_tails(
    ring: HostArray, heads: HostArray, first: Any, stop: Any, greatest: bool | None, identity: Any
) -> None:
    """Turn a finished stretch in the ring into its tails, and start the heads afresh.

    Meanwhile the heads, which may be wider than the ring, hold the running tail.
    """
    for i in range(first, stop):
        heads[i] = identity
    for back in range(2, len(ring)):
        slot = _from_the_end(back, len(ring))
        for i in range(first, stop):
            tail = _merged(heads[i], ring[slot, i], greatest)
            heads[i] = ring[slot, i] = tail
    for i in range(first, stop):
        heads[i] = identity


@compiled(error_model="numpy")
def roll_each(
    rows: HostArray,
    out: HostArray,
    positions: HostArray,
    firsts: HostArray,
    ring: HostArray,
    heads: HostArray,
    skipna: bool,
    greatest: bool | None,
    identity: Any,
    valid: HostArray | None,
    counts: HostArray | None,
    min_count: int,
    is_mean: bool,
) -> None:
    """As ``roll``, down one column at a time with its head in a register, for when there are few."""
    length, empty = _u(len(ring) - 1), heads.dtype.type(identity)
    for i in range(_u(rows.shape[1])):
        slot, head, count = positions[0] % length, heads[i], 0 if counts is None else counts[i]
        for row in range(_u(len(rows))):
            is_valid = (rows[row, i] == rows[row, i]) | (not skipna)
            ring[slot, i] = value = rows[row, i] if is_valid else identity
            head = heads.dtype.type(_merged(head, value, greatest))
            total = out.dtype.type(_merged(head, ring[slot + _u(1), i], greatest))
            out[row, i] = total
            if valid is not None:
                count += np.int32(is_valid) - np.int32(valid[slot, i])
                valid[slot, i] = is_valid
                mean = total / out.dtype.type(count if is_mean else 1)
                out[row, i] = out.dtype.type(np.nan) if count < min_count else mean
            slot += _u(1)
            if slot == length:
                tail, head, slot = empty, empty, _u(0)
                for back in range(length - _u(1)):
                    at = length - _u(1) - back
                    tail = heads.dtype.type(_merged(tail, ring[at, i], greatest))
                    ring[at, i] = tail
        heads[i] = head
        if counts is not None:
            counts[i] = count


@compiled(inline="always", error_model="numpy")
def _pooled(one: Any, other: Any) -> tuple[float, float, float]:
    """Chan's formula for two parts, each a count, a mean and a sum of squared deviations."""
    count, shift = one[0] + other[0], other[1] - one[1]
    share = other[0] / (count if count != 0 else 1.0)
    return count, one[1] + shift * share, one[2] + other[2] + shift * (one[0] * share) * shift


@compiled(error_model="numpy")
def roll_variances(
    rows: HostArray,
    out: HostArray,
    positions: HostArray,
    firsts: HostArray,
    ring: HostArray,
    heads: HostArray,
    skipna: bool,
    min_count: int,
    ddof: float,
) -> None:
    """Do as ``roll`` for variances. The ring and the heads have the three numbers of ``_pooled`` first."""
    length = _u(ring.shape[1] - 1)
    counts, means, squares = ring[0], ring[1], ring[2]
    for start in range(0, rows.shape[1], _STRIP):
        for row in range(len(rows)):
            slot, line = positions[row] % length, firsts[row]
            first, stop = line + _u(start), line + _u(min(start + _STRIP, rows.shape[1]))
            after = slot + _u(1)
            for i in range(first, stop):
                is_valid = (rows[row, i - line] == rows[row, i - line]) | (not skipna)
                value = np.float64(rows[row, i - line]) if is_valid else 0.0
                counts[slot, i], means[slot, i], squares[slot, i] = is_valid, value, value - value
            for i in range(first, stop):
                head = heads[0, i], heads[1, i], heads[2, i]
                lone = counts[slot, i], means[slot, i], squares[slot, i]
                heads[0, i], heads[1, i], heads[2, i] = _pooled(head, lone)
            for i in range(first, stop):
                tail = counts[after, i], means[after, i], squares[after, i]
                count, _, spread = _pooled(tail, (heads[0, i], heads[1, i], heads[2, i]))
                is_known = (count >= min_count) & (count >= ddof)
                out[row, i - line] = spread / (count - ddof) if is_known else np.nan
            if after == length:
                _pool_tails(ring, heads, first, stop)


@compiled(error_model="numpy")
def _pool_tails(ring: HostArray, heads: HostArray, first: Any, stop: Any) -> None:
    counts, means, squares = ring[0], ring[1], ring[2]
    for back in range(3, len(counts)):
        slot = _from_the_end(back, len(counts))
        for i in range(first, stop):
            lone = counts[slot, i], means[slot, i], squares[slot, i]
            tail = counts[slot + _u(1), i], means[slot + _u(1), i], squares[slot + _u(1), i]
            counts[slot, i], means[slot, i], squares[slot, i] = _pooled(tail, lone)
    for i in range(first, stop):
        heads[0, i] = heads[1, i] = heads[2, i] = 0.0


@compiled(error_model="numpy")
def roll_each_variance(
    rows: HostArray,
    out: HostArray,
    positions: HostArray,
    firsts: HostArray,
    ring: HostArray,
    heads: HostArray,
    skipna: bool,
    min_count: int,
    ddof: float,
) -> None:
    """As ``roll_variances``, down one column at a time."""
    length, one = _u(ring.shape[1] - 1), _u(1)
    for i in range(_u(rows.shape[1])):
        slot, head = positions[0] % length, (heads[0, i], heads[1, i], heads[2, i])
        for row in range(_u(len(rows))):
            is_valid = (rows[row, i] == rows[row, i]) | (not skipna)
            value = np.float64(rows[row, i]) if is_valid else 0.0
            lone = np.float64(is_valid), value, value - value
            ring[0, slot, i], ring[1, slot, i], ring[2, slot, i] = lone
            head, slot = _pooled(head, lone), slot + one
            count, _, spread = _pooled((ring[0, slot, i], ring[1, slot, i], ring[2, slot, i]), head)
            is_known = (count >= min_count) & (count >= ddof)
            out[row, i] = spread / (count - ddof) if is_known else np.nan
            if slot == length:
                tail, head, slot = lone, (0.0, 0.0, 0.0), _u(0)
                for back in range(_u(2), length):
                    at = length - back
                    tail = _pooled(tail, (ring[0, at, i], ring[1, at, i], ring[2, at, i]))
                    ring[0, at, i], ring[1, at, i], ring[2, at, i] = tail
        heads[0, i], heads[1, i], heads[2, i] = head


@compiled()
def run_totals(
    rows: HostArray,
    out: HostArray,
    positions: HostArray,
    firsts: HostArray,
    earlier: HostArray,
    recent: HostArray,
    restarts: HostArray,
    is_product: bool,
    skipna: bool,
    identity: Any,
) -> None:
    for start in range(0, rows.shape[1], _STRIP):
        first, stop = _u(start), _u(min(start + _STRIP, rows.shape[1]))
        nth = np.searchsorted(restarts, np.int64(positions[0]))
        for row in range(len(rows)):
            position, line = np.int64(positions[row]), firsts[row]
            while nth < restarts.size and restarts[nth] < position:
                nth += 1
            if nth < restarts.size and restarts[nth] == position:
                for i in range(line + first, line + stop):
                    earlier[i] = earlier[i] * recent[i] if is_product else earlier[i] + recent[i]
                    recent[i] = identity
            for i in range(first, stop):
                value, so_far, before = rows[row, i], recent[line + i], earlier[line + i]
                value = identity if skipna & (value != value) else value
                total = so_far * value if is_product else so_far + value
                recent[line + i] = total
                out[row, i] = before * total if is_product else before + total


@compiled()
def run_each_total(
    lines: HostArray,
    out: HostArray,
    start: int,
    earlier: HostArray,
    recent: HostArray,
    restarts: HostArray,
    is_product: bool,
    skipna: bool,
    identity: Any,
) -> None:
    """As ``run_totals``, with a row for each line, whose totals stay in registers."""
    first_restart = np.searchsorted(restarts, start)
    for line in range(len(lines)):
        before, total, nth = earlier[line], recent[line], first_restart
        for i in range(lines.shape[1]):
            if nth < restarts.size and restarts[nth] == start + i:
                before = out.dtype.type(before * total if is_product else before + total)
                total = identity
                while nth < restarts.size and restarts[nth] == start + i:
                    nth += 1
            value = lines[line, i]
            value = identity if skipna & (value != value) else value
            total = out.dtype.type(total * value if is_product else total + value)
            out[line, i] = before * total if is_product else before + total
        earlier[line], recent[line] = before, total


@compiled()
def fill_forward(
    rows: HostArray,
    out: HostArray,
    positions: HostArray,
    firsts: HostArray,
    latest: HostArray,
    ages: HostArray,
    limit: int,
) -> None:
    for start in range(0, rows.shape[1], _STRIP):
        first, stop = _u(start), _u(min(start + _STRIP, rows.shape[1]))
        for row in range(len(rows)):
            line = firsts[row]
            for i in range(first, stop):
                value, before, age = rows[row, i], latest[line + i], ages[line + i] + 1
                last = value if value == value else before
                age = 0 if value == value else age
                latest[line + i], ages[line + i] = last, age
                out[row, i] = last if age <= limit else value


@compiled()
def first_extremes(stacks: HostArray, greatest: bool, best: HostArray, places: HostArray) -> None:
    """Find the extremes along the middle axis. ``best`` starts as each stack's first row.

    A place only ever rises, so it is a maximum too, and needs no masked store: see ``better``.
    """
    for stack in range(len(stacks)):
        for start in range(0, stacks.shape[2], 4 * _STRIP):
            first, stop = _u(start), _u(min(start + 4 * _STRIP, stacks.shape[2]))
            for row in range(1, stacks.shape[1]):
                for i in range(first, stop):
                    value, before, place = stacks[stack, row, i], best[stack, i], places[stack, i]
                    is_ahead = value > before if greatest else value < before
                    takes = is_ahead | ((value != value) & (before == before))
                    best[stack, i] = better(value, before, greatest, False)
                    places[stack, i] = max(place, np.uint32(row if takes else 0))
