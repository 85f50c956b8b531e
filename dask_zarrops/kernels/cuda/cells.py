"""Reducing CuPy blocks: into one cell with our kernels, and otherwise with array functions."""

import numpy as np

from dask_zarrops.kernels.batches import Batch, Moments, NaNs
from dask_zarrops.kernels.blocks import Block, HostArray, flattened
from dask_zarrops.kernels.cuda.counting import device_of, extremes
from dask_zarrops.kernels.cuda.launch import launch_sized
from dask_zarrops.kernels.generic import cells as generic


def add_sums(batch: Batch, totals: HostArray | None, counts: HostArray | None, nans: NaNs) -> None:
    if not _has_kernel(batch) or totals is None or totals.dtype.kind != "f":
        with batch.values.device:
            return generic.add_sums(batch, totals, counts, nans)
    count, total = deviations(flattened(batch.values), 0.0, squared=False)
    spoilt = nans is NaNs.SPREAD and count < batch.size
    totals[batch.targets.first] += np.nan if spoilt else total
    if counts is not None:
        counts[batch.targets.first] += batch.size if nans is NaNs.SPREAD else count


def add_moments(batch: Batch, state: Moments, skipna: bool) -> None:
    if not _has_kernel(batch):
        with batch.values.device:
            return generic.add_moments(batch, state, skipna)
    values = flattened(batch.values)
    count, total = deviations(values, 0.0, squared=False)
    mean = total / count if count else 0.0
    found = count, mean, deviations(values, mean, squared=True)[1]
    if count < batch.size and not skipna:
        found = batch.size, np.nan, np.nan
    state.within(batch.targets).absorb(Moments(*map(np.asarray, found)))


def add_extremes(batch: Batch, state: HostArray, greatest: bool, skipna: bool) -> None:
    with batch.values.device:
        if _has_kernel(batch):
            ends, has_nan = extremes(flattened(batch.values))
            batch = batch.into_same_cell(np.append(ends, np.array([np.nan] * has_nan, ends.dtype)))
        generic.add_extremes(batch, state, greatest, skipna)


def _has_kernel(batch: Batch) -> bool:
    return batch.is_plain and batch.targets.size == 1 and batch.values.dtype.itemsize in (4, 8)


def deviations(values: Block, centre: float, squared: bool) -> tuple[int, float]:
    """How many values are not NaN, and the sum of their distances from ``centre`` or its squares."""
    sums = np.zeros(2)
    with device_of(values) as (cupy, device), np.errstate(all="ignore"):
        for part in launch_sized(values):
            out = cupy.empty((device.blocks_for(part), 2), np.float64)
            arguments = np.float64(centre), np.int32(squared), out
            shared = 8 * device.threads
            device.run("deviations", (part.dtype,), part, *arguments, shared_bytes=shared)
            sums += out.get().sum(axis=0)
    return int(sums[0]), float(sums[1])
