"""Making a small result, and the steps after it, in one task each instead of one for each block.

Dask takes about as long over a task as we take to reduce a megabyte, and xarray leaves an anomaly
in a block for each time step. So the steps after a scan could cost far more than the scan.
See ``recipes`` for the words *whole* and *move*.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from dask.base import tokenize
from dask.blockwise import Blockwise, blockwise
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.layers import ArraySliceDep

from dask_zarrops.execute.scans.graph import ScanGraph
from dask_zarrops.frontends.graph.choosing.decisions import Decisions
from dask_zarrops.frontends.graph.choosing.usage import from_the_results
from dask_zarrops.frontends.graph.layers.gatherings import is_gathering, with_wholes
from dask_zarrops.frontends.graph.match.matches import OneInput
from dask_zarrops.frontends.graph.rewriting import recipes
from dask_zarrops.frontends.graph.rewriting.draft import Draft
from dask_zarrops.frontends.graph.rewriting.recipes import Recipe
from dask_zarrops.frontends.graph.tasks import (
    ancestors,
    block_count,
    block_keys,
    outcome_of,
    outline_of,
    unknown,
)
from dask_zarrops.frontends.graph.tracing.lineage import Lineage
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.sources import Chunks, Computed
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.costs.outlines import is_worth_planning
from dask_zarrops.planner.requests import Output, has_room_for
from dask_zarrops.planner.sharing import changes_layout

# Names only say which layers are worth a look. The tasks are checked before any is replaced.
_MOVES = ("concatenate-", "getitem-", "rechunk-", "stack-")
_CONSTANTS = ("broadcast_to-", "full", "ones", "zeros")  # With ``full_like`` and the others.


class Wholes:
    """Makes small results in one task each, and turns their layers into slices of those.

    Dask culls the slices unless something still takes them.
    """

    def __init__(self, draft: Draft, decisions: Decisions) -> None:
        self._draft, self._graph, self._decisions = draft, draft.original, decisions
        unfused = decisions.dependencies.keys() - decisions.fusions.keys()
        self._reductions = {n: match for n, match in decisions.matches.items() if n in unfused}
        """The reductions that are not fused with a read."""
        self._needs = decisions.dependencies | {n: {m.source} for n, m in self._reductions.items()}
        later = ancestors({name: self._needs[name] for name in unfused}, decisions.outputs)
        self._wholly_used = set(filter(decisions.usage.is_all_used, later))
        """The layers after the scans that every block is used of."""
        self._wholes: dict[str, Recipe] = {}

    def suits(self, output: Output) -> bool:
        """Whether a result is small, has several blocks, and is used whole.

        Each block will wait for every tile, so to use only some would cost more than before.
        """
        is_small = self._is_small(output.request.aggregation.result_shape)
        has_blocks = len(self._graph.layers[output.name]) > 1
        # Its keys must be the places of its blocks.
        is_grid = not (output.raveled or output.stock_indices)
        return is_small and has_blocks and is_grid and output.name in self._wholly_used

    def add(self, scan: ScanGraph, output: Output) -> None:
        """Have a scan give a result as a whole."""
        assert output.chunks is not None
        name = f"zarr-whole-{tokenize(scan.token, output.name)}"
        scan.add_output(replace(output, name=name, chunks=_in_one_block(output.chunks)))
        self._replace_by_parts(output.name, Recipe.at_hand(name, output.stocks_chunks))

    def extend(self) -> None:
        """Do the steps, moves and reductions that follow on the wholes, and hand those to ``compute``."""
        if not self._wholes:
            return
        for name in reversed(from_the_results(self._needs)):
            layer = self._graph.layers.get(name)
            if layer is None or layer.annotations or name not in self._wholly_used:
                continue
            if name in self._wholes or self._wholes.keys().isdisjoint(self._needs[name]):
                continue
            if is_gathering(layer):
                outcome_of(partial(self._gather, name, layer))
            elif name in self._reductions:
                outcome_of(partial(self._add_reduction, name))
            elif type(layer) is Blockwise or _is_move(name, layer):
                outcome_of(partial(self._add_step, name))

    def _is_small(self, shape: Iterable[int]) -> bool:
        settings = self._decisions.settings
        # A task holds a whole twice, in its parts and joined, or beside the operands of a step.
        return has_room_for(shape, min(settings.batch_bytes, settings.task_bytes // 4))

    def _add_step(self, name: str) -> None:
        """Do a move or a step on whole arrays, or raise."""
        layer = self._graph.layers[name]
        inputs = {other: self._recipe_for(other) for other in self._needs[name]}
        rule = recipes.stepped if type(layer) is Blockwise else recipes.moved
        task, chunks, is_transposed = rule(name, layer, inputs)
        # Without axes, stock gives a scalar.
        if not chunks or not self._is_small(map(sum, chunks)):
            raise unknown(name)
        needs = sorted(key[0] for key in task.dependencies)
        whole = Recipe.at_hand(f"zarr-whole-{tokenize(name, needs)}", chunks, is_transposed)
        key = whole.task.key
        self._draft.put(whole.layer, MaterializedLayer({key: task.substitute({}, key=key)}), needs)
        self._replace_by_parts(name, whole)

    def _recipe_for(self, name: str) -> Recipe:
        """Return the recipe for a layer that has a whole, is constant or is one block; or raise."""
        if name in self._wholes:
            return self._wholes[name]
        if str(name).startswith(_CONSTANTS):
            return recipes.filled(name, self._decisions.tracer.in_place(name))
        if block_count(self._graph.layers[name]) > 1:
            raise unknown(name)
        return Recipe.at_hand(name, self._as_declared(name).chunks)

    def _add_reduction(self, name: str) -> None:
        """Answer a reduction of a whole by a scan of that one block, or raise."""
        source = self._reductions[name].source
        whole = self._wholes[source]
        if not is_worth_planning(outline_of(self._graph.layers[source])):
            raise unknown(name)
        dtype = self._as_declared(source).view.dtype
        view = ArrayView.of(Computed(whole.layer, _in_one_block(whole.chunks), dtype))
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
        self._draft.put_all(scan)

    def _as_declared(self, name: str) -> Lineage:
        """Return a layer's blocks as a source. Raise unless they are proved to be as it declares."""
        return self._decisions.tracer.computed(name, "its blocks may not be as they declare")

    def _gather(self, name: str, layer: Layer) -> None:
        task = with_wholes(layer, self._key_for)
        if task.dependencies != layer[task.key].dependencies:
            needs = {block[0] for block in task.dependencies}
            self._draft.put(name, MaterializedLayer({task.key: task}), needs)

    def _key_for(self, blocks: list[Any]) -> Any:
        """Return the key of a whole, if these are all of its blocks."""
        whole = self._wholes.get(blocks[0][0]) if blocks and type(blocks[0]) is tuple else None
        if whole and blocks == block_keys(blocks[0][0], whole.chunks):
            return whole.task.key
        return None

    def _replace_by_parts(self, name: str, whole: Recipe) -> None:
        """Make a layer's blocks parts of its whole, for any task that still takes them."""
        axes = tuple(range(len(whole.chunks)))
        arguments = whole.task, None, ArraySliceDep(whole.chunks), axes
        layer = blockwise(_copied, name, axes, *arguments, numblocks={})
        self._draft.put(name, layer, [whole.layer])
        self._wholes[name] = whole


def _is_move(name: str, layer: Layer) -> bool:
    return type(layer) is MaterializedLayer and str(name).startswith(_MOVES)


def _in_one_block(chunks: Chunks) -> Chunks:
    return tuple((sum(sizes),) for sizes in chunks)


def _copied(whole: HostArray, index: tuple[slice, ...]) -> HostArray:
    """Return a copy, since a later function may change its block, and others share the whole.

    It keeps the whole's memory order, as stock's block would have it.
    """
    return whole[index].copy("K")
