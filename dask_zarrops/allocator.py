"""Letting glibc reuse freed memory while one of our tasks runs.

``distributed`` starts workers with ``MALLOC_TRIM_THRESHOLD_`` set, which makes glibc map and unmap
every buffer of 128 KiB or more. Faulting those pages in again for each chunk, inside the codecs
too, takes longer than decoding it. The worker's own settings return when the last task ends.

In any other process glibc sets the thresholds by the largest buffer that has been freed so far. If that
was one chunk, it gives the memory back after every second chunk.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_REUSING = 64 << 20, 32 << 20
"""The trim and mmap thresholds while a task runs: the most that glibc would reach on its own."""

_LARGE_BUFFER_BYTES = 16 << 20

_lock = threading.Lock()
_tasks = 0


@cache
def _fixed_thresholds() -> tuple[Any, tuple[int, int]] | None:
    """``mallopt``, and the trim and mmap thresholds, if the environment has fixed them."""
    trim = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    mmap = os.environ.get("MALLOC_MMAP_THRESHOLD_", str(128 << 10))
    if not (trim.isdecimal() and mmap.isdecimal()) or platform.libc_ver()[0] != "glibc":
        return None
    return ctypes.CDLL(None).mallopt, (int(trim), int(mmap))


def _count(change: int) -> None:
    global _tasks
    if fixed := _fixed_thresholds():
        mallopt, original = fixed
        with _lock:
            _tasks += change
            trim, mmap = _REUSING if _tasks else original
            mallopt(_M_TRIM_THRESHOLD, trim)
            mallopt(_M_MMAP_THRESHOLD, mmap)


@cache
def _free_a_large_buffer() -> None:
    """Its pages are never touched, so it takes no memory."""
    np.empty(_LARGE_BUFFER_BYTES, np.uint8)


@contextmanager
def reusing_memory() -> Iterator[None]:
    _free_a_large_buffer()
    _count(1)
    try:
        yield
    finally:
        _count(-1)
