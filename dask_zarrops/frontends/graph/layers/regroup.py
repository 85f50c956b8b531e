"""Recovering the index behind a materialised layer that only moves elements.

Slicing, rechunking, stacking and concatenating all leave tasks that cut and join blocks, and the
original call is gone. So each task is run on positions in place of values, and the results are
accepted only if they add up to basic indexing of the inputs, laid end to end along one axis.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise, product
from math import prod
from typing import Any, NamedTuple

import dask.array.core
from dask._task_spec import Task
from dask.array.chunk import getitem

from dask_zarrops.frontends.graph.tasks import (
    Unfusable,
    call_of,
    items_of,
    leaves,
    reference,
    unknown,
)
from dask_zarrops.plan.expressions import Index
from dask_zarrops.plan.sources import Chunks

_GETITEMS = (getitem, operator.getitem)
_CONCATENATE_SHAPED = getattr(dask.array.core, "concatenate_shaped", object())
_IRREGULAR = "the indexing is not basic slicing"


class Taken(NamedTuple):
    """Basic indexing of the layer with this name."""

    name: str
    picks: Index


class Regrouping(NamedTuple):
    sources: list[Taken]
    axis: int
    """The axis along which the sources follow each other."""
    chunks: Chunks


def block_grid(name: str, layer: Mapping[Any, Any]) -> tuple[int, ...]:
    """The number of blocks along each axis of the array that a materialised layer holds."""
    blocks = [key[1:] for key in layer if type(key) is tuple and key[0] == name]
    counts = tuple(last + 1 for last in max(blocks, default=()))
    if not blocks or prod(counts) != len(blocks):
        raise unknown(name)
    return counts


class _Positions:
    """Runs a layer's tasks on positions."""

    def __init__(
        self, name: str, layer: Mapping[Any, Any], chunks_of: Callable[[str], Chunks]
    ) -> None:
        self._name, self._layer, self._chunks_of = name, layer, chunks_of
        self._spans: dict[str, list[list[range]]] = {}

    def taken_by(self, node: Any) -> Taken:
        key = reference(node)
        if key is not None:
            return self.taken_by(self._layer[key]) if key in self._layer else self._block(key)
        function, arguments = call_of(node)
        if function in _GETITEMS and type(arguments[1]) is tuple:
            taken = self.taken_by(arguments[0])
            return Taken(taken.name, _indexed(taken.picks, arguments[1]))
        if function is _CONCATENATE_SHAPED:
            pieces, counts = items_of(arguments[0]), items_of(arguments[1])
        elif function is dask.array.core.concatenate3:
            pieces, counts = leaves(arguments[0]), _nesting(arguments[0])
        elif function is None and type(node) is not Task:
            raise Unfusable("its blocks are persisted or held in memory")
        else:
            raise unknown(self._name)
        return _joined([self.taken_by(piece) for piece in pieces], tuple(counts))

    def _block(self, key: Any) -> Taken:
        if key[0] not in self._spans:
            edges = ([0, *accumulate(sizes)] for sizes in self._chunks_of(key[0]))
            self._spans[key[0]] = [[range(*pair) for pair in pairwise(e)] for e in edges]
        return Taken(key[0], tuple(map(operator.getitem, self._spans[key[0]], key[1:])))


