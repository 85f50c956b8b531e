"""Choosing the regions of a Zarr sink, for ``to_zarr``, ``copy`` and the rewritten ``da.store``.

An interrupted write records the regions that are done by number, so ``resume`` relies on the same
arguments giving the same regions.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import lcm, prod
from typing import TypeAlias

from dask_zarrops.config import Settings
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.aggregations import Plan
from dask_zarrops.plan.blocks import BlockGrid
from dask_zarrops.plan.expressions import Input
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sinks import ZarrSink
from dask_zarrops.plan.views import ArrayView, Segment
from dask_zarrops.planner.costs.visits import Traffic, block_traffic
from dask_zarrops.planner.partition import batch_count, share, slabs_for, task_count
from dask_zarrops.storage.array import StoredArray

Blocks: TypeAlias = Sequence[Sequence[int]]
"""The sizes of Dask's blocks along each of the sink's axes."""

_MAX_READ_OVER_WRITTEN = 16
_MIN_REGION_BYTES = 64 << 10
"""A smaller region takes about as long to write as one of this size."""


def for_blocks(sink: ZarrSink, blocks: Blocks) -> ZarrSink:
    """Return the sink with regions of about one block each, so that a task needs few blocks."""
    shape = []
    for length, sizes in zip(sink.layout.object_shape, blocks):
        is_regular = len(set(sizes[1:-1])) <= 1
        mean = sum(sizes) / max(1, sum(size > 0 for size in sizes))
        shape.append(length * max(1, round((max(sizes) if is_regular else mean) / length)))
    return replace(sink, region_shape=tuple(shape))


def on_one_grid(sinks: Sequence[ZarrSink]) -> list[ZarrSink]:
    """Return sinks into one array with the same regions, so that one task can write an object for all."""
    shape = tuple(map(min, zip(*(sink.region_shape for sink in sinks))))
    return [replace(sink, region_shape=shape) for sink in sinks]


def within_memory(sink: ZarrSink, blocks: Blocks, settings: Settings) -> ZarrSink:
    """Return the sink with smaller regions, if blocks and objects cross as maps and series do."""
    if not all(sink.shape) or _has_text(sink):
        return sink
    max_elements = 4 * settings.batch_bytes // max(1, sink.layout.dtype.itemsize)
    block = tuple(map(max, blocks))
    if prod(map(min, sink.region_shape, sink.shape)) <= 4 * max(max_elements, prod(block)):
        return sink
    return _of_whole_chunks(sink, block, [True] * len(block), max_elements)


def for_view(sink: ZarrSink, view: ArrayView, settings: Settings) -> ZarrSink:
    """Return the sink with regions that suit the chunks that a view reads."""
    chunks = view.chunk_shape()
    aligned = [
        all(
            _first_chunk_offset(segment, axis) == positions.start % chunks[axis]
            for segment in view.segments[:2]
        )
        for axis, positions in enumerate(sink.selection)
    ]
    itemsize = max(1, sink.layout.dtype.itemsize, view.dtype.itemsize)
    return _of_whole_chunks(sink, chunks, aligned, 4 * settings.batch_bytes // itemsize)


def batches_of(sink: ZarrSink, settings: Settings, is_remote: bool) -> list[range]:
    """Return the numbers of each task's regions, for tasks that read for themselves."""
    region_bytes = max(_MIN_REGION_BYTES, prod(sink.region_shape) * sink.layout.dtype.itemsize)
    total, regions = region_bytes * sink.region_count, sink.region_count
    count = batch_count(total, regions, settings.batch_bytes)
    count = task_count(total, regions, is_remote, settings) if is_remote else count
    return [share(sink.region_count, count, number) for number in range(count)]


def can_read_by_region(sink: ZarrSink, view: ArrayView) -> bool:
    """Whether the tasks that write a view's regions should read it too, rather than take Dask's blocks."""
    if all(operand.is_slice_of_stored for operand in view.inputs):
        # Regions that suit one input then suit all, or else a change of layout does.
        return all(len(set(map(_grid_of, segment.inputs))) <= 1 for segment in view.segments)
    by_array = block_traffic(view, BlockGrid.side_by_side(sink.tiles.chunks).spans).values()
    decoded = sum(traffic.decoded_bytes for traffic in by_array)
    # The tasks are counted by what they write, so they would be too few for a far larger source.
    is_in_proportion = decoded <= _MAX_READ_OVER_WRITTEN * prod(view.shape) * view.dtype.itemsize
    return is_in_proportion and not any(traffic.is_excessive(0) for traffic in by_array)


