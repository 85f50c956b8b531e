"""Recognising the arrays of other libraries: netCDF under xarray, h5py's datasets, and ngff-zarr's."""

import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.errors import SourceError
from dask_zarrops.frontends.graph.tasks import Unfusable
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.storage.backends.spans import FileStamp
from dask_zarrops.storage.codecs.chunks import DirectCodec
from dask_zarrops.storage.foreign import Foreign, ForeignArray, Storage, layout_in_blocks
from dask_zarrops.storage.hdf5.lookups import Lookups
from dask_zarrops.storage.opening import find_node

_NETCDF_LIBRARIES = {"NetCDF4ArrayWrapper": "netCDF4", "H5NetCDFArrayWrapper": "h5py"}
_PLAIN_OPTIONS = {
    *("clobber", "format", "persist"),
    *("decode_vlen_strings", "invalid_netcdf", "phony_dims"),
}
"""The options for opening a netCDF file that change neither its numbers nor where they come from."""


class Reading(NamedTuple):
    """How stock reads an array."""

    layer: str
    block_shape: Shape
    lock: Any = None


def is_foreign(holder: object) -> bool:
    return _kind_of(holder) in _RECOGNISERS


def path_of(holder: Any) -> str | None:
    """Return the file or the folder that an array of one of these libraries is in."""
    kind = _kind_of(holder)
    if kind == ("h5py", "Dataset"):
        return holder.file.filename if holder else None
    if kind == ("ngff_zarr", "_ZarristaArrayAdapter"):
        return getattr(holder, "store_path", None) and os.path.join(
            holder.store_path, holder.node_path
        )
    return str(holder.datastore._filename) if kind in _RECOGNISERS else None


def foreign_array(holder: Any, reading: Reading) -> ForeignArray:
    """Describe another library's array from what it has in memory, without opening its file."""
    dtype, shape = np.dtype(holder.dtype), holder.shape
    if dtype.kind not in "biuf" or not dtype.isnative or dtype.metadata or not shape or 0 in shape:
        raise Unfusable(f"the source is empty, has no axes, or has {dtype} values")
    layout = layout_in_blocks(shape, dtype, reading.block_shape)
    common = {"identity": reading.layer, "layout": layout, "lock": reading.lock or nullcontext()}
    return ForeignArray.of(_RECOGNISERS[_kind_of(holder)](holder, common))


def _kind_of(holder: object) -> tuple[str, str]:
    return type(holder).__module__.partition(".")[0], type(holder).__name__


@dataclass(eq=False, kw_only=True)
class _Variable(Foreign):
    """A variable of a netCDF file that xarray has opened."""

    name: str
    library: str
    lookups: Lookups = field(default_factory=Lookups)

    def storage(self) -> Storage:
        with self.holder.wrapper.datastore.lock:  # h5py and netCDF4 may share one HDF5.
            return self.lookups.storage(self.path, self.name, self.library)


@dataclass(frozen=True, eq=False)
class _Sliced:
    """Lets plain slices index xarray's wrapper of a variable, which takes only its own indexers."""

    wrapper: Any

    def __getitem__(self, index: tuple[slice, ...]) -> Any:
        return self.wrapper[import_module("xarray.core.indexing").BasicIndexer(index)]


def _variable(wrapper: Any, common: dict[str, Any]) -> Foreign:
    store, manager = wrapper.datastore, wrapper.datastore._manager
    if store._mode != "r":
        raise Unfusable("its file is open for writing")
    path = manager._args[0] if type(manager).__name__ == "CachingFileManager" else None
    options = {name for name, value in getattr(manager, "_kwargs", {}).items() if value}
    if store.is_remote or not (isinstance(path, str) and os.path.isabs(path)):
        raise Unfusable("its file is not a local one that was opened by its path")
    if others := options - _PLAIN_OPTIONS:
        raise Unfusable(f"its file was opened with {min(others)}")
    name = "/".join(["", *filter(None, (store._group or "").split("/")), wrapper.variable_name])
    library = _NETCDF_LIBRARIES[type(wrapper).__name__]
    return _Variable(
        holder=_Sliced(wrapper), path=path, label=path + name, name=name, library=library, **common
    )


@dataclass(eq=False, kw_only=True)
class _Dataset(Foreign):
    lookups: Lookups = field(default_factory=Lookups)

    def storage(self) -> Storage:
        """Return where the chunks are, if the path and the name still lead to this very dataset.

        Its file may have been opened from another folder, and links may have given it a wrong name.
        """
        with self.lock, suppress(OSError, RuntimeError, ValueError):
            dataset, file = self.holder, self.holder.file
            is_at_path = FileStamp.of(file.id.get_vfd_handle()).is_same_file(
                FileStamp.of(self.path)
            )
            if is_at_path and file.get(dataset.name) == dataset:
                return self.lookups.storage(self.path, dataset.name, "h5py")
        return Storage()


def _dataset(dataset: Any, common: dict[str, Any]) -> Foreign:
    file = dataset.file
    if file.mode != "r" or file.swmr_mode:
        raise Unfusable("its file is open for writing")
    if file.driver != "sec2" or dataset.is_virtual or dataset.external or not dataset.name:
        raise Unfusable("its values are not all in one local file")
    path = os.path.abspath(file.filename)
    return _Dataset(holder=dataset, path=path, label=path + dataset.name, **common)


@dataclass(eq=False, kw_only=True)
class _ImageLevel(Foreign):
    """A Zarr array that ngff-zarr reads through zarrista, which hides its format."""

    def storage(self) -> Storage:
        return self._storage

    @cached_property
    def _storage(self) -> Storage:
        with suppress(SourceError, OSError):
            array = find_node(self.path).stored()
            is_known = isinstance(array.layout.codec, DirectCodec)
            return Storage(array.layout.chunk_shape, array if is_known else None)
        return Storage()


def _image_level(adapter: Any, common: dict[str, Any]) -> Foreign:
    if not (path := path_of(adapter)):
        raise Unfusable("ngff-zarr does not read it from a local folder")
    return _ImageLevel(holder=adapter, path=path, label=path, **common)


_RECOGNISERS: dict[tuple[str, str], Callable[[Any, dict[str, Any]], Foreign]] = {
    **{("xarray", name): _variable for name in _NETCDF_LIBRARIES},
    ("h5py", "Dataset"): _dataset,
    ("ngff_zarr", "_ZarristaArrayAdapter"): _image_level,
}
