"""``histogram``, ``histogram2d`` and ``histogramdd``."""

from collections.abc import Sequence
from dataclasses import replace
from math import isnan, prod
from typing import Any

import dask
from dask.array.core import Array

from dask_zarrops.api.stats.lazy import LazyResult
from dask_zarrops.api.stats.operands import Operands
from dask_zarrops.config import Settings, current_settings
from dask_zarrops.frontends.opening import Axis, Opened, Options, open_numbers
from dask_zarrops.kernels.blocks import DType, host_values, is_narrow
from dask_zarrops.reducers.binning import Binning, Dimension
from dask_zarrops.reducers.bins import check_bin_count, checked_bins, checked_range

_FEW_CELLS = 256
_LARGE_CELL = 1 << 16


def histogram(
    x: object,
    bins: Any = 10,
    range: Any = None,
    density: bool = False,
    weights: object = None,
    *,
    axis: Axis = None,
    where: object = None,
    region: object = None,
    ignore: object = None,
    decode: bool | None = None,
    storage_options: Options = None,
) -> tuple[Array, Any]:
    """The histogram that ``np.histogram`` gives on the whole array.

    Parameters
    ----------
    x : str, path, zarr store or array, dask array, xarray.DataArray, NumPy or CuPy array
        An OME-Zarr image means its full-resolution level, with one result for each channel.
    bins : int or array_like
        The number of equal bins, or their edges.
    range : (float, float), optional
        The span of equal bins. By default the data's own, over all results, which takes a second
        pass unless the values have 8 or 16 bits.
    density : bool
        Scale so that the integral is 1.
    weights : array_like, optional
        Any kind of source that broadcasts to ``x``. They are added in 64 bits.
    axis : int, str or a sequence of them, optional
        The axes to reduce, by number or by dimension name. By default, all.
    where : optional
        Any kind of source that broadcasts to ``x``. Elements are left out where it is false or zero.
    region : tuple of slices, optional
        The part of the array to use. Chunks outside it are not read.
    ignore : number or tuple of numbers, optional
        Values to leave out. Masked elements are always left out.
    decode : bool, optional
        For a path or zarr array with a CF scale, offset or missing value: True takes the values
        that xarray gives, and False the stored ones. By default a packed array is decoded.
    storage_options : dict, optional
        Passed to fsspec when ``x`` is a URL.

    Returns
    -------
    counts : dask.array.Array
        The kept axes, then the bins.
    edges : numpy.ndarray or dask.array.Array
        Lazy only when they depend on the data.

    Examples
    --------
    >>> counts, edges = histogram([1, 2, 9], bins=2, range=(0, 10))
    >>> counts.compute(), edges
    (array([2, 1]), array([ 0.,  5., 10.]))
    """
    source = open_numbers(x, current_settings(), storage_options, decode)
    operands = Operands.of(
        [source], axis, region, ignore, storage_options, weights, where, decode, of_histogram=True
    )
    counts, edges = _lazy(operands, [bins], [range], density, joint=False)
    return counts, edges[0]


def histogram2d(
    x: object,
    y: object,
    bins: Any = 10,
    range: Any = None,
    density: bool = False,
    weights: object = None,
    *,
    axis: Axis = None,
    where: object = None,
    region: object = None,
    ignore: object = None,
    decode: bool | None = None,
    storage_options: Options = None,
) -> tuple[Array, Any, Any]:
    """The joint histogram of two arrays of one shape, as ``np.histogram2d`` gives it.

    See :func:`histogramdd`.

    Examples
    --------
    >>> histogram2d([0, 1, 1], [0, 1, 1], bins=2)[0].compute()
    array([[1., 0.],
           [0., 2.]])
    """
    if _length(bins) not in (None, 1, 2):
        bins = [bins, bins]
    counts, edges = histogramdd(
        (x, y),
        bins,
        range,
        density,
        weights,
        axis=axis,
        where=where,
        region=region,
        ignore=ignore,
        decode=decode,
        storage_options=storage_options,
    )
    return counts, edges[0], edges[1]


