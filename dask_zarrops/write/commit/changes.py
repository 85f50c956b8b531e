"""Whether local files may have changed since a write began, by their times."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from dask_zarrops.storage.backends.location import is_work_file

_TICK_NS = 16_000_000
"""File times come from a clock that may be this far behind."""
_WHOLE_SECONDS_TICK_NS = 2_000_000_000
"""The same on a file system that keeps no fractions, such as FAT."""


def may_have_changed(paths: tuple[str, ...] | None, since_ns: int | None, target: str) -> bool:
    """Whether any of these files may have changed since then. True without paths or a time."""
    if paths is None or since_ns is None:
        return True
    with suppress(OSError, RecursionError):
        # A folder or a link on the way to a file may have been swapped for another.
        # Those above the target show only that it has been written.
        above = {folder for path in paths for folder in (Path(path), *Path(path).parents)}
        above = {folder for folder in above if not Path(target).is_relative_to(folder.resolve())}
        statuses = chain(map(os.lstat, above), *map(_statuses, paths))
        return any(_is_newer(status, since_ns) for status in statuses)
    return True


def _statuses(path: str) -> Iterator[os.stat_result]:
    """Yield the status of a file, or of a folder and all in it, whose own time shows deletions."""
    yield os.stat(path)
    if os.path.isdir(path):
        for name in os.listdir(path):
            if not is_work_file(name):
                yield from _statuses(os.path.join(path, name))


def _is_newer(status: os.stat_result, since_ns: int) -> bool:
    """Whether a file has changed since then. Its ``ctime`` shows that even if its ``mtime`` is kept."""
    changed_ns = max(status.st_mtime_ns, status.st_ctime_ns)
    tick_ns = _TICK_NS if changed_ns % 1_000_000_000 else _WHOLE_SECONDS_TICK_NS
    return changed_ns >= since_ns - tick_ns
