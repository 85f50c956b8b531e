"""Giving any compiled loop one signature, so that the loop that runs programs is compiled only once.

An *entry* takes a program's words, and the numbers of those that make up the loop's arguments: one
for a scalar, for an array its address and then its shape, and for a tuple those of its members.
"""

import os
from functools import cache
from hashlib import blake2b
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from numba import from_dtype, types
from numba.extending import intrinsic

from dask_zarrops.kernels.blocks import DType
from dask_zarrops.kernels.cpu.compiling import compiled_for_c


class ArrayKind(NamedTuple):
    """An array in C order, or with no axes, a scalar."""

    dtype: DType
    ndim: int = 0
    is_read_only: bool = False


class TupleKind(NamedTuple):
    of_class: type
    members: tuple["Kind", ...]


Kind: TypeAlias = ArrayKind | TupleKind | None
"""The type of an argument. Numba's own types take too long to hash."""

_WORDS = types.CPointer(types.intp)
_calls: dict[str, tuple[Any, tuple[Any, ...]]] = {}
"""The loop and its arguments' types, by a name that is the same in every process."""


@cache
def entry_for(loop: Any, kinds: tuple[Kind, ...]) -> Any:
    """Return the C function that calls a Numba loop with arguments of these kinds."""
    numba_types = tuple(map(_numba_type, kinds))
    # Numba would notice only changes to this file, and not to the loop's.
    description = repr((os.path.getmtime(loop.__code__.co_filename), numba_types)).encode()
    name = f"{loop.__name__}_{blake2b(description, digest_size=8).hexdigest()}"
    _calls[name] = loop, numba_types

    def enter(words: Any, numbers: Any) -> None:
        _call_with_words(name, words, numbers)

    # They all have one signature, so only this keeps their symbols apart.
    enter.__qualname__ = name
    return compiled_for_c(types.void(_WORDS, _WORDS), enter)


def _numba_type(kind: Kind) -> Any:
    if kind is None:
        return types.none
    if isinstance(kind, TupleKind):
        return types.BaseTuple.from_types(list(map(_numba_type, kind.members)), kind.of_class)
    scalar = from_dtype(kind.dtype)
    return types.Array(scalar, kind.ndim, "C", readonly=kind.is_read_only) if kind.ndim else scalar


@intrinsic(prefer_literal=True)  # type: ignore[untyped-decorator]
def _call_with_words(typing: Any, name: Any, words: Any, numbers: Any) -> Any:
    loop, kinds = _calls[name.literal_value]
    callee = types.Dispatcher(loop)
    signature = callee.get_call_type(typing, kinds, {})

    def generate(context: Any, builder: Any, _: Any, llvm_arguments: Any) -> Any:
        places = count()

        def next_word(kind: Any) -> Any:
            place = context.get_constant(types.intp, next(places))
            word = builder.gep(
                llvm_arguments[1], [builder.load(builder.gep(llvm_arguments[2], [place]))]
            )
            pointer = builder.bitcast(word, context.get_data_type(kind).as_pointer())
            return context.unpack_value(builder, kind, pointer)

        def next_array(kind: Any) -> Any:
            data = next_word(types.CPointer(kind.dtype))
            shape = [next_word(types.intp) for _ in range(kind.ndim)]
            itemsize = context.get_abi_sizeof(context.get_data_type(kind.dtype))
            strides = [context.get_constant(types.intp, itemsize)]
            for length in shape[:0:-1]:
                strides.insert(0, builder.mul(strides[0], length))
            array = context.make_array(kind)(context, builder)
            context.populate_array(
                array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None
            )
            return array._getvalue()

        def next_argument(kind: Any) -> Any:
            if kind is types.none:
                return context.get_dummy_value()
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, list(map(next_argument, kind)))
            return next_array(kind) if isinstance(kind, types.Array) else next_word(kind)

        context.get_function(callee, signature)(builder, list(map(next_argument, kinds)))
        return context.get_dummy_value()

    return types.none(name, words, numbers), generate
