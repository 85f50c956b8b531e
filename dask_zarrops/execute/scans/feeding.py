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
from dask_zarrops.planner.windows import Windows, reads_for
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
    cropped = {operand.token: operand.indexed(box) for operand in inputs}
    small = {
        token: operand for token, operand in cropped.items() if is_small_operand(operand, reader)
    }
    (held,) = reader.windows([small])
    streamed = {token: operand for token, operand in cropped.items() if token not in small}
    is_lone = len(streamed) == 1 and all(
        operand.is_slice_of_stored for operand in streamed.values()
    )
    if is_lone and not is_in_order:
        lone_windows = replace(
            windows, reads=reads_for(streamed.values()), shape=grid.shape_of(box)
        )
        stream = _as_they_come(streamed, lone_windows, reader)
    else:
        stream = _in_step(streamed, windows.within(box), reader)
    for window, values in stream:
        values = values | {token: cut(block, window) for token, block in held.items()}
        yield window, values
        values.clear()  # Frees the arrays, since the caller keeps the dict until it has the next.


def packs_in(
    box: Region, operand: Input, reader: Reader, table: LanedCounts | None
) -> Iterator[tuple[Region, Values]]:
    """Yield the values of one stored input, flat and in any order. Only a box's length counts.

    Some may be counted in the table instead.
    """
    array, region = operand.source, operand.indexed(box).region
    assert isinstance(array, StoredArray)
    tile = array.tile_shape(reader.tile_bytes)
    for count, values in packs(array, region, tile, reader.meter, reader.backend, table):
        yield (range(count),), {operand.token: values}
    reader.meter["covered-bytes"] += prod(grid.shape_of(region)) * array.dtype.itemsize


def can_be_packed(box: Region, inputs: Sequence[Input]) -> bool:
    """Whether the only input is a slice of a stored array, and is not broadcast."""
    if len(inputs) != 1 or not inputs[0].is_slice_of_stored:
        return False
    return all(
        source_axis is not None or len(span) == 1 for source_axis, span in zip(inputs[0].axes, box)
    )


def is_small_operand(operand: Input, reader: Reader) -> bool:
    """Whether an input is in memory, and best put together once for all of a task's windows."""
    size = prod(map(len, operand.positions)) * operand.dtype.itemsize
    return not isinstance(operand.source, StoredArray | Node) and size <= reader.small_bytes


def _as_they_come(
    inputs: dict[str, Input], windows: Windows, reader: Reader
) -> Iterator[tuple[Region, Values]]:
    """Yield a lone array's chunks in any order, with those below a missing folder as one window."""
    ((token, operand),), (read,) = inputs.items(), windows.reads
    assert isinstance(operand.source, StoredArray)
    flipped = tuple(a for a, span in enumerate(operand.region) if span != operand.positions[a])
    tile = windows.stored_shape(read)
    for box, block in chunks_in(
        operand.source,
        operand.region,
        tile,
        reader.meter,
        Backend.COMPILED if windows.is_compiled else Backend.GENERIC,
    ):
        reader.meter["covered-bytes"] += block.nbytes
        values = operand.arranged(unrepeated(np.flip(block, flipped) if flipped else block))
        yield read.view_box(box, windows.shape), {token: values}


def _in_step(
    inputs: dict[str, Input], windows: Iterable[Region], reader: Reader
) -> Iterator[tuple[Region, Values]]:
    """Yield each window with every input's values. Those that stay the same are not read again."""
    changes, listed = tee(_changes(inputs, windows))
    sources = [operand.source.token for outer in inputs.values() for operand in _behind(outer)]
    values: Values = {}
    fresh = reader.windows(changed for _, changed in listed)
    for window, changed in changes:
        for token in changed:
            values.pop(token, None)  # To free it before the next is made.
        values |= next(fresh)
        for token, operand in changed.items():
            reader.meter["covered-bytes"] += (
                prod(map(len, operand.positions)) * operand.dtype.itemsize
            )
            # Another input of the same array would overwrite the buffer that it is a view of.
            if None in operand.axes and sources.count(operand.source.token) > 1:
                values[token] = values[token].copy()
        yield window, values
    next(fresh, None)  # At its end it checks the arrays' metadata.


def _changes(
    inputs: dict[str, Input], windows: Iterable[Region]
) -> Iterator[tuple[Region, dict[str, Input]]]:
    """Yield each window, with the inputs that are not as they were in the one before."""
    last: dict[str, list[range]] = {}
    for window in windows:
        changed = {}
        for token, operand in inputs.items():
            spans = [
                span for span, source_axis in zip(window, operand.axes) if source_axis is not None
            ]
            if spans != last.get(token):
                changed[token], last[token] = operand.indexed(window), spans
        yield window, changed


def _behind(operand: Input) -> list[Input]:
    """Return an input, and all the inputs that its node is made from."""
    views = operand.source.inputs if isinstance(operand.source, Node) else ()
    return [operand, *(inner for view in views for inner in view.all_inputs)]
