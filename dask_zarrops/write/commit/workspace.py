"""The hidden area of an unfinished write: its progress record, marks and staged blocks."""

import errno
import json
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property

from dask_zarrops.errors import WriteError
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import RECORD, Location, Uploads
from dask_zarrops.storage.metadata.keys import KeySpace, NodeKeys
from dask_zarrops.write.commit.leases import leased
from dask_zarrops.write.commit.record import Phase, Record

_KEYS_VERSION = 1

_changed = threading.Condition()
_running: Counter[str] = Counter()
_stopped: set[str] = set()


@dataclass(frozen=True, eq=False)
class Workspace:
    """Where one attempt at a write puts its objects, and the work area that keeps its record."""

    location: Location
    """Where the objects are written."""
    area: str
    """A prefix within ``home``."""
    attempt: str
    """Names one call. A task of any other attempt at this target fails, and changes nothing."""

    @cached_property
    def home(self) -> Location:
        return self.location.work_home()

    @property
    def scratch(self) -> str:
        """A prefix for what no later attempt can use, such as half-written objects."""
        return f"{self.area}/partial-{self.attempt}"

    def record(self) -> Record | None:
        data = self.home.get(f"{self.area}/{RECORD}")
        return None if data is None else Record.parse(data)

    def own_record(self) -> Record | None:
        record = self.record()
        return record if record and record.attempt == self.attempt else None

    def claim(self, record: Record) -> None:
        """Take the area over."""
        if not self.home.can_delete:  # The record could never be removed again.
            return
        if isinstance(self.home, LocalBackend):
            try:
                for name in self.home.child(self.area).names():
                    if name.startswith("partial-"):
                        self.home.remove(f"{self.area}/{name}")
                self.home.make(self.scratch)
            except OSError as error:
                raise self.home.unwritable(self.area, error) from error
        self._put(RECORD, replace(record, attempt=self.attempt).to_bytes())

    def advance(self, phase: Phase) -> None:
        if record := self.check_ours():
            self._put(RECORD, replace(record, phase=phase).to_bytes())

    def check_ours(self) -> Record | None:
        """Raise unless the area is still this attempt's. Gives the record, if one can be kept."""
        record = self.own_record()
        if self.home.can_delete and record is None:
            raise WriteError(
                f"the progress record of this write is not in {self.location.label}: the target was "
                "deleted, another write to the same chunks took over, or this worker cannot see "
                "that store"
            )
        return record

    def note_keys(self, name: str, keys: KeySpace) -> None:
        """Store which keys may be deleted, for when the metadata that says so is not there."""
        if self.home.can_delete:
            document = {"version": _KEYS_VERSION, "nodes": keys.nodes, "any": keys.any_chunk}
            self._put(name, json.dumps(document).encode())

    def noted_keys(self, name: str) -> KeySpace | None:
        with suppress(ValueError, LookupError, TypeError):
            document = json.loads(self.home.get(f"{self.area}/{name}") or b"")
            if document["version"] == _KEYS_VERSION:
                nodes = (
                    NodeKeys(path, separator, prefix, tuple(counts))
                    for path, separator, prefix, counts in document["nodes"]
                )
                return KeySpace(nodes, document["any"])
        return None

    def flush(self) -> None:
        """Wait until the area would survive a power cut. A store sees to that itself."""
        if isinstance(self.location, LocalBackend):
            self.location.child(self.area).flush()

    def ignores_case(self) -> bool:
        """Whether the location takes two names that differ by case for one. It needs the record."""
        return (
            self.home is self.location
            and self.home.get(f"{self.area}/{RECORD.upper()}") is not None
        )

    def forget_progress(self) -> None:
        area = self.home.child(self.area)
        for name in {"done", "staged"}.intersection(area.names()):
            area.remove(name)

    def uploads(self) -> AbstractContextManager[Uploads]:
        return self.location.uploads(self.scratch)

    @contextmanager
    def task(self, in_area: bool = False, in_place: bool = False) -> Iterator[Uploads]:
        """The context in which a task changes the target, or with ``in_area`` the work area.

        ``in_place`` says that the target is an existing array, which other calls may be writing to.
        """
        is_fenced = isinstance(self.location, LocalBackend) or not self.home.can_delete
        lease = leased(self.home.child(self.area)) if in_place and not is_fenced else nullcontext()
        with _changed:
            if self.attempt in _stopped:
                raise WriteError(f"the write to {self.location.label} has been stopped")
            _running[self.attempt] += 1
        try:
            with lease:
                self.check_ours()
                with (self.home if in_area else self.location).uploads(self.scratch) as uploads:
                    yield uploads
        except WriteError as error:
            if error.errno == errno.ENOENT:  # Say why its files have gone, if it was taken over.
                self.check_ours()
            raise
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
        """Delete the work area. The record goes last, so that it always says what the rest is."""
        if not self.home.can_delete:
            return
        self.forget_progress()
        area = self.home.child(self.area)
        area.clear(lambda key: key != RECORD)
        self.home.remove(self.area)
        if self.location.is_transactional and isinstance(self.home, LocalBackend):
            with suppress(OSError):
                os.rmdir(self.home.path)

    def _put(self, name: str, data: bytes) -> None:
        with self.home.uploads(self.scratch) as uploads:
            uploads.put(f"{self.area}/{name}", data)
