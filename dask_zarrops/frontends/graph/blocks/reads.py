"""Reading blocks with this package's reader, with the steps that follow folded in where that is free."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import zarr
from dask.array.core import getter
from dask.base import tokenize
from dask.blockwise import Blockwise
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from dask_zarrops.execute.slicer import BlockSlicer
from dask_zarrops.frontends.graph.blocks.slices import Slabs, slices_of, with_operands
from dask_zarrops.frontends.graph.choosing.decisions import Decisions
from dask_zarrops.frontends.graph.choosing.usage import (
    INDEXING,
    listed_tasks,
    takes_little,
    usage_of,
)
from dask_zarrops.frontends.graph.layers.gatherings import gathered_keys
from dask_zarrops.frontends.graph.layers.overlaps import is_overlap
from dask_zarrops.frontends.graph.layers.reads import array_of, may_read_zarr, order_of
from dask_zarrops.frontends.graph.layers.takes import is_take
from dask_zarrops.frontends.graph.layers.totals import is_accumulation
from dask_zarrops.frontends.graph.layers.windows import rolling_layers
from dask_zarrops.frontends.graph.match.devices import holds_cupy
from dask_zarrops.frontends.graph.rewriting.draft import Change, Draft
from dask_zarrops.frontends.graph.tasks import (
    Unfusable,
    ancestors,
    block_keys,
    consumers_in,
    declared_by,
    descendants,
    is_finalize,
    outcome_of,
)
from dask_zarrops.frontends.graph.tracing.lineage import Lineage
from dask_zarrops.frontends.graph.tracing.rims import blocks_of
from dask_zarrops.frontends.graph.tracing.steps import MAX_STEPS
from dask_zarrops.frontends.graph.tracing.tracer import Tracer
from dask_zarrops.frontends.graph.vocabulary import source_text, steps_of
from dask_zarrops.plan.blocks import BlockGrid
from dask_zarrops.plan.nodes.carried import Carried
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.planner.costs.comparison import (
    blocks_decode_more,
    distinct_bytes,
    is_read_in_one_task,
)
from dask_zarrops.planner.costs.outlines import is_worth_looking_at
from dask_zarrops.planner.windows import workload_of_blocks
from dask_zarrops.storage.equivalence import reason_to_use_zarr

_MOVES = ("getitem-", "shuffle-", "vindex-", "rechunk-", "concatenate-", "stack-", "coarsen-")
_REORDERINGS = ("transpose-", "swapaxes-")
"""After these, stock's blocks are views in another memory order, which a function may count on."""


