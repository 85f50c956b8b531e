"""A list of calls of compiled loops, which another compiled loop can make in turn."""

import struct
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.kernels.cpu.programs.entries import entry_for


class Argument(NamedTuple):
    """What a loop takes, as some of the list's words."""

    kind: Any
    """Its Numba type."""
    words: tuple[int, ...]


class Calls:
    """The calls, and the words that their arguments are made of."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._calls: list[tuple[Any, tuple[Any, ...], int]] = []
        """Each loop, its arguments' types, and the address of the numbers of their words."""
        self._held: list[object] = []
        """All that the words point to."""

    def word(self, value: int) -> int:
        """Add a word, and return its number."""
        self._words.append(value)
        return len(self._words) - 1

    def hold(self, array: HostArray) -> int:
        """Keep an array for as long as the list, and return its address."""
        self._held.append(array)
        return array.ctypes.data

    def call(self, loop: Any, *arguments: object, keeping: object = None) -> None:
        """Add a call of a Numba loop.

        It takes Arguments, None, scalars, arrays in C order, and named tuples of those.
        """
        listed = list(map(self._argument, arguments))
        numbers = np.array([word for argument in listed for word in argument.words], np.int64)
        self._calls.append((loop, tuple(argument.kind for argument in listed), self.hold(numbers)))
        self._held.append(keeping)

    def as_arrays(self) -> tuple[HostArray, HostArray]:
        """Return the words and the calls, as ``loops.call_all`` takes them. This compiles the loops."""
        calls = [(entry_for(loop, kinds).address, numbers) for loop, kinds, numbers in self._calls]
        return np.array(self._words, np.int64), np.array(calls, np.int64)

    def _argument(self, value: Any) -> Argument:
        if isinstance(value, Argument):
            return value
        if value is None:
            return Argument(numba.none, ())
        if isinstance(value, tuple):
            kinds, words = zip(*map(self._argument, value))
            return Argument(_tuple_kind(type(value), kinds), sum(words, ()))
        array = np.asarray(value)
        if array.ndim:
            assert array.flags.c_contiguous
            values = self.hold(array), *array.shape
        else:
            values = struct.unpack("q", array.tobytes().ljust(8, b"\0"))
        return Argument(kind_of(array.dtype, array.ndim), tuple(map(self.word, values)))


@cache
def kind_of(dtype: DType, ndim: int, is_read_only: bool = False) -> Any:
    """Return the Numba type of an array in C order, or with no axes, of a scalar."""
    kind = numba.from_dtype(dtype)
    return numba.types.Array(kind, ndim, "C", readonly=is_read_only) if ndim else kind


@cache
def _tuple_kind(tuple_class: type, kinds: tuple[Any, ...]) -> Any:
    return numba.types.BaseTuple.from_types(kinds, tuple_class)
