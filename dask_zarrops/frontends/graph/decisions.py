"""Deciding which reductions of a graph may be fused, with a reason for each that may not."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.effects import UnknownFunctions
from dask_zarrops.frontends.graph.match.devices import DeviceBlocks, giving_cupy, holds_cupy
from dask_zarrops.frontends.graph.match.matches import Fusion, Match
from dask_zarrops.frontends.graph.match.reductions import is_reduction, match_at
from dask_zarrops.frontends.graph.nodes import (
    Found,
    Unfusable,
    ancestors,
    consumers_in,
    flat_keys,
    is_finalize,
    layer_of,
    outcome_of,
)
from dask_zarrops.frontends.graph.portions import sooner_done_by_stock
from dask_zarrops.frontends.graph.rereading import handed_on, is_awaited, reason_to_keep
from dask_zarrops.frontends.graph.sharing import shared_scans
from dask_zarrops.frontends.graph.trace.reads import may_read_zarr
from dask_zarrops.frontends.graph.trace.stores import Overwrites
from dask_zarrops.frontends.graph.tracer import Tracer
from dask_zarrops.frontends.graph.vocabulary import user_word
from dask_zarrops.planner.requests import scan_for
from dask_zarrops.storage.backends.places import Overlap

_NEGLIGIBLE_BYTES = 256 << 20


@dataclass
class Decisions:
    dependencies: dict[str, set[str]]
    """Between the original layers, as they really are."""
    outputs: set[str]
    settings: Settings
    overwrites: Overwrites
    unknown_functions: UnknownFunctions
    handed_on: set[str]
    """The layers whose blocks go to a later graph, as after ``persist``."""
    fusions: dict[str, Fusion] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    """Both are keyed by the name of a reduction's last layer."""
    rereads: dict[str, set[str]] = field(default_factory=dict)
    """For a fusion, the layers that read its arrays again once its result is known."""

    def needed(self, instead: Mapping[str, set[str]]) -> set[str]:
        """The layers that are still run once some of them need only these others."""
        return ancestors({**self.dependencies, **instead}, self.outputs)

    def may_be_overwritten(self, reads: set[str]) -> bool:
        return bool(self.overwrites.of(reads)) or not self.handed_on.isdisjoint(reads)

    def running(self, instead: Mapping[str, set[str]]) -> dict[str, set[str]]:
        """The layers that are ``needed``, each with those that it then needs."""
        needs = {**self.dependencies, **instead}
        return {name: needs.get(name, set()) for name in self.needed(instead)}

    def attempt(self, name: str, rule: Callable[[], Found]) -> Found | None:
        if not isinstance(found := outcome_of(rule), Unfusable):
            return found
        self.reasons[name] = str(found)
        return None


def decide(
    graph: HighLevelGraph, keys: object, settings: Settings, explains: bool = False
) -> Decisions:
    """Find the reductions to fuse, and a reason for each of the others.

    With ``explains``, the keys are taken as results that ``compute`` asks for, and every rule is
    tried, even where a quick test shows that it is of no use, to find the most telling reason.
    """
    dependencies = _real_dependencies(graph)
    wanted = flat_keys(keys)
    outputs = {layer_of(graph, key) for key in wanted}
    if None in outputs:
        outputs |= set(dependencies).difference(*dependencies.values())
    known = {name for name in outputs if name is not None}
    later = set() if explains else handed_on(graph, dependencies, wanted)
    unknown = UnknownFunctions(graph, dependencies)
    overwrites = Overwrites(graph, settings.is_on_cluster)
    decisions = Decisions(dependencies, known, settings, overwrites, unknown, later)
    matches = {
        name: match
        for name in sorted(filter(is_reduction, decisions.needed({})))
        if (match := decisions.attempt(name, partial(match_at, graph, name, settings)))
    }
    tracer, waiting = Tracer(graph, settings), dict(matches)
    # Downstream reductions first. If one cannot be fused, its blocks are read anyway, and the others
    # of those blocks are left alone without a check of their every task.
    for name in sorted(matches, key=lambda name: -len(ancestors(dependencies, [name]))):
        if not explains and _is_read_anyway(graph, decisions, name, waiting):
            decisions.reasons[name] = "another consumer needs its blocks"
        elif fusion := decisions.attempt(
            name, partial(_fused, graph, matches[name], tracer, decisions.overwrites)
        ):
            decisions.fusions[name] = fusion
            continue
        del waiting[name]
    for name in sooner_done_by_stock(graph, dependencies, keys, decisions.fusions):
        del decisions.fusions[name]
        decisions.reasons[name] = "only a small part of it is used, which needs few of the chunks"
    _drop_shared(graph, decisions, matches)
    return decisions


