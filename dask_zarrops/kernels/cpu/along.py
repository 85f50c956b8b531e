"""Going along the rows of a NumPy array in order, by the loops of ``along_loops``."""

from math import prod
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import SHORT_ROW, Block, DType, HostArray, flattened
from dask_zarrops.kernels.cpu import along_loops as loops
from dask_zarrops.kernels.cpu.programs.registers import Lines, Register
from dask_zarrops.kernels.generic import along as generic
from dask_zarrops.kernels.rolling import RollingStatistic, RunningTotals

_FEW_LINES = 8
"""With fewer, starting a vector loop for each row takes longer than going down each line by itself."""
_IS_GREATEST = {"sum": None, "mean": None, "min": False, "max": True}


class Roller:
    """See ``Kernels.Roller``. A ring has a row for each position in a window, and a last, empty one."""

    def __init__(self, statistic: RollingStatistic, lines: int) -> None:
        self._statistic, shape = statistic, (statistic.length + 1, lines)
        self._heads: HostArray
        self._valid = self._counts = None
        self._skipna = statistic.skipna
        if statistic.kind == "var":
            self._ring, self._heads = np.zeros((3, *shape)), np.zeros((3, lines))
            return
        self._ring = np.full(shape, statistic.identity)
        self._heads = np.full(lines, statistic.identity, statistic.total_dtype)
        if statistic.takes_only_whole_windows and lines >= _FEW_LINES:
            # Then nothing need be counted: a NaN spoils the windows that hold it, and NaN before
            # the start spoils those that are too short.
            self._ring[:-1], self._skipna = np.nan, False
        elif statistic.needs_counts:
            self._valid, self._counts = np.zeros(shape, np.uint8), np.zeros(lines, np.int32)

    def __call__(self, position: int, rows: HostArray | Lines) -> Block:
        statistic = self._statistic
        rows = _cast(rows, statistic.dtype)
        # The loops for few lines take all the lines at once, which a program's patch need not have.
        are_few = self._heads.shape[-1] < _FEW_LINES and not isinstance(rows, Lines)
        state = self._ring, self._heads, self._skipna
        if statistic.kind == "var":
            loop = loops.roll_each_variance if are_few else loops.roll_variances
            return _stepped(
                loop, position, rows, *state, statistic.min_count, float(statistic.ddof)
            )
        merging = _IS_GREATEST[statistic.kind], statistic.identity
        counting = self._valid, self._counts, statistic.min_count, statistic.kind == "mean"
        loop = loops.roll_each if are_few else loops.roll
        return _stepped(loop, position, rows, *state, *merging, *counting)


def run_totals(totals: RunningTotals, position: int, rows: HostArray | Lines) -> Block:
    rows, identity = _cast(rows, totals.recent.dtype), totals.recent.dtype.type(totals.is_product)
    if isinstance(rows, Lines) or not _are_lines_contiguous(rows):
        return _stepped(loops.run_totals, position, rows, *totals, identity)
    out = np.empty_like(rows.T)
    loops.run_each_total(_read_only(rows.T), out, position, *totals, identity)
    return out.T


def _are_lines_contiguous(rows: HostArray) -> bool:
    """They are along a block's last axis."""
    return len(rows) > 1 and rows.flags.f_contiguous


def fill_forward(rows: HostArray | Lines, latest: HostArray, ages: HostArray, limit: int) -> Block:
    return _stepped(loops.fill_forward, 0, _cast(rows, latest.dtype), latest, ages, limit)


def _cast(rows: HostArray | Lines, dtype: DType) -> HostArray | Lines:
    """Return the rows in a dtype. A program's registers are in it already."""
    return rows if isinstance(rows, Lines) else np.asarray(rows, dtype)


def _stepped(loop: Any, position: int, rows: HostArray | Lines, *state: object) -> Block:
    """Run a loop now, or for a program's registers, add it to that program."""
    if isinstance(rows, Lines):
        values, positions, firsts = rows
        result = Register.empty(values.program, values.dtype)
        arguments = values.rows(), result.rows(is_written=True), positions, firsts
        values.program.call(loop, *arguments, *state)
        return result
    rows = np.ascontiguousarray(rows)
    out, places = np.empty_like(rows), np.arange(position, position + len(rows), dtype=np.uint64)
    loop(_read_only(rows), out, places, np.zeros_like(places), *state)
    return out


def first_extremes(values: HostArray, axis: int, greatest: bool) -> tuple[HostArray, HostArray]:
    """Use our loop where NumPy would first transpose, which is along any axis but the last."""
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    if prod(after) < SHORT_ROW or values.dtype.char in "?e":
        return generic.first_extremes(values, axis, greatest)
    stacks = _read_only(flattened(values).reshape(prod(before), -1, prod(after)))
    best, places = stacks[:, 0].copy(), np.zeros((prod(before), prod(after)), np.uint32)
    loops.first_extremes(stacks, greatest, best, places)
    return best.reshape(*before, 1, *after), places.reshape(*before, 1, *after)


def _read_only(array: HostArray) -> HostArray:
    """Return a read-only view, since Numba would compile a loop again for a writable array."""
    view = array.view()
    view.flags.writeable = False
    return view
