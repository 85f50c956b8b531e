"""What a source says of its own values, and the metadata of a new array that says the same."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dask_zarrops.storage.metadata.cf import FILL, Packing, fill_marks_missing, packing_of
from dask_zarrops.storage.metadata.derived import node_for
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Document, Node, with_attributes
from dask_zarrops.write.chunking import Names
from dask_zarrops.write.meaning.datasets import GroupRules
from dask_zarrops.write.meaning.missing import with_missing_value


@dataclass(frozen=True)
class SourceMetadata:
    """What a source says of its values: dimension names, packing and other attributes."""

    names: Names | None = None
    packing: Packing | None = None
    """Empty for real values. None for a bare array, which does not say whether it is packed."""
    attributes: Document = field(default_factory=dict)
    """As JSON, without the missing value."""
    lost: tuple[str, ...] = ()
    is_masked: bool = False
    """Whether it is a masked array."""

    def decoded(self) -> "SourceMetadata":
        """Return what is true of the source's real values."""
        packing = self.packing or {}
        attributes = {name: value for name, value in self.attributes.items() if name not in packing}
        return SourceMetadata(self.names, {}, attributes)

    def new_node(
        self, arguments: dict[str, Any], group_rules: GroupRules, shape: tuple[float, ...]
    ) -> tuple[Node, list[str]]:
        """Return the metadata for ``create_array``'s arguments, and what could not be kept.

        ``shape`` has NaN where the one among the arguments is only a stand-in.
        """
        extra_attributes = dict(arguments.get("attributes") or {})
        node = node_for(arguments | {"attributes": self.attributes | extra_attributes})
        if self.names == () and node.zarr_format == 2:
            node = with_attributes(node, {"_ARRAY_DIMENSIONS": [], **node.attributes})
        node = group_rules.applied_to(node, shape)
        keeps_fill = "fill_value" in arguments
        missing_value = packing_of(node, by_fill=False).get(FILL, (self.packing or {}).get(FILL))
        if missing_value is None and self.is_masked and node.dimension_names:
            missing_value = arguments.get("fill_value") or None
        if missing_value is None and fill_marks_missing(node) and layout_of(node).dtype.kind == "f":
            missing_value = None if keeps_fill else np.nan
        node, lost = with_missing_value(node, missing_value, keeps_fill)
        return node, [*self.lost, *lost]
