"""Encoding blocks and putting them into a store as whole objects."""

from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

from dask_zarrops.kernels.blocks import Block, namespace, to_host
from dask_zarrops.kernels.cuda.residency import beside
from dask_zarrops.kernels.fill import is_fill
from dask_zarrops.metrics import Meter
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Bytes, Uploads
from dask_zarrops.storage.grid import Cells, Region


class ObjectWriter:
    """Writes the objects that one task owns."""

    def __init__(
        self,
        array: StoredArray,
        uploads: Uploads,
        prefix: str,
        meter: Meter,
        *,
        write_empty: bool,
        may_exist: bool,
        mapped: Callable[..., Iterator[Any]] = map,
    ) -> None:
        """``mapped`` is a ``map`` that may encode chunks in other threads.

        With ``may_exist``, an object that is all fill is deleted, in case an old one is there.
        """
        self._mapped = mapped
        self._array, self._layout = array, array.layout
        self._uploads, self._prefix, self._meter = uploads, prefix, meter
        self._write_empty, self._may_exist = write_empty, may_exist
        self.left_any_out = False
        """Whether some object was all fill, so that no key shows that it is done."""

    def write(self, region: Region, block: Block) -> None:
        """Store a block's values in a region. Objects that it only partly covers are read first."""
        mapped = map if self._layout.sharding else self._mapped
        objects = list(grid.walk(region, self._layout.object_shape))
        for cells, data in zip(objects, mapped(partial(self._object, block), objects)):
            self.put(tuple(cell.number for cell in cells), data)

    def _object(self, block: Block, cells: Cells) -> Bytes | None:
        layout, values = self._layout, block[grid.spans_of(cells)]
        bounds = layout.object_region(tuple(cell.number for cell in cells))
        if values.shape != grid.shape_of(bounds):
            with beside(values):
                merged = namespace(values).array(self._array.read(bounds, self._meter))
                merged[grid.crops_of(cells)] = values
            values = merged
        return self._shard(values) if layout.sharding else self._chunk(values)

    def put(self, numbers: tuple[int, ...], data: Bytes | None) -> None:
        """Store an encoded object, or with None make sure that there is none."""
        started = perf_counter()
        key = self._prefix + self._layout.key_of(numbers)
        if data is not None:
            self._uploads.put(key, data)
            self._meter["written-bytes"] += len(data)
        else:
            self.left_any_out = True
            if self._may_exist:
                self._uploads.delete(key)
        self._meter["put"] += perf_counter() - started

    def _shard(self, values: Block) -> Bytes | None:
        assert self._layout.sharding
        slots = list(grid.walk(grid.whole(values.shape), self._layout.chunk_shape))
        encoded = self._mapped(self._chunk, (values[grid.spans_of(cells)] for cells in slots))
        chunks = {
            tuple(cell.number for cell in cells): data
            for cells, data in zip(slots, encoded)
            if data is not None
        }
        return self._layout.sharding.assemble(chunks) if chunks else None

    def _chunk(self, values: Block) -> Bytes | None:
        started = perf_counter()
        empty = not self._write_empty and is_fill(values, self._layout.fill[0])
        checked = perf_counter()
        self._meter["kernel"] += checked - started
        if empty:
            self._meter["skipped-chunks"] += 1
            return None
        chunk = to_host(values)
        if chunk.shape != self._layout.chunk_shape:
            chunk = self._layout.padded(chunk)
        data = self._layout.codec.encode(chunk)
        self._meter["encode"] += perf_counter() - checked
        self._meter["written-chunks"] += 1
        return data
