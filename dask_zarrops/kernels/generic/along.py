"""Going along the rows of a NumPy or CuPy array in order: rolling windows, totals and gaps."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from dask_zarrops.kernels.batches import Moments
from dask_zarrops.kernels.blocks import Block, namespace
from dask_zarrops.kernels.rolling import RollingStatistic

_Parts: TypeAlias = list[Block]
"""What is known of some runs of rows: their counts, then their totals or their means and squares."""

_MERGES: dict[str, np.ufunc] = {"sum": np.add, "mean": np.add, "min": np.minimum, "max": np.maximum}


class Roller:
    """Keeps the last rows, and puts each window together from runs of 1, 2, 4, ... of them."""

    def __init__(self, statistic: RollingStatistic, lines: int) -> None:
        self._statistic, self._lines = statistic, lines
        self._last: _Parts | None = None

    def __call__(self, position: int, rows: Block) -> Block:
        statistic, arrays = self._statistic, namespace(rows)
        if self._last is None:
            shape = statistic.length - 1, self._lines
            self._last = self._parts(arrays.zeros(shape, rows.dtype), arrays.zeros(shape, bool))
        valid = rows == rows if statistic.skipna else arrays.ones(rows.shape, bool)
        parts = [np.concatenate(pair) for pair in zip(self._last, self._parts(rows, valid))]
        self._last = [part[len(rows) :].copy() for part in parts]
        counts, *totals = _in_windows(parts, statistic.length, self._merged)
        result, least = totals[-1], statistic.min_count
        if statistic.kind == "mean":
            result = result / counts
        elif statistic.kind == "var":
            result = np.where(counts < statistic.ddof, np.nan, result / (counts - statistic.ddof))
        if least:
            result = np.where(counts < least, np.nan, result)
        return result.astype(statistic.dtype)

    def _parts(self, rows: Block, valid: Block) -> _Parts:
        statistic = self._statistic
        values = np.where(valid, rows, statistic.identity).astype(statistic.total_dtype)
        if statistic.kind == "var":  # The spread of an infinity is NaN.
            return [valid.astype(float), values, values - values]
        return [valid.astype(np.int32), values]

    def _merged(self, first: _Parts, second: _Parts) -> _Parts:
        if self._statistic.kind != "var":
            return [first[0] + second[0], _MERGES[self._statistic.kind](first[1], second[1])]
        both = Moments(*(part.copy() for part in first))
        both.absorb(Moments(*second))
        return list(both)


def _in_windows(runs: _Parts, length: int, merged: Callable[[_Parts, _Parts], _Parts]) -> _Parts:
    """Merge every ``length`` consecutive rows, by the binary digits of that length."""
    count, covered = len(runs[0]) - length + 1, 0
    windows: _Parts = []
    for digit in range(length.bit_length()):
        if digit:
            half = 1 << (digit - 1)
            runs = merged([part[:-half] for part in runs], [part[half:] for part in runs])
        if length >> digit & 1:
            following = [part[covered : covered + count] for part in runs]
            windows = merged(windows, following) if windows else following
            covered += 1 << digit
    return windows


def run_totals(
    rows: Block, earlier: Block, recent: Block, is_product: bool, skipna: bool, out: Block
) -> None:
    merge, accumulate = (np.multiply, np.cumprod) if is_product else (np.add, np.cumsum)
    out[...] = np.where(rows == rows, rows, rows.dtype.type(is_product)) if skipna else rows
    merge(recent, out[0], out=out[0])
    accumulate(out, axis=0, dtype=out.dtype, out=out)
    recent[...] = out[-1]
    merge(earlier, out, out=out)


def fill_forward(rows: Block, latest: Block, ages: Block, limit: int) -> Block:
    numbers = namespace(rows).arange(1, len(rows) + 1)[:, None]
    origins = np.maximum.accumulate(np.where(rows == rows, numbers, -ages), axis=0)
    filled = np.take_along_axis(np.concatenate([latest[None], rows]), origins.clip(0), 0)
    latest[...], ages[...] = filled[-1], len(rows) - origins[-1]
    return np.where(numbers - origins > limit, rows, filled)


def first_extremes(values: Block, axis: int, greatest: bool) -> tuple[Block, Block]:
    places = (values.argmax if greatest else values.argmin)(axis=axis, keepdims=True)
    return np.take_along_axis(values, places, axis), places
