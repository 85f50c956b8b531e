"""Layers that hand on another's blocks: renamed, reshaped, broadcast or shuffled."""

import sys
from itertools import product
from math import prod

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.utils import M

from dask_zarrops.frontends.graph.layers.regroup import block_grid
from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Operand,
    Unfusable,
    call_of,
    is_from,
    reference,
    unknown,
)
from dask_zarrops.plan.sources import Chunks


def is_p2p_rechunk(layer: Layer) -> bool:
    module = sys.modules.get("distributed.shuffle._rechunk")
    return type(layer) is getattr(module, "P2PRechunkLayer", None)


def first_input(layer: MaterializedLayer) -> str:
    """The array that a layer's first task takes as its first argument."""
    key = reference(call_of(next(iter(layer.values())))[1][0])
    if type(key) is not tuple:
        raise Unfusable("its blocks are persisted or held in memory")
    return key[0]


def renamed_input(name: str, layer: MaterializedLayer) -> str | None:
    """The 1-D array whose blocks a layer lists under a new name, as ``x[mask]`` does."""
    first = reference(layer.get((name, 0)))
    if type(first) is not tuple or first[0] == name:
        return None
    same = all(reference(layer.get((name, i))) == (first[0], i) for i in range(len(layer)))
    return first[0] if same else None


def reshaped_chunks(name: str, layer: MaterializedLayer, before: Chunks) -> Chunks:
    """Check that a layer reshapes each block of its input, in order, and give the new chunks."""
    counts, source = block_grid(name, layer), first_input(layer)
    calls = [call_of(layer[name, *at]) for at in product(*map(range, counts))]
    inputs = list(product([source], *(range(len(sizes)) for sizes in before)))
    if any(f is not M.reshape for f, _ in calls) or [reference(a[0]) for _, a in calls] != inputs:
        raise unknown(name)
    shapes = [tuple(arguments[1]) for _, arguments in calls]
    chunks = _chunks_of(shapes, counts)
    if shapes != list(product(*chunks)) or [*map(prod, shapes)] != [*map(prod, product(*before))]:
        raise unknown(name)
    return chunks


def series_chunks(name: str, layer: MaterializedLayer, before: Chunks) -> Chunks:
    """Check that a layer flattens all but the first axis of each block, and give the new chunks."""
    source, chunks = first_input(layer), (before[0], tuple(map(prod, product(*before[1:]))))
    inputs = product([source], *(range(len(sizes)) for sizes in before))
    keys = product([name], *(range(len(sizes)) for sizes in chunks))
    for key, expected, shape in zip(keys, inputs, product(*chunks)):
        function, arguments = call_of(layer.get(key))
        if not is_blockwise_reshape(function):
            raise unknown(name)
        if (reference(arguments[0]), tuple(arguments[1])) != (expected, shape):
            raise unknown(name)
    return chunks


def is_blockwise_reshape(function: object) -> bool:
    return is_from(function, "dask.array.reshape", "_reshape_blockwise")


def is_in_c_order(chunks: Chunks) -> bool:
    """Whether the blocks, one after another, list the elements as the whole array does."""
    split = max((axis for axis, sizes in enumerate(chunks) if len(sizes) > 1), default=0)
    return all(max(sizes) == 1 for sizes in chunks[:split])


def broadcast_chunks(name: str, layer: MaterializedLayer, before: Chunks) -> Chunks:
    """Check that a layer is ``broadcast_to`` of its input, and give the new chunks."""
    counts, source = block_grid(name, layer), first_input(layer)
    places = list(product(*map(range, counts)))
    calls = [call_of(layer[name, *at]) for at in places]
    shapes = [tuple(arguments[1]) for _, arguments in calls]
    chunks = _chunks_of(shapes, counts)
    added = len(counts) - len(before)
    inputs = [(source, *(i * (b != (1,)) for i, b in zip(at[added:], before))) for at in places]
    if (
        any(function is not np.broadcast_to for function, _ in calls)
        or [reference(arguments[0]) for _, arguments in calls] != inputs
        or shapes != list(product(*chunks))
        or any(old not in ((1,), new) for old, new in zip(before, chunks[added:]))
    ):
        raise unknown(name)
    return chunks


def _chunks_of(shapes: list[tuple[int, ...]], counts: tuple[int, ...]) -> Chunks:
    return tuple(
        tuple(shapes[i * prod(counts[axis + 1 :])][axis] for i in range(count))
        for axis, count in enumerate(counts)
    )


def transposed_order(layer: Blockwise, call: Invocation) -> list[int]:
    """Check that a layer moves its blocks as ``transpose`` or ``swapaxes`` moves their elements."""
    operand = call.arguments[0]
    if not isinstance(operand, Operand) or len(call.arguments) > 1:
        raise unknown(layer.output)
    order = list(call.keywords.get("axes") or range(len(operand.indices)))
    if call.function is np.swapaxes:
        one, other = call.keywords["axis1"], call.keywords["axis2"]
        order[one], order[other] = order[other], order[one]
    elif not call.keywords.get("axes"):
        raise unknown(layer.output)
    if tuple(operand.indices[axis] for axis in order) != layer.output_indices:
        raise unknown(layer.output)
    return order
