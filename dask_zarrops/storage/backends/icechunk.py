"""An Icechunk session, which takes only Zarr's own keys and an array's metadata before its chunks."""

import os
import tempfile
from collections.abc import Callable, Iterator

import dask.config
from dask.base import tokenize

from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.store import StoreBackend


class _PrivateFolder(LocalBackend):
    """A folder that only its owner can enter, since the temporary directory is shared."""

    def make(self, path: str) -> None:
        os.makedirs(self.path, 0o700, exist_ok=True)
        super().make(path)


class IcechunkBackend(StoreBackend):
    is_transactional = True

    def work_home(self) -> LocalBackend:
        """A temporary folder, since only this process can write to the session."""
        temporary = dask.config.get("temporary-directory", None) or tempfile.gettempdir()
        name = f"zarrops-{tokenize(self.place.root, self.place.path)}"
        return _PrivateFolder(os.path.join(temporary, name))

    def keys(self) -> Iterator[str]:
        return super().keys() if self.get("zarr.json") is not None else iter(())

    def clear(self, is_ours: Callable[[str], bool]) -> None:
        if self.get("zarr.json") is not None:
            self._wait(self._start(self.store.delete_dir, self._path), "", self.unwritable)
