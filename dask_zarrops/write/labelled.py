"""What a new array takes over from the ``xarray.DataArray`` that it is written from."""

import sys
import warnings
from typing import Any

import numpy as np

from dask_zarrops.errors import NotCarriedWarning
from dask_zarrops.storage.metadata.attributes import as_json
from dask_zarrops.storage.metadata.cf import FILL, as_attribute


def with_xarray_metadata(x: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """``create_array``'s arguments, with dimension names and attributes unless they give those."""
    xarray = sys.modules.get("xarray")
    if not (xarray and isinstance(x, xarray.DataArray | xarray.Variable)):
        return arguments
    attributes, lost = as_json(x.attrs, hidden=[FILL], strict=True)
    own: dict[str, Any] = {"dimension_names": [str(name) for name in x.dims] or None}
    missing, dtype = x.attrs.get(FILL), np.dtype(x.dtype)
    if arguments["zarr_format"] == 2:
        # xarray takes a format 2 fill value for missing data, and zarr's default is zero.
        own["fill_value"] = np.nan if missing is None and dtype.kind == "f" else missing
        attributes |= {} if x.dims else {"_ARRAY_DIMENSIONS": []}
    elif missing is not None:
        attributes[FILL] = as_attribute(missing, dtype)
    if lost:
        warnings.warn("not carried over:\n  " + "\n  ".join(lost), NotCarriedWarning, stacklevel=3)
    return own | arguments | {"attributes": attributes | dict(arguments.get("attributes") or {})}
