"""How a task goes through several sources side by side, so that each chunk is decoded once."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, starmap
from math import prod

import numpy as np

from dask_zarrops.config import Settings
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.kernels.workloads import Workload
from dask_zarrops.plan.expressions import Input
from dask_zarrops.plan.grids import AxisGrid, RegularGrid, grid_for, has_cuts_of, spans_in
from dask_zarrops.plan.positions import Picks
from dask_zarrops.plan.sources import Node, cuts_of
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.codecs.chunks import DirectCodec
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops.packs import may_be_compiled

WINDOW_BYTES = 4 << 20
"""The compiled loop joins chunks up to this size, since Python holds the GIL for each window."""

_CACHED_BYTES = 2 << 20
_TASK_OVER_WINDOW = 4
_TASK_OVER_CARRIED = 2
_MAX_JOINED = 1024
_SMALL_BYTES = 512 << 10
"""Larger chunks are joined only along their first axis, where that takes no copying."""


def joined_limit(settings: Settings, usual_bytes: int = WINDOW_BYTES) -> int:
    """Return the size up to which small chunks are joined.

    It is at most half the largest window, since a chain of steps holds several such arrays.
    """
    largest_window = settings.task_bytes // _TASK_OVER_WINDOW
    return min(usual_bytes, largest_window // 2)


@dataclass(frozen=True, eq=False)
class Read:
    """Inputs that lie so close in one source, as ``x[1:]`` and ``x[:-1]`` do, that one read serves all."""

    source: StoredArray | Node
    inputs: list[Input]

    @property
    def axes(self) -> tuple[int | None, ...]:
        return self.inputs[0].axes

    def grid_along(self, axis: int, tile_shape: Shape | None) -> AxisGrid | None:
        """Return where it is cut between such tiles of a stored array, or between a node's boxes."""
        if (source_axis := self.axes[axis]) is None:
            return None
        cuts = tile_shape[source_axis] if tile_shape else cuts_of(self.source, source_axis)
        return grid_for(self.inputs[0].positions[source_axis], cuts)

    def has_halo_along(self, axis: int) -> bool:
        source_axis = self.axes[axis]
        return (
            source_axis is not None
            and len({operand.positions[source_axis] for operand in self.inputs}) > 1
        )

    def is_picked_along(self, axis: int) -> bool:
        source_axis = self.axes[axis]
        return source_axis is not None and isinstance(self.inputs[0].positions[source_axis], Picks)

    def view_box(self, stored: Region, shape: Shape) -> Region:
        """Return the box of the view that a box of the only input's region fills."""
        operand, box = self.inputs[0], []
        for source_axis, length in zip(self.axes, shape):
            if source_axis is None:
                box.append(range(length))
            elif operand.positions[source_axis] == operand.region[source_axis]:
                box.append(stored[source_axis])
            else:
                box.append(
                    range(length - stored[source_axis].stop, length - stored[source_axis].start)
                )
        return tuple(box)


def reads_for(inputs: Iterable[Input]) -> list[Read]:
    by_source: dict[object, list[Read]] = {}
    for operand in inputs:
        if isinstance(operand.source, StoredArray | Node):
            reads = by_source.setdefault((operand.source.token, operand.axes), [])
            near = next((read for read in reads if _is_near(read, operand)), None)
            if near is None:
                reads.append(Read(operand.source, [operand]))
            else:
                near.inputs.append(operand)
    return [read for reads in by_source.values() for read in reads]


def _is_near(read: Read, operand: Input) -> bool:
    for axis, (ours, theirs) in enumerate(zip(read.inputs[0].positions, operand.positions)):
        if ours == theirs:
            continue
        if isinstance(ours, Picks) or isinstance(theirs, Picks):
            return False
        if (ours.step, theirs.step) != (1, 1):
            return False
        cuts = cuts_of(read.source, axis)
        if abs(ours.start - theirs.start) >= (cuts if isinstance(cuts, int) else cuts[1]):
            return False
    return True


