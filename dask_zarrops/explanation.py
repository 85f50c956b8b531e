"""``explain``: what the plugin would do with some results, without running anything."""

from dataclasses import dataclass
from math import prod
from typing import Any

from dask.base import unpack_collections
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes, key_split

from dask_zarrops.config import current_settings
from dask_zarrops.plugin import bypassing_mode, is_enabled
from dask_zarrops.rewrite.decisions import Decisions, decide
from dask_zarrops.rewrite.nodes import ancestors, layer_of
from dask_zarrops.rewrite.reads import may_read_zarr
from dask_zarrops.rewrite.splice import SharedScans, spliced
from dask_zarrops.scan.footprint import footprint
from dask_zarrops.scan.graph import Question
from dask_zarrops.scan.plan import BlockScan, ChunkScan
from dask_zarrops.tables import html_table, printable, text_table

_MAX_SOURCES_NAMED = 3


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

    def rows(self) -> list[list[str]]:
        passes = "one pass" if self.passes == 1 else f"up to {self.passes} passes"
        shared = f", shared with {self.shared_with} more" if self.shared_with else ""
        return [
            ["fused", f"{self.label} of {self.source}"],
            *([["steps", ", ".join(self.steps)]] if self.steps else []),
            [
                "reads",
                f"{self.chunks:,} chunks, {format_bytes(self.bytes_to_read)}, in {passes}{shared}",
            ],
            ["memory", f"about {format_bytes(self.bytes_per_task)} per task"],
        ]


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

    @property
    def fused(self) -> bool:
        return bool(self.scans) or self.on_device

    def rows(self) -> list[list[str]]:
        return [
            ["result", self.name],
            *(row for scan in self.scans for row in scan.rows()),
            *([["fused", "CuPy blocks, each reduced on its device"]] if self.on_device else []),
            *(["not fused", reason] for reason in self.reasons),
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
        tables = [result.rows() for result in self.results] + [[["note", self.note]]] * bool(
            self.note
        )
        return "".join(html_table(rows, align="left") for rows in tables)


def explain(*collections: Any) -> Explanation:
    """Show, for each result, the fused scan or the reason that there is none. Runs no task.

    The results are taken together, as one ``dask.compute`` under the plugin would take them.

    Returns
    -------
    Explanation
        Prints as text and displays as HTML. ``results`` holds a report for each collection, with
        ``fused``, ``scans``, ``reasons``, ``tasks_before`` and ``tasks_after``.

    Examples
    --------
    >>> import dask.array as da, numpy as np, zarr
    >>> x = da.from_zarr(zarr.create_array({}, data=np.arange(6), chunks=(2,)))
    >>> explain(x.max()).results[0].fused
    True
    >>> explain(x.map_blocks(np.sort).max()).results[0].reasons
    ('max: sort is not a step that can be fused',)
    """
    found, _ = unpack_collections(*collections)
    if not found:
        raise TypeError("explain needs lazy Dask results, such as x.sum() before .compute()")
    graphs = [_graph_of(collection) for collection in found]
    graph = HighLevelGraph.merge(*graphs)
    keys = [list(flatten([collection.__dask_keys__()])) for collection in found]
    decisions = decide(graph, keys, current_settings(), thorough=True)
    after, scans = spliced(graph, decisions)
    reports = (_report(own, k, after, decisions, scans) for own, k in zip(graphs, keys))
    needs_hook = decisions.fusions or any(len(questions) > 1 for _, questions in scans)
    off = "The plugin is off: this is what happens after dask_zarrops.enable()."
    return Explanation(
        tuple(reports), bypassing_mode() or (off if needs_hook and not is_enabled() else "")
    )


def _graph_of(collection: Any) -> HighLevelGraph:
    graph = collection.__dask_graph__()
    if isinstance(graph, HighLevelGraph):
        return graph
    return HighLevelGraph.from_collections(f"graph-{id(collection)}", graph)


def _report(
    before: HighLevelGraph,
    keys: list[Any],
    after: HighLevelGraph,
    decisions: Decisions,
    scans: SharedScans,
) -> ResultReport:
    outputs = {layer_of(before, key) for key in keys}
    names = before.layers.keys() if None in outputs else outputs
    own_before, own_after = (
        ancestors(decisions.dependencies, names),
        ancestors(after.dependencies, names),
    )
    own_after &= after.layers.keys()
    # A shared scan waits for its other questions' earlier passes, which are not this result's.
    answers = own_before.union(*(after.dependencies[name] for name in own_before & own_after))
    passes: dict[str, list[tuple[ChunkScan, Question, int]]] = {}
    for scan, questions in scans:
        for question in questions:
            if question.answer_key in answers:
                alike = question.answer_key.rpartition("-pass-")[0] or question.answer_key
                passes.setdefault(alike, []).append((scan, question, len(questions) - 1))
    reports = tuple(_scan_report(*found[0], len(found)) for found in passes.values())
    reasons = [
        f"{key_split(name).removesuffix('-aggregate')}: {reason}"
        for name, reason in decisions.reasons.items()
        if name in own_before and not _follows_fusion(name, after, decisions)
    ]
    fusions = (fusion for name, fusion in decisions.fusions.items() if name in own_before)
    on_device = any(isinstance(fusion.scan, BlockScan) for fusion in fusions)
    if not (reports or reasons or on_device):
        ours = any(str(name).startswith("zarr-answer") for name in own_before)
        reasons = [
            "its source is not one plain view of Zarr, so it is reduced block by block"
            if ours
            else "it has no reduction over a whole array"
        ]
    return ResultReport(
        name=key_split(keys[0]) if keys else "empty",
        scans=reports,
        reasons=tuple(dict.fromkeys(reasons)),
        tasks_before=sum(len(before.layers[name]) for name in own_before if name in before.layers),
        tasks_after=sum(len(after.layers[name]) for name in own_after),
        on_device=on_device,
    )


def _follows_fusion(name: str, after: HighLevelGraph, decisions: Decisions) -> bool:
    """Whether an end only reduces the small results of fused ones, as a density's total does."""
    upstream = ancestors(after.dependencies, [name]) & after.layers.keys()
    reads = any(may_read_zarr(after.layers[other]) for other in upstream)
    return not reads and not upstream.isdisjoint(decisions.fusions)


def _scan_report(scan: ChunkScan, question: Question, shared_with: int, passes: int) -> ScanReport:
    parts = scan.view.segments
    labels = list(dict.fromkeys(part.array.location.label for part in parts)) or ["nothing"]
    more = (
        f" and {len(labels) - _MAX_SOURCES_NAMED} more" if len(labels) > _MAX_SOURCES_NAMED else ""
    )
    source = f"{', '.join(labels[:_MAX_SOURCES_NAMED])}{more}"
    if len(parts) == 1 and prod(parts[0].shape) != prod(parts[0].array.layout.shape):
        steps = (f"{p.start}:{p[-1] + 1}" + f":{p.step}" * (p.step > 1) for p in parts[0].region)
        source += f"[{', '.join(steps)}]"
    described = max((steps.describe() for steps in question.query.steps), key=len, default=[])
    return ScanReport(
        question.label, source, tuple(described), passes, shared_with, *footprint(scan)
    )
