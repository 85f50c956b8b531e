"""The loop that serves every store and codec."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.metrics import Meter
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region

PACK_BYTES = 1 << 20
"""About as much as stays in the cache between decoding and reducing."""


class Pack(NamedTuple):
    size: int
    values: HostArray | None
    """Flat, and overwritten by the next pack; None where that many are absent."""


def python_packs(
    array: StoredArray, region: Region, boxes: Iterable[Region], tile_shape: Shape, meter: Meter
) -> Iterator[Pack]:
    """Yield the values in some boxes of a region, with small chunks decoded side by side."""
    layout, size = array.layout, array.layout.codec.size
    pack = np.empty(max(1, PACK_BYTES // layout.chunk_bytes) * size, layout.dtype)
    decoded = np.empty(size, layout.dtype)
    tiles = (tile for box in boxes for tile in grid.walk_box(region, box, tile_shape))
    used = absent = 0
    for key, cells, data in array.pieces(region, tiles, meter, reuses=True):
        count = prod([cell.size for cell in cells])
        if data is None:
            absent += count
            continue
        if count == size:
            array.decode_into(key, data, pack[used : used + size], meter)
        else:
            values = array.values_of(key, cells, data, decoded, meter)
            pack[used : used + count].reshape(values.shape)[...] = values
        used += count
        if used + size > pack.size:
            yield Pack(used, pack[:used])
            used = 0
    if used:
        yield Pack(used, pack[:used])
    if absent:
        yield Pack(absent, None)
