"""Cutting a reduction down to the blocks of its result that are used, as Dask's culling would."""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate, compress
from typing import Any

import numpy as np

from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.plan.aggregations import Aggregation
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.positions import Positions, chosen, indices_of, positions_of
from dask_zarrops.planner.operands import BlockKey, operand_keys
from dask_zarrops.planner.requests import Output
from dask_zarrops.planner.sharing import changes_layout
from dask_zarrops.storage import grid

_SCATTERED = "only scattered blocks of it are used, or may be"


def cropped(output: Output, keys: Collection[Any]) -> Output:
    """Return an output that gives only the blocks with these keys, and reads nothing for the others.

    The plan loses the rows and columns of blocks that none is in. If others are left between them,
    as beside a diagonal, its tiles end where the blocks do, and Dask culls the rest. So they do if
    the graph may be culled again later.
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
    may_lose_blocks = request.settings.may_be_culled and len(keys) > 1
    if len(keys) < blocks_in_grid or may_lose_blocks:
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
    if _keeps_groups_apart(output):
        holds_all_groups = request.statistic.held_bytes and not request.statistic.most_members
        if holds_all_groups or not aggregation.codes_along:
            raise LimitError(_SCATTERED)
        cuts.append((0, *accumulate(output.chunks[-1])))
    request = replace(request, cuts=tuple(cuts))
    if changes_layout(request):  # That reads all its slabs before any tile.
        raise LimitError(_SCATTERED)
    return replace(output, request=request)


def _keeps_groups_apart(output: Output) -> bool:
    """Whether one place on the kept axes may be wanted without all the blocks of groups that another is."""
    indices, kept = list(output.indices()), output.request.aggregation.kept
    groups = {index[len(kept) :] for index in indices}
    has_same_groups = len(indices) == len(groups) * len(_kept_indices(output))
    return len(groups) > 1 and (output.request.settings.may_be_culled or not has_same_groups)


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
