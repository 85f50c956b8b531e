"""Tracing a layer back to the stored values that it is made of. Each rule is one method."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from math import isnan, prod
from typing import Any

import numpy as np
from dask.array import chunk, routines
from dask.array.core import Array
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.utils import M, format_bytes

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.match.matches import Fusion, reads_of
from dask_zarrops.frontends.graph.match.reductions import is_reduction, match_at
from dask_zarrops.frontends.graph.nodes import (
    Invocation,
    Operand,
    Unfusable,
    blockwise_call,
    call_of,
    plain_layer,
    unknown,
)
from dask_zarrops.frontends.graph.trace import elementwise, mapping, reads, reshapes, takes
from dask_zarrops.frontends.graph.trace.coarsening import coarsening_in, is_coarsening
from dask_zarrops.frontends.graph.trace.declarations import Declarations
from dask_zarrops.frontends.graph.trace.lineage import UNKNOWN_SIZE, Lineage
from dask_zarrops.frontends.graph.trace.regroup import regrouping
from dask_zarrops.frontends.graph.trace.trees import tree_at
from dask_zarrops.frontends.graph.vocabulary import user_word
from dask_zarrops.kernels.blocks import native
from dask_zarrops.plan.expressions import Constant, Operation
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.nodes.coarsened import Coarsened
from dask_zarrops.plan.nodes.map_blocks import MapBlocks
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.plan.positions import Positions, positions_of
from dask_zarrops.plan.sources import Chunks, Computed, Node
from dask_zarrops.plan.views import ArrayView, applied, concatenated
from dask_zarrops.planner.cost import is_read_many_times
from dask_zarrops.planner.requests import Field
from dask_zarrops.planner.staging import at_points, reduced_in_task
from dask_zarrops.storage.grid import whole

MAX_STEPS = 64
"""The deepest chain of elementwise steps, which keeps recursion over one shallow."""

_FEW_REPEATS = 1.5
_FEW_JUMPS = 256
"""Each makes a segment of the view, which takes about as long to plan as a task of stock's."""
_BROADCAST_NODE = "it broadcasts what would have to be computed again for each block"
_REORDERED_APART = "it combines arrays that were reshaped or masked differently"


