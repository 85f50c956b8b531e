"""Attributes from HDF5, netCDF and xarray, as JSON."""

from collections.abc import Collection, Mapping
from math import isfinite, isnan
from typing import Any

import numpy as np

from dask_zarrops.storage.metadata.nodes import Document


def as_json(
    attributes: Mapping[Any, Any], hidden: Collection[str] = (), strict: bool = False
) -> tuple[Document, list[str]]:
    """Return the attributes that JSON can hold, and a message for each of the others.

    With ``strict``, NaN and the infinities become text.
    """
    kept, lost = {}, []
    for name in attributes:
        if name in hidden:
            continue
        try:
            key, value = _text(name), _plain(attributes[name])
        except (TypeError, ValueError, OSError):
            lost.append(f"the attribute {name!r}, which JSON cannot hold")
            continue
        kept[key] = _finite(value) if strict else value
        if repr(kept[key]) != repr(value):
            lost.append(f"the attribute {name!r} has NaN or an infinity, which is now text")
    return kept, lost


def _text(value: Any) -> str:
    """Return a string as text. Raises if it is not UTF-8, which h5py gives as bytes or surrogates."""
    if not isinstance(value, bytes | str):
        raise TypeError(type(value))
    return (value if isinstance(value, bytes) else value.encode(errors="surrogateescape")).decode()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {_text(name): _plain(item) for name, item in value.items()}
    return value if value is None or isinstance(value, bool | int | float) else _text(value)


def _finite(value: Any) -> Any:
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, float) and not isfinite(value):
        return "NaN" if isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
