"""``value_counts``."""

from dataclasses import replace

import numpy as np
from dask.array.core import Array

from dask_zarrops.api.stats.lazy import LazyResult
from dask_zarrops.api.stats.operands import Operands
from dask_zarrops.config import current_settings
from dask_zarrops.frontends.opening import Options, open_numbers
from dask_zarrops.reducers.distinct import COUNTS, Distinct, ValueCounts


def value_counts(
    x: object,
    *,
    where: object = None,
    region: object = None,
    ignore: object = None,
    decode: bool | None = None,
    storage_options: Options = None,
) -> tuple[Array, Array]:
    """Every distinct value and how often it occurs, in one scan.

    Parameters
    ----------
    x, where, region, ignore, decode, storage_options
        As in :func:`histogram`.

    Returns
    -------
    values, counts : dask.array.Array
        Sorted by value, of unknown length. All NaNs count as one value, which comes last.

    Raises
    ------
    LimitError
        When computed, if there are more than ``zarrops.max-distinct`` values.

    Examples
    --------
    >>> import dask
    >>> dask.compute(*value_counts([[7, -1], [7, 7]]))
    (array([-1,  7]), array([1, 3]))
    """
    settings = current_settings()
    source = replace(open_numbers(x, settings, storage_options, decode), channel_axis=None)
    operands = Operands.of(
        [source], None, region, ignore, storage_options, where=where, decode=decode
    )
    lazy = LazyResult(operands, ValueCounts(Distinct(source.dtype, settings.max_distinct)))
    return (
        lazy.array("values", source.dtype, after=[np.nan]),
        lazy.array("counts", np.dtype(np.int64), COUNTS, after=[np.nan]),
    )
