"""An array whose stored values need a scale, an offset or a mask to become real ones."""

from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from dask_zarrops.errors import ChunkError, SourceError
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.metadata.cf import (
    FILL,
    GDAL_MARK,
    Packing,
    changes_numbers,
    is_nan,
    packing_of,
)
from dask_zarrops.storage.metadata.nodes import Node, read_node
from dask_zarrops.storage.metadata.ome import image_in

_MAX_LEVEL_DEPTH = 2
"""An image's levels are its members, or are one group further down, as in ``scale0/image``."""


@dataclass(frozen=True, eq=False)
class Packed:
    label: str
    attributes: Packing
    zarr_format: int | None = None
    """Given if a fill value of zero may be only the format's default."""

    @classmethod
    def at(cls, location: Location, node: Node) -> "Packed":
        """Return what a Zarr array's metadata says. In OME-Zarr and VCF-Zarr the fill value is data."""
        packing = packing_of(node)
        if GDAL_MARK in node.attributes:
            return cls(location.label, packing)
        is_masked_by_fill = node.zarr_format == 2 and not is_nan(packing.get(FILL, float("nan")))
        if is_masked_by_fill and _is_of_another_convention(location, node):
            packing = packing_of(node, by_fill=False)
        return cls(location.label, packing, node.zarr_format)

    @property
    def changes(self) -> str:
        """The attributes that make real values differ from stored ones, for a message."""
        return ", ".join(changes_numbers(self.attributes, self.zarr_format))

    @property
    def is_meant(self) -> bool:
        """Whether a writer chose it: it changes numbers, or marks NaN as xarray does for all floats."""
        return bool(self.changes) or is_nan(self.attributes.get(FILL))

    def variable_of(self, stored: Any) -> Any:
        """xarray's variable for these stored values, which decodes them when they are asked for."""
        try:
            xarray = import_module("xarray")
        except ImportError as error:
            raise SourceError(
                f"{self.label} is packed ({self.changes}), and its real values need xarray: install "
                "the netcdf extra, or pass decode=False for the stored values"
            ) from error
        names = [f"dim_{axis}" for axis in range(stored.ndim)]
        dataset = xarray.Dataset({"packed": (names, stored, self.attributes)})
        return xarray.decode_cf(dataset)["packed"].variable


def _is_of_another_convention(location: Location, node: Node) -> bool:
    """Both may name their dimensions as xarray does, without meaning what xarray makes of that."""
    if (node.dimension_names or [""])[0] == "variants":
        return True
    path = ""
    for _ in range(_MAX_LEVEL_DEPTH):
        if (above := location.parent()) is None:
            break
        location, path = above[0], f"{above[1]}/{path}".strip("/")
        with suppress(ChunkError, SourceError):
            attributes = group.attributes if (group := read_node(location)) else {}
            image = image_in(attributes, location.label)
            if "vcf_zarr_version" in attributes or (image and path in image.levels):
                return True
    return False
