"""Planning runs of local chunks for the loop that needs no GIL, with arrays in place of Python loops."""

import os
import sys
from collections.abc import Iterator

import numpy as np

from dask_zarrops.kernels import chunks
from dask_zarrops.kernels.backends import LanedCounts, read_loop
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.chunks import ChunkRun, Encoding
from dask_zarrops.metrics import Meter
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.codecs.chunks import DirectCodec
from dask_zarrops.storage.codecs.shards import EMPTY
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops import python
from dask_zarrops.storage.loops.python import Pack, python_packs

MAX_RUN = 4096
_MAX_CHUNK_BYTES = 16 << 20
"""With larger chunks, Python's share of the time is nothing anyway."""
_MAX_CALL_BYTES = 32 << 20
"""Python sees Ctrl-C only between calls."""
_PACKS_FOR_PYTHON = 4
"""Each return to Python takes the GIL, so it is handed more at a time than the loop itself counts."""


class CompiledLoop:
    def __init__(
        self, array: StoredArray, encoding: Encoding, table: LanedCounts | None, meter: Meter
    ) -> None:
        assert isinstance(array.location, LocalBackend)
        assert isinstance(array.layout.codec, DirectCodec)
        self._array, self._folder, self._layout = array, array.location, array.layout
        self._order = list(array.layout.codec.order)
        self._encoding, self._table, self._meter = encoding, table, meter
        size = array.layout.chunk_bytes
        self._stored = np.empty(size + size // 64 + 1024, np.uint8)
        pack_bytes = python.PACK_BYTES * (1 if table else _PACKS_FOR_PYTHON)
        self._pack = np.empty(max(1, pack_bytes // size) * size, np.uint8)

    def packs(self, region: Region) -> Iterator[Pack]:
        """With a table, the values are counted in that, and come here only if they were declined."""
        total = grid.cell_total(region, self._layout.chunk_shape)
        for start in range(0, total, MAX_RUN):
            numbers, bounds = self._chunks_in(region, range(start, min(total, start + MAX_RUN)))
            run = self._run_for(numbers, bounds)
            yield from self._read(run)
            yield from self._rest(numbers, bounds, run.outcomes)

    def _chunks_in(self, region: Region, which: range) -> tuple[HostArray, HostArray]:
        """Each chunk's number along each axis, and the start and the stop of the region in it."""
        lengths = np.array(self._layout.chunk_shape)
        ends = np.array([(positions[0], positions[-1] + 1) for positions in region])
        counts = grid.cell_counts(region, self._layout.chunk_shape)
        places = np.unravel_index(np.arange(which.start, which.stop), counts)
        numbers = np.stack(places, 1) + ends[:, 0] // lengths
        if self._layout.sharding:
            numbers = numbers[np.lexsort((numbers // self._layout.sharding.slots).T[::-1])]
        bounds = ends - (numbers * lengths)[..., None]
        return numbers, np.minimum(np.maximum(bounds, 0), lengths[:, None])

    def _run_for(self, numbers: HostArray, bounds: HostArray) -> ChunkRun:
        crops = np.ascontiguousarray(bounds[:, self._order])
        crops[:, -1] *= self._layout.dtype.itemsize
        spans = np.full((len(numbers), 2), (0, -1))
        outcomes = np.full(len(numbers), chunks.DECLINED, np.uint8)
        objects, files = numbers, np.arange(len(numbers))
        if sharding := self._layout.sharding:
            objects, slots = np.divmod(numbers, sharding.slots)
            firsts = np.diff(objects, axis=0, prepend=-1).any(axis=1)
            objects, files = objects[firsts], firsts.cumsum() - 1
            self._look_up(objects, np.flatnonzero(firsts), slots, spans, outcomes)
        path = f"{self._folder.path.replace('%', '%%')}/{self._layout.key_template}\0"
        text = os.fsencode(path) * len(objects) % tuple(objects.ravel().tolist())
        paths = np.frombuffer(text, np.uint8)
        starts = np.concatenate([[0], np.flatnonzero(paths == 0) + 1])
        return ChunkRun(paths, starts[files], spans, crops, outcomes)

    def _look_up(
        self,
        shards: HostArray,
        firsts: HostArray,
        slots: HostArray,
        spans: HostArray,
        outcomes: HostArray,
    ) -> None:
        """Fill in spans from the shards' indexes. A damaged entry gets no length, and so is declined."""
        sharding, entries = self._layout.sharding, np.zeros(spans.shape, np.uint64)
        assert sharding
        keys = (self._layout.key_of(tuple(shard)) for shard in shards.tolist())
        rows = map(slice, firsts.tolist(), [*firsts[1:].tolist(), len(spans)])
        requests = zip(map(sharding.index_request, keys), rows)
        for data, own in self._array.fetch(requests, self._meter):
            try:
                entries[own] = EMPTY if data is None else sharding.read_index(data)[*slots[own].T]
            except ValueError:
                entries[own] = 0
        outcomes[(entries == EMPTY).all(axis=1)] = chunks.BLANK
        spans[:] = entries * (entries < 1 << 62).all(axis=1, keepdims=True)

    def _read(self, run: ChunkRun) -> Iterator[Pack]:
        loop, layout, meter = read_loop(), self._layout, self._meter
        totals, number = np.zeros(4, np.int64), 0
        most = max(1, _MAX_CALL_BYTES // layout.chunk_bytes)
        pack = self._pack.view(f"u{layout.dtype.itemsize}") if self._table else self._pack
        while number < len(run.outcomes):
            stop = min(len(run.outcomes), number + most)
            counting = (
                self._table.lanes_for(most * layout.codec.size) if self._table else (None, None)
            )
            arguments = run, self._encoding, number, stop, self._stored, pack, *counting, totals
            number, used = loop.read_chunks(*arguments)
            if used:
                yield Pack(used // layout.dtype.itemsize, pack[:used].view(layout.dtype))
        for phase, place in ("fetch", loop.FETCH), ("decode", loop.DECODE), ("kernel", loop.KERNEL):
            meter[phase] += int(totals[place]) / 1e9
        meter["fetched-bytes"] += int(totals[loop.FETCHED])

    def _refuse_broken_links(self, missing: HostArray) -> None:
        """Asking about a folder raises if it is behind one."""
        for above in {*map(tuple, missing[:, :-1].tolist())}:
            self._folder.lacks(self._layout.key_of((*above, 0)).rpartition("/")[0])

    def _rest(self, numbers: HostArray, bounds: HostArray, outcomes: HostArray) -> Iterator[Pack]:
        """What the loop found absent, and what it left to Python."""
        layout, meter = self._layout, self._meter
        counts = np.bincount(outcomes, minlength=4).tolist()
        meter["decoded-chunks"] += counts[chunks.DECODED]
        meter["decoded-bytes"] += counts[chunks.DECODED] * layout.chunk_bytes
        meter["compiled-chunks"] += counts[chunks.DECODED]
        if absent := counts[chunks.BLANK] + counts[chunks.MISSING]:
            meter["skipped-chunks"] += absent
            self._refuse_broken_links(numbers[outcomes == chunks.MISSING])
            own = bounds[(outcomes == chunks.BLANK) | (outcomes == chunks.MISSING)]
            yield Pack(int((own[..., 1] - own[..., 0]).prod(axis=1).sum()), None)
        if counts[chunks.DECLINED]:
            declined = outcomes == chunks.DECLINED
            starts = numbers[declined] * layout.chunk_shape
            ends = (bounds[declined] + starts[..., None]).tolist()
            boxes = (tuple(range(*pair) for pair in own) for own in ends)
            whole = grid.whole(layout.shape)
            yield from python_packs(self._array, whole, boxes, layout.object_shape, meter)


def encoding_for(array: StoredArray, region: Region) -> Encoding | None:
    """None unless the loop can read this region."""
    layout, codec = array.layout, array.layout.codec
    has_the_calls = sys.platform in ("linux", "darwin") and sys.maxsize > 1 << 32
    if not (has_the_calls and isinstance(array.location, LocalBackend) and array.absent_is_fill):
        return None
    if not (isinstance(codec, DirectCodec) and region and layout.key_template):
        return None
    is_dense = all(len(positions) == 1 or positions.step == 1 for positions in region)
    if not is_dense or layout.chunk_bytes > _MAX_CHUNK_BYTES or not (decoder := codec.decoder):
        return None
    shape = np.array([layout.chunk_shape[axis] for axis in codec.order])
    shape[-1] *= layout.dtype.itemsize
    return Encoding(decoder, shape, np.frombuffer(codec.blank, np.uint8))
