"""Going along the rows of a NumPy or CuPy array in order: totals, gaps and first extremes."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from dask_zarrops.kernels.blocks import Block, DType, HostArray
from dask_zarrops.kernels.rolling import RunningTotals

SHORT_STEP = 512
"""With fewer values in each step, ``accumulate`` is quicker than a Python loop over the steps."""
FEW_VALUES = 1 << 16
"""A step makes arrays of ten times the size of its rows. With this many values they stay in the cache."""


def run_totals(totals: RunningTotals, position: int, rows: HostArray) -> HostArray:
    earlier, recent, restarts, is_product, skipna = totals
    merge: np.ufunc = np.multiply if is_product else np.add
    first, stop = restarts.searchsorted([position, position + len(rows)])
    starts = set((restarts[first:stop] - position).tolist())
    out = rows.astype(recent.dtype)
    if skipna:
        np.copyto(out, out.dtype.type(is_product), where=out != out)
    for start, end in pairwise(sorted({0, len(rows), *starts})):
        if start in starts:
            merge(earlier, recent, out=earlier)
            recent.fill(merge.identity)
        run = out[start:end]
        merge(recent, run[0], out=run[0])
        _accumulate(merge, run)
        recent[...] = run[-1]
        merge(earlier, run, out=run)
    return out


def _accumulate(merge: np.ufunc, rows: HostArray) -> None:
    """Make each row the merge of all up to it. NumPy's own way starts a loop for each column."""
    if rows.shape[1] < SHORT_STEP or not rows.flags.c_contiguous:
        merge.accumulate(rows, dtype=rows.dtype, out=rows)
        return
    for before, row in pairwise(rows):
        merge(before, row, out=row)


def by_few_rows(
    step: Callable[[int, HostArray], HostArray], rows: HostArray, height: int, dtype: DType
) -> HostArray:
    """Call ``step`` on ``height`` rows at a time, with the number of the first, and join its results."""
    if height >= len(rows):
        return step(0, rows)
    out = np.empty(rows.shape, dtype)
    for first in range(0, len(rows), height):
        out[first : first + height] = step(first, rows[first : first + height])
    return out


def fill_forward(rows: HostArray, latest: HostArray, ages: HostArray, limit: int) -> HostArray:
    """See ``Kernels.fill_forward``."""
    height = max(1, FEW_VALUES // rows.shape[1])
    return by_few_rows(
        lambda _, some: _filled(some, latest, ages, limit), rows, height, latest.dtype
    )


def _filled(rows: HostArray, latest: HostArray, ages: HostArray, limit: int) -> HostArray:
    rows, numbers = np.asarray(rows, latest.dtype), np.arange(1, len(rows) + 1)[:, None]
    origins = np.where(rows == rows, numbers, -ages)
    _accumulate(np.maximum, origins)
    filled = np.take_along_axis(np.concatenate([latest[None], rows]), origins.clip(0), 0)
    latest[...], ages[...] = filled[-1], len(rows) - origins[-1]
    return np.where(numbers - origins > limit, rows, filled)


def first_extremes(values: Block, axis: int, greatest: bool) -> tuple[Block, Block]:
    places = (values.argmax if greatest else values.argmin)(axis=axis, keepdims=True)
    return np.take_along_axis(values, places, axis), places
