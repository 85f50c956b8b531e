"""A task's steps and reducers as a program, with the box that it goes through."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.execute.reading import Reader, Values
from dask_zarrops.execute.scans.accumulator import Accumulator
from dask_zarrops.execute.scans.cells import Cells
from dask_zarrops.execute.scans.feeding import is_small_operand
from dask_zarrops.execute.scans.programs.attempts import Unsuited
from dask_zarrops.execute.scans.programs.inputs import ProgramInputs
from dask_zarrops.execute.scans.programs.streams import Stream
from dask_zarrops.kernels.batches import Targets
from dask_zarrops.kernels.cpu.programs.loops import NOWHERE
from dask_zarrops.kernels.cpu.programs.program import Offsets
from dask_zarrops.kernels.cpu.programs.registers import Register
from dask_zarrops.plan.aggregations import PlanSegment
from dask_zarrops.plan.boxes import intersection, placed, relative
from dask_zarrops.plan.expressions import Evaluator, Input
from dask_zarrops.plan.positions import positions_of
from dask_zarrops.planner.requests import Scan
from dask_zarrops.storage.grid import Region, shape_of

_TASK_OVER_HELD = 8
"""``task-memory`` is at least this many times an operand that is held whole, or a carried state."""


class SegmentWork(NamedTuple):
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


class Leg:
    """One program, and the box of the segment that it goes through.

    That is the work's, unless a state is carried: then it may begin earlier, and be only a part.
    """

    def __init__(self, work: SegmentWork, box: Region, stream: Stream) -> None:
        self._work, self.box, self.stream = work, box, stream
        self._reduced = intersection(box, work.box)
        self._reduced_in_plan = placed(self._reduced, work.segment.box)
        reduced_parts = (intersection(placed(part, box), work.box) for part in stream.parts)
        self._seen = sum(prod(shape_of(part)) for part in reduced_parts)

    def held(self, operand: Input) -> Register:
        """Return the register of one of the segment's inputs, beside a stream of other inputs."""
        # Before the work's box the values do not count, so its first ones stand in.
        index = (
            span
            if span == reduced
            else positions_of(np.arange(span.start, span.stop).clip(reduced.start))
            for span, reduced in zip(self.box, self._reduced)
        )
        if (register := self.stream.inputs.held(operand.indexed(tuple(index)))) is None:
            raise Unsuited("an operand cannot be held whole")
        return register

    def add_reducers(self, evaluator: Evaluator) -> None:
        """Add every aggregation's steps and reducers."""
        if not all(self._reduced):
            return
        for cells in self._work.accumulator.cells:
            terms = replace(self._work.segment.terms[cells.number], by=None)
            targets, shape = cells.targets(self._reduced_in_plan), shape_of(self._reduced)
            offsets = self._offsets_of(cells, targets)
            cells.update(self.stream.inputs.batch(terms, evaluator, shape, targets, offsets))

    def run(self) -> None:
        self.stream.run(self._try_adding_absent)
        self._work.reader.meter["programs"] += 1
        for cells in self._work.accumulator.cells:
            cells.seen += self._seen

    def _try_adding_absent(self, window: Region, values: Values) -> bool:
        """Give absent chunks to the accumulator, which need not go through every position."""
        work, box = self._work, placed(window, self.box)
        inputs = work.accumulator.begin(work.segment)
        others = {
            operand.token: operand.indexed(box) for operand in inputs if operand.token not in values
        }
        if not all(is_small_operand(operand, work.reader) for operand in others.values()):
            return False
        (more,) = work.reader.windows([others])
        work.accumulator.add(placed(box, work.segment.box), values | more)
        self._seen -= prod(shape_of(window))
        return True

    def _offsets_of(self, cells: Cells, targets: Targets) -> Offsets:
        """Return each position's row of the states."""
        strides, tables = targets.steps, {}
        for axis, (span, reduced) in enumerate(zip(self.box, self._reduced)):
            slots = cells.slots_along(axis, self._reduced_in_plan[axis])
            if slots is None and span == reduced:
                continue
            offsets = strides[axis] * np.arange(len(reduced))
            if slots is not None:
                offsets += np.where(slots < 0, NOWHERE, slots * prod(targets.tile))
            tables[axis] = np.concatenate([np.full(reduced.start - span.start, NOWHERE), offsets])
        return Offsets(targets.first, strides, tables)


def only_leg(work: SegmentWork) -> Leg:
    """Return the one program for work in which no program carries a state."""
    inputs = ProgramInputs(len(work.box), work.reader, work.max_held_bytes)
    parts = [relative(part, work.box) for part in work.parts]
    stream = Stream(inputs, work.box, parts, work.scan.windows_in(work.segment))
    leg = Leg(work, work.box, stream)
    leg.add_reducers(Evaluator(stream.register, ndim=1))
    return leg
