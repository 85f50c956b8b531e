"""Putting fused scans into a graph in place of the reductions that they answer."""

from dask_zarrops.execute.scans.graph import OutputLayer, ScanGraph
from dask_zarrops.frontends.graph.choosing.decisions import Decisions
from dask_zarrops.frontends.graph.rewriting.draft import Draft
from dask_zarrops.frontends.graph.rewriting.fallback import Fallback
from dask_zarrops.frontends.graph.rewriting.wholes import Wholes
from dask_zarrops.planner.sharing import SharedScan, changes_layout


def splice_scans(draft: Draft, decisions: Decisions) -> list[SharedScan]:
    """Put in the scans of the fused reductions, merged with those that our functions have made."""
    graph, layers = draft.original, draft.layers
    outputs = {name: fusion.output for name, fusion in decisions.fusions.items()}
    for name in decisions.running().keys() & layers.keys():
        if type(layer := layers[name]) is OutputLayer:
            request = layer.output.request
            if request.arrays or changes_layout(request):
                outputs[name] = layer.output
    scans = decisions.scans_of(outputs)
    if not scans:
        return []
    wholes = Wholes(draft, decisions)
    for shared in scans:
        has_fusion = any(output.name in decisions.fusions for output in shared.outputs)
        if len(shared.requests) == 1 and not has_fusion:
            continue  # The graph has this scan already.
        scan = ScanGraph(shared.requests, shared.scan)
        for output in shared.outputs:
            if output.request.functions:
                fallback = Fallback.of(
                    graph, decisions.dependencies, output.name, decisions.settings
                )
                scan.add_output(output, fallback=fallback)
            elif output.name in decisions.fusions and wholes.suits(output):
                wholes.add(scan, output)
            else:
                scan.add_output(output)
        draft.put_all(scan)
    wholes.extend()
    return scans
