"""The two ways to move a scan's samples from slabs to tiles."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from dask_zarrops.execute.layers import LayerBuilder
from dask_zarrops.execute.relayout import tasks
from dask_zarrops.execute.relayout.pieces import Relayout
from dask_zarrops.execute.relayout.scratch import watch_for_scratch
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.planner.requests import Scan

Slabs: TypeAlias = dict[Shape, tuple[object, ...]]
"""For each, the arguments of a task that reads it."""


class Moved(NamedTuple):
    remainder: TaskRef
    arrays: Callable[[Shape], object]
    """Given a tile's index, the task or the keys that give its arrays."""
    layers: set[str]


def spilled(
    built: LayerBuilder, scan: Scan, relayouts: list[Relayout], slabs: Slabs, after: set[str]
) -> Moved:
    """Through files in a scratch folder."""
    watch_for_scratch()
    layouts = DataNode(None, relayouts)
    key = built.name("scratch")
    scratch = built.add(key, tasks.open_scratch, key, scan.settings.scratch, layouts)
    saved = [
        built.add_reader(
            (built.name("slab"), *index),
            tasks.save_slab,
            layouts,
            scratch,
            index,
            Task(None, tasks.read_slab, *arguments),
        )
        for index, arguments in slabs.items()
    ]
    remainder = built.add(built.name("spilled"), tasks.gather, *saved)
    return Moved(
        remainder,
        lambda at: Task(None, tasks.load_tile, layouts, scratch, at, remainder),
        after,
    )


def shuffled(
    built: LayerBuilder, relayouts: list[Relayout], slabs: Slabs, after: set[str]
) -> Moved:
    """Workers may share no disk, and Dask's P2P rechunk needs none."""
    read = {
        index: built.add_reader((built.name("slab"), *index), tasks.read_slab, *arguments)
        for index, arguments in slabs.items()
    }
    small = (built.add((built.name("labels"), *i), tasks.remainder_of, s) for i, s in read.items())
    remainder = built.add(built.name("spilled"), tasks.gather, *small)
    after, names = {built.end_layer(built.name("slab"), after)}, []
    for relayout in relayouts:
        name = built.name(relayout.name)
        for index, sample in read.items():
            built.add((name, *index), tasks.field_of, DataNode(None, relayout), index, sample)
        graph = HighLevelGraph({name: built.layers[built.end_layer(name, after)]}, {name: set()})
        array = Array(graph, name, relayout.slabs.chunks, dtype=relayout.dtype)
        array = array.rechunk(relayout.tiles.chunks, method="p2p")
        for other in array.dask.layers.keys() - {name}:
            built.layers[other] = array.dask.layers[other]
            built.dependencies[other] = array.dask.dependencies[other]
        names.append(array.name)
    return Moved(
        remainder, lambda at: List(*(TaskRef((name, *at)) for name in names)), {*after, *names}
    )
