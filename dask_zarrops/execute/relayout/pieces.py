"""Where each tile's piece of each slab is, which is arithmetic and needs no index."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from time import perf_counter
from typing import TypeAlias

import numpy as np

from dask_zarrops.errors import WriteError
from dask_zarrops.kernels.blocks import DType, HostArray, Shape, unrepeated
from dask_zarrops.metrics import Meter
from dask_zarrops.plan.boxes import intersection, relative, slices_of
from dask_zarrops.plan.grids import Partition
from dask_zarrops.storage import grid
from dask_zarrops.storage.backends.location import Location, Request
from dask_zarrops.storage.grid import Region

Constants: TypeAlias = dict[Shape, HostArray]
"""The slabs that are one value throughout, and so were not saved."""


@dataclass(frozen=True, eq=False)
class Relayout:
    """The move of one array from slabs to tiles."""

    slabs: Partition
    tiles: Partition
    dtype: DType
    name: str = "values"

    @property
    def nbytes(self) -> int:
        return prod(self.slabs.shape) * self.dtype.itemsize

    def save(self, folder: Location, index: Shape, values: HostArray, meter: Meter) -> Constants:
        """Save a slab, or return its value if it has only one. It is safe to run again."""
        if (one := unrepeated(values)).size <= 1:
            return {index: one.copy()}
        started, slab = perf_counter(), self.slabs.box(index)
        ordered = np.empty(values.size, self.dtype)
        for at in self.tiles.meeting(slab):
            piece = relative(intersection(slab, self.tiles.box(at)), slab)
            part, start = values[slices_of(piece)], _offset(piece, slab)
            ordered[start : start + part.size].reshape(part.shape)[...] = part
        with folder.uploads("") as uploads:
            uploads.put(self._key(index), ordered.view(np.uint8).data)
        meter["put"] += perf_counter() - started
        meter["spilled-bytes"] += ordered.nbytes
        return {}

    def load(self, folder: Location, tile: Region, constants: Constants, meter: Meter) -> HostArray:
        started, out = perf_counter(), np.empty(grid.shape_of(tile), self.dtype)
        for data, (index, part) in folder.fetch(self._requests(tile, out, constants)):
            if index in constants:
                part[...] = constants[index]
            elif data is not None and len(data) == part.nbytes:
                part[...] = np.frombuffer(data, self.dtype).reshape(part.shape)
            else:
                raise WriteError(
                    f"{self._key(index)} in {folder.label} is missing or cut short: it was deleted, "
                    "or the workers do not share that folder"
                )
        meter["fetch"] += perf_counter() - started
        return out

    def _requests(
        self, tile: Region, out: HostArray, constants: Constants
    ) -> Iterator[tuple[Request | None, tuple[Shape, HostArray]]]:
        for index in self.slabs.meeting(tile):
            both = intersection(tile, slab := self.slabs.box(index))
            if (part := out[slices_of(relative(both, tile))]).size:
                start = _offset(relative(both, slab), slab) * self.dtype.itemsize
                request = Request(self._key(index), part.nbytes, start, start + part.nbytes)
                yield None if index in constants else request, (index, part)

    def _key(self, index: Shape) -> str:
        return "-".join([self.name, *map(str, index)])


def together(constants: Sequence[Constants]) -> Constants:
    return {index: value for part in constants for index, value in part.items()}


def _offset(piece: Region, slab: Region) -> int:
    """Return the number of elements in the pieces that come before this one in C order."""
    lengths, whole = grid.shape_of(piece), grid.shape_of(slab)
    return sum(
        span.start * prod(lengths[:a]) * prod(whole[a + 1 :]) for a, span in enumerate(piece)
    )
