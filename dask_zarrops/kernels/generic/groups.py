"""Reducing a NumPy batch by group, an element at a time."""

from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch, Moments, Outlines
from dask_zarrops.kernels.blocks import HostArray, Receiver, better_of
from dask_zarrops.kernels.keys import KeySpans, to_keys


class Members(NamedTuple):
    """The elements that count, flat."""

    cells: HostArray
    values: HostArray
    weights: HostArray | None


def members(batch: Batch, valid: HostArray | None) -> Members:
    cells = batch.cell_numbers()
    keep = batch.flat(cells >= 0 if valid is None else valid & (cells >= 0))
    index = slice(None) if keep.all() else keep
    weights = None if batch.weights is None else batch.flat(batch.weights)[index]
    return Members(batch.flat(cells)[index], batch.flat(batch.values)[index], weights)


def add_sums(elements: Members, totals: HostArray | None, counts: HostArray | None) -> None:
    cells, values, weights = elements
    if totals is not None:
        values = values.astype(totals.dtype)
        np.add.at(
            totals, cells, values if weights is None else values * weights.astype(totals.dtype)
        )
    if counts is not None:
        np.add.at(counts, cells, np.asarray(1 if weights is None else weights, counts.dtype))


def add_moments(elements: Members, state: Moments) -> None:
    cells, which = np.unique(elements.cells, return_inverse=True)
    values, weights = (
        elements.values.astype(float),
        1 if elements.weights is None else elements.weights,
    )
    counts = np.bincount(which, elements.weights).astype(float)
    means = np.bincount(which, values * weights) / counts
    squares = np.bincount(which, (values - means[which]) ** 2 * weights)
    touched = Moments(*(array[cells] for array in state))
    touched.absorb(Moments(counts, means, squares))
    for array, changed in zip(state, touched):
        array[cells] = changed


def add_extremes(elements: Members, state: HostArray, greatest: bool, skipna: bool) -> None:
    better_of(greatest, skipna).at(state, elements.cells, elements.values)


def find_runs(labels: HostArray, row_length: int) -> tuple[HostArray, HostArray]:
    is_start = np.ones(labels.size + 1, bool)
    is_start[1:-1] = labels[1:] != labels[:-1]
    is_start[::row_length] = True
    starts = np.flatnonzero(is_start)
    return starts, labels[starts[:-1]]


def mark_new(labels: HostArray, table: HostArray, unknown: int) -> HostArray:
    new = labels[table[labels] == unknown]
    table[new] = turns = np.arange(new.size) + unknown + 1
    return new[table[new] == turns]  # Each once, without a sort.


def find_spans(keys: HostArray, cells: HostArray, spans: KeySpans) -> HostArray:
    """A binary search in every cell's spans at once."""
    first, stop = spans.firsts[cells], spans.firsts[cells + 1]
    numbers = first - 1
    for power in reversed(range(int((stop - first).max(initial=0)).bit_length())):
        further = numbers + (1 << power)
        numbers = np.where(
            (further < stop) & (spans.lows.take(further, mode="clip") <= keys), further, numbers
        )
    return np.where((numbers >= first) & (keys <= spans.highs[numbers]), numbers, -1)


def add_by_group(batch: Batch, sums: HostArray) -> None:
    cells, slots, weights = members(batch, batch.where)
    places = (cells * sums.shape[1] + slots).astype(np.uint32)
    batch.kernels.add_at(places, weights, sums.reshape(-1))


def add_outlines(batch: Batch, state: Outlines) -> None:
    """Add up the outlines from the runs of labels along the last axis."""
    runs, place, ndim = batch.groups, batch.place, state.sums.shape[1]
    assert runs is not None
    assert place is not None
    used = np.flatnonzero(runs.slots >= 0)
    lengths, ones = runs.starts[used + 1] - runs.starts[used], np.int64(1)
    positions = np.unravel_index(runs.starts[used], runs.shape)[-ndim:]
    for channel in batch.targets.numbers().flat:
        cells = runs.slots[used] * prod(batch.targets.tile) + channel
        np.add.at(state.areas, cells, lengths)
        for axis, (along, corner) in enumerate(zip(positions, place.corner[-ndim:])):
            starts, extents = along + corner, lengths if axis == ndim - 1 else ones
            at = cells * ndim + axis
            np.add.at(state.sums.reshape(-1), at, (starts + (extents - 1) / 2) * lengths)
            np.minimum.at(state.starts.reshape(-1), at, starts)
            np.maximum.at(state.stops.reshape(-1), at, starts + extents)


def count_in_spans(batch: Batch, spans: KeySpans, counts: HostArray) -> None:
    assert spans.shifts is not None
    which, keys, weights = _in_spans(batch, spans)
    buckets = ((keys - spans.lows[which]) >> spans.shifts[which]).astype(np.intp)
    places = which * counts.shape[1] + buckets
    np.add.at(counts.reshape(-1), places, 1 if weights is None else weights)


def collect_in_spans(batch: Batch, spans: KeySpans, room: int, receiver: Receiver) -> None:
    receiver.use(*_in_spans(batch, spans))


def _in_spans(batch: Batch, spans: KeySpans) -> tuple[HostArray, HostArray, HostArray | None]:
    """Return the span, the key and the weight of each element that is in a span."""
    cells, values, weights = members(batch, batch.where)
    keys = to_keys(values)
    which = batch.kernels.find_spans(keys, cells, spans)
    inside = np.flatnonzero(which >= 0)
    return which[inside], keys[inside], None if weights is None else weights[inside]
