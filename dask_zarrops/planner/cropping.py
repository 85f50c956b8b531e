"""Cutting a reduction down to the blocks of its result that are used, as Dask's culling would."""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate, compress
from math import prod
from typing import Any

import numpy as np

from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.plan.aggregations import Aggregation
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.positions import Positions, chosen, indices_of, positions_of
from dask_zarrops.planner.operands import BlockKey, operand_keys
from dask_zarrops.planner.requests import Output, Request
from dask_zarrops.planner.sharing import changes_layout
from dask_zarrops.storage import grid

_SCATTERED = "its blocks may be wanted one at a time, and cannot be computed apart"


def cropped(output: Output, keys: Collection[Any]) -> Output:
    """Return an output that gives only the blocks with these keys, and reads nothing for the others.

    The plan loses the rows and columns of blocks that none is in. Dask can cull the other blocks if
    each has tiles of its own. They get those if the keys are scattered, as on a diagonal, or if the
    graph is handed back to be culled later.
    """
    aggregation, key_axes = output.request.aggregation, output.key_axes
    if not output.chunks or not key_axes:
        return output
    if output.raveled:
        keys = [(*key[:-1], *np.unravel_index(key[-1], output.raveled)) for key in keys]
    in_key = [1 + key_axes.index(axis) for axis in range(len(output.chunks))]
    stock_indices = np.array(sorted([key[at] for at in in_key] for key in keys))
    own_indices, chunks = stock_indices.copy(), list(output.chunks)
    used_cells, blocks_in_grid = [], 1
    for axis, sizes in enumerate(output.chunks):
        used_blocks, ranks = np.unique(stock_indices[:, axis], return_inverse=True)
        is_used = np.isin(np.arange(len(sizes)), used_blocks)
        used_cells.append(np.flatnonzero(is_used.repeat(sizes)))
        blocks_in_grid *= used_blocks.size
        if axis < len(aggregation.kept) and used_cells[axis].size:
            own_indices[:, axis], chunks[axis] = ranks, tuple(compress(sizes, is_used))
    pairs = zip(map(tuple, own_indices.tolist()), map(tuple, stock_indices.tolist()))
    request = replace(output.request, aggregation=_with_only(aggregation, used_cells))
    output = replace(output, request=request, chunks=tuple(chunks), stock_indices=dict(pairs))
    is_scattered = len(keys) < blocks_in_grid
    if is_scattered or (request.settings.is_handed_back and len(keys) > 1):
        return _with_a_tile_for_each_block(output)
    return output


def _with_only(aggregation: Aggregation, cells: list[HostArray]) -> Aggregation:
    """Return the aggregation of some cells along each of its result's axes. A plan cannot be empty."""
    index: list[Positions] = list(grid.whole(aggregation.shape))
    places = list(aggregation.result_places)
    for axis, plan_axis in enumerate(aggregation.kept):
        if cells[axis].size:
            # They stay in the plan's order, and each one's place becomes its rank among them.
            rising, ranks = np.unique(indices_of(places[axis])[cells[axis]], return_inverse=True)
            index[plan_axis], places[axis] = positions_of(rising), positions_of(ranks)
    if aggregation.groups is not None and (along := aggregation.codes_along):
        # The other groups keep their numbers, but lose their members.
        members = np.flatnonzero(np.isin(along.codes, cells[-1]))
        if members.size:
            index[along.axis] = positions_of(members)
    terms = aggregation.terms.mapped(lambda view: view.indexed(tuple(index)))
    return replace(aggregation, terms=terms, places=aggregation.places and tuple(places))


def _with_a_tile_for_each_block(output: Output) -> Output:
    assert output.chunks is not None
    assert output.stock_indices is not None
    request, aggregation = output.request, output.request.aggregation
    if not all(map(all, output.chunks)):
        raise LimitError(_SCATTERED)
    cuts: list[tuple[int, ...]] = [(0, length) for length in aggregation.shape]
    places = aggregation.result_places
    for plan_axis, sizes, positions in zip(aggregation.kept, output.chunks, places):
        blocks = np.empty(len(positions), np.intp)
        blocks[indices_of(positions)] = np.arange(len(sizes)).repeat(sizes)
        cuts[plan_axis] = tuple(np.flatnonzero(np.diff(blocks, prepend=-1, append=-1)).tolist())
    if _needs_groups_apart(output):
        if not _can_part_groups(request):
            raise LimitError(_SCATTERED)
        cuts.append((0, *accumulate(output.chunks[-1])))
    request = replace(request, cuts=tuple(cuts))
    if changes_layout(request):  # That reads all its slabs before any tile.
        raise LimitError(_SCATTERED)
    return replace(output, request=request)


def _needs_groups_apart(output: Output) -> bool:
    """Whether one block of groups may be wanted without another, such as January without February."""
    indices, kept = list(output.indices()), output.request.aggregation.kept
    groups = {index[len(kept) :] for index in indices}
    has_same_groups = len(indices) == len(groups) * len(_kept_indices(output))
    return len(groups) > 1 and (output.request.settings.is_handed_back or not has_same_groups)


def _can_part_groups(request: Request) -> bool:
    """Whether a task that has only some groups would take nothing for the others.

    It is handed an operand's blocks for all of its box, as for every month of a climatology.
    """
    statistic, aggregation = request.statistic, request.aggregation
    holds_all_groups = statistic.held_bytes and not statistic.most_members
    operands = (source for view in aggregation.terms for source in view.computed)
    has_divided_operand = any(prod(source.partition.counts) > 1 for source in operands)
    return aggregation.codes_along is not None and not (holds_all_groups or has_divided_operand)


def _kept_indices(output: Output) -> set[Shape]:
    return {index[: len(output.request.aggregation.kept)] for index in output.indices()}


def operands_used_by(output: Output) -> list[BlockKey]:
    """Return the keys of the blocks of computed operands that an output's blocks are made from."""
    aggregation = output.request.aggregation
    box = grid.whole(aggregation.shape)
    if not (output.request.cuts and output.chunks and output.request.needs):
        return operand_keys(aggregation.terms, box)
    blocks, keys = Partition.of_blocks(output.chunks), []
    places = aggregation.result_places
    for index in _kept_indices(output):
        cells = dict(zip(aggregation.kept, map(chosen, places, blocks.box(index))))
        selection = tuple(cells.get(axis, span) for axis, span in enumerate(box))
        views = [view.indexed(selection) for view in aggregation.terms]
        keys += operand_keys(views, grid.whole(views[0].shape))
    return keys
