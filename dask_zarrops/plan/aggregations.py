"""Which values go to which cell of a result, and the plan that reads them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.boxes import BoxTree
from dask_zarrops.plan.expressions import DaskBlocks, Expr, InMemory, Input, digest, inputs_of
from dask_zarrops.plan.views import ArrayView, side_by_side
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import Region

Term = TypeVar("Term")
Other = TypeVar("Other")


@dataclass(frozen=True, eq=False)
class Terms(Generic[Term]):
    """What a reducer takes in: as views, or within one box as expressions."""

    columns: tuple[Term, ...]
    """The values; several for a joint histogram."""
    weights: Term | None = None
    where: Term | None = None
    """Elements that fail it are met, but missing."""
    selection: tuple[Term, ...] = ()
    """Boolean indexes, applied in turn. Nothing later is computed for the elements that fail one."""

    def __iter__(self) -> Iterator[Term]:
        optional = (term for term in (self.weights, self.where) if term is not None)
        return iter((*self.columns, *optional, *self.selection))

    def mapped(self, change: Callable[[Term], Other]) -> "Terms[Other]":
        """In the order of iteration."""
        columns = tuple(map(change, self.columns))
        weights, where = (None if t is None else change(t) for t in (self.weights, self.where))
        return Terms(columns, weights, where, tuple(map(change, self.selection)))


@dataclass(frozen=True, eq=False)
class Aggregation:
    terms: Terms[ArrayView]
    """Of one shape."""
    kept: tuple[int, ...] = ()
    """The axes that tell the cells apart, in the result's order. A selection keeps none."""

    @property
    def shape(self) -> Shape:
        return self.terms.columns[0].shape

    @property
    def kept_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.kept)

    @cached_property
    def token(self) -> str:
        return digest(self.terms.mapped(lambda view: view.token), self.kept)

    @cached_property
    def inputs(self) -> list[Input]:
        return inputs_of(s.expression for view in self.terms for s in view.segments)

    def as_stored(self) -> "Aggregation":
        """The same result with the axes as the first stored array has them.

        Then chunks are reduced without being reordered, and ``x.T.max()`` can share ``x.min()``'s read.
        """
        stored = [given for given in self.inputs if isinstance(given.source, StoredArray)]
        if not stored:
            return self
        first = min(stored, key=lambda given: given.axes.count(None))
        axes = [a for a, length in enumerate(self.shape) if length > 1 or a in self.kept]
        order = sorted(axes, key=lambda axis: -1 if (own := first.axes[axis]) is None else own)
        flips = tuple(
            range(length)[:: -1 if self._runs_back(first, axis) else 1] if axis in axes else 0
            for axis, length in enumerate(self.shape)
        )
        terms = self.terms
        if any(not isinstance(flip, range) or flip.step < 0 for flip in flips):
            terms = terms.mapped(lambda view: view.indexed(flips))
        terms = terms.mapped(lambda view: view.transposed([axes.index(axis) for axis in order]))
        return replace(self, terms=terms, kept=tuple(map(order.index, self.kept)))

    def _runs_back(self, given: Input, axis: int) -> bool:
        own = given.axes[axis]
        return axis not in self.kept and own is not None and given.positions[own].step < 0


class Part(NamedTuple):
    """A box in which every term of every aggregation is one expression."""

    box: Region
    terms: tuple[Terms[Expr], ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """Aggregations of one shape, which share one read."""

    aggregations: tuple[Aggregation, ...]

    @property
    def shape(self) -> Shape:
        return self.aggregations[0].shape

    @cached_property
    def parts(self) -> list[Part]:
        views = [view for aggregation in self.aggregations for view in aggregation.terms]
        return [Part(box, self._regrouped(iter(own))) for box, own in side_by_side(views)]

    @cached_property
    def tree(self) -> BoxTree[Part]:
        return BoxTree.of(self.parts)

    @cached_property
    def in_memory(self) -> list[InMemory]:
        return list(
            {
                i.source.name: i.source for i in self._inputs if isinstance(i.source, InMemory)
            }.values()
        )

    @cached_property
    def blocks(self) -> list[DaskBlocks]:
        """If there are any, there are no other inputs."""
        return [given.source for given in self._inputs if isinstance(given.source, DaskBlocks)]

    @property
    def _inputs(self) -> list[Input]:
        return inputs_of(given for aggregation in self.aggregations for given in aggregation.inputs)

    def _regrouped(self, expressions: Iterator[Expr]) -> tuple[Terms[Expr], ...]:
        return tuple(a.terms.mapped(lambda _: next(expressions)) for a in self.aggregations)
