"""A missing folder proves that every chunk below it is absent."""

from collections.abc import Iterator
from itertools import chain, groupby
from typing import NamedTuple

from dask_zarrops.metrics import Meter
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


def stored_and_absent(
    array: StoredArray, region: Region, meter: Meter
) -> tuple[list[Region], list[Region]]:
    """Return the boxes of a region that may hold chunks, and the others, counted from its start."""
    box, location = grid.whole(grid.shape_of(region)), array.location
    has_folders = isinstance(location, LocalBackend) and "/" in (array.layout.key_template or "")
    if not (has_folders and array.absent_is_fill):
        return [box], []
    assert isinstance(location, LocalBackend)
    stored, absent = [], []
    for part, is_absent in _within(array, location, region, box, ()):
        if is_absent:
            absent.append(part)
            # An absent shard counts once, as where it is asked for.
            objects = grid.cell_total(grid.part_of(region, part), array.layout.object_shape)
            meter["skipped-chunks"] += objects
        else:
            stored.append(part)
    if absent:
        array.check_present()
    return stored, absent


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

    def below_one(cells: grid.Cells) -> list[Stretch]:
        inner_box = along(*grid.box_of(cells))
        return list(_within(array, location, region, inner_box, (*above, cells[0].number)))

    folders = grid.walk(region[axis : axis + 1], layout.object_shape[axis : axis + 1])
    for is_absent, alike in groupby(map(below_one, folders), _is_absent_throughout):
        run = list(chain.from_iterable(alike))
        if is_absent is None:
            yield from run
        else:
            yield Stretch(along(range(run[0].box[axis].start, run[-1].box[axis].stop)), is_absent)


def _is_absent_throughout(parts: list[Stretch]) -> bool | None:
    """Whether a folder's one stretch is absent, or None if it has several."""
    return parts[0].is_absent if len(parts) == 1 else None
