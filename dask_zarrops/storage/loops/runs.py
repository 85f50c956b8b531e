"""Listing chunks for the compiled loop, with arrays in place of Python loops."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels import chunks
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.chunks import ChunkRun
from dask_zarrops.metrics import Meter
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.spans import FileSpans
from dask_zarrops.storage.codecs.chunks import DirectCodec
from dask_zarrops.storage.codecs.shards import EMPTY
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.metadata.layout import Layout


class Listing(NamedTuple):
    """Arrays with a row for each chunk, and a column for each axis."""

    numbers: HostArray
    crops: HostArray
    """The start and the stop of the chunk's region, within the chunk."""
    corners: HostArray
    """Where that is within the region."""
    owners: HostArray
    """Flat: the number of that region."""


def bounds_of(regions: Sequence[Region]) -> HostArray:
    """Return some dense regions as *bounds*: for each region and axis, a start and a stop."""
    return np.array([[(span[0], span[-1] + 1) for span in region] for region in regions])


def listed(layout: Layout, bounds: HostArray, which: range | None = None) -> Listing:
    """List the chunks of each region in turn, or only those numbered ``which``.

    A shard's come together.
    """
    lengths = np.array(layout.chunk_shape)
    firsts = bounds[..., 0] // lengths
    counts = (bounds[..., 1] - 1) // lengths + 1 - firsts
    totals = counts.prod(axis=1)
    rest = np.arange(totals.sum()) if which is None else np.arange(which.start, which.stop)
    owners = totals.cumsum().searchsorted(rest, "right")
    rest -= (totals.cumsum() - totals)[owners]
    numbers = firsts[owners]
    for axis in reversed(range(len(lengths))):
        rest, places = np.divmod(rest, counts[owners, axis])
        numbers[:, axis] += places
    if layout.sharding:
        numbers = numbers[np.lexsort((*(numbers // layout.sharding.slots).T[::-1], owners))]
    unclipped = bounds[owners] - (numbers * lengths)[..., None]
    crops = np.minimum(np.maximum(unclipped, 0), lengths[:, None])
    return Listing(numbers, crops, crops[..., 0] - unclipped[..., 0], owners)


def as_stored(layout: Layout, along: HostArray) -> HostArray:
    """Rows of positions, with their axes in the stored order and the last of those in bytes."""
    assert isinstance(layout.codec, DirectCodec)
    stored = np.ascontiguousarray(along[:, list(layout.codec.order)])
    stored[:, -1] *= layout.dtype.itemsize
    return stored


def run_for(array: StoredArray, listing: Listing, meter: Meter) -> ChunkRun:
    layout, count = array.layout, len(listing.numbers)
    crops = as_stored(layout, listing.crops)
    if isinstance(array.location, FileSpans):
        spans = array.location.spans_at(listing.numbers)
        outcomes = np.where(spans[:, 1], chunks.DECLINED, chunks.BLANK).astype(np.uint8)
        paths = np.frombuffer(os.fsencode(f"{array.location.path}\0"), np.uint8)
        return ChunkRun(paths, np.zeros(count, np.intp), spans, crops, outcomes)
    assert isinstance(array.location, LocalBackend)
    spans, outcomes = np.full((count, 2), (0, -1)), np.full(count, chunks.DECLINED, np.uint8)
    objects, files = listing.numbers, np.arange(count)
    if layout.sharding:
        objects, slots = np.divmod(listing.numbers, layout.sharding.slots)
        order = np.lexsort(objects.T[::-1])
        is_first = np.diff(objects[order], axis=0, prepend=-1).any(axis=1)
        objects, files[order] = objects[order[is_first]], is_first.cumsum() - 1
        rows = np.split(order, np.flatnonzero(is_first)[1:])
        entries = _index_entries(array, objects, rows, slots, meter)
        outcomes[(entries == EMPTY).all(axis=1)] = chunks.BLANK
        spans[:] = entries * (entries < 1 << 62).all(axis=1, keepdims=True)
    path = f"{array.location.path.replace('%', '%%')}/{layout.key_template}\0"
    text = os.fsencode(path) * len(objects) % tuple(objects.ravel().tolist())
    paths = np.frombuffer(text, np.uint8)
    starts = np.concatenate([[0], np.flatnonzero(paths == 0) + 1])
    return ChunkRun(paths, starts[files], spans, crops, outcomes)


def _index_entries(
    array: StoredArray, shards: HostArray, rows: list[HostArray], slots: HostArray, meter: Meter
) -> HostArray:
    """Return each chunk's offset and length. A damaged index gives no length, so the loop declines."""
    sharding, entries = array.layout.sharding, np.zeros((len(slots), 2), np.uint64)
    assert sharding
    keys = (array.layout.key_of(tuple(shard)) for shard in shards.tolist())
    for data, in_shard in array.fetch(zip(map(sharding.index_request, keys), rows), meter):
        try:
            entries[in_shard] = (
                EMPTY if data is None else sharding.read_index(data)[*slots[in_shard].T]
            )
        except ValueError:
            entries[in_shard] = 0
    return entries
