"""The Numba loops that reduce rows of values into cells.

A ``rows`` loop reduces each row into one cell, in registers. A ``columns`` loop adds each row to a
run of cells, a strip at a time, so that the strip stays in the first-level cache. Nothing branches
on the data, so LLVM vectorises both. Numba removes the code for an argument that is None.
"""

from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.cpu.compiling import compiled

_STRIP = 1024
_u = np.uint64

NO_CELL = _u(2**64 - 1)
"""The offset of a row that is to be left out."""


@compiled(fastmath={"reassoc"})
def sum_rows(
    values: HostArray,
    where: HostArray | None,
    weights: HostArray | None,
    offsets: HostArray,
    totals: HostArray | None,
    counts: HostArray | None,
    zero: Any,
    skipna: bool,
) -> None:
    for row in range(values.shape[0]):
        if offsets[row] == NO_CELL:
            continue
        total = count = zero
        if weights is not None:
            turn = _u(row % weights.shape[0])
        for i in range(values.shape[1]):
            value, weight = type(zero)(values[row, i]), type(zero)(1)
            valid = (values[row, i] == values[row, i]) | (not skipna)
            if where is not None:
                valid &= where[row, i] != 0
            if weights is not None:
                weight = weights[turn, i]
            total += value * weight if valid else zero
            count += weight if valid else zero
        if totals is not None:
            totals[offsets[row]] += total
        if counts is not None:
            counts[offsets[row]] += count


@compiled()
def sum_columns(
    values: HostArray,
    where: HostArray | None,
    weights: HostArray | None,
    offsets: HostArray,
    totals: HostArray | None,
    counts: HostArray | None,
    zero: Any,
    skipna: bool,
) -> None:
    for start in range(0, values.shape[1], _STRIP):
        for row in range(values.shape[0]):
            offset = offsets[row]
            if weights is not None:
                turn = _u(row % weights.shape[0])
            for step in range(min(_STRIP, values.shape[1] - start) * (offset != NO_CELL)):
                i = _u(start + step)
                value, weight = type(zero)(values[row, i]), type(zero)(1)
                valid = (values[row, i] == values[row, i]) | (not skipna)
                if where is not None:
                    valid &= where[row, i] != 0
                if weights is not None:
                    weight = weights[turn, i]
                if totals is not None:
                    totals[offset + i] += value * weight if valid else zero
                if counts is not None and weights is None:
                    counts[offset + i] += counts.dtype.type(valid)
                elif counts is not None:
                    counts[offset + i] += weight if valid else zero


@compiled(fastmath={"reassoc"})
def strip_sums(
    values: HostArray,
    where: HostArray | None,
    weights: HostArray | None,
    place: tuple[int, int, int],
    skipna: bool,
    zero: float,
) -> tuple[float, float]:
    """The weight and the weighted sum of a strip, given as its row, start and length.

    ``zero`` is an argument because with a literal, LLVM would move the choice outside the sum, and
    then not vectorise it.
    """
    row, start, length = place
    count = total = 0.0
    if weights is not None:
        turn = _u(row % weights.shape[0])
    for step in range(length):
        i = _u(start + step)
        value, weight = np.float64(values[_u(row), i]), np.float64(1)
        valid = (value == value) | (not skipna)
        if where is not None:
            valid &= where[_u(row), i] != 0
        if weights is not None:
            weight = weights[turn, i]
        count += weight if valid else zero
        total += value * weight if valid else zero
    return count, total


@compiled(fastmath={"reassoc"})
def strip_squares(
    values: HostArray,
    where: HostArray | None,
    weights: HostArray | None,
    place: tuple[int, int, int],
    skipna: bool,
    mean: float,
) -> float:
    row, start, length = place
    total = 0.0
    if weights is not None:
        turn = _u(row % weights.shape[0])
    for step in range(length):
        i = _u(start + step)
        value, weight = np.float64(values[_u(row), i]), np.float64(1)
        valid = (value == value) | (not skipna)
        if where is not None:
            valid &= where[_u(row), i] != 0
        if weights is not None:
            weight = weights[turn, i]
        shift = (value if valid else mean) - mean
        total += shift * shift * (weight if valid else 0.0)
    return total


