"""The values of a plan's inputs, a block at a time."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, product
from math import prod
from time import perf_counter
from typing import TypeAlias

import numpy as np

from dask_zarrops.config import Settings
from dask_zarrops.execute.threads import threads_for
from dask_zarrops.kernels.backends import LanedCounts
from dask_zarrops.kernels.blocks import Block, HostArray, Shape, unrepeated
from dask_zarrops.metrics import Meter
from dask_zarrops.plan.boxes import cut, intersection, relative, slices_of, strips
from dask_zarrops.plan.expressions import Coarsened, Codes, Evaluator, Expr, InMemory, Input
from dask_zarrops.plan.views import ArrayView, Segment
from dask_zarrops.planner.footprint import STRIP_BYTES
from dask_zarrops.planner.windows import Read, Windows, reads_for
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops.packs import chunks_in, compiled_blocks, packs

Values: TypeAlias = dict[str, Block]
"""By each input's token. Along an axis where it does not vary, a block may have length 1."""


def blocks_in(
    box: Region,
    inputs: Sequence[Input],
    in_memory: Mapping[str, Block],
    settings: Settings,
    meter: Meter,
    compiled: bool,
) -> Iterator[tuple[Region, Values]]:
    """Boxes that fill a box of the inputs, counted from its corner. Each replaces the one before."""
    shape = grid.shape_of(box)
    cropped = {given.token: given.indexed(box) for given in inputs}
    resident = {}
    for token, given in cropped.items():
        if isinstance(source := given.source, InMemory | Codes):
            array: Block = source.values if isinstance(source, Codes) else in_memory[source.name]
            resident[token] = given.arranged(array[(*slices_of(given.region), ...)])
    tokens = {id(given): token for token, given in cropped.items()}
    windows = Windows(reads_for(cropped.values()), shape, settings, compiled)
    for window, stored in _stored_blocks(windows, meter):
        values = {tokens[id(given)]: given.arranged(unrepeated(block)) for given, block in stored}
        for token, array in resident.items():
            values[token] = cut(array, window)
        yield window, values


def packs_in(
    box: Region,
    given: Input,
    settings: Settings,
    meter: Meter,
    compiled: bool,
    table: LanedCounts | None,
) -> Iterator[tuple[Region, Values]]:
    """The same values of one stored input, flat and in any order. Only a box's length means anything.

    Some may be counted in the table instead.
    """
    array, region = given.source, given.indexed(box).region
    assert isinstance(array, StoredArray)
    tile = array.tile_shape(settings.batch_bytes)
    for count, values in packs(array, region, tile, meter, compiled, table):
        yield (range(count),), {given.token: values}
    meter["covered-bytes"] += prod(grid.shape_of(region)) * array.layout.dtype.itemsize


def can_be_packed(box: Region, inputs: Sequence[Input]) -> bool:
    """Whether there is one stored input, which is not broadcast."""
    if len(inputs) != 1 or not isinstance(inputs[0].source, StoredArray):
        return False
    return all(own is not None or len(span) == 1 for own, span in zip(inputs[0].axes, box))


def _stored_blocks(
    windows: Windows, meter: Meter
) -> Iterator[tuple[Region, list[tuple[Input, HostArray]]]]:
    reads = windows.reads
    if len(reads) == 1 and len(reads[0].inputs) == 1:  # Each chunk can be taken as it comes.
        (read,) = reads
        tile = windows.stored_shape(read) if windows.is_compiled else windows.tile_shapes[0]
        for box, block in chunks_in(read.array, read.region, tile, meter, windows.is_compiled):
            meter["covered-bytes"] += block.nbytes
            yield read.view_box(box, windows.shape), [(read.inputs[0], block)]
        return
    streams = [
        _in_windows(read, windows, tile, meter) for read, tile in zip(reads, windows.tile_shapes)
    ]
    for window, *blocks in zip(windows, *streams, strict=True):
        yield window, [pair for own in blocks for pair in own]


