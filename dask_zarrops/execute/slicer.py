"""Blocks of a view for code that is not ours, which must get what zarr would give it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np
from zarr.core.buffer import default_buffer_prototype

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.execute.blocks import grown, selected
from dask_zarrops.execute.reading import ViewReader
from dask_zarrops.execute.threads import PIECE_BYTES, THREADS, threads_for
from dask_zarrops.kernels.blocks import Block, DType, HostArray
from dask_zarrops.metrics import Meter, metered
from dask_zarrops.plan.boxes import intersection, placed, relative, slices_of
from dask_zarrops.plan.views import ArrayView, Segment
from dask_zarrops.planner.windows import AxisGrid, reads_for
from dask_zarrops.storage.equivalence import uses_host_buffers
from dask_zarrops.storage.grid import Region, shape_of, whole


@dataclass(frozen=True, eq=False)
class BlockSlicer:
    view: ArrayView
    order: Any
    """C or F, for a writable array that nothing else holds; None if any will do."""

    def __getitem__(self, index: tuple[Any, ...]) -> Block:
        """Dask folds later indexing into a block's own, so that may have integers and a list."""
        axis = next((a for a, entry in enumerate(index) if np.ndim(entry)), None)
        if axis is not None:
            wanted = np.asarray(index[axis], np.intp)
            around = self[(*index[:axis], slice(wanted.max(initial=0) + 1), *index[axis + 1 :])]
            return around.take(wanted, sum(type(entry) is slice for entry in index[:axis]))
        view, box = selected(self.view, index)
        with reusing_memory(), metered() as meter:
            block = _read_in_pieces(view, box, meter)
            block = _of_its_own(block, self.order) if self.order else block
        if not uses_host_buffers():  # A worker's zarr can be set up otherwise than the client's.
            return default_buffer_prototype().nd_buffer.from_numpy_array(block).as_ndarray_like()
        return block


def _read_in_pieces(view: ArrayView, box: Region, meter: Meter) -> HostArray:
    """From a remote store, each thread takes one large piece, to keep many requests in flight."""
    reader, size = ViewReader(view), prod(shape_of(box)) * view.dtype.itemsize
    if size < 2 * PIECE_BYTES:
        return reader.read(box, meter)
    pieces: list[Region] = []
    for segment in view.tree.meeting(box):
        both = intersection(box, segment.box)
        pieces += (placed(own, both) for own in _pieces_of(segment, both, view.dtype))
    if len(pieces) == 1:
        return reader.read(box, meter)
    out = np.empty(shape_of(box), view.dtype)

    def fill(piece: Region) -> None:
        out[slices_of(relative(piece, box))] = reader.read(piece, meter)

    with threads_for(size) as mapped:
        deque(mapped(fill, pieces), maxlen=0)
    return out


def _pieces_of(segment: Segment, box: Region, dtype: DType) -> Iterator[Region]:
    """Boxes of whole chunks, counted from the corner of this one."""
    shape, inside = shape_of(box), relative(box, segment.box)
    reads = reads_for(given.indexed(inside) for given in segment.inputs)
    if not reads:
        return iter([whole(shape)])
    grids = []
    for axis, length in enumerate(shape):
        own = (read.grid_along(axis, read.array.layout.chunk_shape) for read in reads)
        grids.append(
            max(filter(None, own), key=lambda g: g.reach, default=AxisGrid(range(length), length))
        )
    is_remote = any(read.array.location.is_remote for read in reads)
    most = prod(shape) * dtype.itemsize // THREADS if is_remote else PIECE_BYTES
    piece = grown(tuple(along.reach for along in grids), shape, dtype, most)
    longer = (
        AxisGrid(along.positions, along.length * -(-length // along.reach))
        for along, length in zip(grids, piece)
    )
    return product(*(along.spans() for along in longer))


def _of_its_own(block: HostArray, order: Any) -> HostArray:
    owner = block.base
    if type(owner) is np.ndarray and owner.__array_interface__ == block.__array_interface__:
        block = owner
    return np.require(block, requirements=[order, "WRITEABLE", "OWNDATA"])
