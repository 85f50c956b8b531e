"""Reducing a NumPy batch by group, an element at a time."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch, Moments, Outlines
from dask_zarrops.kernels.blocks import (
    SHORT_ROW,
    HostArray,
    Receiver,
    Shape,
    better_of,
    broadcast,
    cut,
    flattened,
    merge_at,
)
from dask_zarrops.kernels.keys import KeySpans, to_keys
from dask_zarrops.kernels.strips import Strip, deep_strips

_STRIP_VALUES = 1 << 17
"""A strip has about this many values, so that the arrays that are made from it stay in the cache."""


class Members(NamedTuple):
    """Some elements that count, flat."""

    cells: HostArray
    """Each one's row of the state."""
    values: HostArray
    weights: HostArray | None


def members(batch: Batch, valid: HostArray | None) -> Iterator[Members]:
    """Yield the valid elements that are in a group, a strip at a time and in no particular order."""
    slots = batch.groups.expanded() if batch.groups else np.zeros((1,) * len(batch.shape), np.intp)
    numbers = batch.targets.numbers()
    # A group's cells are adjacent in the state. A strip that takes several of them for each label
    # therefore touches less memory than one that takes a single cell of many groups.
    first_labelled = next((axis for axis, length in enumerate(slots.shape) if length > 1), 0)
    for box in deep_strips(batch.shape, batch.shape, _STRIP_VALUES, first_labelled):
        strip = _ReorderedStrip.of(box)
        strip_slots = strip.cut(slots)
        cells = np.add(strip_slots * prod(batch.targets.tile), strip.cut(numbers), order="C")
        keep = None if valid is None else strip.cut(valid)
        if strip_slots.min() < 0:
            keep = strip_slots >= 0 if keep is None else keep & (strip_slots >= 0)
        index = slice(None) if keep is None else strip.flat(keep)
        values = strip.flat(strip.cut(batch.values))[index]
        weights = None if batch.weights is None else strip.flat(strip.cut(batch.weights))[index]
        yield Members(strip.flat(cells)[index], values, weights)


class _ReorderedStrip(NamedTuple):
    """A strip of a batch, with its axes in another order."""

    box: Strip
    order: Shape

    @classmethod
    def of(cls, box: Strip) -> "_ReorderedStrip":
        """Put the short axes first, since NumPy starts a loop for each row."""
        order = sorted(range(len(box)), key=lambda axis: len(box[axis]) >= SHORT_ROW)
        return cls(box, tuple(order))

    def cut(self, array: HostArray) -> HostArray:
        return cut(array, self.box).transpose(self.order)

    def flat(self, part: HostArray) -> HostArray:
        """Return what has been cut from an array, with a value for each of the box's elements."""
        return flattened(broadcast(part, tuple(len(self.box[axis]) for axis in self.order)))


def add_sums(
    batch: Batch, valid: HostArray | None, totals: HostArray | None, counts: HostArray | None
) -> None:
    for cells, values, weights in members(batch, valid):
        if totals is not None:
            if weights is not None:
                values = values.astype(totals.dtype) * weights.astype(totals.dtype)
            merge_at(np.add, totals, cells, values)
        if counts is not None:
            merge_at(np.add, counts, cells, 1 if weights is None else weights)


def add_moments(batch: Batch, valid: HostArray | None, state: Moments) -> None:
    table = np.empty(state.means.size, np.intp)
    for cells, values, weights in members(batch, valid):
        distinct, which = _renumbered(cells, table)
        values = values.astype(float, copy=False)
        counts = np.bincount(which, weights).astype(float)
        means = np.bincount(which, values if weights is None else values * weights) / counts
        squares = np.square(values - means.take(which))
        squares = np.bincount(which, squares if weights is None else squares * weights)
        touched = Moments(*(array[distinct] for array in state))
        touched.absorb(Moments(counts, means, squares))
        for array, changed in zip(state, touched):
            array[distinct] = changed


def _renumbered(cells: HostArray, table: HostArray) -> tuple[HostArray, HostArray]:
    """Return each cell once, and every element's place among those, without a sort.

    The table is scratch space with an entry for each cell. Of the elements that write to an entry,
    just one finds its own number there.
    """
    numbers = np.arange(cells.size)
    table[cells] = numbers
    distinct = cells[table.take(cells) == numbers]
    table[distinct] = numbers[: distinct.size]
    return distinct, table.take(cells)


def add_extremes(
    batch: Batch, valid: HostArray | None, state: HostArray, greatest: bool, skipna: bool
) -> None:
    for cells, values, _ in members(batch, valid):
        merge_at(better_of(greatest, skipna), state, cells, values)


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
    for cells, slots, weights in members(batch, batch.where):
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
        merge_at(np.add, state.areas, cells, lengths)
        for axis, (along, corner) in enumerate(zip(positions, place.corner[-ndim:])):
            starts, extents = along + corner, lengths if axis == ndim - 1 else ones
            at = cells * ndim + axis
            merge_at(np.add, state.sums.reshape(-1), at, (starts + (extents - 1) / 2) * lengths)
            merge_at(np.minimum, state.starts.reshape(-1), at, starts)
            merge_at(np.maximum, state.stops.reshape(-1), at, starts + extents)


def count_in_spans(batch: Batch, spans: KeySpans, counts: HostArray) -> None:
    assert spans.shifts is not None
    for which, keys, weights in _in_spans(batch, spans):
        buckets = ((keys - spans.lows[which]) >> spans.shifts[which]).astype(np.intp)
        places = which * counts.shape[1] + buckets
        merge_at(np.add, counts.reshape(-1), places, 1 if weights is None else weights)


def collect_in_spans(batch: Batch, spans: KeySpans, room: int, receiver: Receiver) -> None:
    for found in _in_spans(batch, spans):
        receiver.use(*found)


def _in_spans(
    batch: Batch, spans: KeySpans
) -> Iterator[tuple[HostArray, HostArray, HostArray | None]]:
    """Yield the span, the key and the weight of the elements that are in a span."""
    for cells, values, weights in members(batch, batch.where):
        keys = to_keys(values)
        which = batch.kernels.find_spans(keys, cells, spans)
        inside = np.flatnonzero(which >= 0)
        yield which[inside], keys[inside], None if weights is None else weights[inside]
