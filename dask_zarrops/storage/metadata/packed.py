"""An array whose stored values need a scale, an offset or a mask to become real ones."""

from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from typing import Any

from dask_zarrops.errors import ChunkError, SourceError
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.metadata.cf import (
    FILL,
    GDAL_MARK,
    Packing,
    fill_marks_missing,
    is_nan,
    packing_of,
    scaling_in,
)
from dask_zarrops.storage.metadata.listed import listed_node
from dask_zarrops.storage.metadata.nodes import Node, read_node
from dask_zarrops.storage.metadata.ome import image_in

_MAX_LEVEL_DEPTH = 2
"""An image's levels are its members, or are one group further down, as in ``scale0/image``."""


@dataclass(frozen=True, eq=False)
class Packed:
    label: str
    attributes: Packing
    zero_fill_is_data: bool = False
    """Whether a missing value of zero may be only format 2's default, and so alone masks nothing."""

    @classmethod
    def at(cls, location: Location, node: Node) -> "Packed":
        """Return what a Zarr array's metadata says. In OME-Zarr and VCF-Zarr the fill value is data."""
        packing = packing_of(node)
        is_masked_by_xarray = node.zarr_format == 2 and GDAL_MARK not in node.attributes
        if not is_masked_by_xarray or is_nan(packing.get(FILL, float("nan"))):
            return cls(location.label, packing)
        if _is_ome_or_vcf(location, node):
            return cls(location.label, packing_of(node, by_fill=False))
        # xarray consolidates what it writes, and stores a zero there only as a missing value.
        is_default = fill_marks_missing(node) and packing[FILL] == 0 and not listed_node(location)
        return cls(location.label, packing, zero_fill_is_data=bool(is_default))

    @property
    def changes(self) -> str:
        """The attributes that make real values differ from stored ones, for a message."""
        entries = scaling_in(self.attributes)
        for name in (FILL, "missing_value"):
            value = self.attributes.get(name, float("nan"))
            if not (is_nan(value) or (name == FILL and self.zero_fill_is_data)):
                entries[name] = value
        return ", ".join(f"{name}={value}" for name, value in entries.items())

    @property
    def is_deliberate(self) -> bool:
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


def _is_ome_or_vcf(location: Location, node: Node) -> bool:
    """Whether the array is an image's level or a field of variants, although it names its dimensions."""
    is_in_a_group = False
    for above, path in islice(location.ancestors(), _MAX_LEVEL_DEPTH):
        with suppress(ChunkError, SourceError):
            if group := read_node(above):
                is_in_a_group = True
                image = image_in(group.attributes, above.label)
                if "vcf_zarr_version" in group.attributes or (image and path in image.levels):
                    return True
    return not is_in_a_group and (node.dimension_names or [""])[0] == "variants"
