"""What a scan will read, and the memory that a task of it needs."""

from typing import NamedTuple

from dask_zarrops.kernels.blocks import is_narrow
from dask_zarrops.scan.plan import ChunkScan
from dask_zarrops.scan.tasks import PACK_BYTES
from dask_zarrops.scan.views import Segment
from dask_zarrops.storage import grid
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.store import MAX_BYTES_IN_FLIGHT
from dask_zarrops.storage.codecs.shards import MAX_LOCAL_BYTES

_TABLE_BYTES = 3 << 19


class Footprint(NamedTuple):
    chunks: int
    decoded_bytes: int
    task_bytes: int


def footprint(scan: ChunkScan) -> Footprint:
    segments = scan.view.segments
    counts = [
        grid.cell_total(segment.region, segment.array.layout.chunk_shape) for segment in segments
    ]
    sizes = [count * segment.array.layout.chunk_bytes for count, segment in zip(counts, segments)]
    batch_bytes = sum(sizes) // scan.batches
    return Footprint(
        sum(counts), sum(sizes), max((_task_bytes(p, batch_bytes) for p in segments), default=0)
    )


def _task_bytes(segment: Segment, batch_bytes: int) -> int:
    """Encoded bytes are taken to be as large as decoded ones."""
    layout = segment.array.layout
    if isinstance(segment.array.location, LocalBackend):
        fetched = MAX_LOCAL_BYTES if layout.sharding else 0
    else:
        fetched = MAX_BYTES_IN_FLIGHT
    pack = max(PACK_BYTES, layout.chunk_bytes)
    working = _TABLE_BYTES if is_narrow(layout.dtype) else 2 * pack
    return max(layout.chunk_bytes, min(fetched, batch_bytes)) + layout.chunk_bytes + pack + working
