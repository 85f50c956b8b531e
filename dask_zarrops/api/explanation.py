"""``explain``: what the plugin would do with some results, without running anything."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from math import isnan, prod
from typing import Any, NamedTuple

import numpy as np
from dask.base import unpack_collections
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, Layer

from dask_zarrops.api.plugin import bypassing_mode, is_enabled
from dask_zarrops.api.reports import NO_REDUCTION, Explanation, ResultReport, ScanReport
from dask_zarrops.config import current_settings
from dask_zarrops.execute.scans.graph import OutputLayer
from dask_zarrops.frontends import dask_array
from dask_zarrops.frontends.graph.choosing.decisions import Decisions
from dask_zarrops.frontends.graph.inspecting.finished import ours_in, was_optimised
from dask_zarrops.frontends.graph.inspecting.lists import indexing_in
from dask_zarrops.frontends.graph.layers.reads import may_read_zarr
from dask_zarrops.frontends.graph.rewriting.draft import Change
from dask_zarrops.frontends.graph.rewriting.rules import Rewrite, rewritten
from dask_zarrops.frontends.graph.tasks import ancestors, depths_in, layer_of, unknown
from dask_zarrops.frontends.graph.vocabulary import (
    advice_for,
    some_of,
    source_text,
    steps_of,
    user_word,
)
from dask_zarrops.plan.aggregations import Aggregation
from dask_zarrops.planner.costs.footprint import task_bytes
from dask_zarrops.planner.requests import Request, Scan
from dask_zarrops.planner.sharing import SharedScan
from dask_zarrops.write.graph import WriteLayer
from dask_zarrops.write.relayout import RelayoutNote

_OFF = "The plugin is off: this is what happens after dask_zarrops.enable()."
_TOO_LATE = (
    "Dask fixed its graph when it was made, and nothing in that is ours; "
    "the plugin has to be on before a call such as to_zarr(compute=False)"
)


def explain(*collections: Any) -> Explanation:
    """Show, for each result, the fused scan or the reason that there is none. Runs no task.

    The results are taken together, as one ``dask.compute`` under the plugin would take them.

    Returns
    -------
    Explanation
        Prints as text and displays as HTML. ``results`` holds a report for each collection, with
        ``fused``, ``scans``, ``reasons``, ``coarsenings``, ``blocks_read``, ``reads_again``,
        ``stores``, ``remedies``, ``result_bytes``, ``tasks_before`` and ``tasks_after``.

    Examples
    --------
    >>> import dask.array as da, numpy as np, zarr
    >>> x = da.from_zarr(zarr.create_array({}, data=np.arange(6), chunks=(2,)))
    >>> explain(x.max()).results[0].fused
    True
    >>> explain(x.persist().max()).results[0].reasons
    ('max: its blocks are persisted or held in memory',)
    """
    results, _ = unpack_collections(*collections)
    if not results:
        raise TypeError("explain needs lazy Dask results, such as x.sum() before .compute()")
    subjects = list(map(_subject_for, results))
    graph = HighLevelGraph.merge(*(subject.graph for subject in subjects))
    keys = [subject.keys for subject in subjects]
    rewrite = rewritten(graph, keys, current_settings(), explains=True)
    after = rewrite.draft.finished()
    by_output = {
        n: report for scan in rewrite.scans for n, report in _scan_reports(scan, rewrite).items()
    }
    reports = (
        replace(
            _report(subject, after, rewrite, by_output),
            name=_name_of(result),
            result_bytes=_size_of(result),
        )
        for subject, result in zip(subjects, results)
    )
    is_off = after is not graph and not is_enabled()
    return Explanation(tuple(reports), bypassing_mode() or (_OFF if is_off else ""))


class _Subject(NamedTuple):
    """What the plugin sees of one result."""

    graph: HighLevelGraph
    keys: list[Any]
    reasons: tuple[str, ...] = ()
    """Why it does not see the rest."""


def _subject_for(collection: Any) -> _Subject:
    if expressions := dask_array.expressions_of(collection):
        translator = dask_array.Translator()
        arrays = [array for root in expressions for _, array in translator.largest_parts(root)]
        return _Subject(
            HighLevelGraph.merge(*(array.dask for array in arrays)),
            list(flatten([array.__dask_keys__() for array in arrays])),
            tuple(
                f"dask-array's {kind} is not a step that can be fused"
                for kind in translator.unknown
            ),
        )
    graph = collection.__dask_graph__()
    if not isinstance(graph, HighLevelGraph):
        graph = HighLevelGraph.from_collections(f"graph-{id(collection)}", graph)
    return _Subject(graph, list(flatten([collection.__dask_keys__()])))


def _name_of(collection: Any) -> str:
    """Return an xarray object's variables, or else say what kind of result it is."""
    if isinstance(collection, Delayed):
        return "a delayed result"
    if hasattr(collection, "data_vars"):
        return some_of(map(str, collection.data_vars))
    if hasattr(collection, "dims") and getattr(collection, "name", None) is not None:
        return str(collection.name)
    if not hasattr(collection, "dtype"):
        return type(collection).__name__
    shape = " × ".join("?" if isnan(length) else f"{length:,}" for length in collection.shape)
    return f"{shape or 'one'} {collection.dtype}"


