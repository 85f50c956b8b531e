"""What an OME-Zarr image's attributes say (versions 0.4 and 0.5)."""

from dataclasses import dataclass
from typing import Any

from dask_zarrops.errors import SourceError
from dask_zarrops.storage.metadata.nodes import Document


@dataclass(frozen=True)
class Image:
    level: str
    """The path of the full-resolution array, which the specification lists first."""
    axis_names: tuple[str, ...]
    channel_axis: int | None
    channel_labels: tuple[str | None, ...]

    def channel_name(self, channel: int) -> str:
        known = channel < len(self.channel_labels) and self.channel_labels[channel]
        return str(known or f"channel {channel}")


def image_in(attributes: Document, label: str) -> Image | None:
    ome = attributes.get("ome", attributes)
    if not isinstance(ome, dict) or "multiscales" not in ome:
        return None
    try:
        pyramid = ome["multiscales"][0]
        axes: list[Any] = [
            a if isinstance(a, dict) else {"name": a} for a in pyramid.get("axes", [])
        ]
        channels = (
            number
            for number, axis in enumerate(axes)
            if axis.get("type", "channel" if axis["name"] == "c" else None) == "channel"
        )
        return Image(
            level=str(pyramid["datasets"][0]["path"]),
            axis_names=tuple(axis["name"] for axis in axes),
            channel_axis=next(channels, None),
            channel_labels=tuple(c.get("label") for c in ome.get("omero", {}).get("channels", [])),
        )
    except (LookupError, TypeError, AttributeError) as error:
        raise SourceError(
            f"{label} has incomplete OME-Zarr metadata ({error!r}); name one of its arrays instead"
        ) from None
