"""Counts and sums of weights in bins. States keep a slot at each end for what falls outside."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import Block, DType, HostArray, bits_of, kernels_for
from dask_zarrops.reducers.base import Reducer, RowReducer
from dask_zarrops.reducers.bins import Bins, countable


def _summed(states: Sequence[HostArray]) -> HostArray:
    total = states[0].copy()
    with np.errstate(all="ignore"):
        for state in states[1:]:
            total += state
    return total


@dataclass(frozen=True, eq=False)
class Histogram(Reducer):
    """NaN is counted in the first slot, with the values below the range."""

    bins: Bins

    def start(self) -> HostArray:
        return np.zeros(len(self.bins) + 2, np.int64)

    def update(self, state: HostArray, values: Block) -> HostArray:
        if self.bins.cuts.values.size:
            kernels_for(values).count_slots(values, self.bins.cuts, state)
        else:
            state[0] += values.size
        return state

    def update_repeated(self, state: HostArray, values: HostArray, repeats: HostArray) -> HostArray:
        np.add.at(state, self.bins.cuts.slots_of(values.view(countable(values.dtype))), repeats)
        return state

    def merge(self, states: Sequence[HostArray]) -> HostArray:
        return _summed(states)

    def state_bytes(self, count: int) -> int:
        return 8 * len(self.bins) + 256


def sum_dtype(weights: DType | None) -> DType:
    """Weights are added in 64 bits, so that narrow ones neither wrap nor lose precision."""
    if weights is None or weights.kind in "biu":
        return np.dtype(np.uint64 if weights == np.uint64 else np.int64)
    return np.dtype(np.complex128 if weights.kind == "c" else np.float64)


@dataclass(frozen=True, eq=False)
class JointHistogram(RowReducer):
    """One column for each dimension, and then the weights if there are any."""

    bins: tuple[Bins, ...]
    weights: DType | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(bins) for bins in self.bins)

    def start(self) -> HostArray:
        return np.zeros(prod(self.shape) + 1, sum_dtype(self.weights))

    def update(self, state: HostArray, values: list[Block]) -> HostArray:
        """Cell ``i`` of the histogram is slot ``i + 1``; rows outside any dimension go to slot 0."""
        cells: Any = None
        for bins, column in zip(self.bins, values):
            found = bins.slots_of(column)
            found -= np.uint32(1)  # Slot 0 wraps round, so that one test finds both outsides.
            if cells is None:
                cells, inside = found, found < len(bins)
            else:
                inside &= found < len(bins)
                cells *= np.uint32(len(bins))
                cells += found
        cells += np.uint32(1)
        cells *= inside
        kernels_for(cells).add_at(cells, None if self.weights is None else values[-1], state)
        return state

    def merge(self, states: Sequence[HostArray]) -> HostArray:
        return _summed(states)

    def state_bytes(self, count: int) -> int:
        return 8 * prod(self.shape) + 256


@dataclass(frozen=True)
class WeightsByValue(RowReducer):
    """For an 8- or 16-bit column and its weights: the values that occur, and each one's total."""

    dtype: DType
    weights: DType

    def start(self) -> tuple[HostArray, HostArray]:
        size = 1 << 8 * self.dtype.itemsize
        return np.zeros(size, np.int64), np.zeros(size, sum_dtype(self.weights))

    def update(self, state: Any, values: list[Block]) -> Any:
        slots = bits_of(values[0]).astype(np.uint32)
        kernels_for(slots).add_at(slots, None, state[0])
        kernels_for(slots).add_at(slots, values[1], state[1])
        return state

    def seal(self, state: Any) -> tuple[HostArray, HostArray]:
        present = np.flatnonzero(state[0])
        return present.astype(f"u{self.dtype.itemsize}").view(self.dtype), state[1][present]

    def merge(self, states: Sequence[Any]) -> tuple[HostArray, HostArray]:
        present, sums = self.start()
        for values, totals in states:
            present[bits_of(values)] = 1
            sums[bits_of(values)] += totals
        return self.seal((present, sums))

    def state_bytes(self, count: int) -> int:
        return 16 << 8 * self.dtype.itemsize
