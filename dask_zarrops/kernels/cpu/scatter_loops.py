"""The Numba loops that reduce by group where every value is a run of its own.

Each takes what its namesake in ``group_loops`` does.
"""

from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.cpu.cell_loops import better
from dask_zarrops.kernels.cpu.compiling import compiled
from dask_zarrops.kernels.cpu.group_loops import RowRuns

_u = np.uint64


@compiled()
def sum_runs(
    values: HostArray,
    where: HostArray | None,
    runs: RowRuns,
    totals: HostArray | None,
    counts: HostArray | None,
    zero: Any,
    skipna: bool,
) -> None:
    for row in range(len(values)):
        cells, offset = runs.cells[runs.firsts[runs.turns[row]] :], runs.offsets[row]
        for i in range(_u(values.shape[1])):
            value = values[row, i]
            valid = (value == value) | (not skipna)
            if where is not None:
                valid &= where[row, i] != 0
            if cells[i] >= 0:
                if totals is not None:
                    totals[_u(cells[i] + offset)] += type(zero)(value) if valid else zero
                if counts is not None:
                    counts[_u(cells[i] + offset)] += type(zero)(valid)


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
    """Welford's method."""
    for row in range(len(values)):
        cells, offset = runs.cells[runs.firsts[runs.turns[row]] :], runs.offsets[row]
        for i in range(_u(values.shape[1])):
            value = type(zero)(values[row, i])
            valid = (value == value) | (not skipna)
            if where is not None:
                valid &= where[row, i] != 0
            if valid & (cells[i] >= 0):
                cell = _u(cells[i] + offset)
                shift = value - means[cell]
                counts[cell] += 1
                means[cell] += shift / counts[cell]
                squares[cell] += shift * (value - means[cell])


@compiled()
def extreme_runs(
    values: HostArray,
    where: HostArray | None,
    runs: RowRuns,
    state: HostArray,
    greatest: bool,
    skipna: bool,
) -> None:
    for row in range(len(values)):
        cells, offset = runs.cells[runs.firsts[runs.turns[row]] :], runs.offsets[row]
        for i in range(_u(values.shape[1])):
            valid = cells[i] >= 0
            if where is not None:
                valid &= where[row, i] != 0
            if valid:
                cell = _u(cells[i] + offset)
                state[cell] = better(values[row, i], state[cell], greatest, skipna)
