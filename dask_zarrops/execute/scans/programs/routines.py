"""Reading windows and running programs on them, many windows in one call that does not hold the GIL.

A *routine* has a buffer for each array that a program takes by windows. For each window it reads the
stored arrays into theirs, computes the ``Reduce`` nodes into theirs, and last runs the program.
Many windows are given as *bounds*: for each window and axis, a start and a stop.
"""

from collections.abc import Callable, Sequence, Set
from itertools import starmap
from math import prod
from time import perf_counter
from typing import NamedTuple

import numpy as np

from dask_zarrops.execute.scans.programs.attempts import Unsuited
from dask_zarrops.execute.scans.programs.inputs import ProgramInputs
from dask_zarrops.execute.scans.programs.nested import add_reduction
from dask_zarrops.kernels.backends import read_loop
from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.kernels.chunks import IS_UNREAD, WINDOW
from dask_zarrops.kernels.cpu.programs import loops
from dask_zarrops.kernels.cpu.programs.calls import Calls
from dask_zarrops.kernels.cpu.programs.program import Program
from dask_zarrops.plan.expressions import Input
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.plan.positions import hull
from dask_zarrops.planner.windows import WINDOW_BYTES
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region, cell_total, whole
from dask_zarrops.storage.loops.compiled import MAX_CALL_BYTES, MAX_RUN, CompiledLoop, loop_for
from dask_zarrops.storage.loops.windows import WindowChunks, shaped

_NEGLIGIBLE = 32
"""A program may have short rows if another takes this many times its values."""


class Cuts(NamedTuple):
    """How a box is cut into windows."""

    largest: Shape
    axes: Set[int]
    """Along the others, every window spans the box."""
    ragged_axes: Set[int]
    """Along these, some windows are shorter than the largest."""


class _Frame(NamedTuple):
    """An array or a program's box, of which one part goes with each window."""

    shape: Shape
    follows: tuple[int | None, ...]
    """For each axis, the axis of the windows that it is cut along; None if it is always whole."""

    def room(self, cuts: Cuts) -> Shape:
        """Return the shape of its largest part."""
        along = zip(self.shape, self.follows)
        return tuple(length if axis is None else cuts.largest[axis] for length, axis in along)

    def differs_in_every_window(self, cuts: Cuts) -> bool:
        return cuts.axes <= set(self.follows)

    def bounds(self, windows: HostArray) -> HostArray:
        """Return its part for each window."""
        bounds = np.empty((len(windows), len(self.shape), 2), np.int64)
        for own_axis, (length, axis) in enumerate(zip(self.shape, self.follows)):
            bounds[:, own_axis] = (0, length) if axis is None else windows[:, axis]
        return bounds

    def behind(self, operand: Input) -> "_Frame":
        """Return the frame of the values that an input of this box selects from its source."""
        follows = dict(zip(operand.axes, self.follows))
        shape = tuple(map(len, operand.positions))
        return _Frame(shape, tuple(map(follows.get, range(len(shape)))))


class _Step(NamedTuple):
    program: Program
    frame: _Frame
    buffers: list[HostArray]
    """Of the inputs that it takes by windows."""


class _ArrayBuffer:
    """The memory that a region of a stored array is read into, each window's part at its corner."""

    def __init__(self, loop: CompiledLoop, region: Region, frame: _Frame, room: Shape) -> None:
        self.loop, self.frame = loop, frame
        self.memory = np.empty(prod(room), loop.array.dtype)
        self.values = shaped(loop, self.memory, room)
        self.usual_chunks = cell_total(whole(room), loop.array.layout.chunk_shape)
        self._corner = np.array([span.start for span in region])
        self._last = np.zeros((1, len(room), 2), np.int64)

    def chunks_of(self, windows: HostArray) -> WindowChunks | None:
        """List the next windows' chunks, or return None if the buffer need not change."""
        bounds = self.frame.bounds(windows) + self._corner[:, None]
        is_new = (bounds != np.concatenate([self._last, bounds[:-1]])).any(axis=(1, 2))
        self._last = bounds[-1:]
        return WindowChunks(self.loop, bounds, is_new) if is_new.any() else None


