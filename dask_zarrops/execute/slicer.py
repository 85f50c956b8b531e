"""Blocks of a view for code that is not ours, which must get what zarr would give it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import Any

import numpy as np
from zarr.core.buffer import default_buffer_prototype

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.execute.blocks import selected
from dask_zarrops.execute.reading import Reader, backend_of_block
from dask_zarrops.execute.threads import PIECE_BYTES, THREADS, threads_for
from dask_zarrops.kernels.blocks import Block, HostArray
from dask_zarrops.kernels.workloads import Workload
from dask_zarrops.metrics import metered
from dask_zarrops.plan.boxes import intersection, placed, relative, slices_of
from dask_zarrops.plan.grids import RegularGrid, spans_in
from dask_zarrops.plan.sources import Node
from dask_zarrops.plan.views import ArrayView, Segment
from dask_zarrops.planner.operands import BlockKey, operand_keys
from dask_zarrops.planner.windows import reads_for
from dask_zarrops.storage.equivalence import uses_host_buffers
from dask_zarrops.storage.grid import Region, grown, shape_of, whole


@dataclass(frozen=True, eq=False)
class BlockSlicer:
    view: ArrayView
    order: Any
    """C or F, for a writable array that nothing else holds; None if any will do."""
    workload: Workload = field(default_factory=Workload)
    decoded_per_element: float = 0
    """In bytes. Of a sparse selection that is far more than the size of its own elements."""

    def __getitem__(self, index: tuple[Any, ...]) -> Block:
        """Return a block. Dask folds later indexing into the index, so it may have integers and a list."""
        axis = next((a for a, entry in enumerate(index) if np.ndim(entry)), None)
        if axis is not None:
            indices = np.asarray(index[axis], np.intp)
            around = self[(*index[:axis], slice(indices.max(initial=0) + 1), *index[axis + 1 :])]
            return around.take(indices, sum(type(entry) is slice for entry in index[:axis]))
        return self._block(*selected(self.view, index), {})

    def with_operands(self, box: Region, *blocks: Block) -> Block:
        """Return a box, given the blocks of computed operands that it is made from."""
        block = self._block(self.view, box, dict(zip(operand_keys([self.view], box), blocks)))
        return block.copy() if any(block is operand for operand in blocks) else block

    def _block(self, view: ArrayView, box: Region, operands: dict[BlockKey, Block]) -> Block:
        with reusing_memory(), metered() as meter:
            reader = Reader(meter, backend_of_block(self.workload, view, box), blocks=operands)
            block = _read_in_pieces(
                view, box, reader, max(view.dtype.itemsize, self.decoded_per_element)
            )
            block = _of_its_own(block, self.order) if self.order else block
        if not uses_host_buffers():  # A worker's zarr can be set up otherwise than the client's.
            return default_buffer_prototype().nd_buffer.from_numpy_array(block).as_ndarray_like()
        return block


def _read_in_pieces(
    view: ArrayView, box: Region, reader: Reader, element_bytes: float
) -> HostArray:
    """Return a box of a view, which several threads read if it is large.

    From a remote store, each thread takes one large piece, to keep many requests in flight.
    """
    size = int(prod(shape_of(box)) * element_bytes)
    if size < 2 * PIECE_BYTES or view.carries:
        return reader.read(view, box)
    pieces: list[Region] = []
    for segment in view.tree.meeting(box):
        both = intersection(box, segment.box)
        pieces += (placed(piece, both) for piece in _pieces_of(view, segment, both, element_bytes))
    if len(pieces) == 1:
        return reader.read(view, box)
    out = np.empty(shape_of(box), view.dtype)

    def fill(piece: Region) -> None:
        reader.read_into(view, piece, out[slices_of(relative(piece, box))])

    with threads_for(size) as mapped:
        deque(mapped(fill, pieces), maxlen=0)
    return out


def _pieces_of(
    view: ArrayView, segment: Segment, box: Region, element_bytes: float
) -> Iterator[Region]:
    """Cut a box into pieces of whole chunks, counted from its corner."""
    shape, inside = shape_of(box), relative(box, segment.box)
    reads = reads_for(operand.indexed(inside) for operand in segment.inputs)
    if not reads:
        return iter([whole(shape)])
    grids = []
    for axis, length in enumerate(shape):
        whole_axis = RegularGrid.whole(length)
        each = (
            read.grid_along(axis, None) or (whole_axis if isinstance(read.source, Node) else None)
            for read in reads
        )
        grids.append(max(filter(None, each), key=lambda along: along.reach, default=whole_axis))
    is_remote = any(array.location.is_remote for array in view.stored)
    elements = prod(shape) // THREADS if is_remote else int(PIECE_BYTES / element_bytes)
    most = elements * view.dtype.itemsize
    piece = grown(tuple(along.reach for along in grids), shape, view.dtype, most)
    longer = (along.joined(-(-length // along.reach)) for along, length in zip(grids, piece))
    return product(*map(spans_in, longer))


def _of_its_own(block: HostArray, order: Any) -> HostArray:
    """Return a block as a writable array that owns its memory, copied only if need be."""
    owner = block.base
    if type(owner) is np.ndarray and owner.__array_interface__ == block.__array_interface__:
        block = owner
    return np.require(block, requirements=[order, "WRITEABLE", "OWNDATA"])
