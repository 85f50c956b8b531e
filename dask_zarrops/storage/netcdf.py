"""netCDF's groups and variables as the nodes of a hierarchy, whichever library has read them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.storage.hierarchy import Hierarchy
from dask_zarrops.storage.metadata.attributes import as_json
from dask_zarrops.storage.metadata.cf import FILL, packing_in
from dask_zarrops.storage.metadata.nodes import Document, Node, group_node
from dask_zarrops.storage.metadata.packed import Packed


class Variable(NamedTuple):
    name: str
    """For messages."""
    dimensions: Iterable[str]
    attributes: Mapping[str, Any]


def netcdf_group(hierarchy: Hierarchy, name: str, attributes: Mapping[str, Any]) -> Node:
    return group_node(2, _attributes(hierarchy, name, attributes, ()))


def describe_variable(
    hierarchy: Hierarchy, path: str, document: Document, variable: Variable
) -> None:
    """Add the node and the packing of an array, given its format 2 metadata without attributes."""
    packing = packing_in(variable.attributes)
    hierarchy.packings[path] = Packed(hierarchy.arrays[path].location.label, packing)
    attributes = _attributes(hierarchy, variable.name, variable.attributes, (FILL, "missing_value"))
    if markers := _finite_markers(packing.get("missing_value", [])):
        attributes |= as_json({"missing_value": markers if len(markers) > 1 else markers[0]})[0]
    missing = np.asarray(packing.get("missing_value", 0))
    if missing.dtype.kind == "f" and np.isinf(missing).any():
        hierarchy.not_carried.append(
            f"{variable.name}: its missing_value of infinity, which JSON cannot hold"
        )
    attributes["_ARRAY_DIMENSIONS"] = list(variable.dimensions)
    hierarchy.nodes[path] = Node({**document, "attributes": attributes}, True)


def _finite_markers(markers: Any) -> list[Any]:
    """Return the missing values that JSON can hold. A NaN is missing even if it is not listed."""
    return [one for one in np.ravel(markers) if one.dtype.kind != "f" or np.isfinite(one)]


def _attributes(
    hierarchy: Hierarchy, name: str, originals: Any, hidden: tuple[str, ...]
) -> Document:
    attributes, lost = as_json(originals, hidden, strict=True)
    hierarchy.not_carried += [f"{name}: {what}" for what in lost]
    return attributes
