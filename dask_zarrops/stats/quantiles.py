"""``quantile``, ``percentile`` and ``median``."""

from dataclasses import dataclass
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np
from dask.array.core import Array

from dask_zarrops.config import current_settings
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.reducers.base import Several
from dask_zarrops.reducers.distinct import Distinct, Table
from dask_zarrops.reducers.moments import Count
from dask_zarrops.rewrite.results import lazy_array
from dask_zarrops.scan.passes import Answers
from dask_zarrops.scan.plan import Reducers
from dask_zarrops.stats.methods import MEDIAN, Quantiles
from dask_zarrops.stats.search import Search, values_at
from dask_zarrops.stats.sources import Axis, Options, Source, open_source, scanned


def table_reducer(source: Source, kept: tuple[int, ...]) -> Distinct | None:
    """A reducer for the table of values, where that is small or there is no other way."""
    if source.has_few_values or (kept and source.group_size(kept) <= 1 << 16):
        return Distinct(source.dtype, expected=256 if source.dtype.itemsize == 1 else 1 << 16)
    return (
        Distinct(source.dtype, source.settings.max_distinct) if source.dtype.itemsize > 8 else None
    )


def quantiles_of(table: Table, quantiles: Quantiles) -> HostArray:
    """Of a table without NaN. Empty if the table is."""
    size = int(table.counts.sum())
    return (
        quantiles.blended(size, values_at(table, quantiles.ranks(size))) if size else table.values
    )


@dataclass(frozen=True, eq=False)
class _QuantileStatistic:
    search: Search
    table: Distinct | None
    skipna: bool
    kept_shape: tuple[int, ...]

    @property
    def passes(self) -> int:
        return 1 if self.table else self.search.passes

    def state_bytes(self, count: int) -> int:
        return self.table.state_bytes(count) if self.table else self.search.state_bytes

    def reducers(self, answers: Answers) -> Reducers:
        if not answers:
            return self.table or Several((self.search.first(), Count()))
        return tuple(self._progress(outcomes)[0] for outcomes in zip(*answers))

    def result(self, answers: Answers) -> tuple[Any]:
        quantiles = self.search.quantiles
        dtype = quantiles.dtype_for(self.search.dtype)
        result = np.empty((quantiles.q.size, prod(self.kept_shape)), dtype)
        for group, outcomes in enumerate(zip(*answers)):
            values = self._progress(outcomes)[1]
            if quantiles.q.size and not values.size and dtype.kind != "f":
                raise ValueError(
                    f"there are no values to take a quantile of, and {dtype} has no NaN"
                )
            result[:, group] = values if values.size or not quantiles.q.size else np.nan
        return (result.reshape(quantiles.q.shape + self.kept_shape)[()],)

    def _progress(self, outcomes: tuple[Any, ...]) -> tuple[Any, HostArray]:
        first, *later = (outcome and outcome.state for outcome in outcomes)
        with np.errstate(all="ignore"):
            if self.table:
                numbers = first.without_nan()
                if self.skipna or numbers.values.size == first.values.size:
                    return None, quantiles_of(numbers, self.search.quantiles)
            elif self.skipna or first[0].table.counts.sum() == first[1]:
                return self.search.progress([first[0], *later])
        return None, np.empty(0)


def _lazy_quantiles(
    x: Any,
    quantiles: Quantiles,
    skipna: bool,
    axis: Axis,
    region: Any,
    ignore: Any,
    options: Options,
) -> Array:
    source = open_source(x, current_settings(), options).cropped(region)
    kept = source.kept_axes(axis)
    kept_shape = tuple(source.shape[a] for a in kept)
    search = Search(source.dtype, quantiles, max(1, prod(kept_shape)))
    statistic = _QuantileStatistic(search, table_reducer(source, kept), bool(skipna), kept_shape)
    graph, key = scanned("quantile", statistic, source, kept, ignore)
    shape, dtype = quantiles.q.shape + kept_shape, quantiles.dtype_for(source.dtype)
    return lazy_array(graph, key, "quantiles", itemgetter(0), shape, dtype)


def quantile(
    x: Any,
    q: Any,
    *,
    method: str = "linear",
    skipna: bool = False,
    axis: Axis = None,
    region: Any = None,
    ignore: Any = None,
    storage_options: Options = None,
) -> Array:
    """Exact quantiles, as ``np.quantile`` gives them on the whole array.

    One pass for 8- and 16-bit data, at most two for 32-bit and four for 64-bit (more with over
    16 values of ``q``).

    Parameters
    ----------
    x, axis, region, ignore, storage_options
        As in :func:`histogram`.
    q : float or array_like
        From 0 to 1.
    method : str
        Any of NumPy's.
    skipna : bool
        Leave NaN out, as ``np.nanquantile`` does. Otherwise a NaN makes the result NaN.

    Returns
    -------
    dask.array.Array
        The shape of ``q``, then the kept axes. NaN where there are no values.

    Examples
    --------
    >>> quantile([[1, 2], [3, 10]], [0.5, 1]).compute()
    array([ 2.5, 10. ])
    """
    quantiles = Quantiles.checked(q, method)
    return _lazy_quantiles(x, quantiles, skipna, axis, region, ignore, storage_options)


def percentile(
    x: Any,
    q: Any,
    *,
    method: str = "linear",
    skipna: bool = False,
    axis: Axis = None,
    region: Any = None,
    ignore: Any = None,
    storage_options: Options = None,
) -> Array:
    """:func:`quantile` with ``q`` from 0 to 100.

    Examples
    --------
    >>> percentile([0, 0, 5, 7, 9], [0, 50], ignore=0).compute()
    array([5., 7.])
    """
    quantiles = Quantiles.checked(q, method, scale=100)
    return _lazy_quantiles(x, quantiles, skipna, axis, region, ignore, storage_options)


def median(
    x: Any,
    *,
    method: str = "linear",
    skipna: bool = False,
    axis: Axis = None,
    region: Any = None,
    ignore: Any = None,
    storage_options: Options = None,
) -> Array:
    """The exact median, as ``np.median`` gives it. The arguments are those of :func:`quantile`.

    Examples
    --------
    >>> median([[1, 2, 9], [3, 4, 5]], axis=1).compute()
    array([2., 4.])
    """
    middle = (
        Quantiles(np.array(0.5), MEDIAN) if method == "linear" else Quantiles.checked(0.5, method)
    )
    return _lazy_quantiles(x, middle, skipna, axis, region, ignore, storage_options)
