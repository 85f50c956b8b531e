"""Cutting a selection of a source into the regions that are read, and joining their values."""

from collections.abc import Callable, Sequence
from itertools import product, starmap
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.plan.grids import Partition, cell_numbers, grid_for, spans_in
from dask_zarrops.plan.positions import (
    Picks,
    Positions,
    Selection,
    chosen,
    covering,
    hull,
    indices_of,
    is_dense,
    positions_of,
    put,
)
from dask_zarrops.plan.sources import Computed, Node
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray


class Piece(NamedTuple):
    """The part of a selection that one region of its source has."""

    places: Selection
    """Where its values go among all the selected ones."""
    positions: Selection
    """Where they are in the source."""


def pieces_of(
    source: StoredArray | Computed | Node, selection: Selection, small_bytes: int
) -> list[Piece]:
    """Return pieces that reach no chunk or block in which nothing is selected.

    A piece of a stored array may have many chunks, of up to ``small_bytes`` if positions are skipped.
    Any other lies within one block of its source.
    """
    if isinstance(source, StoredArray):
        if all(map(is_dense, selection)):
            return [Piece(grid.whole(tuple(map(len, selection))), selection)]
        # All that lies between the positions is read too, so it comes a window at a time.
        chunk = source.layout.chunk_shape
        counts = grid.cell_counts(tuple(map(hull, selection)), chunk)
        room = small_bytes // source.layout.chunk_bytes
        along: list[list[tuple[Positions, Positions]]] = []
        for positions, length, count in reversed(list(zip(selection, chunk, counts))):
            most = max(1, min(room, count))
            along.insert(0, _in_chunks(positions, length, most))
            room //= most
        return _combined(along)
    if isinstance(source, Node):
        edges = starmap(source.edges_for, enumerate(selection))
        return _combined(list(map(_between_edges, selection, edges)))
    return pieces_in(source.partition, selection)


def pieces_in(partition: Partition, selection: Selection) -> list[Piece]:
    """Return a piece for each box that has some of a selection."""
    return _combined(list(map(_between_edges, selection, partition.edges)))


def _combined(along: list[list[tuple[Positions, Positions]]]) -> list[Piece]:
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
        put(out, places, values())
    return out


def _in_chunks(positions: Positions, length: int, most: int) -> list[tuple[Positions, Positions]]:
    """Cut positions into runs of up to ``most`` neighbouring chunks, each with its places."""
    around = hull(positions)
    first, last = around[0] // length, around[-1] // length
    has_gaps = isinstance(positions, Picks) or abs(positions.step) > length
    if first == last or not has_gaps:
        return _between_edges(positions, np.arange(first, last + most + 1, most) * length)
    met, which = np.unique(indices_of(positions) // length, return_inverse=True)
    starts_a_piece = (np.diff(met, prepend=-2) > 1) | ((met - first) % most == 0)
    return _by_number(Picks(indices_of(positions)), starts_a_piece.cumsum()[which])


def _between_edges(positions: Positions, edges: HostArray) -> list[tuple[Positions, Positions]]:
    if edges.size == 2 or len(positions) == 1:
        return [(range(len(positions)), positions)]
    if isinstance(positions, Picks):
        return _by_number(positions, cell_numbers(positions.indices, edges))
    around = covering(positions)
    first, last = cell_numbers(np.array([around[0], around[-1]]), edges).tolist()
    if first == last:
        return [(range(len(positions)), positions)]
    spans = spans_in(grid_for(positions, edges[first : last + 2]))
    rising = spans if positions.step > 0 else spans[::-1]  # The order that states are carried in.
    return [(span, chosen(positions, span)) for span in rising]


def _by_number(picks: Picks, numbers: HostArray) -> list[tuple[Positions, Positions]]:
    if numbers.min() == numbers.max():
        return [(range(len(picks)), picks)]
    order = np.argsort(numbers, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
    return [(positions_of(places), positions_of(picks.indices[places])) for places in groups]
