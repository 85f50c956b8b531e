"""``x.zarrops``, for a DataArray or a Dataset."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
import xarray as xr

from dask_zarrops.api.labelled.results import GroupedReduction, Reduction
from dask_zarrops.api.stats.groups.groupby import groupby

Dims: TypeAlias = str | Iterable[Hashable] | EllipsisType | None
Labelled: TypeAlias = xr.DataArray | xr.Dataset


@dataclass(frozen=True, eq=False, repr=False)
class _Statistics:
    """The statistics that both whole arrays and their groups have."""

    _data: Labelled

    def quantile(
        self, q: Any, dim: Dims = None, *, method: str = "linear", skipna: bool = True
    ) -> Any:
        """Exact quantiles, as xarray's ``quantile`` gives them, whatever the chunks.

        Parameters
        ----------
        q : float or sequence of float
            From 0 to 1. A sequence makes a first dimension ``quantile``.
        dim : str or sequence of them, optional
            The dimensions to reduce. By default all; for groups, those of their labels.
        method : str
            Any of NumPy's.
        skipna : bool
            Leave NaN out.

        Examples
        --------
        >>> import dask_zarrops.xarray
        >>> xr.DataArray([1.0, 2, 9], dims="time").zarrops.quantile([0.25, 1]).values
        array([1.5, 9. ])
        """
        return self._each(
            dim, lambda reduction: reduction.quantile(q, method, skipna), keeps_others=True
        )

    def median(self, dim: Dims = None, *, skipna: bool = True) -> Any:
        """The exact median, whatever the chunks. The arguments are those of ``quantile``."""
        return self._each(dim, lambda reduction: reduction.median(skipna), keeps_others=True)

    def _each(
        self, dim: Dims, statistic: Callable[[Reduction], xr.DataArray], keeps_others: bool = False
    ) -> Labelled:
        """Return a statistic of the DataArray, or of each variable of the Dataset.

        With ``keeps_others``, the variables without those dimensions stay, as in xarray.
        """
        data, reduced = self._data, self._dimensions(dim)
        if isinstance(data, xr.DataArray):
            return statistic(self._reduction(data, reduced))
        results = {
            name: statistic(reduction) for name, reduction in self._reductions(reduced).items()
        }
        others = data.drop_dims(reduced)
        return (others if keeps_others else others.drop_vars(others.data_vars)).assign(results)

    def _reductions(self, reduced: tuple[Hashable, ...]) -> dict[Hashable, Reduction]:
        """Return a reduction for each variable of the Dataset that has numbers to reduce."""
        assert isinstance(self._data, xr.Dataset)
        return {
            name: self._reduction(array, tuple(dim for dim in reduced if dim in array.dims))
            for name, array in self._data.data_vars.items()
            if array.dtype.kind in "biuf" and self._applies_to(array, reduced)
        }

    def _applies_to(self, array: xr.DataArray, reduced: tuple[Hashable, ...]) -> bool:
        return any(name in array.dims for name in reduced)

    def _reduction(self, array: xr.DataArray, reduced: tuple[Hashable, ...]) -> Reduction:
        return Reduction(array, reduced)

    def _dimensions(self, dim: Dims) -> tuple[Hashable, ...]:
        dimensions = tuple(self._data.sizes)
        if dim is None or dim is ...:
            return dimensions
        names = (dim,) if isinstance(dim, str) or not isinstance(dim, Iterable) else tuple(dim)
        if unknown := [name for name in names if name not in dimensions]:
            raise ValueError(
                f"there is no dimension {unknown[0]!r}; the dimensions are {dimensions}"
            )
        return tuple(dict.fromkeys(names))


class Accessor(_Statistics):
    """What ``x.zarrops`` is, after ``import dask_zarrops.xarray``.

    Results are lazy, leave NaN out, and keep the coordinates of the other dimensions. A Dataset gives
    the result of each variable that has numbers.

    Examples
    --------
    >>> import dask_zarrops.xarray
    >>> x = xr.DataArray([[1.0, 2, 9], [3, np.nan, 5]], dims=("station", "time"), name="rain")
    >>> x.zarrops.median("time").values
    array([2., 4.])
    >>> x.zarrops.histogram(2, (0, 10), "time").sel(rain_bin=2.5).values
    array([2, 1])
    """

    def histogram(
        self,
        bins: Any = 10,
        range: Any = None,
        dim: Dims = None,
        *,
        weights: xr.DataArray | None = None,
        density: bool = False,
    ) -> Any:
        """The histogram along some dimensions, with the same edges everywhere.

        Its last dimension is ``NAME_bin``, with the bins' centres. Their edges are the coordinates
        ``NAME_bin_left`` and ``NAME_bin_right``. The other arguments are as in
        :func:`dask_zarrops.histogram`.
        """
        return self._each(dim, lambda reduction: reduction.histogram(bins, range, density, weights))

    def summarize(self, dim: Dims = None, *, q: Any = (0.001, 0.5, 0.999)) -> xr.Dataset:
        """A Dataset of ``count``, ``missing``, ``min``, ``max``, ``mean``, ``std`` and ``quantiles``.

        They are found together, as by :func:`dask_zarrops.summarize`. For a Dataset each name follows
        its variable's, as in ``t2m_mean``.

        Examples
        --------
        >>> import dask_zarrops.xarray
        >>> summary = xr.DataArray([1.0, np.nan, 9], dims="time").zarrops.summarize()
        >>> int(summary["missing"]), float(summary["mean"])
        (1, 5.0)
        """
        data, reduced = self._data, self._dimensions(dim)
        if isinstance(data, xr.DataArray):
            return xr.Dataset(Reduction(data, reduced).summary(q))
        variables = {
            f"{name}_{statistic}": values
            for name, reduction in self._reductions(reduced).items()
            for statistic, values in reduction.summary(q).items()
        }
        return xr.Dataset(variables, attrs=data.attrs)

    def groupby(self, group: Hashable | xr.DataArray, *, labels: Any = None) -> "GroupedAccessor":
        """Return the groups, for ``quantile``, ``median`` or ``histogram``.

        Parameters
        ----------
        group : str or xarray.DataArray
            The labels, or their name, such as ``"zone"`` or ``"time.month"``.
        labels : array_like, optional
            The groups to report. By default all that occur, and to find those, lazy labels are read now.

        Examples
        --------
        >>> import dask_zarrops.xarray
        >>> x = xr.DataArray([1.0, 2, 9], {"zone": ("site", ["b", "a", "b"])}, "site")
        >>> x.zarrops.groupby("zone").median().values
        array([2., 5.])
        """
        by = group if isinstance(group, xr.DataArray) else self._data[group]
        if not by.dims or not set(by.dims) <= self._data.sizes.keys():
            raise ValueError(
                f"the labels' dimensions, {by.dims}, must be among {tuple(self._data.sizes)}"
            )
        by = by.rename("group") if by.name is None else by
        stand_in = np.broadcast_to(False, by.shape)
        return GroupedAccessor(
            self._data, by, np.asarray(groupby(stand_in, by, labels=labels).labels)
        )


@dataclass(frozen=True, eq=False, repr=False)
class GroupedAccessor(_Statistics):
    """What ``x.zarrops.groupby`` returns. Results have a dimension with the name of the labels."""

    _by: xr.DataArray
    _labels: Any

    def histogram(
        self, bins: Any = 10, range: Any = None, dim: Dims = None, *, density: bool = False
    ) -> Any:
        """The histogram of each group, as :meth:`Accessor.histogram` labels it."""
        return self._each(dim, lambda reduction: reduction.histogram(bins, range, density, None))

    def _applies_to(self, array: xr.DataArray, reduced: tuple[Hashable, ...]) -> bool:
        return array.name != self._by.name and all(name in array.dims for name in self._by.dims)

    def _reduction(self, array: xr.DataArray, reduced: tuple[Hashable, ...]) -> Reduction:
        return GroupedReduction(array, reduced, self._by, self._labels)

    def _dimensions(self, dim: Dims) -> tuple[Hashable, ...]:
        """Return the dimensions to reduce, which always include those of the labels."""
        further = () if dim is None else super()._dimensions(dim)
        return tuple(dict.fromkeys((*self._by.dims, *further)))
