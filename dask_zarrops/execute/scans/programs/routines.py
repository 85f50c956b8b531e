"""Reading windows and running programs on them, many windows in one call that does not hold the GIL.

A *routine* has a buffer for each array that a program takes by windows. For each window it reads the
stored arrays into theirs, computes the ``Reduce`` nodes into theirs, and last runs the program.
"""

from collections.abc import Callable, Sequence
from itertools import starmap
from math import prod
from time import perf_counter
from typing import NamedTuple

import numpy as np

from dask_zarrops.execute.scans.programs.nested import add_reduction
from dask_zarrops.execute.scans.programs.operands import Operands
from dask_zarrops.kernels.backends import read_loop
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.kernels.chunks import IS_UNREAD, WINDOW
from dask_zarrops.kernels.cpu.programs import loops
from dask_zarrops.kernels.cpu.programs.calls import Calls
from dask_zarrops.kernels.cpu.programs.program import Program
from dask_zarrops.plan.expressions import Input
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.plan.positions import hull
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.loops.compiled import MAX_CALL_BYTES, MAX_RUN, encoding_for
from dask_zarrops.storage.loops.feeds import Feed


class Unsuited(Exception):
    """Programs or routines cannot do this job, so a more general way has to."""


class Frame(NamedTuple):
    """An array or a program's box, and the part of it that goes with each of the routine's windows."""

    shape: Shape
    follows: tuple[int | None, ...]
    """For each axis, the axis of the windows that it is cut along; None if it is always whole."""

    def room(self, largest: Shape) -> Shape:
        """Return the shape of its largest part, given that of the largest window."""
        return tuple(
            n if axis is None else largest[axis] for n, axis in zip(self.shape, self.follows)
        )

    def ends(self, windows: HostArray) -> HostArray:
        """Return its part for each window. Both are a start and a stop along each axis."""
        ends = np.empty((len(windows), len(self.shape), 2), np.int64)
        for own_axis, (length, axis) in enumerate(zip(self.shape, self.follows)):
            ends[:, own_axis] = (0, length) if axis is None else windows[:, axis]
        return ends

    def behind(self, operand: Input) -> "Frame":
        """Return the frame of the values that an input of this box selects from its source."""
        follows = dict(zip(operand.axes, self.follows))
        shape = tuple(map(len, operand.positions))
        return Frame(shape, tuple(map(follows.get, range(len(shape)))))


class _Source(NamedTuple):
    feed: Feed
    frame: Frame
    corner: HostArray
    """Of the frame, in the stored array."""


