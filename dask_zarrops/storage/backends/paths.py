"""From a path as people type it, or a store of any kind, to a Location."""

import os
import re
import zipfile
from typing import Any
from urllib.parse import unquote

from zarr.abc.store import Store
from zarr.core.sync import sync
from zarr.storage import FsspecStore, MemoryStore, ObjectStore, StorePath, ZipStore

from dask_zarrops.errors import SourceError, TargetExistsError
from dask_zarrops.storage.backends import stores
from dask_zarrops.storage.backends.icechunk import IcechunkBackend
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.backends.places import absolute
from dask_zarrops.storage.backends.redaction import redacted, secrets_in
from dask_zarrops.storage.backends.store import StoreBackend

_METADATA_FILE = re.compile(r"(^|[/\\])(zarr\.json|\.zarray|\.zgroup|\.zattrs|\.zmetadata)$")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.:-]+://")


def is_place(place: object) -> bool:
    """Whether ``locate`` takes it."""
    return isinstance(place, str | os.PathLike | Store | StorePath) or _is_foreign_store(place)


def locate(place: Any, storage_options: dict[str, Any] | None = None, pin: bool = True) -> Location:
    """Return the location of a path, a URL or a store, without creating anything.

    With ``pin``, a store means what it means to this process, now: one in its memory is never copied
    to another, and a relative path starts here. Without, it means what it does to each task, as in Dask.
    """
    if isinstance(place, Location):
        return place
    if getattr(place, "protocol", "") and hasattr(place, "storage_options"):  # A UPath.
        return locate(str(place), {**place.storage_options, **(storage_options or {})})
    if isinstance(place, str | os.PathLike):
        path = local_path(place)
        return _on_disk(path) if path else _at_url(str(place), storage_options)
    if isinstance(place, StorePath):
        return _in_store(place.store, place.path, pin)
    if isinstance(place, Store):
        return _in_store(place, "", pin)
    if isinstance(place, dict):
        return _in_store(MemoryStore(place), "", pin)
    if type(place).__name__ == "FSMap":
        return _in_store(FsspecStore.from_mapper(place), "", pin)
    if _is_foreign_store(place):
        return _in_store(ObjectStore(place), "", pin)
    raise TypeError(f"expected a path, a URL or a zarr store, not {type(place).__name__}")


def locate_target(place: Any, storage_options: dict[str, Any] | None) -> Location:
    path = local_path(place) if isinstance(place, str | os.PathLike) else None
    if path and (split := split_at_file(path)):
        raise TargetExistsError(
            f"{split[0]} is a file, so it is left as it is; write to another path"
        )
    return for_writing(locate(place, storage_options))


def for_writing(location: Location) -> Location:
    """Pin an Icechunk session to this process, since writes to a copy of it would be lost."""
    if isinstance(location, IcechunkBackend):
        return IcechunkBackend(location.store, location.store_path().path, pinned=True)
    return location


def local_path(place: str | os.PathLike[str]) -> str | None:
    """The absolute path meant by a path or a ``file://`` URL; None for any other URL."""
    text = os.fspath(place)
    if not text:
        raise SourceError("the path is empty")
    if text.startswith("file://"):
        text = re.sub(r"^localhost(?=/)|^/(?=[A-Za-z]:)", "", text.removeprefix("file://"))
        text = text if os.path.exists(text) else unquote(text)
    elif _URL.match(text):
        return None
    return absolute(_METADATA_FILE.sub(r"\1", os.path.expanduser(text)))


def split_at_file(path: str) -> tuple[str, str] | None:
    """A path that runs through a file, such as ``a.zip/b``, as the file and what follows."""
    file = path
    while not os.path.exists(file) and os.path.dirname(file) != file:
        file = os.path.dirname(file)
    return (file, path[len(file) + 1 :].replace(os.sep, "/")) if os.path.isfile(file) else None


def _is_foreign_store(place: object) -> bool:
    return type(place).__module__.startswith("obstore") or type(place).__name__ == "FSMap"


def _on_disk(path: str) -> Location:
    split = split_at_file(path)
    if split is None:
        return LocalBackend(path)
    file, member = split
    if not zipfile.is_zipfile(file):
        raise SourceError(
            f"{file} is a file, not a Zarr folder or a zip of one, and is not HDF5, netCDF or TIFF"
        )
    with zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    tops = {name.partition("/")[0] for name in names}
    if len(tops) == 1 and "/" in names[0] and member.partition("/")[0] not in tops:
        member = f"{tops.pop()}/{member}"  # The folder was zipped, rather than its contents.
    return StoreBackend(sync(ZipStore.open(file, mode="r")), member)


def _at_url(url: str, storage_options: dict[str, Any] | None) -> Location:
    if "?" in url and url.startswith("http"):
        # Keys are appended to the path, so the query has to travel separately.
        url, _, query = url.partition("?")
        pairs = (pair.partition("=") for pair in query.split("&"))
        parameters = {unquote(name): unquote(value) for name, _, value in pairs}
        storage_options = {"params": parameters, **(storage_options or {})}
    url = _METADATA_FILE.sub("", url.rstrip("/"))
    try:
        return _in_store(FsspecStore.from_url(url, storage_options), "", pin=True)
    except (ImportError, ValueError, TypeError, OSError) as error:
        message = redacted(f"cannot open {url}: {error}", secrets_in(url, storage_options))
    raise SourceError(message)


def _in_store(store: Store, path: str, pin: bool) -> Location:
    if isinstance(store, ZipStore):
        sync(store._ensure_open())  # In zarr 3.1 it does not open itself on first use.
    # A subclass or a cache may do more than read files, so it is left to do its own reading.
    reads_files = stores.is_plain(store) and not isinstance(store, ObjectStore)
    if reads_files and (root := stores.local_root(store)):
        return LocalBackend(os.path.join(root, path), store.read_only, pin)
    backend = IcechunkBackend if stores.is_icechunk(store) else StoreBackend
    return backend(store, path, pinned=pin and stores.belongs_to_process(store))
