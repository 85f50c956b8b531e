"""Where stored objects really are, for telling whether a write can reach what a read needs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import cached_property
from importlib import import_module
from itertools import islice

_MAX_ENTRIES = 256


class Overlap(IntEnum):
    NONE = 0
    """Proved to be apart."""
    POSSIBLE = 1
    CERTAIN = 2


class Kind(Enum):
    FILES = "files"
    BUCKETS = "buckets"
    """All object stores as one, since a bucket can have several protocols and endpoints."""
    SERVER = "server"
    """HTTP, SFTP and the like, which may be serving any file or bucket."""
    PRIVATE = "private"
    """Memory or a session, which nothing else can reach."""
    UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False)
class Place:
    kind: Kind
    root: str
    """Paths can be compared between places that have the same kind and root."""
    path: str
    reach: str | None = None
    """For a store whose own code may rename keys: the prefix that it cannot leave."""
    store: str | None = None
    """That store's identity. Within one store, different keys are different objects."""

    @classmethod
    def of_file(cls, path: str) -> "Place":
        return cls(Kind.FILES, "", os.path.realpath(path).replace(os.sep, "/").rstrip("/"))

    def overlap(self, other: "Place", looks_inside: bool = True) -> Overlap:
        """Whether two places share objects. ``looks_inside`` lists folders for links that lead out."""
        kinds = {self.kind, other.kind}
        if len(kinds) == 1 and self.root == other.root:
            if _nested(self.path, other.path) or self._is_nested_on_disk(other):
                return Overlap.CERTAIN
            if self.store is not None and self.store == other.store:
                return Overlap.NONE
        elif Kind.UNKNOWN in kinds or (Kind.SERVER in kinds and Kind.PRIVATE not in kinds):
            return Overlap.POSSIBLE
        elif kinds != {Kind.BUCKETS}:
            is_mounted = looks_inside and (
                self._may_be_mount_of(other) or other._may_be_mount_of(self)
            )
            return Overlap.POSSIBLE if is_mounted else Overlap.NONE
        ours, theirs = (
            place._prefixes if looks_inside else {place._prefix} for place in (self, other)
        )
        shared = any(_nested(one, two) for one in ours for two in theirs)
        return Overlap.POSSIBLE if shared else Overlap.NONE

    def _is_nested_on_disk(self, other: "Place") -> bool:
        """Whether one holds the other under another real path, as through a bind mount or by case."""
        if self.kind is not Kind.FILES:
            return False
        outer, inner = sorted((self.path, other.path), key=lambda path: path.count("/"))
        as_deep = "/".join(inner.split("/")[: outer.count("/") + 1])
        with suppress(OSError):
            return any(os.path.samefile(outer, path) for path in {as_deep, inner})
        return False

    def _may_be_mount_of(self, bucket: "Place") -> bool:
        """Whether this folder may be the bucket, as s3fs-fuse and gcsfuse show one under its last name."""
        if (self.kind, bucket.kind) != (Kind.FILES, Kind.BUCKETS):
            return False
        names, theirs = self.path.split("/"), bucket.path.split("/")
        if names[-1] not in theirs and theirs[-1] not in names:
            return False
        mounts = import_module("psutil").disk_partitions(all=True)
        return any(
            "fuse" in mount.fstype.lower()
            and _nested(Place.of_file(mount.mountpoint).path, self.path)
            for mount in mounts
        )

    @property
    def _prefix(self) -> str:
        return self.path if self.reach is None else self.reach

    @cached_property
    def _prefixes(self) -> set[str]:
        """All that it may touch, with wherever a sample of a folder's links lead."""
        prefixes = {self._prefix}
        if self.kind is Kind.FILES:
            prefixes |= {Place.of_file(link).path for link in _some_links(self.path)}
        return prefixes


def absolute(path: str) -> str:
    """Make a path absolute. Links are kept, except before a ``..``, which applies to where they lead."""
    above, dots, rest = f"{os.sep}{path}{os.sep}".rpartition(f"{os.sep}..{os.sep}")
    if dots:
        path = os.path.join(os.path.realpath(f"{above}{dots}"[1:]), rest.lstrip(os.sep))
    return os.path.abspath(path)


def _some_links(folder: str) -> Iterator[str]:
    """Yield the links among the first entries of a folder, of one folder in it, and so on down."""
    with suppress(OSError):
        with os.scandir(folder) as listing:
            entries = list(islice(listing, _MAX_ENTRIES))
        yield from (entry.path for entry in entries if entry.is_symlink())
        inner = (e.path for e in entries if e.is_dir(follow_symlinks=False) and e.name[0] != ".")
        for path in islice(inner, 1):
            yield from _some_links(path)


def _nested(one: str, other: str) -> bool:
    shorter, longer = sorted((one, other), key=len)
    return not shorter or f"{longer}/".startswith(f"{shorter}/")
