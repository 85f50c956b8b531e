"""A TIFF file's first image, as tifffile reads it."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from importlib import import_module
from typing import Any

import zarr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest
from zarr.storage import MemoryStore, WrapperStore

from dask_zarrops.errors import SourceError
from dask_zarrops.kernels.blocks import native
from dask_zarrops.storage import grid
from dask_zarrops.storage.backends.spans import FileStamp
from dask_zarrops.storage.foreign import Foreign, ForeignArray, layout_in_blocks
from dask_zarrops.storage.hierarchy import Container, Hierarchy
from dask_zarrops.storage.metadata.derived import node_for
from dask_zarrops.storage.metadata.packed import Packed
from dask_zarrops.storage.reference import Index, Indexable

_CHUNK_BYTES = 1 << 20
"""Strips and tiles are joined up to this size."""
_DESCRIBED = ("ome", "imagej", "geotiff")


class _WithRanges(WrapperStore[Any]):
    """Serves the parts of uncompressed chunks that zarr asks for and tifffile's store refuses."""

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await self._store.get(key, prototype)
        return data and await MemoryStore({key: data}).get(key, prototype, byte_range)


class _Image:
    """A TIFF file's first image. Each process opens the file for itself, when it first reads."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _Image, (self._path,)

    def __getitem__(self, index: Index) -> Any:
        return self.array[index]

    def opened(self) -> AbstractContextManager[Indexable]:
        return nullcontext(self)

    @cached_property
    def file(self) -> Any:
        file = opened_tiff(self._path)
        weakref.finalize(self, file.close)
        return file

    @cached_property
    def array(self) -> zarr.Array[Any]:
        return zarr.open_array(_WithRanges(self.file.aszarr(series=0, level=0)), mode="r")


@contextmanager
def _naming_errors(path: str) -> Iterator[None]:
    try:
        yield
    except SourceError:
        raise
    except Exception as error:  # tifffile has many ways to reject a file.
        cause = "install the tiff extra" if isinstance(error, ImportError) else repr(error)
        raise SourceError(f"cannot read the TIFF file {path}: {cause}") from error


def opened_tiff(path: str) -> Any:
    with _naming_errors(path):
        return import_module("tifffile").TiffFile(path)


def tiff_hierarchy(path: str) -> Hierarchy:
    image, hierarchy = _Image(path), Hierarchy(Container.TIFF)
    with _naming_errors(path):
        array, file = image.array, image.file
    shape, dtype, series = array.shape, native(array.dtype), file.series[0]
    chunks = grid.grown(array.chunks, shape, dtype, _CHUNK_BYTES)
    layout = layout_in_blocks(shape, dtype, chunks)
    location = Foreign(
        holder=image, path=path, label=path, identity=FileStamp.of(path), layout=layout
    )
    axes = series.axes.lower()
    names = list(axes) if len(set(axes)) == len(shape) else None
    arguments = {"shape": shape, "dtype": dtype, "chunks": chunks, "dimension_names": names}
    hierarchy.nodes[""] = node_for({**arguments, "zarr_format": 2})
    hierarchy.arrays[""], hierarchy.references[""] = ForeignArray.of(location), image
    hierarchy.packings[""] = Packed(path, {})
    if len(file.series) > 1:
        hierarchy.gaps.append(f"{path} holds {len(file.series)} images, and this is only the first")
    hierarchy.not_carried += hierarchy.gaps
    if len(series.levels) > 1:
        hierarchy.not_carried.append(f"{path}: the coarser levels of its pyramid")
    hierarchy.not_carried += [
        f"{path}: its {kind} metadata" for kind in _DESCRIBED if kind in file.flags
    ]
    return hierarchy
