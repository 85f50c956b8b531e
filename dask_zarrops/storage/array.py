"""A stored array: fetching the chunks that a region touches, and decoding them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import blake2b
from itertools import chain
from math import prod
from time import perf_counter, time
from typing import Any, ClassVar, TypeAlias

import numpy as np
from dask.utils import format_bytes

from dask_zarrops.errors import DataChangedError, LimitError, SourceNotFoundError
from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.metrics import Meter
from dask_zarrops.storage import grid
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import Bytes, Location, Readable, Request, Tag
from dask_zarrops.storage.codecs import shards
from dask_zarrops.storage.grid import Cells, Region
from dask_zarrops.storage.metadata.layout import Layout, layout_of
from dask_zarrops.storage.metadata.listed import listed_node
from dask_zarrops.storage.metadata.nodes import Node, parsed

WHOLE_SHARD_BYTES = 64 << 20
"""A shard that decodes to more than this is always fetched by byte range."""

MAX_CHUNKS = 1 << 36
"""The most that one read may touch. Merely asking whether so many exist would take weeks."""

Piece: TypeAlias = tuple[str, Cells, Bytes | None]
"""An object's key, a share of the region, and its encoded chunk, or None where it is all fill."""

_Spans: TypeAlias = list[tuple[int, int, Cells]]
"""The start and stop of each chunk's bytes, and its share of the region."""


