"""Telling a file's format, and finding the arrays in one that is not Zarr."""

import os
from enum import Enum, auto
from typing import Any, NamedTuple

from dask_zarrops.config import Settings
from dask_zarrops.errors import SourceError, SourceNotFoundError
from dask_zarrops.frontends.combining import NETCDF_3, opened_raw
from dask_zarrops.frontends.datasets import dataset_hierarchy, variable_hierarchy
from dask_zarrops.storage.backends.paths import local_path, split_at_file
from dask_zarrops.storage.hdf5.files import is_hdf5
from dask_zarrops.storage.hdf5.opening import hdf5_hierarchy
from dask_zarrops.storage.hierarchy import Hierarchy
from dask_zarrops.storage.opening import listing, not_an_array
from dask_zarrops.storage.tiff import tiff_hierarchy

_TIFF = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"


class FileKind(Enum):
    HDF5 = auto()
    """Or netCDF-4."""
    NETCDF_3 = auto()
    TIFF = auto()


class InFile(NamedTuple):
    kind: FileKind
    path: str
    name: str
    """What is left of the source's path after the file's."""


def file_at(source: object) -> InFile | None:
    """Return the file that a path runs into, if that is of a kind that can be read."""
    full = local_path(source) if isinstance(source, str | os.PathLike) else None
    if not (full and (split := split_at_file(full))):
        return None
    path, name = split
    with open(path, "rb") as file:
        signature = file.read(4)
    if signature in _TIFF:
        return InFile(FileKind.TIFF, path, name)
    if signature in NETCDF_3:
        return InFile(FileKind.NETCDF_3, path, name)
    return InFile(FileKind.HDF5, path, name) if is_hdf5(path) else None


def file_hierarchy(source: object, settings: Settings, must_be_array: bool) -> Hierarchy | None:
    """Return what a path stands for, if it runs into an HDF5, netCDF or TIFF file."""
    if (file := file_at(source)) is None:
        return None
    kind, path, name = file
    if kind is FileKind.HDF5:
        return hdf5_hierarchy(path, name, must_be_array)
    if kind is FileKind.NETCDF_3:
        with opened_raw(path) as dataset:  # xarray opens it again for the tasks.
            return _in_netcdf_3(dataset, path, name, settings, must_be_array)
    if name:
        raise SourceError(f"{path} is a TIFF file, which has no member {name!r}")
    return tiff_hierarchy(path)


def _in_netcdf_3(
    dataset: Any, path: str, name: str, settings: Settings, must_be_array: bool
) -> Hierarchy:
    if name in dataset.variables:
        return variable_hierarchy(name, dataset.variables[name], settings)
    if name:
        raise SourceNotFoundError(f"{path} has no {name!r}; it holds {listing(dataset.variables)}")
    if must_be_array:
        raise not_an_array(path, list(dataset.variables))
    return dataset_hierarchy(dataset, settings)
