"""How many bytes a partition's tasks would decode, and when that is too much."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from math import prod
from operator import add
from typing import NamedTuple

import numpy as np

from dask_zarrops.config import Settings
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.aggregations import GROUP_AXIS, Plan, PlanSegment
from dask_zarrops.plan.expressions import Coarsened, Input
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.axes import GroupAxis, windows_of
from dask_zarrops.planner.partition import Partition
from dask_zarrops.planner.windows import Read, Windows
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray

_MAX_DECODINGS = 3


class Traffic(NamedTuple):
    """In one pass."""

    chunks: int
    distinct_bytes: int
    decoded_bytes: int
    """More, where tasks or windows cut through chunks."""

    def is_excessive(self, negligible_bytes: int) -> bool:
        """Saving an array and loading it again takes about as long as decoding it twice more."""
        once = self.distinct_bytes
        return self.decoded_bytes > max(_MAX_DECODINGS * once, once + negligible_bytes)


def traffic(plan: Plan, partition: Partition, settings: Settings) -> Traffic:
    chunks = distinct = decoded = 0
    for segment in plan.segments:
        windows = windows_of(segment, settings)
        for read in windows.reads:
            layout = read.array.layout
            chunks += (count := grid.cell_total(read.region, layout.chunk_shape))
            distinct += count * layout.chunk_bytes
            decodings = max(count, _decodings(partition, segment, windows, read))
            decoded += decodings * layout.chunk_bytes
    if plan.aggregations[0].groups is not None and plan.segments:
        decoded = round(decoded * GroupAxis.of(plan, settings).visits(partition.cuts[GROUP_AXIS]))
    return Traffic(chunks, distinct, decoded)


def block_traffic(view: ArrayView, edges: Sequence[HostArray]) -> dict[str, Traffic]:
    """For each stored array, if each box between these edges is read by itself."""
    found: dict[str, Traffic] = defaultdict(lambda: Traffic(0, 0, 0))
    for segment in view.segments:
        cuts = [_cuts_within(along, span) for along, span in zip(edges, segment.box)]
        counted = set()
        for given in segment.inputs:
            for token, own in _traffic_of(given, cuts).items():
                more = (0, 0, own.decoded_bytes) if token in counted else own
                found[token] = Traffic(*map(add, found[token], more))
                counted.add(token)
    return dict(found)


def _traffic_of(given: Input, cuts: Sequence[HostArray]) -> dict[str, Traffic]:
    source, along = given.source, dict(zip(given.axes, cuts))
    own = [along.get(axis, np.arange(2)) for axis in range(len(given.positions))]
    if isinstance(source, Coarsened):
        edges = [
            (np.union1d(units, p.start + p.step * ours + (p.step < 0)) - rising.start) * factor
            for units, p, rising, ours, factor in zip(
                source.cuts, given.positions, given.region, own, source.factors
            )
        ]
        return block_traffic(source.view.indexed(source.behind(given.region)), edges)
    assert isinstance(source, StoredArray)
    shape, size = source.layout.chunk_shape, source.layout.chunk_bytes
    count, visits = grid.cell_total(given.region, shape), map(_visits, given.positions, own, shape)
    return {given.source_token: Traffic(count, count * size, prod(visits) * size)}


def _cuts_within(edges: HostArray, span: range) -> HostArray:
    inner = edges[edges.searchsorted(span.start, "right") : edges.searchsorted(span.stop)]
    return np.concatenate([[span.start], inner, [span.stop]]) - span.start


def _visits(positions: range, cuts: HostArray, length: int) -> int:
    """How many chunks each run of positions touches, summed."""
    first, last = (
        (positions.start + positions.step * at) // length for at in (cuts[:-1], cuts[1:] - 1)
    )
    return int(np.minimum(abs(last - first) + 1, np.diff(cuts)).sum())


def _decodings(partition: Partition, segment: PlanSegment, windows: Windows, read: Read) -> int:
    total = 1
    for axis, (cuts, span, steps) in enumerate(zip(partition.cuts, segment.box, windows.grids)):
        stored = read.grid_along(axis, read.array.layout.chunk_shape)
        if stored is not None:
            pieces = max(
                steps.size, bisect_left(cuts, span.stop) - bisect_right(cuts, span.start) + 1
            )
            nested = stored.has_cuts_of(steps) or steps.has_cuts_of(stored)
            is_aligned = nested and not read.has_halo_along(axis)
            total *= max(pieces, stored.size) if is_aligned else pieces + stored.size - 1
    return total
