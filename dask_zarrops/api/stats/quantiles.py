"""``quantile``, ``percentile`` and ``median``."""

from typing import Any

from dask.array.core import Array

from dask_zarrops.api.stats.lazy import LazyResult
from dask_zarrops.api.stats.operands import Operands, open_operands
from dask_zarrops.frontends.opening import Axis, Options
from dask_zarrops.reducers.quantiles.choosing import Quantile
from dask_zarrops.reducers.quantiles.methods import Quantiles


def _lazy_quantiles(operands: Operands, quantiles: Quantiles, skipna: bool) -> Array:
    source, skipna = operands.first, bool(skipna)
    search, holder = operands.series.finders(quantiles, skipna, source.settings)
    statistic = Quantile(search, holder, skipna)
    dtype = quantiles.dtype_for(source.dtype)
    return LazyResult(operands, statistic).array("quantiles", dtype, before=quantiles.q.shape)


def quantile(
    x: object,
    q: Any,
    *,
    method: str = "linear",
    skipna: bool = False,
    axis: Axis = None,
    where: object = None,
    region: object = None,
    ignore: object = None,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """Exact quantiles, as ``np.quantile`` gives them on the whole array.

    One pass for 8- and 16-bit data, at most two for 32-bit and four for 64-bit (more with over
    16 values of ``q``). Series that are short, or many, are sorted in one pass; where the chunks
    cut across them, as maps do, they go through ``zarrops.scratch`` on the way.

    Parameters
    ----------
    x, axis, where, region, ignore, decode, storage_options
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
    operands = open_operands(x, axis, where, region, ignore, decode, storage_options)
    return _lazy_quantiles(operands, quantiles, skipna)


def percentile(
    x: object,
    q: Any,
    *,
    method: str = "linear",
    skipna: bool = False,
    axis: Axis = None,
    where: object = None,
    region: object = None,
    ignore: object = None,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """:func:`quantile` with ``q`` from 0 to 100.

    Examples
    --------
    >>> percentile([0, 0, 5, 7, 9], [0, 50], ignore=0).compute()
    array([5., 7.])
    """
    quantiles = Quantiles.checked(q, method, scale=100)
    operands = open_operands(x, axis, where, region, ignore, decode, storage_options)
    return _lazy_quantiles(operands, quantiles, skipna)


def median(
    x: object,
    *,
    method: str = "linear",
    skipna: bool = False,
    axis: Axis = None,
    where: object = None,
    region: object = None,
    ignore: object = None,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """The exact median, as ``np.median`` gives it. The arguments are those of :func:`quantile`.

    Examples
    --------
    >>> median([[1, 2, 9], [3, 4, 5]], axis=1).compute()
    array([2., 4.])
    """
    middle = Quantiles.middle(method)
    operands = open_operands(x, axis, where, region, ignore, decode, storage_options)
    return _lazy_quantiles(operands, middle, skipna)
