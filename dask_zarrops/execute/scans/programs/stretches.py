"""The programs that reduce a task's box: one, or one for each stretch of a carried state's way."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.execute.reading import Reader, Values
from dask_zarrops.execute.scans.accumulator import Accumulator
from dask_zarrops.execute.scans.cells import Cells
from dask_zarrops.execute.scans.feeding import is_small_operand
from dask_zarrops.execute.scans.programs.operands import Operands
from dask_zarrops.execute.scans.programs.routines import Unsuited
from dask_zarrops.execute.scans.programs.streams import Stream, attempt
from dask_zarrops.kernels.batches import Batch, Targets
from dask_zarrops.kernels.cpu.programs.loops import NOWHERE
from dask_zarrops.kernels.cpu.programs.program import Offsets
from dask_zarrops.kernels.cpu.programs.recorder import Recorder
from dask_zarrops.kernels.cpu.programs.registers import Lines, Register
from dask_zarrops.plan.aggregations import PlanSegment, Terms
from dask_zarrops.plan.boxes import intersection, placed, relative
from dask_zarrops.plan.expressions import Evaluator, Input
from dask_zarrops.plan.nodes.carried import Carried
from dask_zarrops.plan.positions import Positions, positions_of
from dask_zarrops.plan.sources import Node
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.axes import windows_of
from dask_zarrops.planner.requests import Scan
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region, shape_of, whole

_TASK_OVER_HELD = 8
"""``task-memory`` is at least this many times an operand that is held whole, or a carried state."""


class Job(NamedTuple):
    """What a task reads of one segment of its plan."""

    scan: Scan
    segment: PlanSegment
    parts: Sequence[Region]
    """Counted from the segment's corner, as its inputs are. They lie in a row along one axis."""
    reader: Reader
    accumulator: Accumulator

    @property
    def box(self) -> Region:
        """The box around the parts."""
        return tuple(range(a.start, b.stop) for a, b in zip(self.parts[0], self.parts[-1]))

    @property
    def max_held_bytes(self) -> int:
        return self.scan.settings.task_bytes // _TASK_OVER_HELD

    def new_operands(self) -> Operands:
        return Operands(len(self.box), self.reader, self.max_held_bytes)


def add_by_programs(job: Job) -> bool:
    """Reduce the parts and return True; or return False, having done nothing, if programs cannot."""
    stretches = attempt(partial(_carrying, job)) or attempt(partial(_plain, job))
    if not (stretches and max(stretches, key=lambda s: prod(shape_of(s.box))).stream.has_long_rows):
        return False
    for stretch in stretches:
        stretch.run()
    return True


class _Stretch:
    """One program, and the box of the segment that it goes through.

    That is the job's, unless a state is carried: then it may begin earlier, and be only a part.
    """

    def __init__(self, job: Job, box: Region, stream: Stream) -> None:
        self._job, self.box, self.stream = job, box, stream
        self.program = stream.operands.program
        self._reduced = intersection(box, job.box)
        self._reduced_in_plan = placed(self._reduced, job.segment.box)
        reduced_parts = (intersection(placed(part, box), job.box) for part in stream.parts)
        self._seen = sum(prod(shape_of(part)) for part in reduced_parts)

    def held(self, operand: Input) -> Register:
        """Return the register of one of the segment's inputs, beside a stream of other inputs."""
        # Before the job's box the values do not count, so its first ones stand in.
        index = (
            span
            if span == reduced
            else positions_of(np.arange(span.start, span.stop).clip(reduced.start))
            for span, reduced in zip(self.box, self._reduced)
        )
        if (register := self.stream.operands.held(operand.indexed(tuple(index)))) is None:
            raise Unsuited("an operand cannot be held whole")
        return register

    def add_reducers(self, evaluator: Evaluator) -> None:
        """Add every aggregation's steps and reducers."""
        if not all(self._reduced):
            return
        for cells in self._job.accumulator.cells:
            expressions = replace(self._job.segment.terms[cells.number], by=None)
            terms = expressions.mapped(
                lambda term: Register.of(self.program, evaluator.array(term))
            )
            targets, shape = cells.targets(self._reduced_in_plan), shape_of(self._reduced)
            recorder = Recorder.of(self.program, self._offsets_of(cells, targets))
            cells.update(
                Batch(terms.columns, shape, targets, terms.where, terms.weights, recorder=recorder)
            )

    def run(self) -> None:
        self.stream.run(self._added_as_one_value)
        self._job.reader.meter["programs"] += 1
        for cells in self._job.accumulator.cells:
            cells.seen += self._seen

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
        self._seen -= prod(shape_of(window))
        return True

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


