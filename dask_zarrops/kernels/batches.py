"""What a kernel is given: some values, and the cells of a state that they belong to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import (
    Block,
    Filtered,
    HostArray,
    Shape,
    broadcast,
    flattened,
    namespace,
    on_device,
)
from dask_zarrops.kernels.cuda.residency import when_copied

if TYPE_CHECKING:
    from dask_zarrops.kernels.protocol import Kernels

SlotFinder: TypeAlias = Callable[[HostArray, Backend], HostArray]
"""Gives each label's slot, or -1."""


def positions(shape: Shape, axis: int, like: Block) -> Block:
    """0, 1, 2, ... along one axis, in an array that broadcasts to the shape and is where ``like`` is."""
    along = [length if other == axis else 1 for other, length in enumerate(shape)]
    return namespace(like).arange(shape[axis]).reshape(along)


class Targets(NamedTuple):
    """A box of a task's cells. A state has a row for each cell of ``tile``, in C order."""

    tile: Shape
    """The shape of all the task's cells, of length 1 along the reduced axes."""
    corner: Shape
    shape: Shape

    @classmethod
    def one(cls, cell: int, cells: int) -> "Targets":
        """Return a single cell as the target of a batch of shape (1, n)."""
        return cls((cells, 1), (cell, 0), (1, 1))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def strides(self) -> Shape:
        return tuple(prod(self.tile[axis + 1 :]) for axis in range(len(self.tile)))

    @property
    def steps(self) -> list[int]:
        """How far the state's row moves for a position along each axis: 0 along the reduced ones."""
        return [stride if length > 1 else 0 for stride, length in zip(self.strides, self.tile)]

    @property
    def first(self) -> int:
        """The state's row for the box's first cell."""
        number = 0
        for at, length in zip(self.corner, self.tile):
            number = number * length + at
        return number

    def numbers(self, like: Block = None) -> Block:
        """The row of each cell, in an array of the box's shape that is where ``like`` is."""
        steps = (
            positions(self.shape, axis, like) * stride for axis, stride in enumerate(self.strides)
        )
        return sum(steps, self.first)

    def view_of(self, state: HostArray) -> HostArray:
        box = [slice(at, at + length) for at, length in zip(self.corner, self.shape)]
        return state.reshape(self.tile)[tuple(box)]


class BatchPlace(NamedTuple):
    """Where a batch lies, for the reducers to which that matters."""

    corner: Shape
    origin: Shape
    """The corner of its task's box, or of its block if the task has several."""
    extent: Shape
    """The shape of that box."""
    kept: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Runs:
    """The groups of a batch's elements, as runs of equal labels.

    A grouped state has all the cells of one group, and then the next group's.
    """

    shape: Shape
    """Of the labels. It broadcasts to the batch's, and equals it from ``row_axis`` on."""
    row_axis: int
    """The axes from here on are all reduced. They make a row, and no run passes a row's end."""
    starts: HostArray
    """Where each run starts, in C order, and then the size."""
    slots: HostArray
    """Each run's group, or -1 for none."""

    @cached_property
    def firsts(self) -> HostArray:
        """The first run of each row, and then their number."""
        length = prod(self.shape[self.row_axis :])
        return self.starts.searchsorted(np.arange(0, prod(self.shape) + 1, length))

    @property
    def are_single_values(self) -> bool:
        return self.slots.size == prod(self.shape)

    def expanded(self) -> HostArray:
        slots = self.slots if self.are_single_values else self.slots.repeat(np.diff(self.starts))
        return slots.reshape(self.shape)


class TaskLabels(Protocol):
    """The labels of all a task's blocks.

    With them a grouped state has its final size before the first block, and can stay on a device.
    """

    def assign_slots(self, slots_of: SlotFinder) -> bool:
        """Have every label given its slot, and say whether any has one."""

    def slots_for(self, labels: Block, slots_of: SlotFinder) -> Block:
        """The slots that were assigned, for some of the labels that are on a device."""


