"""Which values go to which cell of a result, and the plan that reads them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from dask_zarrops.kernels.blocks import HostArray, Shape
from dask_zarrops.plan.boxes import BoxTree
from dask_zarrops.plan.expressions import Expr, Input, inputs_of
from dask_zarrops.plan.positions import Picks, Positions, indices_of, positions_of, taken
from dask_zarrops.plan.sources import Codes, Computed, DaskBlocks, Node, digest
from dask_zarrops.plan.views import ArrayView, side_by_side
from dask_zarrops.reducers.groups.grouping import Grouping
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region

Term = TypeVar("Term")
Other = TypeVar("Other")


@dataclass(frozen=True, eq=False)
class Terms(Generic[Term]):
    """What a reducer takes in. Each term is a view; or, within one segment, an expression."""

    columns: tuple[Term, ...]
    """The values; several for a joint histogram."""
    weights: Term | None = None
    where: Term | None = None
    """Elements that fail it are left out, as masked ones are, but keep their places."""
    selection: tuple[Term, ...] = ()
    """Boolean indexes, applied in turn. Nothing later is computed for the elements that fail one."""
    by: Term | None = None
    """Labels, which vary only along the reduced axes."""

    def __iter__(self) -> Iterator[Term]:
        optional = (term for term in (self.weights, self.where, self.by) if term is not None)
        return iter((*self.columns, *optional, *self.selection))

    def mapped(self, change: Callable[[Term], Other]) -> "Terms[Other]":
        """Return the terms with each one changed, in the order of iteration."""
        columns = tuple(map(change, self.columns))
        optional = self.weights, self.where, self.by
        weights, where, by = (None if term is None else change(term) for term in optional)
        return Terms(columns, weights, where, tuple(map(change, self.selection)), by)


GROUP_AXIS = -1
"""Groups that are numbered beforehand are partitioned as one more axis, after the plan's own."""


class CodesAlong(NamedTuple):
    axis: int
    codes: HostArray


@dataclass(frozen=True, eq=False)
class Aggregation:
    """The values that a statistic is taken of, and how they are divided into cells."""

    terms: Terms[ArrayView]
    """Of one shape."""
    grouping: Grouping = field(default_factory=Grouping)
    """With a selection, it keeps no axis."""
    places: tuple[Positions, ...] | None = None
    """If the cells have been sorted: along each kept axis, where each of the result's now is."""

    @property
    def shape(self) -> Shape:
        return self.terms.columns[0].shape

    @property
    def kept(self) -> tuple[int, ...]:
        return self.grouping.kept

    @property
    def groups(self) -> int | None:
        return self.grouping.numbered

    @property
    def kept_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.kept)

    @property
    def result_places(self) -> tuple[Positions, ...]:
        """Along each kept axis, where each of the result's cells is in the views."""
        return self.places or grid.whole(self.kept_shape)

    @property
    def result_axes(self) -> tuple[int, ...]:
        return self.kept if self.groups is None else (*self.kept, GROUP_AXIS)

    @property
    def result_shape(self) -> Shape:
        return self.kept_shape if self.groups is None else (*self.kept_shape, self.groups)

    @cached_property
    def codes_along(self) -> CodesAlong | None:
        """The groups' codes and their axis, if the plan holds them and they vary along only one."""
        by = self.terms.by
        labels = by.segments[0].expression if by and len(by.segments) == 1 else None
        if not isinstance(labels, Input) or not isinstance(labels.source, Codes):
            return None
        codes = labels.arranged(taken(labels.source.values, labels.positions))
        axes = [axis for axis, length in enumerate(codes.shape) if length > 1]
        return CodesAlong(axes[0], codes.reshape(-1)) if len(axes) == 1 else None

    @cached_property
    def token(self) -> str:
        return digest(
            self.terms.mapped(lambda view: view.token), self.kept, self.groups, self.places
        )

    @cached_property
    def inputs(self) -> list[Input]:
        return inputs_of(s.expression for view in self.terms for s in view.segments)

    @cached_property
    def all_inputs(self) -> list[Input]:
        """Its inputs and those of its nodes, at any depth."""
        return inputs_of(operand for view in self.terms for operand in view.all_inputs)

    def as_stored(self) -> "Aggregation":
        """Return the same result with the axes and positions in the order of the first stored array.

        Then chunks are reduced without being reordered, and ``x.T.max()`` can share ``x.min()``'s read.
        """
        stored = [
            operand for operand in self.inputs if isinstance(operand.source, StoredArray | Node)
        ]
        if not stored:
            return self
        first = min(
            stored, key=lambda operand: (operand.axes.count(None), -_carried_length(operand))
        )
        axes = [a for a, length in enumerate(self.shape) if length > 1 or a in self.kept]
        order = sorted(
            axes, key=lambda axis: -1 if (source_axis := first.axes[axis]) is None else source_axis
        )
        moves = {axis: self._rising_order(first, axis) for axis in axes}
        index = tuple(moves.get(axis, 0) for axis in range(len(self.shape)))
        terms = self.terms
        if index != grid.whole(self.shape):
            terms = terms.mapped(lambda view: view.indexed(index))
        terms = terms.mapped(lambda view: view.transposed([axes.index(axis) for axis in order]))
        kept, places = tuple(map(order.index, self.kept)), None
        if any(moves[axis] != range(self.shape[axis]) for axis in self.kept):
            places = tuple(positions_of(np.argsort(indices_of(moves[axis]))) for axis in self.kept)
        return replace(self, terms=terms, grouping=replace(self.grouping, kept=kept), places=places)

    def _rising_order(self, operand: Input, axis: int) -> Positions:
        """Return the index that sorts an input's positions along an axis, so no chunk is met twice."""
        source_axis, everything = operand.axes[axis], range(self.shape[axis])
        if source_axis is None:
            return everything
        positions = operand.positions[source_axis]
        if not isinstance(positions, Picks):
            is_harmless = positions.step > 0 or (axis in self.kept and not operand.leads[axis])
            return everything if is_harmless else everything[::-1]
        others = (i for i in self.inputs if isinstance(i.source, StoredArray | Node))
        orders = {i.positions[along] for i in others if (along := i.axes[axis]) is not None}
        if len(orders) > 1 or any(len(view.segments) > 1 for view in self.terms):
            return everything
        return positions_of(np.argsort(positions.indices, kind="stable"))


