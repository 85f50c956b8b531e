"""The interface to a place that holds objects: a local folder, or a prefix in any zarr store."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from dask_zarrops.errors import ChunkError, WriteError

Bytes: TypeAlias = bytes | memoryview
Tag = TypeVar("Tag")

MARKERS = ("zarr.json", ".zarray", ".zgroup")
"""The objects whose presence makes a prefix open as an array or a group."""

WORK_AREA, RECORD = ".zarrops", "progress.json"
"""Where an unfinished write keeps its progress record."""

_BOOKKEEPING = re.compile(
    r"zarr\.json|\.z(array|group|attrs|metadata)|.*\.partial|\.DS_Store|Thumbs\.db|desktop\.ini"
)


def is_bookkeeping(key: str) -> bool:
    """Whether a key is metadata, or is left by a write or a file manager."""
    parts = key.split("/")
    return bool(_BOOKKEEPING.fullmatch(parts[-1])) or any(WORK_AREA in part for part in parts)


class Request(NamedTuple):
    """A whole object, its bytes ``start:stop``, or its last ``-start`` bytes."""

    key: str
    expected_bytes: int = 0
    start: int | None = None
    stop: int | None = None


class Uploads(Protocol):
    """Changes to objects. Each is atomic, and all are done when their context ends."""

    def put(self, key: str, data: Any) -> None: ...

    def delete(self, key: str) -> None: ...


class Readable(ABC):
    """Objects that can be fetched by key."""

    label: str
    """What to call it in messages. It holds no credentials."""

    @property
    @abstractmethod
    def address(self) -> str:
        """A path that is the same however the place was opened, for finding overlaps."""

    @abstractmethod
    def fetch(
        self, requests: Iterable[tuple[Request | None, Tag]]
    ) -> Iterator[tuple[Bytes | None, Tag]]:
        """Answer requests in order, each with its tag. None answers "absent" and None."""

    @abstractmethod
    def __dask_tokenize__(self) -> object: ...

    def get(self, key: str) -> bytes | None:
        ((data, _),) = self.fetch([(Request(key), None)])
        return None if data is None else bytes(data)

    def stamp(self) -> object:
        """Something that changes when the array here is replaced, if there is a cheap way to tell."""
        return None

    def overlaps(self, other: "Readable") -> bool:
        shorter, longer = sorted((f"{self.address}/", f"{other.address}/"), key=len)
        return longer.startswith(shorter)

    def unreadable(self, key: str, cause: object) -> ChunkError:
        return ChunkError(f"cannot read {key!r} in {self.label}: {self.describe(cause)}")

    def describe(self, cause: object) -> str:
        if isinstance(cause, BaseException) and type(cause) is not ValueError:
            return f"{type(cause).__name__}: {cause}".removesuffix(": ")
        return str(cause)


class Location(Readable):
    """Objects that can also be listed and changed."""

    can_delete: bool = True
    read_only: bool = False

    @abstractmethod
    def child(self, path: str) -> "Location": ...

    @abstractmethod
    def names(self) -> list[str]:
        """The objects and prefixes directly under this one."""

    def folders(self) -> list[str]:
        """Those of ``names`` that may be prefixes."""
        return [name for name in self.names() if name != "zarr.json" and name[:2] != ".z"]

    @abstractmethod
    def keys(self) -> Iterator[str]:
        """Objects at any depth. A listing may omit some, so never take it for proof of absence."""

    @abstractmethod
    def uploads(self, scratch: str) -> AbstractContextManager[Uploads]:
        """Start changing objects. A folder builds each one in ``scratch``, which must exist."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete everything under a prefix."""

    @abstractmethod
    def clear(self, keep: str) -> None:
        """Delete everything but the prefix ``keep``. What makes it open as Zarr goes first."""

    def unwritable(self, key: str, cause: object) -> WriteError:
        error = WriteError(f"cannot write {key!r} in {self.label}: {self.describe(cause)}")
        error.errno = getattr(cause, "errno", None)
        return error
