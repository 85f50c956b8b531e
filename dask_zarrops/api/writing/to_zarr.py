"""``to_zarr``."""

import warnings
from dataclasses import replace
from math import isnan
from typing import Any

import zarr
from dask.array.core import Array
from dask.delayed import Delayed

from dask_zarrops.api.writing.existing_target import ExistingTarget
from dask_zarrops.api.writing.source import WriteInput
from dask_zarrops.config import current_settings
from dask_zarrops.errors import NotCarriedWarning, TargetError
from dask_zarrops.execute.blocks import view_array
from dask_zarrops.frontends.graph.results import ArrayDelayed, as_users_array, compute_fused
from dask_zarrops.kernels.blocks import host_values, to_host
from dask_zarrops.kernels.casts import same_bits
from dask_zarrops.metrics import metered
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.writing import can_read_by_region, for_view, within_memory
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Location
from dask_zarrops.storage.backends.paths import locate_target
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Node, read_node
from dask_zarrops.write.commit.destination import Destination
from dask_zarrops.write.commit.new import NewDestination, new_destination
from dask_zarrops.write.commit.record import Phase
from dask_zarrops.write.conversion import Conversion
from dask_zarrops.write.graph import WriteGraph
from dask_zarrops.write.meaning.datasets import GroupRules
from dask_zarrops.write.plan import WritePlan
from dask_zarrops.write.sizes.tiling import GridTiling
from dask_zarrops.write.spec import ArraySpec, writes_empty_chunks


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
    decode: bool | None = None,
    **create_array_kwargs: Any,
) -> Delayed | Array | None:
    """Write an array to Zarr, whatever its chunks, so that it is whole and right or raises.

    Parameters
    ----------
    arr : dask array, or anything that ``dask.array.asarray`` takes
        Its chunk sizes may be unknown. Masked elements are written as ``fill_value``, or else as the
        target's missing value or NaN. A new array keeps the source's dimension names and packing,
        and all the attributes of an ``xarray.DataArray``. None, with ``resume``, finishes an
        interrupted update in place from its staged blocks.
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
    decode : bool, optional
        True takes the source's real values, and packs them if the target exists and is packed. False
        writes the stored values as they are. By default values keep the meaning that the source's
        metadata gives them, and a bare array that may or may not be packed is refused.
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
    settings = current_settings()
    arguments = {name: host_values(value) for name, value in create_array_kwargs.items()}
    if sizes not in ("compute", "stage"):
        raise ValueError(f'sizes must be "compute" or "stage", not {sizes!r}')
    if mode not in ("a", "w", "w-", "r+"):
        raise ValueError(f'mode must be "a", "w", "w-" or "r+" to write, not {mode!r}')
    if component is not None and "name" in arguments:
        raise ValueError("give either component or name, not both")
    component = str(arguments.pop("name", component) or "")
    overwrite = bool(arguments.pop("overwrite", False)) or mode == "w"
    if decode not in (None, True, False):
        raise TypeError(f"decode must be True, False or None, not {decode!r}")
    destination: Destination
    if arr is None:
        if not resume:
            raise TypeError(
                "arr is None, which stands for an interrupted update only with resume=True"
            )
        target = ExistingTarget.at(url, component, storage_options, region, arguments)
        target = target.where_half_applied() if region is None else target
        source, destination = target.staged_update(settings)
        spec = target.spec(source, destination)
    elif isinstance(url, zarr.Array) or region is not None or mode == "r+":
        target = ExistingTarget.at(url, component, storage_options, region, arguments)
        source = target.fitted(WriteInput.of(arr, settings, decode), decode)
        destination = target.destination(resume, source.origins)
        spec = target.spec(source, destination)
    else:
        source, root = WriteInput.of(arr, settings, decode), locate_target(url, storage_options)
        destination = new_destination(root, component, overwrite, resume, source.origins)
        spec = _new_array(source, destination, arguments)
    lazy_shape = sizes == "stage" and any(map(isnan, source.array.shape))
    if return_stored and not compute and lazy_shape:
        raise ValueError(
            'with sizes="stage" the shape is not known yet, so return_stored needs compute=True'
        )
    destination = replace(destination, is_read_back=return_stored)
    record = destination.workspace.record() if resume and source.is_in_memory else None
    was_complete = record is not None and record.phase is Phase.COMMITTED
    if was_complete and not compute:
        raise _completed_otherwise(destination.target, "cannot be compared with it lazily")
    graph, plan = _planned(source, destination, spec, lazy_shape, lazy=not compute)
    if not compute:
        done = ArrayDelayed(*graph.whole())
        if return_stored and plan:
            return _stored(destination.target, plan.node, spec, done)
        return done
    graph.run(compute_fused, keep_progress=resume or not (lazy_shape or destination.must_stage))
    if was_complete and plan:
        _check_same_values(
            source.array, destination.target, plan, spec.conversion(source.array.shape)
        )
    node = read_node(destination.target) if return_stored else None
    return _stored(destination.target, node, spec) if node else None


def _new_array(
    source: WriteInput, destination: NewDestination, arguments: dict[str, Any]
) -> ArraySpec:
    if "compressor" in arguments:  # The spelling of zarr.create, which older Dask calls.
        arguments["compressors"] = arguments.pop("compressor")
    if arguments.get("zarr_format") is None:
        default_format = zarr.config.get("default_zarr_format")
        arguments["zarr_format"] = destination.group_format or default_format
    destination.check_format(arguments["zarr_format"])
    array = source.array
    spec = ArraySpec(
        workspace=destination.workspace,
        settings=source.settings,
        dtype=array.dtype,
        blocks=array.chunks,
        write_empty=writes_empty_chunks(arguments),
        arguments=arguments,
        metadata=source.metadata,
        group_rules=GroupRules.of(destination.group, destination.unresolved),
    )
    if lost := spec.new_node(array.shape)[1]:
        warnings.warn("not carried over:\n  " + "\n  ".join(lost), NotCarriedWarning, stacklevel=3)
    return spec


def _planned(
    source: WriteInput, destination: Destination, spec: ArraySpec, lazy_shape: bool, lazy: bool
) -> tuple[WriteGraph, WritePlan | None]:
    """The graph, and the plan unless that has to wait for the shape."""
    array, settings, target = source.array, spec.settings, destination.target
    conversion, in_memory = spec.conversion(array.shape), source.is_in_memory
    staged = lazy_shape or destination.must_stage
    if staged and not target.can_delete:
        raise TargetError(
            f"{target.label} cannot have objects deleted, so nothing can be staged in it"
        )
    pieces = source.pieces(target.can_delete)
    view, plan = None if staged else source.view, None
    if view:
        plan = spec.plan(array.shape)
        plan = replace(plan, sink=for_view(plan.sink, view, settings))
        if not can_read_by_region(plan.sink, view):
            view, plan = None, None
    extents: list[Any] = []
    tiling = None
    if lazy_shape:
        extents = pieces.declared_extents()
    elif not view:
        extents = pieces.resolved_extents(settings, compute_fused)
        tiling = pieces.tiler()(extents)
        plan = spec.plan_for_blocks(tiling)
        if isinstance(tiling, GridTiling) and not (staged or in_memory):
            plan = replace(plan, sink=within_memory(plan.sink, tiling.chunks, settings))
    shaped = (
        (plan.node.objects(), plan.sink.region_shape) if plan else spec.node(array.shape).objects()
    )
    blocks = repr(extents), repr(pieces.array.chunks), staged, spec.write_empty
    facts = source.lasting_name, source.origins.stamps(target), shaped, blocks
    if not source.is_stand_in:
        outline = source.outline if destination.must_stage else None
        destination = destination.identified(facts, source.origins, outline)
    may_have_changed = destination.source_may_have_changed
    if may_have_changed and (staged or pieces.split):
        # What was staged may be of the source as it was.
        destination = replace(destination, resume=False)
    destination = destination.for_later() if lazy else destination
    graph = WriteGraph(destination, settings, {"": plan.node} if plan else {}, lazy)
    resumed = graph.progress.is_resumed
    spec = replace(spec, resumed=resumed, compares=resumed and (may_have_changed or in_memory))
    plan = plan and replace(plan, resumed=resumed, compares=spec.compares)
    if staged or pieces.split:
        graph.add_staged(spec.plan_for_blocks, pieces, extents, conversion)
    elif tiling and plan:
        graph.add_blocks(plan, pieces, extents, tiling, conversion)
    elif view and plan:
        graph.add_view(plan, view)
    return graph, plan


def _check_same_values(
    array: Array, target: Location, plan: WritePlan, conversion: Conversion
) -> None:
    """Raise unless the target has these values. A record cannot vouch for an array in memory."""
    layout = plan.layout
    stored = StoredArray(target, layout, plan.node.marker)
    with metered() as meter:
        for cells in plan.sink.regions():
            block = array[tuple(cell.span for cell in cells)].compute(scheduler="sync")
            written = stored.read(grid.within(plan.sink.selection, cells), meter)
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
