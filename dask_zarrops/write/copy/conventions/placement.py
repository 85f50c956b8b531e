"""Where the levels of an OME-Zarr image lie in space and time, before and after a filter.

Along each axis, a level has the centre of its element ``i`` at ``translation + i * scale``.
"""

from math import floor
from typing import NamedTuple

import numpy as np

from dask_zarrops.storage.metadata.layout import Layout
from dask_zarrops.storage.metadata.nodes import Document
from dask_zarrops.storage.metadata.ome import Image
from dask_zarrops.write.copy.filtering import Mask, Masks

_TRANSFORMS = "coordinateTransformations"


class _Placement(NamedTuple):
    scale: list[float]
    translation: list[float]


def moved(level: Document, masks: Masks, image: Image) -> Document:
    """Return a level's entry with the scale and translation of what its masks keep."""
    if _TRANSFORMS not in level:  # Before version 0.4, an image does not say where it lies.
        return level
    before = _placement_of(level, len(masks))
    scale, translation = list(before.scale), list(before.translation)
    for axis, mask in enumerate(masks):
        if mask is None or axis == image.channel_axis:
            continue
        if (kept := _evenly_spaced(mask)) is None:
            raise ValueError(
                f"the mask for {image.axis_names[axis]!r} keeps positions that are not evenly spaced, "
                "which an OME-Zarr image's scale and translation cannot describe; keep a range or "
                f"every nth position, or copy a level such as {level['path']!r} as a plain array"
            )
        translation[axis] += kept.start * scale[axis]
        scale[axis] *= kept.step
    if (scale, translation) == before:
        return level
    steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": translation}]
    first = level[_TRANSFORMS][0]
    if "output" in first:  # From version 0.6 a level has one transformation, between named systems.
        ends = {name: first[name] for name in ("name", "input", "output") if name in first}
        steps = [{"type": "sequence", **ends, "transformations": steps}]
    return {**level, _TRANSFORMS: steps}


def masks_at(levels: tuple[Document, Document], layout: Layout, masks: Masks) -> Masks:
    """Return the masks for the second of two levels, given its layout and the first one's masks.

    Along an axis that it has fewer of, it keeps the same stretch, with the same step.
    """
    coarse_masks = list(masks)
    for axis, (mask, length) in enumerate(zip(masks, layout.shape)):
        if mask is None or mask.length == length:
            continue
        keep = np.zeros(length, bool)
        if (kept := _evenly_spaced(mask)) is None:
            raise ValueError(
                "a mask keeps positions that are not evenly spaced, which the coarser levels of an "
                "OME-Zarr image cannot follow; keep a range or every nth position"
            )
        if kept:
            fine, coarse = (_placement_of(level, len(masks)) for level in levels)
            ends = (fine.translation[axis] + at * fine.scale[axis] for at in (kept[0], kept[-1]))
            is_centred = coarse.translation[axis] != fine.translation[axis]
            first, last = (_element_at(end, coarse, axis, length, is_centred) for end in ends)
            keep[first : last + 1 : kept.step] = True
        coarse_masks[axis] = Mask.of(keep, layout.chunk_shape[axis])
    return tuple(coarse_masks)


def _element_at(
    position: float, level: _Placement, axis: int, length: int, is_centred: bool
) -> int:
    """Return the element of a level that holds a position.

    Many writers give every level one translation, although a coarser element's centre lies further on.
    """
    steps = (position - level.translation[axis]) / level.scale[axis]
    return min(max(floor(steps + (0.5 if is_centred else 1e-6)), 0), length - 1)


def _evenly_spaced(mask: Mask) -> range | None:
    positions = mask.sources_of(range(mask.size)).tolist()
    if mask.order is not None:
        return None
    if not positions:
        return range(0)
    step = positions[1] - positions[0] if len(positions) > 1 else 1
    kept = range(positions[0], positions[-1] + 1, step)
    return kept if list(kept) == positions else None


def _placement_of(level: Document, ndim: int) -> _Placement:
    steps = level.get(_TRANSFORMS, [])
    if len(steps) == 1 and steps[0].get("type") == "sequence":
        steps = steps[0].get("transformations", [])
    kinds = [step.get("type") for step in steps]
    vectors = [step.get(kind) for step, kind in zip(steps, kinds)]
    is_plain = all(isinstance(vector, list) and len(vector) == ndim for vector in vectors)
    if kinds not in (["scale"], ["scale", "translation"]) or not is_plain:
        raise ValueError(
            f"the level {level['path']!r} is not placed by a plain scale and translation, so a "
            "filter cannot keep its place; copy that level as a plain array instead"
        )
    return _Placement(vectors[0], vectors[1] if len(vectors) > 1 else [0.0] * ndim)
