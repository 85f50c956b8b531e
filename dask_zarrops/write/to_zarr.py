"""``to_zarr``."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isnan
from typing import Any

import zarr
from dask.array.core import Array
from dask.delayed import Delayed

from dask_zarrops.config import Settings, current_settings
from dask_zarrops.errors import NotCarriedWarning, TargetError
from dask_zarrops.kernels.blocks import host_values, to_host
from dask_zarrops.kernels.casts import same_bits
from dask_zarrops.metrics import metered
from dask_zarrops.plan.views import ArrayView, index_for
from dask_zarrops.rewrite.results import as_users_array
from dask_zarrops.rewrite.trace.reads import zarr_arrays_in
from dask_zarrops.scan.blocks import view_array
from dask_zarrops.sources import open_source
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.backends.paths import for_writing, locate_target
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Node, read_node
from dask_zarrops.storage.opening import find_node
from dask_zarrops.write.chunking import is_by_name
from dask_zarrops.write.commit import legacy
from dask_zarrops.write.commit.destination import Destination
from dask_zarrops.write.commit.existing import existing_destination
from dask_zarrops.write.commit.new import NewDestination, new_destination
from dask_zarrops.write.commit.record import Phase
from dask_zarrops.write.conversion import Conversion
from dask_zarrops.write.graph import WriteGraph
from dask_zarrops.write.labelled import with_xarray_metadata
from dask_zarrops.write.origins import Origins
from dask_zarrops.write.plan import WritePlan
from dask_zarrops.write.sizes.pieces import pieces_of
from dask_zarrops.write.spec import (
    ArraySpec,
    for_view,
    has_one_grid,
    with_bounded_regions,
    writes_empty_chunks,
)


@dataclass(frozen=True, eq=False)
class _Source:
    array: Array
    origins: Origins
    stored: StoredArray | None = None
    """If it was given as a path or a zarr array."""
    in_memory: bool = False
    view: ArrayView | None = None
    names: Sequence[Any] | None = None

    @property
    def lasting_name(self) -> object:
        """Hashing an array in memory would slow every write, so resuming compares it instead."""
        if self.stored:
            return self.stored.location.lasting_name(), self.stored.layout
        return self.array.dtype.str if self.in_memory else self.array.name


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
) -> Delayed | Array | None:
    """Write an array to Zarr, whatever its chunks, so that it is whole and right or raises.

    Parameters
    ----------
    arr : dask array, or anything that ``dask.array.asarray`` takes
        Its chunk sizes may be unknown. Masked elements are written as the fill value. A new array
        keeps the dimension names and attributes of an ``xarray.DataArray``.
    url : str, path, zarr store or zarr.Array
        A ``zarr.Array`` is written into. Anything else is where a new array goes.
    component : str, optional
        The array's path within ``url``. Missing groups above it are created.
    storage_options : dict, optional
        Passed to fsspec when ``url`` is a URL.
    region : tuple of slices, optional
        The part of an existing array to write. It need not be aligned with the chunks.
    compute : bool
        If false, return a Delayed; the target's data is not touched until that is computed.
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
        ``zarr_format``, ``attributes``, ``dimension_names``, ``config`` and so on. ``chunks`` and
        ``shards`` may be dicts by dimension name.

    Examples
    --------
    >>> import dask.array as da, zarr
    >>> x, store = da.arange(10, chunks=3), zarr.storage.MemoryStore()
    >>> to_zarr(x[x > 5], store)
    >>> zarr.open_array(store)[:]
    array([6, 7, 8, 9])
    """
    settings, arguments = (
        current_settings(),
        {name: host_values(value) for name, value in create_array_kwargs.items()},
    )
    if sizes not in ("compute", "stage"):
        raise ValueError(f'sizes must be "compute" or "stage", not {sizes!r}')
    if mode not in ("a", "w", "w-", "r+"):
        raise ValueError(f'mode must be "a", "w", "w-" or "r+" to write, not {mode!r}')
    if component is not None and "name" in arguments:
        raise ValueError("give either component or name, not both")
    component = str(arguments.pop("name", component) or "")
    overwrite = bool(arguments.pop("overwrite", False)) or mode == "w"
    source = _source(arr, settings)
    for gap in source.origins.gaps:
        warnings.warn(gap, NotCarriedWarning, stacklevel=2)
    destination: Destination
    if isinstance(url, zarr.Array) or region is not None or mode == "r+":
        source, destination, spec = _into_existing(
            source, url, component, storage_options, region, resume, arguments, settings
        )
    else:
        root = locate_target(url, storage_options)
        destination = new_destination(root, component, overwrite, resume, source.origins)
        _complete(arguments, destination)
        destination.check_format(arguments["zarr_format"])
        if not destination.resumes_legacy:
            arguments = with_xarray_metadata(arr, arguments)
        if source.names and any(map(is_by_name, map(arguments.get, ("chunks", "shards")))):
            arguments.setdefault("dimension_names", source.names)
        write_empty, array = writes_empty_chunks(arguments), source.array
        spec = ArraySpec(
            destination.workspace, settings, array.dtype, array.chunks, write_empty, arguments
        )
    lazy_shape = sizes == "stage" and any(map(isnan, source.array.shape))
    if return_stored and not compute and lazy_shape:
        raise ValueError(
            'with sizes="stage" the shape is not known yet, so return_stored needs compute=True'
        )
    destination = replace(destination, is_read_back=return_stored)
    record = destination.workspace.record() if resume and source.in_memory else None
    was_complete = record is not None and record.phase is Phase.COMMITTED
    if was_complete and not compute:
        raise _completed_otherwise(destination.target, "cannot be compared with it lazily")
    graph, plan = _planned(source, destination, spec, lazy_shape, not compute)
    if not compute:
        done = graph.delayed()
        return (
            _stored(destination.target, plan.node, spec, done) if return_stored and plan else done
        )
    graph.run(keep_progress=resume or not (lazy_shape or destination.must_stage))
    if was_complete and plan:
        _check_same_values(source.array, destination.target, plan)
    node = read_node(destination.target) if return_stored else None
    return _stored(destination.target, node, spec) if node else None


def _source(arr: object, settings: Settings) -> _Source:
    source = open_source(arr, settings, to_write=True)
    if source.packing and (changes := source.packing.changes):
        warnings.warn(
            f"{source.packing.label} is packed ({changes}), and to_zarr writes only the stored "
            "values; copy keeps the attributes that say what they mean",
            NotCarriedWarning,
            stacklevel=3,
        )
    if source.stored and (view := source.view):
        view.check_size(settings.max_chunk_bytes)
        array = source.as_array(view.chunk_shape())
        return _Source(
            array, Origins((source.stored.location,)), source.stored, view=view, names=source.names
        )
    assert source.array is not None
    origins = Origins() if source.is_resident else Origins.of(source.array.__dask_graph__())
    return _Source(source.array, origins, None, source.is_resident, source.direct_view)


def _complete(arguments: dict[str, Any], destination: NewDestination) -> None:
    if "compressor" in arguments:  # The spelling of zarr.create, which older Dask calls.
        arguments["compressors"] = arguments.pop("compressor")
    if arguments.get("zarr_format") is None:
        arguments["zarr_format"] = destination.group_format or zarr.config.get(
            "default_zarr_format"
        )


def _into_existing(
    source: _Source,
    url: Any,
    component: str,
    storage_options: dict[str, Any] | None,
    region: Any,
    resume: bool,
    arguments: dict[str, Any],
    settings: Settings,
) -> tuple[_Source, Destination, ArraySpec]:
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
    array, view, target = source.array, source.view, for_writing(found.location)
    stored = replace(found, location=target, absent_is_fill=True).stored()
    layout = stored.layout
    index = index_for(() if region is None else region, layout.shape)
    if any(isinstance(entry, int) for entry in index) and array.ndim < len(index):
        array = array[tuple(None if isinstance(entry, int) else slice(None) for entry in index)]
        lengths = iter(map(range, source.array.shape))
        view = view and view.indexed(
            tuple(None if isinstance(e, int) else next(lengths) for e in index)
        )
    box = tuple(range(entry, entry + 1) if isinstance(entry, int) else entry for entry in index)
    if any(positions.step < 0 for positions in box):
        raise ValueError("region must not have a negative step; reverse the array instead")
    reads_target = bool(source.origins.overlap(target))
    destination = existing_destination(target, stored, box, resume, reads_target)
    spec = ArraySpec(
        destination.workspace,
        settings,
        array.dtype,
        array.chunks,
        write_empty,
        {},
        (found.node, box),
    )
    return replace(source, array=array, view=view), destination, spec


def _planned(
    source: _Source, destination: Destination, spec: ArraySpec, lazy_shape: bool, lazy: bool
) -> tuple[WriteGraph, WritePlan | None]:
    """The graph, and the plan unless that has to wait for the shape."""
    array, settings, target = source.array, spec.settings, destination.target
    layout = layout_of(spec.node(array.shape))
    staged = lazy_shape or destination.must_stage
    if staged and not target.can_delete:
        raise TargetError(
            f"{target.label} cannot have objects deleted, so nothing can be staged in it"
        )
    pieces = pieces_of(array, settings, target.can_delete)
    view = None if staged else _read_by_regions(source.view, destination)
    extents: list[Any] = []
    plan = tiling = None
    if view:
        plan = for_view(spec.plan(array.shape), view, settings)
    elif lazy_shape:
        extents = pieces.declared_extents()
    else:
        extents = pieces.resolved_extents(settings)
        plan = spec.plan_for_blocks(tiling := pieces.tiler()(extents))
        if not (staged or source.in_memory or destination.resumes_legacy):
            plan = with_bounded_regions(plan, tiling, settings)
    shaped = (plan.node.objects(), plan.region_shape) if plan else spec.node(array.shape).objects()
    blocks = repr(extents), repr(pieces.array.chunks), staged, spec.write_empty
    destination = destination.identified(
        (source.lasting_name, source.origins.stamps(target), shaped, blocks),
        lambda: legacy.of_to_zarr(
            source.stored or array.name, [*zarr_arrays_in(array.__dask_graph__())], shaped, blocks
        ),
    )
    destination = destination.for_later() if lazy else destination
    graph = WriteGraph(destination, settings, {"": plan.node} if plan else {}, lazy)
    resumed = graph.progress.is_resumed
    spec = replace(spec, resumed=resumed, compares=resumed and source.in_memory)
    conversion = Conversion(array.dtype, layout.dtype, layout.fill[0])
    if staged or pieces.split:
        graph.add_staged(spec.plan_for_blocks, pieces, extents, conversion)
    elif tiling and plan:
        graph.add_blocks(
            replace(spec.plan(tiling.shape), region_shape=plan.region_shape),
            pieces,
            extents,
            tiling,
            conversion,
        )
    elif view and plan:
        graph.add_view(replace(plan, resumed=resumed), view)
    return graph, plan


def _read_by_regions(view: ArrayView | None, destination: Destination) -> ArrayView | None:
    """The view, if the writer's own tasks should read it. That decides how the write is cut up."""
    if view and destination.resumes_legacy:  # Such a write read only one array at a time.
        return view if all(len(segment.inputs) == 1 for segment in view.segments) else None
    return view if view and has_one_grid(view) else None


def _check_same_values(array: Array, target: Location, plan: WritePlan) -> None:
    """A finished write's record cannot vouch for an array in memory, which has no name."""
    layout = plan.layout
    stored = StoredArray(target, layout, plan.node.marker)
    conversion = Conversion(array.dtype, layout.dtype, layout.fill[0])
    with metered() as meter:
        for cells in plan.regions(range(plan.region_count)):
            block = array[tuple(cell.span for cell in cells)].compute(scheduler="sync")
            written = stored.read(grid.within(plan.selection, cells), meter)
            if not same_bits(written, to_host(conversion(block, None).values)):
                raise _completed_otherwise(target, "has other values")


def _completed_otherwise(target: Location, how: str) -> TargetError:
    return TargetError(
        f"the interrupted write to {target.label} was complete, and this one {how}; "
        "write without resume if that is meant"
    )


def _stored(target: Location, node: Node, spec: ArraySpec, done: Delayed | None = None) -> Array:
    view = ArrayView.of(StoredArray(target, layout_of(node), node.marker))
    if spec.existing:
        view = view.indexed(spec.existing[1])
    return as_users_array(view_array(view, view.chunk_shape(), after=done))
