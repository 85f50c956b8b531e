"""``copy``'s ``verify``: both sides as zarr and h5py read them, compared bit for bit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any
from uuid import uuid4

import numpy as np
from dask.array.core import Array

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.errors import WriteError
from dask_zarrops.kernels.blocks import Block, HostArray, to_host
from dask_zarrops.kernels.casts import cast, same_bits
from dask_zarrops.metrics import metered
from dask_zarrops.storage import grid
from dask_zarrops.storage.grid import Region, box_of
from dask_zarrops.storage.metadata.layout import Layout
from dask_zarrops.storage.reference import Indexable, Reference, ZarrReference, values_in
from dask_zarrops.write.copy.filtering import Masks
from dask_zarrops.write.plan import WritePlan


@dataclass(frozen=True, eq=False)
class Original:
    """The source of one copied array as its own library reads it, and the masks on it."""

    reference: Reference
    layout: Layout
    masks: Masks

    def values_for(self, array: Indexable, box: Region) -> HostArray:
        """What a box of the copy should hold."""
        if not any(self.masks):
            return values_in(array, box, self.layout.dtype)
        positions = [m.sources_of(p) if m else np.asarray(p) for m, p in zip(self.masks, box)]
        # A chunk at a time along the filtered axes, where survivors may lie far apart.
        runs = []
        for at, size, mask in zip(positions, self.layout.chunk_shape, self.masks):
            rising = np.argsort(at, kind="stable")
            runs.append(
                np.split(rising, np.flatnonzero(np.diff(at[rising] // size)) + 1 if mask else [])
            )
        values = np.empty(grid.shape_of(box), self.layout.dtype)
        for places in product(*runs):
            picked = [at[place] for at, place in zip(positions, places)]
            span = tuple(range(at[0], at[-1] + 1) for at in picked)
            read = values_in(array, span, self.layout.dtype)
            values[np.ix_(*places)] = read[np.ix_(*(at - at[0] for at in picked))]
        return values


def verify_regions(plan: WritePlan, original: Original, numbers: Sequence[int]) -> None:
    with reusing_memory(), metered() as meter, original.reference.opened() as source:
        with _written(plan).opened() as target:
            for box in map(box_of, plan.sink.regions(numbers)):
                _compare(plan, target, box, partial(original.values_for, source, box))
        meter["covered-bytes"] += plan.sink.bytes_in(numbers)


def verify_blocks(plan: WritePlan, array: Array) -> None:
    """Compare with a dask array's blocks, as its own graph gives them without the plugin."""
    checks = array.map_blocks(
        partial(_verify_block, plan),
        meta=np.empty((0,) * array.ndim, bool),
        chunks=(1,) * array.ndim,
        name=f"zarr-verify-{uuid4().hex}",
    )
    if array.size:
        checks.compute(optimize_graph=False)


def _verify_block(plan: WritePlan, block: Block, block_info: Any = None) -> HostArray:
    box = tuple(range(*ends) for ends in block_info[0]["array-location"])
    if all(box):
        with _written(plan).opened() as target:
            _compare(plan, target, box, lambda: np.asarray(to_host(block)))
    return np.ones((1,) * len(box), bool)


def _written(plan: WritePlan) -> ZarrReference:
    return ZarrReference(plan.workspace.location.child(plan.path), plan.node, is_published=False)


def _compare(
    plan: WritePlan, target: Indexable, box: Region, expected: Callable[[], HostArray]
) -> None:
    place = tuple(span.start // size for span, size in zip(box, plan.layout.object_shape))
    key = plan.prefix + plan.layout.key_of(place)
    failed = f"verification failed: the values at {key!r} in {plan.workspace.location.label}"
    try:
        source_values = cast(expected(), plan.layout.dtype)
        written = values_in(target, box, plan.layout.dtype)
    except Exception as error:  # Each library and codec has exceptions of its own.
        cause = plan.array.location.describe(error)
        raise WriteError(f"{failed}, or their source, cannot be read: {cause}") from None
    if not same_bits(written, source_values):
        raise WriteError(f"{failed} differ from the source's")
