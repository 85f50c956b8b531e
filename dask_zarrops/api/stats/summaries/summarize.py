"""``summarize``."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.delayed import Delayed
from dask.utils import format_bytes

from dask_zarrops.api.stats.histograms import dimension_for
from dask_zarrops.api.stats.lazy import LazyResult
from dask_zarrops.api.stats.operands import Operands
from dask_zarrops.api.stats.summaries.plates import Plate
from dask_zarrops.api.stats.summaries.summarizing import MAX_DRAWN_BINS, CellSummaries, Summarizing
from dask_zarrops.api.stats.summaries.summary import PlottableHistogram, Summary
from dask_zarrops.config import current_settings
from dask_zarrops.errors import IsPlateError, LimitError
from dask_zarrops.frontends.graph.results import made_from
from dask_zarrops.frontends.opening import Axis, Options, open_numbers
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.reducers.base import Result, Statistic
from dask_zarrops.reducers.bins import bins_for
from dask_zarrops.reducers.quantiles.methods import Quantiles

_MAX_DRAWN_CELLS = 1024


def summarize(
    x: object,
    *,
    q: Any = (0.001, 0.5, 0.999),
    bins: Any = 256,
    range: Any = None,
    axis: Axis = None,
    where: object = None,
    region: object = None,
    ignore: object = None,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Delayed:
    """Count, extremes, moments, exact quantiles, a histogram and Otsu's threshold, together.

    One pass for 8- and 16-bit data, and otherwise as many as the quantiles need. NaN counts as
    missing. Infinities are valid, and fall outside a histogram's range.

    Parameters
    ----------
    x, bins, range, axis, where, region, ignore, decode, storage_options
        As in :func:`histogram`.
    q : float or sequence of float
        The quantiles to find, from 0 to 1, by NumPy's linear method.

    Returns
    -------
    dask.delayed.Delayed
        Of a :class:`Summary`; or for an OME-Zarr plate, of a :class:`PlateSummary`.

    Examples
    --------
    >>> summary = summarize([1.0, 2.0, float("nan"), 9.0], q=[0.5]).compute()
    >>> summary.count, summary.missing, summary.mean, summary.quantiles
    (3, 1, 4.0, array([2.]))
    """
    try:
        source = open_numbers(x, current_settings(), storage_options, decode)
    except IsPlateError:
        if axis is not None or where is not None:
            raise ValueError(
                "a plate is summarised by field and channel; for axis or where, name one field"
            ) from None
        plate = Plate.at(x, current_settings(), region, decode, storage_options)
        return lazy_plate_summary(plate, ignore, q, bins, range)
    operands = Operands.of(
        [source], axis, region, ignore, storage_options, where=where, decode=decode
    )
    return lazy_summary(operands, q, bins, range)


def lazy_plate_summary(plate: Plate, ignore: object, q: Any, bins: Any, limits: Any) -> Delayed:
    each, overall = (plate.operands(kept, ignore) for kept in ((0, 1), (1,)))
    summaries = [lazy_summary(operands, q, bins, limits) for operands in (each, overall)]
    return made_from("plate", plate.finish(), summaries, each.first.settings)


def lazy_summary(
    operands: Operands, q: Any, bins: Any, limits: Any, exact_otsu: bool = True
) -> Delayed:
    """Return a Delayed of the operands' Summary.

    Without ``exact_otsu``, wide integers are spared the pass that an exact threshold may take.
    """
    source, limit = operands.first, operands.first.settings.max_state_bytes
    quantiles = Quantiles(Quantiles.checked(q, "linear").q.astype(float).reshape(-1), "linear")
    dimension = dimension_for(bins, limits, source.dtype, source.settings)
    if dimension.is_known:  # Bad edges are refused now, not in a task.
        bins_for(dimension.bins, dimension.limits, source.dtype)
    is_default = isinstance(dimension.bins, int) and dimension.bins == MAX_DRAWN_BINS
    is_integer = source.dtype.kind != "f"
    search, holder = operands.series.finders(quantiles, skipna=True, settings=source.settings)
    statistic = Summarizing(
        search,
        holder,
        dimension,
        exact_otsu=exact_otsu and is_integer,
        is_drawn=is_integer and is_default and operands.cells <= _MAX_DRAWN_CELLS,
    )
    if operands.kept and (size := statistic.result_bytes(operands.cells)) > limit:
        raise LimitError(
            f"a summary of {operands.cells:,} positions would take {format_bytes(size)}, over the "
            f"limit of {format_bytes(limit)} in zarrops.max-state-size; use fewer bins, take a slab "
            "at a time with region=, or call mean, std or histogram, whose results come in blocks"
        )
    _check_state(operands, statistic)
    if statistic.holder and not dimension.is_known and statistic.nbytes(operands.cells) > limit:
        statistic = replace(statistic, finds_range_first=True)
    channels = source.channels if operands.kept == (source.channel_axis,) else None
    return LazyResult(operands, statistic).delayed(
        "summarized", _Finish(quantiles.q, source.dtype.name, channels)
    )


def _check_state(operands: Operands, statistic: Statistic) -> None:
    cells, limit = operands.cells_of_a_chunk, operands.first.settings.max_state_bytes
    if operands.kept and (size := statistic.nbytes(cells)) > limit:
        raise LimitError(
            f"the {cells:,} results that one chunk reaches need {format_bytes(size)} of state, "
            f"over the limit of {format_bytes(limit)} in zarrops.max-state-size; take a slab at a "
            "time with region=, or call quantile, mean and std, which have no such limit"
        )


@dataclass(frozen=True, eq=False)
class _Finish:
    q: HostArray
    dtype: str
    channels: tuple[str, ...] | None

    def __call__(self, result: Result) -> Summary:
        cells = CellSummaries(**result.fields)
        is_empty, nan = cells.size == 0, np.array(np.nan)
        numbers = {
            "count": cells.size,
            "missing": cells.missing,
            "min": _either(cells.least, nan, is_empty),
            "max": _either(cells.greatest, nan, is_empty),
            "mean": cells.mean,
            "std": cells.std,
            "below": cells.slots[..., 0],
            "above": cells.slots[..., -1],
            "otsu": _either(cells.exact_otsu, cells.binned_otsu, ~cells.is_otsu_exact),
        }
        drawn = PlottableHistogram(cells.drawn, result.edges[1]) if len(result.edges) > 1 else None
        return Summary(
            **{name: array if array.ndim else array.item() for name, array in numbers.items()},
            q=self.q,
            quantiles=np.moveaxis(cells.quantiles, -1, 0),
            histogram=PlottableHistogram(cells.slots[..., 1:-1].copy(), result.edges[0]),
            dtype=self.dtype,
            channels=self.channels,
            _whole_bins=drawn,
        )


def _either(values: HostArray, floats: HostArray, takes_float: HostArray) -> HostArray:
    """Choose between values and floats, as Python numbers if a float would round large integers."""
    if not takes_float.any():
        return values
    if values.dtype.kind != "f" and (np.abs(values[~takes_float].astype(float)) >= 2**53).any():
        values, floats = values.astype(object), floats.astype(object)
    return np.where(takes_float, floats, values)
