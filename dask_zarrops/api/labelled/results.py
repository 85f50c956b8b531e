"""The statistics of one DataArray, with labels on their results."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from dask_zarrops.api.stats.groups.groupby import Groups, groupby
from dask_zarrops.api.stats.histograms import histogram
from dask_zarrops.api.stats.operands import Operands
from dask_zarrops.api.stats.quantiles import median, quantile
from dask_zarrops.api.stats.summaries.summarize import lazy_summary
from dask_zarrops.config import current_settings
from dask_zarrops.frontends.graph.results import field_array
from dask_zarrops.frontends.opening import open_numbers
from dask_zarrops.kernels.blocks import DType, HostArray


@dataclass(frozen=True, eq=False)
class Reduction:
    """An array, and the dimensions that its statistics are taken over."""

    array: xr.DataArray
    reduced: tuple[Hashable, ...]

    def quantile(self, q: Any, method: str, skipna: bool) -> xr.DataArray:
        q = np.asarray(q, np.float64)
        if q.ndim > 1:
            raise ValueError(f"q must be a number or a sequence of them, not of shape {q.shape}")
        result = self._labelled(self._quantile(q, method, skipna), before=["quantile"] * q.ndim)
        return result.assign_coords(quantile=q).assign_attrs(self.array.attrs)

    def median(self, skipna: bool) -> xr.DataArray:
        return self._labelled(self._median(skipna)).assign_attrs(self.array.attrs)

    def histogram(self, bins: Any, limits: Any, density: bool, weights: Any) -> xr.DataArray:
        counts, edges = self._histogram(bins, limits, density, weights)
        dimension = f"{self.array.name or 'value'}_bin"
        positions = {
            dimension: edges[:-1] / 2 + edges[1:] / 2,
            f"{dimension}_left": edges[:-1],
            f"{dimension}_right": edges[1:],
        }
        variables = {
            name: (dimension, values, self.array.attrs) for name, values in positions.items()
        }
        # An index would compute the edges now.
        indexes: Any = None if isinstance(edges, np.ndarray) else {}
        result = self._labelled(counts, after=[dimension])
        result = result.assign_coords(xr.Coordinates(variables, indexes))
        kind = "density" if density else "count" if weights is None else "sum of weights"
        return result.assign_attrs(long_name=kind)

    def summary(self, q: Any) -> dict[str, xr.DataArray]:
        """Return a variable for each statistic. All but the counts have the array's attributes."""
        q = np.atleast_1d(np.asarray(q, np.float64))
        source = open_numbers(self.array, current_settings())
        # One known bin stands in for the histogram, which would take a pass of its own.
        operands = Operands.of([source], self._axes, None, None)
        summary = lazy_summary(operands, q, 1, (0, 1), exact_otsu=False)

        def field(name: str, dtype: DType, before: Sequence[str] = ()) -> xr.DataArray:
            shape = (*[q.size] * len(before), *operands.kept_shape)
            return self._labelled(field_array(summary, name, shape, dtype), before)

        floats, integers = np.dtype(np.float64), np.dtype(np.int64)
        extremes = source.dtype if self.array.size else floats
        dtypes = {"min": extremes, "max": extremes, "mean": floats, "std": floats}
        values = {name: field(name, dtype) for name, dtype in dtypes.items()}
        values["quantiles"] = field("quantiles", floats, ["quantile"]).assign_coords(quantile=q)
        return {name: field(name, integers) for name in ("count", "missing")} | {
            name: variable.assign_attrs(self.array.attrs) for name, variable in values.items()
        }

    @property
    def _axes(self) -> tuple[int, ...]:
        return self.array.get_axis_num(self.reduced)

    @property
    def _kept(self) -> list[Hashable]:
        return [name for name in self.array.dims if name not in self.reduced]

    def _quantile(self, q: HostArray, method: str, skipna: bool) -> Any:
        return quantile(self.array, q, method=method, skipna=skipna, axis=self._axes)

    def _median(self, skipna: bool) -> Any:
        return median(self.array, skipna=skipna, axis=self._axes)

    def _histogram(self, bins: Any, limits: Any, density: bool, weights: Any) -> tuple[Any, Any]:
        return histogram(self.array, bins, limits, density, weights, axis=self._axes, ignore=np.nan)

    def _labelled(
        self, values: Any, before: Sequence[str] = (), after: Sequence[Hashable] = ()
    ) -> xr.DataArray:
        """Label values whose own axes come before and after the kept ones."""
        return xr.DataArray(values, self._kept_coordinates, (*before, *self._kept, *after)).rename(
            self.array.name
        )

    @property
    def _kept_coordinates(self) -> Any:
        coordinates, reduced = self.array.coords, set(self.reduced)
        gone = [name for name in coordinates if reduced.intersection(coordinates[name].dims)]
        return self.array.drop_vars(gone).coords


@dataclass(frozen=True, eq=False)
class GroupedReduction(Reduction):
    """A reduction by groups, which take the place of the first reduced dimension, as in xarray."""

    by: xr.DataArray
    labels: HostArray

    def _groups(self, ignore: object = None) -> Groups:
        by = self.by
        if further := [name for name in self.reduced if name not in by.dims]:
            # In memory, the labels would be spread out to the size of the array.
            sizes = {name: self.array.sizes[name] for name in further}
            by = by.chunk().expand_dims(sizes).chunk(dict.fromkeys(by.dims, "auto"))
        return groupby(
            self.array, by, self.array.get_axis_num(by.dims), labels=self.labels, ignore=ignore
        )

    def _quantile(self, q: HostArray, method: str, skipna: bool) -> Any:
        return self._groups().quantile(q, method=method, skipna=skipna)

    def _median(self, skipna: bool) -> Any:
        return self._groups().median(skipna=skipna)

    def _histogram(self, bins: Any, limits: Any, density: bool, weights: Any) -> tuple[Any, Any]:
        return self._groups(ignore=np.nan).histogram(bins, limits, density)

    def _labelled(
        self, values: Any, before: Sequence[str] = (), after: Sequence[Hashable] = ()
    ) -> xr.DataArray:
        name, kept = self.by.name, self._kept
        result = super()._labelled(values, before, [name, *after])
        kept.insert(min(self._axes), name)
        result = result.assign_coords({name: (name, self.labels, self.by.attrs)})
        return result.transpose(*before, *kept, *after)
