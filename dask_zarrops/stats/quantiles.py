"""``quantile``, ``percentile`` and ``median``."""

from typing import Any

import numpy as np
from dask.array.core import Array
from dask.utils import format_bytes

from dask_zarrops.config import current_settings
from dask_zarrops.errors import LimitError
from dask_zarrops.reducers.base import Statistic
from dask_zarrops.reducers.distinct import Distinct
from dask_zarrops.reducers.methods import MEDIAN, Quantiles
from dask_zarrops.reducers.quantiles import Quantile, holder_for
from dask_zarrops.reducers.samples import Samples
from dask_zarrops.reducers.search import Search
from dask_zarrops.sources import Axis, Options, open_numbers
from dask_zarrops.stats.lazy import LazyResult
from dask_zarrops.stats.operands import Operands


def order_finders(
    operands: Operands, quantiles: Quantiles
) -> tuple[Search, Samples | Distinct | None]:
    source, cells = operands.first, operands.cells
    limit = source.settings.max_distinct
    holder = holder_for(source.dtype, source.has_few_values, operands.cell_size, cells, limit)
    return Search(source.dtype, quantiles, max(1, cells)), holder


def check_state(operands: Operands, statistic: Statistic) -> None:
    cells, limit = operands.cells_of_a_chunk, operands.first.settings.max_state_bytes
    if operands.kept and (size := statistic.nbytes(cells)) > limit:
        raise LimitError(
            f"the {cells:,} results that one chunk reaches need {format_bytes(size)} of state, "
            f"over the limit of {format_bytes(limit)} in zarrops.max-state-size; take a slab at a "
            "time with region=, or rechunk so that the reduced axes are whole and use "
            "dask.array.quantile or map_blocks"
        )


def _lazy_quantiles(
    x: object,
    quantiles: Quantiles,
    skipna: bool,
    axis: Axis,
    where: object,
    region: object,
    ignore: object,
    options: Options,
) -> Array:
    source = open_numbers(x, current_settings(), options)
    operands = Operands.of([source], axis, region, ignore, options, where=where)
    statistic = Quantile(*order_finders(operands, quantiles), bool(skipna))
    check_state(operands, statistic)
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
    storage_options: Options = None,
) -> Array:
    """Exact quantiles, as ``np.quantile`` gives them on the whole array.

    One pass for 8- and 16-bit data, at most two for 32-bit and four for 64-bit (more with over
    16 values of ``q``).

    Parameters
    ----------
    x, axis, where, region, ignore, storage_options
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
    return _lazy_quantiles(x, quantiles, skipna, axis, where, region, ignore, storage_options)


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
    storage_options: Options = None,
) -> Array:
    """:func:`quantile` with ``q`` from 0 to 100.

    Examples
    --------
    >>> percentile([0, 0, 5, 7, 9], [0, 50], ignore=0).compute()
    array([5., 7.])
    """
    quantiles = Quantiles.checked(q, method, scale=100)
    return _lazy_quantiles(x, quantiles, skipna, axis, where, region, ignore, storage_options)


def median(
    x: object,
    *,
    method: str = "linear",
    skipna: bool = False,
    axis: Axis = None,
    where: object = None,
    region: object = None,
    ignore: object = None,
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
    return _lazy_quantiles(x, middle, skipna, axis, where, region, ignore, storage_options)
