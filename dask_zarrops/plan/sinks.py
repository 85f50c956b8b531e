"""The end of a plan that is saved: a part of a Zarr array, cut into the regions that tasks own."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod

from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.grids import Partition, RegularGrid, spans_in
from dask_zarrops.storage import grid
from dask_zarrops.storage.grid import Cells, Region
from dask_zarrops.storage.metadata.layout import Layout


@dataclass(frozen=True, eq=False)
class ZarrSink:
    """Where the values go, and which task writes which.

    An *object* is what one write replaces: a shard, or else a chunk. A *write region* is a box of
    whole objects, and belongs to one task, so no object has two writers and no lock is needed.
    """

    layout: Layout
    selection: Region
    """The part of the array that is written."""
    region_shape: Shape

    @classmethod
    def of(cls, layout: Layout, selection: Region | None = None) -> "ZarrSink":
        """Return the sink that has one object in each region."""
        written = grid.whole(layout.shape) if selection is None else selection
        return cls(layout, written, layout.object_shape)

    @property
    def shape(self) -> Shape:
        return grid.shape_of(self.selection)

    @cached_property
    def region_count(self) -> int:
        return grid.cell_total(self.selection, self.region_shape)

    @property
    def tiles(self) -> Partition:
        """The regions, as boxes of the values that are written."""
        spans = (spans_in(RegularGrid(*along)) for along in zip(self.selection, self.region_shape))
        return Partition.of_blocks([[len(span) for span in along] for along in spans])

    @property
    def fills_its_objects(self) -> bool:
        """Whether it writes all of every object that it touches."""
        axes = zip(self.selection, self.layout.object_shape, self.layout.shape)
        return all(
            (span.start % length, span.step) == (0, 1)
            and (span.stop % length == 0 or span.stop == end)
            for span, length, end in axes
        )

    def is_split_by(self, blocks: Sequence[Sequence[int]]) -> bool:
        """Whether two blocks of these sizes would write to one object."""
        axes = zip(self.selection, blocks, self.layout.object_shape)
        return any(
            positions[edge - 1] // length == positions[edge] // length
            for positions, sizes, length in axes
            for edge in accumulate(sizes)
            if 0 < edge < len(positions)
        )

    def regions(self, numbers: Iterable[int] | None = None) -> Iterator[Cells]:
        """Yield the regions that have these numbers in C order, or else all."""
        numbers = range(self.region_count) if numbers is None else numbers
        runs = [numbers] if isinstance(numbers, range) else (range(n, n + 1) for n in numbers)
        for run in runs:
            yield from grid.walk(self.selection, self.region_shape, run)

    def bytes_in(self, numbers: Sequence[int]) -> int:
        """Return these regions' share of all the bytes, as if every region were equally large."""
        total = prod(self.shape) * self.layout.dtype.itemsize
        return total * len(numbers) // max(1, self.region_count)
