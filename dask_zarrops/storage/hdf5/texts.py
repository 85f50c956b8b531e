"""HDF5's strings of variable length, alone or as columns of a table, as text that Zarr can hold."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.storage import grid

UNDECODABLE = "backslashreplace"
"""What becomes of bytes in a string that are not UTF-8."""
_VALUES_AT_ONCE = 1 << 18


def is_text(dtype: DType) -> bool:
    text = import_module("h5py").check_string_dtype(dtype)
    return text is not None and text.length is None


def text_columns(dtype: DType) -> list[str]:
    return [name for name in dtype.names or () if is_text(dtype[name])]


def zarr_dtype(dataset: Any) -> DType | None:
    """Return the dtype that holds its values, if there is one.

    A field has a fixed size in Zarr, so a column of text gets that of its longest string.
    """
    dtype = dataset.dtype
    if columns := text_columns(dtype):
        widths = dict.fromkeys(columns, 1)
        for table in _slabs_of(dataset):
            for name in columns:
                widths[name] = max([widths[name], *map(len, _decoded(table[name]).flat)])
        dtype = np.dtype([(n, f"U{widths[n]}" if n in widths else dtype[n]) for n in dtype.names])
    is_held = is_text(dtype) or not (dtype.hasobject or dtype.subdtype)
    return np.lib.format.drop_metadata(dtype) if is_held else None


def fill_of(dataset: Any, dtype: DType) -> Any:
    if text_columns(dataset.dtype):
        return np.zeros((), dtype)[()]
    fill = dataset.fillvalue
    if is_text(dataset.dtype):
        return fill.decode(errors=UNDECODABLE) if isinstance(fill, bytes) else fill or ""
    return fill


def decoded_dataset(dataset: Any) -> Any:
    """Return a dataset whose strings are read as text."""
    if text_columns(dataset.dtype):
        return _Table(dataset)
    return dataset.asstr("utf-8", UNDECODABLE) if is_text(dataset.dtype) else dataset


def has_undecodable_text(dataset: Any) -> bool:
    """Whether any of its strings is not UTF-8, which takes reading them all."""
    columns = [...] if is_text(dataset.dtype) else text_columns(dataset.dtype)
    try:
        for values in _slabs_of(dataset) if columns else ():
            for column in columns:
                _decoded(values[column], "strict")
    except UnicodeDecodeError:
        return True
    return False


@dataclass(frozen=True, eq=False)
class _Table:
    dataset: Any

    def __getitem__(self, index: tuple[slice, ...]) -> HostArray:
        table = self.dataset[(*index, ...)]
        for name in text_columns(self.dataset.dtype):
            table[name] = _decoded(table[name])
        return table


def _decoded(strings: HostArray, errors: str = UNDECODABLE) -> HostArray:
    texts = [string.decode(errors=errors) for string in strings.flat]
    return np.array(texts, object).reshape(strings.shape)


def _slabs_of(dataset: Any) -> Iterator[HostArray]:
    """Yield a dataset's values in parts. A chunk that cannot be read is left for its task to name."""
    unit = (1,) * dataset.ndim
    slab = dataset.chunks or grid.grown(unit, dataset.shape, np.dtype("u1"), _VALUES_AT_ONCE)
    for cells in grid.walk(grid.whole(dataset.shape), slab):
        with suppress(OSError):
            yield dataset[grid.spans_of(cells)]
