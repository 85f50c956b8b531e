"""The rules for layers that compute: elementwise steps, reductions and unknown functions."""

from dataclasses import replace
from functools import partial
from math import prod
from typing import TYPE_CHECKING

import numpy as np
from dask.array import chunk, routines
from dask.array.slicing import getitem_variadic
from dask.blockwise import Blockwise
from numpy.lib.stride_tricks import sliding_window_view

from dask_zarrops.frontends.graph.layers import elementwise, overlaps, reads
from dask_zarrops.frontends.graph.layers.trees import tree_at
from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Operand,
    Unfusable,
    blockwise_call,
    has_new_axes,
    held,
    outcome_of,
    plain_layer,
    unknown,
)
from dask_zarrops.frontends.graph.tracing import along, coarsening, mapping, moves, rims
from dask_zarrops.frontends.graph.tracing.lineage import (
    UNKNOWN_SIZE,
    Lineage,
    reads_of,
)
from dask_zarrops.frontends.graph.tracing.periods import with_counts_folded
from dask_zarrops.frontends.graph.vocabulary import user_word
from dask_zarrops.plan.expressions import Call, Constant, Operation, within
from dask_zarrops.plan.views import ArrayView, applied
from dask_zarrops.planner.costs.outlines import are_repeats_worth_tracing
from dask_zarrops.planner.requests import Field
from dask_zarrops.planner.staging import reduced_in_task

if TYPE_CHECKING:
    from dask_zarrops.frontends.graph.tracing.tracer import Tracer

MAX_STEPS = 64
"""The deepest chain of elementwise steps, which keeps recursion over one shallow."""


def blockwise(tracer: "Tracer", layer: Blockwise, call: Invocation) -> Lineage:
    if call.function is sliding_window_view:
        raise Unfusable("its rolling windows are not reduced by a sum, mean, spread or extreme")
    if call.function is getitem_variadic:  # Its layer declares the sizes from before the mask.
        raise Unfusable("it is indexed along an axis by a lazy mask")
    if has_new_axes(layer):
        return _mapped(tracer, layer, str(unknown(layer.output)))
    if call.function in reads.GETTERS:
        view, chunks = reads.read_by(tracer.graph, layer, call)
        view = reads.trusting(view) if tracer.for_blocks else view
        return Lineage(view, chunks, reads=frozenset([layer.output]))
    if call.function in (np.transpose, np.swapaxes):
        return moves.transposed(tracer, layer, call)
    if call.function is np.repeat and len(call.arguments) == 2:
        return moves.repeated(tracer, layer, call)
    if trimming := overlaps.trimming_in(call):
        ((source, _),) = mapping.array_arguments(layer)
        moved = along.by_bottleneck(tracer, source, trimming)
        return moved or rims.trimmed(tracer, layer.output, source, trimming)
    if constant := elementwise.constant_in(layer, call):
        value, chunks = constant
        view = ArrayView.filled(Constant(value), tuple(map(sum, chunks)), value.dtype)
        return Lineage(view, chunks)
    if elementwise.is_masking(call):
        return _masked(tracer, layer, call)
    try:
        operation = elementwise.operation_of(layer.output, call)
    except Unfusable as reason:
        return _mapped(tracer, layer, str(reason))
    return _stepped(tracer, layer, call, operation)


def _mapped(tracer: "Tracer", layer: Blockwise, refusal: str) -> Lineage:
    """Trace a function that we do not know as a node, or raise ``refusal`` if it has to stay a task."""
    if not tracer.may_call:
        raise Unfusable(refusal)
    arguments = [rims.blocks_of(tracer, name) for name, _ in mapping.array_arguments(layer)]
    read = reads_of([lineage for lineage, _ in arguments])
    arrays = (reads.array_of(tracer.graph, tracer.graph.layers[name]) for name in read)
    if not read or any(array is None or reads.order_of(array) != "C" for array in arrays):
        raise Unfusable(refusal)
    if not tracer.may_call(layer.output):
        raise Unfusable(f"{user_word(layer.output)} may read or write files, so it stays a task")
    node = mapping.node_for(layer, arguments, tracer.settings)
    return Lineage(ArrayView.of(node), node.blocks.chunks, reads=read)


