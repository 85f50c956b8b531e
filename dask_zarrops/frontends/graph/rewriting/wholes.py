"""Making a small result, and the steps after it, in one task each instead of one for each block.

A *whole* is all of a layer's array as the value of one task. A *move* is a slice, a rechunk, a
concatenation or a stack.

Dask takes about as long over a task as we take to reduce a megabyte, and xarray leaves an anomaly
in a block for each time step. So the steps after a scan could cost far more than the scan.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from dask._task_spec import DataNode, Task, TaskRef
from dask.base import tokenize
from dask.blockwise import Blockwise, blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.layers import ArraySliceDep

from dask_zarrops.execute.scans.graph import ScanGraph
from dask_zarrops.frontends.graph.choosing.decisions import Decisions
from dask_zarrops.frontends.graph.layers.elementwise import operation_of
from dask_zarrops.frontends.graph.layers.overlaps import is_overlap
from dask_zarrops.frontends.graph.layers.regroup import regrouping
from dask_zarrops.frontends.graph.tasks import (
    Operand,
    Unfusable,
    ancestors,
    block_count,
    block_keys,
    blockwise_call,
    declared_by,
    gathered_keys,
    is_finalize,
    outcome_of,
    unknown,
)
from dask_zarrops.frontends.graph.tracing.steps import MAX_STEPS
from dask_zarrops.frontends.graph.tracing.tracer import Tracer
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.expressions import Evaluator, Index
from dask_zarrops.plan.positions import as_slice
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.planner.requests import Output

# Names only say which layers are worth a look. The tasks are checked before any is replaced.
_TAKES_EVERY_BLOCK = re.compile(r"^(concatenate|rechunk|stack)-|-(aggregate|combine|partial)-")
_MOVES = ("concatenate-", "getitem-", "rechunk-", "stack-")
_CONSTANTS = ("broadcast_to-", "full", "ones", "zeros")  # With ``full_like`` and the others.

_WIDEST_ITEM_BYTES = 8


class _Whole(NamedTuple):
    """The key of a layer's whole, and the chunks that stock has that layer in."""

    key: str
    chunks: Chunks


class _Recipe(NamedTuple):
    """How to make a layer's whole array from other whole arrays."""

    task: Task
    chunks: Chunks


