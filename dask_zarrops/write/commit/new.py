"""Writing a new array or group: its objects in place, and its metadata last."""

import os
import uuid
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from dask.base import tokenize

from dask_zarrops.errors import TargetError, TargetExistsError
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import (
    MARKERS,
    WORK_AREA,
    Location,
    Request,
    is_litter,
    is_work_file,
)
from dask_zarrops.storage.backends.places import Kind, Overlap
from dask_zarrops.storage.metadata.consolidation import group_above, refresh_above
from dask_zarrops.storage.metadata.keys import KeySpace
from dask_zarrops.storage.metadata.listed import listed_node
from dask_zarrops.storage.metadata.nodes import Node, group_node, read_node
from dask_zarrops.write.commit import swap
from dask_zarrops.write.commit.destination import Destination, check_writable
from dask_zarrops.write.commit.existing import check_nothing_half_applied
from dask_zarrops.write.commit.record import Phase, Record
from dask_zarrops.write.commit.twins import check_is_not_a_twin, check_no_twins
from dask_zarrops.write.commit.workspace import Workspace
from dask_zarrops.write.origins import Origins

_WRITTEN, _REPLACED = "keys.json", "replaced.json"
"""Files in the work area that list the keys that may be deleted: in the folder that is being
written, and in the old folder once it has been swapped out."""

_committed: dict[str, str | None] = {}
"""The attempts that this process has finished, and what each left at its target."""


