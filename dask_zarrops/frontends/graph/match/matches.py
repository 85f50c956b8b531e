"""What a rule gives: a stock reduction that was recognised, and how to ask a scan for the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dask.blockwise import Blockwise

from dask_zarrops.frontends.graph.tasks import Invocation, Unfusable
from dask_zarrops.frontends.graph.tracing.lineage import Lineage
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.plan.aggregations import Aggregation, Terms
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.requests import Output
from dask_zarrops.reducers.groups.grouping import Grouping, Labelling


class InputTracer(Protocol):
    """What gives a match the lineages of its inputs: a ``Tracer``, or ``OneInput``."""

    def trace(self, name: str) -> Lineage: ...

    def operands(self, layer: Blockwise, call: Invocation) -> list[Lineage]: ...

    def side_by_side(self, names: Sequence[str]) -> list[Lineage]: ...


@dataclass(frozen=True)
class OneInput:
    """In place of a ``Tracer``, for a reduction of just one layer whose lineage is known."""

    name: str
    lineage: Lineage
    refusal: str
    """The reason that is given if it takes any other."""

    def trace(self, name: str) -> Lineage:
        return self.side_by_side([name])[0]

    def operands(self, layer: Blockwise, call: Invocation) -> list[Lineage]:
        raise Unfusable(self.refusal)

    def side_by_side(self, names: Sequence[str]) -> list[Lineage]:
        if list(names) != [self.name]:
            raise Unfusable(self.refusal)
        return [self.lineage]


class Fusion(NamedTuple):
    """What a scan is to give in place of a stock reduction."""

    output: Output
    reads: frozenset[str]
    """The stock layers that read the same chunks."""


@dataclass(frozen=True)
class Match:
    """A reduction that a quick look has recognised."""

    source: str
    """The layer that is reduced."""
    fuse: Callable[[InputTracer], Fusion]
    """Traces the source and checks every task, so it is put off until it may be of use."""
    takes_device_blocks: bool = True


def aggregation_of(
    terms: Terms[ArrayView], kept: tuple[int, ...] = (), labelling: Labelling | None = None
) -> Aggregation:
    """Return the aggregation for a statistic that can take its values in the order they are stored."""
    return in_given_order(terms, kept, labelling).as_stored()


def in_given_order(
    terms: Terms[ArrayView], kept: tuple[int, ...], labelling: Labelling | None = None
) -> Aggregation:
    """Return the aggregation for a statistic that must know where each value is."""
    aggregation = Aggregation(terms, Grouping(kept, labelling))
    for dtype in {view.dtype for view in terms} | {read.dtype for read in aggregation.inputs}:
        _check_real(dtype)
    return aggregation


def _check_real(dtype: DType) -> None:
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise Unfusable(f"its values are {dtype}")