class ReadRewriter:
    """Replaces the outermost layers that are views of stored arrays with reads of those views."""

    def __init__(self, draft: Draft, decisions: Decisions) -> None:
        self._draft, self._decisions = draft, decisions
        self._tracer = Tracer(draft.original, decisions.settings, for_blocks=True)
        self._rolling = rolling_layers(draft.original)
        self._with_neighbours = set(filter(self._looks_at_neighbours, draft.live()))
        # A slab is read even for one of its blocks, so it must have none that stock would cull.
        after_slabs = descendants(consumers_in(draft.needs), self._with_neighbours)
        self._usage = usage_of(draft.layers, draft.needs, draft.outputs, exact=after_slabs)
        self._used = self._usage.blocks.keys() & draft.layers.keys()
        self._with_neighbours &= self._used
        self._consumers = consumers_in({name: draft.needs[name] for name in self._used})
        self._reads: dict[str, str] = {}
        """The reads that may be replaced, each with the memory order of its blocks."""
        self._lookups = set(filter(self._is_lookup, self._used))
        self._foldable: set[str] = set()
        """The reads that may also do the steps that follow."""

    def rewrite(self) -> None:
        draft = self._draft
        for name in self._used:
            if (array := array_of(draft.original, draft.layers[name])) is None:
                continue
            if order := draft.attempt(name, "reading", partial(self._order_of, name, array)):
                self._reads[name] = order
                may_fuse = self._decisions.settings.fuses_tasks
                if may_fuse and order == "C" and not self._decisions.may_be_overwritten({name}):
                    self._foldable.add(name)
        for name, reading in list(self._outermost()):
            if isinstance(reading, Slabs):
                self._replace_by_slabs(name, reading)
            else:
                self._replace(name, reading)

    def _outermost(self) -> Iterator[tuple[str, Lineage | Slabs]]:
        """Yield the first layer that can be read directly, on each path down from the results."""
        draft, candidates = self._draft, self._candidates()
        seen, pending = set[str](), sorted(draft.outputs, key=str) if candidates else []
        while pending:
            if (name := pending.pop()) in seen or name not in self._used:
                continue
            seen.add(name)
            reading = outcome_of(partial(self._lineage, name)) if name in candidates else None
            if isinstance(reading, Lineage | Slabs):
                yield name, reading
                pending += sorted(source.token for source in reading.view.computed)
            else:
                pending += sorted(draft.needs[name], key=str)

    def _order_of(self, name: str, array: Any) -> str:
        """Return the memory order of a read's blocks, or raise Unfusable if it has to stay as it is."""
        layer: Any = self._draft.layers[name]
        (stored,) = self._tracer.trace(name).view.stored
        is_zarrs = isinstance(array, zarr.Array)
        if is_zarrs and (reason := reason_to_use_zarr(array, stored.layout)):
            raise Unfusable(reason)
        if holds_cupy(layer) or (is_zarrs and layer.task.kwargs):
            raise Unfusable("its blocks are not NumPy arrays")
        if not is_zarrs and self._is_little_used(name):
            raise Unfusable(
                "so little of its file is read that looking up its chunks would not pay"
            )
        return order_of(array)

    def _is_little_used(self, name: str) -> bool:
        """Whether few of a layer's blocks are wanted, or only a slice that takes few of them."""
        layers = self._draft.layers
        users, count = self._consumers[name], len(layers[name])
        are_thin = (
            str(user).startswith("getitem-") and not is_worth_looking_at(count, len(layers[user]))
            for user in users
        )
        return self._usage.is_thin(name) or (bool(users) and all(are_thin))

    def _candidates(self) -> set[str]:
        """The reads, and the layers that by their names alone may be views of those.

        It climbs a level at a time, to the layers whose inputs are all known to be such, or constant,
        or looked up by a list, as a climatology is, or made from neighbouring blocks.
        """
        draft = self._draft
        roots = {n for n in self._used if not draft.needs[n] and type(draft.layers[n]) is Blockwise}
        starts = self._lookups | self._with_neighbours
        level = self._foldable | starts
        candidates, known = set(self._reads) | starts, level | (roots - self._reads.keys())
        for _ in range(MAX_STEPS):
            users = {user for name in level for user in self._consumers.get(name, ())}
            level = {n for n in users - known if draft.needs[n] <= known and self._may_fold(n)}
            candidates |= level
            known |= level
            if not level:
                break
        return candidates

    def _is_lookup(self, name: str) -> bool:
        layer = self._draft.layers[name]
        is_listed = str(name).startswith("getitem-") and type(layer) is MaterializedLayer
        return is_listed and is_take(name, layer) and self._may_fold(name)

    def _looks_at_neighbours(self, name: str) -> bool:
        """Whether a layer may end a rolling window, a running total or an overlap."""
        layer = self._draft.layers[name]
        is_trim = type(layer) is Blockwise and str(name).startswith("_trim-")
        return name in self._rolling or is_trim or is_overlap(layer) or is_accumulation(name, layer)

    def _may_fold(self, name: str) -> bool:
        layers = self._draft.layers
        if type(layer := layers[name]) is Blockwise:
            is_joined = len(layer) > 1 and all(map(is_finalize, self._consumers[name] or [name]))
            return is_joined or not str(name).startswith(_REORDERINGS)
        if not str(name).startswith(_MOVES) or self._usage.is_thin(name):
            return False
        return not any(takes_little(layer, layers.get(other)) for other in self._draft.needs[name])

    def _lineage(self, name: str) -> Lineage | Slabs | None:
        """Return how to read a layer directly, or None if it is better made from the ones below it."""
        if name in self._reads:
            return self._tracer.trace(name)
        draft = self._draft
        within = ancestors(draft.needs, [name])
        if not within.isdisjoint(self._with_neighbours):
            return self._slabs(name)
        looks_up = not within.isdisjoint(self._lookups)
        is_hopeless = self._decisions.tracer.has_given_up(name)
        if not looks_up and (is_hopeless or not self._may_read_together(name, within)):
            return None  # Found without tracing it again, which takes time for each task.
        lineage = self._tracer.trace(name)
        if looks_up:
            within = self._replaced_by(name, lineage)
            if not self._may_read_together(name, within):
                return None
        elif lineage.view.computed:
            return None  # Dask's own tasks take them as well, and need not be listed.
        shape = lineage.view.shape
        is_broadcast = any(
            source_axis is None and len(span) > 1
            for segment in lineage.view.segments
            for read in segment.inputs
            for source_axis, span in zip(read.axes, segment.box)
        )
        is_plain = shape and all(shape) and not (lineage.reorderings or is_broadcast)
        if not is_plain or self._decodes_more(lineage, BlockGrid.side_by_side(lineage.chunks)):
            return None
        unknown = self._decisions.unknown_functions
        if _may_read_later(lineage, within) and unknown.after([name], draft.layers.keys()):
            return None
        return lineage

    def _slabs(self, name: str) -> Slabs | None:
        """Return how to read a layer whose blocks depend on their neighbours, if that pays."""
        draft = self._draft
        if self._usage.is_thin(name) or self._decisions.settings.is_handed_back:
            return None
        lineage, blocks = blocks_of(self._tracer, name)
        within = self._replaced_by(name, lineage)
        if not lineage.reads or not lineage.reads <= self._foldable:
            return None
        if not (blocks.overlaps or any(isinstance(node, Carried) for node in lineage.view.nodes)):
            return None
        # Stock's rolling windows take far longer than to compute their values again.
        steps = within & descendants(self._consumers, lineage.reads)
        if within.isdisjoint(self._rolling) and self._is_shared(name, steps, within):
            return None
        if self._decisions.unknown_functions.after(lineage.reads, draft.layers.keys()):
            return None
        if (used := self._usage.box_of(name, blocks.counts)) is None:
            return None
        slabs = Slabs.of(lineage, blocks, used, self._decisions.settings)
        tasks = sum(listed_tasks(draft.layers[other]) for other in steps)
        spared = tasks * prod(slabs.blocks.counts) // prod(blocks.counts)
        return None if self._decodes_more(lineage, slabs.grid, spared) else slabs

    def _replaced_by(self, name: str, lineage: Lineage) -> set[str]:
        """Return a layer and those below it, down to the operands that Dask still computes."""
        operands: dict[str, set[str]] = {source.token: set() for source in lineage.view.computed}
        return ancestors(self._draft.needs | operands, [name]) - operands.keys()

    def _is_shared(self, name: str, steps: set[str], within: set[str]) -> bool:
        """Whether any of the steps to a layer is also wanted outside it."""
        outputs = self._draft.outputs
        return any(n in outputs or not self._consumers[n] <= within for n in steps - {name})

    def _may_read_together(self, name: str, within: set[str]) -> bool:
        """Whether these layers serve only this one. What is shared would be read and computed twice."""
        draft = self._draft
        reads = {other for other in within if may_read_zarr(draft.layers[other])}
        if self._is_shared(name, {n for n in within if draft.needs[n] or n in reads}, within):
            return False
        rechunks = {other for other in within if str(other).startswith("rechunk-")}
        return reads <= self._foldable and not self._cut_through_chunks(rechunks)

    def _cut_through_chunks(self, rechunks: set[str]) -> bool:
        """Whether these layers are one rechunk whose blocks would decode chunks more often.

        What they declare shows that far sooner than their tasks do.

        Of several rechunks, a later one may put together again what an earlier one has cut.
        """
        inputs = {name for rechunk in rechunks for name in self._draft.needs[rechunk]}
        if len(inputs - rechunks) != 1 or len(rechunks - inputs) != 1:
            return False
        (last,) = rechunks - inputs
        if not (declared := declared_by(self._draft.layers[last])):
            return False
        source = self._tracer.trace(*inputs - rechunks)
        fits = tuple(map(sum, declared["chunks"])) == source.view.shape
        return fits and self._decodes_more(source, BlockGrid.side_by_side(declared["chunks"]))

    def _decodes_more(self, lineage: Lineage, blocks: BlockGrid, spared_tasks: int = 0) -> bool:
        reads = [(read.view, read.chunks) for read in map(self._tracer.trace, lineage.reads)]
        return blocks_decode_more(
            lineage.view, blocks, reads, self._decisions.settings, spared_tasks
        )

    def _replace(self, name: str, lineage: Lineage) -> None:
        """Make the layer slices of its view."""
        draft, view = self._draft, lineage.view
        is_handed_on = name in draft.outputs or not self._consumers[name] <= draft.only_look
        order = self._reads.get(name, "C") if is_handed_on else None
        decoded = 0 if name in self._reads else distinct_bytes(view)
        slicer_key = self._hold(name, lineage, order, decoded)
        if view.computed:
            layer = with_operands(name, slicer_key, view, BlockGrid.side_by_side(lineage.chunks))
        else:
            layer = slices_of(name, slicer_key, lineage.chunks)
        self._put(name, layer, [slicer_key, *(source.token for source in view.computed)])
        self._read_into_result(name, slicer_key, lineage, decoded)

    def _replace_by_slabs(self, name: str, slabs: Slabs) -> None:
        slicer_key = self._hold(name, slabs.lineage, None, 0)
        middle = f"zarr-slab-{tokenize(slicer_key, slabs.together, repr(slabs.used))}"
        operands = (source.token for source in slabs.view.computed)
        self._put(
            middle,
            with_operands(middle, slicer_key, slabs.view, slabs.grid),
            [slicer_key, *operands],
        )
        self._put(name, slabs.cut_up(name, middle), [middle])

    def _hold(self, name: str, lineage: Lineage, order: str | None, decoded_bytes: int) -> str:
        """Add the one task that holds a layer's view for all its blocks, and return its key."""
        draft, view = self._draft, lineage.view
        awaited = sorted(self._awaited(name, lineage))
        slicer_key = f"zarr-source-{tokenize(name, order, awaited)}"
        workload = workload_of_blocks(view, self._decisions.settings)
        slicer = DataNode(
            slicer_key, BlockSlicer(view, order, workload, decoded_bytes / prod(view.shape))
        )
        results = [TaskRef(key) for other in awaited for key in self._result_keys(other)]
        task = Task(slicer_key, _first, slicer, *results) if awaited else slicer
        self._put(slicer_key, MaterializedLayer({slicer_key: task}), awaited)
        for node in view.sources(Reduce):
            text = f"{node.statistic.label} of each window of {source_text(node.inputs[0].inputs)}"
            draft.note(name, Change.COARSENED, text)
        text = source_text(view.inputs)
        if steps := steps_of(view):
            text += f", with {', '.join(steps)}"
        draft.note(name, Change.READ, text)
        return slicer_key

    def _put(self, name: str, layer: Layer, needs: list[str]) -> None:
        layer.annotations = None
        self._draft.put(name, layer, needs)

    def _read_into_result(
        self, name: str, slicer_key: str, lineage: Lineage, decoded_bytes: int
    ) -> None:
        """Spare ``compute`` copying the blocks together, which takes one thread as long as the read."""
        draft, view = self._draft, lineage.view
        is_quick = is_read_in_one_task(view, decoded_bytes, self._decisions.settings)
        users = self._consumers[name]
        if not is_quick or len(users) != 1 or name in draft.outputs or self._reads.get(name) == "F":
            return
        (user,) = users
        layer = draft.layers[user]
        if is_finalize(user) and gathered_keys(layer) == block_keys(name, lineage.chunks):
            (key,) = layer
            index = DataNode(None, (slice(None),) * len(view.shape))
            whole = Task(key, getter, TaskRef(slicer_key), index)
            draft.put(user, MaterializedLayer({key: whole}), [slicer_key])

    def _awaited(self, name: str, lineage: Lineage) -> Iterator[str]:
        """Yield the reductions that must end before a layer is read, or idle threads would read ahead."""
        draft = self._draft
        for other, reads in self._decisions.rereads.items():
            if reads.isdisjoint(lineage.reads) or name in ancestors(draft.needs, [other]):
                continue
            later = descendants(self._consumers, [other])
            is_indexed = any(str(user).startswith(INDEXING) for user in later)
            may_be_culled = is_indexed or self._decisions.settings.is_handed_back
            is_small = self._decisions.fusions[other].output.request.result_fits_a_task
            if len(draft.layers[other]) == 1 or (is_small and not may_be_culled):
                yield other

    def _result_keys(self, name: str) -> list[object]:
        return sorted(self._draft.layers[name].get_output_keys(), key=str)


def _may_read_later(lineage: Lineage, layers: set[str]) -> bool:
    """Whether we could read a chunk later than stock does, as after a rechunk or if it is used twice."""
    if any(str(name).startswith("rechunk-") for name in layers):
        return True
    inputs = [read for segment in lineage.view.segments for read in segment.inputs]
    uses = [read.source.token for read in inputs]
    return len(set(uses)) < len(uses) or any(read.has_picks for read in lineage.view.all_inputs)


def _first(slicer: BlockSlicer, *_: object) -> BlockSlicer:
    return slicer
