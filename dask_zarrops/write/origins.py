"""Where a write's values may come from, and whether that may be its target."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import zarr
from dask.highlevelgraph import HighLevelGraph
from zarr.abc.store import Store
from zarr.storage import StorePath

from dask_zarrops.errors import SourceError
from dask_zarrops.rewrite.contents import is_unfinished, objects_in
from dask_zarrops.storage.backends.location import MARKERS, Location, Readable
from dask_zarrops.storage.backends.paths import is_place, local_path, locate
from dask_zarrops.storage.backends.places import Overlap, Place

_MAX_PATH_LENGTH = 4096
_SCHEME = re.compile(r".*://")


@dataclass(frozen=True)
class Origins:
    arrays: tuple[Readable, ...] = ()
    """Read for certain."""
    stores: tuple[Readable, ...] = ()
    """Stores and groups, of which tasks may read anything."""
    texts: frozenset[str] = frozenset()
    """Any of these may be a path that a task opens."""
    opaque: bool = False
    """Whether something is read that cannot be looked into."""

    @classmethod
    def of(cls, graph: HighLevelGraph) -> "Origins":
        arrays: dict[object, Readable] = {}
        stores: dict[object, Readable] = {}
        texts, opaque = set(), False
        for value in objects_in(graph, _is_wanted):
            if isinstance(value, str | os.PathLike):
                texts.add(str(value))
            elif isinstance(value, zarr.Array | zarr.AsyncArray | Readable):
                place = value if isinstance(value, Readable) else _located(value)
                arrays.setdefault(place.__dask_tokenize__(), place)
            elif _is_store(value):
                place = _located(value)
                stores.setdefault(place.__dask_tokenize__(), place)
            else:
                opaque = opaque or is_unfinished(value)
        return cls(tuple(arrays.values()), tuple(stores.values()), frozenset(texts), opaque)

    def overlap(self, target: Location) -> Overlap:
        place = target.place
        certain = max((place.overlap(array.place) for array in self.arrays), default=Overlap.NONE)
        possible = (
            self.opaque
            or any(place.overlap(store.place) for store in self.stores)
            or any(self._paths_to(target))
        )
        return max(certain, Overlap(possible))

    def stamps(self, target: Location) -> list[str]:
        """What shows that a local source, other than the target, has been replaced."""
        stamped = ((array, array.stamp()) for array in self.arrays)
        return sorted(
            repr((array.place.path, stamp))
            for array, stamp in stamped
            if stamp is not None and array.place.path != target.place.path
        )

    def _paths_to(self, target: Location) -> Iterator[bool]:
        """Texts are many, so only those that share a name with the target's path are resolved."""
        names = {*target.label.split("/"), *target.place.path.split("/")} - {""}
        for text in self.texts:
            if len(text) > _MAX_PATH_LENGTH or names.isdisjoint(text.split("/")):
                continue
            with suppress(SourceError, ValueError, OSError):
                if (path := local_path(text)) is not None:
                    yield _is_zarr(path) and bool(Place.of_file(path).overlap(target.place))
                else:
                    ours = f"{_SCHEME.sub('', target.label)}/"
                    theirs = f"{_SCHEME.sub('', text).strip('/')}/"
                    yield ours.startswith(theirs) or theirs.startswith(ours)


def _is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in MARKERS)


def _is_wanted(kind: type) -> bool:
    wanted = str, os.PathLike, Readable, zarr.Array, zarr.AsyncArray, zarr.Group, zarr.AsyncGroup
    return issubclass(kind, (*wanted, Store, StorePath)) or (
        kind.__name__ in ("FSMap", "Future", "TensorStore")
        or kind.__module__.startswith(("obstore.store", "icechunk.session"))
    )


def _is_store(value: Any) -> bool:
    return (
        is_place(value)
        or isinstance(value, zarr.Group | zarr.AsyncGroup)
        or type(value).__module__ == "icechunk.session"
    )


def _located(value: Any) -> Location:
    if type(value).__module__ == "icechunk.session":
        return locate(value.store, pin=False)
    return locate(getattr(value, "store_path", value), pin=False)
