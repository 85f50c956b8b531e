"""Reading several of Dask's blocks as one slab, where each would read its neighbours' chunks too."""

from math import prod

from dask_zarrops.config import Settings
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.blocks import BlockGrid
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.costs.visits import spans_within, stored_traffic, visits_to

_MIN_SLABS = 16
"""Fewer would leave threads idle that stock keeps busy."""
_FEW_DECODINGS = 1.25
_TASK_OVER_SLAB = 4
"""A task holds a slab three times: as it is read, with its boundary, and as a function has made it.
The last quarter is for decoding, and for the function's own arrays."""


def blocks_together(view: ArrayView, blocks: BlockGrid, settings: Settings) -> Shape:
    """Return how many blocks go into a slab along each axis.

    Each step doubles it along the axis where that saves the most decoding.
    """
    itemsize = max([view.dtype.itemsize, *(operand.dtype.itemsize for operand in view.inputs)])

    def decodings(together: Shape) -> float:
        spans = spans_within(blocks.joined(together).spans, view.largest.box)
        traffic = stored_traffic(visits_to(view.largest.inputs, spans) if spans else ())
        return traffic.decoded_bytes / max(1, traffic.distinct_bytes)

    def fits(together: Shape) -> bool:
        slabs = blocks.joined(together)
        shape = tuple(map(max, slabs.chunks))
        size = prod(shape) * itemsize + view.carried_bytes(shape)
        return size <= settings.task_bytes // _TASK_OVER_SLAB and prod(slabs.counts) >= _MIN_SLABS

    best = (1,) * len(view.shape)
    least = decodings(best)
    while least > _FEW_DECODINGS:
        doubled = ((*best[:axis], 2 * n, *best[axis + 1 :]) for axis, n in enumerate(best))
        options = [(decodings(together), together) for together in filter(fits, doubled)]
        if not options or min(options)[0] >= least:
            break
        least, best = min(options)
    return best
