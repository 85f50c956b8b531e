"""The kernels for a batch of registers, which add its reduction to their program."""

from dataclasses import dataclass
from typing import Any

from dask_zarrops.kernels.batches import Batch, Moments
from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.kernels.cpu import cell_loops as loops
from dask_zarrops.kernels.cpu.cells import key_constants, numeric
from dask_zarrops.kernels.cpu.programs.calls import Argument
from dask_zarrops.kernels.cpu.programs.program import Offsets, Program
from dask_zarrops.kernels.cpu.programs.registers import Register


@dataclass(frozen=True, eq=False)
class Recorder:
    """The ``Kernels`` that add a call to a program, where the others would reduce at once."""

    program: Program
    cells: Argument
    """The cell of the first value in each row."""
    into_one: bool
    """Whether the last axis is reduced, so that all of a row goes to that cell."""

    @classmethod
    def of(cls, program: Program, cells: Offsets) -> "Recorder":
        """Return the kernels for a program whose positions go to these cells."""
        return cls(program, program.numbers(cells), into_one=not cells.strides[-1])

    def add_sums(
        self, batch: Batch, totals: HostArray | None, counts: HostArray | None, skipna: bool
    ) -> None:
        state = counts if totals is None else totals
        assert state is not None
        loop = loops.sum_rows if self.into_one else loops.sum_columns
        options = state.dtype.type(0), skipna and batch.values.dtype.kind == "f"
        self.program.call(loop, *self._rows(batch, state.dtype), totals, counts, *options)

    def add_moments(self, batch: Batch, state: Moments, skipna: bool) -> None:
        rows = self._rows(batch, state.means.dtype)
        if self.into_one:
            self.program.call(loops.spread_rows, *rows, *state, skipna, 0.0)
        else:
            self.program.call(loops.spread_columns, *rows, *state, skipna)

    def add_extremes(self, batch: Batch, state: HostArray, greatest: bool, skipna: bool) -> None:
        values, where, _, cells = self._rows(batch, state.dtype)
        assert batch.values.dtype == state.dtype
        state = numeric(state)
        if self.into_one:
            constants = key_constants(state.dtype, greatest)
            bits = Register(self.program, batch.values.word, constants.dtype).rows()
            self.program.call(
                loops.extreme_rows, bits, where, cells, state, constants, greatest, skipna
            )
        else:
            self.program.call(loops.extreme_columns, values, where, cells, state, greatest, skipna)

    def _rows(self, batch: Batch, weights_dtype: DType) -> tuple[Any, ...]:
        where = None if batch.where is None else batch.where.astype(bool).rows()
        weights = None if batch.weights is None else batch.weights.astype(weights_dtype).rows()
        return batch.values.rows(), where, weights, self.cells
