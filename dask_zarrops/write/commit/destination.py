"""Where a write goes, and the steps that make it appear whole or not at all."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from dask.base import tokenize

from dask_zarrops.errors import TargetError, TargetExistsError
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import (
    MARKERS,
    WORK_AREA,
    Location,
    Request,
    is_bookkeeping,
)
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.metadata.consolidation import refresh_above
from dask_zarrops.storage.metadata.nodes import Node, group_node, read_node
from dask_zarrops.write.commit.workspace import Workspace

_CHUNK_NAME = re.compile(r"(c|\d+)(\.\d+)*")
_REGION_AREA = re.compile(rf"{re.escape(WORK_AREA)}-at-([\d_-]*)-[0-9a-f]+")

_committed: set[str] = set()
"""The attempts that this process has finished, so that computing a lazy write twice works."""


@dataclass(frozen=True, eq=False)
class Destination:
    """An array that exists and is changed in place."""

    target: Location
    workspace: Workspace
    resume: bool
    fingerprint: str = ""
    """Of the source and the layout. A resumed write must have the same."""

    def identified(self, *facts: object) -> Self:
        return replace(self, fingerprint=tokenize(*facts))

    def is_resuming(self) -> bool:
        return self.resume and self.workspace.is_resumable(self.fingerprint)

    def begin(self) -> None:
        if self.workspace.is_ours():
            return
        if not self.is_resuming():
            self._make_room()
        self.workspace.claim(self.fingerprint)
        self._displace_rivals()

    def commit(self, nodes: dict[str, Node]) -> None:
        if self.workspace.attempt not in _committed:
            self.workspace.check_ours()
        self.workspace.remove()
        _committed.add(self.workspace.attempt)

    def abandon(self) -> None:
        """Remove all that an unfinished write has left."""
        self.workspace.remove()

    def _displace_rivals(self) -> None:
        """Make any other write to one of our objects fail, since one of the two would be lost."""
        ours = _objects_named(self.workspace.area)
        if ours is None or not self.target.can_delete:
            return
        for name in set(self.target.names()) - {self.workspace.area}:
            theirs = _objects_named(name)
            if theirs is not None and all(
                a <= d and c <= b for (a, b), (c, d) in zip(ours, theirs)
            ):
                self.target.remove(name)

    def _make_room(self) -> None:
        if self.workspace.record() is not None:
            self.workspace.claim(None)
            self.workspace.forget_progress()


@dataclass(frozen=True, eq=False)
class NewDestination(Destination):
    """A new array or group. Its objects are written in place and its metadata last.

    To replace one on a local disk, all of that happens in a folder beside it.
    """

    overwrite: bool = False
    parents: tuple[Location, ...] = ()
    """Groups to create above it."""
    source_stamp: object = None
    """If the write reads its own target: the target's stamp at the call."""
    stamp: object = None

    @property
    def _is_aside(self) -> bool:
        return self.workspace.location.label != self.target.label

    def commit(self, nodes: dict[str, Node]) -> None:
        workspace = self.workspace
        if workspace.location.can_delete and not workspace.is_ours() and self._shows(nodes[""]):
            return  # This task has run before.
        workspace.check_ours()
        # Members before their groups, so that nothing opens before all beneath it does.
        for path in sorted(nodes, key=lambda path: -len(path)):
            self._publish(workspace.location, f"{path}/".lstrip("/"), nodes[path])
        workspace.remove()
        if self._is_aside:
            assert isinstance(workspace.location, LocalBackend)
            assert isinstance(self.target, LocalBackend)
            _swap_in(workspace.location, self.target)
        for parent in self.parents:
            if read_node(parent) is None:
                self._publish(parent, "", group_node(nodes[""].zarr_format), beside=True)
        refresh_above(self.target, self.parents)
        _committed.add(workspace.attempt)

    def abandon(self) -> None:
        location = self.workspace.location
        if location.can_delete and self.workspace.is_ours():
            self.workspace.claim(None)
            location.clear(keep=WORK_AREA)
            location.remove("" if isinstance(location, LocalBackend) else WORK_AREA)

    def _make_room(self) -> None:
        if self.source_stamp is not None and self.target.stamp() != self.source_stamp:
            raise TargetError(
                f"{self.target.label} is this write's own source and has been replaced since the "
                "call, perhaps by this very write; running it again would apply it twice"
            )
        occupied = holds_zarr(self.target, self.overwrite or self.workspace.attempt in _committed)
        location = self.workspace.location
        if (occupied and not self._is_aside) or WORK_AREA in location.names() or self._is_aside:
            self.workspace.claim(None)  # From here on, what is left is known to be ours.
            location.clear(keep=WORK_AREA)
            self.workspace.forget_progress()

    def _shows(self, node: Node) -> bool:
        replaced = not self._is_aside or self.target.stamp() != self.stamp
        return replaced and self.target.get(node.marker) == node.objects()[node.marker]

    def _publish(self, location: Location, prefix: str, node: Node, beside: bool = False) -> None:
        for key, data in node.objects().items():
            with location.uploads("") if beside else self.workspace.uploads() as uploads:
                uploads.put(prefix + key, data)


