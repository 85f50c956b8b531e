"""The two ways to move arrays from slabs to tiles, for scans and for writes."""

from collections.abc import Callable
from typing import Any, TypeAlias

from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from dask_zarrops.execute.layers import LayerBuilder
from dask_zarrops.execute.relayout import tasks
from dask_zarrops.execute.relayout.pieces import Relayout
from dask_zarrops.execute.relayout.scratch import watch_for_scratch
from dask_zarrops.kernels.blocks import Shape

Slabs: TypeAlias = dict[Shape, tuple[Any, ...]]
"""By each one's index, the function that gives it as a ``Slab``, and that function's arguments."""
Tiles: TypeAlias = Callable[[Shape], object]
"""Given a tile's index, the task or the keys that give its arrays."""


def spilled(
    built: LayerBuilder, spill: DataNode | TaskRef, scratch: TaskRef, slabs: Slabs
) -> tuple[TaskRef, Tiles]:
    """Add tasks that save the slabs in a scratch folder. Return their ``Remainder``, and the tiles."""
    watch_for_scratch()
    saved = []
    for index, (read, *arguments) in slabs.items():
        key, slab = (built.name("slab"), *index), Task(None, built.guarded(read), *arguments)
        saved.append(built.add_reader(key, tasks.save_slab, spill, scratch, index, slab))
    remainder = built.add(built.name("spilled"), tasks.gather, *saved)
    load = built.guarded(tasks.load_tile)
    return remainder, lambda index: Task(None, load, spill, scratch, index, remainder)


def shuffled(
    built: LayerBuilder, relayouts: list[Relayout], slabs: Slabs, after: set[str]
) -> tuple[TaskRef, Tiles, set[str]]:
    """Do as ``spilled`` by Dask's P2P rechunk, for workers that share no disk. Also return its layers."""
    read = {
        index: built.add_reader((built.name("slab"), *index), *call)
        for index, call in slabs.items()
    }
    small = (built.add((built.name("labels"), *i), tasks.remainder_of, s) for i, s in read.items())
    remainder = built.add(built.name("spilled"), tasks.gather, *small)
    after, names = {built.end_layer(built.name("slab"), after)}, []
    for relayout in relayouts:
        name = built.name(relayout.name)
        for index, slab in read.items():
            built.add((name, *index), tasks.array_of, DataNode(None, relayout), index, slab)
        graph = HighLevelGraph({name: built.layers[built.end_layer(name, after)]}, {name: set()})
        array = Array(graph, name, relayout.slabs.chunks, dtype=relayout.dtype)
        array = array.rechunk(relayout.tiles.chunks, method="p2p")
        for other in array.dask.layers.keys() - {name}:
            built.layers[other] = array.dask.layers[other]
            built.dependencies[other] = array.dask.dependencies[other]
        names.append(array.name)
    return remainder, lambda at: List(*(TaskRef((name, *at)) for name in names)), {*after, *names}
