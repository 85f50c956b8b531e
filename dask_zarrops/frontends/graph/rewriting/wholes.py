"""Making a small result, and the steps after it, in one task each instead of one for each block.

Dask takes about as long over a task as we take to reduce a megabyte, and xarray leaves an anomaly
in a block for each time step. So the steps after a scan could cost far more than the scan.
See ``recipes`` for the words *whole* and *move*.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from dask._task_spec import List, Task, TaskRef
from dask.array.core import finalize
from dask.base import tokenize
from dask.blockwise import Blockwise, blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.layers import ArraySliceDep

from dask_zarrops.execute.scans.graph import ScanGraph
from dask_zarrops.frontends.graph.choosing.decisions import Decisions
from dask_zarrops.frontends.graph.layers.overlaps import is_overlap
from dask_zarrops.frontends.graph.match.matches import OneInput
from dask_zarrops.frontends.graph.rewriting import recipes
from dask_zarrops.frontends.graph.rewriting.recipes import Recipe
from dask_zarrops.frontends.graph.tasks import (
    ancestors,
    block_count,
    block_keys,
    is_finalize,
    items_of,
    leaves,
    outcome_of,
    unknown,
)
from dask_zarrops.frontends.graph.tracing.lineage import Lineage
from dask_zarrops.frontends.graph.tracing.steps import MAX_STEPS
from dask_zarrops.frontends.graph.tracing.tracer import Tracer
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.sources import Chunks, Computed
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.requests import Output
from dask_zarrops.planner.sharing import changes_layout

# Names only say which layers are worth a look. The tasks are checked before any is replaced.
_TAKES_EVERY_BLOCK = re.compile(r"^(concatenate|rechunk|stack)-|-(aggregate|combine|partial)-")
_MOVES = ("concatenate-", "getitem-", "rechunk-", "stack-")
_CONSTANTS = ("broadcast_to-", "full", "ones", "zeros")  # With ``full_like`` and the others.
_XARRAYS_GATHERERS = ("xarray.core.dataarray", "xarray.core.dataset")
"""Their last task takes a list with the blocks of each variable."""

_WIDEST_ITEM_BYTES = 8
_MANY_BLOCKS = 12
"""With fewer blocks, stock finishes a reduction before we could plan a scan of their whole."""


class _Whole(NamedTuple):
    """A layer of one block that has all of an array, and the chunks that stock has the array in."""

    name: str
    chunks: Chunks
    is_transposed: bool = False

    @property
    def key(self) -> tuple[str | int, ...]:
        return self.name, *[0] * len(self.chunks)

    @property
    def recipe(self) -> Recipe:
        return Recipe(TaskRef(self.key), self.chunks, self.is_transposed)


class Wholes:
    """Makes small results in one task each, and turns their layers into slices of those.

    Dask culls the slices unless something still takes them.
    """

    def __init__(self, graph: HighLevelGraph, decisions: Decisions) -> None:
        self._graph, self._settings = graph, decisions.settings
        self._tracer = decisions.tracer or Tracer(graph, decisions.settings)
        unfused = decisions.dependencies.keys() - decisions.fusions.keys()
        self._reductions = {n: match for n, match in decisions.matches.items() if n in unfused}
        """The reductions that are not fused with a read."""
        self._needs = decisions.dependencies | {n: {m.source} for n, m in self._reductions.items()}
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
        name = f"zarr-whole-{tokenize(scan.token, output.name)}"
        scan.add_output(replace(output, name=name, chunks=_in_one_block(output.chunks)))
        chunks = tuple((1,) if axis is None else output.chunks[axis] for axis in output.key_axes)
        chunks = (*((length,) for length in output.leading), *chunks[len(output.leading) :])
        self._replace_by_parts(output.name, _Whole(name, chunks))

    def extend(self) -> None:
        """Do the steps, moves and reductions that follow on the wholes, and hand those to ``compute``."""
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
        is_known = name in self._reductions or type(layer) is Blockwise or is_overlap(layer)
        return bool(is_named) or is_known

    def _whole_of(self, name: str, depth: int = 0) -> _Whole | None:
        """Return a layer's whole, adding its tasks the first time; or None if it cannot have one."""
        if name not in self._wholes and self._has_a_rule(name) and depth <= MAX_STEPS:
            self._wholes[name] = None  # Unless all that follows succeeds.
            each = {other: self._whole_of(other, depth + 1) for other in self._needs[name]}
            inputs = {other: whole for other, whole in each.items() if whole}
            if inputs:
                rule = self._add_reduction if name in self._reductions else self._add_step
                outcome_of(partial(rule, name, inputs))
        return self._wholes.get(name)

    def _has_a_rule(self, name: str) -> bool:
        layer = self._graph.layers.get(name)
        if layer is None or layer.annotations or name not in self._wholly_used:
            return False
        is_move = type(layer) is MaterializedLayer and str(name).startswith(_MOVES)
        return is_move or type(layer) is Blockwise or name in self._reductions

    def _add_step(self, name: str, wholes: Mapping[str, _Whole]) -> None:
        """Do a move or a step on whole arrays, or raise."""
        layer = self._graph.layers[name]
        inputs = {
            other: wholes[other].recipe if other in wholes else self._recipe_at_hand(other)
            for other in self._needs[name]
        }
        rule = recipes.stepped if type(layer) is Blockwise else recipes.moved
        task, chunks, is_transposed = rule(name, layer, inputs)
        # Without axes, stock gives a scalar.
        if not chunks or not self._is_small(map(sum, chunks)):
            raise unknown(name)
        needs = sorted(key[0] for key in task.dependencies)
        whole = _Whole(f"zarr-whole-{tokenize(name, needs)}", chunks, is_transposed)
        self.layers[whole.name] = MaterializedLayer({whole.key: task.substitute({}, key=whole.key)})
        self.dependencies[whole.name] = set(needs)
        self._replace_by_parts(name, whole)

    def _recipe_at_hand(self, name: str) -> Recipe:
        """Return the recipe for a layer that is constant or has only one block, or raise."""
        if str(name).startswith(_CONSTANTS):
            return recipes.filled(name, self._tracer.in_place(name))
        if block_count(self._graph.layers[name]) > 1:
            raise unknown(name)
        return _Whole(name, self._as_declared(name).chunks).recipe

    def _add_reduction(self, name: str, wholes: Mapping[str, _Whole]) -> None:
        """Answer a reduction of a whole by a scan of that one block, or raise."""
        source = self._reductions[name].source
        whole = wholes[source]
        if prod(map(len, whole.chunks)) < _MANY_BLOCKS:
            raise unknown(name)
        dtype = self._as_declared(source).view.dtype
        view = ArrayView.of(Computed(whole.name, _in_one_block(whole.chunks), dtype))
        one_input = OneInput(source, Lineage(view, whole.chunks), "it takes another array too")
        output = self._reductions[name].fuse(one_input).output
        request = output.request
        if changes_layout(request) or not self._is_small(request.aggregation.result_shape):
            raise unknown(name)
        scan = ScanGraph([request], request.scan)
        if self.suits(output):
            self.add(scan, output)
        else:
            scan.add_output(output)
        self.layers |= scan.layers
        self.dependencies |= scan.dependencies

    def _as_declared(self, name: str) -> Lineage:
        """Return a layer's blocks as a source. Raise unless they are proved to be as it declares."""
        return self._tracer.computed(name, "its blocks may not be as they declare")

    def _finalize(self, name: str, layer: Layer) -> None:
        """Give ``compute`` each whole as its array's only block, which Dask then copies."""
        key, task = next(iter(layer.items()))
        if len(layer) > 1 or type(task) is not Task:
            return
        if task.func is finalize:
            gathered = self._in_one_piece(task.args[0])
        elif getattr(task.func, "__module__", None) in _XARRAYS_GATHERERS:
            gathered = List(*map(self._in_one_piece, items_of(task.args[0])))
        else:
            return
        shorter = Task(key, task.func, gathered, *task.args[1:], **task.kwargs)
        if shorter.dependencies != task.dependencies:
            self.layers[name] = MaterializedLayer({key: shorter})
            self.dependencies[name] = {block[0] for block in shorter.dependencies}

    def _in_one_piece(self, nested_blocks: object) -> object:
        """Return a list of just the whole, if these are all the blocks of one; or else the blocks."""
        blocks = leaves(nested_blocks)
        whole = self._whole_of(blocks[0][0]) if blocks and type(blocks[0]) is tuple else None
        if whole and blocks == block_keys(blocks[0][0], whole.chunks):
            return List(TaskRef(whole.key))
        return nested_blocks

    def _replace_by_parts(self, name: str, whole: _Whole) -> None:
        """Make a layer's blocks parts of its whole, for any task that still takes them."""
        axes = tuple(range(len(whole.chunks)))
        arguments = TaskRef(whole.key), None, ArraySliceDep(whole.chunks), axes
        self.layers[name] = blockwise(_copied, name, axes, *arguments, numblocks={})
        self.dependencies[name], self._wholes[name] = {whole.name}, whole


def _in_one_block(chunks: Chunks) -> Chunks:
    return tuple((sum(sizes),) for sizes in chunks)


def _copied(whole: HostArray, index: tuple[slice, ...]) -> HostArray:
    """Return a copy, since a later function may change its block, and others share the whole.

    It keeps the whole's memory order, as stock's block would have it.
    """
    return whole[index].copy("K")
