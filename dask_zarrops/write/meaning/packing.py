"""Packing real values as an array that exists stores them."""

from dataclasses import dataclass

import numpy as np

from dask_zarrops.kernels.blocks import Block, DType, HostArray, to_host
from dask_zarrops.kernels.casts import LossyCastError, cast
from dask_zarrops.storage.metadata.cf import Packing, missing_values_in


@dataclass(frozen=True)
class Packer:
    """Turns a block of real values into stored ones, as xarray does, but refuses what does not fit."""

    dtype: DType
    packing: Packing
    refuses_missing_values: bool = True
    """Whether a number that would be read back as missing is an error."""

    def __call__(self, block: Block) -> HostArray:
        """Return the block's stored values. Masked elements stay masked."""
        block = to_host(block)
        values, masked = np.asarray(np.ma.getdata(block)), np.ma.getmaskarray(block)
        is_nan, missing_values = np.isnan(values) & ~masked, missing_values_in(self.packing)
        if is_nan.any() and not missing_values and self.dtype.kind != "f":
            raise LossyCastError(
                f"a value is NaN, and the {self.dtype} target has no missing value"
            )
        is_number = ~(is_nan | masked)
        numbers = self._packed(values[is_number])
        if self.refuses_missing_values and np.isin(numbers, missing_values).any():
            raise LossyCastError("a value would be stored as the target's missing value")
        stored = np.zeros(values.shape, self.dtype)
        stored[is_number] = numbers
        if is_nan.any():
            stored[is_nan] = cast(
                np.array([missing_values[0] if missing_values else np.nan]), self.dtype
            )
        return np.ma.masked_array(stored, masked) if masked.any() else stored

    def _packed(self, numbers: HostArray) -> HostArray:
        scale, offset = self.packing.get("scale_factor", 1), self.packing.get("add_offset", 0)
        if (scale, offset) != (1, 0):
            numbers = (numbers.astype(float) - offset) / scale
            numbers = numbers if self.dtype.kind == "f" else np.rint(numbers)
        kind = {"true": "u", "false": "i"}.get(str(self.packing.get("_Unsigned")))
        meant = self.dtype
        if kind and self.dtype.kind in "iu":
            meant = np.dtype(f"{kind}{self.dtype.itemsize}")
        try:
            return cast(numbers, meant).view(self.dtype)
        except LossyCastError:
            raise LossyCastError(
                f"the values do not all fit the target, which stores {meant} with a scale of "
                f"{scale} and an offset of {offset}"
            ) from None
