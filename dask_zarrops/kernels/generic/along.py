"""Going along the rows of a NumPy or CuPy array in order: totals, gaps and first extremes."""

import numpy as np

from dask_zarrops.kernels.blocks import Block, namespace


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
