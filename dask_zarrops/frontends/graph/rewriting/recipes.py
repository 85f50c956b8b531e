"""Making all of a layer's array in one task, from all of its inputs' arrays.

A *whole* is all of a layer's array as the value of one task. A *move* is a slice, a rechunk, a
concatenation or a stack.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from dask._task_spec import DataNode, Task, TaskRef
from dask.highlevelgraph import Layer

from dask_zarrops.frontends.graph.layers.elementwise import (
    check_alignment,
    common_chunks,
    operation_of,
)
from dask_zarrops.frontends.graph.layers.regroup import regrouping
from dask_zarrops.frontends.graph.layers.reshapes import transposed_order
from dask_zarrops.frontends.graph.tasks import Operand, blockwise_call, unknown
from dask_zarrops.frontends.graph.tracing.lineage import Lineage
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.expressions import Evaluator, Index
from dask_zarrops.plan.positions import as_slice
from dask_zarrops.plan.sources import Chunks


class Recipe(NamedTuple):
    """How to get a layer's whole array, and the chunks that stock has that layer in."""

    task: Task | TaskRef
    chunks: Chunks
    is_transposed: bool = False
    """Whether it is made from a transposed array, and so may not be in C order."""

    @property
    def layer(self) -> str:
        """The layer that it takes the whole from, if it was made by ``at_hand``."""
        return self.task.key[0]

    @classmethod
    def at_hand(cls, layer: str, chunks: Chunks, is_transposed: bool = False) -> "Recipe":
        """Return the recipe that takes the only block of a layer."""
        return cls(TaskRef((layer, *[0] * len(chunks))), chunks, is_transposed)


def moved(name: str, layer: Layer, inputs: Mapping[str, Recipe]) -> Recipe:
    """Slice, rechunk or join whole arrays. The result is in C order."""
    # After a transposition, stock's order differs from block to block, and a function may count on it.
    if any(recipe.is_transposed for recipe in inputs.values()):
        raise unknown(name)
    sources, axis, chunks = regrouping(name, layer, lambda other: inputs[other].chunks)
    indices = DataNode(None, [source.picks for source in sources])
    arrays = (inputs[source.name].task for source in sources)
    return Recipe(Task(None, _indexed_and_joined, axis, indices, *arrays), chunks)


def stepped(name: str, layer: Layer, inputs: Mapping[str, Recipe]) -> Recipe:
    """Transpose a whole array, or do an elementwise step on some whose blocks line up."""
    call = blockwise_call(layer)
    if transposes := call.function in (np.transpose, np.swapaxes):
        transposed_order(layer, call)  # Raises unless the blocks move as their elements do.
    else:
        operation_of(name, call)  # Raises unless the function is known to be elementwise.
        check_alignment(layer, call)
    chunks = common_chunks(layer, call, [inputs[operand.name].chunks for operand in call.operands])
    arguments = (
        inputs[a.name].task if isinstance(a, Operand) else DataNode(None, a) for a in call.arguments
    )
    is_transposed = transposes or any(recipe.is_transposed for recipe in inputs.values())
    return Recipe(Task(None, call.function, *arguments, **call.keywords), chunks, is_transposed)


def filled(name: str, lineage: Lineage) -> Recipe:
    """Make an array that has one value everywhere, as a padding does, or raise if it has not."""
    view = lineage.view
    if view.inputs or len(view.segments) != 1:
        raise unknown(name)
    (value,) = Evaluator(np.asarray, 1).array(view.segments[0].expression)
    return Recipe(Task(None, np.full, view.shape, value, view.dtype), lineage.chunks)


def _indexed_and_joined(axis: int, indices: list[Index], *arrays: HostArray) -> HostArray:
    parts = []
    for array, index in zip(arrays, indices):
        basic: list[Any] = [as_slice(at) if isinstance(at, range) else at for at in index]
        parts.append(array[tuple(basic)])
    return np.ascontiguousarray(np.concatenate(parts, axis) if len(parts) > 1 else parts[0])
