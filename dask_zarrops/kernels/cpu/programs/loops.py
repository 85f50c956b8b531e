"""The Numba loop that runs a program over a window, and the few steps that NumPy has no ufunc for."""

from typing import Any, NamedTuple

import numpy as np
from numba import carray

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.chunks import IS_UNREAD, WINDOW
from dask_zarrops.kernels.cpu.addresses import address_of, call_at, memmove, pointer_to
from dask_zarrops.kernels.cpu.compiling import compiled

PATCH = 4096
"""The most values in a patch."""
ROWS, COLUMNS, SIZE = range(3)
"""The first words of a program, which describe the current patch."""
WORD, REGISTER, ITEMSIZE, IS_WINDOW, BASE = range(5)
"""The columns of ``Code.operands``."""
NOWHERE = -(1 << 60)
"""In a table of numbers, it makes the sum negative, and so the row's number ``NO_CELL``."""
_u = np.uint64


class Code(NamedTuple):
    """A program as arrays of words.

    An *operand* has a number for each position: its base, plus an offset along each axis. That is
    the address of a value; or with an itemsize of 0, the number itself is wanted, as a cell's is.
    """

    words: HostArray
    calls: HostArray
    """The address of each entry, and that of its list of words."""
    operands: HostArray
    strides: HostArray
    """For each operand and axis. The first axis is an extra one, of length 1."""
    tables: HostArray
    """The address of a list of offsets to use in place of the stride, or 0."""


@compiled()
def run(code: Code, corner: HostArray, shape: HostArray) -> None:
    """Run a program on each patch of a window, which has this corner and shape in the program's box.

    Each row of a patch is a run of the inner axes, and its rows lie along the axis before those.
    """
    inner = first_inner_axis(code.strides, code.tables, shape)
    length, depth = shape[inner:].prod(), shape[inner - 1]
    width = -(-length // -(-length // PATCH))
    words, at = code.words, np.zeros_like(shape)
    for column in range(0, length, width):
        for number in range(shape[: inner - 1].prod()):
            rest = number
            for axis in range(inner - 2, -1, -1):
                rest, at[axis] = divmod(rest, shape[axis])
            for top in range(0, depth, PATCH // width):
                at[inner - 1] = top
                words[ROWS] = min(PATCH // width, depth - top)
                words[COLUMNS] = min(width, length - column)
                words[SIZE] = words[ROWS] * words[COLUMNS]
                for operand in range(len(code.operands)):
                    _load(code, operand, corner, at, inner - 1, column)
                call_all(words, code.calls)


@compiled(inline="always")
def call_all(words: HostArray, calls: HostArray) -> None:
    for call in range(len(calls)):
        call_at(calls[call, 0], (address_of(words), calls[call, 1]))


@compiled()
def run_windows(words: HostArray, calls: HostArray, status: HostArray, stop: int) -> None:
    """Make some calls for each window in turn, until one is left unread or ``stop`` is reached."""
    status[IS_UNREAD] = False
    while status[WINDOW] < stop:
        call_all(words, calls)
        if status[IS_UNREAD]:
            return
        status[WINDOW] += 1


@compiled()
def run_window(status: HostArray, code: Code, corners: HostArray, shapes: HostArray) -> None:
    """Run a program on the current window, if that has been read whole."""
    if not status[IS_UNREAD]:
        run(code, corners[status[WINDOW]], shapes[status[WINDOW]])


@compiled()
def first_inner_axis(strides: HostArray, tables: HostArray, shape: HostArray) -> int:
    """Return the axis from which on every operand has evenly spaced values."""
    length = shape[-1]
    for axis in range(shape.size - 2, 0, -1):
        for operand in range(len(strides) if shape[axis] > 1 else 0):
            if tables[operand, axis] or strides[operand, axis] != strides[operand, -1] * length:
                return axis + 1
        length *= shape[axis]
    return 1


@compiled()
def _offset(table: int, stride: int, position: int) -> int:
    return _word_at(table + 8 * position) if table else position * stride


@compiled()
def _word_at(address: int) -> int:
    return carray(pointer_to(address), 1, np.int64)[0]


@compiled(inline="always")
def _load(
    code: Code, operand: int, corner: HostArray, at: HostArray, row_axis: int, column: int
) -> None:
    """Point an operand's word at its patch. That is copied to the register, unless it is in one piece."""
    register, itemsize = code.operands[operand, REGISTER], code.operands[operand, ITEMSIZE]
    rows, columns, step = code.words[ROWS], code.words[COLUMNS], code.strides[operand, -1]
    start, top = code.operands[operand, BASE] + column * step, 0
    for axis in range(at.size):
        position = at[axis] + (0 if code.operands[operand, IS_WINDOW] else corner[axis])
        if axis == row_axis:
            top = position
        else:
            start += _offset(code.tables[operand, axis], code.strides[operand, axis], position)
    table, stride = code.tables[operand, row_axis], code.strides[operand, row_axis]
    is_even = rows == 1 or (stride == columns * itemsize and not table)
    if itemsize and step == itemsize and is_even:
        code.words[code.operands[operand, WORD]] = start + _offset(table, stride, top)
        return
    code.words[code.operands[operand, WORD]] = register
    numbers = carray(pointer_to(register), rows, np.int64)
    for row in range(rows):
        first = start + _offset(table, stride, top + row)
        if itemsize:
            _gather(first, step, register + row * columns * itemsize, itemsize, columns)
        else:
            numbers[_u(row)] = max(first, -1)


@compiled()
def _gather(source: int, step: int, target: int, itemsize: int, count: int) -> None:
    """Copy ``count`` values that lie ``step`` bytes apart to adjacent places."""
    if step == itemsize:
        memmove(target, source, count * itemsize)
    elif itemsize == 1:
        _gather_as(np.uint8, source, step, target, count)
    elif itemsize == 2:
        _gather_as(np.uint16, source, step, target, count)
    elif itemsize == 4:
        _gather_as(np.uint32, source, step, target, count)
    else:
        _gather_as(np.uint64, source, step, target, count)


@compiled(inline="always")
def _gather_as(kind: Any, source: int, step: int, target: int, count: int) -> None:
    out, first = carray(pointer_to(target), count, kind), carray(pointer_to(source), 1, kind)[0]
    if step:
        for i in range(count):
            out[i] = carray(pointer_to(source + i * step), 1, kind)[0]
    else:
        for i in range(count):
            out[i] = first


@compiled()
def call_ufunc(
    loop: int, context: int, auxiliary: int, words: int, places: HostArray, strides: int
) -> None:
    """Call NumPy's inner loop for a ufunc on the current patch.

    ``places`` has the numbers of the arguments' words, and then room for their values.
    """
    count = places.size // 2
    for i in range(count):
        places[count + i] = _word_at(words + 8 * places[i])
    call_at(loop, (context, address_of(places) + 8 * count, words + 8 * SIZE, strides, auxiliary))


@compiled()
def convert(values: HostArray, out: HostArray) -> None:
    for i in range(values.size):
        out[i] = values[i]


@compiled()
def choose(condition: HostArray, chosen: HostArray, other: HostArray, out: HostArray) -> None:
    for i in range(condition.size):
        one, two = chosen[i], other[i]
        out[i] = one if condition[i] else two
