"""Recovering the indices behind Dask's ``take``, ``shuffle`` and ``vindex`` from their tasks."""

from collections.abc import Callable, Mapping
from itertools import accumulate, product, starmap
from typing import Any, NamedTuple

import numpy as np
from dask._task_spec import DataNode
from dask.array import _shuffle, core

from dask_zarrops.frontends.graph.layers.regroup import block_grid
from dask_zarrops.frontends.graph.tasks import call_of, items_of, leaves, reference, unknown
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.sources import Chunks

_EVERYTHING = slice(None)


class Taking(NamedTuple):
    """``np.take`` of the layer with this name."""

    source: str
    axis: int
    indices: HostArray
    chunks: Chunks


class Pointing(NamedTuple):
    """Pointwise indexing of the layer with this name. The points go along the first axis."""

    source: str
    coordinates: dict[int, HostArray]
    chunks: Chunks


class _SomePoints(NamedTuple):
    """The points of one block of the result that come from one block of the source."""

    places: HostArray
    block: list[int]
    """The source block's number along each indexed axis."""
    indices: list[HostArray]

    def equals(self, other: "_SomePoints") -> bool:
        arrays = zip([self.places, *self.indices], [other.places, *other.indices])
        return self.block == other.block and all(starmap(np.array_equal, arrays))


def is_take(name: str, layer: Mapping[Any, Any]) -> bool:
    """Whether the first block is made as ``take`` and ``shuffle`` make theirs."""
    return call_of(_first_task(name, layer))[0] in (_shuffle._getitem, _shuffle.concatenate_arrays)


def is_vindex(name: str, layer: Mapping[Any, Any]) -> bool:
    return call_of(_first_task(name, layer))[0] is core._vindex_merge


def _first_task(name: str, layer: Mapping[Any, Any]) -> Any:
    return next((task for key, task in layer.items() if key[:1] == (name,)), None)


def source_and_axis(name: str, layer: Mapping[Any, Any]) -> tuple[str, int]:
    """Return what a ``take`` takes from, and along which axis, going by its first block alone."""
    block, taker = _parts_of(name, layer, _first_task(name, layer))[0][0]
    index = _held(name, layer, taker)[1]
    return block[0], next(axis for axis, entry in enumerate(index) if type(entry) is not slice)


def taking(name: str, layer: Mapping[Any, Any], chunks_of: Callable[[str], Chunks]) -> Taking:
    """Check that a layer takes a list of indices along one axis, and return them.

    Each block must join parts of the source's blocks that lie on the same line, and sort them.
    """
    layer = getattr(layer, "mapping", layer)  # A plain dict is quicker to look tasks up in.
    counts = block_grid(name, layer)
    source, axis = source_and_axis(name, layer)
    before = chunks_of(source)
    if counts[:axis] + counts[axis + 1 :] != tuple(map(len, before[:axis] + before[axis + 1 :])):
        raise unknown(name)

    recipes: dict[int, Any] = {}
    for at in product(*map(range, counts)):
        parts, sorting = _parts_of(name, layer, layer[name, *at])
        head, tail = (source, *at[:axis]), at[axis + 1 :]
        if any(key[: axis + 1] != head or key[axis + 2 :] != tail for key, _ in parts):
            raise unknown(name)
        recipe = [(key[axis + 1], taker) for key, taker in parts], sorting
        if recipes.setdefault(at[axis], recipe) != recipe or (sorting and sorting[1] != axis):
            raise unknown(name)

    starts, runs = [0, *accumulate(before[axis])], []
    for parts, sorting in recipes.values():
        pieces = []
        for number, taker in parts:
            index = list(_held(name, layer, taker)[1])
            inside = _checked(name, index.pop(axis), before[axis][number])
            if any(type(entry) is not slice or entry != _EVERYTHING for entry in index):
                raise unknown(name)
            pieces.append(starts[number] + inside)
        if sorting:
            runs.append(_shuffle.concatenate_arrays(pieces, _held(name, layer, sorting[0]), 0))
        else:
            runs.append(pieces[0])
    chunks = (*before[:axis], tuple(map(len, runs)), *before[axis + 1 :])
    return Taking(source, axis, np.concatenate(runs), chunks)


