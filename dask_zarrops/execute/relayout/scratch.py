"""The folder that a change of layout spills to, and removing it however the computation ends."""

import os
import shutil
import tempfile
import uuid
import weakref
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import dask.config
from dask.callbacks import Callback
from dask.utils import format_bytes

from dask_zarrops.errors import LimitError
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.backends.store import this_worker

_OPENED = "zarrops-scratch"


@dataclass(frozen=True, eq=False)
class Scratch:
    parent: Location
    name: str
    key: str | None = None
    """Of the task on a cluster whose result it is."""
    _finalizers: list["weakref.finalize[..., Scratch]"] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        for finalizer in self._finalizers:  # A copy elsewhere may need the folder for longer.
            finalizer.detach()
        return Scratch, (self.parent, self.name, self.key)

    @classmethod
    def under(cls, path: str | None) -> "Scratch":
        """Choose a new folder, in Dask's temporary directory unless a path is given."""
        path = path or dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        return cls(LocalBackend(os.fspath(path)), f"zarrops-{uuid.uuid4().hex}")

    @property
    def folder(self) -> Location:
        return self.parent.child(self.name)

    def check_room(self, needed_bytes: int) -> None:
        if not isinstance(self.parent, LocalBackend):
            return
        path = self.parent.path
        while not os.path.exists(path):
            path = os.path.dirname(path)
        if needed_bytes > (free := shutil.disk_usage(path).free):
            raise LimitError(
                f"a change of layout needs {format_bytes(needed_bytes)} of scratch space, and {path} "
                f"has {format_bytes(free)} free; set zarrops.scratch to a folder with more room"
            )

    def made(self) -> "Scratch":
        """Make the folder. As a task's result, it is removed when a local scheduler's computation ends."""
        if isinstance(folder := self.folder, LocalBackend):
            try:
                os.makedirs(folder.path, 0o700, exist_ok=True)
            except OSError as error:
                raise self.parent.unwritable(self.name, error) from error
        return self

    def removed_when_dropped(self, key: str) -> "Scratch":
        """Have the folder removed when Dask drops the result of the task with this key.

        A worker may copy or spill the result, so there it is the key that is watched. Elsewhere it
        is the object, since Dask forgets its callbacks in nested and overlapping computations.
        """
        if (worker := this_worker()) and worker.get_current_task() == key:
            return replace(self, key=key).in_use()
        self._finalizers.append(weakref.finalize(self, Scratch(self.parent, self.name).remove))
        return self

    def in_use(self) -> "Scratch":
        """Have this worker watch the folder's key, since any that uses it may be the last."""
        if self.key and (worker := this_worker()):
            from dask_zarrops.execute.relayout.workers import when_released

            when_released(worker, self.key, self.name, self.remove)
        return self

    def remove(self) -> None:
        with suppress(OSError):
            self.parent.remove(self.name)


def watch_for_scratch() -> None:
    """Have local schedulers remove scratch folders, since no code of ours runs around ``compute``."""
    Callback.active.add(_CALLBACK)


def stop_watching_for_scratch() -> None:
    """Remove that callback. Results computed later lose their scratch when Dask drops it."""
    Callback.active.discard(_CALLBACK)


def _note_scratch(key: object, result: object, graph: object, state: Any, worker: object) -> None:
    if type(result) is Scratch:
        state.setdefault(_OPENED, []).append(result)


def _remove_scratch(graph: object, state: Any, failed: bool) -> None:
    for scratch in state.get(_OPENED, ()):
        scratch.remove()


_CALLBACK = None, None, None, _note_scratch, _remove_scratch
