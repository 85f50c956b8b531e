"""The one rule for where an array's metadata says which value is missing.

================================  ===========================================================
in GDAL's convention              the fill value, in both formats
format 2, with dimension names    the fill value, which xarray masks; so none if none is missing
format 3                          the ``_FillValue`` attribute
================================  ===========================================================
"""

from typing import Any

import numpy as np

from dask_zarrops.errors import TargetError
from dask_zarrops.storage.metadata.attributes import as_json
from dask_zarrops.storage.metadata.cf import (
    FILL,
    GDAL_MARK,
    as_attribute,
    fill_marks_missing,
    is_nan,
)
from dask_zarrops.storage.metadata.derived import array_like
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Node, with_attributes


def with_missing_value(node: Node, missing_value: Any, keeps_fill: bool) -> tuple[Node, list[str]]:
    """Return metadata by which readers take ``missing_value`` for missing, and what could not be kept.

    With None, they take no number for missing. ``keeps_fill`` says that the caller chose the fill.
    """
    layout, lost = layout_of(node), []
    attributes = {name: value for name, value in node.attributes.items() if name != FILL}
    try:
        as_stored = None if missing_value is None else as_attribute(missing_value, layout.dtype)
    except (TypeError, ValueError, OverflowError):
        lost.append(f"its missing value, {missing_value!r}, which is no value of {layout.dtype}")
        missing_value = as_stored = None
    if missing_value is not None and node.zarr_format == 3:
        attributes[FILL] = as_stored
    elif missing_value is not None and not is_nan(missing_value):
        if not fill_marks_missing(node):
            attributes |= as_json({FILL: missing_value})[0]
        elif _fill_would_hide(missing_value, node, keeps_fill):
            others = np.ravel(attributes.get("missing_value", [])).tolist()
            missing_values = list(dict.fromkeys([*others, missing_value]))
            attributes |= as_json({"missing_value": missing_values if others else missing_value})[0]
    node = with_attributes(node, attributes)
    if keeps_fill or not fill_marks_missing(node):
        return node, lost
    return _with_fill(node, missing_value), lost


def _fill_would_hide(missing_value: Any, node: Node, keeps_fill: bool) -> bool:
    """Whether a format 2 fill value is another value, or a zero that looks like every writer's default."""
    layout = layout_of(node)
    if keeps_fill and not (layout.has_fill and layout.fill[0] == missing_value):
        return True
    return layout.dtype.kind in "iuf" and missing_value == 0 and GDAL_MARK not in node.attributes


def _with_fill(node: Node, missing_value: Any) -> Node:
    layout = layout_of(node)
    if missing_value is None and layout.has_fill and is_nan(layout.fill[0]):
        return node
    if missing_value is None and node.zarr_format == 3:
        if layout.dtype.kind != "f":
            raise TargetError(
                "GDAL takes the fill value for missing data, and this array has none, which format "
                "3 cannot say; pass a fill_value that does not occur, or zarr_format=2"
            )
        missing_value = np.nan
    return array_like(node, {"fill_value": missing_value})[0]


def value_for_masked(node: Node, missing_value: Any, fill_value: Any) -> Any:
    """Return what masked elements are stored as, or None if nothing would mark them as missing.

    ``fill_value`` is the caller's, if any. A fill value of zero is every writer's default.
    """
    layout = layout_of(node)
    if fill_value is not None:
        return fill_value
    if missing_value is not None:
        return missing_value
    if layout.has_fill and layout.fill[0] != np.zeros(1, layout.dtype)[0]:
        return layout.fill[0] if layout.dtype.kind != "O" else None
    if layout.dtype.kind in "fc":
        return np.nan
    return layout.dtype.type("NaT", "s") if layout.dtype.kind in "mM" else None
