"""An array described as regions of stored arrays, so that it can be read without its graph."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, is_narrow, native
from dask_zarrops.metrics import Meter
from dask_zarrops.scan.steps import Steps
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region

Index = tuple[range | int | None, ...]
"""For each axis the positions to keep or the one to pick, with None to insert an axis."""


@dataclass(frozen=True, eq=False)
class Segment:
    """A region of one stored array, and the box that it fills in the view."""

    array: StoredArray
    positions: Region
    """Along each stored axis, in the view's order, so a step can be negative."""
    axes: tuple[int | None, ...]
    """The stored axis behind each axis of the view; None for an inserted one."""
    corner: tuple[int, ...]
    steps: Steps = field(default_factory=Steps)

    @cached_property
    def region(self) -> Region:
        return tuple(_rising(positions) for positions in self.positions)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else len(self.positions[axis]) for axis in self.axes)

    @property
    def placement(self) -> tuple[Any, ...]:
        """Equal for segments that put the same stored elements in the same places."""
        return self.array.__dask_tokenize__(), self.positions, self.axes, self.corner

    def indexed(self, index: Index) -> "Segment | None":
        positions = list(self.positions)
        placed: list[tuple[int | None, int]] = []
        old = zip(self.axes, self.corner, self.shape)
        for entry in index:
            if entry is None:
                placed.append((None, 0))
                continue
            axis, start, length = next(old)
            wanted = entry if isinstance(entry, range) else range(entry, entry + 1)
            first, ours = _overlap(wanted, start, start + length)
            if not ours:
                return None
            if axis is not None:
                ends = positions[axis][ours[0] - start], positions[axis][ours[-1] - start]
                step = positions[axis].step * ours.step if len(ours) > 1 else 1
                positions[axis] = range(ends[0], ends[1] + (1 if step > 0 else -1), step)
            if isinstance(entry, range):
                placed.append((axis, first))
        axes, corner = tuple(a for a, _ in placed), tuple(c for _, c in placed)
        return Segment(self.array, tuple(positions), axes, corner, self.steps)

    def arranged(
        self, values: HostArray, starts: tuple[int, ...]
    ) -> tuple[HostArray, tuple[int, ...]]:
        """A box of ``region`` that begins at ``starts``, in the view's axes, and its corner."""
        offsets = list(starts)
        for axis, positions in enumerate(self.positions):
            if positions.step < 0:
                values = np.flip(values, axis)
                offsets[axis] = len(positions) - starts[axis] - values.shape[axis]
        shown = [axis for axis in self.axes if axis is not None]
        shape = [1 if axis is None else values.shape[axis] for axis in self.axes]
        values = values.transpose(shown + [a for a in range(values.ndim) if a not in shown])
        corner = (at + (0 if a is None else offsets[a]) for at, a in zip(self.corner, self.axes))
        return values.reshape(shape), tuple(corner)

    def read(self, meter: Meter) -> HostArray:
        stored = self.array.read(self.region, meter)
        values, _ = self.arranged(stored, (0,) * stored.ndim)
        if self.steps.value.function is None:
            return values
        if values.size and not any(stored.strides):  # Nothing is stored, so it is one value.
            return np.broadcast_to(self.steps.value.evaluate(stored.flat[:1])[0], values.shape)
        return np.asarray(self.steps.value.evaluate(values))