class Tracer:
    def __init__(
        self,
        graph: HighLevelGraph,
        settings: Settings,
        for_blocks: bool = False,
        may_call: Callable[[str], bool] | None = None,
        reads_tables: bool = False,
    ) -> None:
        """A view ``for_blocks`` is read block by block, so no reduction runs inside it.

        ``may_call`` says whether a layer's function, which we do not know, may run inside a task.
        A table that is looked up again and again, as a stored climatology is, is left for Dask to
        read once, unless ``reads_tables``.
        """
        self._graph, self._settings, self._for_blocks = graph, settings, for_blocks
        self._may_call, self._reads_tables = may_call, reads_tables
        self._has_left_a_table = False
        self._known: dict[str, Lineage | Unfusable] = {}
        self._fusions: dict[str, Fusion | Unfusable] = {}
        self._declarations = Declarations(graph, self._is_as_declared)

    def trace(self, name: str) -> Lineage:
        """Raises Unfusable unless the layer is made from a stored array."""
        lineage = self._traced(name)
        if not lineage.reads and self._has_left_a_table and not self._for_blocks:
            return self._of_tables.trace(name)  # The table may be all that there is to read.
        if not lineage.reads:
            raise Unfusable(lineage.reason)
        for given in lineage.view.inputs:
            is_whole = not given.has_picks and prod(given.source.shape) >= prod(lineage.view.shape)
            size = prod(given.source.shape) * given.dtype.itemsize
            if isinstance(given.source, Computed) and is_whole and size > self._settings.task_bytes:
                raise Unfusable(
                    f"{user_word(given.source.token)} is as large as the array itself, and at "
                    f"{format_bytes(size)} it is over zarrops.task-memory"
                )
        return lineage

    def fusion(self, name: str) -> Fusion:
        """Return the reduction that ends in a layer, as a request to a scan."""
        if name not in self._fusions:
            try:
                self._fusions[name] = match_at(self._graph, name, self._settings).fuse(self)
            except Unfusable as reason:
                self._fusions[name] = reason
        if isinstance(fusion := self._fusions[name], Unfusable):
            raise Unfusable(*fusion.args)
        return fusion

    def operands(self, layer: Blockwise, call: Invocation) -> list[Lineage]:
        """The arrays that a layer reads, each with the layer's own axes and chunks."""
        operands = [argument for argument in call.arguments if isinstance(argument, Operand)]
        order = tuple(layer.output_indices)
        for operand in operands:
            own = set(operand.indices)
            if operand.name in layer.io_deps or len(own) < len(operand.indices) or own - set(order):
                raise unknown(layer.output)
        found = [self._operand(operand.name) for operand in operands]
        if any(lineage.reorderings for lineage in found):
            return self._reordered_operands(operands, found, order)
        sizes = dict.fromkeys(order, (1,))
        for operand, lineage in zip(operands, found):
            for index, along in zip(operand.indices, lineage.chunks, strict=True):
                if sizes[index] == (1,):
                    sizes[index] = along  # type: ignore[assignment]
                elif along not in ((1,), sizes[index]):
                    raise Unfusable(
                        f"the blocks that {user_word(layer.output)} combines do not line up"
                    )
        chunks = tuple(sizes.values())
        size = prod(map(sum, chunks))
        whole_ones = [lineage for lineage in found if prod(lineage.view.shape) == size]
        for number, (operand, lineage) in enumerate(zip(operands, found)):
            if not _may_be_broadcast(lineage, size, whole_ones):
                found[number] = self._computed(operand.name, _BROADCAST_NODE)
        return [
            _spread(
                lineage, [o.indices.index(i) if i in o.indices else None for i in order], chunks
            )
            for o, lineage in zip(operands, found)
        ]

    def side_by_side(self, names: Sequence[str]) -> list[Lineage]:
        """Arrays whose blocks are taken together, in order."""
        found = [self._operand(name) for name in names]
        if not any(lineage.reads for lineage in found):
            raise Unfusable(found[0].reason)
        if len({repr((own.chunks, own.reorderings, own.view.shape)) for own in found}) > 1:
            raise Unfusable(_REORDERED_APART)
        return found

    @cached_property
    def _of_tables(self) -> "Tracer":
        return Tracer(self._graph, self._settings, may_call=self._may_call, reads_tables=True)

    def _traced(self, name: str) -> Lineage:
        if name not in self._known:
            try:
                self._known[name] = self._rule_for(name, plain_layer(self._graph, name))
            except Unfusable as reason:
                self._known[name] = reason
        found = self._known[name]
        if isinstance(found, Unfusable):
            raise Unfusable(*found.args)
        return found

    def _operand(self, name: str) -> Lineage:
        """Return a layer's lineage, or else its blocks as an operand that Dask computes first.

        Steps on such an operand are left to Dask too, until it is broadcast or looked up.
        """
        try:
            lineage = self._traced(name)
        except Unfusable as reason:
            return self._computed(name, str(reason))
        view = lineage.view
        if not view.inputs or view.stored or (len(view.segments) == 1 and not view.depth):
            return lineage
        sizes = (min(prod(map(len, i.positions)), prod(i.source.shape)) for i in view.inputs)
        is_spread = min(sizes) < prod(view.shape) // len(view.segments)
        return lineage if is_spread else self._computed(name, lineage.reason)

    def _computed(self, name: str, reason: str) -> Lineage:
        layer = self._graph.layers.get(name)
        described: Any = getattr(layer, "collection_annotations", None) or {}
        if described.get("chunk_type") != "numpy.ndarray" or any(map(isnan, described["shape"])):
            raise Unfusable(reason)
        chunks = tuple(map(tuple, described["chunks"]))
        source = Computed(name, chunks, np.dtype(described["dtype"]))
        if source.dtype.kind not in "biuf" or not prod(source.shape):
            raise Unfusable(reason)
        if doubt := self._declarations.doubt_about(name):
            raise Unfusable(reason if doubt in reason else f"{reason}, and {doubt}")
        return Lineage(ArrayView.of(source), chunks, reason=reason)

    def _is_as_declared(self, name: str) -> bool:
        lineage, declared = self._known.get(name), self._graph.layers[name].collection_annotations
        if not isinstance(lineage, Lineage) or not declared or lineage.view.sources(MapBlocks):
            return False
        return (lineage.chunks, lineage.view.dtype) == (declared["chunks"], declared["dtype"])

    def _rule_for(self, name: str, layer: Layer) -> Lineage:
        if is_reduction(name):
            return self._isin(name) if self._ends_isin(name) else self._reduced(name)
        if type(layer) is Blockwise:
            return self._blockwise(layer, blockwise_call(layer, adds_axes=True))
        if reshapes.is_p2p_rechunk(layer):
            return self._shuffled(layer)
        if type(layer) is not MaterializedLayer or not layer:
            raise unknown(name)
        function = call_of(next(iter(layer.values())))[0]
        if function is M.reshape:
            return self._reshaped(name, layer)
        if function is np.broadcast_to:
            return self._broadcast(name, layer)
        if is_coarsening(name):
            return self._coarsened(name, layer)
        if takes.is_take(name, layer):
            return self._taken(name, layer)
        if takes.is_vindex(name, layer):
            return self._pointed(name, layer)
        return self._regrouped(name, layer)

    def _blockwise(self, layer: Blockwise, call: Invocation) -> Lineage:
        if layer.new_axes:
            return self._mapped(layer, unknown(layer.output))
        if call.function in reads.GETTERS:
            view, chunks = reads.read_by(self._graph, layer, call)
            view = reads.trusting(view) if self._for_blocks else view
            return Lineage(view, chunks, reads=frozenset([layer.output]))
        if call.function in (np.transpose, np.swapaxes):
            return self._transposed(layer, call)
        if constant := elementwise.constant_in(layer, call):
            value, chunks = constant
            view = ArrayView.filled(Constant(value), tuple(map(sum, chunks)), value.dtype)
            return Lineage(view, chunks)
        if elementwise.is_masking(call):
            return self._masked(layer, call)
        try:
            operation = elementwise.operation_of(layer.output, call)
        except Unfusable as reason:
            return self._mapped(layer, reason)
        return self._stepped(layer, call, operation)

    def _mapped(self, layer: Blockwise, refusal: Unfusable) -> Lineage:
        """A function that we do not know, between a read and a reduction."""
        if not self._may_call:
            raise refusal
        arguments = [self._in_place(name) for name, _ in mapping.array_arguments(layer)]
        read = reads_of(arguments)
        arrays = (reads.zarr_array_of(self._graph, self._graph.layers[name]) for name in read)
        if not read or any(array is None or array.order != "C" for array in arrays):
            raise refusal
        if not self._may_call(layer.output):
            raise Unfusable(
                f"{user_word(layer.output)} may read or write files, so it stays a task"
            )
        node = mapping.node_for(layer, arguments)
        return Lineage(ArrayView.of(node), node.partition.chunks, reads=read)

    def _reordered_operands(
        self, operands: list[Operand], found: list[Lineage], order: tuple[object, ...]
    ) -> list[Lineage]:
        """After a reshape or a mask, all but the scalars must have been moved in the same way."""
        first = next(lineage for lineage in found if lineage.reorderings)
        lined_up = []
        for operand, lineage in zip(operands, found):
            is_constant = not lineage.view.inputs and len(lineage.view.segments) == 1
            pairs = zip(reversed(lineage.chunks), reversed(first.chunks))
            fits = len(lineage.chunks) <= len(first.chunks) and all(
                own in ((1,), sizes) for own, sizes in pairs
            )
            is_scalar = not operand.indices or (is_constant and fits)
            if is_scalar and not lineage.reorderings and lineage.view.segments:
                one = lineage.view.indexed((0,) * len(lineage.view.shape))
                view = one.spread([None] * len(first.view.shape), first.view.shape)
                lineage = replace(first, view=view, reads=frozenset())
            ours, theirs = ((x.chunks, x.reorderings, x.view.shape) for x in (first, lineage))
            if ours != theirs or operand.indices not in ((), order):
                raise Unfusable(_REORDERED_APART)
            lined_up.append(lineage)
        return lined_up

    def _stepped(self, layer: Blockwise, call: Invocation, operation: Operation) -> Lineage:
        elementwise.check_alignment(layer, call)
        operands = self.operands(layer, call)
        if not operands:
            raise unknown(layer.output)
        views = (lineage.view for lineage in operands)
        arguments = [next(views) if isinstance(a, Operand) else Constant(a) for a in call.arguments]
        return _result_of(operands, applied(operation, *arguments), operation.name)

    def _ends_isin(self, name: str) -> bool:
        if not name.startswith("any-aggregate-"):
            return False
        layer = self._graph.layers.get(tree_at(self._graph, name).source)
        return type(layer) is Blockwise and blockwise_call(layer).function is routines._isin_kernel

    def _isin(self, name: str) -> Lineage:
        """Dask compares with each block of the test elements, and reduces over those."""
        tree = tree_at(self._graph, name)
        layer = plain_layer(self._graph, tree.source)
        call = blockwise_call(layer)
        if tree.first.function is not chunk.any:
            raise unknown(name)
        if call.keywords.get("assume_unique"):
            raise Unfusable("isin is given assume_unique")
        values, tests = call.arguments
        blocks = [getattr(b, "value", b) for b in plain_layer(self._graph, tests.name).values()]
        own = tuple(range(len(values.indices), len(layer.output_indices)))
        if (
            tree.axes != own
            or tree.keepdims
            or values.indices + tests.indices != layer.output_indices
        ):
            raise unknown(name)
        if (
            len(blocks) != 1
            or type(blocks[0]) is not np.ndarray
            or blocks[0].dtype.kind not in "biuf"
        ):
            raise Unfusable("isin is given more than a small array of numbers")
        source = self._operand(values.name)
        tree.check((chunk.any,), source.block_counts + (1,) * len(own))
        operation = Operation(elementwise.isin, "isin", {"wanted": blocks[0]})
        return _result_of([source], applied(operation, source.view), "isin")

    def _reduced(self, name: str) -> Lineage:
        """A reduction that can run inside the task that uses it."""
        if self._for_blocks:
            raise unknown(name)
        try:
            output, read = self.fusion(name)
        except Unfusable:
            raise unknown(name) from None
        if not isinstance(output.finish, Field) or output.leading:
            raise unknown(name)
        if (view := reduced_in_task(output.request, output.finish.dtype)) is None:
            raise unknown(name)
        assert output.chunks is not None
        assert output.key_axes is not None
        chunks = tuple((1,) if axis is None else output.chunks[axis] for axis in output.key_axes)
        return Lineage(view.spread(output.key_axes, tuple(map(sum, chunks))), chunks, reads=read)

    def _taken(self, name: str, layer: MaterializedLayer) -> Lineage:
        """Indexing along one axis by a list or a known mask."""

        @cache
        def lineage_at(other: str) -> Lineage:
            # Slices beside the list are done first, by tasks of the same layer.
            return (
                self._in_place(other)
                if other in self._graph.layers
                else self._regrouped(other, layer)
            )

        taking = takes.taking(name, layer, lambda other: lineage_at(other).chunks)
        source = lineage_at(taking.source)
        if source.reorderings:
            raise Unfusable("it is indexed after a reshape")
        is_table = taking.indices.size > _FEW_REPEATS * source.view.shape[taking.axis]
        if is_table and source.reads and not self._reads_tables:
            with suppress(Unfusable):
                source, self._has_left_a_table = self._computed(taking.source, source.reason), True
        starts = np.unique([segment.box[taking.axis].start for segment in source.view.segments])
        jumps = np.count_nonzero(np.diff(starts.searchsorted(taking.indices, "right")))
        if jumps > max(len(layer), _FEW_JUMPS):
            raise Unfusable("its index jumps too often between arrays that were joined")
        index: list[Positions] = list(whole(source.view.shape))
        index[taking.axis] = positions_of(taking.indices)
        return replace(source, view=source.view.indexed(tuple(index)), chunks=taking.chunks)

    def _pointed(self, name: str, layer: MaterializedLayer) -> Lineage:
        pointing = takes.pointing(name, layer, lambda other: self._in_place(other).chunks)
        source = self._in_place(pointing.source)
        if not source.reads:
            raise Unfusable(source.reason)
        view = at_points(source.view, pointing.coordinates, self._settings)
        return replace(source, view=view, chunks=pointing.chunks)

    def _masked(self, layer: Blockwise, call: Invocation) -> Lineage:
        data, mask = self.operands(layer, call)
        if mask.view.dtype != bool or len(data.chunks) != 1:
            raise Unfusable("the index is not a flat boolean mask")
        return replace(
            _result_of([data, mask], data.view, "indexing"),
            chunks=((UNKNOWN_SIZE,) * len(data.chunks[0]),),
            reorderings=(*data.reorderings, ("mask", data.chunks, mask.view.token)),
            selection=(*data.selection, mask.view),
        )

    def _transposed(self, layer: Blockwise, call: Invocation) -> Lineage:
        operand, order = call.arguments[0], reshapes.transposed_order(layer, call)
        source = self._operand(operand.name)
        source = replace(source, chunks=tuple(source.chunks[axis] for axis in order))
        if source.reorderings:
            return replace(source, reorderings=(*source.reorderings, ("transpose", order)))
        return replace(source, view=source.view.transposed(order))

    def _shuffled(self, layer: Any) -> Lineage:
        """A P2P rechunk."""
        source = self._operand(layer.name_input)
        if layer.chunks_input != source.chunks or not layer.keepmap.all():
            raise unknown(layer.name)
        return replace(source, chunks=layer.chunks)

    def _reshaped(self, name: str, layer: MaterializedLayer) -> Lineage:
        source = self._sized(reshapes.first_input(layer))
        chunks = reshapes.reshaped_chunks(name, layer, source.chunks)
        # In C order the chunks decide nothing, so an array can be masked by one of other chunks.
        is_plain = reshapes.is_in_c_order(source.chunks) and reshapes.is_in_c_order(chunks)
        how = tuple(map(sum, chunks)) if is_plain else (source.chunks, chunks)
        return replace(source, chunks=chunks, reorderings=(*source.reorderings, ("reshape", how)))

    def _broadcast(self, name: str, layer: MaterializedLayer) -> Lineage:
        source = self._sized(reshapes.first_input(layer))
        if source.reorderings:
            raise Unfusable("it is broadcast after a reshape")
        if source.view.nodes:
            source = self._computed(reshapes.first_input(layer), _BROADCAST_NODE)
        chunks = reshapes.broadcast_chunks(name, layer, source.chunks)
        order = [None] * (len(chunks) - len(source.chunks)) + [*range(len(source.chunks))]
        return _spread(source, order, chunks)

    def _coarsened(self, name: str, layer: MaterializedLayer) -> Lineage:
        found = coarsening_in(name, layer)
        source, statistic = self._sized(found.source), found.statistic
        pairs = list(zip(source.chunks, found.factors, strict=True))
        is_regular = all(
            all(sizes) and sum(sizes) >= factor and not any(n % factor for n in checked)
            for sizes, factor in pairs
            for checked in [sizes[:-1] if found.trims else sizes]
        )
        is_whole = len(layer) == prod(source.block_counts) and not source.reorderings
        if not (is_regular and is_whole and statistic.accepts(source.view.dtype)):
            raise unknown(name)
        chunks = tuple(tuple(n // factor for n in sizes if n >= factor) for sizes, factor in pairs)
        if not source.reads:
            raise Unfusable(source.reason)
        view = ArrayView.of(
            Coarsened(source.view, found.factors, statistic, Partition.of_blocks(chunks))
        )
        return replace(source, view=view, chunks=chunks)

    def _regrouped(self, name: str, layer: MaterializedLayer) -> Lineage:
        """Slicing, rechunking, stacking or concatenating."""
        if (renamed := reshapes.renamed_input(name, layer)) is not None:
            source = self._operand(renamed)
            if source.block_counts == (len(layer),):
                return source
        taken, axis, chunks = regrouping(name, layer, lambda other: self._sized(other).chunks)
        sources = [self._operand(own.name) for own in taken]
        if any(source.reorderings for source in sources):
            everything = whole(tuple(map(sum, sources[0].chunks)))
            if len(taken) > 1 or taken[0].picks != everything:
                raise Unfusable("it is sliced or joined after a reshape")
            return replace(sources[0], chunks=chunks)
        views = [source.view.indexed(own.picks) for source, own in zip(sources, taken)]
        view = concatenated(views, axis) if len(views) > 1 else views[0]
        if not view.segments:
            raise Unfusable("the selection is empty")
        if len({own.dtype for own in views}) > 1:
            raise Unfusable("it joins arrays of different dtypes")
        read = frozenset().union(*(source.reads for source in sources))
        return Lineage(view, chunks, reads=read, reason=sources[0].reason)

    def _in_place(self, name: str) -> Lineage:
        lineage = self._sized(name)
        if lineage.reorderings:
            raise Unfusable("it is indexed after a reshape")
        return lineage

    def _sized(self, name: str) -> Lineage:
        lineage = self._operand(name)
        if any(UNKNOWN_SIZE in sizes[:1] for sizes in lineage.chunks):
            raise Unfusable("it is sliced or rechunked after a mask")
        return lineage


def _may_be_broadcast(lineage: Lineage, size: int, whole_ones: list[Lineage]) -> bool:
    """Whether an operand can be broadcast to a size, without its nodes being computed many times.

    That is so for a reduction which is put back beside the array that it reduced.
    """
    times = size // max(1, prod(lineage.view.shape))
    nodes = [given.source for given in lineage.view.inputs if isinstance(given.source, Node)]
    if times == 1 or not nodes:
        return True
    is_put_back = all(isinstance(node, Reduce) and node.reduced_size == times for node in nodes)
    return is_put_back and lineage.reads <= reads_of(whole_ones)


def _spread(lineage: Lineage, order: list[int | None], chunks: Chunks) -> Lineage:
    view = lineage.view.spread(order, tuple(map(sum, chunks)))
    if prod(view.shape) == prod(lineage.view.shape):
        return replace(lineage, view=view, chunks=chunks)
    reason = "its Zarr arrays are all broadcast" if lineage.reads else lineage.reason
    return Lineage(view, chunks, reason=reason)


def _result_of(operands: list[Lineage], view: ArrayView, name: str) -> Lineage:
    if view.depth > MAX_STEPS:
        raise Unfusable(f"it has more than {MAX_STEPS} elementwise steps in a row")
    if view.dtype.kind not in "biufc" or not view.dtype.isnative:
        raise Unfusable(f"{name} gives {view.dtype} values")
    return replace(
        operands[0], view=view, reads=frozenset().union(*(own.reads for own in operands))
    )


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
    return lineage if agrees and not is_read_many_times(lineage.view, settings) else None