def _stepped(tracer: "Tracer", layer: Blockwise, call: Invocation, operation: Operation) -> Lineage:
    elementwise.check_alignment(layer, call)
    operands = tracer.operands(layer, call)
    if not operands:
        raise unknown(layer.output)
    views = (lineage.view for lineage in operands)
    arguments = [next(views) if isinstance(a, Operand) else Constant(a) for a in call.arguments]
    conjugates = operation.function is np.conjugate and not operation.keywords
    if conjugates and operands[0].view.dtype.kind in "iuf":
        return operands[0]
    view = with_counts_folded(applied(operation, *arguments))
    return _result_of(operands, view, operation.name)


def ends_isin(tracer: "Tracer", name: str) -> bool:
    if not name.startswith("any-aggregate-"):
        return False
    layer = tracer.graph.layers.get(tree_at(tracer.graph, name).source)
    return type(layer) is Blockwise and blockwise_call(layer).function is routines._isin_kernel


def isin(tracer: "Tracer", name: str) -> Lineage:
    """Trace ``isin``, for which Dask compares with each block of test elements and reduces over those."""
    tree = tree_at(tracer.graph, name)
    layer = plain_layer(tracer.graph, tree.source)
    call = blockwise_call(layer)
    if tree.first.function is not chunk.any:
        raise unknown(name)
    if call.keywords.get("assume_unique"):
        raise Unfusable("isin is given assume_unique")
    values, tests = call.arguments
    blocks = list(map(held, plain_layer(tracer.graph, tests.name).values()))
    test_axes = tuple(range(len(values.indices), len(layer.output_indices)))
    pairs_all = values.indices + tests.indices == layer.output_indices
    if tree.axes != test_axes or tree.keepdims or not pairs_all:
        raise unknown(name)
    if len(blocks) != 1 or type(blocks[0]) is not np.ndarray or blocks[0].dtype.kind not in "biuf":
        raise Unfusable("isin is given more than a small array of numbers")
    source = tracer.operand(values.name)
    tree.check((chunk.any,), source.block_counts + (1,) * len(test_axes))
    operation = Operation(elementwise.isin, "isin", {"candidates": blocks[0]})
    return _result_of([source], applied(operation, source.view), "isin")


def reduced(tracer: "Tracer", name: str) -> Lineage:
    """Trace a reduction as a node, if it can run inside the task that uses its result."""
    if tracer.for_blocks:
        raise unknown(name)
    try:
        output, read = tracer.fusion(name)
    except Unfusable:
        binned = outcome_of(partial(coarsening.by_reshaping, tracer, name))
        if isinstance(binned, Lineage):
            return binned
        raise unknown(name) from None
    if not isinstance(output.finish, Field) or output.leading:
        raise unknown(name)
    if (view := reduced_in_task(output.request, output.finish.dtype)) is None:
        raise unknown(name)
    assert output.key_axes is not None
    chunks = output.stocks_chunks
    return Lineage(view.spread(output.key_axes, tuple(map(sum, chunks))), chunks, reads=read)


def _masked(tracer: "Tracer", layer: Blockwise, call: Invocation) -> Lineage:
    data, mask = tracer.operands(layer, call)
    if mask.view.dtype != bool or len(data.chunks) != 1:
        raise Unfusable("the index is not a flat boolean mask")
    return replace(
        _result_of([data, mask], data.view, "indexing"),
        chunks=((UNKNOWN_SIZE,) * len(data.chunks[0]),),
        reorderings=(*data.reorderings, ("mask", data.chunks, mask.view.token)),
        selection=(*data.selection, mask.view),
    )


def _result_of(operands: list[Lineage], view: ArrayView, name: str) -> Lineage:
    if view.depth > MAX_STEPS:
        raise Unfusable(f"it has more than {MAX_STEPS} elementwise steps in a row")
    if view.segments:
        _check_few_repeats(view, prod(operands[0].block_counts))
    if view.dtype.kind not in "biufc" or not view.dtype.isnative:
        raise Unfusable(f"{name} gives {view.dtype} values")
    return replace(operands[0], view=view, reads=reads_of(operands))


def _check_few_repeats(view: ArrayView, blocks: int) -> None:
    """Raise if a view has its steps many times over, as a stencil in a loop has for each shift."""
    calls = [step for step in within([view.largest.expression]) if isinstance(step, Call)]
    layer_count = len({call.operation for call in calls})
    repeated_calls = (len(calls) - layer_count) * len(view.segments)
    if not are_repeats_worth_tracing(repeated_calls, tasks=layer_count * blocks):
        raise Unfusable("each step would be computed again for each of many shifts")