@dataclass(frozen=True, eq=False)
class ArrayView:
    segments: tuple[Segment, ...]
    shape: tuple[int, ...]
    dtype: DType
    """Of the values after the steps."""

    @classmethod
    def of(cls, array: StoredArray) -> "ArrayView":
        shape = array.layout.shape
        segment = Segment(array, grid.whole(shape), tuple(range(len(shape))), (0,) * len(shape))
        return cls((segment,) if prod(shape) else (), shape, array.layout.dtype)

    @property
    def has_few_values(self) -> bool:
        """Whether every value comes from a table of at most 65,536."""
        narrow = all(is_narrow(segment.array.layout.dtype) for segment in self.segments)
        return is_narrow(self.dtype) or (
            narrow and len({p.steps.token for p in self.segments}) <= 4
        )

    @property
    def placement(self) -> tuple[Any, ...]:
        return self.shape, tuple(segment.placement for segment in self.segments)

    def __dask_tokenize__(self) -> object:
        return repr(self.placement), [segment.steps.token for segment in self.segments]

    def check_size(self, max_chunk_bytes: int) -> None:
        for segment in self.segments:
            segment.array.check_size(segment.region, max_chunk_bytes)

    def indexed(self, index: Index) -> "ArrayView":
        segments = (segment.indexed(index) for segment in self.segments)
        shape = (1 if i is None else len(i) for i in index if not isinstance(i, int))
        return ArrayView(tuple(filter(None, segments)), tuple(shape), self.dtype)

    def transposed(self, order: tuple[int, ...]) -> "ArrayView":
        def permuted(items: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(items[axis] for axis in order)

        segments = (
            replace(p, axes=permuted(p.axes), corner=permuted(p.corner)) for p in self.segments
        )
        return ArrayView(tuple(segments), permuted(self.shape), self.dtype)

    def with_steps(self, steps: list[Steps]) -> "ArrayView":
        segments = tuple(
            replace(segment, steps=new) for segment, new in zip(self.segments, steps, strict=True)
        )
        dtype = segments[0].steps.dtype_from(segments[0].array.layout.dtype)
        return ArrayView(segments, self.shape, native(dtype))

    def chunk_shape(self) -> tuple[int, ...]:
        """About how far one stored chunk reaches along each axis."""
        if not self.segments:
            return tuple(max(1, length) for length in self.shape)
        segment = self.segments[0]
        chunk = segment.array.layout.chunk_shape
        return tuple(
            1 if a is None else -(-chunk[a] // segment.region[a].step) for a in segment.axes
        )

    @cached_property
    def _tree(self) -> "_Bounds":
        return _Bounds.of(self.segments)

    def read(self, box: Region, meter: Meter) -> HostArray:
        """The values in a box. The steps must have no mask."""
        inside = replace(self, segments=tuple(self._tree.meeting(box))).indexed(box)
        if len(inside.segments) == 1:
            return inside.segments[0].read(meter)
        out = np.empty(inside.shape, self.dtype)
        for segment in inside.segments:
            out[tuple(slice(at, at + n) for at, n in zip(segment.corner, segment.shape))] = (
                segment.read(meter)
            )
        return out


@dataclass(frozen=True)
class _Bounds:
    """A tree of bounding boxes. Segments that follow each other lie together, so the boxes are tight."""

    spans: tuple[tuple[int, int], ...]
    halves: tuple["_Bounds", ...]
    segments: tuple[Segment, ...]

    @classmethod
    def of(cls, segments: tuple[Segment, ...]) -> "_Bounds":
        if len(segments) < 2:
            spans = [(at, at + n) for s in segments for at, n in zip(s.corner, s.shape)]
            return cls(tuple(spans), (), segments)
        middle = len(segments) // 2
        one, two = cls.of(segments[:middle]), cls.of(segments[middle:])
        spans = [(min(a, c), max(b, d)) for (a, b), (c, d) in zip(one.spans, two.spans)]
        return cls(tuple(spans), (one, two), ())

    def meeting(self, box: Region) -> Iterator[Segment]:
        ends = [sorted((along[0], along[-1])) for along in box if along]
        waiting = [self] if all(box) else []
        while waiting:
            node = waiting.pop()
            for (first, last), (low, high) in zip(ends, node.spans):
                if last < low or first >= high:
                    break
            else:
                yield from node.segments
                waiting += node.halves[::-1]


def concatenated(views: list[ArrayView], axis: int) -> ArrayView:
    def moved(items: tuple[int, ...], to: int) -> tuple[int, ...]:
        return *items[:axis], to, *items[axis + 1 :]

    segments: list[Segment] = []
    offset = 0
    for view in views:
        segments += [
            replace(p, corner=moved(p.corner, p.corner[axis] + offset)) for p in view.segments
        ]
        offset += view.shape[axis]
    return ArrayView(tuple(segments), moved(views[0].shape, offset), views[0].dtype)


def index_for(region: Any, shape: tuple[int, ...]) -> tuple[range | int, ...]:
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


def _rising(positions: range) -> range:
    return positions if positions.step > 0 else positions[::-1]


def _overlap(wanted: range, low: int, high: int) -> tuple[int, range]:
    """The wanted positions from ``low`` up to ``high``, and how many come before them."""
    near, far = (low, high) if wanted.step > 0 else (high - 1, low - 1)
    first, stop = (max(0, -((wanted.start - end) // wanted.step)) for end in (near, far))
    return first, wanted[first:stop]