class Routine:
    """One program with all that makes its windows. It raises ``Unsuited`` if those cannot be made so."""

    def __init__(
        self,
        operands: Operands,
        streamed: Sequence[Input],
        frame: Frame,
        largest: Shape,
    ) -> None:
        """The ``streamed`` inputs are cropped to the program's box, and no window exceeds ``largest``."""
        self._largest, self._operands, self._meter = largest, operands, operands.reader.meter
        self._cut_axes = set(frame.follows) - {None}
        self._buffers: dict[str, tuple[object, HostArray]] = {}
        """By each source's token: what is selected of it, and the buffer."""
        self._sources: list[_Source] = []
        self._programs: list[tuple[Program, Frame, list[HostArray]]] = []
        """In the order that they run in, each with the buffers of its operands."""
        self._add(operands.program, streamed, frame)
        if not self._sources:
            raise Unsuited("it reads no stored array")

    @property
    def most_values(self) -> int:
        """The size of the largest window that any of its programs takes."""
        return max(prod(frame.room(self._largest)) for _, frame, _ in self._programs)

    def run(self, windows: HostArray, skips: Callable[[Region], bool]) -> None:
        """Go through some windows, given by their start and stop along each axis.

        One in which nothing is stored is offered to ``skips``, and left out if that returns True.
        """
        assert (np.diff(windows)[..., 0] <= self._largest).all(), "nothing else guards the buffers"
        for program, frame, buffers in self._programs:
            program.bind(frame.room(self._largest), buffers)
        count = MAX_RUN // max(source.feed.chunks_per_window for source in self._sources)
        for first in range(0, len(windows), count):
            self._run(windows[first : first + count], skips)
        for source in self._sources:
            source.feed.finish()

    def _run(self, windows: HostArray, skips: Callable[[Region], bool]) -> None:
        progress, calls, all_reads = np.zeros(2, np.int64), Calls(), []
        for feed, frame, corner in self._sources:
            if reads := feed.reads_of(frame.ends(windows) + corner[:, None]):
                calls.call(read_loop().read_window, progress, *reads.arguments())
                all_reads.append(reads)
        for program, frame, _ in self._programs:
            calls.call(loops.run_window, progress, program.code, *_places(frame.ends(windows)))
        arrays, started = calls.as_arrays(), perf_counter()
        window_bytes = sum(source.feed.memory.nbytes for source in self._sources)
        may_skip = all(self._cut_axes <= {*source.frame.follows} for source in self._sources)
        while (number := progress[WINDOW]) < len(windows):
            stop = min(len(windows), number + max(1, MAX_CALL_BYTES // window_bytes))
            loops.run_windows(*arrays, progress, stop)
            if not progress[IS_UNREAD]:
                continue
            number = progress[WINDOW]
            is_absent = may_skip and all(reads.is_absent(number) for reads in all_reads)
            if is_absent and skips(tuple(starmap(range, windows[number].tolist()))):
                progress[WINDOW] += 1
                continue
            for reads in all_reads:
                reads.complete(number)
        reading = sum(reads.finish() for reads in all_reads)
        self._meter["kernel"] += perf_counter() - started - reading

    def _add(self, program: Program, streamed: Sequence[Input], frame: Frame) -> None:
        buffers = [
            operand.arranged(self._buffer_for(operand, frame.behind(operand)))
            for operand in streamed
        ]
        self._programs.append((program, frame, buffers))

    def _buffer_for(self, operand: Input, frame: Frame) -> HostArray:
        """Return the buffer that will have each window's part of an input, with its source's axes."""
        source, selection = operand.source, (operand.positions, frame)
        if source.token not in self._buffers:
            if operand.positions != (region := tuple(map(hull, operand.positions))):
                raise Unsuited("it skips or reorders positions")
            if isinstance(source, StoredArray):
                buffer = self._read(source.opened(), region, frame)
            elif isinstance(source, Reduce):
                buffer = self._reduced(source, region, frame)
            else:
                raise Unsuited(f"it takes windows of a {type(source).__name__}")
            self._buffers[source.token] = selection, buffer
        known, buffer = self._buffers[source.token]
        if known != selection:
            raise Unsuited("it takes two parts of one array, which may share chunks")
        return buffer

    def _read(self, array: StoredArray, region: Region, frame: Frame) -> HostArray:
        encoding = encoding_for(array, region)
        if encoding is None or not array.dtype.isnative:
            raise Unsuited("the compiled loop cannot read its array")
        feed = Feed(array, encoding, frame.room(self._largest), self._meter)
        if feed.chunks_per_window > MAX_RUN:
            raise Unsuited("a window has too many chunks")
        self._sources.append(_Source(feed, frame, np.array([span.start for span in region])))
        return feed.buffer

    def _reduced(self, node: Reduce, region: Region, frame: Frame) -> HostArray:
        reducers = node.statistic.first()
        if (
            node.grouping.windows
            or node.needs_one_order
            or not all(r.fits_a_program for r in reducers)
        ):
            raise Unsuited(f"no program does this {node.name}")
        is_within_a_box = all(map(int.__le__, frame.room(self._largest), node.partition.largest))
        if not (is_within_a_box and self._cut_axes <= {*frame.follows}):
            raise Unsuited("the windows do not follow the node's boxes")
        (box, *_) = node.needs(region)
        views = node.terms.mapped(lambda view: view.indexed(box))
        if any(len(view.segments) > 1 for view in views):
            raise Unsuited("the node's values are several expressions")
        follows = dict(zip(node.grouping.kept, frame.follows))
        inner = Frame(tuple(map(len, box)), tuple(map(follows.get, range(len(box)))))
        operands, room = self._operands.for_another(len(box)), inner.room(self._largest)
        terms = views.mapped(lambda view: view.segments[0].expression)
        finishing, values = add_reduction(node, terms, room, operands)
        if not operands.program.suits(room):
            raise Unsuited("the node's rows are short")
        self._add(operands.program, operands.streamed, inner)
        self._add(finishing, [], Frame((values.size,), (None,)))
        return values


def _places(ends: HostArray) -> tuple[HostArray, HostArray]:
    """Return the corners and the shapes of some windows, with a program's extra axis first."""
    corners = np.zeros((len(ends), 1 + ends.shape[1]), np.int64)
    shapes = np.ones_like(corners)
    corners[:, 1:], shapes[:, 1:] = ends[..., 0], ends[..., 1] - ends[..., 0]
    return corners, shapes