def histogramdd(
    sample: Any,
    bins: Any = 10,
    range: Any = None,
    density: bool = False,
    weights: object = None,
    *,
    axis: Axis = None,
    where: object = None,
    region: object = None,
    ignore: object = None,
    decode: bool | None = None,
    storage_options: Options = None,
) -> tuple[Array, list[Any]]:
    """The joint histogram of several arrays, as ``np.histogramdd`` gives it.

    Parameters
    ----------
    sample : sequence of sources, or one source of shape (N, D)
        The sources have one shape, of any number of dimensions.
    bins : int, or a sequence with a number or an array of edges for each dimension
    range : sequence, optional
        A pair or None for each dimension.
    density, weights, axis, where, region, decode, storage_options
        As in :func:`histogram`.
    ignore : number, optional
        Leaves out the places where any of the arrays has this value.

    Returns
    -------
    counts : dask.array.Array
        Of float64, as in NumPy.
    edges : list

    Examples
    --------
    >>> histogramdd(([0, 1], [0, 0], [5, 5]), bins=[2, 1, 1])[0].compute().ravel()
    array([1., 1.])
    """
    settings = current_settings()
    if isinstance(sample, list | tuple) and not all(isinstance(s, int | float) for s in sample):
        sources = [open_numbers(column, settings, storage_options, decode) for column in sample]
    else:
        sources = _columns(open_numbers(sample, settings, storage_options, decode))
    count = len(sources)
    bins = [bins] * count if _length(bins) is None else bins
    range = [None] * count if range is None else range
    if _length(bins) != count or _length(range) != count:
        raise ValueError(f"bins and range must have one entry for each of the {count} dimensions")
    operands = Operands.of(
        sources, axis, region, ignore, storage_options, weights, where, decode, of_histogram=True
    )
    return _lazy(operands, bins, range, density, joint=True)


def edges_of(lazy: LazyResult, binning: Binning) -> list[Any]:
    """Return each dimension's edges, which are lazy only if they depend on the data."""
    return [
        binning.bins_of(dimension).edges.copy()
        if dimension.is_known
        else lazy.edges(number, dimension.size + 1, binning.edges_dtype(dimension))
        for number, dimension in enumerate(binning.dimensions)
    ]


def dimension_for(bins: Any, limits: Any, dtype: DType, settings: Settings) -> Dimension:
    """Check the bins and the range. Lazy ones are computed now."""
    if _is_lazy(bins) or _is_lazy(limits):
        bins, limits = dask.compute(bins, limits)
    bins, limits = host_values((bins, limits))
    checked = checked_bins(bins, settings.max_bins)
    uniform = limits is not None and isinstance(checked, int)
    return Dimension(checked, checked_range(limits) if uniform else None, dtype)


def _is_lazy(value: Any) -> bool:
    ends = value if isinstance(value, list | tuple) and len(value) == 2 else [value]
    return any(map(dask.is_dask_collection, ends))


def _length(value: Any) -> int | None:
    try:
        return None if isinstance(value, str) else len(value)
    except TypeError:
        return None


def _columns(table: Opened) -> list[Opened]:
    if len(table.shape) == 1:
        return [table]
    if len(table.shape) != 2 or isnan(table.shape[1]) or not 0 < table.shape[1] <= 32:
        raise ValueError(
            f"sample must be a sequence of arrays or have shape (N, D), not {table.shape}"
        )
    if table.view is None:  # Slicing one dask array shares each block between its columns.
        table = Opened(table.settings, array=table.as_array())
    return [table.cropped((slice(None), column)) for column in range(table.shape[1])]


def _lazy(
    operands: Operands, bins: Sequence[Any], ranges: Sequence[Any], density: bool, joint: bool
) -> tuple[Array, list[Any]]:
    sources, settings = operands.sources.columns, operands.first.settings
    dimensions = tuple(
        dimension_for(b, r, s.dtype, settings) for b, r, s in zip(bins, ranges, sources)
    )
    check_bin_count(prod(dimension.size for dimension in dimensions), settings.max_bins)
    weights = operands.sources.weights
    binning = Binning(dimensions, weights.dtype if weights else None, bool(density), joint)
    if binning.needs_extents and not joint and _has_small_tables(operands, binning):
        binning = replace(binning, tabulated=True)
    lazy = LazyResult(operands, binning)
    edges = edges_of(lazy, binning)
    return lazy.array("counts", binning.dtype, after=binning.shape), edges


def _has_small_tables(operands: Operands, binning: Binning) -> bool:
    """Whether every cell's table of values can be held until the range is known."""
    first, cells = operands.first, operands.cells
    few = first.has_few_values if binning.weights is None else is_narrow(first.dtype)
    fits = replace(binning, tabulated=True).nbytes(cells) <= first.settings.max_state_bytes
    return few and (cells <= _FEW_CELLS or (fits and operands.cell_size >= _LARGE_CELL))
