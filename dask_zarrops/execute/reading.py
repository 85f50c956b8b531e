"""The one reader: it pulls boxes of views through their nodes, down to the stored arrays."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np
from tlz import partition_all

from dask_zarrops.execute.cursors import Cursors
from dask_zarrops.execute.fetching import Fetcher
from dask_zarrops.execute.lookups import Lookups
from dask_zarrops.execute.pieces import joined, pieces_of
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import (
    Block,
    DType,
    HostArray,
    Shape,
    cut,
    native,
    to_host,
    unrepeated,
)
from dask_zarrops.kernels.casts import as_declared
from dask_zarrops.kernels.strips import strips
from dask_zarrops.kernels.workloads import Workload
from dask_zarrops.metrics import Meter
from dask_zarrops.plan.boxes import intersection, relative, slices_of
from dask_zarrops.plan.expressions import Evaluator, Input
from dask_zarrops.plan.grids import grid_for, spans_in
from dask_zarrops.plan.nodes.carried import Carried
from dask_zarrops.plan.positions import Selection, hull, shifted, taken
from dask_zarrops.plan.sources import Codes, Computed, Node
from dask_zarrops.plan.views import ArrayView, Segment
from dask_zarrops.planner.costs.footprint import STRIP_BYTES
from dask_zarrops.planner.windows import WINDOW_BYTES
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region

_WINDOWS_AT_ONCE = 512
"""The reads of this many windows are listed before the first is made."""

Values: TypeAlias = dict[str, Block]
"""By each input's token. Along an axis where it does not vary, a block may have length 1."""

_Later: TypeAlias = Callable[[], HostArray]


@dataclass(frozen=True, eq=False)
class Reader:
    """Reads and computes the inputs of one task."""

    meter: Meter
    backend: Backend = Backend.GENERIC
    tile_bytes: int = 1 << 62
    """The most of a shard that is fetched as one."""
    blocks: Mapping[tuple[object, ...], Block] = field(default_factory=dict)
    """The blocks of ``Computed`` sources that the task was handed, by their keys."""
    errors: Mapping[str, Any] = field(default_factory=np.geterr)
    """NumPy's handling of errors as the user has it, which their own functions run under."""
    lookups: Lookups = field(default_factory=Lookups)
    strip_scale: float = 1
    small_bytes: int = WINDOW_BYTES
    """The size of an array that the task may make to save time, by joining chunks or an operand's blocks."""

    def windows(self, inputs_by_window: Iterable[Mapping[str, Input]]) -> Iterator[Values]:
        """Yield the values of each window's inputs. The next window's may overwrite them.

        An input has the same key in every window.
        """
        cursors = Cursors(self.backend)
        for some in partition_all(_WINDOWS_AT_ONCE, inputs_by_window):
            fetcher, waiting = Fetcher(), deque[dict[str, _Later]]()
            for number, inputs in enumerate(some):
                pull = _Pull(self, fetcher, cursors, number)
                waiting.append({key: pull.input(operand, key) for key, operand in inputs.items()})
                cursors.end_window()
            fetcher.start(self.meter, self.tile_bytes, self.backend)
            while waiting:
                yield {key: later() for key, later in waiting.popleft().items()}
            fetcher.finish()

    def read(self, view: ArrayView, box: Region) -> HostArray:
        """Return a box of a view. Where nothing is stored, it is read-only and takes no memory."""
        return self._pulled(lambda pull: pull.view(view, box))

    def read_into(self, view: ArrayView, box: Region, out: HostArray) -> None:
        """Put a box that lies within one segment in an array, without making a block of it first."""
        segment = next(view.tree.meeting(box))
        stored = _as_stored(segment, relative(box, segment.box), out.dtype)
        # The compiled loop is for small chunks, where it gains more than this would spare.
        if stored and not self.backend.is_compiled:
            assert isinstance(stored.source, StoredArray)
            stored.source.opened().read_into(stored.region, out, self.meter)
        else:
            self._pulled(lambda pull: pull.segment(view, segment, box, out))

    def _pulled(self, ask: Callable[["_Pull"], _Later]) -> HostArray:
        fetcher = Fetcher()
        later = ask(_Pull(self, fetcher, Cursors(self.backend), 0))
        fetcher.start(self.meter, self.tile_bytes, self.backend)
        values = later()
        fetcher.finish()
        return values


