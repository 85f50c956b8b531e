"""How an HDF5 dataset is stored, in the terms of a format 2 Zarr array."""

from importlib import import_module
from math import prod
from typing import Any, NamedTuple

import numcodecs
import numpy as np

from dask_zarrops.errors import SourceError
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.storage import grid
from dask_zarrops.storage.hdf5 import files, texts
from dask_zarrops.storage.metadata.layout import Layout, layout_of
from dask_zarrops.storage.metadata.nodes import Node, new_array_node

_DEFLATE, _SHUFFLE = 1, 2
_CONTIGUOUS_CHUNK_BYTES = 4 << 20


class Twin(NamedTuple):
    """A Zarr array like a dataset."""

    node: Node
    foreign_filters: list[str]
    """Those of the dataset that it lacks."""
    is_direct: bool
    """Whether the dataset's stored chunks are its chunks, and can be decoded without HDF5."""
    layout: Layout
    """Its own if it is direct, and otherwise one without codecs."""


class ChunkIndex(NamedTuple):
    """Arrays with a row for each chunk that exists, in C order."""

    numbers: HostArray
    spans: HostArray
    """The offset and the length in the file."""
    skipped_filters: HostArray


def twin_of(dataset: Any, shape: Shape | None = None) -> Twin:
    """Describe a dataset as a Zarr array. Beyond its own shape, a larger ``shape`` holds fill."""
    h5py, is_text = import_module("h5py"), texts.is_text(dataset.dtype)
    dtype = None if dataset.shape is None else texts.zarr_dtype(dataset)
    if dtype is None:
        raise SourceError(
            f"Zarr has nothing like its type, {dataset.dtype}, or its empty dataspace"
        )
    filters = files.filters_of(dataset)
    codes = [code for code, *_ in filters]
    level = next((options[0] for code, _, options, _ in filters if code == _DEFLATE), None)
    common = {
        "shape": shape or dataset.shape,
        "dtype": str if is_text else dtype,
        "chunks": dataset.chunks or slab_shape(dataset.shape, dtype),
        "fill_value": texts.fill_of(dataset, dtype),
        "zarr_format": 2,
    }
    shuffles = _SHUFFLE in codes and dtype.kind in "biufc"
    foreign = [step.label for step in filters if step.code > _SHUFFLE]
    compresses = any(word != "fletcher32" for word in foreign)
    node = new_array_node(
        **common,
        filters=[numcodecs.Shuffle(dtype.itemsize)] if shuffles else "auto" if is_text else None,
        compressors=numcodecs.Zlib(level) if level is not None else "auto" if compresses else None,
    )
    is_direct = (
        has_true_index(dataset)
        and all(options == (dtype.itemsize,) for code, _, options, _ in filters if code == _SHUFFLE)
        and codes in ([], [_DEFLATE], [_SHUFFLE], [_SHUFFLE, _DEFLATE])
        and dtype.kind in "iuf"
        and dataset.id.get_type().equal(h5py.h5t.py_create(dataset.dtype, logical=True))
    )
    layout = layout_of(node if is_direct else new_array_node(**common, compressors=None))
    return Twin(node, foreign, is_direct, layout)


def slab_shape(shape: Shape, dtype: np.dtype[Any]) -> Shape:
    """Return chunks for a contiguous array, each of which is one run of its file."""
    return grid.grown((1,) * len(shape), shape, dtype, _CONTIGUOUS_CHUNK_BYTES)


def has_true_index(dataset: Any) -> bool:
    """Whether HDF5 lists its chunks rightly, and reads the absent ones as the fill value.

    With one unlimited axis that is not the first, newer files report wrong offsets.
    """
    unlimited = [axis for axis, length in enumerate(dataset.maxshape) if length is None]
    never = import_module("h5py").h5d.FILL_TIME_NEVER
    fills = dataset.id.get_create_plist().get_fill_time() != never or not has_own_fill(dataset)
    return dataset.chunks is not None and fills and (len(unlimited) != 1 or unlimited == [0])


def has_own_fill(dataset: Any) -> bool:
    defined = dataset.id.get_create_plist().fill_value_defined()
    return bool(defined == import_module("h5py").h5d.FILL_VALUE_USER_DEFINED)


def chunk_counts(layout: Layout) -> Shape:
    return grid.cell_counts(grid.whole(layout.shape), layout.chunk_shape)


def index_of(dataset: Any, layout: Layout) -> ChunkIndex:
    """List the stored chunks of a dataset that has a true index."""
    rows: list[tuple[int, ...]] = []
    dataset.id.chunk_iter(
        lambda chunk: rows.append(
            (chunk.byte_offset, chunk.size, chunk.filter_mask, *chunk.chunk_offset)
        )
    )
    table = np.array(rows, np.int64).reshape(-1, 3 + len(layout.shape))
    counts = chunk_counts(layout)
    strides = [prod(counts[axis + 1 :]) for axis in range(len(counts))]
    numbers = (table[:, 3:] // layout.chunk_shape) @ strides
    order = np.argsort(numbers)
    return ChunkIndex(numbers[order], table[order, :2], table[order, 2])
