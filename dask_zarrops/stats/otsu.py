"""Otsu's threshold."""

from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import HostArray


def otsu_threshold(values: HostArray, counts: HostArray) -> Any:
    """The value that maximises the variance between the two classes; NaN if there are no values.

    The class sizes are float32, as in scikit-image. The maximum is flat, so the rounding decides
    between neighbours, and people compare the two.
    """
    values, sizes = values[counts > 0], counts[counts > 0].astype(np.float32)
    if values.size < 2:
        return values[0] if values.size else np.nan
    mass = sizes * values.astype(np.float64)
    low_size, high_size = np.cumsum(sizes)[:-1], np.cumsum(sizes[::-1])[::-1][1:]
    low_mean = np.cumsum(mass)[:-1] / low_size
    high_mean = np.cumsum(mass[::-1])[::-1][1:] / high_size
    return values[np.argmax(low_size * high_size * (low_mean - high_mean) ** 2)]
