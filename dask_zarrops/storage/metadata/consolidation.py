"""Consolidated metadata: a group's copy of all the metadata beneath it."""

import json
import os
from collections.abc import Iterator

from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.metadata.nodes import Node, group_node, members, read_node


def is_consolidated(location: Location, group: Node) -> bool:
    if group.zarr_format == 3:
        return bool(group.document.get("consolidated_metadata"))
    return location.get(".zmetadata") is not None


def consolidated(nodes: dict[str, Node]) -> Node:
    """The root of a hierarchy, with a copy of every node's metadata as zarr consolidates it."""
    root = nodes[""]
    plain = {
        path: node if node.is_array else group_node(node.zarr_format, node.attributes)
        for path, node in nodes.items()
        if node.zarr_format == root.zarr_format
    }
    if root.zarr_format == 3:
        inner = {path: node.document for path, node in plain.items() if path}
        listing = {"kind": "inline", "must_understand": False, "metadata": inner}
        return Node({**root.document, "consolidated_metadata": listing}, False)
    documents = {
        f"{path}/{key}".lstrip("/"): json.loads(data)
        for path, node in plain.items()
        for key, data in node.objects().items()
    }
    return Node(root.document, False, {"metadata": documents, "zarr_consolidated_format": 1})


def refresh_above(target: Location, parents: tuple[Location, ...]) -> None:
    """Update the groups above a changed node, since a reader trusts their copy over the node's own."""
    for group in _groups_above(target) if isinstance(target, LocalBackend) else reversed(parents):
        # Another write may finish meanwhile, so go on until what is stored is what is there.
        for _ in range(5):
            node = read_node(group)
            if node is None or node.is_array or not is_consolidated(group, node):
                break
            key, data = consolidated({"": node, **members(group)}).objects().popitem()
            if group.get(key) == data:
                break
            with group.uploads("") as uploads:
                uploads.put(key, data)


def _groups_above(folder: LocalBackend) -> Iterator[LocalBackend]:
    while (above := os.path.dirname(folder.path)) != folder.path:
        folder = LocalBackend(above)
        if not any(os.path.isfile(os.path.join(above, name)) for name in ("zarr.json", ".zgroup")):
            return
        yield folder
