"""A statistic of each small window of a view."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sources import Node, Spans, digest
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.reducers.coarsening import WindowStatistic
from dask_zarrops.storage.grid import Region, shape_of


@dataclass(frozen=True, eq=False)
class Coarsened(Node):
    view: ArrayView
    factors: Shape
    statistic: WindowStatistic
    partition: Partition

    name = "coarsen"

    @cached_property
    def token(self) -> str:
        return digest(self.view.token, self.factors, self.statistic, self.partition)

    @property
    def dtype(self) -> DType:
        return self.statistic.dtype_for(self.view.dtype)

    @property
    def inputs(self) -> tuple[ArrayView, ...]:
        return (self.view,)

    def spans_behind(self, spans: Sequence[Spans]) -> list[list[Spans]]:
        pairs = zip(spans, self.factors)
        return [[Spans(own.line, own.starts * factor, own.stops * factor) for own, factor in pairs]]

    def evaluate(self, box: Region, values: Sequence[HostArray], compiled: bool) -> HostArray:
        (block,) = values
        if any(block.strides):
            return self.statistic.coarsened(block, self.factors)
        # Nothing is stored, so one window stands for all.
        one = self.statistic.coarsened(block[tuple(map(slice, self.factors))], self.factors)
        return np.broadcast_to(one, shape_of(box))
