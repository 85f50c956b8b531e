"""The values of a region, by whichever loop can read it."""

from collections.abc import Iterator, Sequence
from itertools import tee
from math import prod

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.kernels.protocol import LanedCounts
from dask_zarrops.metrics import Meter
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import WHOLE_SHARD_BYTES, StoredArray
from dask_zarrops.storage.foreign import ForeignArray
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops import python, windows
from dask_zarrops.storage.loops.compiled import encoding_for, loop_for
from dask_zarrops.storage.loops.folders import stored_and_absent
from dask_zarrops.storage.loops.python import python_packs

_JOINED_BYTES = 2 << 20
_PACKS_FOR_PYTHON = 4
"""Each return to Python takes the GIL, so it is handed more at a time than the loop itself counts."""


def packs(
    array: StoredArray,
    region: Region,
    tile_shape: Shape,
    meter: Meter,
    backend: Backend,
    table: LanedCounts | None = None,
) -> Iterator[tuple[int, HostArray]]:
    """Yield counts, each with that many values, flat. The absent ones come last, as one value.

    The compiled loop counts what it decodes straight into ``table``, and leaves that out here.
    """
    array, tile_shape = _opened(array, tile_shape)
    if isinstance(array, ForeignArray):
        yield from ((slab.size, slab.reshape(-1)) for _, slab in array.slabs(region, meter))
        return
    stored, absent_boxes = stored_and_absent(array, region, meter)
    absent = sum(prod(grid.shape_of(box)) for box in absent_boxes)
    pack_bytes = python.PACK_BYTES * (1 if table else _PACKS_FOR_PYTHON)
    if backend.is_compiled and (loop := loop_for(array, region, meter, pack_bytes)):
        all_packs = loop.packs([grid.part_of(region, box) for box in stored], table)
    else:
        all_packs = python_packs(array, region, stored, tile_shape, meter)
    for size, values in all_packs:
        if values is None:
            absent += size
        else:
            yield size, values
    if absent:
        yield absent, array.layout.fill


def blocks_of(
    array: StoredArray, regions: Sequence[Region], tile_shape: Shape, meter: Meter, backend: Backend
) -> Iterator[HostArray]:
    """Yield the values in each box of an array. Requests run ahead over those that follow.

    A block may be a view of a buffer that the next one overwrites.
    """
    array, tile_shape = _opened(array, tile_shape)
    whole = grid.whole(array.shape)
    if backend.is_compiled and (loop := loop_for(array, whole, meter)):
        return windows.blocks(loop, regions)
    return (block for _, block in array.blocks(whole, lambda: regions, tile_shape, meter))


def chunks_in(
    array: StoredArray, region: Region, tile_shape: Shape, meter: Meter, backend: Backend
) -> Iterator[tuple[Region, HostArray]]:
    """The values in boxes that fill the region, counted from its start.

    The compiled loop gives whole tiles, and Python's single chunks. What is below a missing folder
    comes last. A block may be a view of a buffer that the next one overwrites.
    """
    planned, (array, tile_shape) = array, _opened(array, tile_shape)
    if isinstance(array, ForeignArray):
        yield from array.slabs(region, meter)
        return
    loop = loop_for(array, region, meter) if backend.is_compiled else None
    if array is not planned and loop:
        tile_shape = grid.grown(array.layout.chunk_shape, array.shape, array.dtype, _JOINED_BYTES)
    boxes, absent = stored_and_absent(array, region, meter)
    tiles = (tile for box in boxes for tile in grid.walk_box(region, box, tile_shape))
    if loop:
        to_yield, to_read = tee(map(grid.box_of, tiles))
        regions = (grid.part_of(region, box) for box in to_read)
        yield from zip(to_yield, windows.blocks(loop, regions), strict=True)
    else:
        decoded = array.buffer()
        for key, cells, data in array.pieces(region, tiles, meter, reuses=True):
            yield grid.box_of(cells), array.values_of(key, cells, data, decoded, meter)
    for box in absent:
        yield box, array.layout.blank(grid.shape_of(box))


def may_be_compiled(array: StoredArray, region: Region) -> bool:
    """Whether the compiled loop can read a region, as far as is known before the array is opened."""
    return array.is_opened_by_tasks or encoding_for(array, region) is not None


def _opened(array: StoredArray, tile_shape: Shape) -> tuple[StoredArray, Shape]:
    """Return the array as a task reads it, with new tiles if the plan did not know its layout."""
    opened = array.opened()
    return opened, tile_shape if opened is array else opened.tile_shape(WHOLE_SHARD_BYTES)
