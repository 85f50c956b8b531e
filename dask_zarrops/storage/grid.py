"""Which cells of a regular grid a region touches, worked out on demand and never listed."""

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import Any, NamedTuple, TypeAlias

from dask_zarrops.kernels.blocks import DType

Region: TypeAlias = tuple[range, ...]
"""The positions selected along each axis."""


class Cell(NamedTuple):
    """Along one axis, the share of a region that falls in one cell."""

    number: int
    crop: slice
    """The selected positions, within the cell."""
    start: int
    """How many selected positions come before them."""
    size: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)


Cells: TypeAlias = tuple[Cell, ...]
"""One cell of the grid, such as a chunk, by its ``Cell`` along each axis."""


def crops_of(cells: Cells) -> Any:
    """The index of the selected values within a chunk. It gives a view even of a 0-D one."""
    return (*[cell.crop for cell in cells], ...)


def spans_of(cells: Cells, box: Region | None = None) -> Any:
    """The index of those values within the whole selection, or within a box of it."""
    if box is None:
        return (*[cell.span for cell in cells], ...)
    starts = [cell.start - along.start for cell, along in zip(cells, box)]
    return (*[slice(at, at + cell.size) for at, cell in zip(starts, cells)], ...)


def box_of(cells: Cells) -> Region:
    """Where a cell's values are, counted from the start of the region."""
    return tuple([range(cell.start, cell.start + cell.size) for cell in cells])


def whole(shape: tuple[int, ...]) -> Region:
    return tuple(range(length) for length in shape)


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(len(positions) for positions in region)


def within(region: Region, cells: Cells) -> Region:
    """The part of a region that lies in these cells."""
    return tuple(positions[cell.span] for positions, cell in zip(region, cells))


def part_of(region: Region, box: Region) -> Region:
    """The positions in a box that is counted from the start of the region."""
    return tuple(positions[span.start : span.stop] for positions, span in zip(region, box))


def cell_counts(region: Region, cell_shape: tuple[int, ...]) -> tuple[int, ...]:
    """How many cells the region touches along each axis."""
    return tuple(
        min(len(positions), positions[-1] // length - positions[0] // length + 1)
        if positions
        else 0
        for positions, length in zip(region, cell_shape)
    )


def cell_total(region: Region, cell_shape: tuple[int, ...]) -> int:
    return prod(cell_counts(region, cell_shape))


def grown(
    unit: tuple[int, ...], shape: tuple[int, ...], dtype: DType, max_bytes: int
) -> tuple[int, ...]:
    """The largest block of whole units, grown from the last axis, that fits; at least one unit."""
    block = [max(1, min(size, length)) for size, length in zip(unit, shape)]
    for axis in reversed(range(len(shape))):
        times = max_bytes // (prod(block) * max(1, dtype.itemsize))
        block[axis] = max(1, min(block[axis] * max(1, times), shape[axis]))
    return tuple(block)


def walk(
    region: Region, cell_shape: tuple[int, ...], which: range | None = None
) -> Iterator[Cells]:
    """The touched cells in C order, or those of them numbered ``which``. Steps are positive."""
    counts = cell_counts(region, cell_shape)
    which = range(prod(counts)) if which is None else which
    for box in _boxes(counts, which.start, which.stop):
        axes = zip(region, cell_shape, box)
        yield from product(*([_cell(p, length, i) for i in span] for p, length, span in axes))


def walk_box(region: Region, box: Region, cell_shape: tuple[int, ...]) -> Iterator[Cells]:
    """As ``walk``, for the cells that a box of the region touches."""
    axes = []
    for positions, span, length in zip(region, box, cell_shape):
        inside = positions[span.start : span.stop]
        cells = (_cell(inside, length, i) for i in range(*cell_counts((inside,), (length,))))
        axes.append([Cell(c.number, c.crop, c.start + span.start, c.size) for c in cells])
    return product(*axes)


def cell_start(positions: range, length: int, nth: int) -> int:
    """How many of the positions come before the nth cell that they touch."""
    return _cell(positions, length, nth).start


def _cell(positions: range, length: int, nth: int) -> Cell:
    origin, step = positions.start, positions.step
    number = positions[nth] // length if step > length else origin // length + nth
    low = number * length
    first = max(0, -((origin - low) // step))
    stop = min(len(positions), -((origin - low - length) // step))
    crop = slice(positions[first] - low, positions[stop - 1] - low + 1, step)
    return Cell(number, crop, first, stop - first)


def _boxes(counts: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[range, ...]]:
    """A run of C-order numbers as a few boxes."""
    if start >= stop:
        return
    if not counts:
        yield ()
        return
    row = prod(counts[1:])
    while start < stop:
        first, offset = divmod(start, row)
        if offset == 0 and stop - start >= row:
            yield range(first, stop // row), *whole(counts[1:])
            start = stop // row * row
        else:
            end = min(row, stop - first * row)
            yield from ((range(first, first + 1), *box) for box in _boxes(counts[1:], offset, end))
            start = first * row + end
