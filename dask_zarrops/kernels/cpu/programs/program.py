"""Listing a program's operands and calls, and running it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.kernels.cpu.programs import loops
from dask_zarrops.kernels.cpu.programs.calls import Argument, Calls
from dask_zarrops.kernels.cpu.programs.entries import ArrayKind

_MIN_ROW, _MIN_PATCH = 32, 512
"""With less, the loops would spend their time on starting."""


class Offsets(NamedTuple):
    """A number for each position of a box: a base, plus an offset along each axis."""

    base: int
    strides: Sequence[int]
    tables: Mapping[int, HostArray]
    """The offsets along some axes, in place of their strides. The last axis has none."""
    is_in_window: bool = False
    """Whether positions count from the corner of each window, and not from the box's."""


class Program(Calls):
    """The operands and calls that reduce one box. They are listed once, and run on each window."""

    def __init__(self, ndim: int) -> None:
        super().__init__()
        self._ndim = ndim
        self._words += [0, 0, 0]  # The patch's ROWS, COLUMNS and SIZE.
        self._operands: list[list[int]] = []
        self._strides: list[list[int]] = []
        self._tables: list[list[int]] = []
        self._windows: list[tuple[int, DType]] = []
        self._bound: list[HostArray] = []
        """Keeps the blocks alive while their addresses are in the code."""
        self.words = Argument(ArrayKind(np.dtype(np.intp)), (self.word(0),))
        """The address of the words themselves."""

    def operand(self, itemsize: int, offsets: Offsets) -> int:
        """Add an operand, and return the word that will point to its patch."""
        register = self.hold(np.empty(loops.PATCH * (itemsize or 8), np.uint8))
        tables = [0] * self._ndim
        for axis, table in offsets.tables.items():
            tables[axis] = self.hold(np.ascontiguousarray(table, np.int64))
        self._operands.append(
            [self.word(0), register, itemsize, offsets.is_in_window, offsets.base]
        )
        self._strides.append([0, *offsets.strides])
        self._tables.append([0, *tables])
        return self._operands[-1][loops.WORD]

    def window(self, dtype: DType) -> int:
        """Add an operand whose values are given to ``bind``, and return its word."""
        self._windows.append((len(self._operands), dtype))
        return self.operand(dtype.itemsize, Offsets(0, [0] * self._ndim, {}, is_in_window=True))

    def numbers(self, offsets: Offsets) -> Argument:
        """Add an operand without values, and return its number at the start of each row of a patch."""
        return Argument(ArrayKind(np.dtype(np.uint64), 1), (self.operand(0, offsets), loops.ROWS))

    def suits(self, window: Shape, first_whole_axis: int = 0) -> bool:
        """Whether windows of this shape would have long enough rows.

        Their blocks are taken to be in C order, and in one piece from ``first_whole_axis`` on.
        """
        shape = np.array([1, *window])
        inner = loops.first_inner_axis(np.array(self._strides), np.array(self._tables), shape)
        inner = max(inner, 1 + first_whole_axis)
        return prod(shape[inner:]) >= _MIN_ROW and prod(shape[inner - 1 :]) >= _MIN_PATCH

    def bind(self, shape: Shape, blocks: Sequence[HostArray]) -> None:
        """Point the operands added by ``window`` at these blocks, for windows of up to this shape."""
        self._bound = []
        for (operand, dtype), block in zip(self._windows, blocks, strict=True):
            array = np.asarray(block, dtype)
            if not array.flags.aligned:  # NumPy's loops may rely on it, and are called directly.
                array = array.copy()
            if array.shape != shape:
                array = np.broadcast_to(array, shape)
            self._bound.append(array)
            self.code.operands[operand, loops.BASE] = array.ctypes.data
            self.code.strides[operand, 1:] = array.strides

    def run(self, window: Sequence[range], blocks: Sequence[HostArray]) -> None:
        """Run the calls on a part of the box, given its blocks.

        Nothing checks addresses, so the part must lie within the box that the offsets were made
        for.
        """
        corner, shape = [span.start for span in window], tuple(map(len, window))
        self.bind(shape, blocks)
        loops.run(self.code, np.array([0, *corner]), np.array([1, *shape]))
        self._bound = []

    @cached_property
    def code(self) -> loops.Code:
        """The program as the compiled loop takes it. Nothing can be added afterwards."""
        operands = (
            np.array(rows, np.int64) for rows in (self._operands, self._strides, self._tables)
        )
        code = loops.Code(*self.as_arrays(), *operands)
        code.words[self.words.words[0]] = code.words.ctypes.data
        return code
