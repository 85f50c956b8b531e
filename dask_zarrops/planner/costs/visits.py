"""How often the chunks behind some inputs are decoded, if each of many boxes is read by itself.

The boxes are given as ``Spans`` along each axis, and chunks are counted axis by axis. Counts along
different *lines* multiply; those of axes on one line go in step, as the coordinates of points do.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, starmap
from math import prod
from typing import NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.plan.expressions import Input
from dask_zarrops.plan.grids import cell_numbers
from dask_zarrops.plan.nodes.carried import Carried
from dask_zarrops.plan.nodes.map_blocks import MapBlocks
from dask_zarrops.plan.positions import Picks, Positions, is_dense
from dask_zarrops.plan.sources import Node, Spans
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region, whole

_MAX_DECODINGS = 3
_MAX_LISTED = 1 << 20


class Traffic(NamedTuple):
    """What one pass reads."""

    chunks: int
    distinct_bytes: int
    decoded_bytes: int
    """More, where boxes cut through chunks."""

    def is_excessive(self, negligible_bytes: int) -> bool:
        """Whether saving the array and loading it again, about two more decodings, would be quicker."""
        once = self.distinct_bytes
        return self.decoded_bytes > max(_MAX_DECODINGS * once, once + negligible_bytes)


class Visited(NamedTuple):
    """One read of a stored array, or one use of an unknown function, by all the boxes together."""

    source: StoredArray | MapBlocks
    distinct: int
    """The chunks or the blocks that it reaches."""
    total: float
    """How many are decoded or computed."""


def stored_traffic(visits: Iterable[Visited]) -> Traffic:
    chunks = distinct = decoded = 0.0
    for source, count, total in visits:
        if isinstance(source, StoredArray):
            chunks += count
            distinct += count * source.layout.chunk_bytes
            decoded += total * source.layout.chunk_bytes
    return Traffic(round(chunks), round(distinct), round(decoded))


class _BrokenLine(NamedTuple):
    """A line whose spans have been cut up or left out, so that they are in step with no other's."""

    line: object
    marks: bytes


class _AxisCounts(NamedTuple):
    """Along one stored axis, the chunks that each of some spans meets."""

    line: object
    firsts: HostArray
    lasts: HostArray
    counts: HostArray
    distinct: int
    sparse: Positions | None = None
    """The positions, if they are picked or have steps."""


class _Counts(NamedTuple):
    """A ``Visited`` that is still given axis by axis, so that two can be seen to share a read."""

    source: StoredArray | MapBlocks
    axes: list[_AxisCounts]
    repeats: int
    """How often it is all read, because it is broadcast."""
    broken: frozenset[object] = frozenset()
    """The broken lines that it is broadcast along. Reads for different boxes along those share nothing."""
    is_private: bool = False
    """Whether it shares no read with any other input, as is so behind a carried state."""

    @property
    def total(self) -> int:
        lines: dict[object, HostArray] = {}
        for axis in self.axes:
            lines[axis.line] = lines.get(axis.line, 1) * axis.counts
        return self.repeats * prod(int(counts.sum()) for counts in lines.values())

    @property
    def summed(self) -> Visited:
        total = self.total
        return Visited(self.source, min(total, prod(axis.distinct for axis in self.axes)), total)


def block_traffic(view: ArrayView, spans: Sequence[Spans]) -> dict[str, Traffic]:
    """Return the traffic of each stored array, if each of some boxes is read by itself."""
    by_array = defaultdict(list)
    for segment in view.segments:
        if (inside := spans_within(spans, segment.box)) is not None:
            for visited in visits_to(segment.inputs, inside):
                by_array[visited.source.token].append(visited)
    return {token: stored_traffic(visits) for token, visits in by_array.items()}


def visits_to(
    inputs: Iterable[Input], spans: Sequence[Spans], repeats: Sequence[int] | None = None
) -> list[Visited]:
    """Return what is read and called for some inputs, if they are taken together, box by box.

    ``repeats`` says how often an input is read along an axis where it is broadcast. By default
    that is once for each span.
    """
    seen: set[object] = set()
    each = (visits for operand in inputs for visits in _counts_of(operand, spans, repeats, seen))
    return [visits.summed for visits in _shared(each)]


def spans_within(spans: Sequence[Spans], box: Region) -> list[Spans] | None:
    """Return the parts of some boxes that lie in a box, counted from its corner; None if none do."""
    clipped, is_met = [], dict[object, HostArray]()
    for along, bounds in zip(spans, box):
        starts = np.maximum(along.starts, bounds.start) - bounds.start
        stops = np.minimum(along.stops, bounds.stop) - bounds.start
        clipped.append(along._replace(starts=starts, stops=stops))
        is_met[along.line] = is_met.get(along.line, True) & (starts < stops)
    if not all(marks.any() for marks in is_met.values()):
        return None
    lines = {
        line: line if met.all() else _BrokenLine(line, met.tobytes())
        for line, met in is_met.items()
    }

    def kept(along: Spans, met: HostArray) -> Spans:
        resumes = (
            None if along.resumes is None else (along.resumes & np.append(False, met[:-1]))[met]
        )
        return Spans(lines[along.line], along.starts[met], along.stops[met], resumes)

    return [kept(along, is_met[along.line]) for along in clipped]