class Routine:
    """Reads and computes a program's inputs for many windows, and runs it on each.

    It raises ``Unsuited`` if an input needs Python, or if its programs would be slow.
    """

    def __init__(
        self, inputs: ProgramInputs, streamed: Sequence[Input], shape: Shape, cuts: Cuts
    ) -> None:
        """The ``streamed`` inputs are cropped to the program's box, which has this shape."""
        self._inputs, self._cuts, self._meter = inputs, cuts, inputs.reader.meter
        self._known: dict[str, tuple[object, HostArray]] = {}
        """By each source's token: what is selected of it, and its buffer."""
        self._arrays: list[_ArrayBuffer] = []
        self._steps: list[_Step] = []
        follows = tuple(axis if axis in cuts.axes else None for axis in range(len(shape)))
        self._add(inputs.program, streamed, _Frame(shape, follows))
        if not self._arrays:
            raise Unsuited("it reads no stored array")
        self._check_rows()

    def run(self, windows: HostArray, skips: Callable[[Region], bool]) -> None:
        """Go through some windows. One with nothing stored is left out if ``skips`` deals with it."""
        if (np.diff(windows)[..., 0] > self._cuts.largest).any():
            raise RuntimeError("a window is larger than the routine's buffers")
        for program, frame, buffers in self._steps:
            program.bind(frame.room(self._cuts), buffers)
        count = MAX_RUN // max(array.usual_chunks for array in self._arrays)
        for first in range(0, len(windows), count):
            self._run(windows[first : first + count], skips)
        for array in self._arrays:
            array.loop.finish()

    def _run(self, windows: HostArray, skips: Callable[[Region], bool]) -> None:
        status, calls, reads = np.zeros(2, np.int64), Calls(), {}
        for array in self._arrays:
            if chunks := array.chunks_of(windows):
                arguments = chunks.arguments(array.memory, array.values.shape)
                calls.call(read_loop().read_window, status, *arguments)
                self._meter["covered-bytes"] += chunks.total_bytes
                reads[array] = chunks
        for program, frame, _ in self._steps:
            calls.call(loops.run_window, status, program.code, *_places(frame.bounds(windows)))
        words, entries = calls.as_arrays()
        per_call = max(1, MAX_CALL_BYTES // sum(array.memory.nbytes for array in self._arrays))
        # A buffer that later windows use again has to be filled, even if its chunks are absent.
        may_skip = all(array.frame.differs_in_every_window(self._cuts) for array in self._arrays)
        started, metered = perf_counter(), self._meter["kernel"]
        while status[WINDOW] < len(windows):
            loops.run_windows(words, entries, status, min(len(windows), status[WINDOW] + per_call))
            if not status[IS_UNREAD]:
                continue
            number = status[WINDOW]
            is_absent = may_skip and all(chunks.is_absent(number) for chunks in reads.values())
            if is_absent and skips(tuple(starmap(range, windows[number].tolist()))):
                status[WINDOW] += 1
                continue
            for array, chunks in reads.items():
                chunks.complete(number, array.values[tuple(map(slice, chunks.shapes[number]))])
        reading = sum(chunks.finish() for chunks in reads.values())
        self._meter["kernel"] = metered + perf_counter() - started - reading

    def _add(self, program: Program, streamed: Sequence[Input], frame: _Frame) -> None:
        """Add a program, after all that makes its inputs."""
        buffers = []
        for operand in streamed:
            buffers.append(operand.arranged(self._buffer_for(operand, frame.behind(operand))))
        self._steps.append(_Step(program, frame, buffers))

    def _buffer_for(self, operand: Input, frame: _Frame) -> HostArray:
        """Return the buffer that will have each window's part of an input, with its source's axes."""
        source, region = operand.source, tuple(map(hull, operand.positions))
        if operand.positions != region:
            raise Unsuited("it skips or reorders positions")
        source = source.opened() if isinstance(source, StoredArray) else source
        if source.token not in self._known:
            if isinstance(source, StoredArray):
                buffer = self._read(source, region, frame)
            elif isinstance(source, Reduce):
                buffer = self._reduced(source, region, frame)
            else:
                raise Unsuited(f"it takes windows of a {type(source).__name__}")
            self._known[source.token] = (region, frame), buffer
        selected, buffer = self._known[source.token]
        if selected != (region, frame):
            raise Unsuited("it takes two parts of one array, which may share chunks")
        return buffer

    def _read(self, array: StoredArray, region: Region, frame: _Frame) -> HostArray:
        loop = loop_for(array, region, self._meter)
        if loop is None or not array.dtype.isnative:
            raise Unsuited("the compiled loop cannot read its array")
        buffer = _ArrayBuffer(loop, region, frame, frame.room(self._cuts))
        if buffer.usual_chunks > MAX_RUN:
            raise Unsuited("a window has too many chunks")
        self._arrays.append(buffer)
        return buffer.values

    def _reduced(self, node: Reduce, region: Region, frame: _Frame) -> HostArray:
        self._check_node(node, frame)
        box = node.needs(region)[0]
        views = node.terms.mapped(lambda view: view.indexed(box))
        if any(len(view.segments) > 1 for view in views):
            raise Unsuited("the node's values are several expressions")
        follows = dict(zip(node.grouping.kept, frame.follows))
        inner = _Frame(tuple(map(len, box)), tuple(map(follows.get, range(len(box)))))
        inputs = self._inputs.for_another(len(box))
        terms = views.mapped(lambda view: view.segments[0].expression)
        finishing, values = add_reduction(node, terms, inner.room(self._cuts), inputs)
        self._add(inputs.program, inputs.streamed, inner)
        self._add(finishing, [], _Frame((values.size,), (None,)))
        return values

    def _check_node(self, node: Reduce, frame: _Frame) -> None:
        fits_a_program = all(reducer.fits_a_program for reducer in node.statistic.first())
        if node.grouping.windows or node.needs_one_order or not fits_a_program:
            raise Unsuited(f"no program does this {node.name}")
        room = frame.room(self._cuts)
        is_within_a_box = all(length <= most for length, most in zip(room, node.partition.largest))
        if not (is_within_a_box and frame.differs_in_every_window(self._cuts)):
            raise Unsuited("the windows do not follow the node's boxes")
        if node.statistic.nbytes(prod(room)) > min(WINDOW_BYTES, self._inputs.max_held_bytes):
            raise Unsuited("the node's state is large, so it is better made a strip at a time")

    def _check_rows(self) -> None:
        rooms = [step.frame.room(self._cuts) for step in self._steps]
        most = max(map(prod, rooms))
        for (program, frame, _), room in zip(self._steps, rooms):
            # A short window leaves gaps in the buffers, so its rows end at the last ragged axis.
            ragged = [
                own for own, axis in enumerate(frame.follows) if axis in self._cuts.ragged_axes
            ]
            if _NEGLIGIBLE * prod(room) > most and not program.suits(room, max(ragged, default=0)):
                raise Unsuited("its rows are short")


def _places(bounds: HostArray) -> tuple[HostArray, HostArray]:
    """Return the corners and the shapes of some windows, with a program's extra axis first."""
    corners = np.zeros((len(bounds), 1 + bounds.shape[1]), np.int64)
    shapes = np.ones_like(corners)
    corners[:, 1:], shapes[:, 1:] = bounds[..., 0], bounds[..., 1] - bounds[..., 0]
    return corners, shapes
