"""Consolidated metadata: a group's copy of all the metadata beneath it."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from dask_zarrops.errors import ChunkError, SourceError, WriteError
from dask_zarrops.storage.backends.location import METADATA_KEYS, Location
from dask_zarrops.storage.metadata.nodes import (
    Document,
    Node,
    group_node,
    members,
    parsed,
    read_node,
)

_MAX_TRIES = 5


def is_consolidated(location: Location, group: Node) -> bool:
    if group.zarr_format == 3:
        return bool(group.document.get("consolidated_metadata"))
    return location.get(".zmetadata") is not None


def consolidated(nodes: dict[str, Node]) -> Node:
    """The root of a hierarchy, with a copy of every node's metadata as zarr consolidates it."""
    root = nodes[""]
    entries = _by_group(_entries(nodes, root.zarr_format))
    if root.zarr_format == 3:
        del entries[""]
        listing = {"kind": "inline", "must_understand": False, "metadata": entries}
        return Node({**root.document, "consolidated_metadata": listing}, False)
    return Node(root.document, False, {"metadata": entries, "zarr_consolidated_format": 1})


def refresh_above(changed: Location) -> None:
    """Update one member's entries in the groups above it, since readers trust those over its own."""

    @cache
    def changed_nodes() -> dict[str, Node]:
        root = read_node(changed)
        return {"": root, **({} if root.is_array else members(changed))} if root else {}

    between: dict[str, Node] = {}
    for group, node, path in _groups_above(changed):
        name = path.partition("/")[0]
        between = {_joined(name, inner): member for inner, member in between.items()}
        if is_consolidated(group, node):
            nodes = {_joined(path, inner): member for inner, member in changed_nodes().items()}
            _replace_entries(group, node.zarr_format, path, nodes, between)
        between[""] = node


def group_above(location: Location) -> tuple[Location, Node] | None:
    """Return the group that holds a location. Raises unless all the groups above can be read."""
    groups = [(group, node) for group, node, _ in _groups_above(location)]
    return groups[0] if groups else None


def _groups_above(location: Location) -> Iterator[tuple[Location, Node, str]]:
    """Yield each group above, nearest first, with its metadata and the location's path in it."""
    for group, path in location.ancestors():
        node = _node_unless_absent(group)
        if node is None or node.is_array:
            return
        yield group, node, path


def _node_unless_absent(location: Location) -> Node | None:
    """Return the metadata here, or None if there is none that a reader could use.

    S3 refuses to say that a key is absent to those who may list only some prefixes, so a listing decides.
    """
    try:
        return read_node(location)
    except SourceError:  # No reader opens such a group, so none can be misled by it.
        return None
    except ChunkError as refusal:
        with suppress(OSError):
            if (names := location.names()) and set(names).isdisjoint(METADATA_KEYS):
                return None
        raise WriteError(
            f"{refusal}. It may be a group whose consolidated metadata has to list what is written "
            "in it; allow reading or listing it, or pass an obstore store that starts at the target"
        ) from None


def _joined(prefix: str, path: str) -> str:
    return f"{prefix}/{path}".strip("/")


def _entries(nodes: dict[str, Node], zarr_format: int) -> dict[str, Document]:
    plain = {
        path: node if node.is_array else group_node(node.zarr_format, node.attributes)
        for path, node in nodes.items()
        if node.zarr_format == zarr_format
    }
    if zarr_format == 3:
        return {path: node.document for path, node in plain.items()}
    return {
        _joined(path, key): json.loads(data)
        for path, node in plain.items()
        for key, data in node.objects().items()
    }


def _by_group(entries: dict[str, Document]) -> dict[str, Document]:
    """Sort the entries so that each group's members are together, which zarr 3.1 needs."""
    paths = sorted(entries, key=lambda path: (path.count("/"), path.rpartition("/")[0]))
    return {path: entries[path] for path in paths}


def _replace_entries(
    group: Location, zarr_format: int, path: str, nodes: dict[str, Node], between: dict[str, Node]
) -> None:
    """Replace the entries under ``path`` by ``nodes``, and add any missing groups ``between``."""
    key = "zarr.json" if zarr_format == 3 else ".zmetadata"
    # A process that shares no lock with this one may store its own change over ours.
    with group.locked():
        for _ in range(_MAX_TRIES):
            document = parsed(group, key, group.get(key) or b"{}")
            listing = document.get("consolidated_metadata") if zarr_format == 3 else document
            if not isinstance(listing, dict) or not isinstance(listing.get("metadata"), dict):
                return
            old = listing["metadata"]
            kept = {k: v for k, v in old.items() if not f"{k}/".startswith(f"{path}/")}
            new = _entries(between, zarr_format) | kept | _entries(nodes, zarr_format)
            if json.dumps(new, sort_keys=True) == json.dumps(old, sort_keys=True):
                return
            listing["metadata"] = _by_group(new)
            with group.uploads("") as uploads:
                uploads.put(key, json.dumps(document, indent=2).encode())
