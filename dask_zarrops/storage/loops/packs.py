"""The values of a region, by whichever loop can read it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, tee
from math import prod

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import HostArray, Shape, native
from dask_zarrops.kernels.chunks import Consumer
from dask_zarrops.kernels.protocol import LanedCounts
from dask_zarrops.metrics import Meter
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import WHOLE_SHARD_BYTES, StoredArray
from dask_zarrops.storage.foreign import ForeignArray
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops import python
from dask_zarrops.storage.loops.compiled import CompiledLoop, encoding_for
from dask_zarrops.storage.loops.folders import stretches
from dask_zarrops.storage.loops.python import Pack, python_packs

_JOINED_BYTES = 2 << 20
_MIN_CONSUMED_BYTES = 512 << 10
"""Smaller chunks are joined first, so that a program meets each cell's state less often."""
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
    stored, absent = _stored_boxes(array, region, meter)
    all_packs: Iterator[Pack]
    if encoding := encoding_for(array, region) if backend.is_compiled else None:
        pack_bytes = python.PACK_BYTES * (1 if table else _PACKS_FOR_PYTHON)
        loop = CompiledLoop(array, encoding, meter, pack_bytes)
        parts = (grid.part_of(region, box) for box in stored)
        all_packs = chain.from_iterable(loop.packs(part, table) for part in parts)
    else:
        all_packs = python_packs(array, region, stored, tile_shape, meter)
    # Python's loop checks the metadata itself, but knows nothing of missing folders.
    needs_check = bool(encoding or absent)
    for size, values in all_packs:
        if values is None:
            absent += size
        else:
            yield size, values
    if needs_check:
        array.check_metadata(must_exist=bool(absent))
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
    if backend.is_compiled and encoding_for(array, whole):
        return _compiled_blocks(array, regions, meter)
    return (block for _, block in array.blocks(whole, lambda: regions, tile_shape, meter))


def _compiled_blocks(
    array: StoredArray, regions: Iterable[Region], meter: Meter
) -> Iterator[HostArray]:
    encoding = encoding_for(array, grid.whole(array.shape))
    assert encoding
    loop = CompiledLoop(array, encoding, meter)
    yield from loop.blocks(regions)
    array.check_metadata(must_exist=loop.met_absent)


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
    is_compiled = backend.is_compiled and encoding_for(array, region)
    if array is not planned and is_compiled:
        tile_shape = grid.grown(array.layout.chunk_shape, array.shape, array.dtype, _JOINED_BYTES)
    all_stretches = list(stretches(array, region))
    boxes = (box for box, is_absent in all_stretches if not is_absent)
    tiles = (tile for box in boxes for tile in grid.walk_box(region, box, tile_shape))
    if is_compiled:
        to_yield, to_read = tee(map(grid.box_of, tiles))
        regions = (grid.part_of(region, box) for box in to_read)
        yield from zip(to_yield, _compiled_blocks(array, regions, meter), strict=True)
    else:
        decoded = array.buffer()
        for key, cells, data in array.pieces(region, tiles, meter, reuses=True):
            yield grid.box_of(cells), array.values_of(key, cells, data, decoded, meter)
    if absent := [box for box, is_absent in all_stretches if is_absent]:
        array.check_present()
    for box in absent:
        meter["skipped-chunks"] += _chunk_count(array, region, box)
        yield box, array.layout.blank(grid.shape_of(box))


def consumed(
    array: StoredArray, region: Region, meter: Meter, consumer: Consumer
) -> Iterator[tuple[Region, HostArray]] | None:
    """Run a program on each chunk of a region, within the compiled loop; or return None if it cannot.

    What is absent or unusual is yielded instead, with its box. All of it goes in rising order along
    every axis.
    """
    native_dtype, array = native(array.dtype), array.opened()
    is_suited = array.dtype == native_dtype and array.layout.chunk_bytes >= _MIN_CONSUMED_BYTES
    if not is_suited or isinstance(array, ForeignArray):
        return None
    encoding = encoding_for(array, region)
    if encoding is None:
        return None
    return _consumed(array, region, CompiledLoop(array, encoding, meter), meter, consumer)


def _consumed(
    array: StoredArray, region: Region, loop: CompiledLoop, meter: Meter, consumer: Consumer
) -> Iterator[tuple[Region, HostArray]]:
    has_absent = False
    for box, is_absent in stretches(array, region):
        if is_absent:
            has_absent = True
            meter["skipped-chunks"] += _chunk_count(array, region, box)
            yield box, array.layout.blank(grid.shape_of(box))
        else:
            corner = tuple(span.start for span in box)
            yield from loop.consumed(grid.part_of(region, box), corner, consumer)
    array.check_metadata(must_exist=has_absent or loop.met_absent)


def may_be_compiled(array: StoredArray, region: Region) -> bool:
    """Whether the compiled loop can read a region, as far as is known before the array is opened."""
    return array.is_opened_by_tasks or encoding_for(array, region) is not None


def _opened(array: StoredArray, tile_shape: Shape) -> tuple[StoredArray, Shape]:
    """Return the array as a task reads it, with new tiles if the plan did not know its layout."""
    opened = array.opened()
    return opened, tile_shape if opened is array else opened.tile_shape(WHOLE_SHARD_BYTES)


def _stored_boxes(array: StoredArray, region: Region, meter: Meter) -> tuple[list[Region], int]:
    """The boxes that may hold chunks, and the number of values in the others."""
    stored, absent = [], 0
    for box, is_absent in stretches(array, region):
        if is_absent:
            absent += prod(grid.shape_of(box))
            meter["skipped-chunks"] += _chunk_count(array, region, box)
        else:
            stored.append(box)
    return stored, absent


def _chunk_count(array: StoredArray, region: Region, box: Region) -> int:
    """Count the objects in a box. An absent shard counts once, as where it is asked for."""
    return grid.cell_total(grid.part_of(region, box), array.layout.object_shape)
