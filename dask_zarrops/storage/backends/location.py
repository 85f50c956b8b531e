"""The interface to a place that holds objects: a local folder, or a prefix in any zarr store."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from zarr.storage import StorePath

from dask_zarrops.errors import ChunkError, WriteError
from dask_zarrops.storage.backends.places import Kind, Place

Bytes: TypeAlias = bytes | memoryview
Tag = TypeVar("Tag")

MARKERS = ("zarr.json", ".zarray", ".zgroup")
"""The objects whose presence makes a prefix open as an array or a group."""

WORK_AREA, RECORD = ".zarrops", "progress.json"
"""Where an unfinished write keeps its progress record."""

METADATA_KEYS = frozenset({*MARKERS, ".zattrs", ".zmetadata"})

_WORK_FILE = re.compile(
    r"(.*/)?(\.zarrops(-(at|empty|ticket)-[0-9a-f_-]+)?|\.[^/]+\.zarrops-(new|old))(/.*)?"
    r"|(.*/)?[0-9a-f]{32}\.partial"
)
_LITTER = re.compile(
    r"(.*/)?(\.DS_Store|\._[^/]+|Thumbs\.db|desktop\.ini|[^/]*_\$folder\$"
    r"|[^/]*\.[0-9a-f]{32}\.partial)"
)


def is_work_file(key: str) -> bool:
    """Whether an unfinished write of this package left this key."""
    return (WORK_AREA in key or key.endswith(".partial")) and bool(_WORK_FILE.fullmatch(key))


def is_litter(key: str) -> bool:
    """Whether a file manager or zarr's writer left this key. It is neither in the way nor deleted."""
    return bool(_LITTER.fullmatch(key))


class Request(NamedTuple):
    """A whole object, its bytes ``start:stop``, or its last ``-start`` bytes."""

    key: str
    expected_bytes: int = 0
    start: int | None = None
    stop: int | None = None
    max_bytes: int | None = None
    """A whole object that is larger is damaged, and need not be read."""
    buffer: memoryview | None = None
    """May be used for the answer, which then lasts only until the next one is asked for."""


class Uploads(Protocol):
    """Changes to objects. Each is atomic, and all are done when their context ends."""

    def put(self, key: str, data: Any) -> None: ...

    def delete(self, key: str) -> None: ...


class Readable(ABC):
    """Objects that can be fetched by key."""

    label: str
    """What to call it in messages. It holds no credentials."""
    is_remote: bool = False
    """Whether reading may cross a network."""

    @cached_property
    @abstractmethod
    def place(self) -> Place:
        """Where the objects really are, however they were opened."""

    @abstractmethod
    def fetch(
        self, requests: Iterable[tuple[Request | None, Tag]]
    ) -> Iterator[tuple[Bytes | None, Tag]]:
        """Each request's bytes and tag, in order. An absent object, or no request, gives None."""

    @abstractmethod
    def __dask_tokenize__(self) -> object:
        """Equal only where the objects are sure to be the same."""

    def get(self, key: str) -> bytes | None:
        ((data, _),) = self.fetch([(Request(key), None)])
        return None if data is None else bytes(data)

    def stamp(self) -> object:
        """Something that changes when the array here is replaced, if there is a cheap way to tell."""
        return None

    @property
    def shows_changes(self) -> bool:
        """Whether any change to the objects shows in the times of the files at ``place``."""
        return self.place.kind is Kind.FILES

    def lasting_name(self) -> object:
        """A name that is the same in every process, so that a resumed write knows its source."""
        return self.place.path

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
    is_transactional: bool = False
    """Whether it hides changes until its owner commits them, and needs metadata before chunks."""

    def work_home(self) -> "Location":
        """Where a write to this location keeps its work area."""
        return self

    @abstractmethod
    def store_path(self) -> StorePath:
        """The same objects, for zarr to read."""

    @abstractmethod
    def parent(self) -> "tuple[Location, str] | None":
        """The location above, along the path as it was given, and this one's name in it."""

    def ancestors(self) -> "Iterator[tuple[Location, str]]":
        """Yield each location above, nearest first, with this one's path in it."""
        location, path = self, ""
        while above := location.parent():
            location, path = above[0], f"{above[1]}/{path}".strip("/")
            yield location, path

    @abstractmethod
    def locked(self) -> AbstractContextManager[object]:
        """Keep out others who ask for the same, as far as there is a lock that they share."""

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
        """Objects at any depth, and links to folders with a final slash.

        A listing may omit some, so never take it for proof of absence.
        """

    @abstractmethod
    def uploads(self, scratch: str) -> AbstractContextManager[Uploads]:
        """Start changing objects. A folder builds each one in ``scratch``, which must exist."""

    @abstractmethod
    def remove(self, path: str) -> None:
        """Delete an object, or everything under a prefix."""

    @abstractmethod
    def clear(self, is_ours: Callable[[str], bool]) -> None:
        """Delete the keys that pass a test. What makes it open as Zarr goes first."""

    def unwritable(self, key: str, cause: object, verb: str = "write") -> WriteError:
        error = WriteError(f"cannot {verb} {key!r} in {self.label}: {self.describe(cause)}")
        error.errno = getattr(cause, "errno", None)
        return error
