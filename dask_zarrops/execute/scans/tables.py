"""Counting 8- and 16-bit values first, so that reducers take in each only once."""

from collections.abc import Iterator

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.batches import Batch, Targets
from dask_zarrops.kernels.blocks import DType, HostArray, is_narrow
from dask_zarrops.kernels.counter import ValueCounter
from dask_zarrops.planner.costs.footprint import MAX_TABLES
from dask_zarrops.reducers.base import rows_of

_MIN_ROW = 2048


class ValueTables:
    """A count of every 8- or 16-bit value, for each of a few cells."""

    def __init__(self, cells: int, backend: Backend, class_ends: HostArray | None = None) -> None:
        """See ``Kernels.ValueTable`` for ``class_ends``."""
        self._cells, self._backend, self._class_ends = cells, backend, class_ends
        self._counters: dict[int, ValueCounter] = {}

    def accepts(self, batch: Batch) -> bool:
        values = batch.values
        is_alone = len(batch.columns) == 1 and batch.weights is None and values.shape == batch.shape
        is_long = self._cells == 1 or batch.size >= _MIN_ROW * batch.targets.size
        return is_alone and is_long and is_narrow(values.dtype) and self._cells <= MAX_TABLES

    def add(self, batch: Batch) -> None:
        for cell, values, _ in rows_of(batch):
            self.counter(cell, values.dtype).add(values)

    def counter(self, cell: int, dtype: DType) -> ValueCounter:
        if cell not in self._counters:
            self._counters[cell] = ValueCounter(dtype, self._backend, self._class_ends)
        return self._counters[cell]

    def drained(self) -> Iterator[Batch]:
        """For each cell the values that occurred, weighted by their counts."""
        while self._counters:
            cell, counter = self._counters.popitem()
            values, counts = counter.counted()
            if not values.size:
                continue
            targets = Targets.one(cell, self._cells)
            yield Batch(
                (values[None],), (1, values.size), targets, None, counts[None], self._backend
            )
