"""Reading through zarr and h5py themselves, to check this package's own reader and writer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np
import zarr

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.hdf5.files import open_file
from dask_zarrops.storage.hdf5.texts import decoded_dataset, fill_of
from dask_zarrops.storage.metadata.nodes import Node, array_over

Index: TypeAlias = tuple[slice, ...]


class Indexable(Protocol):
    def __getitem__(self, index: Index) -> Any: ...


class Reference(Protocol):
    def opened(self) -> AbstractContextManager[Indexable]: ...


@dataclass(frozen=True, eq=False)
class ZarrReference:
    location: Location
    node: Node
    is_published: bool = True
    """If not, the store has no metadata of the array's own, and the node stands in for it."""

    @contextmanager
    def opened(self) -> Iterator[Indexable]:
        place = self.location.store_path()
        array = (
            zarr.open_array(
                place.store, path=place.path, zarr_format=self.node.zarr_format, mode="r"
            )
            if self.is_published
            else array_over(self.node.document, place)
        )
        yield _with_absent_as_fill(array)


def _with_absent_as_fill(array: zarr.Array[Any]) -> zarr.Array[Any]:
    if getattr(array.config, "read_missing_chunks", True):
        return array
    settings: Any = {"read_missing_chunks": True}
    return array.with_config(settings)


@dataclass(frozen=True)
class HDF5Reference:
    path: str
    name: str
    shape: tuple[int, ...] | None = None
    """If it is larger than the dataset's, as a netCDF variable's may be."""

    @contextmanager
    def opened(self) -> Iterator[Indexable]:
        with open_file(self.path) as file:
            dataset = file[self.name]
            yield _Padded(dataset) if self.shape else decoded_dataset(dataset)


@dataclass(frozen=True, eq=False)
class _Padded:
    dataset: Any

    def __getitem__(self, index: Index) -> HostArray:
        values = decoded_dataset(self.dataset)[index]
        fill = fill_of(self.dataset, values.dtype)
        padded = np.full([span.stop - span.start for span in index], fill, values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        return padded


def values_in(array: Indexable, box: tuple[range, ...], dtype: np.dtype[Any]) -> HostArray:
    """Read a box in the dtype's byte order, as an array even if it has no dimensions."""
    values = np.empty([len(positions) for positions in box], dtype)
    values[...] = array[tuple(slice(positions.start, positions.stop) for positions in box)]
    return values