def _counts_of(
    operand: Input, spans: Sequence[Spans], repeats: Sequence[int] | None, seen: set[object]
) -> Iterator[_Counts]:
    source = operand.source
    if not isinstance(source, StoredArray | Node):
        return
    along = dict(zip(operand.axes, spans))
    source_spans = [
        along.get(axis) or Spans.whole((axis, source.token), 1)
        for axis in range(len(operand.positions))
    ]
    counts = repeats or [len(each.starts) for each in spans]
    unused = {
        s.line: n for s, n in zip(spans, counts) if all(s.line != o.line for o in source_spans)
    }
    times = prod(unused.values())
    broken = frozenset(line for line in unused if isinstance(line, _BrokenLine))
    if isinstance(source, StoredArray):
        axes = map(_axis_counts, operand.positions, source_spans, source.layout.chunk_shape)
        yield _Counts(source, list(axes), times, broken)
        return
    edges = starmap(source.edges_for, enumerate(operand.positions))
    boxes = list(map(_boxes_met, operand.positions, source_spans, edges))
    if len({spans.line for spans in source_spans}) < len(source_spans):
        # Cut at the node's edges they are no longer in step, and every combination is a bound.
        boxes = [box._replace(line=(box.line, axis)) for axis, box in enumerate(boxes)]
    mark = (
        source.token,
        times,
        broken,
        *((s.line, s.starts.tobytes(), s.stops.tobytes()) for s in boxes),
    )
    if mark in seen:
        return
    seen.add(mark)
    if isinstance(source, MapBlocks):
        blocks = map(_axis_counts, whole(source.shape), boxes, source.blocks.edges)
        yield _Counts(source, list(blocks), times)
    behind = source.spans_behind(boxes)
    if isinstance(source, Carried):
        inner = _counts_carried(source, *behind)
    else:
        inner = chain(
            *(_counts_in(view, spans, seen) for view, spans in zip(source.inputs, behind))
        )
    for visits in inner:
        yield visits._replace(repeats=visits.repeats * times, broken=visits.broken | broken)


def _counts_in(view: ArrayView, spans: Sequence[Spans], seen: set[object]) -> Iterator[_Counts]:
    for segment in view.segments:
        if inside := spans_within(spans, segment.box):
            for operand in segment.inputs:
                yield from _counts_of(operand, inside, None, seen)


def _counts_carried(node: Carried, spans: list[Spans]) -> Iterator[_Counts]:
    """Count the reads of a node's input, which are made for one of the node's boxes at a time."""
    along, edges, times = spans[node.axis], node.partition.edges[node.axis], 1
    if (cell_numbers(along.stops, edges) - cell_numbers(along.starts, edges)).sum() > _MAX_LISTED:
        # It is started again so often that to list its steps would take long, so this is a bound.
        times, line = along.starts.size, _BrokenLine(along.line, b"")
        along = Spans(line, along.starts.min(keepdims=True), along.stops.max(keepdims=True))
    steps = _boxes_met(range(edges[-1]), along, edges)
    inner = _counts_in(node.view, [*spans[: node.axis], steps, *spans[node.axis + 1 :]], set())
    for visits in _shared(inner):
        yield visits._replace(repeats=visits.repeats * times, is_private=True)


def _axis_counts(positions: Positions, spans: Spans, length: int | HostArray) -> _AxisCounts:
    if isinstance(positions, Picks):
        owners, numbers, _, _ = _cells_met(positions.indices, spans, length)
        counts = np.bincount(owners)
        ends = counts.cumsum()
        firsts, lasts = numbers[ends - counts], numbers[ends - 1]
        return _AxisCounts(spans.line, firsts, lasts, counts, np.unique(numbers).size, positions)
    firsts, lasts = (cell_numbers(ends, length) for ends in _ends_of(positions, spans))
    counts = np.minimum(lasts - firsts + 1, spans.stops - spans.starts)
    sparse = None if is_dense(positions) else positions
    return _AxisCounts(spans.line, firsts, lasts, counts, _distinct(firsts, lasts, counts), sparse)


def _ends_of(positions: range, spans: Spans) -> tuple[HostArray, HostArray]:
    """Return the least and the greatest position in each span."""
    firsts = positions.start + positions.step * spans.starts
    lasts = positions.start + positions.step * (spans.stops - 1)
    return (firsts, lasts) if positions.step > 0 else (lasts, firsts)


