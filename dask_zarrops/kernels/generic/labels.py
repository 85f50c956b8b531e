"""From the labels of a NumPy batch to runs of equal groups."""

from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import prod

import numpy as np

from dask_zarrops.kernels.batches import Batch, Runs, SlotFinder, Targets
from dask_zarrops.kernels.blocks import HostArray, broadcast, cut, flattened, is_narrow

_MIN_GAIN = 16
_SAMPLED_PAIRS = 512
_SHORT_RUN = 3
"""Runs that are shorter on average are reduced sooner value by value."""
_LONG_RUN = 8192
"""From this many values on, a run is reduced sooner as a batch of its own than value by value."""


def is_scattered(labels: HostArray) -> bool:
    """Whether the runs in some flat labels are too short to look for, going by a sample of neighbours."""
    # An odd step does not fall in with the lengths of rows, which are mostly even.
    step = 1 + 2 * (labels.size // (2 * _SAMPLED_PAIRS))
    before, after = labels[:-1:step], labels[1::step]
    differ = (before != after) & (before == before)  # NaN comes in runs too.
    return bool(_SHORT_RUN * np.count_nonzero(differ) > differ.size)


def distinct_labels(labels: HostArray) -> HostArray:
    """Return each label once, sorted, and without NaN, NaT and what is masked."""
    flat = _without_repeats(np.ma.compressed(labels))  # Labels come in runs, so less is sorted.
    # For narrow integers NumPy's stable sort is a radix sort, and quicker than its default.
    is_by_radix = flat.dtype.kind in "iu" and is_narrow(flat.dtype)
    return _without_repeats(np.sort(flat[flat == flat], stable=is_by_radix))


def _without_repeats(flat: HostArray) -> HostArray:
    return np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]])


def grouped(batch: Batch, slots_of: SlotFinder, by_line: bool = False) -> Batch | None:
    labels, batch = batch.labels, replace(batch, labels=None)
    assert labels is not None
    if labels.size == 1:
        flat = np.ma.compressed(labels)
        slot = int(slots_of(flat, batch.backend)[0]) if flat.size else -1
        if slot < 0:
            return None
        if not by_line:
            return _in_one_group(batch, slot)
    runs = runs_of(labels, batch, slots_of, by_line)
    if runs.slots.max() < 0:
        return None
    batch = replace(batch, groups=runs)
    is_constant = all(array.size == 1 for array in batch.arrays)
    return _counted(batch, runs) if is_constant and not by_line else batch


def _in_one_group(batch: Batch, slot: int) -> Batch:
    """Return a batch whose cells have the group as a new first axis, of a length that the state decides."""
    tile, corner, shape = batch.targets
    targets = Targets((-1, *tile), (slot, *corner), (1, *shape))
    return replace(
        batch.mapped(lambda array: array[None]), shape=(1, *batch.shape), targets=targets
    )


def by_run(batch: Batch) -> list[Batch] | None:
    """Cut a grouped batch into slabs along one axis, each of which lies in one group.

    Return None unless the labels change only along that axis, and the slabs are large.
    """
    runs = batch.groups
    assert runs is not None
    labelled_axes = [axis for axis, length in enumerate(runs.shape) if length > 1]
    axis = next(iter(labelled_axes), 0)
    if batch.targets.shape[axis] > 1 or batch.size < _LONG_RUN * runs.slots.size:
        return None
    changes = np.append(0, 1 + np.flatnonzero(np.diff(runs.slots)))
    flat_edges = np.append(runs.starts[changes], prod(runs.shape))
    edges, remainders = np.divmod(flat_edges, prod(runs.shape[axis + 1 :]))
    if remainders.any():
        return None
    slabs = []
    for slot, span in zip(runs.slots[changes].tolist(), pairwise(edges.tolist())):
        box = [*map(range, batch.shape)]
        if labelled_axes:
            box[axis] = range(*span)
        slab = replace(batch.mapped(partial(cut, box=box)), shape=tuple(map(len, box)), groups=None)
        if slot >= 0:
            slabs.append(_in_one_group(slab, slot))
    return slabs


def runs_of(labels: HostArray, batch: Batch, slots_of: SlotFinder, by_line: bool) -> Runs:
    shape, cells = batch.shape, batch.targets.shape
    row_axis = 1 + max((axis for axis, count in enumerate(cells) if count > 1), default=-1)
    whole = labels.shape[:row_axis] + shape[row_axis:]
    if by_line:
        row_axis = max(row_axis, len(shape) - 1)
        whole = tuple(1 if count > 1 else length for count, length in zip(cells, shape))
    end = len(shape)  # From here on the labels are only repeated.
    while end > row_axis and labels.shape[end - 1] == 1:
        end -= 1
    searched = whole[:end] + labels.shape[end:]
    flat = flattened(broadcast(np.ma.getdata(labels), searched))
    if np.ma.is_masked(labels):
        has_label = ~np.broadcast_to(np.ma.getmaskarray(labels), searched).reshape(-1)
        slots = np.full(flat.size, -1)
        slots[has_label] = slots_of(flat[has_label], batch.backend) if has_label.any() else -1
        flat, slots_of = slots, lambda run_slots, _: run_slots
    row_length = prod(searched[row_axis:])
    if row_length == 1 or (searched == whole and is_scattered(flat)):
        starts, run_labels = np.arange(flat.size + 1), flat
    else:
        starts, run_labels = batch.backend.kernels_for(flat).find_runs(flat, row_length)
    starts = starts if searched == whole else starts * prod(whole[end:])
    return Runs(whole, row_axis, starts, slots_of(run_labels, batch.backend))


def _counted(batch: Batch, runs: Runs) -> Batch:
    """Return a batch of one value, as an absent chunk is, as that value and a count for each group."""
    slots, which = np.unique(runs.slots, return_inverse=True)
    if _MIN_GAIN * slots.size * batch.targets.size > batch.size:
        return batch
    repeats = batch.size // batch.targets.size // prod(runs.shape)
    counts = np.bincount(which, np.diff(runs.starts)).astype(np.int64) * repeats
    counts = counts.reshape((1,) * len(batch.shape) + (-1,))
    tile, corner, shape = batch.targets
    return replace(
        batch.mapped(lambda array: array[..., None]),
        shape=(*shape, slots.size),
        targets=Targets((*tile, 1), (*corner, 0), (*shape, 1)),
        weights=counts if batch.weights is None else counts * batch.weights[..., None],
        groups=Runs(counts.shape, len(shape), np.arange(slots.size + 1), slots),
    )
