"""``groupby``."""

from collections.abc import Sequence
from dataclasses import replace
from math import isnan, nan, prod
from typing import Any

import numpy as np
from dask.array.core import Array

from dask_zarrops.api.stats.groups.labels import Labels, labels_in, open_labels
from dask_zarrops.api.stats.histograms import dimension_for, edges_of
from dask_zarrops.api.stats.lazy import LazyResult
from dask_zarrops.api.stats.operands import Operands
from dask_zarrops.api.stats.reductions import extreme_of, mean_of, sum_of, variance_of
from dask_zarrops.config import current_settings
from dask_zarrops.frontends.opening import Axis, Opened, Options, open_numbers
from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.sources import Codes
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.reducers.base import Statistic
from dask_zarrops.reducers.binning import Binning
from dask_zarrops.reducers.bins import check_bin_count
from dask_zarrops.reducers.extremes import Greatest, Least
from dask_zarrops.reducers.groups.grouping import Grouping, Labelling
from dask_zarrops.reducers.groups.labelled import OnlyLabels
from dask_zarrops.reducers.groups.search import SearchedGroups
from dask_zarrops.reducers.groups.series import SortedGroups
from dask_zarrops.reducers.quantiles.choosing import is_short
from dask_zarrops.reducers.quantiles.methods import Quantiles
from dask_zarrops.reducers.sums import Count

_GUESSED_LABELS = 256


def groupby(
    x: object,
    by: object,
    axis: Axis = None,
    *,
    labels: object = None,
    where: object = None,
    region: object = None,
    ignore: object = None,
    decode: bool | None = None,
    storage_options: Options = None,
) -> "Groups":
    """The values of an array in groups, of which each statistic takes one pass, except quantiles.

    Parameters
    ----------
    x, where, region, ignore, decode, storage_options
        As in :func:`sum`. ``region`` and ``decode`` apply to ``by`` too.
    by : any kind of source
        Each element's label: integers, booleans, floats, strings or dates. It has the shape of the
        axes that are reduced. NaN, NaT, None and masked labels belong to no group.
    axis : int, str or a sequence of them, optional
        The axes that ``by`` labels. By default its own named dimensions, or else the last ones.
    labels : array_like, optional
        The groups to report, whether or not they occur. By default, all that occur.

    Returns
    -------
    Groups

    Examples
    --------
    >>> groups = groupby([[1, 2, 3], [4, 5, 9]], ["b", "a", "b"])
    >>> groups.labels
    array(['a', 'b'], dtype='<U1')
    >>> groups.mean().compute()
    array([[2. , 2. ],
           [5. , 6.5]])
    """
    source = open_numbers(x, current_settings(), storage_options, decode)
    opened, values, reduced = open_labels(by, source, axis, decode, storage_options)
    operands = Operands.of(
        [source], None, region, ignore, storage_options, where=where, decode=decode
    )
    staying = source.axes_within(region)
    kept = tuple(number for number, source_axis in enumerate(staying) if source_axis not in reduced)
    if len(kept) == len(staying):
        raise ValueError("region picks one position on every labelled axis; use a slice there")
    operands = replace(operands, grouping=Grouping(kept))
    groups = Groups(operands, labels_in(opened, values, labels, source, region))
    if not operands.cells and not isinstance(groups.labels, np.ndarray):  # No task would meet them.
        return Groups(operands, labels_in(opened, values, groups.labels.compute(), source, region))
    return groups


