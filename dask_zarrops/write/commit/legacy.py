"""The fingerprints in progress records that have no phase, so that those writes still resume.

What is hashed here is a stored format, and must not follow changes elsewhere in the package.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dask.array.core import normalize_chunks
from dask.base import tokenize

from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends import stores
from dask_zarrops.storage.backends.location import Readable
from dask_zarrops.storage.backends.store import StoreBackend
from dask_zarrops.storage.grid import whole
from dask_zarrops.storage.metadata.nodes import Node


@dataclass(frozen=True)
class _Verbatim:
    token: object

    def __dask_tokenize__(self) -> object:
        return self.token


def of_to_zarr(
    source: str | StoredArray, read: Sequence[Readable], layout: object, blocks: object
) -> str:
    """``source`` is a dask array's name, and ``read`` what its layers visibly read."""
    if isinstance(source, StoredArray):
        read, source = [source.location], _name_of(source)
    stamps = sorted(repr((_address(place), place.stamp())) for place in read)
    return tokenize(source, stamps, layout, blocks)


def of_copy(
    arrays: Sequence[StoredArray],
    nodes: Mapping[str, Node],
    masks: Mapping[str, Any],
    batch_bytes: int,
    write_empty: bool,
) -> str:
    places = [array.location for array in arrays]
    return tokenize(
        [(_address(p) if isinstance(p, StoreBackend) else p.label, p.stamp()) for p in places],
        [array.layout for array in arrays],
        {path: node.objects() for path, node in nodes.items()},
        masks,
        (batch_bytes, write_empty),
    )


def _address(place: Readable) -> str:
    if not isinstance(place, StoreBackend):
        return place.place.path
    return f"{stores.address_of(place.store)}/{place.store_path().path}".rstrip("/")


def _name_of(array: StoredArray) -> str:
    place, layout = array.location, array.layout
    token: object = "folder", place.label
    if isinstance(place, StoreBackend):
        options = repr(stores.options_of(place.store))
        token = _address(place), tokenize(type(place.store).__name__, options, None)
    axes = tuple(range(len(layout.shape)))
    segment = (token, layout.__dask_tokenize__()), whole(layout.shape), axes, (0,) * len(axes)
    view = _Verbatim((repr((layout.shape, (segment,))), [(tokenize(None, [], {}),)]))
    chunks = normalize_chunks(layout.chunk_shape, layout.shape, dtype=layout.dtype)
    return f"zarr-read-{tokenize(view, chunks, None)}"
