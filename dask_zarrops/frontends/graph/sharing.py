"""Which of a graph's requests are answered by one read."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.frontends.graph.nodes import ancestors
from dask_zarrops.plan.expressions import Input
from dask_zarrops.plan.sources import Node
from dask_zarrops.planner.requests import Output, Request, scan_for
from dask_zarrops.storage.array import StoredArray


class SharedScan(NamedTuple):
    requests: list[Request]
    outputs: list[Output]


def shared_scans(
    graph: HighLevelGraph, needs: dict[str, set[str]], outputs: dict[str, Output]
) -> list[SharedScan]:
    """Requests share a scan if they read the same chunks, and neither waits for the other."""
    waits = needs | {name: set(output.request.needs) for name, output in outputs.items()}

    @cache
    def turn(name: str) -> int:
        return 1 + max(map(turn, ancestors(waits, waits[name]) & outputs.keys()), default=0)

    leaders: dict[object, object] = {}

    def leader(mark: object) -> object:
        while (above := leaders.setdefault(mark, mark)) != mark:
            mark = above
        return mark

    for name, output in outputs.items():
        request = output.request
        kind = turn(name), request.aggregation.shape, request.settings, _numbering(request)
        is_alone = graph.layers[name].annotations or changes_layout(request)
        for chunks in () if is_alone else _chunks_read(request):
            leaders[leader(request.token)] = leader((kind, chunks))
    groups: dict[object, list[Output]] = defaultdict(list)
    for output in outputs.values():
        groups[leader(output.request.token)].append(output)
    return [
        SharedScan(list({output.request.token: output.request for output in own}.values()), own)
        for own in groups.values()
    ]


def _numbering(request: Request) -> object:
    """Requests share a scan only if this is equal, since numbered groups decide what a task reads."""
    by, groups = request.aggregation.terms.by, request.aggregation.groups
    return (
        None
        if by is None or groups is None
        else (by.token, groups, bool(request.statistic.held_bytes))
    )


def changes_layout(request: Request) -> bool:
    return bool(request.statistic.held_bytes and scan_for([request]).slabs)


def has_stored(request: Request) -> bool:
    return any(isinstance(given.source, StoredArray) for given in request.aggregation.all_inputs)


def _chunks_read(request: Request) -> Iterator[object]:
    """A mark for the chunks of each input. Broadcast arrays are small, and no reason to share."""
    inputs = [
        given
        for given in request.aggregation.inputs
        if isinstance(given.source, StoredArray | Node)
    ]
    fewest = min((given.axes.count(None) for given in inputs), default=0)
    return (_chunks_of(given) for given in inputs if given.axes.count(None) == fewest)


def _chunks_of(given: Input) -> object:
    if isinstance(given.source, Node):
        arrays = sorted(array.token for view in given.source.inputs for array in view.stored)
        return *arrays, given.axes, given.positions
    assert isinstance(given.source, StoredArray)
    lengths = given.source.layout.chunk_shape
    places = (
        given.positions[axis] if axis in given.axes else given.region[axis].start // length
        for axis, length in enumerate(lengths)
    )
    return given.source.token, given.axes, *places
