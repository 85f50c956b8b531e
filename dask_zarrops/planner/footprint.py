"""The memory that a task of a scan needs."""

from dataclasses import replace
from math import ceil, log, prod

from dask_zarrops.kernels.blocks import is_narrow
from dask_zarrops.kernels.counter import table_bytes
from dask_zarrops.plan.aggregations import PlanSegment
from dask_zarrops.plan.expressions import call_count
from dask_zarrops.planner.requests import Scan
from dask_zarrops.planner.windows import Read, Windows
from dask_zarrops.reducers.base import Statistic
from dask_zarrops.storage import grid
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.backends.store import MAX_BYTES_IN_FLIGHT
from dask_zarrops.storage.codecs.shards import MAX_LOCAL_BYTES

STRIP_BYTES = 1 << 20
"""Expressions run on this much of each array at a time, so that their results stay in the cache."""
PLAIN_VALUES = 1 << 21
"""Without expressions there is little to keep in the cache, so a batch may be this large."""
MAX_TABLES = 64
"""The most cells of a task that may each count their 8- or 16-bit values in a table."""


def task_bytes(scan: Scan, statistics: list[Statistic]) -> int:
    """The most that a task holds: one that reads, or one that merges.

    It includes a thread's share of the states that wait in the tree.
    """
    largest, counts = scan.partition.largest, scan.partition.counts
    state, inputs = scan.state_bytes, 1
    tables = 0
    for aggregation, statistic in zip(scan.plan.aggregations, statistics):
        cells = prod(largest[axis] for axis in aggregation.kept)
        inputs = max(inputs, prod(counts) // prod(counts[axis] for axis in aggregation.result_axes))
        dtype = min(
            (given.dtype for given in aggregation.inputs), key=lambda d: d.itemsize, default=None
        )
        if (
            dtype is not None
            and is_narrow(dtype)
            and cells <= MAX_TABLES
            and not aggregation.terms.by
        ):
            counted = any(reducer.prefers_tables for reducer in statistic.first())
            tables = max(tables, counted * cells * table_bytes(dtype))
    windows = [replace(own, may_compile=scan.compiled) for own in scan.windows()]
    working = max(map(_working_bytes, scan.plan.segments, windows), default=0)
    resident = sum(prod(map(sum, s.chunks)) * s.dtype.itemsize for s in scan.plan.in_memory)
    width = min(scan.merge_width, inputs)
    waiting = (width - 1) * (ceil(log(inputs, scan.merge_width)) - 1) * state
    return waiting + max(state + tables + working + resident, (width + 1) * state)


def _working_bytes(segment: PlanSegment, windows: Windows) -> int:
    """Encoded bytes are taken to be as large as decoded ones."""
    window = prod(along.reach for along in windows.grids)
    calls = call_count(expression for terms in segment.terms for expression in terms)
    scratch = min(8 * window, STRIP_BYTES) * (calls + 2) if calls else min(window, PLAIN_VALUES)
    is_lone = len(windows.reads) == 1 and len(windows.reads[0].inputs) == 1
    is_assembled = windows.is_compiled or not is_lone
    buffers = sum(
        2 * read.array.layout.chunk_bytes + _fetched_bytes(read) for read in windows.reads
    )
    return scratch + buffers + is_assembled * windows.bytes_of(windows.grids)


def _fetched_bytes(read: Read) -> int:
    layout = read.array.layout
    most = grid.cell_total(read.region, layout.chunk_shape) * layout.chunk_bytes
    if isinstance(read.array.location, LocalBackend):
        return min(layout.object_bytes, MAX_LOCAL_BYTES) if layout.sharding else 0
    return min(most, MAX_BYTES_IN_FLIGHT)
