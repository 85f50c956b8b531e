"""A reduction that runs inside the task that uses it, as a coarsening or one over ploidy can."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from operator import itemgetter

import numpy as np
from dask.base import tokenize

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.batches import Batch, BatchPlace, Targets
from dask_zarrops.kernels.blocks import SHORT_ROW, DType, HostArray, Shape
from dask_zarrops.kernels.strips import strips
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.boxes import slices_of
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sources import Node, Spans, digest
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.reducers.base import VALUES, Partial, Progress, Statistic
from dask_zarrops.reducers.groups.grouping import Grouping
from dask_zarrops.storage.grid import Region, shape_of

_STRIP_BYTES = 1 << 20
"""States of this size stay in the cache while they are started, updated and finished."""
_STRIP_VALUES = 1 << 19
"""For a variance, the generic kernels make 64-bit arrays of all the values behind a strip's cells.
A coarsening takes only sums and extremes, and is quicker in larger strips."""


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """A one-pass statistic of terms without labels or a selection, for cells that lie within a task."""

    terms: Terms[ArrayView]
    grouping: Grouping
    """Its kept axes, in rising order, are the node's."""
    statistic: Statistic
    partition: Partition
    cast_to: DType | None = None

    @property
    def name(self) -> str:
        return "coarsen" if self.grouping.windows else self.statistic.label

    @cached_property
    def token(self) -> str:
        views = self.terms.mapped(lambda view: view.token)
        return digest(views, self.grouping, tokenize(self.statistic), self.partition, self.cast_to)

    @cached_property
    def dtype(self) -> DType:
        shape = self.grouping.windows or (1,) * len(self.inputs[0].shape)
        samples = self.terms.mapped(lambda view: np.ones(shape, view.dtype))
        return self.cast_to or reduced(samples, self.grouping, self.statistic).dtype

    @property
    def inputs(self) -> tuple[ArrayView, ...]:
        return tuple(self.terms)

    @property
    def reduced_size(self) -> int:
        """The number of elements behind each of its own."""
        return prod(self.inputs[0].shape) // prod(self.shape)

    @property
    def rounds_otherwise(self) -> bool:
        return self.dtype.kind in "fc" and self.statistic.depends_on_order

    @cached_property
    def needs_one_order(self) -> bool:
        """Whether the order of adding would show in its values.

        A job may compute it more than once, as ``m == m.max()`` does, in other boxes and on another
        back end. Narrower floats are added in 64 bits, and short windows always in one order.
        """
        is_wide = self.dtype.char in "dgDG"
        is_short = max(self.grouping.windows or [SHORT_ROW]) < SHORT_ROW
        return is_wide and not is_short and self.statistic.depends_on_order

    def chunk_edges(self, axis: int) -> HostArray:
        if self.grouping.windows:
            return super().chunk_edges(axis)
        return self.inputs[0].chunk_edges(self.grouping.kept[axis])

    def spans_behind(self, spans: Sequence[Spans]) -> list[list[Spans]]:
        if windows := self.grouping.windows:
            spans = [
                along._replace(starts=n * along.starts, stops=n * along.stops)
                for along, n in zip(spans, windows)
            ]
        along, lines = dict(zip(self.grouping.kept, spans)), tuple(span.line for span in spans)
        behind = [
            along.get(axis) or Spans.whole((axis, lines), length)
            for axis, length in enumerate(self.inputs[0].shape)
        ]
        return [behind] * len(self.inputs)

    def evaluate(self, box: Region, values: Sequence[HostArray], backend: Backend) -> HostArray:
        blocks = iter(values)
        terms = self.terms.mapped(lambda _: next(blocks))
        result = reduced(terms, self.grouping, self.statistic, backend, self.needs_one_order)
        with np.errstate(all="ignore"):
            result = result.astype(self.dtype, copy=False)
        return result if result.shape == shape_of(box) else np.broadcast_to(result, shape_of(box))