def _objects_named(area: str) -> list[list[int]] | None:
    """The first and last object along each axis, from the name of a region's work area."""
    found = _REGION_AREA.fullmatch(area)
    return found and [[int(end) for end in span.split("-")] for span in found[1].split("_") if span]


def existing_destination(
    target: Location, region: Region, objects: tuple[int, ...], resume: bool
) -> Destination:
    """Each region has an area of its own, so that writes to different regions can run together."""
    _check_writable(target, resume)
    spans = (f"{p[0] // size}-{p[-1] // size}" for p, size in zip(region, objects))
    place = f"at-{'_'.join(spans)}" if all(region) else "empty"
    area = f"{WORK_AREA}-{place}-{tokenize(repr(region))[:16]}"
    return Destination(target, Workspace(target, area, uuid.uuid4().hex), resume)


def new_destination(
    root: Location, component: str, overwrite: bool, resume: bool, reads_target: bool
) -> NewDestination:
    """Check everything that can be checked without changing anything."""
    _check_writable(root, resume)
    steps = [step for step in component.replace("\\", "/").split("/") if step]
    if {".", ".."}.intersection(steps):
        raise TargetError(f"component {component!r} must not contain '.' or '..'")
    *parents, target = [root, *(root.child("/".join(steps[: n + 1])) for n in range(len(steps)))]
    for parent in parents:
        if (node := read_node(parent)) and node.is_array:
            raise TargetError(f"{parent.label} is an array, so it cannot hold {component!r}")
    if isinstance(target, LocalBackend):
        target = LocalBackend(os.path.realpath(target.path))
        _restore(target)
    workspace = Workspace(target, WORK_AREA, uuid.uuid4().hex)
    nearly_done = resume and (workspace.record() or {}).get("fingerprint")
    occupied = not nearly_done and holds_zarr(target, overwrite)
    if occupied and isinstance(target, LocalBackend):
        workspace = replace(workspace, location=_beside(target, "new"))
    elif occupied and (reads_target or not target.can_delete):
        cause = "is a source of this write" if reads_target else "cannot have objects deleted"
        raise TargetError(
            f"cannot overwrite {target.label}: it {cause}, and only a local folder can be "
            "replaced in one step; write to another path"
        )
    stamp = target.stamp()
    own = stamp if reads_target else None
    return NewDestination(target, workspace, resume, "", overwrite, tuple(parents), own, stamp)


def holds_zarr(target: Location, overwrite: bool) -> bool:
    """Whether there is an array or a group to replace. Raises if what is there must stay."""
    markers = [
        key
        for data, key in target.fetch((Request(key), key) for key in MARKERS)
        if data is not None
    ]
    if markers and not overwrite:
        raise TargetExistsError(f"{target.label} already exists; pass overwrite=True to replace it")
    if stranger := next(_strangers(target, bool(markers)), None):
        raise TargetExistsError(
            f"{target.label} holds files that are not Zarr, such as {stranger!r}, so it is left "
            "as it is; write to another path"
        )
    return bool(markers)


def _strangers(target: Location, is_zarr: bool) -> Iterator[str]:
    """Files that neither Zarr nor an unfinished write would have put there."""
    names = target.names()
    may_have_chunks = is_zarr or WORK_AREA in names
    for key in target.keys() if names else ():
        if may_have_chunks:
            expected = is_bookkeeping(key) or bool(_CHUNK_NAME.fullmatch(key.rpartition("/")[2]))
        else:  # Metadata under a folder that is not a group is somebody else's array.
            expected = is_bookkeeping(key) and not key.endswith(MARKERS)
        if not expected:
            yield key


def _check_writable(target: Location, resume: bool) -> None:
    if target.read_only:
        raise TargetError(f"{target.label} is open read-only")
    if resume and not target.can_delete:
        raise TargetError(f"{target.label} cannot keep a progress record, so it cannot be resumed")


def _beside(target: LocalBackend, role: str) -> LocalBackend:
    parent, name = os.path.split(target.path)
    return LocalBackend(os.path.join(parent, f".{name}{WORK_AREA}-{role}"))


def _swap_in(new: LocalBackend, target: LocalBackend) -> None:
    new.flush()  # The old array is about to go, so the new one must not be only in the cache.
    if not new.exchange(target):
        old = _beside(target, "old")
        old.remove("")
        with suppress(FileNotFoundError):
            os.rename(target.path, old.path)
        try:
            os.rename(new.path, target.path)
        finally:
            _restore(target)
        new = old
    LocalBackend(os.path.dirname(target.path)).flush_listing()
    new.remove("")


def _restore(target: LocalBackend) -> None:
    """Undo a swap in two steps that was killed between them."""
    old = _beside(target, "old")
    if os.path.isdir(old.path) and not os.path.lexists(target.path):
        os.rename(old.path, target.path)
