"""The tasks that take arrays from slabs to tiles."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.execute.relayout.pieces import Constants, Relayout, together
from dask_zarrops.execute.relayout.scratch import Scratch
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.metrics import metered
from dask_zarrops.reducers.quantiles.samples import Sample, joined
from dask_zarrops.storage import grid


class Slab(NamedTuple):
    arrays: Mapping[str, HostArray]
    """By the name of each one's relayout. An empty slab has none."""
    labels: tuple[Sample, ...] = ()


class Remainder(NamedTuple):
    """What is not saved of some slabs, because it is small."""

    labels: tuple[Sample, ...]
    constants: dict[str, Constants]


class Spill(NamedTuple):
    """The arrays that go through one scratch folder."""

    relayouts: Sequence[Relayout]
    guard: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered while a slab is saved."""


def open_scratch(key: str, path: str | None, spill: Spill) -> Scratch:
    scratch = Scratch.under(path)
    scratch.check_room(sum(relayout.nbytes for relayout in spill.relayouts))
    return scratch.made().removed_when_dropped(key)


def save_slab(spill: Spill, scratch: Scratch, index: Shape, slab: Slab) -> Remainder:
    constants = {}
    with reusing_memory(), metered() as meter, spill.guard():
        for relayout in spill.relayouts if slab.arrays else ():
            values = slab.arrays[relayout.name]
            constants[relayout.name] = relayout.save(scratch.in_use().folder, index, values, meter)
    return Remainder(slab.labels, constants)


def array_of(relayout: Relayout, index: Shape, slab: Slab) -> HostArray:
    if not slab.arrays:
        return np.empty(grid.shape_of(relayout.slabs.box(index)), relayout.dtype)
    return slab.arrays[relayout.name]


def remainder_of(slab: Slab) -> Remainder:
    return Remainder(slab.labels, {})


def gather(*parts: Remainder) -> Remainder:
    labels = [sample for part in parts for sample in part.labels]
    names = {name for part in parts for name in part.constants}
    constants = {name: together([part.constants.get(name, {}) for part in parts]) for name in names}
    return Remainder((joined(labels),) if labels else (), constants)


def load_tile(
    spill: Spill, scratch: Scratch, index: Shape, remainder: Remainder
) -> list[HostArray]:
    folder, arrays = scratch.in_use().folder, []
    with reusing_memory(), metered() as meter:
        for relayout in spill.relayouts:
            constants = remainder.constants[relayout.name]
            arrays.append(relayout.load(folder, relayout.tiles.box(index), constants, meter))
    return arrays
