"""``explain``: what the plugin would do with some results, without running anything."""

from dataclasses import dataclass, replace
from math import isnan, prod
from typing import Any

from dask.base import unpack_collections
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes

from dask_zarrops.api.plugin import bypassing_mode, is_enabled
from dask_zarrops.config import current_settings
from dask_zarrops.execute.scans.graph import OutputLayer
from dask_zarrops.frontends.graph.layers.reads import may_read_zarr
from dask_zarrops.frontends.graph.rewriting.draft import Change
from dask_zarrops.frontends.graph.rewriting.rules import Rewrite, rewritten
from dask_zarrops.frontends.graph.tasks import ancestors, layer_of
from dask_zarrops.frontends.graph.vocabulary import (
    advice_for,
    some_of,
    source_text,
    steps_of,
    user_word,
)
from dask_zarrops.plan.aggregations import Aggregation
from dask_zarrops.planner.costs.footprint import task_bytes
from dask_zarrops.planner.requests import Request
from dask_zarrops.planner.sharing import SharedScan
from dask_zarrops.tables import html_table, printable, text_table
from dask_zarrops.write.graph import WriteLayer
from dask_zarrops.write.relayout import RelayoutNote

_LARGE_BYTES = 1 << 20
_NO_REDUCTION = "it has no reduction"
_AGAIN = "the source is read a second time afterwards, so that its blocks need not be kept"


@dataclass(frozen=True)
class ScanReport:
    label: str
    source: str
    steps: tuple[str, ...]
    passes: int
    """The most that it may take."""
    shared_with: int
    """Other reductions answered by the same read."""
    chunks: int
    bytes_to_read: int
    """Decoded, in one pass."""
    bytes_per_task: int
    """With the states of all the reductions that share the read."""
    kept_shape: tuple[int, ...] = ()
    scratch_bytes: int = 0
    """What a change of layout saves and loads again."""

    def rows(self) -> list[list[str]]:
        passes = "one pass" if self.passes == 1 else f"up to {self.passes} passes"
        shared = f", shared with {self.shared_with} more" if self.shared_with else ""
        cells = f", for each of {' × '.join(f'{n:,}' for n in self.kept_shape)} positions"
        return [
            ["fused", f"{self.label} of {self.source}" + cells * bool(self.kept_shape)],
            *([["steps", ", ".join(self.steps)]] if self.steps else []),
            [
                "reads",
                f"{self.chunks:,} chunks, {format_bytes(self.bytes_to_read)}, in {passes}{shared}",
            ],
            *([["scratch", _scratch_text(self.scratch_bytes)]] if self.scratch_bytes else []),
            ["memory", f"about {format_bytes(self.bytes_per_task)} per task"],
        ]


def _scratch_text(size: int) -> str:
    return f"{format_bytes(size)}, written and read once to change the layout"


@dataclass(frozen=True)
class ResultReport:
    name: str
    scans: tuple[ScanReport, ...]
    reasons: tuple[str, ...]
    """Why parts of it are not fused."""
    tasks_before: int
    tasks_after: int
    on_device: bool = False
    """Whether CuPy blocks go to this package's kernels."""
    result_bytes: int = 0
    """Of the result itself, if that is known."""
    coarsenings: tuple[str, ...] = ()
    blocks_read: tuple[str, ...] = ()
    """The arrays whose blocks come from this package's reader, with the steps that are folded in."""
    reads_again: bool = False
    """Whether a source is read a second time, where stock would keep its blocks."""
    stores: tuple[str, ...] = ()
    """The targets of ``da.store`` that this package's tasks write."""

    @property
    def fused(self) -> bool:
        return bool(self.scans or self.coarsenings) or self.on_device

    def rows(self) -> list[list[str]]:
        size = f"{format_bytes(self.result_bytes)}, held twice while compute joins its blocks"
        read, has_gained = some_of(self.blocks_read, "; "), self.blocks_read or self.stores
        return [
            ["result", self.name],
            *(row for scan in self.scans for row in scan.rows()),
            *([["fused", "CuPy blocks, each reduced on its device"]] if self.on_device else []),
            *(["fused", text] for text in self.coarsenings),
            *([["again", _AGAIN]] if self.reads_again else []),
            *([["blocks", f"our reader gives {read}"]] if read else []),
            *([["writes", some_of(self.stores, "; ")]] if self.stores else []),
            *(
                ["not fused", text]
                for text in self.reasons
                if text != _NO_REDUCTION or not has_gained
            ),
            *([["size", size]] if self.scans and self.result_bytes >= _LARGE_BYTES else []),
            ["tasks", f"{self.tasks_before:,} before, {self.tasks_after:,} after"],
        ]


@dataclass(frozen=True, repr=False)
class Explanation:
    results: tuple[ResultReport, ...]
    note: str = ""

    def __repr__(self) -> str:
        tables = [text_table(result.rows(), align="<") for result in self.results]
        return "\n\n".join(filter(None, [*tables, printable(self.note)]))

    def _repr_html_(self) -> str:
        tables = [result.rows() for result in self.results]
        if self.note:
            tables.append([["note", self.note]])
        return "".join(html_table(rows, align="left") for rows in tables)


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
        replace(_report(own, k, after, rewrite, by_output), result_bytes=_size_of(collection))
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
        and not _reduces_only_small_things(name, after, live, by_output)
    ]
    reasons += advice_for(
        name for name in live if not str(name).startswith("zarr-") and name not in by_output
    )
    on_device = any(name in decisions.fusions and name not in by_output for name in live)
    if not (reports or writes or reasons or on_device or notes[Change.COARSENED]):
        reasons = [_reason_for_no_change({type(before.layers[name]) for name in own_before})]
    return ResultReport(
        name=user_word(keys[0][0] if isinstance(keys[0], tuple) else keys[0]) if keys else "empty",
        scans=(*reports.values(), *map(_write_report, writes)),
        reasons=tuple(dict.fromkeys([*reasons, *notes[Change.DECLINED]])),
        tasks_before=sum(len(before.layers[name]) for name in own_before),
        tasks_after=sum(len(after.layers[name]) for name in own_after),
        on_device=on_device,
        coarsenings=notes[Change.COARSENED],
        blocks_read=notes[Change.READ],
        reads_again=not decisions.rereads.keys().isdisjoint(live),
        stores=notes[Change.WRITTEN],
    )


def _reason_for_no_change(layer_types: set[type]) -> str:
    if OutputLayer in layer_types:
        return "its source is not made of Zarr arrays alone, so it is reduced block by block"
    if WriteLayer in layer_types:
        return "it is a write of this package's, which needs no change of layout"
    return _NO_REDUCTION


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
    scan = shared.scan
    if scan.plan.blocks and not scan.slabs:
        return {}
    chunks, _, decoded = scan.traffic
    memory = task_bytes(scan, [request.statistic for request in shared.requests])

    def report(request: Request) -> ScanReport:
        statistic, aggregation = request.statistic, request.aggregation
        return ScanReport(
            label=f"grouped {statistic.label}" if aggregation.terms.by else statistic.label,
            source=source_text(aggregation.inputs),
            steps=_steps(aggregation),
            passes=statistic.passes,
            shared_with=len(shared.requests) - 1,
            chunks=chunks,
            bytes_to_read=decoded,
            bytes_per_task=memory,
            kept_shape=aggregation.kept_shape,
            scratch_bytes=prod(aggregation.shape) * statistic.held_bytes if scan.slabs else 0,
        )

    reports = {request.token: report(request) for request in shared.requests}
    return {output.name: reports[output.request.token] for output in shared.outputs}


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
