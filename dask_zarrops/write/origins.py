"""Where a write's values may come from, and whether that may be its target."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from dask_zarrops.errors import SourceError
from dask_zarrops.storage.backends.location import MARKERS, Location, Readable
from dask_zarrops.storage.backends.paths import local_path
from dask_zarrops.storage.backends.places import Kind, Overlap, Place

_MAX_PATH_LENGTH = 4096
_SCHEME = re.compile(r".*://")
_URL = re.compile(r"[a-z][a-z0-9+:]*://")
_LOCAL_SCHEME = re.compile(r"^(.*::)?(file|local)://|^.*::(?!.*://)")


@dataclass(frozen=True)
class Origins:
    """Everything that a write's graph may read."""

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


def _is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in MARKERS)
