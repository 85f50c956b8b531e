"""``copy``'s ``verify``: both sides as zarr and h5py read them, compared bit for bit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.errors import WriteError
from dask_zarrops.kernels.blocks import HostArray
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
    reference: Reference
    layout: Layout
    masks: Masks

    def values_for(self, array: Indexable, box: Region) -> HostArray:
        """What a box of the copy should hold."""
        if not any(self.masks):
            return values_in(array, box, self.layout.dtype)
        wanted = [m.positions(p) if m else np.asarray(p) for m, p in zip(self.masks, box)]
        # A chunk at a time along the filtered axes, where survivors may lie far apart.
        runs = [
            np.split(np.arange(len(at)), np.flatnonzero(np.diff(at // size)) + 1 if mask else [])
            for at, size, mask in zip(wanted, self.layout.chunk_shape, self.masks)
        ]
        values = np.empty(grid.shape_of(box), self.layout.dtype)
        for places in product(*runs):
            picked = [at[place] for at, place in zip(wanted, places)]
            span = tuple(range(at[0], at[-1] + 1) for at in picked)
            read = values_in(array, span, self.layout.dtype)
            values[np.ix_(*places)] = read[np.ix_(*(at - at[0] for at in picked))]
        return values


def verify_regions(plan: WritePlan, original: Original, numbers: Sequence[int]) -> None:
    written = ZarrReference(plan.workspace.location.child(plan.path), plan.node, is_published=False)
    with (
        reusing_memory(),
        metered() as meter,
        original.reference.opened() as source,
        written.opened() as target,
    ):
        for region in plan.sink.regions(numbers):
            box, key = box_of(region), next(plan.keys_in(region))
            failed = (
                f"verification failed: the values at {key!r} in {plan.workspace.location.label}"
            )
            try:
                expected = cast(original.values_for(source, box), plan.layout.dtype)
                found = values_in(target, box, plan.layout.dtype)
            except Exception as error:  # Each library and codec has exceptions of its own.
                cause = plan.array.location.describe(error)
                raise WriteError(f"{failed}, or their source, cannot be read: {cause}") from None
            if not same_bits(found, expected):
                raise WriteError(f"{failed} differ from the source's")
        meter["covered-bytes"] += plan.sink.bytes_in(numbers)
