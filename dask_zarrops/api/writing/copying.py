"""``copy``."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from dask.array.core import Array

from dask_zarrops.api.writing.hierarchies import hierarchy_of, lasting_name, origins_in
from dask_zarrops.config import Settings, current_settings
from dask_zarrops.errors import NotCarriedWarning, TargetError
from dask_zarrops.frontends.graph.results import compute_fused
from dask_zarrops.frontends.opening import open_source
from dask_zarrops.kernels.blocks import HostArray, host_values
from dask_zarrops.metrics import Meter
from dask_zarrops.plan.boxes import slices_of
from dask_zarrops.plan.sinks import ZarrSink
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.writing import can_read_by_region, for_blocks, for_view, within_memory
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Location, Readable
from dask_zarrops.storage.backends.paths import locate_target
from dask_zarrops.storage.backends.places import Overlap
from dask_zarrops.storage.grid import Region
from dask_zarrops.storage.hierarchy import Hierarchy
from dask_zarrops.storage.metadata.consolidation import consolidated
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.ome import Image
from dask_zarrops.storage.reference import Indexable
from dask_zarrops.storage.verbatim import can_move_bytes
from dask_zarrops.write.chunking import Names
from dask_zarrops.write.commit.new import new_destination
from dask_zarrops.write.conversion import Conversion
from dask_zarrops.write.copy.conventions import ome, vcf
from dask_zarrops.write.copy.conventions.missing_values import keep_missing_values
from dask_zarrops.write.copy.draft import CopyDraft, drafted
from dask_zarrops.write.copy.filtering import Masks, filtered_array, filtered_blocks, masks_for
from dask_zarrops.write.copy.verification import Original, verify_blocks, verify_regions
from dask_zarrops.write.graph import WriteGraph
from dask_zarrops.write.meaning.datasets import GroupRules
from dask_zarrops.write.plan import Verbatim, WritePlan
from dask_zarrops.write.sizes.pieces import Pieces
from dask_zarrops.write.sizes.tiling import GridTiling
from dask_zarrops.write.spec import writes_empty_chunks


@dataclass(frozen=True, eq=False)
class _Rebuilt:
    """Values in memory, to be written and to be verified against."""

    values: HostArray

    def read(self, box: Region, meter: Meter) -> HostArray:
        return self.values[slices_of(box)]

    def opened(self) -> AbstractContextManager[Indexable]:
        return nullcontext(self.values)


def copy(
    source: Any,
    target: Any,
    *,
    where: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    verify: bool = False,
    storage_options: dict[str, Any] | None = None,
    **create_array_kwargs: Any,
) -> None:
    """Copy an array, a group, a Dataset or many files to Zarr. It runs now.

    Chunks, shards, codecs, fill values, attributes and dimension names are kept, and so is what
    xarray, OME-Zarr and VCF-Zarr readers make of them. What cannot be
    kept is reported in a :class:`NotCarriedWarning`. The target opens only once it is complete.

    Parameters
    ----------
    source : path, list of paths, xarray.Dataset, or an object of zarr or h5py
        A path leads to Zarr, HDF5, netCDF or TIFF, and may continue into a file, as in
        ``"scan.h5/raw/volume"``. A list of netCDF files, or a pattern such as ``"*.nc"``, is
        combined as by ``xarray.open_mfdataset``.
    target : str, path or zarr store
    where : dict, optional
        For a dimension name, a 1-D boolean mask or a list of indices, NumPy or lazy. Every array
        that has that dimension is filtered.
    overwrite, resume : bool
        As in :func:`to_zarr`.
    verify : bool
        Before finishing, read both sides through zarr and h5py, and compare them.
    storage_options : dict, optional
        Passed to fsspec for whichever of the two are URLs.
    **create_array_kwargs
        Changes, as arguments of ``zarr.create_array``. ``chunks`` and ``shards`` may be dicts by
        dimension name, with -1 for a whole dimension. A tuple applies to the arrays of a group that
        have that many dimensions.

    Examples
    --------
    >>> import numpy as np, zarr
    >>> z = zarr.create_array({}, data=np.arange(4), dimension_names=["row"])
    >>> target = zarr.storage.MemoryStore()
    >>> copy(z, target, where={"row": np.array([True, False, False, True])})
    >>> zarr.open_array(target)[:]
    array([0, 3])
    """
    create_array_kwargs = {name: host_values(value) for name, value in create_array_kwargs.items()}
    settings = current_settings()
    with ExitStack() as open_files:
        hierarchy = hierarchy_of(source, settings, storage_options, open_files)
        root = locate_target(target, storage_options)
        _copy(hierarchy, root, where, create_array_kwargs, settings, overwrite, resume, verify)


def _copy(
    hierarchy: Hierarchy,
    root: Location,
    where: Mapping[str, Any] | None,
    create_array_kwargs: dict[str, Any],
    settings: Settings,
    overwrite: bool,
    resume: bool,
    verify: bool,
) -> None:
    changes = {"zarr_format": hierarchy.zarr_format, **create_array_kwargs}
    write_empty = writes_empty_chunks(changes)
    if refused := changes.keys() & {"shape", "name", "data", "store"}:
        raise TypeError(f"copy does not take {', '.join(sorted(refused))}")
    origins = origins_in(hierarchy)
    in_place = _is_in_place(root, hierarchy)
    if in_place and hierarchy.not_carried:
        raise TargetError(
            f"replacing {root.label} by its copy would lose {hierarchy.not_carried[0]}"
        )
    destination = new_destination(root, "", overwrite, resume, origins)
    if destination.must_stage:
        raise TargetError(
            f"cannot overwrite {root.label}: the source's store may be another way to reach it; "
            "write to another path, or delete the target first"
        )
    if root.is_transactional:
        hierarchy.is_consolidated = False
        changes["zarr_format"] = create_array_kwargs.get("zarr_format", 3)
    elif "zarr_format" not in create_array_kwargs:
        changes["zarr_format"] = destination.group_format or hierarchy.zarr_format
    destination.check_format(changes["zarr_format"])
    levels = ome.levels_in(hierarchy)
    names = {path: _names(hierarchy, path, levels.get(path)) for path in hierarchy.arrays}
    by_name = (
        {} if where is None else masks_for(where, hierarchy, names, ome.coarser_levels(hierarchy))
    )
    masks = {path: tuple(by_name.get(name or "") for name in dims) for path, dims in names.items()}
    masks |= ome.masks_of_levels(hierarchy, masks)
    with _each_warning_once():
        draft = drafted(hierarchy, masks, changes, names)
    if (root_node := draft.nodes[""]).is_array:
        group_rules = GroupRules.of(destination.group, destination.unresolved)
        draft.nodes[""] = group_rules.applied_to(root_node, tuple(root_node.document["shape"]))
    _keep_conventions(draft, levels)
    nodes = draft.nodes
    bits = {name: m.bits if m.order is None else (m.bits, m.order) for name, m in by_name.items()}
    options = settings.batch_bytes, write_empty
    destination = destination.identified(
        (
            [lasting_name(hierarchy, path) for path in hierarchy.arrays],
            origins.stamps(root),
            [array.layout for array in hierarchy.arrays.values()],
            {path: node.objects() for path, node in nodes.items()},
            bits,
            options,
        ),
        origins,
    )
    graph, compares = WriteGraph(destination, settings, nodes), destination.source_may_have_changed
    checks = []
    for path, array in hierarchy.arrays.items():
        if path not in nodes:
            continue
        sink = ZarrSink.of(layout_of(nodes[path]))
        plan = WritePlan(destination.workspace, path, nodes[path], sink, write_empty)
        plan = replace(plan, resumed=graph.progress.is_resumed, compares=compares)
        plan.check_size(settings)
        if path in draft.rebuilt:
            values = _Rebuilt(draft.rebuilt[path])
            graph.add_reader(plan, values)
            original = Original(values, plan.layout, ())
        elif path in hierarchy.lazy:
            blocks = filtered_blocks(hierarchy.lazy[path], masks[path])
            _add_lazy(graph, plan, blocks, settings)
            checks.append(partial(verify_blocks, plan, blocks))
            continue
        else:
            plan = _add_stored(graph, plan, array, masks[path], settings)
            original = Original(hierarchy.references[path], array.layout, masks[path])
        if verify:
            graph.add_check(plan, verify_regions, original)
    if hierarchy.not_carried:
        warnings.warn(
            "not carried over:\n  " + "\n  ".join(hierarchy.not_carried),
            NotCarriedWarning,
            stacklevel=3,
        )
    graph.run(compute_fused, keep_progress=True, checks=checks if verify else ())


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """zarr words a warning anew for each array's dtype, so Python would show it for each."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    for first in {(each.filename, each.lineno): each for each in reversed(caught)}.values():
        warnings.warn(first.message, stacklevel=5)


