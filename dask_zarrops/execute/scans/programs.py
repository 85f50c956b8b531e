"""Reducing a task's box by compiled programs, so that Python makes one call for each window.

See ``kernels.cpu.programs``. Importing this module loads Numba.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from time import perf_counter
from typing import NamedTuple

import numpy as np

from dask_zarrops.execute.reading import Reader, Values
from dask_zarrops.execute.scans.accumulator import Accumulator
from dask_zarrops.execute.scans.cells import Cells
from dask_zarrops.execute.scans.feeding import blocks_in, is_small_operand
from dask_zarrops.kernels.batches import Batch, Targets
from dask_zarrops.kernels.blocks import HostArray, unrepeated
from dask_zarrops.kernels.cpu.programs.loops import NOWHERE
from dask_zarrops.kernels.cpu.programs.program import Offsets, Program
from dask_zarrops.kernels.cpu.programs.recorder import Recorder
from dask_zarrops.kernels.cpu.programs.registers import Lines, Register
from dask_zarrops.plan.aggregations import PlanSegment, Terms
from dask_zarrops.plan.boxes import intersection, placed, relative
from dask_zarrops.plan.expressions import Evaluator, Input
from dask_zarrops.plan.nodes.carried import Carried
from dask_zarrops.plan.positions import Picks, Positions, positions_of
from dask_zarrops.plan.sources import Codes, Computed
from dask_zarrops.planner.axes import windows_of
from dask_zarrops.planner.requests import Scan
from dask_zarrops.planner.windows import Windows
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region, shape_of
from dask_zarrops.storage.loops.packs import consumed

logger = logging.getLogger("dask_zarrops")
_TASK_OVER_HELD = 8
"""``task-memory`` is at least this many times an operand that is held whole, or a carried state."""


class Job(NamedTuple):
    """A task's box within one segment of its plan."""

    scan: Scan
    segment: PlanSegment
    box: Region
    """Counted from the segment's corner, as its inputs are."""
    reader: Reader
    accumulator: Accumulator


def add_by_programs(job: Job) -> bool:
    """Reduce the box and return True; or return False, having done nothing, if programs cannot."""
    try:
        stretches = list(_stretches_of(job))
    except Exception:  # NumPy's own functions then do the steps, and raise any error that is real.
        logger.debug("a step does not fit a program", exc_info=True)
        return False
    if not max(stretches, key=lambda stretch: prod(shape_of(stretch.box))).has_long_rows:
        return False
    for stretch in stretches:
        stretch.run()
    return True


class _Stream(NamedTuple):
    """What a stretch reads, a window at a time."""

    box: Region
    """Counted as its inputs are."""
    windows: Windows
    is_in_order: bool = False


