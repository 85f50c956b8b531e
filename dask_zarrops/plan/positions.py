"""The positions that are selected along an axis: evenly spaced, or picked one by one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import TypeAlias

import numpy as np

from dask_zarrops.kernels.blocks import Block, HostArray

_LONG_RUN = 32
"""Runs of adjacent positions that are this long on average are copied as slices."""


@dataclass(frozen=True, eq=False, repr=False)
class Picks:
    """Positions in any order, and with repeats. Make them with ``positions_of``."""

    indices: HostArray

    def __len__(self) -> int:
        return len(self.indices)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picks) and self._token == other._token

    def __hash__(self) -> int:
        return hash(self._token)

    def __repr__(self) -> str:
        return f"Picks({self._token})"

    @cached_property
    def _token(self) -> str:
        return blake2b(self.indices.tobytes(), digest_size=16).hexdigest()


Positions: TypeAlias = range | Picks

Selection: TypeAlias = tuple[Positions, ...]
"""The positions along each axis. It selects every combination of them, as ``np.ix_`` does."""


def positions_of(indices: HostArray) -> Positions:
    """Return a range if the indices rise or fall by one at a time."""
    indices = np.asarray(indices, np.intp)
    if not indices.size:
        return range(0)
    first, last = int(indices[0]), int(indices[-1])
    step = 1 if last >= first else -1
    if abs(last - first) + 1 == indices.size and (np.diff(indices) == step).all():
        return range(first, last + step, step)
    return Picks(indices)


def indices_of(positions: Positions) -> HostArray:
    if isinstance(positions, Picks):
        return positions.indices
    return np.arange(positions.start, positions.stop, positions.step)


def chosen(positions: Positions, places: Positions) -> Positions:
    """Return ``positions[places]``, for at least one place."""
    if isinstance(positions, Picks):
        index = places.indices if isinstance(places, Picks) else as_slice(places)
        return positions_of(positions.indices[index])
    if isinstance(places, Picks):
        return positions_of(positions.start + positions.step * places.indices)
    first, last = positions[places[0]], positions[places[-1]]
    step = positions.step * places.step if len(places) > 1 else 1
    return range(first, last + (1 if step > 0 else -1), step)


def shifted(positions: Positions, offset: int) -> Positions:
    if isinstance(positions, Picks):
        return Picks(positions.indices + offset)
    return range(positions.start + offset, positions.stop + offset, positions.step)


def covering(positions: Positions) -> range:
    """Return the shortest rising range that has all the positions."""
    if isinstance(positions, Picks):
        return range(int(positions.indices.min()), int(positions.indices.max()) + 1)
    return positions if positions.step > 0 else positions[::-1]


def hull(positions: Positions) -> range:
    """Return all that lies from the least position to the greatest."""
    span = covering(positions)
    return range(span[0], span[-1] + 1)


def is_dense(positions: Positions) -> bool:
    return isinstance(positions, range) and (len(positions) == 1 or abs(positions.step) == 1)


def as_slice(span: range) -> slice:
    if not span:
        return slice(0)
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step)


def taken(values: Block, selection: Sequence[Positions]) -> Block:
    """Return the selected values: a view of them, unless some are picked."""
    spans = (slice(None) if isinstance(along, Picks) else as_slice(along) for along in selection)
    values = values[(*spans, ...)]
    for axis, positions in enumerate(selection):
        if isinstance(positions, Picks):
            values = _picked(values, axis, positions.indices)
    return values


def put(array: Block, selection: Sequence[Positions], values: Block) -> None:
    """Do the reverse of ``taken``."""
    if sum(isinstance(along, Picks) for along in selection) > 1:
        array[np.ix_(*map(indices_of, selection))] = values
    else:
        index = (
            along.indices if isinstance(along, Picks) else as_slice(along) for along in selection
        )
        array[(*index, ...)] = values


def _picked(values: Block, axis: int, indices: HostArray) -> Block:
    before = (slice(None),) * axis
    steps = np.diff(indices)
    if not steps.any() or not any(values.strides):
        # One month of a climatology, or an absent chunk, is repeated without taking memory.
        one = values[(*before, slice(indices[0], indices[0] + 1))]
        return np.broadcast_to(one, (*values.shape[:axis], indices.size, *values.shape[axis + 1 :]))
    ends = np.flatnonzero(steps != 1) + 1
    if indices.size >= _LONG_RUN * (ends.size + 1):
        runs = (slice(run[0], run[-1] + 1) for run in np.split(indices, ends))
        return np.concatenate([values[(*before, run)] for run in runs], axis)
    # Along a later axis, indexing would give the result another order in memory.
    if axis == 0 and _would_be_copied_whole(values):
        return values[indices]
    return values.take(indices, axis)


def _would_be_copied_whole(values: Block) -> bool:
    """Whether ``take``, which is otherwise quicker than indexing, would first copy all the values."""
    return not values.flags.c_contiguous
