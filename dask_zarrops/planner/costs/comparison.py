"""The one comparison: what some scans would cost, and what stock Dask's graph would.

The rates are rough, and those of one thread. Only their ratios decide anything.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from dask.utils import format_bytes

from dask_zarrops.config import Settings
from dask_zarrops.kernels.blocks import SHORT_ROW
from dask_zarrops.plan.aggregations import Aggregation, Plan, Terms
from dask_zarrops.plan.blocks import BlockGrid
from dask_zarrops.plan.expressions import Call, within
from dask_zarrops.plan.grids import Partition, cell_numbers
from dask_zarrops.plan.nodes.carried import Carried
from dask_zarrops.plan.nodes.map_blocks import MapBlocks
from dask_zarrops.plan.nodes.rolling import Rolling
from dask_zarrops.plan.positions import Picks
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.costs.traffic import visits_of_scan
from dask_zarrops.planner.costs.visits import Traffic, block_traffic, spans_within, stored_traffic
from dask_zarrops.planner.requests import Output, Request, Scan
from dask_zarrops.planner.sharing import changes_layout
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.grid import whole


class Rates(NamedTuple):
    """What each unit of work costs, in nanoseconds."""

    chunk: float
    decoded_byte: float
    computed_value: float


_OUR_RATES = Rates(chunk=30e3, decoded_byte=0.7, computed_value=0.3)
_STOCK_RATES = Rates(chunk=500e3, decoded_byte=1.8, computed_value=0.8)
_TASK_NS = 150e3
_TASKS_TO_START_READING = 6
"""One of our tasks takes as long to set up its reader as Dask does over this many tasks."""
_LINE_NS = 50
"""For NumPy to start on one line of a block, in a running total."""
_CHAINED_VALUE_NS = 2
"""For a value that waits for the one before it, where there are too few lines to fill a vector."""
_PICK_NS = 300
"""To trace one index of a list, plan with it and find its chunk, mostly while other threads wait."""
_SPILLED_BYTE_NS = 10
_SPILLS_BEYOND = 8
"""Blocks that wait are taken to be spilled to disk beyond this many times ``task-memory``."""
_REMOTE_OVER_LOCAL = 10
"""To fetch a byte takes this many times as long as to decode it."""
_KEPT_OVER_TASK = 2
"""Remote blocks are kept in memory, not fetched again, up to this many times ``task-memory``."""
_CLUSTER_THREADS = 16
"""A plan does not depend on a cluster's size, so this one is assumed."""
_CLUSTER_TASK_NS = 600e3
"""Its scheduler takes longer over a task than the local one, since it sends messages."""
_MAX_TASKS_IN_ONE = 4
"""One task may read this many times ``task-memory`` into a result, and still be soon interrupted."""
_NEGLIGIBLE = 1.25
"""Work that is done no more than this many times over counts as done once."""


class Cost(NamedTuple):
    chunks: float = 0
    decoded_bytes: float = 0
    computed_values: float = 0
    """Summed over the elementwise steps and the reductions."""
    tasks: float = 0
    spilled_bytes: float = 0
    picks: float = 0

    def nanoseconds(self, rates: Rates) -> float:
        return (
            self.chunks * rates.chunk
            + self.decoded_bytes * rates.decoded_byte
            + self.computed_values * rates.computed_value
            + self.tasks * _TASK_NS
            + self.spilled_bytes * _SPILLED_BYTE_NS
            + self.picks * _PICK_NS
        )


class StockGraph(NamedTuple):
    """What is known of the layers that some scans would replace, besides the work that they do."""

    tasks: float
    holds_blocks: bool = False
    """Whether it keeps all the blocks in memory until some reduction of them is known."""


def is_no_dearer(ours: Cost, stock: Cost) -> bool:
    return ours.nanoseconds(_OUR_RATES) <= stock.nanoseconds(_STOCK_RATES)


def reason_to_stand_aside(scans: Sequence[Scan], graph: StockGraph) -> str | None:
    """Return why stock would be the faster, for all the scans that read some arrays.

    Scans that repeat none of stock's work never are the slower.
    """
    called = set()
    for source, blocks, total in (visited for scan in scans for visited in scan.visits):
        if isinstance(source, MapBlocks):
            if total > blocks or source.layer in called:
                return f"{source.name} might be called more than once for a block"
            called.add(source.layer)
    ours, stock = _cost_of_scans(scans), _cost_of_stock(scans, graph)
    if any(_leaves_others_idle(scan, stock) for scan in scans):
        return "its running state would leave too much of the array to one thread"
    decodings = ours.decoded_bytes / max(1, stock.decoded_bytes)
    computings = ours.computed_values / max(1, stock.computed_values)
    if max(decodings, computings) <= _NEGLIGIBLE:
        return None
    if is_no_dearer(ours, stock):
        return None
    if computings > decodings:
        return f"each step would be computed {computings:.0f} times"
    if len(scans) > 1:
        return f"its {len(scans)} separate scans would decode each chunk {decodings:.0f} times"
    return f"within zarrops.task-memory each chunk would be decoded {decodings:.0f} times"


