"""The steps of the search for quantiles of groups, which may be of any number and size.

The first pass counts each group and finds its extremes. Each later one looks up every value's span.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import DType, HostArray, Receiver
from dask_zarrops.kernels.keys import KeySpans, to_keys
from dask_zarrops.reducers.base import (
    VALUES,
    Partial,
    Progress,
    Reducer,
    Reducers,
    Result,
    Statistic,
)
from dask_zarrops.reducers.bins import countable
from dask_zarrops.reducers.extremes import Greatest, Least
from dask_zarrops.reducers.groups.grouping import Labelling
from dask_zarrops.reducers.groups.labelled import ByLabel, unwrapped
from dask_zarrops.reducers.groups.slots import places_in
from dask_zarrops.reducers.quantiles.choosing import with_nans
from dask_zarrops.reducers.quantiles.methods import Quantiles
from dask_zarrops.reducers.quantiles.narrowing import (
    MIN_BITS,
    Advance,
    Counted,
    KeySpanList,
    advanced,
    bits_for,
    bucket_bounds,
)
from dask_zarrops.reducers.sums import Counter

_BYTES_FOR_A_RANK = 8 << MIN_BITS


class _Candidates(NamedTuple):
    """Keys, or buckets, each with its span and how many it stands for."""

    spans: HostArray
    keys: HostArray
    counts: HostArray


@dataclass(frozen=True, eq=False)
class _Pass:
    labels: HostArray
    cells: int
    """Of all the groups."""
    spans: KeySpanList

    @property
    def reducers(self) -> Reducers:
        assert isinstance(self, Reducer)
        return (self,)

    @cached_property
    def _lookup(self) -> KeySpans:
        firsts = self.spans.cells.searchsorted(np.arange(self.cells + 1))
        return KeySpans(firsts, self.spans.lows, self.spans.highs)

    def _grouped(self, batch: Batch) -> Batch | None:
        batch = replace(batch, columns=(batch.values.view(countable(batch.values.dtype)),))
        return batch.kernels.grouped(batch, self._slots_of)

    def _slots_of(self, labels: HostArray, backend: Backend) -> HostArray:
        return places_in(self.labels, labels)


@dataclass(frozen=True, eq=False)
class _CountBuckets(_Pass, Reducer[HostArray, _Candidates]):
    bits: int

    @cached_property
    def shifts(self) -> HostArray:
        widths = self.spans.highs - self.spans.lows
        lengths = (np.uint64(1) << np.arange(64, dtype=np.uint64)).searchsorted(widths, "right")
        return np.maximum(lengths - self.bits, 0).astype(widths.dtype)

    def start(self, cells: int) -> HostArray:
        return np.zeros(self.spans.sizes.size << self.bits, np.int64)

    def update(self, state: HostArray, batch: Batch) -> None:
        if grouped := self._grouped(batch):
            spans = self._lookup._replace(shifts=self.shifts)
            grouped.kernels.count_in_spans(grouped, spans, state.reshape(-1, 1 << self.bits))

    def compact(self, state: HostArray) -> _Candidates:
        spans, buckets = np.divmod(used := np.flatnonzero(state), 1 << self.bits)
        return _Candidates(spans, buckets.astype(self.spans.lows.dtype), state[used])

    def combine(self, states: Sequence[_Candidates]) -> _Candidates:
        whole = self.start(0)
        for spans, buckets, counts in states:
            whole[(spans << self.bits) + buckets.astype(np.intp)] += counts
        return self.compact(whole)

    def nbytes(self, cells: int) -> int:
        return 8 * self.spans.sizes.size << self.bits

    def counted(self, last_pass: Partial) -> Counted:
        spans, buckets, counts = last_pass.of(_CountBuckets)
        return Counted(spans, *bucket_bounds(self.spans, spans, buckets, self.shifts), counts)


@dataclass(frozen=True, eq=False)
class _Collect(_Pass, Reducer[list[_Candidates], _Candidates]):
    def start(self, cells: int) -> list[_Candidates]:
        return [_Candidates(np.empty(0, np.intp), self.spans.lows[:0], np.empty(0, np.int64))]

    def update(self, state: list[_Candidates], batch: Batch) -> None:
        def add(spans: HostArray, keys: HostArray, weights: HostArray | None) -> None:
            counts = np.ones(keys.size, np.int64) if weights is None else weights
            state.append(_Candidates(spans, keys, counts))

        if grouped := self._grouped(batch):
            # One more than can be, so that data which has changed is noticed.
            room = int(self.spans.sizes.sum()) + 1
            grouped.kernels.collect_in_spans(grouped, self._lookup, room, Receiver(id(state), add))

    def compact(self, state: list[_Candidates]) -> _Candidates:
        return self.combine(state)

    def combine(self, states: Sequence[_Candidates]) -> _Candidates:
        return _Candidates(*map(np.concatenate, zip(*states)))

    def nbytes(self, cells: int) -> int:
        return 24 * int(self.spans.sizes.sum())

    def counted(self, last_pass: Partial) -> Counted:
        spans, keys, counts = _sorted(last_pass.of(_Collect))
        return Counted(spans, keys, keys, counts)


@dataclass(frozen=True, eq=False)
class SearchedGroups(Statistic):
    dtype: DType
    quantiles: Quantiles
    labelling: Labelling
    skipna: bool
    elements: float
    """In the whole array; infinite if that is not known."""
    cells: int
    counters: int
    """The most buckets or collected keys of a pass, unless the spans are more."""

    label = "quantile"
    finds_labels = True

    @property
    def passes(self) -> int:
        if self.elements <= self.counters:
            return 2
        known = self.labelling.known
        groups = self.labelling.max_labels if known is None else known.size
        bits_a_pass = bits_for(2 * self.quantiles.q.size * groups * self.cells, self.counters)
        return 1 + ceil(8 * self.dtype.itemsize / bits_a_pass)

    def nbytes(self, cells: int) -> int:
        ranks = 2 * self.quantiles.q.size * self.labelling.expected * cells
        return 8 * int(min(self.counters, self.elements)) + _BYTES_FOR_A_RANK * ranks

    def first(self) -> Reducers:
        return (self._basics,)

    def following(self, progress: Progress) -> Reducers:
        return self._advanced(progress)[1].reducers

    def result(self, progress: Progress) -> Result:
        labels, (_, values) = self._advanced(progress)
        return Result({VALUES: values.reshape(len(values), *self.quantiles.q.shape)}, labels=labels)

    @property
    def _basics(self) -> ByLabel:
        dtype, skipna = self.dtype, self.skipna
        return ByLabel(
            (Counter(skipna=True), Least(dtype, skipna), Greatest(dtype, skipna)), self.labelling
        )

    def _advanced(self, progress: Progress) -> tuple[HostArray, Advance]:
        """Return the labels, and the next pass's reducers or the quantiles."""
        labels, first = unwrapped(self._basics, progress)
        counts, least = first.of(Counter), first.of(Least)
        has_answer = (counts > 0) & (least == least)
        cells = np.flatnonzero(has_answer)
        ends = _outer_keys(least[cells], first.of(Greatest)[cells])
        spans = KeySpanList(cells, *ends, counts[cells])
        step_for = partial(self._step, labels, first.cells)
        advance = advanced(self.quantiles, self.dtype, counts, spans, progress.passes[1:], step_for)
        if advance.reducers:
            return labels, advance
        return labels, Advance((), with_nans(advance.quantiles, has_answer))

    def _step(self, labels: HostArray, cells: int, spans: KeySpanList) -> _CountBuckets | _Collect:
        if spans.sizes.sum() <= self.counters:
            return _Collect(labels, cells, spans)
        bits = min(bits_for(spans.sizes.size, self.counters), 8 * self.dtype.itemsize)
        self.labelling.check(labels.size, (8 * spans.sizes.size << bits) // labels.size)
        return _CountBuckets(labels, cells, spans, bits)


def _outer_keys(least: HostArray, greatest: HostArray) -> tuple[HostArray, HostArray]:
    """Return the keys of some extremes. A zero may stand for both zeros, whose keys differ."""
    if least.dtype.kind == "f":
        least, greatest = np.where(least == 0, -0.0, least), np.where(greatest == 0, 0.0, greatest)
    dtype = countable(least.dtype)
    return to_keys(least.view(dtype)), to_keys(greatest.view(dtype))


def _sorted(candidates: _Candidates) -> _Candidates:
    """Sort by span and key: as one array if they fit a word, which is many times faster."""
    if candidates.keys.itemsize > 4 or (candidates.counts != 1).any():
        order = np.lexsort((candidates.keys, candidates.spans))
        return _Candidates(*(array[order] for array in candidates))
    both = np.sort(candidates.spans.astype(np.int64) << 32 | candidates.keys)
    return _Candidates(both >> 32, both.astype(candidates.keys.dtype), candidates.counts)
