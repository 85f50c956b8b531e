"""OME-Zarr, whose version 0.4 is for format 2, and 0.5 for format 3."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any

from dask_zarrops.errors import SourceError
from dask_zarrops.storage.hierarchy import Container, Hierarchy
from dask_zarrops.storage.metadata.nodes import Document, with_attributes
from dask_zarrops.storage.metadata.ome import COLLECTION, Image, image_in, ome_in
from dask_zarrops.write.copy.conventions import placement
from dask_zarrops.write.copy.draft import CopyDraft
from dask_zarrops.write.copy.filtering import Masks

_VERSIONS = {2: "0.4", 3: "0.5"}
_VERSIONED = ("multiscales", "omero", "image-label", "plate", "well")
"""In 0.4 each of these has a version of its own."""


def levels_in(source: Hierarchy) -> dict[str, Image]:
    """The image that each array of a pyramid belongs to."""
    levels = {}
    for path, _, image in _images(source):
        for level in _level_paths(path, image):
            if level in source.arrays:
                levels[level] = image
    return levels


def coarser_levels(source: Hierarchy) -> set[str]:
    """Return the arrays that are a level of a pyramid, but never the first."""
    firsts = {_level_paths(path, image)[0] for path, _, image in _images(source)}
    return levels_in(source).keys() - firsts


def masks_of_levels(source: Hierarchy, masks: Mapping[str, Masks]) -> dict[str, Masks]:
    """Return the masks that keep, at each coarser level, what the first level's masks keep there."""
    coarser, coarse_masks = coarser_levels(source), {}
    for path, number, image in _images(source):
        paths = _level_paths(path, image)
        if not (set(paths) <= masks.keys() and any(masks[paths[0]])):
            continue
        pyramid = ome_in(source.nodes[path].attributes)["multiscales"][number]
        for level, dataset in zip(paths, pyramid["datasets"]):
            if level in coarser:
                levels = pyramid["datasets"][0], dataset
                coarse_masks[level] = placement.masks_at(
                    levels, source.arrays[level].layout, masks[paths[0]]
                )
    return coarse_masks


def keep_images(draft: CopyDraft) -> None:
    """Edit the images' metadata to follow the masks and a change of format."""
    source = draft.source
    for path, number, image in _images(source):
        _move_levels(draft, path, number, image)
        if number == 0:
            _filter_channels(draft, path, image)
    if source.container is not Container.ZARR or draft.zarr_format == source.zarr_format:
        return
    groups = [path for path in source.nodes if _is_ome(source, path)]
    versions = {version for path in groups for version in _versions(source.nodes[path].attributes)}
    if versions - {*_VERSIONS.values()}:
        return draft.report(
            groups[0],
            f"its OME-Zarr metadata of version {', '.join(sorted(versions))}, which is left as it "
            f"is and is not valid in format {draft.zarr_format}; only 0.4 and 0.5 are converted",
        )
    for path in groups:
        convert = _nested if draft.zarr_format == 3 else _flattened
        draft.nodes[path] = with_attributes(
            draft.nodes[path], convert(draft.nodes[path].attributes)
        )
    for path, image in levels_in(source).items():
        node, document = draft.nodes[path], draft.nodes[path].document
        if draft.zarr_format == 2:
            draft.nodes[path] = replace(node, document={**document, "dimension_separator": "/"})
        elif len(image.axis_names) == len(document["shape"]):
            named = {**document, "dimension_names": list(image.axis_names)}
            draft.nodes[path] = replace(node, document=named)


def _level_paths(path: str, image: Image) -> list[str]:
    return [f"{path}/{name}".strip("/") for name in image.levels]


def _images(source: Hierarchy) -> Iterator[tuple[str, int, Image]]:
    """Each pyramid, with its group's path and its number there."""
    for path, node in source.nodes.items():
        pyramids = [] if node.is_array else _parts(ome_in(node.attributes), "multiscales")
        for number, pyramid in enumerate(pyramids):
            with suppress(SourceError):  # Other conventions have a "multiscales" too.
                image = image_in(node.attributes, path, number)
                if image and (image.axis_names or "version" in pyramid):
                    yield path, number, image


