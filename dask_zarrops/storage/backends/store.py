"""A prefix in any zarr store, with several requests in flight on zarr's event loop."""

import asyncio
import sys
import uuid
import weakref
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

from dask.base import tokenize
from zarr.abc.store import (
    ByteRequest,
    OffsetByteRequest,
    RangeByteRequest,
    Store,
    SuffixByteRequest,
)
from zarr.core.buffer.cpu import buffer_prototype
from zarr.core.sync import _get_loop

from dask_zarrops.errors import SourceNotFoundError
from dask_zarrops.storage.backends import stores
from dask_zarrops.storage.backends.location import MARKERS, Bytes, Location, Request, Tag, Uploads
from dask_zarrops.storage.backends.redaction import redacted

MAX_IN_FLIGHT = 32
MAX_BYTES_IN_FLIGHT = 64 << 20
RETRY_DELAYS_SECONDS = (0.1, 0.3, 0.9, 2.7)

_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_pinned: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()


class StoreBackend(Location):
    """With ``pin``, a store that belongs to this process is pickled as a mere reference.

    A copy of it would take writes that nobody sees.
    """

    def __init__(self, store: Store, path: str = "", pin: bool = True) -> None:
        self._store: Store | None = store
        self._pin = _pin_for(store) if pin and stores.belongs_to_process(store) else None
        self._path = path.strip("/")
        self._secrets = stores.secrets_of(store)
        # Without a range, s3fs first asks for the size: a second request, or a stale listing's word.
        self._whole = (
            OffsetByteRequest(0) if "s3" in stores.protocols_of(stores.innermost(store)) else None
        )
        self._retry = not stores.retries_itself(store)
        self.label = f"{stores.address_of(store)}/{self._path}".rstrip("/")
        self.can_delete, self.read_only = store.supports_deletes, store.read_only
        self._token = tokenize(type(store).__name__, repr(stores.options_of(store)), self._pin)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_store": None} if self._pin else self.__dict__

    def __dask_tokenize__(self) -> object:
        return self.address, self._token

    @property
    def address(self) -> str:
        return self.label

    @property
    def store(self) -> Store:
        store = self._store if self._store is not None else _pinned.get(self._pin or "")
        if store is None:
            raise SourceNotFoundError(
                f"{self.label} is in the memory of another process, which this worker cannot see; "
                "use a store that every worker can reach, or the threaded scheduler"
            )
        return store

    def child(self, path: str) -> "StoreBackend":
        if not path:
            return self
        return StoreBackend(self.store, self._full(path), pin=self._pin is not None)

    def describe(self, cause: object) -> str:
        return redacted(super().describe(cause), self._secrets).strip().split("\n\n")[0]

    def fetch(
        self, requests: Iterable[tuple[Request | None, Tag]]
    ) -> Iterator[tuple[Bytes | None, Tag]]:
        window: deque[tuple[Request | None, Future[Any] | None, Tag]] = deque()
        store, bytes_in_flight = self.store, 0
        stores.forget_listings(store)

        def oldest() -> tuple[Bytes | None, Tag]:
            nonlocal bytes_in_flight
            request, future, tag = window.popleft()
            if request is None or future is None:
                return None, tag
            bytes_in_flight -= request.expected_bytes
            return self._outcome(future, request.key, self.unreadable), tag

        try:
            for request, tag in requests:
                size = request.expected_bytes if request else 0
                while window and _no_room(len(window), bytes_in_flight + size):
                    yield oldest()
                future = self._start(self._get, store, request) if request else None
                window.append((request, future, tag))
                bytes_in_flight += size
            while window:
                yield oldest()
        finally:
            for _, future, _ in window:
                if future is not None:
                    future.cancel()

    def names(self) -> list[str]:
        stores.forget_listings(self.store)
        listing = self._start(_listed, self.store.list_dir, self._path)
        return sorted(
            {name.strip("/") for name in self._outcome(listing, "", self.unreadable)} - {""}
        )

    def keys(self) -> Iterator[str]:
        stores.forget_listings(self.store)
        listing = self._start(_listed, self.store.list_prefix, self._full(""))
        found = self._outcome(listing, "", self.unreadable)
        return (key.lstrip("/").removeprefix(self._full("")) for key in found)

    @contextmanager
    def uploads(self, scratch: str) -> Iterator[Uploads]:
        uploads = _Uploads(self)
        try:
            yield uploads
            while uploads.window:
                uploads.finish_oldest()
        finally:  # Nothing may land after the task has ended.
            wait([future for future, _, _ in uploads.window])

    def remove(self, path: str) -> None:
        stores.forget_listings(self.store)
        removal = self._start(self.store.delete_dir, self._full(path).rstrip("/"))
        self._outcome(removal, path, self.unwritable)

    def clear(self, keep: str) -> None:
        keys = [key for key in self.keys() if not key.startswith(f"{keep}/")]
        for markers in (True, False):
            with self.uploads("") as uploads:
                for key in keys:
                    if (key.rpartition("/")[2] in MARKERS) == markers:
                        uploads.delete(key)
        # A store with real folders keeps them when empty, and a new key may have a folder's name.
        for name in {key.partition("/")[0] for key in keys if "/" in key}:
            self.remove(name)

    def _full(self, key: str) -> str:
        return f"{self._path}/{key}" if self._path else key

    async def _get(self, store: Store, request: Request) -> Bytes | None:
        start, stop = request.start, request.stop
        span: ByteRequest | None = self._whole
        if start is not None:
            span = SuffixByteRequest(-start) if stop is None else RangeByteRequest(start, stop)
        buffer = await store.get(self._full(request.key), buffer_prototype, span)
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

    def _outcome(self, future: Future[Any], key: str, blame: Callable[..., Exception]) -> Any:
        error = future.exception()
        if error is None:
            return future.result()
        # The store's own exception is not chained: it can hold a signed URL or request headers.
        raise blame(key, error)


