"""The groups and variables of a netCDF-4 file, as h5netcdf tells them from HDF5's bookkeeping."""

import warnings
from importlib import import_module
from typing import Any

from dask_zarrops.errors import SourceError, SourceNotFoundError
from dask_zarrops.storage.hdf5.files import datasets_in, linked, stored_name
from dask_zarrops.storage.hdf5.layouts import has_own_fill
from dask_zarrops.storage.hdf5.members import add_values, is_zarr_name
from dask_zarrops.storage.hierarchy import Container, Hierarchy
from dask_zarrops.storage.netcdf import Variable, describe_variable, netcdf_group
from dask_zarrops.storage.opening import listing
from dask_zarrops.storage.reference import HDF5Reference

_SUFFIXES = (".nc", ".nc4", ".cdf")


def is_netcdf(file: Any, path: str) -> bool:
    """Whether an HDF5 file is netCDF-4. Only those written since 2016 say so themselves."""
    return (
        any(name in file.attrs for name in ("_NCProperties", "_nc3_strict"))
        or path.lower().endswith(_SUFFIXES)
        or any("_Netcdf4Dimid" in getattr(linked(file, name), "attrs", ()) for name in file)
    )


def netcdf_hierarchy(file: Any, path: str, name: str) -> Hierarchy:
    """Return the variable or group at an absolute ``name`` in a file that h5py has open."""
    hierarchy = Hierarchy(Container.NETCDF, is_consolidated=True)
    with (
        warnings.catch_warnings(action="ignore"),  # Of types that are reported here too.
        import_module("h5netcdf").File(file, "r", phony_dims="sort") as root,
    ):
        try:
            item = root[name] if name.strip("/") else root
        except KeyError:
            held = listing(datasets_in(file))
            raise SourceNotFoundError(
                f"{path} has no variable or group {name[1:]!r}; it holds {held}"
            ) from None
        _visit(hierarchy, file, HDF5Reference(path, name), "", item)
    hierarchy.is_consolidated = not hierarchy.nodes[""].is_array
    return hierarchy


def _visit(hierarchy: Hierarchy, file: Any, route: HDF5Reference, path: str, item: Any) -> None:
    if not hasattr(item, "groups"):
        return _add_variable(hierarchy, file, route, path, item)
    hierarchy.nodes[path] = netcdf_group(hierarchy, route.name, item.attrs)
    for name, member in (*item.variables.items(), *item.groups.items()):
        inner = f"{path}/{name}".lstrip("/")
        try:
            if not is_zarr_name(name):
                raise SourceError(f"{inner}: Zarr does not allow that name")
            further = HDF5Reference(route.path, f"{route.name.rstrip('/')}/{name}")
            _visit(hierarchy, file, further, inner, member)
        except SourceError as error:
            hierarchy.not_carried.append(str(error))


def _add_variable(
    hierarchy: Hierarchy, file: Any, route: HDF5Reference, path: str, variable: Any
) -> None:
    dataset = file[name := stored_name(file, route.name)]
    # One that has fewer records than its unlimited dimension is fill in the rest.
    shape = None if variable.shape == dataset.shape else variable.shape
    document = add_values(hierarchy, HDF5Reference(route.path, name, shape), path, dataset)
    if shape and dataset.dtype.kind in "iuf" and not has_own_fill(dataset):
        gap = (
            f"{route.name}: it has no fill value, so the records that were never written are zeros, as "
            "with h5netcdf; the netCDF4 library gives its default fill value there"
        )
        hierarchy.gaps.append(gap)
        hierarchy.not_carried.append(gap)
    described = Variable(route.name, variable.dimensions, variable.attrs)
    describe_variable(hierarchy, path, document, described)