class Wholes:
    """Makes small results in one task each, and turns their layers into slices of those.

    Dask culls the slices unless something still takes them.
    """

    def __init__(self, graph: HighLevelGraph, decisions: Decisions) -> None:
        self._graph = graph
        self._needs = decisions.dependencies
        self._settings = decisions.settings
        unfused = self._needs.keys() - decisions.fusions.keys()
        used_in_full = {n: self._needs[n] for n in unfused if self._takes_every_block(n)}
        self._wholly_used = ancestors(used_in_full, decisions.outputs)
        """The layers that some path from a result uses every block of."""
        self._wholes: dict[str, _Whole | None] = {}
        self.layers: dict[str, Layer] = {}
        self.dependencies: dict[str, set[str]] = {}

    def suits(self, output: Output) -> bool:
        """Whether a result is small, has several blocks, and is used whole.

        Each block will wait for every tile, so to use only some would cost more than before.
        """
        is_small = self._is_small(output.request.aggregation.result_shape)
        has_blocks = len(self._graph.layers[output.name]) > 1
        is_grid = not (output.raveled or output.numbers)  # Its keys are the places of its blocks.
        return is_small and has_blocks and is_grid and output.name in self._wholly_used

    def add(self, scan: ScanGraph, output: Output) -> None:
        """Have a scan give a result as a whole."""
        assert output.chunks is not None
        assert output.key_axes is not None
        key = f"zarr-whole-{tokenize(scan.token, output.name)}"
        scan.add_output(
            replace(output, name=key, chunks=tuple((sum(c),) for c in output.chunks), key_axes=None)
        )
        chunks = tuple((1,) if axis is None else output.chunks[axis] for axis in output.key_axes)
        chunks = (*((length,) for length in output.leading), *chunks[len(output.leading) :])
        self._replace_by_parts(output.name, _Whole(key, chunks))

    def extend(self) -> None:
        """Make wholes of the elementwise steps and moves that follow, and hand them to ``compute``."""
        for name in sorted(self._wholly_used & self._graph.layers.keys(), key=str):
            if is_finalize(name):
                self._finalize(name, self._graph.layers[name])
            else:
                self._whole_of(name)

    def _is_small(self, shape: Iterable[int]) -> bool:
        return _WIDEST_ITEM_BYTES * prod(shape) <= self._settings.batch_bytes

    def _takes_every_block(self, name: str) -> bool:
        """Whether a layer seems to use every block of its inputs. A wrong yes costs only time."""
        layers = self._graph.layers
        if (layer := layers.get(name)) is None:
            return False
        if str(name).startswith("getitem-"):  # A slice has a task for each block that it reaches.
            return all(block_count(layers.get(n)) == len(layer) for n in self._needs[name])
        is_named = is_finalize(name) or _TAKES_EVERY_BLOCK.search(str(name))
        return bool(is_named) or type(layer) is Blockwise or is_overlap(layer)

    def _whole_of(self, name: str, depth: int = 0) -> _Whole | None:
        """Return a layer's whole, adding its task the first time; or None if it cannot have one."""
        if name in self._wholes:
            return self._wholes[name]
        rule = self._rule_for(name)
        if rule is None or depth > MAX_STEPS:
            return None
        self._wholes[name] = None  # Unless all that follows succeeds.
        inputs = {n: whole for n in self._needs[name] if (whole := self._whole_of(n, depth + 1))}
        if not inputs:
            return None
        recipe = outcome_of(partial(rule, name, self._graph.layers[name], inputs))
        if isinstance(recipe, Unfusable):
            return None
        keys = sorted(whole.key for whole in inputs.values())
        key = f"zarr-whole-{tokenize(name, keys)}"
        named_task = recipe.task.substitute({}, key=key)
        self.layers[key] = MaterializedLayer({key: named_task})
        self.dependencies[key] = set(keys)
        self._replace_by_parts(name, _Whole(key, recipe.chunks))
        return self._wholes[name]

    def _rule_for(self, name: str) -> Callable[[str, Layer, Mapping[str, _Whole]], _Recipe] | None:
        layer = self._graph.layers.get(name)
        if layer is None or layer.annotations or name not in self._wholly_used:
            return None
        if type(layer) is MaterializedLayer and str(name).startswith(_MOVES):
            return self._moved
        return _stepped if type(layer) is Blockwise else None

    def _moved(self, name: str, layer: Layer, inputs: Mapping[str, _Whole]) -> _Recipe:
        """Slice, rechunk or join whole arrays, and any constants that they are padded with."""
        shape = declared_by(layer).get("shape")
        if not shape or not self._is_small(shape):  # Without axes, stock gives a scalar.
            raise unknown(name)
        arrays = {other: TaskRef(whole.key) for other, whole in inputs.items()}
        chunks = {other: whole.chunks for other, whole in inputs.items()}
        for other in self._needs[name] - inputs.keys():
            constant = self._constant(other)
            arrays[other], chunks[other] = constant.task, constant.chunks
        sources, axis, result_chunks = regrouping(name, layer, chunks.__getitem__)
        indices = DataNode(None, [source.picks for source in sources])
        task = Task(
            None, _indexed_and_joined, axis, indices, *(arrays[source.name] for source in sources)
        )
        return _Recipe(task, result_chunks)

    def _constant(self, name: str) -> _Recipe:
        """Return the recipe for a layer that has one value everywhere, or raise."""
        if not str(name).startswith(_CONSTANTS):
            raise unknown(name)
        lineage = Tracer(self._graph, self._settings).in_place(name)
        view = lineage.view
        if view.inputs or len(view.segments) != 1:
            raise unknown(name)
        (value,) = Evaluator(np.asarray, 1).array(view.segments[0].expression)
        return _Recipe(Task(None, np.full, view.shape, value, view.dtype), lineage.chunks)

    def _finalize(self, name: str, layer: Layer) -> None:
        """Spare ``compute`` joining the blocks of a whole again."""
        blocks = gathered_keys(layer)
        whole = self._whole_of(blocks[0][0]) if blocks and type(blocks[0]) is tuple else None
        if whole and blocks == block_keys(blocks[0][0], whole.chunks):
            (key,) = layer
            task = Task(key, _copied, TaskRef(whole.key), ...)
            self.layers[name], self.dependencies[name] = MaterializedLayer({key: task}), {whole.key}

    def _replace_by_parts(self, name: str, whole: _Whole) -> None:
        """Make a layer's blocks parts of its whole, for any task that still takes them."""
        axes = tuple(range(len(whole.chunks)))
        arguments = TaskRef(whole.key), None, ArraySliceDep(whole.chunks), axes
        self.layers[name] = blockwise(_copied, name, axes, *arguments, numblocks={})
        self.dependencies[name], self._wholes[name] = {whole.key}, whole


def _stepped(name: str, layer: Layer, inputs: Mapping[str, _Whole]) -> _Recipe:
    """Do an elementwise step on whole arrays that have the same chunks."""
    call = blockwise_call(layer)
    operation_of(name, call)  # Raises unless the function is known to be elementwise.
    operands = call.operands
    has_same_axes = all(o.name in inputs and o.indices == layer.output_indices for o in operands)
    if not has_same_axes or len({whole.chunks for whole in inputs.values()}) > 1:
        raise unknown(name)
    arguments = (
        TaskRef(inputs[a.name].key) if isinstance(a, Operand) else DataNode(None, a)
        for a in call.arguments
    )
    task = Task(None, call.function, *arguments, **call.keywords)
    return _Recipe(task, inputs[operands[0].name].chunks)


def _indexed_and_joined(axis: int, indices: list[Index], *arrays: HostArray) -> HostArray:
    parts = []
    for array, index in zip(arrays, indices):
        basic: list[Any] = [as_slice(at) if isinstance(at, range) else at for at in index]
        parts.append(array[tuple(basic)])
    return np.concatenate(parts, axis) if len(parts) > 1 else parts[0]


def _copied(whole: HostArray, index: tuple[slice, ...] | EllipsisType) -> HostArray:
    """Return a copy, since a later function may change its block, and others share the whole."""
    return whole[index].copy()
