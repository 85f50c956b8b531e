"""Calling C functions and reaching memory by address, from within a compiled loop."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.cpu.compiling import compiled

_word = types.intp
memmove = types.ExternalFunction("memmove", _word(_word, _word, _word))


@intrinsic  # type: ignore[untyped-decorator]
def call_at(_: Any, address: Any, arguments: Any) -> Any:
    """Call a C function of words. Its address is an argument, so the compiled loop can be cached."""

    def generate(context: Any, builder: Any, signature: Any, llvm_arguments: Any) -> Any:
        word, kinds = context.get_value_type(_word), signature.args[1]
        values = [
            context.cast(builder, builder.extract_value(llvm_arguments[1], place), kind, _word)
            for place, kind in enumerate(kinds)
        ]
        kind = ir.FunctionType(word, [word] * len(values))
        return builder.call(builder.inttoptr(llvm_arguments[0], kind.as_pointer()), values)

    return _word(_word, arguments), generate


@intrinsic  # type: ignore[untyped-decorator]
def pointer_to(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, llvm_arguments: Any) -> Any:
        return builder.inttoptr(llvm_arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(_word), generate


@compiled(inline="always")
def address_of(array: HostArray) -> Any:
    return np.intp(array.ctypes.data)
