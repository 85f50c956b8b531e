"""Stand-ins for arrays, which add to a program the steps that are applied to them."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dask_zarrops.kernels.blocks import DType, HostArray, flattened, native
from dask_zarrops.kernels.cpu.programs import loops
from dask_zarrops.kernels.cpu.programs.calls import Argument
from dask_zarrops.kernels.cpu.programs.entries import ArrayKind
from dask_zarrops.kernels.cpu.programs.program import Offsets, Program

PLAIN_DTYPES = "?bBhHiIlLqQfd"
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _UfuncLoop(ctypes.Structure):
    """NumPy's description of an inner loop, as ``np.ufunc._get_strided_loop`` documents it.

    A capsule with another layout would have another name.
    """

    NAME = b"numpy_1.24_ufunc_call_info"
    _fields_ = (
        ("address", ctypes.c_ssize_t),
        ("context", ctypes.c_ssize_t),
        ("auxiliary", ctypes.c_ssize_t),
        ("needs_the_gil", ctypes.c_bool),
    )


@dataclass(frozen=True, eq=False)
class Register(NDArrayOperatorsMixin):
    """A stand-in for an array, which holds one patch when the program runs.

    It takes operators, ufuncs, ``astype``, ``where`` and ``clip``. Anything else raises an error.
    ``out=`` only sets the result's dtype, as ``x *= 2`` needs: only ``assign`` changes a register.
    """

    program: Program
    word: int
    dtype: DType
    is_constant: bool = False
    ndim = 1

    def __post_init__(self) -> None:
        if self.dtype.char not in PLAIN_DTYPES or not self.dtype.isnative:
            raise TypeError(f"a program has no {self.dtype} values")

    @classmethod
    def empty(cls, program: Program, dtype: DType) -> "Register":
        return cls(program, program.word(program.hold(np.empty(loops.PATCH, dtype))), dtype)

    @classmethod
    def of(cls, program: Program, value: Any, dtype: DType | None = None) -> "Register":
        """Return a register or a constant as a register, in a dtype if one is given."""
        if isinstance(value, Register):
            return value.astype(dtype or value.dtype)
        values = np.full(loops.PATCH, np.array(value, dtype).reshape(()))
        return cls(program, program.word(program.hold(values)), values.dtype, is_constant=True)

    @classmethod
    def of_windows(cls, program: Program, dtype: DType) -> "Register":
        register = cls(program, program.window(native(dtype)), native(dtype))
        # Some writers store True as 255, which the reducers would add. This makes it 1.
        return register | register if dtype.kind == "b" else register

    @classmethod
    def of_array(
        cls, program: Program, array: HostArray, picks: Mapping[int, HostArray]
    ) -> "Register":
        """Return a register for an array that broadcasts to the box, once indexed by the picks."""
        array = flattened(array).reshape(array.shape)
        strides = [stride if n > 1 else 0 for stride, n in zip(array.strides, array.shape)]
        tables = {axis: strides[axis] * indices for axis, indices in picks.items()}
        word = program.operand(array.itemsize, Offsets(program.hold(array), strides, tables))
        return cls(program, word, array.dtype)

    @classmethod
    def of_flat(cls, program: Program, array: HostArray) -> "Register":
        """Return a register that is an array itself, in a program that has one axis.

        A patch that lies in one piece is not copied, so ``assign`` changes the array.
        """
        offsets = Offsets(program.hold(array), [array.itemsize], {})
        return cls(program, program.operand(array.itemsize, offsets), array.dtype)

    def assign(self, value: Any) -> None:
        """Overwrite the values with those of a register or a constant."""
        source = Register.of(self.program, value, self.dtype)
        self.program.call(loops.convert, source._flat(as_bits=True), self._flat(as_bits=True))

    def rows(self, is_written: bool = False) -> Argument:
        """Return the patch as the loops of reducers take it, with bytes for booleans."""
        dtype = np.dtype(np.uint8) if self.dtype.kind == "b" else self.dtype
        return Argument(ArrayKind(dtype, 2, not is_written), (self.word, loops.ROWS, loops.COLUMNS))

    def astype(self, dtype: Any, copy: bool = True) -> "Register":
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self
        if dtype.kind == "b":
            return self != 0
        if self.dtype.kind == "f" and dtype.kind != "f":
            raise TypeError("what a NaN becomes as an integer is up to NumPy")
        out = Register.empty(self.program, dtype)
        self.program.call(loops.convert, self._flat(), out._flat())
        return out

    def __pow__(self, exponent: Any) -> Any:
        """Square numbers, and refuse any other power.

        NumPy's operator has shortcuts with other last bits than its ufunc's, and makes integers of
        booleans, which a product does not.
        """
        is_square = type(exponent) is int and exponent == 2
        return self * self if is_square and self.dtype.kind != "b" else NotImplemented

    def __bool__(self) -> NoReturn:
        raise TypeError("a register has no values yet")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a register has no values yet")

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        (target,) = options.pop("out", [None])
        if options.get("casting") == "unsafe" and ufunc is np.divide:
            del options["casting"]  # It allows only the cast to ``out``.
        # A negative power of an integer raises an error, which a program could not pass on.
        if method != "__call__" or options or ufunc.nout != 1 or ufunc is np.power:
            return NotImplemented
        dtypes, capsule = ufunc._resolve_dtypes_and_context((*map(_dtype_or_type, inputs), None))
        registers = [Register.of(self.program, *pair) for pair in zip(inputs, dtypes)]
        out = Register.empty(self.program, dtypes[-1])
        _call_ufunc(ufunc, capsule, [*registers, out])
        return out if target is None else out.astype(target.dtype)

    def __array_function__(
        self, function: Callable[..., Any], _: object, arguments: Any, keywords: Any
    ) -> Any:
        if function is np.can_cast:
            return np.can_cast(self.dtype, *arguments[1:], **keywords)
        if function is np.empty_like:
            return Register.empty(self.program, np.dtype(*arguments[1:], **keywords))
        if function is np.where and len(arguments) == 3:
            return _where(self.program, *arguments)
        if function is np.clip and len(arguments) == 3 and not keywords:
            return _clipped(*arguments)
        return NotImplemented

    def _flat(self, as_bits: bool = False) -> Argument:
        dtype = f"u{self.dtype.itemsize}" if as_bits or self.dtype.kind == "b" else self.dtype
        return Argument(ArrayKind(np.dtype(dtype), 1), (self.word, loops.SIZE))


class Lines(NamedTuple):
    """A register whose rows lie on the lines of a carried state."""

    values: Register
    positions: Argument
    """Of each row, along its lines."""
    firsts: Argument
    """The number of each row's first line."""


