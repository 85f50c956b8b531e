"""One array's share of a write, and the task that writes some of its regions."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from time import perf_counter
from typing import Protocol

from dask.utils import format_bytes

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.config import Settings
from dask_zarrops.errors import ChunkError, LimitError, WriteError
from dask_zarrops.kernels.blocks import Block, HostArray, to_host
from dask_zarrops.kernels.casts import cast, same_bits
from dask_zarrops.metrics import Meter, metered
from dask_zarrops.plan.sinks import ZarrSink
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Bytes
from dask_zarrops.storage.encoder import ObjectWriter
from dask_zarrops.storage.grid import Cells, Region, box_of
from dask_zarrops.storage.metadata.layout import Layout
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.storage.verbatim import moved_objects
from dask_zarrops.write.commit.existing import check_layout
from dask_zarrops.write.commit.workspace import Workspace
from dask_zarrops.write.sizes.tiling import Portion, Runs, Tiling, assembled


class Reader(Protocol):
    def read(self, box: Region, meter: Meter) -> Block:
        """A box of the values to write, counted from the start of the plan's selection."""


@dataclass(frozen=True, eq=False)
class Verbatim:
    """A source whose stored objects are moved as they are."""

    array: StoredArray

    def read(self, box: Region, meter: Meter) -> HostArray:
        return self.array.read(box, meter)


@dataclass(frozen=True, eq=False)
class Gathered:
    """The blocks that Dask has handed to one task."""

    tiling: Tiling
    pieces: dict[int, Runs]

    def read(self, box: Region, meter: Meter) -> Block:
        portions = list(self.tiling.portions(box))
        dtype = self.pieces[portions[0].piece].values.dtype
        return assembled(box, dtype, portions, self._values_of)

    def _values_of(self, portions: Sequence[Portion]) -> Iterator[Block]:
        return (self.pieces[portion.piece].values[(*portion.source, ...)] for portion in portions)


@dataclass(frozen=True, eq=False)
class WritePlan:
    """One array of a write: its metadata, its regions, and how its tasks treat what is there."""

    workspace: Workspace
    path: str
    """The array's path within the workspace's location."""
    node: Node
    sink: ZarrSink
    write_empty: bool
    existing: bool = False
    """Whether the array is there already, and is changed in place."""
    resumed: bool = False
    compares: bool = False
    """Whether to find the regions that are done by reading them, for a source that may have changed."""

    @property
    def layout(self) -> Layout:
        return self.sink.layout

    @property
    def prefix(self) -> str:
        return f"{self.path}/".lstrip("/")

    @cached_property
    def array(self) -> StoredArray:
        """The target, for reading back. A new one has no metadata yet to vouch for it."""
        location = self.workspace.location.child(self.path)
        return StoredArray(location, self.layout, self.node.marker if self.existing else None)

    def keys_in(self, region: Cells) -> Iterator[str]:
        for cells in grid.walk(grid.within(self.sink.selection, region), self.layout.object_shape):
            yield self.prefix + self.layout.key_of(tuple(cell.number for cell in cells))

    def mark(self, numbers: Sequence[int]) -> str:
        """The key that says that these regions are done. It names no task, so any batching can use it."""
        return f"{self.workspace.area}/done/{self.prefix}units-{numbers[0]}-{numbers[-1]}"

    def check_size(self, settings: Settings) -> None:
        if (size := self.layout.object_bytes) > settings.max_chunk_bytes:
            raise LimitError(
                f"a chunk or shard of {self.layout.object_shape} is {format_bytes(size)}, and a task "
                f"holds one whole; that is over zarrops.max-chunk-size, so choose a smaller one"
            )


def write_regions(plan: WritePlan, reader: Reader, numbers: Sequence[int]) -> None:
    """Write some regions of a plan.

    It is safe to run twice: objects are put whole, and their content does not depend on the run.
    """
    if not numbers:
        return
    workspace, layout = plan.workspace, plan.layout
    with reusing_memory(), metered() as meter:
        if plan.existing:
            check_layout(plan.array, plan.sink.selection, WriteError)
        with workspace.task(in_place=plan.existing) as uploads:
            writer = ObjectWriter(
                plan.array,
                uploads,
                plan.prefix,
                meter,
                write_empty=plan.write_empty or not layout.has_fill,
                may_exist=plan.existing or plan.resumed,
            )
            if isinstance(reader, Verbatim):
                regions = plan.sink.regions(numbers)
                for place, data in moved_objects(reader.array, layout, regions, meter):
                    if not (plan.compares and _has_object(plan.array, place, data)):
                        writer.put(place, data)
            else:
                for region in plan.sink.regions(numbers):
                    block = cast(reader.read(box_of(region), meter), layout.dtype)
                    target_region = grid.within(plan.sink.selection, region)
                    if not (plan.compares and _holds(plan.array, target_region, block, meter)):
                        writer.write(target_region, block)
            started = perf_counter()
        # In a new array an object that exists is done, so only what leaves none needs a mark.
        if (plan.existing or writer.left_any_out) and workspace.home.can_delete:
            with workspace.task(in_area=True) as uploads:
                uploads.put(plan.mark(numbers), b"")
        meter["put"] += perf_counter() - started
        meter["covered-bytes"] += plan.sink.bytes_in(numbers)


def _has_object(array: StoredArray, place: tuple[int, ...], data: Bytes | None) -> bool:
    return data is not None and array.location.get(array.layout.key_of(place)) == bytes(data)


def _holds(array: StoredArray, region: Region, block: Block, meter: Meter) -> bool:
    """Whether the region's stored objects have these very values already."""
    with suppress(ChunkError):  # Then it is not done, or is written as the fill value.
        return same_bits(replace(array, absent_is_fill=False).read(region, meter), to_host(block))
    return False
