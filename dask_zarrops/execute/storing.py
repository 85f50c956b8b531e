"""Putting dask blocks into an open Zarr array, with the casts and settings of zarr's own indexing."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import zarr
from dask.utils import is_arraylike

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.execute.threads import threads_for
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.metrics import metered
from dask_zarrops.plan.boxes import intersection, relative, slices_of
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.encoder import ObjectWriter
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.metadata.nodes import array_over


@dataclass(frozen=True, eq=False)
class OpenTarget:
    """An open Zarr array that a dask array is stored in.

    Boxes are counted in the dask array. Tasks that run together must not share an object.
    """

    array: zarr.Array[Any]
    index: tuple[range | int, ...]
    """Where the dask array goes."""
    stored: StoredArray
    encodes: bool
    """Whether this package's encoder may do the writing, in place of zarr."""

    def region_of(self, box: Region) -> Region:
        return tuple(range(at, at + 1) if isinstance(at, int) else at for at in self._place(box))

    def write(self, box: Region, spans: Sequence[Region], *blocks: Any) -> None:
        """Write a box, from the blocks that fill it and the box of each."""
        if all(box):
            self._as_it_is_now(self.region_of(box))._write(box, spans, blocks)

    def may_meet_appended(self, region: Region) -> bool:
        """Whether a region reaches an object that the handle's edge cuts short."""
        layout = self.stored.layout
        edges = zip(region, layout.shape, layout.object_shape)
        return any(positions[-1] >= length // size * size for positions, length, size in edges)

    def _as_it_is_now(self, region: Region) -> "OpenTarget":
        """Return it with the stored shape, so that values appended since it was opened are kept."""
        if not self.may_meet_appended(region):
            return self
        stored = self.stored.with_stored_shape()
        if stored.layout.shape == self.stored.layout.shape:
            return self
        array = array_over(stored.layout.document, self.array.store_path)
        return replace(self, array=array.with_config(self.array.config), stored=stored)

    def _write(self, box: Region, spans: Sequence[Region], blocks: Sequence[Any]) -> None:
        if not all(map(_is_as_declared, blocks, spans)):
            for span, block in zip(spans, blocks):
                self._write_as_stock(intersection(box, span), span, block)
        elif self.encodes:
            with reusing_memory():
                self._encode(self.region_of(box), self._joined(box, spans, blocks))
        else:
            self._assign(box, self._joined(box, spans, blocks))

    def _joined(
        self, box: Region, spans: Sequence[Region], blocks: Sequence[HostArray]
    ) -> HostArray:
        if len(blocks) == 1:
            return blocks[0][slices_of(relative(box, spans[0]))].astype(
                self.array.dtype, copy=False
            )
        values = np.empty(grid.shape_of(box), self.array.dtype)
        for span, block in zip(spans, blocks):
            both = intersection(box, span)
            values[slices_of(relative(both, box))] = block[slices_of(relative(both, span))]
        return values

    def _encode(self, region: Region, values: HostArray) -> None:
        stored = replace(self.stored, metadata_key=None)  # zarr does not check the metadata either.
        assert isinstance(stored.location, Location)
        if isinstance(stored.location, LocalBackend) and not os.path.isdir(stored.location.path):
            self.stored.check_present()  # Consolidated metadata may list it without a folder.
            stored.location.make("")
        write_empty = self.array.config.write_empty_chunks or not stored.layout.has_fill
        shared_bytes = values.nbytes if values.size > stored.layout.codec.size else 0
        with (
            metered() as meter,
            stored.location.uploads("") as uploads,
            threads_for(shared_bytes) as mapped,
        ):
            writer = ObjectWriter(
                stored, uploads, "", meter, write_empty=write_empty, may_exist=True, mapped=mapped
            )
            writer.write(region, values.reshape(grid.shape_of(region)))

    def _write_as_stock(self, box: Region, span: Region, block: Any) -> None:
        """Write a block that is not as declared: Dask skips an empty one, and zarr broadcasts others."""
        if block is None or block.size == 0:
            return
        if box != span:
            if block.shape != grid.shape_of(span):
                block = np.broadcast_to(block, grid.shape_of(span))
            block = block[slices_of(relative(box, span))]
        self._assign(box, block if is_arraylike(block) else np.asanyarray(block))

    def _assign(self, box: Region, values: Any) -> None:
        place = self._place(box)
        index = (at if isinstance(at, int) else slice(at.start, at.stop, at.step) for at in place)
        self.array[tuple(index)] = values

    def _place(self, box: Region) -> list[range | int]:
        spans = iter(slices_of(box))
        return [at if isinstance(at, int) else at[next(spans)] for at in self.index]


def write_block(block: Any, target: OpenTarget, slices: tuple[slice, ...]) -> None:
    box = tuple(range(span.start, span.stop) for span in slices)
    target.write(box, [box], block)


def _is_as_declared(block: object, span: Region) -> bool:
    return type(block) is np.ndarray and block.shape == grid.shape_of(span)