def _plain(job: Job) -> list[_Stretch]:
    parts = [relative(part, job.box) for part in job.parts]
    stream = Stream(job.new_operands(), job.box, parts, job.scan.windows_in(job.segment))
    stretch = _Stretch(job, job.box, stream)
    stretch.add_reducers(Evaluator(stream.register, 1))
    return [stretch]


def _carrying(job: Job) -> list[_Stretch]:
    """Return programs that go through a node's input and carry its state too, or none if they cannot."""
    inputs = job.accumulator.inputs_besides_labels
    read = [operand for operand in inputs if isinstance(operand.source, StoredArray | Node)]
    if len(read) != 1 or not isinstance(node := read[0].source, Carried):
        return []
    (operand,), (box,) = read, job.parts
    if None in operand.axes or node.axis not in operand.axes[:-1]:
        return []
    axis, span = operand.axes.index(node.axis), operand.positions[node.axis]
    lines = prod(shape_of(box)) // len(box[axis])
    if (
        not isinstance(span, range)
        or span.step != 1
        or lines * node.line_bytes > job.max_held_bytes
    ):
        return []
    view, way = _input_of(node, operand), span[box[axis].start : box[axis].stop]
    needed = *box[:axis], range(max(0, way[0] - node.lead), way.stop), *box[axis + 1 :]
    segments = sorted(view.tree.meeting(needed), key=lambda segment: segment.box[axis].start)
    all_windows = [
        replace(
            windows_of(PlanSegment(s.box, (Terms((s.expression,)),)), job.scan.settings),
            may_compile=True,
        )
        for s in segments
    ]
    if view.nodes or any(w.cuts_through_chunks(a) for w in all_windows for a in range(len(box))):
        return []  # The cost model has counted the reads of the node's own boxes.
    stepper, stretches = node.stepper(lines, job.reader.backend), []
    for segment, windows in zip(segments, all_windows):
        part = intersection(needed, segment.box)
        inside, everything = relative(part, segment.box), whole(shape_of(part))
        stream = Stream(job.new_operands(), inside, [everything], windows, is_in_order=True)
        along = range(part[axis].start - span.start, part[axis].stop - span.start)
        stretch = _Stretch(job, (*part[:axis], along, *part[axis + 1 :]), stream)
        values = Evaluator(stream.register, 1).array(segment.expression)
        values = Register.of(stretch.program, values, node.dtype)
        stepped = stepper(0, _lines_of(values, relative(part, needed), needed, axis))
        stretch.add_reducers(Evaluator(stretch.held, 1, known={operand.token: stepped}))
        stretches.append(stretch)
    return stretches


def _input_of(node: Carried, operand: Input) -> ArrayView:
    """Return what an operand's values are made from, with its axes, and all of the carried one."""
    index: list[Positions | int] = [
        positions if node_axis in operand.axes else operand.region[node_axis][0]
        for node_axis, positions in enumerate(operand.positions)
    ]
    index[node.axis] = range(node.shape[node.axis])
    axes = [node_axis for node_axis in operand.axes if node_axis is not None]
    return node.view.indexed(tuple(index)).transposed(list(map(sorted(axes).index, axes)))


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
