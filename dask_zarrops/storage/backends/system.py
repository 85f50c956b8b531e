"""The file operations that differ between Linux, macOS and Windows."""

import ctypes
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module

import locket
from dask.base import tokenize

_HELD_BRIEFLY = (5, 32)
"""Windows's "access denied" and "sharing violation", as while a reader or a scanner has the file."""
_RETRY_DELAYS_SECONDS = (0.001, 0.005, 0.02, 0.05, 0.2, 1)

_threads_lock = threading.Lock()


def is_windows() -> bool:
    return sys.platform == "win32"


def retry_if_in_use(change: Callable[..., None], *paths: str) -> None:
    """Rename or delete, trying again for a moment while Windows says that the file is in use."""
    for delay in _RETRY_DELAYS_SECONDS:
        try:
            return change(*paths)
        except OSError as error:
            if getattr(error, "winerror", None) not in _HELD_BRIEFLY:
                raise
        time.sleep(delay)
    change(*paths)


@contextmanager
def locked_folder(path: str) -> Iterator[None]:
    """Keep out other threads, and other processes as far as the file system allows."""
    with _threads_lock, ExitStack() as stack:
        with suppress(OSError):  # Some network file systems have no locks.
            if is_windows():  # It cannot lock a folder, so a file of this user's stands for it.
                name = f"zarrops-{tokenize(os.path.normcase(os.path.realpath(path)))}.lock"
                stack.enter_context(locket.lock_file(os.path.join(tempfile.gettempdir(), name)))
            else:
                fcntl = import_module("fcntl")
                fcntl.flock(stack.enter_context(_opened(path, os.O_RDONLY)), fcntl.LOCK_EX)
        yield


def sync_file(path: str) -> None:
    with _opened(path, os.O_RDWR) as descriptor:  # Windows syncs only what is open for writing.
        os.fsync(descriptor)


def sync_listing(folder: str) -> None:
    """Make a folder's names last, and on macOS all that has been synced on its disk so far."""
    if is_windows():  # It cannot open a folder.
        return
    # Some network file systems cannot sync one.
    with suppress(OSError), _opened(folder, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
            fcntl = import_module("fcntl")
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def exchange(path: str, other: str) -> bool:
    """Swap two folders in one step, if the system and the file system can."""
    one, two = os.fsencode(path), os.fsencode(other)
    with suppress(AttributeError, OSError):
        if sys.platform == "linux":
            here, rename_exchange = -100, 2
            return ctypes.CDLL(None).renameat2(here, one, here, two, rename_exchange) == 0
        if sys.platform == "darwin":
            rename_swap = 2
            return ctypes.CDLL(None).renamex_np(one, two, rename_swap) == 0
    return False


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
