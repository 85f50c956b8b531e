"""Reducing a NumPy batch by group, an element at a time."""

from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch, Moments
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.keys import KeySpans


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


def add_sums(found: Members, totals: HostArray | None, counts: HostArray | None) -> None:
    cells, values, weights = found
    if totals is not None:
        values = values.astype(totals.dtype)
        np.add.at(
            totals, cells, values if weights is None else values * weights.astype(totals.dtype)
        )
    if counts is not None:
        np.add.at(counts, cells, np.asarray(1 if weights is None else weights, counts.dtype))


def add_moments(found: Members, state: Moments) -> None:
    cells, which = np.unique(found.cells, return_inverse=True)
    values, weights = found.values.astype(float), 1 if found.weights is None else found.weights
    counts = np.bincount(which, found.weights).astype(float)
    means = np.bincount(which, values * weights) / counts
    squares = np.bincount(which, (values - means[which]) ** 2 * weights)
    own = Moments(*(array[cells] for array in state))
    own.absorb(Moments(counts, means, squares))
    for array, changed in zip(state, own):
        array[cells] = changed


def add_extremes(found: Members, state: HostArray, greatest: bool, skipna: bool) -> None:
    functions = (np.fmin, np.fmax) if skipna else (np.minimum, np.maximum)
    functions[greatest].at(state, found.cells, found.values)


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
    found = first - 1
    for power in reversed(range(int((stop - first).max(initial=0)).bit_length())):
        further = found + (1 << power)
        found = np.where(
            (further < stop) & (spans.lows.take(further, mode="clip") <= keys), further, found
        )
    return np.where((found >= first) & (keys <= spans.highs[found]), found, -1)
