"""What can be told about a zarr store without touching it."""

import os
import posixpath
import threading
import uuid
import weakref
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from dask.base import tokenize
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, WrapperStore, ZipStore

from dask_zarrops.storage.backends.places import Kind, Place
from dask_zarrops.storage.backends.redaction import redacted, secrets_in

_BUCKET_PROTOCOLS = {"s3", "gs", "gcs", "abfs", "az"}
_SERVER_PROTOCOLS = {"http", "https", "ftp", "sftp", "smb", "hdfs", "webhdfs"}

_lock = threading.Lock()
_identities: dict[int, str] = {}
_by_identity: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()


def identity_of(store: Store) -> str:
    """A name for this very object, which no other store ever gets."""
    with _lock:
        if _by_identity.get(_identities.get(id(store), "")) is not store:
            identity = _identities[id(store)] = uuid.uuid4().hex
            _by_identity[identity] = store
            weakref.finalize(store, _identities.pop, id(store), None)
        return _identities[id(store)]


def with_identity(identity: str) -> Store | None:
    return _by_identity.get(identity)


def layers_of(store: Store) -> list[Store]:
    """A store and those that it wraps, outermost first."""
    return [store, *layers_of(store._store)] if isinstance(store, WrapperStore) else [store]


def innermost(store: Store) -> Store:
    return layers_of(store)[-1]


def is_icechunk(store: Store) -> bool:
    return any(kind.__name__ == "IcechunkStore" for kind in type(innermost(store)).__mro__)


def protocols_of(store: Store) -> tuple[str, ...]:
    """Return the protocols of the file system that holds the objects, beneath any caches."""
    if not isinstance(store := innermost(store), FsspecStore):
        return ()
    return _protocols(_file_system(store)[0])


def local_root(store: Store) -> str | None:
    """The folder that holds a store's objects as plain files."""
    if isinstance(store, LocalStore):
        return str(store.root)
    if isinstance(store, FsspecStore) and "file" in protocols_of(store):
        return _file_system(store)[1].removeprefix("file://")
    if isinstance(store, ObjectStore) and type(store.store).__name__ == "LocalStore":
        return str(store.store.prefix or os.sep)
    return None


def is_plain(store: Store) -> bool:
    """Whether it is one of zarr's own, with no wrapper or cache that could answer in its place."""
    cached = isinstance(store, FsspecStore) and _file_system(store)[2]
    return type(store) in (LocalStore, FsspecStore, ObjectStore, ZipStore) and not cached


def belongs_to_process(store: Store) -> bool:
    """Whether it is in memory, or a zip file or an Icechunk session that is open for writing."""
    inner: Any = innermost(store)
    if is_icechunk(inner):
        return not inner.session.read_only and type(inner.session).__name__ != "ForkSession"
    if isinstance(inner, ZipStore):
        return not inner.read_only
    in_obstore = isinstance(inner, ObjectStore) and type(inner.store).__name__ == "MemoryStore"
    return isinstance(inner, MemoryStore) or "memory" in protocols_of(inner) or in_obstore


def may_be_remote(store: Store) -> bool:
    inner = innermost(store)
    is_here = isinstance(inner, MemoryStore | ZipStore) or "memory" in protocols_of(inner)
    return not (is_here or local_root(inner))


def retries_itself(store: Store) -> bool:
    in_obstore = isinstance(innermost(store), ObjectStore)
    return in_obstore or not _BUCKET_PROTOCOLS.isdisjoint(protocols_of(store))


def forget_listings(store: Store) -> None:
    """Drop fsspec's cached listings, since other processes may have changed the store."""
    if isinstance(store := innermost(store), FsspecStore):
        store.fs.invalidate_cache()
        _file_system(store)[0].invalidate_cache()


def options_of(store: Store) -> Any:
    """What, besides its address, decides which objects a store reaches."""
    store = innermost(store)
    if isinstance(store, FsspecStore):
        return _file_system(store)[0].storage_options
    return getattr(store.store, "config", None) if isinstance(store, ObjectStore) else None


def secrets_of(store: Store) -> tuple[str, ...]:
    return secrets_in(_url_of(innermost(store)), options_of(store))


def address_of(store: Store) -> str:
    """Return a name for people to read. Different stores can have the same one."""
    store = innermost(store)
    root = local_root(store)
    return Place.of_file(root).path if root else redacted(_url_of(store)).rstrip("/")


def token_of(store: Store) -> str:
    """Equal only for stores that are sure to give the same objects."""
    inner: Any = store
    if type(store).__name__ == "IcechunkStore" and inner.session.read_only:
        return tokenize("icechunk", inner.session.snapshot_id)
    place = _root_of(store) if is_plain(store) and not belongs_to_process(store) else None
    if place is None or place.kind is Kind.UNKNOWN:
        return identity_of(store)
    return tokenize(place.root, place.path, _url_of(store), repr(options_of(store)))


