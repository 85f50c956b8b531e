"""A Blockwise layer of any function as a node."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isnan
from typing import Any

import numpy as np
from dask.blockwise import Blockwise

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.tasks import declared_by, unknown
from dask_zarrops.frontends.graph.tracing.lineage import Lineage
from dask_zarrops.frontends.graph.vocabulary import user_word
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.plan.blocks import BlockGrid
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.nodes.map_blocks import Argument, MapBlocks
from dask_zarrops.planner.slabs import blocks_together


def array_arguments(layer: Blockwise) -> list[tuple[str, tuple[object, ...]]]:
    """Return the name and the indices of each dask array that a layer takes."""
    return [
        (name, tuple(indices))
        for name, indices in layer.indices
        if indices is not None and name not in layer.io_deps
    ]


def node_for(
    layer: Blockwise, sources: Sequence[tuple[Lineage, BlockGrid]], settings: Settings
) -> MapBlocks:
    """Return a layer's function as a node. ``sources`` has an entry for each of ``array_arguments``."""
    declared = declared_by(layer)
    arrays, order = array_arguments(layer), tuple(layer.output_indices)
    if declared.get("chunk_type") != "numpy.ndarray" or not order:
        raise unknown(layer.output)
    chunks, dtype = declared["chunks"], np.dtype(declared["dtype"])
    has_sizes = all(size and not isnan(size) for sizes in chunks for size in sizes)
    if not (has_sizes and dtype.kind in "biuf" and dtype.isnative):
        raise unknown(layer.output)
    if tuple(map(len, chunks)) != tuple(layer.dims[index] for index in order):
        raise unknown(layer.output)

    arguments = []
    for (name, indices), (lineage, blocks) in zip(arrays, sources):
        counts = blocks.counts
        is_as_stock = counts == tuple(layer.numblocks[name]) and all(map(all, blocks.chunks))
        is_native = all(array.layout.declared_dtype.isnative for array in lineage.view.stored)
        # After a transposition stock's blocks lie otherwise in memory, which a function can tell.
        orders = ([axis for axis in read.axes if axis is not None] for read in lineage.view.inputs)
        is_in_order = all(axes == sorted(axes) for axes in orders)
        if not (is_as_stock and is_native and is_in_order) or len(set(indices)) < len(indices):
            raise unknown(layer.output)
        follows = (
            order.index(i) if i in order and n > 1 else None for i, n in zip(indices, counts)
        )
        arguments.append(Argument(lineage.view, blocks, tuple(follows)))

    call = _BlockTask(layer, tuple(name for name, _ in arrays), tuple(arguments))
    if any(key[0] not in call.names for key in call.task_at((0,) * len(order)).dependencies):
        raise unknown(layer.output)
    result, name = Partition.of_blocks(chunks), layer.output
    boxes = _with_neighbours(result, arguments, settings)
    return MapBlocks(call, tuple(arguments), result, boxes, dtype, name, user_word(name))


def _with_neighbours(result: Partition, arguments: list[Argument], settings: Settings) -> Partition:
    """Return boxes of the blocks that are made together, since their arguments' rims overlap."""
    cuts = list(result.cuts)
    if with_rims := [argument for argument in arguments if argument.blocks.overlaps]:
        view, blocks, follows = with_rims[0]
        for axis, count in zip(follows, blocks_together(view, blocks, settings)):
            if axis is not None:
                cuts[axis] = (*cuts[axis][:-1:count], cuts[axis][-1])
    return Partition(tuple(cuts))


@dataclass(frozen=True, eq=False)
class _BlockTask:
    """Runs the very task that stock would, so the function gets stock's arguments, ``block_info`` too."""

    layer: Blockwise
    names: tuple[str, ...]
    arguments: tuple[Argument, ...]

    def task_at(self, index: Shape) -> Any:
        key = self.layer.output, *index
        return self.layer.cull({key}, set())[0][key]

    def __call__(self, index: Shape, values: Sequence[HostArray]) -> object:
        task, blocks = self.task_at(index), {}
        for name, argument, array in zip(self.names, self.arguments, values):
            for key in task.dependencies:
                if key[0] == name and (part := _part_for(key[1:], index, argument)):
                    # The function may change its block, or keep it.
                    blocks[key] = np.array(array[part], order="C")
        return task(blocks)


def _part_for(block: Shape, index: Shape, argument: Argument) -> tuple[Any, ...] | None:
    """Return where a block is in an argument's values for the result at an index, if it is there."""
    part = []
    for number, span, followed in zip(block, argument.blocks.box(block), argument.follows):
        if followed is not None and number != index[followed]:
            return None
        part.append(slice(span.start, span.stop) if followed is None else slice(None))
    return *part, ...
