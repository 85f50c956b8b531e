"""``da.store`` into a Zarr array, with one task for each chunk or shard and this package's encoder."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import zarr
from dask.base import tokenize
from dask.blockwise import blockwise
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.layers import ArraySliceDep
from dask.task_spec import DataNode, Task, TaskRef

from dask_zarrops.execute.storing import OpenTarget, write_block
from dask_zarrops.frontends.graph.layers.stores import is_store, store_call, target_of
from dask_zarrops.frontends.graph.rewriting.draft import Change, Draft
from dask_zarrops.frontends.graph.tasks import (
    Unfusable,
    ancestors,
    block_keys,
    flat_keys,
    is_finalize,
)
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.sinks import ZarrSink
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.plan.views import index_for
from dask_zarrops.planner.writing import for_blocks, on_one_grid
from dask_zarrops.storage import grid
from dask_zarrops.storage.equivalence import reason_to_use_zarr
from dask_zarrops.storage.opening import find_node

_MISFIT = "it is empty or has no axes, or does not fit its region"


@dataclass(frozen=True, eq=False)
class _Store:
    """One ``da.store`` layer."""

    name: str
    source: str
    chunks: Chunks
    target: OpenTarget
    reason_for_zarr: str | None
    """Why zarr has to encode the chunks, if it has."""

    @cached_property
    def target_chunks(self) -> Chunks:
        """The blocks' sizes along each of the target's axes."""
        sizes = iter(self.chunks)
        return tuple((1,) if isinstance(at, int) else next(sizes) for at in self.target.index)

    @cached_property
    def sink(self) -> ZarrSink:
        selection = self.target.region_of(grid.whole(tuple(map(sum, self.chunks))))
        return for_blocks(ZarrSink.of(self.target.stored.layout, selection), self.target_chunks)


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
            place = store.target.stored.location.place
            same = place.kind, place.root, place.path, store.sink.layout.encoding
            by_target[name if in_turn else same].append(store)
    for stores in by_target.values():
        has_one_shape = len({store.sink.layout.shape for store in stores}) == 1
        are_apart = has_one_shape and all(store.sink.fills_its_objects for store in stores)
        may_meet = len(stores) > 1 and not are_apart
        if not (may_meet or any(store.sink.is_split_by(store.target_chunks) for store in stores)):
            for store in stores:
                selection = store.sink.selection
                if store.reason_for_zarr and not store.target.may_meet_appended(selection):
                    draft.note(store.name, Change.DECLINED, f"storing: {store.reason_for_zarr}")
                else:
                    _write_each_block(draft, store)
        elif all(_is_wholly_used(draft, keys, store.name) for store in stores):
            _write_by_region(draft, stores)
        else:
            draft.note(stores[0].name, Change.DECLINED, "storing: only some blocks are computed")


def _is_wholly_used(draft: Draft, keys: object, name: str) -> bool:
    """Whether these keys need every block of a layer."""
    graph, results = draft.original, set(flat_keys(keys))
    if any(is_finalize(key) and name in draft.needs.get(key, ()) for key in results):
        return True
    blocks = graph.layers[name].get_output_keys()
    return blocks <= results or blocks <= graph.cull(results).get_all_external_keys()


def _recognised(name: str, layer: Layer) -> _Store:
    source, chunks, array, keywords = store_call(layer)
    if keywords["lock"]:
        raise Unfusable("it writes under a lock; pass lock=False, since our tasks need none")
    if keywords["return_stored"]:
        raise Unfusable("it returns what it stored")
    if type(array) is not zarr.Array or array.read_only:
        raise Unfusable("its target is read-only, or a subclass of zarr.Array")
    node = replace(find_node(array, pin=False), absent_is_fill=True)
    target = node.stored()
    reason = reason_to_use_zarr(array, target.layout)
    reason = reason or (None if node.location.can_delete else "its store cannot delete")
    index = _index(keywords["region"], tuple(map(sum, chunks)), array.shape)
    return _Store(
        name, source, chunks, OpenTarget(array, index, target, encodes=not reason), reason
    )


def _index(region: Any, shape: Shape, target_shape: Shape) -> tuple[range | int, ...]:
    """Return the index of the target that an array fills, from the start of ``region`` as in Dask.

    What Dask refuses or cuts short is left to it.
    """
    region = region or ()
    if type(region) is not tuple or not shape or not all(length > 0 for length in shape):
        raise Unfusable(_MISFIT)
    numbers = ((e.start, e.stop, e.step) if type(e) is slice else (e,) for e in region)
    try:
        index = index_for(region, target_shape)
        if any(number is not None and number < 0 for entry in numbers for number in entry):
            raise Unfusable(_MISFIT)
    except (TypeError, IndexError, ValueError):
        raise Unfusable(_MISFIT) from None
    lengths = [len(at) for at in index if isinstance(at, range)]
    if len(lengths) != len(shape) or any(room < n for room, n in zip(lengths, shape)):
        raise Unfusable(_MISFIT)
    sizes = iter(shape)
    return tuple(at if isinstance(at, int) else at[: next(sizes)] for at in index)


def _write_each_block(draft: Draft, store: _Store) -> None:
    axes = tuple(range(len(store.chunks)))
    arguments = store.source, axes, store.target, None, ArraySliceDep(store.chunks), axes
    counts = {store.source: tuple(map(len, store.chunks))}
    layer = blockwise(write_block, store.name, axes, *arguments, numblocks=counts)
    _put(draft, store, layer, {store.source})
    draft.only_look.add(store.name)


def _write_by_region(draft: Draft, stores: list[_Store]) -> None:
    """Give each write region one task. Each of stock's keys waits for the regions that it meets."""
    name = f"zarr-write-{tokenize([store.name for store in stores])}"
    writes: dict[tuple[Any, ...], list[Task]] = defaultdict(list)
    annotations = draft.layers[stores[0].name].annotations
    for store, sink in zip(stores, on_one_grid([store.sink for store in stores])):
        axes = [axis for axis, at in enumerate(store.target.index) if isinstance(at, range)]
        blocks = Partition.of_blocks(store.chunks)
        waits: dict[object, list[TaskRef]] = defaultdict(list)
        for region in sink.regions():
            key = name, *(cell.number for cell in region)
            box = grid.box_of(tuple(region[axis] for axis in axes))
            spans = {at: span for at in blocks.meeting(box) if all(span := blocks.box(at))}
            places = DataNode(None, box), DataNode(None, list(spans.values()))
            inputs = (TaskRef((store.source, *at)) for at in spans)
            writes[key].append(Task(None, store.target.write, *places, *inputs))
            for at in spans:
                waits[at].append(TaskRef(key))
        keys = block_keys(store.name, store.chunks)
        done = {key: Task(key, _nothing, *waits[key[1:]]) for key in keys}
        _put(draft, store, MaterializedLayer(done), {name})
    layer = MaterializedLayer({key: Task(key, _nothing, *parts) for key, parts in writes.items()})
    layer.annotations = annotations
    draft.put(name, layer, {store.source for store in stores})
    draft.only_look.add(name)


def _put(draft: Draft, store: _Store, layer: Layer, needs: set[str]) -> None:
    layer.annotations = draft.layers[store.name].annotations
    draft.put(store.name, layer, needs)
    how = f", encoded by zarr because {store.reason_for_zarr}" if store.reason_for_zarr else ""
    text = f"{store.target.stored.location.label}, each chunk or shard by one task{how}"
    draft.note(store.name, Change.WRITTEN, text)


def _nothing(*_: object) -> None:
    return None
