"""The Numba loops that reduce by group. Labels come in runs, and a run is reduced in registers."""

from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.cpu.cell_loops import better, strip_squares, strip_sums
from dask_zarrops.kernels.cpu.compiling import compiled

_STRIP = 4096
_BUNDLE = 16
_u = np.uint64


class RowRuns(NamedTuple):
    """Several rows of values may share one row of labels."""

    offsets: HostArray
    """Each row's cell within a group."""
    turns: HostArray
    """For each row of values, the number of its row of labels."""
    firsts: HostArray
    """The first run in each row of labels, and then their number."""
    starts: HostArray
    cells: HostArray
    """The first cell of each run's group; negative for none."""


@compiled()
def run_starts(labels: HostArray, row_length: int, starts: HostArray, run_labels: HostArray) -> int:
    """Put where each run starts in ``starts`` and its label in ``run_labels``; give their number.

    No branch depends on the labels, since none could be predicted. Changes are marked with vector
    comparisons, and only the words of 8 marks that have any are read.
    """
    marks, used = np.empty(_STRIP, np.uint8), np.empty(_STRIP // 8, np.intp)
    starts[0], run_labels[0], count, words = 0, labels[0], 1, marks.view(np.uint64)
    for start in range(1, labels.size, _STRIP):
        length, marked, before = min(_STRIP, labels.size - start), 0, count
        for i in range(length):
            marks[i] = labels[_u(start + i)] != labels[_u(start + i - 1)]
        marks[-start % row_length : length : row_length] = 1
        marks[length:] = 0
        for word in range(words.size):
            used[_u(marked)] = 8 * word
            marked += words[word] != 0
        for first in used[:marked]:
            for step in range(8):
                starts[_u(count)] = start + first + step
                count += marks[_u(first + step)]
        for run in range(before, count):  # While the strip is still in the cache.
            run_labels[_u(run)] = labels[_u(starts[_u(run)])]
    starts[count] = labels.size
    return count


@compiled()
def unmarked(labels: HostArray, table: HostArray, unknown: int, new: HostArray) -> int:
    count = 0
    for label in labels:
        if table[_u(label)] == unknown:
            table[_u(label)], new[count] = unknown + 1, label
            count += 1
    return count


@compiled(inline="always")
def _bundle_end(turns: HostArray, top: int) -> int:
    """Where the rows from ``top`` on stop sharing one row of labels.

    Such rows take each run together, so that the processor can predict the loop's length.
    """
    end = top + 1
    while end < min(turns.size, top + _BUNDLE) and turns[end] == turns[top]:
        end += 1
    return end


@compiled(fastmath={"reassoc"})
def sum_runs(
    values: HostArray,
    where: HostArray | None,
    runs: RowRuns,
    totals: HostArray | None,
    counts: HostArray | None,
    zero: Any,
    skipna: bool,
) -> None:
    offsets, turns, firsts, starts, cells = runs
    end = 0
    while (top := end) < values.shape[0]:
        end, before = _bundle_end(turns, top), turns[top] * values.shape[1]
        for run in range(firsts[turns[top]], firsts[turns[top] + 1]):
            start, length, cell = starts[run] - before, starts[run + 1] - starts[run], cells[run]
            for row in range(top, end if cell >= 0 else top):
                total = count = zero
                for step in range(length):
                    value = values[_u(row), _u(start + step)]
                    valid = (value == value) | (not skipna)
                    if where is not None:
                        valid &= where[_u(row), _u(start + step)] != 0
                    total += type(zero)(value) if valid else zero
                    count += type(zero)(1) if valid else zero
                if totals is not None:
                    totals[_u(cell + offsets[_u(row)])] += total
                if counts is not None:
                    counts[_u(cell + offsets[_u(row)])] += count


@compiled(error_model="numpy")
def spread_runs(
    values: HostArray,
    where: HostArray | None,
    runs: RowRuns,
    counts: HostArray,
    means: HostArray,
    squares: HostArray,
    skipna: bool,
    zero: float,
) -> None:
    """Two passes over each run while it is in cache, and then Chan's formula."""
    offsets, turns, firsts, starts, cells = runs
    end = 0
    while (top := end) < values.shape[0]:
        end, before = _bundle_end(turns, top), turns[top] * values.shape[1]
        for run in range(firsts[turns[top]], firsts[turns[top] + 1]):
            for row in range(top, end if cells[run] >= 0 else top):
                cell = _u(cells[run] + offsets[row])
                for start in range(starts[run], starts[run + 1], _STRIP):
                    place = row, start - before, min(_STRIP, starts[run + 1] - start)
                    count, total = strip_sums(values, where, None, place, skipna, zero)
                    if count:
                        spread = strip_squares(values, where, None, place, skipna, total / count)
                        share, shift = count / (counts[cell] + count), total / count - means[cell]
                        squares[cell] += spread + shift * (counts[cell] * share) * shift
                        means[cell] += shift * share
                        counts[cell] += count


@compiled()
def extreme_runs(
    values: HostArray,
    where: HostArray | None,
    runs: RowRuns,
    state: HostArray,
    greatest: bool,
    skipna: bool,
) -> None:
    offsets, turns, firsts, starts, cells = runs
    end = 0
    while (top := end) < values.shape[0]:
        end, before = _bundle_end(turns, top), turns[top] * values.shape[1]
        for run in range(firsts[turns[top]], firsts[turns[top] + 1]):
            start, length, cell = starts[run] - before, starts[run + 1] - starts[run], cells[run]
            for row in range(top, end if cell >= 0 else top):
                best = state[_u(cell + offsets[_u(row)])]
                for step in range(length):
                    value = values[_u(row), _u(start + step)]
                    if where is not None:
                        value = value if where[_u(row), _u(start + step)] else best
                    best = better(value, best, greatest, skipna)
                state[_u(cell + offsets[_u(row)])] = best


@compiled()
def span_numbers(
    keys: HostArray,
    cells: HostArray,
    firsts: HostArray,
    lows: HostArray,
    highs: HostArray,
    numbers: HostArray,
) -> None:
    for i in range(keys.size):
        span, left = firsts[cells[i]], firsts[cells[i] + 1] - firsts[cells[i]]
        while left > 1:
            span += left // 2 if lows[_u(span + left // 2)] <= keys[i] else 0
            left -= left // 2
        inside = left > 0 and (lows[_u(span)] <= keys[i]) & (keys[i] <= highs[_u(span)])
        numbers[i] = span if inside else -1
