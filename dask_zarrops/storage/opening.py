"""Finding the array that a path, a store or a zarr object stands for."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import zarr

from dask_zarrops.errors import ChunkError, IsPlateError, SourceError, SourceNotFoundError
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import RECORD, WORK_AREA, Location, is_work_file
from dask_zarrops.storage.backends.paths import locate
from dask_zarrops.storage.metadata.layout import IrregularGridError, layout_of
from dask_zarrops.storage.metadata.listed import listed_node
from dask_zarrops.storage.metadata.nodes import Node, members, node_of, read_node
from dask_zarrops.storage.metadata.ome import COLLECTION, Image, image_in, listed_paths, ome_in

_MAX_LISTED = 20
_MAX_LEVELS = 4
"""How far above a mistyped path its group is looked for."""
_ABSENT_IS_FILL = "array.read_missing_chunks"


@dataclass(frozen=True)
class StoredNode:
    """An array or a group of a Zarr store: where it is, and its metadata."""

    location: Location
    node: Node
    image: Image | None = None
    absent_is_fill: bool = field(default_factory=lambda: zarr.config.get(_ABSENT_IS_FILL, True))

    @property
    def dimension_names(self) -> tuple[str | None, ...] | None:
        if self.image and len(self.image.axis_names) == len(self.node.document["shape"]):
            return self.node.dimension_names or self.image.axis_names
        return self.node.dimension_names

    def stored(self) -> StoredArray:
        try:
            layout = layout_of(self.node)
            return StoredArray(self.location, layout, self.node.marker, self.absent_is_fill)
        except IrregularGridError:
            raise
        except Exception as error:  # zarr has many ways to reject metadata.
            cause = self.location.describe(error).removeprefix("SourceError: ")
            raise SourceError(f"cannot read the array at {self.location.label}: {cause}") from error


def find_node(
    place: Any, storage_options: dict[str, Any] | None = None, pin: bool = True
) -> StoredNode:
    """Find an array or a group. An open zarr array is described without touching its store."""
    if isinstance(place, zarr.Array):
        absent_is_fill = getattr(place.config, "read_missing_chunks", True)
        return StoredNode(locate(place.store_path, pin=pin), node_of(place), None, absent_is_fill)
    location = locate(place.store_path if isinstance(place, zarr.Group) else place, storage_options)
    return node_at(location)


def find_array(place: Any, storage_options: dict[str, Any] | None = None) -> StoredNode:
    """Find an array, or the full-resolution level of an OME-Zarr image."""
    return array_at(find_node(place, storage_options))


def array_at(root: StoredNode) -> StoredNode:
    if root.node.is_array:
        return root
    _refuse_plates_and_wells(root)
    group = _first_image(root) or root
    if image := image_in(group.node.attributes, group.location.label):
        level = node_at(group.location.child(image.levels[0]))
        if level.node.is_array:
            return StoredNode(level.location, level.node, image)
    raise not_an_array(root.location.label, _arrays_in(root.location))


def not_an_array(label: str, arrays: list[str]) -> SourceError:
    if not arrays:
        return SourceError(f"{label} is a group, not an array, and no array in it could be listed")
    return SourceError(
        f"{label} is a group, not an array; add one of its arrays to the path: {listing(arrays)}"
    )


def listing(names: Iterable[str]) -> str:
    """Return the names of a source's members for a message, cut short if they are many."""
    names = list(names)
    text = ", ".join(names[:_MAX_LISTED]) or "nothing"
    if len(names) > _MAX_LISTED:
        text += f" and {len(names) - _MAX_LISTED} more, which `zarrops info` lists"
    return text


def _refuse_plates_and_wells(group: StoredNode) -> None:
    label, attributes = group.location.label, group.node.attributes
    if (wells := listed_paths(attributes, "plate", label)) is not None:
        raise IsPlateError(
            f"{label} is a plate, which only summarize takes whole; for one image, add its well "
            f"and its field to the path, as in /{next(iter(wells), 'A/1')}/0"
        )
    if fields := listed_paths(attributes, "well", label):
        raise SourceError(
            f"{label} is a well; add one of its fields to the path: {', '.join(fields)}"
        )


def _first_image(root: StoredNode) -> StoredNode | None:
    """Return the first image, if the group is what bioformats2raw makes of a file."""
    ome = ome_in(root.node.attributes)
    if COLLECTION not in ome or "multiscales" in ome:
        return None
    listing = read_node(root.location.child("OME"))
    paths = ome_in(listing.attributes).get("series") if listing else None
    if not (paths and isinstance(paths, list)):
        paths = [path for path in ("0", "1") if read_node(root.location.child(path))]
    if len(paths) > 1:
        warnings.warn(
            f"{root.location.label} holds several images, and this is only the first; for another, "
            f"add its name to the path, as in /{paths[1]}",
            stacklevel=2,
        )
    return node_at(root.location.child(str(paths[0]))) if paths else None


def node_at(location: Location) -> StoredNode:
    node = read_node(location)
    if node is not None:
        return StoredNode(location, node)
    if location.work_home().get(f"{WORK_AREA}/{RECORD}") is not None:
        raise SourceNotFoundError(f"the write to {location.label} has not finished")
    if node := listed_node(location):
        return StoredNode(location, node)
    raise SourceNotFoundError(f"there is no Zarr array at {location.label}{_advice(location)}")


def _advice(location: Location) -> str:
    """Return the end of the message for a path without metadata: what lies in or around it."""
    with suppress(OSError, SourceError):  # Not every store can be listed, or read further up.
        folders = sorted(location.folders())[:_MAX_LISTED]
        if inside := [name for name in folders if read_node(location.child(name))]:
            return f"; add one of its members to the path: {listing(inside)}"
        for above, _ in islice(location.ancestors(), _MAX_LEVELS):
            if (node := read_node(above)) is None:
                continue
            if node.is_array:
                return f"; end the path at the array {above.label}"
            names = [name for name in sorted(above.folders()) if not is_work_file(name)]
            return f"; {above.label} holds {listing(names)}" if names else ""
    if "*" in location.label:
        return "; only copy takes a pattern, which must match some local files"
    return ""


def _arrays_in(group: Location) -> list[str]:
    try:
        return [path for path, node in members(group).items() if node.is_array]
    except (ChunkError, SourceError):  # Plain HTTP cannot list, and the hint is optional.
        return []
