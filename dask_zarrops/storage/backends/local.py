"""A local folder, read and written with bare system calls in the task's own thread."""

import errno
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from importlib import import_module
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from zarr.storage import LocalStore, StorePath

from dask_zarrops.storage.backends import system
from dask_zarrops.storage.backends.location import MARKERS, Bytes, Location, Request, Tag, Uploads
from dask_zarrops.storage.backends.places import Place, absolute

_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
"""Without O_NONBLOCK, opening a pipe that is named like a chunk would wait for ever."""
_SMALL_BYTES = 1 << 17
_GROUP = 16
"""Objects of up to ``_SMALL_BYTES`` are read this many at a time, by one compiled call."""
_COMPILED_KERNELS = "dask_zarrops.kernels.cpu"
_MIN_GROUPS = 1024
"""Loading Numba takes about as long as it saves on this many groups."""
_groups_read = count()


class LocalBackend(Location):
    def __init__(self, path: str, read_only: bool = False, pinned: bool = True) -> None:
        """Unless it is ``pinned``, a relative path stays so, and each task looks in its own folder."""
        self.is_relative = not (pinned or os.path.isabs(path))
        if self.is_relative:
            self.path = os.path.join(os.curdir, *Path(path).parts)
        else:
            self.path = absolute(path)
        self.label, self.read_only = self.path, read_only

    @cached_property
    def place(self) -> Place:
        return Place.of_file(self.path)

    def __dask_tokenize__(self) -> object:
        return "folder", self.path

    def child(self, path: str) -> "LocalBackend":
        return LocalBackend(os.path.join(self.path, path), self.read_only, pinned=False)

    def parent(self) -> "tuple[LocalBackend, str] | None":
        above, name = os.path.split(absolute(self.path))
        return (LocalBackend(above), name) if name else None

    def store_path(self) -> StorePath:
        """Return a path under the nearest folder that exists, as a LocalStore's root has to."""
        root = path = absolute(self.path)
        while not os.path.isdir(root) and os.path.dirname(root) != root:
            root = os.path.dirname(root)
        inner = path[len(root) :].replace(os.sep, "/")
        return StorePath(LocalStore(root, read_only=True), inner)

    def locked(self) -> AbstractContextManager[object]:
        return system.locked_folder(self.path)

    def fetch(
        self, requests: Iterable[tuple[Request | None, Tag]]
    ) -> Iterator[tuple[Bytes | None, Tag]]:
        root, sound_folder, pending = self.path + os.sep, "", iter(requests)
        for first in pending:
            group = [first, *islice(pending, _GROUP - 1)] if _is_small(first[0]) else [first]
            for (request, tag), data in zip(group, _read_ahead(root, [r for r, _ in group])):
                if request is not None and data is None:
                    path = root + request.key
                    try:
                        try:
                            data = _read(path, request)
                        except FileNotFoundError:
                            sound_folder = _refuse_dangling(path, sound_folder)
                    except OSError as error:
                        raise self.unreadable(request.key, error) from error
                yield data, tag

    def lacks(self, folder: str) -> bool:
        """Whether a folder is certainly not there. Raises if it is behind a broken link."""
        path = os.path.join(self.path, folder)
        try:
            try:
                os.stat(path)
            except FileNotFoundError:
                _refuse_dangling(os.path.normpath(path), "")
                return True
        except OSError as error:
            raise self.unreadable(folder, error) from error
        return False

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            return []

    def folders(self) -> list[str]:
        return [name for name in self.names() if os.path.isdir(os.path.join(self.path, name))]

    def keys(self) -> Iterator[str]:
        for folder, inner, files in os.walk(self.path):
            prefix = folder[len(self.path) + 1 :].replace(os.sep, "/")
            links = (f"{name}/" for name in inner if os.path.islink(os.path.join(folder, name)))
            yield from (f"{prefix}/{name}" if prefix else name for name in (*files, *links))

    @contextmanager
    def uploads(self, scratch: str) -> Iterator[Uploads]:
        yield _Files(self, os.path.join(self.path, scratch, f"{uuid.uuid4().hex}.partial"))

    def remove(self, path: str) -> None:
        full = os.path.normpath(os.path.join(self.path, path))
        if os.path.islink(full) or os.path.isfile(full):
            system.retry_if_in_use(os.unlink, full)
            return
        for attempts_left in (2, 1, 0):
            try:
                return system.retry_if_in_use(shutil.rmtree, full)
            except OSError:  # Gone, or a task that was still running has just changed it.
                if not os.path.lexists(full):
                    return
                if not attempts_left:
                    raise

    def clear(self, is_ours: Callable[[str], bool]) -> None:
        emptied = set()
        for key in chain(filter(self._has_file, MARKERS), self.keys()):
            if is_ours(key):
                _Files(self, "").delete(key := key.rstrip("/"))
                emptied.add(os.path.dirname(key))
        for folder in sorted(emptied, reverse=True):
            with suppress(OSError):  # Something else is in it.
                while folder:
                    os.rmdir(os.path.join(self.path, folder))
                    folder = os.path.dirname(folder)

    def _has_file(self, key: str) -> bool:
        return os.path.isfile(os.path.join(self.path, key))

    def stamp(self) -> object:
        for marker in MARKERS:
            with suppress(OSError):
                status = os.stat(os.path.join(self.path, marker))
                return status.st_ino, status.st_mtime_ns
        return None

    def make(self, path: str) -> None:
        os.makedirs(os.path.join(self.path, path), exist_ok=True)

    def flush(self) -> None:
        """Wait until everything in the folder would survive a power cut."""
        for folder, _, files in os.walk(self.path):
            for name in files:
                system.sync_file(os.path.join(folder, name))
        for folder, _, _ in os.walk(self.path):
            system.sync_listing(folder)

    def exchange(self, other: "LocalBackend") -> bool:
        return system.exchange(self.path, other.path)


