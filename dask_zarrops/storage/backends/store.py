"""A prefix in any zarr store, with several requests in flight on zarr's event loop."""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Self

from dask.base import tokenize
from zarr.abc.buffer import Buffer
from zarr.abc.store import (
    ByteRequest,
    OffsetByteRequest,
    RangeByteRequest,
    Store,
    SuffixByteRequest,
)
from zarr.core.buffer.cpu import buffer_prototype
from zarr.core.sync import _get_loop
from zarr.storage import FsspecStore, StorePath

from dask_zarrops.errors import SourceNotFoundError
from dask_zarrops.storage.backends import s3, stores
from dask_zarrops.storage.backends.budget import Share, share_of_budget
from dask_zarrops.storage.backends.location import MARKERS, Bytes, Location, Request, Tag, Uploads
from dask_zarrops.storage.backends.places import Kind, Place
from dask_zarrops.storage.backends.redaction import redacted

RETRY_DELAYS_SECONDS = (0.1, 0.3, 0.9, 2.7)

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_lock = threading.Lock()


class StoreBackend(Location):
    """A prefix in a zarr store. A ``pinned`` one is pickled by reference, or writes would be lost."""

    def __init__(self, store: Store, path: str = "", pinned: bool = False) -> None:
        self._store: Store | None = store
        self._pin = stores.identity_of(store) if pinned else None
        self._path = path.strip("/")
        self._secrets = stores.secrets_of(store)
        self._is_s3 = "s3" in stores.protocols_of(store)
        # Without a range, s3fs first finds the size, by a second request or from a stale listing.
        self._whole = OffsetByteRequest(0) if self._is_s3 else None
        self._retry = not stores.retries_itself(store)
        self._address = " ".join(stores.address_of(store).split("\n")).strip()
        self.label = f"{self._address}/{self._path}".rstrip("/")
        self.can_delete, self.read_only = store.supports_deletes, store.read_only
        self._token, self.is_remote = stores.token_of(store), stores.may_be_remote(store)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_store": None} if self._pin else self.__dict__

    def __dask_tokenize__(self) -> object:
        return self._token, self._path

    @cached_property
    def place(self) -> Place:
        return stores.place_of(self.store, self._path)

    def lasting_name(self) -> object:
        place = self.place
        if place.kind is Kind.FILES:
            return place.path
        if place.kind in (Kind.BUCKETS, Kind.SERVER):  # Credentials may have been renewed.
            return self.label
        if stores.belongs_to_process(self.store):
            return place.root, place.path
        return tokenize(self.store) if place.kind is Kind.UNKNOWN else self._token, self._path

    @property
    def store(self) -> Store:
        store = self._store if self._store is not None else stores.with_identity(self._pin or "")
        if store is None:
            raise SourceNotFoundError(
                f"{self.label} is in the memory of another process, which this worker cannot see; "
                "use a store that every worker can reach, or the threaded scheduler"
            )
        return store

    @property
    def is_pattern(self) -> bool:
        """Whether fsspec would take the path for a glob."""
        return stores.has_glob(self.store, self._path)

    def store_path(self) -> StorePath:
        return StorePath(self.store, self._path)

    def child(self, path: str) -> Self:
        return self._at(self._full(path).strip("/")) if path else self

    def parent(self) -> "tuple[StoreBackend, str] | None":
        if self._path:
            above, _, name = self._path.rpartition("/")
            return self._at(above), name
        if type(store := self.store) is not FsspecStore:
            return None
        above, _, name = store.path.rstrip("/").rpartition("/")
        if not above.strip("/"):
            return None
        return StoreBackend(FsspecStore(store.fs, path=above), "", bool(self._pin)), name

    def locked(self) -> AbstractContextManager[object]:
        """One lock for a cluster's workers, or else one for this process."""
        if this_worker():
            return sys.modules["distributed"].Lock(f"zarrops-{tokenize(self.label)}")
        return _lock

    def describe(self, cause: object) -> str:
        return redacted(super().describe(cause), self._secrets).strip().split("\n\n")[0]

    def fetch(
        self, requests: Iterable[tuple[Request | None, Tag]]
    ) -> Iterator[tuple[Bytes | None, Tag]]:
        window: deque[tuple[Request | None, Future[Any] | None, Tag]] = deque()
        stores.forget_listings(self.store)
        get = self._getter()

        def oldest() -> tuple[Bytes | None, Tag]:
            request, future, tag = window.popleft()
            try:
                if request is None or future is None:
                    return None, tag
                return self._wait(future, request.key, self.unreadable), tag
            finally:
                share.give_back(request.expected_bytes if request else 0)

        with share_of_budget() as share:
            try:
                for request, tag in requests:
                    while not share.take(request.expected_bytes if request else 0):
                        yield oldest()
                    future = self._start(self._get, get, request) if request else None
                    window.append((request, future, tag))
                while window:
                    yield oldest()
            finally:
                for _, future, _ in window:
                    if future is not None:
                        future.cancel()

    def names(self) -> list[str]:
        stores.forget_listings(self.store)
        listing = self._start(_listed, partial(stores.names_in, self.store), self._path)
        return sorted({name.strip("/") for name in self._wait(listing, "", self.unreadable)} - {""})

    def keys(self) -> Iterator[str]:
        stores.forget_listings(self.store)
        listing = self._start(_listed, self.store.list_prefix, self._full(""))
        listed = self._wait(listing, "", self.unreadable)
        # An fsspec listing of a prefix that is an object gives that object.
        # Consoles and mounts of object stores mark a folder by an empty object with a final slash.
        keys = (key.lstrip("/") for key in listed if not key.endswith("/"))
        return (key.removeprefix(self._full("")) for key in keys if key.startswith(self._full("")))

    @contextmanager
    def uploads(self, scratch: str) -> Iterator[Uploads]:
        with share_of_budget() as share:
            uploads = _Uploads(self, share)
            try:
                yield uploads
                while uploads.window:
                    uploads.finish_oldest()
            finally:  # Nothing may land after the task has ended.
                wait([future for future, _, _ in uploads.window])
                stores.forget_listings(self.store)

    def remove(self, path: str) -> None:
        inner = self.child(path)
        with self.uploads("") as uploads:
            for key in inner.keys():  # noqa: SIM118
                uploads.delete(f"{path}/{key}".lstrip("/"))
        inner._remove_folder()

    def clear(self, is_ours: Callable[[str], bool]) -> None:
        listed = {key: is_ours(key) for key in self.keys()}
        for markers in (True, False):
            with self.uploads("") as uploads:
                for key, goes in listed.items():
                    if goes and (key.rpartition("/")[2] in MARKERS) == markers:
                        uploads.delete(key)
        staying = {key.partition("/")[0] for key, goes in listed.items() if not goes}
        for name in {key.partition("/")[0] for key in listed if "/" in key} - staying:
            self.child(name)._remove_folder()

    def _remove_folder(self) -> None:
        """Delete the empty folder that some stores keep, since a new key may have its name."""
        stores.forget_listings(self.store)
        if self.place.kind is not Kind.BUCKETS and not self.is_pattern:
            self._wait(self._start(self.store.delete_dir, self._path), "", self.unwritable)

    async def _delete(self, key: str) -> None:
        """Delete one key. zarr would use fsspec's ``rm``, which expands patterns and on S3 ignores a refusal."""
        store = self.store
        is_pattern = stores.has_glob(store, key)
        if isinstance(store, FsspecStore) and (is_pattern or self._is_s3):
            with suppress(FileNotFoundError):
                await store.fs._rm_file(f"{store.path.rstrip('/')}/{key}")
        elif is_pattern:
            raise ValueError("fsspec would delete whatever matches that path as a pattern")
        else:
            await store.delete(key)
            if self._is_s3 and await store.exists(key):
                raise PermissionError("the store did not delete it")

    def _at(self, path: str) -> Self:
        other = object.__new__(type(self))
        other.__dict__ |= {name: value for name, value in vars(self).items() if name != "place"}
        other._path, other.label = path, f"{self._address}/{path}".rstrip("/")
        return other

    def _full(self, key: str) -> str:
        return f"{self._path}/{key}" if self._path else key

    def _getter(self) -> Callable[[str, ByteRequest | None], Awaitable[Buffer | None]]:
        store = self.store
        if client := s3.client_for(store):
            return lambda key, span: client.get(self._in_bucket(key), buffer_prototype, span)
        return lambda key, span: store.get(key, buffer_prototype, span or self._whole)

    def _setter(self) -> Callable[[str, Buffer], Awaitable[None]]:
        store = self.store
        if not store.read_only and (client := s3.client_for(store)):
            return lambda key, value: client.set(self._in_bucket(key), value)
        return store.set

    def _in_bucket(self, key: str) -> str:
        store = self.store
        assert isinstance(store, FsspecStore)
        return f"{store.path.removeprefix('s3://').strip('/')}/{key}".lstrip("/")

    async def _get(
        self, get: Callable[..., Awaitable[Buffer | None]], request: Request
    ) -> Bytes | None:
        start, stop = request.start, request.stop
        span: ByteRequest | None = None
        if start is not None:
            span = SuffixByteRequest(-start) if stop is None else RangeByteRequest(start, stop)
        buffer = await get(self._full(request.key), span)
        if buffer is None:
            return None
        data = buffer.as_numpy_array().view("u1").data
        if start is not None and len(data) > (stop or 0) - start:
            return data[start:stop]  # A plain HTTP server sends it all, whatever was asked for.
        return data

    def _start(self, call: Callable[..., Awaitable[Any]], *arguments: Any) -> Future[Any]:
        async def attempt() -> Any:
            for delay in RETRY_DELAYS_SECONDS if self._retry else ():
                try:
                    return await call(*arguments)
                except Exception as error:
                    if not _is_transient(error):
                        raise
                await asyncio.sleep(delay)
            return await call(*arguments)

        return asyncio.run_coroutine_threadsafe(attempt(), _get_loop())

    def _wait(self, future: Future[Any], key: str, blame: Callable[..., Exception]) -> Any:
        error = future.exception()
        if error is None:
            return future.result()
        # The store's own exception is not chained: it can hold a signed URL or request headers.
        raise blame(key, error)


