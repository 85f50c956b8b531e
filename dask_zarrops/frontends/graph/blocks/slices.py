"""Layers whose blocks are boxes of a view. One task, at ``slicer_key``, holds its ``BlockSlicer``."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from dask.array.core import getter
from dask.blockwise import blockwise
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.layers import ArraySliceDep
from dask.task_spec import DataNode, Task, TaskRef

from dask_zarrops.config import Settings
from dask_zarrops.execute.slicer import BlockSlicer
from dask_zarrops.frontends.graph.tracing.lineage import Lineage
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.plan import boxes
from dask_zarrops.plan.blocks import BlockGrid
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.operands import operand_keys
from dask_zarrops.planner.slabs import blocks_together
from dask_zarrops.storage.grid import Region


def slices_of(name: str, slicer_key: str, chunks: Chunks) -> Layer:
    """Return a layer of Dask's ``getter``, so that Dask fuses and culls it as it would a read."""
    axes = tuple(range(len(chunks)))
    arguments = TaskRef(slicer_key), None, ArraySliceDep(chunks), axes
    return blockwise(getter, name, axes, *arguments, numblocks={}, _data_producer=True)


def with_operands(name: str, slicer_key: str, view: ArrayView, blocks: BlockGrid) -> Layer:
    """Return a layer whose tasks are each handed the blocks of operands that they need."""
    tasks = {}
    for index in blocks.indices():
        key, box = (name, *index), blocks.box(index)
        operands = map(TaskRef, operand_keys([view], box))
        tasks[key] = Task(
            key, BlockSlicer.with_operands, TaskRef(slicer_key), DataNode(None, box), *operands
        )
    return MaterializedLayer(tasks)


@dataclass(frozen=True, eq=False)
class Slabs:
    """Blocks that are read several at a time, since each needs some of its neighbours' chunks."""

    lineage: Lineage
    blocks: BlockGrid
    """Only those that are used."""
    used: Region
    """Their indices in the layer."""
    together: Shape

    @classmethod
    def of(cls, lineage: Lineage, blocks: BlockGrid, used: Region, settings: Settings) -> "Slabs":
        blocks = blocks.part(boxes.slices_of(used))
        return cls(lineage, blocks, used, blocks_together(lineage.view, blocks, settings))

    @property
    def view(self) -> ArrayView:
        return self.lineage.view

    @cached_property
    def grid(self) -> BlockGrid:
        return self.blocks.joined(self.together)

    def cut_up(self, name: str, slabs_name: str) -> Layer:
        """Return the layer that takes each block from its slab."""
        tasks = {}
        for index in self.blocks.indices():
            key = name, *(along[i] for along, i in zip(self.used, index))
            slab = tuple(i // n for i, n in zip(index, self.together))
            box = boxes.relative(self.blocks.box(index), self.grid.box(slab))
            tasks[key] = Task(key, _block_of, TaskRef((slabs_name, *slab)), DataNode(None, box))
        return MaterializedLayer(tasks)


def _block_of(slab: HostArray, box: Region) -> HostArray:
    return np.array(slab[boxes.slices_of(box)], order="C")
