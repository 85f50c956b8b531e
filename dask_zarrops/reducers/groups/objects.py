"""The size, the place and the intensity of each labelled object."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch, NaNs, positions
from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.reducers.base import (
    DenseReducer,
    Progress,
    Reducers,
    Result,
    Statistic,
    added,
    kernels_of,
)
from dask_zarrops.reducers.extremes import Greatest, Least
from dask_zarrops.reducers.moments import Spread
from dask_zarrops.reducers.sums import Adder


class Outlines(NamedTuple):
    """The last three have a column for each axis that is not kept."""

    areas: HostArray
    sums: HostArray
    """Of the elements' positions."""
    starts: HostArray
    stops: HostArray


@dataclass(frozen=True)
class Outliner(DenseReducer[Outlines]):
    """Finds each object's area, centre and bounds, from runs of labels along the last axis."""

    ndim: int

    takes_weights = False
    needs_places = True

    def start(self, cells: int) -> Outlines:
        shape, far = (cells, self.ndim), np.iinfo(np.int64).max
        areas, stops = np.zeros(cells, np.int64), np.zeros(shape, np.int64)
        return Outlines(areas, np.zeros(shape), np.full(shape, far), stops)

    def update(self, state: Outlines, batch: Batch) -> None:
        if batch.member_cells:
            return self._update_on_device(state, batch)
        runs, place = batch.groups, batch.place
        assert runs is not None
        assert place is not None
        used = np.flatnonzero(runs.slots >= 0)
        lengths, ones = runs.starts[used + 1] - runs.starts[used], np.int64(1)
        positions = np.unravel_index(runs.starts[used], runs.shape)[-self.ndim :]
        for channel in batch.targets.numbers().flat:
            cells = runs.slots[used] * prod(batch.targets.tile) + channel
            np.add.at(state.areas, cells, lengths)
            for axis, (own, corner) in enumerate(zip(positions, place.corner[-self.ndim :])):
                starts, extents = own + corner, lengths if axis == self.ndim - 1 else ones
                at = cells * self.ndim + axis
                np.add.at(state.sums.reshape(-1), at, (starts + (extents - 1) / 2) * lengths)
                np.minimum.at(state.starts.reshape(-1), at, starts)
                np.maximum.at(state.stops.reshape(-1), at, starts + extents)

    def combine(self, states: Sequence[Outlines]) -> Outlines:
        areas, sums, starts, stops = zip(*states)
        return Outlines(added(areas), added(sums), np.min(starts, axis=0), np.max(stops, axis=0))

    def nbytes(self, cells: int) -> int:
        return (8 + 24 * self.ndim) * cells

    def _update_on_device(self, state: Outlines, batch: Batch) -> None:
        """As grouped sums and extremes of the elements' positions."""
        assert batch.place is not None
        kernels, corner, batch = kernels_of(batch), batch.place.corner, replace(batch, where=None)
        kernels.add_sums(batch, None, state.areas, NaNs.SPREAD)
        for column, axis in enumerate(range(len(batch.shape))[-self.ndim :]):
            along = positions(batch.shape, axis, batch.values) + corner[axis]
            starts, stops = (replace(batch, columns=(own,)) for own in (along, along + 1))
            kernels.add_sums(starts, state.sums[:, column], None, NaNs.SPREAD)
            kernels.add_extremes(starts, state.starts[:, column], False, False)
            kernels.add_extremes(stops, state.stops[:, column], True, False)


@dataclass(frozen=True)
class ObjectProperties(Statistic):
    """Its fields are named as scikit-image names them. Any channels are on the first axis."""

    ndim: int
    intensity: DType | None

    label = "regionprops"

    def first(self) -> Reducers:
        if (dtype := self.intensity) is None:
            return (Outliner(self.ndim),)
        adder = Adder(np.dtype(float), NaNs.SPREAD)
        return (
            Outliner(self.ndim),
            adder,
            Spread(False),
            Least(dtype, False),
            Greatest(dtype, False),
        )

    def result(self, progress: Progress) -> Result:
        areas, sums, starts, stops = progress.of(Outliner)
        fields = {
            "area": areas.astype(float),
            "bbox": np.hstack([starts, stops]),
            "centroid": sums / areas[:, None],
        }
        if self.intensity is not None:
            # The counts are less than the areas where the image is masked.
            counts, _, squares = progress.of(Spread)
            fields["intensity_mean"] = progress.of(Adder).totals / counts
            fields["intensity_std"] = np.sqrt(squares / counts)
            for name, kind in (("intensity_min", Least), ("intensity_max", Greatest)):
                fields[name] = np.where(counts > 0, progress.of(kind).astype(float), np.nan)
        return Result(fields)
