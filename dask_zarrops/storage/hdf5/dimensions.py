"""Names for the axes of a plain HDF5 group's datasets, from their labels and dimension scales."""

from collections import Counter
from collections.abc import Mapping
from typing import Any


def dimension_names(datasets: Mapping[str, Any], names_all: bool) -> dict[str, list[str]]:
    """Return the names of the datasets that have any, and with ``names_all`` of every dataset.

    xarray opens a group only if every axis has a name, and each name one length. So with
    ``names_all``, an axis without a name of its own gets one for its length, as in netCDF.
    """
    coordinates = filter(_is_coordinate, datasets.values())
    lengths = {_last_name(coordinate): coordinate.shape[0] for coordinate in coordinates}
    # No axis may have the name of a scalar, and none has this length.
    lengths |= {
        path.rpartition("/")[2]: -1 for path, dataset in datasets.items() if not dataset.ndim
    }
    names = {}
    for path, dataset in datasets.items():
        labels = [_label_of(dataset, axis) for axis in range(dataset.ndim)]
        if names_all:
            names[path] = _completed(labels, dataset.shape, lengths)
        elif any(labels):
            names[path] = [name or f"dim_{axis}" for axis, name in enumerate(labels)]
    return names


def has_scales(dataset: Any) -> bool:
    return dataset.is_scale or "DIMENSION_LIST" in dataset.attrs


def _completed(labels: list[str], shape: tuple[int, ...], lengths: dict[str, int]) -> list[str]:
    """Give every axis a name. ``lengths`` has those that are taken, and gets the new ones."""
    names: list[str] = []
    uses = Counter[int]()
    for name, length in zip(labels, shape):
        if not name or name in names or lengths.setdefault(name, length) != length:
            name = f"phony_dim_{length}" + (f"_{uses[length]}" if uses[length] else "")
            uses[length] += 1
        names.append(name)
    return names


def _label_of(dataset: Any, axis: int) -> str:
    """Return an axis's label, or as in netCDF the name of its scale."""
    dimension = dataset.dims[axis]
    if dimension.label:
        return str(dimension.label)
    if _is_coordinate(dataset):
        return _last_name(dataset)
    return _last_name(dimension[0]) if len(dimension) else ""


def _is_coordinate(dataset: Any) -> bool:
    return dataset.is_scale and dataset.ndim == 1


def _last_name(dataset: Any) -> str:
    return str(dataset.name).rpartition("/")[2]
