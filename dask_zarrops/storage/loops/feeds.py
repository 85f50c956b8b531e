"""Reading one window after another into the same buffer, as a step of a compiled routine."""

from math import prod

import numpy as np

from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.kernels.chunks import Encoding, Shares, Window
from dask_zarrops.metrics import Meter
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.codecs.chunks import DirectCodec
from dask_zarrops.storage.loops.compiled import CompiledLoop, are_absent
from dask_zarrops.storage.loops.runs import as_stored, listed, run_for


class Feed:
    """One array's buffer. Each window is put at its corner."""

    def __init__(self, array: StoredArray, encoding: Encoding, room: Shape, meter: Meter) -> None:
        """``room`` is the shape of the largest window."""
        codec = array.layout.codec
        assert isinstance(codec, DirectCodec)
        self.array, self.encoding, self.meter = array, encoding, meter
        self.loop = CompiledLoop(array, encoding, meter)
        self.memory = np.empty(prod(room), array.dtype)
        self.buffer = codec.shaped_as(self.memory, room)
        self.chunks_per_window = prod(-(-n // m) for n, m in zip(room, array.layout.chunk_shape))
        self._last = np.zeros((1, len(room), 2), np.int64)

    def reads_of(self, ends: HostArray) -> "Reads | None":
        """List the chunks of the next windows, given by their start and stop along each axis.

        A window that is the same as the one before is not read again. Return None if all are.
        """
        is_new = (ends != np.concatenate([self._last, ends[:-1]])).any(axis=(1, 2))
        self._last = ends[-1:]
        return Reads(self, ends, is_new) if is_new.any() else None

    def finish(self) -> None:
        self.array.check_metadata(must_exist=self.loop.met_absent)


class Reads:
    """The chunks of some windows of a feed."""

    def __init__(self, feed: Feed, ends: HostArray, is_new: HostArray) -> None:
        layout = feed.array.layout
        self._feed, self._shapes = feed, ends[..., 1] - ends[..., 0]
        self._listing = listed(layout, ends[is_new])
        self._run = run_for(feed.array, self._listing, feed.meter)
        windows = np.flatnonzero(is_new)[self._listing.owners]
        sizes = self._shapes.prod(axis=1) * is_new * layout.dtype.itemsize
        self._shares = Shares(windows.searchsorted(np.arange(len(ends) + 1)), sizes)
        feed.meter["covered-bytes"] += int(sizes.sum())

    def arguments(self) -> tuple[object, ...]:
        """Return what ``reading_loops.read_window`` takes after the progress."""
        feed, layout = self._feed, self._feed.array.layout
        (room,) = as_stored(layout, np.array([feed.buffer.shape]))
        window = Window(room, as_stored(layout, self._listing.corners))
        out = feed.memory.view(np.uint8)
        return self._run, feed.encoding, feed.loop.buffers, window, self._shares, out

    def is_absent(self, window: int) -> bool:
        """Whether the loop has found that none of a window's chunks is stored."""
        first, stop = self._shares.firsts[window : window + 2]
        return first < stop and bool(are_absent(self._run.outcomes[first:stop]).all())

    def complete(self, window: int) -> None:
        """Put in the buffer the chunks of a window that the loop found absent, or declined."""
        if self._shares.unread_bytes[window]:
            first, stop = self._shares.firsts[window : window + 2]
            block = self._feed.buffer[tuple(map(slice, self._shapes[window]))]
            listing, outcomes = self._listing.rows(first, stop), self._run.outcomes[first:stop]
            block[...] = self._feed.loop.completed(block, listing, outcomes)
            self._shares.unread_bytes[window] = 0

    def finish(self) -> float:
        """Add what was read to the meter, and return the seconds that the loop took over it."""
        return self._feed.loop.account_for(self._listing, self._run)
