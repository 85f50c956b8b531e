"""A write whose source and target are chunked across each other, through a change of layout."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from math import lcm, prod
from typing import NamedTuple

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.config import Settings
from dask_zarrops.errors import LimitError
from dask_zarrops.execute.reading import ViewReader
from dask_zarrops.execute.relayout.pieces import Constants, Relayout, together
from dask_zarrops.execute.relayout.scratch import Scratch
from dask_zarrops.kernels.blocks import HostArray, Shape, to_host
from dask_zarrops.metrics import Meter, metered
from dask_zarrops.plan.aggregations import Aggregation, Plan, Terms
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.partition import slabs_for
from dask_zarrops.planner.visits import Traffic
from dask_zarrops.storage import grid
from dask_zarrops.storage.grid import Region
from dask_zarrops.write.commit.workspace import Workspace
from dask_zarrops.write.plan import WritePlan
from dask_zarrops.write.sizes.tiling import GridTiling, Runs, Tiling


class RelayoutNote(NamedTuple):
    """For ``explain``."""

    source: str
    chunks: int
    scratch_bytes: int
    task_bytes: int


def for_view(plan: WritePlan, view: ArrayView, settings: Settings) -> Relayout | None:
    """A change of layout for a view, or None if each region can read for itself."""
    if (
        not view.stored
        or not _is_worth_it(plan, view.chunk_shape(), settings)
        or view.dtype.kind in "OT"
    ):
        return None
    reading, tiles = Plan((Aggregation(Terms((view,))),)), plan.tiles
    widest = max(view.dtype.itemsize, *(given.dtype.itemsize for given in view.inputs))
    return Relayout(slabs_for(reading, tiles.largest, widest, settings), tiles, view.dtype)


def for_blocks(plan: WritePlan, tiling: Tiling, settings: Settings) -> Relayout | None:
    """A change of layout for Dask's blocks, or None if the regions can take them directly.

    Without one, Dask holds every block until the last region that takes a piece of it.
    """
    if not isinstance(tiling, GridTiling) or plan.layout.dtype.kind in "OT":
        return None
    block = tuple(max(1, *sizes) for sizes in tiling.chunks)
    itemsize = plan.layout.dtype.itemsize
    taken = prod(map(min, map(max, block, plan.region_shape), tiling.shape)) * itemsize
    is_crossed = taken > 2 * max(settings.task_bytes, prod(block) * itemsize)
    if not (is_crossed and _is_worth_it(plan, block, settings)):
        return None
    return Relayout(Partition.of_blocks(tiling.chunks), plan.tiles, plan.layout.dtype)


def _is_worth_it(plan: WritePlan, chunk: Shape, settings: Settings) -> bool:
    """Whether decoding each source chunk for every region that it meets would cost too much."""
    chunks = decodings = 1
    for length, own, region in zip(grid.shape_of(plan.selection), chunk, plan.region_shape):
        count, regions, shared = (-(-length // step) for step in (own, region, lcm(own, region)))
        chunks, decodings = chunks * count, decodings * (count + regions - shared)
    size = prod(chunk) * plan.layout.dtype.itemsize
    return Traffic(chunks, chunks * size, decodings * size).is_excessive(2 * settings.task_bytes)


def note_of(layout: Relayout, view: ArrayView | None = None) -> RelayoutNote:
    size = max(2 * prod(layout.slabs.largest), prod(layout.tiles.largest)) * layout.dtype.itemsize
    if view is None:
        return RelayoutNote("a dask array", prod(layout.slabs.counts), layout.nbytes, size)
    chunks = grid.cell_total(grid.whole(view.shape), view.chunk_shape())
    return RelayoutNote(view.stored[0].location.label, chunks, layout.nbytes, size)


def scratch_for(
    workspace: Workspace, layout: Relayout, settings: Settings, number: int
) -> Scratch | None:
    """In the work area, which every worker can reach, unless ``zarrops.scratch`` says otherwise."""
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


def slabs_meeting(layout: Relayout, plan: WritePlan, numbers: Sequence[int]) -> list[Shape]:
    """The slabs that meet the smallest box around these regions."""
    boxes = [grid.box_of(region) for region in plan.regions(numbers)]
    bounds = (range(min(s.start for s in own), max(s.stop for s in own)) for own in zip(*boxes))
    return list(layout.slabs.meeting(tuple(bounds))) if boxes else []


def save_slab(
    plan: WritePlan,
    layout: Relayout,
    scratch: Scratch,
    index: Shape,
    source: tuple[ViewReader] | Runs,
) -> Constants:
    with reusing_memory(), metered() as meter, plan.workspace.task(in_area=True):
        box = layout.slabs.box(index)
        values = to_host(source.values) if isinstance(source, Runs) else source[0].read(box, meter)
        return layout.save(scratch.in_use().folder, index, values, meter)


@dataclass(frozen=True, eq=False)
class _SpilledReader:
    layout: Relayout
    scratch: Scratch
    constants: Constants

    def read(self, box: Region, meter: Meter) -> HostArray:
        return self.layout.load(self.scratch.in_use().folder, box, self.constants, meter)


def reader_of(
    plan: WritePlan, layout: Relayout, scratch: Scratch, *constants: Constants
) -> tuple[WritePlan, _SpilledReader]:
    return plan, _SpilledReader(layout, scratch, together(constants))
