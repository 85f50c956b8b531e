"""The memory that a task of a scan needs."""

from collections.abc import Iterable
from math import ceil, log, prod
from typing import TYPE_CHECKING

from dask_zarrops.config import Settings
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import is_narrow
from dask_zarrops.kernels.counter import table_bytes
from dask_zarrops.plan.aggregations import PlanSegment
from dask_zarrops.plan.expressions import Input, call_count
from dask_zarrops.plan.nodes.map_blocks import MapBlocks
from dask_zarrops.plan.sources import Node
from dask_zarrops.planner.windows import Windows, reads_for
from dask_zarrops.reducers.base import Statistic
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.codecs.shards import MAX_LOCAL_BYTES

if TYPE_CHECKING:
    from dask_zarrops.planner.requests import Request, Scan

STRIP_BYTES = 1 << 20
"""Expressions run on this much of each array at a time, so that their results stay in the cache."""
_MIN_STRIP_SCALE, _MAX_STRIP_SCALE, _TASK_OVER_STRIP = 1 / 4, 4, 32
_MAX_BATCH_VALUES = 1 << 22
_TASK_BYTES_PER_VALUE = {Backend.COMPILED: 32, Backend.GENERIC: 128}
"""The generic kernels make several 64-bit arrays of a batch's size, so their batches are smaller."""
_LIVE_STRIPS = 6
"""Each step's result is freed after its last use, so about this many are held at once."""
_DECODING, _VALUES = "decoding", "values"
MAX_TABLES = 64
"""The most cells of a task that may each count their 8- or 16-bit values in a table."""


def strip_scale(settings: Settings) -> float:
    """Return how many times ``STRIP_BYTES`` a scan's strips have. Each costs a turn of Python."""
    scale = settings.task_bytes / (_TASK_OVER_STRIP * STRIP_BYTES)
    return min(_MAX_STRIP_SCALE, max(_MIN_STRIP_SCALE, scale))


def batch_values(settings: Settings, backend: Backend) -> int:
    """Return the most values that a kernel is given at once. A strip of expressions may have fewer."""
    return max(1, min(_MAX_BATCH_VALUES, settings.task_bytes // _TASK_BYTES_PER_VALUE[backend]))


def task_bytes(scan: "Scan", statistics: list[Statistic]) -> int:
    """The most that a task holds: one that reads, or one that merges.

    It includes a thread's share of the states that wait in the tree, but not the requests in flight,
    which have a budget of their own.
    """
    largest, counts = scan.partition.largest, scan.partition.counts
    state, inputs = scan.state_bytes, 1
    tables = 0
    for aggregation, statistic in zip(scan.plan.aggregations, statistics):
        cells = prod(largest[axis] for axis in aggregation.kept)
        inputs = max(inputs, prod(counts) // prod(counts[axis] for axis in aggregation.result_axes))
        dtype = min(
            (operand.dtype for operand in aggregation.inputs),
            key=lambda d: d.itemsize,
            default=None,
        )
        if dtype is None or not is_narrow(dtype) or cells > MAX_TABLES or aggregation.terms.by:
            continue
        if any(reducer.prefers_tables for reducer in statistic.first()):
            tables = max(tables, cells * table_bytes(dtype))
    windows = map(scan.windows_in, scan.plan.segments)
    working = max(map(_working_bytes, scan.plan.segments, windows), default=0)
    resident = sum(
        min(prod(source.shape), prod(largest) + prod(source.partition.largest))
        * source.dtype.itemsize
        for source in scan.plan.computed
    )
    width = min(scan.merge_width, inputs)
    waiting = (width - 1) * (ceil(log(inputs, scan.merge_width)) - 1) * state
    # Values that are held are only listed together, and then sorted a few cells at a time.
    copies = 0 if all(statistic.held_bytes for statistic in statistics) else 1
    return waiting + max(state + tables + working + resident, (width + copies) * state)


def shared_bytes(request: "Request") -> dict[str, int]:
    """Return what a task holds for each of a request's sources, which others may share, and its tables."""
    settings, aggregation = request.settings, request.aggregation
    held: dict[str, int] = {}
    for operand in aggregation.inputs:
        if isinstance(operand.source, StoredArray | Node):
            shape = tuple(
                1 if source_axis is None else len(operand.positions[source_axis])
                for source_axis in operand.axes
            )
            windows = Windows(reads_for([operand]), shape, settings)
            window = min(windows.bytes_of(windows.grids), settings.task_bytes)
            buffers = min(sum(_buffers([operand]).values()), 2 * window + settings.task_bytes // 32)
            total = window + buffers + windows.carried_bytes(windows.grids)
            held[operand.source.token] = max(held.get(operand.source.token, 0), total)
    dtype = aggregation.terms.columns[0].dtype
    has_table = any(reducer.prefers_tables for reducer in request.statistic.first())
    if len(held) > 1 and has_table and is_narrow(dtype):
        held[request.token] = table_bytes(dtype)
    return held


def _working_bytes(segment: PlanSegment, windows: Windows) -> int:
    """Return what reading and computing a window takes, with encoded bytes as large as decoded ones."""
    window = prod(along.reach for along in windows.grids)
    calls = call_count(expression for terms in segment.terms for expression in terms)
    if calls:
        strip_bytes = min(8 * window, int(STRIP_BYTES * strip_scale(windows.settings)))
        scratch = strip_bytes * (min(calls, _LIVE_STRIPS) + 2)
    else:
        scratch = min(window, batch_values(windows.settings, Backend.COMPILED))
    inputs = [operand for read in windows.reads for operand in read.inputs]
    is_lone = len(inputs) == 1 and inputs[0].is_slice_of_stored
    assembled = windows.bytes_of(windows.grids) if windows.is_compiled or not is_lone else 0
    held = _buffers([read.inputs[0] for read in windows.reads])
    if assembled:  # A node takes its values from the same window.
        for read in windows.reads:
            held.pop((_VALUES, read.source.token), None)
    return scratch + sum(held.values()) + windows.carried_bytes(windows.grids) + assembled


def _buffers(operands: Iterable[Input]) -> dict[tuple[str, str], int]:
    """Return the arrays that it takes to read some stored arrays, and to evaluate a box of some nodes.

    Each is listed by its role and a token, so that what several nodes share is counted once.
    """
    held: dict[tuple[str, str], int] = {}
    for source in {operand.source.token: operand.source for operand in operands}.values():
        if isinstance(source, StoredArray):
            layout = source.layout
            fetched = min(layout.object_bytes, MAX_LOCAL_BYTES) if layout.sharding else 0
            held[_DECODING, source.token] = 2 * layout.chunk_bytes + fetched
        elif isinstance(source, Node):
            boxes = source.needs(grid.whole(source.partition.largest))
            for view, box in zip(source.inputs, boxes):
                size, inputs = prod(grid.shape_of(box)), view.largest.inputs
                held |= _buffers(inputs)
                held |= {(_VALUES, i.source.token): size * i.dtype.itemsize for i in inputs}
                if view.depth or len(view.segments) > 1 or isinstance(source, MapBlocks):
                    held[_VALUES, view.token] = size * view.dtype.itemsize
    return held
