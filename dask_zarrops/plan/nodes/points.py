"""Pointwise selection, as by ``vindex`` or xarray's ``sel`` with a list of stations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.positions import Picks, Positions
from dask_zarrops.plan.sources import Node, Spans, digest
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.grid import Region


@dataclass(frozen=True, eq=False)
class Points(Node):
    """A view's values at some points, which go along the first axis. The other axes stay whole."""

    view: ArrayView
    coordinates: dict[int, HostArray]
    """The position of each point, along the axes that are indexed, in rising order of axis."""
    partition: Partition

    name = "pointwise indexing"

    @cached_property
    def token(self) -> str:
        picks = {axis: Picks(indices) for axis, indices in self.coordinates.items()}
        return digest(self.view.token, picks, self.partition)

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    @property
    def inputs(self) -> tuple[ArrayView, ...]:
        return (self.view,)

    def chunk_edges(self, axis: int) -> HostArray:
        others = [other for other in range(len(self.view.shape)) if other not in self.coordinates]
        return self.view.chunk_edges(others[axis - 1]) if axis else super().chunk_edges(axis)

    def breaks_in(self, axis: int, positions: Positions) -> HostArray:
        """Return every edge along the points, since chunks may lie between those of two boxes."""
        return super().breaks_in(axis, positions) if axis else self.partition.edges[0]

    def spans_behind(self, spans: Sequence[Spans]) -> list[list[Spans]]:
        points, others = spans[0], iter(spans[1:])

        def around(indices: HostArray) -> Spans:
            runs = [indices[start:stop] for start, stop in zip(points.starts, points.stops)]
            starts, lasts = np.array([(run.min(), run.max()) for run in runs]).T
            return Spans(points.line, starts, lasts + 1)

        along = (self.coordinates.get(axis) for axis in range(len(self.view.shape)))
        return [[next(others) if indices is None else around(indices) for indices in along]]

    def evaluate(self, box: Region, values: Sequence[HostArray], backend: Backend) -> HostArray:
        points = [indices[box[0].start : box[0].stop] for indices in self.coordinates.values()]
        block = np.moveaxis(values[0], list(self.coordinates), range(len(points)))
        return block[tuple(indices - indices.min() for indices in points)]
