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
    aggregation = output.request.aggregation
    if not output.chunks or not output.key_axes:
        return output
    chunks, numbers = list(output.chunks), list[tuple[int | None, ...]]()
    index: list[Positions] = list(grid.whole(aggregation.shape))
    places = list(aggregation.places or grid.whole(aggregation.kept_shape))
    for axis, plan_axis in enumerate(aggregation.result_axes):
        place, sizes = 1 + output.key_axes.index(axis), chunks[axis]
        is_used = np.isin(np.arange(len(sizes)), [key[place] for key in keys])
        wanted = np.flatnonzero(is_used.repeat(sizes))
        if plan_axis != GROUP_AXIS and wanted.size:
            cells = indices_of(places[axis])[wanted]
            index[plan_axis] = positions_of(np.sort(cells))
            places[axis] = positions_of(np.argsort(np.argsort(cells)))
            chunks[axis] = tuple(compress(sizes, is_used))
            numbers.append(tuple(np.flatnonzero(is_used).tolist()))
            continue
        # The other groups keep their numbers, but lose their members, so their blocks are left out.
        numbers.append(tuple(n if is_wanted else None for n, is_wanted in enumerate(is_used)))
        if plan_axis == GROUP_AXIS and not is_used.all() and (along := aggregation.codes_along):
            members = np.flatnonzero(np.isin(along.codes, wanted))
            index[along.axis] = positions_of(members) if members.size else range(1)
    terms = aggregation.terms.mapped(lambda view: view.indexed(tuple(index)))
    aggregation = replace(aggregation, terms=terms, places=aggregation.places and tuple(places))
    request = replace(output.request, aggregation=aggregation)
    return replace(output, request=request, chunks=tuple(chunks), numbers=tuple(numbers))
