"""The layers of ``overlap`` and ``map_overlap``: blocks with their rims, and trimming those off."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np
from dask.array.overlap import _trim
from dask.highlevelgraph import Layer
from dask.layers import ArrayOverlapLayer

from dask_zarrops.frontends.graph.tasks import Invocation, Unfusable, unwrapped
from dask_zarrops.plan.blocks import BlockGrid
from dask_zarrops.plan.sources import Chunks


def is_overlap(layer: Layer | None) -> bool:
    return type(layer) is ArrayOverlapLayer


def depths_of(depths: dict[int, Any], ndim: int) -> list[tuple[int, int]]:
    """Return how far a rim reaches back and forward along each axis."""
    by_axis = (depths.get(axis, 0) for axis in range(ndim))
    return [depth if isinstance(depth, tuple) else (depth, depth) for depth in by_axis]


def blocks_with_rims(layer: Any, chunks: Chunks) -> BlockGrid:
    """Return where the blocks of an overlap layer lie in its input, which has these chunks."""
    plain, starts, stops = BlockGrid.side_by_side(chunks), [], []
    for axis, (back, forward) in enumerate(depths_of(layer.axes, len(chunks))):
        sizes = np.array(chunks[axis])
        is_short = (sizes[:-1] < back).any() or (sizes[1:] < forward).any() or not sizes.all()
        if is_short or min(back, forward) < 0 or layer.chunks != chunks:
            raise Unfusable("its rims reach beyond the next block")
        starts.append(np.maximum(plain.starts[axis] - back, 0))
        stops.append(np.minimum(plain.stops[axis] + forward, sizes.sum()))
    return BlockGrid(tuple(starts), tuple(stops))


def blocks_behind(layer: Any, keys: Iterable[Any]) -> Iterator[Any]:
    """Yield the keys of the blocks that some of an overlap layer's are made from, with repeats."""
    depths = depths_of(layer.axes, len(layer.numblocks))
    for _, *index in keys:
        neighbours = (
            range(max(0, at - bool(back)), min(count, at + 1 + bool(forward)))
            for at, count, (back, forward) in zip(index, layer.numblocks, depths)
        )
        yield from product([layer.name], *neighbours)


def exchanges_in(layer: Any) -> int:
    """Return about how many tasks an overlap layer has, without making them."""
    pairs = zip(layer.numblocks, depths_of(layer.axes, len(layer.numblocks)))
    return int(np.prod([count + (count - 1) * np.count_nonzero(depth) for count, depth in pairs]))


def trimming_in(call: Invocation) -> dict[str, Any] | None:
    """Return the ``axes`` and the ``boundary`` of a call that takes the rims off a block."""
    inner = unwrapped(call.arguments[0]) if call.arguments else call
    trim = call if call.function is _trim else inner
    return trim.keywords if trim.function is _trim else None


def trimmed_blocks(trimming: dict[str, Any], chunks: Chunks) -> BlockGrid:
    """Return what is left of each block. Without a boundary, the array's own ends have no rim."""
    plain, starts, stops = BlockGrid.side_by_side(chunks), [], []
    for axis, (back, forward) in enumerate(depths_of(trimming["axes"], len(chunks))):
        starts.append(plain.starts[axis] + back)
        stops.append(plain.stops[axis] - forward)
        if trimming["boundary"].get(axis, "none") == "none":
            starts[-1][0], stops[-1][-1] = 0, plain.stops[axis][-1]
        if (starts[-1] >= stops[-1]).any() or min(back, forward) < 0:
            raise Unfusable("nothing is left of a block once it is trimmed")
    return BlockGrid(tuple(starts), tuple(stops))
