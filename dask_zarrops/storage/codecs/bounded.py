"""Undoing compressors within a limit, since a few stored bytes can stand for gigabytes."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numcodecs

from dask_zarrops.storage.backends.location import Bytes

_PIECE_BYTES = 1 << 20
_ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"

_STREAMS: dict[str, Callable[[io.BytesIO, dict[str, Any]], Any]] = {
    "bz2": lambda file, _: bz2.BZ2File(file),
    "gzip": lambda file, _: gzip.GzipFile(fileobj=file),
    "zstd": lambda file, _: _zstd_stream(file),
    "lzma": lambda file, config: lzma.LZMAFile(  # noqa: SIM115
        file,
        format=config.get("format", lzma.FORMAT_XZ),
        filters=config.get("filters") if config.get("format") == lzma.FORMAT_RAW else None,
    ),
}
_STATED_AT = {"blosc": 4, "lz4": 0}
"""The offset in the header of the decoded length, which takes four bytes."""

COMPRESSORS = frozenset({*_STREAMS, *_STATED_AT, "zlib"})


def decompressed(name: str, config: dict[str, Any], data: Bytes, max_bytes: int) -> Bytes:
    """Undo one compressor. Raises ValueError rather than make much more than ``max_bytes``."""
    too_large = ValueError(f"it decodes to more than {max_bytes} bytes, which no chunk here can")
    if name in _STATED_AT:
        if int.from_bytes(data[_STATED_AT[name] :][:4], "little") > max_bytes:
            raise too_large
        if name == "blosc":
            blosc_decoded_bytes(data)
        return numcodecs.get_codec({"id": name}).decode(data)
    if name == "zlib":
        inflating = zlib.decompressobj()
        pieces = [inflating.decompress(data, max_bytes + 1)]
        if not inflating.eof and len(pieces[0]) <= max_bytes:
            raise ValueError("its deflate stream is cut short")
    else:
        pieces, room = [], max_bytes + 1
        with _STREAMS[name](io.BytesIO(data), config) as stream:
            while room and (piece := stream.read(min(room, _PIECE_BYTES))):
                pieces.append(piece)
                room -= len(piece)
    if sum(map(len, pieces)) > max_bytes:
        raise too_large
    return b"".join(pieces)


def _zstd_stream(file: io.BytesIO) -> Any:
    """Open a Zstd stream with any window, as zarr does. The default refuses one over 128 MiB."""
    zstd = import_module(_ZSTD_MODULE)
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdFile(file, options={window: window.bounds()[1]})


def blosc_decoded_bytes(data: Bytes) -> int:
    """The decoded length that a Blosc header states, once its stored length is checked."""
    if len(data) < 16:
        raise ValueError(f"its {len(data)} bytes are too few for a Blosc header")
    if (stored_bytes := int.from_bytes(data[12:16], "little")) > len(data):
        raise ValueError(f"it has {len(data)} bytes but its Blosc header says {stored_bytes}")
    return int.from_bytes(data[4:8], "little")
