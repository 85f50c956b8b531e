"""What an OME-Zarr image's attributes say (versions 0.4 to 0.6)."""

from dataclasses import dataclass
from typing import Any, Literal

from dask_zarrops.errors import SourceError
from dask_zarrops.storage.metadata.nodes import Document

COLLECTION = "bioformats2raw.layout"
"""Marks a group whose members ``0``, ``1`` and so on are images, or those that ``OME`` lists."""


@dataclass(frozen=True)
class Image:
    levels: tuple[str, ...]
    """The paths of its arrays, from the full resolution down."""
    axis_names: tuple[str, ...]
    channel_axis: int | None
    channel_labels: tuple[str | None, ...]

    def channel_name(self, channel: int) -> str:
        known = channel < len(self.channel_labels) and self.channel_labels[channel]
        return str(known or f"channel {channel}")


def ome_in(attributes: Document) -> Document:
    """Return a group's OME-Zarr attributes, which from version 0.5 are under one key."""
    ome = attributes.get("ome", attributes)
    return ome if isinstance(ome, dict) else {}


def image_in(attributes: Document, label: str, number: int = 0) -> Image | None:
    """Return the image that a group holds, if any. Of several pyramids, readers take the first."""
    ome = ome_in(attributes)
    if "multiscales" not in ome:
        return None
    try:
        pyramid = ome["multiscales"][number]
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in _axes_of(pyramid)]
        channels = (
            number
            for number, axis in enumerate(axes)
            if axis.get("type", "channel" if axis["name"] == "c" else None) == "channel"
        )
        first, *others = (str(level["path"]) for level in pyramid["datasets"])
        return Image(
            levels=(first, *others),
            axis_names=tuple(axis["name"] for axis in axes),
            channel_axis=next(channels, None),
            channel_labels=tuple(c.get("label") for c in ome.get("omero", {}).get("channels", [])),
        )
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise SourceError(
            f"{label} has incomplete OME-Zarr metadata ({error!r}); name one of its arrays instead"
        ) from None


def _axes_of(pyramid: Document) -> list[Any]:
    """Return a pyramid's axes. Version 0.6 has them in the system that the levels are mapped to."""
    if "coordinateSystems" not in pyramid:
        return list(pyramid.get("axes", []))
    output = pyramid["datasets"][0]["coordinateTransformations"][0]["output"]
    systems = {system["name"]: system["axes"] for system in pyramid["coordinateSystems"]}
    return list(systems[output["name"] if isinstance(output, dict) else output])


def listed_paths(
    attributes: Document, kind: Literal["plate", "well"], label: str
) -> list[str] | None:
    """Return the paths of a plate's wells, or of a well's images. None if the group is of another kind."""
    ome = ome_in(attributes)
    if kind not in ome:
        return None
    try:
        paths = [
            str(entry["path"]) for entry in ome[kind]["wells" if kind == "plate" else "images"]
        ]
    except (LookupError, TypeError) as error:
        raise SourceError(
            f"{label} has incomplete OME-Zarr metadata for a {kind} ({error!r})"
        ) from None
    if outside := [path for path in paths if {"", ".", ".."} & set(path.split("/"))]:
        raise SourceError(f"{label} lists {outside[0]!r}, which is not a path within the {kind}")
    return list(dict.fromkeys(paths))