@dataclass(frozen=True, eq=False)
class Windows:
    """The boxes that a task takes in turn, each of which it holds whole for every read."""

    reads: Sequence[Read]
    shape: Shape
    settings: Settings
    may_compile: bool = False
    joined_bytes: int = WINDOW_BYTES
    """The size up to which the compiled loop joins chunks."""

    @cached_property
    def is_compiled(self) -> bool:
        """Whether the compiled loop reads them all. A lone array with steps is left to Python's."""
        is_lone = sum(len(read.inputs) for read in self.reads) == 1
        return (
            self.may_compile
            and bool(self.reads)
            and all(
                isinstance(read.source, StoredArray)
                and may_be_compiled(
                    read.source, read.inputs[0].region if is_lone else grid.whole(read.source.shape)
                )
                for read in self.reads
            )
        )

    @cached_property
    def tile_shapes(self) -> list[Shape | None]:
        """What is read as one, of each stored array. None for a node."""
        return list(map(self._tile_shape, self.reads))

    @cached_property
    def grids(self) -> list[AxisGrid]:
        grids = self._fitted()
        if not self.is_compiled:
            return grids
        if any(starmap(self._cuts_through_chunks, enumerate(grids))):
            # Some chunks are then decoded twice, and the cost model has counted the Python loop's windows.
            grids = list(replace(self, may_compile=False).grids)
        return self._joined(grids)

    @cached_property
    def leads(self) -> Shape:
        each = (operand.leads for read in self.reads for operand in read.inputs)
        return tuple(map(max, zip((0,) * len(self.shape), *each)))

    @cached_property
    def order(self) -> list[int]:
        """The axes, ending with the one that varies fastest.

        That is one along which a state is carried, or else an array is broadcast, so that the
        state or the block stays in hand.
        """

        def rank(axis: int) -> tuple[int, int]:
            return self.leads[axis], sum(read.axes[axis] is None for read in self.reads)

        return sorted(range(len(self.shape)), key=rank)

    @cached_property
    def for_routine(self) -> "Windows":
        """Smaller windows, which stay in the cache, for when no Python runs between them."""
        return replace(self, joined_bytes=_CACHED_BYTES)

    def carried_bytes(self, grids: Sequence[AxisGrid]) -> int:
        shape = tuple(along.reach for along in grids)
        return sum(operand.carried_bytes(shape) for read in self.reads for operand in read.inputs)

    def stored_shape(self, read: Read) -> Shape:
        """Return what is read as one, along each axis of an array that is the only one."""
        shape = list(self._tile_shape(read) or ())
        for source_axis, along in zip(read.axes, self.grids):
            if self.is_compiled and source_axis is not None and isinstance(along, RegularGrid):
                shape[source_axis] = along.length
        return tuple(shape)

    def cuts_through_chunks(self, axis: int) -> bool:
        """Whether some chunk may be needed by two windows that lie side by side along an axis."""
        return self._cuts_through_chunks(axis, self.grids[axis])

    def _cuts_through_chunks(self, axis: int, cuts: AxisGrid) -> bool:
        if cuts.size == 1 or None in self.tile_shapes:
            return cuts.size > 1
        if any(read.has_halo_along(axis) or read.is_picked_along(axis) for read in self.reads):
            return True
        grids = (read.grid_along(axis, None) for read in self.reads)
        return not all(has_cuts_of(along, cuts) for along in grids if along)

    def bytes_of(self, grids: Sequence[AxisGrid]) -> int:
        return sum(self._bytes_in(read, grids) for read in self.reads)

    def within(self, box: Region) -> Iterator[Region]:
        """Yield their parts that lie in a box, counted from its corner."""
        order = self.order
        places = [order.index(axis) for axis in range(len(order))]
        for spans in product(*(spans_in(self.grids[axis].within(box[axis])) for axis in order)):
            yield tuple([spans[place] for place in places])

    def bounds_within(self, box: Region) -> HostArray:
        """Return those parts at once: for each window and axis, the start and the stop."""
        edges = [self.grids[axis].within(box[axis]).edges for axis in self.order]
        numbers = np.indices([along.size - 1 for along in edges]).reshape(len(box), -1)
        bounds = np.empty((numbers.shape[1], len(box), 2), np.int64)
        for axis, along, nth in zip(self.order, edges, numbers):
            bounds[:, axis, 0], bounds[:, axis, 1] = along[nth], along[nth + 1]
        return bounds

    def _tile_shape(self, read: Read) -> Shape | None:
        if not isinstance(read.source, StoredArray):
            return None
        if self.is_compiled:
            return read.source.layout.chunk_shape
        return read.source.tile_shape(self.settings.batch_bytes)

    def _joined(self, grids: list[AxisGrid]) -> list[AxisGrid]:
        read, size = self.reads[0], self.bytes_of(grids)
        assert isinstance(read.source, StoredArray)
        codec = read.source.layout.codec
        assert isinstance(codec, DirectCodec)
        axes = [
            read.axes.index(source_axis) for source_axis in codec.order if source_axis in read.axes
        ]
        axes = [axis for axis in axes if self.shape[axis] > 1]
        most = joined_limit(self.settings, self.joined_bytes)
        room = min(most // size, _MAX_JOINED)
        for axis in axes[::-1] if size < _SMALL_BYTES * len(self.reads) else axes[:1]:
            times = max(1, min(room, grids[axis].size))
            grids[axis] = grids[axis].joined(times)
            room //= times
        return grids

    def _fitted(self) -> list[AxisGrid]:
        """Return the coarsest of the sources' grids along each axis, if that fits.

        Where the other grids are not cut in the same places, windows are as long as fits, since
        the chunks on their edges are decoded twice.
        """
        each = [self._source_grids(axis) for axis in range(len(self.shape))]
        grids = [max(along, key=lambda grid: grid.reach) for along in each]
        inputs = [operand for read in self.reads for operand in read.inputs]
        if len(inputs) < 2 and all(operand.is_slice_of_stored for operand in inputs):
            return grids
        least = sum(map(_unit_bytes, self.reads, self.tile_shapes))
        max_bytes = max(self.settings.task_bytes // _TASK_OVER_WINDOW, least)
        while self.bytes_of(grids) > max_bytes:
            axis = next(axis for axis, along in enumerate(grids) if along.reach > 1)
            grids[axis] = grids[axis].halved()
        max_carried = self.settings.task_bytes // _TASK_OVER_CARRIED
        for axis in self.order[:-1] if any(self.leads) else ():
            while grids[axis].reach > 1 and self.carried_bytes(grids) > max_carried:
                grids[axis] = grids[axis].halved()
        max_carried = max(max_carried, self.carried_bytes(grids))
        loose = [
            axis
            for axis, along in enumerate(each)
            if any(read.has_halo_along(axis) for read in self.reads)
            or not all(has_cuts_of(other, grids[axis]) for other in along)
        ]
        while loose:
            axis = loose.pop()
            longer = grids.copy()
            longer[axis] = grids[axis].joined(2)
            fits = self.bytes_of(longer) <= max_bytes and self.carried_bytes(longer) <= max_carried
            if grids[axis].size > 1 and fits:
                grids, loose = longer, [axis, *loose]
        return grids

    def _source_grids(self, axis: int) -> list[AxisGrid]:
        """Return each source's grid along an axis.

        A node that is broadcast, as in ``x - x.mean(axis)``, is left whole, since it would be
        computed again after a cut.
        """
        whole = RegularGrid.whole(self.shape[axis])
        grids = []
        for read, tile in zip(self.reads, self.tile_shapes):
            if along := read.grid_along(axis, tile):
                grids.append(along)
            elif tile is None:
                grids.append(whole)
        return grids or [whole]

    @staticmethod
    def _bytes_in(read: Read, grids: Sequence[AxisGrid]) -> int:
        lengths = (
            along.reach for along, source_axis in zip(grids, read.axes) if source_axis is not None
        )
        return read.source.dtype.itemsize * prod(lengths)


def _unit_bytes(read: Read, tile_shape: Shape | None) -> int:
    """Return the size of what a source gives at once, which a window may always hold."""
    source = read.source
    shape = source.partition.largest if isinstance(source, Node) else tile_shape
    return prod(shape or ()) * source.dtype.itemsize


def workload_of_blocks(view: ArrayView, settings: Settings) -> Workload:
    """Return the workload of only reading a view. The compiled loop pays where chunks are small.

    A block is read in pieces of a few MiB of its own dtype, so that counts as well as the stored one.
    """
    itemsize = max([view.dtype.itemsize, *(array.dtype.itemsize for array in view.stored)])
    sizes = (prod(array.layout.chunk_shape) * itemsize for array in view.stored)
    if not (view.carries or any(size < _SMALL_BYTES for size in sizes)):
        return Workload()
    return Workload.of(prod(view.shape) * view.dtype.itemsize, settings)
