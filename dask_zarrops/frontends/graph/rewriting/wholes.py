"""Small results as one array, where stock has a task for each of their blocks.

Dask takes about as long over a task as we take to reduce a megabyte, so the last steps of
``weighted(w).mean()``, or gathering 64 blocks for ``compute``, would cost as much as the scan.
"""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from dask._task_spec import DataNode, Task, TaskRef
from dask.base import tokenize
from dask.blockwise import Blockwise, blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.layers import ArraySliceDep

from dask_zarrops.execute.scans.graph import ScanGraph
from dask_zarrops.frontends.graph.choosing.decisions import Decisions
from dask_zarrops.frontends.graph.layers.elementwise import operation_of
from dask_zarrops.frontends.graph.tasks import (
    Operand,
    Unfusable,
    ancestors,
    block_keys,
    blockwise_call,
    gathered_keys,
    is_finalize,
)
from dask_zarrops.frontends.graph.tracing.steps import MAX_STEPS
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.planner.requests import Output


class _Whole(NamedTuple):
    key: str
    chunks: Chunks


class Wholes:
    """Makes small results in one task each, and turns their layers into slices of those.

    Dask culls the slices unless something still takes them.
    """

    def __init__(self, graph: HighLevelGraph, decisions: Decisions) -> None:
        self._graph, self._needs = graph, decisions.dependencies
        plain = {
            name: needs for name, needs in self._needs.items() if self._takes_every_block(name)
        }
        self._wholly_used = ancestors(plain, decisions.outputs)
        self._wholes: dict[str, _Whole | None] = {}
        self.layers: dict[str, Layer] = {}
        self.dependencies: dict[str, set[str]] = {}

    def suits(self, output: Output) -> bool:
        """Whether a result is small, has several blocks, and is used whole.

        Each block will wait for every tile, so to use only some would cost more than before.
        """
        is_small = (
            8 * prod(output.request.aggregation.result_shape) <= output.request.settings.batch_bytes
        )
        is_cut = len(self._graph.layers[output.name]) > 1 and not output.raveled
        return is_small and is_cut and output.name in self._wholly_used

    def add(self, scan: ScanGraph, output: Output) -> None:
        assert output.chunks is not None
        assert output.key_axes is not None
        key = f"zarr-whole-{tokenize(scan.token, output.name)}"
        scan.add_output(
            replace(output, name=key, chunks=tuple((sum(c),) for c in output.chunks), key_axes=None)
        )
        chunks = tuple((1,) if axis is None else output.chunks[axis] for axis in output.key_axes)
        chunks = (*((length,) for length in output.leading), *chunks[len(output.leading) :])
        self._slice(output.name, _Whole(key, chunks))

    def extend(self) -> None:
        """Do the elementwise steps that follow on the whole arrays too, and ``compute``'s last task."""
        for name in sorted(self._wholly_used & self._graph.layers.keys(), key=str):
            if is_finalize(name):
                self._finalize(name, self._graph.layers[name])
            else:
                self._whole_of(name)

    def _takes_every_block(self, name: str) -> bool:
        return type(self._graph.layers.get(name)) is Blockwise or is_finalize(name)

    def _whole_of(self, name: str, depth: int = 0) -> _Whole | None:
        layer: Any = self._graph.layers.get(name)
        is_plain = type(layer) is Blockwise and not layer.annotations
        if name in self._wholes or depth > MAX_STEPS or not is_plain:
            return self._wholes.get(name)
        self._wholes[name] = None
        try:
            call = blockwise_call(layer)
            operation_of(name, call)
        except Unfusable:
            return None
        operands = call.operands
        inputs = [self._whole_of(operand.name, depth + 1) for operand in operands]
        wholes = {operand: whole for operand, whole in zip(operands, inputs) if whole}
        in_place = all(operand.indices == layer.output_indices for operand in operands)
        if not (all(inputs) and in_place and len({whole.chunks for whole in wholes.values()}) == 1):
            return None
        key = f"zarr-whole-{tokenize(name, [whole.key for whole in wholes.values()])}"
        arguments = (
            TaskRef(wholes[a].key) if isinstance(a, Operand) else DataNode(None, a)
            for a in call.arguments
        )
        self.layers[key] = MaterializedLayer(
            {key: Task(key, call.function, *arguments, **call.keywords)}
        )
        self.dependencies[key] = {whole.key for whole in wholes.values()}
        self._slice(name, _Whole(key, wholes[operands[0]].chunks))
        return self._wholes[name]

    def _finalize(self, name: str, layer: Layer) -> None:
        blocks = gathered_keys(layer)
        whole = self._whole_of(blocks[0][0]) if blocks and type(blocks[0]) is tuple else None
        if whole and blocks == block_keys(blocks[0][0], whole.chunks):
            (key,) = layer
            task = Task(key, _copied, TaskRef(whole.key), ...)
            self.layers[name], self.dependencies[name] = MaterializedLayer({key: task}), {whole.key}

    def _slice(self, name: str, whole: _Whole) -> None:
        axes = tuple(range(len(whole.chunks)))
        arguments = TaskRef(whole.key), None, ArraySliceDep(whole.chunks), axes
        self.layers[name] = blockwise(_copied, name, axes, *arguments, numblocks={})
        self.dependencies[name], self._wholes[name] = {whole.key}, whole


def _copied(whole: HostArray, index: tuple[slice, ...]) -> HostArray:
    return whole[index].copy()
