"""The wrapper around ``dask.array.to_zarr`` that steps in where stock would refuse or corrupt."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from math import isnan
from typing import Any

import dask.array as da
import dask.array.core
import numpy as np
import zarr
from dask.array.core import Array, normalize_chunks
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from dask_zarrops.api.writing.to_zarr import to_zarr
from dask_zarrops.config import current_settings
from dask_zarrops.errors import TargetExistsError
from dask_zarrops.frontends.graph.inspecting.origins import origins_of
from dask_zarrops.frontends.graph.tracing.tracer import lineage_of
from dask_zarrops.kernels.blocks import on_device
from dask_zarrops.plan.sinks import ZarrSink
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.backends.paths import locate, locate_target
from dask_zarrops.storage.backends.store import StoreBackend
from dask_zarrops.storage.metadata.derived import node_for
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import node_of, read_node
from dask_zarrops.write.commit.new import holds_zarr

Call = dict[str, Any]
"""The arguments of ``to_zarr``, by name."""

# Array.to_zarr looks the function up in dask.array.core each time.
_HOMES = (da, dask.array.core)
_INTO_AN_ARRAY = "arr", "url", "region", "compute", "return_stored"
"""Stock ignores the other arguments when it is given an array."""
_FOR_FILLING = (
    "arr",
    "url",
    "storage_options",
    "compute",
    "return_stored",
    "config",
    "write_empty_chunks",
    "fill_value",
)
"""The arguments that still matter once stock has created the array."""
_installed: list[Any] = []
"""The wrapper, and what each home held before."""


def install() -> None:
    if not _installed:
        wrapper = _wrapped(dask.array.core.to_zarr)
        _installed[:] = wrapper, *(home.to_zarr for home in _HOMES)
        for home in _HOMES:
            setattr(home, "to_zarr", wrapper)  # noqa: B010


def uninstall() -> None:
    for home, before in zip(_HOMES, _installed[1:]):
        if home.to_zarr is _installed[0]:
            setattr(home, "to_zarr", before)  # noqa: B010
    _installed.clear()


def _wrapped(stock: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock)
    (extras,) = (p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD)

    @wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = dict(signature.bind(*args, **kwargs).arguments)
        call |= call.pop(extras, {})
        array = call["arr"]
        if not _installed or not isinstance(array, Array):
            return stock(*args, **kwargs)
        if any(map(isnan, array.shape)) or call.keys() & {"sizes", "resume"}:
            return to_zarr(**{"decode": False, **call})
        overwrites_badly = _overwrites_badly(call)
        if overwrites_badly or _writes_badly(call):
            return _as_stock(stock, call, may_create=not overwrites_badly)
        return stock(*args, **kwargs)

    return wrapper


def _as_stock(stock: Callable[..., Any], call: Call, may_create: bool) -> Any:
    """Run our writer with stock's casting, chunks and return type.

    With ``may_create``, a lazy call has its target created at once, as under stock.
    """
    array, url, lazy = call["arr"], call["url"], not call.get("compute", True)
    dtype = url.dtype if isinstance(url, zarr.Array) else call.get("dtype")
    with suppress(TypeError):  # One of zarr's own descriptions.
        if dtype is not None and np.dtype(dtype).kind not in "OT":
            call = call | {"arr": array.astype(dtype)}
    if (
        type(array._meta) is np.ndarray
        and array.dtype.kind in "biufc"
        and not lineage_of(array, current_settings())
    ):
        cast = call["arr"]  # Its blocks may not have the dtype that it declares.
        call = call | {"arr": cast.map_blocks(np.asanyarray, cast.dtype, meta=cast._meta)}
    if isinstance(url, zarr.Array):
        call = {name: value for name, value in call.items() if name in _INTO_AN_ARRAY}
    elif call.get("mode") == "r+" and read_node(_target_of(call)) is None:
        call = call | {"mode": "a"}  # Stock's mode is the store's.
    if not isinstance(url, zarr.Array) and call.get("region") is None:
        creates = may_create and (lazy or _is_among_other_files(call))
        if creates and (filling := _created_by(stock, call)):
            call = filling
        elif call.get("chunks") is None and call.get("shards") is None:
            call = call | {"chunks": tuple(max(1, *sizes) for sizes in array.chunks)}
    result = to_zarr(**call, decode=False)
    if isinstance(result, Array) and not isinstance(url, zarr.Array):
        return result.rechunk(array.chunksize) if result.size else result
    return _blocks_of_nothing(array, result) if isinstance(result, Delayed) else result


def _created_by(stock: Callable[..., Any], call: Call) -> Call | None:
    """Have stock create the array and write nothing. Return the call that then fills it."""
    with suppress(TypeError, ValueError), warnings.catch_warnings(action="ignore"):
        stock(**(call | {"compute": False, "return_stored": False}))
        inside = {"mode": "r+", "component": call.get("component") or call.get("name")}
        return {name: call[name] for name in _FOR_FILLING if name in call} | inside
    return None  # Stock would refuse it.


def _blocks_of_nothing(array: Array, done: Delayed) -> Array:
    """What stock returns without computing: an array of the source's blocks, each of them None."""
    name = f"store-{done.key}"
    keys = ((name, *key[1:]) for key in flatten(array.__dask_keys__()))
    tasks = {key: Task(key, _nothing, TaskRef(done.key)) for key in keys}
    graph = HighLevelGraph.from_collections(name, tasks, [done])
    return Array(graph, name, array.chunks, meta=array._meta)


