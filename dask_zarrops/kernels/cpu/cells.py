"""Reducing a NumPy batch along its axes, by laying it out as the rows that the loops take."""

from dataclasses import replace
from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch, Moments, Targets
from dask_zarrops.kernels.blocks import SHORT_ROW, DType, HostArray, Shape, broadcast
from dask_zarrops.kernels.cpu import cell_loops as loops
from dask_zarrops.kernels.cpu.groups import loops_for, row_runs
from dask_zarrops.kernels.generic import cells as generic

_MIN_VALUES = 256
_LONG_ROW = 1024
"""From here on NumPy's own minimum and maximum are as fast as a loop of ours."""


class _Layout(NamedTuple):
    """A row is a run of a batch's last axes that goes to one cell, or to adjacent cells."""

    length: int
    into_one: bool
    offsets: HostArray
    """Each row's first cell, counted from the batch's."""


def add_sums(
    batch: Batch, totals: HostArray | None, counts: HostArray | None, skipna: bool
) -> None:
    skipna = skipna and batch.values.dtype.kind == "f"
    is_whole = batch.where is None and batch.weights is None and not batch.groups
    if counts is not None and not skipna and is_whole:
        generic.add_sums(batch, None, counts, skipna)
        counts = None
    state = totals if totals is not None else counts
    if state is None:
        return
    batch = _with_long_rows(batch)
    if (layout := _layout_of(batch)) is None or state.itemsize > 8:
        return generic.add_sums(batch, totals, counts, skipna)
    first = batch.targets.first
    rows = _rows(batch, layout, state.dtype)
    sums = [None if array is None else array[first:] for array in (totals, counts)]
    if batch.groups and layout.into_one:
        runs = row_runs(batch, layout.offsets)
        loops_for(batch.groups).sum_runs(*rows[:2], runs, *sums, state.dtype.type(0), skipna)
    else:
        loop = loops.sum_rows if layout.into_one else loops.sum_columns
        loop(*rows, *sums, state.dtype.type(0), skipna)


def add_moments(batch: Batch, state: Moments, skipna: bool) -> None:
    batch = _with_long_rows(batch)
    if (layout := _layout_of(batch)) is None:
        return generic.add_moments(batch, state, skipna)
    rows, cells = _rows(batch, layout, state.means.dtype), [a[batch.targets.first :] for a in state]
    if batch.groups and layout.into_one:
        runs = row_runs(batch, layout.offsets)
        loops_for(batch.groups).spread_runs(*rows[:2], runs, *cells, skipna, 0.0)
    elif layout.into_one:
        loops.spread_rows(*rows, *cells, skipna, 0.0)
    else:
        loops.spread_columns(*rows, *cells, skipna)


def add_extremes(batch: Batch, state: HostArray, greatest: bool, skipna: bool) -> None:
    original, batch = batch, _with_long_rows(batch)
    layout, skipna = _layout_of(batch), skipna and state.dtype.kind == "f"
    if layout is None or state.dtype == np.float16:
        return generic.add_extremes(batch, state, greatest, skipna)
    is_plain = batch is original and batch.where is None and not (skipna or batch.groups)
    if is_plain and layout.length >= _LONG_ROW:
        return generic.add_extremes(batch, state, greatest, skipna)
    values, where, _, offsets = _rows(batch, layout, None)
    cells = numeric(state)[batch.targets.first :]
    if batch.groups and layout.into_one:
        runs = row_runs(batch, offsets)
        loops_for(batch.groups).extreme_runs(values, where, runs, cells, greatest, skipna)
    elif layout.into_one:
        constants = key_constants(values.dtype, greatest)
        bits = values.view(constants.dtype)
        loops.extreme_rows(bits, where, offsets, cells, constants, greatest, skipna)
    else:
        loops.extreme_columns(values, where, offsets, cells, greatest, skipna)


@cache
def key_constants(dtype: DType, greatest: bool) -> HostArray:
    """The ``constants`` of ``cell_loops.extreme_rows``."""
    word = np.dtype(f"i{dtype.itemsize}") if dtype.kind == "f" else dtype
    limits = np.iinfo(word)
    floats = (limits.max, np.array(np.inf, dtype).view(word)) if dtype.kind == "f" else (0, 0)
    return np.array([*floats, limits.min, 0 if greatest else limits.min + limits.max], word)


