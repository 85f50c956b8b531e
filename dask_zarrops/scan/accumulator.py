"""The running state of one scan task: from blocks of its inputs to batches for its reducers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from time import perf_counter
from typing import cast

import numpy as np

from dask_zarrops.kernels.backends import LanedCounts, kernels_for
from dask_zarrops.kernels.batches import Batch, BatchPlace, Targets, TaskLabels
from dask_zarrops.kernels.blocks import (
    Block,
    DType,
    HostArray,
    Shape,
    accumulator_for,
    flattened,
    is_narrow,
    on_device,
)
from dask_zarrops.kernels.placement import Placement
from dask_zarrops.kernels.residency import beside, copy_back
from dask_zarrops.metrics import Meter
from dask_zarrops.plan.aggregations import Aggregation, PlanSegment, Terms
from dask_zarrops.plan.boxes import cut, placed, strips
from dask_zarrops.plan.expressions import Evaluator, Expr, Input, call_count, inputs_of
from dask_zarrops.reducers.base import Partial, Reducers
from dask_zarrops.reducers.groups.slots import in_groups
from dask_zarrops.scan.reading import Values, strip_size, varying_shape
from dask_zarrops.scan.requests import Scan
from dask_zarrops.scan.tables import ValueTables
from dask_zarrops.storage import grid
from dask_zarrops.storage.grid import Region

PLAIN_VALUES = 1 << 21
"""Without expressions there is little to keep in the cache, so a batch may be this large."""

_GROUPED_DEVICE_VALUES = 1 << 24
"""A batch by group makes several 64-bit arrays of its size, so on a device it has at most this many."""

_MIN_RUN = 8192
_VECTORISED_PER_OPERATION = 2


class _Cells:
    """One aggregation's states for the cells in a task's box."""

    def __init__(
        self,
        aggregation: Aggregation,
        box: Region,
        groups: range | None,
        reducers: Reducers,
        compiled: bool,
    ) -> None:
        self.kept, self.box, self.reducers = frozenset(aggregation.kept), box, reducers
        self.is_wide = not is_narrow(aggregation.terms.columns[0].dtype)
        self.tile = tuple(len(span) if axis in self.kept else 1 for axis, span in enumerate(box))
        self.takes_weights = all(reducer.takes_weights for reducer in reducers)
        self.needs_places = any(reducer.needs_places for reducer in reducers)
        self.is_vectorised = all(reducer.is_vectorised for reducer in reducers)
        self.takes_tables = self.takes_weights and aggregation.terms.by is None
        self.prefers_tables = self.takes_tables and any(r.prefers_tables for r in reducers)
        self.terms: Terms[Expr] = Terms(())
        """In the segment that is being read."""
        self.seen = 0
        self._groups = None if self.needs_places else groups
        cells = prod(self.tile) * (1 if groups is None else len(groups))
        self._states = [reducer.start(cells) for reducer in reducers]
        self._tables = ValueTables(prod(self.tile), compiled)

    def targets(self, box: Region) -> Targets:
        if not self.kept:
            ones = (1,) * len(box)
            return Targets(ones, (0,) * len(box), ones)
        corner = [s.start - o.start if n > 1 else 0 for s, o, n in zip(box, self.box, self.tile)]
        shape = [len(span) if n > 1 else 1 for span, n in zip(box, self.tile)]
        return Targets(self.tile, tuple(corner), tuple(shape))

    def add(self, batch: Batch) -> None:
        if self.prefers_tables and self._tables.accepts(batch):
            self._tables.add(batch)
        elif own := batch if self._groups is None else in_groups(batch, self._slots_of):
            self.update(own)

    def place(self, box: Region) -> BatchPlace | None:
        if not self.needs_places:
            return None
        corner, origin = (tuple(span.start for span in own) for own in (box, self.box))
        return BatchPlace(corner, origin, grid.shape_of(self.box), tuple(sorted(self.kept)))

    def _slots_of(self, codes: HostArray, compiled: bool) -> HostArray:
        assert self._groups is not None
        first, stop = self._groups.start, self._groups.stop
        return np.where((codes >= first) & (codes < stop), codes.astype(np.intp) - first, -1)

    def update(self, batch: Batch) -> None:
        for reducer, state in zip(self.reducers, self._states):
            reducer.update(state, batch)

    def partial(self) -> Partial:
        for batch in self._tables.drained():
            self.update(batch)
        pairs = zip(self.reducers, self._states)
        return Partial(self.seen, {type(r): r.compact(state) for r, state in pairs})


class _Elements:
    """Some elements of the inputs, and what has been computed from them.

    If they come from a table, ``repeats`` has how often each occurred.
    """

    def __init__(
        self,
        read: Callable[[Input], Block],
        shape: Shape,
        repeats: HostArray | None,
        compiled: bool,
    ) -> None:
        self.shape, self.repeats, self._compiled = shape, repeats, compiled
        self.array = Evaluator(read, len(shape)).array
        self._selected: dict[str, _Elements] = {}

    @property
    def count(self) -> int:
        return prod(self.shape) if self.repeats is None else int(self.repeats.sum())

    def selected(self, condition: Expr) -> "_Elements":
        """Those that pass, as one row."""
        if condition.token not in self._selected:
            keep = self.array(condition)
            if keep.size == 1:
                count = prod(self.shape) * bool(keep)
            else:
                count = int(np.count_nonzero(keep := self._flat(keep)))

            def compressed(block: Block) -> Block:
                if block.size == 1:
                    return block.reshape(1, 1)
                flat = self._flat(block)
                if keep.size == 1:
                    return flat[None, :count]
                return kernels_for(flat, self._compiled).compress(flat, keep)[None]

            array, repeats = self.array, None if self.repeats is None else compressed(self.repeats)
            self._selected[condition.token] = _Elements(
                lambda given: compressed(array(given)), (1, count), repeats, self._compiled
            )
        return self._selected[condition.token]

    def forget(self) -> None:
        """Break the cycle through ``selected``, so that the arrays are freed at once."""
        while self._selected:
            self._selected.popitem()[1].forget()

    def _flat(self, block: Block) -> Block:
        return flattened(block if block.shape == self.shape else np.broadcast_to(block, self.shape))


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
        task_labels: TaskLabels | None = None,
    ) -> None:
        self._compiled, self._meter, self._task_labels = scan.compiled, meter, task_labels
        self._placement = Placement(scan.settings.device)
        self._cells = {
            number: _Cells(scan.plan.aggregations[number], box, groups, own, scan.compiled)
            for number, own in reducers.items()
            if own
        }
        self._segment: PlanSegment | None = None
        self._inputs: list[Input] = []
        self._only_input = ""
        self.needs_places = any(cells.needs_places for cells in self._cells.values())
        self.needs_axes = self.needs_places or any(cells.kept for cells in self._cells.values())
        self._tabulated: list[tuple[ValueTables, list[_Cells]]] = []
        """Tables of the only input, each with the aggregations that share it by keeping the same axes."""
        self._direct: list[_Cells] = []
        """The aggregations that take every batch as it comes."""
        self._views = [view for aggregation in scan.plan.aggregations for view in aggregation.terms]
        self._strip_values = PLAIN_VALUES

    def begin(self, segment: PlanSegment) -> list[Input]:
        """Start on another segment, and say which inputs are needed."""
        if segment is self._segment:
            return self._inputs
        self._flush()
        everything = list(self._cells.values())
        for number, cells in self._cells.items():
            cells.terms = segment.terms[number]
        inputs = inputs_of(term for cells in everything for term in cells.terms)
        self._segment, self._inputs = segment, inputs
        self._only_input = inputs[0].token if len(inputs) == 1 else ""
        self._strip_values = (
            strip_size([*self._views, *inputs]) if _calls_in(everything) else PLAIN_VALUES
        )
        self._tabulated, self._direct = [], []
        for kept in dict.fromkeys(cells.kept for cells in everything):
            sharing = [cells for cells in everything if cells.kept == kept]
            if self._only_input and is_narrow(inputs[0].dtype) and _is_worth_a_table(sharing):
                classes = _value_classes(sharing) if self._compiled else None
                tables = ValueTables(prod(sharing[0].tile), self._compiled, classes)
                self._tabulated.append((tables, sharing))
            else:
                self._direct += sharing
        return inputs

    def move_to(self, box: Region) -> None:
        """Go on with another of the task's boxes, which has the same cells."""
        for cells in self._cells.values():
            cells.box = box

    def add(
        self,
        box: Region,
        values: Values,
        unmasked: Block | None = None,
        host_labels: HostArray | None = None,
    ) -> None:
        """The caller may overwrite blocks on the host afterwards.

        ``host_labels`` stand in for the labels among the values. They may be masked, or strings,
        so they are never sent to a device.
        """
        started = perf_counter()
        if has_device_blocks := any(map(on_device, values.values())):
            values, unmasked = self._together(values, unmasked, host_labels is not None)
        if not box:
            box, values = (range(1),), {token: block.reshape(1) for token, block in values.items()}
            unmasked = None if unmasked is None else unmasked.reshape(1)
        if has_device_blocks:
            with beside(*values.values()):
                self._add(box, values, unmasked, host_labels)
        else:
            self._add(box, values, unmasked, host_labels)
        self._meter["kernel"] += perf_counter() - started

    def table_for(self, dtype: DType) -> LanedCounts | None:
        """The table that the compiled read loop may count into, if counting is all there is to do."""
        if self._direct or self._placement.uploads or not self._compiled:
            return None
        ((tables, _),) = self._tabulated
        return cast(LanedCounts, tables.counter(0, dtype).table_for(np.empty(0, dtype)))

    def add_pack(self, box: Region, values: Values) -> None:
        """Flat values of the only input. Making a batch would add a tenth to a histogram's time."""
        (pack,) = values.values()
        stands_for_absent = pack.size != len(box[0])
        if self._direct or self._placement.uploads or stands_for_absent:
            return self.add(box, values)
        started, ((tables, _),) = perf_counter(), self._tabulated
        tables.counter(0, pack.dtype).add(flattened(pack))
        self._meter["kernel"] += perf_counter() - started

    def partials(self) -> dict[int, Partial]:
        self._flush()
        started = perf_counter()
        copy_back()
        found = {number: cells.partial() for number, cells in self._cells.items()}
        self._meter["kernel"] += perf_counter() - started
        return found

    def _together(
        self, values: Values, unmasked: Block | None, leaves_labels: bool
    ) -> tuple[Values, Block | None]:
        each = (cells.terms for cells in self._cells.values())
        terms = (t for own in each for t in (replace(own, by=None) if leaves_labels else own))
        tokens = [given.token for given in inputs_of(terms)]
        blocks = [values[token] for token in tokens] + ([] if unmasked is None else [unmasked])
        moved = self._placement.together(blocks)
        return dict(zip(tokens, moved)), None if unmasked is None else moved[-1]

    def _add(
        self, box: Region, values: Values, unmasked: Block | None, host_labels: HostArray | None
    ) -> None:
        shape, direct = grid.shape_of(box), self._direct
        for tables, sharing in self._tabulated:
            batch = Batch(
                (values[self._only_input],), shape, sharing[0].targets(box), compiled=self._compiled
            )
            if unmasked is None and tables.accepts(batch):
                self._placement.send(batch, tables.add)
            else:
                direct = direct + sharing
        for strip in self._strips(shape, values) if direct else ():
            elements = _Elements(
                partial(_cut, values, strip), grid.shape_of(strip), None, self._compiled
            )
            own = placed(strip, box)
            valid, labels = (None if a is None else cut(a, strip) for a in (unmasked, host_labels))
            for cells in direct:
                self._feed(cells, elements, cells.targets(own), valid, cells.place(own), labels)
            elements.forget()

    def _strips(self, shape: Shape, values: Values) -> Iterator[Region]:
        varying = varying_shape(values, len(shape))
        if any(map(on_device, values.values())):
            return strips(
                shape, shape, _GROUPED_DEVICE_VALUES if self._task_labels else prod(shape)
            )
        if prod(varying) <= self._strip_values:
            return iter([grid.whole(shape)])
        # A strip that is whole along the leading reduced axes touches each cell's state only once.
        leading = min((min(cells.kept, default=0) for cells in self._cells.values()), default=0)
        run = min(
            prod(varying[leading:]), max(_MIN_RUN, self._strip_values // prod(varying[:leading]))
        )
        outer = [*strips(shape[:leading], varying[:leading], max(1, self._strip_values // run))]
        return (a + b for b in strips(shape[leading:], varying[leading:], run) for a in outer)

    def _feed(
        self,
        cells: _Cells,
        elements: _Elements,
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
            own = elements.array(terms.where)
            where = own if where is None else where & own
        if where is not None and where.size == 1 and not on_device(where):
            if where:
                where = None
            elif cells.takes_tables:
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
            self._compiled,
            labels,
            place=place,
            task_labels=self._task_labels,
        )
        if elements.repeats is not None:
            cells.update(_weighed(batch, elements.repeats))
            return
        if (
            cells.takes_weights
            and batch.values.shape != batch.shape
            and not on_device(batch.values)
        ):
            batch = _collapsed(batch)
        self._placement.send(batch, cells.add)

    def _flush(self) -> None:
        started = perf_counter()
        for tables, sharing in self._tabulated:
            for batch in tables.drained():
                read = partial(_cut, {self._only_input: batch.values}, grid.whole(batch.shape))
                elements = _Elements(read, batch.shape, batch.weights, self._compiled)
                for cells in sharing:
                    self._feed(cells, elements, batch.targets)
                elements.forget()
        self._meter["kernel"] += perf_counter() - started


def _cut(values: Values, box: Region, given: Input) -> Block:
    return cut(values[given.token], box)


def _calls_in(everything: Sequence[_Cells]) -> int:
    return call_count(term for cells in everything for term in cells.terms)


def _is_worth_a_table(sharing: Sequence[_Cells]) -> bool:
    """Counting takes about as long as three cheap operations on narrow values."""
    is_costly = any(cells.prefers_tables or cells.is_wide for cells in sharing)
    operations = _calls_in(sharing) + sum(not cells.is_vectorised for cells in sharing)
    operations += sum(cells.is_vectorised for cells in sharing) // _VECTORISED_PER_OPERATION
    return all(cells.takes_tables for cells in sharing) and (is_costly or operations > 3)


def _value_classes(everything: Sequence[_Cells]) -> HostArray | None:
    """Which values of the only input no reducer tells apart, if they all take it as it is."""
    if not all(
        isinstance(term, Input) and len([*c.terms]) == 1 for c in everything for term in c.terms
    ):
        return None
    each = [reducer.value_classes for cells in everything for reducer in cells.reducers]
    known = [numbers for numbers in each if numbers is not None]
    if not known or len(known) < len(each):
        return None
    if len(known) == 1:
        return known[0]
    changes = np.diff(known, prepend=0).any(axis=0)
    return changes.cumsum().astype(np.uint16)


def _collapsed(batch: Batch) -> Batch:
    """Along a reduced axis where nothing varies, one value with a count stands for all."""
    shapes = zip(batch.targets.shape, *(array.shape for array in batch.arrays))
    shape = tuple(map(max, shapes))
    if shape == batch.shape:
        return batch
    count = np.full((1,) * len(shape), batch.size // prod(shape))
    return _weighed(replace(batch, shape=shape), count)


def _weighed(batch: Batch, repeats: HostArray) -> Batch:
    if batch.weights is not None:
        dtype = accumulator_for(batch.weights.dtype)
        own = repeats.astype(dtype)
        repeats = batch.weights.astype(dtype) * (own.flat[0] if own.size == 1 else own)
    return replace(batch, weights=repeats)
