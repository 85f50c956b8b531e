"""Running a program on the windows of a box: in a compiled routine if that can be, else from Python."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from time import perf_counter
from typing import TypeAlias, TypeVar

import numpy as np

from dask_zarrops.execute.reading import Values
from dask_zarrops.execute.scans.feeding import blocks_in
from dask_zarrops.execute.scans.programs.operands import Operands
from dask_zarrops.execute.scans.programs.routines import Frame, Routine
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.kernels.cpu.programs.registers import Register
from dask_zarrops.plan.boxes import placed
from dask_zarrops.plan.expressions import Input
from dask_zarrops.planner.windows import Read, Windows, reads_for
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region, shape_of
from dask_zarrops.storage.loops.folders import stored_and_absent

logger = logging.getLogger("dask_zarrops")
_NEGLIGIBLE = 32
"""A program may have short rows if the nodes before it take this many times its values."""

Listed = TypeVar("Listed")
Shortcut: TypeAlias = Callable[[Region, Values], bool]
"""Is offered a window in which each input is one value, and says whether it has dealt with that."""


def attempt(listing: Callable[[], Listed]) -> Listed | None:
    """Return what is listed, or None. A more general way then does the work, and raises any real error."""
    try:
        return listing()
    except Exception as error:
        logger.debug("a program or a routine does not suit: %s", repr(error))
        return None


@dataclass(frozen=True, eq=False)
class Stream:
    """A program, and the windows that it is to be run on. Those count from the corner of its box."""

    operands: Operands
    box: Region
    """Counted as its inputs are."""
    parts: Sequence[Region]
    """What is read of the box."""
    windows: Windows
    is_in_order: bool = False
    """Whether the program must get every window, in rising order along each axis."""

    def register(self, operand: Input) -> Register:
        return self.operands.register(operand, operand.indexed(self.box))

    @property
    def has_long_rows(self) -> bool:
        largest = self._largest(self._short_windows if self._routine else self.windows)
        if self.operands.program.suits(largest):
            return True
        return bool(self._routine and self._routine.most_values >= _NEGLIGIBLE * prod(largest))

    def run(self, shortcut: Shortcut) -> None:
        if self._routine:
            self._run_routine(self._routine, shortcut)
            return
        streamed, reader = self.operands.streamed, self.operands.reader
        for part in self.parts:
            box = placed(part, self.box)
            for window, values in blocks_in(box, streamed, reader, self.windows, self.is_in_order):
                self._run_on(placed(window, part), values, shortcut)

    def _run_on(self, window: Region, values: Values, shortcut: Shortcut) -> None:
        blocks = [values[operand.token] for operand in self.operands.streamed]
        is_one_value = all(block.size == 1 for block in blocks)
        if is_one_value and not self.is_in_order and shortcut(window, values):
            return
        started = perf_counter()
        self.operands.program.run(window, blocks)
        self.operands.reader.meter["kernel"] += perf_counter() - started

    def _run_routine(self, routine: Routine, shortcut: Shortcut) -> None:
        windows = [
            self._short_windows.ends_within(placed(stored, self.box)) + [[s.start] for s in stored]
            for part in self.parts
            for stored in self._without_missing_folders(part, shortcut)
        ]
        if windows:
            fills = self._fills
            routine.run(np.concatenate(windows), lambda box: bool(fills and shortcut(box, fills)))

    def _without_missing_folders(self, part: Region, shortcut: Shortcut) -> list[Region]:
        """Deal with all that is below a lone array's missing folders, and return the rest of a part."""
        if not (self._lone_input and self._fills):
            return [part]
        operand, meter = (
            self._lone_input.indexed(placed(part, self.box)),
            self.operands.reader.meter,
        )
        array = operand.source
        assert isinstance(array, StoredArray)
        read = Read(array, [operand])
        stored, absent = (
            [placed(read.view_box(box, shape_of(part)), part) for box in boxes]
            for boxes in stored_and_absent(array.opened(), operand.region, meter)
        )
        if absent:
            array.check_present()
        for box in absent:
            meter["covered-bytes"] += prod(shape_of(box)) * array.dtype.itemsize
            self._run_on(box, self._fills, shortcut)
        return stored

    @property
    def _lone_input(self) -> Input | None:
        streamed = self.operands.streamed
        return streamed[0] if len(streamed) == 1 and streamed[0].is_slice_of_stored else None

    @cached_property
    def _fills(self) -> Values | None:
        """Each input's value where nothing is stored, if the program can do without such windows."""
        fills = {}
        for operand in self.operands.streamed:
            if self.is_in_order or not isinstance(operand.source, StoredArray):
                return None
            fills[operand.token] = operand.source.opened().layout.blank((1,) * len(self.box))
        return fills

    @cached_property
    def _routine(self) -> Routine | None:
        return attempt(self._listed_routine)

    def _listed_routine(self) -> Routine:
        windows, lone = self._short_windows, self._lone_input
        follows = []
        for axis, (span, along) in enumerate(zip(self.box, windows.grids)):
            is_cut = len(self.parts[0][axis]) < len(span) or along.within(span).size > 1
            may_be_cut = lone is not None and lone.axes[axis] is not None  # By a missing folder.
            follows.append(axis if is_cut or may_be_cut else None)
        streamed = [operand.indexed(self.box) for operand in self.operands.streamed]
        frame = Frame(shape_of(self.box), tuple(follows))
        return Routine(self.operands, streamed, frame, self._largest(windows))

    @cached_property
    def _short_windows(self) -> Windows:
        """The routine's windows. They follow the chunks of a file, which the plan did not know."""
        inputs = [operand for read in self.windows.reads for operand in read.inputs]
        opened = list(map(_opened, inputs))
        if opened == inputs:
            return self.windows.without_python
        return replace(self.windows, reads=reads_for(opened)).without_python

    def _largest(self, windows: Windows) -> Shape:
        return tuple(min(along.reach, len(span)) for along, span in zip(windows.grids, self.box))


def _opened(operand: Input) -> Input:
    source = operand.source
    if isinstance(source, StoredArray) and source.is_opened_by_tasks:
        return replace(operand, source=source.opened())
    return operand
