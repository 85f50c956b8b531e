"""``to_zarr``."""

from dataclasses import replace
from math import isnan
from typing import Any

import dask.array as da
import numpy as np
import zarr
from dask.delayed import Delayed

from dask_zarrops.config import Settings, current_settings
from dask_zarrops.errors import TargetError
from dask_zarrops.kernels.blocks import on_device
from dask_zarrops.rewrite.reads import zarr_arrays_in
from dask_zarrops.scan.blocks import resident_array, view_array
from dask_zarrops.scan.views import ArrayView, index_for
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Location, Readable
from dask_zarrops.storage.backends.paths import is_place, locate_target
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Node, read_node
from dask_zarrops.storage.opening import find_node
from dask_zarrops.write.commit.destination import Destination, existing_destination, new_destination
from dask_zarrops.write.conversion import Conversion
from dask_zarrops.write.graph import WriteGraph
from dask_zarrops.write.sizes.pieces import direct_view, pieces_of
from dask_zarrops.write.spec import ArraySpec, for_blocks, for_view, writes_empty_chunks


def to_zarr(
    arr: Any,
    url: Any,
    component: str | None = None,
    storage_options: dict[str, Any] | None = None,
    region: Any = None,
    compute: bool = True,
    return_stored: bool = False,
    mode: str = "a",
    *,
    sizes: str = "compute",
    resume: bool = False,
    **create_array_kwargs: Any,
) -> Delayed | da.Array | None:
    """Write an array to Zarr, whatever its chunks, so that it is whole and right or raises.

    Parameters
    ----------
    arr : dask array, or anything that ``dask.array.asarray`` takes
        Its chunk sizes may be unknown. Masked elements are written as the fill value.
    url : str, path, zarr store or zarr.Array
        A ``zarr.Array`` is written into. Anything else is where a new array goes.
    component : str, optional
        The array's path within ``url``. Missing groups above it are created.
    storage_options : dict, optional
        Passed to fsspec when ``url`` is a URL.
    region : tuple of slices, optional
        The part of an existing array to write. It need not be aligned with the chunks.
    compute : bool
        If false, return a Delayed; the target is not touched until that is computed.
    return_stored : bool
        Return a dask array that reads what was written.
    mode : {"a", "w-", "w", "r+"}
        "a" and "w-" refuse to replace an array. "w", or ``overwrite=True``, replaces it.
        "r+" writes into the array at ``url``.
    sizes : {"compute", "stage"}
        How to learn unknown chunk sizes. "compute" evaluates the mask, or else the array, during
        this call. "stage" evaluates the graph only once and parks its blocks in the store.
    resume : bool
        Write only what an interrupted call with the same arguments left missing.
    **create_array_kwargs
        As for ``zarr.create_array``: ``chunks``, ``shards``, ``compressors``, ``fill_value``,
        ``zarr_format``, ``attributes``, ``dimension_names``, ``config`` and so on.

    Examples
    --------
    >>> import dask.array as da, zarr
    >>> x, store = da.arange(10, chunks=3), zarr.storage.MemoryStore()
    >>> to_zarr(x[x > 5], store)
    >>> zarr.open_array(store)[:]
    array([6, 7, 8, 9])
    """
    settings, arguments = current_settings(), dict(create_array_kwargs)
    if sizes not in ("compute", "stage"):
        raise ValueError(f'sizes must be "compute" or "stage", not {sizes!r}')
    if mode not in ("a", "w", "w-", "r+"):
        raise ValueError(f'mode must be "a", "w", "w-" or "r+" to write, not {mode!r}')
    if component is not None and "name" in arguments:
        raise ValueError("give either component or name, not both")
    component = str(arguments.pop("name", component) or "")
    overwrite = bool(arguments.pop("overwrite", False)) or mode == "w"
    array = _as_dask(arr, settings)
    sources = list(zarr_arrays_in(array.__dask_graph__()))
    if isinstance(url, zarr.Array) or region is not None or mode == "r+":
        array, destination, spec = _into_existing(
            array, url, component, storage_options, region, resume, arguments, settings
        )
    else:
        root = locate_target(url, storage_options)
        reads_target = any(map(root.child(component.strip("/")).overlaps, sources))
        destination = new_destination(root, component, overwrite, resume, reads_target)
        _complete(arguments, destination.parents)
        write_empty = writes_empty_chunks(arguments)
        spec = ArraySpec(
            destination.workspace, settings, array.dtype, array.chunks, write_empty, arguments
        )
    lazy_shape = sizes == "stage" and any(map(isnan, array.shape))
    if return_stored and not compute and lazy_shape:
        raise ValueError(
            'with sizes="stage" the shape is not known yet, so return_stored needs compute=True'
        )
    graph, nodes, staged = _planned(array, sources, destination, spec, lazy_shape, not compute)
    if not compute:
        done = graph.delayed(nodes)
        return _stored(destination.target, nodes[""], spec, done) if return_stored else done
    graph.run(nodes, keep_progress=resume or not staged)
    return (
        _stored(destination.target, read_node(destination.target), spec) if return_stored else None
    )


