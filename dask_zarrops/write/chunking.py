"""A new array's chunks and shards: by default, or as one size, a tuple or sizes by dimension name."""

from collections.abc import Iterable, Mapping, Sequence
from math import isnan, prod
from numbers import Integral
from typing import Any, TypeAlias

from dask_zarrops.kernels.blocks import Shape

Names: TypeAlias = tuple[str | None, ...]
"""One for each axis."""

WHOLE = -1

CHUNK_BYTES = 4 << 20
"""The size aimed at along axes whose blocks say nothing about a good one."""

MAX_CHUNK_BYTES = 256 << 20
TINY_CHUNK_BYTES = 1 << 10
"""Smaller chunks are harmless within one file, but not as a file each."""


def is_by_name(sizes: Any) -> bool:
    """Whether sizes are by dimension name. zarr's own dict for ``shards`` has a tuple in ``shape``."""
    return isinstance(sizes, Mapping) and not isinstance(sizes.get("shape"), tuple | list)


def check_names(argument: str, sizes: Mapping[str, Any], names: Iterable[str | None]) -> None:
    known = sorted(set(filter(None, names)))
    for name, size in sizes.items():
        if name not in known:
            raise ValueError(
                f"{argument}: no array has a dimension named {name!r}; "
                f"the names are: {', '.join(known) or 'none'}"
            )
        if not isinstance(size, Integral) or not (int(size) > 0 or size == WHOLE):
            raise ValueError(
                f"{argument}: the size for {name!r} must be positive, or -1 for the whole "
                f"dimension, not {size!r}"
            )


def spelled_out(sizes: Any, names: Names, shape: Shape, default: Shape) -> Any:
    """Return sizes as a tuple, with ``default`` along unnamed axes. Other forms are left to zarr."""
    if is_by_name(sizes):
        sizes = [int(sizes.get(name, length)) for name, length in zip(names, default)]
    sizes = (sizes,) * len(shape) if isinstance(sizes, int) else sizes
    if isinstance(sizes, tuple | list) and len(sizes) == len(shape):
        return tuple(max(1, n) if size == WHOLE else size for size, n in zip(sizes, shape))
    return sizes


def shards_for(sizes: Any, names: Names, shape: Shape, chunks: Any, default: Shape) -> Any:
    """As ``spelled_out``, but the lengths that are not given are rounded up to whole chunks."""

    def rounded(lengths: Shape) -> Shape:
        if not (isinstance(chunks, tuple) and len(chunks) == len(lengths)):
            return lengths
        return tuple(-(-max(1, length) // size) * size for length, size in zip(lengths, chunks))

    return spelled_out(sizes, names, rounded(shape), rounded(default))


def default_chunks(shape: Shape, blocks: Sequence[Sequence[Any]], itemsize: int) -> Shape:
    """The blocks' own size where they are regular; along other axes, whatever makes a few MiB."""
    free = [any(map(isnan, sizes)) or len(set(sizes[1:-1])) > 1 for sizes in blocks]
    chunks = [1 if is_free else max(1, *sizes) for is_free, sizes in zip(free, blocks)]
    for axis in reversed(range(len(shape))):
        if free[axis]:
            room = CHUNK_BYTES // (prod(chunks) * itemsize)
            share = round(max(1, room) ** (1 / sum(free[: axis + 1])))
            chunks[axis] = max(1, min(shape[axis], share))
    while prod(chunks) * itemsize > MAX_CHUNK_BYTES and max(chunks) > 1:
        longest = chunks.index(max(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    return tuple(chunks)


def dividing(chunks: Shape, shards: Shape) -> Shape:
    """The largest chunks, up to these, that divide the shards, unless that makes them tiny."""

    def divisor(max_size: int, length: int) -> int:
        fewest = -(-length // max_size)
        parts = range(fewest, min(length, 4 * fewest) + 1)
        return next((length // count for count in parts if length % count == 0), length)

    return tuple(map(divisor, chunks, shards))
