"""Masking and joining blocks of any kind, each where it lives."""

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import (
    Block,
    DType,
    Shape,
    flattened,
    namespace,
    on_device,
    to_host,
)
from dask_zarrops.kernels.cuda.residency import beside
from dask_zarrops.kernels.workloads import Workload


def run_lengths(mask: Any, split: int) -> tuple[int, ...]:
    """Return how many elements a mask keeps at each position on the axes before ``split``."""
    mask = _plain_mask(mask)
    with beside(mask):
        rows = mask.reshape(prod(mask.shape[:split]), prod(mask.shape[split:]))
        if on_device(rows):
            return tuple(to_host(rows.sum(axis=1)).tolist())
    return tuple(int(np.count_nonzero(row)) for row in rows)


def masked(values: Any, mask: Any, axis: int | None, workload: Workload) -> Block:
    """Return what a mask keeps along an axis; or with None, what one of the block's shape keeps."""
    mask = _plain_mask(mask)
    if axis is None or values.ndim == 1:
        if values.shape != mask.shape:
            raise IndexError(
                f"a mask of shape {mask.shape} does not fit a block of shape {values.shape}"
            )
        if type(values) is np.ndarray and values.dtype.kind in "biuf":
            compress = workload.choose_backend(values.nbytes).kernels_for(values).compress
            return compress(flattened(values), flattened(to_host(mask)))
    with beside(values):
        return values[(*[slice(None)] * (axis or 0), _as_for(values, mask))]


def joined(shape: Shape, dtype: DType, parts: Iterable[tuple[tuple[slice, ...], Block]]) -> Block:
    """Return the array that some blocks fill, given their places. It is where the first one is."""
    out = None
    for place, values in parts:
        with beside(out, values):
            if out is None:
                out = namespace(values).empty(shape, dtype)
            out[place] = _as_for(out, values)
    return out


def _as_for(like: Block, block: Block) -> Block:
    return namespace(like).asarray(block) if on_device(like) else to_host(block)


def _plain_mask(mask: Any) -> Block:
    """Return a mask as a plain array, since NumPy indexes by a masked array's data."""
    return mask if on_device(mask) else np.asarray(mask)