def _fused(graph: HighLevelGraph, match: Match, tracer: Tracer, overwrites: Overwrites) -> Fusion:
    if holds_cupy(graph.layers[match.source]):
        if not match.takes_device_blocks:
            raise Unfusable("its blocks are on a GPU")
        return giving_cupy(match.fuse(DeviceBlocks(graph)))
    fusion = match.fuse(tracer)
    request = fusion.output.request
    aggregation = request.aggregation
    if aggregation.kept and overwrites.of(fusion.reads) is Overlap.CERTAIN:
        raise Unfusable("the same computation writes to its array")
    combines_arrays = len(aggregation.inputs) > len(aggregation.terms.columns[0].segments)
    may_repeat = aggregation.kept or combines_arrays
    if may_repeat and (traffic := scan_for([request]).traffic).is_excessive(_NEGLIGIBLE_BYTES):
        times = traffic.decoded_bytes / traffic.distinct_bytes
        raise Unfusable(f"within zarrops.task-memory each chunk would be decoded {times:.0f} times")
    return fusion


def _is_read_anyway(
    graph: HighLevelGraph, decisions: Decisions, name: str, waiting: Mapping[str, Match]
) -> bool:
    """Whether its blocks are read anyway and do not wait for it, even if all else were fused."""
    if holds_cupy(graph.layers[waiting[name].source]):
        return False
    upstream = ancestors(decisions.dependencies, [waiting[name].source]) & graph.layers.keys()
    reads = {other for other in upstream if may_read_zarr(graph.layers[other])}
    running = decisions.running({other: set() for other in waiting})
    return reads <= running.keys() and not is_awaited(graph, running, name, reads)


def _drop_shared(graph: HighLevelGraph, decisions: Decisions, matches: Mapping[str, Match]) -> None:
    """Leave alone the reductions whose blocks are read anyway; that may in turn keep others' alive.

    Where those blocks would wait for a reduction, they are read again instead, and so every
    reduction of them may as well be fused.
    """
    fusions = decisions.fusions
    while True:
        running = decisions.running({n: set(f.output.request.needs) for n, f in fusions.items()})
        shared = {n: running.keys() & f.reads for n, f in fusions.items() if n in running}
        shared = {name: reads for name, reads in shared.items() if reads}
        reasons, decisions.rereads = {}, {}
        for name, reads in shared.items():
            if not is_awaited(graph, running, name, reads):
                continue
            if decisions.may_be_overwritten(reads):
                reasons[name] = (
                    "the same computation may write to its array, so its blocks are kept"
                )
            elif reason := reason_to_keep(graph, matches[name].source, fusions[name]):
                reasons[name] = reason
            else:
                decisions.rereads[name] = reads
        again = set().union(*decisions.rereads.values())
        for name, reads in shared.items():
            if not reads <= again:
                source = user_word(min(reads - again))
                reasons.setdefault(name, f"another consumer needs the blocks of {source}")
        reasons = reasons or _read_after_a_possible_write(graph, decisions, running)
        if not reasons:
            break
        for name in reasons:
            del fusions[name]
        decisions.reasons |= reasons
    for name in fusions.keys() - running.keys():
        del fusions[name]


def _read_after_a_possible_write(
    graph: HighLevelGraph, decisions: Decisions, running: dict[str, set[str]]
) -> dict[str, str]:
    """Return a reason for each fusion of an array that is read twice while a function may write to it.

    That is safe only if the function waits for the whole of every scan of the array.
    """
    fusions = {name: own for name, own in decisions.fusions.items() if name in running}
    outputs = {name: fusion.output for name, fusion in fusions.items()}
    # A read that still runs as Dask's blocks counts once, and so does each scan of its array.
    readers = Counter(running.keys())
    for scan in shared_scans(graph, decisions.dependencies, outputs):
        readers.update(set().union(*(fusions[output.name].reads for output in scan.outputs)))
    reasons = {}
    for name, fusion in fusions.items():
        repeated = {read for read in fusion.reads if readers[read] > 1}
        unknown = decisions.unknown_functions.after(repeated, running.keys())
        if not unknown:
            continue
        # What follows a result of several blocks may start while the rest is still being read.
        is_one_block = len(graph.layers[name]) == 1 and running.keys().isdisjoint(repeated)
        waiting = ancestors(consumers_in(running), [name]) if is_one_block else set()
        if early := unknown - waiting:
            reasons[name] = (
                f"{user_word(min(early))} may write to its array, so its blocks are kept"
            )
    return reasons


def _real_dependencies(graph: HighLevelGraph) -> dict[str, set[str]]:
    """A layer that gathers results lists the graph's leaves, not the layers that it reads."""
    dependencies = dict(graph.dependencies)
    for name, layer in graph.layers.items():
        if type(layer) is MaterializedLayer and len(layer) == 1 and is_finalize(name):
            (task,) = layer.values()
            read = {layer_of(graph, key) for key in getattr(task, "dependencies", [None])}
            dependencies[name] = {
                *filter(None, read),
                *(dependencies[name] if None in read else ()),
            }
    return dependencies
