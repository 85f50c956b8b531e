"""Cutting a reduction down to the blocks of its result that are used, as Dask's culling would."""

from collections.abc import Collection
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from dask_zarrops.plan.positions import Positions, positions_of
from dask_zarrops.planner.requests import Output
from dask_zarrops.storage import grid


def cropped(output: Output, keys: Collection[Any]) -> Output:
    """Return an output with only the rows and columns of its blocks that these keys lie in."""
    aggregation = output.request.aggregation
    if not output.chunks or not output.key_axes:
        return output
    chunks, numbers = list(output.chunks), [tuple(range(len(sizes))) for sizes in output.chunks]
    index: list[Positions] = list(grid.whole(aggregation.shape))
    for axis, plan_axis in enumerate(aggregation.kept):
        place = 1 + output.key_axes.index(axis)
        edges = [0, *accumulate(chunks[axis])]
        used = tuple(sorted({int(key[place]) for key in keys}))
        spans = [np.arange(edges[number], edges[number + 1]) for number in used]
        if len(used) < len(chunks[axis]) and any(map(len, spans)):
            chunks[axis], numbers[axis] = tuple(map(len, spans)), used
            index[plan_axis] = positions_of(np.concatenate(spans))
    terms = aggregation.terms.mapped(lambda view: view.indexed(tuple(index)))
    request = replace(output.request, aggregation=replace(aggregation, terms=terms))
    return replace(output, request=request, chunks=tuple(chunks), numbers=tuple(numbers))
