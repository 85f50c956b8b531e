"""CF packing and missing values, and where xarray keeps them in each Zarr format.

In format 2 the array's fill value marks missing data. In format 3 the fill value means nothing to
xarray, and the ``_FillValue`` attribute does, with a float as the base64 of its eight bytes.
GDAL takes the fill value for missing data in both formats.
"""

import struct
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from dask_zarrops.kernels.blocks import DType
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Node

Packing: TypeAlias = dict[str, Any]
"""The attributes that xarray turns stored values into real ones by, as a netCDF file has them."""

FILL = "_FillValue"
GDAL_MARK = "_CRS"
"""The attribute by which GDAL's arrays are known."""
_NAMES = (FILL, "missing_value", "scale_factor", "add_offset", "_Unsigned")


def packing_in(attributes: Mapping[str, Any]) -> Packing:
    """Return the packing among some attributes, with arrays of one as numbers and bytes as text."""
    packing = {}
    for name in _NAMES:
        value = attributes.get(name)
        if isinstance(value, np.ndarray) and value.size == 1:
            value = value.flat[0]
        if name == "_Unsigned" and isinstance(value, bytes):
            value = value.decode(errors="replace")
        if value is not None:
            packing[name] = value
    return packing


def packing_of(node: Node, by_fill: bool = True) -> Packing:
    """Return a Zarr array's packing; without ``by_fill``, only what its attributes say."""
    packing = packing_in(node.attributes)
    if node.zarr_format == 3 and FILL in packing:
        return packing | {FILL: _from_attribute(packing[FILL])}
    if by_fill and fill_marks_missing(node) and node.document.get("fill_value") is not None:
        packing[FILL] = layout_of(node).fill[0]
    return packing


def fill_marks_missing(node: Node) -> bool:
    """Whether xarray or GDAL takes the array's fill value for missing data."""
    is_xarrays = node.zarr_format == 2 and "_ARRAY_DIMENSIONS" in node.attributes
    return is_xarrays or GDAL_MARK in node.attributes


def missing_values_in(packing: Packing) -> list[Any]:
    """Return the numbers that stand for missing data, with the one to write first."""
    missing_values = []
    for name in (FILL, "missing_value"):
        values = np.ravel(packing.get(name, []))
        if values.dtype.kind in "iuf":
            missing_values += values[~np.isnan(values)].tolist()
    return missing_values


def scaling_in(packing: Packing) -> Packing:
    """Return the entries that change the numbers that are not missing."""
    idle: Packing = {"scale_factor": 1, "add_offset": 0, "_Unsigned": ""}
    present = (name for name in idle if name in packing)
    return {
        name: packing[name] for name in present if not np.array_equal(packing[name], idle[name])
    }


def lost_precisions(packing: Packing) -> list[str]:
    """A message if xarray unpacks in a narrow type, which it learns from the attributes' own."""
    dtypes = (np.asarray(packing.get(name, 0.0)).dtype for name in ("scale_factor", "add_offset"))
    return [
        f"the {dtype} type of its scale and offset, which JSON cannot hold; xarray unpacks the "
        "copy in 64 bits, so values may differ by rounding"
        for dtype in {dtype for dtype in dtypes if dtype.kind in "iuf" and dtype.itemsize < 8}
    ]


def is_nan(value: Any) -> bool:
    values = np.asarray(value)
    return values.dtype.kind in "fmM" and bool(np.isnan(values).all())


def as_attribute(value: Any, dtype: DType) -> Any:
    """A missing value as format 3 holds it. Raises if no value of the dtype equals it."""
    if dtype.kind == "c":
        return [as_attribute(part, np.dtype(float)) for part in (value.real, value.imag)]
    if dtype.kind == "f":
        return b64encode(struct.pack("<d", float(value))).decode()
    if dtype.kind in "biu":
        with np.errstate(invalid="ignore"):
            held = np.array(value).astype(dtype, casting="unsafe").item()
        if held != value:
            raise ValueError(f"{dtype} cannot hold {value}")
        return held
    if dtype.kind in "SUT":
        return value.decode("ascii") if isinstance(value, bytes) else str(value)
    raise TypeError(f"xarray has no missing value for {dtype}")


def _from_attribute(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 2:
        return complex(*map(_from_attribute, value))
    is_float = isinstance(value, str) and len(value) == 12 and value.endswith("=")
    return struct.unpack("<d", b64decode(value))[0] if is_float else value
