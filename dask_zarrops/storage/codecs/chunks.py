"""One chunk to and from its stored bytes: directly for common chains, through zarr for the rest."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from zarr.core.buffer.cpu import buffer_prototype

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.storage.backends.location import Bytes
from dask_zarrops.storage.codecs import compressors
from dask_zarrops.storage.metadata.nodes import Document, array_in_memory

_GZIP_MAGIC, _GZIP_HEADER_BYTES = b"\x1f\x8b\x08\x00", 10


class ChunkCodec(ABC):
    stores_plain_values = False
    """Whether the compressor alone stands between the stored bytes and the decoded array."""

    def __init__(self, shape: tuple[int, ...], fill: HostArray, names: list[str]) -> None:
        self.shape, self.size, self._fill = shape, prod(shape), fill
        self._gzipped = names[-1:] == ["gzip"]
        raw = set(names) <= {"bytes", "transpose", "shuffle", "crc32c"}
        nbytes = self.size * fill.itemsize
        # Encoding an all-fill chunk is put off until some chunk is small enough to be one.
        self._most_blank_bytes = nbytes + 4 if raw else nbytes // 16 + 1024

    @abstractmethod
    def decode_into(self, data: Bytes, out: HostArray) -> None:
        """Fill a flat array of a chunk's size with its values, in the order that suits the codec."""

    def shaped(self, decoded: HostArray) -> HostArray:
        """A view of what ``decode_into`` left, as the chunk."""
        return decoded.reshape(self.shape)

    def looks_whole(self, data: Bytes) -> bool:
        """Whether a quick look shows a complete chunk. If not, only decoding can tell."""
        return False

    @abstractmethod
    def encode(self, chunk: HostArray) -> Bytes: ...

    def is_blank(self, data: Bytes) -> bool:
        """Whether these are the bytes that an all-fill chunk encodes to."""
        if not 0 < len(data) <= self._most_blank_bytes or len(data) != len(self._blank):
            return False
        if self._gzipped and data[:4] == _GZIP_MAGIC:  # The header holds the time of writing.
            return self._blank.startswith(data[_GZIP_HEADER_BYTES:], _GZIP_HEADER_BYTES)
        return self._blank.startswith(data)

    @cached_property
    def _blank(self) -> bytes:
        try:
            return bytes(self.encode(np.broadcast_to(self._fill.reshape(()), self.shape)))
        except Exception:  # Such as a codec that is not installed, which decoding will report.
            return b""


class DirectCodec(ChunkCodec):
    """Each optional: a transpose, a byte swap, a byte shuffle, one compressor, a crc32c."""

    def __init__(
        self,
        shape: tuple[int, ...],
        fill: HostArray,
        names: list[str],
        order: tuple[int, ...],
        byte_order: Any,
        compressor: compressors.Compressor,
    ) -> None:
        super().__init__(shape, fill, names)
        self._order, self._inverse = order, tuple(np.argsort(order))
        self._stored_shape = tuple(shape[axis] for axis in order)
        self._stored_dtype = fill.dtype.newbyteorder(byte_order)
        self._swapped = not self._stored_dtype.isnative
        self._compressor, self._checked = compressor, "crc32c" in names
        self._shuffled = "shuffle" in names
        self.stores_plain_values = not (self._swapped or self._shuffled or self._checked)
        self.recipe = (
            (shape, order, self._stored_dtype, self._shuffled, self._checked),
            compressor.recipe,
        )
        """Equal for codecs that read each other's bytes, whichever format describes them."""

    def decode_into(self, data: Bytes, out: HostArray) -> None:
        if self._checked:
            data = compressors.without_crc32c(data)
        self._compressor.decode_into(data, out.view(np.uint8))
        if self._shuffled:
            planes = out.view(np.uint8).reshape(out.itemsize, -1).copy()
            for byte, plane in enumerate(planes):
                out.view(np.uint8)[byte :: out.itemsize] = plane
        if self._swapped:
            out.byteswap(inplace=True)

    def looks_whole(self, data: Bytes) -> bool:
        if self._checked:
            data = compressors.without_crc32c(data)
        return self._compressor.looks_whole(data, self.size * self._fill.itemsize)

    def shaped(self, decoded: HostArray) -> HostArray:
        return decoded.reshape(self._stored_shape).transpose(self._inverse)

    def encode(self, chunk: HostArray) -> Bytes:
        stored = np.ascontiguousarray(chunk.transpose(self._order), self._stored_dtype)
        stored = stored.reshape(-1)
        if self._shuffled:
            stored = stored.view(np.uint8).reshape(-1, stored.itemsize).T.ravel().view(stored.dtype)
        data = self._compressor.encode(stored)
        return compressors.with_crc32c(data) if self._checked else data


