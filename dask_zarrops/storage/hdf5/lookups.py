"""Looking up where a dataset's chunks lie in its file, once for each file and process."""

import logging
import threading
import time
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np

from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.spans import STAMP_KEY, FileSpans, FileStamp
from dask_zarrops.storage.foreign import Storage
from dask_zarrops.storage.hdf5 import files, layouts
from dask_zarrops.storage.hdf5.handles import is_open_otherwise
from dask_zarrops.storage.metadata.layout import Layout

logger = logging.getLogger("dask_zarrops")

_CLOCK_STEP_NS = 2_000_000_000
"""A file that is younger may be changed again without getting another time."""
_lock = threading.Lock()


class Lookups:
    """What one plan has looked up in this process. It keeps no file open."""

    def __init__(self) -> None:
        self._by_stamp: dict[FileStamp, Storage] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Lookups, ()

    def storage(self, path: str, name: str, library: str) -> Storage:
        """Return how a dataset is stored. ``library``, h5py or netCDF4, may have the file open here."""
        try:
            stamp = FileStamp.of(path)
            with _lock:
                if stamp not in self._by_stamp:
                    if is_open_otherwise(path, stamp, library):
                        return Storage()
                    is_settled = time.time_ns() - stamp.modified_ns > _CLOCK_STEP_NS
                    look_up = _remembered if is_settled else _looked_up
                    self._by_stamp = {stamp: look_up(path, name, stamp)}
                return self._by_stamp[stamp]
        except Exception:  # The library can still read it, or will say what is wrong.
            logger.debug("the chunks of %s in %s were not looked up", name, path, exc_info=True)
            return Storage()


def _looked_up(path: str, name: str, stamp: FileStamp) -> Storage:
    """Read a dataset's chunk index through a file object, so that HDF5 shares no other handle."""
    h5py = import_module("h5py")
    if not files.is_hdf5(path):
        return Storage(is_contiguous=True)
    with open(path, "rb") as stream, h5py.File(stream, "r") as file:
        name = files.stored_name(file, name)
        if not _is_reached_directly(file, name):
            return Storage()
        dataset = file[name]
        if dataset.chunks is None:
            return Storage(is_contiguous=not dataset.is_virtual)
        twin = layouts.twin_of(dataset)
        index = layouts.index_of(dataset, twin.layout) if twin.is_direct else None
        if index is None or not _is_all_filtered(dataset, twin.layout, index):
            return Storage(dataset.chunks)
        # Releases of HDF5 differ on whether offsets count a user block.
        shifts = [s for s in {0, file.userblock_size} if _has_chunks_at(stream, dataset, index, s)]
        if len(shifts) != 1 or FileStamp.of(stream.fileno()) != stamp:
            return Storage(dataset.chunks)
        counts, spans = layouts.chunk_counts(twin.layout), index.spans + np.array([shifts[0], 0])
        location = FileSpans(path + name, path, stamp, counts, index.numbers, spans)
        return Storage(dataset.chunks, StoredArray(location, twin.layout, STAMP_KEY))


_remembered = lru_cache(maxsize=1024)(_looked_up)


def _is_reached_directly(file: Any, name: str) -> bool:
    """Whether no link on the way could lead into another file."""
    steps, hard = name.strip("/").split("/"), import_module("h5py").HardLink
    ways = ("/".join(steps[: count + 1]) for count in range(len(steps)))
    return all(isinstance(file.get(way, getlink=True), hard) for way in ways)


def _is_all_filtered(dataset: Any, layout: Layout, index: layouts.ChunkIndex) -> bool:
    """Whether every chunk has been through the filters.

    An option that h5py cannot show leaves partial chunks unfiltered, without saying so.
    """
    places = np.unravel_index(index.numbers, layouts.chunk_counts(layout))
    ends = (np.column_stack(places) + 1) * layout.chunk_shape
    may_be_raw = (ends > layout.shape).any(axis=1) & (index.spans[:, 1] == layout.chunk_bytes)
    is_filtered = bool(files.filters_of(dataset))
    return not (index.skipped_filters.any() or (is_filtered and may_be_raw.any()))


def _has_chunks_at(stream: Any, dataset: Any, index: layouts.ChunkIndex, shift: int) -> bool:
    """Whether the first chunk's bytes are where the index says."""
    if not index.numbers.size:
        return not shift
    counts = [-(-length // size) for length, size in zip(dataset.shape, dataset.chunks)]
    corner = np.multiply(np.unravel_index(index.numbers[0], counts), dataset.chunks)
    _, data = dataset.id.read_direct_chunk(tuple(corner.tolist()))
    stream.seek(index.spans[0, 0] + shift)
    return stream.read(index.spans[0, 1]) == data