def _dtype_or_type(value: Any) -> Any:
    """Return a value's dtype, or the type of a Python number, which takes its dtype from the others."""
    if type(value) in (int, float):
        return type(value)
    return value.dtype if isinstance(value, Register) else np.asarray(value).dtype


def _call_ufunc(ufunc: Any, capsule: object, registers: Sequence[Register]) -> None:
    program = registers[0].program
    strides = tuple(
        0 if register.is_constant else register.dtype.itemsize for register in registers
    )
    ufunc._get_strided_loop(capsule, fixed_strides=strides)
    loop = _UfuncLoop.from_address(_capsule_pointer(capsule, _UfuncLoop.NAME))
    if loop.needs_the_gil:
        raise TypeError(f"{ufunc.__name__} needs the GIL")
    places = np.array(2 * [register.word for register in registers], np.int64)
    arguments = program.words, places, program.hold(np.array(strides, np.intp))
    program.call(
        loops.call_ufunc, loop.address, loop.context, loop.auxiliary, *arguments, keeping=capsule
    )


def _where(program: Program, condition: Any, *choices: Any) -> Register:
    samples = (
        np.empty(0, value.dtype) if isinstance(value, Register) else value for value in choices
    )
    out = Register.empty(program, np.result_type(*samples))
    registers = [Register.of(program, condition, np.dtype(bool))]
    registers += [Register.of(program, choice, out.dtype) for choice in choices]
    program.call(loops.choose, *(register._flat(as_bits=True) for register in (*registers, out)))
    return out


def _clipped(values: Any, low: Any, high: Any) -> Any:
    """Do ``np.clip`` by the ufuncs that it calls."""
    if low is None or high is None:
        return np.minimum(values, high) if low is None else np.maximum(values, low)
    return np._core.umath.clip(values, low, high)  # type: ignore[attr-defined]
