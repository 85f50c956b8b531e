"""Choosing the output's chunks, and the regions that tasks own."""

from collections.abc import Sequence
from math import isnan, lcm, prod
from typing import Any

from dask_zarrops.kernels.blocks import Shape

CHUNK_BYTES = 4 << 20
"""The size aimed at along axes whose blocks say nothing about a good one."""

MAX_CHUNK_BYTES = 256 << 20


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


def region_shape_for_blocks(objects: Shape, blocks: Sequence[Sequence[int]]) -> Shape:
    """Whole objects that make up about one block, so that a task needs few blocks."""
    typical = (sum(sizes) / max(1, sum(size > 0 for size in sizes)) for sizes in blocks)
    sizes = (
        max(given) if len(set(given[1:-1])) <= 1 else mean for given, mean in zip(blocks, typical)
    )
    return tuple(length * max(1, round(size / length)) for length, size in zip(objects, sizes))


def region_shape_for_chunks(
    objects: Shape, chunks: Shape, aligned: Sequence[bool], shape: Shape, max_elements: int
) -> Shape:
    """Whole objects that hold whole source chunks, so that each is decoded once, if that fits.

    Along an axis where the two grids are offset, a longer region makes the straddling chunks fewer.
    """
    times = [
        min(
            lcm(length, chunk) // length if even else 4 * -(-chunk // length),
            -(-max(1, end) // length),
        )
        for length, chunk, even, end in zip(objects, chunks, aligned, shape)
    ]
    while prod(times) * prod(objects) > max_elements and max(times, default=1) > 1:
        covered = [(t > 1, t * length / chunk) for t, length, chunk in zip(times, objects, chunks)]
        times[covered.index(max(covered))] //= 2
    return tuple(count * length for count, length in zip(times, objects))
