"""Every distinct value and its count."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.blocks import Block, DType, HostArray, kernels_for, on_device
from dask_zarrops.reducers.base import Reducer

_MIN_PENDING = 1 << 17


class Table(NamedTuple):
    values: HostArray
    """Once sealed: sorted, with the two zeros as one and any NaNs as one, last."""
    counts: HostArray

    def without_nan(self) -> "Table":
        valid = self.values == self.values
        return Table(self.values[valid], self.counts[valid])


def _firsts(ordered: HostArray) -> HostArray:
    """Which of some sorted values differ from the one before. A NaN does not differ from a NaN."""
    firsts = np.ones(ordered.size, bool)
    firsts[1:] = (ordered[1:] != ordered[:-1]) & (ordered[:-1] == ordered[:-1])
    return firsts


def combined(tables: Sequence[Table]) -> Table:
    values = np.concatenate([table.values for table in tables])
    counts = np.concatenate([table.counts for table in tables])
    if not values.size:
        return Table(values, counts)
    order = values.argsort(kind="stable")  # Quick on sorted runs, and a radix sort for 16 bits.
    values = values[order]
    starts = np.flatnonzero(_firsts(values))
    return Table(values[starts], np.add.reduceat(counts[order], starts))


@dataclass(frozen=True)
class Distinct(Reducer):
    """The state is a list of tables, combined whenever the rest outgrow the first."""

    dtype: DType
    most: int | None = None
    """Refuse more values than this."""
    expected: int = 1 << 16

    def start(self) -> list[Table]:
        return [Table(np.empty(0, self.dtype), np.empty(0, np.int64))]

    def update(self, state: list[Table], values: Block) -> list[Table]:
        return self.update_repeated(state, *kernels_for(values).distinct(values))

    def update_repeated(
        self, state: list[Table], values: HostArray, repeats: HostArray
    ) -> list[Table]:
        state.append(Table(values, repeats))
        pending = sum(table.values.size for table in state[1:])
        crowded = len(state) > 256 or pending > max(_MIN_PENDING, state[0].values.size)
        return [self.merge(state)] if crowded else state

    def seal(self, state: list[Table]) -> Table:
        return self.merge(state)

    def merge(self, states: Sequence[Table]) -> Table:
        table = combined(states)
        if self.most is not None and table.values.size > self.most:
            raise LimitError(
                f"there are more than {self.most:,} distinct values; use histogram, "
                "or raise zarrops.max-distinct"
            )
        return table

    def state_bytes(self, count: int) -> int:
        return (8 + self.dtype.itemsize) * min(count, self.expected) + 512


@dataclass(frozen=True)
class Unique(Reducer):
    """The sorted distinct values alone, which a plain sort finds faster than a table's would."""

    dtype: DType

    def start(self) -> list[HostArray]:
        return [np.empty(0, self.dtype)]

    def update(self, state: list[HostArray], values: Block) -> list[HostArray]:
        if on_device(values):
            return self._with(state, kernels_for(values).distinct(values)[0])
        return self._with(state, self.merge([values]))

    def update_repeated(
        self, state: list[HostArray], values: HostArray, repeats: HostArray
    ) -> list[HostArray]:
        return self._with(state, values)

    def seal(self, state: list[HostArray]) -> HostArray:
        return self.merge(state)

    def merge(self, states: Sequence[HostArray]) -> HostArray:
        values = np.concatenate(states)
        values.sort()
        return kernels_for(values).compress(values, _firsts(values))

    def _with(self, state: list[HostArray], values: HostArray) -> list[HostArray]:
        state.append(values)
        crowded = sum(more.size for more in state[1:]) > max(16 * _MIN_PENDING, state[0].size)
        return [self.merge(state)] if crowded else state
