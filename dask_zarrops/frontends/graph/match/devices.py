"""CuPy blocks as the source of a reduction."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module

from dask.highlevelgraph import HighLevelGraph, Layer

from dask_zarrops.frontends.graph.match.matches import Fusion, Match, OneInput
from dask_zarrops.frontends.graph.tasks import Unfusable, declared_by
from dask_zarrops.frontends.graph.tracing.declarations import Declarations
from dask_zarrops.frontends.graph.tracing.lineage import Lineage
from dask_zarrops.kernels.blocks import Block, native
from dask_zarrops.plan.sources import DaskBlocks
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.reducers.base import Result

_STAYS = "CuPy blocks are fused only in a reduction of one whole array"


def holds_cupy(layer: Layer) -> bool:
    return str(declared_by(layer).get("chunk_type")).startswith("cupy.")


def fused_on_device(graph: HighLevelGraph, match: Match) -> Fusion:
    """Return a reduction of CuPy blocks as they are, with a CuPy array for its block, as stock has.

    Only for reductions of a whole array. Our states are on the host, so along an axis stock Dask,
    which keeps its own on the GPU, is quicker.
    """
    if not match.takes_device_blocks:
        raise Unfusable("its blocks are on a GPU")
    if doubt := Declarations(graph).doubt_about(match.source):
        raise Unfusable(doubt)
    declared = declared_by(graph.layers[match.source])
    blocks = DaskBlocks(match.source, declared["chunks"], native(declared["dtype"]), True)
    lineage = Lineage(ArrayView.of(blocks), declared["chunks"])
    output = match.fuse(OneInput(match.source, lineage, _STAYS)).output
    if output.request.aggregation.kept:
        raise Unfusable(_STAYS)
    return Fusion(replace(output, finish=_OnDevice(output.finish)), frozenset())


@dataclass(frozen=True)
class _OnDevice:
    finish: Callable[[Result], object]

    def __call__(self, result: Result) -> Block:
        return import_module("cupy").asarray(self.finish(result))
