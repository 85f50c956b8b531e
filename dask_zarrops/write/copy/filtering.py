"""``copy``'s ``where``: masks along named dimensions, and arrays read through them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import dask
import numpy as np
from dask.array.core import Array

from dask_zarrops.execute.blocks import view_array
from dask_zarrops.kernels.blocks import HostArray, to_host
from dask_zarrops.plan.nodes.compressed import Compressed, PackedMask
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.hierarchy import Hierarchy
from dask_zarrops.write.chunking import Names


@dataclass(frozen=True, eq=False)
class Mask(PackedMask):
    chunk_length: int
    """What every output has along this dimension."""

    @classmethod
    def of(cls, keep: HostArray, chunk_length: int) -> "Mask":
        survivors = int(np.count_nonzero(keep))
        return cls(np.packbits(keep), keep.size, max(1, min(survivors, chunk_length)))


Masks: TypeAlias = tuple[Mask | None, ...]
"""One for each axis."""


def masks_for(
    where: Mapping[str, Any],
    source: Hierarchy,
    names: Mapping[str, Names],
    coarser: Collection[str],
) -> dict[str, Mask]:
    """Check the masks against the source, and compute the lazy ones, together and once.

    ``coarser`` are the levels of pyramids after the first, which need not have the masks' lengths.
    """
    if not isinstance(where, Mapping):
        raise TypeError('where must map dimension names to masks, as in {"variants": mask}')
    users: dict[Any, list[tuple[StoredArray, int]]] = {}
    for path, array in source.arrays.items():
        for axis, name in enumerate(() if path in coarser else names[path]):
            users.setdefault(name, []).append((array, axis))
    if unknown := [name for name in where if name not in users]:
        known = ", ".join(sorted(filter(None, users))) or "none"
        raise ValueError(f"no array has a dimension named {unknown[0]!r}; the names are: {known}")
    masks = {}
    for name, values in zip(where, dask.compute(*where.values(), traverse=False)):
        values = np.asarray(to_host(values))
        lengths = sorted({array.layout.shape[axis] for array, axis in users[name]})
        if values.dtype != bool or [values.shape] != [(length,) for length in lengths]:
            raise ValueError(
                f"the mask for {name!r} must be boolean and of length {' and '.join(map(str, lengths))}, "
                f"not {values.dtype} of shape {values.shape}"
            )
        largest, axis = max(
            users[name], key=lambda user: np.prod(user[0].layout.shape, dtype=float)
        )
        masks[name] = Mask.of(values, largest.layout.chunk_shape[axis])
    return masks


def filtered_array(array: StoredArray, masks: Masks) -> Array:
    """Return a block for each stored chunk that has survivors, so that each is read once and no other."""
    node = Compressed.in_pieces(ArrayView.of(array), masks, array.layout.chunk_shape)
    return view_array(ArrayView.of(node), node.partition.chunks)