class Groups:
    """What :func:`groupby` returns.

    Each statistic is a lazy dask array with the kept axes and then the groups, in the order of
    ``labels``. The arguments and dtypes are those of the functions of the same names.
    """

    def __init__(self, operands: Operands, labels: Labels) -> None:
        self._labels, self._settings = labels, operands.first.settings
        self._labelling = labelling_for(labels.source, labels.sought)
        self._operands = _labelled(operands, labels.source, self._labelling)

    def __repr__(self) -> str:
        shown = self._labels.shown
        count = "groups not yet known" if shown is None else f"{shown.size:,} groups"
        return f"<Groups: {count}, for each of {self._operands.kept_shape} positions>"

    @property
    def labels(self) -> HostArray | Array:
        """The label of each group, sorted.

        It is a dask array of unknown size if ``by`` is stored or lazy and ``labels`` is None.
        """
        if self._labels.shown is not None:
            return self._labels.shown.copy()
        by = self._labels.source
        operands = Operands(Terms((by,), by=by), (), Grouping((), self._labelling))
        return LazyResult(operands, OnlyLabels()).labels(by.dtype)

    def sum(self, *, skipna: bool = False) -> Array:
        """The sum of each group, or zero if it has no values."""
        statistic = sum_of(self._operands, skipna)
        return self._array(statistic, statistic.dtype)

    def mean(self, *, skipna: bool = False) -> Array:
        """The mean of each group, or NaN if it has no values."""
        statistic = mean_of(self._operands, skipna)
        return self._array(statistic, statistic.dtype)

    def var(self, *, ddof: float = 0, skipna: bool = False) -> Array:
        """The variance of each group, or NaN if it has no values."""
        statistic = variance_of(self._operands, ddof, skipna, is_root=False)
        return self._array(statistic, statistic.dtype)

    def std(self, *, ddof: float = 0, skipna: bool = False) -> Array:
        """The standard deviation of each group, or NaN if it has no values."""
        statistic = variance_of(self._operands, ddof, skipna, is_root=True)
        return self._array(statistic, statistic.dtype)

    def min(self, *, skipna: bool = False) -> Array:
        """The least value of each group. Without values it is NaN, or a ValueError for integers."""
        dtype = self._operands.first.dtype
        return self._array(extreme_of(self._operands, Least(dtype, bool(skipna))), dtype)

    def max(self, *, skipna: bool = False) -> Array:
        """The greatest value of each group. Without values it is NaN, or a ValueError for integers."""
        dtype = self._operands.first.dtype
        return self._array(extreme_of(self._operands, Greatest(dtype, bool(skipna))), dtype)

    def count(self) -> Array:
        """How many elements of each group are not NaN, masked or left out."""
        return self._array(Count(), np.dtype(np.int64))

    def median(self, *, method: str = "linear", skipna: bool = False) -> Array:
        """The exact median of each group, as ``np.median`` gives it."""
        return self._quantiles(Quantiles.middle(method), bool(skipna))

    def quantile(self, q: Any, *, method: str = "linear", skipna: bool = False) -> Array:
        """Exact quantiles of each group, by any of NumPy's methods. The shape of ``q`` comes first."""
        return self._quantiles(Quantiles.checked(q, method), bool(skipna))

    def histogram(
        self, bins: Any = 10, range: Any = None, density: bool = False
    ) -> tuple[Array, Any]:
        """The counts, with the bins last, and the edges, which all groups share.

        Without a range or edges, a first pass finds the range of all the values.
        """
        dimension = dimension_for(bins, range, self._operands.first.dtype, self._settings)
        check_bin_count(dimension.size, self._settings.max_bins)
        binning = Binning((dimension,), density=bool(density))
        lazy, groups = self._lazy(binning)
        (edges,) = edges_of(lazy, binning)
        return lazy.array("counts", binning.dtype, after=(*groups, *binning.shape)), edges

    def _array(self, statistic: Statistic, dtype: DType) -> Array:
        lazy, groups = self._lazy(statistic)
        return lazy.array("values", dtype, after=groups)

    def _lazy(self, statistic: Statistic) -> tuple[LazyResult, Sequence[float]]:
        """Return a statistic's result, and the length of the groups' axis unless the plan has it."""
        operands, codes, sought = self._operands, self._labels.codes, self._labels.sought
        if codes is None or sought is None or not self._suits_numbering(codes, sought):
            return LazyResult(operands, statistic), [self._count]
        by = Opened(self._settings, ArrayView.of(Codes(codes)))
        numbered = Labelling.numbered(sought.size, self._settings.max_state_bytes)
        return LazyResult(_labelled(operands, by, numbered), statistic), []

    def _suits_numbering(self, codes: HostArray, sought: HostArray) -> bool:
        """Whether the labels lie along one axis, with many cells each, so tasks can split them."""
        is_along = codes.size == max(codes.shape) and sought.size > 0
        return is_along and self._operands.cells > 1 and self._operands.reads_views

    @property
    def _count(self) -> float:
        return nan if self._labels.shown is None else self._labels.shown.size

    def _quantiles(self, quantiles: Quantiles, skipna: bool) -> Array:
        operands, series = self._operands, self._operands.series
        statistic: Statistic
        if (samples := series.samples(skipna)) and is_short(samples, has_few_values=False):
            statistic = SortedGroups(quantiles, samples, self._labelling, skipna)
        elif series.dtype.itemsize > 8:
            raise TypeError(
                "quantiles of these groups are found by counting, which takes values of up to "
                f"64 bits, not {series.dtype}; convert them with astype(float)"
            )
        else:
            statistic = SearchedGroups(
                series.dtype,
                quantiles,
                self._labelling,
                skipna,
                elements=series.length * max(1, series.cells),
                cells=series.cells,
                counters=self._settings.task_bytes // 32,
            )
        dtype, lazy = quantiles.dtype_for(series.dtype), LazyResult(operands, statistic)
        return lazy.array("quantiles", dtype, before=quantiles.q.shape, after=[self._count])


def _labelled(operands: Operands, by: Opened, labelling: Labelling) -> Operands:
    sources = replace(operands.sources, by=by)
    return replace(operands, sources=sources, grouping=Grouping(operands.kept, labelling))


def labelling_for(by: Opened, known_labels: HostArray | None) -> Labelling:
    """Return how to group by these labels. For sizing tasks, unknown ones are taken to be few."""
    size, settings = prod(by.shape), by.settings
    guess = _GUESSED_LABELS if isnan(size) else min(size, _GUESSED_LABELS)
    expected = guess if known_labels is None else known_labels.size
    return Labelling(
        by.dtype, known_labels, expected, settings.max_labels, settings.max_state_bytes
    )
