"""The hidden area of an unfinished write: its progress record, marks and staged blocks."""

import json
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dask_zarrops.errors import TargetError, WriteError
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import RECORD, Location, Uploads

RECORD_VERSION = 1

_changed = threading.Condition()
_running: Counter[str] = Counter()
_stopped: set[str] = set()


@dataclass(frozen=True, eq=False)
class Workspace:
    location: Location
    """Where the objects are written. The area is a prefix within it."""
    area: str
    attempt: str
    """Names one call. A task of any other attempt at this target fails, and changes nothing."""

    @property
    def record_key(self) -> str:
        return f"{self.area}/{RECORD}"

    @property
    def _scratch(self) -> str:
        return f"{self.area}/partial-{self.attempt}"

    def record(self) -> dict[str, Any] | None:
        data = self.location.get(self.record_key)
        if data is None:
            return None
        try:
            record = json.loads(data)
        except ValueError:
            record = None
        return record if isinstance(record, dict) else {}

    def is_resumable(self, fingerprint: str) -> bool:
        """Whether there is progress to build on. Raises if it belongs to another write."""
        record = self.record()
        if record is None or (record and record.get("fingerprint", "") is None):
            return False
        advice = "write without resume to start afresh"
        if record.get("version") != RECORD_VERSION:
            raise TargetError(
                f"cannot resume {self.location.label}: its progress record is damaged or has "
                f"version {record.get('version')}, not {RECORD_VERSION}; {advice}"
            )
        if record.get("fingerprint") != fingerprint:
            raise TargetError(
                f"cannot resume {self.location.label}: the array or its layout differs from that "
                f"of the unfinished write; {advice}"
            )
        return True

    def is_ours(self) -> bool:
        return (self.record() or {}).get("attempt") == self.attempt

    def claim(self, fingerprint: str | None) -> None:
        """Take the area over. With no fingerprint, what is there is marked as not resumable."""
        if not self.location.can_delete:  # The record could never be removed again.
            return
        if isinstance(self.location, LocalBackend):
            for name in self.location.child(self.area).names():
                if name.startswith("partial-"):
                    self.location.remove(f"{self.area}/{name}")
            try:
                self.location.make(self._scratch)
            except OSError as error:
                raise self.location.unwritable(self.area, error) from error
        record = {"version": RECORD_VERSION, "fingerprint": fingerprint, "attempt": self.attempt}
        with self.uploads() as uploads:
            uploads.put(self.record_key, json.dumps(record).encode())

    def forget_progress(self) -> None:
        area = self.location.child(self.area)
        for name in {"done", "staged"}.intersection(area.names()):
            area.remove(name)

    def uploads(self) -> Any:
        return self.location.uploads(self._scratch)

    def check_ours(self) -> None:
        if self.location.can_delete and not self.is_ours():
            raise WriteError(
                f"the progress record of this write is not in {self.location.label}: the target was "
                "deleted, another write to the same chunks took over, or this worker cannot see "
                "that store"
            )

    @contextmanager
    def task(self) -> Iterator[Uploads]:
        """The context in which a task changes anything."""
        with _changed:
            if self.attempt in _stopped:
                raise WriteError(f"the write to {self.location.label} has been stopped")
            _running[self.attempt] += 1
        try:
            self.check_ours()
            with self.uploads() as uploads:
                yield uploads
        finally:
            with _changed:
                _running.subtract([self.attempt])
                if not _running[self.attempt]:
                    del _running[self.attempt]
                _changed.notify_all()

    def stop(self) -> None:
        """Wait for this process's tasks, which Dask leaves running after one of them fails."""
        with _changed:
            _stopped.add(self.attempt)
            _changed.wait_for(lambda: not _running[self.attempt])

    def remove(self) -> None:
        if self.location.can_delete:
            self.location.remove(self.area)
