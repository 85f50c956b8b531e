"""Going through a graph's reductions, from its results down, until those that are fused all pay."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property, partial
from math import prod

from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.config import Settings
from dask_zarrops.frontends.graph.choosing.decisions import Decisions
from dask_zarrops.frontends.graph.choosing.rereading import Waits
from dask_zarrops.frontends.graph.choosing.usage import (
    Usage,
    from_the_results,
    listed_tasks,
    takes_little,
)
from dask_zarrops.frontends.graph.layers.reads import may_read_zarr
from dask_zarrops.frontends.graph.match.devices import fused_on_device, holds_cupy
from dask_zarrops.frontends.graph.match.matches import Fusion
from dask_zarrops.frontends.graph.match.reductions import is_reduction, match_at, reductions_in
from dask_zarrops.frontends.graph.tasks import (
    Unfusable,
    ancestors,
    block_count,
    consumers_in,
    depths_in,
    descendants,
    flat_keys,
    layer_of,
    outcome_of,
    outline_of,
)
from dask_zarrops.frontends.graph.tracing.lineage import Lineage
from dask_zarrops.frontends.graph.vocabulary import user_word
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.planner.costs.comparison import (
    StockGraph,
    reason_not_to_call,
    reason_to_keep_blocks,
    reason_to_stand_aside,
)
from dask_zarrops.planner.costs.outlines import (
    are_slices_worth_tracing,
    is_worth_planning,
    is_worth_staging,
)
from dask_zarrops.planner.cropping import cropped, operands_used_by
from dask_zarrops.planner.sharing import SharedScan, connected
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.places import Overlap


def decide(
    graph: HighLevelGraph, keys: object, settings: Settings, explains: bool = False
) -> Decisions:
    """Find the reductions to fuse, and a reason for each of the others.

    With ``explains``, the keys are taken as results that ``compute`` asks for, and every rule is
    tried, even where a quick test shows that it is of no use, to find the most telling reason.
    """
    decisions = Decisions.about(graph, keys, settings, explains)
    if any(map(is_reduction, graph.layers)):
        _Chooser(graph, flat_keys(keys), decisions, explains).choose()
    return decisions


class _Chooser:
    """Refuses reductions until all that are left pay.

    To refuse one makes the layers below it run, which may rule out others in turn.
    """

    def __init__(
        self, graph: HighLevelGraph, keys: list[object], decisions: Decisions, explains: bool
    ) -> None:
        self._graph, self._keys, self._decisions, self._explains = graph, keys, decisions, explains
        self._needs, self._reasons = decisions.dependencies, decisions.reasons
        self._matches = decisions.matches
        for name in ancestors(self._needs, decisions.outputs) & reductions_in(graph):
            if match := decisions.attempt(name, partial(match_at, graph, name, decisions.settings)):
                self._matches[name] = match
        self._order = from_the_results(self._needs)
        self._consumers = consumers = consumers_in(self._needs)
        self._after_a_match = descendants(consumers, self._matches)
        below = depths_in(self._needs, self._order[::-1], self._matches)
        above = depths_in(consumers, self._order, self._matches)
        self._stages = {name: below[name] + above[name] - 1 for name in self._matches}
        """The length of the longest chain of reductions that each is in."""
        self._stocks_waits = Waits(graph, self._needs)
        self._run_anyway: set[str] = set()
        """The layers that run even if every reduction that has not been refused is fused."""
        self._run(decisions.outputs)

    def choose(self) -> None:
        decisions = self._decisions
        while True:
            self._fuse_from_the_results()
            running = decisions.running()
            if twice := self._rounded_in_two_ways(running) or self._reduced_again(running):
                decisions.tracer = decisions.tracer.staging(twice)
                continue
            reasons = self._with_shared_blocks(running)
            if not reasons:
                scans = decisions.scans_of({n: f.output for n, f in decisions.fusions.items()})
                reasons = self._dearer(running, scans)
                reasons = reasons or self._read_after_a_possible_write(running, scans)
            if not reasons:
                return
            self._reasons |= reasons
            for name in reasons:
                self._run(self._needs[name])

    def _run(self, names: set[str]) -> None:
        """Note that these layers run, with all below them down to the reductions that may be fused."""
        pending = list(names)
        while pending:
            if (name := pending.pop()) not in self._run_anyway:
                self._run_anyway.add(name)
                if name not in self._matches or name in self._reasons:
                    pending += self._needs.get(name, ())

    def _fuse_from_the_results(self) -> None:
        """Fuse each reduction that runs, but not one that is only a step inside a later one."""
        graph, decisions = self._graph, self._decisions
        decisions.fusions.clear()
        decisions.usage = usage = Usage(graph.layers)
        usage.want(key for key in self._keys if layer_of(graph, key))
        usage.want_all(decisions.outputs - usage.blocks.keys())
        for name in filter(usage.blocks.__contains__, self._order):
            if name in self._matches and name not in self._reasons:
                fuse = partial(self._fused, name, usage.blocks[name])
                if fusion := decisions.attempt(name, fuse):
                    decisions.fusions[name], request = fusion, fusion.output.request
                    terms = request.aggregation.terms
                    operands = {source.token for view in terms for source in view.computed}
                    usage.want(operands_used_by(fusion.output))
                    usage.want_all(request.needs - operands)
                    continue
                if name in self._run_anyway:
                    self._run(self._needs[name])
            usage.follow(name, self._needs.get(name, set()), name in self._after_a_match)

    def _fused(self, name: str, used: set[object] | None) -> Fusion:
        graph, match = self._graph, self._matches[name]
        if holds_cupy(graph.layers[match.source]):
            return fused_on_device(graph, match)
        self._check_worth_tracing(name)
        fusion = self._decisions.tracer.fusion(name)
        is_overwritten = self._decisions.overwrites.of(fusion.reads) is Overlap.CERTAIN
        if fusion.output.request.aggregation.kept and is_overwritten:
            raise Unfusable("the same computation writes to its array")
        if fusion.output.request.functions:
            self._check_may_fall_back(fusion)
        if used is None and self._decisions.settings.is_handed_back:
            used = set(map(fusion.output.key, fusion.output.indices()))
        return fusion if used is None else fusion._replace(output=cropped(fusion.output, used))

    def _check_may_fall_back(self, fusion: Fusion) -> None:
        """Raise unless one task may read the source again, as it must if a block is not as declared."""
        request = fusion.output.request
        reason = reason_not_to_call(request)
        if self._decisions.may_be_overwritten(set(fusion.reads)):
            reason = "the same computation may write to its array"
        if reason:
            raise Unfusable(f"{reason}, so {request.functions[0].name} stays a task")

    def _check_worth_tracing(self, name: str) -> None:
        """Raise if a quick look shows nothing to gain, since tracing looks at every task."""
        layers, source = self._graph.layers, self._matches[name].source
        outline = outline_of(layers[source])
        if source in self._slices_read_together:
            raise Unfusable(
                "it is one of many slices whose scans would each decode the same chunks"
            )
        if not is_worth_staging(stages := self._stages[name], outline, self._decisions.settings):
            raise Unfusable(f"each step would be computed again for each of {stages} reductions")
        if source in self._after_a_thin_slice:
            raise Unfusable("it takes so little of its array that there is nothing to gain")
        reads = self._reads_below[source]
        outcomes = (outcome_of(partial(self._decisions.tracer.trace, read)) for read in reads)
        are_refused = (isinstance(outcome, Unfusable) for outcome in outcomes)
        if reads and not self._explains and all(are_refused):
            raise Unfusable("it has no source that can be read")
        if not reads <= self._run_anyway or (self._explains and not reads):
            return
        if self._stocks_waits.is_awaited(name, reads, self._run_anyway):
            if not is_worth_planning(outline) and reads:
                raise Unfusable("it is so small that its blocks are kept, not read again")
        elif not self._explains:
            raise Unfusable("another consumer needs its blocks")

    @cached_property
    def _after_a_thin_slice(self) -> set[str]:
        layers = self._graph.layers
        thin = (
            name
            for name in layers
            if str(name).startswith("getitem-")
            for below in self._needs[name]
            if takes_little(layers[name], layers.get(below), is_reduced=True)
        )
        return descendants(self._consumers, thin)

    @cached_property
    def _reads_below(self) -> dict[str, frozenset[str]]:
        """For each layer, those that read what it is made from. A chain of layers shares one set."""
        layers, reads = self._graph.layers, dict[str, frozenset[str]]()
        for name in reversed(self._order):
            below = [reads[other] for other in self._needs.get(name, ())]
            if name in layers and may_read_zarr(layers[name]):
                below.append(frozenset([name]))
            reads[name] = below[0] if len(below) == 1 else frozenset().union(*below)
        return reads

    @cached_property
    def _slices_read_together(self) -> set[str]:
        """The slices of a read that are reduced, where it is cheaper for them to share its blocks."""
        layers, by_read = self._graph.layers, defaultdict(set)
        for match in self._matches.values():
            below = self._needs.get(match.source, ())
            if str(match.source).startswith("getitem-") and len(below) == 1:
                by_read[min(below)].add(match.source)
        together = set()
        for read, names in by_read.items():
            lineage = (
                outcome_of(partial(self._decisions.tracer.trace, read)) if len(names) > 1 else None
            )
            if isinstance(lineage, Lineage) and len(arrays := lineage.view.stored) == 1:
                slices = [outline_of(layers[name]) for name in names]
                if not are_slices_worth_tracing(slices, arrays[0].layout):
                    together |= names
        return together

    def _rounded_in_two_ways(self, running: dict[str, set[str]]) -> set[str]:
        """Return the layers that run, and that a fusion would compute again with other rounding.

        ``r == r.max()`` would then be false everywhere. It does no harm where all that is taken
        of such a layer is sums, which are rounded anyway.
        """
        requests = {name: fusion.output.request for name, fusion in self._decisions.fusions.items()}
        views = (view for request in requests.values() for view in request.aggregation.terms)
        inside = {node.token for view in views for node in view.nodes if node.rounds_otherwise}
        if not (twice := self._with_nodes(running, inside)):
            return set()
        sums = {name for name, request in requests.items() if request.statistic.depends_on_order}
        exact = (running.keys() & self._matches.keys()) - sums
        return twice & ancestors(self._needs, exact)

    def _reduced_again(self, running: dict[str, set[str]]) -> set[str]:
        """Return the reductions that run, and that a later fusion would compute a second time.

        That is so for ``r`` in ``compute(r, r.mean())``. A large one is left to be computed twice,
        since its blocks might have to wait in memory.
        """
        tokens, most_bytes = set(), self._decisions.settings.task_bytes
        for fusion in self._decisions.fusions.values():
            views = fusion.output.request.aggregation.terms
            sources = (operand.source for view in views for operand in view.inputs)
            # One that takes the stored values too, as an anomaly does, has to read them anyway.
            if not any(isinstance(source, StoredArray) for source in sources):
                nodes = (node for view in views for node in view.nodes if isinstance(node, Reduce))
                tokens |= {n.token for n in nodes if prod(n.shape) * n.dtype.itemsize <= most_bytes}
        return self._with_nodes(running.keys() & self._matches.keys(), tokens)

    def _with_nodes(self, names: Iterable[str], tokens: set[str]) -> set[str]:
        """Return the layers among these whose lineage has a node with one of the tokens."""
        if not tokens:
            return set()
        return {name for name in names if tokens & self._decisions.tracer.nodes_behind(name)}

    def _with_shared_blocks(self, running: dict[str, set[str]]) -> dict[str, str]:
        """Return a reason for each fusion whose blocks are read anyway.

        Where those blocks would wait for a reduction, they are read again instead, and so every
        reduction of them may as well be fused.
        """
        decisions, waits = self._decisions, Waits(self._graph, running)
        shared = {name: running.keys() & fusion.reads for name, fusion in decisions.fusions.items()}
        reasons, decisions.rereads = {}, {}
        for name, reads in shared.items():
            if not (reads and waits.is_awaited(name, reads, running.keys())):
                continue
            blocks = len(self._graph.layers[self._matches[name].source])
            if decisions.may_be_overwritten(reads):
                reasons[name] = (
                    "the same computation may write to its array, so its blocks are kept"
                )
            elif reason := reason_to_keep_blocks(decisions.fusions[name].output, blocks):
                reasons[name] = reason
            else:
                decisions.rereads[name] = reads
        again = set().union(*decisions.rereads.values())
        for name, reads in shared.items():
            functions = {node.layer for node in decisions.fusions[name].output.request.functions}
            if needed := (reads - again) or (functions & running.keys()):
                source = user_word(min(needed))
                reasons.setdefault(name, f"another consumer needs the blocks of {source}")
        return reasons

    def _read_after_a_possible_write(
        self, running: dict[str, set[str]], scans: list[SharedScan]
    ) -> dict[str, str]:
        """Return a reason for each fusion of an array that is read twice while a function may write to it.

        That is safe only if the function waits for the whole of every scan of the array.
        """
        fusions, consumers = self._decisions.fusions, consumers_in(running)
        # A read that still runs as Dask's blocks counts once, and so does each scan of its array.
        readers = Counter(running.keys())
        for scan in scans:
            reads = set().union(*(fusions[output.name].reads for output in scan.outputs))
            may_fall_back = any(request.functions for request in scan.requests)
            readers.update(dict.fromkeys(reads, 2 if may_fall_back else 1))
        reasons, unknown_after = {}, {}
        for name, fusion in fusions.items():
            repeated = frozenset(read for read in fusion.reads if readers[read] > 1)
            if repeated not in unknown_after:
                unknown_after[repeated] = self._decisions.unknown_functions.after(
                    repeated, running.keys()
                )
            if not (unknown := unknown_after[repeated]):
                continue
            # What follows a result of several blocks may start while the rest is still being read.
            is_one_block = len(self._graph.layers[name]) == 1
            ends_all_reads = is_one_block and running.keys().isdisjoint(repeated)
            waiting = descendants(consumers, [name]) if ends_all_reads else set()
            if early := unknown - waiting:
                reasons[name] = (
                    f"{user_word(min(early))} may write to its array, so its blocks are kept"
                )
        return reasons

    def _dearer(self, running: dict[str, set[str]], scans: list[SharedScan]) -> dict[str, str]:
        """Return a reason for each fusion that, with all others of its arrays, costs more than stock."""
        reasons: dict[str, str] = {}
        for group in connected((shared, [*shared.arrays]) for shared in scans if shared.arrays):
            names = [output.name for shared in group for output in shared.outputs]
            compare = partial(_compared, group, self._stock_graph(names, running))
            if reason := outcome_of(compare):
                reasons |= dict.fromkeys(names, str(reason))
        return reasons

    def _stock_graph(self, names: list[str], running: dict[str, set[str]]) -> StockGraph:
        layers, fusions = self._graph.layers, self._decisions.fusions
        replaced = {*names, *(ancestors(self._needs, names) - running.keys())} & layers.keys()
        listed = sum(listed_tasks(layers[name]) for name in replaced)
        firsts = sum(block_count(layers[self._matches[name].source]) for name in names)
        operands = {operand for name in names for operand in fusions[name].output.request.needs}
        awaited = ancestors(running, operands) | self._decisions.rereads.keys()
        holds_blocks = not awaited.isdisjoint(names)
        return StockGraph(listed + firsts, holds_blocks)


def _compared(group: list[SharedScan], stock: StockGraph) -> str | None:
    return reason_to_stand_aside([shared.scan for shared in group], stock)