class _Uploads:
    def __init__(self, prefix: StoreBackend) -> None:
        self._prefix = prefix
        self._bytes_in_flight = 0
        self.window: deque[tuple[Future[Any], str, int]] = deque()

    def put(self, key: str, data: Any) -> None:
        data = bytes(data)  # The caller may reuse its buffer.
        self._start(
            self._prefix.store.set, key, len(data), buffer_prototype.buffer.from_bytes(data)
        )

    def delete(self, key: str) -> None:
        self._start(self._prefix.store.delete, key, 0)

    def finish_oldest(self) -> None:
        future, key, size = self.window.popleft()
        self._bytes_in_flight -= size
        self._prefix._outcome(future, key, self._prefix.unwritable)

    def _start(self, call: Callable[..., Awaitable[Any]], key: str, size: int, *more: Any) -> None:
        while self.window and _no_room(len(self.window), self._bytes_in_flight + size):
            self.finish_oldest()
        self.window.append((self._prefix._start(call, self._prefix._full(key), *more), key, size))
        self._bytes_in_flight += size


def _no_room(requests: int, size: int) -> bool:
    return requests >= MAX_IN_FLIGHT or size > MAX_BYTES_IN_FLIGHT


async def _listed(listing: Callable[[str], AsyncIterator[str]], prefix: str) -> list[str]:
    try:
        return [key async for key in listing(prefix)]
    except FileNotFoundError:
        return []


def _is_transient(error: Exception) -> bool:
    """Throttling, a server's passing fault or a dropped connection."""
    if isinstance(status := getattr(error, "status", None), int):
        return status in _TRANSIENT_STATUSES
    http = sys.modules.get("aiohttp")
    if http and isinstance(error, http.ClientConnectionError | http.ClientPayloadError):
        return True
    return isinstance(error, ConnectionError | TimeoutError)


def _pin_for(store: Store) -> str:
    pin = next((pin for pin, known in _pinned.items() if known is store), uuid.uuid4().hex)
    _pinned[pin] = store
    return pin
