"""The optimiser that Dask calls."""

import inspect
import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from dask import base
from dask.array.core import Array
from dask.array.optimization import optimize as stock_optimize
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.config import Settings, current_settings, is_a_cluster
from dask_zarrops.frontends.graph.rewriting.rules import rewritten, worth_a_look
from dask_zarrops.frontends.graph.tasks import flat_keys
from dask_zarrops.plan.sources import digest

logger = logging.getLogger("dask_zarrops")


@dataclass(frozen=True)
class Hook:
    """Fuse what can be fused, then run the optimiser that was there before.

    Use it as ``dask.config.set(array_optimize=dask_zarrops.optimize)``. It does no I/O. Under
    ``distributed`` it runs on the scheduler, so pickling it freezes the client's settings.
    """

    previous: Callable[..., Any] | None = None
    settings: Settings | None = None

    def __call__(self, dsk: Any, keys: Any, **kwargs: Any) -> Any:
        if isinstance(dsk, HighLevelGraph) and worth_a_look(dsk):
            settings = for_this_computation(self.settings or current_settings(), dsk, keys)
            dsk = fused(dsk, keys, settings)
        return (self.previous or optimize_keeping_annotations)(dsk, keys, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hook, (self.previous, self.settings or current_settings())


def optimized(graph: HighLevelGraph, keys: Any, settings: Settings) -> Any:
    return optimize_keeping_annotations(fused(graph, keys, settings), keys)


def fused(graph: HighLevelGraph, keys: Any, settings: Settings) -> HighLevelGraph:
    try:
        return rewritten(graph, keys, settings).draft.finished()
    except Exception:  # Stock's graph is still right.
        logger.warning("dask-zarrops left a graph as it was", exc_info=True)
        return graph


def for_this_computation(settings: Settings, graph: HighLevelGraph, keys: Any) -> Settings:
    """Return the settings with the job's name, and with what will become of the graph.

    Dask tells an optimiser nothing. So only the call stack says that ``compute(scheduler=...)`` will
    run the graph on a cluster, or that ``to_delayed`` or ``dask.optimize`` will hand it back.
    """
    steps = sorted(str(name).partition("-")[0] for name in graph.layers)
    settings = replace(settings, job=digest(steps))
    runners = [
        function.__code__
        for function in (base.compute, base.compute_as_if_collection, base.persist)
    ]
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code in (base.optimize.__code__, Array.to_delayed.__code__):
            # A single block can only be computed whole. The configured scheduler is assumed.
            return replace(settings, is_handed_back=len(flat_keys(keys)) > 1)
        if frame.f_globals.get("__name__") in ("distributed.client", "distributed.scheduler"):
            return replace(settings, is_on_cluster=True)
        if frame.f_code in runners and (schedule := frame.f_locals.get("schedule")):
            return replace(settings, is_on_cluster=is_a_cluster(schedule))
    return settings


def optimize_keeping_annotations(dsk: Any, keys: Any, **kwargs: Any) -> Any:
    """Stock optimisation, unless its fusion would drop annotations from this package's tasks."""
    if isinstance(dsk, HighLevelGraph):
        for name, layer in dsk.layers.items():
            if layer.annotations and str(name).startswith("zarr-"):
                return dsk.cull(set(flat_keys(keys)))
    return stock_optimize(dsk, keys, **kwargs)
