"""Opening the labels of a ``groupby``, and lining them up with the array."""

import sys
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from dask_zarrops.config import Settings
from dask_zarrops.kernels.blocks import DType, HostArray, native, on_device, to_host
from dask_zarrops.reducers.groups.labelled import check_label_count
from dask_zarrops.reducers.groups.slots import distinct_labels, places_in
from dask_zarrops.scan.blocks import resident_array
from dask_zarrops.sources import Axis, Options, Source, open_source
from dask_zarrops.stats.operands import cropped_like, lined_up, options_for

_LABEL_KINDS = "biufmMSUTO"


@dataclass(frozen=True, eq=False)
class Labels:
    source: Source
    """With the array's axes, of length 1 along the kept ones."""
    shown: HostArray | None
    """The result's labels, if they are known without reading anything."""
    sought: HostArray | None
    """The same as the source has them: sorted, of its dtype, and perhaps codes."""
    codes: HostArray | None = None
    """The source's values, if they are positions in ``shown``."""


def open_labels(
    by: Any, x: Source, axis: Axis, storage_options: Options
) -> tuple[Source, HostArray | None, tuple[int, ...]]:
    """The labels with the array's axes, their values if those are in memory, and the reduced axes."""
    if isinstance(by, str) and by in x.labels:
        raise TypeError(f"by must be the labels themselves, such as x[{by!r}], not their name")
    values = _in_memory(by)
    if values is None:
        source = open_source(by, x.settings, options_for(by, storage_options))
    else:
        source = _resident(values, x.settings)
        source = replace(
            source, names=getattr(by, "dims", None), labels=dict(getattr(by, "indexes", {}))
        )
    if source.dtype.kind not in _LABEL_KINDS:
        raise TypeError(
            f"labels must be real numbers, booleans, strings or dates, not {source.dtype}"
        )
    reduced = _reduced_axes(source, x, axis)
    if any(length != length for length in (*x.shape, *source.shape)) and len(reduced) < len(
        x.shape
    ):
        raise ValueError("the array has unknown chunk sizes; call compute_chunk_sizes() first")
    order = [reduced.index(a) if a in reduced else None for a in range(len(x.shape))]
    if values is not None:
        values = values.transpose([own for own in order if own is not None])
        values = values[tuple(None if own is None else slice(None) for own in order)]
    return (
        lined_up("by", replace(source.with_axes(order), labels=source.labels), x),
        values,
        reduced,
    )


def _reduced_axes(by: Source, x: Source, axis: Axis) -> tuple[int, ...]:
    """The array's axis for each of the labels'."""
    names, ndim, given = by.names or (), len(by.shape), None
    if axis is not None:
        given = x.axis_numbers(axis)
    if names and x.names and None not in names and set(names) <= set(x.names):
        reduced = x.axis_numbers([str(name) for name in names])
        if given is not None and set(given) != set(reduced):
            raise ValueError(f"by has the dimensions {names}, which are not those of axis={axis!r}")
    elif names and x.names and given is None and None not in (*names, *x.names):
        raise ValueError(f"the dimensions of by, {names}, are not all among {x.names}; pass axis=")
    else:
        reduced = (
            tuple(range(len(x.shape))[max(0, len(x.shape) - ndim) :]) if given is None else given
        )
    expected = tuple(x.shape[a] for a in reduced)
    if not ndim or str(expected) != str(by.shape):
        raise ValueError(
            f"by has shape {by.shape}, but the axes that it labels, {reduced}, have shape {expected}; "
            "pass axis= to say which it labels"
        )
    return reduced


def _in_memory(by: Any) -> HostArray | None:
    xarray, pandas = sys.modules.get("xarray"), sys.modules.get("pandas")
    if xarray and isinstance(by, xarray.DataArray | xarray.Variable):
        return (
            _in_memory(by.data)
            if getattr(by, "variable", by)._in_memory and by.chunks is None
            else None
        )
    is_pandas = pandas and isinstance(
        by, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    )
    if not (is_pandas or on_device(by) or isinstance(by, np.ndarray | list | tuple | range)):
        return None
    values = np.asanyarray(to_host(by))
    if values.dtype.kind == "O" and pandas:
        missing = pandas.isna(np.ma.getdata(values)) | np.ma.getmaskarray(values)
        return np.ma.masked_array(values, missing)
    if values.dtype.kind == "O":
        return np.ma.masked_where(np.equal(values, np.array(None)), values)
    return values.astype(native(values.dtype), copy=False)


def _resident(values: HostArray, settings: Settings) -> Source:
    return Source(settings, array=resident_array(values, settings.batch_bytes), is_resident=True)


def labels_in(
    source: Source, values: HostArray | None, wanted: object, x: Source, region: Any
) -> Labels:
    """Labels in memory become codes, unless they are plain numbers and as many as a volume's."""
    settings, source = x.settings, cropped_like(source, x, region)
    shown = None if wanted is None else _checked(wanted, source.dtype)
    if values is None:
        if shown is not None:
            check_label_count(shown.size, settings.max_labels)
        return Labels(source, shown, None if shown is None else _as_stored(shown, source.dtype))
    if region is not None:
        values = source.as_array().compute(scheduler="sync")
    assert values is not None
    try:
        shown = distinct_labels(values) if shown is None else shown
    except TypeError as error:
        raise TypeError(f"the labels cannot be sorted: {error}") from None
    check_label_count(shown.size, settings.max_labels)
    sought = _as_stored(shown, values.dtype)
    is_plain = values.dtype.kind in "biuf" and not np.ma.isMaskedArray(values)
    if is_plain and prod(values.shape) * 4 > settings.batch_bytes:
        return Labels(source, shown, sought)
    codes, has_label = np.full(values.shape, -1, np.int32), ~np.ma.getmaskarray(values)
    codes[has_label] = places_in(sought, np.ma.getdata(values)[has_label])
    return Labels(_resident(codes, settings), shown, np.arange(shown.size, dtype=np.int32), codes)


def _checked(wanted: Any, dtype: DType) -> HostArray:
    is_integers = isinstance(wanted, list | tuple | set) and all(type(n) is int for n in wanted)
    given = np.array(
        list(wanted) if isinstance(wanted, set) else to_host(wanted),
        np.uint64 if is_integers and wanted and min(wanted) >= 0 and dtype == np.uint64 else None,
    )
    if given.ndim != 1:
        raise ValueError(f"labels must be a 1-D sequence, not of shape {given.shape}")
    if (
        given.size
        and (given.dtype.kind in "biuf") != (dtype.kind in "biuf")
        and "O" not in (dtype.kind, given.dtype.kind)
    ):
        raise TypeError(f"labels are {given.dtype}, but by holds {dtype}")
    return distinct_labels(
        given.astype(dtype) if dtype.kind in "mM" and given.dtype.kind not in "mM" else given
    )


def _as_stored(shown: HostArray, dtype: DType) -> HostArray:
    """In a dtype in which they compare exactly with the source's. For floats, they are rounded first."""
    with np.errstate(all="ignore"):
        stored = shown.astype(dtype)
        is_same = dtype.kind == "f" or np.array_equal(stored.astype(shown.dtype), shown)
    if (
        is_same
        and np.all(stored[:-1] < stored[1:])
        and not (dtype.kind in "iu" and np.any(stored != shown))
    ):
        return stored
    common = np.result_type(shown, dtype)
    if common.kind == "f" and dtype.itemsize == 8:
        raise ValueError(f"by holds {dtype}, which cannot have every one of the labels {shown}")
    return shown.astype(common)
