"""The tasks that take the samples of a scan's one request from slabs to tiles."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.execute.relayout.pieces import Constants, Relayout, together
from dask_zarrops.execute.relayout.scratch import Scratch
from dask_zarrops.execute.scans.tasks import Found, Wanted, scan_box
from dask_zarrops.kernels.blocks import Block, HostArray, Shape
from dask_zarrops.metrics import metered
from dask_zarrops.planner.requests import Scan
from dask_zarrops.reducers.base import Partial
from dask_zarrops.reducers.samples import Sample, Samples, joined
from dask_zarrops.storage import grid


class Remainder(NamedTuple):
    """What is not saved of some slabs, because it is small."""

    labels: tuple[Sample, ...]
    constants: dict[str, Constants]


def relayouts_for(scan: Scan, samples: Samples) -> list[Relayout]:
    """One for each of a sample's large arrays, named as that field is."""
    assert scan.slabs is not None
    axes = range(len(scan.plan.shape))
    values = Relayout(scan.slabs.along(axes), scan.partition.along(axes), samples.dtype)
    return [values, *[replace(values, dtype=np.dtype(bool), name="valid")] * samples.marks_valid]


def open_scratch(key: str, path: str | None, relayouts: list[Relayout]) -> Scratch:
    scratch = Scratch.under(path)
    scratch.check_room(sum(relayout.nbytes for relayout in relayouts))
    return scratch.made().removed_when_dropped(key)


def read_slab(scan: Scan, index: Shape, wanted: list[Wanted], given: list[Block]) -> Sample | None:
    """None if it is empty."""
    return next(iter(scan_box(scan, index, wanted, given)[0].of(Samples)), None)


def save_slab(
    relayouts: list[Relayout], scratch: Scratch, index: Shape, sample: Sample | None
) -> Remainder:
    if sample is None:
        return Remainder((), {})
    with reusing_memory(), metered() as meter:
        constants = {
            own.name: own.save(scratch.in_use().folder, index, getattr(sample, own.name), meter)
            for own in relayouts
        }
    return Remainder(remainder_of(sample).labels, constants)


def field_of(relayout: Relayout, index: Shape, sample: Sample | None) -> HostArray:
    if sample is None:
        return np.empty(grid.shape_of(relayout.slabs.box(index)), relayout.dtype)
    array: HostArray = getattr(sample, relayout.name)
    return array


def remainder_of(sample: Sample | None) -> Remainder:
    """Slabs that lie side by side along the kept axes have the same labels."""
    if sample is None or sample.labels is None or any(sample.origin[a] for a in sample.kept):
        return Remainder((), {})
    return Remainder((sample._replace(values=sample.labels, valid=None),), {})


def gather(*parts: Remainder) -> Remainder:
    labels = [sample for part in parts for sample in part.labels]
    names = {name for part in parts for name in part.constants}
    constants = {name: together([part.constants.get(name, {}) for part in parts]) for name in names}
    return Remainder((joined(labels),) if labels else (), constants)


def load_tile(
    relayouts: list[Relayout], scratch: Scratch, index: Shape, remainder: Remainder
) -> list[HostArray]:
    folder, tiles = scratch.in_use().folder, relayouts[0].tiles
    with reusing_memory(), metered() as meter:
        return [
            own.load(folder, tiles.box(index), remainder.constants[own.name], meter)
            for own in relayouts
        ]


def as_found(kept: tuple[int, ...], remainder: Remainder, arrays: list[HostArray]) -> Found:
    values, valid = arrays[0], arrays[1] if len(arrays) > 1 else None
    labels = remainder.labels[0].labels if remainder.labels else None
    sample = Sample((0,) * values.ndim, kept, values, valid, labels)
    return {0: Partial(values.size, {Samples: (sample,) if values.size else ()})}
