"""Counts and sums of weights in bins."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import Block, DType, HostArray, flattened, is_narrow
from dask_zarrops.reducers.base import DenseReducer, added, valid_values
from dask_zarrops.reducers.bins import Bins


@dataclass(frozen=True, eq=False)
class Histogram(DenseReducer[HostArray]):
    """Counts each cell's values in bins, with a slot at both ends for the rest. NaN is in the first.

    With several columns the bins are in C order, and all that is outside is in the first slot.
    """

    bins: tuple[Bins, ...]
    dtype: DType = np.dtype(np.int64)  # noqa: RUF009

    prefers_tables = True

    @cached_property
    def slots(self) -> int:
        return prod(map(len, self.bins)) + 2

    @property
    def class_ends(self) -> HostArray | None:
        return self.bins[0].cuts.class_ends if len(self.bins) == 1 else None

    def start(self, cells: int) -> HostArray:
        return np.zeros((cells, self.slots), self.dtype)

    def update(self, state: HostArray, batch: Batch) -> None:
        kernels, targets, cuts = batch.kernels, batch.targets, self.bins[0].cuts
        if batch.is_grouped:
            return kernels.add_by_group(replace(batch, columns=(self._slots_of(batch),)), state)
        is_alone = len(self.bins) == 1 and batch.weights is None and targets.size == 1
        if is_alone and cuts.values.size and not is_narrow(batch.values.dtype):
            if (values := valid_values(batch, batch.values)).size:
                kernels.count_slots(values, cuts, state[targets.first])
            return
        slots = self._slots_of(batch)
        if len(state) > 1:
            slots = slots + (targets.numbers(slots) * self.slots).astype(np.uint32)
        weights = None if batch.weights is None else valid_values(batch, batch.weights)
        if (slots := valid_values(batch, slots)).size:
            kernels.add_at(slots, weights, state.reshape(-1))

    def combine(self, states: Sequence[HostArray]) -> HostArray:
        return added(states)

    def nbytes(self, cells: int) -> int:
        return self.dtype.itemsize * self.slots * cells

    def _slots_of(self, batch: Batch) -> Block:
        each = (
            bins.slots_of(flattened(column), batch.backend).reshape(column.shape)
            for bins, column in zip(self.bins, batch.columns)
        )
        if len(self.bins) == 1:
            return next(each)
        one = np.uint32(1)
        slots, inside = np.uint32(0), np.True_
        for bins, column_slots in zip(self.bins, each):
            column_slots -= one  # Slot 0 wraps round, so that one test finds both outsides.
            slots, inside = (
                slots * np.uint32(len(bins)) + column_slots,
                inside & (column_slots < len(bins)),
            )
        return (slots + one) * inside
