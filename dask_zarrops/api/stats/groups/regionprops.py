"""``regionprops``."""

from dataclasses import replace
from math import isnan

from dask.delayed import Delayed

from dask_zarrops.api.stats.groups.groupby import labelling_for
from dask_zarrops.api.stats.groups.labels import without_lone_channel
from dask_zarrops.api.stats.lazy import LazyResult
from dask_zarrops.api.stats.operands import Operands, check_coordinates, options_for
from dask_zarrops.config import current_settings
from dask_zarrops.frontends.opening import Opened, Options, open_numbers, zero_where_missing
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.reducers.base import Result
from dask_zarrops.reducers.groups.grouping import Grouping
from dask_zarrops.reducers.groups.objects import ObjectProperties


def regionprops(
    labels: object,
    image: object = None,
    *,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Delayed:
    """Measure every labelled object in one pass, as scikit-image's ``regionprops_table`` does.

    Parameters
    ----------
    labels : any kind of source
        Integers. Each positive one is an object, wherever its elements lie; the rest is background.
    image : any kind of source, optional
        Intensities of the same shape, with chunks of their own. It may have an axis of channels
        too: an OME-Zarr image's, one whose name the labels lack, or else the last.
    decode : bool, optional
        As in :func:`sum`, for the image.
    storage_options : dict, optional
        Passed to fsspec for the sources that are URLs.

    Returns
    -------
    dask.delayed.Delayed
        Of a dict of columns, with a row for each object in rising order: ``label``, ``area``,
        ``bbox-N`` and ``centroid-N``; and with an image ``intensity_mean``, ``intensity_std``,
        ``intensity_min`` and ``intensity_max``, each with ``-N`` for a channel.

    Examples
    --------
    >>> table = regionprops([[0, 7, 7], [2, 0, 7]], [[0, 1, 2], [5, 0, 6]]).compute()
    >>> table["label"], table["area"], table["intensity_mean"]
    (array([2, 7]), array([1., 3.]), array([5., 3.]))
    """
    settings = current_settings()

    def opened(argument: object, decode: bool | None) -> Opened | None:
        if argument is None:
            return None
        return open_numbers(argument, settings, options_for(argument, storage_options), decode)

    by, values = opened(labels, decode=False), opened(image, decode)
    if by is None or by.dtype.kind not in "iu":
        raise TypeError(
            f"labels must be integers, not {by and by.dtype}; a mask has to be labelled first"
        )
    by = zero_where_missing(by, decode)
    if not by.shape or any(map(isnan, by.shape)):
        raise ValueError(f"labels must have at least one axis, and known sizes, not {by.shape}")
    if values is not None:
        check_coordinates("labels", by, values)
    if values is not None and values.channel_axis is None and len(values.shape) == len(by.shape):
        channel = by.channel_axis
        is_placed = channel is not None and by.shape[channel] == 1 and not values.names
        values = replace(values, channel_axis=channel) if is_placed else values
    by = without_lone_channel(by, values)
    first, by, kept = (by, by, ()) if values is None else _channels_first(values, by)
    properties = ObjectProperties(len(by.shape) - len(kept), values.dtype if values else None)
    labelling = replace(labelling_for(by, None), only_positive=True)
    operands = Operands(Terms((first,), by=by), (), Grouping(kept, labelling))
    return LazyResult(operands, properties, keeps_axes=True).delayed("regionprops", _columns)


def _channels_first(image: Opened, labels: Opened) -> tuple[Opened, Opened, tuple[int, ...]]:
    """Return the image and the labels with the same axes, and ``(0,)`` if that has the channels."""
    names, label_names, ndim = image.names or (), labels.names or (), len(image.shape)
    channel = None if len(labels.shape) == ndim else image.channel_axis
    are_distinct = None not in label_names and len(set(label_names)) == len(label_names)
    is_named = bool(label_names) and are_distinct and set(label_names) <= set(names)
    if len(labels.shape) == ndim - 1 and channel is None:
        unmatched = [axis for axis, name in enumerate(names) if name not in label_names]
        channel = unmatched[0] if is_named and unmatched else ndim - 1
    if is_named:
        order = [names.index(name) for name in label_names]
    else:
        order = [axis for axis in range(ndim) if axis != channel]
    spatial_ndim = ndim if channel is None else ndim - 1
    if len(order) != spatial_ndim or tuple(image.shape[axis] for axis in order) != labels.shape:
        raise ValueError(
            f"the image has shape {image.shape} and the labels {labels.shape}; they must be the "
            "same, but for an axis of channels"
        )
    if channel is None:
        return image.with_axes(order), labels, ()
    return image.with_axes([channel, *order]), labels.with_axes([None, *range(ndim - 1)]), (0,)


def _columns(result: Result) -> dict[str, HostArray]:
    labels = result.labels
    assert labels is not None
    has_channels = result.fields["area"].ndim > 1
    fits = not labels.size or int(labels[-1]) < 2**63
    columns = {"label": labels.astype(int if fits else labels.dtype)}
    for name, values in result.fields.items():
        if has_channels:
            values = values.T if name.startswith("intensity") else values[0]
        if values.ndim == 1:
            columns[name] = values
        else:
            columns |= {f"{name}-{number}": column.copy() for number, column in enumerate(values.T)}
    return columns
