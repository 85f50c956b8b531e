"""All the values of each cell, in order: what quantiles are read from when cells are small."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product, starmap
from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch, BatchPlace
from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.kernels.generic.cells import worst
from dask_zarrops.reducers.base import Reducer
from dask_zarrops.reducers.distinct import Table

_GROUP_VALUES = 1 << 19
_CACHED_BYTES = 1 << 20
_FEW_VALUES = 6
"""NumPy takes longer to start on a row of up to this many values than to sort it."""
_MIN_EXCHANGED_ROWS = 1024
_MIN_RUN_BYTES = 128
"""Taking fewer adjacent cells, however long their series, would waste most of each cache line."""


class Sample(NamedTuple):
    """A box of the plan's elements, in their places."""

    origin: Shape
    kept: tuple[int, ...]
    values: HostArray
    """A missing value is kept as one that sorts last."""
    valid: HostArray | None
    """Unless nothing can be missing, or NaN says so."""
    labels: HostArray | None
    """Masked, and of length 1 along the kept axes."""

    def flat_labels(self) -> HostArray:
        assert self.labels is not None
        return self.labels.reshape(-1)

    def rows(self) -> Iterator[tuple[HostArray, HostArray | None]]:
        """New arrays of the values and their validity, with a row for each of a few hundred cells."""
        shape, kept = self.values.shape, self.kept
        reduced = [axis for axis in range(len(shape)) if axis not in kept]
        width = prod(shape[axis] for axis in reduced)
        cells, spans = max(_MIN_RUN_BYTES, _CACHED_BYTES // width) // self.values.itemsize, []
        for axis, length in reversed([*enumerate(shape)]):
            step = max(1, cells) if axis in kept else length
            spans.append([slice(start, start + step) for start in range(0, length, step)])
            cells //= length if axis in kept else 1

        def transposed(part: HostArray) -> HostArray:
            order = *kept, *reduced
            rows = np.empty([part.shape[axis] for axis in order], part.dtype)
            in_place = rows.transpose(np.argsort(order))
            axis, count = int(np.argmax(part.shape)), 1 + 4 * part.nbytes // _CACHED_BYTES
            for into, strip in zip(
                *(np.array_split(array, count, axis) for array in (in_place, part))
            ):
                # Made compact first, since strides as long as a whole map would thrash the cache.
                into[...] = np.ascontiguousarray(strip)
            return rows.reshape(-1, width)

        for box in product(*reversed(spans)):
            yield (
                transposed(self.values[box]),
                None if self.valid is None else transposed(self.valid[box]),
            )


def joined(samples: Sequence[Sample]) -> Sample:
    """Return the sample of the box that some samples fill."""
    if len(samples) == 1:
        return samples[0]
    origin = np.min([sample.origin for sample in samples], axis=0)

    def whole(parts: list[HostArray | None]) -> HostArray | None:
        placed = [(s.origin - origin, part) for s, part in zip(samples, parts) if part is not None]
        if not placed:
            return None
        array = np.empty_like(parts[0], shape=np.max([at + p.shape for at, p in placed], axis=0))
        for at, part in placed:
            array[tuple(map(slice, at, at + part.shape))] = part
        return array

    values = whole([sample.values for sample in samples])
    assert values is not None
    valid, labels = whole([s.valid for s in samples]), whole([s.labels for s in samples])
    return Sample(tuple(origin.tolist()), samples[0].kept, values, valid, labels)


@dataclass(frozen=True)
class Samples(Reducer[list[Sample], tuple[Sample, ...]]):
    """Keeps every value, so that each cell's can be sorted at the end."""

    dtype: DType
    per_cell: int
    marks_valid: bool

    takes_weights = False
    needs_places = True

    def start(self, cells: int) -> list[Sample]:
        return []

    def update(self, state: list[Sample], batch: Batch) -> None:
        batch.when_on_host(partial(self._keep, state))

    def _keep(self, state: list[Sample], batch: Batch) -> None:
        place = batch.place
        assert place is not None
        sample = next((other for other in state if other.origin == place.origin), None)
        if sample is None:
            sample = self._blank(place, batch.labels)
            state.append(sample)
        starts = np.subtract(place.corner, place.origin)
        box = tuple(map(slice, starts, starts + batch.shape))
        if batch.where is None:
            sample.values[box] = batch.values
        else:
            sample.values[box] = np.where(batch.where, batch.values, self._last)
        if sample.valid is not None:
            sample.valid[box] = True if batch.where is None else batch.where
        if sample.labels is not None:
            label_box = tuple(
                slice(None) if a in place.kept else span for a, span in enumerate(box)
            )
            sample.labels[label_box] = batch.labels

    def compact(self, state: list[Sample]) -> tuple[Sample, ...]:
        return tuple(state)

    def combine(self, states: Sequence[tuple[Sample, ...]]) -> tuple[Sample, ...]:
        return tuple(sample for state in states for sample in state)

    @property
    def element_bytes(self) -> int:
        return self.dtype.itemsize + self.marks_valid

    def nbytes(self, cells: int) -> int:
        return self.element_bytes * self.per_cell * cells

    def sorted_rows(self, samples: Sequence[Sample]) -> Iterator["SortedRows"]:
        nothing = [(np.empty((0, 1), self.dtype), None)]
        return starmap(SortedRows.of_rows, joined(samples).rows() if samples else nothing)

    def _blank(self, place: BatchPlace, labels: HostArray | None) -> Sample:
        valid = np.empty(place.extent, bool) if self.marks_valid else None
        if labels is not None:
            shape = [1 if axis in place.kept else n for axis, n in enumerate(place.extent)]
            labels = np.ma.masked_array(np.empty(shape, labels.dtype), True)
        return Sample(place.origin, place.kept, np.empty(place.extent, self.dtype), valid, labels)

    @property
    def _last(self) -> np.generic:
        return self.dtype.type(np.nan) if self.dtype.kind == "f" else worst(self.dtype, False)


class SortedRows(NamedTuple):
    """A row of sorted values for each of some consecutive cells, padded to one length."""

    values: HostArray
    repeats: HostArray | None
    """How often each value occurs; None for once."""
    sizes: HostArray
    has_nan: HostArray

    @classmethod
    def of_rows(cls, rows: HostArray, valid: HostArray | None) -> "SortedRows":
        """Sorts the rows in place."""
        _sort(rows)
        sizes = counts = np.full(len(rows), rows.shape[1]) if valid is None else _row_counts(valid)
        if rows.dtype.kind == "f" and np.isnan(rows[:, -1]).any():
            sizes = _row_counts(rows == rows)
        return cls(rows, None, sizes, sizes < counts)

    @classmethod
    def of_table(cls, table: Table, cells: int) -> Iterator["SortedRows"]:
        is_nan = table.values != table.values
        has_nan = np.zeros(cells, bool)
        has_nan[table.cells[is_nan]] = True
        table = table.picked(~is_nan)
        starts = table.cells.searchsorted(np.arange(cells + 1, dtype=np.int32))
        width = max(1, np.diff(starts).max(initial=0))
        for group in _groups(cells, width):
            part = table.picked(slice(starts[group.start], starts[group.stop]))
            place = (
                part.cells - group.start,
                np.arange(part.cells.size) + starts[group.start] - starts[part.cells],
            )
            values = np.zeros((group.stop - group.start, width), part.values.dtype)
            repeats = np.zeros(values.shape, part.counts.dtype)
            values[place], repeats[place] = part.values, part.counts
            yield cls(values, repeats, repeats.sum(axis=1), has_nan[group])

    @property
    def counts(self) -> HostArray:
        """How often each value occurs, which is zero for padding."""
        if self.repeats is None:
            return np.arange(self.values.shape[1]) < self.sizes[:, None]
        return self.repeats

    def at(self, ranks: HostArray) -> HostArray:
        """Return the values at ranks of shape (2, cells, q). A cell without values gives any value."""
        flat = self.values.reshape(-1)
        if self.repeats is None:
            return flat.take(ranks + np.arange(len(self.values))[:, None] * self.values.shape[1])
        before = self.sizes.cumsum() - self.sizes
        places = self.repeats.cumsum().searchsorted(before[:, None] + ranks, "right")
        return flat.take(places, mode="clip")


def _sort(rows: HostArray) -> None:
    """Sort each row in place, with any NaN last."""
    are_many_and_short = rows.shape[1] <= _FEW_VALUES and len(rows) >= _MIN_EXCHANGED_ROWS
    if are_many_and_short and rows.dtype != np.float16:  # That has no quick minimum.
        _sort_by_exchanges(rows)
    elif rows.itemsize < 4:  # On most processors NumPy vectorises only the sorting of wider values.
        wide = rows.astype(np.float32 if rows.dtype.kind == "f" else np.int32)
        wide.sort()
        rows[...] = wide
    else:
        rows.sort()


def _sort_by_exchanges(rows: HostArray) -> None:
    """Do an insertion sort on all the rows at once, a pair of columns at a time.

    Of a number and a NaN, ``fmin`` gives the number and ``maximum`` the NaN, so neither is lost.
    """
    # Multiplying makes a signalling NaN quiet, which fmin would otherwise let win.
    with np.errstate(invalid="ignore"):
        columns = list(np.multiply(rows.T, rows.dtype.type(1), order="C"))
    for newest in range(1, len(columns)):
        for place in range(newest, 0, -1):
            left, right = columns[place - 1], columns[place]
            columns[place - 1], columns[place] = np.fmin(left, right), np.maximum(left, right)
    for place, column in enumerate(columns):
        rows[:, place] = column


def _row_counts(marks: HostArray) -> HostArray:
    """Count the marks in each row, in the narrowest dtype. On short rows ``sum`` is far slower."""
    dtype = np.min_scalar_type(marks.shape[1])
    return np.einsum("ij->i", marks.view(np.uint8), dtype=dtype).astype(np.int64)


def _groups(cells: int, width: int) -> Iterator[slice]:
    """Cut the cells into runs that are sorted together: at least one, even of no cells."""
    step = max(1, _GROUP_VALUES // max(width, 256))
    return (slice(start, min(cells, start + step)) for start in range(0, max(1, cells), step))
