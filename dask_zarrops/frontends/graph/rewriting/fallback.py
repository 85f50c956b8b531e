"""Stock's answer for a reduction, when an unknown function's block is not as it was declared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import dask.threaded
from dask._task_spec import convert_legacy_graph
from dask.highlevelgraph import HighLevelGraph
from dask.utils import ensure_dict

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.tasks import ancestors, salted


@dataclass(frozen=True, eq=False)
class Fallback:
    """Computes the reduction again from within a task, with the function left to Dask's own tasks."""

    graph: HighLevelGraph
    settings: Settings

    @classmethod
    def of(
        cls, graph: HighLevelGraph, needs: Mapping[str, set[str]], name: str, settings: Settings
    ) -> "Fallback":
        names = sorted(ancestors(needs, [name]))
        upstream = HighLevelGraph({n: graph.layers[n] for n in names}, {n: needs[n] for n in names})
        return cls(upstream, replace(settings, calls_functions=False))

    def __call__(self, keys: Sequence[Any]) -> Sequence[object]:
        from dask_zarrops.frontends.graph.hook import optimized

        tasks = convert_legacy_graph(ensure_dict(optimized(self.graph, list(keys), self.settings)))
        # A cluster knows these keys already, as those of the tasks that wait for this one.
        renamed = [salted(key, "again") for key in keys]
        for key, new in zip(keys, renamed):
            tasks[new] = tasks.pop(key).substitute({}, key=new)
        if self.settings.is_on_cluster:
            return list(import_module("distributed").get_client().get(tasks, renamed))
        return list(dask.threaded.get(tasks, renamed, callbacks=[]))