@dataclass(frozen=True, eq=False, kw_only=True)
class NewDestination(Destination):
    """The place for a new array or group. A local folder is replaced by one built beside it."""

    unresolved: Location
    """The target, by the path that the caller gave, which may run through links."""
    parents: tuple[Location, ...]
    """Groups to create above it."""
    overwrite: bool
    first_occupant: str | None
    """The target's ``_occupant`` at the time of the call."""
    existed: bool
    """Whether the target's folder was there before, so that giving up must not remove it."""

    @property
    def must_stage(self) -> bool:
        return self.reads_target and not self._is_aside

    @cached_property
    def group(self) -> tuple[Location, Node] | None:
        """The group that the target is a member of, if that exists already."""
        return group_above(self.unresolved)

    @cached_property
    def group_format(self) -> int | None:
        """The Zarr format of the nearest group above the target."""
        groups = chain([self.group], map(group_above, reversed(self.parents)))
        return next((node.zarr_format for _, node in filter(None, groups)), None)

    @property
    def _needs_ticket(self) -> bool:
        """Whether a lazy write needs a ticket: also if no stamp tells the old array from a like one."""
        unstamped = self.first_occupant is not None and self.target.stamp() is None
        return self.must_stage or (unstamped and not self.target.is_transactional)

    @property
    def _has_committed_here(self) -> bool:
        return self.workspace.attempt in _committed

    def commit(self, nodes: dict[str, Node]) -> None:
        workspace = self.workspace
        if workspace.own_record() or not self._shows(nodes[""]):
            workspace.check_ours()
            self._publish(nodes)
            if self._is_aside:
                self._swap()
            else:
                self._mark_committed()
        self._tidy(nodes[""])
        _committed[workspace.attempt] = _occupant(self.target)

    def check_format(self, zarr_format: int) -> None:
        if self.target.is_transactional and zarr_format != 3:
            raise TargetError("Icechunk holds only Zarr format 3")
        if self.group_format not in (None, zarr_format):
            warnings.warn(
                f"{self.unresolved.label} is in a format {self.group_format} group, which will not list "
                f"a member of format {zarr_format}; pass zarr_format={self.group_format} if it should",
                stacklevel=3,
            )

    def resumed_record(self) -> Record | None:
        record = self._in_target.record() if self._is_aside else None
        if record and record.phase is Phase.COMMITTED:  # It has been swapped in.
            return replace(self, workspace=self._in_target).resumed_record()
        return super().resumed_record()

    @property
    def _is_aside(self) -> bool:
        """Whether the new data is built beside the target, to be swapped in."""
        return self.workspace.location.label != self.target.label

    @property
    def _in_target(self) -> Workspace:
        """The workspace at the target's own path, which is where a swap leaves it."""
        return replace(self.workspace, location=self.target)

    @property
    def _replaces(self) -> str | None:
        return self.first_occupant if self.reads_target else None

    def _is_as_it_was(self, record: Record) -> bool:
        untouched = self._is_aside or record.phase is Phase.STAGING
        return not untouched or record.replaces in (None, self.first_occupant)

    def _claim(self, record: Record) -> None:
        if self._is_aside:
            new, old = self._folders
            swap.make_like(new, old)
        super()._claim(record)

    def _disown_progress(self) -> None:
        keys = _noted_keys(self.workspace)
        super()._disown_progress()
        self.workspace.note_keys(_WRITTEN, keys)

    def _tidy_if_committed(self) -> bool:
        record = self._in_target.record()
        if committed := record is not None and record.phase is Phase.COMMITTED:
            self._tidy(read_node(self.target))
        return committed

    def _check_target(self, resumed: Record | None) -> bool:
        if resumed and resumed.phase is not Phase.STAGING and not self._is_aside:
            return True
        now = _occupant(self.target)
        if now is not None and (now != self.first_occupant or self.workspace.attempt in _committed):
            is_harmless = self.is_read_back or not self.reads_target
            if is_harmless and _committed.get(self.workspace.attempt) == now:
                return False
            raise self.changed_since_call()
        holds_zarr(self.target, self.overwrite)
        return True

    def _make_room(self, nodes: dict[str, Node]) -> None:
        workspace, location = self.workspace, self.workspace.location
        check_no_twins(nodes, workspace)
        if self._is_aside:
            location.clear(lambda key: not key.startswith(f"{WORK_AREA}/"))
        old = _keys_in_use(location) | _noted_keys(workspace)
        workspace.note_keys(_WRITTEN, old | KeySpace.of(nodes))
        if old.nodes or old.any_chunk:
            self._clear(old)
        if location.is_transactional:
            self._create_parents(nodes[""])
            self._publish(nodes)

    def _discard(self, record: Record) -> None:
        workspace, location = self.workspace, self.workspace.location
        if record.phase is Phase.COMMITTED:
            return
        if record.phase is Phase.WRITING or _occupant(location) is None:
            keys = _noted_keys(workspace)
            self._disown_progress()
            self._clear(keys)
        workspace.remove()
        if isinstance(location, LocalBackend) and (self._is_aside or not self.existed):
            with suppress(OSError):
                os.rmdir(location.path)
                if self._is_aside:
                    os.rmdir(os.path.dirname(location.path))

    def _clear(self, keys: KeySpace) -> None:
        work_keys = (f"{WORK_AREA}/", self._ticket)
        self.workspace.location.clear(
            lambda key: not key.startswith(work_keys) and (keys.owns(key) or is_work_file(key))
        )

    def _shows(self, node: Node) -> bool:
        """Whether the target has this write's metadata, from an earlier run of the commit."""
        if not self.workspace.home.can_delete:
            return False
        replaced = not self._is_aside or _occupant(self.target) != self.first_occupant
        stored = read_node(self.target) if replaced else None
        return stored is not None and _text(stored) == _text(node)

    def _publish(self, nodes: dict[str, Node]) -> None:
        """Write the metadata, members before groups, so that nothing opens before all beneath it."""
        depths: dict[int, list[str]] = {}
        for path in nodes:
            depth = path.count("/") + 1 if path else 0
            depths.setdefault(depth, []).append(path)
        for depth in sorted(depths, reverse=not self.target.is_transactional):
            objects = {path: list(nodes[path].objects().items()) for path in depths[depth]}
            for turn in range(max(map(len, objects.values()))):
                with self.workspace.uploads() as uploads:
                    for path, node_objects in objects.items():
                        for key, data in node_objects[turn : turn + 1]:
                            uploads.put(f"{path}/{key}".lstrip("/"), data)

    @property
    def _folders(self) -> tuple[LocalBackend, LocalBackend]:
        new, old = self.workspace.location, self.target
        assert isinstance(new, LocalBackend)
        assert isinstance(old, LocalBackend)
        return new, old

    def _swap(self) -> None:
        if self.reads_target and _occupant(self.target) != self.first_occupant:
            raise self.changed_since_call()
        self.workspace.note_keys(_REPLACED, _deletable_keys(self.target))
        self._mark_committed()
        swap.swap_in(*self._folders)

    def _create_parents(self, root: Node) -> None:
        for parent in self.parents:
            if read_node(parent) is None:
                for key, data in group_node(root.zarr_format).objects().items():
                    with parent.uploads("") as uploads:
                        uploads.put(key, data)

    def _tidy(self, root: Node | None) -> None:
        """Bring the groups above up to date, then delete the old folder and the work area.

        The record stays until the end, so that no interruption hides that the write was made.
        """
        workspace = self._in_target
        record = workspace.record()
        if record and record.phase is not Phase.COMMITTED:  # A later write has begun.
            return
        if root is not None:
            self._create_parents(root)
        for path in {
            self.unresolved.label: self.unresolved,
            self.target.label: self.target,
        }.values():
            refresh_above(path)
        if isinstance(self.target, LocalBackend) and (keys := workspace.noted_keys(_REPLACED)):
            swap.dispose_of_old(self.target, keys)
        workspace.remove()