def _as_stored(segment: Segment, box: Region, dtype: DType) -> Input | None:
    """Return the input that a box of a segment is, if that is a region of a stored array as it lies."""
    if not isinstance(segment.expression, Input):
        return None
    part = segment.expression.indexed(box)
    is_in_order = part.axes == tuple(range(len(part.positions)))
    is_region = part.is_slice_of_stored and part.positions == part.region
    return part if is_in_order and is_region and part.dtype == dtype else None


@dataclass(frozen=True, eq=False)
class ViewReader:
    """A view that takes nothing from Dask, as something that a write's tasks can share."""

    view: ArrayView
    workload: Workload = field(default_factory=Workload)

    def __dask_tokenize__(self) -> object:
        return self.view.token

    def read(self, box: Region, meter: Meter) -> HostArray:
        return Reader(meter, backend_of_block(self.workload, self.view, box)).read(self.view, box)


def backend_of_block(workload: Workload, view: ArrayView, box: Region) -> Backend:
    """Choose the back end for reading one block of a view."""
    return workload.choose_backend(
        prod(grid.shape_of(box)) * view.dtype.itemsize, (view.token, box)
    )


class _Shared:
    """A value that is computed when it is first taken, and freed when it is last taken."""

    def __init__(self, compute: _Later) -> None:
        self._compute: _Later | None = compute
        self._values: list[HostArray] = []
        self.takers = 0

    def __call__(self) -> HostArray:
        if self._compute:
            self._values, self._compute = [self._compute()], None
        self.takers -= 1
        return self._values[0] if self.takers else self._values.pop()


@dataclass(frozen=True, eq=False)
class _Pull:
    """Lists what one window needs. Each method asks for its reads now, and gives the values later."""

    _reader: Reader
    _fetcher: Fetcher
    _cursors: Cursors
    _window: int
    _lane: tuple[str, ...] = ()
    """The inputs through which it has come to this node."""
    _shared: dict[object, _Shared] = field(default_factory=dict)
    _circle: object = None
    """Only reads of one circle may share a fetch."""

    def view(self, view: ArrayView, box: Region) -> _Later:
        parts = []
        for segment in view.tree.meeting(box):
            both = intersection(box, segment.box)
            parts.append((relative(both, box), self.segment(view, segment, both)))
        if len(parts) == 1:
            return parts[0][1]
        return partial(joined, grid.shape_of(box), view.dtype, parts)

    def input(self, operand: Input, name: str) -> _Later:
        """Ask for an input's values. The name is the same for each window's part of the input."""
        pull = (
            replace(self, _lane=(*self._lane, name)) if isinstance(operand.source, Node) else self
        )
        selected = self._once(
            (operand.source.token, operand.positions), partial(pull._selected, operand)
        )
        return lambda: operand.arranged(unrepeated(selected()))

    def _once(self, key: object, prepare: Callable[[], _Later]) -> _Later:
        if key not in self._shared:
            self._shared[key] = _Shared(prepare())
        self._shared[key].takers += 1
        return self._shared[key]

    def segment(
        self, view: ArrayView, segment: Segment, box: Region, out: HostArray | None = None
    ) -> _Later:
        inside = relative(box, segment.box)
        inputs = {
            operand.token: self.input(operand.indexed(inside), operand.token)
            for operand in segment.inputs
        }
        # With `self` in the closure, a task that stops early would leave its buffers in a cycle.
        reader = self._reader

        def evaluate() -> HostArray:
            values = {token: later() for token, later in inputs.items()}
            started = perf_counter()
            expression = reader.lookups.rewritten(segment.expression)
            rewritten = segment if expression is segment.expression else Segment(box, expression)
            block = _evaluated(view, rewritten, values, grid.shape_of(box), reader.strip_scale, out)
            reader.meter["kernel"] += perf_counter() - started
            return block

        return evaluate

    def _selected(self, operand: Input) -> _Later:
        source = operand.source
        if isinstance(source, Codes):
            return partial(taken, source.values, operand.positions)
        assert isinstance(source, StoredArray | Computed | Node)
        pieces = pieces_of(source, operand.positions, self._reader.small_bytes)
        is_alone = len(pieces) == 1
        parts = [(piece.places, self._piece(source, piece.positions, is_alone)) for piece in pieces]
        if is_alone:
            return parts[0][1]
        return partial(joined, tuple(map(len, operand.positions)), native(source.dtype), parts)

    def _piece(
        self, source: StoredArray | Computed | Node, selection: Selection, keeps: bool
    ) -> _Later:
        if isinstance(source, StoredArray):
            fetch = self._fetcher.ask(source, selection, self._window, self._circle)
            return partial(fetch.take, selection, keeps=keeps)
        box = tuple(map(hull, selection))
        if isinstance(source, Node):
            block = self._once((source.token, "box", box), partial(self._node, source, box))
        else:
            index = next(source.partition.meeting(box))
            box = source.partition.box(index)
            block = partial(_as_declared, self._reader.blocks[source.token, *index], source, box)
        inside = [shifted(positions, -span.start) for positions, span in zip(selection, box)]
        return lambda: taken(block(), inside)

    def _node(self, node: Node, box: Region) -> _Later:
        if isinstance(node, Carried):
            return self._carried(node, box)
        inputs, reader = list(map(self.view, node.inputs, node.needs(box))), self._reader

        def evaluate() -> HostArray:
            values = [later() for later in inputs]
            started = perf_counter()
            with np.errstate(**reader.errors):
                block = node.evaluate(box, values, reader.backend)
            reader.meter["kernel"] += perf_counter() - started
            return block

        return evaluate

    def _carried(self, node: Carried, box: Region) -> _Later:
        """Advance a cursor to the end of a box, one of the node's boxes at a time.

        Each of those is read by itself, or what it shared would be held for the length of the lead.
        """
        axis, meter = node.axis, self._reader.meter
        cursor, reached = self._cursors.claim(self._lane, node, box)
        way = range(reached, box[axis].stop)
        steps = deque[tuple[int, _Later]]()
        for span in spans_in(grid_for(way, node.partition.edges[axis])):
            part = way[span.start : span.stop]
            pull = replace(self, _shared={}, _circle=object())
            steps.append((part.start, pull.view(node.view, (*box[:axis], part, *box[axis + 1 :]))))

        def evaluate() -> HostArray:
            while steps:
                position, later = steps.popleft()
                values, started = later(), perf_counter()
                block = cursor.advance(position, values)
                meter["kernel"] += perf_counter() - started
            return block[(slice(None),) * axis + (slice(-len(box[axis]), None),)]

        return evaluate


