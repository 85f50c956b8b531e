"""Opening netCDF files with xarray, and combining several as ``open_mfdataset`` does."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np

from dask_zarrops.errors import SourceError, SourceNotFoundError
from dask_zarrops.frontends.datasets import in_stored_chunks
from dask_zarrops.frontends.graph.vocabulary import some_of
from dask_zarrops.storage.metadata.cf import packing_in


def opened_raw(path: str) -> Any:
    """Return a file's Dataset, with nothing decoded."""
    try:
        return import_module("xarray").open_dataset(path, decode_cf=False)
    except ImportError as error:
        raise SourceError(f"{path} is read by xarray: install the netcdf extra") from error
    except FileNotFoundError:
        raise SourceNotFoundError(f"there is no file at {path}") from None
    except Exception as error:  # Each engine has exceptions of its own.
        raise SourceError(f"xarray cannot open {path}: {error}") from error


def groups_in(path: str) -> list[str]:
    """Return the groups below a file's root, which a Dataset leaves out."""
    return [
        name for name in import_module("xarray").open_groups(path, decode_cf=False) if name != "/"
    ]


def combined(paths: Sequence[str]) -> Any:
    """Return the files as one Dataset. A variable stays packed if every file packs it alike."""
    raw = {path: opened_raw(path) for path in paths}
    if len(raw) < len(paths):
        raise SourceError(f"{next(p for p in paths if paths.count(p) > 1)} is listed twice")
    stays_packed = dict.fromkeys(_packed_alike(raw), False)
    parts = {path: _decoded(path, dataset, stays_packed) for path, dataset in raw.items()}
    _check_units(parts)
    try:
        return _joined(list(parts.values()))
    except ValueError as error:
        for one, other in pairwise(sorted(parts, key=lambda path: _corner(parts[path]))):
            try:
                _joined([parts[one], parts[other]])
            except ValueError as cause:
                raise SourceError(f"{one} and {other} overlap or disagree: {cause}") from None
        raise SourceError(f"{some_of(paths)} do not fit together: {error}") from None


def _packed_alike(files: Mapping[str, Any]) -> Iterator[str]:
    """Yield the variables that can be joined as they are stored. Coordinates and dates cannot."""
    packings: dict[str, set[str]] = {}
    decoded = set()
    for dataset in files.values():
        for name, variable in dataset.variables.items():
            packings.setdefault(name, set()).add(repr((variable.dtype, packing_in(variable.attrs))))
            is_dates = " since " in str(variable.attrs.get("units"))
            if is_dates or name in dataset.indexes or variable.dtype.kind not in "iuf":
                decoded |= {name, str(variable.attrs.get("bounds"))}
    return (name for name, kinds in packings.items() if len(kinds) == 1 and name not in decoded)


def _decoded(path: str, dataset: Any, mask_and_scale: Mapping[str, bool]) -> Any:
    try:
        dataset = import_module("xarray").decode_cf(
            dataset, mask_and_scale=mask_and_scale, decode_timedelta=False
        )
    except ValueError as error:
        raise SourceError(f"xarray cannot decode {path}: {error}") from error
    lazy = {
        n: in_stored_chunks(v) for n, v in dataset.variables.items() if n not in dataset.indexes
    }
    return dataset.assign(lazy).set_coords(list(dataset.coords))


def _check_units(parts: Mapping[str, Any]) -> None:
    """xarray would give the first file's units to all the values."""
    first: dict[str, tuple[str, str]] = {}
    for path, dataset in parts.items():
        for name, variable in dataset.variables.items():
            if "units" in variable.attrs:
                units = str(variable.attrs["units"])
                earlier, expected = first.setdefault(name, (path, units))
                if units != expected:
                    raise SourceError(
                        f"{name} is in {expected!r} in {earlier}, but in {units!r} in {path}"
                    )


def _joined(datasets: list[Any]) -> Any:
    """Unlike xarray's default, it never fills in values where the files' coordinates differ."""
    options = {"data_vars": "all", "coords": "different", "compat": "no_conflicts"}
    whole = import_module("xarray").combine_by_coords(
        datasets, join="exact", combine_attrs="override", **options
    )
    for name, index in whole.indexes.items():
        longest = max(dataset.sizes.get(name, 0) for dataset in datasets)
        if len(index) > longest and not index.is_unique:
            raise ValueError(f"{name} has {index[index.duplicated()][0]} twice")
    return whole


def _corner(dataset: Any) -> list[Any]:
    """Return where a file begins, by which files that follow each other can be found."""
    firsts = (np.asarray(index[:1]) for _, index in sorted(dataset.indexes.items()))
    return [(first.dtype.kind, first.tolist()) for first in firsts]
