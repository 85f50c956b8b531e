"""The registers that stand for a program's inputs."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np

from dask_zarrops.execute.reading import Reader
from dask_zarrops.kernels.batches import Batch, Targets
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.kernels.cpu.programs.program import Offsets, Program
from dask_zarrops.kernels.cpu.programs.recorder import Recorder
from dask_zarrops.kernels.cpu.programs.registers import Register
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.expressions import Evaluator, Expr, Input
from dask_zarrops.plan.positions import Picks, positions_of
from dask_zarrops.plan.sources import Codes, Computed


class ProgramInputs:
    """A new program and its inputs. It holds the small ones whole, and takes the others by windows."""

    def __init__(self, ndim: int, reader: Reader, max_held_bytes: int) -> None:
        self.program, self.reader, self.max_held_bytes = Program(ndim), reader, max_held_bytes
        self.streamed: list[Input] = []
        """Those that are taken by windows, in the order that ``Program.bind`` wants."""

    def for_another(self, ndim: int) -> "ProgramInputs":
        """Return the inputs of a new program of the same task."""
        return ProgramInputs(ndim, self.reader, self.max_held_bytes)

    def register(self, operand: Input, cropped: Input | None = None) -> Register:
        """Return an input's register. ``cropped`` is its part in the program's box, if that is less."""
        if (register := self.held(cropped or operand)) is not None:
            return register
        self.streamed.append(operand)
        return Register.of_windows(self.program, operand.dtype)

    def batch(
        self,
        terms: Terms[Expr],
        evaluator: Evaluator,
        shape: Shape,
        targets: Targets,
        cells: Offsets,
    ) -> Batch:
        """Add the steps of some terms, and return the batch by which reducers add themselves.

        ``cells`` has each position's row of the states.
        """
        values = terms.mapped(lambda term: Register.of(self.program, evaluator.array(term)))
        recorder = Recorder.of(self.program, cells)
        return Batch(
            values.columns, shape, targets, values.where, values.weights, recorder=recorder
        )

    def held(self, operand: Input) -> Register | None:
        """Read a whole input now, and return its register.

        Return None unless it is in memory and small, and not picked from along the last axis.
        """
        if not isinstance(operand.source, Computed | Codes):
            return None
        distinct, picks = _without_repeats(operand)
        size = prod(map(len, distinct.positions)) * operand.dtype.itemsize
        if len(operand.axes) - 1 in picks or size > self.max_held_bytes:
            return None
        (values,) = self.reader.windows([{operand.token: distinct}])
        return Register.of_array(self.program, values[operand.token], picks)


def _without_repeats(operand: Input) -> tuple[Input, Mapping[int, HostArray]]:
    """Return an input with each picked position once, and by axis, the indices that restore it."""
    positions, picks = list(operand.positions), {}
    for axis, source_axis in enumerate(operand.axes):
        if source_axis is not None and isinstance(picked := operand.positions[source_axis], Picks):
            distinct, picks[axis] = np.unique(picked.indices, return_inverse=True)
            positions[source_axis] = positions_of(distinct)
    return replace(operand, positions=tuple(positions)), picks
