"""The regions of stored arrays that a task reads, each fetched and decoded once."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.metrics import Meter
from dask_zarrops.plan.positions import Positions, Selection, hull, shifted, taken
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops.packs import blocks_of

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

    def take(self, selection: Selection, *, keeps: bool) -> HostArray:
        """Return selected values. Unless the caller ``keeps`` them, the next take may change them."""
        block = self.block
        if block is None:
            block = next(self.stream.blocks)
            # An absent chunk is one value, which nothing changes.
            is_in_buffer = any(block.strides)
            if is_in_buffer and not self.is_last and (keeps or self.takers > 1):
                block = block.copy("K")
        self.takers -= 1
        self.block = block if self.takers else None
        if selection == self.region:
            return block
        return taken(block, list(map(_within, selection, self.region)))


@dataclass(eq=False)
class _Stream:
    """The fetches of one array, in the order in which they are first taken from."""

    array: StoredArray
    fetches: list[Fetch] = field(default_factory=list)
    circles: dict[object, list[Fetch]] = field(default_factory=dict)
    """The same by their window and circle."""
    blocks: Iterator[HostArray] = field(default_factory=lambda: iter(()))


class Fetcher:
    """Notes all that some windows need, so that requests can run ahead, and then reads it.

    Each fetch must first be taken from in the order in which it was asked for.
    """

    def __init__(self) -> None:
        self._streams: dict[str, _Stream] = {}

    def ask(self, array: StoredArray, selection: Selection, window: int, circle: object) -> Fetch:
        """Return the fetch that will have a selection's values.

        Selections of one window and one circle share a fetch if they share chunks, as ``x[1:]``
        and ``x[:-1]`` do.
        """
        region, chunk = tuple(map(hull, selection)), array.layout.chunk_shape
        stream = self._streams.setdefault(array.token, _Stream(array))
        others = stream.circles.setdefault((window, circle), [])
        for fetch in others[-_LOOK_BACK:]:
            both = tuple(map(_around, fetch.region, region))
            apart = grid.cell_total(fetch.region, chunk) + grid.cell_total(region, chunk)
            if grid.cell_total(both, chunk) < apart:
                fetch.region = both
                fetch.takers += 1
                return fetch
        if stream.fetches and stream.fetches[-1].window == window:
            stream.fetches[-1].is_last = False
        fetch = Fetch(stream, region, window)
        stream.fetches.append(fetch)
        others.append(fetch)
        return fetch

    def start(self, meter: Meter, tile_bytes: int, backend: Backend) -> None:
        for stream in self._streams.values():
            array, regions = stream.array, [fetch.region for fetch in stream.fetches]
            stream.blocks = blocks_of(array, regions, array.tile_shape(tile_bytes), meter, backend)
            stream.fetches.clear()
            stream.circles.clear()

    def finish(self) -> None:
        """Run each stream to its end, where it checks its array's metadata."""
        for stream in self._streams.values():
            next(stream.blocks, None)


def _around(one: range, other: range) -> range:
    return range(min(one.start, other.start), max(one.stop, other.stop))


def _within(positions: Positions, span: range) -> Positions:
    return shifted(positions, -span.start)
