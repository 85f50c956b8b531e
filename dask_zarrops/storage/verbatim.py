"""Moving stored objects between arrays whose encodings agree, without encoding them again."""

from collections.abc import Iterable, Iterator
from functools import cache
from time import perf_counter

import numpy as np

from dask_zarrops.kernels.fill import is_fill
from dask_zarrops.metrics import Meter
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Bytes
from dask_zarrops.storage.codecs.chunks import DirectCodec
from dask_zarrops.storage.codecs.compressors import zlib_as_gzip
from dask_zarrops.storage.grid import Cells
from dask_zarrops.storage.metadata.layout import Layout

_FREE_TO_DIFFER = {"chunk_key_encoding", "dimension_separator", "dimension_names"}


def can_move_bytes(source: Layout, target: Layout) -> bool:
    ours, theirs = source.document, target.document
    if all(ours.get(name) == theirs.get(name) for name in {*ours, *theirs} - _FREE_TO_DIFFER):
        return True
    if not (isinstance(source.codec, DirectCodec) and isinstance(target.codec, DirectCodec)):
        return False
    facts = [(x.shape, x.object_shape, x.sharding, x.fill.tobytes()) for x in (source, target)]
    same_codec = source.codec.signature == target.codec.signature
    return facts[0] == facts[1] and (same_codec or _needs_rewrapping(source, target))


def _needs_rewrapping(source: Layout, target: Layout) -> bool:
    """Whether the only difference is zlib's wrapper in the source and gzip's in the target."""
    if not (isinstance(source.codec, DirectCodec) and isinstance(target.codec, DirectCodec)):
        return False
    (before, old), (after, new) = source.codec.signature, target.codec.signature
    plain = before == after and source.codec.stores_plain_values
    return plain and old[:1] == ("zlib",) and new == ("gzip", *old[1:])


def moved_objects(
    source: StoredArray, target: Layout, objects: Iterable[Cells], meter: Meter
) -> Iterator[tuple[tuple[int, ...], Bytes | None]]:
    """Each object's place and its bytes for the target, without the chunks that are all fill.

    Those are given too if the target loses the fill value, as absent chunks are then undefined.
    """
    layout, rewrap = source.layout, _needs_rewrapping(source.layout, target)
    current: tuple[int, ...] | None = None
    chunks: dict[tuple[int, ...], Bytes] = {}

    @cache
    def blank() -> Bytes:
        return target.codec.encode(np.array(layout.blank(layout.chunk_shape), order="C"))

    def finished() -> Bytes | None:
        if layout.sharding and chunks:
            return layout.sharding.assemble(chunks)
        return next(iter(chunks.values()), None)

    for key, cells, data in source.pieces(
        grid.whole(layout.shape), objects, meter, not layout.has_fill
    ):
        place = [divmod(cell.start, length) for cell, length in zip(cells, layout.object_shape)]
        if (numbers := tuple(number for number, _ in place)) != current:
            if current is not None:
                yield current, finished()
            current, chunks = numbers, {}
        data = None if data is None else _checked(source, key, data, rewrap, meter)
        if data is None and layout.has_fill and not target.has_fill:
            data = blank()
        if data is not None:
            chunks[tuple(at // n for (_, at), n in zip(place, layout.chunk_shape))] = data
            meter["written-chunks"] += 1
    if current is not None:
        yield current, finished()


def _checked(
    source: StoredArray, key: str, data: Bytes, rewrap: bool, meter: Meter
) -> Bytes | None:
    """A chunk's bytes for the target, or None if it turns out to be all fill.

    It is decoded only to be rewrapped, or if its framing cannot show that it is complete.
    """
    layout = source.layout
    try:
        if not rewrap and layout.codec.looks_whole(data):
            return data
    except ValueError as error:
        raise source.location.unreadable(key, error) from error
    decoded = np.empty(layout.codec.size, layout.dtype)
    source.decode_into(key, data, decoded, meter)
    if layout.has_fill and is_fill(decoded, layout.fill[0]):
        meter["skipped-chunks"] += 1
        return None
    started = perf_counter()
    data = zlib_as_gzip(data, decoded) if rewrap else data
    meter["encode"] += perf_counter() - started
    return data
