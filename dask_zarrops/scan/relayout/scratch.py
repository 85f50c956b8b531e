"""The folder that a change of layout spills to, and removing it however the computation ends."""

import asyncio
import os
import shutil
import sys
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import dask.config
from dask.callbacks import Callback
from dask.utils import format_bytes

from dask_zarrops.errors import LimitError
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import Location

_OPENED = "zarrops-scratch"
_HELD = ("executing", "cancelled", "resumed", "memory")
_POLL_SECONDS = 0.2


@dataclass(frozen=True, eq=False)
class Scratch:
    parent: Location
    name: str
    _finalizers: list["weakref.finalize[..., Scratch]"] = field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        for finalizer in self._finalizers:  # A copy elsewhere may need the folder for longer.
            finalizer.detach()
        return Scratch, (self.parent, self.name)

    @classmethod
    def under(cls, path: str | None) -> "Scratch":
        """A new name, in Dask's temporary directory unless a path is given."""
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
        """As a task's result, it is removed when a local scheduler's computation ends."""
        if isinstance(folder := self.folder, LocalBackend):
            try:
                os.makedirs(folder.path, 0o700, exist_ok=True)
            except OSError as error:
                raise self.parent.unwritable(self.name, error) from error
        return self

    def removed_when_dropped(self) -> "Scratch":
        """For a task's result, which Dask drops once the tasks that take it have run.

        Local schedulers forget their callbacks in nested and overlapping computations, and a
        cluster has none.
        """
        remove = Scratch(self.parent, self.name).remove
        if worker := _this_worker():
            watching = _when_released(worker, worker.get_current_task(), remove)
            asyncio.run_coroutine_threadsafe(watching, worker.loop.asyncio_loop)
        else:
            self._finalizers.append(weakref.finalize(self, remove))
        return self

    def remove(self) -> None:
        with suppress(OSError):
            self.parent.remove(self.name)


def _this_worker() -> Any:
    with suppress(KeyError, ValueError):
        return sys.modules["distributed"].get_worker()


async def _when_released(worker: Any, key: object, action: Callable[[], None]) -> None:
    """Once no worker holds this task's result, or this worker closes."""
    try:
        with suppress(OSError):
            while ((task := worker.state.tasks.get(key)) and task.state in _HELD) or (
                await worker.scheduler.who_has(keys=[key])
            )[key]:
                await asyncio.sleep(_POLL_SECONDS)
    finally:
        threading.Thread(target=action).start()


def watch_for_scratch() -> None:
    """A lazy result has no code of ours around its ``compute``, but local schedulers have callbacks."""
    Callback.active.add((None, None, None, _note_scratch, _remove_scratch))


def _note_scratch(key: object, result: object, graph: object, state: Any, worker: object) -> None:
    if type(result) is Scratch:
        state.setdefault(_OPENED, []).append(result)


def _remove_scratch(graph: object, state: Any, failed: bool) -> None:
    for scratch in state.get(_OPENED, ()):
        scratch.remove()
