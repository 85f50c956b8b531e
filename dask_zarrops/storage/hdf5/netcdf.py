"""The groups and variables of a netCDF-4 file, as h5netcdf tells them from HDF5's bookkeeping."""

import warnings
from importlib import import_module
from typing import Any

import numpy as np

from dask_zarrops.errors import SourceError, SourceNotFoundError
from dask_zarrops.storage.hdf5.files import linked, stored_name
from dask_zarrops.storage.hdf5.layouts import has_own_fill
from dask_zarrops.storage.hdf5.members import add_values, is_zarr_name
from dask_zarrops.storage.hierarchy import Container, Hierarchy
from dask_zarrops.storage.metadata.attributes import as_json
from dask_zarrops.storage.metadata.cf import FILL, packing_in
from dask_zarrops.storage.metadata.nodes import Document, Node, group_node
from dask_zarrops.storage.metadata.packed import Packed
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
    found.nodes[path] = group_node(2, _attributes(found, route.name, item.attrs, ()))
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
    packing = packing_in(variable.attrs)
    found.packings[path] = Packed(found.arrays[path].location.label, packing)
    attributes = _attributes(found, at.name, variable.attrs, (FILL, "missing_value"))
    if markers := _finite_markers(packing.get("missing_value", [])):
        attributes |= as_json({"missing_value": markers if len(markers) > 1 else markers[0]})[0]
    if np.asarray(markers := packing.get("missing_value", 0)).dtype.kind == "f":
        lost = [f"{at.name}: its missing_value of infinity, which JSON cannot hold"]
        found.not_carried += lost if np.isinf(markers).any() else []
    attributes["_ARRAY_DIMENSIONS"] = list(variable.dimensions)
    found.nodes[path] = Node({**document, "attributes": attributes}, True)


def _finite_markers(markers: Any) -> list[Any]:
    """JSON has no NaN, and a NaN is missing whether or not it is listed."""
    return [one for one in np.ravel(markers) if one.dtype.kind != "f" or np.isfinite(one)]


def _attributes(found: Hierarchy, name: str, given: Any, hidden: tuple[str, ...]) -> Document:
    attributes, lost = as_json(given, hidden, strict=True)
    found.not_carried += [f"{name}: {what}" for what in lost]
    return attributes
