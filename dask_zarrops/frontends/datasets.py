"""An xarray Dataset as a hierarchy to copy, with its variables encoded as in a netCDF file."""

import warnings
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from math import prod
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.base import tokenize
from tlz import dissoc
from zarr.storage import MemoryStore

from dask_zarrops.config import Settings
from dask_zarrops.errors import SourceError
from dask_zarrops.execute.blocks import resident_array
from dask_zarrops.frontends.graph.results import as_graph_array
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.paths import locate
from dask_zarrops.storage.hdf5.layouts import slab_shape
from dask_zarrops.storage.hdf5.members import is_zarr_name
from dask_zarrops.storage.hierarchy import Container, Hierarchy
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Node, new_array_node
from dask_zarrops.storage.netcdf import Variable, describe_variable, netcdf_group
from dask_zarrops.storage.reference import Index, Indexable
from dask_zarrops.write.chunking import TINY_CHUNK_BYTES, default_chunks

_PACKING = {
    *("dtype", "units", "scale_factor", "add_offset"),
    *("_FillValue", "missing_value", "_Unsigned"),
}
"""These entries of an encoding fit the values that were read, and perhaps not those that it has now."""
_LIMITS = "valid_range", "valid_min", "valid_max"


@dataclass(frozen=True, eq=False)
class _Computed:
    array: Array

    def opened(self) -> AbstractContextManager[Indexable]:
        return nullcontext(self)

    def __getitem__(self, index: Index) -> Any:
        return self.array[index].compute()


def dataset_hierarchy(dataset: Any, settings: Settings) -> Hierarchy:
    conventions = import_module("xarray.conventions")
    variables, attributes = conventions.encode_dataset_coordinates(dataset)
    hierarchy = Hierarchy(Container.NETCDF, is_consolidated=True)
    for name, variable in variables.items():
        if not isinstance(variable.dtype, np.dtype):
            raise SourceError(f"{name} has {variable.dtype} values, which Zarr cannot hold")
        if variable.encoding.keys() & {"scale_factor", "add_offset"}:
            for limit in filter(variable.attrs.__contains__, _LIMITS):
                hierarchy.not_carried.append(f"{name}: its {limit}, which is of the packed values")
                variable.attrs = dissoc(variable.attrs, limit)
    variables = {name: _to_encode(variable, settings) for name, variable in variables.items()}
    # Zarr has booleans, so those need no encoding.
    others = {name: variable for name, variable in variables.items() if variable.dtype != bool}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Of bounds' units.
        variables |= conventions.cf_encoder(others, attributes)[0]
    hierarchy.nodes[""] = netcdf_group(hierarchy, "the Dataset", attributes)
    for name, variable in variables.items():
        if not (isinstance(name, str) and is_zarr_name(name)) or not name or "/" in name:
            raise SourceError(f"Zarr does not allow the name {name!r}; rename that variable")
        _add(hierarchy, name, name, variable)
    return hierarchy


def variable_hierarchy(name: str, variable: Any, settings: Settings) -> Hierarchy:
    """Return the hierarchy of one variable that xarray has not decoded."""
    hierarchy = Hierarchy(Container.NETCDF)
    _add(hierarchy, "", name, _to_encode(variable, settings))
    return hierarchy


def in_stored_chunks(variable: Any, name: str | None = None) -> Any:
    """Return a variable that is still in its file with a block for each chunk, or for a few MiB."""
    if variable.chunks is not None or variable._in_memory:
        return variable
    preferred = variable.encoding.get("preferred_chunks", {})
    chunks = tuple(preferred.get(dimension, 0) for dimension in variable.dims)
    if prod(chunks) * variable.dtype.itemsize < TINY_CHUNK_BYTES:
        chunks = slab_shape(variable.shape, variable.dtype)
    return variable.chunk(dict(zip(variable.dims, chunks)), name=name)


def _to_encode(variable: Any, settings: Settings) -> Any:
    """Return a copy for xarray to encode, without the packing that it was read with.

    Text and dates are encoded by their values, so they are loaded unless they are large dates.
    """
    kind = variable.dtype.kind
    if kind == "O" or (kind in "mM" and variable.nbytes <= settings.task_bytes):
        variable = variable.compute()
    variable = in_stored_chunks(variable).copy(deep=False)
    variable.encoding = {k: v for k, v in variable.encoding.items() if k not in _PACKING}
    return variable


def _add(hierarchy: Hierarchy, path: str, name: Hashable, variable: Any) -> None:
    if (array := as_graph_array(variable.data)) is None:
        values = _without_objects(name, variable.values)
        chunks = slab_shape(values.shape, values.dtype)
        array = resident_array(
            values, prod(chunks) * values.dtype.itemsize, tokenize(variable.values)
        )
    else:
        chunks = default_chunks(array.shape, array.chunks, array.dtype.itemsize)
    if np.isnan(array.shape).any():
        raise SourceError(f"{name} has unknown chunk sizes; call compute_chunk_sizes() on its data")
    dtype = str if array.dtype.kind == "T" else np.lib.format.drop_metadata(array.dtype)
    document = new_array_node(shape=array.shape, dtype=dtype, chunks=chunks, zarr_format=2).document
    layout = layout_of(Node(document, True))
    hierarchy.arrays[path] = StoredArray(locate(MemoryStore()), layout, None)
    hierarchy.lazy[path], hierarchy.references[path] = array, _Computed(array)
    dimensions = map(str, variable.dims)
    describe_variable(hierarchy, path, document, Variable(str(name), dimensions, variable.attrs))


def _without_objects(name: Hashable, values: Any) -> Any:
    if values.dtype.kind != "O":
        return values
    kinds = set(map(type, values.flat))
    if kinds and all(issubclass(kind, bytes) for kind in kinds):
        return values.astype(bytes)
    if not all(issubclass(kind, str) for kind in kinds):
        held = ", ".join(sorted(kind.__name__ for kind in kinds))
        raise SourceError(f"{name} holds Python objects ({held}); only text can be stored")
    return values.astype(np.dtypes.StringDType())
