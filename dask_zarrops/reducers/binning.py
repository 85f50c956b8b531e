"""The passes of a histogram, in one dimension or several."""

from dataclasses import dataclass
from functools import cached_property, reduce
from math import prod

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, Shape, accumulator_for, merge_at
from dask_zarrops.reducers.base import (
    VALUES,
    Extent,
    Extents,
    Partial,
    Progress,
    Reducers,
    Result,
    Statistic,
    data_changed,
)
from dask_zarrops.reducers.bins import Bins, Limits, bins_for, countable, joint_bins_for
from dask_zarrops.reducers.distinct import Distinct
from dask_zarrops.reducers.extremes import Ranges, extent_of
from dask_zarrops.reducers.histogram import Histogram


@dataclass(frozen=True, eq=False)
class Dimension:
    bins: int | HostArray
    limits: Limits | None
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
class Binning(Statistic):
    dimensions: tuple[Dimension, ...]
    weights: DType | None = None
    density: bool = False
    joint: bool = False
    """Whether to follow ``np.histogramdd`` rather than ``np.histogram``."""
    tabulated: bool = False
    """Whether to count values first and bin them afterwards, which finds the range for free."""

    label = "histogram"

    @property
    def passes(self) -> int:
        return 2 if self.needs_extents and not self.tabulated else 1

    @property
    def needs_extents(self) -> bool:
        return not all(dimension.is_known for dimension in self.dimensions)

    @property
    def shape(self) -> Shape:
        return tuple(dimension.size for dimension in self.dimensions)

    @property
    def dtype(self) -> DType:
        inexact = self.weights is not None and self.weights.kind in "fc"
        if self.joint or self.density:
            return np.result_type(self._sum_dtype, np.float64)
        return np.result_type(self.weights, np.float32) if inexact else self._sum_dtype

    def nbytes(self, cells: int) -> int:
        table = super().nbytes(cells) if self.tabulated else 0
        return table + self._sum_dtype.itemsize * (prod(self.shape) + 2) * cells

    def bins_of(self, dimension: Dimension, extent: Extent | None = None) -> Bins:
        limits = dimension.limits
        if not dimension.is_known:
            assert extent is not None
            ends = extent.ends.astype(self._common_dtype)
            if extent.has_nan or np.isinf(ends).any():
                shown = "[nan, nan]" if extent.has_nan else ends.tolist()
                raise ValueError(
                    f"autodetected range of {shown} is not finite; pass range=, or ignore=np.nan"
                )
            limits = (ends[0], ends[1]) if ends.size else (0, 1)
        return (joint_bins_for if self.joint else bins_for)(dimension.bins, limits, dimension.dtype)

    def edges_dtype(self, dimension: Dimension) -> DType:
        one_bin = Dimension(1, None, dimension.dtype)
        return self.bins_of(one_bin, extent_of(np.arange(2).astype(dimension.dtype))).edges.dtype

    def first(self) -> Reducers:
        if self.tabulated:
            return (Distinct(self.dimensions[0].dtype, counts_dtype=self._sum_dtype),)
        if self.needs_extents:
            return (Ranges(tuple(dimension.dtype for dimension in self.dimensions)),)
        return (Histogram(self._known_bins, self._sum_dtype),)

    def extents_in(self, first: Partial) -> Extents:
        return (extent_of(first.of(Distinct).values),) if self.tabulated else first.of(Ranges)

    def following(self, progress: Progress) -> Reducers:
        return (Histogram(self._bins(progress), self._sum_dtype),)

    def result(self, progress: Progress) -> Result:
        bins = self._bins(progress)
        if self.tabulated:
            table = progress.of(Distinct)
            slots = Histogram(bins, self._sum_dtype).start(progress.cells)
            merge_at(np.add, slots, (table.cells, bins[0].slots_of(table.values)), table.counts)
        else:
            slots = progress.of(Histogram)
            if not any(d.is_known for d in self.dimensions) and slots[:, [0, -1]].any():
                raise data_changed()
        counts = slots[:, 1:-1].reshape(progress.cells, *self.shape)
        if self.density:
            counts = self._density(counts, bins)
        edges = tuple(
            b.edges if d.is_known else b.edges.astype(self.edges_dtype(d))
            for b, d in zip(bins, self.dimensions)
        )
        return Result({VALUES: counts.astype(self.dtype)}, edges)

    @property
    def _sum_dtype(self) -> DType:
        """The 64-bit dtype that weights are added in, so that they neither wrap nor lose precision."""
        dtype = accumulator_for(np.dtype(int) if self.weights is None else self.weights)
        return np.dtype({"f": np.float64, "c": np.complex128}.get(dtype.kind, dtype.type))

    @cached_property
    def _common_dtype(self) -> DType:
        """The dimensions' dtypes promoted in turn, as NumPy does when it stacks the columns."""
        return countable(reduce(np.promote_types, (d.dtype for d in self.dimensions)))

    @property
    def _known_bins(self) -> tuple[Bins, ...]:
        return tuple(map(self.bins_of, self.dimensions))

    def _bins(self, progress: Progress) -> tuple[Bins, ...]:
        if not self.needs_extents:
            return self._known_bins
        return tuple(map(self.bins_of, self.dimensions, progress.extents))

    def _density(self, counts: HostArray, bins: tuple[Bins, ...]) -> HostArray:
        axes = tuple(range(-len(bins), 0))
        total = counts.sum(axis=axes, keepdims=True)
        with np.errstate(all="ignore"):
            for axis, along in zip(axes, bins):
                widths = np.diff(along.edges).astype(float)
                counts = counts / widths.reshape(-1, *(1,) * (-axis - 1))
            return counts / total
