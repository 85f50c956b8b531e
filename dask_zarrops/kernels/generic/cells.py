"""Reducing a NumPy or CuPy batch along its axes. Only the reduced values reach the host."""

from contextlib import AbstractContextManager, nullcontext
from functools import reduce

import numpy as np

from dask_zarrops.kernels.batches import Batch, Moments, NaNs
from dask_zarrops.kernels.blocks import Block, DType, HostArray, is_narrow, namespace, on_device
from dask_zarrops.kernels.generic import groups
from dask_zarrops.kernels.generic.windows import reduced_windows
from dask_zarrops.kernels.residency import accumulating, key_of, total_for, when_copied

SHORT_ROW = 16
"""With fewer values along the last axis, starting a loop for each row costs more than the row."""


def add_sums(batch: Batch, totals: HostArray | None, counts: HostArray | None, nans: NaNs) -> None:
    valid = valid_in(batch, nans is NaNs.SKIP)
    if batch.groups:
        return groups.add_sums(groups.members(batch, valid), totals, counts)
    if counts is not None and nans is NaNs.AS_ZERO:
        numbers = _summed(batch, batch.values == batch.values, valid, counts.dtype)
        _merge(counts, batch, numbers)
    elif counts is not None:
        _merge(counts, batch, _counted(batch, valid, counts.dtype))
    if totals is not None:
        values = batch.values
        if nans is NaNs.AS_ZERO:
            values = np.where(values == values, values, values.dtype.type(0))
        _merge(totals, batch, _summed(batch, values, valid, totals.dtype))


def _merge(state: HostArray, batch: Batch, found: Block, merge: np.ufunc = np.add) -> None:
    with total_for(state, found, merge) if on_device(found) else nullcontext(state) as total:
        cells = batch.targets.view_of(total)
        merge(cells, found, out=cells)


def moments_for(state: Moments, like: Block) -> AbstractContextManager[Moments]:
    """The state, or for a block on a device one there that is later absorbed into it."""
    if not on_device(like):
        return nullcontext(state)

    def make() -> Moments:
        return Moments(*namespace(like).zeros((3, state.means.size)))

    def close(own: Moments) -> None:
        when_copied(lambda *found: state.absorb(Moments(*found)), *own)

    return accumulating(key_of(state.means), like, make, close)


def add_moments(batch: Batch, state: Moments, skipna: bool) -> None:
    valid, dtype = valid_in(batch, skipna), state.means.dtype
    if batch.groups:
        return groups.add_moments(groups.members(batch, valid), state)
    weights = _counted(batch, valid, dtype)
    means = _summed(batch, batch.values, valid, dtype)
    means /= weights + (weights == 0)
    deviations = batch.values - means
    deviations *= deviations
    squares = _summed(batch, deviations, valid, dtype)
    with moments_for(state, means) as own:
        own.within(batch.targets).absorb(Moments(weights, means, squares))


def add_extremes(batch: Batch, state: HostArray, greatest: bool, skipna: bool) -> None:
    if batch.groups:
        members = groups.members(batch, valid_in(batch, skipna))
        return groups.add_extremes(members, state, greatest, skipna)
    values = batch.values
    better: np.ufunc = np.maximum if greatest else np.minimum
    if (valid := valid_in(batch, skipna)) is not None:
        values = np.where(valid, values, worst(values.dtype, greatest))
    found = values
    if axes := tuple(axis for axis in batch.reduced if values.shape[axis] > 1):
        if 1 < values.shape[-1] < SHORT_ROW and not on_device(values):
            found = _folded(values, better, axes)
        else:
            found = (values.max if greatest else values.min)(axis=axes, keepdims=True)
    if valid is not None and skipna and state.dtype.kind == "f":
        has_any = valid.max(axis=batch.reduced, keepdims=True)
        found = np.where(has_any, found, found.dtype.type(np.nan))
        better = np.fmax if greatest else np.fmin
    _merge(state, batch, found, better)


def worst(dtype: DType, greatest: bool) -> np.generic:
    """The value that any other equals or beats."""
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if greatest else np.iinfo(dtype).max)
    return dtype.type(not greatest if dtype.kind == "b" else -np.inf if greatest else np.inf)


def _folded(values: Block, better: np.ufunc, axes: tuple[int, ...]) -> Block:
    """The extremes along some axes, by comparing halves or columns of the array.

    NumPy would reduce one short row at a time. Halves may overlap, which changes no extreme.
    """
    for axis in axes:
        if axis == values.ndim - 1:
            return reduce(better, np.split(values, values.shape[axis], axis))
        while (length := values.shape[axis]) > 1:
            before, half = (slice(None),) * axis, (length + 1) // 2
            values = better(values[*before, :half], values[*before, -half:])
    return values


def valid_in(batch: Batch, skipna: bool) -> Block | None:
    """Which elements count, unless all do."""
    if not skipna or batch.values.dtype.kind != "f":
        return batch.where
    numbers = batch.values == batch.values
    return numbers if batch.where is None else numbers & batch.where


def _counted(batch: Batch, valid: Block | None, dtype: DType) -> Block:
    """A plain number if it is the same for every cell."""
    if valid is None and batch.weights is None:
        return batch.size // batch.targets.size
    ones = np.ones_like(batch.weights, bool) if valid is None else valid
    return _summed(batch, ones, None if batch.weights is None else valid, dtype)


def _summed(batch: Batch, values: Block, valid: Block | None, dtype: DType) -> Block:
    if batch.weights is not None:
        values = values.astype(dtype, copy=False) * batch.weights.astype(dtype, copy=False)
    if valid is not None:
        values = np.where(valid, values, values.dtype.type(0))
    is_short = is_narrow(values.dtype) and batch.size < batch.targets.size << 15
    if is_short and dtype.kind in "iu" and np.can_cast(values.dtype, dtype):
        dtype = np.dtype(f"{dtype.kind}4")  # It cannot overflow, and is twice as fast.
    if batch.reduced and batch.size < SHORT_ROW * batch.targets.size and not on_device(values):
        sums = reduced_windows(
            batch.expanded(values)[None], tuple(a + 1 for a in batch.reduced), np.add, dtype
        )
        return sums.reshape(batch.targets.shape)
    return batch.expanded(values).sum(axis=batch.reduced, dtype=dtype, keepdims=True)