def spilled_of(held_bytes: float, settings: Settings) -> float:
    """Return how much goes to disk of the blocks that wait for a reduction."""
    return max(0, held_bytes - _SPILLS_BEYOND * settings.task_bytes)


def _leaves_others_idle(scan: Scan, stock: Cost) -> bool:
    """Whether a carried state makes a few tasks so long that stock, on every thread, would end sooner."""
    threads, task_ns = scan.settings.threads, _TASK_NS
    if scan.settings.is_on_cluster:
        threads, task_ns = _CLUSTER_THREADS, _CLUSTER_TASK_NS
    our_threads, stock_threads = prod(scan.boxes_read.counts), min(threads, stock.chunks)
    if our_threads >= stock_threads or not any(scan.plan.leads):
        return False
    nodes = {node.token: node for view in scan.plan.views for node in view.nodes}
    carried = [node for node in nodes.values() if isinstance(node, Carried)]
    chains_ns = _CHAINED_VALUE_NS * sum(prod(n.shape) for n in carried if _lines(n) < SHORT_ROW)
    starts_ns = _LINE_NS * sum(_lines(n) * n.partition.counts[n.axis] for n in carried)
    our_work_ns = _cost_of_scans([scan])._replace(tasks=0).nanoseconds(_OUR_RATES) + chains_ns
    # Stock's blocks would still come from our reader. Its scheduler hands out tasks one by one.
    rates = _OUR_RATES._replace(computed_value=_STOCK_RATES.computed_value)
    stock_work_ns = stock._replace(tasks=0).nanoseconds(rates) + chains_ns + starts_ns
    our_wall_ns = our_work_ns / our_threads
    stock_wall_ns = stock_work_ns / stock_threads + stock.tasks * task_ns
    return our_wall_ns > stock_wall_ns


def _lines(node: Carried) -> int:
    return prod(node.shape) // node.shape[node.axis]


def is_read_many_times(view: ArrayView, settings: Settings) -> bool:
    """Whether lists in no common order, or nodes, make any scan of a view decode far too much."""
    if not (view.nodes or any(operand.has_picks for operand in view.inputs)):
        return False
    plan = Plan((Aggregation(Terms((view,))).as_stored(),))
    whole = Partition(tuple((0, length) for length in plan.shape))
    traffic = stored_traffic(visits_of_scan(plan, whole, settings))
    return traffic.is_excessive(2 * settings.task_bytes)


def reason_to_keep_blocks(output: Output, source_blocks: int) -> str | None:
    """Return why the blocks that wait for a reduction of them are better kept than read again."""
    request = output.request
    if output.chunks and source_blocks == prod(map(len, output.chunks)):
        return "each block waits only for its own result, so it is read once"
    arrays = (array for view in request.aggregation.terms for array in view.stored)
    if any(array.location.is_remote for array in arrays):
        size = request.scan.traffic.distinct_bytes
        if size <= _KEPT_OVER_TASK * request.settings.task_bytes:
            return f"it is remote and only {format_bytes(size)}, so its blocks are kept, not read again"
    return None


def reason_not_to_call(request: Request) -> str | None:
    """Return why an unknown function has to stay a task of Dask's, outside a request's scan.

    If one of its blocks is not as declared, a single task has to compute the result again.
    """
    if not request.result_fits_a_task:
        return "its result is over zarrops.task-memory"
    if request.statistic.passes > 1 or changes_layout(request):
        return "it takes several passes"
    return None


