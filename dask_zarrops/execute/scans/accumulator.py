"""The running state of one scan task: from blocks of its inputs to batches for its reducers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from math import prod
from time import perf_counter
from typing import cast

import numpy as np

from dask_zarrops.execute.lookups import Lookups
from dask_zarrops.execute.reading import Values, strip_size, varying_shape
from dask_zarrops.execute.scans.cells import Cells
from dask_zarrops.execute.scans.elements import Elements
from dask_zarrops.execute.scans.tables import ValueTables
from dask_zarrops.kernels.batches import Batch, BatchPlace, Targets
from dask_zarrops.kernels.blocks import (
    Block,
    DType,
    HostArray,
    Shape,
    accumulator_for,
    cut,
    is_narrow,
)
from dask_zarrops.kernels.cuda.placement import Placement
from dask_zarrops.kernels.protocol import LanedCounts
from dask_zarrops.kernels.strips import deep_strips, strips
from dask_zarrops.metrics import Meter
from dask_zarrops.plan.aggregations import PlanSegment
from dask_zarrops.plan.boxes import placed
from dask_zarrops.plan.expressions import Input, call_count, inputs_of, use_counts
from dask_zarrops.planner.costs.footprint import MAX_TABLES, batch_values, strip_scale
from dask_zarrops.planner.requests import Scan
from dask_zarrops.reducers.base import Partial, Reducers
from dask_zarrops.storage import grid
from dask_zarrops.storage.grid import Region

_VECTORISED_PER_OPERATION = 2


class Accumulator:
    """Evaluates each block's expressions, and feeds the reducers of every request.

    Where a segment has only one input, of 8 or 16 bits, its values may be only counted as they arrive.
    Expressions and reducers then run once, on the table.
    """

    def __init__(
        self,
        scan: Scan,
        box: Region,
        groups: range | None,
        reducers: Mapping[int, Reducers],
        meter: Meter,
        placement: Placement,
    ) -> None:
        self._backend, self._meter, self.placement = scan.backend, meter, placement
        self.cells = [
            Cells(number, scan.plan.aggregations[number], box, groups, of_request, scan.backend)
            for number, of_request in reducers.items()
            if of_request
        ]
        self._segment: PlanSegment | None = None
        self._inputs: list[Input] = []
        self._only_input = ""
        self._uses: dict[str, int] = {}
        self.needs_places = any(cells.needs_places for cells in self.cells)
        self.needs_axes = self.needs_places or any(cells.kept for cells in self.cells)
        self._tabulated: list[tuple[ValueTables, list[Cells]]] = []
        """Tables of the only input, each with the aggregations that share it by keeping the same axes."""
        self._direct: list[Cells] = []
        """The aggregations that take every batch as it comes."""
        self._views, self.lookups = scan.plan.views, Lookups(scan.backend)
        self._strip_values = self._batch_values = batch_values(scan.settings, scan.backend)
        self.strip_scale = strip_scale(scan.settings)

    def begin(self, segment: PlanSegment) -> list[Input]:
        """Start on another segment, and say which inputs are needed."""
        if segment is self._segment:
            return self._inputs
        self._flush()
        everything = self.cells
        for cells in everything:
            cells.terms = segment.terms[cells.number]
        inputs = inputs_of(term for cells in everything for term in cells.terms)
        self._segment, self._inputs = segment, inputs
        self._only_input = inputs[0].token if len(inputs) == 1 else ""
        self._strip_values = self._batch_values
        if _calls_in(everything):
            cached = strip_size([*self._views, *inputs], self.strip_scale)
            self._strip_values = min(cached, self._batch_values)
        self._tabulated, self._direct = [], []
        for kept in dict.fromkeys(cells.kept for cells in everything):
            sharing = [cells for cells in everything if cells.kept == kept]
            if self._only_input and is_narrow(inputs[0].dtype) and _is_worth_a_table(sharing):
                class_ends = _class_ends(sharing) if self._backend.is_compiled else None
                tables = ValueTables(prod(sharing[0].tile), self._backend, class_ends)
                self._tabulated.append((tables, sharing))
            else:
                self._direct += sharing
        for cells in everything:
            cells.terms = cells.terms.mapped(self.lookups.rewritten)
        self._uses = use_counts([term for cells in everything for term in cells.terms])
        return inputs

    def move_to(self, box: Region) -> None:
        """Go on with another of the task's boxes, which has the same cells."""
        for cells in self.cells:
            cells.box = box

    def add(
        self,
        box: Region,
        values: Values,
        unmasked: Block | None = None,
        host_labels: HostArray | None = None,
    ) -> None:
        """Reduce the values in a box. The caller may overwrite blocks on the host afterwards.

        ``host_labels`` stand in for the labels among the values. They may be masked, or strings,
        so they stay on the host.
        """
        started = perf_counter()
        if not box:
            box, values = (range(1),), {token: block.reshape(1) for token, block in values.items()}
            unmasked = None if unmasked is None else unmasked.reshape(1)
        self._add(box, values, unmasked, host_labels)
        self._meter["kernel"] += perf_counter() - started

    @property
    def has_steps(self) -> bool:
        """Whether any expression of this segment is more than an input."""
        return bool(self._uses)

    @property
    def fits_a_program(self) -> bool:
        """Whether a compiled program could take the place of ``add`` in this segment, by its reducers."""
        is_on_host = self._backend.is_compiled and not self.placement.uploads
        return is_on_host and not self._tabulated and all(c.fits_a_program for c in self.cells)

    def table_for(self, dtype: DType) -> LanedCounts | None:
        """The table that the compiled read loop may count into, if counting is all there is to do."""
        if self._direct or self.placement.uploads or not self._backend.is_compiled:
            return None
        ((tables, _),) = self._tabulated
        return cast(LanedCounts, tables.counter(0, dtype).table_for(np.empty(0, dtype)))

    def partials(self) -> dict[int, Partial]:
        self._flush()
        started = perf_counter()
        self._backend.settle()
        partials = {cells.number: cells.partial() for cells in self.cells}
        self._meter["kernel"] += perf_counter() - started
        return partials

    @property
    def inputs_besides_labels(self) -> list[Input]:
        terms = (replace(cells.terms, by=None) for cells in self.cells)
        return inputs_of(term for of_cells in terms for term in of_cells)

    def _add(
        self, box: Region, values: Values, unmasked: Block | None, host_labels: HostArray | None
    ) -> None:
        shape, direct = grid.shape_of(box), self._direct
        for tables, sharing in self._tabulated:
            batch = Batch(
                (values[self._only_input],), shape, sharing[0].targets(box), backend=self._backend
            )
            if unmasked is None and tables.accepts(batch):
                self.placement.send(batch, tables.add)
            else:
                direct = direct + sharing
        if not direct:
            return
        for strip in self._strips(shape, values):
            elements = Elements(
                partial(_cut, values, strip), grid.shape_of(strip), None, self._backend, self._uses
            )
            strip_box = placed(strip, box)
            valid, labels = (None if a is None else cut(a, strip) for a in (unmasked, host_labels))
            for cells in direct:
                self._feed(
                    cells, elements, cells.targets(strip_box), valid, cells.place(strip_box), labels
                )
            elements.forget()

    def _strips(self, shape: Shape, values: Values) -> Iterator[Region]:
        varying = varying_shape(values, len(shape))
        if size := self.placement.batch_size(values.values()):
            return strips(shape, shape, size)
        if prod(varying) <= self._strip_values:
            return iter([grid.whole(shape)])
        # A strip that is deep along the leading reduced axes seldom touches each cell's state.
        leading = min((min(cells.kept, default=0) for cells in self.cells), default=0)
        return deep_strips(shape, varying, self._strip_values, leading)

    def _feed(
        self,
        cells: Cells,
        elements: Elements,
        targets: Targets,
        where: Block | None = None,
        place: BatchPlace | None = None,
        labels: Block | None = None,
    ) -> None:
        terms = cells.terms
        for condition in terms.selection:
            elements, targets = elements.selected(condition), Targets.one(0, 1)
            if not prod(elements.shape):
                return
        cells.seen += elements.count
        if terms.where is not None:
            passes = elements.array(terms.where)
            where = passes if where is None else where & passes
        if isinstance(where, np.ndarray):
            if where.all():
                where = None
            elif where.size == 1 and cells.takes_tables:
                # Nothing passes. Reducers that keep places or find labels must still see the batch.
                return
        weights = None if terms.weights is None else elements.array(terms.weights)
        columns = tuple(map(elements.array, terms.columns))
        if labels is None and terms.by is not None:
            labels = elements.array(terms.by)
        batch = Batch(
            columns,
            elements.shape,
            targets,
            where,
            weights,
            self._backend,
            labels,
            place=place,
            task_labels=self.placement.task_labels,
        )
        if elements.repeats is not None:
            cells.update(_weighed(batch, elements.repeats))
            return
        is_broadcast = batch.values.shape != batch.shape
        if cells.takes_weights and is_broadcast and isinstance(batch.values, np.ndarray):
            batch = _collapsed(batch)
        self.placement.send(batch, cells.add)

    def _flush(self) -> None:
        started = perf_counter()
        for tables, sharing in self._tabulated:
            for batch in tables.drained():
                read = partial(_cut, {self._only_input: batch.values}, grid.whole(batch.shape))
                elements = Elements(read, batch.shape, batch.weights, self._backend, self._uses)
                for cells in sharing:
                    self._feed(cells, elements, batch.targets)
                elements.forget()
        self._meter["kernel"] += perf_counter() - started


