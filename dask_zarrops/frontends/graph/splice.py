"""Putting fused scans into a graph in place of the reductions that they answer."""

from dask_zarrops.execute.scans.graph import OutputLayer, ScanGraph
from dask_zarrops.frontends.graph.decisions import Decisions
from dask_zarrops.frontends.graph.draft import Draft
from dask_zarrops.frontends.graph.sharing import (
    SharedScan,
    changes_layout,
    has_stored,
    shared_scans,
)
from dask_zarrops.frontends.graph.wholes import Wholes


def splice_scans(draft: Draft, decisions: Decisions) -> list[SharedScan]:
    graph, layers = draft.original, draft.layers
    outputs = {name: fusion.output for name, fusion in decisions.fusions.items()}
    live = decisions.needed({name: set(output.request.needs) for name, output in outputs.items()})
    for name in sorted(live & layers.keys(), key=str):
        if type(layer := layers[name]) is OutputLayer and (
            has_stored(layer.output.request) or changes_layout(layer.output.request)
        ):
            outputs[name] = layer.output
    scans = shared_scans(graph, draft.needs, outputs)
    wholes = Wholes(graph, decisions)
    for requests, own in scans:
        if len(requests) > 1 or any(output.name in decisions.fusions for output in own):
            scan = ScanGraph(requests)
            for output in own:
                if output.name in decisions.fusions and wholes.suits(output):
                    wholes.add(scan, output)
                else:
                    scan.add_output(output)
            for name, layer in scan.layers.items():
                draft.put(name, layer, scan.dependencies[name])
    if wholes.layers:
        wholes.extend()
        for name, layer in wholes.layers.items():
            draft.put(name, layer, wholes.dependencies[name])
    return scans
