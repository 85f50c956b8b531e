"""Chunks that are spans of one local file, as those of an HDF5 dataset are."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_zarrops.errors import DataChangedError
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.storage.backends.location import Bytes, Readable, Request, Tag
from dask_zarrops.storage.backends.places import Place

STAMP_KEY = "stamp"
"""The key of an empty object. Fetching it checks that the file is still the one that was indexed."""


class FileStamp(NamedTuple):
    device: int
    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, file: str | int) -> "FileStamp":
        status = os.stat(file)
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)

    def is_same_file(self, other: "FileStamp") -> bool:
        return (self.device, self.inode) == (other.device, other.inode)


@dataclass(eq=False)
class FileSpans(Readable):
    """A file's chunks under the keys of Zarr's format 2. It keeps no file open."""

    label: str
    path: str
    indexed_stamp: FileStamp
    counts: Shape
    """The number of chunks along each axis."""
    numbers: HostArray
    """The sorted C-order numbers of the chunks that exist."""
    spans: HostArray
    """The offset and the length of each."""

    @cached_property
    def place(self) -> Place:
        return Place.of_file(self.path)

    def __dask_tokenize__(self) -> object:
        return self.label, self.indexed_stamp

    def spans_at(self, places: HostArray) -> HostArray:
        """Return the span for each row of positions in the grid. An absent chunk's has no length."""
        if not self.numbers.size:
            return np.zeros((len(places), 2), np.int64)
        numbers = np.ravel_multi_index(tuple(places.T), self.counts)
        rows = np.minimum(self.numbers.searchsorted(numbers), self.numbers.size - 1)
        return self.spans[rows] * (self.numbers[rows] == numbers)[:, None]

    def fetch(
        self, requests: Iterable[tuple[Request | None, Tag]]
    ) -> Iterator[tuple[Bytes | None, Tag]]:
        for request, tag in requests:
            try:
                data = None if request is None else self._object(request.key)
            except OSError as error:
                raise self.unreadable(request.key if request else "", error) from error
            yield data, tag

    def _object(self, key: str) -> bytes | None:
        if key == STAMP_KEY:
            if FileStamp.of(self.path) != self.indexed_stamp:
                raise DataChangedError(f"{self.path} was changed while it was being read")
            return b""
        ((offset, length),) = self.spans_at(np.array([key.split(".")], np.intp)).tolist()
        if not length:
            return None
        with open(self.path, "rb") as file:
            file.seek(offset)
            return file.read(length)
