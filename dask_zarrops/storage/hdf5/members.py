"""The groups and datasets of a plain HDF5 file."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from tlz import groupby

from dask_zarrops.errors import SourceError
from dask_zarrops.storage.backends.location import MARKERS
from dask_zarrops.storage.hdf5 import datasets, dimensions, files, texts
from dask_zarrops.storage.hierarchy import Hierarchy
from dask_zarrops.storage.metadata.attributes import as_json
from dask_zarrops.storage.metadata.cf import packing_in
from dask_zarrops.storage.metadata.nodes import (
    MAX_DEPTH,
    Document,
    Node,
    group_node,
    with_attributes,
)
from dask_zarrops.storage.metadata.packed import Packed
from dask_zarrops.storage.reference import HDF5Reference

_SCALE_BOOKKEEPING = {"DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"}


def is_zarr_name(name: str | bytes) -> bool:
    """Whether Zarr allows a member this name. h5py gives bytes for one that is not UTF-8."""
    return isinstance(name, str) and not (
        name in MARKERS or name.startswith(".z") or name == ".." or "\\" in name
    )


def visit(
    hierarchy: Hierarchy, route: HDF5Reference, path: str, item: Any, above: set[Any]
) -> None:
    """Add a dataset, or a group with all that is in it."""
    h5py = import_module("h5py")
    if isinstance(item, h5py.Dataset):
        return _add_plain(hierarchy, route, path, item)
    if len(above) > MAX_DEPTH:
        raise SourceError(f"{route.name}: it lies more than {MAX_DEPTH} groups deep")
    hierarchy.nodes[path] = group_node(2, _attributes(hierarchy, item))
    for name in item:
        inner = f"{path}/{name}".lstrip("/")
        if not is_zarr_name(name):
            hierarchy.not_carried.append(f"{inner}: Zarr does not allow that name")
        elif not isinstance(child := files.linked(item, name), h5py.Dataset | h5py.Group):
            hierarchy.not_carried.append(f"{inner}: it is a broken link or a named type")
        elif child.id in {*above, item.id}:
            hierarchy.not_carried.append(f"{inner}: it links back to a group that holds it")
        else:
            try:
                further = replace(route, name=f"{route.name.rstrip('/')}/{name}")
                visit(hierarchy, further, inner, child, {*above, item.id})
            except SourceError as error:
                hierarchy.not_carried.append(str(error))


def add_values(hierarchy: Hierarchy, route: HDF5Reference, path: str, dataset: Any) -> Document:
    """Add a dataset's array, and return its format 2 metadata without attributes."""
    try:
        files.check_sources(dataset)
        array, twin = datasets.dataset_array(route.path, route.name, dataset, route.shape)
    except (SourceError, ValueError, TypeError) as error:
        raise SourceError(f"{route.name}: {error}") from error
    hierarchy.arrays[path], hierarchy.references[path] = array, route
    hierarchy.not_carried += [
        f"{dataset.name}: Zarr has no {name} filter" for name in twin.foreign_filters
    ]
    if import_module("h5py").check_enum_dtype(dataset.dtype):
        hierarchy.not_carried.append(f"{dataset.name}: the names of its enumerated values")
    if texts.has_undecodable_text(dataset):
        hierarchy.not_carried.append(
            f"{dataset.name}: bytes that are not UTF-8, which are spelled out as in \\xb5"
        )
    return twin.node.document


def _add_plain(hierarchy: Hierarchy, route: HDF5Reference, path: str, dataset: Any) -> None:
    document = add_values(hierarchy, route, path, dataset)
    attributes = _attributes(hierarchy, dataset)
    label = hierarchy.arrays[path].location.label
    hierarchy.packings[path] = Packed(label, packing_in(dataset.attrs))
    hierarchy.nodes[path] = Node({**document, "attributes": attributes}, True)


def name_dimensions(hierarchy: Hierarchy, file: Any) -> None:
    """Give the arrays their dimension names, which all of them need if any has dimension scales."""
    references: Any = hierarchy.references
    opened = {path: file[references[path].name] for path in hierarchy.arrays}
    names_all = any(map(dimensions.has_scales, opened.values()))
    for group in groupby(lambda path: path.rpartition("/")[0], opened).values():
        named = dimensions.dimension_names({path: opened[path] for path in group}, names_all)
        for path, names in named.items():
            node = hierarchy.nodes[path]
            hierarchy.nodes[path] = with_attributes(
                node, {**node.attributes, "_ARRAY_DIMENSIONS": names}
            )


def _attributes(hierarchy: Hierarchy, item: Any) -> Document:
    hidden = _SCALE_BOOKKEEPING | ({"CLASS", "NAME"} if getattr(item, "is_scale", False) else set())
    attributes, lost = as_json(item.attrs, hidden)
    hierarchy.not_carried += [f"{item.name}: {what}" for what in lost]
    return attributes | as_json(packing_in(item.attrs))[0]