def _nothing(_: object) -> None:
    return None


def _target_of(call: Call) -> Location:
    root = locate_target(call["url"], call.get("storage_options"))
    return root.child(str(call.get("component") or call.get("name") or "").strip("/"))


def _is_among_other_files(call: Call) -> bool:
    """Whether the target is a folder that holds other things, where only stock makes an array."""
    try:
        holds_zarr(_target_of(call), overwrite=True)
    except TargetExistsError:
        return True
    return False


def _overwrites_badly(call: Call) -> bool:
    """Whether stock would delete its own source, or what is not the old array."""
    overwrites = call.get("overwrite") or call.get("mode") == "w"
    if isinstance(call["url"], zarr.Array) or not overwrites:
        return False
    try:
        target = _target_of(call)
        if isinstance(target, StoreBackend) and target.is_pattern:
            return True
        return holds_zarr(target, overwrite=True) and _reads(call["arr"], target)
    except TargetExistsError:
        return True
    except (TypeError, ValueError):  # Stock either knows better, or says what is wrong.
        return False


def _writes_badly(call: Call) -> bool:
    """Whether stock would refuse the call, mishandle its blocks, or race over a chunk."""
    array, url = call["arr"], call["url"]
    if on_device(array._meta) or np.ma.isMaskedArray(array._meta):
        return True
    with suppress(TypeError, ValueError):
        if isinstance(url, zarr.Array):
            return _risks_existing(array, url)
        return _risks_new(array, call)
    return False


def _risks_existing(array: Array, target: zarr.Array[Any]) -> bool:
    sink = ZarrSink.of(layout_of(node_of(target)))
    # Stock rechunks to the target's chunks or, in later versions, to "auto" multiples of them.
    if hasattr(dask.array.core, "_write_dask_to_existing_zarr"):
        blocks = normalize_chunks(
            "auto", target.shape, dtype=target.dtype, previous_chunks=target.shards or target.chunks
        )
    else:
        blocks = normalize_chunks(target.chunks, target.shape)
    return sink.is_split_by(blocks) or _reads(array, locate(target.store_path))


def _risks_new(array: Array, call: Call) -> bool:
    layout = {name: call[name] for name in ("chunks", "shards") if call.get(name) is not None}
    if not layout:
        return False
    if "mode" not in inspect.signature(dask.array.core.to_zarr).parameters:
        return True  # Older Dask takes neither argument.
    if any(
        isinstance(sizes, list | tuple) and any(np.ndim(n) for n in sizes)
        for sizes in layout.values()
    ):
        return False  # A rectilinear grid, which only stock writes.
    regular = normalize_chunks(tuple(max(1, *sizes) for sizes in array.chunks), array.shape)
    defaults = {
        "shape": array.shape,
        "dtype": array.dtype,
        "chunks": tuple(max(1, sizes[0]) for sizes in regular),
    }
    try:
        sink = ZarrSink.of(layout_of(node_for(defaults | layout)))
    except ValueError:  # Such as shards that the blocks do not divide.
        return True
    return sink.is_split_by(regular)


def _reads(array: Array, target: Location) -> bool:
    return bool(origins_of(array.__dask_graph__()).overlap(target))
