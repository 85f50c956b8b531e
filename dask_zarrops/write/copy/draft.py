"""The metadata of a copy, before any convention has had its say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.storage.grid import cell_total, grown, whole
from dask_zarrops.storage.hierarchy import Container, Hierarchy
from dask_zarrops.storage.metadata.derived import array_like
from dask_zarrops.storage.metadata.nodes import Node, group_node
from dask_zarrops.write import chunking
from dask_zarrops.write.chunking import Names
from dask_zarrops.write.copy.filtering import Masks

_JOINED_BYTES = 1 << 20
_FEW_CHUNKS = 16
_SHAPED = ("chunks", "shards", "dimension_names")


@dataclass(frozen=True)
class CopyDraft:
    """The metadata of every node of a copy, which the conventions edit before it is written."""

    source: Hierarchy
    masks: Mapping[str, Masks]
    changes: Mapping[str, Any]
    """The caller's arguments of ``zarr.create_array``."""
    nodes: dict[str, Node] = field(default_factory=dict)
    rebuilt: dict[str, HostArray] = field(default_factory=dict)
    """The values of arrays that are worked out anew instead of copied."""

    @property
    def zarr_format(self) -> int:
        return self.changes["zarr_format"]

    def report(self, path: str, what: str) -> None:
        root = "the array" if self.source.nodes[""].is_array else "the group"
        self.source.not_carried.append(f"{path or root}: {what}")


def drafted(
    source: Hierarchy, masks: dict[str, Masks], changes: dict[str, Any], names: Mapping[str, Names]
) -> CopyDraft:
    """Return the source's metadata with the caller's changes. ``names`` are each array's dimensions."""
    draft = CopyDraft(source, masks, changes)
    for argument in changes.keys() & _SHAPED:
        _check_fit(draft, argument, names)
    for path, node in source.nodes.items():
        node_changes = {
            name: v for name, v in changes.items() if not (path and name == "attributes")
        }
        if node.is_array:
            draft.nodes[path], lost = array_like(
                node, _for_array(draft, path, node_changes, names[path])
            )
            for what in lost:
                draft.report(path, what)
        else:
            attributes = {**node.attributes, **node_changes.get("attributes", {})}
            draft.nodes[path] = group_node(draft.zarr_format, attributes)
    return draft


def _for_array(
    draft: CopyDraft, path: str, changes: dict[str, Any], names: Names
) -> dict[str, Any]:
    """Return the arguments of ``create_array`` in which one array's copy differs from it."""
    layout, masks = draft.source.arrays[path].layout, draft.masks[path]
    shape, chunks = layout.shape, layout.chunk_shape
    arguments = {name: value for name, value in changes.items() if _fits(name, value, names)}
    if arguments.get("chunks", ()) is None:
        del arguments["chunks"]
    if any(masks):
        arguments["shape"] = shape = tuple(m.size if m else n for m, n in zip(masks, shape))
        chunks = tuple(m.chunk_length if m else n for m, n in zip(masks, chunks))
    is_from_a_file = draft.source.container is not Container.ZARR
    are_many = cell_total(whole(layout.shape), layout.chunk_shape) > _FEW_CHUNKS
    if is_from_a_file and are_many and layout.chunk_bytes < chunking.TINY_CHUNK_BYTES:
        chunks = grown(chunks, shape, layout.dtype, _JOINED_BYTES)
    is_index = names == (path.rpartition("/")[2],)
    if is_index:  # xarray loads an index whole whenever it opens the group.
        by_name = [
            name for name in ("chunks", "shards") if chunking.is_by_name(arguments.get(name))
        ]
        stays_whole = any(masks) and layout.chunk_shape >= layout.shape
        if by_name or is_from_a_file or stays_whole:
            chunks = grown((1,), shape, layout.dtype, chunking.MAX_CHUNK_BYTES)
        arguments = {name: value for name, value in arguments.items() if name not in by_name}
    if "chunks" in arguments:
        arguments["chunks"] = chunks = chunking.spelled_out(
            arguments["chunks"], names, shape, chunks
        )
    elif any(masks) or chunks != layout.chunk_shape:
        arguments["chunks"] = chunks
    if "shards" in arguments:
        arguments["shards"] = chunking.shards_for(
            arguments["shards"], names, shape, chunks, layout.object_shape
        )
        if "chunks" not in changes and isinstance(arguments["shards"], tuple):
            arguments["chunks"] = chunking.dividing(chunks, arguments["shards"])
    return arguments


def _fits(argument: str, value: Any, names: Names) -> bool:
    """Whether an argument of ``create_array`` applies to an array with these dimensions."""
    if argument not in _SHAPED:
        return True
    if chunking.is_by_name(value):
        return not set(value).isdisjoint(names)
    return len(value) == len(names) if isinstance(value, tuple | list) else True


def _check_fit(draft: CopyDraft, argument: str, names: Mapping[str, Names]) -> None:
    value = draft.changes[argument]
    if chunking.is_by_name(value):
        return chunking.check_names(argument, value, [n for dims in names.values() for n in dims])
    unfit = [path for path, dims in names.items() if not _fits(argument, value, dims)]
    if unfit and len(unfit) == len(names):
        raise ValueError(
            f"{argument}={value} has {len(value)} dimensions, and no array has that many"
        )
    if unfit := [path for path in unfit if names[path]]:
        advice = "" if argument == "dimension_names" else "; sizes by dimension name fit any array"
        draft.source.not_carried.append(
            f"{argument}={value}, to the arrays with another number of dimensions, which keep "
            f"their own: {', '.join(unfit)}{advice}"
        )
