"""Reading local chunks by the loop that needs no GIL.

It *declines* a chunk that is unusual or damaged. The Python loop then reads that one, or raises the error.
"""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from dask_zarrops.kernels import chunks
from dask_zarrops.kernels.backends import read_loop
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.chunks import Buffers, ChunkRun, Encoding
from dask_zarrops.kernels.protocol import LanedCounts
from dask_zarrops.metrics import Meter
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.spans import FileSpans
from dask_zarrops.storage.codecs.chunks import DirectCodec
from dask_zarrops.storage.codecs.compressors import blosc_threads
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops.python import Pack, python_packs
from dask_zarrops.storage.loops.runs import Listing, as_stored, bounds_of, listed, run_for

MAX_RUN = 4096
_MAX_CHUNK_BYTES = 1 << 30
"""So that no count of one chunk's bytes or values overflows 32 bits."""
MAX_CALL_BYTES = 32 << 20
"""Python sees Ctrl-C only between calls."""


class CompiledLoop:
    """The buffers and the accounts for reading one array."""

    def __init__(
        self, array: StoredArray, encoding: Encoding, meter: Meter, pack_bytes: int = 0
    ) -> None:
        """``pack_bytes`` is rounded down to whole chunks, but to one at least."""
        self.array, self.encoding, self.meter = array, encoding, meter
        size = array.layout.chunk_bytes
        pack_bytes = max(1, pack_bytes // size) * size
        stored_bytes = size + size // 64 + 1024
        # Allocated apart, glibc may return them to the system, and each task faults them in again.
        shuffled_end = pack_bytes + (size if encoding.planes > 1 else 0)
        memory = np.empty(shuffled_end + stored_bytes, np.uint8)
        self.buffers = Buffers(
            stored=memory[shuffled_end:],
            shuffled=memory[pack_bytes:shuffled_end],
            pack=memory[:pack_bytes],
            totals=np.zeros(4, np.int64),
        )
        self._met_absent = False

    def packs(self, regions: Iterable[Region], table: LanedCounts | None) -> Iterator[Pack]:
        """Yield some regions' values. With a table, count them in that, and yield only those declined."""
        layout = self.array.layout
        for listing in chain.from_iterable(map(self._listings, regions)):
            run = run_for(self.array, listing, self.meter)
            yield from self._packed(run, table)
            self.account_for(listing, run)
            absent = listing.crops[are_absent(run.outcomes)]
            if absent.size:
                yield Pack(int((absent[..., 1] - absent[..., 0]).prod(axis=1).sum()), None)
            if declined := self.regions_of(listing, run.outcomes == chunks.DECLINED):
                whole, shape = grid.whole(layout.shape), layout.object_shape
                yield from python_packs(self.array, whole, declined, shape, self.meter)
        self.finish()

    def _listings(self, region: Region) -> Iterator[Listing]:
        layout, bounds = self.array.layout, bounds_of([region])
        total = grid.cell_total(region, layout.chunk_shape)
        for start in range(0, total, MAX_RUN):
            yield listed(layout, bounds, range(start, min(total, start + MAX_RUN)))

    def _packed(self, run: ChunkRun, table: LanedCounts | None) -> Iterator[Pack]:
        layout, pack = self.array.layout, self.buffers.pack
        words = pack.view(f"u{layout.dtype.itemsize}") if table else pack
        buffers = self.buffers._replace(pack=words)
        number, most = 0, max(1, MAX_CALL_BYTES // layout.chunk_bytes)
        while number < len(run.outcomes):
            stop = min(len(run.outcomes), number + most)
            lanes, class_ends = table.lanes_for(most * layout.codec.size) if table else (None, None)
            number, used = read_loop().read_chunks(
                run, self.encoding, number, stop, buffers, lanes, class_ends, None, pack
            )
            if used:
                yield Pack(used // layout.dtype.itemsize, pack[:used].view(layout.dtype))

    def regions_of(self, listing: Listing, chosen: HostArray) -> list[Region]:
        """Return where the chosen chunks' crops lie in the array."""
        starts = listing.numbers[chosen] * self.array.layout.chunk_shape
        ends = (listing.crops[chosen] + starts[..., None]).tolist()
        return [tuple([range(*pair) for pair in pairs]) for pairs in ends]

    def account_for(self, listing: Listing, run: ChunkRun) -> float:
        """Add a run that has been read to the meter, and return the seconds that it took."""
        loop, meter, totals = read_loop(), self.meter, self.buffers.totals.tolist()
        self.buffers.totals[:] = 0
        for phase, place in ("fetch", loop.FETCH), ("decode", loop.DECODE), ("kernel", loop.KERNEL):
            meter[phase] += totals[place] / 1e9
        meter["fetched-bytes"] += totals[loop.FETCHED]
        counts = np.bincount(run.outcomes, minlength=4).tolist()
        meter["decoded-chunks"] += counts[chunks.DECODED]
        meter["decoded-bytes"] += counts[chunks.DECODED] * self.array.layout.chunk_bytes
        meter["compiled-chunks"] += counts[chunks.DECODED]
        if absent := counts[chunks.BLANK] + counts[chunks.MISSING]:
            meter["skipped-chunks"] += absent
            self._met_absent = True
            self._refuse_broken_links(listing.numbers[run.outcomes == chunks.MISSING])
        return (totals[loop.FETCH] + totals[loop.DECODE] + totals[loop.KERNEL]) / 1e9

    def finish(self) -> None:
        """Check the array's metadata, without which no absent chunk can be believed."""
        self.array.check_metadata(must_exist=self._met_absent)

    def _refuse_broken_links(self, missing: HostArray) -> None:
        """Raise if the folder of any missing chunk is behind a broken link."""
        for above in {*map(tuple, missing[:, :-1].tolist())}:
            assert isinstance(self.array.location, LocalBackend)
            self.array.location.lacks(self.array.layout.key_of((*above, 0)).rpartition("/")[0])


def are_absent(outcomes: HostArray) -> HostArray:
    return (outcomes == chunks.BLANK) | (outcomes == chunks.MISSING)


def loop_for(
    array: StoredArray, region: Region, meter: Meter, pack_bytes: int = 0
) -> CompiledLoop | None:
    """Return a loop for an opened array, or None if it cannot read this region."""
    encoding = encoding_for(array, region)
    return encoding and CompiledLoop(array, encoding, meter, pack_bytes)


def encoding_for(array: StoredArray, region: Region) -> Encoding | None:
    """Return what the loop needs to decode the chunks, or None if it cannot read this region."""
    layout, codec = array.layout, array.layout.codec
    has_the_calls = sys.platform in ("linux", "darwin") and sys.maxsize > 1 << 32
    is_local = isinstance(array.location, LocalBackend | FileSpans)
    if not (has_the_calls and is_local and array.absent_is_fill):
        return None
    if not (isinstance(codec, DirectCodec) and region and layout.key_template):
        return None
    is_dense = all(len(positions) == 1 or positions.step == 1 for positions in region)
    if not is_dense or layout.chunk_bytes > _MAX_CHUNK_BYTES or not (decoder := codec.decoder):
        return None
    (shape,) = as_stored(layout, np.array([layout.chunk_shape]))
    blank, threads = np.frombuffer(codec.blank, np.uint8), blosc_threads(layout.chunk_bytes)
    return Encoding(decoder, shape, blank, codec.shuffled_size, threads)
