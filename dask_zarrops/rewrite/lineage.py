"""Tracing a layer back to the stored values that it is made of. Each rule is one method."""

import sys
from dataclasses import dataclass, replace
from itertools import product
from math import isnan, prod
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.utils import M

from dask_zarrops.kernels.blocks import native
from dask_zarrops.rewrite import elementwise, reads
from dask_zarrops.rewrite.nodes import (
    Call,
    Operand,
    Unfusable,
    blockwise_call,
    call_of,
    plain_layer,
    reference,
    unknown,
)
from dask_zarrops.rewrite.regroup import Chunks, block_grid, regrouping
from dask_zarrops.scan.steps import Expression, Steps
from dask_zarrops.scan.views import ArrayView, concatenated
from dask_zarrops.storage.grid import whole

MAX_STEPS = 64
"""The deepest chain of elementwise steps, which keeps recursion over one shallow."""

UNKNOWN_SIZE = -1


@dataclass(frozen=True, eq=False)
class Lineage:
    view: ArrayView
    chunks: Chunks
    shuffles: tuple[Any, ...] = ()
    """Reshapes and masks since the view. With none, the view is the array, place for place;
    otherwise it only has the same values. Equal shuffles move equal places alike."""

    @property
    def block_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.chunks))

    def lines_up_with(self, other: "Lineage") -> bool:
        ours, theirs = ((x.chunks, x.shuffles, x.view.placement) for x in (self, other))
        return self is other or ours == theirs


