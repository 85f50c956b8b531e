"""A write whose source and target are chunked across each other, through a change of layout."""

import warnings
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.config import Settings
from dask_zarrops.errors import LimitError
from dask_zarrops.execute.reading import ViewReader
from dask_zarrops.execute.relayout.pieces import Relayout
from dask_zarrops.execute.relayout.scratch import Scratch
from dask_zarrops.execute.relayout.tasks import Slab
from dask_zarrops.kernels.blocks import HostArray, Shape, to_host
from dask_zarrops.metrics import Meter, metered
from dask_zarrops.plan.sinks import ZarrSink
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage import grid
from dask_zarrops.storage.grid import Region
from dask_zarrops.write.commit.workspace import Workspace
from dask_zarrops.write.plan import WritePlan, write_regions
from dask_zarrops.write.sizes.tiling import Runs


class RelayoutNote(NamedTuple):
    """What ``explain`` reports of a write's change of layout."""

    source: str
    chunks: int
    scratch_bytes: int
    task_bytes: int


def note_of(layout: Relayout, view: ArrayView | None = None) -> RelayoutNote:
    size = max(2 * prod(layout.slabs.largest), prod(layout.tiles.largest)) * layout.dtype.itemsize
    if view is None:
        return RelayoutNote("a dask array", prod(layout.slabs.counts), layout.nbytes, size)
    chunks = grid.cell_total(grid.whole(view.shape), view.chunk_shape())
    return RelayoutNote(view.stored[0].location.label, chunks, layout.nbytes, size)


def scratch_for(
    workspace: Workspace, layout: Relayout, settings: Settings, number: int
) -> Scratch | None:
    """Return the place for a change of layout's files, or None if there is none with room.

    That is the work area, which every worker can reach, unless ``zarrops.scratch`` says otherwise.
    """
    if settings.scratch or not workspace.home.can_delete:
        if settings.is_on_cluster and not settings.scratch:
            return None
        scratch = Scratch.under(settings.scratch)
    else:
        scratch = Scratch(workspace.home, f"{workspace.scratch}/layout-{number}")
    try:
        scratch.check_room(layout.nbytes)
    except LimitError as error:
        warnings.warn(f"{error}. Without it, this write is much slower or larger", stacklevel=2)
        return None
    return scratch


def slabs_meeting(layout: Relayout, sink: ZarrSink, numbers: Sequence[int]) -> list[Shape]:
    """Return the slabs that meet the smallest box around these regions."""
    boxes = [grid.box_of(region) for region in sink.regions(numbers)]
    bounds = (
        range(min(s.start for s in spans), max(s.stop for s in spans)) for spans in zip(*boxes)
    )
    return list(layout.slabs.meeting(tuple(bounds))) if boxes else []


def slab_of_view(reader: ViewReader, box: Region) -> Slab:
    with reusing_memory(), metered() as meter:
        return Slab({"values": reader.read(box, meter)})


def slab_of_block(block: Runs) -> Slab:
    return Slab({"values": to_host(block.values)})


class _Tile(NamedTuple):
    """The values of one write region."""

    values: HostArray

    def read(self, box: Region, meter: Meter) -> HostArray:
        return self.values


def write_tile(plan: WritePlan, number: int, arrays: list[HostArray]) -> None:
    write_regions(plan, _Tile(*arrays), [number])