def _is_small(request: Request | None) -> bool:
    """Whether it asks for a whole object that is small enough to be read in a group."""
    return (
        request is not None and request.start is None and 0 < request.expected_bytes <= _SMALL_BYTES
    )


def _read_ahead(root: str, requests: list[Any]) -> list[Bytes | None]:
    """A full group of small objects at once. Whatever is left as None is read in the usual way."""
    is_group = len(requests) == _GROUP and not system.is_windows() and all(map(_is_small, requests))
    if not is_group or (next(_groups_read) < _MIN_GROUPS and _COMPILED_KERNELS not in sys.modules):
        return [None] * len(requests)
    read = import_module(f"{_COMPILED_KERNELS}.files").read_small_files
    return read([root + request.key for request in requests], requests[0].expected_bytes + 1024)


def _read(path: str, request: Request) -> Bytes:
    descriptor = os.open(path, _READING)
    try:
        start, stop, data = request.start or 0, request.stop, b""
        if stop is None:
            stop = os.fstat(descriptor).st_size
            if request.max_bytes is not None and stop > request.max_bytes:
                raise OSError(f"it has {stop} bytes, far more than a chunk can")
        if request.buffer is not None and stop <= len(request.buffer) and not start:
            with open(descriptor, "rb", buffering=0, closefd=False) as file:
                while start < stop and (got := file.readinto(request.buffer[start:stop])):
                    start += got
            return request.buffer[:start]
        if start:
            start = os.lseek(descriptor, start if start > 0 else max(0, stop + start), os.SEEK_SET)
        while len(data) < stop - start and (more := os.read(descriptor, stop - start - len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def _refuse_dangling(path: str, sound_folder: str) -> str:
    """Raise if a missing path is behind a broken link. Gives the next call's ``sound_folder``."""
    folder = os.path.dirname(path)
    while path != sound_folder and not os.path.lexists(path):
        path, below = os.path.dirname(path), path
        if path == below:
            break
    if path != sound_folder and not os.path.exists(path) and os.path.islink(path):
        raise FileNotFoundError(f"{path} is a link to something that is not there")
    return folder


class _Files:
    """Uploads to a folder. Each is written to ``partial`` and renamed, so none is seen half done."""

    def __init__(self, folder: LocalBackend, partial: str) -> None:
        self._folder, self._partial = folder, partial

    def put(self, key: str, data: Any) -> None:
        path = os.path.join(self._folder.path, key)
        try:
            with open(self._partial, "wb") as file:
                file.write(data)
            try:
                self._move_to(path)
            except FileNotFoundError:
                os.stat(self._partial)  # If the write was cleared away, do not bring it back.
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._move_to(path)
        except OSError as error:
            with suppress(OSError):
                os.unlink(self._partial)
            raise self._folder.unwritable(key, error) from error

    def _move_to(self, path: str) -> None:
        try:
            return system.retry_if_in_use(os.replace, self._partial, path)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
        # The chunk's folder is on another disk, and only a rename within one disk is atomic.
        beside = os.path.join(os.path.dirname(path), os.path.basename(self._partial))
        try:
            shutil.copyfile(self._partial, beside)
            os.unlink(self._partial)  # It fails if the write was cleared away meanwhile.
            system.retry_if_in_use(os.replace, beside, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(beside)

    def delete(self, key: str) -> None:
        try:
            with suppress(FileNotFoundError):
                system.retry_if_in_use(os.unlink, os.path.join(self._folder.path, key))
        except OSError as error:
            raise self._folder.unwritable(key, error, "delete") from error
