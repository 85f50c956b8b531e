"""The groups and variables of a netCDF-4 file, as h5netcdf tells them from HDF5's bookkeeping."""

import warnings
from importlib import import_module
from typing import Any

from dask_zarrops.errors import SourceError, SourceNotFoundError
from dask_zarrops.storage.hdf5.files import linked, stored_name
from dask_zarrops.storage.hdf5.layouts import has_own_fill
from dask_zarrops.storage.hdf5.members import add_values, is_zarr_name
from dask_zarrops.storage.hierarchy import Container, Hierarchy
from dask_zarrops.storage.netcdf import Variable, describe_variable, netcdf_group
from dask_zarrops.storage.reference import HDF5Reference

_SUFFIXES = (".nc", ".nc4", ".cdf")


def is_netcdf(file: Any, path: str) -> bool:
    """Only files written since 2016 say so themselves."""
    return (
        any(name in file.attrs for name in ("_NCProperties", "_nc3_strict"))
        or path.lower().endswith(_SUFFIXES)
        or any("_Netcdf4Dimid" in getattr(linked(file, name), "attrs", ()) for name in file)
    )


def netcdf_hierarchy(file: Any, path: str, name: str) -> Hierarchy:
    """``file`` is h5py's, and ``name`` is absolute."""
    found = Hierarchy(Container.NETCDF, is_consolidated=True)
    with (
        warnings.catch_warnings(action="ignore"),  # Of types that are reported here too.
        import_module("h5netcdf").File(file, "r", phony_dims="sort") as root,
    ):
        try:
            item = root[name] if name.strip("/") else root
        except KeyError:
            raise SourceNotFoundError(f"{path} has no variable or group {name!r}") from None
        _visit(found, file, HDF5Reference(path, name), "", item)
    found.is_consolidated = not found.nodes[""].is_array
    return found


def _visit(found: Hierarchy, file: Any, route: HDF5Reference, path: str, item: Any) -> None:
    if not hasattr(item, "groups"):
        return _add_variable(found, file, route, path, item)
    found.nodes[path] = netcdf_group(found, route.name, item.attrs)
    for name, member in (*item.variables.items(), *item.groups.items()):
        inner = f"{path}/{name}".lstrip("/")
        try:
            if not is_zarr_name(name):
                raise SourceError(f"{inner}: Zarr does not allow that name")
            further = HDF5Reference(route.path, f"{route.name.rstrip('/')}/{name}")
            _visit(found, file, further, inner, member)
        except SourceError as error:
            found.not_carried.append(str(error))


def _add_variable(found: Hierarchy, file: Any, at: HDF5Reference, path: str, variable: Any) -> None:
    dataset = file[name := stored_name(file, at.name)]
    # One that has fewer records than its unlimited dimension is fill in the rest.
    shape = None if variable.shape == dataset.shape else variable.shape
    document = add_values(found, HDF5Reference(at.path, name, shape), path, dataset)
    if shape and dataset.dtype.kind in "iuf" and not has_own_fill(dataset):
        gap = (
            f"{at.name}: it has no fill value, so the records that were never written are zeros, as "
            "with h5netcdf; the netCDF4 library gives its default fill value there"
        )
        found.gaps.append(gap)
        found.not_carried.append(gap)
    describe_variable(found, path, document, Variable(at.name, variable.dimensions, variable.attrs))
