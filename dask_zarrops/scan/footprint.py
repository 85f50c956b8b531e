"""What a scan will read, and the memory that a task of it needs."""

from typing import NamedTuple

from dask_zarrops.kernels.blocks import is_narrow
from dask_zarrops.scan.mosaic import Part
from dask_zarrops.scan.plan import ChunkScan
from dask_zarrops.scan.tasks import PACK_BYTES
from dask_zarrops.storage import grid
from dask_zarrops.storage.folder import Folder
from dask_zarrops.storage.prefix import MOST_BYTES_IN_FLIGHT
from dask_zarrops.storage.shards import MOST_LOCAL_BYTES

_TABLE_BYTES = 3 << 19


class Footprint(NamedTuple):
    chunks: int
    decoded_bytes: int
    task_bytes: int


def footprint(scan: ChunkScan) -> Footprint:
    parts = scan.mosaic.parts
    counts = [grid.cell_total(part.region, part.array.layout.chunk_shape) for part in parts]
    sizes = [count * part.array.layout.chunk_bytes for count, part in zip(counts, parts)]
    batch_bytes = sum(sizes) // scan.batches
    return Footprint(
        sum(counts), sum(sizes), max((_task_bytes(p, batch_bytes) for p in parts), default=0)
    )


def _task_bytes(part: Part, batch_bytes: int) -> int:
    """Encoded bytes are taken to be as large as decoded ones."""
    layout = part.array.layout
    if isinstance(part.array.location, Folder):
        fetched = MOST_LOCAL_BYTES if layout.sharding else 0
    else:
        fetched = MOST_BYTES_IN_FLIGHT
    pack = max(PACK_BYTES, layout.chunk_bytes)
    working = _TABLE_BYTES if is_narrow(layout.dtype) else 2 * pack
    return max(layout.chunk_bytes, min(fetched, batch_bytes)) + layout.chunk_bytes + pack + working
