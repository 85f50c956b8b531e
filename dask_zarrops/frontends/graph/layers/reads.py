"""Recognising the layers that read a stored array, directly or through xarray's adapters."""

import operator
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import zarr
from dask._task_spec import TaskRef
from dask.array.core import Array, getter, getter_inline, getter_nofancy
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.layers import ArraySliceDep

from dask_zarrops.errors import SourceError
from dask_zarrops.execute.blocks import ViewSlicer
from dask_zarrops.frontends.graph.layers.files import Reading, foreign_array, is_foreign
from dask_zarrops.frontends.graph.tasks import (
    Invocation,
    Operand,
    Unfusable,
    blockwise_call,
    held,
    plain_layer,
    unwrapped,
)
from dask_zarrops.kernels.blocks import native
from dask_zarrops.plan.expressions import Input, Operation, with_inputs
from dask_zarrops.plan.sources import Chunks
from dask_zarrops.plan.views import ArrayView, applied, index_for
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Readable
from dask_zarrops.storage.backends.paths import locate
from dask_zarrops.storage.opening import find_node

GETTERS = (getter, getter_inline, getter_nofancy)

_TRANSPARENT = {
    "ImplicitToExplicitIndexingAdapter",
    "CopyOnWriteArray",
    "MemoryCachedArray",
    "NativeEndiannessArray",
}
_TRUST_SECONDS = 1.0
_DECODERS = {"_apply_mask": "mask the fill value", "_scale_offset_decoding": "scale and offset"}


def read_by(graph: HighLevelGraph, layer: Blockwise, call: Invocation) -> tuple[ArrayView, Chunks]:
    """What a layer of getters reads, and its chunks."""
    holder, slices = call.arguments if len(call.arguments) == 2 else (None, None)
    blocks: Any = layer.io_deps.get(slices.name) if isinstance(slices, Operand) else None
    if type(blocks) is not ArraySliceDep:
        raise Unfusable("the source is not read block by block")
    reading = Reading(layer.output, tuple(map(max, blocks.chunks)), call.keywords.get("lock"))
    holder = looked_up(graph, holder)
    if reading.lock and not is_foreign(_unwrapped(holder)):
        raise Unfusable("the source is read under a lock")
    view = _view_in(holder, reading)
    if tuple(sum(sizes) for sizes in blocks.chunks) != view.shape:
        raise Unfusable("the source has changed shape since the dask array was made")
    return view, blocks.chunks


def trusting(view: ArrayView) -> ArrayView:
    """Return the view with its arrays' metadata checked only now and then.

    When it is read block by block, a check each time would double the requests.
    """

    def changed(read: Input) -> Input:
        assert isinstance(read.source, StoredArray)
        return replace(read, source=replace(read.source, trust_seconds=_TRUST_SECONDS))

    return view.mapped(lambda expression: with_inputs(expression, changed), view.dtype)


def may_read_zarr(layer: Layer) -> bool:
    """Whether a layer slices some object. It is a quick test, true of all that ``read_by`` accepts."""
    return type(layer) is Blockwise and layer.task.func in GETTERS


def reads_stored(graph: HighLevelGraph, layer: Layer) -> bool:
    holder = _sliced_by(graph, layer)
    return isinstance(holder, zarr.Array | ViewSlicer) or is_foreign(holder)


def array_of(graph: HighLevelGraph, layer: Layer) -> Any:
    """Return the object of zarr's or of another library that a layer reads, or None."""
    holder = _sliced_by(graph, layer)
    return holder if isinstance(holder, zarr.Array) or is_foreign(holder) else None


def order_of(array: Any) -> str:
    """Return the memory order of the blocks that such an object gives."""
    return array.order if isinstance(array, zarr.Array) else "C"


def _sliced_by(graph: HighLevelGraph, layer: Any) -> Any:
    is_read = may_read_zarr(layer) and layer.indices
    return _unwrapped(looked_up(graph, layer.indices[0][0])) if is_read else None


def zarr_arrays_in(graph: HighLevelGraph) -> Iterator[Readable]:
    """Yield the location of each Zarr array that a layer holds directly, as ``from_zarr`` leaves it."""
    for layer in graph.layers.values():
        if isinstance(layer, Blockwise):
            holders = [value for value, indices in layer.indices if indices is None]
        elif type(layer) is MaterializedLayer:  # Blocks have tuples for keys, and an array has not.
            holders = [value for key, value in layer.mapping.items() if type(key) is str]
        else:
            holders = []
        for holder in map(_unwrapped, map(held, holders)):
            if isinstance(holder, zarr.Array):
                yield locate(holder.store_path, pin=False)
            elif isinstance(view := getattr(holder, "view", None), ArrayView):
                yield from (array.location for array in view.stored)