class _Stretch:
    """One program, and the box of the segment that it goes through.

    That is the job's, unless a state is carried: then it may begin earlier, and be only a part.
    """

    def __init__(self, job: Job, box: Region, stream: _Stream) -> None:
        self._job, self.box, self._stream = job, box, stream
        self._reduced = intersection(box, job.box)
        self._reduced_in_plan = placed(self._reduced, job.segment.box)
        self.program = Program(len(box))
        self._streamed: list[Input] = []

    def streamed(self, operand: Input) -> Register:
        """Return a register for an input that is read a window at a time."""
        self._streamed.append(operand)
        return Register.of_windows(self.program, operand.dtype)

    def add_reducers(self, known: dict[str, Register]) -> None:
        """Add every aggregation's steps and reducers. ``known`` has the inputs that are computed already."""
        if not all(self._reduced):
            return

        def read(operand: Input) -> Register:
            return known[operand.token] if operand.token in known else self._input(operand)

        evaluator = Evaluator(read, 1)
        for cells in self._job.accumulator.cells:
            expressions = replace(self._job.segment.terms[cells.number], by=None)
            terms = expressions.mapped(
                lambda term: Register.of(self.program, evaluator.array(term))
            )
            targets = cells.targets(self._reduced_in_plan)
            offsets = self._offsets_of(cells, targets)
            recorder = Recorder(
                self.program, self.program.numbers(offsets), not offsets.strides[-1]
            )
            where = None if terms.where is None else terms.where.astype(bool)
            shape = shape_of(self._reduced)
            cells.update(
                Batch(terms.columns, shape, targets, where, terms.weights, recorder=recorder)
            )

    @property
    def has_long_rows(self) -> bool:
        grids = self._stream.windows.grids
        return self.program.suits(
            tuple(min(g.reach, len(span)) for g, span in zip(grids, self.box))
        )

    def run(self) -> None:
        job, is_in_order = self._job, self._stream.is_in_order
        seen, meter = prod(shape_of(self._reduced)), job.reader.meter
        for window, values in self._windows_left():
            blocks = [values[operand.token] for operand in self._streamed]
            is_absent = not is_in_order and all(block.size == 1 for block in blocks)
            if is_absent and self._added_as_one_value(window, values):
                seen -= prod(shape_of(window))
                continue
            started = perf_counter()
            self.program.run(window, blocks)
            meter["kernel"] += perf_counter() - started
        meter["programs"] += 1
        for cells in job.accumulator.cells:
            cells.seen += seen

    def _windows_left(self) -> Iterator[tuple[Region, Values]]:
        """Yield the windows that the program still has to be run on. The read loop may do most."""
        reader, (box, windows, is_in_order) = self._job.reader, self._stream
        rest = None
        if len(self._streamed) == 1:
            operand, token = self._streamed[0].indexed(box), self._streamed[0].token
            axes = [axis for axis in operand.axes if axis is not None]
            is_as_stored = operand.positions == operand.region and len(axes) == len(box)
            if is_as_stored and isinstance(array := operand.source, StoredArray):
                rest = consumed(array, operand.region, reader.meter, self.program.as_consumer(axes))
        if rest is None:
            yield from blocks_in(box, self._streamed, reader, windows, is_in_order)
            return
        for part, block in rest:
            yield tuple(part[axis] for axis in axes), {token: operand.arranged(unrepeated(block))}
        reader.meter["covered-bytes"] += prod(shape_of(box)) * operand.dtype.itemsize

    def _added_as_one_value(self, window: Region, values: Values) -> bool:
        """Give absent chunks to the accumulator, which need not go through every position."""
        job, box = self._job, placed(window, self.box)
        inputs = job.accumulator.begin(job.segment)
        others = {
            operand.token: operand.indexed(box) for operand in inputs if operand.token not in values
        }
        if not all(map(is_small_operand, others.values())):
            return False
        (more,) = job.reader.windows([others])
        job.accumulator.add(placed(box, job.segment.box), values | more)
        return True

    def _input(self, operand: Input) -> Register:
        """Return an input's register. It is held whole if it can be, with each picked position once."""
        if not _can_be_held(self._job, operand):
            return self.streamed(operand)
        # Before the job's box the values do not count, so its first ones stand in.
        index = (
            span
            if span == reduced
            else positions_of(np.arange(span.start, span.stop).clip(reduced.start))
            for span, reduced in zip(self.box, self._reduced)
        )
        distinct, picks = _without_repeats(operand.indexed(tuple(index)))
        (values,) = self._job.reader.windows([{operand.token: distinct}])
        return Register.of_array(self.program, values[operand.token], picks)

    def _offsets_of(self, cells: Cells, targets: Targets) -> Offsets:
        """Return each position's row of the states."""
        strides = [stride if n > 1 else 0 for stride, n in zip(targets.strides, targets.tile)]
        tables = {}
        for axis, (span, reduced) in enumerate(zip(self.box, self._reduced)):
            slots = cells.slots_along(axis, self._reduced_in_plan[axis])
            if slots is None and span == reduced:
                continue
            offsets = strides[axis] * np.arange(len(reduced))
            if slots is not None:
                offsets += np.where(slots < 0, NOWHERE, slots * prod(targets.tile))
            tables[axis] = np.concatenate([np.full(reduced.start - span.start, NOWHERE), offsets])
        return Offsets(targets.first, strides, tables)


def _stretches_of(job: Job) -> Iterator[_Stretch]:
    inputs = job.accumulator.inputs_besides_labels
    read = [operand for operand in inputs if not _can_be_held(job, operand)]
    if len(read) == 1 and (stretches := _carrying(job, read[0])):
        yield from stretches
        return
    stretch = _Stretch(job, job.box, _Stream(job.box, job.scan.windows_in(job.segment)))
    stretch.add_reducers({})
    yield stretch


