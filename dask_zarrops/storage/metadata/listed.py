"""Arrays and groups whose only metadata is their entry in a group's consolidated metadata.

zarr and xarray open such a store, which is what is left when hidden files are not uploaded.
"""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

from dask_zarrops.errors import ChunkError, SourceError
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.metadata.nodes import Document, Node, parsed

_MAX_LEVELS = 4
"""How far above an array its group is looked for."""


def listed_node(location: Location) -> Node | None:
    """Return what the nearest consolidated group above says is here, unless it has been deleted."""
    for group, path in islice(location.ancestors(), _MAX_LEVELS):
        with suppress(ChunkError, SourceError):
            if listed := listed_in(group):
                return None if _is_deleted(group, path, listed) else listed.get(path)
    return None


def listed_only(group: Location, known: Mapping[str, Node]) -> dict[str, Node]:
    """Return the members that a group lists, besides those that were found by their own metadata."""
    listed = listed_in(group)
    others = (path for path in listed if path not in known)
    return {path: listed[path] for path in others if not _is_deleted(group, path, listed)}


def _is_deleted(group: Location, path: str, listed: Mapping[str, Node]) -> bool:
    """Whether nothing at all is left of a member, in a store whose arrays have their own metadata."""
    member = group.child(path)
    if not (group.lacks(path) if isinstance(group, LocalBackend) else not member.names()):
        return False
    arrays = [other for other, node in listed.items() if node.is_array and other != path]
    if not arrays:
        return bool(group.names())  # Plain HTTP lists nothing, whatever is there.
    return any(group.get(f"{other}/{listed[other].marker}") is not None for other in arrays)


def listed_in(group: Location) -> dict[str, Node]:
    """Return the members in a group's consolidated metadata, by path."""
    if (data := group.get("zarr.json")) is not None:
        listing = parsed(group, "zarr.json", data).get("consolidated_metadata")
        return {
            path: Node(document, document.get("node_type") != "group")
            for path, document in _entries(listing).items()
        }
    data = group.get(".zmetadata")
    entries = {} if data is None else _entries(parsed(group, ".zmetadata", data))
    nodes = {}
    for key, document in entries.items():
        path, _, name = key.rpartition("/")
        if path and name in (".zarray", ".zgroup"):
            attributes = entries.get(f"{path}/.zattrs", {})
            nodes[path] = Node({**document, "attributes": attributes}, name == ".zarray")
    return nodes


def _entries(listing: object) -> dict[str, Document]:
    entries = listing.get("metadata") if isinstance(listing, dict) else None
    if not isinstance(entries, dict):
        return {}
    return {
        key: document
        for key, document in entries.items()
        if isinstance(document, dict) and ".." not in key.split("/") and not key.startswith("/")
    }
