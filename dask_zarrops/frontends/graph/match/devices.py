"""CuPy blocks as the source of a reduction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module

from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer

from dask_zarrops.frontends.graph.match.matches import Fusion
from dask_zarrops.frontends.graph.tasks import Invocation, Unfusable, declared_by
from dask_zarrops.frontends.graph.tracing.declarations import Declarations
from dask_zarrops.frontends.graph.tracing.lineage import Lineage
from dask_zarrops.kernels.blocks import Block, native
from dask_zarrops.plan.sources import DaskBlocks
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.reducers.base import Result

_STAYS = "CuPy blocks are fused only in a reduction of one whole array"


def holds_cupy(layer: Layer) -> bool:
    return str(declared_by(layer).get("chunk_type")).startswith("cupy.")


class DeviceBlocks:
    """In place of a ``Tracer``: takes a layer's CuPy blocks as they are.

    Only for reductions of a whole array. Our states are on the host, so along an axis stock Dask,
    which keeps its own on the GPU, is quicker.
    """

    def __init__(self, graph: HighLevelGraph) -> None:
        self._graph = graph

    def trace(self, name: str) -> Lineage:
        if doubt := Declarations(self._graph).doubt_about(name):
            raise Unfusable(doubt)
        declared = declared_by(self._graph.layers[name])
        blocks = DaskBlocks(name, declared["chunks"], native(declared["dtype"]), True)
        return Lineage(ArrayView.of(blocks), declared["chunks"])

    def operands(self, layer: Blockwise, call: Invocation) -> list[Lineage]:
        raise Unfusable(_STAYS)

    def side_by_side(self, names: Sequence[str]) -> list[Lineage]:
        if len(names) > 1:
            raise Unfusable(_STAYS)
        return [self.trace(names[0])]


def giving_cupy(fusion: Fusion) -> Fusion:
    """The same reduction, with a CuPy array for its block, as stock has."""
    output = fusion.output
    if output.request.aggregation.kept:
        raise Unfusable(_STAYS)
    return Fusion(replace(output, finish=_OnDevice(output.finish)), frozenset())


@dataclass(frozen=True)
class _OnDevice:
    finish: Callable[[Result], object]

    def __call__(self, result: Result) -> Block:
        return import_module("cupy").asarray(self.finish(result))