def place_of(store: Store, path: str) -> Place:
    layers = layers_of(store)
    foreign = [layer for layer in layers if not _is_known(layer)]
    held = (value for layer in foreign for name, value in vars(layer).items() if name != "_store")
    if any(isinstance(value, Store) for value in held):  # It may answer from either store.
        return Place(Kind.UNKNOWN, identity_of(store), path)
    root = _root_of(layers[-1])
    full = posixpath.join(root.path, path).rstrip("/")
    place = Place.of_file(full) if root.kind is Kind.FILES else replace(root, path=full)
    return replace(place, reach=root.path, store=identity_of(store)) if foreign else place


def _is_known(store: Store) -> bool:
    return type(store).__module__.startswith(("zarr.", "icechunk."))


def _root_of(store: Store) -> Place:
    if root := local_root(store):
        return Place.of_file(root)
    if isinstance(store, MemoryStore):
        return Place(Kind.PRIVATE, str(id(store._store_dict)), getattr(store, "path", ""))
    if isinstance(store, ZipStore) and store.path is not None:
        return Place.of_file(str(store.path))
    if is_icechunk(store):
        return Place(Kind.PRIVATE, _session_identity(store), "")
    if isinstance(store, FsspecStore):
        return _fsspec_root(store)
    if isinstance(store, ObjectStore):
        return _obstore_root(store)
    return Place(Kind.UNKNOWN, identity_of(store), "")


def _session_identity(store: Store) -> str:
    """Name an Icechunk session by its oldest live store, as ``session.store`` is new each time."""
    identity_of(store)
    with _lock:
        known = list(_by_identity.items())
    return next(name for name, other in known if is_icechunk(other) and other == store)


def _fsspec_root(store: FsspecStore) -> Place:
    files, path, _ = _file_system(store)
    protocols = set(_protocols(files))
    path = posixpath.normpath("/" + files._strip_protocol(path).lstrip("/")).strip("/")
    if "memory" in protocols:
        return Place(Kind.PRIVATE, str(id(files.store)), path)
    options = tokenize(sorted(protocols), repr(files.storage_options))
    if protocols & _BUCKET_PROTOCOLS:
        return Place(Kind.BUCKETS, options, path)
    if protocols & _SERVER_PROTOCOLS:
        return Place(Kind.SERVER, options, path)
    return Place(Kind.UNKNOWN, identity_of(store), path)


def _obstore_root(store: ObjectStore[Any]) -> Place:
    name = type(store.store).__name__
    path = _url_of(store).partition("://")[2].strip("/")
    if name == "MemoryStore":
        return Place(Kind.PRIVATE, str(id(store.store)), "")
    if name in ("S3Store", "GCSStore", "AzureStore"):
        return Place(Kind.BUCKETS, tokenize(name, repr(options_of(store))), path)
    return Place(Kind.UNKNOWN, identity_of(store), path)


def _file_system(store: FsspecStore) -> tuple[Any, str, bool]:
    """The file system beneath fsspec's wrappers, the path in it, and whether one is a cache."""
    files, path, cached = store.fs, store.path, False
    while True:
        if issubclass(type(files), CachingFileSystem):
            files, cached = files.fs, True
        elif type(files) is DirFileSystem:
            files, path = files.fs, files._join(path)
        elif type(files).__name__ == "AsyncFileSystemWrapper":
            files = files.sync_fs
        else:
            return files, path, cached


def _protocols(files: Any) -> tuple[str, ...]:
    return (files.protocol,) if isinstance(files.protocol, str) else tuple(files.protocol)


def _url_of(store: Store) -> str:
    if isinstance(store, FsspecStore):
        path = _file_system(store)[1]
        return path if "://" in path else f"{protocols_of(store)[0]}://{path.lstrip('/')}"
    if isinstance(store, MemoryStore):
        return f"MemoryStore://{id(store._store_dict)}"
    if isinstance(store, ZipStore) and store.path is not None:
        return os.path.realpath(store.path)
    if isinstance(store, ObjectStore):
        inner: Any = store.store
        if hasattr(inner, "url"):
            return str(inner.url)
        config = getattr(inner, "config", {})
        scheme = type(inner).__name__.removesuffix("Store").lower()
        bucket = config.get("bucket") or config.get("container_name") or id(inner)
        return f"{scheme}://{bucket}/{getattr(inner, 'prefix', None) or ''}"
    return type(store).__name__ if "\n" in str(store) else str(store)


def has_glob(store: Store, key: str) -> bool:
    """Whether fsspec's ``rm``, which zarr deletes with, would take this key for a pattern."""
    inner = innermost(store)
    return isinstance(inner, FsspecStore) and not set("*?[").isdisjoint(
        _file_system(inner)[1] + key
    )


async def names_in(store: Store, folder: str) -> AsyncIterator[str]:
    """Yield what ``list_dir`` does. Over obstore, zarr 3.1 raises if the folder has a marker."""
    if type(store) is not ObjectStore:
        async for name in store.list_dir(folder):
            yield name
        return
    listing = await store.store.list_with_delimiter_async(folder)
    for path in (*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])):
        yield path.removeprefix(folder)
