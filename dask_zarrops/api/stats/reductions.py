"""``sum``, ``mean``, ``var``, ``std``, ``min``, ``max`` and ``count``."""

from collections.abc import Callable
from dataclasses import replace
from math import inf, isfinite, ulp
from numbers import Real

import numpy as np
from dask.array.core import Array

from dask_zarrops.api.stats.lazy import LazyResult
from dask_zarrops.api.stats.operands import Operands, open_operands
from dask_zarrops.frontends.opening import Axis, Options
from dask_zarrops.kernels.blocks import Block, DType
from dask_zarrops.plan.aggregations import Aggregation
from dask_zarrops.plan.expressions import Operation
from dask_zarrops.plan.views import applied
from dask_zarrops.reducers.base import Statistic
from dask_zarrops.reducers.extremes import Extreme, Greatest, Least
from dask_zarrops.reducers.moments import Variance
from dask_zarrops.reducers.sums import Count, Mean, Sum


def sum(
    x: object,
    axis: Axis = None,
    *,
    weights: object = None,
    where: object = None,
    region: object = None,
    ignore: object = None,
    keepdims: bool = False,
    skipna: bool = False,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """The sum along some axes, as ``np.sum`` gives it, accumulated in 64 bits.

    Parameters
    ----------
    x : str, path, zarr store or array, dask array, xarray.DataArray, NumPy or CuPy array
        An OME-Zarr image means its full-resolution level, with one result for each channel.
    axis : int, str or a sequence of them, optional
        The axes to reduce, by number or by dimension name. By default, all.
    weights, where : optional
        Any kind of source that broadcasts to ``x``: by dimension name where both have names, and
        otherwise as in NumPy. Each value is multiplied by its weight, and left out where ``where``
        is false or zero.
    region : tuple of slices, optional
        The part of the array to use. Chunks outside it are not read.
    ignore : number or tuple of numbers, optional
        Values to leave out. Masked elements are always left out.
    keepdims : bool
        Keep the reduced axes, with length 1.
    skipna : bool
        Leave NaN out. Otherwise a NaN makes its result NaN.
    decode : bool, optional
        For a path or zarr array with a CF scale, offset or missing value: True takes the values
        that xarray gives, and False the stored ones. By default a packed array is decoded.
    storage_options : dict, optional
        Passed to fsspec for the sources that are URLs.

    Returns
    -------
    dask.array.Array
        Of NumPy's dtype. A large result has many blocks.

    Examples
    --------
    >>> sum([[1, 2], [3, 4]], axis=0, weights=[[10], [1]]).compute()
    array([13, 24])
    """
    operands = open_operands(x, axis, where, region, ignore, decode, storage_options, weights)
    statistic = sum_of(operands, skipna)
    return _lazy(operands, statistic, statistic.dtype, keepdims)


def mean(
    x: object,
    axis: Axis = None,
    *,
    weights: object = None,
    where: object = None,
    region: object = None,
    ignore: object = None,
    keepdims: bool = False,
    skipna: bool = False,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """The mean, or with weights what ``np.average`` gives. The arguments are those of :func:`sum`.

    It is NaN where there are no values.

    Examples
    --------
    >>> mean([[1, 2], [3, float("nan")]], axis=0, skipna=True).compute()
    array([2., 2.])
    """
    operands = open_operands(x, axis, where, region, ignore, decode, storage_options, weights)
    _check_unambiguous(operands, weights)
    statistic = mean_of(operands, skipna)
    return _lazy(operands, statistic, statistic.dtype, keepdims)


def var(
    x: object,
    axis: Axis = None,
    *,
    weights: object = None,
    ddof: float = 0,
    where: object = None,
    region: object = None,
    ignore: object = None,
    keepdims: bool = False,
    skipna: bool = False,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """The variance, as ``np.var`` gives it. The other arguments are those of :func:`sum`.

    The divisor is the number of values, or the sum of their weights, less ``ddof``. So a weight of
    2 is the same as a value that occurs twice. A negative weight makes its result NaN.

    Examples
    --------
    >>> var([[1, 2], [3, 6]], axis=0).compute()
    array([1., 4.])
    """
    operands = open_operands(x, axis, where, region, ignore, decode, storage_options, weights)
    return _spread(operands, ddof, skipna, keepdims, is_root=False)


def std(
    x: object,
    axis: Axis = None,
    *,
    weights: object = None,
    ddof: float = 0,
    where: object = None,
    region: object = None,
    ignore: object = None,
    keepdims: bool = False,
    skipna: bool = False,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """The standard deviation: the square root of :func:`var`.

    Examples
    --------
    >>> std([[1, 2], [3, 6]], axis=0).compute()
    array([1., 2.])
    """
    operands = open_operands(x, axis, where, region, ignore, decode, storage_options, weights)
    return _spread(operands, ddof, skipna, keepdims, is_root=True)


def min(
    x: object,
    axis: Axis = None,
    *,
    where: object = None,
    region: object = None,
    ignore: object = None,
    keepdims: bool = False,
    skipna: bool = False,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """The least value. The arguments are those of :func:`sum`.

    Where there are no values it is NaN, or a ValueError if the dtype has none.

    Examples
    --------
    >>> min([[0, 2], [3, 1]], axis=1, ignore=0).compute()
    array([2, 1])
    """
    operands = open_operands(x, axis, where, region, ignore, decode, storage_options)
    return _extreme(operands, Least(operands.first.dtype, bool(skipna)), keepdims)


def max(
    x: object,
    axis: Axis = None,
    *,
    where: object = None,
    region: object = None,
    ignore: object = None,
    keepdims: bool = False,
    skipna: bool = False,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """The greatest value. See :func:`min`.

    Examples
    --------
    >>> max([[0, 2], [3, 1]], axis=0, keepdims=True).compute()
    array([[3, 2]])
    """
    operands = open_operands(x, axis, where, region, ignore, decode, storage_options)
    return _extreme(operands, Greatest(operands.first.dtype, bool(skipna)), keepdims)


def count(
    x: object,
    axis: Axis = None,
    *,
    where: object = None,
    region: object = None,
    ignore: object = None,
    keepdims: bool = False,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """How many elements are not NaN, masked or left out. The arguments are those of :func:`sum`.

    Examples
    --------
    >>> count([[1, float("nan")], [0, 4]], axis=1, where=[False, True]).compute()
    array([0, 1])
    """
    operands = open_operands(x, axis, where, region, ignore, decode, storage_options)
    return _lazy(operands, Count(), np.dtype(np.int64), keepdims)


def _lazy(
    operands: Operands,
    statistic: Statistic,
    dtype: DType,
    keepdims: bool,
    change: Callable[[Aggregation], Aggregation] | None = None,
) -> Array:
    return LazyResult(operands, statistic, change).array("values", dtype, keepdims=bool(keepdims))


def _check_unambiguous(operands: Operands, weights: object) -> None:
    """Raise if 1-D weights fit two axes: ``np.average`` takes the reduced one, and we the last."""
    shape = operands.first.shape
    reduced = [axis for axis in range(len(shape) - 1) if axis not in operands.kept]
    if isinstance(weights, list | tuple | np.ndarray | Array) and np.ndim(weights) == 1:
        is_one_other = len(reduced) == 1 and len(shape) - 1 in operands.kept
        if is_one_other and 1 < len(weights) == shape[reduced[0]]:
            raise ValueError(
                f"weights of length {len(weights)} fit both axis {reduced[0]} and the last; "
                "say which with a new axis, as in [:, None] or [None, :]"
            )


def _product_dtype(operands: Operands) -> DType:
    dtype, weights = operands.first.dtype, operands.sources.weights
    return np.result_type(dtype, weights.dtype) if weights else dtype


def _inexact_dtype(operands: Operands) -> DType:
    dtype = _product_dtype(operands)
    return dtype if operands.first.dtype.kind == "f" else np.result_type(dtype, np.float64)


def sum_of(operands: Operands, skipna: bool) -> Sum:
    return Sum(np.empty(0, _product_dtype(operands)).sum().dtype, skipna)


def mean_of(operands: Operands, skipna: bool) -> Mean:
    is_weighted = operands.sources.weights is not None
    return Mean(_inexact_dtype(operands), skipna, _product_dtype(operands), is_weighted)


def _spread(operands: Operands, ddof: float, skipna: bool, keepdims: bool, is_root: bool) -> Array:
    statistic = variance_of(operands, ddof, skipna, is_root)
    return _lazy(operands, statistic, statistic.dtype, keepdims, _without_negative_weights)


def variance_of(operands: Operands, ddof: float, skipna: bool, is_root: bool) -> Variance:
    if not isinstance(ddof, Real) or not isfinite(ddof):
        raise TypeError(f"ddof must be a finite number, not {ddof!r}")
    dtype = _inexact_dtype(operands)
    is_nanvar = skipna and operands.first.dtype.kind == "f"
    return Variance(dtype, bool(skipna), float(ddof), ulp(0) if is_nanvar else -inf, is_root)


def _without_negative_weights(aggregation: Aggregation) -> Aggregation:
    """Turn negative weights into NaN: running means divide by their sum, which could reach zero."""
    terms = aggregation.terms
    if terms.weights is None or terms.weights.dtype.kind in "bu":
        return aggregation
    weights = applied(Operation(_nan_if_negative, "weights"), terms.weights)
    return replace(aggregation, terms=replace(terms, weights=weights))


def _nan_if_negative(weights: Block) -> Block:
    return np.where(weights < 0, np.nan, weights)


def _extreme(operands: Operands, reducer: Least, keepdims: bool) -> Array:
    return _lazy(operands, extreme_of(operands, reducer), reducer.dtype, keepdims)


def extreme_of(operands: Operands, reducer: Least) -> Extreme:
    word, dtype = "maximum" if reducer.is_greatest else "minimum", reducer.dtype
    if not operands.cell_size:
        raise ValueError(f"there are no values to take the {word} of: a reduced axis is empty")
    message = f"some result has no values to take the {word} of, and {dtype} has no NaN"
    return Extreme(reducer, "" if dtype.kind == "f" else message)
