"""Reducing a NumPy or CuPy batch along its axes. Only the reduced values reach the host."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, TypeVar, cast

import numpy as np

from dask_zarrops.kernels.batches import Batch, Moments
from dask_zarrops.kernels.blocks import (
    SHORT_ROW,
    Block,
    DType,
    HostArray,
    better_of,
    namespace,
    on_device,
)
from dask_zarrops.kernels.cuda.residency import accumulating, key_of, total_for, when_copied
from dask_zarrops.kernels.generic import groups
from dask_zarrops.kernels.generic.labels import by_run

_Adds = TypeVar("_Adds", bound=Callable[..., None])


def _run_by_run(add: _Adds) -> _Adds:
    """Make a kernel take each long run of a grouped batch as a batch of its own."""

    def add_each(batch: Batch, *arguments: Any, **keywords: Any) -> None:
        for part in (batch.groups and by_run(batch)) or [batch]:
            add(part, *arguments, **keywords)

    return cast(_Adds, add_each)


@_run_by_run
def add_sums(
    batch: Batch, totals: HostArray | None, counts: HostArray | None, skipna: bool
) -> None:
    valid = valid_in(batch, skipna)
    if batch.groups:
        return groups.add_sums(batch, valid, totals, counts)
    if counts is not None:
        _merge(counts, batch, _counted(batch, valid, counts.dtype))
    if totals is not None:
        _merge(totals, batch, _summed(batch, batch.values, valid, totals.dtype))


def _merge(state: HostArray, batch: Batch, reduced: Block, merge: np.ufunc = np.add) -> None:
    with total_for(state, reduced, merge) if on_device(reduced) else nullcontext(state) as total:
        cells = batch.targets.view_of(total)
        merge(cells, reduced, out=cells)


def moments_for(state: Moments, like: Block) -> AbstractContextManager[Moments]:
    """The state, or for a block on a device one there that is later absorbed into it."""
    if not on_device(like):
        return nullcontext(state)

    def make() -> Moments:
        return Moments(*namespace(like).zeros((3, state.means.size)))

    def close(mirror: Moments) -> None:
        when_copied(lambda *copies: state.absorb(Moments(*copies)), *mirror)

    return accumulating(key_of(state.means), like, make, close)


@_run_by_run
def add_moments(batch: Batch, state: Moments, skipna: bool) -> None:
    valid, dtype = valid_in(batch, skipna), state.means.dtype
    if batch.groups:
        return groups.add_moments(batch, valid, state)
    weights = _counted(batch, valid, dtype)
    means = _summed(batch, batch.values, valid, dtype)
    means /= weights + (weights == 0)
    deviations = batch.values - means
    deviations *= deviations
    squares = _summed(batch, deviations, valid, dtype)
    with moments_for(state, means) as moments:
        moments.within(batch.targets).absorb(Moments(weights, means, squares))


@_run_by_run
def add_extremes(batch: Batch, state: HostArray, greatest: bool, skipna: bool) -> None:
    if batch.groups:
        return groups.add_extremes(batch, valid_in(batch, skipna), state, greatest, skipna)
    values, axes = batch.values, tuple(a for a in batch.reduced if batch.values.shape[a] > 1)
    skipna &= values.dtype.kind == "f"
    better = better_of(greatest, skipna)
    if batch.where is None and _has_short_rows(values, axes):
        # Multiplying makes a signalling NaN quiet, which fmin would otherwise let win.
        extremes = _by_layers(values * 1 if skipna else values, axes, better, values.dtype)
        return _merge(state, batch, extremes, better)
    if (valid := valid_in(batch, skipna)) is not None:
        values = np.where(valid, values, worst(values.dtype, greatest))
    extremes = (values.max if greatest else values.min)(axis=batch.reduced, keepdims=True)
    if valid is not None and skipna:
        has_any = valid.max(axis=batch.reduced, keepdims=True)
        extremes = np.where(has_any, extremes, extremes.dtype.type(np.nan))
    _merge(state, batch, extremes, better)


def worst(dtype: DType, greatest: bool) -> np.generic:
    """The value that any other equals or beats."""
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if greatest else np.iinfo(dtype).max)
    if dtype.kind == "b":
        return dtype.type(not greatest)
    return dtype.type(-np.inf if greatest else np.inf)


def _has_short_rows(values: Block, axes: tuple[int, ...]) -> bool:
    """Whether NumPy's own reduction would spend its time starting loops, as over small windows."""
    size = prod(values.shape[axis] for axis in axes)
    is_windows = values.ndim - 1 in axes and values.ndim - 2 not in axes
    return (
        bool(axes)
        and not on_device(values)
        and (values.shape[-1] < SHORT_ROW or size < SHORT_ROW or is_windows)
    )


