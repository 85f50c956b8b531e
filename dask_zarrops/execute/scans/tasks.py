"""The functions that a scan's tasks run. Requests are known to them by number."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from math import prod
from typing import TypeAlias

import numpy as np

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.execute.pieces import Piece
from dask_zarrops.execute.reading import Reader
from dask_zarrops.execute.scans.accumulator import Accumulator
from dask_zarrops.execute.scans.blocks import add_blocks
from dask_zarrops.execute.scans.feeding import blocks_in, can_be_packed, packs_in
from dask_zarrops.kernels.blocks import Block, HostArray, Shape
from dask_zarrops.kernels.cuda.placement import Placement
from dask_zarrops.kernels.workloads import Workload
from dask_zarrops.metrics import Meter, metered
from dask_zarrops.plan.aggregations import PlanSegment
from dask_zarrops.plan.boxes import intersection, placed, relative
from dask_zarrops.plan.expressions import Input
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.plan.positions import put, taken
from dask_zarrops.planner.axes import chunk_reach
from dask_zarrops.planner.requests import Scan
from dask_zarrops.planner.windows import joined_limit
from dask_zarrops.reducers.base import (
    Extents,
    Partial,
    Progress,
    Reducers,
    Result,
    Statistic,
    combined,
    data_changed,
)
from dask_zarrops.reducers.extremes import all_joined
from dask_zarrops.storage.grid import Region, shape_of

MIN_PROGRAM_VALUES = 1 << 20
"""Fewer are reduced sooner than a program is listed."""

PassReducers: TypeAlias = dict[int, Reducers]
"""Each request's reducers for one pass."""
PassPartials: TypeAlias = dict[int, Partial]
"""What each request has found in one pass."""


@dataclass(frozen=True)
class Tile:
    """One request's cells in a tile."""

    number: int
    shape: Shape
    """Along the kept axes, in the order that the scan has them."""
    order: tuple[int, ...]
    """Those axes in the order of the result."""
    workload: Workload

    def progress(self, extents: Extents, passes: Sequence[PassPartials]) -> Progress:
        partials = tuple(by_request.get(self.number, Partial()) for by_request in passes)
        return Progress(prod(self.shape), partials, extents, self.workload.choose_backend())


def first_reducers(*statistics: Statistic) -> PassReducers:
    return {number: statistic.first() for number, statistic in enumerate(statistics)}


def following_reducers(
    tile: Tile, statistic: Statistic, extents: Extents, *passes: PassPartials
) -> PassReducers:
    with np.errstate(all="ignore"):
        return {tile.number: statistic.following(tile.progress(extents, passes))}


def any_reducers(*reducer_sets: PassReducers) -> bool | None:
    """Return True if a tile needs another pass, or None to stop the copied graph that would feed it."""
    return any(reducers for by_request in reducer_sets for reducers in by_request.values()) or None


def scan_box(
    scan: Scan, index: Shape, reducer_sets: list[PassReducers], handed: list[Block]
) -> PassPartials:
    """Fetch, decode and reduce one box. ``handed`` has the plan's blocks, or those of its operands."""
    if scan.plan.blocks:
        return scan_blocks(scan, [index], reducer_sets, [handed])
    reducers = _together(reducer_sets)
    if not reducers:
        return {}
    box, ndim = scan.boxes_read.box(index), len(scan.plan.shape)
    box, groups = box[:ndim], next(iter(box[ndim:]), None)
    share = scan.workload.size_bytes / prod(scan.boxes_read.counts)
    scan, errors = _on_chosen_backend(scan, share, index, reducers), np.geterr()
    with _scanning(scan, box, groups, reducers) as (accumulator, meter):
        blocks = dict(zip(scan.operand_keys(index), handed, strict=True))
        reader = Reader(
            meter,
            scan.backend,
            scan.settings.batch_bytes,
            blocks,
            errors,
            accumulator.lookups,
            accumulator.strip_scale,
            joined_limit(scan.settings),
        )
        for segment, parts in _by_segment(scan, _boxes_with(groups, box, scan, reducers)):
            _add_stored(scan, segment, parts, reader, accumulator)
        return accumulator.partials()


def scan_blocks(
    scan: Scan, indices: list[Shape], reducer_sets: list[PassReducers], handed: list[list[Block]]
) -> PassPartials:
    """Reduce several of Dask's blocks that have the same cells into one state."""
    reducers = _together(reducer_sets)
    if not reducers:
        return {}
    boxes = [scan.boxes_read.box(index) for index in indices]
    share = sum(getattr(block, "nbytes", 0) for blocks in handed for block in blocks)
    scan = _on_chosen_backend(scan, share, indices, reducers)
    with _scanning(scan, boxes[0], None, reducers) as (accumulator, meter):
        add_blocks(scan, boxes, handed, accumulator, meter)
        return accumulator.partials()


def _on_chosen_backend(
    scan: Scan, task_bytes: float, place: object, reducers: PassReducers
) -> Scan:
    """Return the scan on the back end that this process has for it now."""
    tokens = [aggregation.token for aggregation in scan.plan.aggregations]
    backend = scan.workload.choose_backend(task_bytes, (tokens, place, reducers))
    return scan if backend is scan.backend else scan.generic


@contextmanager
def _scanning(
    scan: Scan, box: Region, groups: range | None, reducers: PassReducers
) -> Iterator[tuple[Accumulator, Meter]]:
    placement = Placement(scan.settings)
    with reusing_memory(), metered() as meter, np.errstate(all="ignore"), placement.task():
        yield Accumulator(scan, box, groups, reducers, meter, placement), meter


