"""``copy``."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dask_zarrops.config import Settings, current_settings
from dask_zarrops.errors import NotCarriedWarning, TargetError
from dask_zarrops.kernels.blocks import host_values
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.storage import grid
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import Readable
from dask_zarrops.storage.backends.paths import locate_target
from dask_zarrops.storage.backends.places import Overlap
from dask_zarrops.storage.hierarchy import Hierarchy, hierarchy_at
from dask_zarrops.storage.metadata.consolidation import consolidated
from dask_zarrops.storage.metadata.derived import array_like
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Node, group_node
from dask_zarrops.storage.verbatim import can_move_bytes
from dask_zarrops.write import shapes
from dask_zarrops.write.commit import legacy
from dask_zarrops.write.commit.new import new_destination
from dask_zarrops.write.conversion import Conversion
from dask_zarrops.write.copy.filtering import Masks, filtered_array, masks_for
from dask_zarrops.write.copy.verification import Original, verify_regions
from dask_zarrops.write.graph import WriteGraph
from dask_zarrops.write.origins import Origins
from dask_zarrops.write.plan import Verbatim, WritePlan
from dask_zarrops.write.sizes.pieces import Pieces
from dask_zarrops.write.spec import for_blocks, for_view, with_bounded_regions, writes_empty_chunks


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
    """Copy an array or a whole group, from HDF5 or Zarr, to Zarr. It runs now.

    Chunks, shards, codecs, fill values, attributes and dimension names are kept. What cannot be
    kept is reported in a :class:`NotCarriedWarning`. The target opens only once it is complete.

    Parameters
    ----------
    source : str, path, zarr store, array or group, or h5py file, group or dataset
        A path may continue into a file, as in ``"scan.h5/raw/volume"``.
    target : str, path or zarr store
    where : dict, optional
        For a dimension name, a 1-D boolean mask, NumPy or lazy. Every array that has that
        dimension is filtered.
    overwrite, resume : bool
        As in :func:`to_zarr`.
    verify : bool
        Before finishing, read both sides through zarr and h5py, and compare them.
    storage_options : dict, optional
        Passed to fsspec for whichever of the two are URLs.
    **create_array_kwargs
        Changes, as arguments of ``zarr.create_array``. In a group, ``chunks`` and ``shards`` apply
        to the arrays with that many dimensions.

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
    found = hierarchy_at(source, storage_options)
    changes = {"zarr_format": found.zarr_format, **create_array_kwargs}
    write_empty = writes_empty_chunks(changes)
    if refused := changes.keys() & {"shape", "name", "data", "store"}:
        raise TypeError(f"copy does not take {', '.join(sorted(refused))}")
    root = locate_target(target, storage_options)
    origins = Origins(tuple(array.location for array in found.arrays.values()))
    in_place = _is_in_place(root, found)
    if in_place and found.not_carried:
        raise TargetError(f"replacing {root.label} by its copy would lose {found.not_carried[0]}")
    destination = new_destination(root, "", overwrite, resume, origins)
    if destination.must_stage:
        raise TargetError(
            f"cannot overwrite {root.label}: the source's store may be another way to reach it; "
            "write to another path, or delete the target first"
        )
    if root.is_transactional:
        found.is_consolidated = False
        changes["zarr_format"] = create_array_kwargs.get("zarr_format", 3)
    destination.check_format(changes["zarr_format"])
    by_name = {} if where is None else masks_for(where, found)
    masks = {
        path: tuple(by_name.get(name or "") for name in found.nodes[path].dimension_names or ())
        for path in found.arrays
    }
    nodes = _nodes(found, masks, changes)
    arrays, bits = list(found.arrays.values()), {name: m.bits for name, m in by_name.items()}
    options = settings.batch_bytes, write_empty
    destination = destination.identified(
        (
            [array.location.lasting_name() for array in arrays],
            origins.stamps(root),
            [array.layout for array in arrays],
            {path: node.objects() for path, node in nodes.items()},
            bits,
            options,
        ),
        lambda: legacy.of_copy(arrays, nodes, bits, *options),
    )
    graph, is_legacy = WriteGraph(destination, settings, nodes), destination.resumes_legacy
    for path, array in found.arrays.items():
        region = grid.whole(layout_of(nodes[path]).shape)
        plan = WritePlan(destination.workspace, path, nodes[path], region, (), write_empty)
        plan = _add(
            graph,
            replace(plan, resumed=graph.progress.is_resumed),
            array,
            masks[path],
            settings,
            is_legacy,
        )
        if verify:
            original = Original(found.references[path], array.layout, masks[path])
            graph.add_check(plan, verify_regions, original)
    if found.not_carried:
        warnings.warn(
            "not carried over:\n  " + "\n  ".join(found.not_carried),
            NotCarriedWarning,
            stacklevel=2,
        )
    graph.run(keep_progress=True)


