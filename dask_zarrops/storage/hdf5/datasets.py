"""HDF5 datasets, presented as format 2 Zarr arrays so that everything else can read them."""

import operator
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from math import prod
from typing import Any

import numcodecs
import numpy as np

from dask_zarrops.errors import DataChangedError, SourceError
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Bytes, Readable, Request, Tag
from dask_zarrops.storage.backends.places import Place
from dask_zarrops.storage.hdf5 import files
from dask_zarrops.storage.metadata.layout import Layout, layout_of
from dask_zarrops.storage.metadata.nodes import Document, new_array_node

_DEFLATE, _SHUFFLE = 1, 2
_METADATA_KEY = "dataset"
_CONTIGUOUS_CHUNK_BYTES = 4 << 20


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
        corner = tuple(int(n) * size for n, size in zip(key.split("."), layout.chunk_shape))
        if self.stored is not None:
            number = _chunk_number(corner, layout)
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
        values = np.asarray(files.decoded_dataset(dataset)[box])
        chunk = np.array(layout.blank(layout.chunk_shape), order="C")
        chunk[tuple(slice(length) for length in values.shape)] = values
        return layout.codec.encode(chunk)


def _facts(dataset: Any) -> tuple[object, ...]:
    filters = [own[:3] for own in files.filters_of(dataset)]
    return files.address_of(dataset), dataset.shape, dataset.chunks, dataset.dtype.str, filters


def _has_true_index(dataset: Any) -> bool:
    """Whether HDF5 lists its chunks rightly, and reads the absent ones as the fill value.

    With one unlimited axis that is not the first, newer files report wrong offsets.
    """
    unlimited = [axis for axis, length in enumerate(dataset.maxshape) if length is None]
    never = import_module("h5py").h5d.FILL_TIME_NEVER
    fills = dataset.id.get_create_plist().get_fill_time() != never or not has_own_fill(dataset)
    return dataset.chunks is not None and fills and (len(unlimited) != 1 or unlimited == [0])


def _chunk_number(corner: tuple[int, ...], layout: Layout) -> int:
    number = 0
    for at, size, length in zip(corner, layout.chunk_shape, layout.shape):
        number = number * -(-length // size) + at // size
    return number


def dataset_array(
    path: str, name: str, dataset: Any, shape: tuple[int, ...] | None
) -> tuple[StoredArray, Document, list[str]]:
    """A dataset to read; the metadata of a format 2 array like it; and filters that that lacks.

    ``shape`` may be larger than the dataset's own, and the rest is then its fill value.
    """
    h5py, is_text = import_module("h5py"), files.is_text(dataset)
    if dataset.shape is None or (dataset.dtype.hasobject and not is_text) or dataset.dtype.subdtype:
        raise SourceError(
            f"Zarr has nothing like its type, {dataset.dtype}, or its empty dataspace"
        )
    dtype = np.lib.format.drop_metadata(dataset.dtype)
    filters = files.filters_of(dataset)
    codes = [code for code, *_ in filters]
    level = next((options[0] for code, _, options, _ in filters if code == _DEFLATE), None)
    fill = dataset.fillvalue
    if is_text:
        fill = fill.decode(errors=files.UNDECODABLE) if isinstance(fill, bytes) else fill or ""
    common = {
        "shape": shape or dataset.shape,
        "dtype": str if is_text else dtype,
        "chunks": dataset.chunks or _slab_shape(dataset.shape, dtype.itemsize),
        "fill_value": fill,
        "zarr_format": 2,
    }
    shuffles = _SHUFFLE in codes and dtype.kind in "biufc"
    foreign = [own.label for own in filters if own.code > _SHUFFLE]
    compresses = any(word != "fletcher32" for word in foreign)
    twin = new_array_node(
        **common,
        filters=[numcodecs.Shuffle(dtype.itemsize)] if shuffles else "auto" if is_text else None,
        compressors=numcodecs.Zlib(level) if level is not None else "auto" if compresses else None,
    )
    direct = (
        _has_true_index(dataset)
        and all(options == (dtype.itemsize,) for code, _, options, _ in filters if code == _SHUFFLE)
        and codes in ([], [_DEFLATE], [_SHUFFLE], [_SHUFFLE, _DEFLATE])
        and dtype.kind in "iuf"
        and dataset.id.get_type().equal(h5py.h5t.py_create(dataset.dtype, logical=True))
    )
    layout = layout_of(twin if direct else new_array_node(**common, compressors=None))
    stored = None
    if _has_true_index(dataset):
        numbers: list[int] = []
        dataset.id.chunk_iter(
            lambda chunk: numbers.append(_chunk_number(chunk.chunk_offset, layout))
        )
        stored = np.sort(np.array(numbers, np.int64))
    holder = os.path.abspath(dataset.file.filename)
    chunks = DatasetChunks(path, name, holder, _facts(dataset), layout, stored, direct, bool(codes))
    return StoredArray(chunks, layout, _METADATA_KEY), twin.document, foreign


def has_own_fill(dataset: Any) -> bool:
    defined = dataset.id.get_create_plist().fill_value_defined()
    return bool(defined == import_module("h5py").h5d.FILL_VALUE_USER_DEFINED)


def _slab_shape(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Chunks for a contiguous dataset, each of which is one run of the file."""
    rows = (
        _CONTIGUOUS_CHUNK_BYTES // max(1, itemsize * prod(shape[a + 1 :]))
        for a in range(len(shape))
    )
    return tuple(max(1, min(length, count)) for length, count in zip(shape, rows))
