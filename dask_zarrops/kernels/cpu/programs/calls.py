"""A list of calls of compiled loops, which another compiled loop can make in turn."""

import struct
from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.cpu.programs.entries import ArrayKind, Kind, TupleKind, entry_for


class Argument(NamedTuple):
    """What a loop takes, as some of the list's words."""

    kind: Kind
    words: tuple[int, ...]


class Calls:
    """The calls, and the words that their arguments are made of."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._calls: list[tuple[Any, tuple[Kind, ...], int]] = []
        """Each loop, its arguments' kinds, and the address of the numbers of their words."""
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
            return Argument(None, ())
        if isinstance(value, tuple):
            kinds, words = zip(*map(self._argument, value))
            return Argument(TupleKind(type(value), kinds), sum(words, ()))
        array, first = np.asarray(value), len(self._words)
        if array.ndim:
            assert array.flags.c_contiguous
            self._words += self.hold(array), *array.shape
        else:
            self._words += struct.unpack("q", array.tobytes().ljust(8, b"\0"))
        return Argument(ArrayKind(array.dtype, array.ndim), tuple(range(first, len(self._words))))
