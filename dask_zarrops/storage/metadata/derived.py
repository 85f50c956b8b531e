"""The metadata for a copy of an array: the original's, but for what the caller changes."""

from typing import Any

import numcodecs
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec

from dask_zarrops.storage.codecs.bounded import COMPRESSORS
from dask_zarrops.storage.codecs.chains import chain_of, named, plain_name
from dask_zarrops.storage.metadata.layout import layout_of
from dask_zarrops.storage.metadata.nodes import Document, Node, array_in_memory, new_array_node

_SHUFFLES: Any = ("noshuffle", "shuffle", "bitshuffle")
_IMPLIED = {"bytes", "vlen-utf8", "vlen-bytes", "transpose"}


def array_like(node: Node, changes: dict[str, Any]) -> tuple[Node, list[str]]:
    """Return the metadata with ``changes``, as for ``zarr.create_array``, and what it could not keep."""
    zarr_format = changes.get("zarr_format", node.zarr_format)
    if zarr_format == node.zarr_format and changes.keys() <= {"zarr_format"}:
        return node, []
    array, layout = array_in_memory(node.document, {}), layout_of(node)
    attributes = {**node.attributes, **(changes.get("attributes") or {})}
    kept: dict[str, Any] = {
        "shape": layout.shape,
        "dtype": layout.declared_dtype if zarr_format == 2 else layout.dtype,
        "chunks": layout.chunk_shape,
        "fill_value": array.fill_value,
        "dimension_names": node.dimension_names,
    }
    if not layout.has_fill and zarr_format == 3:
        del kept["fill_value"]
    if layout.dtype.kind == "O":
        kept["dtype"] = "variable_length_bytes"
    lost: list[str] = []
    if layout.sharding and zarr_format == 3 and changes.get("chunks") != "auto":
        chunks = changes.get("chunks", layout.chunk_shape)
        kept["shards"] = tuple(
            -(-outer // inner) * inner for outer, inner in zip(layout.object_shape, chunks)
        )
    elif layout.sharding and "shards" not in changes:
        lost.append("its shards, which need format 3 and a chunk shape")
    if zarr_format != node.zarr_format:
        attributes.pop("_ARRAY_DIMENSIONS", None)
        if "compressors" not in changes:
            kept |= _translated(node.document, layout.dtype.itemsize, zarr_format, lost)
    else:
        kept |= _same_codecs(array, node.document, keep_filters="dtype" not in changes)
    return node_for({**kept, **changes, "attributes": attributes, "zarr_format": zarr_format}), lost


def node_for(arguments: dict[str, Any]) -> Node:
    """As ``zarr.create_array``, but format 2 takes dimension names too, where xarray keeps them."""
    if arguments.get("zarr_format") == 2 and (names := arguments.get("dimension_names")):
        listed = [name or f"dim_{axis}" for axis, name in enumerate(names)]
        attributes = {**(arguments.get("attributes") or {}), "_ARRAY_DIMENSIONS": listed}
        arguments = {**arguments, "attributes": attributes, "dimension_names": None}
    return new_array_node(**arguments)


def _same_codecs(array: Any, document: Document, keep_filters: bool) -> dict[str, Any]:
    codecs = {"compressors": array.compressors or None}
    if keep_filters:
        codecs["filters"] = array.filters or None
    if document["zarr_format"] == 2:
        separator = document.get("dimension_separator") or "."
        keys = {"name": "v2", "separator": separator}
        return {**codecs, "order": document["order"], "chunk_key_encoding": keys}
    if keep_filters and array.serializer.to_dict()["name"] != "sharding_indexed":
        codecs["serializer"] = array.serializer
    return {**codecs, "chunk_key_encoding": array.metadata.chunk_key_encoding}


def _translated(
    document: Document, itemsize: int, zarr_format: int, lost: list[str]
) -> dict[str, Any]:
    """The other format's name for the same compression."""
    chain = chain_of(document)
    while chain and chain[0][0] == "sharding_indexed":
        chain = [named(codec) for codec in chain[0][1]["codecs"]]
    codecs = {name: config for name, config in chain if name not in _IMPLIED}
    compressor: Any = None
    if zarr_format == 3 and codecs.keys() == {"shuffle", "zlib"}:
        # The specification has no shuffle of its own, but Blosc runs the same two steps.
        codecs = {"blosc": {"cname": "zlib", "clevel": codecs["zlib"]["level"], "shuffle": 1}}
    if config := codecs.pop("blosc", None):
        shuffle, level = config["shuffle"], {"cname": config["cname"], "clevel": config["clevel"]}
        if zarr_format == 2:
            compressor = numcodecs.Blosc(**level, shuffle=_SHUFFLES.index(shuffle))
        else:
            automatic = 2 if itemsize == 1 else 1
            compressor = BloscCodec(
                **level, shuffle=_SHUFFLES[automatic if shuffle < 0 else shuffle]
            )
    elif config := codecs.pop("zstd", None):
        compressor = (numcodecs.Zstd if zarr_format == 2 else ZstdCodec)(**config)
    elif config := codecs.pop("gzip", None) or codecs.pop("zlib", None):
        compressor = (numcodecs.GZip if zarr_format == 2 else GzipCodec)(level=config["level"])
    elif zarr_format == 2 and plain_name(last := chain[-1][0]) in COMPRESSORS and last in codecs:
        compressor = numcodecs.get_codec({**codecs.pop(last), "id": plain_name(last)})
    lost += [f"its {name} codec, which format {zarr_format} does not have" for name in codecs]
    return {"compressors": compressor or ("auto" if codecs else None)}
