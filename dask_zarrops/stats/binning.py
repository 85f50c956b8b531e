"""The passes of a histogram, in one dimension or several."""

from dataclasses import dataclass
from functools import cached_property, reduce
from math import prod
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.reducers.base import Reducer
from dask_zarrops.reducers.bins import Bins, bins_for, countable, joint_bins_for
from dask_zarrops.reducers.distinct import Distinct
from dask_zarrops.reducers.histogram import Histogram, JointHistogram, WeightsByValue, sum_dtype
from dask_zarrops.reducers.moments import ColumnExtremes, Extent, Extremes, extent_of, joined
from dask_zarrops.scan.passes import Answers, data_changed


@dataclass(frozen=True, eq=False)
class Dimension:
    bins: int | HostArray
    limits: tuple[Any, Any] | None
    dtype: DType

    @property
    def size(self) -> int:
        return self.bins if isinstance(self.bins, int) else len(self.bins) - 1

    @property
    def is_known(self) -> bool:
        return self.limits is not None or not isinstance(self.bins, int)

    def __dask_tokenize__(self) -> object:
        bins = (
            self.bins if isinstance(self.bins, int) else (self.bins.tobytes(), self.bins.dtype.str)
        )
        return bins, repr(self.limits), self.dtype.str


@dataclass(frozen=True, eq=False)
class Binning:
    dimensions: tuple[Dimension, ...]
    weights: DType | None
    density: bool
    kept_shape: tuple[int, ...]
    joint: bool
    """Whether to follow ``np.histogramdd`` rather than ``np.histogram``."""
    tabulated: bool
    """Whether to count values first and bin them afterwards, which finds the range for free."""

    @property
    def passes(self) -> int:
        return 1 if self.tabulated or all(d.is_known for d in self.dimensions) else 2

    @property
    def by_rows(self) -> bool:
        return self.joint or self.weights is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.kept_shape + tuple(dimension.size for dimension in self.dimensions)

    @property
    def dtype(self) -> DType:
        inexact = self.weights is not None and self.weights.kind in "fc"
        if self.joint or self.density:
            return np.result_type(sum_dtype(self.weights), np.float64)
        return np.result_type(self.weights, np.float32) if inexact else sum_dtype(self.weights)

    def state_bytes(self, count: int) -> int:
        table = self.reducers([]).state_bytes(count) if self.tabulated else 0
        return table + 8 * prod(dimension.size for dimension in self.dimensions)

    def bins_of(self, dimension: Dimension, extent: Extent | None = None) -> Bins:
        limits = dimension.limits
        if not dimension.is_known:
            assert extent is not None
            ends = extent.ends.astype(self._common_dtype)
            if extent.has_nan or np.isinf(ends).any():
                found = "[nan, nan]" if extent.has_nan else ends.tolist()
                raise ValueError(
                    f"autodetected range of {found} is not finite; pass range=, or ignore=np.nan"
                )
            limits = (ends[0], ends[1]) if ends.size else (0, 1)
        return (joint_bins_for if self.joint else bins_for)(dimension.bins, limits, dimension.dtype)

    def edges_dtype(self, dimension: Dimension) -> DType:
        one_bin = Dimension(1, None, dimension.dtype)
        return self.bins_of(one_bin, extent_of(np.arange(2).astype(dimension.dtype))).edges.dtype

    def reducers(self, answers: Answers) -> Reducer:
        dtype = self.dimensions[0].dtype
        if self.tabulated:
            return Distinct(dtype) if self.weights is None else WeightsByValue(dtype, self.weights)
        if len(answers) + 1 < self.passes:
            dtypes = tuple(dimension.dtype for dimension in self.dimensions)
            return ColumnExtremes(dtypes) if self.by_rows else Extremes(dtype)
        bins = self._bins(answers)
        return JointHistogram(bins, self.weights) if self.by_rows else Histogram(bins[0])

    def result(self, answers: Answers) -> tuple[HostArray, ...]:
        """The counts, then the edges of each dimension."""
        bins = self._bins(answers)
        rows = [self._counts(bins[0], outcome.state) for outcome in answers[-1]]
        counts = np.array(rows, sum_dtype(self.weights)).reshape(self.shape)
        if self.density:
            counts = self._density(counts, bins)
        edges = [
            b.edges if d.is_known else b.edges.astype(self.edges_dtype(d))
            for b, d in zip(bins, self.dimensions)
        ]
        return counts.astype(self.dtype, copy=False), *edges

    @cached_property
    def _common_dtype(self) -> DType:
        """Promoted in turn, as NumPy does when it stacks the columns."""
        return countable(reduce(np.promote_types, (d.dtype for d in self.dimensions)))

    def _bins(self, answers: Answers) -> tuple[Bins, ...]:
        return tuple(
            self.bins_of(dimension, None if dimension.is_known else self._extent(answers, number))
            for number, dimension in enumerate(self.dimensions)
        )

    def _extent(self, answers: Answers, number: int) -> Extent:
        states = [outcome.state for outcome in answers[0]]
        if self.tabulated:
            states = [extent_of(values) for values, _ in states]
        elif self.by_rows:
            states = [columns[number] for columns in states]
        return joined([Extremes(self.dimensions[number].dtype).start(), *states])

    def _counts(self, bins: Bins, state: Any) -> HostArray:
        if self.tabulated:
            slots = np.zeros(len(bins) + 2, state[1].dtype)
            return Histogram(bins).update_repeated(slots, *state)[1:-1]
        outside = state[:1] if self.by_rows else state[[0, -1]]
        if not any(dimension.is_known for dimension in self.dimensions) and outside.any():
            raise data_changed()
        return state[1:] if self.by_rows else state[1:-1]

    def _density(self, counts: HostArray, bins: tuple[Bins, ...]) -> HostArray:
        axes = tuple(range(-len(bins), 0))
        total = counts.sum(axis=axes, keepdims=True)
        with np.errstate(all="ignore"):
            for axis, along in zip(axes, bins):
                widths = np.diff(along.edges).astype(float)
                counts = counts / widths.reshape(-1, *(1,) * (-axis - 1))
            return counts / total
