"""Finding all that a graph may read from."""

import os
from types import FunctionType, ModuleType
from typing import Any

import zarr
from dask.highlevelgraph import HighLevelGraph
from zarr.abc.buffer import Buffer
from zarr.abc.store import Store
from zarr.storage import StorePath

from dask_zarrops.frontends.graph.choosing.effects import may_do_io
from dask_zarrops.frontends.graph.inspecting.contents import (
    codes_in,
    is_unfinished,
    is_users_function,
    objects_in,
)
from dask_zarrops.frontends.graph.layers.reads import zarr_arrays_in
from dask_zarrops.storage.backends.location import Location, Readable
from dask_zarrops.storage.backends.paths import is_place, locate
from dask_zarrops.storage.hdf5.files import is_h5py_object, missing_sources
from dask_zarrops.write.origins import Origins

_OPENING_PACKAGES = {"tensorstore", "zarr"}
_OPENERS = {"from_zarr", "open_array", "open_dataset", "open_datatree", "open_group", "open_zarr"}


def origins_of(graph: HighLevelGraph) -> Origins:
    arrays = {array.__dask_tokenize__(): array for array in zarr_arrays_in(graph)}
    stores: dict[object, Readable] = {}
    texts, gaps = set(), []
    opaque = in_memory = reads_hdf5 = has_unknown_functions = False
    for value in objects_in(graph.layers.values(), _is_wanted):
        if isinstance(value, str | os.PathLike):
            texts.add(str(value))
        elif isinstance(value, Readable):
            arrays.setdefault(value.__dask_tokenize__(), value)
        elif _is_store(value):
            place = _located(value)
            stores.setdefault(place.__dask_tokenize__(), place)
        elif isinstance(value, Buffer):
            in_memory = True
        elif isinstance(value, FunctionType | ModuleType):
            opaque = opaque or _opens_zarr(value)
            has_unknown_functions = has_unknown_functions or may_do_io(value)
        elif is_h5py_object(value):
            reads_hdf5 = True
            gaps += [f"{value.name}: its source {s} is missing" for s in missing_sources(value)]
        else:
            opaque = opaque or is_unfinished(value)
    others = tuple(store for token, store in stores.items() if token not in arrays)
    return Origins(
        arrays=tuple(arrays.values()),
        stores=others,
        texts=frozenset(texts),
        opaque=opaque,
        in_memory=in_memory,
        reads_hdf5=reads_hdf5,
        has_unknown_functions=has_unknown_functions,
        gaps=tuple(gaps),
    )


def _opens_zarr(value: FunctionType | ModuleType) -> bool:
    """Whether a task may open an array by a path that it works out for itself."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _OPENING_PACKAGES
    if not is_users_function(value):
        return value.__name__ in _OPENERS or str(value.__module__).startswith("zarr.api")
    names = (name for code in codes_in(value.__code__) for name in code.co_names)
    return any(name in _OPENERS or name.partition(".")[0] in _OPENING_PACKAGES for name in names)


def _is_wanted(kind: type) -> bool:
    """Whether an object of this type, found in a graph, may lead to stored data."""
    holders = str, os.PathLike, Readable, zarr.Array, zarr.AsyncArray, zarr.Group, zarr.AsyncGroup
    return issubclass(kind, (*holders, Store, StorePath, Buffer, FunctionType, ModuleType)) or (
        kind.__name__ in ("FSMap", "Future", "TensorStore")
        or any(
            base.__module__ == "h5py._hl.dataset" and base.__name__ == "Dataset"
            for base in kind.__mro__
        )
        or str(kind.__module__).startswith(("obstore.store", "icechunk.session"))
    )


def _is_store(value: Any) -> bool:
    return (
        is_place(value)
        or isinstance(value, zarr.Array | zarr.AsyncArray | zarr.Group | zarr.AsyncGroup)
        or type(value).__module__ == "icechunk.session"
    )


def _located(value: Any) -> Location:
    if type(value).__module__ == "icechunk.session":
        return locate(value.store, pin=False)
    return locate(getattr(value, "store_path", value), pin=False)
