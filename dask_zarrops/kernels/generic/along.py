"""Going along the rows of a NumPy or CuPy array in order: totals, gaps and first extremes."""

from itertools import pairwise

import numpy as np

from dask_zarrops.kernels.blocks import Block, HostArray, namespace
from dask_zarrops.kernels.rolling import RunningTotals


def run_totals(totals: RunningTotals, position: int, rows: HostArray) -> HostArray:
    earlier, recent, restarts, is_product, skipna = totals
    merge: np.ufunc = np.multiply if is_product else np.add
    first, stop = restarts.searchsorted([position, position + len(rows)])
    starts = set((restarts[first:stop] - position).tolist())
    out = np.where(rows == rows, rows, rows.dtype.type(is_product)) if skipna else rows.copy("K")
    for start, end in pairwise(sorted({0, len(rows), *starts})):
        if start in starts:
            merge(earlier, recent, out=earlier)
            recent.fill(merge.identity)
        run = out[start:end]
        merge(recent, run[0], out=run[0])
        merge.accumulate(run, dtype=run.dtype, out=run)
        recent[...] = run[-1]
        merge(earlier, run, out=run)
    return out


def fill_forward(rows: Block, latest: Block, ages: Block, limit: int) -> Block:
    numbers = namespace(rows).arange(1, len(rows) + 1)[:, None]
    origins = np.maximum.accumulate(np.where(rows == rows, numbers, -ages), axis=0)
    filled = np.take_along_axis(np.concatenate([latest[None], rows]), origins.clip(0), 0)
    latest[...], ages[...] = filled[-1], len(rows) - origins[-1]
    return np.where(numbers - origins > limit, rows, filled)


def first_extremes(values: Block, axis: int, greatest: bool) -> tuple[Block, Block]:
    places = (values.argmax if greatest else values.argmin)(axis=axis, keepdims=True)
    return np.take_along_axis(values, places, axis), places
