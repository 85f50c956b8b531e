"""Zarr's metadata documents: reading them, and having zarr make and interpret them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import zarr
from zarr.core.buffer.cpu import buffer_prototype
from zarr.storage import MemoryStore, StorePath

from dask_zarrops.errors import SourceError
from dask_zarrops.storage.backends.location import Location, Readable, Request, is_work_file

Document: TypeAlias = dict[str, Any]

MAX_DEPTH = 64
"""How deep groups may lie within groups."""
_MAX_AXES = 64


@dataclass(frozen=True)
class Node:
    """An array's or a group's metadata, with the attributes inside for either format."""

    document: Document
    is_array: bool
    consolidated: Document | None = None
    """The ``.zmetadata`` to store with a format 2 group."""

    @property
    def zarr_format(self) -> Any:
        return self.document["zarr_format"]

    @property
    def attributes(self) -> Document:
        return self.document.get("attributes") or {}

    @property
    def dimension_names(self) -> tuple[str | None, ...] | None:
        names = self.document.get("dimension_names") or self.attributes.get("_ARRAY_DIMENSIONS")
        fits = isinstance(names, list | tuple) and len(names) == len(self.document.get("shape", ()))
        if names and fits and all(isinstance(name, str | None) for name in names):
            return tuple(names)
        return None

    @property
    def marker(self) -> str:
        return "zarr.json" if self.zarr_format == 3 else ".zarray" if self.is_array else ".zgroup"

    def objects(self) -> dict[str, bytes]:
        """The documents to store, with those that make it open last."""
        if self.zarr_format == 3:
            documents = {self.marker: self.document}
        else:
            rest = {name: value for name, value in self.document.items() if name != "attributes"}
            documents = {".zattrs": self.attributes, self.marker: rest}
            documents |= {".zmetadata": self.consolidated} if self.consolidated else {}
        return {key: json.dumps(value, indent=2).encode() for key, value in documents.items()}


def group_node(zarr_format: int, attributes: Document | None = None) -> Node:
    kind = {"node_type": "group"} if zarr_format == 3 else {}
    return Node({"zarr_format": zarr_format, **kind, "attributes": attributes or {}}, False)


def with_attributes(node: Node, attributes: Document) -> Node:
    return replace(node, document={**node.document, "attributes": attributes})


def read_node(location: Location) -> Node | None:
    for keys in (["zarr.json"], [".zarray", ".zgroup", ".zattrs"]):
        answers = location.fetch((Request(key), key) for key in keys)
        documents = {
            k: _metadata(location, k, bytes(data)) for data, k in answers if data is not None
        }
        if "zarr.json" in documents:
            return Node(documents["zarr.json"], documents["zarr.json"].get("node_type") != "group")
        for marker in (".zarray", ".zgroup"):
            if marker in documents:
                document = {**documents[marker], "attributes": documents.get(".zattrs", {})}
                return Node(document, marker == ".zarray")
    return None


def parsed(location: Readable, key: str, data: bytes) -> Document:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{key} in {location.label} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise SourceError(f"{key} in {location.label} is not Zarr metadata")
    return document


def _metadata(location: Location, key: str, data: bytes) -> Document:
    document = parsed(location, key, data)
    if key == ".zattrs":
        return document
    problem = f"{key} in {location.label} is not Zarr metadata"
    if document.get("zarr_format") != (3 if key == "zarr.json" else 2):
        raise SourceError(f"{problem}: its zarr_format is {document.get('zarr_format')!r:.40}")
    if not isinstance(document.get("attributes") or {}, dict):
        raise SourceError(f"{problem}: its attributes are not an object")
    if key == ".zarray" or (key == "zarr.json" and document.get("node_type") != "group"):
        shape = document.get("shape")
        if not isinstance(shape, list) or len(shape) > _MAX_AXES or not all(map(_is_length, shape)):
            raise SourceError(f"{problem}: no array can have the shape {shape!r:.80}")
    return document


def _is_length(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def members(location: Location) -> dict[str, Node]:
    """Every array and group under a group, by path, parents first."""
    return dict(_members(location, "", (location.place.path,)))


def _members(group: Location, prefix: str, above: tuple[str, ...]) -> Iterator[tuple[str, Node]]:
    for name in sorted(group.folders()):
        if is_work_file(name) or not (node := read_node(member := group.child(name))):
            continue
        yield prefix + name, node
        if not node.is_array:
            if member.place.path in above or len(above) > MAX_DEPTH:
                raise SourceError(
                    f"{member.label} links back to a group that holds it, or lies more than "
                    f"{MAX_DEPTH} groups deep"
                )
            yield from _members(member, f"{prefix}{name}/", (*above, member.place.path))


def node_of(array: zarr.Array[Any]) -> Node:
    """The metadata of an open array, without reading its store."""
    buffers = array.metadata.to_buffer_dict(buffer_prototype)
    stored = {key: json.loads(buffer.to_bytes()) for key, buffer in buffers.items()}
    if "zarr.json" in stored:
        return Node(stored["zarr.json"], True)
    return Node({**stored[".zarray"], "attributes": stored.get(".zattrs", {})}, True)


def new_array_node(**create_array_kwargs: Any) -> Node:
    """What ``zarr.create_array`` would store, checked by zarr itself."""
    return node_of(zarr.create_array(MemoryStore(), **create_array_kwargs))


def array_in_memory(document: Document, objects: dict[str, Any]) -> zarr.Array[Any]:
    """A zarr array with this metadata over a dict of objects."""
    return array_over(document, StorePath(MemoryStore(objects)))


def array_over(document: Document, place: StorePath) -> zarr.Array[Any]:
    return zarr.Array.from_dict(place, json.loads(json.dumps(document)))
