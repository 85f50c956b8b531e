"""The one search for quantiles: closing in on all the wanted ranks at once, a pass at a time.

Values are compared as *keys*, unsigned integers that sort as they do. A *span* is a range of one
cell's keys that is known to hold a wanted rank. A pass cuts each span into buckets and counts them,
and the bucket that holds a rank is its next span. How the buckets are counted is up to a ``Step``.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, merge_at
from dask_zarrops.kernels.keys import from_keys
from dask_zarrops.reducers.base import Partial, Reducers, data_changed
from dask_zarrops.reducers.bins import countable
from dask_zarrops.reducers.quantiles.methods import Quantiles

MIN_BITS, _MAX_BITS = 4, 16


class KeySpanList(NamedTuple):
    """Sorted by cell and key. Each holds ``sizes`` keys, from its low to its high inclusive."""

    cells: HostArray
    lows: HostArray
    highs: HostArray
    sizes: HostArray


class Counted(NamedTuple):
    """What a pass found: the buckets that are not empty, sorted by span and key."""

    spans: HostArray
    lows: HostArray
    highs: HostArray
    counts: HostArray
    extremes: tuple[HostArray, HostArray] | None = None
    """The least and the greatest key of each span, if the pass found those too."""


class Step(Protocol):
    """One pass over some spans."""

    @property
    def reducers(self) -> Reducers: ...

    def counted(self, last_pass: Partial) -> Counted: ...


class Advance(NamedTuple):
    reducers: Reducers
    """For the next pass."""
    quantiles: HostArray
    """A row for each cell, once there are no reducers. It means nothing for a cell without a span."""


def bits_for(spans: int, counters: int) -> int:
    """Return how many bits of each key a pass can settle, with that many counters for all spans."""
    return max(MIN_BITS, min(_MAX_BITS, (counters // max(1, spans)).bit_length() - 1))


def advanced(
    quantiles: Quantiles,
    dtype: DType,
    sizes: HostArray,
    spans: KeySpanList,
    passes: Iterable[Partial],
    step_for: Callable[[KeySpanList], Step],
) -> Advance:
    """Go through the passes so far, from one span for each cell that has an answer.

    Every task does so for itself, and needs no other's conclusions. ``sizes`` has all the cells'.
    """
    sizes = np.maximum(sizes, 1)[:, None]
    ranks = quantiles.ranks(sizes)
    keys = np.zeros(ranks.size, spans.lows.dtype)
    # For each rank that is still sought: its place in ``keys``, its span, and its rank in that.
    places = np.arange(ranks.size).reshape(ranks.shape)[:, spans.cells]
    which = np.broadcast_to(np.arange(spans.cells.size)[:, None], places.shape).reshape(-1)
    places, within = places.reshape(-1), ranks[:, spans.cells].reshape(-1)
    is_sought, later = np.ones(places.size, bool), iter(passes)
    while True:
        keys[places[is_sought]] = spans.lows[which[is_sought]]
        is_sought &= (spans.lows < spans.highs)[which]
        places, within = places[is_sought], within[is_sought]
        used, which = np.unique(which[is_sought], return_inverse=True)
        if not used.size:
            values = from_keys(keys, countable(dtype)).view(dtype).reshape(ranks.shape)
            with np.errstate(all="ignore"):
                return Advance((), quantiles.blended(sizes, values))
        spans = KeySpanList(*(array[used] for array in spans))
        step = step_for(spans)
        if (last_pass := next(later, None)) is None:
            return Advance(step.reducers, np.empty(0))
        counted, is_sought = step.counted(last_pass), np.ones(places.size, bool)
        if counted.extremes:
            for extreme, rank in zip(counted.extremes, (0, spans.sizes[which] - 1)):
                keys[places[within == rank]] = extreme[which[within == rank]]
                is_sought &= within != rank
        spans, which, within = _narrowed(spans, counted, which, within)


def _narrowed(
    spans: KeySpanList, counted: Counted, which: HostArray, within: HostArray
) -> tuple[KeySpanList, HostArray, HostArray]:
    """Return the spans that the ranks turn out to lie in, each rank's span, and its rank in that."""
    sizes = np.zeros_like(spans.sizes)
    merge_at(np.add, sizes, counted.spans, counted.counts)
    if not np.array_equal(sizes, spans.sizes):
        raise data_changed()
    ends, overall = counted.counts.cumsum(), (sizes.cumsum() - sizes)[which] + within
    at = ends.searchsorted(overall, "right")
    used, which = np.unique(at, return_inverse=True)
    cells = spans.cells[counted.spans[used]]
    holding = KeySpanList(cells, counted.lows[used], counted.highs[used], counted.counts[used])
    return holding, which, overall - (ends - counted.counts)[at]


def bucket_bounds(
    spans: KeySpanList, which: HostArray, buckets: HostArray, shifts: HostArray
) -> tuple[HostArray, HostArray]:
    """Return the first and last key of some buckets, each ``2**shift`` keys of one of the spans."""
    lows = spans.lows[which] + (buckets.astype(shifts.dtype) << shifts[which])
    widths = (np.ones_like(lows) << shifts[which]) - 1
    return lows, lows + np.minimum(spans.highs[which] - lows, widths)
