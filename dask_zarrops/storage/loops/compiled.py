"""Reading local chunks by the loop that needs no GIL.

It *declines* a chunk that is unusual or damaged. The Python loop then reads that one, or raises the error.
"""

import sys
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from dask_zarrops.kernels import chunks
from dask_zarrops.kernels.backends import read_loop
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.chunks import Buffers, ChunkRun, Encoding, Window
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
from dask_zarrops.storage.loops.runs import Listing, as_stored, ends_of, listed, run_for

MAX_RUN = 4096
_MAX_CHUNK_BYTES = 1 << 30
"""So that no count of one chunk's bytes or values overflows 32 bits."""
MAX_CALL_BYTES = 32 << 20
"""Python sees Ctrl-C only between calls."""


class CompiledLoop:
    def __init__(
        self, array: StoredArray, encoding: Encoding, meter: Meter, pack_bytes: int = 0
    ) -> None:
        """``pack_bytes`` is rounded down to whole chunks, but to one at least, which ``blocks`` needs."""
        self._array, self._layout = array, array.layout
        self._encoding, self._meter = encoding, meter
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
        self._chunks_per_call = max(1, MAX_CALL_BYTES // size)
        self.met_absent = False

    def packs(self, region: Region, table: LanedCounts | None) -> Iterator[Pack]:
        """Yield a region's values. With a table, count them in that, and yield only those declined."""
        layout, total = self._layout, grid.cell_total(region, self._layout.chunk_shape)
        for start in range(0, total, MAX_RUN):
            listing = listed(layout, ends_of([region]), range(start, min(total, start + MAX_RUN)))
            run = run_for(self._array, listing, self._meter)
            yield from self._packed(run, table)
            self.account_for(listing, run)
            absent = listing.bounds[are_absent(run.outcomes)]
            if absent.size:
                yield Pack(int((absent[..., 1] - absent[..., 0]).prod(axis=1).sum()), None)
            if declined := self._regions_of(listing, run.outcomes == chunks.DECLINED):
                whole, shape = grid.whole(layout.shape), layout.object_shape
                yield from python_packs(self._array, whole, declined, shape, self._meter)

    def blocks(self, regions: Iterable[Region]) -> Iterator[HostArray]:
        """Each region's values, in a buffer that the next overwrites."""
        group: list[Region] = []
        counts: list[int] = []
        total = 0
        for region in regions:
            count = grid.cell_total(region, self._layout.chunk_shape)
            if (total := total + count) > MAX_RUN:
                yield from self._assembled(group, counts)
                group, counts, total = [], [], count
            if count > MAX_RUN:  # Listing them would take more memory than their values do.
                yield self._array.read(region, self._meter)
            else:
                group.append(region)
                counts.append(count)
        yield from self._assembled(group, counts)

    def _packed(self, run: ChunkRun, table: LanedCounts | None) -> Iterator[Pack]:
        layout, pack, number, most = self._layout, self.buffers.pack, 0, self._chunks_per_call
        words = pack.view(f"u{layout.dtype.itemsize}") if table else pack
        while number < len(run.outcomes):
            stop = min(len(run.outcomes), number + most)
            lanes, class_ends = table.lanes_for(most * layout.codec.size) if table else (None, None)
            number, used = self._read(
                run, range(number, stop), words, lanes=lanes, class_ends=class_ends, out=pack
            )
            if used:
                yield Pack(used // layout.dtype.itemsize, pack[:used].view(layout.dtype))

    def _assembled(self, regions: list[Region], counts: list[int]) -> Iterator[HostArray]:
        if not regions:
            return
        layout, shapes = self._layout, [grid.shape_of(region) for region in regions]
        assert isinstance(layout.codec, DirectCodec)
        listing = listed(layout, ends_of(regions))
        run = run_for(self._array, listing, self._meter)
        corners = as_stored(layout, listing.corners)
        # The array that owns the memory has a block's shape, so a lone block need not be copied.
        buffer = np.empty(max(shapes, key=prod), layout.dtype).reshape(-1).view(np.uint8)
        scratch, rooms = self.buffers.pack, as_stored(layout, np.array(shapes))
        for (first, stop), shape, room in zip(pairwise([0, *accumulate(counts)]), shapes, rooms):
            window, placed = Window(room, corners), 0
            for start in range(first, stop, self._chunks_per_call):
                end = min(stop, start + self._chunks_per_call)
                placed += self._read(run, range(start, end), scratch, window=window, out=buffer)[1]
            flat = buffer[: prod(shape) * layout.dtype.itemsize].view(layout.dtype)
            block = layout.codec.shaped_as(flat, shape)
            if placed < block.nbytes:
                block = self.completed(block, listing.rows(first, stop), run.outcomes[first:stop])
            yield block
        self.account_for(listing, run)

    def completed(self, block: HostArray, listing: Listing, outcomes: HostArray) -> HostArray:
        """Return the block, with the chunks filled in that the loop found absent or declined."""
        if are_absent(outcomes).all():
            return self._layout.blank(block.shape)
        rest = outcomes != chunks.DECODED
        regions, corners = self._regions_of(listing, rest), listing.corners[rest].tolist()
        for region, corner, outcome in zip(regions, corners, outcomes[rest].tolist()):
            block[tuple([slice(at, at + len(span)) for at, span in zip(corner, region)])] = (
                self._array.read(region, self._meter)
                if outcome == chunks.DECLINED
                else self._layout.fill.reshape(())
            )
        return block

    def _read(
        self,
        run: ChunkRun,
        numbers: range,
        pack: HostArray,
        *,
        out: HostArray,
        lanes: HostArray | None = None,
        class_ends: HostArray | None = None,
        window: Window | None = None,
    ) -> tuple[int, int]:
        """Read these chunks, and return the next one's number and the bytes that were decoded."""
        inputs = run, self._encoding, numbers.start, numbers.stop, self.buffers._replace(pack=pack)
        return read_loop().read_chunks(*inputs, lanes, class_ends, window, out)

    def _regions_of(self, listing: Listing, chosen: HostArray) -> list[Region]:
        starts = listing.numbers[chosen] * self._layout.chunk_shape
        ends = (listing.bounds[chosen] + starts[..., None]).tolist()
        return [tuple([range(*pair) for pair in pairs]) for pairs in ends]

    def account_for(self, listing: Listing, run: ChunkRun) -> float:
        """Add a run that has been read to the meter, and return the seconds that it took."""
        loop, meter, totals = read_loop(), self._meter, self.buffers.totals.tolist()
        self.buffers.totals[:] = 0
        for phase, place in ("fetch", loop.FETCH), ("decode", loop.DECODE), ("kernel", loop.KERNEL):
            meter[phase] += totals[place] / 1e9
        meter["fetched-bytes"] += totals[loop.FETCHED]
        counts = np.bincount(run.outcomes, minlength=4).tolist()
        meter["decoded-chunks"] += counts[chunks.DECODED]
        meter["decoded-bytes"] += counts[chunks.DECODED] * self._layout.chunk_bytes
        meter["compiled-chunks"] += counts[chunks.DECODED]
        if absent := counts[chunks.BLANK] + counts[chunks.MISSING]:
            meter["skipped-chunks"] += absent
            self.met_absent = True
            self._refuse_broken_links(listing.numbers[run.outcomes == chunks.MISSING])
        return (totals[loop.FETCH] + totals[loop.DECODE] + totals[loop.KERNEL]) / 1e9

    def _refuse_broken_links(self, missing: HostArray) -> None:
        """Raise if the folder of any missing chunk is behind a broken link."""
        for above in {*map(tuple, missing[:, :-1].tolist())}:
            assert isinstance(self._array.location, LocalBackend)
            self._array.location.lacks(self._layout.key_of((*above, 0)).rpartition("/")[0])


def are_absent(outcomes: HostArray) -> HostArray:
    return (outcomes == chunks.BLANK) | (outcomes == chunks.MISSING)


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
