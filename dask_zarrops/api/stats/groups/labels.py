"""Opening the labels of a ``groupby``, and lining them up with the array."""

import sys
from dataclasses import dataclass, replace
from math import isnan, prod
from numbers import Number
from typing import Any

import numpy as np

from dask_zarrops.api.stats.operands import cropped_like, lined_up, options_for
from dask_zarrops.config import Settings
from dask_zarrops.execute.blocks import resident_array
from dask_zarrops.frontends.opening import Axis, Opened, Options, decoded, open_source
from dask_zarrops.kernels.blocks import Block, DType, HostArray, native, on_device, to_host
from dask_zarrops.kernels.generic.labels import distinct_labels
from dask_zarrops.reducers.groups.grouping import check_label_count
from dask_zarrops.reducers.groups.slots import places_in

_LABEL_KINDS = "biufmMSUTO"


@dataclass(frozen=True, eq=False)
class Labels:
    """The array that labels the elements, and the labels of the groups to report."""

    source: Opened
    """With the array's axes, of length 1 along the kept ones."""
    shown: HostArray | None
    """The result's labels, if they are known without reading anything."""
    sought: HostArray | None
    """The same as the source has them: sorted, of its dtype, and perhaps codes."""
    codes: HostArray | None = None
    """The source's values, if they are positions in ``shown``."""


def open_labels(
    by: Any, x: Opened, axis: Axis, decode: bool | None, storage_options: Options
) -> tuple[Opened, HostArray | None, tuple[int, ...]]:
    """The labels with the array's axes, their values if those are in memory, and the reduced axes."""
    if by is None or isinstance(by, Number | dict):
        raise TypeError(f"by must be an array of labels, not {by!r}")
    if isinstance(by, str) and by.partition(".")[0] in x.labels and not by.endswith(".zarr"):
        raise TypeError(f"by must be the labels themselves, such as x[{by!r}], not their name")
    values = _in_memory(by)
    if values is None:
        source = decoded(open_source(by, x.settings, options_for(by, storage_options)), decode)
        source = without_lone_channel(source, x) if axis is None else source
        if source.view is None and _has_objects(source.dtype):
            array = source.as_array()
            meta = np.ma.empty((0,) * array.ndim, object)
            source = replace(source, array=array.map_blocks(_masked_objects, meta=meta))
    else:
        # Labels left on a device would draw the values there from the host.
        is_beside_x = on_device(by) and on_device(getattr(x.array, "_meta", None))
        source = _resident(by if is_beside_x else values, x.settings)
        source = replace(
            source, names=getattr(by, "dims", None), labels=dict(getattr(by, "indexes", {}))
        )
    if source.dtype.kind not in _LABEL_KINDS:
        raise TypeError(
            f"labels must be real numbers, booleans, strings or dates, not {source.dtype}"
        )
    reduced = _reduced_axes(source, x, axis)
    keeps_axes = len(reduced) < len(x.shape)
    if keeps_axes and any(map(isnan, (*x.shape, *source.shape))):
        raise ValueError("the array has unknown chunk sizes; call compute_chunk_sizes() first")
    order = [reduced.index(a) if a in reduced else None for a in range(len(x.shape))]
    if values is not None:
        values = values.transpose([by_axis for by_axis in order if by_axis is not None])
        values = values[tuple(None if by_axis is None else slice(None) for by_axis in order)]
    source = replace(source.with_axes(order), labels=source.labels)
    return lined_up("by", source, x), values, reduced


def without_lone_channel(labels: Opened, image: Opened | None) -> Opened:
    """Drop the axis of channels that OME-Zarr labels keep, with length 1 and perhaps no name."""
    channel = labels.channel_axis
    if channel is None and image is not None and len(labels.shape) == len(image.shape):
        channel = image.channel_axis
    if channel is None or not labels.shape[channel] == 1 < len(labels.shape):
        return labels
    return labels.cropped((slice(None),) * channel + (0,))


def _reduced_axes(by: Opened, x: Opened, axis: Axis) -> tuple[int, ...]:
    """The array's axis for each of the labels'."""
    names, ndim = by.names or (), len(by.shape)
    requested = None if axis is None else x.axis_numbers(axis)
    if names and x.names and None not in names and set(names) <= set(x.names):
        reduced = x.axis_numbers([str(name) for name in names])
        if requested is not None and set(requested) != set(reduced):
            raise ValueError(f"by has the dimensions {names}, which are not those of axis={axis!r}")
    elif names and x.names and requested is None and None not in (*names, *x.names):
        raise ValueError(f"the dimensions of by, {names}, are not all among {x.names}; pass axis=")
    elif requested is not None:
        reduced = requested
    else:
        reduced = tuple(range(max(0, len(x.shape) - ndim), len(x.shape)))
    expected = tuple(x.shape[a] for a in reduced)
    if not ndim or str(expected) != str(by.shape):
        raise ValueError(
            f"by has shape {by.shape}, but the axes that it labels, {reduced}, have shape {expected}; "
            "pass axis= to say which it labels"
        )
    return reduced


