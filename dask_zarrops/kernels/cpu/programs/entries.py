"""Giving any compiled loop one signature, so that the loop that runs programs is compiled only once.

An *entry* takes a program's words, and the numbers of those that make up the loop's arguments: one
for a scalar, for an array its address and then its shape, and for a tuple those of its members.
"""

import os
from functools import cache
from hashlib import blake2b
from itertools import count
from typing import Any

from numba import types
from numba.extending import intrinsic

from dask_zarrops.kernels.cpu.compiling import compiled_for_c

_WORDS = types.CPointer(types.intp)
_calls: dict[str, tuple[Any, tuple[Any, ...]]] = {}
"""The loop and its arguments' types, by a name that is the same in every process."""


@cache
def entry_for(loop: Any, kinds: tuple[Any, ...]) -> Any:
    """Return the C function that calls a Numba loop with arguments of these Numba types."""
    # Numba would notice only changes to this file, and not to the loop's.
    description = repr((os.path.getmtime(loop.__code__.co_filename), kinds)).encode()
    name = f"{loop.__name__}_{blake2b(description, digest_size=8).hexdigest()}"
    _calls[name] = loop, kinds

    def enter(words: Any, numbers: Any) -> None:
        _call_with_words(name, words, numbers)

    # They all have one signature, so only this keeps their symbols apart.
    enter.__qualname__ = name
    return compiled_for_c(types.void(_WORDS, _WORDS), enter)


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
