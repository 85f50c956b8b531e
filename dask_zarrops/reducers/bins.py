"""Bin edges as NumPy makes them, checked before anything is allocated."""

import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import Block, DType, HostArray, namespace, to_host
from dask_zarrops.kernels.cuts import Cuts, cuts_for

Limits: TypeAlias = tuple[Any, Any]
"""Python or NumPy numbers, as they were given: their types decide the dtype of the edges."""


@dataclass(frozen=True, eq=False)
class Bins:
    """The bins along one dimension, for values of one dtype."""

    edges: HostArray
    dtype: DType
    limits: Limits | None = None

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __dask_tokenize__(self) -> object:
        return self.edges.tobytes(), self.edges.dtype.str, self.dtype.str, repr(self.limits)

    @cached_property
    def cuts(self) -> Cuts:
        return cuts_for(self.edges, countable(self.dtype), self.limits)

    def slots_of(self, values: Block, backend: Backend = Backend.GENERIC) -> Block:
        if not self.cuts.values.size:
            return namespace(values).zeros(values.size, np.uint32)
        return backend.kernels_for(values).find_slots(values.view(countable(self.dtype)), self.cuts)


def countable(dtype: DType) -> DType:
    """Return the dtype that NumPy counts such values as: uint8 for booleans."""
    return np.dtype(np.uint8) if dtype.kind == "b" else dtype


def check_bin_count(count: int, max_bins: int) -> None:
    if count > max_bins:
        raise LimitError(
            f"{count:,} bins is over the limit of {max_bins:,}; use fewer, or value_counts, "
            "or raise zarrops.max-bins"
        )


def checked_bins(bins: Any, max_bins: int) -> int | HostArray:
    """A number of bins, or an array of edges."""
    if isinstance(bins, str):
        raise ValueError(f"bins={bins!r} is not supported; give a number of bins or their edges")
    if not isinstance(bins, int) and np.ndim(bins) > 0:
        check_bin_count(len(bins) - 1, max_bins)
        return _checked_edges(np.array(to_host(bins)))
    try:
        count = operator.index(bins)
    except TypeError:
        raise TypeError(f"bins must be an integer or an array of edges, not {bins!r}") from None
    if count < 1:
        raise ValueError(f"bins must be positive, not {count}")
    check_bin_count(count, max_bins)
    return count


def _checked_edges(edges: HostArray) -> HostArray:
    if edges.ndim != 1 or edges.size < 2 or edges.dtype.kind not in "iuf":
        raise ValueError("bins must be a 1-D array of at least two real numbers, when an array")
    if not np.all(edges[:-1] <= edges[1:]):
        raise ValueError("bins must increase monotonically and hold no NaN, when an array")
    return edges


def checked_range(limits: Any) -> Limits:
    try:
        low, high = (end[()] if isinstance(end, np.ndarray) else end for end in to_host(limits))
        finite = bool(np.isfinite(low) and np.isfinite(high))
    except (TypeError, ValueError):
        raise ValueError(f"range must be a pair of real numbers, not {limits!r}") from None
    if not finite:
        raise ValueError(f"range ({low}, {high}) is not finite")
    if low > high:
        raise ValueError(f"range ({low}, {high}) must not end before it starts")
    return low, high


def bins_for(bins: int | HostArray, limits: Limits | None, dtype: DType) -> Bins:
    """The bins of ``np.histogram``."""
    if not isinstance(bins, int):
        return Bins(bins, dtype)
    assert limits is not None
    edges = np.histogram_bin_edges(np.empty(0, countable(dtype)), bins, limits)
    if not np.all(edges[:-1] < edges[1:]):
        raise ValueError(f"Too many bins for data range: cannot make {bins} bins in {limits}")
    return Bins(edges, dtype, _widened(limits))


def joint_bins_for(bins: int | HostArray, limits: Limits | None, dtype: DType) -> Bins:
    """The bins of one dimension of ``np.histogramdd``, whose edges ignore the data's dtype."""
    if not isinstance(bins, int):
        return Bins(bins, dtype)
    assert limits is not None
    return Bins(np.linspace(*_widened(limits), bins + 1), dtype)


def _widened(limits: Limits) -> Limits:
    low, high = limits
    return (low - 0.5, high + 0.5) if low == high else limits