@dataclass(frozen=True, eq=False)
class Batch:
    """Some elements of an aggregation's terms, with the cells that they are reduced into.

    Its arrays have its number of axes, and broadcast to its shape. They are all on the host or all
    on one device, except that the labels of a batch on a device may be on the host.
    """

    columns: tuple[Block, ...]
    shape: Shape
    """It has an axis, and is never empty."""
    targets: Targets
    where: Block | None = None
    weights: Block | None = None
    """A value that stands for many, as in an absent chunk, has their number as its weight."""
    backend: Backend = Backend.GENERIC
    labels: Block | None = None
    """As they were given, perhaps masked. Kernels take ``groups`` or ``member_cells`` instead."""
    groups: Runs | None = None
    place: BatchPlace | None = None
    task_labels: TaskLabels | None = None
    """With labels, in a task that has blocks on a device."""
    member_cells: Filtered | None = None
    """On a device, in place of ``groups``: the cell of each element that is in a group, flat."""
    recorder: Any = None
    """If its arrays are a program's registers: the kernels that add to that program."""

    @property
    def values(self) -> Block:
        return self.columns[0]

    @property
    def kernels(self) -> "Kernels":
        return self.recorder or self.backend.kernels_for(self.values)

    @property
    def is_grouped(self) -> bool:
        return bool(self.groups or self.member_cells)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def reduced(self) -> tuple[int, ...]:
        return tuple(a for a, (n, m) in enumerate(zip(self.shape, self.targets.shape)) if n != m)

    @property
    def is_plain(self) -> bool:
        """Whether it is one whole array, of which every value counts once."""
        alone = len(self.columns) == 1 and self.where is None and self.weights is None
        return alone and self.values.shape == self.shape

    @property
    def arrays(self) -> list[Block]:
        return [a for a in (*self.columns, self.where, self.weights, self.labels) if a is not None]

    def mapped(self, function: Callable[[Block], Block]) -> "Batch":
        optional = self.where, self.weights, self.labels
        where, weights, labels = (None if a is None else function(a) for a in optional)
        columns = tuple(map(function, self.columns))
        return replace(self, columns=columns, where=where, weights=weights, labels=labels)

    def when_on_host(self, use: Callable[["Batch"], object]) -> None:
        """Call ``use`` with a copy on the host, now or at ``Backend.settle``."""
        arrays = self.arrays

        def rebuild(*copies: HostArray) -> None:
            by_id = dict(zip(map(id, arrays), copies))
            use(self.mapped(lambda array: by_id[id(array)]))

        when_copied(rebuild, *arrays)

    def expanded(self, array: Block) -> Block:
        return broadcast(array, self.shape)

    def flat(self, array: Block) -> Block:
        return flattened(self.expanded(array))

    def by_cell(self, array: Block) -> Block:
        """One of its arrays, with a row of values for each cell."""
        reduced = self.reduced
        kept = tuple(axis for axis in range(len(self.shape)) if axis not in reduced)
        return flattened(self.expanded(array).transpose(kept + reduced)).reshape(
            self.targets.size, -1
        )

    def into_same_cell(self, values: Block) -> "Batch":
        """Other flat values, for a batch that has one target."""
        targets = Targets.one(self.targets.first, prod(self.targets.tile))
        row = values.reshape(1, -1)
        return replace(self, columns=(row,), shape=row.shape, targets=targets)


class Moments(NamedTuple):
    """The weight, mean and spread of each cell's values, in float64."""

    weights: HostArray
    means: HostArray
    squares: HostArray
    """The weighted sum of squared deviations from the mean."""

    def within(self, targets: Targets) -> "Moments":
        return Moments(*map(targets.view_of, self))

    def absorb(self, other: "Moments") -> None:
        """Add another part in place, by Chan's formula, which is stable."""
        weights, means, squares = self
        if not (on_device(weights) or weights.any() or means.any()):
            weights[...], means[...], squares[...] = other
            return
        together = weights + other.weights
        share = other.weights / np.where(together != 0, together, np.inf)
        shift = other.means - means
        squares += other.squares + shift * (weights * share) * shift
        means += shift * share
        weights[...] = together


class Outlines(NamedTuple):
    """The area and extent of each cell. The last three have a column for each of a batch's last axes."""

    areas: HostArray
    sums: HostArray
    """Of the elements' positions."""
    starts: HostArray
    stops: HostArray
