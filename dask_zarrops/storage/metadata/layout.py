"""How one array is cut into objects and encoded, derived from its metadata alone."""

import json
import re
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy as np
from tlz import dissoc

from dask_zarrops.errors import SourceError
from dask_zarrops.kernels.blocks import HostArray, native
from dask_zarrops.storage.codecs.chains import chain_of, codec_names, max_encoded_bytes, named
from dask_zarrops.storage.codecs.chunks import codec_for
from dask_zarrops.storage.codecs.shards import sharding_of
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.metadata.nodes import Document, Node, array_in_memory, node_of

_MAX_ELEMENT_BYTES = 16 << 20


class IrregularGridError(SourceError):
    """The chunk grid is one that only zarr itself can read."""


class Layout:
    """An array's grid, codecs and fill value.

    An *object* is what one key holds: a shard, or a chunk of an array without shards.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self.document = document = json.loads(text)
        chain = chain_of(document)
        if any(name.endswith("pickle") for name in codec_names(chain)):
            raise SourceError("it uses the pickle codec, which can run any code and is never run")
        if document["zarr_format"] == 3 and document["chunk_grid"]["name"] != "regular":
            raise IrregularGridError(f"its chunk grid is {document['chunk_grid']['name']}")
        _check_element_size(document)
        self._array = array = array_in_memory(document, {})
        self.shape: tuple[int, ...] = array.shape
        self.declared_dtype = np.dtype(array.dtype)
        self.dtype = native(self.declared_dtype)
        self.key_of = array.metadata.encode_chunk_key
        self.key_template: str | None = None
        """Gives a key when it is formatted with ``%`` and the object's numbers."""
        if named(document.get("chunk_key_encoding", "v2"))[0] in ("default", "v2"):
            self.key_template = self.key_of((1,) * len(self.shape)).replace("1", "%d")
        self.has_fill = array.fill_value is not None
        self.fill = np.zeros(1, self.dtype)
        # Without a fill value, zarr reads the dtype's default: zero, or NaT, or an empty string.
        default: Any = array.metadata.dtype
        self.fill[0] = array.fill_value if self.has_fill else default.default_scalar()
        self.object_shape = self.chunk_shape = _object_shape(document)
        self.sharding = None
        if len(chain) == 1 and chain[0][0] == "sharding_indexed":
            self.sharding = sharding_of(chain[0][1], self.object_shape)
        if self.sharding:
            self.chunk_shape = tuple(chain[0][1]["chunk_shape"])
            document = {**document, "codecs": chain[0][1]["codecs"]}
        self.codec = codec_for(_single_chunk(document, self.chunk_shape), self.fill)
        self.chunk_bytes = prod(self.chunk_shape) * self.dtype.itemsize
        self.object_bytes = prod(self.object_shape) * self.dtype.itemsize
        self.max_object_bytes = max_encoded_bytes(chain, self.object_shape, self.dtype.itemsize)

    @cached_property
    def encoding(self) -> str:
        """Equal for layouts whose keys and bytes mean the same, however they are spelled."""
        document = node_of(self._array).document
        return json.dumps(
            dissoc(document, "shape", "attributes", "dimension_names"), sort_keys=True
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _layout_from, (self._text,)

    def __dask_tokenize__(self) -> object:
        return self._text

    def object_region(self, numbers: tuple[int, ...]) -> Region:
        """The positions in one object, without those beyond the array's edge."""
        return tuple(
            range(number * length, min((number + 1) * length, end))
            for number, length, end in zip(numbers, self.object_shape, self.shape)
        )

    def blank(self, shape: tuple[int, ...]) -> Any:
        """A block of fill that takes no memory."""
        return np.broadcast_to(self.fill.reshape(()), shape)

    def padded(self, values: HostArray) -> HostArray:
        """Return a new chunk that begins with these values and is fill in the rest."""
        chunk = np.array(self.blank(self.chunk_shape), order="C")
        chunk[tuple(map(slice, values.shape))] = values
        return chunk


def layout_of(node: Node) -> Layout:
    return _layout_from(json.dumps({**node.document, "attributes": {}}, sort_keys=True))


@lru_cache(maxsize=32)
def _layout_from(text: str) -> Layout:
    return Layout(text)


def _object_shape(document: Document) -> tuple[int, ...]:
    if document["zarr_format"] == 2:
        sizes = document["chunks"]
    else:
        sizes = document["chunk_grid"]["configuration"]["chunk_shape"]
    if any(size < 1 and length for size, length in zip(sizes, document["shape"], strict=True)):
        raise SourceError(f"its chunks have the shape {sizes}")
    return tuple(max(1, size) for size in sizes)


def _check_element_size(document: Document) -> None:
    """Refuse an absurd dtype before zarr allocates a fill value of it."""
    described = document["dtype" if document["zarr_format"] == 2 else "data_type"]
    if any(
        int(size) > _MAX_ELEMENT_BYTES for size in re.findall(r"\d+", _without_names(described))
    ):
        raise SourceError(f"one element of its dtype, {described!r:.80}, would be absurdly large")


def _without_names(described: Any) -> str:
    """The text of a dtype's description, less the names of its fields, which may hold digits."""
    if isinstance(described, dict):
        return " ".join(_without_names(v) for k, v in described.items() if k != "name")
    if isinstance(described, list):
        has_name = described and isinstance(described[0], str)
        return " ".join(map(_without_names, described[1:] if has_name else described))
    return str(described)


def _single_chunk(document: Document, shape: tuple[int, ...]) -> Document:
    if document["zarr_format"] == 2:
        return {**document, "shape": shape, "chunks": shape}
    grid = {"name": "regular", "configuration": {"chunk_shape": shape}}
    return {**document, "shape": shape, "chunk_grid": grid}
