"""``explain``: what the plugin would do with some results, without running anything."""

from collections.abc import Sequence
from dataclasses import replace
from math import isnan, prod
from typing import Any

import numpy as np
from dask.base import unpack_collections
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, Layer

from dask_zarrops.api.plugin import bypassing_mode, is_enabled
from dask_zarrops.api.reports import NO_REDUCTION, Explanation, ResultReport, ScanReport
from dask_zarrops.config import current_settings
from dask_zarrops.execute.scans.graph import OutputLayer
from dask_zarrops.frontends.graph.choosing.decisions import Decisions
from dask_zarrops.frontends.graph.inspecting.finished import ours_in, was_optimised
from dask_zarrops.frontends.graph.layers.reads import may_read_zarr
from dask_zarrops.frontends.graph.rewriting.draft import Change
from dask_zarrops.frontends.graph.rewriting.rules import Rewrite, rewritten
from dask_zarrops.frontends.graph.tasks import ancestors, layer_of, unknown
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
        ``stores``, ``result_bytes``, ``tasks_before`` and ``tasks_after``.

    Examples
    --------
    >>> import dask.array as da, numpy as np, zarr
    >>> x = da.from_zarr(zarr.create_array({}, data=np.arange(6), chunks=(2,)))
    >>> explain(x.max()).results[0].fused
    True
    >>> explain(x.persist().max()).results[0].reasons
    ('max: its blocks are persisted or held in memory',)
    """
    found, _ = unpack_collections(*collections)
    if not found:
        raise TypeError("explain needs lazy Dask results, such as x.sum() before .compute()")
    graphs = [_graph_of(collection) for collection in found]
    graph = HighLevelGraph.merge(*graphs)
    keys = [list(flatten([collection.__dask_keys__()])) for collection in found]
    rewrite = rewritten(graph, keys, current_settings(), explains=True)
    after, scans = rewrite.draft.finished(), rewrite.scans
    by_output = {name: report for scan in scans for name, report in _scan_reports(scan).items()}
    reports = (
        replace(
            _report(own, k, after, rewrite, by_output),
            name=_name_of(collection),
            result_bytes=_size_of(collection),
        )
        for own, k, collection in zip(graphs, keys, found)
    )
    needs_hook = after is not graph
    off = "The plugin is off: this is what happens after dask_zarrops.enable()."
    return Explanation(
        tuple(reports), bypassing_mode() or (off if needs_hook and not is_enabled() else "")
    )


def _graph_of(collection: Any) -> HighLevelGraph:
    graph = collection.__dask_graph__()
    if isinstance(graph, HighLevelGraph):
        return graph
    return HighLevelGraph.from_collections(f"graph-{id(collection)}", graph)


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
    before: HighLevelGraph,
    keys: list[Any],
    after: HighLevelGraph,
    rewrite: Rewrite,
    by_output: dict[str, ScanReport],
) -> ResultReport:
    decisions = rewrite.decisions
    outputs = {layer_of(before, key) for key in keys}
    names = before.layers.keys() if None in outputs else set(filter(None, outputs))
    own_before = ancestors(decisions.dependencies, names) & before.layers.keys()
    own_after = ancestors(after.dependencies, names) & after.layers.keys()
    # Layers that only fed a fused reduction no longer run, so they are not reported.
    cut = {name: set(fusion.output.request.needs) for name, fusion in decisions.fusions.items()}
    live = sorted(own_before & ancestors(decisions.dependencies | cut, names), key=str)
    reports = {id(by_output[name]): by_output[name] for name in live if name in by_output}
    writes = [
        r
        for name in live
        if type(layer := before.layers[name]) is WriteLayer
        for r in layer.relayouts
    ]
    noted = {name: rewrite.draft.notes.get(name, []) for name in live}
    notes = {
        change: tuple(
            dict.fromkeys(n.text for own in noted.values() for n in own if n.change is change)
        )
        for change in Change
    }
    reasons = [
        f"{user_word(name)}: {decisions.reasons[name]}"
        for name in live
        if name in decisions.reasons
        and not noted[name]
        and not _only_follows_a_refusal(name, decisions)
        and not _reduces_only_small_things(name, after, live, by_output)
    ]
    reasons += advice_for(
        name for name in live if not str(name).startswith("zarr-") and name not in by_output
    )
    on_device = any(name in decisions.fusions and name not in by_output for name in live)
    finished = [before.layers[name] for name in live if was_optimised(name, before.layers[name])]
    earlier_scans, earlier_views = ours_in(finished)
    for scan, requests in earlier_scans:
        reports |= {id(report): report for report in _reports_of(scan, requests)}
    notes[Change.READ] += tuple(source_text(view.inputs) for view in earlier_views)
    if finished and not (earlier_scans or earlier_views):
        reasons.append(_TOO_LATE)
    if not (reports or writes or reasons or on_device or notes[Change.COARSENED]):
        reasons = [_reason_for_no_change({type(before.layers[name]) for name in own_before})]
    return ResultReport(
        name="",
        scans=(*reports.values(), *map(_write_report, writes)),
        reasons=tuple(dict.fromkeys([*reasons, *notes[Change.DECLINED]])),
        tasks_before=sum(len(before.layers[name]) for name in own_before),
        tasks_after=sum(len(after.layers[name]) for name in own_after),
        on_device=on_device,
        coarsenings=notes[Change.COARSENED],
        blocks_read=notes[Change.READ],
        reads_again=not decisions.rereads.keys().isdisjoint(live),
        stores=notes[Change.WRITTEN],
        unfused_bytes=sum(_bytes_read_by(before.layers[name]) for name in live),
    )


def _only_follows_a_refusal(name: str, decisions: Decisions) -> bool:
    """Whether all that stops a reduction is an earlier one, which has a reason of its own."""
    earlier = (ancestors(decisions.dependencies, [name]) - {name}) & decisions.reasons.keys()
    return any(decisions.reasons[name].startswith(str(unknown(other))) for other in earlier)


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
    name: str, after: HighLevelGraph, own: list[str], by_output: dict[str, ScanReport]
) -> bool:
    """Whether a reduction that is not fused reads no Zarr array, beside another that is fused.

    It then sums weights or the results of fused reductions, say, and is not worth reporting.
    """
    upstream = ancestors(after.dependencies, [name]) & after.layers.keys()
    reads = any(may_read_zarr(after.layers[other]) for other in upstream)
    return not reads and any(other in by_output for other in own)


def _scan_reports(shared: SharedScan) -> dict[str, ScanReport]:
    tokens = (request.token for request in shared.requests)
    reports = dict(zip(tokens, _reports_of(shared.scan, shared.requests)))
    return {output.name: reports[output.request.token] for output in shared.outputs if reports}


def _reports_of(scan: Scan, requests: Sequence[Request]) -> list[ScanReport]:
    if scan.plan.blocks and not scan.slabs:
        return []
    chunks, _, decoded = scan.traffic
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
    return *others, *(name for names in terms.columns for name in names)
