"""The functions known to treat each element alone, and the layers that hold one constant."""

import operator
from typing import Any

import numpy as np
from dask.array import chunk
from dask.array.core import _enforce_dtype
from dask.array.wrap import ArrayChunkShapeDep, _broadcast_trick_inner
from dask.blockwise import Blockwise
from dask.utils import funcname

from dask_zarrops.rewrite.nodes import Call, Operand, Unfusable, is_lazy, unknown, unwrapped

_OPERATORS = "abs add and_ eq floordiv ge gt invert le lshift lt mod mul ne neg or_ pos pow rshift sub truediv xor"
_FUNCTIONS = {
    *(getattr(operator, name) for name in _OPERATORS.split()),
    *(chunk.astype, np.around, np.clip, np.isclose, np.nan_to_num, np.real, np.round, np.where),
}
_FILLERS = (np.zeros_like, np.ones_like, np.full_like)
_SCALARS = (bool, int, float, complex, np.bool_, np.number, type(None))


def core_function(call: Call) -> Any:
    enforced = call.function is _enforce_dtype
    return (
        unwrapped(call.keywords["enforce_dtype_function"], (), {})[0] if enforced else call.function
    )


def is_masking(call: Call) -> bool:
    """``x[mask]``, block by block."""
    operands = [isinstance(argument, Operand) for argument in call.arguments]
    return core_function(call) in (chunk.getitem, operator.getitem) and operands == [True, True]


def step_name(call: Call) -> str:
    """Check that a call is elementwise, and give a word for it."""
    function = core_function(call)
    if isinstance(function, np.ufunc):
        plain = (function.signature, function.nin, function.nout) == (None, len(call.arguments), 1)
        known = plain and function is getattr(np, function.__name__, None)
    else:
        known = any(function is listed for listed in _FUNCTIONS)
        known = known and (function is not np.where or len(call.arguments) == 3)
    name = funcname(function)
    if not known or (call.keywords.get("copy") is False and function is np.nan_to_num):
        raise unknown(function)
    for value in call.arguments:
        if not isinstance(value, Operand) and not _is_scalar(value):
            raise Unfusable(f"an operand of {name} is neither the array nor a scalar")
    for keyword, value in call.keywords.items():
        shaped = isinstance(value, np.ndarray | list | tuple) and not _is_scalar(value)
        if is_lazy(value) or shaped or keyword in ("out", "where"):
            raise Unfusable(f"{name} is called with {keyword}=")
    return name


def _is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (type(value) is np.ndarray and value.ndim == 0)


def constant_in(layer: Any, call: Call) -> tuple[Any, Any] | None:
    """The value and the chunks of a layer from ``zeros_like``, ``ones`` and the like."""
    if type(layer) is not Blockwise or call.function is not _broadcast_trick_inner.func:
        return None
    filler, shapes = call.arguments[:2]
    blocks: Any = layer.io_deps.get(shapes.name) if isinstance(shapes, Operand) else None
    if filler not in _FILLERS or type(blocks) is not ArrayChunkShapeDep:
        return None
    value = call.function(filler, (1,), *call.arguments[2:], **call.keywords)
    return (value[0], blocks.chunks) if type(value) is np.ndarray else None
