"""Option values as people type them. Each parser raises BadParameter with what was expected."""

import json
import os
from pathlib import Path
from typing import Any

from click import BadParameter

from dask_zarrops.errors import SourceNotFoundError

WHERE_TAKES = (
    "--where takes DIMENSION=MASK, in which MASK is the path of a 1-D array of booleans or indices, "
    "in Zarr, HDF5 or a .npy file, and not an expression"
)
_METADATA_FILES = "zarr.json", ".zarray", ".zgroup", ".zmetadata"


def check_source(text: str) -> None:
    """Raise for a mistyped local path now, not after a second of imports."""
    path = Path(os.path.expanduser(text))
    is_for_the_opener = (
        "://" in text or "*" in text or ".." in path.parts or path.name.startswith((".z", "zarr."))
    )
    if is_for_the_opener or os.path.lexists(path):
        return
    nearest = next(filter(os.path.exists, path.parents), path)
    is_in_zarr = any(os.path.exists(nearest / name) for name in _METADATA_FILES)
    if not (os.path.isfile(nearest) or is_in_zarr):  # There, the opener lists the members.
        raise SourceNotFoundError(f"there is no file or folder at {os.path.abspath(path)}")


def number(text: str) -> int | float:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            pass
    raise BadParameter(f"{text!r} is not a number")


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.strip().strip("[]()").split(",") if item.strip()]


def numbers(text: str) -> list[int | float]:
    return [number(item) for item in _items(text)]


def bins(text: str) -> Any:
    values = numbers(text)
    return values[0] if len(values) == 1 else values


def shape(text: str) -> tuple[int, ...] | dict[str, int]:
    is_named = "=" in text
    items = [item.rpartition("=") for item in _items(text if is_named else text.replace("x", ","))]
    names, sizes = [name.strip() for name, _, _ in items], [size.strip() for *_, size in items]
    are_sizes = all(size == "-1" or (size.isdecimal() and int(size) > 0) for size in sizes)
    if not (sizes and are_sizes) or (is_named and not all(names)):
        raise BadParameter(f"{text!r} is not a shape such as 64,128,128 or time=-1,lat=30")
    return dict(zip(names, map(int, sizes))) if is_named else tuple(map(int, sizes))


def axes(text: str) -> list[int | str]:
    return [int(item) if item.removeprefix("-").isdecimal() else item for item in _items(text)]


def region(text: str) -> tuple[Any, ...]:
    def entry(item: str) -> Any:
        if item == "...":
            return ...
        if ":" not in item:
            return int(item)
        return slice(*(int(end) if end.strip() else None for end in item.split(":")))

    try:
        return tuple(map(entry, _items(text)))
    except (ValueError, TypeError):
        raise BadParameter(f"{text!r} is not a region such as 0:100,:,5") from None


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise BadParameter("expected NAME=VALUE")
    return name, value


def mask(text: str) -> tuple[str, str]:
    try:
        return pair(text)
    except BadParameter:
        raise BadParameter(WHERE_TAKES) from None


def storage_options(pairs: tuple[tuple[str, str], ...]) -> dict[str, Any] | None:
    """Parse ``--storage-option``.

    Values stay text, as keys made of digits must, unless they are JSON booleans or objects.
    """
    options = {}
    for name, value in pairs:
        is_json = value in ("true", "false") or value.startswith("{")
        options[name] = json.loads(value) if is_json else value
    return options or None
