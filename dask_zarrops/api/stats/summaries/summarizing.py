"""The passes of a summary."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_zarrops.api.stats.summaries.otsu import otsu_thresholds
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.batches import Batch, Targets
from dask_zarrops.kernels.blocks import HostArray, accumulator_for
from dask_zarrops.reducers.base import (
    Extents,
    Partial,
    Progress,
    Reducers,
    Result,
    Statistic,
    data_changed,
)
from dask_zarrops.reducers.binning import Dimension
from dask_zarrops.reducers.bins import Bins, bins_for, countable
from dask_zarrops.reducers.distinct import Distinct
from dask_zarrops.reducers.extremes import Greatest, Least, Ranges, extent_of
from dask_zarrops.reducers.histogram import Histogram
from dask_zarrops.reducers.moments import Spread
from dask_zarrops.reducers.quantiles.choosing import quantiles_of, sorted_rows
from dask_zarrops.reducers.quantiles.samples import Samples, SortedRows
from dask_zarrops.reducers.quantiles.search import Search
from dask_zarrops.reducers.sums import Adder, Counter

MAX_OTSU_LEVELS = 1 << 20
"""Wide integers that span more than this get their threshold from the histogram, as floats do."""


MAX_DRAWN_BINS = 256
_MAX_EXACT = 1 << 51
"""Up to here float64 holds every half."""


@dataclass(frozen=True, eq=False)
class DrawnHistogram(Histogram):
    """A histogram for plots, whose bins each hold as many integers. Others would draw as a comb."""


class CellSummaries(NamedTuple):
    """The figures of a summary, each as an array with the cells first."""

    size: HostArray
    missing: HostArray
    least: HostArray
    greatest: HostArray
    mean: HostArray
    std: HostArray
    quantiles: HostArray
    slots: HostArray
    """The histogram, between the counts below and above it."""
    drawn: HostArray
    """The counts of a DrawnHistogram, if there is one."""
    exact_otsu: HostArray
    binned_otsu: HostArray
    is_otsu_exact: HostArray


@dataclass(frozen=True, eq=False)
class Summarizing(Statistic):
    """The statistic behind ``summarize``.

    With a holder, everything follows from each cell's sorted values. Otherwise:

    pass 1: the basics, the search, and the histogram if its range is known;
    pass 2: the search, the histogram otherwise, and the table for Otsu's threshold;
    later:  the search.
    """

    search: Search
    holder: Samples | Distinct | None
    dimension: Dimension
    exact_otsu: bool
    is_drawn: bool = False
    """Whether to count a DrawnHistogram too."""
    finds_range_first: bool = False
    """For when the holders of all the tiles are too large to wait together for the range."""

    label = "summary"

    @property
    def passes(self) -> int:
        if self.holder:
            return 2 if self.finds_range_first else 1
        return max(self.search.passes, 2 if self.exact_otsu or self.needs_extents else 1)

    @property
    def needs_extents(self) -> bool:
        return not self.dimension.is_known

    def nbytes(self, cells: int) -> int:
        order = self.holder.nbytes(cells) if self.holder else self.search.state_bytes * cells
        if isinstance(self.holder, Samples):
            order *= 2  # Those of several tasks are joined.
        return order + self.result_bytes(cells)

    def result_bytes(self, cells: int) -> int:
        bins = self.dimension.size * (2 if self.is_drawn else 1)
        return 8 * (bins + self.search.quantiles.q.size + 12) * cells

    def first(self) -> Reducers:
        ranges = (Ranges((self.dimension.dtype,), finite=True),) if self.needs_extents else ()
        if self.finds_range_first:
            return ranges
        if self.holder:
            return (self.holder, *ranges) if isinstance(self.holder, Samples) else (self.holder,)
        histogram = () if self.needs_extents else self._histograms(())
        search = (self.search.first(),) if self.search.quantiles.q.size else ()
        return *search, *histogram, *ranges, *self._basics, Counter()

    def extents_in(self, first: Partial) -> Extents:
        if first.has(Ranges):
            return first.of(Ranges)
        return (extent_of(first.of(Distinct).values, finite=True),)

    def following(self, progress: Progress) -> Reducers:
        if self.holder:
            return (self.holder,)
        reducers = self.search.advanced(progress, _sizes(progress) > 0).reducers
        if len(progress.passes) == 1 and self.needs_extents:
            reducers += self._histograms(progress.extents)
        if len(progress.passes) == 1 and (few_levels := self._has_few_levels(progress)).any():
            reducers += (Distinct(self.dimension.dtype, wanted=few_levels),)
        return reducers

    def result(self, progress: Progress) -> Result:
        bins, histograms = self._bins(progress.extents), self._histograms(progress.extents)
        seen = progress.passes[0].seen // max(1, progress.cells)
        if self.holder:
            groups = [
                self._of_rows(rows, histograms, seen, progress.backend)
                for rows in sorted_rows(self.holder, progress)
            ]
            cells = CellSummaries(*map(np.concatenate, zip(*groups)))
        else:
            cells = self._of_search(progress, bins, seen)
        is_finite = np.isfinite(cells.least) & np.isfinite(cells.greatest)
        strayed = self.needs_extents and cells.slots[is_finite][:, [0, -1]].any()
        adds_up = (cells.slots[:, 0] >= 0).all() and (cells.slots.sum(axis=1) == cells.size).all()
        if strayed or not adds_up:
            raise data_changed()
        return Result(cells._asdict(), tuple(histogram.bins[0].edges for histogram in histograms))

    @property
    def _basics(self) -> Reducers:
        dtype = self.dimension.dtype
        adder = Adder(accumulator_for(dtype, np.dtype(float)), skipna=True)
        return adder, Spread(skipna=True), Least(dtype, skipna=True), Greatest(dtype, skipna=True)

    def _histograms(self, extents: Extents) -> tuple[Histogram, ...]:
        bins = self._bins(extents)
        low, high = np.ceil(bins.edges[0]), np.floor(bins.edges[-1])
        if not (self.is_drawn and -_MAX_EXACT < low <= high < _MAX_EXACT):
            return (Histogram((bins,)),)
        width = np.ceil((high + 1 - low) / MAX_DRAWN_BINS)
        edges = np.append(np.arange(low, high + 1, width), high + 1) - 0.5
        if self.needs_extents:
            edges[-1] = edges[-2] + width
        return Histogram((bins,)), DrawnHistogram((Bins(edges, bins.dtype),))

    def _bins(self, extents: Extents) -> Bins:
        bins, limits, dtype = self.dimension.bins, self.dimension.limits, self.dimension.dtype
        if self.dimension.is_known:
            return bins_for(bins, limits, dtype)
        ends = extents[0].ends
        low, high = ends.astype(countable(dtype)) if ends.size else (0, 1)
        with suppress(ValueError), np.errstate(all="ignore"):
            return bins_for(bins, (low, high), dtype)
        # NumPy has no edges for a range too narrow or too wide for its dtype, but a summary should.
        low, high = np.nextafter(
            [float(low), float(high)], [-np.finfo(float).max, np.finfo(float).max]
        )
        share = np.linspace(0, 1, self.dimension.size + 1)
        return Bins(
            np.maximum.accumulate(np.clip(low * (1 - share) + high * share, low, high)), dtype
        )

    def _has_few_levels(self, progress: Progress) -> HostArray:
        if not self.exact_otsu:
            return np.zeros(progress.cells, bool)
        span = progress.of(Greatest).astype(np.uint64) - progress.of(Least).astype(np.uint64)
        return (_sizes(progress) > 0) & (span < MAX_OTSU_LEVELS)

    def _of_rows(
        self, rows: SortedRows, histograms: tuple[Histogram, ...], seen: int, backend: Backend
    ) -> CellSummaries:
        """Summarise sorted values by handing them to the reducers that a scan would have used."""
        cells, counts = len(rows.values), rows.counts
        targets = Targets((cells, 1), (0, 0), (cells, 1))
        where = None if counts.all() else counts > 0
        batch = Batch((rows.values,), rows.values.shape, targets, where, rows.repeats, backend)
        states = {}
        for reducer in (*self._basics, *histograms):
            states[type(reducer)] = state = reducer.start(cells)
            if cells:
                reducer.update(state, batch)
        progress = Progress(cells, (Partial(0, states),), (), backend)
        quantiles, bins = quantiles_of(rows, self.search.quantiles), histograms[0].bins[0]
        return self._summaries(progress, bins, seen, progress.of(Histogram), quantiles, [rows])

    def _of_search(self, progress: Progress, bins: Bins, seen: int) -> CellSummaries:
        sizes, slots = _sizes(progress), progress.of(Histogram).copy()
        slots[:, 0] -= progress.of(Counter) - sizes  # NaNs are counted there too.
        quantiles = self.search.advanced(progress, sizes > 0).quantiles
        tables: list[SortedRows] = []
        if progress.has(Distinct):
            tables += SortedRows.of_table(progress.of(Distinct), progress.cells)
        return self._summaries(progress, bins, seen, slots, quantiles, tables)

    def _summaries(
        self,
        progress: Progress,
        bins: Bins,
        seen: int,
        slots: HostArray,
        quantiles: HostArray,
        ordered: list[SortedRows],
    ) -> CellSummaries:
        sizes, dtype = _sizes(progress), countable(self.dimension.dtype)
        least, greatest = (progress.of(kind).view(dtype) for kind in (Least, Greatest))
        exact, is_exact = least, (least == greatest) & (sizes > 0)
        if ordered and dtype.kind != "f":
            has_rows = np.concatenate([rows.sizes > 0 for rows in ordered])
            by_rows = [otsu_thresholds(rows.values.view(dtype), rows.counts) for rows in ordered]
            exact, is_exact = (
                np.where(has_rows, np.concatenate(by_rows), least),
                is_exact | has_rows,
            )
        centres, counts = bins.edges[:-1] / 2 + bins.edges[1:] / 2, slots[~is_exact, 1:-1]
        binned = np.full(sizes.size, np.nan, centres.dtype)
        thresholds = otsu_thresholds(np.broadcast_to(centres, counts.shape), counts)
        binned[~is_exact] = np.where(counts.any(axis=1), thresholds, np.nan)
        quantiles[sizes == 0] = np.nan
        is_drawn = progress.has(DrawnHistogram)
        return CellSummaries(
            size=sizes,
            missing=seen - sizes,
            least=least,
            greatest=greatest,
            mean=(progress.of(Adder).totals / sizes).astype(float),
            std=np.sqrt(progress.of(Spread).squares / sizes),
            quantiles=quantiles,
            slots=slots,
            drawn=progress.of(DrawnHistogram)[:, 1:-1] if is_drawn else slots[:, :0],
            exact_otsu=exact,
            binned_otsu=binned,
            is_otsu_exact=is_exact,
        )


def _sizes(progress: Progress) -> HostArray:
    return progress.of(Spread).weights.astype(np.int64)
