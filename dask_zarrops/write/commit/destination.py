"""The steps of any write: begin, prepare once the old data has been read, and commit."""

import time
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

from dask.base import get_scheduler, named_schedulers, tokenize

from dask_zarrops.errors import TargetError, TargetExistsError
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import WORK_AREA, Location
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.write.commit.changes import may_have_changed
from dask_zarrops.write.commit.record import VERSION, Phase, Record
from dask_zarrops.write.commit.workspace import Workspace
from dask_zarrops.write.origins import Origins

_AFRESH = "write without resume to start afresh"


@dataclass(frozen=True, eq=False, kw_only=True)
class Destination(ABC):
    """The target of one call, and the order in which it may be changed."""

    target: Location
    workspace: Workspace
    resume: bool
    reads_target: bool
    """Whether the source may be the target. If so, the write is applied at most once."""
    fingerprint: str = ""
    """A hash of the source and the layout, which a resumed write has to match."""
    outline: str | None = None
    """See ``Record.outline``."""
    unchanged_source_paths: tuple[str, ...] | None = None
    """For a resumed write, the local sources whose times show that what it has done still holds."""
    has_ticket: bool = False
    is_read_back: bool = False
    """Whether the caller got an array that waits for the write, and may compute that many times."""

    @property
    def must_stage(self) -> bool:
        """Whether every block has to be computed before any object is changed."""
        return self.reads_target

    @property
    def source_may_have_changed(self) -> bool:
        """Whether a source may have changed since the write that is resumed began."""
        record = self.resumed_record()
        return (
            record is not None
            and _still_needs_source(record)
            and self.unchanged_source_paths is None
        )

    def identified(self, facts: object, origins: Origins, outline: object = None) -> Self:
        """Return it with its fingerprint, and if it resumes, with what shows its source unchanged.

        An update that has read all its source goes on under the fingerprint that it had, if its
        graph has the same outline.
        """
        outline = tokenize(outline) if outline else None
        identified = replace(self, fingerprint=tokenize(facts), outline=outline)
        record = self.workspace.record() if self.resume else None
        if record is None:
            return identified
        if _still_needs_source(record):
            paths = origins.local_paths(self.target)
            if may_have_changed(paths, record.started, self.target.place.path):
                return identified
            return replace(identified, unchanged_source_paths=paths)
        if record.outline is not None:
            return identified.continuing(record) if record.outline == outline else identified
        if record.is_half_applied and record.fingerprint != identified.fingerprint:
            warnings.warn(
                f"finishing the interrupted update of {self.target.label} from its staged blocks. Its "
                "record cannot show whether this call is the same one; if it is not, make it again",
                stacklevel=4,
            )
            return identified.continuing(record)
        return identified

    def continuing(self, record: Record) -> Self:
        """Return it as the write that left this record."""
        return replace(self, fingerprint=record.fingerprint or "", outline=record.outline)

    def resumed_record(self) -> Record | None:
        """The record of progress to build on. Raises if it belongs to another write."""
        record, label = self.workspace.record(), self.target.label
        if record is None or record.fingerprint is None:
            return None
        if not self.resume:
            if record.is_half_applied and self._needs_old_values:
                raise TargetError(
                    f"an interrupted write has changed part of {label}, which it was also reading, "
                    f"and starting afresh could change that part twice; {self._how_to_finish}"
                )
            return None
        if record.version != VERSION:
            advice = (
                "finish it with the release that began it" if record.is_half_applied else _AFRESH
            )
            raise TargetError(
                f"cannot resume {label}: its progress record is damaged or has "
                f"version {record.version}, not {VERSION}; {advice}"
            )
        if record.phase is Phase.COMMITTED and record.fingerprint != self.fingerprint:
            raise TargetError(
                f"the interrupted write to {label} was complete, and this one differs from it or "
                "would be applied to its result; write without resume if that is meant"
            )
        if record.fingerprint != self.fingerprint or not self._is_as_it_was(record):
            repeat = f"repeat that very call with the settings that it had, or {_AFRESH}"
            raise TargetError(
                f"cannot resume {label}: the array or its layout differs from that of the "
                "unfinished write, or zarrops.batch-size or this package's release does; "
                f"{self._how_to_finish if record.is_half_applied else repeat}"
            )
        return record

    def for_later(self) -> Self:
        """Make ready for a lazy write, which may be computed any number of times.

        Where the target would not show that the write has run, this stores a *ticket*: an empty
        object that the commit deletes, and without which the write does not begin.
        """
        if not self._needs_ticket:
            return self
        self.resumed_record()
        if isinstance(home := self.workspace.home, LocalBackend):
            home.make("")
        with home.uploads("") as uploads:
            uploads.put(self._ticket, b"")
        return replace(self, has_ticket=True)

    def begin(self) -> bool:
        """Claim the work area. False if the write turns out to be complete already."""
        workspace = self.workspace
        if (own_record := workspace.own_record()) and own_record.phase is not Phase.COMMITTED:
            return True
        if self.has_ticket and workspace.home.get(self._ticket) is None:
            if self.is_read_back and self._has_committed_here:
                return False
            raise self.changed_since_call()
        resumed = own_record or self.resumed_record()
        if self._tidy_if_committed() and resumed:
            return False
        if not self._check_target(resumed):
            return False
        paths = self.unchanged_source_paths
        if resumed and paths and may_have_changed(paths, resumed.started, self.target.place.path):
            raise TargetError(
                f"a source of {self.target.label} has changed since the call; repeat it"
            )
        if resumed is None and workspace.record() is not None:
            self._disown_progress()
        phase = Phase.WRITING if resumed and resumed.phase is not Phase.STAGING else Phase.STAGING
        record = Record(self.fingerprint, "", phase, self.must_stage, self._replaces)
        started = resumed.started if resumed else time.time_ns()
        self._claim(replace(record, started=started, outline=self.outline))
        return True

    def prepare(self, nodes: dict[str, Node]) -> None:
        """Make room for the new data, once no more reads can be of the old."""
        record = self.workspace.check_ours()
        if record is None or record.phase is Phase.STAGING:
            if self.must_stage:  # The staged blocks are about to be the only copy.
                self.workspace.flush()
            self._make_room(nodes)
            self._start_writing()
            if self.must_stage:
                self.workspace.flush()

    @abstractmethod
    def commit(self, nodes: dict[str, Node]) -> None:
        """Finish the write and remove its work area. Safe to run again."""

    def abandon(self) -> None:
        """Remove what an unfinished write has left, unless that is the only copy of something."""
        record = self.workspace.own_record()
        if record and not record.is_half_applied:
            self._discard(record)

    def changed_since_call(self) -> TargetError:
        if not self.reads_target:
            return TargetExistsError(
                f"{self.target.label} has been written since this write was set up, perhaps by "
                "this very write, so it is left as it is"
            )
        return TargetError(
            f"{self.target.label} may be this write's own source and has been changed since the "
            "call, perhaps by this very write; running it again would apply it twice"
        )

    @property
    def _needs_old_values(self) -> bool:
        """Whether what is at the target still matters once this write has begun."""
        return self.must_stage

    @property
    def _how_to_finish(self) -> str:
        return (
            "its staged blocks hold the only copy of the rest, so repeat its call with resume=True"
        )

    @property
    def _needs_ticket(self) -> bool:
        return self.must_stage

    @property
    @abstractmethod
    def _has_committed_here(self) -> bool:
        """Whether this process has finished this very call's write."""

    @property
    def _ticket(self) -> str:
        return f"{WORK_AREA}-ticket-{self.workspace.attempt}"

    @property
    def _replaces(self) -> str | None:
        return None

    def _is_as_it_was(self, record: Record) -> bool:
        """Whether the old data that an unfinished write was reading has not been replaced since."""
        return True

    def _start_writing(self) -> None:
        self.workspace.advance(Phase.WRITING)

    def _mark_committed(self) -> None:
        self.workspace.advance(Phase.COMMITTED)
        if self.has_ticket:
            with self.workspace.home.uploads("") as uploads:
                uploads.delete(self._ticket)

    def _claim(self, record: Record) -> None:
        self.workspace.claim(record)

    def _disown_progress(self) -> None:
        """Delete a write's marks and staged blocks, once the record stops vouching for them."""
        self._claim(Record(None))
        self.workspace.forget_progress()

    @abstractmethod
    def _tidy_if_committed(self) -> bool:
        """Tidy up after a write that was complete, and say whether there was one."""

    @abstractmethod
    def _check_target(self, resumed: Record | None) -> bool:
        """Raise unless the target is what the call saw. False if it holds this write's result."""

    @abstractmethod
    def _make_room(self, nodes: dict[str, Node]) -> None: ...

    @abstractmethod
    def _discard(self, record: Record) -> None: ...


def _still_needs_source(record: Record) -> bool:
    """Whether finishing the write will take more values from its source."""
    return not (record.is_half_applied or record.phase is Phase.COMMITTED)


def check_writable(target: Location, resume: bool) -> None:
    if target.read_only:
        raise TargetError(f"{target.label} is open read-only")
    if resume and (target.is_transactional or not target.can_delete):
        raise TargetError(f"{target.label} cannot keep a progress record, so it cannot be resumed")
    in_process = (None, named_schedulers["sync"], named_schedulers["threads"])
    if target.is_transactional and get_scheduler() not in in_process:
        raise TargetError(
            "an Icechunk session takes writes only from its own process, so use the threaded "
            "scheduler; on a cluster, use icechunk.dask.store_dask or icechunk.xarray.to_icechunk, "
            "which merge the workers' sessions"
        )