def _is_ome(source: Hierarchy, path: str) -> bool:
    node = source.nodes[path]
    if node.is_array:
        return False
    ome, (above, _, name) = ome_in(node.attributes), path.rpartition("/")
    parent = ome_in(source.nodes[above].attributes)
    return (
        COLLECTION in ome
        or any(
            {"axes", "version", "coordinateSystems"} & {*pyramid}
            for pyramid in _parts(ome, "multiscales")
        )
        or any("wells" in plate for plate in _parts(ome, "plate"))
        or any("images" in well for well in _parts(ome, "well"))
        or ("labels" in ome and name == "labels" and "multiscales" in parent)
        or ("series" in ome and name == "OME" and COLLECTION in parent)
    )


def _parts(ome: Document, key: str) -> list[Document]:
    value: Any = ome.get(key)
    return [part for part in (value if isinstance(value, list) else [value]) if type(part) is dict]


def _versions(attributes: Document) -> set[str]:
    """Return the OME-Zarr versions in a group's attributes. Version 0.4 may go unsaid."""
    if isinstance(attributes.get("ome"), dict):
        return {str(attributes["ome"].get("version", "0.5"))}
    return {
        str(part.get("version", "0.4" if _has_typed_axes(part) else "0.3"))
        for part in _parts(attributes, "multiscales")
    }


def _has_typed_axes(pyramid: Document) -> bool:
    return all(isinstance(axis, dict) for axis in pyramid.get("axes", [None]))


def _nested(attributes: Document) -> Document:
    """Return version 0.4 attributes as 0.5, which has them under "ome"."""
    if "ome" in attributes:
        return attributes
    others = deepcopy(attributes)
    ome = {k: others.pop(k) for k in (*_VERSIONED, "labels", "series", COLLECTION) if k in others}
    for key in _VERSIONED:
        for part in _parts(ome, key):
            part.pop("version", None)
    return {"ome": {"version": _VERSIONS[3], **ome}, **others}


def _flattened(attributes: Document) -> Document:
    """Return version 0.5 attributes as 0.4, which has them at the top."""
    others = deepcopy(attributes)
    ome = others.pop("ome", {})
    ome.pop("version", None)
    for key in _VERSIONED:
        for part in _parts(ome, key):
            part["version"] = _VERSIONS[2]
    return others | ome


def _move_levels(draft: CopyDraft, path: str, number: int, image: Image) -> None:
    """Change each level's scale and translation, so that what is kept stays where it was."""
    masks = [draft.masks.get(level, ()) for level in _level_paths(path, image)]
    if any(map(any, masks)):
        attributes = deepcopy(draft.nodes[path].attributes)
        datasets = ome_in(attributes)["multiscales"][number]["datasets"]
        datasets[:] = [
            placement.moved(level, level_masks, image)
            for level, level_masks in zip(datasets, masks)
        ]
        draft.nodes[path] = with_attributes(draft.nodes[path], attributes)


def _filter_channels(draft: CopyDraft, path: str, image: Image) -> None:
    """Filter the names and colours of an image's channels, which go by position."""
    masks = draft.masks.get(f"{path}/{image.levels[0]}".strip("/"), ())
    axis = image.channel_axis
    mask = masks[axis] if axis is not None and axis < len(masks) else None
    if mask and image.channel_labels:
        attributes = deepcopy(draft.nodes[path].attributes)
        omero = ome_in(attributes)["omero"]
        omero["channels"] = [
            omero["channels"][at]
            for at in mask.sources_of(range(mask.size))
            if at < len(omero["channels"])
        ]
        draft.nodes[path] = with_attributes(draft.nodes[path], attributes)