def looked_up(graph: HighLevelGraph, holder: Any) -> Any:
    """Return the object that a task's argument stands for, which may be in a layer of its own."""
    if isinstance(holder, TaskRef):
        holder = graph.layers[holder.key][holder.key] if holder.key in graph.layers else None
    return held(holder)


def _unwrapped(holder: Any) -> Any:
    """Return the array inside xarray's lazy adapters."""
    while _xarray_class(holder) and not is_foreign(holder):
        holder = getattr(holder, "_array", getattr(holder, "array", None))
    if isinstance(holder, Array):  # xarray's kerchunk engine slices a dask array that reads.
        return _sliced_by(holder.dask, holder.dask.layers.get(holder.name))
    return holder


def _xarray_class(holder: Any) -> str | None:
    kind = type(holder)
    return kind.__name__ if kind.__module__.startswith("xarray.") else None


def _view_in(holder: Any, reading: Reading) -> ArrayView:
    if type(holder) is ViewSlicer:
        return holder.view
    if type(holder) is zarr.Array:
        if not getattr(holder.config, "read_missing_chunks", True):
            raise Unfusable("the source is set to refuse missing chunks")
        try:
            view = ArrayView.of(find_node(holder, pin=False).stored())
        except SourceError as error:
            raise Unfusable(str(error)) from None
        if not view.segments or view.dtype.kind not in "biufc":
            raise Unfusable("the source is empty or not numeric")
        return view
    if is_foreign(holder):
        return ArrayView.of(foreign_array(holder, reading))
    kind = _xarray_class(holder)
    if kind == "ZarrArrayWrapper":
        return _view_in(holder.get_array(), reading)
    if kind == "DaskIndexingAdapter" and _unwrapped(holder) is not None:
        graph = holder.array.dask
        layer = plain_layer(graph, holder.array.name)
        return read_by(graph, layer, blockwise_call(layer))[0]
    if kind in _TRANSPARENT:
        return _view_in(holder.array, reading)
    if kind == "LazilyIndexedArray" and _xarray_class(holder.key) == "BasicIndexer":
        index, sizes = index_for(holder.key.tuple, holder.array.shape), iter(reading.block_shape)
        reach = (1 if isinstance(at, int) else next(sizes) * abs(at.step) for at in index)
        inner = _view_in(holder.array, reading._replace(block_shape=tuple(reach)))
        if (cropped := inner.indexed(index)).segments:
            return cropped
    if kind == "BooleanTypeArray":
        return _decoded(_view_in(holder.array, reading), np.asarray, {"dtype": bool})
    if kind == "_ElementwiseFunctionArray":
        function, arguments, keywords = unwrapped(holder.func)
        coding = sys.modules["xarray.coding.variables"]
        decoders = np.asarray, *(getattr(coding, name, None) for name in _DECODERS)
        if not arguments and function in decoders:
            return _decoded(_view_in(holder.array, reading), function, keywords)
    package = type(holder).__module__.partition(".")[0]
    raise Unfusable(f"the source is {package}'s {type(holder).__name__}, not a plain Zarr array")


def unpacked(view: ArrayView, variable: Any) -> ArrayView:
    """The view after the steps that xarray has put, lazily, around a variable's array."""
    steps, holder = [], variable._data
    while kind := _xarray_class(holder):
        if kind == "_ElementwiseFunctionArray":
            steps.append(unwrapped(holder.func))
        holder = holder.array
    for function, _, keywords in reversed(steps):
        view = _decoded(view, function, keywords)
    return view


def _decoded(view: ArrayView, function: Any, keywords: dict[str, Any]) -> ArrayView:
    name = _DECODERS.get(function.__name__, "astype")
    function = with_gaps if function.__name__ == "_apply_mask" else function
    decoded = applied(Operation(function, name, keywords, is_costly=name != "astype"), view)
    return replace(decoded, dtype=native(decoded.dtype))


def with_gaps(data: Any, encoded_fill_values: Any, decoded_fill_value: Any, dtype: Any) -> Any:
    """Do what xarray's ``_apply_mask`` does, in steps that a compiled program has."""
    data = data.astype(dtype or data.dtype)
    gap = np.array(decoded_fill_value, data.dtype)
    is_gap = (data == value for value in encoded_fill_values)
    return np.where(reduce(operator.or_, is_gap), gap, data) if encoded_fill_values else data
