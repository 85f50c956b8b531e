"""Turning whatever was passed as ``x`` into something to scan."""

import operator
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf, isnan, prod
from typing import Any, TypeAlias

import numpy as np
import zarr
from dask.array.core import Array, from_array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes

from dask_zarrops.config import Settings
from dask_zarrops.errors import LimitError, SourceError
from dask_zarrops.kernels.blocks import DType, is_narrow, native, on_device
from dask_zarrops.rewrite.lineage import lineage_of
from dask_zarrops.rewrite.replay import replay
from dask_zarrops.rewrite.results import as_graph_array
from dask_zarrops.scan.blocks import grown, resident_array, sliced_array, view_array
from dask_zarrops.scan.passes import Blocks, Statistic, statistic_graph
from dask_zarrops.scan.plan import BlockScan, ChunkScan, Query
from dask_zarrops.scan.views import ArrayView, index_for
from dask_zarrops.storage.backends.paths import is_place
from dask_zarrops.storage.hdf5.files import is_h5py_object, missing_sources
from dask_zarrops.storage.metadata.layout import IrregularGridError
from dask_zarrops.storage.metadata.ome import Image
from dask_zarrops.storage.opening import find_array

Axis: TypeAlias = int | str | Sequence[int | str] | None
Options: TypeAlias = dict[str, Any] | None

_GROUP_OVERHEAD_BYTES = 1024
_MAX_CHANNELS = 1 << 20


