"""HDF5 datasets, presented as format 2 Zarr arrays so that everything else can read them."""

import operator
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dask_zarrops.errors import DataChangedError
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Bytes, Readable, Request, Tag
from dask_zarrops.storage.backends.places import Place
from dask_zarrops.storage.hdf5 import files, texts
from dask_zarrops.storage.hdf5.layouts import Twin, chunk_counts, has_true_index, index_of, twin_of
from dask_zarrops.storage.hdf5.lookups import Lookups
from dask_zarrops.storage.metadata.layout import Layout

_METADATA_KEY = "dataset"


@dataclass(eq=False)
class DatasetChunks(Readable):
    """A dataset's chunks by their format 2 keys. The file is opened by the task that reads."""

    path: str
    name: str
    """As it was reached from that file, which may be through links to other files."""
    holder: str
    """The file that those links lead to."""
    facts: tuple[object, ...]
    """What the dataset has to be like whenever it is opened again."""
    layout: Layout
    stored: HostArray | None
    """The sorted C-order numbers of the chunks that exist; None where only h5py can tell."""
    direct: bool
    """Whether the stored bytes can be handed over as they are, to be decoded outside h5py's lock."""
    filtered: bool

    def __post_init__(self) -> None:
        self.label = self.path + self.name

    @cached_property
    def place(self) -> Place:
        return Place.of_file(self.path)

    def lasting_name(self) -> object:
        return self.place.path, self.name, self.facts

    def __dask_tokenize__(self) -> object:
        return self.path, self.name

    @property
    def shows_changes(self) -> bool:
        """A dataset without chunks may be virtual, or have its values in other files."""
        return self.stored is not None and self.holder == self.path

    def stamp(self) -> object:
        status = os.stat(self.holder)
        return status.st_size, status.st_mtime_ns

    def fetch(
        self, requests: Iterable[tuple[Request | None, Tag]]
    ) -> Iterator[tuple[Bytes | None, Tag]]:
        with files.open_file(self.path) as file:
            dataset = file.get(self.name)
            if not hasattr(dataset, "chunks") or _facts(dataset) != self.facts:
                raise DataChangedError(f"{self.label} has been changed since it was opened")
            for request, tag in requests:
                try:
                    data = None if request is None else self._chunk(dataset, request.key)
                except (OSError, RuntimeError, ValueError) as error:
                    cause = OSError(lacks) if (lacks := files.missing_filters(dataset)) else error
                    raise self.unreadable(request.key if request else "", cause) from error
                yield data, tag

    def _chunk(self, dataset: Any, key: str) -> Bytes | None:
        if key == _METADATA_KEY:
            return b""
        layout = self.layout
        place = tuple(map(int, key.split(".")))
        corner = tuple(map(operator.mul, place, layout.chunk_shape))
        if self.stored is not None:
            number = np.ravel_multi_index(place, chunk_counts(layout))
            at = self.stored.searchsorted(number)
            if at == self.stored.size or self.stored[at] != number:
                return None
        # An option that h5py cannot show leaves partial chunks unfiltered, without saying so.
        ends = map(operator.add, corner, layout.chunk_shape)
        partial = any(map(operator.gt, ends, dataset.shape))
        if self.direct and not (partial and dataset.shape != layout.shape):
            skipped_filters, data = dataset.id.read_direct_chunk(corner)
            may_be_raw = partial and self.filtered and len(data) == layout.chunk_bytes
            if not (skipped_filters or may_be_raw):
                return data
        box = tuple(slice(at, at + size) for at, size in zip(corner, layout.chunk_shape))
        values = np.asarray(texts.decoded_dataset(dataset)[box])
        return layout.codec.encode(layout.padded(values))


@dataclass(frozen=True, eq=False)
class _DirectDataset(StoredArray):
    location: DatasetChunks

    is_opened_by_tasks = True

    def opened(self) -> StoredArray:
        """Look up the chunks afresh, as the file may have been opened for writing since the last task."""
        chunks = self.location
        direct = Lookups().storage(chunks.path, chunks.name, "h5py").direct
        is_same = direct is not None and direct.layout.document == self.layout.document
        return direct if direct and is_same else self


def _facts(dataset: Any) -> tuple[object, ...]:
    filters = [step[:3] for step in files.filters_of(dataset)]
    return files.address_of(dataset), dataset.shape, dataset.chunks, dataset.dtype.str, filters


def dataset_array(
    path: str, name: str, dataset: Any, shape: tuple[int, ...] | None
) -> tuple[StoredArray, Twin]:
    """Return a dataset to read, and the array like it. ``shape`` is as for ``twin_of``."""
    twin = twin_of(dataset, shape)
    layout, holder = twin.layout, os.path.abspath(dataset.file.filename)
    stored = index_of(dataset, layout).numbers if has_true_index(dataset) else None
    is_filtered = bool(files.filters_of(dataset))
    chunks = DatasetChunks(
        path, name, holder, _facts(dataset), layout, stored, twin.is_direct, is_filtered
    )
    kind = _DirectDataset if twin.is_direct else StoredArray
    return kind(chunks, layout, _METADATA_KEY), twin
