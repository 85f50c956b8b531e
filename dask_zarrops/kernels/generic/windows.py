"""Reducing many small windows at once, as coarsening does."""

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray

_MAX_UNROLLED = 16


def reduced_windows(
    block: HostArray, axes: tuple[int, ...], ufunc: np.ufunc, dtype: DType
) -> HostArray:
    """``ufunc.reduce`` over rising axes that are not all of them. The result may be a view.

    NumPy's own loop would start afresh for every window. Here each axis in turn is a few operations
    on long rows, and the innermost, whose rows are strided, comes when the least is left.
    """
    for done, axis in enumerate(axes):
        layers = np.moveaxis(block, axis - done, 0)
        if len(layers) == 1:
            block = layers[0]
        elif len(layers) > _MAX_UNROLLED:
            block = ufunc.reduce(block, axis - done, dtype)
        else:
            block = ufunc(layers[0], layers[1], dtype=dtype, casting="unsafe")
            for layer in layers[2:]:
                ufunc(block, layer, out=block, dtype=dtype, casting="unsafe")
    return block
