"""Finding our plans in a graph that Dask has optimised already, as it does an argument of ``delayed``."""

from collections.abc import Iterable
from typing import Any

from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import DataNode

from dask_zarrops.execute.slicer import BlockSlicer
from dask_zarrops.frontends.graph.tasks import is_finalize
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.requests import Request, Scan


def was_optimised(name: object, layer: Layer) -> bool:
    """Whether a layer is such a graph, or one of ours that has been through ``dask.optimize``.

    It is one flat layer, with the name of the task that gathers its result or of the array.
    """
    if type(layer) is not MaterializedLayer or len(layer) == 1 or str(name).startswith("zarr-"):
        return False
    return is_finalize(name) or any(str(key).startswith("zarr-plan-") for key in layer)


def ours_in(layers: Iterable[Layer]) -> tuple[list[tuple[Scan, list[Request]]], list[ArrayView]]:
    """Return each scan with its requests, and the views whose blocks our reader gives."""
    # Dask copies each task into another that only hands its value on, and may keep the original too.
    held: dict[Any, Any] = {
        key: node.value
        for layer in layers
        for key, task in layer.items()
        for node in (task, *getattr(task, "args", ())[:1])
        if type(node) is DataNode
    }
    keys = {scan: key for key, scan in held.items() if isinstance(scan, Scan) and type(key) is str}
    scans = []
    for scan, key in keys.items():
        name = key.replace("zarr-plan", "zarr-statistic", 1)
        statistics = (held.get((name, number)) for number in range(len(scan.plan.aggregations)))
        pairs = zip(scan.plan.aggregations, statistics)
        scans.append((scan, [Request(one, other, scan.settings) for one, other in pairs if other]))
    views = (slicer.view for slicer in held.values() if isinstance(slicer, BlockSlicer))
    return scans, list(dict.fromkeys(views))
