"""A dask array as *pieces* to write, with unknown sizes found from a mask where possible.

A piece is one of the array's blocks or, for ``x[mask]``, what the mask keeps of a block of ``x``.
"""

import copy
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import isnan, prod
from typing import Any, NamedTuple

import dask
from dask.array.core import Array, blockwise
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from dask_zarrops.config import Settings
from dask_zarrops.execute.blocks import view_array
from dask_zarrops.execute.layers import Compute, NamedTask
from dask_zarrops.kernels import moving
from dask_zarrops.kernels.workloads import Workload
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.grid import grown
from dask_zarrops.write.sizes.masking import MaskedView, evaluated, runs_of, shared_input
from dask_zarrops.write.sizes.tiling import GridTiling, PieceExtent, RunTiling, Tiling

_MIN_RUN = 1 << 16
"""The fewest source elements that a run should stand for, to keep the table of runs small."""


class Masking(NamedTuple):
    """An array as ``data[mask]``."""

    data: Array
    mask: Array
    axis: int | None
    """The axis that a 1-D mask filters, or None for a mask of the data's shape."""
    data_view: ArrayView | None = None
    mask_view: ArrayView | None = None
    """Each is given if its segments are each made from one slice of a stored array."""


@dataclass(frozen=True, eq=False)
class Pieces:
    """The pieces of a dask array, and the mask that tells their sizes if there is one."""

    array: Array
    """Its blocks are arrays, or Runs if ``split`` is set."""
    mask: Array | None = None
    axis: int | None = None
    """The axis that the mask filters; None if it has the shape of the data."""
    split: int | None = None
    """For a mask of the data's shape: the last axis along which the data is cut into blocks."""
    masked: MaskedView | None = None
    """The same blocks, if tasks can read them for themselves."""

    @property
    def keys(self) -> list[Any]:
        return list(flatten(self.array.__dask_keys__()))

    def declared_extents(self) -> list[tuple[Any, ...] | None]:
        """Return each piece's shape as Dask declares it: NaN for unknown sizes, and None for runs."""
        return [None if self.split is not None else sizes for sizes in product(*self.array.chunks)]

    def tiler(self) -> Callable[[Sequence[PieceExtent]], Tiling]:
        if self.split is None or self.mask is None:
            return partial(GridTiling.of, self.array.numblocks)
        return partial(RunTiling, self.mask.chunks, self.split)

    def resolved_extents(self, settings: Settings, compute: Compute) -> list[PieceExtent]:
        """Find the unknown sizes. This computes the mask if there is one, and else the array."""
        chunks: list[Any] = list(self.array.chunks)
        if self.masked:
            return _in_batches(self.masked, settings, compute)
        if self.mask is not None:
            counts = _run_lengths(self.mask, self.split or 0, compute)
            if self.axis is None:
                return counts
            chunks[self.axis] = [count for (count,) in counts]
        elif any(map(isnan, self.array.shape)):
            chunks = list(copy.copy(self.array).compute_chunk_sizes().chunks)
        return list(product(*chunks))


def pieces_of(array: Array, masking: Masking | None, settings: Settings, can_stage: bool) -> Pieces:
    if masking is None or (masking.axis is None and not can_stage):
        return Pieces(array)
    if masking.axis is None:
        return _element_pieces(masking, settings)
    data, mask = _read_directly(masking, masking.data.chunks, masking.mask.chunks)
    axes = tuple(range(data.ndim))
    kept = blockwise(
        moving.masked, axes, data, axes, mask, (masking.axis,), axis=masking.axis,
        workload=Workload.of(data.nbytes, settings), align_arrays=False, meta=data._meta, token="zarr-filter",
    )  # fmt: skip
    return Pieces(Array(kept.dask, kept.name, array.chunks, meta=data._meta), mask, masking.axis)


