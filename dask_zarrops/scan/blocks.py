"""Dask arrays whose blocks come straight from a view or from an array in memory."""

import uuid
from dataclasses import dataclass
from itertools import accumulate, product
from math import prod
from typing import Any

import numpy as np
from dask.array.core import Array, getter, graph_from_arraylike, normalize_chunks
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef
from zarr.core.buffer import default_buffer_prototype

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.kernels.blocks import Block, DType, HostArray, Shape
from dask_zarrops.metrics import metered
from dask_zarrops.plan.expressions import Chunks
from dask_zarrops.plan.views import ArrayView, index_for
from dask_zarrops.scan.reading import ViewReader
from dask_zarrops.storage.equivalence import uses_host_buffers
from dask_zarrops.storage.grid import whole


class ViewSlicer(ViewReader):
    """A view as the array-like that Dask slices."""

    def __getitem__(self, index: tuple[slice | int, ...]) -> HostArray:
        own = index_for(index, self.view.shape)
        spans = tuple(entry for entry in own if isinstance(entry, range) and entry.step == 1)
        with reusing_memory(), metered() as meter:
            if len(spans) == len(own):
                return self.read(spans, meter)
            view = self.view.indexed(own)
            return ViewReader(view).read(whole(view.shape), meter)


@dataclass(frozen=True, eq=False)
class BlockSlicer:
    """A view that gives what indexing a ``zarr.Array`` would, for code that is not ours."""

    view: ArrayView
    order: Any
    """ "C" or "F" for a writable array that nothing else holds; None if any will do."""

    def __getitem__(self, index: tuple[Any, ...]) -> Block:
        """Dask folds later indexing into a block's own, so that may have integers and a list."""
        axis = next((a for a, entry in enumerate(index) if np.ndim(entry)), None)
        if axis is not None:
            wanted = np.asarray(index[axis], np.intp)
            around = self[(*index[:axis], slice(wanted.max(initial=0) + 1), *index[axis + 1 :])]
            return around.take(wanted, sum(type(entry) is slice for entry in index[:axis]))
        with reusing_memory():
            block = ViewSlicer(self.view)[index]
            block = _of_its_own(block, self.order) if self.order else block
        if not uses_host_buffers():  # A worker's zarr can be set up otherwise than the client's.
            return default_buffer_prototype().nd_buffer.from_numpy_array(block).as_ndarray_like()
        return block


def _of_its_own(block: HostArray, order: Any) -> HostArray:
    owner = block.base
    if type(owner) is np.ndarray and owner.__array_interface__ == block.__array_interface__:
        block = owner
    return np.require(block, requirements=[order, "WRITEABLE", "OWNDATA"])


def grown(
    unit: tuple[int, ...], shape: tuple[int, ...], dtype: DType, max_bytes: int
) -> tuple[int, ...]:
    """The largest block of whole units, grown from the last axis, that fits; at least one unit."""
    block = [max(1, min(size, length)) for size, length in zip(unit, shape)]
    for axis in reversed(range(len(shape))):
        times = max_bytes // (prod(block) * max(1, dtype.itemsize))
        block[axis] = max(1, min(block[axis] * max(1, times), shape[axis]))
    return tuple(block)


def sliced_array(holder: object, name: str, chunks: Chunks, dtype: DType) -> Array:
    """An array whose blocks are slices of ``holder``, which is asked for nothing else."""
    graph = graph_from_arraylike(holder, chunks, tuple(map(sum, chunks)), name, getter)
    return Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def view_array(view: ArrayView, chunks: Chunks | Shape, after: Delayed | None = None) -> Array:
    """With ``after``, nothing is read until that has been computed."""
    sizes = normalize_chunks(chunks, view.shape, dtype=view.dtype)
    name = f"zarr-read-{tokenize(view, sizes, after)}"
    array = sliced_array(ViewSlicer(view), name, sizes, view.dtype)
    if after is not None:
        graph = array.dask
        holder = f"original-{name}"
        waiting = Task(holder, _reader_after, view, TaskRef(after.key))
        array.dask = HighLevelGraph(
            {**after.dask.layers, **graph.layers, holder: MaterializedLayer({holder: waiting})},
            {**after.dask.dependencies, **graph.dependencies, holder: {after.key}},
        )
    return array


def _reader_after(view: ArrayView, _: object) -> ViewSlicer:
    return ViewSlicer(view)


def resident_array(array: Block, block_bytes: int) -> Array:
    """Unlike ``da.from_array``, this neither copies nor hashes the data, which may be a memmap."""
    block = grown((1,) * array.ndim, array.shape, array.dtype, block_bytes)
    chunks = normalize_chunks(block, array.shape, dtype=array.dtype)
    name = f"array-{uuid.uuid4().hex}"
    spans = [[slice(end - n, end) for n, end in zip(sizes, accumulate(sizes))] for sizes in chunks]
    keys = product([name], *(range(len(sizes)) for sizes in chunks))
    graph = {key: DataNode(key, array[(*box, ...)]) for key, box in zip(keys, product(*spans))}
    return Array(graph, name, chunks, meta=array, dtype=array.dtype)
