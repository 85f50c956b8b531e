"""Missing values and packing, which HDF5 and the two Zarr formats each keep in another place."""

from collections.abc import Collection
from typing import Any

import numpy as np

from dask_zarrops.storage.hierarchy import Container
from dask_zarrops.storage.metadata.cf import (
    FILL,
    fill_marks_missing,
    is_nan,
    lost_precisions,
    packing_of,
)
from dask_zarrops.storage.metadata.nodes import Node, with_attributes
from dask_zarrops.write.copy.draft import CopyDraft
from dask_zarrops.write.meaning.missing import with_missing_value


def keep_missing_values(draft: CopyDraft, exempt: Collection[str]) -> None:
    """Edit each array's metadata so that readers take the same values for missing.

    ``exempt`` are arrays of other conventions, whose fill value is an ordinary value.
    """
    source = draft.source
    is_same_format = source.container is Container.ZARR and draft.zarr_format == source.zarr_format
    names_scalars = not is_same_format and _scalars_are_variables(draft)
    for path, packed in source.packings.items():
        if path in exempt:
            continue
        node, missing_value = draft.nodes[path], _missing_value_for(draft, path, is_same_format)
        if names_scalars and node.zarr_format == 2 and not node.document["shape"]:
            node = with_attributes(node, {**node.attributes, "_ARRAY_DIMENSIONS": []})
        is_variable = node.dimension_names or not node.document["shape"] or fill_marks_missing(node)
        if not is_variable or (is_same_format and _is_marked_by(node, missing_value)):
            continue
        draft.nodes[path], lost = with_missing_value(
            node, missing_value, "fill_value" in draft.changes
        )
        for what in (*lost, *lost_precisions(packed.attributes)):
            draft.report(path, what)


def _missing_value_for(draft: CopyDraft, path: str, is_same_format: bool) -> Any:
    packed = draft.source.packings[path]
    missing_value = packed.attributes.get(FILL)
    if path:
        return missing_value
    if FILL in (draft.changes.get("attributes") or {}):
        return packing_of(draft.nodes[path], by_fill=False).get(FILL)
    # xarray opens only groups, so it has never masked a lone array's default fill value.
    return missing_value if packed.is_deliberate or is_same_format else None


def _is_marked_by(node: Node, missing_value: Any) -> bool:
    marked: Any = packing_of(node).get(FILL)
    return (is_nan(marked) and is_nan(missing_value)) or np.array_equal(marked, missing_value)


def _scalars_are_variables(draft: CopyDraft) -> bool:
    """Whether xarray reads the source's scalars. They have no names, so their neighbours tell."""
    source = draft.source
    if source.container is Container.NETCDF:
        return True
    has_only_scalars = not any(array.layout.shape for array in source.arrays.values())
    is_xarrays = has_only_scalars and source.container is Container.ZARR
    return is_xarrays or any(node.dimension_names for node in source.nodes.values())
