"""Running a program on the windows of a box: in a compiled routine if that can be, else from Python."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from time import perf_counter
from typing import TypeAlias

import numpy as np

from dask_zarrops.execute.reading import Values
from dask_zarrops.execute.scans.feeding import blocks_in
from dask_zarrops.execute.scans.programs.attempts import attempt
from dask_zarrops.execute.scans.programs.inputs import ProgramInputs
from dask_zarrops.execute.scans.programs.routines import Cuts, Routine
from dask_zarrops.kernels.cpu.programs.registers import Register
from dask_zarrops.plan.boxes import placed
from dask_zarrops.plan.expressions import Input
from dask_zarrops.planner.windows import Read, Windows, reads_for
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region, shape_of
from dask_zarrops.storage.loops.folders import stored_and_absent

Shortcut: TypeAlias = Callable[[Region, Values], bool]
"""Is offered a window in which nothing is stored, and says whether it has dealt with that."""


@dataclass(frozen=True, eq=False)
class Stream:
    """A program, and the windows that it is to be run on. Those count from the corner of its box."""

    inputs: ProgramInputs
    box: Region
    """Counted as its inputs are."""
    parts: Sequence[Region]
    """What is read of the box."""
    windows: Windows
    is_in_order: bool = False
    """Whether the program must get every window, in rising order along each axis."""

    def register(self, operand: Input) -> Register:
        return self.inputs.register(operand, operand.indexed(self.box))

    def prepare(self) -> bool:
        """Build the routine, if one suits. Return whether the program is worth running in either way."""
        largest = (min(along.reach, len(span)) for along, span in zip(self.windows.grids, self.box))
        return bool(self._routine) or self.inputs.program.suits(tuple(largest))

    def run(self, shortcut: Shortcut) -> None:
        if self._routine:
            self._run_routine(self._routine, shortcut)
            return
        streamed, reader = self.inputs.streamed, self.inputs.reader
        for part in self.parts:
            box = placed(part, self.box)
            for window, values in blocks_in(box, streamed, reader, self.windows, self.is_in_order):
                self._run_on(placed(window, part), values, shortcut)

    def _run_on(self, window: Region, values: Values, shortcut: Shortcut) -> None:
        blocks = [values[operand.token] for operand in self.inputs.streamed]
        is_one_value = all(block.size == 1 for block in blocks)
        if is_one_value and not self.is_in_order and shortcut(window, values):
            return
        started = perf_counter()
        self.inputs.program.run(window, blocks)
        self.inputs.reader.meter["kernel"] += perf_counter() - started

    def _run_routine(self, routine: Routine, shortcut: Shortcut) -> None:
        all_bounds = []
        for part in self.parts:
            for stored in self._without_missing_folders(part, shortcut):
                corner = np.array([span.start for span in stored])
                bounds = self._routine_windows.bounds_within(placed(stored, self.box))
                all_bounds.append(bounds + corner[:, None])
        if all_bounds:
            routine.run(np.concatenate(all_bounds), partial(self._offer_absent, shortcut))

    def _offer_absent(self, shortcut: Shortcut, window: Region) -> bool:
        return not self.is_in_order and shortcut(window, self._where_absent(window))

    def _where_absent(self, window: Region) -> Values:
        """Return each input's values in a window in which nothing is stored."""
        values, nodes = {}, {}
        for token, operand in self._opened.items():
            if isinstance(operand.source, StoredArray):
                values[token] = operand.source.layout.blank((1,) * len(window))
            else:
                nodes[token] = operand.indexed(placed(window, self.box))
        if nodes:  # The reader reduces an absent chunk at once. Its chunks have been metered.
            (of_nodes,) = replace(self.inputs.reader, meter=defaultdict(float)).windows([nodes])
            values |= of_nodes
        return values

    def _without_missing_folders(self, part: Region, shortcut: Shortcut) -> list[Region]:
        """Deal with all that is below a lone array's missing folders, and return the rest of a part."""
        if self._lone_input is None or self.is_in_order:
            return [part]
        operand = self._lone_input.indexed(placed(part, self.box))
        array, meter = operand.source, self.inputs.reader.meter
        assert isinstance(array, StoredArray)
        stored, absent = stored_and_absent(array, operand.region, meter)

        def in_part(of_array: Region) -> Region:
            return placed(Read(array, [operand]).view_box(of_array, shape_of(part)), part)

        for window in map(in_part, absent):
            meter["covered-bytes"] += prod(shape_of(window)) * array.dtype.itemsize
            self._run_on(window, self._where_absent(window), shortcut)
        return list(map(in_part, stored))

    @property
    def _lone_input(self) -> Input | None:
        operands = list(self._opened.values())
        return operands[0] if len(operands) == 1 and operands[0].is_slice_of_stored else None

    @cached_property
    def _opened(self) -> dict[str, Input]:
        """The streamed inputs by their tokens, with each array as this task reads it."""
        opened = {}
        for operand in self.inputs.streamed:
            opened[operand.token] = operand
            if isinstance(source := operand.source, StoredArray) and source.is_opened_by_tasks:
                opened[operand.token] = replace(operand, source=source.opened())
        return opened

    @cached_property
    def _routine_windows(self) -> Windows:
        """They follow the chunks of a file, which the plan did not know."""
        opened = list(self._opened.values())
        if opened == self.inputs.streamed:
            return self.windows.for_routine
        return replace(self.windows, reads=reads_for(opened)).for_routine

    @cached_property
    def _routine(self) -> Routine | None:
        return attempt(self._built_routine)

    def _built_routine(self) -> Routine:
        largest, cut_axes, ragged_axes = [], set(), set()
        for axis, (span, along) in enumerate(zip(self.box, self._routine_windows.grids)):
            lengths = np.diff(along.within(span).edges).tolist()
            largest.append(max(lengths))
            if len(lengths) > 1 or len(self.parts[0][axis]) < len(span):
                cut_axes.add(axis)
            if min(lengths) < max(lengths):
                ragged_axes.add(axis)
        if (lone := self._lone_input) is not None:  # A missing folder may cut it anywhere.
            cut_axes |= {axis for axis, stored in enumerate(lone.axes) if stored is not None}
        streamed = [operand.indexed(self.box) for operand in self._opened.values()]
        cuts = Cuts(tuple(largest), cut_axes, ragged_axes)
        return Routine(self.inputs, streamed, shape_of(self.box), cuts)