def _size_of(collection: Any) -> int:
    size = getattr(collection, "nbytes", 0)  # That of a Delayed is another Delayed.
    return int(size) if isinstance(size, int | float) and not isnan(size) else 0


def _report(
    subject: _Subject, after: HighLevelGraph, rewrite: Rewrite, by_output: dict[str, ScanReport]
) -> ResultReport:
    before, decisions = subject.graph, rewrite.decisions
    outputs = {layer_of(before, key) for key in subject.keys}
    names = before.layers.keys() if None in outputs else set(filter(None, outputs))
    layers_before = ancestors(decisions.dependencies, names) & before.layers.keys()
    layers_after = ancestors(after.dependencies, names) & after.layers.keys()
    # Layers that only fed a fused reduction no longer run, so they are not reported.
    cut = {name: set(fusion.output.request.needs) for name, fusion in decisions.fusions.items()}
    live = _in_order(layers_before & ancestors(decisions.dependencies | cut, names), decisions)
    reports = list(
        {id(by_output[name]): by_output[name] for name in live if name in by_output}.values()
    )
    writes = (layer for name in live if type(layer := before.layers[name]) is WriteLayer)
    reports += (_write_report(relayout) for write in writes for relayout in write.relayouts)
    notes = [note for name in live for note in rewrite.draft.notes.get(name, [])]

    def texts_of(change: Change) -> tuple[str, ...]:
        return tuple(dict.fromkeys(note.text for note in notes if note.change is change))

    reasons = [*_refusals(live, after, rewrite, by_output), *subject.reasons]
    on_device = any(name in decisions.fusions and name not in by_output for name in live)
    finished = [before.layers[name] for name in live if was_optimised(name, before.layers[name])]
    earlier_scans, earlier_views = ours_in(finished)
    reports += (
        report for scan, requests in earlier_scans for report in _reports_of(scan, requests)
    )
    if finished and not (earlier_scans or earlier_views):
        reasons.append(_TOO_LATE)
    if not (reports or reasons or on_device or texts_of(Change.COARSENED)):
        reasons = [_reason_for_no_change({type(before.layers[name]) for name in layers_before})]
    return ResultReport(
        name="",
        scans=tuple(reports),
        reasons=tuple(dict.fromkeys([*reasons, *texts_of(Change.DECLINED)])),
        tasks_before=sum(len(before.layers[name]) for name in layers_before),
        tasks_after=sum(len(after.layers[name]) for name in layers_after),
        on_device=on_device,
        coarsenings=texts_of(Change.COARSENED),
        blocks_read=(*texts_of(Change.READ), *(source_text(view.inputs) for view in earlier_views)),
        reads_again=not decisions.rereads.keys().isdisjoint(live),
        stores=texts_of(Change.WRITTEN),
        unfused_bytes=sum(_bytes_read_by(before.layers[name]) for name in live),
    )


def _in_order(names: Iterable[str], decisions: Decisions) -> list[str]:
    """Return layers in the order in which they run, and else by name."""
    needs = decisions.dependencies
    depths = depths_in(needs, TopologicalSorter(needs).static_order(), needs)
    return sorted(names, key=lambda name: (depths.get(name, 0), str(name)))


def _refusals(
    live: list[str], after: HighLevelGraph, rewrite: Rewrite, by_output: dict[str, ScanReport]
) -> list[str]:
    """Return why each reduction is not fused, and then which of our functions would do instead."""
    decisions = rewrite.decisions
    reasons = [
        f"{user_word(name)}: {decisions.reasons[name]}"
        for name in live
        if name in decisions.reasons
        and not rewrite.draft.notes.get(name)
        and not was_optimised(name, decisions.graph.layers[name])
        and not _only_follows_a_refusal(name, rewrite)
        and not _reduces_only_small_things(name, after, live, by_output)
    ]
    # A layer that a rule has replaced needs no advice.
    kept = (name for name in live if after.layers.get(name) is decisions.graph.layers.get(name))
    stocks = (name for name in kept if not str(name).startswith("zarr-") and name not in by_output)
    return reasons + advice_for(stocks)


