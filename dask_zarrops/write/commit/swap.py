"""Replacing a local folder by one that was built beside it."""

import os
import shutil
import stat
import warnings
from contextlib import suppress

from dask_zarrops.storage.backends import system
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import WORK_AREA, is_work_file
from dask_zarrops.storage.metadata.keys import KeySpace

_CONTENTS = f"{WORK_AREA}-in"
"""The array lies one level down in its work folder, or zarr would take that for a member of the group."""


def beside(target: LocalBackend, role: str) -> LocalBackend:
    """Return the folder for the "new" array while it is built, or for the "old" one during the swap."""
    return _work_folder(target, role).child(_CONTENTS)


def _work_folder(target: LocalBackend, role: str) -> LocalBackend:
    parent, name = os.path.split(target.path)
    return LocalBackend(os.path.join(parent, f".{name}{WORK_AREA}-{role}"))


def migrate(target: LocalBackend) -> None:
    """Move down what release 0.1 left directly in a work folder. It can be interrupted and repeated."""
    for role in ("new", "old"):
        folder, contents = _work_folder(target, role), beside(target, role)
        if names := set(folder.names()) - {_CONTENTS}:
            make_like(contents, folder)
        for name in names:
            _rename(os.path.join(folder.path, name), os.path.join(contents.path, name))


def make_like(new: LocalBackend, old: LocalBackend) -> None:
    """Create the new folder, and the one around it, with the old one's owner, group, mode and access list."""
    # On Windows that mode replaces the inherited access list, which nothing here could put back.
    mode = 0o777 if system.is_windows() else 0o700
    try:
        for path in (os.path.dirname(new.path), new.path):
            os.makedirs(path, mode, exist_ok=True)
            with suppress(FileNotFoundError):
                _copy_access(old, path)
    except OSError as error:
        raise new.unwritable("", error) from error


def _copy_access(old: LocalBackend, path: str) -> None:
    status = os.stat(old.path)
    for owner in () if system.is_windows() else (-1, status.st_uid):
        with suppress(PermissionError):
            os.chown(path, owner, status.st_gid)
    shutil.copystat(old.path, path)
    if os.stat(path).st_gid != status.st_gid:
        # Another group must not get the rights that were meant for that one.
        everyones_rights = status.st_mode & stat.S_IRWXO
        os.chmod(path, status.st_mode & ~stat.S_IRWXG | everyones_rights << 3)
        warnings.warn(
            f"{old.label} cannot keep its group, since this user is not in it", stacklevel=1
        )


def swap_in(new: LocalBackend, target: LocalBackend) -> None:
    """Put the new folder in the target's place.

    The old folder is left beside the target: as "new" after an exchange, and else as "old".
    """
    new.flush()  # The old array is about to go, so the new one must not be only in the cache.
    if not new.exchange(target):
        old, folder = beside(target, "old"), _work_folder(target, "old")
        folder.remove("")
        folder.make("")
        with suppress(FileNotFoundError):
            _rename(target.path, old.path)
        try:
            _rename(new.path, target.path)
        finally:
            restore(target)
    system.sync_listing(os.path.dirname(target.path))


def restore(target: LocalBackend) -> None:
    """Undo a swap in two steps that was killed between them."""
    old = beside(target, "old")
    if os.path.isdir(old.path) and not os.path.lexists(target.path):
        _rename(old.path, target.path)
    with suppress(OSError):  # Only if it is empty.
        os.rmdir(_work_folder(target, "old").path)


def dispose_of_old(target: LocalBackend, keys: KeySpace) -> None:
    """Delete the old keys. Whatever else had been put among them goes back into the target."""
    for role in ("new", "old"):
        old = beside(target, role)
        old.clear(lambda key: keys.owns(key) or is_work_file(key))
        for key in (key.rstrip("/") for key in list(old.keys())):
            place = os.path.join(target.path, key)
            try:
                if os.path.lexists(place):
                    raise FileExistsError(place)
                os.renames(os.path.join(old.path, key), place)
            except OSError:  # The new array needs that name, or the name of a folder above it.
                _rename(os.path.join(old.path, key), _free_name(target, key))
        _work_folder(target, role).remove("")


def _rename(path: str, new_path: str) -> None:
    system.retry_if_in_use(os.rename, path, new_path)


def _free_name(target: LocalBackend, key: str) -> str:
    place = os.path.join(target.path, key.replace("/", "-") + "~")
    return _free_name(target, f"{key}~") if os.path.lexists(place) else place