def _in_memory(by: Any) -> HostArray | None:
    """Return the labels as a NumPy array, or None if they are stored or lazy."""
    xarray, pandas = sys.modules.get("xarray"), sys.modules.get("pandas")
    if xarray and isinstance(by, xarray.DataArray | xarray.Variable):
        is_loaded = getattr(by, "variable", by)._in_memory and by.chunks is None
        return _in_memory(by.data) if is_loaded else None
    is_pandas = pandas and isinstance(
        by, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    )
    if not (is_pandas or on_device(by) or isinstance(by, np.ndarray | list | tuple | range)):
        return None
    values = np.asanyarray(to_host(by))
    if is_pandas and values.dtype.kind == "f" and not isinstance(by.dtype, np.dtype):
        codes, distinct = by.factorize()  # Integers became floats, for the sake of a NaN.
        if len(distinct):
            return np.ma.masked_array(np.asarray(distinct)[codes], codes < 0)
    if isinstance(by, list | tuple) and values.dtype.kind in "fSU":
        objects = np.array(by, object)  # NumPy rounds large integers, and spells NaN among strings.
        is_same = (values.astype(object) == objects) | (values != values)
        values = values if is_same.all() else objects
    if _has_objects(values.dtype):
        return _masked_objects(values)
    return values.astype(native(values.dtype), copy=False)


def _has_objects(dtype: DType) -> bool:
    return dtype.kind == "O" or hasattr(dtype, "na_object")


def _masked_objects(values: HostArray) -> HostArray:
    """Return objects with None and NaN masked, since those cannot be sorted among strings."""
    data, pandas = np.ma.getdata(values).astype(object, copy=False), sys.modules.get("pandas")
    missing = pandas.isna(data) if pandas else np.equal(data, np.array(None)) | (data != data)
    return np.ma.masked_array(data, missing | np.ma.getmaskarray(values))


def _resident(values: Block, settings: Settings) -> Opened:
    return Opened(settings, array=resident_array(values, settings.batch_bytes), is_resident=True)


def labels_in(
    source: Opened, values: HostArray | None, requested: object, x: Opened, region: Any
) -> Labels:
    """Return the labels within a region.

    Those in memory become codes, unless they are plain numbers and as many as a volume's.
    """
    settings, source = x.settings, cropped_like(source, x, region)
    shown = None if requested is None else _checked(requested, source.dtype)
    if values is None:
        if shown is not None:
            check_label_count(shown.size, settings.max_labels)
        return Labels(source, shown, None if shown is None else _as_stored(shown, source.dtype))
    if region is not None:
        cropped = cropped_like(_resident(values, settings), x, region)
        values = cropped.as_array().compute(scheduler="sync")
    assert values is not None
    try:
        unmasked, repeats = _without_repeats(values)
        shown = distinct_labels(unmasked) if shown is None else shown
    except TypeError as error:
        raise TypeError(f"the labels cannot be sorted: {error}") from None
    check_label_count(shown.size, settings.max_labels)
    sought = _as_stored(shown, values.dtype)
    is_plain = values.dtype.kind in "biuf" and not np.ma.isMaskedArray(values)
    if is_plain and prod(values.shape) * 4 > settings.batch_bytes:
        return Labels(source, shown, sought)
    codes = np.full(values.shape, -1, np.int32)
    codes[~np.ma.getmaskarray(values)] = places_in(sought, unmasked)[repeats]
    return Labels(_resident(codes, settings), shown, np.arange(shown.size, dtype=np.int32), codes)


def _without_repeats(values: HostArray) -> tuple[HostArray, HostArray | slice]:
    """Return the unmasked labels, and an index that puts back any repeats that were dropped.

    Only objects have their repeats dropped, because they sort slowly.
    """
    flat = np.ma.compressed(values)
    if flat.dtype.kind != "O":
        return flat, slice(None)
    places = {label: place for place, label in enumerate(dict.fromkeys(flat))}
    return np.fromiter(places, object), np.fromiter(map(places.get, flat), np.intp)


def _checked(requested: Any, dtype: DType) -> HostArray:
    is_integers = isinstance(requested, list | tuple | set) and set(map(type, requested)) == {int}
    # NumPy would round a list with both small integers and ones above int64.
    is_unsigned = dtype == np.uint64 and is_integers and min(requested) >= 0
    listed = list(requested) if isinstance(requested, set) else to_host(requested)
    labels = np.array(listed, np.uint64 if is_unsigned else None)
    if labels.ndim != 1:
        raise ValueError(f"labels must be a 1-D sequence, not of shape {labels.shape}")
    is_other_kind = (labels.dtype.kind in "biuf") != (dtype.kind in "biuf")
    if labels.size and is_other_kind and "O" not in (dtype.kind, labels.dtype.kind):
        raise TypeError(f"labels are {labels.dtype}, but by holds {dtype}")
    if dtype.kind in "mM" and labels.dtype.kind not in "mM":
        labels = labels.astype(dtype.kind + "8" if labels.size else dtype)
    return distinct_labels(labels)


def _as_stored(shown: HostArray, dtype: DType) -> HostArray:
    """Return labels in a dtype in which they compare exactly with the source's.

    For a source of floats, they are rounded first.
    """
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
