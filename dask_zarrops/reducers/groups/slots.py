"""From the labels of a batch to the slots of their groups."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from dask_zarrops.kernels.backends import kernels_for
from dask_zarrops.kernels.batches import Batch, Runs, SlotFinder, Targets
from dask_zarrops.kernels.blocks import (
    Block,
    DType,
    Filtered,
    HostArray,
    flattened,
    namespace,
    on_device,
)

_MAX_TABLE = 1 << 22
_UNKNOWN = -2
_MIN_GAIN = 16


def places_in(ordered: HostArray, labels: HostArray) -> HostArray:
    """Where each label is among some that are sorted, or -1."""
    if not ordered.size:
        return np.full(labels.shape, -1)
    at = np.minimum(np.searchsorted(ordered, labels), ordered.size - 1)
    return np.where(ordered[at] == labels, at, -1)


def distinct_labels(labels: HostArray) -> HostArray:
    """Sorted, and without NaN, NaT and what is masked."""
    flat = _without_repeats(np.ma.compressed(labels))  # Labels come in runs, so less is sorted.
    return _without_repeats(np.sort(flat[flat == flat]))


def _without_repeats(flat: HostArray) -> HostArray:
    return np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]])


class LabelSlots:
    """Gives a slot to each label when it is first met."""

    def __init__(self, dtype: DType, is_wanted: Callable[[HostArray], HostArray]) -> None:
        self.labels, self.slots = np.empty(0, dtype), np.empty(0, np.intp)
        """Those met so far, sorted, and their slots."""
        self._is_wanted = is_wanted
        self._table = np.zeros(0, np.int32)
        """For small integers, which need no search: the slot, -1 or _UNKNOWN."""

    def __call__(self, labels: HostArray, compiled: bool) -> HostArray:
        if (
            labels.dtype.kind not in "iu"
            or labels.min() < 0
            or (most := int(labels.max())) >= _MAX_TABLE
        ):
            return self._searched(labels)
        if most >= self._table.size:
            old, self._table = self._table, np.full(min(2 * most + 1, _MAX_TABLE), _UNKNOWN, "i4")
            self._table[: old.size] = old
        if (new := kernels_for(labels, compiled).mark_new(labels, self._table, _UNKNOWN)).size:
            self._table[new] = self._searched(new)
        return self._table.take(labels.astype(np.intp)).astype(np.intp)

    def _searched(self, labels: HostArray) -> HostArray:
        at = places_in(self.labels, labels)
        new = distinct_labels(labels[at < 0])
        if (new := new[self._is_wanted(new)]).size:
            order = np.argsort(both := np.concatenate([self.labels, new]), kind="stable")
            self.slots = np.concatenate([self.slots, np.arange(self.slots.size, both.size)])[order]
            self.labels = both[order]
            at = places_in(self.labels, labels)
        return np.where(at < 0, -1, self.slots[at]) if self.slots.size else at


def in_groups(batch: Batch, slots_of: SlotFinder, by_line: bool = False) -> Batch | None:
    """The batch as kernels take it, or None if it has no member of any group.

    With ``by_line`` every element's run is listed, and none passes the end of the last axis.
    """
    labels, batch = batch.labels, replace(batch, labels=None)
    assert labels is not None
    if on_device(batch.values):
        return _with_cells(batch, labels, slots_of)
    if labels.size == 1:
        flat = np.ma.compressed(labels)
        slot = int(slots_of(flat, batch.compiled)[0]) if flat.size else -1
        if slot < 0 or not by_line:
            return None if slot < 0 else _in_one_group(batch, slot)
    runs = _runs_of(labels, batch, slots_of, by_line)
    if runs.slots.max() < 0:
        return None
    batch = replace(batch, groups=runs)
    is_constant = all(array.size == 1 for array in batch.arrays)
    return _counted(batch, runs) if is_constant and not by_line else batch


def _with_cells(batch: Batch, labels: Block, slots_of: SlotFinder) -> Batch | None:
    assert batch.task_labels is not None
    if not batch.task_labels.assign_slots(slots_of):
        return None
    if on_device(labels):
        slots = batch.task_labels.slots_for(labels, slots_of)
    else:
        runs = _runs_of(labels, batch, slots_of, False)
        slots = namespace(batch.values).asarray(runs.expanded().astype(np.int32))
    firsts = np.maximum(slots, 0).astype(np.uint32) * np.uint32(prod(batch.targets.tile))
    cells = firsts + batch.targets.numbers(slots).astype(np.uint32)
    return replace(batch, member_cells=Filtered(batch.flat(cells), batch.flat(slots >= 0)))


def _in_one_group(batch: Batch, slot: int) -> Batch:
    """The group is a new first axis of the cells. Its length is -1: the state decides it."""
    tile, corner, shape = batch.targets
    targets = Targets((-1, *tile), (slot, *corner), (1, *shape))
    return replace(
        batch.mapped(lambda array: array[None]), shape=(1, *batch.shape), targets=targets
    )


def _runs_of(labels: HostArray, batch: Batch, slots_of: SlotFinder, by_line: bool) -> Runs:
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
    flat = flattened(np.broadcast_to(np.ma.getdata(labels), searched))
    if np.ma.is_masked(labels):
        has_label = ~np.broadcast_to(np.ma.getmaskarray(labels), searched).reshape(-1)
        slots = np.full(flat.size, -1)
        slots[has_label] = slots_of(flat[has_label], batch.compiled) if has_label.any() else -1
        flat, slots_of = slots, lambda found, _: found
    starts, own = kernels_for(flat, batch.compiled).find_runs(flat, prod(searched[row_axis:]))
    slots = slots_of(own, batch.compiled)
    return Runs(whole, row_axis, starts if searched == whole else starts * prod(whole[end:]), slots)


def _counted(batch: Batch, runs: Runs) -> Batch:
    """An absent chunk is one value in each of its groups, with a count."""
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
