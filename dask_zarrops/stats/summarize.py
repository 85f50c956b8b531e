"""``summarize``."""

from contextlib import suppress
from dataclasses import dataclass
from math import prod, sqrt
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import Delayed

from dask_zarrops.config import current_settings
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.reducers.base import Several
from dask_zarrops.reducers.bins import Bins, bins_for, countable
from dask_zarrops.reducers.distinct import Distinct, Table
from dask_zarrops.reducers.histogram import Histogram
from dask_zarrops.reducers.moments import Extent, Extremes, Moments, Spread, joined
from dask_zarrops.rewrite.results import ArrayDelayed
from dask_zarrops.scan.passes import Answers, data_changed
from dask_zarrops.scan.plan import Reducers
from dask_zarrops.stats.binning import Dimension
from dask_zarrops.stats.histograms import dimension_for
from dask_zarrops.stats.methods import Quantiles
from dask_zarrops.stats.otsu import otsu_threshold
from dask_zarrops.stats.quantiles import quantiles_of, table_reducer
from dask_zarrops.stats.search import Search
from dask_zarrops.stats.sources import Axis, Options, Source, open_source, scanned
from dask_zarrops.stats.summary import PlottableHistogram, Summary

MAX_OTSU_LEVELS = 1 << 20
"""Wide integers that span more than this get their threshold from the histogram, as floats do."""


class _Basics(NamedTuple):
    spread: Spread
    extent: Extent
    finite: Extent


@dataclass(frozen=True, eq=False)
class _Summarizing:
    """From a table of values in one pass; or else, for each group:

    pass 1: the basics, the search, and the histogram if its range is known;
    pass 2: the search, the histogram otherwise, and the table for Otsu's threshold;
    later:  the search.
    """

    search: Search
    dimension: Dimension
    table: Distinct | None
    kept_shape: tuple[int, ...]
    channels: tuple[str, ...] | None
    exact_otsu: bool

    @property
    def passes(self) -> int:
        second = self.exact_otsu or not self.dimension.is_known
        return 1 if self.table else max(self.search.passes, 1 + second)

    def state_bytes(self, count: int) -> int:
        order = self.table.state_bytes(count) if self.table else self.search.state_bytes
        return order + 8 * self.dimension.size

    def reducers(self, answers: Answers) -> Reducers:
        if not answers:
            histogram = Histogram(self._bins([])) if self.dimension.is_known else None
            search = self.search.first() if self.search.quantiles.q.size else None
            return self.table or Several((search, histogram, self._basics_reducer()))
        second = len(answers) == 1
        basics = [self._basics(outcome.state) for outcome in answers[0]]
        histogram = (
            Histogram(self._bins(basics)) if second and not self.dimension.is_known else None
        )
        groups = []
        for outcomes, known in zip(zip(*answers), basics):
            ends = known.extent.ends.tolist()
            exact = second and self.exact_otsu and ends and ends[1] - ends[0] < MAX_OTSU_LEVELS
            members = (
                self._progress(outcomes)[0],
                histogram,
                Distinct(self.search.dtype) if exact else None,
            )
            groups.append(Several(members) if any(members) else None)
        return tuple(groups)

    def result(self, answers: Answers) -> Summary:
        q = self.search.quantiles.q
        with np.errstate(all="ignore"):
            basics = [self._basics(outcome.state) for outcome in answers[0]]
            bins = self._bins(basics)
            groups = [self._group(o, known, bins) for o, known in zip(zip(*answers), basics)]

        def gathered(name: str, *trailing: int) -> Any:
            array = _listed([group[name] for group in groups]).reshape(
                (*self.kept_shape, *trailing)
            )
            return array if array.ndim else array.item()

        names = "count", "missing", "min", "max", "mean", "std", "below", "above", "otsu"
        return Summary(
            **{name: gathered(name) for name in names},
            q=q,
            quantiles=np.moveaxis(gathered("quantiles", q.size), -1, 0),
            histogram=PlottableHistogram(gathered("counts", len(bins)), bins.edges),
            dtype=self.dimension.dtype.name,
            channels=self.channels,
        )

    def _basics_reducer(self) -> Several:
        dtype = self.dimension.dtype
        finite = Extremes(dtype, finite=True) if dtype.kind == "f" else None
        return Several((Moments(), Extremes(dtype), finite))

    def _basics(self, state: Any) -> _Basics:
        reducer = self._basics_reducer()
        spread, extent, finite = (
            reducer.update_repeated(reducer.start(), *state) if self.table else state[2]
        )
        return _Basics(spread, extent, finite or extent)

    def _bins(self, basics: list[_Basics]) -> Bins:
        bins, limits, dtype = self.dimension.bins, self.dimension.limits, self.dimension.dtype
        if self.dimension.is_known:
            return bins_for(bins, limits, dtype)
        ends = joined([Extremes(dtype).start(), *(known.finite for known in basics)]).ends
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

    def _progress(self, outcomes: tuple[Any, ...]) -> tuple[Any, HostArray]:
        if not self.search.quantiles.q.size:
            return None, np.empty(0)
        with np.errstate(all="ignore"):
            return self.search.progress([outcome and outcome.state[0] for outcome in outcomes])

    def _group(self, outcomes: tuple[Any, ...], basics: _Basics, bins: Bins) -> dict[str, Any]:
        spread, ends = basics.spread, basics.extent.ends.view(countable(self.dimension.dtype))
        table: Table | None
        if self.table:
            table, histogram = outcomes[0].state, Histogram(bins)
            slots = histogram.update_repeated(histogram.start(), *outcomes[0].state)
            quantiles = quantiles_of(outcomes[0].state.without_nan(), self.search.quantiles)
        else:
            table = outcomes[1].state[2] if len(outcomes) > 1 and outcomes[1] else None
            slots = outcomes[0 if self.dimension.is_known else 1].state[1]
            quantiles = self._progress(outcomes)[1]
        below, counts, above = int(slots[0]) - spread.nans, slots[1:-1], int(slots[-1])
        strayed = (below or above) and not self.dimension.is_known and np.isfinite(ends).all()
        if strayed or below < 0 or below + counts.sum() + above != spread.size:
            raise data_changed()
        if table is not None and ends.dtype.kind != "f":
            otsu = otsu_threshold(table.values.view(ends.dtype), table.counts)
        elif ends.size and ends[0] == ends[1]:
            otsu = ends[0]
        else:
            otsu = otsu_threshold(bins.edges[:-1] / 2 + bins.edges[1:] / 2, counts)
        return {
            "count": spread.size,
            "missing": outcomes[0].seen - spread.size,
            "min": ends[0] if ends.size else np.nan,
            "max": ends[1] if ends.size else np.nan,
            "mean": spread.mean,
            "std": sqrt(spread.squares / spread.size) if spread.size else np.nan,
            "quantiles": quantiles
            if spread.size
            else np.full(self.search.quantiles.q.size, np.nan),
            "counts": counts,
            "below": below,
            "above": above,
            "otsu": otsu,
        }


