"""Opening netCDF files with xarray, and combining several as ``open_mfdataset`` does."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
from dask.base import tokenize

from dask_zarrops.errors import SourceError, SourceNotFoundError
from dask_zarrops.frontends.datasets import in_stored_chunks
from dask_zarrops.frontends.graph.vocabulary import some_of
from dask_zarrops.storage.backends.spans import FileStamp
from dask_zarrops.storage.metadata.cf import packing_in

NETCDF_3 = b"CDF\1", b"CDF\2", b"CDF\5"


def opened_raw(path: str) -> Any:
    """Return a file's Dataset, with nothing decoded."""
    try:
        dataset = import_module("xarray").open_dataset(path, decode_cf=False)
        _check_whole(path, dataset)
    except ImportError as error:
        raise SourceError(f"{path} is read by xarray: install the netcdf extra") from error
    except FileNotFoundError:
        raise SourceNotFoundError(f"there is no file at {path}") from None
    except Exception as error:  # Each engine has exceptions of its own.
        raise SourceError(f"xarray cannot open {path}: {error}") from error
    return dataset


def _check_whole(path: str, dataset: Any) -> None:
    """Raise if a netCDF-3 file is cut short. netCDF's own library would read zeros past its end."""
    with open(path, "rb") as file:
        signature = file.read(4)
    if signature in NETCDF_3 and os.path.getsize(path) < dataset.nbytes:
        raise OSError("it is cut short")
    if signature in NETCDF_3[:2]:  # SciPy does not know the third kind.
        import_module("scipy.io").netcdf_file(path).close()


def groups_in(path: str) -> list[str]:
    """Return the groups below a file's root, which a Dataset leaves out."""
    groups = import_module("xarray").open_groups(path, decode_cf=False)
    for dataset in groups.values():
        dataset.close()
    return [name for name in groups if name != "/"]


def combined(paths: Sequence[str], open_files: ExitStack) -> Any:
    """Return the files as one Dataset. A variable stays packed if every file packs it alike."""
    if len(set(paths)) < len(paths):
        raise SourceError(f"{next(p for p in paths if paths.count(p) > 1)} is listed twice")
    if folders := list(filter(os.path.isdir, paths)):
        raise SourceError(
            f"{folders[0]} is a folder, and only netCDF files are combined; copy Zarr stores one "
            "at a time, or combine them with xarray and pass the Dataset to zo.copy"
        )
    raw = {path: open_files.enter_context(opened_raw(path)) for path in paths}
    mask_and_scale = dict.fromkeys(_packed_alike(raw), False)
    parts = {path: _decoded(path, dataset, mask_and_scale) for path, dataset in raw.items()}
    _check_same_units(parts)
    _check_apart(parts)
    try:
        return _joined(list(parts.values()))
    except ValueError as error:
        for one, other in pairwise(sorted(parts, key=lambda path: _corner(parts[path]))):
            try:
                _joined([parts[one], parts[other]])
            except ValueError as cause:
                odd = parts[one].keys() ^ parts[other].keys()
                why = f"only one of them has {min(odd)}" if odd else cause
                raise SourceError(f"{one} and {other} overlap or disagree: {why}") from None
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
    # Resuming goes by these names. Some releases of xarray would give each opening other ones.
    stamp = FileStamp.of(path)
    token = tokenize(os.path.abspath(path), stamp.size, stamp.modified_ns, dict(mask_and_scale))
    lazy = {
        name: in_stored_chunks(variable, f"zarr-file-{tokenize(token, name)}")
        for name, variable in dataset.variables.items()
        if name not in dataset.indexes
    }
    return dataset.assign(lazy).set_coords(list(dataset.coords))


def _check_same_units(parts: Mapping[str, Any]) -> None:
    """Raise if units or calendars differ. xarray would give the first file's units to all values."""
    first: dict[str, tuple[str, str]] = {}
    for path, dataset in parts.items():
        for name, units in _units_in(dataset).items():
            earlier, expected = first.setdefault(name, (path, units))
            if units != expected:
                raise SourceError(
                    f"{name} is in {expected!r} in {earlier}, but in {units!r} in {path}"
                )


def _units_in(dataset: Any) -> dict[str, str]:
    units = {}
    for name, variable in dataset.variables.items():
        if "units" in variable.attrs:
            units[name] = str(variable.attrs["units"])
    for name, index in dataset.indexes.items():
        if index.dtype.kind == "M" or hasattr(index, "calendar"):
            units[name] = f"{getattr(index, 'calendar', 'NumPy')} dates"
    return units


def _check_apart(parts: Mapping[str, Any]) -> None:
    """Raise if two files of the same variables begin at one place. xarray would drop one of them."""
    first: dict[object, str] = {}
    for path, dataset in parts.items():
        earlier = first.setdefault((frozenset(dataset), repr(_corner(dataset))), path)
        if earlier != path:
            raise SourceError(
                f"{earlier} and {path} overlap or disagree: they have the same variables, "
                "and no coordinate along a dimension puts one after the other"
            )


def _joined(datasets: list[Any]) -> Any:
    """Combine them by their coordinates. Unlike xarray's default, it never fills in values."""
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