@compiled(error_model="numpy")
def spread_rows(
    values: HostArray,
    where: HostArray | None,
    weights: HostArray | None,
    offsets: HostArray,
    counts: HostArray,
    means: HostArray,
    squares: HostArray,
    skipna: bool,
    zero: float,
) -> None:
    """Two passes over each strip while it is in cache, and then Chan's formula.

    Its products must stay in order: the square of a huge first shift overflows, though it has no weight.
    """
    for row in range(values.shape[0]):
        cell = offsets[row]
        for start in range(0, values.shape[1] * (cell != NO_CELL), 4 * _STRIP):
            place = row, start, min(4 * _STRIP, values.shape[1] - start)
            count, total = strip_sums(values, where, weights, place, skipna, zero)
            mean = total / count if count != 0 else total
            spread = strip_squares(values, where, weights, place, skipna, mean)
            share = count / (counts[cell] + count) if count != 0 else 0.0
            shift = mean - means[cell]
            squares[cell] += spread + shift * (counts[cell] * share) * shift
            means[cell] += shift * share
            counts[cell] += count


@compiled(error_model="numpy")
def spread_columns(
    values: HostArray,
    where: HostArray | None,
    weights: HostArray | None,
    offsets: HostArray,
    counts: HostArray,
    means: HostArray,
    squares: HostArray,
    skipna: bool,
) -> None:
    """Welford's update. A value that does not count is the mean, with no weight."""
    for start in range(0, values.shape[1], _STRIP):
        for row in range(values.shape[0]):
            offset = offsets[row]
            if weights is not None:
                turn = _u(row % weights.shape[0])
            for step in range(min(_STRIP, values.shape[1] - start) * (offset != NO_CELL)):
                i = _u(start + step)
                value, weight = np.float64(values[row, i]), np.float64(1)
                valid = (value == value) | (not skipna)
                if where is not None:
                    valid &= where[row, i] != 0
                if weights is not None:
                    weight = weights[turn, i]
                before, mean = counts[offset + i], means[offset + i]
                weight, shift = weight if valid else np.float64(0), value - mean if valid else 0.0
                count = before + weight
                move = shift * (weight / (count if count != 0 else 1.0))
                counts[offset + i], means[offset + i] = count, mean + move
                squares[offset + i] += before * move * shift


@compiled(inline="always")
def better(value: Any, best: Any, greatest: bool, skipna: bool) -> Any:
    """Return the greater or the lesser of two values.

    NaN is dealt with first, so that the last step is a plain maximum or minimum. If that step
    chose between a value and the cell as it was, LLVM would store under a mask, which on some
    processors takes four times as long as all the rest.
    """
    tested = best if skipna else value
    other = value if tested != tested else best
    if greatest:
        return value if value > other else other
    return value if value < other else other


@compiled()
def extreme_rows(
    bits: HostArray,
    where: HostArray | None,
    offsets: HostArray,
    cells: HostArray,
    constants: HostArray,
    greatest: bool,
    skipna: bool,
) -> None:
    """Reduce each row to its extreme, comparing floats as integers so that LLVM may reorder them.

    Flipping all but the sign of a negative float makes its bits sort as it does, and flipping all
    of them turns a minimum into a maximum. For integers ``magnitude`` is zero. The lowest key is
    that of a NaN, so for floats it stands for no value.
    """
    magnitude, infinity, lowest, flip = constants[0], constants[1], constants[2], constants[3]
    word, sign = bits.dtype.type, bits.dtype.type(8 * bits.itemsize - 1)
    as_bits = np.empty(1, bits.dtype)
    as_value = as_bits.view(cells.dtype)
    for row in range(bits.shape[0]):
        if offsets[row] == NO_CELL:
            continue
        best, nans = lowest, word(0)
        for i in range(bits.shape[1]):
            value = bits[row, i]
            is_nan = word(value & magnitude) > infinity
            key = lowest if is_nan else word(value ^ (word(value >> sign) & magnitude) ^ flip)
            if where is not None:
                key = key if where[row, i] else lowest
                is_nan &= where[row, i] != 0
            best, nans = max(best, key), word(nans | word(is_nan))
        best = word(best ^ flip)
        as_bits[0] = best ^ (word(best >> sign) & magnitude)
        has_nan = (nans != 0) & (not skipna)
        if has_nan:
            as_bits[0] = magnitude
        if has_nan | (as_value[0] == as_value[0]):
            cells[offsets[row]] = better(as_value[0], cells[offsets[row]], greatest, skipna)


@compiled()
def extreme_columns(
    values: HostArray,
    where: HostArray | None,
    offsets: HostArray,
    cells: HostArray,
    greatest: bool,
    skipna: bool,
) -> None:
    for start in range(0, values.shape[1], 4 * _STRIP):
        for row in range(values.shape[0]):
            offset = offsets[row]
            for step in range(min(4 * _STRIP, values.shape[1] - start) * (offset != NO_CELL)):
                i = _u(start + step)
                value, best = values[row, i], cells[offset + i]
                if where is not None:
                    value = value if where[row, i] else best
                cells[offset + i] = better(value, best, greatest, skipna)