def _parts_of(
    name: str, layer: Mapping[Any, Any], task: Any
) -> tuple[list[tuple[Any, Any]], tuple[Any, int] | None]:
    """Return the key and the index's key for each part of a block, and how they are sorted."""
    function, arguments = call_of(task)
    calls, sorting = [(function, arguments)], None
    if function is _shuffle.concatenate_arrays:
        calls = [call_of(layer.get(reference(part))) for part in items_of(arguments[0])]
        sorting = reference(arguments[1]), arguments[2]
    if any(function is not _shuffle._getitem for function, _ in calls):
        raise unknown(name)
    return [(reference(block), reference(taker)) for _, (block, taker) in calls], sorting


def _held(name: str, layer: Mapping[Any, Any], key: object) -> Any:
    if not isinstance(node := layer.get(key), DataNode):
        raise unknown(name)
    return node.value


def _checked(name: str, indices: object, length: int) -> HostArray:
    if type(indices) is not np.ndarray or indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise unknown(name)
    if not indices.size or indices.min() < 0 or indices.max() >= length:
        raise unknown(name)
    return indices.astype(np.intp)


def pointing(name: str, layer: Mapping[Any, Any], chunks_of: Callable[[str], Chunks]) -> Pointing:
    """Check that a layer is pointwise indexing, and return the coordinates.

    Each block must merge the points that it takes from each of the source's blocks.
    """
    counts = block_grid(name, layer)
    _, block, index, _ = _points_of(name, layer, layer[name, *[0] * len(counts)])[0]
    source, before = block[0], chunks_of(block[0])
    pointed = [axis for axis, entry in enumerate(index) if type(entry) is not slice]
    others = [axis for axis in range(len(before)) if axis not in pointed]
    if len(index) != len(before) or counts[1:] != tuple(len(before[axis]) for axis in others):
        raise unknown(name)
    # NumPy puts the points where the first indexed axis was, unless a slice comes between two.
    place = pointed[0] if pointed[-1] - pointed[0] == len(pointed) - 1 else 0

    recipes: dict[int, list[_SomePoints]] = {}
    for at in product(*map(range, counts)):
        recipe = []
        for places, key, index, moved_axis in _points_of(name, layer, layer[name, *at]):
            is_on_line = key[0] == source and tuple(key[1 + a] for a in others) == at[1:]
            if (
                not is_on_line
                or moved_axis != place
                or any(index[a] != _EVERYTHING for a in others)
            ):
                raise unknown(name)
            recipe.append(
                _SomePoints(places, [key[1 + a] for a in pointed], [index[a] for a in pointed])
            )
        first = recipes.setdefault(at[0], recipe)
        if len(first) != len(recipe) or not all(map(_SomePoints.equals, first, recipe)):
            raise unknown(name)

    runs = [_coordinates(name, recipe, [before[a] for a in pointed]) for recipe in recipes.values()]
    chunks = (tuple(run.shape[1] for run in runs), *(before[axis] for axis in others))
    return Pointing(source, dict(zip(pointed, np.concatenate(runs, axis=1))), chunks)


def _points_of(name: str, layer: Mapping[Any, Any], task: Any) -> list[tuple[Any, Any, Any, int]]:
    """Return, for each part of a block, its places, its source's key, its index and their axis."""
    function, arguments = call_of(task)
    if function is not core._vindex_merge:
        raise unknown(name)
    parts = []
    for places, key in zip(arguments[0], leaves(arguments[1]), strict=True):
        function, inner = call_of(layer.get(key))
        if function is not core._vindex_slice_and_transpose:
            raise unknown(name)
        parts.append((places, reference(inner[0]), inner[1], inner[2]))
    return parts


def _coordinates(name: str, recipe: list[_SomePoints], chunks: list[tuple[int, ...]]) -> HostArray:
    """Return a row of one block's coordinates for each indexed axis."""
    places = np.concatenate([part.places for part in recipe])
    if not np.array_equal(np.sort(places), np.arange(places.size)):
        raise unknown(name)
    rows = np.empty((len(chunks), places.size), np.intp)
    for axis, sizes in enumerate(chunks):
        starts = [0, *accumulate(sizes)]
        parts = ((part.block[axis], part.indices[axis]) for part in recipe)
        rows[axis, places] = np.concatenate(
            [starts[number] + _checked(name, inside, sizes[number]) for number, inside in parts]
        )
    return rows
