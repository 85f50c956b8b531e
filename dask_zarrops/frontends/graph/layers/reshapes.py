"""Layers that hand on another's blocks: renamed, reshaped, broadcast or shuffled."""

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
    block_keys,
    call_of,
    first_call,
    is_from,
    reference,
    unknown,
)
from dask_zarrops.plan.sources import Chunks


def is_p2p_rechunk(layer: Layer) -> bool:
    return is_from(type(layer), "distributed.shuffle._rechunk", "P2PRechunkLayer")


def first_input(layer: MaterializedLayer) -> str:
    """The array that a layer's first task takes as its first argument."""
    key = reference(first_call(layer)[1][0])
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
    inputs, chunks = _inputs_and_chunks(name, layer, M.reshape)
    keeps_sizes = list(map(prod, product(*chunks))) == list(map(prod, product(*before)))
    if inputs != block_keys(first_input(layer), before) or not keeps_sizes:
        raise unknown(name)
    return chunks


def series_chunks(name: str, layer: MaterializedLayer, before: Chunks) -> Chunks:
    """Check that a layer flattens all but the first axis of each block, and give the new chunks."""
    function, _ = first_call(layer)
    inputs, chunks = _inputs_and_chunks(name, layer, function)
    flattened = before[0], tuple(map(prod, product(*before[1:])))
    is_in_order = inputs == block_keys(first_input(layer), before)
    if not (is_blockwise_reshape(function) and is_in_order and chunks == flattened):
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
    inputs, chunks = _inputs_and_chunks(name, layer, np.broadcast_to)
    source, added = first_input(layer), len(chunks) - len(before)
    for key, block in zip(block_keys(name, chunks), inputs):
        index = (0 if sizes == (1,) else i for i, sizes in zip(key[1 + added :], before))
        if block != (source, *index):
            raise unknown(name)
    if any(old not in ((1,), new) for old, new in zip(before, chunks[added:])):
        raise unknown(name)
    return chunks


def _inputs_and_chunks(
    name: str, layer: MaterializedLayer, function: object
) -> tuple[list[object], Chunks]:
    """Check that each task is ``function(block, shape)``. Return those blocks, and the new chunks."""
    counts = block_grid(name, layer)
    calls = [call_of(layer[name, *at]) for at in product(*map(range, counts))]
    if any(called is not function for called, _ in calls):
        raise unknown(name)
    shapes = [tuple(arguments[1]) for _, arguments in calls]
    chunks = tuple(
        tuple(shapes[i * prod(counts[axis + 1 :])][axis] for i in range(count))
        for axis, count in enumerate(counts)
    )
    if shapes != list(product(*chunks)):
        raise unknown(name)
    return [reference(arguments[0]) for _, arguments in calls], chunks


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
