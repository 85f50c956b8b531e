"""An array described by expressions over stored arrays, so that it can be read without its graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from operator import methodcaller
from typing import NamedTuple, TypeVar

import numpy as np
from dask.array.chunk import astype

from dask_zarrops.kernels.blocks import DType, HostArray, Shape, is_narrow, native
from dask_zarrops.plan.boxes import BoxTree, intersection, relative
from dask_zarrops.plan.expressions import (
    Call,
    Constant,
    Expr,
    Index,
    Input,
    Operation,
    inputs_of,
    use_counts,
    with_inputs,
)
from dask_zarrops.plan.grids import AxisGrid, RegularGrid, grid_for
from dask_zarrops.plan.positions import Picks, Positions, positions_of, shifted
from dask_zarrops.plan.sources import Computed, Node, Source, cuts_of, digest
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region

_MAX_TABLES = 4

Kind = TypeVar("Kind")


@dataclass(frozen=True, eq=False)
class Segment:
    """A box of a view, and the values in it. Each input's positions start at the box's corner."""

    box: Region
    expression: Expr

    @cached_property
    def inputs(self) -> list[Input]:
        return inputs_of([self.expression])

    @cached_property
    def uses(self) -> dict[str, int]:
        return use_counts([self.expression])

    def indexed(self, index: Index) -> list["Segment"]:
        """Return its share of an indexed view: a segment for each run of picks that lies in it."""
        spans = iter(self.box)
        runs = [
            [_Run(range(1), None)] if entry is None else _runs_within(entry, next(spans))
            for entry in index
        ]
        segments = []
        for combination in product(*runs):
            box = tuple(run.span for run in combination if not isinstance(run.entry, int))
            change = methodcaller("indexed", tuple(run.entry for run in combination))
            segments.append(Segment(box, with_inputs(self.expression, change)))
        return segments


@dataclass(frozen=True, eq=False)
class ArrayView:
    """An array as boxes side by side, in each of which the values are one expression."""

    segments: tuple[Segment, ...]
    """They fill the shape, and none is empty."""
    shape: Shape
    dtype: DType

    @classmethod
    def of(cls, source: Source) -> "ArrayView":
        whole = Input(source, grid.whole(source.shape), tuple(range(len(source.shape))))
        return cls.filled(whole, source.shape, native(source.dtype))

    @classmethod
    def filled(cls, expression: Expr, shape: Shape, dtype: DType) -> "ArrayView":
        return cls((Segment(grid.whole(shape), expression),) if prod(shape) else (), shape, dtype)

    @cached_property
    def token(self) -> str:
        return digest(self.shape, self.dtype, [(s.box, s.expression.token) for s in self.segments])

    def __dask_tokenize__(self) -> object:
        return self.token

    @cached_property
    def inputs(self) -> list[Input]:
        return inputs_of(segment.expression for segment in self.segments)

    @cached_property
    def all_inputs(self) -> list[Input]:
        """Its own inputs, and those of the nodes that it is made from, at any depth."""
        nodes = (operand.source for operand in self.inputs if isinstance(operand.source, Node))
        inner = (operand for node in nodes for view in node.inputs for operand in view.all_inputs)
        return list({operand.token: operand for operand in (*self.inputs, *inner)}.values())

    def sources(self, kind: type[Kind]) -> list[Kind]:
        """Return each source of one kind that it is made from, at any depth."""
        sources = {operand.source.token: operand.source for operand in self.all_inputs}
        return [source for source in sources.values() if isinstance(source, kind)]

    @property
    def stored(self) -> list[StoredArray]:
        return self.sources(StoredArray)

    @cached_property
    def computed(self) -> list[Computed]:
        return self.sources(Computed)

    @property
    def nodes(self) -> list[Node]:
        return self.sources(Node)  # type: ignore[type-abstract]

    @property
    def depth(self) -> int:
        return max((segment.expression.depth for segment in self.segments), default=0)

    @cached_property
    def largest(self) -> Segment:
        return max(self.segments, key=lambda segment: prod(grid.shape_of(segment.box)))

    @cached_property
    def leads(self) -> Shape:
        """Along each axis, the greatest of its inputs' ``Node.leads``."""
        nodes = (operand.leads for operand in self.inputs if isinstance(operand.source, Node))
        return tuple(map(max, zip((0,) * len(self.shape), *nodes)))

    @property
    def carries(self) -> bool:
        """Whether any node that it is made from carries a state."""
        return any(any(node.leads) for node in self.nodes)

    def carried_bytes(self, shape: Shape) -> int:
        """Return the size of the states that are carried through a box of this shape."""
        each = (sum(operand.carried_bytes(shape) for operand in s.inputs) for s in self.segments)
        return max(each, default=0)

    @cached_property
    def tree(self) -> BoxTree[Segment]:
        return BoxTree.of(self.segments)

    @property
    def has_few_values(self) -> bool:
        """Whether it has few distinct values: it has 8 or 16 bits, or is made of values that have."""
        if is_narrow(self.dtype):
            return True
        if not all(len(s.inputs) == 1 and is_narrow(s.inputs[0].dtype) for s in self.segments):
            return False
        same = self.segments[0].inputs[0] if self.segments else None
        formulas = {with_inputs(s.expression, lambda i: same or i).token for s in self.segments}
        return len(formulas) <= _MAX_TABLES

    def check_size(self, max_chunk_bytes: int) -> None:
        for operand in self.all_inputs:
            if isinstance(operand.source, StoredArray):
                operand.source.check_size(operand.region, max_chunk_bytes)

    def chunk_shape(self) -> Shape:
        """About how far the longest stored chunk reaches along each axis."""
        if not self.segments:
            return tuple(max(1, length) for length in self.shape)
        reach = [1] * len(self.shape)
        for operand in self.largest.inputs:
            for axis, source_axis in enumerate(operand.axes):
                if source_axis is None or not isinstance(operand.source, StoredArray | Node):
                    continue
                cuts = cuts_of(operand.source, source_axis)
                length = cuts if isinstance(cuts, int) else int(np.diff(cuts).max())
                reach[axis] = max(reach[axis], -(-length // operand.region[source_axis].step))
        return tuple(reach)

    def chunk_edges(self, axis: int) -> HostArray:
        """Return where the longest stored chunks behind it meet along an axis, through any nodes."""
        edges = [np.array([0, self.shape[axis]])]
        for segment in self.segments:
            span = segment.box[axis]
            grids = filter(None, (_chunk_grid(operand, axis, span) for operand in segment.inputs))
            if longest := max(grids, key=lambda along: along.reach, default=None):
                edges.append(span.start + longest.edges)
        return np.unique(np.concatenate(edges))

    def indexed(self, index: Index) -> "ArrayView":
        segments = [part for segment in self.segments for part in segment.indexed(index)]
        if any(isinstance(entry, Picks) for entry in index):
            segments.sort(key=lambda segment: [span.start for span in segment.box])
        shape = (1 if i is None else len(i) for i in index if not isinstance(i, int))
        return ArrayView(tuple(segments), tuple(shape), self.dtype)

    def transposed(self, order: Sequence[int]) -> "ArrayView":
        return self.spread(order, tuple(self.shape[axis] for axis in order))

    def spread(self, order: Sequence[int | None], shape: Shape) -> "ArrayView":
        """Return the view with these of its axes, or None for a new one, broadcast to a shape."""
        if shape == self.shape and list(order) == list(range(len(shape))):
            return self
        old_axes = [None if a is None or self.shape[a] != n else a for a, n in zip(order, shape)]
        segments = (
            Segment(
                tuple(range(n) if a is None else segment.box[a] for a, n in zip(old_axes, shape)),
                with_inputs(segment.expression, lambda operand: operand.with_axes(old_axes)),
            )
            for segment in self.segments
        )
        return ArrayView(tuple(segments) if prod(shape) else (), shape, self.dtype)

    def mapped(self, change: Callable[[Expr], Expr], dtype: DType) -> "ArrayView":
        segments = (Segment(segment.box, change(segment.expression)) for segment in self.segments)
        return ArrayView(tuple(segments), self.shape, dtype)


def _chunk_grid(operand: Input, axis: int, span: range) -> AxisGrid | None:
    """Return an input's chunks along an axis. A node that is broadcast along it has only one."""
    source, source_axis = operand.source, operand.axes[axis]
    if source_axis is None:
        return RegularGrid.whole(len(span)) if isinstance(source, Node) else None
    positions = operand.positions[source_axis]
    if isinstance(source, Node):
        return grid_for(positions, source.all_chunk_edges[source_axis])
    if isinstance(source, StoredArray):
        return grid_for(positions, source.layout.chunk_shape[source_axis])
    return None


def applied(operation: Operation, *arguments: ArrayView | Constant) -> ArrayView:
    """Return the result of an elementwise operation on constants and on views of one shape."""
    samples = (a.value if isinstance(a, Constant) else np.empty(0, a.dtype) for a in arguments)
    dtype = operation.function(*samples, **operation.keywords).dtype
    views = [argument for argument in arguments if isinstance(argument, ArrayView)]
    segments = []
    for box, expressions in side_by_side(views):
        remaining = iter(expressions)
        call_arguments = tuple(a if isinstance(a, Constant) else next(remaining) for a in arguments)
        segments.append(Segment(box, Call(operation, call_arguments)))
    return ArrayView(tuple(segments), views[0].shape, dtype)


def cast(view: ArrayView, dtype: DType) -> ArrayView:
    operation = Operation(astype, "astype", {"astype_dtype": dtype})
    return view if view.dtype == dtype else applied(operation, view)


def side_by_side(views: Sequence[ArrayView]) -> list[tuple[Region, tuple[Expr, ...]]]:
    """The boxes in which each of some views of one shape is a single expression."""
    parts: list[tuple[Region, tuple[Expr, ...]]] = [
        (s.box, (s.expression,)) for s in views[0].segments
    ]
    for view in views[1:]:
        if [box for box, _ in parts] == [segment.box for segment in view.segments]:
            parts = [
                (box, (*expressions, s.expression))
                for (box, expressions), s in zip(parts, view.segments)
            ]
            continue
        parts = [
            (
                both,
                (
                    *(_cropped(e, box, both) for e in expressions),
                    _cropped(s.expression, s.box, both),
                ),
            )
            for box, expressions in parts
            for s in view.tree.meeting(box)
            for both in [intersection(box, s.box)]
        ]
    return parts


def _cropped(expression: Expr, box: Region, inner: Region) -> Expr:
    index = relative(inner, box)
    return expression if inner == box else with_inputs(expression, lambda i: i.indexed(index))


def concatenated(views: Sequence[ArrayView], axis: int) -> ArrayView:
    segments, offset = list[Segment](), 0
    for view in views:
        for segment in view.segments:
            box, span = segment.box, segment.box[axis]
            moved = range(span.start + offset, span.stop + offset)
            segments.append(Segment((*box[:axis], moved, *box[axis + 1 :]), segment.expression))
        offset += view.shape[axis]
    shape = views[0].shape
    return ArrayView(tuple(segments), (*shape[:axis], offset, *shape[axis + 1 :]), views[0].dtype)


def overwritten(view: ArrayView, box: Region, value: Constant, axis: int = 0) -> ArrayView:
    """Return the view with one value throughout a box. The axes before ``axis`` are already cropped to it."""
    if axis == len(box):
        return ArrayView.filled(value, view.shape, view.dtype)
    span, everything = box[axis], grid.whole(view.shape)
    before, within, after = (
        view.indexed((*everything[:axis], part, *everything[axis + 1 :]))
        for part in (range(span.start), span, range(span.stop, view.shape[axis]))
    )
    return concatenated([before, overwritten(within, box, value, axis + 1), after], axis)


def index_for(region: object, shape: tuple[int, ...]) -> tuple[range | int, ...]:
    """A user's tuple of slices and integers, checked and completed."""
    entries = list(region) if isinstance(region, tuple | list) else [region]
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    entries = entries[:at] + entries[at + 1 :]
    if len(entries) > len(shape):
        raise IndexError(f"region has {len(entries)} entries but the array has {len(shape)} axes")
    entries[at:at] = [slice(None)] * (len(shape) - len(entries))
    index = []
    for axis, (entry, length) in enumerate(zip(entries, shape)):
        if not isinstance(entry, slice | int | np.integer) or isinstance(entry, bool):
            raise TypeError(f"region must be a tuple of slices or integers, not {region!r}")
        if not isinstance(entry, slice) and not -length <= entry < length:
            raise IndexError(f"region index {entry} is outside axis {axis}, of length {length}")
        index.append(range(length)[entry])
    return tuple(index)


class _Run(NamedTuple):
    """Along one axis, the part of an index that lies in a segment."""

    span: range
    """Where it is in the indexed view."""
    entry: Positions | int | None
    """Counted from the segment's corner."""


def _runs_within(entry: Positions | int, span: range) -> list[_Run]:
    if isinstance(entry, int):
        return [_Run(range(1), entry - span.start)] if entry in span else []
    if isinstance(entry, range):
        first, inside = _overlap(entry, span.start, span.stop)
        place = range(first, first + len(inside))
        return [_Run(place, shifted(inside, -span.start))] if inside else []
    is_inside = (entry.indices >= span.start) & (entry.indices < span.stop)
    ends = np.flatnonzero(np.diff(is_inside, prepend=False, append=False)).tolist()
    return [
        _Run(range(start, stop), positions_of(entry.indices[start:stop] - span.start))
        for start, stop in zip(ends[::2], ends[1::2])
    ]


def _overlap(positions: range, low: int, high: int) -> tuple[int, range]:
    """Return how many positions come before those from ``low`` up to ``high``, and then those."""
    near, far = (low, high) if positions.step > 0 else (high - 1, low - 1)
    first, stop = (max(0, -((positions.start - end) // positions.step)) for end in (near, far))
    return first, positions[first:stop]
