"""The steps of any write: begin, prepare once the old data has been read, and commit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from dask.base import get_scheduler, named_schedulers, tokenize

from dask_zarrops.errors import TargetError, TargetExistsError
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import WORK_AREA, Location
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.write.commit.record import VERSION, Phase, Record
from dask_zarrops.write.commit.workspace import Workspace

_AFRESH = "write without resume to start afresh"


@dataclass(frozen=True, eq=False, kw_only=True)
class Destination(ABC):
    """The target of one call, and the order in which it may be changed."""

    target: Location
    workspace: Workspace
    resume: bool
    reads_target: bool
    """Whether the source may be the target. If so, the write is applied at most once."""
    fingerprints: tuple[str, ...] = ("",)
    """Hashes of the source and the layout: this write's, then any that ``legacy`` gives for it."""
    has_ticket: bool = False
    is_read_back: bool = False
    """Whether the caller got an array that waits for the write, and may compute that many times."""

    @property
    def must_stage(self) -> bool:
        """Whether every block has to be computed before any object is changed."""
        return self.reads_target

    @property
    def resumes_legacy(self) -> bool:
        """Whether it continues from a record without a phase, whose regions it then has to keep."""
        record = self.workspace.record() if self.resume else None
        return record is not None and not record.has_phase

    def identified(self, facts: object, legacy: Callable[[], str]) -> Self:
        """With a hash of ``facts`` as its fingerprint, which a resumed write has to match.

        ``legacy`` gives the fingerprint that a record without a phase would have.
        """
        others = [legacy()] if self.resumes_legacy else []
        return replace(self, fingerprints=(tokenize(facts), *others))

    def resumed_record(self) -> Record | None:
        """The record of progress to build on. Raises if it belongs to another write."""
        record, label = self.workspace.record(), self.target.label
        if record is None or record.fingerprint is None:
            return None
        if not self.resume:
            if record.is_half_applied and self.must_stage:
                raise TargetError(
                    f"an interrupted write has changed part of {label}, which it was also reading, "
                    "so starting afresh would change that part twice; repeat it with resume=True, "
                    f"or delete {self.workspace.area} in it to give it up"
                )
            return None
        if record.version != VERSION:
            raise TargetError(
                f"cannot resume {label}: its progress record is damaged or has "
                f"version {record.version}, not {VERSION}; {_AFRESH}"
            )
        if record.phase is Phase.COMMITTED and record.fingerprint not in self.fingerprints:
            raise TargetError(
                f"the interrupted write to {label} was complete, and this one differs from it or "
                "would be applied to its result; write without resume if that is meant"
            )
        if record.fingerprint not in self.fingerprints or not self._is_as_it_was(record):
            repeat = "repeat that very call with the settings that it had"
            give_up = f"delete {self.workspace.area} in it to give it up"
            raise TargetError(
                f"cannot resume {label}: the array or its layout differs from that of the "
                "unfinished write, or zarrops.batch-size does, which decides how a write is cut "
                f"up; {repeat}, or {give_up if record.is_half_applied else _AFRESH}"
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
        if (own := workspace.own_record()) and own.phase is not Phase.COMMITTED:
            return True
        if self.has_ticket and workspace.home.get(self._ticket) is None:
            if self.is_read_back and self._has_committed_here:
                return False
            raise self.changed_since_call()
        resumed = own or self.resumed_record()
        if self._tidy_if_committed() and resumed:
            return False
        if not self._check_target(resumed):
            return False
        if resumed is None and workspace.record() is not None:
            self._disown_progress()
        phase = Phase.WRITING if resumed and resumed.phase is not Phase.STAGING else Phase.STAGING
        self._claim(Record(self.fingerprints[0], "", phase, self.must_stage, self._replaces))
        return True

    def prepare(self, nodes: dict[str, Node]) -> None:
        """Called once no more reads can be of the old data, and before any object is written."""
        record = self.workspace.check_ours()
        if record is None or record.phase is Phase.STAGING:
            self._make_room(nodes)
            self.workspace.advance(Phase.WRITING)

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
