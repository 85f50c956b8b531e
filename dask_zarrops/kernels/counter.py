"""Counting the values of 8- and 16-bit blocks, wherever they live."""

from functools import reduce

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import Block, DType, HostArray, bits_of, merge_at, on_device
from dask_zarrops.kernels.generic.counting import SPARSE_VALUES
from dask_zarrops.kernels.protocol import PatternCounts


def table_bytes(dtype: DType) -> int:
    """The memory of a counter."""
    return 24 << 8 * dtype.itemsize


class ValueCounter:
    """Counts each value of a narrow dtype, in one table on the host and one for devices."""

    def __init__(self, dtype: DType, backend: Backend, class_ends: HostArray | None = None) -> None:
        """See ``Kernels.ValueTable`` for ``class_ends``."""
        self._dtype, self._backend, self._class_ends = dtype, backend, class_ends
        self._tables: dict[bool, PatternCounts] = {}
        self._few: list[HostArray] = []
        self._room = SPARSE_VALUES

    def add(self, values: Block) -> None:
        if not on_device(values) and values.size <= self._room:
            self._few.append(values.copy())
            self._room -= values.size
            return
        self.table_for(values).add(values)

    def table_for(self, values: Block) -> PatternCounts:
        if (device := on_device(values)) not in self._tables:
            kernels = self._backend.kernels_for(values)
            self._tables[device] = kernels.ValueTable(values.dtype.itemsize, self._class_ends)
            self._room = 0
        return self._tables[device]

    def counted(self) -> tuple[HostArray, HostArray]:
        """Each bit pattern that occurred, as a value, and its count."""
        few = bits_of(np.concatenate([np.empty(0, self._dtype), *self._few]))
        if not self._tables:
            bits, counts = np.unique(few, return_counts=True)
            return bits.view(self._dtype), counts
        totals = reduce(np.add, (table.totals() for table in self._tables.values()))
        merge_at(np.add, totals, few, 1)
        if self._dtype.kind == "b":  # The read loop counts stored bytes, and any but zero is True.
            totals = np.array([totals[0], totals[1:].sum()])
        present = np.flatnonzero(totals != 0)
        return present.astype(few.dtype).view(self._dtype), totals[present]
