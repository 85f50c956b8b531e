"""A missing folder proves that every chunk below it is absent."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.grid import Region

_MIN_CHUNKS = 16
"""For fewer, asking about their folder is not worth a system call."""


class Stretch(NamedTuple):
    box: Region
    """Counted from the start of the region."""
    is_absent: bool


def stretches(array: StoredArray, region: Region) -> Iterator[Stretch]:
    """Boxes that fill the region. Believe an absent one only after checking the metadata."""
    box, template = grid.whole(grid.shape_of(region)), array.layout.key_template
    location = array.location
    if isinstance(location, LocalBackend) and array.absent_is_fill and "/" in (template or ""):
        return _within(array, location, region, box, ())
    return iter([Stretch(box, False)])


def _within(
    array: StoredArray, location: LocalBackend, region: Region, box: Region, above: tuple[int, ...]
) -> Iterator[Stretch]:
    """Yield the stretches of the box in the folder of these leading numbers, joining like neighbours."""
    layout, axis = array.layout, len(above)
    folder = "/".join(str(layout.key_template).split("/")[: axis - len(region)]) % above
    if location.lacks(folder):
        yield Stretch(box, True)
        return
    below = grid.cell_total(region[axis + 1 :], layout.chunk_shape[axis + 1 :])
    if axis == len(region) - 1 or below < _MIN_CHUNKS:
        yield Stretch(box, False)
        return

    def along(span: range) -> Region:
        return *box[:axis], span, *box[axis + 1 :]

    children = (
        list(
            _within(array, location, region, along(*grid.box_of(cells)), (*above, cells[0].number))
        )
        for cells in grid.walk(region[axis : axis + 1], layout.object_shape[axis : axis + 1])
    )
    for is_absent, alike in groupby(
        children, lambda child: child[0].is_absent if len(child) == 1 else None
    ):
        joined = [stretch for child in alike for stretch in child]
        if is_absent is not None:
            joined = [
                Stretch(
                    along(range(joined[0].box[axis].start, joined[-1].box[axis].stop)), is_absent
                )
            ]
        yield from joined
