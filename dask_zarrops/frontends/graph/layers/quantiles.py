"""The functions that Dask runs on each block for a median or a quantile, and what they return."""

import warnings
from typing import Any

import numpy as np
from dask.array import reductions

from dask_zarrops.frontends.graph.tasks import Invocation, is_from
from dask_zarrops.kernels.blocks import DType, HostArray, Shape

DASKS_LONGEST = 1000
"""For longer series Dask's own ``nanquantile`` calls NumPy's."""

_OF_DASK = ("_custom_nanquantile", "_numbagg_nanquantile", "_custom_quantile")


def is_quantile_function(function: Any) -> bool:
    known: list[object] = [np.median, np.nanmedian, np.quantile, np.nanquantile]
    known += [getattr(reductions, name, None) for name in _OF_DASK]
    return any(function is listed for listed in known) or is_from(function, "numbagg", "nanmedian")


def is_numbaggs(function: Any) -> bool:
    return "numbagg" in f"{function.__module__} {function.__name__}"


def sample_block(call: Invocation, dtype: DType, shape: Shape) -> HostArray | np.generic:
    """Return a value of the type and dtype of stock's blocks for an array. Dask may declare others.

    The call's arguments are those that follow the array.
    """
    if is_numbaggs(call.function):  # Calling it on a sample would compile it.
        return np.array(0.0)
    axes = np.lib.array_utils.normalize_axis_tuple(call.keywords["axis"], len(shape))
    length = min(shape[-1], DASKS_LONGEST + 1) if len(shape) - 1 in axes else 1
    sample = np.ones([1] * (len(shape) - 1) + [length], dtype)
    with warnings.catch_warnings(action="ignore"):
        return call.function(sample, *call.arguments, **call.keywords)
