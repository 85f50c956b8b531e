"""Fetching, decoding and counting a run of local chunks in one call, without the GIL. POSIX only."""

import errno
import os
import sys
import time
from typing import Any

import numpy as np
from numba import carray, types

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.chunks import (
    BLANK,
    BLOSC,
    DECLINED,
    DECODED,
    DEFLATE,
    IS_UNREAD,
    MISSING,
    WINDOW,
    ZSTD,
    Buffers,
    ChunkRun,
    Encoding,
    Shares,
    Window,
)
from dask_zarrops.kernels.cpu.addresses import address_of, call_at, memmove, pointer_to
from dask_zarrops.kernels.cpu.compiling import compiled
from dask_zarrops.kernels.cpu.counting_loops import count_values

_int, _word = types.int32, types.intp
_open = types.ExternalFunction("open", _int(_word, _int))
_close = types.ExternalFunction("close", _int(_int))
_pread = types.ExternalFunction("pread", _word(_int, _word, _word, _word))
_readlink = types.ExternalFunction("readlink", _word(_word, _word, _word))
_memcmp = types.ExternalFunction("memcmp", _int(_word, _word, _word))
_clock_gettime = types.ExternalFunction("clock_gettime", _int(_int, _word))
_errno_at = types.ExternalFunction(
    "__error" if sys.platform == "darwin" else "__errno_location", types.CPointer(_int)()
)

_READING = os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK
_CLOCK, _NO_SUCH_FILE = time.CLOCK_MONOTONIC, errno.ENOENT
_BLOSC_HEADER_BYTES = 16

FETCH, DECODE, KERNEL, FETCHED = range(4)
"""The places in ``totals``: three of nanoseconds, and one of bytes."""


@compiled()
def _now(words: HostArray) -> int:
    _clock_gettime(_CLOCK, address_of(words))
    return words[0] * 1_000_000_000 + words[1]


@compiled()
def _fetch(descriptor: int, offset: int, length: int, stored: HostArray) -> int:
    """The number of bytes read, or -1 if that is not all that was wanted."""
    size, most = 0, stored.size if length < 0 else min(length, stored.size)
    while size < most:
        more = _pread(descriptor, address_of(stored) + size, most - size, offset + size)
        if more <= 0:
            return size if more == 0 and length < 0 else -1
        size += more
    return size if size == length else -1


@compiled(inline="always")
def _little_endian(stored: HostArray, at: int) -> Any:
    number = np.int64(0)
    for byte in range(4):
        number |= np.int64(stored[at + byte]) << 8 * byte
    return number


@compiled()
def _decode(
    encoding: Encoding,
    context: int,
    stored: HostArray,
    size: int,
    out: int,
    out_bytes: int,
    words: HostArray,
) -> bool:
    """Decode a chunk, and say whether exactly ``out_bytes`` came of it.

    Blosc trusts its header, so that is checked first.
    """
    decoder, source = encoding.decoder, address_of(stored)
    if decoder.kind == BLOSC:
        if size < _BLOSC_HEADER_BYTES or _little_endian(stored, 12) > size:
            return False
        if _little_endian(stored, 4) != out_bytes:
            return False
        decoded = call_at(decoder.decode, (source, out, out_bytes, encoding.threads))
        return np.int32(decoded) == out_bytes
    if decoder.kind == ZSTD:
        return call_at(decoder.decode, (context, out, out_bytes, source, size)) == out_bytes
    if decoder.kind == DEFLATE:  # With no place for the decoded length, a shorter one fails.
        arguments = context, source, size, out, out_bytes, address_of(words), 0
        return np.int32(call_at(decoder.decode, arguments)) == 0 and words[0] == size
    if size == out_bytes:
        memmove(out, source, size)
    return size == out_bytes


