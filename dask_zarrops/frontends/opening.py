"""The one opener: from whatever a function was given to a view of stored arrays, or a dask array."""

import operator
import sys
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import inf, isnan, prod
from typing import Any, TypeAlias

import numpy as np
import zarr
from dask.array.core import Array, asanyarray, from_array
from dask.base import tokenize

from dask_zarrops.config import Settings
from dask_zarrops.errors import NotCarriedWarning, SourceError
from dask_zarrops.execute.blocks import resident_array, sliced_array, view_array
from dask_zarrops.frontends.files import file_hierarchy
from dask_zarrops.frontends.graph.layers.reads import unpacked
from dask_zarrops.frontends.graph.results import as_graph_array
from dask_zarrops.frontends.graph.tracing.tracer import lineage_of
from dask_zarrops.kernels.blocks import DType, HostArray, Shape, is_narrow, native, on_device
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.expressions import Operation
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.plan.views import ArrayView, applied, index_for
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.paths import is_place
from dask_zarrops.storage.grid import grown
from dask_zarrops.storage.hdf5.files import check_sources, is_h5py_object, load_filters
from dask_zarrops.storage.hierarchy import Hierarchy
from dask_zarrops.storage.metadata.cf import missing_values_in, packing_in
from dask_zarrops.storage.metadata.layout import IrregularGridError
from dask_zarrops.storage.metadata.nodes import array_over
from dask_zarrops.storage.metadata.packed import Packed
from dask_zarrops.storage.opening import StoredNode, find_array, find_node

Axis: TypeAlias = int | str | Sequence[int | str] | None
Options: TypeAlias = dict[str, Any] | None

_MAX_CHANNELS = 1 << 20


@dataclass(frozen=True, eq=False)
class Opened:
    """A function's input: a view of stored arrays, a dask array, or both, with its metadata."""

    settings: Settings
    view: ArrayView | None = None
    array: Array | None = None
    scattered: Terms[ArrayView] | None = None
    """For an array that was reshaped or masked: views that have its values, in other places."""
    stored: StoredArray | None = None
    """The stored array, if the input was a path or a zarr array."""
    is_resident: bool = False
    """Whether its blocks are slices of an array in memory."""
    names: tuple[Hashable, ...] | None = None
    labels: Mapping[Hashable, Any] = field(default_factory=dict)
    """xarray's indexes."""
    channels: tuple[str, ...] | None = None
    channel_axis: int | None = None
    packing: Packed | None = None
    """How to unpack it, if its metadata says that the stored values are not the real ones."""
    is_decoded: bool = False
    """Whether it was packed, so that NaN stands for its missing values."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Of an array that was given by its path."""

    @property
    def shape(self) -> Shape:
        """NaN along an axis whose chunk sizes are unknown."""
        return self._placed.shape

    @property
    def dtype(self) -> DType:
        return native(self._placed.dtype)

    @property
    def has_few_values(self) -> bool:
        view = self.scattered.columns[0] if self.scattered else self.view
        return view.has_few_values if view else is_narrow(self.dtype)

    @property
    def direct_view(self) -> ArrayView | None:
        """The view, if it is made of slices of stored arrays alone."""
        is_direct = self.view and all(part.is_slice_of_stored for part in self.view.inputs)
        return self.view if is_direct else None

    @property
    def _placed(self) -> ArrayView | Array:
        return self.view or self.array

    def cropped(self, region: object) -> "Opened":
        if region is None:
            return self
        unknown = any(map(isnan, self.shape))
        index = index_for(region, tuple(0 if isnan(n) else n for n in self.shape))
        stays = self.axes_within(region)
        in_dask = tuple(region) if isinstance(region, list) else region
        in_dask = in_dask if unknown else tuple(map(_as_slice, index))
        cropped = replace(
            self,
            view=self.view and self.view.indexed(index),
            array=None if self.array is None or self.direct_view else self.array[in_dask],
            scattered=None,
            names=self.names and tuple(self.names[axis] for axis in stays),
        )
        if self.channels is None or self.channel_axis not in stays:
            return replace(cropped, channels=None, channel_axis=None)
        channels = self.channels[_as_slice(index[self.channel_axis])]
        return replace(cropped, channels=channels, channel_axis=stays.index(self.channel_axis))

    def with_axes(self, order: Sequence[int | None]) -> "Opened":
        """Return it with all its axes in a new order, where None adds one of length 1."""
        if list(order) == list(range(len(self.shape))):
            return self
        view, array = self.view, self.array
        if view is not None:
            view = view.spread(order, tuple(1 if a is None else view.shape[a] for a in order))
        if array is not None:
            array = array.transpose([axis for axis in order if axis is not None])
            array = array[tuple(None if axis is None else slice(None) for axis in order)]
        return Opened(self.settings, view, array, is_resident=self.is_resident)

    def mapped(self, operation: Operation, dtype: DType) -> "Opened":
        """Return the source after an elementwise operation that gives this dtype."""
        view, array = self.view and applied(operation, self.view), self.array
        if array is not None:
            meta = np.empty((0,) * array.ndim, dtype)
            name = f"zarr-convert-{tokenize(array.name, operation.token)}"
            array = array.map_blocks(operation.function, name=name, meta=meta, **operation.keywords)
        return replace(self, view=view, array=array, scattered=None, stored=None, packing=None)

    def kept_axes(self, axis: Axis) -> tuple[int, ...]:
        """The axes that a reduction over ``axis`` leaves."""
        ndim = len(self.shape)
        if axis is None:
            return () if self.channel_axis is None else (self.channel_axis,)
        reduced = self.axis_numbers(axis)
        kept = tuple(a for a in range(ndim) if a not in reduced)
        if any(isnan(self.shape[a]) for a in kept):
            raise ValueError(
                "a kept axis has unknown chunk sizes; call compute_chunk_sizes() first"
            )
        return kept

    def axis_numbers(self, axis: Axis) -> tuple[int, ...]:
        is_several = isinstance(axis, Sequence | np.ndarray) and not isinstance(axis, str)
        axes: Any = axis if is_several else [axis]
        numbers = [self._number(one) for one in axes]
        return np.lib.array_utils.normalize_axis_tuple(numbers, len(self.shape), "axis")

    def axes_within(self, region: object) -> list[int]:
        """The axes that a region leaves."""
        lengths = tuple(0 if isnan(n) else n for n in self.shape)
        index = index_for(() if region is None else region, lengths)
        return [axis for axis, entry in enumerate(index) if isinstance(entry, range)]

    def cell_size(self, kept: tuple[int, ...]) -> float:
        """The number of elements behind each result, or infinity if it is not known."""
        size = prod(length for axis, length in enumerate(self.shape) if axis not in kept)
        return inf if isnan(size) else size

    def as_array(self, chunks: Chunks | Shape | None = None) -> Array:
        if self.array is not None and not self.direct_view:
            return self.array if chunks in (None, self.array.chunks) else self.array.rechunk(chunks)
        assert self.view is not None
        self.view.check_size(self.settings.max_chunk_bytes)
        block = grown(
            self.view.chunk_shape(), self.shape, self.dtype, self.settings.batch_bytes // 4
        )
        return view_array(self.view, block if chunks is None else chunks)

    def _number(self, axis: Any) -> int:
        if not isinstance(axis, str):
            return operator.index(axis)
        if not self.names or self.names.count(axis) != 1:
            known = (
                f"its dimensions are {self.names}" if self.names else "its dimensions have no names"
            )
            raise ValueError(f"the source has no single dimension named {axis!r}; {known}")
        return self.names.index(axis)


