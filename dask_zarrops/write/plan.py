"""One array's share of a write, and the task that writes some of its units.

A *unit* is a box of whole objects. Units do not overlap and each belongs to one task, so no
object has two writers and no lock is needed.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from time import perf_counter
from typing import Protocol

import numpy as np
from dask.utils import format_bytes

from dask_zarrops.config import Settings
from dask_zarrops.errors import LimitError, WriteError
from dask_zarrops.kernels.blocks import Block, HostArray
from dask_zarrops.metrics import Meter, metered
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.encoder import ObjectWriter
from dask_zarrops.storage.grid import Cells, Region
from dask_zarrops.storage.metadata.layout import Layout, layout_of
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.storage.verbatim import moved_objects
from dask_zarrops.write.commit.workspace import Workspace
from dask_zarrops.write.conversion import stored_as
from dask_zarrops.write.sizes.tiling import Runs, Tiling, assembled


class Reader(Protocol):
    def read(self, box: Region, meter: Meter) -> Block:
        """A box of the values to write, counted from the start of the job's region."""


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
        return assembled(
            box,
            dtype,
            portions,
            lambda ps: (self.pieces[p.piece].values[(*p.source, ...)] for p in ps),
        )


@dataclass(frozen=True, eq=False)
class WritePlan:
    workspace: Workspace
    path: str
    """Of the array, within the workspace's location."""
    node: Node
    region: Region
    unit: tuple[int, ...]
    write_empty: bool
    existing: bool = False
    resumed: bool = False

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.node)

    @property
    def prefix(self) -> str:
        return f"{self.path}/".lstrip("/")

    @cached_property
    def array(self) -> StoredArray:
        """The target, for reading back. A new one has no metadata yet to vouch for it."""
        location = self.workspace.location.child(self.path)
        return StoredArray(location, self.layout, self.node.marker if self.existing else None)

    @cached_property
    def unit_count(self) -> int:
        return grid.cell_total(self.region, self.unit)

    def units(self, numbers: Iterable[int]) -> Iterator[Cells]:
        runs = [numbers] if isinstance(numbers, range) else (range(n, n + 1) for n in numbers)
        return (cells for run in runs for cells in grid.walk(self.region, self.unit, run))

    def bytes_in(self, numbers: Sequence[int]) -> int:
        """These units' share of the region, taking all units as equal. It is for showing progress."""
        total = prod(grid.shape_of(self.region)) * self.layout.dtype.itemsize
        return total * len(numbers) // max(1, self.unit_count)

    def keys_in(self, unit: Cells) -> Iterator[str]:
        for cells in grid.walk(grid.within(self.region, unit), self.layout.object_shape):
            yield self.prefix + self.layout.key_of(tuple(cell.number for cell in cells))

    def mark(self, numbers: Sequence[int]) -> str:
        """The key that says that these units are done. It names no task, so any batching can use it."""
        return f"{self.workspace.area}/done/{self.prefix}units-{numbers[0]}-{numbers[-1]}"

    def check_size(self, settings: Settings) -> None:
        if (size := self.layout.object_bytes) > settings.max_chunk_bytes:
            raise LimitError(
                f"a chunk or shard of {self.layout.object_shape} is {format_bytes(size)}, and a task "
                f"holds one whole; that is over zarrops.max-chunk-size, so choose a smaller one"
            )


def box_of(unit: Cells) -> Region:
    return tuple(range(cell.start, cell.start + cell.size) for cell in unit)


def write_units(job: WritePlan, reader: Reader, numbers: Sequence[int]) -> None:
    """Safe to run twice: objects are put whole, and their content does not depend on the run."""
    if not numbers:
        return
    workspace, layout = job.workspace, job.layout
    with metered() as meter:
        with workspace.task() as uploads:
            writer = ObjectWriter(
                job.array,
                uploads,
                job.prefix,
                meter,
                write_empty=job.write_empty or not layout.has_fill,
                may_exist=job.existing or job.resumed,
            )
            if isinstance(reader, Verbatim):
                for place, data in moved_objects(reader.array, layout, job.units(numbers), meter):
                    writer.put(place, data)
            else:
                for unit in job.units(numbers):
                    block = reader.read(box_of(unit), meter)
                    writer.write(grid.within(job.region, unit), stored_as(block, layout.dtype))
            started = perf_counter()
        # In a new array an object that exists is done, so only what leaves none needs a mark.
        if (job.existing or writer.left_any_out) and workspace.location.can_delete:
            with workspace.task() as uploads:
                uploads.put(job.mark(numbers), b"")
        meter["put"] += perf_counter() - started
        meter["covered-bytes"] += job.bytes_in(numbers)


def verify_units(job: WritePlan, reader: Reader, numbers: Sequence[int]) -> None:
    """Read units back and compare them with the source, bit for bit."""
    with metered() as meter:
        for unit in job.units(numbers):
            expected = stored_as(reader.read(box_of(unit), meter), job.layout.dtype)
            found = job.array.read(grid.within(job.region, unit), meter)
            pointers = found.dtype.kind in "OT"
            if not (
                np.array_equal(found, expected)
                if pointers
                else found.tobytes() == expected.tobytes()
            ):
                raise WriteError(
                    f"verification failed: the values at {next(job.keys_in(unit))!r} in "
                    f"{job.workspace.location.label} differ from the source's"
                )
        meter["covered-bytes"] += job.bytes_in(numbers)