def _distinct(firsts: HostArray, lasts: HostArray, counts: HostArray) -> int:
    if firsts.size == 1:
        return int(counts[0])
    order = np.argsort(firsts, kind="stable")
    stops = np.maximum.accumulate(lasts[order] + 1)
    starts = np.maximum(firsts[order], np.append(0, stops[:-1]))
    return int(np.minimum(np.maximum(stops - starts, 0), counts[order]).sum())


def _boxes_met(positions: Positions, spans: Spans, edges: HostArray) -> Spans:
    """Return the spans of a node that are evaluated: those given, cut at the node's edges."""
    if isinstance(positions, Picks):
        owners, _, starts, lasts = _cells_met(positions.indices, spans, edges)
    else:
        lows, highs = _ends_of(positions, spans)
        owners, numbers = _listed(cell_numbers(lows, edges), cell_numbers(highs, edges) + 1)
        starts = np.maximum(edges[numbers], lows[owners])
        lasts = np.minimum(edges[numbers + 1] - 1, highs[owners])
        if not is_dense(positions):  # Only every so many are wanted, and some boxes have none.
            starts += (positions.start - starts) % abs(positions.step)
            lasts -= (lasts - positions.start) % abs(positions.step)
            owners, starts, lasts = (array[starts <= lasts] for array in (owners, starts, lasts))
    is_cut = owners.size != spans.starts.size
    line = _BrokenLine(spans.line, owners.tobytes()) if is_cut else spans.line
    resumes = spans.resumed[owners]
    resumes[1:] |= owners[1:] == owners[:-1]
    return Spans(line, starts, lasts + 1, resumes)


def _cells_met(
    indices: HostArray, spans: Spans, cuts: int | HostArray
) -> tuple[HostArray, HostArray, HostArray, HostArray]:
    """List each span with each chunk that it meets, and the least and greatest index in that."""
    owners, places = _listed(spans.starts, spans.stops)
    indices = indices[places]
    if (np.diff(indices) < 0).any():
        indices = indices[np.lexsort((indices, owners))]
    numbers = cell_numbers(indices, cuts)
    starts = np.flatnonzero(np.diff(owners, prepend=-1) | np.diff(numbers, prepend=-1))
    lasts = np.append(starts[1:], indices.size) - 1
    return owners[starts], numbers[starts], indices[starts], indices[lasts]


def _listed(starts: HostArray, stops: HostArray) -> tuple[HostArray, HostArray]:
    """Return which range each number belongs to, and the numbers of all the ranges in turn."""
    lengths = stops - starts
    owners = np.arange(starts.size).repeat(lengths)
    return owners, np.arange(owners.size) + (starts + lengths - lengths.cumsum())[owners]


def _shared(counts: Iterable[_Counts]) -> list[_Counts]:
    by_array: dict[str, list[_Counts]] = defaultdict(list)
    for visits in counts:
        _add(by_array[visits.source.token], visits)
    return [visits for each in by_array.values() for visits in each]


def _add(earlier: list[_Counts], visits: _Counts) -> None:
    """As the reader does, let one read serve two inputs where it takes fewer chunks."""
    for number, other in enumerate(earlier if isinstance(visits.source, StoredArray) else ()):
        both = _together(other, visits)
        if both and both.total < other.total + visits.total:
            earlier[number] = both
            return
    earlier.append(visits)


def _together(one: _Counts, other: _Counts) -> _Counts | None:
    """Return the counts of one read that serves two inputs, or None if none can."""
    if one.is_private or other.is_private or one.broken != other.broken:
        return None
    axes, is_sparse = [], any(axis.sparse is not None for axis in (*one.axes, *other.axes))
    for ours, theirs in zip(one.axes, other.axes):
        if ours.counts.size != theirs.counts.size or one.repeats != other.repeats:
            return None
        is_whole = ours.counts.size == 1 and _BrokenLine not in (type(ours.line), type(theirs.line))
        if ours.line != theirs.line and not is_whole:
            return None
        pairs = zip(
            (ours.firsts, ours.lasts, ours.counts), (theirs.firsts, theirs.lasts, theirs.counts)
        )
        if ours.sparse == theirs.sparse and all((a == b).all() for a, b in pairs):
            axes.append(ours)
            continue
        if is_sparse:  # It is read in pieces, which need not be those of the other.
            return None
        firsts, lasts = np.minimum(ours.firsts, theirs.firsts), np.maximum(ours.lasts, theirs.lasts)
        counts = lasts - firsts + 1
        axes.append(_AxisCounts(ours.line, firsts, lasts, counts, _distinct(firsts, lasts, counts)))
    return one._replace(axes=axes)
