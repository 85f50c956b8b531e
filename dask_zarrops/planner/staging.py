"""Making the nodes that run inside a task, and choosing the boxes that each is evaluated in."""

from collections.abc import Sequence
from itertools import pairwise
from math import prod

import numpy as np

from dask_zarrops.config import Settings
from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.plan.aggregations import Plan, Terms
from dask_zarrops.plan.grids import Partition, cell_numbers, edges_after_gaps
from dask_zarrops.plan.nodes.carried import Carried
from dask_zarrops.plan.nodes.points import Points
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.plan.positions import Picks, positions_of
from dask_zarrops.plan.sources import Node
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.axes import AxisCuts, plan_axes
from dask_zarrops.planner.requests import Request
from dask_zarrops.planner.windows import joined_limit
from dask_zarrops.reducers.groups.grouping import Grouping
from dask_zarrops.storage import grid

_MAX_NESTED = 4
"""Each reduction computes again the elementwise steps since the read, so a long chain is staged."""


def reduced_in_task(request: Request, cast_to: DType | None) -> ArrayView | None:
    """Return a reduction as a view, if the axes that it reduces lie within one window of a task.

    Any other is an earlier stage, whose result is computed before the tasks that use it.
    """
    aggregation, statistic, settings = request.aggregation, request.statistic, request.settings
    terms, kept = aggregation.terms, tuple(sorted(aggregation.kept))
    is_simple = statistic.passes == 1 and not (terms.by or terms.selection or request.maker)
    if not (is_simple and kept) or max(_nesting(view, Reduce) for view in terms) >= _MAX_NESTED:
        return None
    axes = plan_axes(Plan((aggregation,)), settings)
    element_bytes = _element_bytes(terms)
    for axis in kept:
        axes[axis].together = 1
    is_cut = any(along.units > 1 for axis, along in enumerate(axes) if axis not in kept)
    most = min(settings.batch_bytes, settings.task_bytes) // 4 if is_cut else settings.task_bytes
    if prod(along.extent for along in axes) * element_bytes > most:
        return None
    box = tuple(along.extent for along in axes)
    if sum(view.carried_bytes(box) for view in terms) > settings.task_bytes // 2:
        return None
    _join(axes, kept[::-1], element_bytes, settings)
    partition = Partition(tuple(axes[axis].cuts() for axis in kept))
    node = Reduce(terms, Grouping(kept), statistic, partition, cast_to)
    view = ArrayView.of(node).transposed([kept.index(axis) for axis in aggregation.kept])
    return view.indexed(aggregation.places) if aggregation.places else view


def at_points(view: ArrayView, coordinates: dict[int, HostArray], settings: Settings) -> ArrayView:
    """Return a view's values at some points, which go along the first axis.

    The node has the points of each chunk together, so that it reads that chunk once and no other.
    """
    axes = _cut_at_every_chunk(view, settings)
    cells = [
        _chunk_numbers(view, axis, indices, axes[axis]) for axis, indices in coordinates.items()
    ]
    order = np.lexsort(cells[::-1])
    starts = np.flatnonzero(np.diff(np.array(cells)[:, order], prepend=-1).any(axis=0))
    # No box has more points than its chunk has places, so none is larger than what it is made from.
    most = prod(axes[axis].extent for axis in coordinates)
    runs = pairwise([*starts.tolist(), order.size])
    point_cuts = (*(at for start, stop in runs for at in range(start, stop, most)), order.size)
    others = [axis for axis in range(len(axes)) if axis not in coordinates]
    _join(axes, others[::-1], _element_bytes(Terms((view,))), settings)
    cuts = (point_cuts, *(axes[axis].cuts() for axis in others))
    node = Points(
        view, {axis: indices[order] for axis, indices in coordinates.items()}, Partition(cuts)
    )
    as_asked = positions_of(np.argsort(order))
    return ArrayView.of(node).indexed((as_asked, *grid.whole(node.shape[1:])))


def _chunk_numbers(view: ArrayView, axis: int, indices: HostArray, along: AxisCuts) -> HostArray:
    """Number the chunk that each point lies in, even where a node has joined small chunks.

    Each cut starts a carried state again, so one is then made only after chunks that are not needed.
    """
    edges = np.array(along.cuts())
    if view.nodes:
        chunks, lead = view.chunk_edges(axis), view.leads[axis]
        edges = np.union1d(
            edges, edges_after_gaps(Picks(indices), chunks, lead) if lead else chunks
        )
    return cell_numbers(indices, edges)


def partition_along(view: ArrayView, axis: int, settings: Settings) -> Partition:
    """Return the boxes of a node that carries a state along one axis of a view.

    They grow along that axis first, which keeps the state small.
    """
    if _nesting(view, Carried) >= _MAX_NESTED:
        raise LimitError(f"it has more than {_MAX_NESTED} steps along an axis in a row")
    axes = _cut_at_every_chunk(view, settings)
    others = [other for other in reversed(range(len(axes))) if other != axis]
    _join(axes, [axis, *others], _element_bytes(Terms((view,))), settings)
    return Partition(tuple(along.cuts() for along in axes))


def _cut_at_every_chunk(view: ArrayView, settings: Settings) -> list[AxisCuts]:
    axes = plan_axes(Plan.of_view(view), settings)
    for along in axes:
        along.together = 1
    return axes


def _join(
    axes: list[AxisCuts], free: Sequence[int], element_bytes: int, settings: Settings
) -> None:
    """Put small chunks together along each of the free axes in turn, until they fill a window."""
    most = min(joined_limit(settings), settings.batch_bytes // 8)
    for axis in free:
        room = most // (prod(along.extent for along in axes) * element_bytes)
        axes[axis].together = max(1, min(room, axes[axis].units))


def _element_bytes(terms: Terms[ArrayView]) -> int:
    """Return the most that is held for each element, of the terms and of what they are made from."""
    made = sum(view.dtype.itemsize for view in terms)
    read = {i.token: i for view in terms for i in view.largest.inputs if None not in i.axes}
    return max(made, sum(operand.dtype.itemsize for operand in read.values()))


def _nesting(view: ArrayView, kind: type) -> int:
    sources = {operand.source for operand in view.inputs if isinstance(operand.source, Node)}
    nodes = (node for node in sources if isinstance(node, kind))
    return max((1 + _nesting(inner, kind) for node in nodes for inner in node.inputs), default=0)