class Tracer:
    def __init__(self, graph: HighLevelGraph) -> None:
        self._graph = graph
        self._known: dict[str, Lineage | Unfusable] = {}

    def trace(self, name: str) -> Lineage:
        """Raises Unfusable."""
        if name not in self._known:
            try:
                self._known[name] = self._rule_for(name, plain_layer(self._graph, name))
            except Unfusable as reason:
                self._known[name] = reason
        found = self._known[name]
        if isinstance(found, Unfusable):
            raise Unfusable(*found.args)
        return found

    def _rule_for(self, name: str, layer: Layer) -> Lineage:
        if type(layer) is Blockwise:
            call = blockwise_call(layer)
            if call.function in reads.GETTERS:
                return Lineage(*reads.read_by(self._graph, layer, call))
            if call.function is np.transpose:
                return self._transposed(layer, call)
            if elementwise.is_masking(call):
                return self._masked(layer, call)
            return self._stepped(layer, call)
        if is_p2p_rechunk(layer):
            return self._shuffled(layer)
        if type(layer) is not MaterializedLayer or not layer:
            raise unknown(name)
        if call_of(next(iter(layer.values())))[0] is M.reshape:
            return self._reshaped(name, layer)
        return self._regrouped(name, layer)

    def _operands(self, layer: Blockwise, call: Call) -> list[Any]:
        """The arguments, with lineages or constants for the arrays, which must all line up."""
        arguments, lineages, all_chunks = [], [], set()
        for argument in call.arguments:
            if isinstance(argument, Operand):
                if argument.indices != layer.output_indices or argument.name in layer.io_deps:
                    raise Unfusable("an operand is broadcast from another array")
                if constant := self._constant(argument.name):
                    argument, chunks = constant
                else:
                    argument = self.trace(argument.name)
                    chunks = argument.chunks
                    lineages.append(argument)
                all_chunks.add(chunks)
            arguments.append(argument)
        if not lineages:
            raise Unfusable("it does not come from a Zarr array")
        if len(all_chunks) > 1 or not all(map(lineages[0].lines_up_with, lineages)):
            raise Unfusable("an operand is another array, or other elements of the same one")
        return arguments

    def _constant(self, name: str) -> tuple[Any, Any] | None:
        layer = plain_layer(self._graph, name)
        return (
            elementwise.constant_in(layer, blockwise_call(layer))
            if type(layer) is Blockwise
            else None
        )

    def _stepped(self, layer: Blockwise, call: Call) -> Lineage:
        name = elementwise.step_name(call)
        arguments = self._operands(layer, call)
        first = next(argument for argument in arguments if isinstance(argument, Lineage))
        steps = []
        for number, segment in enumerate(first.view.segments):
            inputs = (
                a.view.segments[number].steps.value if isinstance(a, Lineage) else a
                for a in arguments
            )
            value = Expression(call.function, tuple(inputs), call.keywords, name)
            if value.depth > MAX_STEPS:
                raise Unfusable(f"it has more than {MAX_STEPS} elementwise steps in a row")
            steps.append(Steps(value, segment.steps.masks))
        view = first.view.with_steps(steps)
        if view.dtype.kind not in "biufc":
            raise Unfusable(f"{name} gives {view.dtype} values")
        return replace(first, view=view)

    def _masked(self, layer: Blockwise, call: Call) -> Lineage:
        data, mask = self._operands(layer, call)
        if not (isinstance(data, Lineage) and isinstance(mask, Lineage)):
            raise Unfusable("the mask is not a condition on the array")
        if mask.view.dtype != bool or len(data.chunks) != 1:
            raise Unfusable("the index is not a flat boolean mask")
        conditions = [segment.steps.value for segment in mask.view.segments]
        steps = [
            Steps(segment.steps.value, (*segment.steps.masks, condition))
            for segment, condition in zip(data.view.segments, conditions)
        ]
        shuffle = "mask", data.chunks, tuple(condition.token for condition in conditions)
        chunks = ((UNKNOWN_SIZE,) * len(data.chunks[0]),)
        return Lineage(data.view.with_steps(steps), chunks, (*data.shuffles, shuffle))

    def _transposed(self, layer: Blockwise, call: Call) -> Lineage:
        operand, order = call.arguments[0], tuple(call.keywords.get("axes") or ())
        if not isinstance(operand, Operand) or len(call.arguments) > 1 or not order:
            raise unknown(call.function)
        if tuple(operand.indices[axis] for axis in order) != layer.output_indices:
            raise unknown(call.function)
        source = self.trace(operand.name)
        chunks = tuple(source.chunks[axis] for axis in order)
        if source.shuffles:
            return Lineage(source.view, chunks, (*source.shuffles, ("transpose", order)))
        return Lineage(source.view.transposed(order), chunks)

    def _shuffled(self, layer: Any) -> Lineage:
        source = self.trace(layer.name_input)
        if layer.chunks_input != source.chunks or not layer.keepmap.all():
            raise unknown(layer.name)
        return replace(source, chunks=layer.chunks)

    def _reshaped(self, name: str, layer: MaterializedLayer) -> Lineage:
        source = self.trace(first_input(layer))
        chunks = reshaped_chunks(name, layer, self._sized(first_input(layer)))
        return Lineage(source.view, chunks, (*source.shuffles, ("reshape", source.chunks, chunks)))

    def _regrouped(self, name: str, layer: MaterializedLayer) -> Lineage:
        if (renamed := renamed_input(name, layer)) is not None:
            source = self.trace(renamed)
            if source.block_counts == (len(layer),):
                return source
        segments, axis, chunks = regrouping(name, layer, self._sized)
        sources = [self.trace(segment.name) for segment in segments]
        if any(source.shuffles for source in sources):
            everything = whole(tuple(map(sum, sources[0].chunks)))
            if len(segments) > 1 or segments[0].picks != everything:
                raise Unfusable("it is sliced or joined after a reshape")
            return replace(sources[0], chunks=chunks)
        views = [source.view.indexed(segment.picks) for source, segment in zip(sources, segments)]
        view = concatenated(views, axis) if len(views) > 1 else views[0]
        if not view.segments:
            raise Unfusable("the selection is empty")
        if len({m.dtype for m in views}) > 1:
            raise Unfusable("it joins arrays of different dtypes")
        return Lineage(view, chunks)

    def _sized(self, name: str) -> Chunks:
        chunks = self.trace(name).chunks
        if any(UNKNOWN_SIZE in sizes[:1] for sizes in chunks):
            raise Unfusable("it is sliced or rechunked after a mask")
        return chunks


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
    chunks = tuple(
        tuple(shapes[i * prod(counts[axis + 1 :])][axis] for i in range(count))
        for axis, count in enumerate(counts)
    )
    if shapes != list(product(*chunks)) or [*map(prod, shapes)] != [*map(prod, product(*before))]:
        raise unknown(name)
    return chunks


def lineage_of(array: Array) -> Lineage | None:
    """The lineage of a dask array, if it has one that agrees with what the array declares."""
    graph = array.__dask_graph__()
    if not any(map(reads.may_read_zarr, graph.layers.values())):
        return None
    try:
        lineage = Tracer(graph).trace(array.name)
    except Exception:  # The graph can always be run as it is.
        return None
    declared = tuple(
        tuple(UNKNOWN_SIZE if isnan(n) else n for n in sizes) for sizes in array.chunks
    )
    agrees = lineage.chunks == declared and lineage.view.dtype == native(array.dtype)
    return lineage if agrees else None