def _carried_length(operand: Input) -> int:
    """Return how far an input goes along the axes that carry a state, which must be read forwards."""
    axes = (axis for axis, lead in zip(operand.axes, operand.leads) if lead and axis is not None)
    return sum(len(operand.positions[axis]) for axis in axes)


class PlanSegment(NamedTuple):
    """A box in which each view of each aggregation is one expression. Most plans are one box."""

    box: Region
    terms: tuple[Terms[Expr], ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """Aggregations of one shape that share one read. If one numbers its groups, all have those."""

    aggregations: tuple[Aggregation, ...]

    @classmethod
    def of_view(cls, view: ArrayView) -> "Plan":
        """Return the plan that reads all of one view."""
        return cls((Aggregation(Terms((view,))),))

    @property
    def shape(self) -> Shape:
        return self.aggregations[0].shape

    @cached_property
    def segments(self) -> list[PlanSegment]:
        parts = side_by_side(self.views)
        return [PlanSegment(box, self._regrouped(iter(expressions))) for box, expressions in parts]

    @cached_property
    def views(self) -> list[ArrayView]:
        return [view for aggregation in self.aggregations for view in aggregation.terms]

    @cached_property
    def leads(self) -> Shape:
        return tuple(map(max, zip(*(view.leads for view in self.views))))

    @cached_property
    def tree(self) -> BoxTree[PlanSegment]:
        return BoxTree.of(self.segments)

    @cached_property
    def computed(self) -> list[Computed]:
        sources = (source for view in self.views for source in view.computed)
        return list({source.token: source for source in sources}.values())

    @cached_property
    def blocks(self) -> list[DaskBlocks]:
        """The inputs that are Dask's blocks. If there are any, there are no other inputs."""
        return [
            operand.source for operand in self._inputs if isinstance(operand.source, DaskBlocks)
        ]

    @property
    def _inputs(self) -> list[Input]:
        return inputs_of(
            operand for aggregation in self.aggregations for operand in aggregation.inputs
        )

    def _regrouped(self, expressions: Iterator[Expr]) -> tuple[Terms[Expr], ...]:
        return tuple(a.terms.mapped(lambda _: next(expressions)) for a in self.aggregations)
