"""Writing into an array that exists, in place."""

import re
import uuid
from dataclasses import dataclass

from dask.base import tokenize

from dask_zarrops.errors import TargetError
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import WORK_AREA, Location
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.write.commit.destination import Destination, check_writable
from dask_zarrops.write.commit.record import Phase, Record
from dask_zarrops.write.commit.workspace import Workspace

_REGION_AREA = re.compile(rf"{re.escape(WORK_AREA)}-at-([\d_-]*)-[0-9a-f]+")

_committed: set[str] = set()
"""The attempts that this process has finished."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ExistingDestination(Destination):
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

    def _claim(self, record: Record) -> None:
        """Make any other write to one of our objects fail, since one of the two would be lost."""
        home, area = self.workspace.home, self.workspace.area
        super()._claim(record)
        if (ours := _objects_named(area)) is None or not home.can_delete:
            return
        for name in set(home.names()) - {area}:
            theirs = _objects_named(name)
            if theirs is None or any(a > d or c > b for (a, b), (c, d) in zip(ours, theirs)):
                continue
            rival = Workspace(self.target, name, "").record()
            if rival and rival.is_half_applied:
                self.workspace.remove()
                raise TargetError(
                    f"another write to these chunks of {self.target.label}, which it was also "
                    f"reading, is half done; let it finish, resume it, or delete {name} in it"
                )
            home.remove(name)

    def _make_room(self, nodes: dict[str, Node]) -> None:
        """Each object is replaced in its turn."""

    def _discard(self, record: Record) -> None:
        self.workspace.remove()


def existing_destination(
    target: Location, array: StoredArray, region: Region, resume: bool, reads_target: bool
) -> ExistingDestination:
    """Each region has an area of its own, so that writes to different regions can run together."""
    check_writable(target, resume)
    check_layout(array, region, TargetError)
    sizes = array.layout.object_shape
    spans = (f"{p[0] // size}-{p[-1] // size}" for p, size in zip(region, sizes))
    place = f"at-{'_'.join(spans)}" if all(region) else "empty"
    area = f"{WORK_AREA}-{place}-{tokenize(repr(region))[:16]}"
    return ExistingDestination(
        target=target,
        workspace=Workspace(target, area, uuid.uuid4().hex),
        resume=resume,
        reads_target=reads_target,
        array=array,
        region=region,
    )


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
    found = _REGION_AREA.fullmatch(area)
    return found and [[int(end) for end in span.split("-")] for span in found[1].split("_") if span]
