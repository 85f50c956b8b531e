"""``argmin`` and ``argmax``."""

from dataclasses import replace
from math import isnan

import numpy as np
from dask.array.core import Array

from dask_zarrops.api.stats.lazy import LazyResult
from dask_zarrops.api.stats.operands import Operands
from dask_zarrops.config import current_settings
from dask_zarrops.frontends.opening import Options, open_numbers
from dask_zarrops.reducers.places import Locator, PlaceOfExtreme


def argmax(
    x: object,
    axis: int | str | None = None,
    *,
    skipna: bool = False,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """The index of the greatest value, as ``np.argmax`` gives it: the first on a tie.

    Parameters
    ----------
    x : str, path, zarr store or array, dask array, xarray.DataArray, NumPy or CuPy array
        An OME-Zarr image means its full-resolution level, with one result for each channel.
    axis : int or str, optional
        The axis to search, by number or by dimension name. By default the index is into the
        flattened array.
    skipna : bool
        Leave NaN out, as ``np.nanargmax`` does; a slice of nothing else is then a ValueError.
        Otherwise the first NaN is the result. Masked elements are always left out.
    decode, storage_options
        As for :func:`sum`.

    Examples
    --------
    >>> argmax([[1, 7, 7], [9, 0, 2]], axis=1).compute()
    array([1, 0])
    """
    return _search(_operands(x, axis, decode, storage_options), skipna, is_greatest=True)


def argmin(
    x: object,
    axis: int | str | None = None,
    *,
    skipna: bool = False,
    decode: bool | None = None,
    storage_options: Options = None,
) -> Array:
    """The index of the least value. See :func:`argmax`.

    Examples
    --------
    >>> int(argmin([[1, float("nan")], [0, 4]], skipna=True).compute())
    2
    """
    return _search(_operands(x, axis, decode, storage_options), skipna, is_greatest=False)


def _operands(x: object, axis: int | str | None, decode: bool | None, options: Options) -> Operands:
    if not (axis is None or isinstance(axis, int | np.integer | str)):
        raise TypeError(f"axis must be one number, one dimension name or None, not {axis!r}")
    source = open_numbers(x, current_settings(), options, decode)
    if any(map(isnan, source.shape)):
        raise ValueError("an index needs known chunk sizes; call compute_chunk_sizes() first")
    # A reshaped array's values can be read in any order only if their places do not matter.
    return Operands.of([replace(source, scattered=None)], axis, None, None)


def _search(operands: Operands, skipna: bool, is_greatest: bool) -> Array:
    source, word = operands.first, "argmax" if is_greatest else "argmin"
    if not operands.cell_size:
        raise ValueError(f"there are no values to take the {word} of: a reduced axis is empty")
    axes = tuple(axis for axis in range(len(source.shape)) if axis not in operands.kept)
    locator = Locator(source.dtype, is_greatest, bool(skipna), source.shape, axes)
    statistic = PlaceOfExtreme(locator, f"a slice has no {word}: all its values are NaN or masked")
    return LazyResult(operands, statistic, keeps_axes=True).array("values", np.dtype(np.intp))
