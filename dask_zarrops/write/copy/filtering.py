"""``copy``'s ``where``: masks along named dimensions, and arrays read through them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import dask
import numpy as np
from dask.array.core import Array
from dask.base import tokenize

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.execute.blocks import sliced_array
from dask_zarrops.kernels.blocks import HostArray, to_host
from dask_zarrops.metrics import metered
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.hierarchy import Hierarchy
from dask_zarrops.write.chunking import Names

_STRIDE = 1 << 16


@dataclass(frozen=True, eq=False)
class Mask:
    bits: HostArray
    length: int
    survivors: int
    chunk_length: int
    """What every output has along this dimension."""

    @classmethod
    def of(cls, keep: HostArray, chunk_length: int) -> "Mask":
        survivors = int(np.count_nonzero(keep))
        return cls(np.packbits(keep), keep.size, survivors, max(1, min(survivors, chunk_length)))

    def between(self, start: int, stop: int) -> HostArray:
        stop = min(stop, self.length)
        return np.unpackbits(self.bits[start // 8 : -(-stop // 8)])[start % 8 :][
            : stop - start
        ].view(bool)

    def counts_by(self, length: int) -> HostArray:
        spans = range(0, self.length, length)
        return np.array([np.count_nonzero(self.between(at, at + length)) for at in spans], np.int64)

    def positions(self, survivors: range) -> HostArray:
        """Where some consecutive survivors are."""
        first, last = self._ends.searchsorted([survivors[0], survivors[-1]], "right")
        found = (
            np.flatnonzero(self.between(first * _STRIDE, (last + 1) * _STRIDE)) + first * _STRIDE
        )
        return found[survivors[0] - (self._ends[first - 1] if first else 0) :][: len(survivors)]

    @cached_property
    def _ends(self) -> HostArray:
        return self.counts_by(_STRIDE).cumsum()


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


@dataclass(frozen=True, eq=False)
class _FilteredChunks:
    """An array-like whose blocks are what is left of each stored chunk."""

    array: StoredArray
    masks: Masks

    @cached_property
    def sizes(self) -> list[HostArray]:
        layout = self.array.layout
        return [
            mask.counts_by(length) if mask else np.diff([*range(0, end, length), end])
            for mask, length, end in zip(self.masks, layout.chunk_shape, layout.shape)
        ]

    @cached_property
    def _ends(self) -> list[HostArray]:
        return [sizes.cumsum() for sizes in self.sizes]

    def __getitem__(self, block: tuple[slice, ...]) -> HostArray:
        layout = self.array.layout
        shape = tuple(span.stop - span.start for span in block)
        numbers = [
            int(ends.searchsorted(span.start, "right")) for ends, span in zip(self._ends, block)
        ]
        box = tuple(
            range(n * size, min((n + 1) * size, end))
            for n, size, end in zip(numbers, layout.chunk_shape, layout.shape)
        )
        with reusing_memory(), metered() as meter:
            values = self.array.read(box, meter) if all(shape) else layout.blank(shape)
        if not any(values.strides):
            return layout.blank(shape)
        for axis, (mask, span) in enumerate(zip(self.masks, box)):
            if mask:
                values = values.compress(mask.between(span.start, span.stop), axis)
        return values


def filtered_array(array: StoredArray, masks: Masks) -> Array:
    """A block for each stored chunk that has survivors, so that each is read once and no other."""
    source = _FilteredChunks(array, masks)
    chunks = tuple(tuple(sizes[sizes > 0].tolist()) or (0,) for sizes in source.sizes)
    name = f"zarr-read-{tokenize(array, [mask and mask.bits for mask in masks])}"
    return sliced_array(source, name, chunks, array.layout.dtype)
