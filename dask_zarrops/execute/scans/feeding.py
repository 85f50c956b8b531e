"""The values of a scan's inputs within a task's box, a window or a pack at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import tee
from math import prod

import numpy as np

from dask_zarrops.execute.reading import Reader, Values
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import cut, unrepeated
from dask_zarrops.kernels.protocol import LanedCounts
from dask_zarrops.plan.expressions import Input
from dask_zarrops.plan.sources import Node
from dask_zarrops.planner.windows import WINDOW_BYTES, Windows, reads_for
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops.packs import chunks_in, packs


def blocks_in(
    box: Region,
    inputs: Sequence[Input],
    reader: Reader,
    windows: Windows,
    is_in_order: bool = False,
) -> Iterator[tuple[Region, Values]]:
    """Yield windows that fill a box of the inputs, counted from its corner, with their values.

    Each window's values may overwrite those of the one before.
    """
    cropped = {given.token: given.indexed(box) for given in inputs}
    small = {token: given for token, given in cropped.items() if is_small_operand(given)}
    (held,) = reader.windows([small])
    streamed = {token: given for token, given in cropped.items() if token not in small}
    is_lone = len(streamed) == 1 and all(given.is_slice_of_stored for given in streamed.values())
    if is_lone and not is_in_order:
        own = replace(windows, reads=reads_for(streamed.values()), shape=grid.shape_of(box))
        stream = _as_they_come(streamed, own, reader)
    else:
        stream = _in_step(streamed, windows.within(box), reader)
    for window, values in stream:
        yield window, values | {token: cut(block, window) for token, block in held.items()}


def packs_in(
    box: Region, given: Input, reader: Reader, table: LanedCounts | None
) -> Iterator[tuple[Region, Values]]:
    """Yield the values of one stored input, flat and in any order. Only a box's length counts.

    Some may be counted in the table instead.
    """
    array, region = given.source, given.indexed(box).region
    assert isinstance(array, StoredArray)
    tile = array.tile_shape(reader.tile_bytes)
    for count, values in packs(array, region, tile, reader.meter, reader.backend, table):
        yield (range(count),), {given.token: values}
    reader.meter["covered-bytes"] += prod(grid.shape_of(region)) * array.dtype.itemsize


def can_be_packed(box: Region, inputs: Sequence[Input]) -> bool:
    """Whether the only input is a slice of a stored array, and is not broadcast."""
    if len(inputs) != 1 or not inputs[0].is_slice_of_stored:
        return False
    return all(own is not None or len(span) == 1 for own, span in zip(inputs[0].axes, box))


def is_small_operand(given: Input) -> bool:
    """Whether it is in memory, and is best put together once for all of a task's windows."""
    size = prod(map(len, given.positions)) * given.dtype.itemsize
    return not isinstance(given.source, StoredArray | Node) and size <= WINDOW_BYTES


def _as_they_come(
    inputs: dict[str, Input], windows: Windows, reader: Reader
) -> Iterator[tuple[Region, Values]]:
    """A lone array needs no order, so the chunks below a missing folder can come as one window."""
    ((token, given),), (read,) = inputs.items(), windows.reads
    assert isinstance(given.source, StoredArray)
    flipped = tuple(a for a, span in enumerate(given.region) if span != given.positions[a])
    tile = windows.stored_shape(read)
    for box, block in chunks_in(
        given.source,
        given.region,
        tile,
        reader.meter,
        Backend.COMPILED if windows.is_compiled else Backend.GENERIC,
    ):
        reader.meter["covered-bytes"] += block.nbytes
        values = given.arranged(unrepeated(np.flip(block, flipped) if flipped else block))
        yield read.view_box(box, windows.shape), {token: values}


def _in_step(
    inputs: dict[str, Input], windows: Iterable[Region], reader: Reader
) -> Iterator[tuple[Region, Values]]:
    """An input that is broadcast stays in hand for as long as the windows need the same values."""
    changes, listed = tee(_changes(inputs, windows))
    sources = [given.source.token for own in inputs.values() for given in _behind(own)]
    values: Values = {}
    fresh = reader.windows(changed for _, changed in listed)
    for (window, changed), blocks in zip(changes, fresh, strict=True):
        for token, given in changed.items():
            reader.meter["covered-bytes"] += prod(map(len, given.positions)) * given.dtype.itemsize
            # Another input of the same array would overwrite the buffer that it is a view of.
            is_at_risk = None in given.axes and sources.count(given.source.token) > 1
            values[token] = blocks[token].copy() if is_at_risk else blocks[token]
        yield window, values


def _changes(
    inputs: dict[str, Input], windows: Iterable[Region]
) -> Iterator[tuple[Region, dict[str, Input]]]:
    """Yield each window, with the inputs that are not as they were in the one before."""
    last: dict[str, list[range]] = {}
    for window in windows:
        changed = {}
        for token, given in inputs.items():
            spans = [span for span, own in zip(window, given.axes) if own is not None]
            if spans != last.get(token):
                changed[token], last[token] = given.indexed(window), spans
        yield window, changed


def _behind(given: Input) -> list[Input]:
    views = given.source.inputs if isinstance(given.source, Node) else ()
    return [given, *(inner for view in views for inner in view.all_inputs)]
