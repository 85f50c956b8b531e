"""Writing into an array that exists, in place."""

import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dask.base import tokenize

from dask_zarrops.errors import TargetError
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import RECORD, WORK_AREA, Location
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.write.commit.destination import Destination, check_writable
from dask_zarrops.write.commit.leases import LEASE_MINUTES, is_leased
from dask_zarrops.write.commit.record import Phase, Record
from dask_zarrops.write.commit.workspace import Workspace

_REGION_AREA = re.compile(rf"{re.escape(WORK_AREA)}-at-([\d_-]*)-[0-9a-f]+")

HOW_TO_FINISH = (
    "its staged blocks hold the only copy of the rest, so finish it: repeat its call with "
    "resume=True, or call to_zarr(None, target, resume=True)"
)

_committed: set[str] = set()
"""The attempts that this process has finished."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ExistingDestination(Destination):
    """A region of an array that exists, whose objects are replaced one by one."""

    array: StoredArray
    region: Region

    @property
    def _has_committed_here(self) -> bool:
        return self.workspace.attempt in _committed

    def commit(self, nodes: dict[str, Node]) -> None:
        if not self._has_committed_here or self.workspace.own_record():
            self._mark_committed()
            self.workspace.remove()
            _committed.add(self.workspace.attempt)

    def _tidy_if_committed(self) -> bool:
        record = self.workspace.record()
        if committed := record is not None and record.phase is Phase.COMMITTED:
            self.workspace.remove()
        return committed

    def _check_target(self, resumed: Record | None) -> bool:
        check_layout(self.array, self.region, TargetError)
        return True

    @property
    def _needs_old_values(self) -> bool:
        """Always true: the old values stay wherever this write fails to replace them."""
        return True

    @property
    def _how_to_finish(self) -> str:
        return HOW_TO_FINISH

    def begin(self) -> bool:
        with self.target.locked():
            if not self.workspace.own_record():
                self._check_not_running(self.workspace.area)
            return super().begin()

    def _start_writing(self) -> None:
        """Enter the writing phase, unless a rival has begun since this update read the array.

        Programs may share no lock, so each announces itself and then looks for the other. Then
        either the later one sees that this update is half applied, or this one stops in time.
        """
        with self.target.locked():
            super()._start_writing()
            if self.must_stage and (rival := next(self._rivals(), None)):
                self.workspace.advance(Phase.STAGING)
                raise TargetError(
                    f"another write to the same chunks of {self.target.label} has begun ({rival}), "
                    "so this one has changed nothing"
                )

    def _claim(self, record: Record) -> None:
        """Make any other write to one of our objects fail, since one of the two would be lost."""
        home, area = self.workspace.home, self.workspace.area
        region = [[positions.start, positions.stop, positions.step] for positions in self.region]
        super()._claim(replace(record, region=region))
        self._check_not_running(area)  # A task of its last owner may have begun meanwhile.
        try:
            for rival in self._rivals():
                self._check_not_running(rival)
                theirs = Workspace(self.target, rival, "").record()
                if theirs and theirs.is_half_applied:
                    raise TargetError(
                        f"another write to these chunks of {self.target.label}, which it was also "
                        f"reading, is half done; {HOW_TO_FINISH}"
                    )
                with home.uploads("") as uploads:  # Without it, no further task of theirs begins.
                    uploads.delete(f"{rival}/{RECORD}")
                self._check_not_running(rival)
                home.remove(rival)
        except TargetError:
            self.abandon()
            raise

    def _rivals(self) -> Iterator[str]:
        """The work areas of other writes to any of our objects."""
        home, area = self.workspace.home, self.workspace.area
        if (ours := _objects_named(area)) is None or not home.can_delete:
            return
        for name in sorted(set(home.names()) - {area}):
            theirs = _objects_named(name)
            if theirs is not None and all(
                a <= d and c <= b for (a, b), (c, d) in zip(ours, theirs)
            ):
                yield name

    def _check_not_running(self, area: str) -> None:
        if self.workspace.home.can_delete and is_leased(self.workspace.home.child(area)):
            raise TargetError(
                f"another write is changing these chunks of {self.target.label} right now, and could "
                "undo this one; let it end first. If it was killed on another machine, that takes "
                f"{LEASE_MINUTES} minutes to be certain"
            )

    def _make_room(self, nodes: dict[str, Node]) -> None:
        """Do nothing, since each object is replaced in its turn."""

    def _discard(self, record: Record) -> None:
        self.workspace.remove()


def existing_destination(
    target: Location, array: StoredArray, region: Region, resume: bool, reads_target: bool
) -> ExistingDestination:
    """Return the destination for a region of an array.

    Each region has a work area of its own, so that writes to different regions can run together.
    """
    check_layout(array, region, TargetError)
    sizes = array.layout.object_shape
    spans = (f"{p[0] // size}-{p[-1] // size}" for p, size in zip(region, sizes))
    place = f"at-{'_'.join(spans)}" if all(region) else "empty"
    area = f"{WORK_AREA}-{place}-{tokenize(repr(region))[:16]}"
    workspace = Workspace(target, area, uuid.uuid4().hex)
    record = workspace.record() if resume else None
    finishes = record is not None and record.is_half_applied
    check_writable(target, resume and not finishes)
    return ExistingDestination(
        target=target,
        workspace=workspace,
        resume=resume,
        reads_target=reads_target or finishes,
        array=array,
        region=region,
    )


def half_applied_region(target: Location) -> Region | None:
    """Return the region of an unfinished update in an array, if there is one whose record says."""
    for area in filter(_REGION_AREA.fullmatch, target.work_home().names()):
        record = Workspace(target, area, "").record()
        if record and record.is_half_applied and record.region is not None:
            return tuple(range(*numbers) for numbers in record.region)
    return None


def check_nothing_half_applied(target: Location) -> None:
    """Raise if an update in place is unfinished in an array here, whose values are a mixture."""
    for key in target.keys():  # noqa: SIM118
        area, _, name = key.rpartition("/")
        if name == RECORD and _REGION_AREA.fullmatch(area.rpartition("/")[2]):
            record = Workspace(target, area, "").record()
            if record and record.is_half_applied:
                raise TargetError(f"an update in {target.label} is half done; {HOW_TO_FINISH}")


def check_layout(array: StoredArray, region: Region, error: type[Exception]) -> None:
    """Raise if the stored metadata has changed since the array was opened.

    The array may have grown, unless the region reaches an object that its old edge cut short.
    """
    layout, metadata = array.layout, array.stored_metadata()
    shape = None if metadata is None else array.stored_shape(metadata)
    if shape is None or not all(
        now == then or not positions or positions[-1] < min(now, then) // size * size
        for now, then, positions, size in zip(shape, layout.shape, region, layout.object_shape)
    ):
        raise error(
            f"{array.location.label} has been deleted, or no longer has the shape, chunks, dtype "
            "or codecs that it was opened with; open it again"
        )


def _objects_named(area: str) -> list[list[int]] | None:
    """The first and last object along each axis, from the name of a region's work area."""
    match = _REGION_AREA.fullmatch(area)
    return match and [[int(end) for end in span.split("-")] for span in match[1].split("_") if span]
