"""Where the least and the greatest values are."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import Block, DType, HostArray, Shape, flattened, to_host
from dask_zarrops.kernels.generic.cells import worst
from dask_zarrops.reducers.base import VALUES, DenseReducer, Progress, Reducers, Result, Statistic

_NOWHERE = np.iinfo(np.intp).max


class Leaders(NamedTuple):
    """For each cell, its extreme so far and the first place where that was."""

    values: HostArray
    places: HostArray
    has_number: HostArray
    """Whether it has had any value that counts."""


@dataclass(frozen=True)
class Locator(DenseReducer[Leaders]):
    """Finds the first place of each cell's extreme.

    As in NumPy, a NaN beats any number; or with ``skipna`` it stands for the worst one.
    """

    dtype: DType
    is_greatest: bool
    skipna: bool
    shape: Shape
    axes: tuple[int, ...]
    """Those that are reduced, in rising order. Places are counted through them in C order."""

    takes_weights = False
    needs_places = True

    def start(self, cells: int) -> Leaders:
        values = np.full(cells, worst(self.dtype, self.is_greatest))
        return Leaders(values, np.full(cells, _NOWHERE), np.zeros(cells, bool))

    def update(self, state: Leaders, batch: Batch) -> None:
        assert batch.place is not None
        values, valid = batch.values, batch.where
        best, places = self._first_in(batch, values)
        # Most batches have no NaN, and one that has any gives it as the extreme.
        if self.skipna and (best != best).any():
            valid = values == values if valid is None else valid & (values == values)
        has_number: Block = np.True_
        if valid is not None:
            values = np.where(valid, values, worst(self.dtype, self.is_greatest))
            best, places = self._first_in(batch, values)
            has_number = to_host(valid.any(axis=self.axes, keepdims=True))
        cells = Leaders(*map(batch.targets.view_of, state))
        self._merge(cells, Leaders(best, places, has_number))

    def combine(self, states: Sequence[Leaders]) -> Leaders:
        whole = Leaders(*(array.copy() for array in states[0]))
        for state in states[1:]:
            self._merge(whole, state)
        return whole

    def nbytes(self, cells: int) -> int:
        return (self.dtype.itemsize + 9) * cells

    def _first_in(self, batch: Batch, values: Block) -> tuple[HostArray, HostArray]:
        """Return each cell's extreme in a batch, and its first place. Broadcast repeats are not looked at."""
        assert batch.place is not None
        corner, find = batch.place.corner, batch.kernels.first_extremes
        if len(self.axes) == 1:
            best, places = map(to_host, find(values, self.axes[0], self.is_greatest))
            return best, np.add(places, corner[self.axes[0]], dtype=np.intp)
        cells = [1 if axis in self.axes else length for axis, length in enumerate(values.shape)]
        kept = [axis for axis in range(values.ndim) if axis not in self.axes]
        rows = flattened(values.transpose([*kept, *self.axes])).reshape(prod(cells), -1)
        best, within = (to_host(array).reshape(cells) for array in find(rows, 1, self.is_greatest))
        places, stride = np.zeros(cells, np.intp), 1
        for axis in reversed(self.axes):
            within, position = np.divmod(within, values.shape[axis])
            places += (corner[axis] + position) * stride
            stride *= self.shape[axis]
        return best, places

    def _merge(self, state: Leaders, other: Leaders) -> None:
        is_ahead = other.values > state.values if self.is_greatest else other.values < state.values
        is_tied = other.values == state.values
        if self.dtype.kind == "f" and (is_nan := other.values != other.values).any():
            was_nan = state.values != state.values
            is_ahead |= is_nan & ~was_nan
            is_tied |= is_nan & was_nan
        is_ahead |= is_tied & (other.places < state.places)
        if is_ahead.any():  # A masked copy branches on each cell, and takes three times as long.
            state.values[...] = np.where(is_ahead, other.values, state.values)
            state.places[...] += is_ahead * (other.places - state.places)
        np.logical_or(state.has_number, other.has_number, out=state.has_number)


@dataclass(frozen=True)
class PlaceOfExtreme(Statistic):
    reducer: Locator
    when_empty: str | None
    """The message of the error for a cell without values, or None to give its first place."""

    @property
    def label(self) -> str:
        return "argmax" if self.reducer.is_greatest else "argmin"

    def first(self) -> Reducers:
        return (self.reducer,)

    def result(self, progress: Progress) -> Result:
        leaders = progress.of(Locator)
        if self.when_empty and not leaders.has_number.all():
            raise ValueError(self.when_empty)
        return Result({VALUES: leaders.places})