def _together(reducer_sets: Sequence[PassReducers]) -> PassReducers:
    return {
        number: reducers
        for by_request in reducer_sets
        for number, reducers in by_request.items()
        if reducers
    }


def _boxes_with(
    groups: range | None, box: Region, scan: Scan, reducers: PassReducers
) -> list[Region]:
    """Return the parts of a box whose chunks have members of these groups."""
    along = scan.plan.aggregations[0].codes_along
    if groups is None or along is None or not all(box):
        return [box]
    axis, span = along.axis, box[along.axis]
    codes = along.codes[span.start : span.stop]
    is_member = (codes >= groups.start) & (codes < groups.stop)
    needs_places = any(reducer.needs_places for reducer in chain(*reducers.values()))
    if is_member.all() or (needs_places and len(groups) == scan.plan.aggregations[0].groups):
        return [box]
    members = span.start + np.flatnonzero(is_member)
    reach = chunk_reach(scan.plan.segments[0], axis, scan.settings)
    gaps = np.diff(members) >= max(2, reach) + scan.plan.leads[axis]
    runs = np.split(members, np.flatnonzero(gaps) + 1) if members.size else []
    return [(*box[:axis], range(run[0], run[-1] + 1), *box[axis + 1 :]) for run in runs]


def _by_segment(scan: Scan, boxes: Sequence[Region]) -> Iterable[tuple[PlanSegment, list[Region]]]:
    """Return each segment that some boxes meet, with their parts in it, counted from its corner.

    A carried state starts afresh in each box, so then each part comes by itself.
    """
    together: dict[object, tuple[PlanSegment, list[Region]]] = {}
    for box in boxes:
        for segment in scan.plan.tree.meeting(box):
            key = segment.box, box if any(scan.plan.leads) else None
            _, parts = together.setdefault(key, (segment, []))
            parts.append(relative(intersection(box, segment.box), segment.box))
    return together.values()


def _add_stored(
    scan: Scan, segment: PlanSegment, parts: list[Region], reader: Reader, accumulator: Accumulator
) -> None:
    inputs = accumulator.begin(segment)
    is_packed = not accumulator.needs_axes and all(can_be_packed(part, inputs) for part in parts)
    is_plain = is_packed and not accumulator.has_steps
    values_read = sum(prod(shape_of(part)) for part in parts) * _values_behind_each(inputs)
    if not is_plain and accumulator.fits_a_program and values_read >= MIN_PROGRAM_VALUES:
        from dask_zarrops.execute.scans.programs import SegmentWork, add_by_programs

        if add_by_programs(SegmentWork(scan, segment, parts, reader, accumulator)):
            return
    for part in parts:
        if is_packed:
            table = accumulator.table_for(inputs[0].dtype)
            for span, values in packs_in(part, inputs[0], reader, table):
                accumulator.add(span, values)
        else:
            for window, values in blocks_in(part, inputs, reader, scan.windows_in(segment)):
                accumulator.add(placed(window, placed(part, segment.box)), values)


def _values_behind_each(inputs: Sequence[Input]) -> int:
    """Return how many values a ``Reduce`` node takes for each position of some inputs; 1 without one."""
    sources = (operand.source for operand in inputs if None not in operand.axes)
    return max((node.reduced_size for node in sources if isinstance(node, Reduce)), default=1)


def merge(
    numbers: Sequence[int], reducer_sets: list[PassReducers], *parts: PassPartials
) -> PassPartials:
    reducers = _together(reducer_sets)
    with reusing_memory(), np.errstate(all="ignore"):
        return {
            number: combined(reducers[number], [part[number] for part in parts])
            for number in numbers
            if number in reducers
        }


def extents_in(number: int, statistic: Statistic, partials: PassPartials) -> Extents:
    return statistic.extents_in(partials[number])


def joined_extents(*extents: Extents) -> Extents:
    return all_joined(extents)


def result_of(tile: Tile, statistic: Statistic, extents: Extents, *passes: PassPartials) -> Result:
    """Return a tile's result, with the kept axes and then any groups in place of the cells."""
    with reusing_memory(), np.errstate(all="ignore"):
        result = statistic.result(tile.progress(extents, passes))
    shape, order = tile.shape, tile.order
    if result.labels is not None:
        shape, order = (result.labels.size, *shape), (*(1 + axis for axis in order), 0)

    def shaped(array: HostArray) -> HostArray:
        array = array.reshape(shape + array.shape[1:])
        return array.transpose(*order, *range(len(order), array.ndim))

    return result._replace(fields={name: shaped(array) for name, array in result.fields.items()})


def block_of(
    finish: Callable[[Result], object], shape: Shape, parts: Sequence[Piece], *results: Result
) -> object:
    """Return one block of an output, from its part of each tile's result.

    It is always a copy, since several outputs may take one result, and a block may be changed.
    """
    labels = results[0].labels
    if labels is not None and not all(
        np.array_equal(np.asarray(r.labels), labels) for r in results[1:]
    ):
        raise data_changed()
    fields: dict[str, HostArray] = {}
    for name, first in results[0].fields.items():
        fields[name] = np.empty_like(first, shape=shape + first.shape[len(shape) :])
        for (places, positions), result in zip(parts, results):
            put(fields[name], places, taken(result.fields[name], positions))
    return finish(results[0]._replace(fields=fields))
