"""The byte codecs that are run directly, with the length checks that numcodecs leaves out.

``decode(out=)`` accepts a short payload and leaves stale bytes behind it, and a truncated Blosc
buffer can decode to wrong values, so every decoder here proves that it filled ``out``.
"""

import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import deflate
import google_crc32c
import numcodecs
import numpy as np
from dask.system import CPU_COUNT
from numcodecs import blosc, zstd

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.storage.backends.location import Bytes
from dask_zarrops.storage.codecs import symbols
from dask_zarrops.storage.codecs.bounded import blosc_decoded_bytes, decompressed

_BLOSC_SHUFFLES = {"noshuffle": 0, "shuffle": 1, "bitshuffle": 2}
_BYTES_PER_THREAD = 16 << 20
"""An array of such large chunks often has fewer than there are threads, so each is shared out."""
_WBITS = {"gzip": 31, "zlib": 15}


@dataclass(frozen=True)
class Compressor:
    encode: Callable[[HostArray], Any]
    decode_into: Callable[[Bytes, HostArray], None]
    """Fills a flat array of bytes exactly, or raises."""
    looks_whole: Callable[[Bytes, int], bool]
    """Whether its framing shows that it is complete and has this many bytes, without decoding."""
    signature: tuple[Any, ...]
    """Equal for compressors whose output can stand in for each other's."""


def compressor_for(name: str, config: dict[str, Any]) -> Compressor | None:
    if name == "blosc":
        shuffle = config.get("shuffle", 1)
        codec = numcodecs.Blosc(**{**config, "shuffle": _BLOSC_SHUFFLES.get(shuffle, shuffle)})
        signature = name, codec.cname, codec.clevel, codec.shuffle, codec.blocksize
        return Compressor(codec.encode, _blosc_into, _blosc_looks_whole, signature)
    if name == "zstd":
        codec = numcodecs.Zstd(**config)
        return Compressor(
            codec.encode, _zstd_into, _zstd_looks_whole, (name, codec.level, codec.checksum)
        )
    if wbits := _WBITS.get(name):
        level = config.get("level", 1)
        return Compressor(
            lambda chunk: zlib.compress(chunk.view("u1").data, level, wbits),
            partial(_inflate_into, name),
            lambda data, size: name == "gzip" and data[-4:] == (size % 2**32).to_bytes(4, "little"),
            (name, level),
        )
    return None


def copy_into(data: Bytes, out: HostArray) -> None:
    _check_decoded(len(data), out)
    out[:] = np.frombuffer(data, np.uint8)


UNCOMPRESSED = Compressor(
    lambda chunk: chunk.view("u1").data, copy_into, lambda data, size: len(data) == size, ()
)


def zlib_as_gzip(data: Bytes, decoded: HostArray) -> bytes:
    """The same deflate stream in gzip's wrapper (RFC 1950 and 1952), without compressing again."""
    values = decoded.view("u1").data
    if deflate.adler32(values) != int.from_bytes(data[-4:]):  # Other bytes follow the stream.
        return bytes(deflate.gzip_compress(values))
    trailer = struct.pack("<II", deflate.crc32(values), decoded.nbytes % 2**32)
    return b"".join([b"\x1f\x8b\x08\0\0\0\0\0\0\xff", data[2:-4], trailer])


def with_crc32c(data: Bytes) -> bytes:
    data = bytes(data)
    return data + google_crc32c.value(data).to_bytes(4, "little")


def without_crc32c(data: Bytes) -> bytes:
    body = bytes(data[:-4])
    if len(data) < 4 or google_crc32c.value(body) != int.from_bytes(data[-4:], "little"):
        raise ValueError("its crc32c checksum does not match")
    return body


def _check_decoded(size: int, out: HostArray) -> None:
    if size != out.size:
        raise ValueError(f"it decodes to {size} bytes, but a chunk has {out.size}")


def blosc_threads(chunk_bytes: int) -> int:
    return max(1, min(CPU_COUNT, chunk_bytes // _BYTES_PER_THREAD))


def _blosc_into(data: Bytes, out: HostArray) -> None:
    _check_decoded(blosc_decoded_bytes(data), out)
    threads = blosc_threads(out.size)
    if not (
        threads > 1
        and (decoder := symbols.decoder_for("blosc"))
        and symbols.decodes(decoder, data, out, threads)
    ):
        blosc.decompress(data, out)


def _blosc_looks_whole(data: Bytes, size: int) -> bool:
    return blosc_decoded_bytes(data) == size


def _zstd_looks_whole(data: Bytes, size: int) -> bool:
    """Whether the blocks of a single frame run exactly to the end (RFC 8878, 3.1.1.2)."""
    stated, at = _zstd_header(data)
    while stated == size and at + 3 <= len(data):
        header = int.from_bytes(data[at : at + 3], "little")
        run_length_block = header >> 1 & 3 == 1
        at += 3 + (1 if run_length_block else header >> 3)
        if header & 1:
            return at + (data[4] & 4) == len(data)
    return False


def _zstd_into(data: Bytes, out: HostArray) -> None:
    size, _ = _zstd_header(data)
    if size is not None and size >= out.size:
        _check_decoded(size, out)
        zstd.decompress(data, out)
    else:  # Streamed, or in several frames.
        copy_into(decompressed("zstd", {}, data, out.size), out)


def _zstd_header(data: Bytes) -> tuple[int | None, int]:
    """The first frame's decoded size, if stated, and its header's length (RFC 8878, 3.1.1.1)."""
    if len(data) < 6:
        raise ValueError(f"its {len(data)} bytes are too few for a Zstd frame")
    if data[:4] != b"\x28\xb5\x2f\xfd":
        return None, 0
    descriptor = data[4]
    single_segment = descriptor >> 5 & 1
    width = (single_segment, 2, 4, 8)[descriptor >> 6]
    start = 6 - single_segment + (0, 1, 2, 4)[descriptor & 3]
    size = int.from_bytes(data[start : start + width], "little") + 256 * (width == 2)
    return size if width else None, start + width


def _inflate_into(name: str, data: Bytes, out: HostArray) -> None:
    """Inflate by libdeflate, which is twice as fast, or else by zlib.

    Only zlib can say what is wrong, or take several gzip members.
    """
    if (decoder := symbols.decoder_for(name)) and symbols.decodes(decoder, data, out):
        return
    wbits = _WBITS[name]
    stream = zlib.decompressobj(wbits)
    decoded: Bytes = stream.decompress(data, out.size + 1)
    if not stream.eof and len(decoded) <= out.size:
        raise ValueError("its deflate stream is cut short")
    if stream.unused_data and name == "gzip":  # Several gzip members.
        decoded = decompressed("gzip", {}, data, out.size)
    copy_into(decoded, out)
