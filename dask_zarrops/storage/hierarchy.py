"""All the arrays and groups under a place, and finding those of a Zarr store."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from dask_zarrops.errors import SourceError
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.backends.location import METADATA_KEYS, is_litter, is_work_file
from dask_zarrops.storage.metadata.cf import packing_of
from dask_zarrops.storage.metadata.consolidation import is_consolidated
from dask_zarrops.storage.metadata.listed import listed_only
from dask_zarrops.storage.metadata.nodes import Node, group_node, members
from dask_zarrops.storage.metadata.packed import Packed
from dask_zarrops.storage.opening import StoredNode
from dask_zarrops.storage.reference import Reference, ZarrReference


class Container(Enum):
    ZARR = auto()
    HDF5 = auto()
    NETCDF = auto()
    """Or an xarray Dataset, which has the same model."""
    TIFF = auto()


@dataclass
class Hierarchy:
    container: Container
    zarr_format: int = 3
    """What to write unless told otherwise."""
    nodes: dict[str, Node] = field(default_factory=dict)
    """By path, parents first. The root's path is empty. An HDF5 file's are in format 2."""
    arrays: dict[str, StoredArray] = field(default_factory=dict)
    references: dict[str, Reference] = field(default_factory=dict)
    """The same arrays, as zarr or h5py reads them."""
    packings: dict[str, Packed] = field(default_factory=dict)
    not_carried: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """Those entries of ``not_carried`` that say that values are missing from an array."""
    is_consolidated: bool = False
    lazy: dict[str, Any] = field(default_factory=dict)
    """The dask arrays that have the values of a Dataset. Its ``arrays`` give only their layouts."""


def nodes_under(root: StoredNode) -> tuple[dict[str, Node], set[str]]:
    """Return the root and all beneath it by path, and the paths that are only in consolidated metadata."""
    nodes = {"": root.node}
    if root.node.is_array:
        return nodes, set()
    nodes |= members(root.location)
    if bare := listed_only(root.location, nodes):
        nodes = dict(sorted((nodes | bare).items()))
    if len(nodes) == 1 and root.node.marker not in root.location.names():
        raise SourceError(f"{root.location.label} cannot be listed; name its arrays one by one")
    return nodes, set(bare)


def zarr_hierarchy(root: StoredNode) -> Hierarchy:
    hierarchy = Hierarchy(Container.ZARR, root.node.zarr_format)
    nodes, bare = nodes_under(root)
    hierarchy.is_consolidated = not root.node.is_array and is_consolidated(root.location, root.node)
    for path, node in nodes.items():
        if node.is_array:
            location = root.location.child(path) if path else root.location
            hierarchy.nodes[path] = node
            hierarchy.arrays[path] = replace(root, location=location, node=node).stored()
            hierarchy.references[path] = ZarrReference(location, node, path not in bare)
            hierarchy.packings[path] = (
                Packed(location.label, packing_of(node)) if path else Packed.at(location, node)
            )
        else:
            inner = (f"{path}/{name}".lstrip("/") for name in root.location.child(path).names())
            others = (name for name in inner if name not in nodes and not _is_bookkeeping(name))
            hierarchy.not_carried += [f"{name}: it is not an array or a group" for name in others]
            hierarchy.nodes[path] = group_node(node.zarr_format, node.attributes)
    return hierarchy


def _is_bookkeeping(key: str) -> bool:
    return key.rpartition("/")[2] in METADATA_KEYS or is_work_file(key) or is_litter(key)