def _is_in_place(target: Readable, hierarchy: Hierarchy) -> bool:
    """Whether the target is the source itself. Raises if it is a part or a parent of the source."""
    in_place = False
    for path, array in hierarchy.arrays.items():
        source = array.location
        if target.place.overlap(source.place) is Overlap.CERTAIN:
            if source.place.path.strip("/") != f"{target.place.path}/{path}".strip("/"):
                raise TargetError(
                    f"{target.label} and the source {source.label} lie one inside the other"
                )
            in_place = True
    return in_place


def _keep_conventions(draft: CopyDraft, levels: Mapping[str, Image]) -> None:
    keep_missing_values(draft, exempt={*levels, *vcf.arrays_in(draft.source)})
    ome.keep_images(draft)
    vcf.keep_region_indexes(draft)
    if draft.source.is_consolidated:
        draft.nodes[""] = consolidated(draft.nodes)


def _names(hierarchy: Hierarchy, path: str, image: Image | None) -> Names:
    ndim = len(hierarchy.arrays[path].layout.shape)
    of_image = image.axis_names if image and len(image.axis_names) == ndim else None
    return hierarchy.nodes[path].dimension_names or of_image or (None,) * ndim


def _add_stored(
    graph: WriteGraph,
    plan: WritePlan,
    array: StoredArray,
    masks: Masks,
    settings: Settings,
) -> WritePlan:
    """Add the tasks that copy one array, and return the plan with the regions that they write."""
    array.check_size(grid.whole(array.layout.shape), settings.max_chunk_bytes)
    if any(masks):
        return _add_blocks(graph, plan, filtered_array(array, masks), settings)
    if can_move_bytes(array.layout, plan.layout) and not plan.write_empty:
        graph.add_reader(plan, Verbatim(array))
        return plan
    view = ArrayView.of(array)
    plan = replace(plan, sink=for_view(plan.sink, view, settings))
    graph.add_view(plan, view)
    return plan


def _add_lazy(graph: WriteGraph, plan: WritePlan, array: Array, settings: Settings) -> None:
    """Add the tasks that copy a dask array, which read for themselves if it is a view of Zarr."""
    view = open_source(array, settings).view
    if view and not view.computed:
        sink = for_view(plan.sink, view, settings)
        if can_read_by_region(sink, view):
            graph.add_view(replace(plan, sink=sink), view)
            return
    _add_blocks(graph, plan, array, settings)


def _add_blocks(graph: WriteGraph, plan: WritePlan, array: Array, settings: Settings) -> WritePlan:
    tiling, layout = GridTiling(array.chunks), plan.layout
    conversion = Conversion(array.dtype, layout.dtype, layout.fill[0])
    sink = within_memory(for_blocks(plan.sink, tiling.chunks), tiling.chunks, settings)
    plan = replace(plan, sink=sink)
    graph.add_blocks(plan, Pieces(array), list(product(*tiling.chunks)), tiling, conversion)
    return plan
