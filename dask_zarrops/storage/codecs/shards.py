"""The index of a shard: reading it, planning byte ranges from it, and writing it."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.storage.backends.location import Bytes, Request, Tag
from dask_zarrops.storage.codecs.chains import named
from dask_zarrops.storage.codecs.compressors import with_crc32c, without_crc32c
from dask_zarrops.storage.metadata.nodes import Document

EMPTY = 2**64 - 1
"""The offset and the length of a slot that has no chunk."""
MAX_MERGED_BYTES = 8 << 20
"""Neighbouring chunks are fetched by one request of up to this size."""
MAX_LOCAL_BYTES = 1 << 20
"""The same for a file, where a further read costs little and a short one stays in the cache."""
MAX_GAP_BYTES = 256 << 10
"""Unwanted bytes that such a request may span between two chunks."""


@dataclass(frozen=True)
class Sharding:
    slots: tuple[int, ...]
    """Inner chunks along each axis."""
    index_dtype: str
    index_at_end: bool
    has_crc32c: bool

    @property
    def index_bytes(self) -> int:
        return 16 * prod(self.slots) + 4 * self.has_crc32c

    def index_request(self, key: str) -> Request:
        size = self.index_bytes
        return Request(key, size, -size) if self.index_at_end else Request(key, size, 0, size)

    def read_index(self, data: Bytes) -> HostArray:
        """Offset and length by slot, from a whole shard or from its index alone."""
        if len(data) < self.index_bytes:
            raise ValueError(f"its {len(data)} bytes are too few for a shard's index")
        data = data[-self.index_bytes :] if self.index_at_end else data[: self.index_bytes]
        data = without_crc32c(data) if self.has_crc32c else data
        return np.frombuffer(data, self.index_dtype).reshape(*self.slots, 2)

    def chunks_in(self, data: Bytes) -> Iterator[Bytes]:
        """The chunks of a whole shard."""
        for offset, size in self.read_index(data).reshape(-1, 2).tolist():
            if not offset == size == EMPTY:
                yield data[offset : offset + size]

    def assemble(self, chunks: dict[tuple[int, ...], Bytes]) -> bytes:
        index = np.full((*self.slots, 2), EMPTY, self.index_dtype)
        offset = 0 if self.index_at_end else self.index_bytes
        for slot, data in chunks.items():
            index[slot] = offset, len(data)
            offset += len(data)
        table = with_crc32c(index.tobytes()) if self.has_crc32c else index.tobytes()
        return b"".join(
            [*chunks.values(), table] if self.index_at_end else [table, *chunks.values()]
        )


def sharding_of(config: Document, shard_shape: tuple[int, ...]) -> Sharding | None:
    """Return how a shard is indexed, or None if the index has codecs that only zarr knows."""
    chain = [named(codec) for codec in config["index_codecs"]]
    if [name for name, _ in chain] not in (["bytes"], ["bytes", "crc32c"]):
        return None
    return Sharding(
        slots=tuple(outer // inner for outer, inner in zip(shard_shape, config["chunk_shape"])),
        index_dtype=">u8" if chain[0][1].get("endian") == "big" else "<u8",
        index_at_end=config.get("index_location", "end") == "end",
        has_crc32c=len(chain) == 2,
    )


def merged_requests(
    key: str, spans: list[tuple[int, int, Tag]], max_bytes: int
) -> Iterator[tuple[Request, list[tuple[int, int, Tag]]]]:
    """One request for each run of neighbouring ``(start, stop, tag)``, with the spans within it."""
    spans = sorted(spans, key=lambda span: span[0])
    first = 0
    while first < len(spans):
        start, stop, _ = spans[first]
        end = first + 1
        while (
            end < len(spans)
            and spans[end][0] - stop <= MAX_GAP_BYTES
            and spans[end][1] - start <= max_bytes
        ):
            stop = max(stop, spans[end][1])
            end += 1
        within = [(a - start, b - start, tag) for a, b, tag in spans[first:end]]
        yield Request(key, stop - start, start, stop), within
        first = end
