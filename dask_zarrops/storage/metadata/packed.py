"""An array whose stored values need a scale, an offset or a mask to become real ones."""

import warnings
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from dask_zarrops.errors import SourceError
from dask_zarrops.storage.metadata.cf import Packing, changes_numbers


@dataclass(frozen=True, eq=False)
class Packed:
    label: str
    attributes: Packing
    zarr_format: int | None = None

    @property
    def changes(self) -> str:
        return ", ".join(changes_numbers(self.attributes, self.zarr_format))

    def warn(self) -> None:
        if self.changes:
            warnings.warn(
                f"{self.label} is packed ({self.changes}), and these results are of the "
                "stored values; pass decode=True for the real ones, as xarray gives them, or "
                "decode=False to keep the stored ones without this warning",
                stacklevel=2,
            )

    def variable_of(self, stored: Any) -> Any:
        """xarray's variable for these stored values, which decodes them when they are asked for."""
        try:
            xarray = import_module("xarray")
        except ImportError as error:
            raise SourceError("decode=True needs xarray: install the netcdf extra") from error
        names = [f"dim_{axis}" for axis in range(stored.ndim)]
        dataset = xarray.Dataset({"packed": (names, stored, self.attributes)})
        return xarray.decode_cf(dataset)["packed"].variable
