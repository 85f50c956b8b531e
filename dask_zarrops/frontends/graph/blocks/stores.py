"""``da.store`` into a Zarr array, with one task for each chunk or shard and this package's encoder."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import zarr
from dask.base import tokenize
from dask.blockwise import blockwise
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.layers import ArraySliceDep
from dask.task_spec import DataNode, Task, TaskRef

from dask_zarrops.execute.sink import Sink, write_block
from dask_zarrops.frontends.graph.draft import Change, Draft
from dask_zarrops.frontends.graph.layers.stores import is_store, store_call, target_of
from dask_zarrops.frontends.graph.tasks import Unfusable, ancestors, flat_keys, is_finalize
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.plan.views import index_for
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.equivalence import reason_to_use_zarr
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.opening import find_node


class _Share(NamedTuple):
    """Along one axis, the part of a dask array that goes to one write region."""

    region: int
    span: range
    blocks: list[tuple[int, range]]
    """The number and the span of each block that reaches into it."""


@dataclass(frozen=True, eq=False)
class _Store:
    """One ``da.store`` layer. An object is what one write replaces: a shard, or else a chunk."""

    name: str
    source: str
    chunks: Chunks
    target: StoredArray
    sink: Sink
    reason_for_zarr: str | None
    """Why zarr has to encode the chunks, if it has."""

    @cached_property
    def region(self) -> Region:
        return self.sink.region_of(grid.whole(tuple(map(sum, self.chunks))))

    @cached_property
    def edges(self) -> list[list[int]]:
        """Of the blocks, along each of the target's axes."""
        own = iter(self.chunks)
        sizes = ((1,) if isinstance(at, int) else next(own) for at in self.sink.index)
        return [[0, *accumulate(along)] for along in sizes]

    @property
    def shares_objects(self) -> bool:
        return any(
            positions[edge - 1] // length == positions[edge] // length
            for positions, edges, length in self._axes
            for edge in edges
            if 0 < edge < len(positions)
        )

    @property
    def fills_its_objects(self) -> bool:
        return all(
            (p.start % length, p.step) == (0, 1) and (p.stop % length == 0 or p.stop == end)
            for (p, _, length), end in zip(self._axes, self.target.layout.shape)
        )

    def cuts(self) -> list[set[int]]:
        """Where its blocks start, moved back to the start of an object."""
        return [
            {positions[edge] // length * length for edge in edges if edge < len(positions)}
            for positions, edges, length in self._axes
        ]

    def shares(self, cuts: Sequence[list[int]]) -> list[list[_Share]]:
        return [list(_shares(*along)) for along in zip(self.region, self.edges, cuts)]

    @property
    def _axes(self) -> Iterator[tuple[range, list[int], int]]:
        return zip(self.region, self.edges, self.target.layout.object_shape)


def rewrite_stores(draft: Draft, keys: object) -> None:
    names = sorted(name for name in draft.live() if is_store(draft.layers[name]))
    # Stores that wait for each other cannot share tasks, and have no need to.
    earlier = ancestors(draft.needs, {n for name in names for n in draft.needs[name]})
    in_turn = not earlier.isdisjoint(names)
    by_target: dict[object, list[_Store]] = defaultdict(list)
    for name in names:
        layer = draft.layers[name]
        if not isinstance(target_of(layer), zarr.Array):
            continue
        if store := draft.attempt(name, "storing", partial(_recognised, name, layer)):
            # Handles of one array may remember different shapes, and spell its path differently.
            place = store.target.location.place
            same = place.kind, place.root, place.path, store.target.layout.encoding
            by_target[name if in_turn else same].append(store)
    for stores in by_target.values():
        has_one_shape = len({store.target.layout.shape for store in stores}) == 1
        are_apart = has_one_shape and all(store.fills_its_objects for store in stores)
        may_meet = len(stores) > 1 and not are_apart
        if not (may_meet or any(store.shares_objects for store in stores)):
            for store in stores:
                if store.reason_for_zarr and not store.sink.may_meet_appended(store.region):
                    draft.note(store.name, Change.DECLINED, f"storing: {store.reason_for_zarr}")
                else:
                    _write_each_block(draft, store)
        elif all(_is_wholly_used(draft, keys, own.name) for own in stores):
            _write_by_region(draft, stores)
        else:
            draft.note(stores[0].name, Change.DECLINED, "storing: only some blocks are computed")


def _is_wholly_used(draft: Draft, keys: object, name: str) -> bool:
    """Whether these keys need every block of a layer."""
    graph, wanted = draft.original, set(flat_keys(keys))
    if any(is_finalize(key) and name in draft.needs.get(key, ()) for key in wanted):
        return True
    blocks = graph.layers[name].get_output_keys()
    return blocks <= wanted or blocks <= graph.cull(wanted).get_all_external_keys()


def _recognised(name: str, layer: Layer) -> _Store:
    source, chunks, array, keywords = store_call(layer)
    if keywords["lock"]:
        raise Unfusable("it writes under a lock; pass lock=False, since our tasks need none")
    if keywords["return_stored"]:
        raise Unfusable("it returns what it stored")
    if type(array) is not zarr.Array or array.read_only:
        raise Unfusable("its target is read-only, or a subclass of zarr.Array")
    found = replace(find_node(array, pin=False), absent_is_fill=True)
    target = found.stored()
    reason = reason_to_use_zarr(array, target.layout)
    reason = reason or (None if found.location.can_delete else "its store cannot delete")
    index = _index(keywords["region"], tuple(map(sum, chunks)), array.shape)
    return _Store(
        name, source, chunks, target, Sink(array, index, target, encodes=not reason), reason
    )


def _index(region: Any, shape: Shape, target_shape: Shape) -> tuple[range | int, ...]:
    """As Dask, fill the region from its start. What Dask refuses or cuts short is left to it."""
    misfit = Unfusable("it is empty or has no axes, or does not fit its region")
    region = region or ()
    if type(region) is not tuple or not shape or not all(length > 0 for length in shape):
        raise misfit
    numbers = ((e.start, e.stop, e.step) if type(e) is slice else (e,) for e in region)
    try:
        index = index_for(region, target_shape)
        if any(number is not None and number < 0 for own in numbers for number in own):
            raise misfit
    except (TypeError, IndexError, ValueError):
        raise misfit from None
    lengths = [len(at) for at in index if isinstance(at, range)]
    if len(lengths) != len(shape) or any(room < n for room, n in zip(lengths, shape)):
        raise misfit
    own = iter(shape)
    return tuple(at if isinstance(at, int) else at[: next(own)] for at in index)


def _write_each_block(draft: Draft, store: _Store) -> None:
    axes = tuple(range(len(store.chunks)))
    arguments = store.source, axes, store.sink, None, ArraySliceDep(store.chunks), axes
    counts = {store.source: tuple(map(len, store.chunks))}
    layer = blockwise(write_block, store.name, axes, *arguments, numblocks=counts)
    _put(draft, store, layer, {store.source})
    draft.only_look.add(store.name)


def _write_by_region(draft: Draft, stores: list[_Store]) -> None:
    """Each of stock's keys then waits for the regions that its block reaches into."""
    name = f"zarr-write-{tokenize([store.name for store in stores])}"
    cuts = [sorted(set().union(*along)) for along in zip(*(store.cuts() for store in stores))]
    writes: dict[tuple[Any, ...], list[Task]] = defaultdict(list)
    annotations = draft.layers[stores[0].name].annotations
    for store in stores:
        axes = [axis for axis, at in enumerate(store.sink.index) if isinstance(at, range)]
        waits: dict[object, list[TaskRef]] = defaultdict(list)
        for shares in product(*store.shares(cuts)):
            key = name, *(share.region for share in shares)
            box = tuple(shares[axis].span for axis in axes)
            blocks = [tuple(zip(*own)) for own in product(*(shares[axis].blocks for axis in axes))]
            inputs = (TaskRef((store.source, *at)) for at, _ in blocks)
            spans = DataNode(None, [span for _, span in blocks])
            writes[key].append(Task(None, store.sink.write, DataNode(None, box), spans, *inputs))
            for at, _ in blocks:
                waits[at].append(TaskRef(key))
        keys = product([store.name], *(range(len(sizes)) for sizes in store.chunks))
        done = {key: Task(key, _nothing, *waits[key[1:]]) for key in keys}
        _put(draft, store, MaterializedLayer(done), {name})
    layer = MaterializedLayer({key: Task(key, _nothing, *own) for key, own in writes.items()})
    layer.annotations = annotations
    draft.put(name, layer, {store.source for store in stores})
    draft.only_look.add(name)


def _shares(positions: range, edges: list[int], cuts: list[int]) -> Iterator[_Share]:
    first, stop = bisect_right(cuts, positions[0]) - 1, bisect_right(cuts, positions[-1])
    starts = [0, *(bisect_left(positions, cut) for cut in cuts[first + 1 : stop]), len(positions)]
    for region, (start, end) in enumerate(pairwise(starts), first):
        numbers = range(bisect_right(edges, start) - 1, bisect_left(edges, end))
        blocks = [(n, range(edges[n], edges[n + 1])) for n in numbers if edges[n] < edges[n + 1]]
        if start < end:
            yield _Share(region, range(start, end), blocks)


def _put(draft: Draft, store: _Store, layer: Layer, needs: set[str]) -> None:
    layer.annotations = draft.layers[store.name].annotations
    draft.put(store.name, layer, needs)
    how = f", encoded by zarr because {store.reason_for_zarr}" if store.reason_for_zarr else ""
    text = f"{store.target.location.label}, each chunk or shard by one task{how}"
    draft.note(store.name, Change.WRITTEN, text)


def _nothing(*_: object) -> None:
    return None
