"""What a layer's array is made of."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from dask_zarrops.frontends.graph.layers.reshapes import is_in_c_order
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.plan.views import ArrayView

UNKNOWN_SIZE = -1
AS_SERIES = "as series"
"""Begins the reordering that flattens all but the first axis of each block. The old chunks follow."""
AFTER_A_RESHAPE = "it is reduced along an axis after a reshape"
BROADCAST_NODE = "it broadcasts what would have to be computed again for each block"


@dataclass(frozen=True, eq=False)
class Lineage:
    """What a layer's array is made of: a view of its values, and its chunks."""

    view: ArrayView
    chunks: Chunks
    reorderings: tuple[tuple[Any, ...], ...] = ()
    """Reshapes and masks since the view. With none, the view is the array, place for place;
    otherwise it only has the same values. Two arrays with equal reorderings still line up."""
    selection: tuple[ArrayView, ...] = ()
    """The masks among the reorderings."""
    reads: frozenset[str] = frozenset()
    """The layers that read what the view reads, except small arrays that are broadcast."""
    reason: str = "it does not come from a Zarr array"
    """Why it cannot be fused, if ``reads`` is empty."""

    @property
    def block_counts(self) -> tuple[int, ...]:
        return tuple(map(len, self.chunks))

    @property
    def arrangement(self) -> tuple[object, ...]:
        """What two arrays must share for their views to line up as their blocks do."""
        return self.chunks, self.reorderings, self.view.shape


def reshaping(before: Chunks, after: Chunks) -> tuple[object, ...]:
    """Return the reordering of a reshape of each block, from some chunks to others.

    In C order the chunks decide nothing, so an array can then be masked by one of other chunks.
    """
    is_plain = is_in_c_order(before) and is_in_c_order(after)
    return "reshape", tuple(map(sum, after)) if is_plain else (before, after)


def reads_of(lineages: Iterable[Lineage]) -> frozenset[str]:
    return frozenset().union(*(lineage.reads for lineage in lineages))


def spread(lineage: Lineage, order: list[int | None], chunks: Chunks) -> Lineage:
    """Return a lineage broadcast to these chunks. If it grows, its reads are too small to count."""
    view = lineage.view.spread(order, tuple(map(sum, chunks)))
    if prod(view.shape) == prod(lineage.view.shape):
        return replace(lineage, view=view, chunks=chunks)
    reason = "its Zarr arrays are all broadcast" if lineage.reads else lineage.reason
    return Lineage(view, chunks, reason=reason)
