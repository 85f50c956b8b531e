"""An array that another library has opened, of which a plan knows only the shape and the dtype.

The hook does no I/O, so it plans by Dask's blocks. Each task then finds out whether it can decode the
stored chunks itself, and otherwise asks the library for the values.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.metrics import Meter
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Bytes, Readable, Request, Tag
from dask_zarrops.storage.backends.places import Place
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.metadata.layout import Layout, layout_of
from dask_zarrops.storage.metadata.nodes import Node

_SLAB_BYTES = 4 << 20
_MAX_DECODINGS = 2
"""Where blocks cut a chunk into more parts than this, the library's own cache of chunks does better."""


class Storage(NamedTuple):
    """How a foreign array is stored, as far as a task has found out."""

    chunk_shape: Shape | None = None
    """What the library decodes as one, if that is known."""
    direct: StoredArray | None = None
    """The same values without the library, if that is shown to be equal."""
    is_contiguous: bool = False


@dataclass(eq=False, kw_only=True)
class Foreign(Readable):
    """Another library's array object. As a ``Readable`` it has an uncompressed chunk for each block."""

    holder: Any
    """Gives the values for a tuple of slices."""
    path: str
    label: str
    identity: object
    """Equal only for holders that give the same values, which the path alone does not show."""
    layout: Layout
    lock: Any = field(default_factory=nullcontext)
    """Held for each call of the holder."""

    @cached_property
    def place(self) -> Place:
        return Place.of_file(self.path)

    @property
    def shows_changes(self) -> bool:
        return False

    def __dask_tokenize__(self) -> object:
        return self.path, self.identity

    def lasting_name(self) -> object:
        return self.place.path, self.identity

    def storage(self) -> Storage:
        return Storage()

    def values_in(self, region: Region) -> HostArray:
        index = tuple(slice(span.start, span.stop, span.step) for span in region)
        try:
            with self.lock:
                return np.asarray(self.holder[index], self.layout.dtype)
        except MemoryError:
            raise
        except Exception as error:  # Each library has exceptions of its own, and few name the file.
            box = ", ".join(f"{span.start}:{span.stop}" for span in region)
            raise self.unreadable(f"[{box}]", error) from error

    def fetch(
        self, requests: Iterable[tuple[Request | None, Tag]]
    ) -> Iterator[tuple[Bytes | None, Tag]]:
        for request, tag in requests:
            yield None if request is None else self._chunk(request.key), tag

    def _chunk(self, key: str) -> Bytes:
        numbers = tuple(map(int, key.split(".")))[: len(self.layout.shape)]
        values = self.values_in(self.layout.object_region(numbers))
        return self.layout.codec.encode(self.layout.padded(values))


@dataclass(frozen=True, eq=False)
class ForeignArray(StoredArray):
    location: Foreign

    is_opened_by_tasks = True

    @classmethod
    def of(cls, location: Foreign) -> "ForeignArray":
        return cls(location, location.layout, None)

    def opened(self) -> StoredArray:
        direct = self.location.storage().direct
        if direct is None or (direct.shape, direct.dtype) != (self.shape, self.dtype):
            return self
        lengths = zip(direct.layout.chunk_shape, self.layout.chunk_shape, self.shape)
        decodings = prod(max(1, min(chunk, end) / block) for chunk, block, end in lengths)
        return direct if decodings <= _MAX_DECODINGS else self

    def check_size(self, region: Region, max_chunk_bytes: int) -> None:
        """Allow any size, since stock Dask holds a whole block too."""

    def read_into(self, region: Region, out: HostArray, meter: Meter) -> None:
        out[...] = self.read(region, meter)

    def blocks(
        self,
        region: Region,
        boxes: Callable[[], Iterable[Region]],
        tile_shape: Shape,
        meter: Meter,
    ) -> Iterator[tuple[Region, HostArray]]:
        for box in boxes():
            started = perf_counter()
            values = self.location.values_in(grid.part_of(region, box))
            meter["decode"] += perf_counter() - started
            meter["decoded-bytes"] += values.nbytes
            yield box, values

    def slabs(self, region: Region, meter: Meter) -> Iterator[tuple[Region, HostArray]]:
        """Yield the values in boxes of a few MiB that fill a region, counted from its start."""
        shape = grid.shape_of(region)
        storage = self.location.storage()
        unit = storage.chunk_shape or self.layout.chunk_shape
        unit = (1,) * len(shape) if storage.is_contiguous else unit
        slab = grid.grown(unit, shape, self.dtype, _SLAB_BYTES)
        boxes = map(grid.box_of, grid.walk(grid.whole(shape), slab))
        return self.blocks(region, lambda: boxes, slab, meter)


def layout_in_blocks(shape: Shape, dtype: DType, block_shape: Shape) -> Layout:
    """Return the layout of an uncompressed array whose chunks are such blocks."""
    document = {
        "zarr_format": 2,
        "shape": list(map(int, shape)),
        "chunks": [max(1, int(min(pair))) for pair in zip(block_shape, shape)],
        "dtype": dtype.str,
        "order": "C",
        **dict.fromkeys(("fill_value", "filters", "compressor")),
    }
    return layout_of(Node(document, True))
