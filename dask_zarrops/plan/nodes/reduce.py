"""A reduction that runs inside the task that uses it, as one over ploidy or longitude can."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
from dask.base import tokenize

from dask_zarrops.kernels.batches import Batch, BatchPlace, Targets
from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.boxes import slices_of, strips
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sources import Node, Spans, digest
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.reducers.base import VALUES, Partial, Progress, Statistic
from dask_zarrops.storage.grid import Region, shape_of

_STRIP_CELLS = 1 << 18
"""The states of this many cells stay in the cache while they are started, updated and finished."""


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """The statistic takes one pass, and the terms have no labels and no selection."""

    terms: Terms[ArrayView]
    kept: tuple[int, ...]
    """In rising order. They are the node's axes."""
    statistic: Statistic
    partition: Partition
    cast_to: DType | None = None

    @property
    def name(self) -> str:
        return self.statistic.label

    @cached_property
    def token(self) -> str:
        views = self.terms.mapped(lambda view: view.token)
        return digest(views, self.kept, tokenize(self.statistic), self.partition, self.cast_to)

    @cached_property
    def dtype(self) -> DType:
        samples = [np.ones((1,) * len(view.shape), view.dtype) for view in self.inputs]
        return self._reduced(samples, compiled=False).dtype

    @property
    def inputs(self) -> tuple[ArrayView, ...]:
        return tuple(self.terms)

    @property
    def reduced_size(self) -> int:
        """The number of elements behind each of its own."""
        return prod(self.inputs[0].shape) // prod(self.shape)

    def spans_behind(self, spans: Sequence[Spans]) -> list[list[Spans]]:
        along, lines = dict(zip(self.kept, spans)), tuple(own.line for own in spans)
        behind = [
            along.get(axis) or Spans.whole((axis, lines), length)
            for axis, length in enumerate(self.inputs[0].shape)
        ]
        return [behind] * len(self.inputs)

    def evaluate(self, box: Region, values: Sequence[HostArray], compiled: bool) -> HostArray:
        cells = self._cells_of(values[0].shape)
        out = np.empty(cells, self.dtype)
        for strip in strips(values[0].shape, cells, _STRIP_CELLS):
            index = tuple(
                s if a in self.kept else slice(None) for a, s in enumerate(slices_of(strip))
            )
            out[index] = self._reduced([block[index] for block in values], compiled)
        return out.reshape(shape_of(box))

    def _cells_of(self, shape: Shape) -> Shape:
        return tuple(length if axis in self.kept else 1 for axis, length in enumerate(shape))

    def _reduced(self, values: Sequence[HostArray], compiled: bool) -> HostArray:
        blocks = iter(values)
        terms = self.terms.mapped(lambda _: next(blocks))
        shape = values[0].shape
        cells, origin = self._cells_of(shape), (0,) * len(shape)
        batch = Batch(
            terms.columns,
            shape,
            Targets(cells, origin, cells),
            where=terms.where,
            weights=terms.weights,
            compiled=compiled,
            place=BatchPlace(origin, origin, shape, self.kept),
        )
        states = {}
        with np.errstate(all="ignore"):
            for reducer in self.statistic.first():
                state = reducer.start(prod(cells))
                reducer.update(state, batch)
                states[type(reducer)] = reducer.compact(state)
            progress = Progress(prod(cells), (Partial(batch.size, states),), (), compiled)
            result = self.statistic.result(progress).fields[VALUES]
            return result.astype(self.cast_to or result.dtype, copy=False).reshape(cells)