def _in_windows(
    read: Read, windows: Windows, tile: Shape, meter: Meter
) -> Iterator[list[tuple[Input, HostArray]]]:
    def boxes() -> Iterator[Region]:
        return (box for box, _ in groupby(windows, read.stored_box))

    if windows.is_compiled:
        blocks = compiled_blocks(read.array, read.region, boxes(), meter)
    else:
        blocks = (block for _, block in read.array.blocks(read.region, boxes, tile, meter))
    for block, (_, served) in zip(blocks, groupby(windows, read.stored_box), strict=True):
        meter["covered-bytes"] += block.nbytes
        own = [(given, _share_of(block, read, given)) for given in read.inputs]
        yield from (own for _ in served)


def _share_of(block: HostArray, read: Read, given: Input) -> HostArray:
    if not any(read.halo):
        return block
    starts = (own.start - whole.start for own, whole in zip(given.region, read.region))
    return block[tuple(slice(at, at + n - h) for at, n, h in zip(starts, block.shape, read.halo))]


@dataclass(frozen=True, eq=False)
class ViewReader:
    """The values of a view whose inputs are all stored: a plan with no reducer."""

    view: ArrayView

    def __dask_tokenize__(self) -> object:
        return self.view.token

    def read(self, box: Region, meter: Meter) -> HostArray:
        """Where nothing is stored, a read-only block that takes no memory."""
        segments = list(self.view.tree.meeting(box))
        if len(segments) == 1:
            return self._read(segments[0], box, meter)
        out = np.empty(grid.shape_of(box), self.view.dtype)
        for segment in segments:
            both = intersection(box, segment.box)
            out[slices_of(relative(both, box))] = self._read(segment, both, meter)
        return out

    def _read(self, segment: Segment, box: Region, meter: Meter) -> HostArray:
        shape, values = grid.shape_of(box), Values()
        for given in segment.inputs:
            own = given.indexed(relative(box, segment.box))
            values[given.token] = own.arranged(unrepeated(_values_of(own, meter)))
        varying = varying_shape(values, len(shape))
        size = strip_size([self.view, *segment.inputs])
        if isinstance(segment.expression, Input) or prod(varying) <= size:
            found = _evaluated(segment.expression, values, grid.whole(shape))
        else:
            found = np.empty(varying, self.view.dtype)
            for strip in strips(shape, varying, size):
                cut(found, strip)[...] = _evaluated(segment.expression, values, strip)
        return found if found.shape == shape else np.broadcast_to(found, shape)


def _values_of(given: Input, meter: Meter) -> HostArray:
    if isinstance(given.source, Coarsened):
        return _coarsened(given.source, given.region, meter)
    assert isinstance(given.source, StoredArray)
    return given.source.read(given.region, meter)


def _coarsened(source: Coarsened, region: Region, meter: Meter) -> HostArray:
    out, reader = np.empty(grid.shape_of(region), source.dtype), ViewReader(source.view)
    steps = tuple(slice(None, None, positions.step) for positions in region)

    def fill(box: tuple[slice, ...]) -> None:
        block = reader.read(source.behind(tuple(p[own] for p, own in zip(region, box))), meter)
        started = perf_counter()
        if not any(block.strides):  # Nothing is stored, so one window stands for all.
            block = block[tuple(map(slice, source.factors))]
        out[box] = source.statistic.coarsened(block, source.factors)[steps]
        meter["kernel"] += perf_counter() - started

    with threads_for(out.size * prod(source.factors) * source.view.dtype.itemsize) as mapped:
        deque(mapped(fill, product(*map(_between, region, source.cuts))), maxlen=0)
    return out


def _between(positions: range, cuts: Sequence[int]) -> list[slice]:
    """The runs of the positions that no cut divides."""
    inner = cuts[bisect_right(cuts, positions[0]) : bisect_right(cuts, positions[-1])]
    ends = sorted({0, *(bisect_left(positions, cut) for cut in inner), len(positions)})
    return [slice(*pair) for pair in pairwise(ends)]


def strip_size(arrays: Iterable[ArrayView | Input]) -> int:
    return max(1, STRIP_BYTES // max(1, *(array.dtype.itemsize for array in arrays)))


def varying_shape(values: Values, ndim: int) -> Shape:
    shapes = [block.shape for block in values.values()]
    return shapes[0] if len(shapes) == 1 else tuple(map(max, zip((1,) * ndim, *shapes)))


def _evaluated(expression: Expr, values: Values, box: Region) -> HostArray:
    return Evaluator(lambda given: cut(values[given.token], box), len(box)).array(expression)