def _element_pieces(masking: Masking, settings: Settings) -> Pieces:
    """Return the pieces of ``x[mask]``, from blocks that are long in C order.

    That avoids the all-to-all rechunk behind Dask's ``ravel``.
    """
    view = masking.data_view
    shape, dtype = masking.data.shape, masking.data.dtype
    chunk = view.chunk_shape() if view else masking.data.chunksize
    target_bytes = settings.batch_bytes // 4
    while True:
        block = list(grown(chunk, shape, dtype, target_bytes))
        split = max((axis for axis, n in enumerate(block) if n < shape[axis]), default=0)
        if split == 0 or prod(block[split:]) >= min(_MIN_RUN, settings.batch_bytes // 512):
            break
        target_bytes *= 2
    for axis in range(split + 1):  # Reading a chunk more than once is better than running out.
        while prod(block) * dtype.itemsize > 4 * settings.batch_bytes and block[axis] > 1:
            block[axis] = -(-block[axis] // 2)
    data, mask = _read_directly(masking, tuple(block), tuple(block))
    axes = tuple(range(data.ndim))
    workload = Workload.of(data.nbytes, settings)
    runs = blockwise(
        runs_of,
        axes,
        data,
        axes,
        mask,
        axes,
        split=split,
        workload=workload,
        meta=data._meta,
        token="zarr-filter",
    )
    masked = None
    if view and masking.mask_view:
        blocks = Partition.of_blocks(data.chunks)
        masked = MaskedView(view, masking.mask_view, blocks, split, workload)
    return Pieces(runs, mask, split=split, masked=masked)


def _read_directly(masking: Masking, data_chunks: Any, mask_chunks: Any) -> list[Array]:
    """The data and the mask in these chunks, by this package's reader where they are views of Zarr."""
    arrays, chunks = (masking.data, masking.mask), (data_chunks, mask_chunks)
    views = masking.data_view, masking.mask_view
    first, second = views
    if first and second and (common_input := shared_input(first, second)):
        stored = view_array(
            ArrayView.filled(common_input, first.shape, common_input.dtype), data_chunks
        )
        return [
            stored.map_blocks(
                partial(evaluated, v.segments[0].expression), dtype=v.dtype, meta=a._meta
            )
            for v, a in zip((first, second), arrays)
        ]
    return list(map(_in_chunks, arrays, views, chunks))


def _in_chunks(array: Array, view: ArrayView | None, chunks: Any) -> Array:
    if view:
        return view_array(view, chunks)
    return array if chunks is array.chunks else array.rechunk(chunks, method="tasks")


def _run_lengths(array: Array, split: int, compute: Compute) -> list[PieceExtent]:
    name = f"zarr-size-{dask.base.tokenize(array.name, split)}"
    keys = flatten(array.__dask_keys__())
    tasks: dict[Any, Task] = {
        (name, i): Task((name, i), moving.run_lengths, TaskRef(key), split)
        for i, key in enumerate(keys)
    }
    gather = Task(name, _listed, *map(TaskRef, tasks))
    graph = HighLevelGraph.from_collections(name, {**tasks, name: gather}, [array])
    return compute(name, graph)


def _in_batches(masked: MaskedView, settings: Settings, compute: Compute) -> list[PieceExtent]:
    """Every block's run lengths, computed by tasks that each read several blocks of the mask."""
    token = uuid.uuid4().hex
    name, plan = f"zarr-size-{token}", TaskRef(f"zarr-plan-{token}")
    tasks: dict[Any, Any] = {
        (name, n): NamedTask((name, n), MaskedView.lengths, plan, numbers, _data_producer=True)
        for n, numbers in enumerate(masked.batches(settings.batch_bytes))
    }
    tasks |= {name: Task(name, _listed, *map(TaskRef, tasks)), plan.key: DataNode(plan.key, masked)}
    batches = compute(name, HighLevelGraph.from_collections(name, tasks))
    return [extent for batch in batches for extent in batch]


def _listed(*items: Any) -> list[Any]:
    return list(items)
