"""What a new array takes over from the ``xarray.DataArray`` that it is written from."""

import sys
import warnings
from typing import Any

import numpy as np
from zarr.dtype import parse_dtype

from dask_zarrops.errors import NotCarriedWarning
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.storage.metadata.attributes import as_json
from dask_zarrops.storage.metadata.cf import FILL, as_attribute, lost_precisions


def with_xarray_metadata(x: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """``create_array``'s arguments, with dimension names and attributes unless they give those."""
    xarray = sys.modules.get("xarray")
    if not (xarray and isinstance(x, xarray.DataArray | xarray.Variable)):
        return arguments
    attributes, lost = as_json(x.attrs, hidden=[FILL], strict=True)
    own: dict[str, Any] = {"dimension_names": [str(name) for name in x.dims] or None}
    lost += lost_precisions(x.attrs)
    missing, marker, dtype = x.attrs.get(FILL), None, _stored_dtype(x, arguments)
    try:
        marker = None if missing is None else as_attribute(missing, dtype)
    except (TypeError, ValueError, OverflowError):
        lost.append(f"its missing value, {missing!r}, which is no value of {dtype}")
        missing = None
    if arguments["zarr_format"] == 2:
        # xarray takes a format 2 fill value for missing data, and zarr's default is zero.
        own["fill_value"] = np.nan if missing is None and dtype.kind == "f" else missing
        attributes |= {} if x.dims else {"_ARRAY_DIMENSIONS": []}
    elif missing is not None:
        attributes[FILL] = marker
    if lost:
        warnings.warn("not carried over:\n  " + "\n  ".join(lost), NotCarriedWarning, stacklevel=3)
    return own | arguments | {"attributes": attributes | dict(arguments.get("attributes") or {})}


def _stored_dtype(x: Any, arguments: dict[str, Any]) -> DType:
    """zarr takes more spellings of ``dtype`` than NumPy does."""
    if (given := arguments.get("dtype")) is None:
        return np.dtype(x.dtype)
    return np.dtype(parse_dtype(given, zarr_format=arguments["zarr_format"]).to_native_dtype())
