"""The two ends of a scan's change of layout: reading samples in slabs, and taking them up by tile."""

from dataclasses import replace

import numpy as np

from dask_zarrops.execute.relayout.pieces import Relayout
from dask_zarrops.execute.relayout.tasks import Remainder, Slab
from dask_zarrops.execute.scans.tasks import PassPartials, PassReducers, scan_box
from dask_zarrops.kernels.blocks import Block, HostArray, Shape
from dask_zarrops.planner.requests import Scan
from dask_zarrops.reducers.base import Partial
from dask_zarrops.reducers.quantiles.samples import Sample, Samples


def relayouts_for(scan: Scan, samples: Samples) -> list[Relayout]:
    """Return a relayout for the values, and one for the marks of the valid ones if there are any."""
    assert scan.slabs is not None
    axes = range(len(scan.plan.shape))
    values = Relayout(scan.slabs.along(axes), scan.partition.along(axes), samples.dtype)
    if samples.marks_valid:
        return [values, replace(values, dtype=np.dtype(bool), name="valid")]
    return [values]


def read_slab(scan: Scan, index: Shape, reducers: list[PassReducers], blocks: list[Block]) -> Slab:
    sample = next(iter(scan_box(scan, index, reducers, blocks)[0].of(Samples)), None)
    if sample is None:
        return Slab({})
    arrays = {"values": sample.values}
    if sample.valid is not None:
        arrays["valid"] = sample.valid
    # Slabs that lie side by side along the kept axes have the same labels.
    if sample.labels is None or any(sample.origin[axis] for axis in sample.kept):
        return Slab(arrays)
    return Slab(arrays, (sample._replace(values=sample.labels, valid=None),))


def as_partials(
    kept: tuple[int, ...], remainder: Remainder, arrays: list[HostArray]
) -> PassPartials:
    values, valid = arrays[0], arrays[1] if len(arrays) > 1 else None
    labels = remainder.labels[0].labels if remainder.labels else None
    sample = Sample((0,) * values.ndim, kept, values, valid, labels)
    return {0: Partial(values.size, {Samples: (sample,) if values.size else ()})}
