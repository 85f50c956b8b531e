"""Dask arrays whose blocks come straight from a view or from an array in memory."""

import uuid
from itertools import accumulate, product

import numpy as np
from dask.array.core import Array, getter, graph_from_arraylike, normalize_chunks
from dask.base import tokenize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.execute.reading import ViewReader
from dask_zarrops.kernels.blocks import Block, DType, HostArray, Shape
from dask_zarrops.metrics import metered
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.plan.views import ArrayView, index_for
from dask_zarrops.storage.grid import Region, grown, whole


class ViewSlicer(ViewReader):
    """A view as the array-like that Dask slices."""

    def __getitem__(self, index: tuple[slice | int, ...]) -> HostArray:
        view, box = selected(self.view, index)
        with reusing_memory(), metered() as meter:
            return ViewReader(view).read(box, meter)


def selected(view: ArrayView, index: tuple[slice | int, ...]) -> tuple[ArrayView, Region]:
    """Return a view and a box of it that have the values of ``view[index]``."""
    entries = index_for(index, view.shape)
    spans = tuple(entry for entry in entries if isinstance(entry, range) and entry.step == 1)
    if len(spans) == len(entries):
        return view, spans
    view = view.indexed(entries)
    return view, whole(view.shape)


def sliced_array(holder: object, name: str, chunks: Chunks, dtype: DType) -> Array:
    """An array whose blocks are slices of ``holder``, which is asked for nothing else."""
    graph = graph_from_arraylike(holder, chunks, tuple(map(sum, chunks)), name, getter)
    return Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def view_array(view: ArrayView, chunks: Chunks | Shape, after: Delayed | None = None) -> Array:
    """Return a view as a dask array. With ``after``, nothing is read until that has been computed."""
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


def resident_array(array: Block, block_bytes: int, token: str | None = None) -> Array:
    """Return an array in memory as a dask array, without copying or hashing it: it may be a memmap."""
    block = grown((1,) * array.ndim, array.shape, array.dtype, block_bytes)
    chunks = normalize_chunks(block, array.shape, dtype=array.dtype)
    name = f"array-{token or uuid.uuid4().hex}"
    spans = [[slice(end - n, end) for n, end in zip(sizes, accumulate(sizes))] for sizes in chunks]
    keys = product([name], *(range(len(sizes)) for sizes in chunks))
    graph = {key: DataNode(key, array[(*box, ...)]) for key, box in zip(keys, product(*spans))}
    return Array(graph, name, chunks, meta=array, dtype=array.dtype)