def reduced(
    terms: Terms[HostArray],
    grouping: Grouping,
    statistic: Statistic,
    backend: Backend = Backend.GENERIC,
    in_one_order: bool = False,
) -> HostArray:
    """Return a one-pass statistic of some blocks of one shape, which have all of every cell.

    Along a kept axis where they only repeat, as absent chunks do, the result has length 1.
    With ``in_one_order``, NumPy adds up each cell's values as a row of their own.
    """
    kept = grouping.kept
    if windows := grouping.windows:
        terms = terms.mapped(lambda block: _in_windows(block, windows))
        # Windows make rows so short that array functions beat a loop over each.
        kept, backend = tuple(range(0, 2 * len(windows), 2)), Backend.GENERIC
    repeats = [a for a in kept if not any(block.strides[a] for block in terms)]
    first = tuple(slice(1 if a in repeats else None) for a in range(terms.columns[0].ndim))
    terms = terms.mapped(itemgetter(first))
    cells = _cells_of(terms.columns[0].shape, kept)
    parts: list[HostArray] = []
    cell_bytes = sum(reducer.nbytes(1) for reducer in statistic.first())
    most_cells = _STRIP_BYTES // max(4, cell_bytes)
    if not (backend.is_compiled or windows):
        most_cells = min(most_cells, _STRIP_VALUES * prod(cells) // terms.columns[0].size)
    for strip in strips(cells, cells, max(1, most_cells)):
        index = tuple(s if a in kept else slice(None) for a, s in enumerate(slices_of(strip)))
        part = terms.mapped(itemgetter(index))
        if in_one_order:
            parts += (
                _of_strip(rows, (0,), statistic, Backend.GENERIC) for rows in _rows(part, kept)
            )
        else:
            parts.append(_of_strip(part, kept, statistic, backend))
    flat = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return flat.reshape([cells[axis] for axis in kept])


def _in_windows(block: HostArray, windows: Shape) -> HostArray:
    """Split each axis into its windows and the places in those, without what is left over."""
    pairs = [(length // size, size) for length, size in zip(block.shape, windows)]
    whole_windows = block[tuple(slice(count * size) for count, size in pairs)]
    return whole_windows.reshape([length for pair in pairs for length in pair])


def _rows(terms: Terms[HostArray], kept: tuple[int, ...]) -> Iterator[Terms[HostArray]]:
    """Yield the values of a few cells at a time, each cell's as one row in memory."""
    terms = terms.mapped(lambda block: np.moveaxis(block, kept, range(len(kept))))
    shape = terms.columns[0].shape
    cells, length = shape[: len(kept)], prod(shape[len(kept) :])
    for strip in strips(cells, cells, max(1, _STRIP_BYTES // (8 * length))):
        part = terms.mapped(itemgetter(slices_of(strip)))
        yield part.mapped(lambda block: np.ascontiguousarray(block).reshape(-1, length))


def _cells_of(shape: Shape, kept: tuple[int, ...]) -> Shape:
    return tuple(length if axis in kept else 1 for axis, length in enumerate(shape))


def _of_strip(
    terms: Terms[HostArray], kept: tuple[int, ...], statistic: Statistic, backend: Backend
) -> HostArray:
    shape = terms.columns[0].shape
    cells, origin = _cells_of(shape, kept), (0,) * len(shape)
    batch = Batch(
        terms.columns,
        shape,
        Targets(cells, origin, cells),
        where=terms.where,
        weights=terms.weights,
        backend=backend,
        place=BatchPlace(origin, origin, shape, kept),
    )
    states = {}
    with np.errstate(all="ignore"):
        for reducer in statistic.first():
            state = reducer.start(prod(cells))
            reducer.update(state, batch)
            states[type(reducer)] = reducer.compact(state)
        progress = Progress(prod(cells), (Partial(batch.size, states),), (), backend)
        return statistic.result(progress).fields[VALUES]