def _evaluated(
    view: ArrayView,
    segment: Segment,
    values: Values,
    shape: Shape,
    strip_scale: float,
    out: HostArray | None,
) -> HostArray:
    """Compute a segment's expression on strips that fit the cache."""
    varying = varying_shape(values, len(shape))
    size = strip_size([view, *segment.inputs], strip_scale)
    if out is not None:
        for strip in strips(shape, varying, size):
            out[slices_of(strip)] = _in_strip(segment, values, strip)
        return out
    if isinstance(segment.expression, Input) or prod(varying) <= size:
        block = _in_strip(segment, values, grid.whole(shape))
    else:
        block = np.empty(varying, view.dtype)
        for strip in strips(shape, varying, size):
            cut(block, strip)[...] = _in_strip(segment, values, strip)
    return block if block.shape == shape else np.broadcast_to(block, shape)


def _in_strip(segment: Segment, values: Values, box: Region) -> HostArray:
    evaluator = Evaluator(lambda operand: cut(values[operand.token], box), len(box), segment.uses)
    return evaluator.array(segment.expression)


def _as_declared(block: Block, source: Computed, box: Region) -> HostArray:
    """Return one of Dask's blocks in the dtype that the plan's kernels were chosen for."""
    shape = grid.shape_of(box)
    if (is_masked := np.ma.is_masked(block)) or np.shape(block) != shape:
        fault = "is masked" if is_masked else f"has shape {np.shape(block)}"
        raise ValueError(
            f"an operand declares a plain block of shape {shape}, but that block "
            f"{fault}; correct the meta or the chunks given to map_blocks"
        )
    return np.asarray(to_host(as_declared(block, native(source.dtype))))


def strip_size(arrays: Iterable[ArrayView | Input], scale: float) -> int:
    return max(1, int(scale * STRIP_BYTES) // max(1, *(array.dtype.itemsize for array in arrays)))


def varying_shape(values: Values, ndim: int) -> Shape:
    shapes = [block.shape for block in values.values()]
    return shapes[0] if len(shapes) == 1 else tuple(map(max, zip((1,) * ndim, *shapes)))
