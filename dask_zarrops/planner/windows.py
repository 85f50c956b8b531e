"""How a task goes through several stored arrays side by side, so that each chunk is decoded once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from dask_zarrops.config import Settings
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.expressions import Input
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.codecs.chunks import DirectCodec
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops.compiled import encoding_for

WINDOW_BYTES = 4 << 20
"""The compiled loop joins chunks up to this size, since Python holds the GIL for each window."""

_TASK_OVER_WINDOW = 4
_MAX_JOINED = 1024
_SMALL_BYTES = 512 << 10
"""Larger chunks are joined only along their first axis, where that takes no copying."""


class AxisGrid(NamedTuple):
    """Some positions along a stored axis, cut wherever they pass a multiple of ``length``."""

    positions: range
    length: int

    @property
    def size(self) -> int:
        return grid.cell_counts((self._rising,), (self.length,))[0]

    @property
    def reach(self) -> int:
        """The most positions between two cuts."""
        return min(len(self.positions), -(-self.length // abs(self.positions.step)))

    def cut(self, nth: int) -> int:
        """How many positions come before the nth piece."""
        is_rising = self.positions.step > 0
        nth = nth if is_rising else self.size - nth
        total = len(self.positions)
        before = total if nth == self.size else grid.cell_start(self._rising, self.length, nth)
        return before if is_rising else total - before

    def spans(self) -> list[range]:
        return [range(*ends) for ends in pairwise(map(self.cut, range(self.size + 1)))]

    def has_cuts_of(self, coarse: "AxisGrid") -> bool:
        if coarse.size == 1 or self.reach == 1:
            return True
        ours, theirs = self.positions, coarse.positions
        in_phase = ours.step == theirs.step and (ours.start - theirs.start) % self.length == 0
        return in_phase and coarse.length % self.length == 0

    @property
    def _rising(self) -> range:
        return self.positions if self.positions.step > 0 else self.positions[::-1]


@dataclass(frozen=True, eq=False)
class Read:
    """Inputs that lie so close in one array, as ``x[1:]`` and ``x[:-1]`` do, that one read serves all."""

    array: StoredArray
    inputs: list[Input]

    @property
    def axes(self) -> tuple[int | None, ...]:
        return self.inputs[0].axes

    @cached_property
    def region(self) -> Region:
        return tuple(
            range(min(p.start for p in along), max(p[-1] for p in along) + 1, along[0].step)
            for along in zip(*(given.region for given in self.inputs))
        )

    @cached_property
    def halo(self) -> Shape:
        """Along each stored axis, how much longer the region is than any one input."""
        return tuple(len(a) - len(b) for a, b in zip(self.region, self.inputs[0].region))

    def grid_along(self, axis: int, cell_shape: Shape) -> AxisGrid | None:
        own = self.axes[axis]
        return None if own is None else AxisGrid(self.inputs[0].positions[own], cell_shape[own])

    def has_halo_along(self, axis: int) -> bool:
        return (own := self.axes[axis]) is not None and self.halo[own] > 0

    def stored_box(self, box: Region) -> Region:
        """The part of the region that holds this box of every input."""
        spans = [range(1 + halo) for halo in self.halo]
        for span, own in zip(box, self.axes):
            if own is not None:
                span = _facing(span, self.inputs[0].positions[own])
                spans[own] = range(span.start, span.stop + self.halo[own])
        return tuple(spans)

    def view_box(self, stored: Region, shape: Shape) -> Region:
        """The reverse, for a read without a halo."""
        positions = self.inputs[0].positions
        return tuple(
            [
                range(length) if own is None else _facing(stored[own], positions[own])
                for own, length in zip(self.axes, shape)
            ]
        )


def _facing(span: range, positions: range) -> range:
    total = len(positions)
    return span if positions.step > 0 else range(total - span.stop, total - span.start)


def reads_for(inputs: Iterable[Input]) -> list[Read]:
    by_source: dict[object, list[Read]] = {}
    for given in inputs:
        if isinstance(given.source, StoredArray):
            reads = by_source.setdefault((given.source_token, given.axes), [])
            near = next((read for read in reads if _is_near(read, given)), None)
            if near is None:
                reads.append(Read(given.source, [given]))
            else:
                near.inputs.append(given)
    return [read for reads in by_source.values() for read in reads]


def _is_near(read: Read, given: Input) -> bool:
    pairs = zip(read.inputs[0].positions, given.positions, read.array.layout.chunk_shape)
    return all(
        a == b or (a.step == b.step == 1 and abs(a.start - b.start) < n) for a, b, n in pairs
    )


@dataclass(frozen=True, eq=False)
class Windows:
    """The boxes that a task takes in turn, each of which it holds whole for every read."""

    reads: Sequence[Read]
    shape: Shape
    settings: Settings
    may_compile: bool = False

    @cached_property
    def is_compiled(self) -> bool:
        """Whether the compiled loop reads them."""
        encodings = (encoding_for(read.array, read.region) for read in self.reads)
        return self.may_compile and bool(self.reads) and all(encodings)

    @cached_property
    def tile_shapes(self) -> list[Shape]:
        if self.is_compiled:
            return [read.array.layout.chunk_shape for read in self.reads]
        return [read.array.tile_shape(self.settings.batch_bytes) for read in self.reads]

    @cached_property
    def grids(self) -> list[AxisGrid]:
        return self._joined(self._fitted()) if self.is_compiled else self._fitted()

    def stored_shape(self, read: Read) -> Shape:
        """A window's length along each of a read's stored axes."""
        lengths = {own: along.length for own, along in zip(read.axes, self.grids)}
        return tuple(lengths.get(*pair) for pair in enumerate(read.array.layout.chunk_shape))

    def _joined(self, grids: list[AxisGrid]) -> list[AxisGrid]:
        read, size = self.reads[0], self.bytes_of(grids)
        codec = read.array.layout.codec
        assert isinstance(codec, DirectCodec)
        axes = [read.axes.index(own) for own in codec.order if own in read.axes]
        axes = [axis for axis in axes if self.shape[axis] > 1]
        most = min(WINDOW_BYTES, self.settings.task_bytes // _TASK_OVER_WINDOW)
        room = min(most // size, _MAX_JOINED)
        for axis in axes[::-1] if size < _SMALL_BYTES * len(self.reads) else axes[:1]:
            times = max(1, min(room, grids[axis].size))
            grids[axis] = AxisGrid(grids[axis].positions, times * grids[axis].length)
            room //= times
        return grids

    def _fitted(self) -> list[AxisGrid]:
        """The coarsest stored grid along each axis, if that fits.

        Where the other grids are not cut in the same places, windows are as long as fits, since
        the chunks on their edges are decoded twice.
        """
        each = [self._stored_grids(axis) for axis in range(len(self.shape))]
        grids = [max(along, key=lambda grid: grid.reach) for along in each]
        if len(self.reads) < 2 and not any(any(read.halo) for read in self.reads):
            return grids
        tiles = zip(self.tile_shapes, self.reads)
        tile_bytes = sum(prod(tile) * read.array.layout.dtype.itemsize for tile, read in tiles)
        max_bytes = max(self.settings.task_bytes // _TASK_OVER_WINDOW, tile_bytes)
        while self.bytes_of(grids) > max_bytes:
            axis = next(axis for axis, along in enumerate(grids) if along.reach > 1)
            grids[axis] = AxisGrid(grids[axis].positions, -(-grids[axis].length // 2))
        loose = [
            axis
            for axis, along in enumerate(each)
            if any(read.has_halo_along(axis) for read in self.reads)
            or not all(other.has_cuts_of(grids[axis]) for other in along)
        ]
        while loose:
            axis = loose.pop()
            longer = grids.copy()
            longer[axis] = AxisGrid(grids[axis].positions, 2 * grids[axis].length)
            if grids[axis].size > 1 and self.bytes_of(longer) <= max_bytes:
                grids, loose = longer, [axis, *loose]
        return grids

    def bytes_of(self, grids: Sequence[AxisGrid]) -> int:
        return sum(
            read.array.layout.dtype.itemsize
            * prod(along.reach for along, own in zip(grids, read.axes) if own is not None)
            for read in self.reads
        )

    def __iter__(self) -> Iterator[Region]:
        """Axes along which an array is broadcast vary fastest, so that its block stays in hand."""
        axes = range(len(self.shape))
        order = sorted(axes, key=lambda axis: sum(read.axes[axis] is None for read in self.reads))
        places = [order.index(axis) for axis in axes]
        for spans in product(*(self.grids[axis].spans() for axis in order)):
            yield tuple([spans[place] for place in places])

    def _stored_grids(self, axis: int) -> list[AxisGrid]:
        grids = (read.grid_along(axis, tile) for read, tile in zip(self.reads, self.tile_shapes))
        return [*filter(None, grids)] or [AxisGrid(range(self.shape[axis]), self.shape[axis])]
