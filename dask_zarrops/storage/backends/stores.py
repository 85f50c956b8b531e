"""What can be told about a zarr store without touching it."""

import os
from typing import Any

from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, WrapperStore, ZipStore

from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.redaction import redacted, secrets_in

_RETRYING_PROTOCOLS = {"s3", "gs", "gcs", "abfs", "az"}


def innermost(store: Store) -> Store:
    while isinstance(store, WrapperStore):
        store = store._store
    return store


def protocols_of(store: Store) -> tuple[str, ...]:
    if not isinstance(store, FsspecStore):
        return ()
    protocol = getattr(store.fs, "sync_fs", store.fs).protocol
    return (protocol,) if isinstance(protocol, str) else tuple(protocol)


def local_root(store: Store) -> str | None:
    """The folder that holds a store's objects as plain files."""
    if isinstance(store, LocalStore):
        return str(store.root)
    if isinstance(store, FsspecStore) and "file" in protocols_of(store):
        return store.path.removeprefix("file://")
    if isinstance(store, ObjectStore) and type(store.store).__name__ == "LocalStore":
        return str(store.store.prefix or os.sep)
    return None


def belongs_to_process(store: Store) -> bool:
    """Whether it is in memory, or a zip file that is open for writing."""
    store = innermost(store)
    if isinstance(store, ZipStore):
        return not store.read_only
    in_obstore = isinstance(store, ObjectStore) and type(store.store).__name__ == "MemoryStore"
    return isinstance(store, MemoryStore) or "memory" in protocols_of(store) or in_obstore


def retries_itself(store: Store) -> bool:
    store = innermost(store)
    return isinstance(store, ObjectStore) or not _RETRYING_PROTOCOLS.isdisjoint(protocols_of(store))


def forget_listings(store: Store) -> None:
    """fsspec caches listings, and other processes may have changed the store since."""
    if isinstance(store := innermost(store), FsspecStore):
        store.fs.invalidate_cache()


def options_of(store: Store) -> Any:
    """What, besides its address, decides which objects a store reaches."""
    store = innermost(store)
    if isinstance(store, FsspecStore):
        return getattr(store.fs, "sync_fs", store.fs).storage_options
    return getattr(store.store, "config", None) if isinstance(store, ObjectStore) else None


def secrets_of(store: Store) -> tuple[str, ...]:
    return secrets_in(_url_of(innermost(store)), options_of(store))


def address_of(store: Store) -> str:
    store = innermost(store)
    root = local_root(store)
    return LocalBackend(root).address if root else redacted(_url_of(store)).rstrip("/")


def _url_of(store: Store) -> str:
    if isinstance(store, FsspecStore):
        if "://" in store.path:
            return store.path
        return f"{protocols_of(store)[0]}://{store.path.lstrip('/')}"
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
    return str(store)
