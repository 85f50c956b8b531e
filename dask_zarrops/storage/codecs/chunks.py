"""One chunk to and from its stored bytes: directly for common chains, through zarr for the rest."""

import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from zarr.core.buffer.cpu import buffer_prototype

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.chunks import RAW, Decoder
from dask_zarrops.kernels.fill import is_fill
from dask_zarrops.storage.backends.location import Bytes
from dask_zarrops.storage.codecs import chains, compressors, symbols
from dask_zarrops.storage.codecs.chains import Chain, chain_of, named
from dask_zarrops.storage.codecs.filters import split_filters
from dask_zarrops.storage.codecs.shards import sharding_of
from dask_zarrops.storage.metadata.nodes import Document, array_in_memory

_GZIP_MAGIC, _GZIP_HEADER_BYTES = b"\x1f\x8b\x08\x00", 10


class ChunkCodec(ABC):
    def __init__(self, shape: tuple[int, ...], fill: HostArray, names: list[str]) -> None:
        self.shape, self.size, self._fill = shape, prod(shape), fill
        self._gzipped = names[-1:] == ["gzip"]
        raw = set(names) <= {"bytes", "transpose", "shuffle", "crc32c"}
        nbytes = self.size * fill.itemsize
        # Encoding an all-fill chunk is put off until some chunk is small enough to be one.
        self._max_blank_bytes = nbytes + 4 if raw else nbytes // 16 + 1024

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
        """Whether these are the bytes of an all-fill chunk, which decode to fill again."""
        if not 0 < len(data) <= self._max_blank_bytes or len(data) != len(self.blank):
            return False
        if self._gzipped and data[:4] == _GZIP_MAGIC:  # The header holds the time of writing.
            return self.blank.startswith(data[_GZIP_HEADER_BYTES:], _GZIP_HEADER_BYTES)
        return self.blank.startswith(data)

    @cached_property
    def blank(self) -> bytes:
        """The bytes of an all-fill chunk; none if a lossy filter gives other values the same."""
        with suppress(Exception), np.errstate(all="ignore"):  # Decoding will report a bad codec.
            data = bytes(self.encode(np.broadcast_to(self._fill.reshape(()), self.shape)))
            self.decode_into(data, decoded := np.empty(self.size, self._fill.dtype))
            if is_fill(decoded, self._fill[0]):
                return data
        return b""


class DirectCodec(ChunkCodec):
    """Runs, without zarr, any of: a transpose, a byte swap, a shuffle, one compressor, a crc32c."""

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
        self.order, self._inverse = order, tuple(np.argsort(order))
        self._stored_shape = tuple(shape[axis] for axis in order)
        self._stored_dtype = fill.dtype.newbyteorder(byte_order)
        self._swapped = not self._stored_dtype.isnative
        self._compressor, self._has_crc32c = compressor, "crc32c" in names
        self._shuffled = "shuffle" in names
        self.shuffled_size = fill.itemsize if self._shuffled else 1
        """The number of planes that the bytes of the values are stored in."""
        self.stores_plain_values = not (self._swapped or self._shuffled or self._has_crc32c)
        """Whether the compressor alone stands between the stored bytes and the decoded array."""
        self.signature = (
            (shape, order, self._stored_dtype, self._shuffled, self._has_crc32c),
            compressor.signature,
        )
        """Equal for codecs that read each other's bytes, whichever format describes them."""

    def decode_into(self, data: Bytes, out: HostArray) -> None:
        if self._has_crc32c:
            data = compressors.without_crc32c(data)
        self._compressor.decode_into(data, out.view(np.uint8))
        if self._shuffled:
            planes = out.view(np.uint8).reshape(out.itemsize, -1).copy()
            for byte, plane in enumerate(planes):
                out.view(np.uint8)[byte :: out.itemsize] = plane
        if self._swapped:
            out.byteswap(inplace=True)

    @property
    def decoder(self) -> Decoder | None:
        """The C function that decodes a chunk, but for any shuffle, if there is one to be had."""
        if self._swapped or self._has_crc32c:
            return None
        signature = self._compressor.signature
        return symbols.decoder_for(signature[0]) if signature else Decoder(RAW)

    def looks_whole(self, data: Bytes) -> bool:
        if self._has_crc32c:
            data = compressors.without_crc32c(data)
        return self._compressor.looks_whole(data, self.size * self._fill.itemsize)

    def shaped(self, decoded: HostArray) -> HostArray:
        return decoded.reshape(self._stored_shape).transpose(self._inverse)

    def shaped_as(self, flat: HostArray, shape: tuple[int, ...]) -> HostArray:
        """As ``shaped``, for values of another shape whose axes lie in memory as a chunk's do."""
        return flat.reshape([shape[axis] for axis in self.order]).transpose(self._inverse)

    def encode(self, chunk: HostArray) -> Bytes:
        stored = np.ascontiguousarray(chunk.transpose(self.order), self._stored_dtype)
        stored = stored.reshape(-1)
        if self._shuffled:
            stored = stored.view(np.uint8).reshape(-1, stored.itemsize).T.ravel().view(stored.dtype)
        data = self._compressor.encode(stored)
        return compressors.with_crc32c(data) if self._has_crc32c else data