def _listed(values: list[Any]) -> HostArray:
    """As Python numbers where an empty group's NaN would otherwise round large integers."""
    array = np.array(values)
    if (
        any(isinstance(v, np.integer) and int(v) != float(v) for v in values)
        and array.dtype == float
    ):
        return np.array([v.item() if isinstance(v, np.generic) else v for v in values], object)
    return array


def summarize(
    x: Any,
    *,
    q: Any = (0.001, 0.5, 0.999),
    bins: Any = 256,
    range: Any = None,
    axis: Axis = None,
    region: Any = None,
    ignore: Any = None,
    storage_options: Options = None,
) -> Delayed:
    """Count, extremes, moments, exact quantiles, a histogram and Otsu's threshold, together.

    One pass for 8- and 16-bit data, and otherwise as many as the quantiles need. NaN counts as
    missing. Infinities are valid, and fall outside a histogram's range.

    Parameters
    ----------
    x, bins, range, axis, region, ignore, storage_options
        As in :func:`histogram`.
    q : float or sequence of float
        The quantiles to find, from 0 to 1, by NumPy's linear method.

    Returns
    -------
    dask.delayed.Delayed
        Of a :class:`Summary`.

    Examples
    --------
    >>> summary = summarize([1.0, 2.0, float("nan"), 9.0], q=[0.5]).compute()
    >>> summary.count, summary.missing, summary.mean, summary.quantiles
    (3, 1, 4.0, array([2.]))
    """
    source = open_source(x, current_settings(), storage_options).cropped(region)
    return lazy_summary(source, q, bins, range, axis, ignore)


def lazy_summary(
    source: Source, q: Any, bins: Any, limits: Any, axis: Axis, ignore: Any, exact_otsu: bool = True
) -> Delayed:
    """Without ``exact_otsu``, wide integers are spared the pass that it may take."""
    quantiles = Quantiles(Quantiles.checked(q, "linear").q.astype(float).reshape(-1), "linear")
    kept = source.kept_axes(axis)
    kept_shape = tuple(source.shape[a] for a in kept)
    dimension = dimension_for(bins, limits, source.dtype, source.settings)
    if dimension.is_known:  # Bad edges are refused now, not in a task.
        bins_for(dimension.bins, dimension.limits, source.dtype)
    statistic = _Summarizing(
        Search(source.dtype, quantiles, max(1, prod(kept_shape))),
        dimension,
        table_reducer(source, kept),
        kept_shape,
        source.channels if kept == (source.channel_axis,) else None,
        exact_otsu and source.dtype.kind != "f",
    )
    graph, key = scanned("summary", statistic, source, kept, ignore)
    return ArrayDelayed(key, graph)
