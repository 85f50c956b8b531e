"""The running state of one scan task."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import (
    Block,
    DType,
    HostArray,
    differs_from,
    is_narrow,
    kernels_for,
)
from dask_zarrops.kernels.counter import ValueCounter
from dask_zarrops.kernels.placement import Placement
from dask_zarrops.metrics import Meter
from dask_zarrops.reducers.base import Reducer
from dask_zarrops.scan.plan import Outcome, Outcomes, Query, Reducers, reducer_of

_MAX_TABLES = 64
"""Groups counted at once. A table of 16-bit values takes 1.5 MiB."""


class Tally:
    """Feeds blocks to the reducers of every query.

    8- and 16-bit values are only counted as they arrive. Steps and reducers then run once, on the
    table of values, however many queries there are. Absent chunks take the same route.
    """

    def __init__(
        self, queries: Sequence[Query], reducers: Sequence[Reducers], device: str, meter: Meter
    ) -> None:
        self._queries, self._reducers, self._meter = queries, reducers, meter
        self._placement = Placement(device)
        self._states: list[dict[int, Any]] = [{} for _ in queries]
        self._seen: list[dict[int, int]] = [defaultdict(int) for _ in queries]
        self._counters: dict[int, ValueCounter] = {}
        self._absent: dict[int, int] = defaultdict(int)
        self._alike: list[list[int]] = []
        self._part = 0
        self._fill: HostArray = np.empty(0)

    def begin(self, part: int = 0, fill: HostArray | None = None) -> None:
        """Start on the values of a part of the view."""
        self._flush()
        self._part, self._fill = part, self._fill if fill is None else fill
        alike = defaultdict(list)
        for number, query in enumerate(self._queries):
            if self._reducers[number] is not None:
                alike[query.steps[part].token, repr(query.ignore)].append(number)
        self._alike = list(alike.values())

    def add(self, group: int, values: Block) -> None:
        """Take in flat values, which the caller may overwrite afterwards."""
        started = perf_counter()
        if is_narrow(values.dtype):
            self._placement.send(values, self._counter(group, values.dtype).add)
        else:
            for numbers in self._wanting(group):
                stepped, _ = self._queries[numbers[0]].steps[self._part].apply(values)
                self._count_seen(numbers, group, stepped.size)
                self._placement.send(stepped, partial(self._reduce, numbers, group))
        self._meter["kernel"] += perf_counter() - started

    def add_rows(self, group: int, columns: list[Block], samples: int) -> None:
        """Take in several flat blocks side by side, for a single query without steps."""
        started = perf_counter()
        columns = self._placement.together(columns)
        self._count_seen([0], group, columns[0].size)
        if (ignore := self._queries[0].ignore) is not None:
            keep = differs_from(columns[0], ignore)
            for column in columns[1:samples]:
                keep &= differs_from(column, ignore)
            columns = [kernels_for(column).compress(column, keep) for column in columns]
        if columns[0].size:
            for number, reducer, state in self._started([0], group):
                self._states[number][group] = reducer.update(state, columns)
        self._meter["kernel"] += perf_counter() - started

    def add_absent(self, group: int, count: int) -> None:
        self._absent[group] += count

    def add_masked(self, group: int, count: int) -> None:
        self._count_seen(range(len(self._queries)), group, count)

    def outcomes(self) -> list[Outcomes]:
        started = perf_counter()
        self._flush()
        found: list[Outcomes] = [{} for _ in self._queries]
        for number, seen in enumerate(self._seen):
            for group, count in seen.items():
                for _, reducer, state in self._started([number], group):
                    found[number][group] = Outcome(count, reducer.seal(state))
                self._states[number].pop(group, None)
        self._meter["kernel"] += perf_counter() - started
        return found

    def _counter(self, group: int, dtype: DType) -> ValueCounter:
        if group not in self._counters:
            if len(self._counters) >= _MAX_TABLES:
                self._flush_counters()
            self._counters[group] = ValueCounter(dtype)
        return self._counters[group]

    def _wanting(self, group: int) -> Iterator[list[int]]:
        """Queries with the same steps, where any of them has a reducer for this group."""
        for numbers in self._alike:
            if any(reducer_of(self._reducers[number], group) for number in numbers):
                yield numbers

    def _started(self, numbers: list[int], group: int) -> Iterator[tuple[int, Reducer, Any]]:
        for number in numbers:
            if reducer := reducer_of(self._reducers[number], group):
                states = self._states[number]
                yield number, reducer, states[group] if group in states else reducer.start()

    def _count_seen(self, numbers: Sequence[int], group: int, count: int) -> None:
        for number in numbers:
            self._seen[number][group] += count

    def _reduce(self, numbers: list[int], group: int, values: Block) -> None:
        if is_narrow(values.dtype):
            counter = ValueCounter(values.dtype)
            counter.add(values)
            return self._reduce_repeated(numbers, group, *counter.counted())
        if values.dtype.itemsize > 8:  # No kernel takes a long double.
            return self._reduce_repeated(numbers, group, *np.unique(values, return_counts=True))
        if (ignore := self._queries[numbers[0]].ignore) is not None:
            values = kernels_for(values).compress(values, differs_from(values, ignore))
        if values.size:
            for number, reducer, state in self._started(numbers, group):
                self._states[number][group] = reducer.update(state, values)

    def _reduce_repeated(
        self, numbers: list[int], group: int, values: HostArray, repeats: HostArray
    ) -> None:
        if (ignore := self._queries[numbers[0]].ignore) is not None:
            keep = differs_from(values, ignore)
            values, repeats = values[keep], repeats[keep]
        for number, reducer, state in self._started(numbers, group):
            self._states[number][group] = reducer.update_repeated(state, values, repeats)

    def _add_repeated(self, group: int, values: HostArray, repeats: HostArray) -> None:
        for numbers in self._wanting(group):
            stepped, kept = self._queries[numbers[0]].steps[self._part].apply(values, repeats)
            assert kept is not None
            self._count_seen(numbers, group, int(kept.sum()))
            self._reduce_repeated(numbers, group, stepped, kept)

    def _flush_counters(self) -> None:
        self._placement.drain()
        while self._counters:
            group, counter = self._counters.popitem()
            self._add_repeated(group, *counter.counted())

    def _flush(self) -> None:
        self._flush_counters()
        for group, count in self._absent.items():
            self._add_repeated(group, self._fill, np.array([count], np.int64))
        self._absent.clear()


def rows_by_group(
    block: Block, corner: Sequence[int], kept: tuple[int, ...], kept_shape: tuple[int, ...]
) -> Iterator[tuple[int, Block]]:
    """Each group in a block whose kept axes start at ``corner``, and a view of its values."""
    if not kept:
        yield 0, block
        return
    block = block.transpose(kept + tuple(axis for axis in range(block.ndim) if axis not in kept))
    for at in np.ndindex(*block.shape[: len(kept)]):
        group = 0
        for position, start, length in zip(at, corner, kept_shape):
            group = group * length + start + position
        yield group, block[(*at, ...)]