def open_numbers(
    x: object,
    settings: Settings,
    storage_options: Options = None,
    decode: bool | None = False,
    kinds: str = "biuf",
) -> Opened:
    """Open a source whose dtype must be of one of these kinds, and unpack it as ``decode`` says."""
    source = open_source(x, settings, storage_options)
    if source.dtype.kind not in kinds:
        raise NotNumericError(
            f"statistics need real numbers, but the array's dtype is {source.dtype}"
        )
    return decoded(source, decode)


def decoded(source: Opened, decode: bool | None) -> Opened:
    """Return a packed array with xarray's values, unless ``decode`` is False."""
    if (packed := _to_decode(source, decode)) is None:
        return source
    source = replace(source, is_decoded=True)
    if source.view is None:
        return replace(source, array=packed.variable_of(source.array).data, packing=None)
    view = unpacked(source.view, packed.variable_of(np.empty(0, source.dtype)))
    array = None if source.direct_view else packed.variable_of(source.array).data
    return replace(source, view=view, array=array, stored=None, packing=None)


def zero_where_missing(source: Opened, decode: bool | None) -> Opened:
    """Return a mask or labels in their own dtype, with zero for what their metadata calls missing."""
    packed = _to_decode(source, decode)
    if not (missing_values := missing_values_in(packed.attributes) if packed else []):
        return source
    return source.mapped(
        Operation(_zeroed, "mask the fill value", {"missing_values": missing_values}), source.dtype
    )


def _zeroed(values: HostArray, missing_values: list[Any]) -> HostArray:
    return np.where(np.isin(values, missing_values), values.dtype.type(0), values)


def _to_decode(source: Opened, decode: bool | None) -> Packed | None:
    """Return the packing to undo, if any.

    By default a fill value that may be only the format's is data, and with True it is missing.
    """
    if decode not in (None, True, False):
        raise TypeError(f"decode must be True, False or None, not {decode!r}")
    packed = source.packing
    if packed is None or source.dtype.kind not in "iuf":
        return None
    return packed if decode or (decode is None and packed.changes) else None


class NotNumericError(SourceError, TypeError):
    pass


