"""``histogram``, ``histogram2d`` and ``histogramdd``."""

from collections.abc import Sequence
from math import isnan, prod
from operator import itemgetter
from typing import Any

import dask
from dask.array.core import Array, broadcast_to

from dask_zarrops.config import Settings, current_settings
from dask_zarrops.kernels.blocks import DType, is_narrow
from dask_zarrops.reducers.bins import check_bin_count, checked_bins, checked_range
from dask_zarrops.rewrite.results import lazy_array
from dask_zarrops.stats.binning import Binning, Dimension
from dask_zarrops.stats.sources import Axis, Options, Source, open_source, scanned


def histogram(
    x: Any,
    bins: Any = 10,
    range: Any = None,
    density: bool = False,
    weights: Any = None,
    *,
    axis: Axis = None,
    region: Any = None,
    ignore: Any = None,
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
    region : tuple of slices, optional
        The part of the array to use. Chunks outside it are not read.
    ignore : number, optional
        A value to leave out. Masked elements are always left out.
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
    source = open_source(x, current_settings(), storage_options)
    options = axis, region, ignore, storage_options
    counts, edges = _lazy([source], [bins], [range], density, weights, False, *options)
    return counts, edges[0]


def histogram2d(
    x: Any,
    y: Any,
    bins: Any = 10,
    range: Any = None,
    density: bool = False,
    weights: Any = None,
    *,
    axis: Axis = None,
    region: Any = None,
    ignore: Any = None,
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
        region=region,
        ignore=ignore,
        storage_options=storage_options,
    )
    return counts, edges[0], edges[1]


def histogramdd(
    sample: Any,
    bins: Any = 10,
    range: Any = None,
    density: bool = False,
    weights: Any = None,
    *,
    axis: Axis = None,
    region: Any = None,
    ignore: Any = None,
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
    density, weights, axis, region, storage_options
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
        sources = [open_source(column, settings, storage_options) for column in sample]
    else:
        sources = _columns(open_source(sample, settings, storage_options))
    count = len(sources)
    bins = [bins] * count if _length(bins) is None else bins
    range = [None] * count if range is None else range
    if _length(bins) != count or _length(range) != count:
        raise ValueError(f"bins and range must have one entry for each of the {count} dimensions")
    return _lazy(
        sources, bins, range, density, weights, True, axis, region, ignore, storage_options
    )


def dimension_for(bins: Any, limits: Any, dtype: DType, settings: Settings) -> Dimension:
    """Check the bins and the range. Lazy ones are computed now."""
    if _is_lazy(bins) or _is_lazy(limits):
        bins, limits = dask.compute(bins, limits)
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


def _columns(table: Source) -> list[Source]:
    if len(table.shape) == 1:
        return [table]
    if len(table.shape) != 2 or isnan(table.shape[1]) or not 0 < table.shape[1] <= 32:
        raise ValueError(
            f"sample must be a sequence of arrays or have shape (N, D), not {table.shape}"
        )
    array = table.as_array()  # Slicing one dask array shares each block between its columns.
    return [Source(table.settings, array=array[:, i]) for i in range(table.shape[1])]


def _lazy(
    sources: list[Source],
    bins: Sequence[Any],
    ranges: Sequence[Any],
    density: bool,
    weights: Any,
    joint: bool,
    axis: Axis,
    region: Any,
    ignore: Any,
    storage_options: Options,
) -> tuple[Array, list[Any]]:
    settings = sources[0].settings
    dimensions = tuple(
        dimension_for(b, r, s.dtype, settings) for b, r, s in zip(bins, ranges, sources)
    )
    check_bin_count(prod(dimension.size for dimension in dimensions), settings.max_bins)
    if len({str(source.shape) for source in sources}) > 1:
        raise ValueError(f"the arrays must have one shape, not {[s.shape for s in sources]}")
    if weights is not None:
        weights = open_source(
            weights, settings, storage_options if _is_url(weights) else None, "biufc"
        )
        sources = [*sources, _broadcast(weights, sources[0])]
    sources = [source.cropped(region) for source in sources]
    first, kept = sources[0], sources[0].kept_axes(axis)
    few = first.has_few_values if weights is None else is_narrow(first.dtype)
    binning = Binning(
        dimensions,
        None if weights is None else weights.dtype,
        bool(density),
        tuple(first.shape[a] for a in kept),
        joint,
        tabulated=few and not joint and not dimensions[0].is_known,
    )
    known = [binning.bins_of(d).edges.copy() if d.is_known else None for d in dimensions]
    columns = _aligned(sources) if binning.by_rows else []
    graph, key = scanned("histogram", binning, first, kept, ignore, columns, len(dimensions))
    edges = [
        lazy_array(graph, key, f"edges-{n}", itemgetter(n), (d.size + 1,), binning.edges_dtype(d))
        if found is None
        else found
        for n, (d, found) in enumerate(zip(dimensions, known), 1)
    ]
    return lazy_array(graph, key, "counts", itemgetter(0), binning.shape, binning.dtype), edges


def _is_url(value: Any) -> bool:
    return isinstance(value, str) and "://" in value


def _broadcast(weights: Source, like: Source) -> Source:
    """By dimension name where both have names, and otherwise as NumPy does."""
    by_name = weights.names and like.names and set(weights.names) <= set(like.names) - {None}
    if str(weights.shape) == str(like.shape) and not (by_name and weights.names != like.names):
        return weights
    array, mismatch = weights.as_array(), f"{weights.shape} do not broadcast to {like.shape}"
    if by_name and weights.names and like.names:
        array = array.transpose([weights.names.index(n) for n in like.names if n in weights.names])
        array = array[tuple(slice(None) if name in weights.names else None for name in like.names)]
    array = array[(None,) * (len(like.shape) - array.ndim)]
    lengths = list(zip(array.shape, like.shape))
    if array.ndim > len(like.shape) or any(isnan(n) or ours not in (1, n) for ours, n in lengths):
        raise ValueError(f"weights of shape {mismatch}")
    chunks = like.as_array().chunks
    array = array.rechunk(tuple(c if ours == n else (1,) for c, (ours, n) in zip(chunks, lengths)))
    return Source(like.settings, array=broadcast_to(array, like.shape, chunks=chunks))


def _aligned(sources: list[Source]) -> list[Array]:
    """The sources as dask arrays with the same blocks. Those read from Zarr can take any."""
    if any(map(isnan, sources[0].shape)):
        arrays = [source.as_array() for source in sources]
        if len({array.numblocks for array in arrays}) > 1:
            raise ValueError("arrays of unknown chunk sizes must have the same number of blocks")
        return arrays
    chunks = max((source.as_array() for source in sources), key=lambda a: a.npartitions).chunks
    return [source.as_array(chunks) for source in sources]
