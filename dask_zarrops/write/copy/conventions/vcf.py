"""VCF-Zarr's ``region_index``, which region queries trust to say which chunks of variants to read.

It has a row for each chunk and contig: the chunk's number, the contig, the first and the last
position, the greatest end, and the number of variants.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from math import gcd

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.storage.hierarchy import Hierarchy
from dask_zarrops.storage.metadata.derived import array_like
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.write.copy.draft import CopyDraft
from dask_zarrops.write.copy.verification import Original

_INDEX = "region_index"
_COLUMNS = ("variant_contig", "variant_position", "variant_length")
_FIELDS = 6
_ROWS_AT_ONCE = 1 << 20
_ONE_LENGTH = (
    "one chunk length along variants, and one chunk to a shard, without which vcztools may fail or "
    "miss variants; give chunks by dimension name, and no shards"
)


def arrays_in(source: Hierarchy) -> set[str]:
    """Return the paths of the arrays in every VCF-Zarr group."""
    groups = set(_prefixes(source))
    return {path for path in source.arrays if _prefix_of(path) in groups}


def keep_region_indexes(draft: CopyDraft) -> None:
    """Rebuild each region index that a filter or new chunks have made wrong, or else drop it."""
    source = draft.source
    for prefix in _prefixes(source):
        old, new = (_chunk_lengths(nodes, prefix) for nodes in (source.nodes, draft.nodes))
        if not new:
            continue
        if _irregularity(draft.nodes, prefix) > _irregularity(source.nodes, prefix):
            draft.report(prefix.rstrip("/"), _ONE_LENGTH)
        if old == new and not any(draft.masks[path][0] for path in new):
            continue
        length = _index_length(new, prefix)
        if (path := prefix + _INDEX) not in source.arrays:
            continue
        if absent := [name for name in _COLUMNS if prefix + name not in new]:
            del draft.nodes[path]
            draft.report(path, f"it no longer fits, and cannot be rebuilt without {absent[0]}")
            continue
        draft.rebuilt[path] = rows = _index(draft, prefix, length)
        layout = {"shape": rows.shape, "chunks": (max(1, len(rows)), _FIELDS), "shards": None}
        draft.nodes[path] = array_like(draft.nodes[path], layout)[0]


def _prefixes(source: Hierarchy) -> list[str]:
    prefixes = []
    for path, node in source.nodes.items():
        prefix = f"{path}/".lstrip("/")
        is_indexed = {prefix + _INDEX, prefix + "variant_position"} <= source.arrays.keys()
        if is_indexed or "vcf_zarr_version" in node.attributes:
            prefixes.append(prefix)
    return prefixes


def _prefix_of(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _is_call(path: str, prefix: str) -> bool:
    return path.startswith(f"{prefix}call_")


def _chunk_lengths(nodes: Mapping[str, Node], prefix: str) -> dict[str, int]:
    """Return the chunk length along the variants, for each array that has them first."""
    return {
        path: layout_of(node).chunk_shape[0]
        for path, node in nodes.items()
        if _prefix_of(path) == prefix and (node.dimension_names or [""])[0] == "variants"
    }


def _irregularity(nodes: Mapping[str, Node], prefix: str) -> int:
    """Rank how unevenly a group is chunked along the variants.

    0 is one length, 1 the multiples that the specification allows, and 2 the rest. vcztools 0.1
    reads only the first, and both it and 0.2 take a shard for a chunk.
    """
    lengths = _chunk_lengths(nodes, prefix)
    length = _index_length(lengths, prefix)
    if any(
        n % length
        or (n > length and _is_call(p, prefix))
        or layout_of(nodes[p]).chunk_shape != layout_of(nodes[p]).object_shape
        for p, n in lengths.items()
    ):
        return 2
    return 1 if len(set(lengths.values())) > 1 else 0


def _index_length(lengths: Mapping[str, int], prefix: str) -> int:
    """Return the chunk length that the index counts in: that of the ``call_`` arrays, if any."""
    return gcd(*([n for path, n in lengths.items() if _is_call(path, prefix)] or lengths.values()))


def _index(draft: CopyDraft, prefix: str, length: int) -> HostArray:
    source, paths = draft.source, [prefix + name for name in _COLUMNS]
    columns = [
        Original(source.references[p], source.arrays[p].layout, draft.masks[p]) for p in paths
    ]
    count, step = draft.nodes[paths[0]].document["shape"][0], -(-_ROWS_AT_ONCE // length) * length
    rows = [np.empty((0, _FIELDS), np.int64)]
    with ExitStack() as stack:
        arrays = [stack.enter_context(column.reference.opened()) for column in columns]
        for first in range(0, count, step):
            box = (range(first, min(first + step, count)),)
            values = (c.values_for(a, box).astype(np.int64) for c, a in zip(columns, arrays))
            rows.append(_rows(np.asarray(box[0]) // length, *values))
    return np.concatenate(rows)


def _rows(chunk: HostArray, contig: HostArray, position: HostArray, span: HostArray) -> HostArray:
    starts = np.flatnonzero(np.r_[True, (np.diff(chunk) != 0) | (np.diff(contig) != 0)])
    return np.column_stack(
        [
            chunk[starts],
            contig[starts],
            np.minimum.reduceat(position, starts),
            np.maximum.reduceat(position, starts),
            np.maximum.reduceat(position + span - 1, starts),
            np.diff(starts, append=len(chunk)),
        ]
    )