@compiled(inline="always")
def _interleave(shuffled: HostArray, out: HostArray, planes: int) -> None:
    count = np.uint64(shuffled.size // planes)
    for i in range(count):
        for plane in range(np.uint64(planes)):
            out[i * np.uint64(planes) + plane] = shuffled[plane * count + i]


@compiled()
def _unshuffle(shuffled: HostArray, address: int, planes: int) -> None:
    """Interleave the planes of bytes. LLVM vectorises that only where their number is a constant."""
    out = carray(pointer_to(address), shuffled.size, np.uint8)
    if planes == 2:
        _interleave(shuffled, out, 2)
    elif planes == 4:
        _interleave(shuffled, out, 4)
    elif planes == 8:
        _interleave(shuffled, out, 8)
    else:
        _interleave(shuffled, out, planes)


@compiled()
def _copy_box(chunk: int, shape: HostArray, crop: HostArray, out: int, room: HostArray) -> int:
    """Copy a box of a chunk to ``out``, in an array of shape ``room``, and give the box's bytes.

    Trailing axes that are whole on both sides are copied as one row. Rows go in rising order and
    never move up, so a chunk can be cropped where it lies.
    """
    axis, stride = shape.size - 1, 1
    while axis and crop[axis, 1] - crop[axis, 0] == shape[axis] == room[axis]:
        stride *= shape[axis]
        axis -= 1
    length, planes = (crop[axis, 1] - crop[axis, 0]) * stride, 1
    rows = crop[axis - 1, 1] - crop[axis - 1, 0] if axis else 1
    for outer in range(axis - 1):
        planes *= crop[outer, 1] - crop[outer, 0]
    row_step, out_row_step = shape[axis] * stride, room[axis] * stride
    for plane in range(planes):
        source, target, rest = chunk + crop[axis, 0] * stride, out, plane * rows
        step, out_step = row_step, out_row_step
        for outer in range(axis - 1, -1, -1):
            rest, place = divmod(rest, crop[outer, 1] - crop[outer, 0])
            source, target = source + (crop[outer, 0] + place) * step, target + place * out_step
            step, out_step = step * shape[outer], out_step * room[outer]
        for row in range(rows):
            if source + row * row_step != target + row * out_row_step:
                memmove(target + row * out_row_step, source + row * row_step, length)
    return planes * rows * length


@compiled()
def _place_of(
    shape: HostArray, crop: HostArray, room: HostArray, corner: HostArray
) -> tuple[int, bool]:
    """A crop's offset in a window, and whether the whole chunk lies there in one piece.

    It does if it is not cropped, and spans the window on every axis after its first long one.
    """
    offset, is_whole, is_inner = 0, True, False
    for axis in range(shape.size):
        offset = offset * room[axis] + corner[axis]
        is_whole &= crop[axis, 1] - crop[axis, 0] == shape[axis]
        is_whole &= not is_inner or shape[axis] == room[axis]
        is_inner |= shape[axis] > 1
    return offset, is_whole


@compiled()
def read_chunks(
    run: ChunkRun,
    encoding: Encoding,
    first: int,
    stop: int,
    buffers: Buffers,
    lanes: HostArray | None,
    class_ends: HostArray | None,
    window: Window | None,
    out: HostArray,
) -> tuple[int, int]:
    """Decode chunks side by side until the pack is full; give the next chunk and the bytes used.

    With ``lanes``, count the values in the pack whenever it is full, and go on to ``stop``.
    With a ``window``, put each chunk in its place in ``out``, and give the bytes put there.
    """
    stored, shuffled, pack, totals = buffers
    decoder, blank, words = encoding.decoder, encoding.blank, np.empty(2, np.int64)
    context = call_at(decoder.create_context, (0,)) if decoder.create_context else 0
    if decoder.create_context and not context:
        return stop, 0
    shape, lengths = encoding.shape, np.empty_like(encoding.shape)
    chunk_bytes, used, placed, number = shape.prod(), 0, 0, first
    descriptor, opened, before = np.int32(-1), -1, _now(words)
    while number < stop and used + chunk_bytes <= pack.nbytes:
        if run.outcomes[number] == DECLINED:
            path, size = address_of(run.paths) + run.path_starts[number], -1
            if path != opened:
                if descriptor >= 0:
                    _close(descriptor)
                descriptor, opened = _open(path, _READING), path
                is_missing = descriptor < 0 and _errno_at()[0] == _NO_SUCH_FILE
                is_whole_file = run.spans[number, 1] < 0
                # A link to nothing is missing too, but is not an absent chunk.
                if is_missing and is_whole_file and _readlink(path, address_of(words), 1) < 0:
                    run.outcomes[number] = MISSING
            if descriptor >= 0:
                size = _fetch(descriptor, run.spans[number, 0], run.spans[number, 1], stored)
            fetched, crop, chunk = _now(words), run.crops[number], address_of(pack) + used
            if window is not None:
                offset, fits = _place_of(shape, crop, window.shape, window.corners[number])
                target = address_of(out) + offset
                chunk = target if fits else chunk
            if size > 0:
                totals[FETCHED] += size
                decoded_to = address_of(shuffled) if encoding.planes > 1 else chunk
                if size == blank.size and not _memcmp(address_of(stored), address_of(blank), size):
                    run.outcomes[number] = BLANK
                elif _decode(encoding, context, stored, size, decoded_to, chunk_bytes, words):
                    run.outcomes[number] = DECODED
                    if encoding.planes > 1:
                        _unshuffle(shuffled, chunk, encoding.planes)
                    if window is not None:
                        placed += _copy_box(chunk, shape, crop, target, window.shape)
                    else:
                        for axis in range(shape.size):
                            lengths[axis] = crop[axis, 1] - crop[axis, 0]
                        used += _copy_box(chunk, shape, crop, chunk, lengths)
            totals[FETCH] += fetched - before
            before = _now(words)
            totals[DECODE] += before - fetched
        number += 1
        if lanes is not None and (number == stop or used + chunk_bytes > pack.nbytes):
            count_values(pack[: used // pack.itemsize], lanes, class_ends)
            used, decoded, before = 0, before, _now(words)
            totals[KERNEL] += before - decoded
    if descriptor >= 0:
        _close(descriptor)
    if context:
        call_at(decoder.free_context, (context,))
    return number, used + placed


@compiled()
def read_window(
    status: HostArray,
    run: ChunkRun,
    encoding: Encoding,
    buffers: Buffers,
    window: Window,
    shares: Shares,
    out: HostArray,
) -> None:
    """Put the current window's chunks in ``out``, and say in ``status`` if any is lacking."""
    number, unread = status[WINDOW], shares.unread_bytes
    if unread[number]:
        first, stop = shares.firsts[number], shares.firsts[number + 1]
        _, placed = read_chunks(run, encoding, first, stop, buffers, None, None, window, out)
        unread[number] -= placed
    if unread[number]:
        status[IS_UNREAD] = True
