"""Reducing CuPy blocks: into one cell or by group with our kernels, and along axes with array functions."""

from functools import reduce

import numpy as np

from dask_zarrops.kernels.batches import Batch, Moments
from dask_zarrops.kernels.blocks import Block, HostArray, flattened
from dask_zarrops.kernels.cuda import groups
from dask_zarrops.kernels.cuda.counting import with_extremes
from dask_zarrops.kernels.cuda.launch import device_of, launch_sized
from dask_zarrops.kernels.cuda.residency import beside, uploaded, when_copied
from dask_zarrops.kernels.generic import cells as generic

_NO_VALUES = np.zeros(2)


def add_sums(
    batch: Batch, totals: HostArray | None, counts: HostArray | None, skipna: bool
) -> None:
    size, cell = batch.size, batch.targets.first

    def add(sums: HostArray) -> None:
        assert totals is not None
        count, total = int(sums[0]), sums[1]
        totals[cell] += np.nan if not skipna and count < size else total
        if counts is not None:
            counts[cell] += size if not skipna else count

    with beside(batch.values):
        if batch.member_cells:
            return groups.add_sums(batch, totals, counts, skipna)
        if not _has_kernel(batch) or totals is None or totals.dtype.kind != "f":
            return generic.add_sums(batch, totals, counts, skipna)
        when_copied(add, deviations(flattened(batch.values)))


def add_moments(batch: Batch, state: Moments, skipna: bool) -> None:
    size, targets = batch.size, batch.targets

    def absorb(sums: HostArray, squares: HostArray) -> None:
        count, total = sums
        moments = count, total / count if count else 0.0, squares[1]
        if count < size and not skipna:
            moments = size, np.nan, np.nan
        state.within(targets).absorb(Moments(*map(np.asarray, moments)))

    with beside(batch.values):
        if batch.member_cells:
            return groups.add_moments(batch, state, skipna)
        if not _has_kernel(batch):
            return generic.add_moments(batch, state, skipna)
        sums = deviations(values := flattened(batch.values))
        when_copied(absorb, sums, deviations(values, sums))


def add_extremes(batch: Batch, state: HostArray, greatest: bool, skipna: bool) -> None:
    emptied = batch.into_same_cell(np.empty(0))  # So that the block itself is not kept.

    def add(ends: HostArray, has_nan: bool) -> None:
        candidates = np.append(ends, ends.dtype.type(np.nan)) if has_nan else ends
        generic.add_extremes(emptied.into_same_cell(candidates), state, greatest, skipna)

    with beside(batch.values):
        if batch.member_cells:
            return groups.add_extremes(batch, state, greatest, skipna)
        if not _has_kernel(batch):
            return generic.add_extremes(batch, state, greatest, skipna)
        with_extremes(flattened(batch.values), add)


def _has_kernel(batch: Batch) -> bool:
    return batch.is_plain and batch.targets.size == 1 and batch.values.dtype.itemsize in (4, 8)


def deviations(values: Block, sums: Block | None = None) -> Block:
    """How many values are not NaN, and their sum; or, given those, their squared deviations' sum."""
    with device_of(values) as (cupy, device):
        around = uploaded(_NO_VALUES, values) if sums is None else sums
        each = []
        for part in launch_sized(values):
            out = cupy.empty((device.blocks_for(part), 2), np.float64)
            arguments = around, np.int32(sums is not None), out
            shared = 8 * device.threads
            device.run("deviations", (part.dtype,), part, *arguments, shared_bytes=shared)
            each.append(out.sum(axis=0))
        return reduce(np.add, each)
