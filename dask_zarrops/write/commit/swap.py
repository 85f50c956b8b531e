"""Replacing a local folder by one that was built beside it."""

import os
import shutil
import warnings
from contextlib import suppress

from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import WORK_AREA, is_work_file
from dask_zarrops.storage.metadata.keys import KeySpace


def beside(target: LocalBackend, role: str) -> LocalBackend:
    parent, name = os.path.split(target.path)
    return LocalBackend(os.path.join(parent, f".{name}{WORK_AREA}-{role}"))


def make_like(new: LocalBackend, old: LocalBackend) -> None:
    """Create the new folder with the old one's owner, group, mode and access list."""
    try:
        os.makedirs(new.path, 0o700, exist_ok=True)
        with suppress(FileNotFoundError):
            status = os.stat(old.path)
            for owner in (-1, status.st_uid) if os.name == "posix" else ():
                with suppress(PermissionError):
                    os.chown(new.path, owner, status.st_gid)
            shutil.copystat(old.path, new.path)
            if os.stat(new.path).st_gid != status.st_gid:
                message = f"{old.label} cannot keep its group, since this user is not in it"
                warnings.warn(message, stacklevel=1)
    except OSError as error:
        raise new.unwritable("", error) from error


def swap_in(new: LocalBackend, target: LocalBackend) -> None:
    """The old folder is left beside the target: as "new" after an exchange, and else as "old"."""
    new.flush()  # The old array is about to go, so the new one must not be only in the cache.
    if not new.exchange(target):
        old = beside(target, "old")
        old.remove("")
        with suppress(FileNotFoundError):
            os.rename(target.path, old.path)
        try:
            os.rename(new.path, target.path)
        finally:
            restore(target)
    LocalBackend(os.path.dirname(target.path)).flush_listing()


def restore(target: LocalBackend) -> None:
    """Undo a swap in two steps that was killed between them."""
    old = beside(target, "old")
    if os.path.isdir(old.path) and not os.path.lexists(target.path):
        os.rename(old.path, target.path)


def dispose_of_old(target: LocalBackend, keys: KeySpace) -> None:
    """Delete the old keys. Whatever else had been put among them goes back into the target."""
    for old in (beside(target, "new"), beside(target, "old")):
        old.clear(lambda key: keys.owns(key) or is_work_file(key))
        for key in (key.rstrip("/") for key in list(old.keys())):
            place = os.path.join(target.path, key)
            try:
                if os.path.lexists(place):
                    raise FileExistsError(place)
                os.renames(os.path.join(old.path, key), place)
            except OSError:  # The new array needs that name, or the name of a folder above it.
                os.rename(os.path.join(old.path, key), _free_name(target, key))
        old.remove("")


def _free_name(target: LocalBackend, key: str) -> str:
    place = os.path.join(target.path, key.replace("/", "-") + "~")
    return _free_name(target, f"{key}~") if os.path.lexists(place) else place
