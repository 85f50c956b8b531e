"""All the values of each cell, in order: what quantiles are read from when cells are small."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import DType, HostArray, to_host
from dask_zarrops.kernels.generic.cells import worst
from dask_zarrops.reducers.base import Reducer
from dask_zarrops.reducers.distinct import Table

_GROUP_VALUES = 1 << 19


class Sample(NamedTuple):
    """A row of values for each of some cells."""

    cells: HostArray
    rows: HostArray


@dataclass(frozen=True)
class Samples(Reducer[list[Sample], tuple[Sample, ...]]):
    """A missing value is kept as one that sorts last, so a count of the others must go with them."""

    dtype: DType
    per_cell: int

    takes_weights = False

    def start(self, cells: int) -> list[Sample]:
        return []

    def update(self, state: list[Sample], batch: Batch) -> None:
        values = batch.values
        if batch.where is not None:
            values = np.where(batch.where, values, self._last)
        rows = to_host(batch.by_cell(values))
        is_borrowed = isinstance(values, np.ndarray) and np.may_share_memory(rows, batch.values)
        state.append(Sample(batch.targets.numbers().ravel(), rows.copy() if is_borrowed else rows))

    def compact(self, state: list[Sample]) -> tuple[Sample, ...]:
        """Samples of the same cells are joined, so that their numbers are held once."""
        alike: dict[bytes, list[Sample]] = {}
        while state:
            sample = state.pop()
            alike.setdefault(sample.cells.tobytes(), []).append(sample)
        return tuple(
            Sample(own[0].cells, np.concatenate([sample.rows for sample in own], axis=1))
            for own in alike.values()
        )

    def combine(self, states: Sequence[tuple[Sample, ...]]) -> tuple[Sample, ...]:
        return tuple(sample for state in states for sample in state)

    def nbytes(self, cells: int) -> int:
        return (2 * self.dtype.itemsize * self.per_cell + 32) * cells

    def sorted_rows(self, samples: Sequence[Sample], counts: HostArray) -> Iterator["SortedRows"]:
        """``counts`` includes NaNs."""
        values = np.full((counts.size, self.per_cell), self._last)
        filled = np.zeros(counts.size, np.intp)
        for cells, rows in samples:
            starts = filled[cells]
            for start in np.unique(starts).tolist():
                which = slice(None) if starts.min() == starts.max() else starts == start
                values[cells[which], start : start + rows.shape[1]] = rows[which]
            filled[cells] += rows.shape[1]
        for group in _groups(*values.shape):
            rows = values[group]
            rows.sort()
            sizes = (rows == rows).sum(axis=1) if self.dtype.kind == "f" else counts[group]
            yield SortedRows(rows, None, sizes, sizes < counts[group])

    @property
    def _last(self) -> np.generic:
        return self.dtype.type(np.nan) if self.dtype.kind == "f" else worst(self.dtype, False)


class SortedRows(NamedTuple):
    """For some consecutive cells. What follows a cell's ``size`` values is padding."""

    values: HostArray
    repeats: HostArray | None
    """How often each value occurs; None for once."""
    sizes: HostArray
    has_nan: HostArray

    @classmethod
    def of_table(cls, table: Table, cells: int) -> Iterator["SortedRows"]:
        is_nan = table.values != table.values
        has_nan = np.zeros(cells, bool)
        has_nan[table.cells[is_nan]] = True
        table = table.picked(~is_nan)
        starts = table.cells.searchsorted(np.arange(cells + 1, dtype=np.int32))
        width = max(1, np.diff(starts).max(initial=0))
        for group in _groups(cells, width):
            own = table.picked(slice(starts[group.start], starts[group.stop]))
            place = (
                own.cells - group.start,
                np.arange(own.cells.size) + starts[group.start] - starts[own.cells],
            )
            values = np.zeros((group.stop - group.start, width), own.values.dtype)
            repeats = np.zeros(values.shape, own.counts.dtype)
            values[place], repeats[place] = own.values, own.counts
            yield cls(values, repeats, repeats.sum(axis=1), has_nan[group])

    @property
    def counts(self) -> HostArray:
        """Zero for padding."""
        if self.repeats is None:
            return np.arange(self.values.shape[1]) < self.sizes[:, None]
        return self.repeats

    def at(self, rows: HostArray, ranks: HostArray) -> HostArray:
        """For ranks of shape (2, q), values of shape (2, rows, q)."""
        if self.repeats is None:
            return self.values[rows[:, None], ranks[:, None]]
        ends = self.repeats[rows].cumsum()
        before = self.sizes[rows].cumsum() - self.sizes[rows]
        return self.values[rows].ravel()[
            ends.searchsorted(before[:, None] + ranks[:, None], "right")
        ]


def _groups(cells: int, width: int) -> Iterator[slice]:
    """At least one, even of no cells."""
    step = max(1, _GROUP_VALUES // max(width, 256))
    return (slice(start, min(cells, start + step)) for start in range(0, max(1, cells), step))
