"""Listing a program's operands and calls, and running it."""

import struct
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from math import prod
from typing import Any, NamedTuple

import numba
import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.kernels.chunks import Consumer
from dask_zarrops.kernels.cpu.programs import loops
from dask_zarrops.kernels.cpu.programs.entries import entry_for

_MIN_ROW, _MIN_PATCH = 32, 512
"""With less, the loops would spend their time on starting."""


class Argument(NamedTuple):
    """What a loop takes, as some of the program's words."""

    kind: Any
    """Its Numba type."""
    words: tuple[int, ...]


class Offsets(NamedTuple):
    """A number for each position of a box: a base, plus an offset along each axis."""

    base: int
    strides: Sequence[int]
    tables: Mapping[int, HostArray]
    """The offsets along some axes, in place of their strides. The last axis has none."""


class Program:
    """The operands and calls that reduce one box. They are listed once, and run on each window."""

    def __init__(self, ndim: int) -> None:
        self._ndim = ndim
        self._words: list[int] = [0, 0, 0]
        self._calls: list[tuple[Any, tuple[Any, ...], int]] = []
        """Each loop, its arguments' types, and the address of the numbers of their words."""
        self._operands: list[list[int]] = []
        self._strides: list[list[int]] = []
        self._tables: list[list[int]] = []
        self._windows: list[tuple[int, DType]] = []
        self._held: list[object] = []
        """All that the words point to."""
        self.words = Argument(numba.intp, (self.word(0),))
        """The address of the words themselves."""

    def word(self, value: int) -> int:
        """Add a word, and return its number."""
        self._words.append(value)
        return len(self._words) - 1

    def hold(self, array: HostArray) -> int:
        """Keep an array for as long as the program, and return its address."""
        self._held.append(array)
        return array.ctypes.data

    def operand(self, itemsize: int, offsets: Offsets) -> int:
        """Add an operand, and return the word that will point to its patch."""
        register = self.hold(np.empty(loops.PATCH * (itemsize or 8), np.uint8))
        tables = [0] * self._ndim
        for axis, table in offsets.tables.items():
            tables[axis] = self.hold(np.ascontiguousarray(table, np.int64))
        self._operands.append([self.word(0), register, itemsize, False, offsets.base])
        self._strides.append([0, *offsets.strides])
        self._tables.append([0, *tables])
        return self._operands[-1][loops.WORD]

    def window(self, dtype: DType) -> int:
        """Add an operand whose values are given to ``run``, and return its word."""
        word = self.operand(dtype.itemsize, Offsets(0, [0] * self._ndim, {}))
        self._operands[-1][loops.IS_WINDOW] = True
        self._windows.append((len(self._operands) - 1, dtype))
        return word

    def numbers(self, offsets: Offsets) -> Argument:
        """Add an operand without values, and return its number at the start of each row of a patch."""
        return Argument(kind_of(np.dtype(np.uint64), 1), (self.operand(0, offsets), loops.ROWS))

    def call(self, loop: Any, *arguments: object, keeping: object = None) -> None:
        """Add a call of a Numba loop. It takes Arguments, None, scalars and arrays in C order."""
        listed = list(map(self._argument, arguments))
        numbers = np.array([word for argument in listed for word in argument.words], np.int64)
        self._calls.append((loop, tuple(argument.kind for argument in listed), self.hold(numbers)))
        self._held.append(keeping)

    def suits(self, window: Shape) -> bool:
        """Whether windows of this shape would have long enough rows, if they are in C order."""
        shape = np.array([1, *window])
        inner = loops.first_inner_axis(np.array(self._strides), np.array(self._tables), shape)
        return prod(shape[inner:]) >= _MIN_ROW and prod(shape[inner - 1 :]) >= _MIN_PATCH

    def run(self, window: Sequence[range], blocks: Sequence[HostArray]) -> None:
        """Run the calls on a part of the box, given a block for each operand added by ``window``.

        Nothing checks addresses, so the part must lie within the box that the offsets were made
        for.
        """
        code, corner, shape = self._code, [0], [1]
        for span in window:
            corner.append(span.start)
            shape.append(len(span))
        arrays = []
        for (operand, dtype), block in zip(self._windows, blocks, strict=True):
            array = np.asarray(block, dtype)
            if not array.flags.aligned:  # NumPy's loops may rely on it, and are called directly.
                array = array.copy()
            arrays.append(array)  # To keep it alive while the loop has only its address.
            if array.shape != tuple(shape[1:]):
                array = np.broadcast_to(array, shape[1:])
            code.operands[operand, loops.BASE] = array.ctypes.data
            code.strides[operand, 1:] = array.strides
        loops.run(code, np.array(corner), np.array(shape))

    def as_consumer(self, axes: Sequence[int]) -> Consumer:
        """Return the program for the read loop, if its only ``window`` has these axes of an array."""
        ((operand, _),) = self._windows
        return Consumer(self._code, operand, tuple(axes))

    @cached_property
    def _code(self) -> loops.Code:
        calls = [(entry_for(loop, kinds).address, numbers) for loop, kinds, numbers in self._calls]
        lists = self._words, calls, self._operands, self._strides, self._tables
        code = loops.Code(*(np.array(rows, np.int64) for rows in lists))
        code.words[self.words.words[0]] = code.words.ctypes.data
        return code

    def _argument(self, value: Any) -> Argument:
        if isinstance(value, Argument):
            return value
        if value is None:
            return Argument(numba.none, ())
        array = np.asarray(value)
        if array.ndim:
            assert array.flags.c_contiguous
            words = self.hold(array), *array.shape
        else:
            words = struct.unpack("q", array.tobytes().ljust(8, b"\0"))
        return Argument(kind_of(array.dtype, array.ndim), tuple(map(self.word, words)))


@cache
def kind_of(dtype: DType, ndim: int, is_read_only: bool = False) -> Any:
    """Return the Numba type of an array in C order, or with no axes, of a scalar."""
    kind = numba.from_dtype(dtype)
    return numba.types.Array(kind, ndim, "C", readonly=is_read_only) if ndim else kind
