"""Marks that say that a task may be changing an existing array's objects at this moment.

A write that takes over from another must be sure that none of the other's requests can still land.
In a folder it removes the files that they would rename. A store has no such fence, so there a task
leaves a *lease* before it checks that it owns the write, and deletes it after its last request.
"""

import json
import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from dask_zarrops.storage.backends.location import Location

LEASE_MINUTES = 15
"""A lease from another machine is believed for this long, in case its process was killed."""

_VERSION = 1
_held: set[str] = set()
"""The leases of this process's running tasks."""


@contextmanager
def leased(area: Location) -> Iterator[None]:
    key = f"leases/{uuid.uuid4().hex}"
    lease = {
        "version": _VERSION,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "time": time.time(),
    }
    _held.add(key)
    try:
        with area.uploads("") as uploads:
            uploads.put(key, json.dumps(lease).encode())
        yield
    finally:
        _held.discard(key)
        with suppress(OSError), area.uploads("") as uploads:  # A lease that is left runs out.
            uploads.delete(key)


def is_leased(area: Location) -> bool:
    """Whether a task of the write that has this work area may still be running."""
    return any(_is_live(area, f"leases/{name}") for name in area.child("leases").names())


def _is_live(area: Location, key: str) -> bool:
    try:
        lease = json.loads(area.get(key) or b"")
        host, pid, age = lease["host"], lease["pid"], time.time() - lease["time"]
    except (ValueError, LookupError, TypeError):  # It has just been deleted, or is no lease.
        return False
    if (host, pid) == (socket.gethostname(), os.getpid()):
        return key in _held
    if host != socket.gethostname():
        return age < 60 * LEASE_MINUTES
    psutil = import_module("psutil")
    with suppress(psutil.NoSuchProcess):
        # A process that is younger than the lease has only the same number.
        process = psutil.Process(pid)
        return process.create_time() <= lease["time"] + 1 and process.status() != "zombie"
    return False
