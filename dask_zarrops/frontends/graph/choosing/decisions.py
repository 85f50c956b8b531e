"""Which reductions of a graph are fused, and the reason for each that is not."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.choosing.effects import UnknownFunctions
from dask_zarrops.frontends.graph.choosing.rereading import handed_on
from dask_zarrops.frontends.graph.choosing.usage import Usage, from_the_results
from dask_zarrops.frontends.graph.layers.stores import Overwrites
from dask_zarrops.frontends.graph.match.matches import Fusion, Match
from dask_zarrops.frontends.graph.tasks import (
    Finding,
    Unfusable,
    ancestors,
    depths_in,
    flat_keys,
    is_finalize,
    layer_of,
    outcome_of,
)
from dask_zarrops.frontends.graph.tracing.tracer import Tracer
from dask_zarrops.planner.requests import Output
from dask_zarrops.planner.sharing import SharedScan, shared_scans


@dataclass
class Decisions:
    graph: HighLevelGraph
    dependencies: dict[str, set[str]]
    """Between the original layers, as they really are."""
    outputs: set[str]
    settings: Settings
    overwrites: Overwrites
    unknown_functions: UnknownFunctions
    handed_on: set[str]
    """The layers whose blocks go to a later graph, as after ``persist``."""
    tracer: Tracer
    """It finds the fusions, and so proves many layers to be as they declare."""
    usage: Usage
    """The blocks that are used of the layers that run after the fusions."""
    matches: dict[str, Match] = field(default_factory=dict)
    fusions: dict[str, Fusion] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    """These three are keyed by the name of a reduction's last layer."""
    rereads: dict[str, set[str]] = field(default_factory=dict)
    """For a fusion, the layers that read its arrays again once its result is known."""
    _scans: dict[frozenset[Output], list[SharedScan]] = field(default_factory=dict)

    @classmethod
    def about(
        cls, graph: HighLevelGraph, keys: object, settings: Settings, explains: bool
    ) -> "Decisions":
        """Return the decisions to start from, which fuse nothing."""
        dependencies, result_keys = _real_dependencies(graph), flat_keys(keys)
        outputs = {layer_of(graph, key) for key in result_keys}
        if None in outputs:
            outputs |= set(dependencies).difference(*dependencies.values())
        functions = UnknownFunctions(graph, dependencies)
        # A result's blocks all wait for one check of its functions, so none could be computed alone.
        calls_functions = settings.calls_functions and not settings.is_handed_back
        may_call = functions.only_computes if calls_functions else None
        return cls(
            graph,
            dependencies,
            {name for name in outputs if name is not None},
            settings,
            Overwrites(graph, settings.is_on_cluster),
            functions,
            set() if explains else handed_on(graph, dependencies, result_keys),
            Tracer(graph, settings, may_call=may_call),
            Usage(graph.layers),
        )

    def may_be_overwritten(self, reads: set[str]) -> bool:
        return bool(self.overwrites.of(reads)) or not self.handed_on.isdisjoint(reads)

    def running(self) -> dict[str, set[str]]:
        """Return the layers that run after the fusions, each with those that it then needs."""
        instead = {name: set(fusion.output.request.needs) for name, fusion in self.fusions.items()}
        needs = {**self.dependencies, **instead}
        return {name: needs.get(name, set()) for name in ancestors(needs, self.outputs)}

    def scans_of(self, outputs: Mapping[str, Output]) -> list[SharedScan]:
        """Return the scans that answer some outputs. Two share only if neither waits for the other."""
        if (key := frozenset(outputs.values())) not in self._scans:
            instead = {name: set(output.request.needs) for name, output in outputs.items()}
            needs = self.dependencies | instead
            depths = depths_in(needs, from_the_results(needs)[::-1], outputs)
            stages = {n: self._sharing_mark(outputs[n], depths[n]) for n in outputs}
            self._scans[key] = shared_scans([outputs[name] for name in sorted(outputs)], stages)
        return self._scans[key]

    def _sharing_mark(self, output: Output, depth: int) -> Hashable:
        """Return what two outputs must agree in to share a scan."""
        if self.graph.layers[output.name].annotations:
            return output.name
        if self.settings.is_handed_back:
            # One may be computed without the other, and must then read none of the other's arrays.
            return depth, output.request.arrays
        return depth

    def attempt(self, name: str, rule: Callable[[], Finding]) -> Finding | None:
        """Return a rule's result. If it declines, keep its reason and return None."""
        if not isinstance(outcome := outcome_of(rule), Unfusable):
            return outcome
        self.reasons[name] = str(outcome)
        return None


def _real_dependencies(graph: HighLevelGraph) -> dict[str, set[str]]:
    """Return the graph's dependencies, corrected for the layers that gather results.

    Such a layer lists the graph's leaves, not the layers that it reads.
    """
    dependencies = dict(graph.dependencies)
    for name, layer in graph.layers.items():
        if type(layer) is MaterializedLayer and len(layer) == 1 and is_finalize(name):
            (task,) = layer.values()
            read = {layer_of(graph, key) for key in getattr(task, "dependencies", [None])}
            listed = dependencies[name] if None in read else ()
            dependencies[name] = {*filter(None, read), *listed}
    return dependencies
