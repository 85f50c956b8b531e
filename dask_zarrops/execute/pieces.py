"""Cutting a selection of a source into the regions that are read, and joining their values."""

from collections.abc import Callable, Sequence
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.plan.grids import cell_numbers, grid_for
from dask_zarrops.plan.positions import (
    Picks,
    Positions,
    Selection,
    as_slice,
    chosen,
    covering,
    indices_of,
    positions_of,
)
from dask_zarrops.plan.sources import Computed, Node
from dask_zarrops.planner.windows import WINDOW_BYTES
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray


class Piece(NamedTuple):
    """The part of a selection that one region of its source has."""

    places: Selection
    """Where its values go among all the selected ones."""
    positions: Selection
    """Where they are in the source."""


def pieces_of(source: StoredArray | Computed | Node, selection: Selection) -> list[Piece]:
    """Return pieces that reach no chunk or block in which nothing is selected.

    A piece of a stored array may have many chunks. Any other lies within one block of its source.
    """
    if isinstance(source, StoredArray):
        along = [_in_chunks(source, selection, axis) for axis in range(len(selection))]
    else:
        along = list(map(_in_blocks, selection, source.partition.edges))
    return [
        Piece(tuple([places for places, _ in parts]), tuple([positions for _, positions in parts]))
        for parts in product(*along)
    ]


def joined(
    shape: Shape, dtype: DType, parts: Sequence[tuple[Selection, Callable[[], HostArray]]]
) -> HostArray:
    """Return an array from the places of its parts, asking for each part's values in turn."""
    out = np.empty(shape, dtype)
    for places, values in parts:
        if sum(isinstance(own, Picks) for own in places) > 1:
            out[np.ix_(*map(indices_of, places))] = values()
        else:
            index = (own.indices if isinstance(own, Picks) else as_slice(own) for own in places)
            out[tuple(index)] = values()
    return out


def _in_chunks(
    array: StoredArray, selection: Selection, axis: int
) -> list[tuple[Positions, Positions]]:
    """Picks from neighbouring chunks are read together, as far as those fit a window."""
    positions, chunk_shape = selection[axis], array.layout.chunk_shape
    if not isinstance(positions, Picks):
        return [(range(len(positions)), positions)]
    counts = grid.cell_counts(tuple(map(covering, selection)), chunk_shape)
    most = max(1, WINDOW_BYTES // (array.layout.chunk_bytes * prod(counts) // counts[axis]))
    numbers = positions.indices // chunk_shape[axis]
    if counts[axis] == 1:
        return [(range(len(positions)), positions)]
    met, which = np.unique(numbers, return_inverse=True)
    starts_a_piece = (np.diff(met, prepend=-2) > 1) | ((met - met[0]) % most == 0)
    return _by_number(positions, starts_a_piece.cumsum()[which])


def _in_blocks(positions: Positions, edges: HostArray) -> list[tuple[Positions, Positions]]:
    if edges.size == 2 or len(positions) == 1:
        return [(range(len(positions)), positions)]
    if isinstance(positions, Picks):
        return _by_number(positions, cell_numbers(positions.indices, edges))
    around = covering(positions)
    first, last = cell_numbers(np.array([around[0], around[-1]]), edges).tolist()
    if first == last:
        return [(range(len(positions)), positions)]
    cuts = grid_for(positions, edges[first : last + 2]).edges.tolist()
    return [(span, chosen(positions, span)) for ends in pairwise(cuts) for span in [range(*ends)]]


def _by_number(picks: Picks, numbers: HostArray) -> list[tuple[Positions, Positions]]:
    if numbers.min() == numbers.max():
        return [(range(len(picks)), picks)]
    order = np.argsort(numbers, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
    return [(positions_of(places), positions_of(picks.indices[places])) for places in groups]