@dataclass(frozen=True, eq=False)
class StoredArray:
    location: Readable
    layout: Layout
    metadata_key: str | None
    """Every read checks it. An absent chunk counts as fill only while it is there."""
    absent_is_fill: bool = True
    """zarr's ``read_missing_chunks``."""
    trust_seconds: float = 0
    """For how long after one check of the metadata reads go without another."""
    _checked: dict[int, float] = field(default_factory=dict, init=False, repr=False)
    """Hashes of the stored metadata that has been seen to fit the layout, and when it last was."""
    is_opened_by_tasks: ClassVar[bool] = False
    """Whether ``opened`` may give another array."""

    def __dask_tokenize__(self) -> object:
        return (
            self.location.__dask_tokenize__(),
            self.layout.__dask_tokenize__(),
            self.absent_is_fill,
        )

    @cached_property
    def token(self) -> str:
        return blake2b(repr(self.__dask_tokenize__()).encode(), digest_size=16).hexdigest()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    def opened(self) -> "StoredArray":
        """Return the same values in the form that is quickest to read now. Tasks call it, as it may do I/O."""
        return self

    def check_size(self, region: Region, max_chunk_bytes: int) -> None:
        self._check_chunk_size(max_chunk_bytes)
        chunks = grid.cell_total(region, self.layout.chunk_shape)
        if chunks > MAX_CHUNKS or prod(grid.shape_of(region)) >= 2**63:
            raise LimitError(
                f"{self.location.label} has shape {self.layout.shape}, and the {chunks:,} chunks "
                "asked for could never be read; check its metadata, or choose a region"
            )

    def _check_chunk_size(self, max_bytes: int) -> None:
        layout = self.layout
        size = max(layout.chunk_bytes, layout.sharding.index_bytes if layout.sharding else 0)
        if size > max_bytes:
            raise LimitError(
                f"a chunk or shard index of {self.location.label} decodes to {format_bytes(size)}, "
                f"over the limit of {format_bytes(max_bytes)}; raise zarrops.max-chunk-size if "
                "each thread has that much memory"
            )

    def tile_shape(self, max_bytes: int) -> tuple[int, ...]:
        """Return the shape that is read as one: an object, or an even division of a large shard."""
        tile, chunk = list(self.layout.object_shape), self.layout.chunk_shape
        for axis in range(len(tile)):
            slots, parts = tile[axis] // chunk[axis], 1
            excess = prod(tile) * self.layout.dtype.itemsize / max_bytes
            while parts < slots and (parts < excess or slots % parts):
                parts += 1
            tile[axis] //= parts
        return tuple(tile)

    def pieces(
        self,
        region: Region,
        tiles: Iterable[Cells],
        meter: Meter,
        keep_blank: bool = False,
        reuses: bool = False,
    ) -> Iterator[Piece]:
        """The chunks of some tiles of a region, those of each tile together.

        A stored chunk that is all fill comes as None, like an absent one, unless ``keep_blank``.
        With ``reuses``, each one's bytes may be overwritten by the next.
        """
        fetched = (
            self._from_shards if self.layout.sharding else partial(self._from_chunks, reuses=reuses)
        )
        is_blank, skipped = self.layout.codec.is_blank, 0
        for key, cells, data in fetched(region, tiles, meter):
            if data is None or (not keep_blank and is_blank(data)):
                if not skipped:
                    self.check_present()
                skipped += 1
                data = None
            yield key, cells, data
        if skipped > 1:
            self.check_present()
        meter["skipped-chunks"] += skipped

    def decode_into(self, key: str, data: Bytes, out: HostArray, meter: Meter) -> None:
        started = perf_counter()
        try:
            self.layout.codec.decode_into(data, out)
        except MemoryError:
            raise
        except Exception as error:  # Each codec has exceptions of its own.
            self.check_present()
            raise self.location.unreadable(key, error) from error
        meter["decode"] += perf_counter() - started
        meter["decoded-chunks"] += 1
        meter["decoded-bytes"] += out.nbytes

    def read(self, region: Region, meter: Meter) -> HostArray:
        """A region's values. Where nothing is stored, a read-only block that takes no memory."""
        whole = grid.whole(grid.shape_of(region))
        ((_, values),) = self.blocks(region, lambda: [whole], self.layout.object_shape, meter)
        is_cropped = values.base is not None and any(values.strides)
        return values.copy() if is_cropped and values.size < self.layout.codec.size else values

    def read_into(self, region: Region, out: HostArray, meter: Meter) -> None:
        """Put a region's values in an array. A chunk that lies there in one piece is not copied."""
        codec, decoded = self.layout.codec, self.buffer()
        is_in_order = codec.shaped(decoded).flags.c_contiguous
        tiles = grid.walk(region, self.layout.object_shape)
        for key, cells, data in self.pieces(region, tiles, meter, reuses=True):
            place = out[grid.spans_of(cells)]
            fits = is_in_order and place.size == codec.size and place.flags.c_contiguous
            if fits and data is not None:
                self.decode_into(key, data, place.reshape(-1), meter)
            else:
                place[...] = self.values_of(key, cells, data, decoded, meter)

    def blocks(
        self,
        region: Region,
        boxes: Callable[[], Iterable[Region]],
        tile_shape: tuple[int, ...],
        meter: Meter,
    ) -> Iterator[tuple[Region, HostArray]]:
        """The values in each box, counted from the start of the region.

        Requests run ahead, over the boxes that follow, so ``boxes`` is called twice. A block may be
        a view of a buffer that the next one overwrites.
        """
        decoded = self.buffer()
        tiles = (tile for box in boxes() for tile in grid.walk_box(region, box, tile_shape))
        pieces = self.pieces(region, tiles, meter, reuses=True)
        for box in boxes():
            yield box, self._assembled(box, pieces, decoded, meter)
        next(pieces, None)  # The metadata is checked after the last chunk.

    def buffer(self) -> HostArray:
        """Return a flat buffer for one chunk. Its base has a chunk's shape, so it can be a block."""
        return np.empty(self.layout.codec.shape, self.layout.dtype).reshape(-1)

    def values_of(
        self, key: str, cells: Cells, data: Bytes | None, decoded: HostArray, meter: Meter
    ) -> HostArray:
        """Decode a chunk and crop it to the cells. Padding beyond the array's edge need not be fill."""
        if data is None:
            return self.layout.blank(tuple([cell.size for cell in cells]))
        self.decode_into(key, data, decoded, meter)
        return self.layout.codec.shaped(decoded)[grid.crops_of(cells)]

    def _assembled(
        self, box: Region, pieces: Iterator[Piece], decoded: HostArray, meter: Meter
    ) -> HostArray:
        shape = grid.shape_of(box)
        out, blanks, missing = None, [], prod(shape)
        while missing:
            key, cells, data = next(pieces)
            missing -= prod([cell.size for cell in cells])
            span = grid.spans_of(cells, box)
            if data is None:
                blanks.append(span)
                continue
            values = self.values_of(key, cells, data, decoded, meter)
            if values.shape == shape:
                return values
            out = np.empty(shape, self.layout.dtype) if out is None else out
            out[span] = values
        if out is None:
            return self.layout.blank(shape)
        for span in blanks:
            out[span] = self.layout.fill.reshape(())
        return out

    @property
    def _is_trusted(self) -> bool:
        return any(abs(time() - then) < self.trust_seconds for then in list(self._checked.values()))

    def check_present(self) -> None:
        """Raise unless the array is still there, since a deleted one would read as all fill."""
        self.check_metadata(must_exist=True)

    def check_metadata(self, must_exist: bool) -> None:
        """Raise if the stored metadata no longer fits the layout, or must exist and is gone."""
        if not self.metadata_key or self._is_trusted:
            return
        if (metadata := self.stored_metadata()) is not None:
            self._check_unchanged(metadata)
        elif must_exist:
            raise SourceNotFoundError(
                f"{self.metadata_key} is not in {self.location.label}: the array was deleted, "
                "or the process that runs this task cannot see that store"
            )

    def stored_metadata(self) -> bytes | None:
        """Fetch the array's own metadata, or else its entry in a group's consolidated metadata."""
        assert self.metadata_key
        metadata = self.location.get(self.metadata_key)
        if metadata is None and isinstance(self.location, Location):
            node = listed_node(self.location)
            return node.objects().get(self.metadata_key) if node else None
        return metadata

    def with_stored_shape(self) -> "StoredArray":
        """Return the array with all that has been appended to it since it was opened."""
        metadata, layout = self.stored_metadata(), self.layout
        shape = None if metadata is None else self.stored_shape(metadata)
        if shape is None:
            return self
        document = {**layout.document, "shape": list(map(max, shape, layout.shape))}
        return replace(self, layout=layout_of(Node(document, True)))

    def stored_shape(self, metadata: bytes) -> tuple[int, ...] | None:
        """The shape in stored metadata; None if that gives the objects another meaning."""
        try:
            layout = layout_of(Node(parsed(self.location, "", metadata), True))
            same = layout is self.layout or layout.encoding == self.layout.encoding
        except Exception:  # zarr has many ways to reject metadata.
            return None
        return layout.shape if same else None

    def _check_unchanged(self, metadata: bytes) -> None:
        """Raise unless the metadata still fits. Growth is allowed, since old values stay in place."""
        if not metadata:  # An HDF5 dataset has none, and checks itself as it is opened.
            return
        is_known = hash(metadata) in self._checked
        shape = self.layout.shape if is_known else self.stored_shape(metadata)
        if shape is None or any(now < then for now, then in zip(shape, self.layout.shape)):
            raise DataChangedError(
                f"{self.location.label} no longer has the shape, chunks, dtype or codecs that it "
                "was opened with, or its group's consolidated metadata is stale; open it again"
            )
        self._checked[hash(metadata)] = time()

    def _fetch_checked(
        self, requests: Iterable[tuple[Request, Tag]], meter: Meter, timed: bool = True
    ) -> Iterator[tuple[Bytes | None, Tag]]:
        """Fetch objects, and check the metadata with the last of them, which adds no round trip."""
        key = None if self._is_trusted else self.metadata_key
        last: list[Any] = [(Request(key), None)] if key else []
        for data, tag in self.fetch(chain(requests, last), meter, timed):
            if tag is not None:
                yield data, tag
            elif data is not None:
                meter["fetched-bytes"] -= len(data)
                self._check_unchanged(bytes(data))

    def _check_may_be_absent(self, key: str) -> None:
        if not self.absent_is_fill:
            self.check_present()
            raise self.location.unreadable(key, "it is missing, and read_missing_chunks is False")

    def fetch(
        self, requests: Iterable[tuple[Request | None, Tag]], meter: Meter, timed: bool = True
    ) -> Iterator[tuple[Bytes | None, Tag]]:
        started = perf_counter()
        for answer in self.location.fetch(requests):
            if timed:
                meter["fetch"] += perf_counter() - started
            if answer[0] is not None:
                meter["fetched-bytes"] += len(answer[0])
            yield answer
            started = perf_counter()

    def _from_chunks(
        self, region: Region, tiles: Iterable[Cells], meter: Meter, reuses: bool
    ) -> Iterator[Piece]:
        key_of, size = self.layout.key_of, self.layout.chunk_bytes
        keyed = ((key_of(tuple([cell.number for cell in cells])), cells) for cells in tiles)
        max_bytes = self.layout.max_object_bytes
        # Fresh memory for each chunk would be faulted in, which takes as long as reading it.
        buffer = np.empty(size + 1024, np.uint8).data if reuses else None
        requests = ((Request(tag[0], size, None, None, max_bytes, buffer), tag) for tag in keyed)
        for data, (key, cells) in self._fetch_checked(requests, meter):
            if data is None:
                self._check_may_be_absent(key)
            yield key, cells, data

    def _from_shards(self, region: Region, tiles: Iterable[Cells], meter: Meter) -> Iterator[Piece]:
        # Two stages, each with its own requests in flight: indexes or whole shards, then ranges.
        firsts = (self._first_request(region, tile) for tile in tiles)
        seconds = (
            request
            for data, tag in self._fetch_checked(firsts, meter, timed=False)
            for request in self._range_requests(region, data, *tag)
        )
        for fetched, (key, held, spans, blanks) in self.fetch(seconds, meter):
            yield from ((key, cells, None) for cells in blanks)
            data = memoryview(held or fetched or b"")
            for start, stop, cells in spans:
                if stop > len(data):
                    raise self.location.unreadable(key, "it is shorter than its index says")
                yield key, cells, data[start:stop]

    def _first_request(self, region: Region, tile: Cells) -> tuple[Request, tuple[Any, ...]]:
        """Ask for the entire shard if it is small and all its chunks are needed, else for its index."""
        layout, share = self.layout, grid.within(region, tile)
        assert layout.sharding
        numbers = tuple(p[0] // length for p, length in zip(share, layout.object_shape))
        key, shard = layout.key_of(numbers), layout.object_region(numbers)
        local = isinstance(self.location, LocalBackend)
        max_bytes = shards.MAX_LOCAL_BYTES if local else WHOLE_SHARD_BYTES
        entire = layout.object_bytes <= max_bytes and (
            grid.cell_counts(share, layout.chunk_shape)
            == grid.cell_counts(shard, layout.chunk_shape)
        )
        request = (
            Request(key, layout.object_bytes) if entire else layout.sharding.index_request(key)
        )
        return request, (key, tile, entire)

    def _range_requests(
        self, region: Region, data: Bytes | None, key: str, tile: Cells, entire: bool
    ) -> Iterator[tuple[Request | None, tuple[str, Bytes | None, _Spans, list[Cells]]]]:
        """What is left to fetch of a shard, given the answer to ``_first_request``.

        Each tag has the key, any bytes held already, the chunks in the bytes, and the absent ones.
        """
        if data is None:
            self._check_may_be_absent(key)
            yield None, (key, None, [], [tile])
            return
        spans, blanks = self._spans(region, data, key, tile)
        yield None, (key, data, spans if entire else [], blanks)
        if not entire:
            local = isinstance(self.location, LocalBackend)
            max_bytes = shards.MAX_LOCAL_BYTES if local else shards.MAX_MERGED_BYTES
            for request, inside in shards.merged_requests(key, spans, max_bytes):
                yield request, (key, None, inside, [])

    def _spans(
        self, region: Region, data: Bytes, key: str, tile: Cells
    ) -> tuple[_Spans, list[Cells]]:
        """Where in the shard each chunk of a tile is, and the chunks whose slots are empty."""
        layout = self.layout
        assert layout.sharding
        try:
            index = layout.sharding.read_index(data)
        except ValueError as error:
            self.check_present()
            raise self.location.unreadable(key, error) from error
        # Strings have no bound; other chunks grow by little, even when they do not compress.
        max_bytes = 1 << 40 if layout.dtype.kind in "OT" else 16 * layout.chunk_bytes + (1 << 20)
        slots = layout.sharding.slots
        spans: _Spans = []
        blanks = []
        for cells in grid.walk(grid.within(region, tile), layout.chunk_shape):
            offset, size = index[tuple([c.number % n for c, n in zip(cells, slots)])].tolist()
            cells = tuple(
                [
                    grid.Cell(c.number, c.crop, c.start + t.start, c.size)
                    for c, t in zip(cells, tile)
                ]
            )
            if offset == size == shards.EMPTY:
                blanks.append(cells)
            elif not 0 < size <= max_bytes or offset >= 1 << 62:
                raise self.location.unreadable(key, "its shard index is damaged")
            else:
                spans.append((offset, offset + size, cells))
        return spans, blanks