def _only_follows_a_refusal(name: str, rewrite: Rewrite) -> bool:
    """Whether all that stops a reduction is an earlier one, whose own reason is shown."""
    reasons, below = rewrite.decisions.reasons, ancestors(rewrite.decisions.dependencies, [name])
    earlier = (other for other in below - {name} if other in reasons)
    shown = (other for other in earlier if not rewrite.draft.notes.get(other))
    return any(reasons[name].startswith(str(unknown(other))) for other in shown)


def _bytes_read_by(layer: Layer) -> int:
    declared = layer.collection_annotations
    if not (declared and may_read_zarr(layer)):
        return 0
    return prod(declared["shape"]) * np.dtype(declared["dtype"]).itemsize


def _reason_for_no_change(layer_types: set[type]) -> str:
    if OutputLayer in layer_types:
        return "its source is not made of Zarr arrays alone, so it is reduced block by block"
    if WriteLayer in layer_types:
        return "it is a write of this package's, which needs no change of layout"
    return NO_REDUCTION


def _write_report(write: RelayoutNote) -> ScanReport:
    return ScanReport(
        label="rechunking write",
        source=write.source,
        steps=(),
        passes=1,
        shared_with=0,
        chunks=write.chunks,
        bytes_to_read=write.scratch_bytes,
        bytes_per_task=write.task_bytes,
        scratch_bytes=write.scratch_bytes,
    )


def _reduces_only_small_things(
    name: str, after: HighLevelGraph, live: list[str], by_output: dict[str, ScanReport]
) -> bool:
    """Whether a reduction that is not fused reads no Zarr array, beside another that is fused.

    It then sums weights or the results of fused reductions, say, and is not worth reporting.
    """
    upstream = ancestors(after.dependencies, [name]) & after.layers.keys()
    reads = any(may_read_zarr(after.layers[other]) for other in upstream)
    return not reads and any(other in by_output for other in live)


def _scan_reports(shared: SharedScan, rewrite: Rewrite) -> dict[str, ScanReport]:
    """Return a report for each of a scan's outputs, by name."""
    tokens = (request.token for request in shared.requests)
    reports = dict(zip(tokens, _reports_of(shared.scan, shared.requests)))
    decisions, names = (
        rewrite.decisions,
        {output.request.token: output.name for output in shared.outputs},
    )
    for token, request in zip(reports, shared.requests):
        operands: dict[str, set[str]] = {name: set() for name in request.needs}
        layers = ancestors(decisions.dependencies | operands, [names[token]]) - request.needs
        indexing = indexing_in(decisions.graph, _in_order(layers, decisions))
        reports[token] = replace(reports[token], steps=(*indexing, *reports[token].steps))
    return {output.name: reports[output.request.token] for output in shared.outputs if reports}


def _reports_of(scan: Scan, requests: Sequence[Request]) -> list[ScanReport]:
    if scan.plan.blocks and not scan.slabs:
        return []
    chunks, distinct, decoded = scan.traffic
    memory = task_bytes(scan, [request.statistic for request in requests])

    def report(request: Request) -> ScanReport:
        statistic, aggregation = request.statistic, request.aggregation
        return ScanReport(
            label=f"grouped {statistic.label}" if aggregation.terms.by else statistic.label,
            source=source_text(aggregation.inputs),
            steps=_steps(aggregation),
            passes=statistic.passes,
            shared_with=len(requests) - 1,
            chunks=chunks,
            bytes_to_read=decoded,
            bytes_per_task=memory,
            kept_shape=aggregation.kept_shape,
            repeats_chunks=decoded > distinct,
            scratch_bytes=prod(aggregation.shape) * statistic.held_bytes if scan.slabs else 0,
        )

    return list(map(report, requests))


def _steps(aggregation: Aggregation) -> tuple[str, ...]:
    terms = aggregation.terms.mapped(steps_of)
    roles = [
        *(("mask", names) for names in terms.selection),
        ("where", terms.where),
        ("weights", terms.weights),
    ]
    others = (
        f"{role}({', '.join(names)})".removesuffix("()")
        for role, names in roles
        if names is not None
    )
    grouping = ["groupby"] if aggregation.terms.by else []
    return *others, *(name for names in terms.columns for name in names), *grouping
