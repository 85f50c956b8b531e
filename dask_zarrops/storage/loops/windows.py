"""Having the compiled loop put chunks together into windows, one after another in the same memory."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod

import numpy as np

from dask_zarrops.kernels import chunks
from dask_zarrops.kernels.backends import read_loop
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.kernels.chunks import Shares, Window
from dask_zarrops.storage import grid
from dask_zarrops.storage.codecs.chunks import DirectCodec
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops import compiled
from dask_zarrops.storage.loops.compiled import CompiledLoop, are_absent
from dask_zarrops.storage.loops.runs import as_stored, bounds_of, listed, run_for


class WindowChunks:
    """The chunks of some windows of an array, listed together."""

    def __init__(self, loop: CompiledLoop, bounds: HostArray, is_read: HostArray) -> None:
        """A window for which ``is_read`` is false gets no chunks, and counts as complete."""
        self._loop, layout = loop, loop.array.layout
        self._listing = listed(layout, bounds[is_read])
        self._run = run_for(loop.array, self._listing, loop.meter)
        self._corners = as_stored(layout, self._listing.corners)
        self.shapes = bounds[..., 1] - bounds[..., 0]
        windows = np.flatnonzero(is_read)[self._listing.owners]
        sizes = self.shapes.prod(axis=1) * is_read * layout.dtype.itemsize
        self._shares = Shares(windows.searchsorted(np.arange(len(bounds) + 1)), sizes)
        self.total_bytes = int(sizes.sum())

    def arguments(self, memory: HostArray, shape: Shape) -> tuple[object, ...]:
        """Return what ``read_window`` takes after the status, to read into an array of this shape."""
        loop = self._loop
        window = Window(as_stored(loop.array.layout, np.array([shape]))[0], self._corners)
        return self._run, loop.encoding, loop.buffers, window, self._shares, memory.view(np.uint8)

    def is_absent(self, window: int) -> bool:
        """Whether the loop has found that none of a window's chunks is stored."""
        outcomes = self._run.outcomes[slice(*self._shares.firsts[window : window + 2])]
        return bool(outcomes.size and are_absent(outcomes).all())

    def complete(self, window: int, block: HostArray) -> None:
        """Put in a window's block the chunks that the loop has found absent, or declined."""
        if not self._shares.unread_bytes[window]:
            return
        self._shares.unread_bytes[window], array = 0, self._loop.array
        if self.is_absent(window):
            block[...] = array.layout.fill.reshape(())
            return
        first, stop = self._shares.firsts[window : window + 2]
        rest = first + np.flatnonzero(self._run.outcomes[first:stop] != chunks.DECODED)
        for number, region in zip(rest, self._loop.regions_of(self._listing, rest)):
            corner = self._listing.corners[number].tolist()
            place = tuple([slice(at, at + len(span)) for at, span in zip(corner, region)])
            if self._run.outcomes[number] == chunks.DECLINED:
                block[place] = array.read(region, self._loop.meter)
            else:
                block[place] = array.layout.fill.reshape(())

    def finish(self) -> float:
        """Add what was read to the meter, and return the seconds that the loop took over it."""
        return self._loop.account_for(self._listing, self._run)


def shaped(loop: CompiledLoop, memory: HostArray, shape: Shape) -> HostArray:
    """Return the start of some flat memory as a window, with its axes laid out as a chunk's are."""
    codec = loop.array.layout.codec
    assert isinstance(codec, DirectCodec)
    return codec.shaped_as(memory[: prod(shape)], shape)


def blocks(loop: CompiledLoop, regions: Iterable[Region]) -> Iterator[HostArray]:
    """Yield each region's values, in a buffer that the next overwrites."""
    group: list[Region] = []
    total = 0
    for region in regions:
        count = grid.cell_total(region, loop.array.layout.chunk_shape)
        if (total := total + count) > compiled.MAX_RUN:
            yield from _assembled(loop, group)
            group, total = [], count
        if count > compiled.MAX_RUN:  # Listing them would take more memory than their values do.
            yield loop.array.read(region, loop.meter)
        else:
            group.append(region)
    yield from _assembled(loop, group)
    loop.finish()


def _assembled(loop: CompiledLoop, regions: Sequence[Region]) -> Iterator[HostArray]:
    if not regions:
        return
    layout, shapes = loop.array.layout, list(map(grid.shape_of, regions))
    listing = WindowChunks(loop, bounds_of(regions), np.ones(len(regions), bool))
    # The array that owns the memory has a block's shape, so a lone block need not be copied.
    memory = np.empty(max(shapes, key=prod), layout.dtype).reshape(-1)
    for window, shape in enumerate(shapes):
        status = np.array([window, False])
        read_loop().read_window(status, *listing.arguments(memory, shape))
        if status[chunks.IS_UNREAD] and listing.is_absent(window):
            yield layout.blank(shape)
            continue
        block = shaped(loop, memory, shape)
        listing.complete(window, block)
        yield block
    listing.finish()
