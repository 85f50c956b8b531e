"""Tracing a layer back to the stored values that it is made of, and lining up its operands."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from math import isnan, prod

import numpy as np
from dask.array.core import Array
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.utils import M, format_bytes

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.layers import assignments, overlaps, reads, reshapes, takes
from dask_zarrops.frontends.graph.layers.coarsening import is_coarsening
from dask_zarrops.frontends.graph.layers.elementwise import common_chunks
from dask_zarrops.frontends.graph.layers.totals import is_accumulation
from dask_zarrops.frontends.graph.layers.windows import rolling_layers
from dask_zarrops.frontends.graph.match.matches import Fusion
from dask_zarrops.frontends.graph.match.reductions import is_reduction, match_at
from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Operand,
    Unfusable,
    blockwise_call,
    declared_by,
    first_call,
    plain_layer,
    unknown,
)
from dask_zarrops.frontends.graph.tracing import along, coarsening, moves, rims, steps
from dask_zarrops.frontends.graph.tracing.declarations import Declarations
from dask_zarrops.frontends.graph.tracing.lineage import (
    BROADCAST_NODE,
    UNKNOWN_SIZE,
    Lineage,
    reads_of,
    spread,
)
from dask_zarrops.frontends.graph.vocabulary import user_word
from dask_zarrops.kernels.blocks import native
from dask_zarrops.plan.nodes.map_blocks import MapBlocks
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.plan.sources import Computed, Node
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.costs.comparison import is_read_many_times

_REORDERED_APART = "it combines arrays that were reshaped or masked differently"


class Tracer:
    """Finds the lineage of each layer of one graph, at most once."""

    def __init__(
        self,
        graph: HighLevelGraph,
        settings: Settings,
        for_blocks: bool = False,
        may_call: Callable[[str], bool] | None = None,
        reads_tables: bool = False,
        staged: frozenset[str] = frozenset(),
    ) -> None:
        """With ``for_blocks`` the views will be read block by block, so no reduction runs inside them.

        ``may_call`` says whether a layer's function, which we do not know, may run inside a task.
        With ``reads_tables``, even a stored array that is looked up many times is read by our tasks.
        The ``staged`` layers are only ever taken as Dask's blocks.
        """
        self.graph, self.settings, self.for_blocks = graph, settings, for_blocks
        self.may_call, self._reads_tables = may_call, reads_tables
        self.staged, self._has_left_a_table = staged, False
        self._lineages: dict[str, Lineage | Unfusable] = {}
        self._fusions: dict[str, Fusion | Unfusable] = {}
        self._declarations = Declarations(graph, partial(_is_as_declared, graph, self._lineages))

    def staging(self, names: set[str]) -> "Tracer":
        """Return a fresh tracer that takes these layers too only as Dask's blocks."""
        return Tracer(self.graph, self.settings, may_call=self.may_call, staged=self.staged | names)

    def trace(self, name: str) -> Lineage:
        """Return a layer's lineage, or raise Unfusable unless it is made from a stored array."""
        try:
            lineage = self._traced(name)
            if not lineage.reads:
                raise Unfusable(lineage.reason)
        except Unfusable:
            if self._has_left_a_table and not self.for_blocks:
                return self._table_reader.trace(name)  # The table may be all that there is to read.
            raise
        for read in lineage.view.inputs:
            is_whole = not read.has_picks and prod(read.source.shape) >= prod(lineage.view.shape)
            size = prod(read.source.shape) * read.dtype.itemsize
            if isinstance(read.source, Computed) and is_whole and size > self.settings.task_bytes:
                raise Unfusable(
                    f"{user_word(read.source.token)} is as large as the array itself, and at "
                    f"{format_bytes(size)} it is over zarrops.task-memory"
                )
        return lineage

    def fusion(self, name: str) -> Fusion:
        """Return the reduction that ends in a layer, as a request to a scan."""
        if name not in self._fusions:
            try:
                self._fusions[name] = match_at(self.graph, name, self.settings).fuse(self)
            except Unfusable as reason:
                self._fusions[name] = Unfusable(*reason.args)
        if isinstance(fusion := self._fusions[name], Unfusable):
            raise Unfusable(*fusion.args)
        return fusion

    def has_given_up(self, name: str) -> bool:
        """Whether a layer has been traced, and is not a view of stored arrays."""
        outcome = self._lineages.get(name)
        return isinstance(outcome, Unfusable) or (outcome is not None and not outcome.reads)

    def nodes_behind(self, name: str) -> set[str]:
        """Return the tokens of the nodes that a layer has been found to be made of, if it was traced."""
        tokens = self._table_reader.nodes_behind(name) if self._has_left_a_table else set()
        if isinstance(lineage := self._lineages.get(name), Lineage):
            tokens |= {node.token for node in lineage.view.nodes}
        return tokens

    def operands(self, layer: Blockwise, call: Invocation) -> list[Lineage]:
        """Return the arrays that a layer takes, each broadcast to the layer's axes and chunks."""
        operands, order = call.operands, tuple(layer.output_indices)
        for operand in operands:
            indices = set(operand.indices)
            has_repeats = len(indices) < len(operand.indices)
            if operand.name in layer.io_deps or has_repeats or indices - set(order):
                raise unknown(layer.output)
        lineages = [self.operand(operand.name) for operand in operands]
        if any(lineage.reorderings for lineage in lineages):
            return self._reordered_operands(operands, lineages, order)
        chunks = common_chunks(layer, call, [lineage.chunks for lineage in lineages])
        size = prod(map(sum, chunks))
        full_sized = [lineage for lineage in lineages if prod(lineage.view.shape) == size]
        for number, (operand, lineage) in enumerate(zip(operands, lineages)):
            if not _may_be_broadcast(lineage, size, full_sized):
                lineages[number] = self.computed(operand.name, BROADCAST_NODE)
        return [
            spread(lineage, [o.indices.index(i) if i in o.indices else None for i in order], chunks)
            for o, lineage in zip(operands, lineages)
        ]

    def side_by_side(self, names: Sequence[str]) -> list[Lineage]:
        """Return the lineages of arrays whose blocks are paired in order. They must line up exactly."""
        lineages = [self.operand(name) for name in names]
        if not any(lineage.reads for lineage in lineages):
            raise Unfusable(lineages[0].reason)
        if len({repr(lineage.arrangement) for lineage in lineages}) > 1:
            raise Unfusable(_REORDERED_APART)
        return lineages

    def as_table(self, name: str, lineage: Lineage) -> Lineage:
        """Return a layer that is looked up again and again as an operand, which Dask reads only once."""
        if lineage.reads and not self._reads_tables:
            with suppress(Unfusable):
                lineage, self._has_left_a_table = self.computed(name, lineage.reason), True
        return lineage

    @cached_property
    def _rolling_layers(self) -> set[str]:
        return rolling_layers(self.graph)

    @cached_property
    def _table_reader(self) -> "Tracer":
        return Tracer(
            self.graph, self.settings, may_call=self.may_call, reads_tables=True, staged=self.staged
        )

    def _traced(self, name: str) -> Lineage:
        if name not in self._lineages:
            try:
                self._lineages[name] = self._rule_for(name, plain_layer(self.graph, name))
            except Unfusable as reason:
                self._lineages[name] = Unfusable(*reason.args)
        outcome = self._lineages[name]
        if isinstance(outcome, Unfusable):
            raise Unfusable(*outcome.args)
        return outcome

    def operand(self, name: str) -> Lineage:
        """Return a layer's lineage, or else its blocks as an operand that Dask computes first.

        Steps on such an operand are left to Dask too, until it is broadcast or looked up.
        """
        try:
            lineage = self._traced(name)
        except Unfusable as reason:
            return self.computed(name, str(reason))
        view = lineage.view
        if not view.computed or view.stored or (len(view.segments) == 1 and not view.depth):
            return lineage
        sizes = (min(prod(map(len, i.positions)), prod(i.source.shape)) for i in view.inputs)
        is_spread = min(sizes) < prod(view.shape) // len(view.segments)
        return lineage if is_spread else self.computed(name, lineage.reason)

    def computed(self, name: str, reason: str) -> Lineage:
        """Return a layer's blocks as a source that Dask computes, or raise ``reason`` if they cannot be."""
        declared = declared_by(self.graph.layers.get(name))
        if declared.get("chunk_type") != "numpy.ndarray" or any(map(isnan, declared["shape"])):
            raise Unfusable(reason)
        chunks = tuple(map(tuple, declared["chunks"]))
        source = Computed(name, chunks, np.dtype(declared["dtype"]))
        if source.dtype.kind not in "biuf" or not prod(source.shape):
            raise Unfusable(reason)
        if doubt := self._declarations.doubt_about(name):
            raise Unfusable(reason if doubt in reason else f"{reason}, and {doubt}")
        return Lineage(ArrayView.of(source), chunks, reason=reason)

    def _rule_for(self, name: str, layer: Layer) -> Lineage:
        if name in self.staged:
            raise Unfusable(f"another consumer needs the blocks of {user_word(name)}")
        if name in self._rolling_layers:
            return along.rolling(self, name)
        if overlaps.is_overlap(layer):
            return rims.overlapped(self, name)
        if is_accumulation(name, layer):
            return along.accumulated(self, name)
        if is_reduction(name):
            rule = steps.isin if steps.ends_isin(self, name) else steps.reduced
            return rule(self, name)
        if type(layer) is Blockwise:
            return steps.blockwise(self, layer, blockwise_call(layer, adds_axes=True))
        if reshapes.is_p2p_rechunk(layer):
            return moves.shuffled(self, layer)
        if type(layer) is not MaterializedLayer or not layer:
            raise unknown(name)
        function = first_call(layer)[0]
        if function is M.reshape:
            return moves.reshaped(self, name, layer)
        if reshapes.is_blockwise_reshape(function):
            return moves.as_series(self, name, layer)
        if function is np.broadcast_to:
            return moves.broadcast(self, name, layer)
        if is_coarsening(name):
            return coarsening.by_dask(self, name, layer)
        if takes.is_take(name, layer):
            return moves.taken(self, name, layer)
        if takes.is_vindex(name, layer):
            return moves.pointed(self, name, layer)
        if assignments.is_assignment(name):
            return moves.assigned(self, name, layer)
        return moves.regrouped(self, name, layer)

    def _reordered_operands(
        self, operands: list[Operand], lineages: list[Lineage], order: tuple[object, ...]
    ) -> list[Lineage]:
        """Line up operands after a reshape or a mask. All but scalars must have been moved alike."""
        first = next(lineage for lineage in lineages if lineage.reorderings)
        lined_up = []
        for operand, lineage in zip(operands, lineages):
            is_constant = not lineage.view.inputs and len(lineage.view.segments) == 1
            pairs = zip(reversed(lineage.chunks), reversed(first.chunks))
            fits = len(lineage.chunks) <= len(first.chunks) and all(
                lengths in ((1,), sizes) for lengths, sizes in pairs
            )
            is_scalar = not operand.indices or (is_constant and fits)
            if is_scalar and not lineage.reorderings and lineage.view.segments:
                one = lineage.view.indexed((0,) * len(lineage.view.shape))
                view = one.spread([None] * len(first.view.shape), first.view.shape)
                lineage = replace(first, view=view, reads=frozenset())
            if lineage.arrangement != first.arrangement or operand.indices not in ((), order):
                raise Unfusable(_REORDERED_APART)
            lined_up.append(lineage)
        return lined_up

    def in_place(self, name: str) -> Lineage:
        """Return an operand whose elements are where its view has them: not reshaped, and not masked."""
        lineage = self.sized(name)
        if lineage.reorderings:
            raise Unfusable("it is indexed after a reshape")
        return lineage

    def sized(self, name: str) -> Lineage:
        """Return an operand whose blocks have known sizes, which they do not after a mask."""
        lineage = self.operand(name)
        if any(UNKNOWN_SIZE in sizes[:1] for sizes in lineage.chunks):
            raise Unfusable("it is sliced or rechunked after a mask")
        return lineage