class _Uploads:
    def __init__(self, backend: StoreBackend, share: Share) -> None:
        self._backend, self._share, self._set = backend, share, backend._setter()
        self.window: deque[tuple[Future[Any], str, int | None]] = deque()
        """Each request, its key, and its size unless it is a delete."""

    def put(self, key: str, data: Any) -> None:
        data = bytes(data)  # The caller may reuse its buffer.
        self._start(self._set, key, len(data), buffer_prototype.buffer.from_bytes(data))

    def delete(self, key: str) -> None:
        self._start(self._backend._delete, key, None)

    def finish_oldest(self) -> None:
        future, key, size = self.window.popleft()
        verb = "delete" if size is None else "write"
        self._backend._wait(future, key, partial(self._backend.unwritable, verb=verb))
        self._share.give_back(size or 0)

    def _start(
        self, call: Callable[..., Awaitable[Any]], key: str, size: int | None, *more: Any
    ) -> None:
        while not self._share.take(size or 0):
            self.finish_oldest()
        self.window.append((self._backend._start(call, self._backend._full(key), *more), key, size))


async def _listed(listing: Callable[[str], AsyncIterator[str]], prefix: str) -> list[str]:
    try:
        return [key async for key in listing(prefix)]
    except FileNotFoundError:
        return []


def _is_transient(error: Exception) -> bool:
    """Whether it is throttling, a server's passing fault or a dropped connection."""
    if isinstance(status := getattr(error, "status", None), int):
        return status in _TRANSIENT_STATUSES
    http = sys.modules.get("aiohttp")
    if http and isinstance(error, http.ClientConnectionError | http.ClientPayloadError):
        return True
    return isinstance(error, ConnectionError | TimeoutError)


def this_worker() -> Any:
    """Return the cluster's worker that runs this code, or None."""
    with suppress(KeyError, ValueError):
        return sys.modules["distributed"].get_worker()
