"""Any statistic with a fixed size for each cell, by labels that are found on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.generic.labels import distinct_labels
from dask_zarrops.reducers.base import (
    DenseReducer,
    Extents,
    Partial,
    Progress,
    Reducer,
    Reducers,
    Result,
    Statistic,
)
from dask_zarrops.reducers.groups.grouping import Grouping, Labelling
from dask_zarrops.reducers.groups.slots import LabelSlots


class Groups(NamedTuple):
    """The states of some reducers, each with all the cells of one label after another."""

    labels: HostArray
    cells: int
    states: tuple[Any, ...]


@dataclass
class _Growing:
    slots: LabelSlots
    cells: int
    capacity: int
    states: list[Any]


@dataclass(frozen=True, eq=False)
class ByLabel(Reducer[_Growing, Groups]):
    """Runs other reducers for each label. It holds state only for the labels that it meets."""

    inner: Reducers
    labelling: Labelling

    def start(self, cells: int) -> _Growing:
        slots = LabelSlots(self.labelling.dtype, self.labelling.is_wanted)
        return _Growing(slots, cells, 0, [reducer.start(0) for reducer in self.inner])

    def update(self, state: _Growing, batch: Batch) -> None:
        grouped = batch.kernels.grouped(batch, state.slots, self.needs_places)
        if (count := state.slots.labels.size) > state.capacity:
            self._check(count, state.cells)
            batch.backend.settle()  # Kernels may be adding to the arrays that are to be replaced.
            state.capacity = max(count, state.capacity * 3 // 2)
            for number, (reducer, old) in enumerate(zip(self.inner, state.states)):
                state.states[number] = new = reducer.start(state.capacity * state.cells)
                _each(lambda larger, array: np.copyto(larger[: len(array)], array), new, old)
        if grouped:
            for reducer, inner_state in zip(self.inner, state.states):
                reducer.update(inner_state, grouped)

    def compact(self, state: _Growing) -> Groups:
        self._check(state.slots.labels.size, state.cells)
        states = (
            _taken(inner_state, state.slots.slots, state.cells) for inner_state in state.states
        )
        return Groups(state.slots.labels, state.cells, tuple(states))

    def combine(self, states: Sequence[Groups]) -> Groups:
        return self.over(
            distinct_labels(np.concatenate([groups.labels for groups in states])), states
        )

    def over(self, labels: HostArray, parts: Sequence[Groups]) -> Groups:
        """The parts together, for these labels, which include all of theirs."""
        cells = parts[0].cells
        if len(parts) == 1 and labels.size == parts[0].labels.size:
            return parts[0]
        self._check(labels.size, cells)
        states = tuple(reducer.start(labels.size * cells) for reducer in self.inner)
        for part in parts:
            slots = np.searchsorted(labels, part.labels)
            for reducer, whole, inner_state in zip(self.inner, states, part.states):
                _put(
                    whole, slots, cells, reducer.combine([_taken(whole, slots, cells), inner_state])
                )
        return Groups(labels, cells, states)

    def nbytes(self, cells: int) -> int:
        return self.labelling.expected * self._bytes_each(cells)

    @property
    def takes_weights(self) -> bool:  # type: ignore[override]
        return all(reducer.takes_weights for reducer in self.inner)

    @property
    def depends_on_order(self) -> bool:
        return any(reducer.depends_on_order for reducer in self.inner)

    @property
    def needs_places(self) -> bool:  # type: ignore[override]
        return any(reducer.needs_places for reducer in self.inner)

    def _bytes_each(self, cells: int) -> int:
        return self.labelling.dtype.itemsize + sum(reducer.nbytes(cells) for reducer in self.inner)

    def _check(self, count: int, cells: int) -> None:
        self.labelling.check(count, self._bytes_each(cells))


def _each(function: Callable[..., Any], *states: Any) -> Any:
    """Apply a function to each array of some dense states, which may be named tuples."""
    if isinstance(states[0], tuple):
        return type(states[0])(*(_each(function, *fields) for fields in zip(*states)))
    return None if states[0] is None else function(*states)


def _by_slot(array: HostArray, cells: int) -> HostArray:
    return array.reshape(len(array) // max(1, cells), cells, *array.shape[1:])


def _taken(state: Any, slots: HostArray, cells: int) -> Any:
    return _each(
        lambda a: _by_slot(a, cells)[slots].reshape(-1, *a.shape[1:]) if cells else a, state
    )


def _put(state: Any, slots: HostArray, cells: int, new_state: Any) -> None:
    def put(array: HostArray, rows: HostArray) -> None:
        _by_slot(array, cells)[slots if cells else ...] = _by_slot(rows, cells)

    _each(put, state, new_state)


def unwrapped(reducer: ByLabel, progress: Progress) -> tuple[HostArray, Progress]:
    """The result's labels, and the progress as if each cell of each group were a plain cell."""
    groups, known = progress.of(ByLabel), reducer.labelling.known
    groups = groups if known is None else reducer.over(known, [groups])
    as_plain = Partial(0, dict(zip(map(type, reducer.inner), groups.states)))
    return groups.labels, replace(
        progress, cells=groups.labels.size * progress.cells, passes=(as_plain,)
    )


@dataclass(frozen=True, eq=False)
class Labelled(Statistic):
    """Another statistic, for each label.

    That statistic's last pass must have dense reducers. A pass before it may find the range.
    """

    inner: Statistic
    labelling: Labelling

    @property
    def label(self) -> str:
        return self.inner.label

    @property
    def passes(self) -> int:
        return self.inner.passes

    @property
    def needs_extents(self) -> bool:
        return self.inner.needs_extents

    def nbytes(self, cells: int) -> int:
        return self.labelling.expected * (self.labelling.dtype.itemsize + self.inner.nbytes(cells))

    def first(self) -> Reducers:
        return self._wrapped(self.inner.first())

    def extents_in(self, first: Partial) -> Extents:
        return self.inner.extents_in(first)

    def following(self, progress: Progress) -> Reducers:
        return self._wrapped(self.inner.following(progress))

    def result(self, progress: Progress) -> Result:
        last = self.inner.first() if self.passes == 1 else self.inner.following(progress)
        labels, inner = unwrapped(ByLabel(last, self.labelling), progress)
        return self.inner.result(inner)._replace(labels=labels)

    def _wrapped(self, reducers: Reducers) -> Reducers:
        is_dense = all(isinstance(reducer, DenseReducer) for reducer in reducers)
        return (ByLabel(reducers, self.labelling),) if is_dense else reducers


@dataclass(frozen=True)
class OnlyLabels(Statistic):
    label = "labels"

    def first(self) -> Reducers:
        return ()

    def result(self, progress: Progress) -> Result:
        return Result({})


def by_group(statistic: Statistic, grouping: Grouping) -> Statistic:
    """Return the statistic that gives a result for each of a grouping's cells."""
    labelling = grouping.labelling
    if labelling is None or labelling.is_numbered or statistic.finds_labels:
        return statistic
    return Labelled(statistic, labelling)
