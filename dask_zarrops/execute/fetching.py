"""The regions of stored arrays that a task reads, each fetched and decoded once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.metrics import Meter
from dask_zarrops.plan.positions import Picks, Positions, Selection, covering, shifted, taken
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops.packs import blocks_of, lattice_of

_LOOK_BACK = 8
"""A region is compared with this many earlier ones, to see whether one read can serve both."""


@dataclass(eq=False)
class Fetch:
    """One region, and how many selections are still to be taken from it."""

    stream: "_Stream"
    region: Region
    window: int
    takers: int = 1
    is_last: bool = True
    """Whether its stream reads nothing more for this window, so that its buffer stays as it is."""
    block: HostArray | None = None

    def take(self, selection: Selection, keeps: bool) -> HostArray:
        """Return selected values. Unless the caller ``keeps`` them, the next take may change them."""
        block = self.block
        if block is None:
            block = next(self.stream.blocks)
            if not self.is_last and (keeps or self.takers > 1) and any(block.strides):
                block = block.copy("K")
        self.takers -= 1
        self.block = block if self.takers else None
        if selection == self.region:
            return block
        return taken(block, list(map(_within, selection, self.region)))


class _Stream:
    """The fetches of one array that have the same steps, in the order in which they are taken."""

    def __init__(self) -> None:
        self.fetches: list[Fetch] = []
        self.blocks: Iterator[HostArray] = iter(())


class Fetcher:
    """Notes all that some windows need, so that requests can run ahead, and then reads it.

    Each fetch must first be taken from in the order in which it was asked for.
    """

    def __init__(self) -> None:
        self._arrays: dict[str, StoredArray] = {}
        self._streams: dict[tuple[str, Region], _Stream] = defaultdict(_Stream)

    def ask(self, array: StoredArray, selection: Selection, window: int) -> Fetch:
        """Selections of one window that share chunks, as ``x[1:]`` and ``x[:-1]`` do, share a fetch."""
        region = tuple(map(covering, selection))
        lattice = lattice_of(region, array.shape)
        self._arrays[array.token] = array
        stream = self._streams[array.token, lattice]
        recent = [fetch for fetch in stream.fetches[-_LOOK_BACK:] if fetch.window == window]
        for fetch in recent:
            both = tuple(map(_around, fetch.region, region, lattice))
            counts = [
                grid.cell_total(r, array.layout.chunk_shape) for r in (fetch.region, region, both)
            ]
            if counts[2] < counts[0] + counts[1]:
                fetch.region = both
                fetch.takers += 1
                return fetch
        if recent:
            recent[-1].is_last = False
        stream.fetches.append(Fetch(stream, region, window))
        return stream.fetches[-1]

    def start(self, meter: Meter, tile_bytes: int, compiled: bool) -> None:
        for (token, _), stream in self._streams.items():
            array, regions = self._arrays[token], [fetch.region for fetch in stream.fetches]
            stream.blocks = blocks_of(array, regions, array.tile_shape(tile_bytes), meter, compiled)
            stream.fetches.clear()

    def finish(self) -> None:
        """A stream checks its array's metadata after its last block."""
        for stream in self._streams.values():
            next(stream.blocks, None)


def _around(one: range, other: range, lattice: range) -> range:
    return range(min(one[0], other[0]), max(one[-1], other[-1]) + 1, lattice.step)


def _within(positions: Positions, span: range) -> Positions:
    """Return positions of an array as positions in the values of a rising span that has them."""
    if isinstance(positions, Picks) or span.step == 1:
        return shifted(positions, -span.start)
    first, step = span.index(positions[0]), 1 if positions.step > 0 else -1
    return range(first, first + step * len(positions), step)