def _cut(values: Values, box: Region, operand: Input) -> Block:
    return cut(values[operand.token], box)


def _calls_in(everything: Sequence[Cells]) -> int:
    return call_count(term for cells in everything for term in cells.terms)


def _is_worth_a_table(sharing: Sequence[Cells]) -> bool:
    """Whether to count the only input's values first, which costs about three cheap operations."""
    is_costly = any(cells.prefers_tables or cells.is_wide for cells in sharing)
    operations = _calls_in(sharing) + sum(not cells.is_vectorised for cells in sharing)
    operations += sum(cells.is_vectorised for cells in sharing) // _VECTORISED_PER_OPERATION
    is_possible = prod(sharing[0].tile) <= MAX_TABLES and all(c.takes_tables for c in sharing)
    return is_possible and (is_costly or operations > 3)


def _class_ends(everything: Sequence[Cells]) -> HostArray | None:
    """Which values of the only input no reducer tells apart, if they all take it as it is."""
    if not all(
        isinstance(term, Input) and len([*c.terms]) == 1 for c in everything for term in c.terms
    ):
        return None
    each = [reducer.class_ends for cells in everything for reducer in cells.reducers]
    known = [ends for ends in each if ends is not None]
    if not known or len(known) < len(each):
        return None
    return reduce(np.minimum, known)  # A joint class ends wherever any reducer's does.


def _collapsed(batch: Batch) -> Batch:
    """Return a batch with one value and a count along each reduced axis where nothing varies."""
    shapes = zip(batch.targets.shape, *(array.shape for array in batch.arrays))
    shape = tuple(map(max, shapes))
    if shape == batch.shape:
        return batch
    count = np.full((1,) * len(shape), batch.size // prod(shape))
    return _weighed(replace(batch, shape=shape), count)


def _weighed(batch: Batch, repeats: HostArray) -> Batch:
    """Return a batch in which each value counts ``repeats`` times as much."""
    if batch.weights is not None:
        dtype = accumulator_for(batch.weights.dtype)
        counts = repeats.astype(dtype)
        repeats = batch.weights.astype(dtype) * (counts.flat[0] if counts.size == 1 else counts)
    return replace(batch, weights=repeats)
