"""A plate as one array, so that one read gives each image's summary and that of them all."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dask_zarrops.api.stats.operands import Operands
from dask_zarrops.api.stats.summaries.plate_summary import PlateSummary
from dask_zarrops.api.stats.summaries.summary import Summary
from dask_zarrops.config import Settings
from dask_zarrops.errors import SourceError
from dask_zarrops.frontends.opening import Opened, Options, open_numbers
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.expressions import Constant
from dask_zarrops.plan.views import ArrayView, cast, concatenated
from dask_zarrops.reducers.groups.grouping import Grouping
from dask_zarrops.storage.grid import whole
from dask_zarrops.storage.opening import find_node
from dask_zarrops.storage.plates import Field, fields_in


@dataclass(frozen=True, eq=False)
class _Image:
    field: Field
    view: ArrayView
    """With the channels first."""
    channels: list[str]


@dataclass(frozen=True, eq=False)
class Plate:
    """An OME-Zarr plate as one array, with the fields and then all the channels as its first axes.

    Where fields differ in shape or in channels, the gaps are filled in and left out again by
    ``where``.
    """

    images: list[_Image]
    channels: list[str]
    sources: Terms[Opened]

    @classmethod
    def at(
        cls,
        place: object,
        settings: Settings,
        region: object,
        decode: bool | None,
        options: Options,
    ) -> "Plate":
        images = [
            _image_of(field, open_numbers(field.array, settings, options, decode).cropped(region))
            for field in fields_in(find_node(place, options))
        ]
        channels = list(dict.fromkeys(channel for image in images for channel in image.channels))
        ndim = max(len(image.view.shape) for image in images)
        views = [_with_ndim(image.view, ndim) for image in images]
        shape = tuple(map(max, zip(*(view.shape[1:] for view in views))))
        dtype = np.result_type(*{view.dtype for view in views})

        def stacked(parts: Sequence[ArrayView]) -> Opened:
            laid_out = (_laid_out(*pair, channels, shape) for pair in zip(parts, images))
            return Opened(settings, concatenated(list(laid_out), 0))

        values = stacked([cast(view, dtype) for view in views])
        values = replace(values, channels=tuple(channels), channel_axis=1)
        if all(view.shape == (len(channels), *shape) for view in views):
            return cls(images, channels, Terms((values,)))
        is_stored = stacked([_constant(np.True_, view.shape) for view in views])
        return cls(images, channels, Terms((values,), where=is_stored))

    def operands(self, kept: tuple[int, ...], ignore: object) -> Operands:
        checked = Operands.of(self.sources.columns, None, None, ignore)
        return replace(checked, sources=self.sources, grouping=Grouping(kept))

    def finish(self) -> partial[PlateSummary]:
        """Return what makes the result from the summaries by field and channel, and by channel."""
        sizes = np.zeros((len(self.images), len(self.channels)), np.int64)
        rows = []
        for number, image in enumerate(self.images):
            for channel in map(self.channels.index, image.channels):
                sizes[number, channel] = np.prod(image.view.shape[1:])
                rows.append((number, channel))
        names = [(image.field.well, image.field.name) for image in self.images]
        return partial(_finished, names, rows, sizes)


def _image_of(field: Field, source: Opened) -> _Image:
    view, axis = source.view, source.channel_axis
    if view is None:
        raise SourceError(
            f"{field.array.location.label} has chunks of several sizes; summarize it alone"
        )
    others = [other for other in range(len(view.shape)) if other != axis]
    names = source.channels or ("value",)
    view = view.spread([axis, *others], (len(names), *(view.shape[other] for other in others)))
    seen, channels = Counter[str](), []
    for name in names:
        seen[name] += 1
        channels.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return _Image(field, view, channels)


def _with_ndim(view: ArrayView, ndim: int) -> ArrayView:
    first, *others = whole(view.shape)
    return view.indexed((first, *[None] * (ndim - len(view.shape)), *others))


def _constant(value: np.generic, shape: Shape) -> ArrayView:
    return ArrayView.filled(Constant(value), shape, value.dtype)


def _laid_out(view: ArrayView, image: _Image, channels: list[str], shape: Shape) -> ArrayView:
    """Return an image's view as one row of the plate's array, with zeros for what it lacks."""
    zero = view.dtype.type(0)
    for axis, length in enumerate(shape, 1):
        lacking = (*view.shape[:axis], length - view.shape[axis], *view.shape[axis + 1 :])
        view = concatenated([view, _constant(zero, lacking)], axis)
    if image.channels != channels:
        by_channel = {
            c: view.indexed((range(n, n + 1), *whole(shape))) for n, c in enumerate(image.channels)
        }
        view = concatenated([by_channel.get(c, _constant(zero, (1, *shape))) for c in channels], 0)
    return view.indexed((None, *whole(view.shape)))


def _finished(
    names: list[tuple[str, str]],
    rows: list[tuple[int, int]],
    sizes: Any,
    each: Summary,
    overall: Summary,
) -> PlateSummary:
    """Return the plate's summary, in which the gaps that were filled in do not count as missing."""
    each = replace(each, missing=sizes - each.count)
    overall = replace(overall, missing=sizes.sum(axis=0) - overall.count)
    return PlateSummary(overall, each, tuple(names), tuple(rows))
