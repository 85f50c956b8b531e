"""The rules for coarsenings, whose windows lie side by side within the blocks."""

from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING

from dask.highlevelgraph import MaterializedLayer

from dask_zarrops.frontends.graph.layers.coarsening import (
    WindowReduction,
    coarsening_in,
    reduction_within_blocks,
)
from dask_zarrops.frontends.graph.layers.trees import Tree, tree_at
from dask_zarrops.frontends.graph.tasks import Unfusable, unknown
from dask_zarrops.frontends.graph.tracing.lineage import Lineage, reshaping
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.reducers.groups.grouping import Grouping

if TYPE_CHECKING:
    from dask_zarrops.frontends.graph.tracing.tracer import Tracer


def by_dask(tracer: "Tracer", name: str, layer: MaterializedLayer) -> Lineage:
    """Trace ``da.coarsen``."""
    coarsening = coarsening_in(name, layer)
    source = tracer.sized(coarsening.source)
    pairs = list(zip(source.chunks, coarsening.factors, strict=True))
    is_regular = all(
        all(sizes) and sum(sizes) >= factor and not any(n % factor for n in checked)
        for sizes, factor in pairs
        for checked in [sizes[:-1] if coarsening.trims else sizes]
    )
    if not is_regular or len(layer) != prod(source.block_counts) or source.reorderings:
        raise unknown(name)
    chunks = tuple(tuple(n // factor for n in sizes if n >= factor) for sizes, factor in pairs)
    return _coarsened(name, source, coarsening.reduction, coarsening.factors, chunks)


def by_reshaping(tracer: "Tracer", name: str) -> Lineage:
    """Trace a reduction of the axes that a reshape has split off, as xarray's ``coarsen`` is.

    For example, a shape of (24, 30) is made (12, 2, 10, 3), and axes 1 and 3 are reduced.
    """
    tree = tree_at(tracer.graph, name)
    source = tracer.sized(tree.source)
    factors = _factors_in(tree, source.chunks)
    chunks = tuple(source.chunks[axis] for axis in tree.kept)
    unsplit = tuple(tuple(n * factor for n in sizes) for sizes, factor in zip(chunks, factors))
    has_shape = tuple(map(sum, unsplit)) == source.view.shape and all(map(all, chunks))
    if not has_shape or source.reorderings != (reshaping(unsplit, source.chunks),):
        raise unknown(name)
    reduction = reduction_within_blocks(name, tree, source.block_counts)
    return _coarsened(name, source, reduction, factors, chunks)


def _factors_in(tree: Tree, chunks: Chunks) -> Shape:
    """Return, for each kept axis, the length of the reduced axis that follows it; or else 1."""
    return tuple(sum(chunks[axis + 1]) if axis + 1 in tree.axes else 1 for axis in tree.kept)


def _coarsened(
    name: str, source: Lineage, reduction: WindowReduction, factors: Shape, chunks: Chunks
) -> Lineage:
    if not (statistic := reduction.statistic_for(source.view.dtype, prod(factors))):
        raise unknown(name)
    if not source.reads:
        raise Unfusable(source.reason)
    grouping = Grouping.in_windows(factors)
    node = Reduce(Terms((source.view,)), grouping, statistic, Partition.of_blocks(chunks))
    return replace(source, view=ArrayView.of(node), chunks=chunks, reorderings=())
