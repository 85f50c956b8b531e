"""Cutting a reduction down to the blocks of its result that are used, as Dask's culling would."""

from collections.abc import Collection
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from dask_zarrops.plan.aggregations import GROUP_AXIS
from dask_zarrops.plan.positions import Positions, indices_of, positions_of
from dask_zarrops.planner.requests import Output
from dask_zarrops.storage import grid


def cropped(output: Output, keys: Collection[Any]) -> Output:
    """Return an output with only the rows and columns of its blocks that these keys lie in."""
    aggregation, key_axes = output.request.aggregation, output.key_axes
    if not output.chunks or not key_axes:
        return output
    if output.raveled:
        keys = [(*key[:-1], *np.unravel_index(key[-1], output.raveled)) for key in keys]
    chunks, numbers = list(output.chunks), list[tuple[int | None, ...]]()
    index: list[Positions] = list(grid.whole(aggregation.shape))
    places = list(aggregation.places or grid.whole(aggregation.kept_shape))
    for axis, plan_axis in enumerate(aggregation.result_axes):
        used_blocks = [key[1 + key_axes.index(axis)] for key in keys]
        is_used = np.isin(np.arange(len(chunks[axis])), used_blocks)
        used_cells = np.flatnonzero(is_used.repeat(chunks[axis]))
        if plan_axis != GROUP_AXIS and used_cells.size:
            # They stay in the plan's order, and each one's place becomes its rank among them.
            rising, ranks = np.unique(indices_of(places[axis])[used_cells], return_inverse=True)
            index[plan_axis], places[axis] = positions_of(rising), positions_of(ranks)
            chunks[axis] = tuple(compress(chunks[axis], is_used))
            numbers.append(tuple(np.flatnonzero(is_used).tolist()))
            continue
        # The other groups keep their numbers, but lose their members, so their blocks are left out.
        numbers.append(tuple(number if used else None for number, used in enumerate(is_used)))
        if plan_axis == GROUP_AXIS and (along := aggregation.codes_along):
            members = np.flatnonzero(np.isin(along.codes, used_cells))
            if members.size:  # A plan cannot be empty.
                index[along.axis] = positions_of(members)
    terms = aggregation.terms.mapped(lambda view: view.indexed(tuple(index)))
    aggregation = replace(aggregation, terms=terms, places=aggregation.places and tuple(places))
    request = replace(output.request, aggregation=aggregation)
    return replace(output, request=request, chunks=tuple(chunks), numbers=tuple(numbers))
