"""The wrapper around ``dask.array.to_zarr`` that steps in where stock would refuse or corrupt."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import accumulate
from math import isnan
from typing import Any

import dask.array as da
import dask.array.core
import numpy as np
import zarr
from dask.array.core import normalize_chunks

from dask_zarrops.errors import TargetExistsError
from dask_zarrops.kernels.blocks import on_device
from dask_zarrops.rewrite.reads import zarr_arrays_in
from dask_zarrops.storage.backends.paths import locate, locate_target
from dask_zarrops.storage.metadata.derived import node_for
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import node_of
from dask_zarrops.write.commit.destination import holds_zarr
from dask_zarrops.write.to_zarr import to_zarr

# Array.to_zarr looks the function up in dask.array.core each time.
_HOMES = (da, dask.array.core)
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
        ours = _installed and isinstance(call["arr"], da.Array) and needs_writer(call)
        return to_zarr(**call) if ours else stock(*args, **kwargs)

    return wrapper


def needs_writer(call: dict[str, Any]) -> bool:
    array, url = call["arr"], call["url"]
    unusual_blocks = on_device(array._meta) or np.ma.isMaskedArray(array._meta)
    if any(map(isnan, array.shape)) or unusual_blocks or call.keys() & {"sizes", "resume"}:
        return True
    try:
        return (
            _risks_existing(array, url) if isinstance(url, zarr.Array) else _risks_new(array, call)
        )
    except TargetExistsError:
        return True
    except (TypeError, ValueError):  # Stock either knows better, or says what is wrong.
        return False


def _risks_existing(array: da.Array, target: zarr.Array[Any]) -> bool:
    objects = layout_of(node_of(target)).object_shape
    # Stock rechunks to the target's chunks or, in later versions, to "auto" multiples of them.
    if hasattr(dask.array.core, "_write_dask_to_existing_zarr"):
        blocks = normalize_chunks(
            "auto", target.shape, dtype=target.dtype, previous_chunks=target.shards or target.chunks
        )
    else:
        blocks = normalize_chunks(target.chunks, target.shape)
    return _splits_objects(blocks, objects) or _reads(array, locate(target.store_path))


def _risks_new(array: da.Array, call: dict[str, Any]) -> bool:
    if call.get("overwrite") or call.get("mode") == "w":
        root = locate_target(call["url"], call.get("storage_options"))
        target = root.child(str(call.get("component") or call.get("name") or "").strip("/"))
        if holds_zarr(target, overwrite=True) and (
            not call.get("compute", True) or _reads(array, target)
        ):
            return True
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
        objects = layout_of(node_for(defaults | layout)).object_shape
    except ValueError:  # Such as shards that the blocks do not divide.
        return True
    return _splits_objects(regular, objects)


def _splits_objects(blocks: Sequence[Sequence[int]], objects: tuple[int, ...]) -> bool:
    return any(
        end % length for sizes, length in zip(blocks, objects) for end in accumulate(sizes[:-1])
    )


def _reads(array: da.Array, target: Any) -> bool:
    return any(map(target.overlaps, zarr_arrays_in(array.__dask_graph__())))