def open_source(
    x: Any, settings: Settings, storage_options: Options = None, to_write: bool = False
) -> Opened:
    """Open anything that stands for an array, without reading a chunk.

    With ``to_write``, an OME-Zarr image is refused, since only one level would be written.
    """
    if isinstance(x, StoredNode):
        return _in_zarr(x, x, settings)
    if in_file := file_hierarchy(x, settings, must_be_array=True):
        return _in_file(in_file, settings)
    if isinstance(x, zarr.Array | zarr.Group) or is_place(x):
        located = (find_node if to_write else find_array)(x, storage_options)
        return _in_zarr(x, located, settings)
    if xarray := sys.modules.get("xarray"):
        if isinstance(x, xarray.DataArray | xarray.Variable):
            # An array that xarray has not loaded would be read whole by asking for its data.
            lazy = x.chunks is None and not getattr(x, "variable", x)._in_memory
            data = (x.chunk("auto") if lazy else x).data
            source = open_source(data, settings, to_write=to_write)
            return replace(source, names=tuple(x.dims), labels=dict(getattr(x, "indexes", {})))
        if isinstance(x, xarray.Dataset):
            one = f"pass one variable of the Dataset: {', '.join(map(str, x.data_vars))}"
            whole = "to write a Dataset, use zo.copy(ds, path); or "
            raise SourceError(whole + one if to_write else one)
    if (array := as_graph_array(x)) is not None:
        return _traced(array, settings)
    if hasattr(x, "to_dask_array"):
        return open_source(x.to_dask_array(), settings)
    if not isinstance(x, np.ndarray) and not on_device(x):
        if all(hasattr(x, name) for name in ("shape", "dtype", "chunks")):
            return _sliced(x, settings)
        if hasattr(x, "todense"):
            return Opened(settings, array=asanyarray(x))
        x = np.asanyarray(x)  # A netCDF4 variable gives a masked array.
    block_bytes = settings.batch_bytes
    if to_write:
        block_bytes //= 8
    elif on_device(x):
        block_bytes *= 32
    return Opened(settings, array=resident_array(x, block_bytes), is_resident=True)


def _in_zarr(x: Any, located: StoredNode, settings: Settings) -> Opened:
    source, packing = _stored(x, located, settings), Packed.at(located.location, located.node)
    return replace(
        source, attributes=located.node.attributes, packing=packing if packing.attributes else None
    )


def _in_file(hierarchy: Hierarchy, settings: Settings) -> Opened:
    for gap in hierarchy.gaps:
        warnings.warn(gap, NotCarriedWarning, stacklevel=2)
    stored, names = hierarchy.arrays[""], hierarchy.nodes[""].dimension_names
    packing = hierarchy.packings[""] if hierarchy.packings[""].attributes else None
    source = Opened(settings, ArrayView.of(stored), stored=stored)
    if hierarchy.lazy:
        source = _traced(hierarchy.lazy[""], settings)
    return replace(source, names=names, packing=packing, attributes=hierarchy.nodes[""].attributes)


def _sliced(x: Any, settings: Settings) -> Opened:
    """Open an h5py dataset, or anything else that reads when it is sliced."""
    source = _traced(from_array(x, name=False, asarray=False), settings)
    if not is_h5py_object(x):
        return source
    check_sources(x)
    load_filters()
    attributes = packing_in(x.attrs)
    return replace(source, packing=Packed(x.name, attributes) if attributes else None)


def _traced(array: Array, settings: Settings) -> Opened:
    lineage = lineage_of(array, settings)
    if lineage is None:
        return Opened(settings, array=array)
    if lineage.reorderings:
        scattered = Terms((lineage.view,), selection=lineage.selection)
        return Opened(settings, array=array, scattered=scattered)
    return Opened(settings, lineage.view, array)


def _stored(x: Any, located: StoredNode, settings: Settings) -> Opened:
    names = located.dimension_names
    try:
        stored = located.stored()
    except IrregularGridError:
        array: Any = x  # Only zarr 3.2 and later have such grids, and read_chunk_sizes.
        if not isinstance(array, zarr.Array):
            array = array_over(located.node.document, located.location.store_path())
        blocks = sliced_array(
            array, f"zarr-read-{tokenize(array)}", array.read_chunk_sizes, array.dtype
        )
        return Opened(settings, array=blocks, names=names)
    source = Opened(settings, ArrayView.of(stored), stored=stored, names=names)
    image = located.image
    if image is None or image.channel_axis is None or image.channel_axis >= len(source.shape):
        return source
    if source.shape[image.channel_axis] > _MAX_CHANNELS:
        raise SourceError(
            f"{located.location.label} claims {source.shape[image.channel_axis]:,} channels"
        )
    channels = tuple(map(image.channel_name, range(source.shape[image.channel_axis])))
    return replace(source, channels=channels, channel_axis=image.channel_axis)


def _as_slice(entry: range | int) -> Any:
    if not isinstance(entry, range):
        return entry
    if not entry:
        return slice(0)
    return slice(entry.start, entry.stop if entry.stop >= 0 else None, entry.step)
