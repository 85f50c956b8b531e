"""The size, the place and the intensity of each labelled object."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_zarrops.kernels.batches import Batch, Outlines
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.reducers.base import DenseReducer, Progress, Reducers, Result, Statistic, added
from dask_zarrops.reducers.extremes import Greatest, Least
from dask_zarrops.reducers.moments import Spread
from dask_zarrops.reducers.sums import Adder


@dataclass(frozen=True)
class Outliner(DenseReducer[Outlines]):
    """Finds each object's area, centre and bounds."""

    ndim: int

    takes_weights = False
    needs_places = True

    def start(self, cells: int) -> Outlines:
        shape, far = (cells, self.ndim), np.iinfo(np.int64).max
        areas, stops = np.zeros(cells, np.int64), np.zeros(shape, np.int64)
        return Outlines(areas, np.zeros(shape), np.full(shape, far), stops)

    def update(self, state: Outlines, batch: Batch) -> None:
        batch.kernels.add_outlines(batch, state)

    def combine(self, states: Sequence[Outlines]) -> Outlines:
        areas, sums, starts, stops = zip(*states)
        return Outlines(added(areas), added(sums), np.min(starts, axis=0), np.max(stops, axis=0))

    def nbytes(self, cells: int) -> int:
        return (8 + 24 * self.ndim) * cells


@dataclass(frozen=True)
class ObjectProperties(Statistic):
    """Each object's properties, named as scikit-image names them. Channels are on the first axis."""

    ndim: int
    intensity: DType | None

    label = "regionprops"

    def first(self) -> Reducers:
        if (dtype := self.intensity) is None:
            return (Outliner(self.ndim),)
        adder = Adder(np.dtype(float), skipna=False)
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