def _with_long_rows(batch: Batch) -> Batch:
    """Move the reduced axes to the end, if the last axes are short, as three channels are."""
    targets, shape = batch.targets, batch.shape
    if batch.groups or batch.size < max(_MIN_VALUES, 4 * SHORT_ROW * targets.size):
        return batch
    if next(length for length in reversed(shape) if length > 1) >= SHORT_ROW:
        return batch
    layout, reduced = _layout(shape, targets.shape, targets.tile), batch.reduced
    if layout and layout.length >= SHORT_ROW:
        return batch
    order = [axis for axis in range(len(shape)) if axis not in reduced] + [*reduced]
    return replace(
        batch.mapped(lambda array: array.transpose(order)),
        shape=tuple(shape[axis] for axis in order),
        targets=Targets(*(tuple(field[axis] for axis in order) for field in targets)),
    )


def _layout_of(batch: Batch) -> _Layout | None:
    if batch.size < _MIN_VALUES:
        return None
    targets, runs = batch.targets, batch.groups
    if runs is None:
        is_short = batch.size < SHORT_ROW * targets.size and batch.shape[-1] > targets.shape[-1]
        return None if is_short else _layout(batch.shape, targets.shape, targets.tile)
    if batch.weights is not None:
        return None
    layout = _layout(batch.shape, targets.shape, targets.tile)
    length = prod(batch.shape[runs.row_axis :])
    if length > 1 or (layout and layout.into_one):
        cells = np.broadcast_to(
            targets.numbers() - targets.first,
            batch.shape[: runs.row_axis] + targets.shape[runs.row_axis :],
        )
        return _Layout(length, True, cells.astype(np.uint64).reshape(-1))
    if layout is None:
        return None
    axis = next(a for a in range(len(batch.shape)) if prod(batch.shape[a:]) == layout.length)
    slots = broadcast(runs.expanded(), batch.shape[:axis] + runs.shape[axis:]).reshape(-1)
    offsets = layout.offsets + (slots * prod(targets.tile)).astype(np.uint64)
    offsets[slots < 0] = loops.NO_CELL
    return layout._replace(offsets=offsets)


@lru_cache(maxsize=16)
def _layout(shape: Shape, cells: Shape, tile: Shape) -> _Layout | None:
    """Return a batch's rows, or None if the last axis is kept but its cells lie apart."""
    targets = Targets(tile, (0,) * len(tile), cells)
    steps = [stride if count > 1 else 0 for count, stride in zip(cells, targets.strides)]
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    into_one, length = not axes or not steps[axes[-1]], 1
    while axes and steps[axes[-1]] == (0 if into_one else length):
        length *= shape[axes.pop()]
    if length == 1:
        return None
    offsets = sum(np.ix_(*(np.arange(shape[axis]) * steps[axis] for axis in axes)), np.array(0))
    return _Layout(length, into_one, offsets.astype(np.uint64).reshape(-1))


def _rows(
    batch: Batch, layout: _Layout, weights_dtype: DType | None
) -> tuple[HostArray, HostArray | None, HostArray | None, HostArray]:
    """The values, the condition, the weights and the offsets. The loops cycle through the weights."""
    where = weights = None
    if batch.where is not None:
        where = _as_rows(batch.flat(batch.where), layout)
    if batch.weights is not None and weights_dtype is not None:
        shape, axis = batch.shape, 0
        while batch.weights.shape[axis] == 1 and prod(shape[axis + 1 :]) >= layout.length:
            axis += 1
        period = np.broadcast_to(batch.weights[(0,) * axis], shape[axis:])
        weights = _as_rows(np.ascontiguousarray(period, weights_dtype), layout)
    return _as_rows(batch.flat(batch.values), layout), where, weights, layout.offsets


def _as_rows(flat: HostArray, layout: _Layout) -> HostArray:
    """Return flat values as read-only rows, since Numba compiles a loop again for writable ones."""
    rows = numeric(flat).reshape(-1, layout.length)
    rows.flags.writeable = False
    return rows


def numeric(array: HostArray) -> HostArray:
    """Return an array in a dtype that Numba has arithmetic for."""
    if array.dtype.kind == "b":
        return array.view(np.uint8)
    return array.astype(np.float32) if array.dtype == np.float16 else array
