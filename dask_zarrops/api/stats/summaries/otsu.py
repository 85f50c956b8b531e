"""Otsu's threshold."""

import numpy as np

from dask_zarrops.kernels.blocks import HostArray


def otsu_thresholds(values: HostArray, counts: HostArray) -> HostArray:
    """For each row of rising values, the one that maximises the variance between the two classes.

    The class sizes are float32, as in scikit-image. The maximum is flat, so the rounding decides
    between neighbours, and people compare the two.
    """
    sizes, rows = counts.astype(np.float32), np.arange(len(values))
    mass = sizes * values.astype(np.float64)
    low_size, high_size = sizes.cumsum(1)[:, :-1], sizes[:, ::-1].cumsum(1)[:, ::-1][:, 1:]
    low_mean = mass.cumsum(1)[:, :-1] / low_size
    high_mean = mass[:, ::-1].cumsum(1)[:, ::-1][:, 1:] / high_size
    is_split = (sizes[:, :-1] > 0) & (high_size > 0) & (values[:, :-1] != values[:, 1:])
    between = np.full(values.shape, -1.0)
    np.copyto(between[:, :-1], low_size * high_size * (low_mean - high_mean) ** 2, where=is_split)
    return values[rows, np.where(is_split.any(1), between.argmax(1), (sizes > 0).argmax(1))]
