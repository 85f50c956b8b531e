"""Where a write's values may come from, and whether that may be its target."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import zarr
from dask.highlevelgraph import HighLevelGraph
from zarr.abc.buffer import Buffer
from zarr.abc.store import Store
from zarr.storage import StorePath

from dask_zarrops.errors import SourceError
from dask_zarrops.frontends.graph.choosing.effects import may_do_io
from dask_zarrops.frontends.graph.contents import (
    codes_in,
    is_unfinished,
    is_users_function,
    objects_in,
)
from dask_zarrops.frontends.graph.layers.reads import zarr_arrays_in
from dask_zarrops.storage.backends.location import MARKERS, Location, Readable
from dask_zarrops.storage.backends.paths import is_place, local_path, locate
from dask_zarrops.storage.backends.places import Kind, Overlap, Place
from dask_zarrops.storage.hdf5.files import is_h5py_object, missing_sources

_MAX_PATH_LENGTH = 4096
_SCHEME = re.compile(r".*://")
_URL = re.compile(r"[a-z][a-z0-9+:]*://")
_OPENING_PACKAGES = {"tensorstore", "zarr"}
_OPENERS = {"from_zarr", "open_array", "open_dataset", "open_datatree", "open_group", "open_zarr"}
_LOCAL_SCHEME = re.compile(r"^(.*::)?(file|local)://|^.*::(?!.*://)")


@dataclass(frozen=True)
class Origins:
    arrays: tuple[Readable, ...] = ()
    """Read for certain."""
    stores: tuple[Readable, ...] = ()
    """Stores, groups and arrays that tasks hold, and of which they may read anything."""
    texts: frozenset[str] = frozenset()
    """Any of these may be a path that a task opens."""
    opaque: bool = False
    """Whether something is read that cannot be looked into."""
    in_memory: bool = False
    """Whether tasks hold stored objects themselves, as in a dict that is used as a store."""
    reads_hdf5: bool = False
    """Whether tasks hold h5py's datasets, which may take their values from any number of files."""
    has_unknown_functions: bool = False
    """Whether any function may do more than compute."""
    gaps: tuple[str, ...] = ()
    """What is missing from virtual HDF5 datasets."""

    @classmethod
    def of(cls, graph: HighLevelGraph) -> "Origins":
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
        return cls(
            arrays=tuple(arrays.values()),
            stores=others,
            texts=frozenset(texts),
            opaque=opaque,
            in_memory=in_memory,
            reads_hdf5=reads_hdf5,
            has_unknown_functions=has_unknown_functions,
            gaps=tuple(gaps),
        )

    def overlap(self, target: Location) -> Overlap:
        place = target.place
        certain = max((place.overlap(array.place) for array in self.arrays), default=Overlap.NONE)
        possible = (
            self.opaque
            or (self.in_memory and place.kind is Kind.PRIVATE)
            or any(place.overlap(store.place) for store in self.stores)
            or any(self._paths_to(target))
        )
        return max(certain, Overlap(possible))

    def stamps(self, target: Location) -> list[str]:
        """What shows that a local source, other than the target, has been replaced."""
        stamped = ((array, array.stamp()) for array in (*self.arrays, *self.stores))
        return sorted(
            repr((array.place.path, stamp))
            for array, stamp in stamped
            if stamp is not None and array.place.path != target.place.path
        )

    def local_paths(self, target: Location) -> tuple[str, ...] | None:
        """Return the files and folders that the graph names, or None if it may read others.

        A function of the user's is taken to read only those, unless the graph names none at all.
        """
        if self.opaque or self.in_memory or self.reads_hdf5:
            return None
        sources = (*self.arrays, *self.stores)
        if not all(source.shows_changes for source in sources):
            return None
        paths = [source.place.path for source in sources]
        for text in self.texts:
            if _URL.match(text) and not _LOCAL_SCHEME.match(text):
                return None
            with suppress(SourceError, ValueError, OSError):
                path = local_path(_LOCAL_SCHEME.sub("file://", text))
                if path is None or not os.path.exists(path):
                    continue
                if not Place.of_file(path).overlap(target.place, looks_inside=False):
                    paths.append(path)
                elif _is_zarr(path):
                    return None
        return tuple(paths) if paths or not self.has_unknown_functions else None

    def _paths_to(self, target: Location) -> Iterator[bool]:
        """For each text that is a URL or a folder's path, whether it may lead to the target."""
        ours = f"{_SCHEME.sub('', target.label)}/"
        for text in self.texts:
            if not 0 < len(text) <= _MAX_PATH_LENGTH:
                continue
            with suppress(SourceError, ValueError, OSError):
                if (path := local_path(_LOCAL_SCHEME.sub("file://", text))) is None:
                    theirs = f"{_SCHEME.sub('', text).strip('/')}/"
                    yield ours.startswith(theirs) or theirs.startswith(ours)
                elif os.path.isdir(path):
                    yield self._may_open(Place.of_file(path), target.place)

    def _may_open(self, folder: Place, target: Place) -> bool:
        """A plain folder above the target, such as ".", counts only if the way down is named too."""
        if _is_zarr(folder.path):
            return bool(folder.overlap(target))
        if not target.path.startswith(f"{folder.path}/"):
            return False
        step = target.path.removeprefix(f"{folder.path}/").partition("/")[0]
        return any(step in re.split(r"[/\\]", text) for text in self.texts)


def _opens_zarr(value: FunctionType | ModuleType) -> bool:
    """Whether a task may open an array by a path that it works out for itself."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _OPENING_PACKAGES
    if not is_users_function(value):
        return value.__name__ in _OPENERS or str(value.__module__).startswith("zarr.api")
    names = (name for code in codes_in(value.__code__) for name in code.co_names)
    return any(name in _OPENERS or name.partition(".")[0] in _OPENING_PACKAGES for name in names)


def _is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in MARKERS)


def _is_wanted(kind: type) -> bool:
    """Whether an object of this type, found in a graph, may lead to stored data."""
    wanted = str, os.PathLike, Readable, zarr.Array, zarr.AsyncArray, zarr.Group, zarr.AsyncGroup
    return issubclass(kind, (*wanted, Store, StorePath, Buffer, FunctionType, ModuleType)) or (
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