class ZarrCodec(ChunkCodec):
    """Any chain that zarr runs, by way of an in-memory array of one chunk."""

    def __init__(self, document: Document, fill: HostArray) -> None:
        super().__init__(tuple(document["shape"]), fill, _names_in(document))
        self._chain = chain_of(document)
        self._documents = {"encode": document, "decode": chains.with_inner_codecs(document)}
        self._inner = _direct_codec(self._documents["decode"], fill)
        """If nothing is left for zarr once the compressors and checksums are undone."""
        self._max_bytes = chains.max_encoded_bytes(self._chain, self.shape, fill.itemsize)
        self._per_thread = threading.local()

    def decode_into(self, data: Bytes, out: HostArray) -> None:
        if not len(data):
            raise ValueError("it is empty")
        data = _unwrapped(self._chain, data, self.shape, self._max_bytes)
        if self._inner:
            return self._inner.decode_into(data, out)
        array, objects, key = self._scratch("decode")
        objects[key] = buffer_prototype.buffer.from_bytes(bytes(data))
        try:
            self.shaped(out)[...] = array.get_basic_selection(..., prototype=buffer_prototype)
        finally:
            objects.clear()

    def shaped(self, decoded: HostArray) -> HostArray:
        return self._inner.shaped(decoded) if self._inner else super().shaped(decoded)

    def encode(self, chunk: HostArray) -> Bytes:
        array, objects, key = self._scratch("encode")
        array.set_basic_selection(..., np.asarray(chunk, order="C"), prototype=buffer_prototype)
        return objects.pop(key).to_bytes()

    def _scratch(self, purpose: str) -> tuple[Any, dict[str, Any], str]:
        if not hasattr(self._per_thread, purpose):
            objects: dict[str, Any] = {}
            array = array_in_memory(self._documents[purpose], objects)
            array = array.with_config({"write_empty_chunks": True})
            key = array.metadata.encode_chunk_key((0,) * len(self.shape))
            setattr(self._per_thread, purpose, (array, objects, key))
        return getattr(self._per_thread, purpose)


class FilteredCodec(ZarrCodec):
    """Decodes without zarr, whose hand-offs between threads take longer than these filters do."""

    def __init__(
        self, document: Document, fill: HostArray, filters: list[Any], stored: ChunkCodec
    ) -> None:
        super().__init__(document, fill)
        self._filters, self._stored = filters, stored

    def decode_into(self, data: Bytes, out: HostArray) -> None:
        values = np.empty(self.size, self._stored._fill.dtype)
        self._stored.decode_into(data, values)
        for codec in reversed(self._filters):
            values = codec.decode(values)
        out[:] = values.view(out.dtype)

    def shaped(self, decoded: HostArray) -> HostArray:
        return self._stored.shaped(decoded)


def _unwrapped(chain: Chain, data: Bytes, shape: tuple[int, ...], max_bytes: int) -> Bytes:
    """What is left for zarr to decode, once the chunks of a shard in it are seen to be bounded."""
    data = chains.unwrapped(chain, data, prod(shape), max_bytes)
    name, config = chain[chains.inner_length(chain) - 1] if chain else ("", {})
    if name == "sharding_indexed":
        for transpose in (options for name, options in chain if name == "transpose"):
            shape = tuple(shape[axis] for axis in transpose["order"])
        inner = [named(codec) for codec in config["codecs"]]
        if sharding := sharding_of(config, shape):
            room = max_bytes
            for chunk in sharding.chunks_in(memoryview(data)):
                room -= len(_unwrapped(inner, chunk, tuple(config["chunk_shape"]), max(0, room)))
    return data


def codec_for(document: Document, fill: HostArray) -> ChunkCodec:
    """The codec for an array of exactly one chunk."""
    direct = _direct_codec(document, fill)
    return direct or _filtered_codec(document, fill) or ZarrCodec(document, fill)


def _filtered_codec(document: Document, fill: HostArray) -> FilteredCodec | None:
    filters, rest, dtype = split_filters(document, fill.dtype)
    stored_fill = np.zeros(1, dtype)
    if not filters or not _direct_codec(chains.with_inner_codecs(rest), stored_fill):
        return None
    stored = _direct_codec(rest, stored_fill) or ZarrCodec(rest, stored_fill)
    return FilteredCodec(document, fill, filters, stored)


def _direct_codec(document: Document, fill: HostArray) -> DirectCodec | None:
    shape, chain = tuple(document["shape"]), chain_of(document)
    order = tuple(range(len(shape)))
    if fill.dtype.kind not in "biufc":
        return None
    if document["zarr_format"] == 2:
        order = order[::-1] if document.get("order") == "F" else order
        byte_order = np.dtype(document["dtype"]).byteorder
    else:
        if chain[0][0] == "transpose":
            order = tuple(chain.pop(0)[1]["order"])
        name, config = chain.pop(0)
        if name != "bytes":
            return None
        byte_order = ">" if config.get("endian") == "big" else "<"
        chain = chain[:-1] if chain and chain[-1][0] == "crc32c" else chain
    chain = [(chains.plain_name(name), config) for name, config in chain]
    if chain[:1] == [("shuffle", {"elementsize": fill.itemsize})]:
        chain.pop(0)
    compressor = compressors.compressor_for(*chain[0]) if chain else compressors.UNCOMPRESSED
    if compressor is None or len(chain) > 1:
        return None
    return DirectCodec(shape, fill, _names_in(document), order, byte_order, compressor)


def _names_in(document: Document) -> list[str]:
    return [chains.plain_name(name) for name, _ in chain_of(document)]