def _carrying(job: Job, operand: Input) -> list[_Stretch]:
    """Return programs that go through a node's input and carry its state too, or none if they cannot."""
    node = operand.source
    if not isinstance(node, Carried) or None in operand.axes or node.axis not in operand.axes[:-1]:
        return []
    axis, span = operand.axes.index(node.axis), operand.positions[node.axis]
    lines = prod(shape_of(job.box)) // len(job.box[axis])
    most = job.scan.settings.task_bytes // _TASK_OVER_HELD
    if not isinstance(span, range) or span.step != 1 or lines * node.line_bytes > most:
        return []
    # The node's input, with the plan's axes, and all of the carried one.
    index: list[Positions | int] = [
        positions if node_axis in operand.axes else operand.region[node_axis][0]
        for node_axis, positions in enumerate(operand.positions)
    ]
    index[node.axis] = range(node.shape[node.axis])
    shown = sorted(node_axis for node_axis in operand.axes if node_axis is not None)
    view = node.view.indexed(tuple(index)).transposed(
        [shown.index(node_axis or 0) for node_axis in operand.axes]
    )
    way = span[job.box[axis].start : job.box[axis].stop]
    needed = *job.box[:axis], range(max(0, way[0] - node.lead), way.stop), *job.box[axis + 1 :]
    stepper, stretches = node.stepper(lines, job.reader.backend), []
    for segment in sorted(view.tree.meeting(needed), key=lambda segment: segment.box[axis].start):
        windows = windows_of(
            PlanSegment(segment.box, (Terms((segment.expression,)),)), job.scan.settings
        )
        windows = replace(windows, may_compile=True)
        if view.nodes or any(map(windows.cuts_through_chunks, range(len(needed)))):
            return []  # The cost model has counted the reads of the node's own boxes.
        part = intersection(needed, segment.box)
        along = range(part[axis].start - span.start, part[axis].stop - span.start)
        stream = _Stream(relative(part, segment.box), windows, is_in_order=True)
        stretch = _Stretch(job, (*part[:axis], along, *part[axis + 1 :]), stream)
        values = Evaluator(stretch.streamed, 1).array(segment.expression)
        values = Register.of(stretch.program, values, node.dtype)
        stepped = stepper(0, _lines_of(values, relative(part, needed), needed, axis))
        stretch.add_reducers({operand.token: stepped})
        stretches.append(stretch)
    return stretches


def _lines_of(values: Register, part: Region, whole: Region, axis: int) -> Lines:
    """Return a register with each row's place in a state that has the lines of the ``whole`` box.

    The register goes through a ``part`` of that box, counted from its corner.
    """
    across = tuple(1 if other == axis else len(span) for other, span in enumerate(whole))
    corner = tuple(0 if other == axis else span.start for other, span in enumerate(part))
    lines = Targets(across, corner, across)
    strides = [0 if other == axis else stride for other, stride in enumerate(lines.strides)]
    steps = [int(other == axis) for other in range(len(whole))]
    positions = Offsets(whole[axis].start + part[axis].start, steps, {})
    numbers = values.program.numbers
    return Lines(values, numbers(positions), numbers(Offsets(lines.first, strides, {})))


def _can_be_held(job: Job, operand: Input) -> bool:
    """Whether an input is in memory and small, and is not picked from along the last axis."""
    if not isinstance(operand.source, Computed | Codes):
        return False
    distinct, picks = _without_repeats(operand.indexed(job.box))
    size = prod(map(len, distinct.positions)) * operand.dtype.itemsize
    return len(job.box) - 1 not in picks and size <= job.scan.settings.task_bytes // _TASK_OVER_HELD


def _without_repeats(operand: Input) -> tuple[Input, dict[int, HostArray]]:
    """Return an input with each picked position once, and by axis, the indices that restore it."""
    positions, picks = list(operand.positions), {}
    for axis, source_axis in enumerate(operand.axes):
        if source_axis is not None and isinstance(picked := operand.positions[source_axis], Picks):
            distinct, picks[axis] = np.unique(picked.indices, return_inverse=True)
            positions[source_axis] = positions_of(distinct)
    return replace(operand, positions=tuple(positions)), picks
