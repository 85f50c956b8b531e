"""The functions known to treat each element alone, and the layers that hold one constant."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from dask.array import chunk, reductions
from dask.array.core import _enforce_dtype
from dask.array.wrap import ArrayChunkShapeDep, _broadcast_trick_inner
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.utils import funcname

from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Operand,
    Unfusable,
    held,
    is_lazy,
    plain_layer,
    unknown,
    unwrapped,
)
from dask_zarrops.frontends.graph.vocabulary import user_word
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.expressions import Constant, Operation
from dask_zarrops.plan.sources import Chunks

_OPERATORS = "abs add and_ eq floordiv ge gt invert le lshift lt mod mul ne neg or_ pos pow rshift sub truediv xor"
_FUNCTIONS = {
    *(getattr(operator, name) for name in _OPERATORS.split()),
    reductions._sqrt,
    *(chunk.astype, np.around, np.clip, np.isclose, np.nan_to_num, np.real, np.round, np.where),
}
_MOST_ARGUMENTS = {np.around: 2, np.clip: 3, np.nan_to_num: 1, np.round: 2}
"""How many positional arguments come before ``out`` or ``copy``, with which these work in place."""
_FEW_ELEMENTS = 16
_FILLERS = (np.zeros_like, np.ones_like, np.full_like)
_SCALARS = (bool, int, float, complex, np.bool_, np.number, type(None))


def core_function(call: Invocation) -> Any:
    """Return the function that a call runs, inside any wrapper with which Dask enforces a dtype."""
    if call.function is _enforce_dtype:
        return unwrapped(call.keywords["enforce_dtype_function"]).function
    return call.function


def is_masking(call: Invocation) -> bool:
    """Whether a call is ``x[mask]`` on one block of each."""
    is_indexing = core_function(call) in (chunk.getitem, operator.getitem)
    return is_indexing and len(call.operands) == len(call.arguments) == 2


def operation_of(layer_name: str, call: Invocation) -> Operation:
    """Return a call as an elementwise operation, or raise Unfusable if it is not a known one."""
    function = core_function(call)
    if isinstance(function, np.ufunc):
        plain = (function.signature, function.nin, function.nout) == (None, len(call.arguments), 1)
        known = plain and function is getattr(np, function.__name__, None)
    else:
        known = any(function is listed for listed in _FUNCTIONS)
        known = known and (function is not np.where or len(call.arguments) == 3)
    name = user_word(funcname(function))
    if not known or (not call.keywords.get("copy", True) and function is np.nan_to_num):
        raise unknown(layer_name)
    if len(call.arguments) > _MOST_ARGUMENTS.get(function, len(call.arguments)):
        raise Unfusable(f"{name} is told to work in place")
    for value in call.arguments:
        if not isinstance(value, Operand) and not _is_scalar(value):
            raise Unfusable(f"an operand of {name} is neither a dask array nor a scalar")
    for keyword, value in call.keywords.items():
        shaped = isinstance(value, np.ndarray | list | tuple) and not _is_scalar(value)
        if is_lazy(value) or shaped or keyword in ("out", "where", "order"):
            raise Unfusable(f"{name} is called with {keyword}=")
    return Operation(call.function, name, call.keywords)


def check_alignment(layer: Blockwise, call: Invocation) -> None:
    """Raise unless the layer's indices say what NumPy does, which lines blocks up by their last axes."""
    indices = tuple(layer.output_indices)
    for operand in call.operands:
        if operand.indices != indices[len(indices) - len(operand.indices) :]:
            raise Unfusable(
                f"{user_word(layer.output)} pairs its blocks otherwise than their elements"
            )


def common_chunks(layer: Blockwise, call: Invocation, of_operands: Sequence[Chunks]) -> Chunks:
    """Return the chunks that a layer's operands are broadcast to. Raise if they do not line up."""
    sizes: dict[object, tuple[int, ...]] = dict.fromkeys(layer.output_indices, (1,))
    for operand, chunks in zip(call.operands, of_operands):
        for index, lengths in zip(operand.indices, chunks, strict=True):
            if sizes[index] == (1,):
                sizes[index] = lengths
            elif lengths not in ((1,), sizes[index]):
                raise Unfusable(
                    f"the blocks that {user_word(layer.output)} combines do not line up"
                )
    return tuple(sizes.values())


def _is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (type(value) is np.ndarray and value.ndim == 0)


def constant_in(layer: Any, call: Invocation) -> tuple[HostArray, Chunks] | None:
    """The value and the chunks of a layer from ``zeros_like``, ``ones`` and the like.

    The value is an array of one element, since NumPy's scalars warn where its arrays wrap round.
    """
    if type(layer) is not Blockwise or call.function is not _broadcast_trick_inner.func:
        return None
    filler, shapes = call.arguments[:2]
    blocks: Any = layer.io_deps.get(shapes.name) if isinstance(shapes, Operand) else None
    if filler not in _FILLERS or type(blocks) is not ArrayChunkShapeDep:
        return None
    value = call.function(filler, (1,), *call.arguments[2:], **call.keywords)
    return (np.array(value), blocks.chunks) if type(value) is np.ndarray else None


def literal_scalar(graph: HighLevelGraph, name: str) -> Constant | None:
    """Return the value of an array in memory that has no axes, such as the one that ``pad`` fills with."""
    layer = plain_layer(graph, name)
    value = held(layer.get((name,))) if type(layer) is MaterializedLayer else None
    is_plain = type(value) is np.ndarray or isinstance(value, np.generic)
    return Constant(np.array([value])) if is_plain else None


def isin(values: HostArray, candidates: HostArray) -> HostArray:
    """``np.isin``, which for a few integers builds a table where comparing is much quicker."""
    are_few = 0 < candidates.size <= _FEW_ELEMENTS
    if not are_few or np.result_type(values, candidates).kind not in "iu":
        return np.isin(values, candidates)
    return reduce(operator.or_, (values == int(number) for number in candidates.flat))
