"""Which requests are answered by one read."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from dask_zarrops.plan.expressions import Input
from dask_zarrops.plan.sources import Node
from dask_zarrops.planner.costs.footprint import shared_bytes
from dask_zarrops.planner.requests import Output, Request, Scan, scan_for
from dask_zarrops.storage.array import StoredArray

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class SharedScan:
    outputs: list[Output]

    @cached_property
    def requests(self) -> list[Request]:
        """Each once, in an order that does not depend on that of the outputs."""
        by_token = {output.request.token: output.request for output in self.outputs}
        return [by_token[token] for token in sorted(by_token)]

    @cached_property
    def arrays(self) -> set[str]:
        """The tokens of the stored arrays that it reads."""
        return {token for request in self.requests for token in request.arrays}

    @cached_property
    def scan(self) -> Scan:
        return self.requests[0].scan if len(self.requests) == 1 else scan_for(self.requests)


def shared_scans(outputs: Iterable[Output], stages: Mapping[str, object]) -> list[SharedScan]:
    """Return the scans of some outputs. Those that are at one stage and read the same chunks share.

    ``stages`` has, by name, something that differs for two outputs if one waits for the other.
    """
    marked: list[tuple[Output, list[Hashable]]] = []
    for output in outputs:
        request = output.request
        shape, may_fail = request.aggregation.shape, bool(request.functions)
        kind = stages[output.name], shape, request.settings, _numbering(request), may_fail
        chunks = () if changes_layout(request) else _chunks_read(request)
        marked.append((output, [request.token, *((kind, mark) for mark in chunks)]))
    return [scan for group in connected(marked) for scan in _within_memory(group)]


def connected(marked: Iterable[tuple[Item, list[Hashable]]]) -> list[list[Item]]:
    """Return the groups of items that are linked by having a mark in common."""
    leaders: dict[object, object] = {}

    def leader(mark: object) -> object:
        while (above := leaders.setdefault(mark, mark)) != mark:
            leaders[mark] = leaders[above]  # Halves the path for the next search.
            mark = above
        return mark

    marked = list(marked)
    for _, marks in marked:
        for mark in marks[1:]:
            leaders[leader(marks[0])] = leader(mark)
    groups: dict[object, list[Item]] = defaultdict(list)
    for item, marks in marked:
        groups[leader(marks[0])].append(item)
    return list(groups.values())


def changes_layout(request: Request) -> bool:
    return bool(request.statistic.held_bytes and request.scan.slabs)


def _within_memory(outputs: list[Output]) -> Iterator[SharedScan]:
    """Split a scan whose tasks would hold too many arrays at once, as of variables under one mask."""
    by_request: dict[str, list[Output]] = defaultdict(list)
    for output in outputs:
        by_request[output.request.token].append(output)
    if len(by_request) == 1:
        yield SharedScan(outputs)
        return
    needs = {
        token: shared_bytes(same_request[0].request) for token, same_request in by_request.items()
    }
    heaviest = max(sum(by_source.values()) for by_source in needs.values())
    most = max(outputs[0].request.settings.task_bytes // 2, heaviest)
    sharing: list[Output] = []
    held: dict[str, int] = {}
    # In this order, requests of the same arrays follow each other.
    for token in sorted(needs, key=lambda token: (sorted(needs[token]), token)):
        if sum((held | needs[token]).values()) > most:
            yield SharedScan(sharing)
            sharing, held = [], {}
        sharing += by_request[token]
        held |= needs[token]
    yield SharedScan(sharing)


def _numbering(request: Request) -> object:
    """Return what requests must agree in to share a scan, since numbered groups decide what it reads."""
    by, groups = request.aggregation.terms.by, request.aggregation.groups
    if by is None or groups is None:
        return None
    return by.token, groups, bool(request.statistic.held_bytes)


def _chunks_read(request: Request) -> Iterator[object]:
    """A mark for the chunks of each input. Broadcast arrays are small, and no reason to share."""
    inputs = [
        operand
        for operand in request.aggregation.inputs
        if isinstance(operand.source, StoredArray | Node)
    ]
    fewest = min((operand.axes.count(None) for operand in inputs), default=0)
    return (_chunks_of(operand) for operand in inputs if operand.axes.count(None) == fewest)


def _chunks_of(operand: Input) -> object:
    if isinstance(operand.source, Node):
        arrays = sorted(array.token for view in operand.source.inputs for array in view.stored)
        return *arrays, operand.axes, operand.positions
    assert isinstance(operand.source, StoredArray)
    lengths = operand.source.layout.chunk_shape
    places = (
        operand.positions[axis] if axis in operand.axes else operand.region[axis].start // length
        for axis, length in enumerate(lengths)
    )
    return operand.source.token, operand.axes, *places
