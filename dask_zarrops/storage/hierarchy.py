"""Everything under a source of ``copy``: the arrays and groups of a Zarr store or an HDF5 file."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import numpy as np

from dask_zarrops.errors import SourceError, SourceNotFoundError
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import MARKERS, METADATA_KEYS, is_litter, is_work_file
from dask_zarrops.storage.backends.paths import local_path, split_at_file
from dask_zarrops.storage.hdf5 import datasets, files
from dask_zarrops.storage.metadata.consolidation import is_consolidated
from dask_zarrops.storage.metadata.nodes import MAX_DEPTH, Document, Node, group_node, members
from dask_zarrops.storage.opening import Found, find_node
from dask_zarrops.storage.reference import HDF5Reference, Reference, ZarrReference

_CF_SCALARS = {"_FillValue", "missing_value", "scale_factor", "add_offset"}
"""netCDF stores each as an array of one."""

_SCALE_BOOKKEEPING = {"DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}


@dataclass
class Hierarchy:
    zarr_format: int
    """What to write unless told otherwise."""
    nodes: dict[str, Node] = field(default_factory=dict)
    """By path, parents first. The root's path is empty."""
    arrays: dict[str, StoredArray] = field(default_factory=dict)
    references: dict[str, Reference] = field(default_factory=dict)
    """The same arrays, as zarr or h5py reads them."""
    not_carried: list[str] = field(default_factory=list)
    is_consolidated: bool = False


def hierarchy_at(source: Any, storage_options: dict[str, Any] | None) -> Hierarchy:
    if files.is_h5py_object(source):
        return _from_hdf5(*files.path_and_name(source))
    path = local_path(source) if isinstance(source, str | os.PathLike) else None
    if path and (split := split_at_file(path)) and files.is_hdf5(split[0]):
        return _from_hdf5(*split)
    return _from_zarr(find_node(source, storage_options))


def _from_zarr(root: Found) -> Hierarchy:
    found = Hierarchy(root.node.zarr_format)
    nodes = {"": root.node}
    if not root.node.is_array:
        nodes |= members(root.location)
        found.is_consolidated = is_consolidated(root.location, root.node)
        if len(nodes) == 1 and root.node.marker not in root.location.names():
            raise SourceError(f"{root.location.label} cannot be listed; copy its arrays one by one")
    for path, node in nodes.items():
        if node.is_array:
            location = root.location.child(path) if path else root.location
            found.arrays[path] = replace(root, location=location, node=node).stored()
            found.references[path] = ZarrReference(location, node)
        else:
            inner = (f"{path}/{name}".lstrip("/") for name in root.location.child(path).names())
            others = (name for name in inner if name not in nodes and not _is_bookkeeping(name))
            found.not_carried += [f"{name}: it is not an array or a group" for name in others]
        found.nodes[path] = node if node.is_array else group_node(node.zarr_format, node.attributes)
    return found


def _is_bookkeeping(key: str) -> bool:
    return key.rpartition("/")[2] in METADATA_KEYS or is_work_file(key) or is_litter(key)


def _from_hdf5(file_path: str, name: str) -> Hierarchy:
    found = Hierarchy(zarr_format=3)
    with files.open_file(file_path) as file:
        if (root := _linked(file, name or "/")) is None:
            raise SourceNotFoundError(f"{file_path} has no {name!r}; it holds {', '.join(file)}")
        _visit(found, HDF5Reference(file_path, f"/{name.strip('/')}"), "", root, set())
    return found


def _linked(group: Any, name: str) -> Any:
    """None if the link is broken or leads round in a loop."""
    with suppress(RuntimeError, OSError):
        return group.get(name)
    return None


def _visit(found: Hierarchy, route: HDF5Reference, path: str, item: Any, above: set[Any]) -> None:
    h5py = import_module("h5py")
    if isinstance(item, h5py.Dataset):
        return _add_dataset(found, route, path, item)
    if len(above) > MAX_DEPTH:
        raise SourceError(f"{route.name}: it lies more than {MAX_DEPTH} groups deep")
    found.nodes[path] = group_node(2, _attributes(found, item))
    for name in item:
        inner = f"{path}/{name}".lstrip("/")
        child = _linked(item, name)
        if not isinstance(child, h5py.Dataset | h5py.Group):
            found.not_carried.append(f"{inner}: it is a broken link or a named type")
        elif child.id in {*above, item.id}:
            found.not_carried.append(f"{inner}: it links back to a group that holds it")
        elif name in MARKERS or name.startswith(".z") or name == ".." or "\\" in name:
            found.not_carried.append(f"{inner}: Zarr does not allow that name")
        else:
            try:
                further = replace(route, name=f"{route.name.rstrip('/')}/{name}")
                _visit(found, further, inner, child, {*above, item.id})
            except SourceError as error:
                found.not_carried.append(str(error))


def _add_dataset(found: Hierarchy, route: HDF5Reference, path: str, dataset: Any) -> None:
    try:
        missing = list(files.missing_sources(dataset))
        array, document, filters = datasets.dataset_array(route.path, route.name, dataset)
    except (SourceError, ValueError, TypeError) as error:
        raise SourceError(f"{route.name}: {error}") from error
    found.arrays[path], found.references[path] = array, route
    found.not_carried += [
        f"{route.name}: its source {source} is missing, so that part is fill" for source in missing
    ]
    found.not_carried += [f"{dataset.name}: Zarr has no {name} filter" for name in filters]
    if import_module("h5py").check_enum_dtype(dataset.dtype):
        found.not_carried.append(f"{dataset.name}: the names of its enumerated values")
    attributes = _attributes(found, dataset)
    names = [_dimension_name(dataset, dimension) for dimension in dataset.dims]
    if any(names):
        attributes["_ARRAY_DIMENSIONS"] = [name or f"dim_{axis}" for axis, name in enumerate(names)]
        # xarray opens an array with dimension names, and takes a format 2 fill for missing data.
        if not datasets.has_own_fill(dataset):
            document = {**document, "fill_value": None}
    found.nodes[path] = Node({**document, "attributes": attributes}, True)


def _dimension_name(dataset: Any, dimension: Any) -> str:
    """Its label, or as in netCDF the name of its scale."""
    if dimension.label:
        return str(dimension.label)
    scale = (
        dataset
        if dataset.is_scale and dataset.ndim == 1
        else dimension[0]
        if len(dimension)
        else None
    )
    return "" if scale is None else str(scale.name).rpartition("/")[2]


def _attributes(found: Hierarchy, item: Any) -> Document:
    is_scale = getattr(item, "is_scale", False)
    attributes = {}
    for name in item.attrs:
        if name not in _SCALE_BOOKKEEPING and not (is_scale and name in ("CLASS", "NAME")):
            try:
                value = _as_json(item.attrs[name])
                single = name in _CF_SCALARS and isinstance(value, list) and len(value) == 1
                attributes[name] = value[0] if single else value
            except (TypeError, ValueError, OSError):
                found.not_carried.append(
                    f"{item.name}: the attribute {name!r}, which JSON cannot hold"
                )
    return attributes


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        return value.encode(errors="surrogateescape").decode()
    if isinstance(value, bool | int | float):
        return value
    raise TypeError(type(value))
