"""From a reducer's state to exactly the block that stock Dask's last task would have made."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
from dask.array.routines import _unique_internal

from dask_zarrops.kernels.blocks import DType, HostArray, to_host
from dask_zarrops.reducers.bins import bins_for, checked_bins, checked_range
from dask_zarrops.reducers.distinct import Table
from dask_zarrops.reducers.histogram import Histogram
from dask_zarrops.reducers.moments import Extent, Spread
from dask_zarrops.scan.plan import Outcome


@dataclass(frozen=True)
class Finish:
    function: Any
    arguments: tuple[Any, ...] = ()
    kept_dimensions: int = 0
    """For ``keepdims``."""
    to_device: bool = False
    """Stock's result would be a CuPy array, and later tasks may rely on that."""

    def __call__(self, answer: list[Outcome]) -> Any:
        with np.errstate(all="ignore"):
            result = self.function(answer[0].state, *self.arguments)
        if self.kept_dimensions:
            result = np.reshape(result, (1,) * self.kept_dimensions)
        return import_module("cupy").asarray(result) if self.to_device else result


def histogram_reducer(bins_and_range: Any, dtype: DType) -> Histogram:
    bins, limits = bins_and_range
    bins = checked_bins(to_host(bins), most=np.iinfo(np.int32).max - 2)
    if not isinstance(bins, int):
        return Histogram(bins_for(bins, None, dtype))
    return Histogram(bins_for(bins, checked_range([to_host(end) for end in limits]), dtype))


def counts(state: HostArray) -> HostArray:
    return state[1:-1].copy()


def itself(state: Any) -> Any:
    return state


def extreme(state: Extent, end: int, skipna: bool) -> Any:
    if state.has_nan and not (skipna and state.ends.size):
        return state.ends.dtype.type(np.nan)
    if not state.ends.size:
        operation = ("minimum", "maximum")[end]
        raise ValueError(
            f"zero-size array to reduction operation {operation} which has no identity"
        )
    return state.ends[end]


def total(state: Spread, dtype: DType, skipna: bool) -> Any:
    return dtype.type(np.nan if state.nans and not skipna else state.total)


def mean(state: Spread, dtype: DType, skipna: bool) -> Any:
    return dtype.type(np.nan if state.nans and not skipna else state.mean)


def variance(state: Spread, dtype: DType, skipna: bool, ddof: float) -> Any:
    undefined = (state.nans and not skipna) or state.size < ddof
    return dtype.type(np.nan if undefined else np.float64(state.squares) / (state.size - ddof))


def bincount(state: Table, minlength: int) -> HostArray:
    values = state.values.astype(np.intp)
    if values.size and values[0] < 0:
        raise ValueError("'list' argument must have no negative elements")
    result = np.zeros(max(minlength, int(values[-1]) + 1 if values.size else 0), np.intp)
    result[values] = state.counts
    return result


def unique(values: HostArray) -> HostArray:
    return values.view([("values", values.dtype)])


def unique_with_counts(state: Table) -> HostArray:
    result = np.empty(state.values.size, [("values", state.values.dtype), ("counts", np.intp)])
    result["values"] = state.values
    # Stock counts NaN zero times. Asking it keeps the two alike if that ever changes.
    per_nan = _unique_internal(np.array([np.nan]), None, np.array([1]))["counts"][0]
    result["counts"] = state.counts * np.where(state.values == state.values, 1, per_nan)
    return result
