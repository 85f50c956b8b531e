"""Zarr's metadata documents: reading them, and having zarr make and interpret them."""

import json
from dataclasses import dataclass
from typing import Any, TypeAlias

import zarr
from zarr.core.buffer.cpu import buffer_prototype
from zarr.storage import MemoryStore, StorePath

from dask_zarrops.errors import SourceError
from dask_zarrops.storage.backends.location import WORK_AREA, Location, Request

Document: TypeAlias = dict[str, Any]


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
        return tuple(names) if names and fits else None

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


def read_node(location: Location) -> Node | None:
    for keys in (["zarr.json"], [".zarray", ".zgroup", ".zattrs"]):
        answers = location.fetch((Request(key), key) for key in keys)
        found = {k: _parsed(location, k, bytes(data)) for data, k in answers if data is not None}
        if "zarr.json" in found:
            return Node(found["zarr.json"], found["zarr.json"].get("node_type") != "group")
        for marker in found.keys() & {".zarray"} or found.keys() & {".zgroup"}:
            document = {**found[marker], "attributes": found.get(".zattrs", {})}
            return Node(document, marker == ".zarray")
    return None


def _parsed(location: Location, key: str, data: bytes) -> Document:
    try:
        document = json.loads(data)
    except ValueError as error:
        raise SourceError(f"{key} in {location.label} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or (key != ".zattrs" and "zarr_format" not in document):
        raise SourceError(f"{key} in {location.label} is not Zarr metadata")
    return document


def members(location: Location, prefix: str = "") -> dict[str, Node]:
    """Every array and group under a group, by path, parents first."""
    found: dict[str, Node] = {}
    for name in sorted(location.folders()):
        if WORK_AREA not in name and (node := read_node(location.child(name))):
            found[prefix + name] = node
            if not node.is_array:
                found |= members(location.child(name), f"{prefix}{name}/")
    return found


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
    return zarr.Array.from_dict(StorePath(MemoryStore(objects)), json.loads(json.dumps(document)))
