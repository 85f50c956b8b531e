"""Making values fit an array that exists: its order of dimensions, its packing, its missing value."""

from dataclasses import replace
from typing import Any

from dask_zarrops.errors import TargetError
from dask_zarrops.frontends.opening import Opened, decoded
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.plan.expressions import Operation
from dask_zarrops.storage.metadata.cf import Packing, missing_values_in, scaling_in
from dask_zarrops.storage.metadata.packed import Packed
from dask_zarrops.write.chunking import Names
from dask_zarrops.write.meaning.metadata import SourceMetadata
from dask_zarrops.write.meaning.packing import Packer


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
    units, source_units = attributes.get("units"), metadata.attributes.get("units")
    is_dates = source.dtype.kind in "mM" and dtype.kind not in "mM" and units is not None
    counts_otherwise = (
        source_units is not None and " since " in str(units) and source_units != units
    )
    if is_dates or counts_otherwise:
        raise TargetError(
            f"{label} stores times as numbers of {units!r}, and the source does not; let xarray "
            "convert them, with its own to_zarr and region="
        )


def _bare_values(target: Packed, dtype: DType, source: Opened) -> Opened:
    """Return a source without metadata as stored values, or raise if it could hold real ones."""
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