@dataclass(frozen=True, eq=False)
class Source:
    """A view where the values can be read straight from Zarr, or else a dask array."""

    settings: Settings
    view: ArrayView | None = None
    array: Array | None = None
    """With a view as well, the view has the same values but not in the same places."""
    names: tuple[Any, ...] | None = None
    channels: tuple[str, ...] | None = None
    channel_axis: int | None = None

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._placed.shape

    @property
    def dtype(self) -> DType:
        return native(self._placed.dtype)

    @property
    def has_few_values(self) -> bool:
        return self.view.has_few_values if self.view else is_narrow(self.dtype)

    @property
    def _placed(self) -> Any:
        return self.view if self.array is None else self.array

    def cropped(self, region: Any) -> "Source":
        if region is None:
            return self
        unknown = any(map(isnan, self.shape))
        index = index_for(region, tuple(0 if isnan(n) else n for n in self.shape))
        stays = [axis for axis, entry in enumerate(index) if isinstance(entry, range)]
        if self.array is None:
            cropped = replace(self, view=self._placed.indexed(index))
        else:
            index_in_dask = tuple(region) if isinstance(region, list) else region
            if not unknown:
                index_in_dask = tuple(map(_as_slice, index))
            cropped = replace(self, view=None, array=self.array[index_in_dask])
        names = self.names and tuple(self.names[axis] for axis in stays)
        if self.channels is None or self.channel_axis not in stays:
            return replace(cropped, names=names, channels=None, channel_axis=None)
        channels = self.channels[_as_slice(index[self.channel_axis])]
        return replace(
            cropped, names=names, channels=channels, channel_axis=stays.index(self.channel_axis)
        )

    def kept_axes(self, axis: Axis) -> tuple[int, ...]:
        """The axes that a reduction over ``axis`` leaves."""
        ndim = len(self.shape)
        if axis is None:
            return () if self.channel_axis is None else (self.channel_axis,)
        given = (
            axis
            if isinstance(axis, Sequence | np.ndarray) and not isinstance(axis, str)
            else [axis]
        )
        reduced = np.lib.array_utils.normalize_axis_tuple(
            [self._number(a) for a in given], ndim, "axis"
        )
        kept = tuple(a for a in range(ndim) if a not in reduced)
        if any(isnan(self.shape[a]) for a in kept):
            raise ValueError(
                "a kept axis has unknown chunk sizes; call compute_chunk_sizes() first"
            )
        return kept

    def group_size(self, kept: tuple[int, ...]) -> float:
        """The number of elements behind each result, or infinity if it is not known."""
        size = prod(length for axis, length in enumerate(self.shape) if axis not in kept)
        return inf if isnan(size) else size

    def as_array(self, chunks: Any = None) -> Array:
        if self.array is not None:
            return self.array if chunks in (None, self.array.chunks) else self.array.rechunk(chunks)
        view: ArrayView = self._placed
        view.check_size(self.settings.max_chunk_bytes)
        block = grown(view.chunk_shape(), view.shape, view.dtype, self.settings.batch_bytes // 4)
        return view_array(view, block if chunks is None else chunks)

    def _number(self, axis: Any) -> int:
        if not isinstance(axis, str):
            return operator.index(axis)
        if not self.names or self.names.count(axis) != 1:
            known = (
                f"its dimensions are {self.names}" if self.names else "its dimensions have no names"
            )
            raise ValueError(f"the source has no single dimension named {axis!r}; {known}")
        return self.names.index(axis)


def open_source(
    x: Any, settings: Settings, storage_options: Options = None, kinds: str = "biuf"
) -> Source:
    source = _opened(x, settings, storage_options)
    if source.dtype.kind not in kinds:
        raise NotNumericError(
            f"statistics need real numbers, but the array's dtype is {source.dtype}"
        )
    return source


class NotNumericError(SourceError, TypeError):
    pass


def _opened(x: Any, settings: Settings, storage_options: Options) -> Source:
    if isinstance(x, zarr.Array | zarr.Group) or is_place(x):
        return _stored(x, settings, storage_options)
    if xarray := sys.modules.get("xarray"):
        if isinstance(x, xarray.DataArray | xarray.Variable):
            # An array that xarray has not loaded would be read whole by asking for its data.
            lazy = x.chunks is None and not getattr(x, "variable", x)._in_memory
            data = (x.chunk("auto") if lazy else x).data
            return replace(_opened(data, settings, None), names=tuple(x.dims))
        if isinstance(x, xarray.Dataset):
            raise SourceError(
                f"pass one variable of the Dataset: {', '.join(map(str, x.data_vars))}"
            )
    if (array := as_graph_array(x)) is not None:
        x = array
        lineage = lineage_of(x)
        if lineage is None or any(p.array.layout.dtype.kind == "c" for p in lineage.view.segments):
            return Source(settings, array=x)
        return Source(settings, lineage.view, x if lineage.shuffles else None)
    if hasattr(x, "to_dask_array"):
        return _opened(x.to_dask_array(), settings, None)
    if not isinstance(x, np.ndarray) and not on_device(x):
        if all(
            hasattr(x, name) for name in ("shape", "dtype", "chunks")
        ):  # Such as an HDF5 dataset.
            for source in missing_sources(x) if is_h5py_object(x) else ():
                warnings.warn(
                    f"{x.name}: its source {source} is missing, so that part is fill", stacklevel=2
                )
            return Source(settings, array=from_array(x, name=False))
        x = np.asarray(x)
    if x.dtype.hasobject:
        raise NotNumericError(f"statistics need real numbers, but the array's dtype is {x.dtype}")
    block_bytes = settings.batch_bytes * (32 if on_device(x) else 1)
    return Source(settings, array=resident_array(x, block_bytes))


def _stored(x: Any, settings: Settings, storage_options: Options) -> Source:
    found = find_array(x, storage_options)
    try:
        source = Source(settings, ArrayView.of(found.stored()), names=found.dimension_names)
    except IrregularGridError:
        array = (
            x
            if isinstance(x, zarr.Array)
            else zarr.open_array(x, mode="r", storage_options=storage_options)
        )
        blocks = sliced_array(
            array, f"zarr-read-{tokenize(array)}", array.read_chunk_sizes, array.dtype
        )
        return Source(settings, array=blocks, names=found.dimension_names)
    image: Image | None = found.image
    if image is None or image.channel_axis is None or image.channel_axis >= len(source.shape):
        return source
    if source.shape[image.channel_axis] > _MAX_CHANNELS:
        raise SourceError(
            f"{found.location.label} claims {source.shape[image.channel_axis]:,} channels"
        )
    channels = tuple(map(image.channel_name, range(source.shape[image.channel_axis])))
    return replace(source, channels=channels, channel_axis=image.channel_axis)


def _as_slice(entry: range | int) -> Any:
    if not isinstance(entry, range):
        return entry
    return (
        slice(entry.start, entry.stop if entry.stop >= 0 else None, entry.step)
        if entry
        else slice(0)
    )


def scanned(
    label: str,
    statistic: Statistic,
    source: Source,
    kept: tuple[int, ...],
    ignore: Any,
    columns: Sequence[Array] = (),
    samples: int = 1,
) -> tuple[HighLevelGraph, str]:
    """The graph of a statistic and its result's key. ``columns`` are arrays to scan side by side."""
    settings = source.settings
    kept_shape = tuple(source.shape[axis] for axis in kept)
    _check_state(statistic, source, kept)
    ignore = _checked_ignore(ignore)
    if source.view is not None and not columns and (source.array is None or not kept):
        query = Query(tuple(segment.steps for segment in source.view.segments), ignore)
        return statistic_graph(label, statistic, ChunkScan(source.view, kept, settings), query)
    arrays = tuple(columns) or (source.as_array(),)
    scan = BlockScan(
        tuple(a.dtype for a in arrays), kept, kept_shape, settings, samples, bool(columns)
    )
    return statistic_graph(label, statistic, Blocks(scan, arrays, replay), Query(ignore=ignore))


def _checked_ignore(ignore: Any) -> Any:
    if ignore is None or isinstance(ignore, int | float | np.bool_ | np.integer | np.floating):
        return ignore
    raise TypeError(f"ignore must be one real number, not {ignore!r}")


def _check_state(statistic: Statistic, source: Source, kept: tuple[int, ...]) -> None:
    groups = prod(source.shape[axis] for axis in kept)
    each = statistic.state_bytes(int(min(source.group_size(kept), 1 << 62))) + _GROUP_OVERHEAD_BYTES
    if kept and groups * each > source.settings.max_state_bytes:
        raise LimitError(
            f"{groups:,} results along the kept axes need {format_bytes(groups * each)} of state, "
            f"over the limit of {format_bytes(source.settings.max_state_bytes)} in "
            "zarrops.max-state-size; take a slab at a time with region=, or rechunk so that the "
            "reduced axes are whole and use dask.array.quantile or map_blocks"
        )