def new_destination(
    root: Location, component: str, overwrite: bool, resume: bool, origins: Origins
) -> NewDestination:
    """Return the place for a new array or group, after every check that changes no data."""
    check_writable(root, resume)
    steps = [step for step in component.replace("\\", "/").split("/") if step]
    if {".", ".."}.intersection(steps):
        raise TargetError(f"component {component!r} must not contain '.' or '..'")
    *parents, unresolved = [
        root,
        *(root.child("/".join(steps[: n + 1])) for n in range(len(steps))),
    ]
    for parent in parents:
        if (node := read_node(parent)) and node.is_array:
            raise TargetError(f"{parent.label} is an array, so it cannot hold {component!r}")
    target = unresolved
    if isinstance(unresolved, LocalBackend):
        target = LocalBackend(os.path.realpath(unresolved.path))
        swap.migrate(target)
        swap.restore(target)
    workspace = Workspace(target, WORK_AREA, uuid.uuid4().hex)
    record = workspace.record()
    under_way = resume and record and record.fingerprint and record.phase is not Phase.STAGING
    occupied = not under_way and holds_zarr(target, overwrite)
    at_risk = occupied or (record and record.reads_target)
    overlap = origins.overlap(unresolved) if at_risk else Overlap.NONE
    if occupied:
        check_is_not_a_twin(unresolved)
    if occupied and overlap:
        check_nothing_half_applied(target)
    if occupied and isinstance(target, LocalBackend):
        workspace = replace(workspace, location=swap.beside(target, "new"))
    elif occupied and (overlap is Overlap.CERTAIN or not target.can_delete):
        cause = "is a source of this write" if overlap else "cannot have objects deleted"
        raise TargetError(
            f"cannot overwrite {target.label}: it {cause}, and only a local folder can be "
            "replaced in one step; write to another path"
        )
    return NewDestination(
        target=target,
        workspace=workspace,
        resume=resume,
        reads_target=bool(overlap),
        unresolved=unresolved,
        parents=tuple(parents),
        overwrite=overwrite,
        first_occupant=_occupant(target),
        existed=isinstance(target, LocalBackend) and os.path.isdir(target.path),
    )


def holds_zarr(target: Location, overwrite: bool) -> bool:
    """Whether there is an array or a group to replace. Raises if what is there must stay."""
    occupied = _occupant(target) is not None or _only_listed(target) is not None
    if occupied and not overwrite:
        raise TargetExistsError(f"{target.label} already exists; pass overwrite=True to replace it")
    if target.is_transactional or not target.names():
        return occupied
    keys = _deletable_keys(target)
    for key in target.keys():  # noqa: SIM118
        if not (
            keys.owns(key) or is_work_file(key) or is_litter(key) or _marks_folder(target, key)
        ):
            raise TargetExistsError(
                f"{target.label} holds files that are not Zarr, or that its metadata does not "
                f"account for, such as {key!r}, so it is left as it is; move them, or write to another path"
            )
    return occupied


def _marks_folder(target: Location, key: str) -> bool:
    """Whether a key may be a folder's marker, which obstore lists without its final slash."""
    if target.place.kind is not Kind.BUCKETS:
        return False
    first_byte = Request(key, start=0, stop=1)
    return not key or not any(data for data, _ in target.fetch([(first_byte, None)]))


def _deletable_keys(target: Location) -> KeySpace:
    return _keys_in_use(target) | _noted_keys(Workspace(target, WORK_AREA, ""))


def _keys_in_use(target: Location) -> KeySpace:
    listed = _only_listed(target)
    return KeySpace.stored_at(target) if listed is None else KeySpace.of({"": listed})


def _only_listed(target: Location) -> Node | None:
    """Return the array that is here with no metadata but its group's, unless it is being replaced."""
    if target.is_transactional or _occupant(target) is not None:
        return None
    record = Workspace(target, WORK_AREA, "").record()
    is_replaced = record is not None and record.phase is not Phase.STAGING
    holds_objects = not is_replaced and not all(map(is_work_file, target.names()))
    return listed_node(target) if holds_objects else None


def _noted_keys(workspace: Workspace) -> KeySpace:
    """What an unfinished write may have left. If it began writing without a note, any chunk."""
    record = workspace.record()
    unnoted = record is not None and record.phase is Phase.WRITING
    return workspace.noted_keys(_WRITTEN) or KeySpace(any_chunk=unnoted)


def _occupant(target: Location) -> str | None:
    """Something that changes when the array or group there is replaced; None if there is none."""
    answers = target.fetch((Request(key), key) for key in MARKERS)
    markers = [(key, bytes(data)) for data, key in answers if data is not None]
    return tokenize(markers, target.stamp()) if markers else None


def _text(node: Node) -> list[bytes]:
    return list(replace(node, consolidated=None).objects().values())