def blocks_decode_more(
    view: ArrayView,
    blocks: BlockGrid,
    reads: Iterable[tuple[ArrayView, Chunks]],
    settings: Settings,
    spared_tasks: int = 0,
) -> bool:
    """Whether to read a view in such blocks would cost more than stock's reads, in their blocks.

    It would where the blocks cut through chunks that stock decodes once and then shares, or give
    one task what stock spreads over many. Some more decoding is worth it for stock's rolling
    windows, and for the tasks in which its blocks exchange their edges.
    """
    ours, stock_bytes, most = _traffic_in(view, blocks), 0, settings.task_bytes
    for read, read_chunks in reads:
        for array, theirs in _traffic_in(read, BlockGrid.side_by_side(read_chunks)).items():
            if array in ours:
                share = min(1, ours[array].distinct_bytes / theirs.distinct_bytes)
                stock_bytes += round(share * theirs.decoded_bytes)
                most = max(most, 2 * theirs.decoded_bytes // prod(map(len, read_chunks)))
    is_remote = any(array.location.is_remote for array in view.stored)
    spared = Cost(computed_values=_values_in_windows([view]), tasks=spared_tasks)
    spared_bytes = spared.nanoseconds(_STOCK_RATES) / _STOCK_RATES.decoded_byte
    allowed = stock_bytes + spared_bytes / _REMOTE_OVER_LOCAL
    if not is_remote:
        allowed = stock_bytes * _NEGLIGIBLE + spared_bytes
    decoded = sum(traffic.decoded_bytes for traffic in ours.values())
    return decoded > min(allowed, most * prod(blocks.counts))


def is_read_in_one_task(view: ArrayView, decoded_bytes: int, settings: Settings) -> bool:
    """Whether one task, on threads of its own, should read all of a view into ``compute``'s result."""
    size = max(decoded_bytes, prod(view.shape) * view.dtype.itemsize)
    is_quick = size <= _MAX_TASKS_IN_ONE * settings.task_bytes
    return is_quick and not (settings.is_on_cluster or view.computed)


def distinct_bytes(view: ArrayView) -> int:
    """Return the size of the chunks that a view reaches."""
    by_array = _traffic_in(view, BlockGrid.side_by_side(tuple((n,) for n in view.shape)))
    return sum(traffic.distinct_bytes for traffic in by_array.values())


def _traffic_in(view: ArrayView, blocks: BlockGrid) -> dict[str, Traffic]:
    spans = spans_within(blocks.spans, whole(view.shape))  # Without the blocks that are empty.
    return {} if spans is None else block_traffic(view, spans)


def _cost_of_scans(scans: Sequence[Scan]) -> Cost:
    chunks = decoded = computed = tasks = 0.0
    for scan in scans:
        traffic, count = scan.traffic, len(scan.plan.aggregations)
        chunks += traffic.chunks * traffic.decoded_bytes / max(1, traffic.distinct_bytes)
        decoded += traffic.decoded_bytes
        computed += _computed_values(scan.plan.views) + count * prod(scan.plan.shape)
        # Starting and finishing a reduction's state takes about as long as Dask does over a task.
        boxes = prod(scan.boxes_read.counts)
        tasks += count * (boxes + 2) + _TASKS_TO_START_READING * boxes
    return Cost(chunks, decoded, computed, tasks)


def _cost_of_stock(scans: Sequence[Scan], graph: StockGraph) -> Cost:
    """Return the cost of stock's graph, which decodes each chunk and computes each step only once."""
    views = [view for scan in scans for view in scan.plan.views]
    arrays = {array.token: array for view in views for array in view.stored}
    at_most: dict[str, int] = defaultdict(int)
    for scan in scans:
        for visited in scan.visits:
            if visited.source.token in arrays:
                at_most[visited.source.token] += visited.distinct
    if len(scans) > 1:
        at_most = {token: min(at_most[token], count) for token, count in _chunks_met(views).items()}
    decoded = sum(count * arrays[token].layout.chunk_bytes for token, count in at_most.items())
    reduced = sum(len(scan.plan.aggregations) * prod(scan.plan.shape) for scan in scans)
    spilled = spilled_of(decoded, scans[0].settings) if graph.holds_blocks else 0
    computed = _computed_values(views) + _values_in_windows(views) + reduced
    return Cost(sum(at_most.values()), decoded, computed, graph.tasks, spilled)


def _computed_values(views: Iterable[ArrayView]) -> int:
    """Return the size of every distinct step of some views and of their nodes, summed."""
    views = list(views)
    nodes = {node.token: node for view in views for node in view.nodes}.values()
    inner = [view for node in nodes for view in node.inputs]
    steps = {
        step.token: prod(map(len, segment.box))
        for view in (*views, *inner)
        for segment in view.segments
        for step in within([segment.expression])
        if isinstance(step, Call)
    }
    return sum(steps.values()) + sum(prod(view.shape) for view in inner)


def _values_in_windows(views: Iterable[ArrayView]) -> int:
    """Return the size of all the rolling windows, each of which stock goes through."""
    nodes = {node.token: node for view in views for node in view.sources(Rolling)}
    return sum(prod(node.shape) * node.statistic.length for node in nodes.values())


def _chunks_met(views: Iterable[ArrayView]) -> dict[str, int]:
    """Return how many chunks of each stored array any of the views reaches."""
    marks = {}
    for operand in {
        operand.token: operand for view in views for operand in view.all_inputs
    }.values():
        if not isinstance(array := operand.source, StoredArray):
            continue
        lengths = array.layout.chunk_shape
        if array.token not in marks:
            marks[array.token] = np.zeros([-(-n // m) for n, m in zip(array.shape, lengths)], bool)
        numbers = [
            cell_numbers(positions.indices, length)
            if isinstance(positions, Picks)
            else np.arange(span[0] // length, span[-1] // length + 1)
            for positions, span, length in zip(operand.positions, operand.region, lengths)
        ]
        marks[array.token][np.ix_(*map(np.unique, numbers))] = True
    return {token: int(np.count_nonzero(met)) for token, met in marks.items()}
