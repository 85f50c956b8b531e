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
    """The positions that a copy keeps along one dimension, and their order."""

    chunk_length: int
    """What every output has along this dimension."""
    order: HostArray | None = None
    """If indices were given out of order or twice: the survivor that goes to each position."""

    @classmethod
    def of(cls, keep: HostArray, chunk_length: int, order: HostArray | None = None) -> "Mask":
        size = int(np.count_nonzero(keep)) if order is None else order.size
        return cls(np.packbits(keep), keep.size, max(1, min(size, chunk_length)), order)

    @classmethod
    def at(cls, indices: HostArray, length: int, chunk_length: int) -> "Mask":
        keep = np.zeros(length, bool)
        keep[indices] = True
        survivors, order = np.unique(indices % max(1, length), return_inverse=True)
        is_rising = np.array_equal(order, np.arange(survivors.size))
        return cls.of(keep, chunk_length, None if is_rising else order)

    @property
    def size(self) -> int:
        """The length of the axis in the copy."""
        return self.survivors if self.order is None else self.order.size

    def sources_of(self, span: range) -> HostArray:
        """Return where some positions of the copy come from."""
        if not span:
            return np.empty(0, np.intp)
        if self.order is None:
            return self.positions(span)
        survivors = self.order[span.start : span.stop]
        first, last = survivors.min(), survivors.max()
        return self.positions(range(first, last + 1))[survivors - first]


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
        raise TypeError(
            'where must map dimension names to masks or indices, as in {"variants": mask}'
        )
    users: dict[Any, list[tuple[StoredArray, int]]] = {}
    for path, array in source.arrays.items():
        for axis, name in enumerate(() if path in coarser else names[path]):
            users.setdefault(name, []).append((array, axis))
    if unknown := [name for name in where if name not in users]:
        known = ", ".join(sorted(filter(None, users))) or "none"
        raise ValueError(f"no array has a dimension named {unknown[0]!r}; the names are: {known}")
    masks = {}
    for name, values in zip(where, dask.compute(*where.values(), traverse=False)):
        lengths = sorted({array.layout.shape[axis] for array, axis in users[name]})
        largest, axis = max(
            users[name], key=lambda user: np.prod(user[0].layout.shape, dtype=float)
        )
        masks[name] = _mask_of(
            name, np.asarray(to_host(values)), lengths, largest.layout.chunk_shape[axis]
        )
    return masks


def _mask_of(name: str, values: HostArray, lengths: list[int], chunk_length: int) -> Mask:
    are_indices = values.dtype.kind in "iu" or (values.dtype != bool and not values.size)
    if values.ndim == 1 and are_indices and len(lengths) == 1:
        (length,) = lengths
        if (outside := values[(values < -length) | (values >= length)]).size:
            raise IndexError(f"the index {outside[0]} is outside {name!r}, of length {length}")
        if values.size == length > 2 and np.isin(values, (0, 1)).all():
            raise ValueError(
                f"the selection for {name!r} has a 0 or a 1 for each position, which as indices would "
                "repeat the first two; a mask must be boolean"
            )
        return Mask.at(values.astype(np.intp), length, chunk_length)
    if values.dtype != bool or [values.shape] != [(length,) for length in lengths]:
        raise ValueError(
            f"the mask for {name!r} must be boolean and of length {' and '.join(map(str, lengths))}, "
            f"or a list of indices, not {values.dtype} of shape {values.shape}"
        )
    return Mask.of(values, chunk_length)


def filtered_array(array: StoredArray, masks: Masks) -> Array:
    """Return a block for each stored chunk that has survivors, so that each is read once and no other."""
    node = Compressed.in_pieces(ArrayView.of(array), masks, array.layout.chunk_shape)
    blocks = view_array(ArrayView.of(node), node.partition.chunks)
    return _taken(blocks, [mask.order if mask else None for mask in masks])


def filtered_blocks(array: Array, masks: Masks) -> Array:
    return _taken(array, [mask.sources_of(range(mask.size)) if mask else None for mask in masks])


def _taken(array: Array, indices: list[HostArray | None]) -> Array:
    for axis, along in enumerate(indices):
        if along is not None:
            array = array[(slice(None),) * axis + (along,)]
    return array
