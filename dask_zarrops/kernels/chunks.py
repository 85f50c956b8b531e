"""What the compiled read loop is given, and what it says of each chunk."""

from typing import NamedTuple

from dask_zarrops.kernels.blocks import HostArray

RAW, BLOSC, ZSTD, DEFLATE = range(4)
"""How a decoder is called."""

DECODED, BLANK, MISSING, DECLINED = range(4)
"""A chunk's outcome. The loop declines whatever is unusual, and Python's then reads it or names it."""

WINDOW, IS_UNREAD = range(2)
"""The words of a *status*: the current window's number, and whether part of it is lacking."""


class Decoder(NamedTuple):
    """Addresses of C functions, or 0."""

    kind: int
    decode: int = 0
    create_context: int = 0
    free_context: int = 0


class Encoding(NamedTuple):
    decoder: Decoder
    shape: HostArray
    """Of a chunk as it is stored, with its last axis in bytes."""
    blank: HostArray
    """The stored bytes of a chunk that is all fill; empty if there are none to go by."""
    planes: int
    """If over 1, the decoder gives the first byte of every value, then the second, and so on."""
    threads: int
    """For Blosc to decode one chunk with."""


class ChunkRun(NamedTuple):
    """Arrays with a row for each chunk, except ``paths``."""

    paths: HostArray
    """Bytes, with a zero after each path."""
    path_starts: HostArray
    spans: HostArray
    """The offset and the length in the file. A length of -1 is all of it."""
    crops: HostArray
    """The start and the stop along each axis of ``Encoding.shape``."""
    outcomes: HostArray
    """Only those that are still DECLINED are read."""


class Window(NamedTuple):
    """A C-ordered array that chunks are copied into."""

    shape: HostArray
    """With axes as in ``Encoding.shape``."""
    corners: HostArray
    """For each chunk of the run, where its crop begins in its own window."""


class Buffers(NamedTuple):
    """The memory that the loop works in."""

    stored: HostArray
    """For one chunk's stored bytes."""
    shuffled: HostArray
    """For one decoded chunk, if it still has to be unshuffled."""
    pack: HostArray
    """For one or more chunks' values."""
    totals: HostArray
    """The time taken and the bytes fetched, which the loop adds to."""


class Shares(NamedTuple):
    """Each window's share of a run of chunks."""

    firsts: HostArray
    """The number of its first chunk; and last, the number of chunks."""
    unread_bytes: HostArray
    """How much of it is not in the buffer yet."""
