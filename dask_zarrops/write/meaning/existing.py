"""Making values fit an array that exists: its order of dimensions, its packing, its missing value."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_zarrops.errors import TargetError
from dask_zarrops.frontends.opening import Opened, decoded
from dask_zarrops.kernels.blocks import Block, DType, HostArray, to_host
from dask_zarrops.kernels.casts import LossyCastError, cast
from dask_zarrops.plan.expressions import Operation
from dask_zarrops.storage.metadata.cf import Packing, missing_values_in, scaling_in
from dask_zarrops.storage.metadata.packed import Packed
from dask_zarrops.write.chunking import Names
from dask_zarrops.write.meaning.metadata import SourceMetadata


@dataclass(frozen=True)
class Packer:
    """Turns a block of real values into stored ones, as xarray does, but refuses what does not fit."""

    dtype: DType
    packing: Packing
    refuses_missing_values: bool = True
    """Whether a number that would be read back as missing is an error."""

    def __call__(self, block: Block) -> HostArray:
        """Masked elements stay masked."""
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
        meant = (
            np.dtype(f"{kind}{self.dtype.itemsize}")
            if kind and self.dtype.kind in "iu"
            else self.dtype
        )
        try:
            return cast(numbers, meant).view(self.dtype)
        except LossyCastError:
            raise LossyCastError(
                f"the values do not all fit the target, which stores {meant} with a scale of "
                f"{scale} and an offset of {offset}"
            ) from None


def in_order_of(source: Opened, names: Names | None, target_names: Names | None) -> Opened:
    """Return the source with its axes in the target's order, where both name the same dimensions."""
    if not (names and target_names) or len(names) != len(target_names) or names == target_names:
        return source
    if set(names) == set(target_names) - {None} and len(set(names)) == len(names):
        reordered = source.with_axes([names.index(name) for name in target_names])
        return replace(reordered, packing=source.packing)
    if any(
        name and name != other and name in target_names for name, other in zip(names, target_names)
    ):
        raise TargetError(f"the array has the dimensions {names}, but its place has {target_names}")
    return source


def as_stored_by(
    target: Packed, dtype: DType, source: Opened, metadata: SourceMetadata, decode: bool | None
) -> Opened:
    """Return the source as the values that the target has to store for them to mean the same."""
    packing = target.attributes if target.changes else {}
    if decode is False or source.dtype.kind not in "biuf" or dtype.kind not in "iuf":
        return source
    if metadata.packing is None and not decode:
        return _bare_values(target, dtype, source)
    source_packing = Packed(target.label, metadata.packing or {})
    if _meaning_of(source_packing.attributes) == _meaning_of(packing):
        return source
    source = decoded(replace(source, packing=source_packing), None)
    return _through(Packer(dtype, packing), source) if packing else source


def check_times(
    source: Opened, metadata: SourceMetadata, dtype: DType, attributes: dict[str, Any], label: str
) -> None:
    """Raise if the target counts time in other units or from another date than the source does."""
    units, theirs = attributes.get("units"), metadata.attributes.get("units")
    is_dates = source.dtype.kind in "mM" and dtype.kind not in "mM" and units is not None
    counts_otherwise = theirs is not None and " since " in str(units) and theirs != units
    if is_dates or counts_otherwise:
        raise TargetError(
            f"{label} stores times as numbers of {units!r}, and the source does not; let xarray "
            "convert them, with its own to_zarr and region="
        )


def _bare_values(target: Packed, dtype: DType, source: Opened) -> Opened:
    """An array without metadata is taken as stored values only where it cannot be real ones."""
    if scaling_in(target.attributes) and not (source.dtype == dtype and dtype.kind in "iu"):
        raise TargetError(
            f"{target.label} is packed ({target.changes}), and a bare {source.dtype} array does not "
            "say whether it is; pass decode=True if it holds real values, to be packed, or "
            "decode=False if it holds stored ones"
        )
    if source.dtype.kind == "f" and dtype.kind != "f" and target.changes:
        return _through(Packer(dtype, target.attributes, refuses_missing_values=False), source)
    return source


def _meaning_of(packing: Packing) -> tuple[object, ...]:
    return scaling_in(packing), set(missing_values_in(packing))


def _through(packer: Packer, source: Opened) -> Opened:
    return source.mapped(Operation(packer, "pack"), packer.dtype)
