"""The C decoders inside numcodecs' and deflate's extension modules.

Their symbols are no public API, and some wheels hide them. So each is tried once on a known
buffer, and is used only if it decodes that and refuses to fit it into less room.
"""

import ctypes
import zlib
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numcodecs
import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.chunks import BLOSC, DEFLATE, ZSTD, Decoder
from dask_zarrops.storage.backends.location import Bytes


class _Library(NamedTuple):
    kind: int
    module: str
    symbols: tuple[str, ...]
    encode: Callable[[bytes], Any]


_DEFLATE_CONTEXT = "libdeflate_alloc_decompressor", "libdeflate_free_decompressor"
_LIBRARIES = {
    "blosc": _Library(
        BLOSC, "numcodecs.blosc", ("blosc_decompress_ctx",), numcodecs.Blosc().encode
    ),
    "zstd": _Library(
        ZSTD,
        "numcodecs.zstd",
        ("ZSTD_decompressDCtx", "ZSTD_createDCtx", "ZSTD_freeDCtx"),
        numcodecs.Zstd().encode,
    ),
    "gzip": _Library(
        DEFLATE,
        "deflate._deflate",
        ("libdeflate_gzip_decompress_ex", *_DEFLATE_CONTEXT),
        numcodecs.GZip().encode,
    ),
    "zlib": _Library(
        DEFLATE,
        "deflate._deflate",
        ("libdeflate_zlib_decompress_ex", *_DEFLATE_CONTEXT),
        zlib.compress,
    ),
}
_KNOWN = bytes(range(64)) * 32


@cache
def decoder_for(name: str) -> Decoder | None:
    kind, module, symbols, encode = _LIBRARIES[name]
    try:
        library = ctypes.CDLL(import_module(module).__file__)
        addresses = (ctypes.cast(library[symbol], ctypes.c_void_p).value for symbol in symbols)
        decoder = Decoder(kind, *map(int, filter(None, addresses)))
    except (ImportError, OSError, AttributeError):
        return None
    data, out = encode(_KNOWN), np.zeros(len(_KNOWN), np.uint8)
    works = decodes(decoder, data, out) and out.tobytes() == _KNOWN
    return decoder if works and not decodes(decoder, data, out[:-1]) else None


def decodes(decoder: Decoder, data: Bytes, out: HostArray, threads: int = 1) -> bool:
    """Whether the data gave exactly these bytes. A Blosc header must have been checked.

    Only Blosc can use several threads.
    """
    held, taken = np.frombuffer(data, np.uint8), ctypes.c_size_t()
    source, target = (held.ctypes.data, held.size), (out.ctypes.data, out.size)
    if decoder.kind == BLOSC:
        return _called(decoder.decode, ctypes.c_int, source[0], *target, threads) == out.size
    if not (context := _called(decoder.create_context, ctypes.c_size_t)):
        raise MemoryError
    try:
        if decoder.kind == ZSTD:
            return _called(decoder.decode, ctypes.c_size_t, context, *target, *source) == out.size
        arguments = context, *source, *target, ctypes.addressof(taken), 0
        return _called(decoder.decode, ctypes.c_int, *arguments) == 0 and taken.value == held.size
    finally:
        _called(decoder.free_context, None, context)


def _called(address: int, result: Any, *words: int) -> int:
    return ctypes.CFUNCTYPE(result, *[ctypes.c_size_t] * len(words))(address)(*words)
