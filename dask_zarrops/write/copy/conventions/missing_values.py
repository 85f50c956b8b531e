"""xarray's missing values, which HDF5 and the two Zarr formats each keep in another place."""

from collections.abc import Collection

from dask_zarrops.storage.hierarchy import Container
from dask_zarrops.storage.metadata.cf import (
    FILL,
    changes_numbers,
    lost_precisions,
    with_missing_value,
)
from dask_zarrops.storage.metadata.nodes import with_attributes
from dask_zarrops.write.copy.draft import Draft


def keep_missing_values(draft: Draft, exempt: Collection[str]) -> None:
    """``exempt`` are arrays of other conventions, whose fill value is an ordinary value."""
    source = draft.source
    if source.container is Container.ZARR and draft.zarr_format == source.zarr_format:
        return
    has_names = any(node.dimension_names for node in source.nodes.values())
    for path, packing in source.packings.items():
        if path in exempt or not _is_variable(draft, path, has_names):
            continue
        node = draft.nodes[path]
        if node.zarr_format == 2 and not node.document["shape"]:
            node = with_attributes(node, {**node.attributes, "_ARRAY_DIMENSIONS": []})
        draft.nodes[path] = node
        try:
            if node.zarr_format == 3 or "fill_value" not in draft.changes:
                draft.nodes[path] = with_missing_value(node, packing.get(FILL))
        except (TypeError, ValueError, OverflowError):
            draft.report(path, f"its missing value, {packing.get(FILL)!r}")
        for what in lost_precisions(packing):
            draft.report(path, what)


def _is_variable(draft: Draft, path: str, has_names: bool) -> bool:
    """Whether xarray could have read it. It opens only groups, and only if all their axes have names."""
    source = draft.source
    node, packing = source.nodes[path], source.packings[path]
    if source.container is Container.NETCDF:
        return True
    if source.container is Container.HDF5:
        return FILL in packing and node.dimension_names is not None
    if node.document["shape"]:
        is_named = None not in (node.dimension_names or (None,))
    else:
        is_named = "_ARRAY_DIMENSIONS" in node.attributes or node.zarr_format == 3
    if not path:
        return is_named and bool(changes_numbers(packing, node.zarr_format))
    return is_named and (has_names or _has_only_scalars(draft))


def _has_only_scalars(draft: Draft) -> bool:
    return not any(array.layout.shape for array in draft.source.arrays.values())