def _is_in_place(target: Readable, found: Hierarchy) -> bool:
    """A target may be the source itself, to be replaced, but not a part or a parent of it."""
    in_place = False
    for path, array in found.arrays.items():
        source = array.location
        if target.place.overlap(source.place) is Overlap.CERTAIN:
            if source.place.path.strip("/") != f"{target.place.path}/{path}".strip("/"):
                raise TargetError(
                    f"{target.label} and the source {source.label} lie one inside the other"
                )
            in_place = True
    return in_place


def _nodes(found: Hierarchy, masks: dict[str, Masks], changes: dict[str, Any]) -> dict[str, Node]:
    nodes = {}
    in_group = not found.nodes[""].is_array
    _check_ranks(found, changes)
    for path, node in found.nodes.items():
        own = {
            name: value for name, value in changes.items() if not (path and name == "attributes")
        }
        if not node.is_array:
            nodes[path] = group_node(
                own["zarr_format"], {**node.attributes, **own.get("attributes", {})}
            )
            continue
        layout = found.arrays[path].layout
        if in_group:
            own = {
                name: v for name, v in own.items() if _rank(name, v) in (None, len(layout.shape))
            }
        for name in {"chunks", "shards"} & own.keys():
            own[name] = _spelled_out(own[name], layout.shape)
        if own.get("chunks", ()) is None:
            del own["chunks"]
        if any(masks[path]):
            own["shape"] = tuple(m.survivors if m else n for m, n in zip(masks[path], layout.shape))
            own.setdefault(
                "chunks",
                tuple(m.chunk_length if m else n for m, n in zip(masks[path], layout.chunk_shape)),
            )
        if "chunks" not in own and _rank("shards", own.get("shards")):
            own["chunks"] = shapes.dividing(layout.chunk_shape, own["shards"])
        nodes[path], lost = array_like(node, own)
        found.not_carried += [f"{path or 'the array'}: {what}" for what in lost]
    if found.is_consolidated:
        nodes[""] = consolidated(nodes)
    return nodes


def _spelled_out(sizes: Any, shape: tuple[int, ...]) -> Any:
    """A single size for every axis, and -1 for a whole one, as a tuple."""
    sizes = (sizes,) * len(shape) if isinstance(sizes, int) else sizes
    if isinstance(sizes, tuple | list) and len(sizes) == len(shape):
        return tuple(max(1, length) if size == -1 else size for size, length in zip(sizes, shape))
    return sizes


def _rank(name: str, value: Any) -> int | None:
    shaped = name in ("chunks", "shards", "dimension_names") and isinstance(value, tuple | list)
    return len(value) if shaped else None


def _check_ranks(found: Hierarchy, changes: dict[str, Any]) -> None:
    ranks = {len(array.layout.shape) for array in found.arrays.values()}
    for name, value in changes.items():
        if _rank(name, value) not in (None, *ranks):
            raise ValueError(
                f"{name}={value} has {len(value)} dimensions, and no array has that many"
            )


def _add(
    graph: WriteGraph,
    plan: WritePlan,
    source: StoredArray,
    masks: Masks,
    settings: Settings,
    is_legacy: bool,
) -> WritePlan:
    """Gives the plan with its regions."""
    layout = plan.layout
    plan.check_size(settings)
    source.check_size(grid.whole(source.layout.shape), settings.max_chunk_bytes)
    if any(masks):
        pieces = Pieces(filtered_array(source, masks))
        extents = pieces.resolved_extents(settings)
        tiling = pieces.tiler()(extents)
        conversion = Conversion(source.layout.dtype, layout.dtype, layout.fill[0])
        plan = for_blocks(plan, tiling)
        plan = plan if is_legacy else with_bounded_regions(plan, tiling, settings)
        graph.add_blocks(plan, pieces, extents, tiling, conversion)
    elif can_move_bytes(source.layout, layout) and not plan.write_empty:
        graph.add_reader(plan := replace(plan, region_shape=layout.object_shape), Verbatim(source))
    else:
        view = ArrayView.of(source)
        graph.add_view(plan := for_view(plan, view, settings), view)
    return plan