def _is_as_declared(
    graph: HighLevelGraph, known: dict[str, Lineage | Unfusable], name: str
) -> bool:
    lineage, declared = known.get(name), declared_by(graph.layers[name])
    if not isinstance(lineage, Lineage) or not declared or lineage.view.sources(MapBlocks):
        return False
    return (lineage.chunks, lineage.view.dtype) == (declared["chunks"], declared["dtype"])


def _may_be_broadcast(lineage: Lineage, size: int, full_sized: list[Lineage]) -> bool:
    """Whether an operand can be broadcast to a size, without its nodes being computed many times.

    That is so for a reduction which is put back beside the array that it reduced.
    """
    times = size // max(1, prod(lineage.view.shape))
    nodes = [read.source for read in lineage.view.inputs if isinstance(read.source, Node)]
    if times == 1 or not nodes:
        return True
    is_put_back = all(isinstance(node, Reduce) and node.reduced_size == times for node in nodes)
    return is_put_back and lineage.reads <= reads_of(full_sized)


def lineage_of(array: Array, settings: Settings) -> Lineage | None:
    """The lineage of a dask array, if it has one that agrees with what the array declares."""
    graph = array.__dask_graph__()
    if not any(map(reads.may_read_zarr, graph.layers.values())):
        return None
    try:
        lineage = Tracer(graph, settings).trace(array.name)
    except Exception:  # The graph can always be run as it is.
        return None
    declared = tuple(
        tuple(UNKNOWN_SIZE if isnan(n) else n for n in sizes) for sizes in array.chunks
    )
    agrees = lineage.chunks == declared and lineage.view.dtype == native(array.dtype)
    if lineage.view.carries:  # Only the cost model of the rewrite can say how that is best read.
        return None
    return lineage if agrees and not is_read_many_times(lineage.view, settings) else None