def valid_in(batch: Batch, skipna: bool) -> Block | None:
    """Which elements count, unless all do."""
    if not skipna or batch.values.dtype.kind != "f":
        return batch.where
    numbers = batch.values == batch.values
    if not on_device(numbers) and numbers.all():
        return batch.where
    return numbers if batch.where is None else numbers & batch.where


def _counted(batch: Batch, valid: Block | None, dtype: DType) -> Block:
    """Return the weight of each cell's valid values, as a plain number if it is the same for all."""
    if valid is None and batch.weights is None:
        return batch.size // batch.targets.size
    ones = np.ones_like(batch.weights, bool) if valid is None else valid
    return _summed(batch, ones, None if batch.weights is None else valid, dtype)


def _summed(batch: Batch, values: Block, valid: Block | None, dtype: DType) -> Block:
    if batch.weights is not None:
        values = values.astype(dtype, copy=False) * batch.weights.astype(dtype, copy=False)
    if valid is not None:
        values = np.where(valid, values, values.dtype.type(0))
    values = batch.expanded(values)
    if values.dtype.kind in "biu" and dtype.kind in "iu" and np.can_cast(values.dtype, dtype):
        dtype = narrowest_for_sum(values.dtype, batch.size // batch.targets.size) or dtype
    if _has_short_rows(values, batch.reduced):
        return _by_layers(values, batch.reduced, np.add, dtype)
    return values.sum(axis=batch.reduced, dtype=dtype, keepdims=True)


def narrowest_for_sum(dtype: DType, count: int) -> DType | None:
    """Return the narrowest dtype in which that many values cannot overflow, which is the fastest."""
    farthest = 1 if dtype.kind == "b" else np.iinfo(dtype).min or np.iinfo(dtype).max
    exact = np.min_scalar_type(farthest * count)
    return exact if exact.itemsize < 8 and exact.kind in "iu" else None


def _by_layers(block: HostArray, axes: tuple[int, ...], ufunc: np.ufunc, dtype: DType) -> HostArray:
    """Return ``ufunc.reduce`` with ``keepdims``, over rising axes. The result may be a view.

    Each axis in turn is a few operations on long rows, and the innermost, whose rows are strided,
    comes when the least is left.
    """
    for axis in axes:
        while block.shape[axis] > SHORT_ROW and 1 < prod(block.shape[axis + 1 :]) < SHORT_ROW:
            half = block.shape[axis] // 2
            first, second, odd = np.split(block, [half, 2 * half], axis)
            halved = ufunc(first, second, dtype=dtype, casting="unsafe")
            block = np.concatenate([halved, odd], axis, dtype=dtype, casting="unsafe")
        if block.shape[axis] > SHORT_ROW:
            block = ufunc.reduce(block, axis, dtype, keepdims=True)
        elif block.shape[axis] > 1:
            first, second, *others = _layers(block, axis)
            block = ufunc(first, second, dtype=dtype, casting="unsafe")
            for layer in others:
                ufunc(block, layer, out=block, dtype=dtype, casting="unsafe")
    return block


def _layers(block: HostArray, axis: int) -> list[HostArray]:
    """Return the slices along an axis, in any order.

    NumPy has no vector loops for strided values. So pairs of bytes, as diploid calls are, come apart
    as the halves of a word.
    """
    is_pairs = block.itemsize == 1 and block.shape[axis:] == (2,) and block.flags.c_contiguous
    if not is_pairs:
        return np.split(block, block.shape[axis], axis)
    words = block.view(np.uint16)
    return [half.astype(np.uint8).view(block.dtype) for half in (words, words >> 8)]
