"""Recognising ``x[box] = value``, for one value and a box of slices and integers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from dask.array.slicing import setitem
from dask.highlevelgraph import MaterializedLayer

from dask_zarrops.frontends.graph.tasks import Unfusable, call_of, held, reference, unknown
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.boxes import intersection
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.storage.grid import Region

_NOT_PLAIN = "it assigns more than one value, or by a list or a slice with a step"


class Assignment(NamedTuple):
    source: str
    box: Region
    value: HostArray


def is_assignment(name: object) -> bool:
    """Whether the layer's name suggests an assignment. The tasks are checked later."""
    return str(name).startswith("setitem-")


def assignment(
    name: str, layer: MaterializedLayer, chunks_of: Callable[[str], Chunks]
) -> Assignment:
    """Return what a layer assigns, and where.

    The box is worked out from the first and the last task. Then each block is checked against it:
    one that it meets must have a task for just that part, and any other must be the source's.
    """
    calls = {key: call_of(node) for key, node in layer.items() if key[0] == name}
    changes = {key: arguments for key, (function, arguments) in calls.items() if function}
    if not changes or any(function not in (None, setitem) for function, _ in calls.values()):
        raise unknown(name)
    (source, *_), value_key, _ = next(iter(changes.values()))
    value = held(layer.get(value_key))
    if type(value) is not np.ndarray or value.size != 1:
        raise Unfusable(_NOT_PLAIN)
    blocks = Partition.of_blocks(chunks_of(source))
    boxes = {key: _box_in(blocks.box(key[1:]), index) for key, (*_, index) in changes.items()}
    first, last = boxes[min(boxes)], boxes[max(boxes)]
    box = tuple(range(one.start, other.stop) for one, other in zip(first, last))
    for index in blocks.indices():
        key, below = (name, *index), (source, *index)
        keys = changes[key][:2] if key in changes else (reference(layer.get(key)), value_key)
        met = intersection(box, blocks.box(index))
        if keys != (below, value_key) or boxes.get(key) != (met if all(met) else None):
            raise Unfusable(_NOT_PLAIN)
    return Assignment(source, box, value.reshape(1))


def _box_in(block: Region, index: list[Any]) -> Region:
    if not all(isinstance(entry, int | slice) for entry in index):
        raise Unfusable(_NOT_PLAIN)
    slices = (slice(entry, entry + 1) if isinstance(entry, int) else entry for entry in index)
    return tuple(span[entry] for span, entry in zip(block, slices, strict=True))
