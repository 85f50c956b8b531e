"""The result of ``summarize``."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isinf, isnan
from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.api.stats.summaries.plotting import Curve, draw, from_matplotlib
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.tables import html_table, number_text, text_table

FORMAT_VERSION = 1
_MAX_SHOWN = 16


class _Traits(NamedTuple):
    circular: bool = False
    discrete: bool = False


@dataclass(frozen=True, eq=False)
class PlottableAxis:
    edges: HostArray
    traits = _Traits()

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: int) -> tuple[float, float]:
        index = range(len(self))[index]
        return float(self.edges[index]), float(self.edges[index + 1])

    def __iter__(self) -> Iterator[tuple[float, float]]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlottableAxis) and np.array_equal(self.edges, other.edges)

    def __hash__(self) -> int:
        return hash(len(self))


class PlottableHistogram:
    """Counts and edges, with the UHI plottable protocol. Kept axes come first."""

    kind = "COUNT"

    def __init__(self, counts: HostArray, edges: HostArray) -> None:
        self._counts, self.edges = counts, edges

    @property
    def axes(self) -> tuple[PlottableAxis, ...]:
        kept = (np.arange(length + 1) for length in self._counts.shape[:-1])
        return tuple(map(PlottableAxis, (*kept, self.edges)))

    def values(self) -> HostArray:
        return self._counts

    counts = variances = values  # Unweighted counts are their own Poisson variance.

    def to_numpy(self) -> tuple[HostArray, HostArray]:
        """``counts, edges``, as from ``np.histogram``."""
        return self._counts, self.edges

    def __repr__(self) -> str:
        return f"<histogram of {len(self.edges) - 1} bins from {self.edges[0]} to {self.edges[-1]}>"


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """What :func:`summarize` found. With kept axes, each number is an array of their shape.

    Attributes
    ----------
    count, missing : int
        The valid elements; and those that are NaN, masked or ignored.
    min, max, mean, std
        Of the valid elements, NaN if there are none. ``std`` divides by ``count``.
    q, quantiles : numpy.ndarray
        ``quantiles[i]`` belongs to ``q[i]``.
    histogram
        Has ``values()``, ``edges`` and ``to_numpy()``, and follows the UHI plottable protocol.
    below, above : int
        The valid elements on either side of the histogram's range. ``outside`` is their sum.
    otsu
        The threshold that best splits the values in two. The upper class is ``x > otsu``.
    channels : tuple of str or None
        The channel names, for an OME-Zarr image summarised by channel.
        ``summary[name]`` is then the summary of one of them.

    Examples
    --------
    >>> import dask_zarrops as zo
    >>> summary = zo.summarize([1, 2, 9], bins=2, range=(0, 4)).compute()
    >>> summary.count, summary.outside, summary.to_dict()["histogram"]["counts"]
    (3, 1, [1, 1])
    """

    count: Any
    missing: Any
    min: Any
    max: Any
    mean: Any
    std: Any
    q: HostArray
    quantiles: HostArray
    histogram: PlottableHistogram
    below: Any
    above: Any
    otsu: Any
    dtype: str
    channels: tuple[str, ...] | None = None
    _whole_bins: PlottableHistogram | None = None

    def __getitem__(self, key: str | int | tuple[int, ...]) -> "Summary":
        """The summary of one channel, by its name, or of one position on the kept axes.

        Examples
        --------
        >>> import dask_zarrops as zo
        >>> zo.summarize([[1, 2], [5, 9]], axis=1).compute()[1].max
        9
        """
        at = self._position(key)
        names = ("count", "missing", "min", "max", "mean", "std", "below", "above", "otsu")
        numbers = {name: getattr(self, name)[(*at, ...)] for name in names}
        whole = self._whole_bins
        return replace(
            self,
            **{name: array if array.ndim else array.item() for name, array in numbers.items()},
            quantiles=np.moveaxis(np.moveaxis(self.quantiles, 0, -1)[at], -1, 0),
            histogram=PlottableHistogram(self.histogram.values()[at], self.histogram.edges),
            channels=None,
            _whole_bins=whole and PlottableHistogram(whole.values()[at], whole.edges),
        )

    def _position(self, key: Any) -> tuple[int, ...]:
        if not np.ndim(self.count):
            raise TypeError("this summary is of one whole array, so it has no parts to choose from")
        if not isinstance(key, str):
            return tuple(map(operator.index, key if isinstance(key, tuple) else (key,)))
        if self.channels is None or self.channels.count(key) != 1:
            known = f"the channels are {self.channels}" if self.channels else "they have no names"
            raise KeyError(f"no single channel is named {key!r}; {known}, or give a number")
        return (self.channels.index(key),)

    def plot(self, ax: Any = None) -> Any:
        """Draw the histogram, with the window dashed and Otsu's threshold dotted.

        Integers in the default bins are drawn in bins that each hold as many of them.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            By default those of a new pyplot figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        if ax is None:
            _, ax = from_matplotlib("pyplot").subplots(layout="constrained")
        counts, edges = drawn_histogram(self).to_numpy()
        windows = zip(*map(np.ravel, self.window))
        rows = counts.reshape(-1, counts.shape[-1])
        curves = list(map(Curve, self.labels, rows, windows, np.ravel(self.otsu)))
        draw(ax, curves, edges, is_named=np.ndim(self.count) > 0)
        return ax

    @property
    def outside(self) -> Any:
        return self.below + self.above

    @property
    def window(self) -> tuple[Any, Any]:
        """A display window: the outermost quantiles, or min and max with fewer than two."""
        if self.q.size < 2:
            return self.min, self.max
        return self.quantiles[self.q.argmin()], self.quantiles[self.q.argmax()]

    @property
    def labels(self) -> list[str]:
        """A name for each position on the kept axes, in C order."""
        places = np.ndindex(np.shape(self.count))
        return list(self.channels or (",".join(map(str, at)) or "value" for at in places))

    def to_dict(self) -> dict[str, Any]:
        """The summary as strict JSON: NaN becomes null, and infinities "Infinity" and "-Infinity"."""
        names = "dtype count missing min max mean std q quantiles otsu below above outside window"
        counts, edges = self.histogram.to_numpy()
        return {
            "version": FORMAT_VERSION,
            **{name: as_json(getattr(self, name)) for name in names.split()},
            "histogram": {"counts": as_json(counts), "edges": as_json(edges)},
            "channels": as_json(self.channels),
        }

    def statistics(self) -> list[tuple[str, Any]]:
        """A name and a value for each row of the printed table."""
        fields = [(name, getattr(self, name)) for name in ("count", "missing", "min", "max")]
        fields += [("mean", self.mean), ("std", self.std)]
        fields += [(f"q {q:g}", values) for q, values in zip(self.q, self.quantiles)]
        fields += [("otsu", self.otsu), ("below range", self.below), ("above range", self.above)]
        return fields

    def _rows(self) -> list[list[str]]:
        rows = [[name, *map(number_text, np.ravel(values))] for name, values in self.statistics()]
        if self.channels:
            ends = zip(*map(np.ravel, self.window))
            rows.append(["window", *(f"{number_text(a)} to {number_text(b)}" for a, b in ends)])
        rows.insert(0, [self.dtype, *self.labels])
        more = ["..."] if len(rows[0]) > _MAX_SHOWN + 1 else []
        return [row[: _MAX_SHOWN + 1] + more for row in rows]

    def __repr__(self) -> str:
        return text_table(self._rows())

    def _repr_html_(self) -> str:
        return html_table(self._rows())


def drawn_histogram(summary: Summary) -> PlottableHistogram:
    """Return the histogram to plot. For integers in the default bins, its edges lie between them."""
    return summary._whole_bins or summary.histogram


def as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = (value.astype(float) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, float) and isnan(value):
        return None
    if isinstance(value, float) and isinf(value):
        return "Infinity" if value > 0 else "-Infinity"
    return value