def slabs_of_view(sink: ZarrSink, view: ArrayView, settings: Settings) -> Partition | None:
    """Return the slabs for a change of layout, or None if each region can read for itself."""
    if not view.stored or view.dtype.kind in "OT":
        return None
    if not _decodes_too_much(sink, view.chunk_shape(), settings):
        return None
    widest = max(view.dtype.itemsize, *(operand.dtype.itemsize for operand in view.inputs))
    return slabs_for(Plan.of_view(view), sink.tiles.largest, widest, settings)


def slabs_of_blocks(sink: ZarrSink, blocks: Blocks, settings: Settings) -> Partition | None:
    """Return Dask's blocks as slabs for a change of layout, or None if regions can take them directly.

    Without one, Dask holds every block until the last region that takes a piece of it.
    """
    if _has_text(sink):
        return None
    block, itemsize = tuple(max(1, *sizes) for sizes in blocks), sink.layout.dtype.itemsize
    taken_bytes = prod(map(min, map(max, block, sink.region_shape), sink.shape)) * itemsize
    is_crossed = taken_bytes > 2 * max(settings.task_bytes, prod(block) * itemsize)
    if is_crossed and _decodes_too_much(sink, block, settings):
        return Partition.of_blocks(blocks)
    return None


def _has_text(sink: ZarrSink) -> bool:
    """Whether a sink's values have no fixed size, so that they can be neither weighed nor spilled."""
    return sink.layout.dtype.kind in "OT"


def _decodes_too_much(sink: ZarrSink, chunk: Shape, settings: Settings) -> bool:
    """Whether to decode each source chunk for every region that it meets would cost too much."""
    chunks = decodings = 1
    for length, chunk_length, region_length in zip(sink.shape, chunk, sink.region_shape):
        steps = chunk_length, region_length, lcm(chunk_length, region_length)
        count, regions, shared_cuts = (-(-length // step) for step in steps)
        chunks, decodings = chunks * count, decodings * (count + regions - shared_cuts)
    size = prod(chunk) * sink.layout.dtype.itemsize
    return Traffic(chunks, chunks * size, decodings * size).is_excessive(2 * settings.task_bytes)


def _of_whole_chunks(
    sink: ZarrSink, chunks: Shape, aligned: Sequence[bool], max_elements: int
) -> ZarrSink:
    """Return the sink with regions that hold whole source chunks, as far as that fits.

    Along an axis where the two grids are offset, a longer region makes the straddling chunks fewer.
    """
    objects = sink.layout.object_shape
    times = [
        min(
            lcm(length, chunk) // length if is_aligned else 4 * -(-chunk // length),
            -(-max(1, end) // length),
        )
        for length, chunk, is_aligned, end in zip(objects, chunks, aligned, sink.layout.shape)
    ]
    while prod(times) * prod(objects) > max_elements and max(times, default=1) > 1:
        covered = [(n > 1, n * length / chunk) for n, length, chunk in zip(times, objects, chunks)]
        times[covered.index(max(covered))] //= 2
    return replace(sink, region_shape=tuple(n * length for n, length in zip(times, objects)))


def _grid_of(operand: Input) -> tuple[object, ...]:
    assert isinstance(operand.source, StoredArray)
    lengths = operand.source.layout.chunk_shape
    return tuple(None if a is None else (operand.positions[a], lengths[a]) for a in operand.axes)


def _first_chunk_offset(segment: Segment, axis: int) -> int:
    """How far into a stored chunk the view's axis would begin; -1 if it runs backwards or skips."""
    operand = next(iter(segment.inputs), None)
    if operand is None or (stored := operand.axes[axis]) is None:
        return 0
    if not isinstance(operand.source, StoredArray):
        return -1
    positions, length = operand.positions[stored], operand.source.layout.chunk_shape[stored]
    if not isinstance(positions, range) or positions.step != 1:
        return -1
    return (positions.start - segment.box[axis].start) % length