def regrouping(
    name: str, layer: Mapping[Any, Any], chunks_of: Callable[[str], Chunks]
) -> Regrouping:
    """Return the slices that a layer's array is joined from, or raise if it is anything else."""
    layer = getattr(layer, "mapping", layer)  # A plain dict is quicker to look tasks up in.
    evaluated = _Positions(name, layer, chunks_of).taken_by
    # Most layers that will be refused are refused here, at the cost of one task.
    evaluated(next((node for key, node in layer.items() if key[:1] == (name,)), None))
    counts = block_grid(name, layer)
    blocks = {at: evaluated(layer[name, *at]) for at in product(*map(range, counts))}
    lines = [
        [blocks[(0,) * axis + (i,) + (0,) * (len(counts) - axis - 1)] for i in range(count)]
        for axis, count in enumerate(counts)
    ]
    chunks = tuple(tuple(_shape(block)[axis] for block in line) for axis, line in enumerate(lines))
    runs = [_runs(line, axis) for axis, line in enumerate(lines)]
    axis = next((axis for axis, along in enumerate(runs) if len(along) > 1), 0)
    sources = []
    for run in runs[axis] if counts else [range(1)]:
        box = [run if a == axis else range(count) for a, count in enumerate(counts)]
        inside = [blocks[at] for at in product(*box)]
        for at in _edge_blocks(box):
            if _shape(blocks[at]) != tuple(map(operator.getitem, chunks, at)):
                raise Unfusable(_IRREGULAR)
        sources.append(_joined(inside, tuple(map(len, box))))
    return Regrouping(sources, axis, chunks)


def _edge_blocks(box: list[range]) -> list[tuple[int, ...]]:
    """Return the indices of the blocks on the lines through a box's first corner."""
    corner = tuple(span[0] for span in box)
    return [(*corner[:axis], i, *corner[axis + 1 :]) for axis, span in enumerate(box) for i in span]


def _nesting(nested: Any) -> list[int]:
    items = items_of(nested)
    return [] if reference(nested) is not None else [len(items), *_nesting(items[0])]


def _indexed(box: Index, index: tuple[Any, ...]) -> Index:
    if len(index) == len(box) and set(map(type, index)) == {slice}:
        return tuple(map(operator.getitem, box, index))  # type: ignore[arg-type]
    basic = all(i is None or type(i) is slice or type(i) is int for i in index)
    if not basic or not all(type(entry) is range for entry in box):
        raise Unfusable(_IRREGULAR)
    axes: Any = iter(box)
    return (*[None if i is None else next(axes)[i] for i in index], *axes)


def _places(taken: Taken) -> list[int]:
    """Return the positions of the index's entries that make axes, which all but integers do."""
    return [place for place, entry in enumerate(taken.picks) if type(entry) is not int]


def _shape(taken: Taken) -> tuple[int, ...]:
    return tuple([1 if e is None else len(e) for e in taken.picks if not isinstance(e, int)])


def _extended(run: range | None, more: range | None) -> range | None:
    """Return the range that is one range followed by another, or None if there is none."""
    if run is None or more is None:
        return None
    if not run or not more:
        return run or more
    step = more[0] - run[-1]
    if step == 0 or any(len(part) > 1 and part.step != step for part in (run, more)):
        return None
    return range(run[0], more[-1] + step, step)


def _runs(line: list[Taken], axis: int) -> list[range]:
    """Return the stretches of blocks along an axis that each continue one slice of one input."""
    starts, run, before = [], None, None
    for number, block in enumerate(line):
        place = _places(block)[axis]
        entry: Any = block.picks[place]
        rest = block.name, block.picks[:place], block.picks[place + 1 :]
        run = _extended(run, entry) if rest == before else None
        if run is None:
            starts.append(number)
            run = entry
        before = rest
    return [range(*pair) for pair in pairwise([*starts, len(line)])]


def _joined(blocks: Sequence[Taken], counts: tuple[int, ...]) -> Taken:
    """The one index that a C-order grid of blocks adds up to."""
    first = blocks[0]
    places = _places(first)
    if len(places) != len(counts):
        raise Unfusable(_IRREGULAR)
    options: list[list[Any]] = [[entry] for entry in first.picks]
    whole = list(first.picks)
    stride = len(blocks)
    for place, count in zip(places, counts):
        stride //= count
        for i in range(1, count):
            entry: Any = blocks[i * stride].picks[place]
            options[place].append(entry)
            whole[place] = _extended(whole[place], entry)  # type: ignore[arg-type]
            if whole[place] is None:
                raise Unfusable(_IRREGULAR)
    if list(blocks) != [(first.name, index) for index in product(*options)]:
        raise Unfusable(_IRREGULAR)
    return Taken(first.name, tuple(whole))
