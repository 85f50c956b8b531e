"""Taking ``x[mask]`` apart again, so that the writer can size it from the mask alone."""

import copy
from contextlib import suppress
from math import isnan, prod
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.array.slicing import getitem_variadic
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_zarrops.frontends.graph.layers.elementwise import is_masking
from dask_zarrops.frontends.graph.layers.regroup import regrouping
from dask_zarrops.frontends.graph.layers.reshapes import (
    first_input,
    is_in_c_order,
    is_p2p_rechunk,
    renamed_input,
    reshaped_chunks,
)
from dask_zarrops.frontends.graph.tasks import (
    Operand,
    Unfusable,
    blockwise_call,
    declared_by,
    plain_layer,
)
from dask_zarrops.storage.grid import whole
from dask_zarrops.write.sizes.pieces import Masking


def masking_in(array: Array) -> Masking | None:
    """The data and the mask behind an array, if it is exactly one of them indexed by the other."""
    try:
        masking = _selection(array.__dask_graph__(), array.name)
    except Exception:  # The array can always be computed as it is.
        return None
    fits = masking.mask.dtype == bool and masking.data.dtype == array.dtype
    return masking if fits else None


def is_masked_by_block(array: Array) -> bool:
    """Whether a flat array's order comes from masking N-D blocks one by one, which is not C order.

    Dask does that when the sizes are unknown. Steps that keep the unknown length keep that order.
    """
    graph, pending = array.__dask_graph__(), {array.name}
    seen: set[str] = set()
    while pending:
        seen.add(name := pending.pop())
        layer: Any = graph.layers.get(name)
        if type(layer) is Blockwise and any(layer.dims[i] > 1 for i in layer.output_indices[1:]):
            with suppress(Unfusable):
                if is_masking(blockwise_call(layer)):
                    return True
        if any(map(isnan, declared_by(layer).get("shape", ()))) and "-aggregate-" not in name:
            pending |= graph.dependencies[name] - seen
    return False


def _selection(graph: HighLevelGraph, name: str) -> Masking:
    layer = plain_layer(graph, name)
    if type(layer) is MaterializedLayer:
        layer = plain_layer(graph, renamed_input(name, layer) or name)
    call = blockwise_call(layer)
    data, *index = call.arguments
    masks = [axis for axis, entry in enumerate(index) if isinstance(entry, Operand)]
    others = [entry for entry in index if not isinstance(entry, Operand)]
    if not (is_masking(call) or call.function is getitem_variadic) or len(masks) != 1:
        raise Unfusable
    axis, mask = masks[0], index[masks[0]]
    if any(e != slice(None) for e in others) or mask.indices != data.indices[axis : axis + 1]:
        raise Unfusable
    data, mask = _array_at(graph, data.name), _array_at(graph, mask.name)
    counts = tuple(layer.dims[i] for i in layer.output_indices)
    if mask.numblocks != counts[axis : axis + 1] or data.numblocks != counts:
        raise Unfusable
    if any(isnan(size) for a, size in enumerate(data.shape) if a != axis):
        raise Unfusable
    if data.ndim == 1:
        with suppress(Unfusable, LookupError, TypeError):
            shaped = _before_ravel(graph, data), _before_ravel(graph, mask)
            if shaped[0].shape == shaped[1].shape:
                return Masking(*shaped, None)
    return Masking(data, mask, axis)


def _array_at(graph: HighLevelGraph, name: str) -> Array:
    """Return a layer as a dask array. What it declares can be stale, so the writer checks blocks."""
    declared = declared_by(graph.layers[name])
    layer = copy.copy(graph.layers[name])  # Making an Array would write to the shared layer.
    layer.collection_annotations = None
    with_copy = HighLevelGraph({**graph.layers, name: layer}, graph.dependencies)
    meta = np.empty((0,) * len(declared["chunks"]), declared["dtype"])
    return Array(with_copy, name, declared["chunks"], meta=meta)


def _before_ravel(graph: HighLevelGraph, flat: Array) -> Array:
    """The N-D array that a flat one lists in C order, before the rechunk that ravel needs."""
    reshape: Any = plain_layer(graph, flat.name)
    if type(reshape) is not MaterializedLayer:
        raise Unfusable
    array = _array_at(graph, first_input(reshape))
    if (
        not is_in_c_order(array.chunks)
        or reshaped_chunks(flat.name, reshape, array.chunks) != flat.chunks
    ):
        raise Unfusable
    while (
        str(array.name).startswith("rechunk-")
        and (before := _before_rechunk(graph, array)) is not None
    ):
        array = before
    if array.ndim < 2 or not prod(array.shape):
        raise Unfusable
    return array


def _before_rechunk(graph: HighLevelGraph, array: Array) -> Array | None:
    layer: Any = plain_layer(graph, array.name)
    if is_p2p_rechunk(layer):
        return _array_at(graph, layer.name_input)
    try:
        (segment,), _, _ = regrouping(array.name, layer, lambda n: _array_at(graph, n).chunks)
    except (Unfusable, ValueError):
        return None
    before = _array_at(graph, segment.name)
    return before if segment.picks == whole(before.shape) else None