class ZarrCodec(ChunkCodec):
    """Any chain that zarr runs, by way of an in-memory array of one chunk."""

    def __init__(self, document: Document, fill: HostArray, names: list[str]) -> None:
        super().__init__(tuple(document["shape"]), fill, names)
        self._document = document
        self._outermost = [name for name in names if name != "crc32c"][-1:]
        self._checksums = 4 * (names[-1:] == ["crc32c"])
        self._per_thread = threading.local()

    def decode_into(self, data: Bytes, out: HostArray) -> None:
        if not len(data):
            raise ValueError("it is empty")
        if self._outermost in (["blosc"], ["numcodecs.blosc"]):
            compressors.blosc_decoded_bytes(data[: len(data) - self._checksums])
        array, objects, key = self._scratch()
        objects[key] = buffer_prototype.buffer.from_bytes(bytes(data))
        try:
            self.shaped(out)[...] = array.get_basic_selection(..., prototype=buffer_prototype)
        finally:
            objects.clear()

    def encode(self, chunk: HostArray) -> Bytes:
        array, objects, key = self._scratch()
        array.set_basic_selection(..., np.asarray(chunk, order="C"), prototype=buffer_prototype)
        return objects.pop(key).to_bytes()

    def _scratch(self) -> tuple[Any, dict[str, Any], str]:
        if not hasattr(self._per_thread, "scratch"):
            objects: dict[str, Any] = {}
            array = array_in_memory(self._document, objects)
            array = array.with_config({"write_empty_chunks": True})
            key = array.metadata.encode_chunk_key((0,) * len(self.shape))
            self._per_thread.scratch = array, objects, key
        return self._per_thread.scratch


def named(codec: Document | str) -> tuple[str, Document]:
    """A codec's name and configuration, from either format."""
    if isinstance(codec, str):
        return codec, {}
    if "id" in codec:
        return codec["id"], {key: value for key, value in codec.items() if key != "id"}
    return codec["name"], codec.get("configuration") or {}


def chain_of(document: Document) -> list[tuple[str, Document]]:
    if document["zarr_format"] == 3:
        return [named(codec) for codec in document["codecs"]]
    chain = [*(document.get("filters") or []), document.get("compressor")]
    return [named(codec) for codec in chain if codec]


def codec_names(chain: list[tuple[str, Document]]) -> Iterator[str]:
    """Every name in a chain, those inside shards included."""
    for name, config in chain:
        yield name
        nested = [*config.get("codecs", []), *config.get("index_codecs", [])]
        yield from codec_names([named(codec) for codec in nested])


def codec_for(document: Document, fill: HostArray) -> ChunkCodec:
    """The codec for an array of exactly one chunk."""
    names = [name for name, _ in chain_of(document)]
    direct = _direct_codec(document, fill, names) if fill.dtype.kind in "biufc" else None
    return direct or ZarrCodec(document, fill, names)


def _direct_codec(document: Document, fill: HostArray, names: list[str]) -> DirectCodec | None:
    shape, chain = tuple(document["shape"]), chain_of(document)
    order = tuple(range(len(shape)))
    if document["zarr_format"] == 2:
        if chain[:1] == [("shuffle", {"elementsize": fill.itemsize})]:
            chain.pop(0)
        if "crc32c" in names:
            return None
        order = order[::-1] if document.get("order") == "F" else order
        byte_order = np.dtype(document["dtype"]).byteorder
    else:
        if chain[0][0] == "transpose":
            order = tuple(chain.pop(0)[1]["order"])
        name, config = chain.pop(0)
        if name != "bytes":
            return None
        byte_order = ">" if config.get("endian") == "big" else "<"
        chain = chain[:-1] if names[-1] == "crc32c" else chain
    compressor = compressors.compressor_for(*chain[0]) if chain else compressors.UNCOMPRESSED
    if compressor is None or len(chain) > 1:
        return None
    return DirectCodec(shape, fill, names, order, byte_order, compressor)
