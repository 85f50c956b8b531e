"""Which blocks of computed operands a task has to be handed."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, TypeAlias

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.boxes import intersection, relative
from dask_zarrops.plan.expressions import Input
from dask_zarrops.plan.grids import chunks_met
from dask_zarrops.plan.positions import Positions, hull, indices_of
from dask_zarrops.plan.sources import Computed, Node
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.grid import Region

BlockKey: TypeAlias = tuple[Any, ...]


def operand_keys(views: Iterable[ArrayView], box: Region) -> list[BlockKey]:
    """Return the keys of the blocks that a box of some views is made from, in a fixed order."""
    seen: set[object] = set()
    return sorted({key for view in views for key in _keys_behind(view, box, seen)})


def _keys_behind(view: ArrayView, box: Region, seen: set[object]) -> Iterator[BlockKey]:
    if not view.computed:
        return
    for segment in view.tree.meeting(box):
        inside = relative(intersection(box, segment.box), segment.box)
        for operand in segment.inputs:
            if isinstance(operand.source, Computed | Node):
                yield from _keys_of(operand.indexed(inside), seen)


def _keys_of(operand: Input, seen: set[object]) -> Iterator[BlockKey]:
    source = operand.source
    if (mark := (source.token, operand.positions)) in seen:
        return
    if isinstance(source, Node) and not any(view.computed for view in source.inputs):
        return
    seen.add(mark)
    if isinstance(source, Computed):
        yield from product(
            [source.token], *map(_blocks_met, operand.positions, source.partition.edges)
        )
    elif isinstance(source, Node):
        along = (_runs(source, axis, positions) for axis, positions in enumerate(operand.positions))
        for around in product(*along):
            for view, box in zip(source.inputs, source.needs(around)):
                yield from _keys_behind(view, box, seen)


def _runs(node: Node, axis: int, positions: Positions) -> list[range]:
    """Return the spans around some positions of a node, without the gaps that are not read."""
    if not (breaks := node.breaks_in(axis, positions)).size:
        return [hull(positions)]
    rising = np.sort(indices_of(positions))
    return [
        range(run[0], run[-1] + 1)
        for run in np.split(rising, rising.searchsorted(breaks))
        if run.size
    ]


def _blocks_met(positions: Positions, edges: HostArray) -> list[int]:
    return [0] if edges.size == 2 else chunks_met(positions, edges).tolist()