def _as_dask(arr: Any, settings: Settings) -> da.Array:
    if isinstance(arr, zarr.Array) or is_place(arr):
        view = ArrayView.of(find_node(arr).stored())
        return view_array(view, view.chunk_shape())
    if isinstance(arr, np.ndarray) or on_device(arr):
        return resident_array(arr, settings.batch_bytes // 8)
    return da.asanyarray(arr)


def _complete(arguments: dict[str, Any], parents: tuple[Location, ...]) -> None:
    if "compressor" in arguments:  # The spelling of zarr.create, which older Dask calls.
        arguments["compressors"] = arguments.pop("compressor")
    if arguments.get("zarr_format") is None:  # A group cannot see members of the other format.
        formats = (node.zarr_format for node in map(read_node, reversed(parents)) if node)
        arguments["zarr_format"] = next(formats, zarr.config.get("default_zarr_format"))


def _into_existing(
    array: da.Array,
    url: Any,
    component: str,
    storage_options: dict[str, Any] | None,
    region: Any,
    resume: bool,
    arguments: dict[str, Any],
    settings: Settings,
) -> tuple[da.Array, Destination, ArraySpec]:
    if isinstance(url, zarr.Array):
        found = find_node(url)
        arguments.setdefault("config", url.config)
    else:
        found = find_node(locate_target(url, storage_options).child(component.strip("/")))
    write_empty = writes_empty_chunks(arguments)
    if arguments or not found.node.is_array:
        cause = (
            f"has its layout already, so {', '.join(arguments)} cannot be given"
            if arguments
            else "is a group"
        )
        raise TargetError(f"{found.location.label} {cause}")
    layout = found.stored().layout
    index = index_for(() if region is None else region, layout.shape)
    if any(isinstance(entry, int) for entry in index) and array.ndim < len(index):
        array = array[tuple(None if isinstance(entry, int) else slice(None) for entry in index)]
    box = tuple(range(entry, entry + 1) if isinstance(entry, int) else entry for entry in index)
    if any(positions.step < 0 for positions in box):
        raise ValueError("region must not have a negative step; reverse the array instead")
    destination = existing_destination(found.location, box, layout.object_shape, resume)
    spec = ArraySpec(
        destination.workspace,
        settings,
        array.dtype,
        array.chunks,
        write_empty,
        {},
        (found.node, box),
    )
    return array, destination, spec


def _planned(
    array: da.Array,
    sources: list[Readable],
    destination: Destination,
    spec: ArraySpec,
    lazy_shape: bool,
    lazy: bool,
) -> tuple[WriteGraph, dict[str, Node], bool]:
    """The graph, the metadata if it is known yet, and whether staging was asked for or forced."""
    settings, target = spec.settings, destination.target
    layout = layout_of(spec.node(array.shape))
    # Writing into an array that is being read: nothing may change until all has been computed.
    staged = lazy_shape or bool(spec.existing and any(map(target.overlaps, sources)))
    if staged and not target.can_delete:
        raise TargetError(
            f"{target.label} cannot have objects deleted, so nothing can be staged in it"
        )
    pieces = pieces_of(array, settings, target.can_delete)
    view = None if staged else direct_view(array)
    extents: list[Any] = (
        [] if view else pieces.declared_extents() if lazy_shape else pieces.resolved_extents()
    )
    tiling = None if view or lazy_shape else pieces.tiler()(extents)
    job = None if lazy_shape else spec.job(tiling.shape if tiling else array.shape)
    if job:
        job = for_blocks(job, tiling) if tiling else for_view(job, view, settings) if view else job
    destination = destination.identified(
        array.name,
        sorted(repr((source.address, source.stamp())) for source in sources),
        spec.node(array.shape).objects() if job is None else (job.node.objects(), job.unit),
        (repr(extents), repr(pieces.array.chunks), staged, spec.write_empty),
    )
    graph = WriteGraph(destination, settings, lazy)
    resumed = graph.progress.is_resumed
    conversion = Conversion(array.dtype, layout.dtype, layout.fill[0])
    if job is None or staged or pieces.split:
        graph.add_staged(replace(spec, resumed=resumed).job_for_blocks, pieces, extents, conversion)
    elif tiling:
        graph.add_blocks(replace(job, resumed=resumed), pieces, extents, tiling, conversion)
    elif view:
        graph.add_reader(replace(job, resumed=resumed), view)
    return graph, {"": job.node} if job else {}, staged


def _stored(target: Location, node: Any, spec: ArraySpec, done: Delayed | None = None) -> da.Array:
    view = ArrayView.of(StoredArray(target, layout_of(node), node.marker))
    if spec.existing:
        view = view.indexed(spec.existing[1])
    return view_array(view, view.chunk_shape(), after=done)
