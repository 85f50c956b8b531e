"""Listing the arrays of any source, from its metadata alone."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.errors import SourceNotFoundError
from dask_zarrops.frontends.combining import opened_raw
from dask_zarrops.frontends.files import FileKind, file_at
from dask_zarrops.frontends.opening import Options
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.storage.codecs.chains import Chain, chain_of, named, plain_name
from dask_zarrops.storage.hdf5 import files, netcdf
from dask_zarrops.storage.hierarchy import nodes_under
from dask_zarrops.storage.metadata.cf import GDAL_MARK
from dask_zarrops.storage.metadata.nodes import Node
from dask_zarrops.storage.metadata.ome import ome_in
from dask_zarrops.storage.opening import find_node, listing
from dask_zarrops.storage.tiff import opened_tiff

_OME_KINDS = {"image-label": "labels", "multiscales": "image", "well": "well", "plate": "plate"}


class Entry(NamedTuple):
    """One array."""

    path: str
    """Within the source. Empty if the source is the array."""
    shape: Shape
    dtype: str
    chunks: Shape | None
    """None if it has no regular chunks."""
    codecs: tuple[str, ...] = ()
    conventions: tuple[str, ...] = ()
    shards: Shape | None = None


class Inventory(NamedTuple):
    kind: str
    """Such as "Zarr 3, OME-Zarr plate" or "netCDF-4"."""
    entries: list[Entry]


def inventory_of(source: str, storage_options: Options = None) -> Inventory:
    if (file := file_at(source)) is None:
        return _of_zarr(source, storage_options)
    read = {FileKind.TIFF: _of_tiff, FileKind.NETCDF_3: _of_netcdf_3, FileKind.HDF5: _of_hdf5}
    kind, entries = read[file.kind](file.path)
    if name := file.name.strip("/"):
        paths = [entry.path for entry in entries]
        entries = [entry for entry in entries if f"{entry.path}/".startswith(f"{name}/")]
        if not entries:
            raise SourceNotFoundError(
                f"{file.path} has no array at or under {name!r}; it holds {listing(paths)}"
            )
    return Inventory(kind, entries)


def _of_zarr(source: str, storage_options: Options) -> Inventory:
    root = find_node(source, storage_options)
    nodes, _ = nodes_under(root)
    entries = [
        _zarr_entry(path, node, nodes.get(path.rpartition("/")[0], node))
        for path, node in sorted(nodes.items())
        if node.is_array
    ]
    kind = ", ".join([f"Zarr {root.node.zarr_format}", *_of_group(root.node.attributes)])
    return Inventory(kind, entries)


def _zarr_entry(path: str, node: Node, group: Node) -> Entry:
    document, chain = node.document, chain_of(node.document)
    grid = document.get("chunk_grid", {}).get("configuration", {})
    chunks, shards = document.get("chunks") or grid.get("chunk_shape"), None
    if chain and chain[0][0] == "sharding_indexed":
        sharding = chain[0][1]
        chunks, shards = sharding["chunk_shape"], chunks
        chain = [*map(named, sharding["codecs"]), *chain[1:]]
    conventions = _of_group(group.attributes)
    if GDAL_MARK in node.attributes:
        conventions.append("GDAL")
    if node.dimension_names and not conventions:
        conventions.append("xarray")
    return Entry(
        path,
        tuple(document["shape"]),
        _zarr_dtype(document),
        chunks and tuple(chunks),
        _codec_words(chain),
        (*conventions, *_packing(node.attributes)),
        shards and tuple(shards),
    )


def _zarr_dtype(document: Mapping[str, Any]) -> str:
    if document["zarr_format"] == 3:
        return named(document["data_type"])[0]
    dtype = document["dtype"]
    return str(np.dtype(dtype)) if isinstance(dtype, str) else "structured"


def _codec_words(chain: Chain) -> tuple[str, ...]:
    words = (
        "-".join(filter(None, (plain_name(name), config.get("cname")))) for name, config in chain
    )
    return tuple(word for word in words if word != "bytes")


def _of_group(attributes: Mapping[str, Any]) -> list[str]:
    if "vcf_zarr_version" in attributes:
        return ["VCF-Zarr"]
    ome = ome_in(dict(attributes))
    return [f"OME-Zarr {kind}" for key, kind in _OME_KINDS.items() if key in ome][:1]


def _packing(attributes: Iterable[str]) -> tuple[str, ...]:
    return ("packed",) if {"scale_factor", "add_offset"} & set(attributes) else ()


def _of_hdf5(path: str) -> Inventory:
    with files.open_file(path) as file:
        is_netcdf = netcdf.is_netcdf(file, path)
        conventions = ("netCDF",) if is_netcdf else ()
        entries = [
            Entry(
                name,
                dataset.shape or (),
                str(dataset.dtype),
                dataset.chunks,
                tuple(step.label for step in files.filters_of(dataset)),
                conventions + _packing(dataset.attrs),
            )
            for name, dataset in files.datasets_in(file).items()
        ]
    return Inventory("netCDF-4" if is_netcdf else "HDF5", entries)


def _of_netcdf_3(path: str) -> Inventory:
    entries = []
    with opened_raw(path) as dataset:
        for name, variable in dataset.variables.items():
            conventions = "netCDF", *_packing(variable.attrs)
            entries.append(Entry(name, variable.shape, str(variable.dtype), None, (), conventions))
    return Inventory("netCDF-3", entries)


def _of_tiff(path: str) -> Inventory:
    """List each image by its number. Only the first can be a source."""
    with opened_tiff(path) as file:
        kinds = {"OME-TIFF": file.is_ome, "ImageJ": file.is_imagej, "GeoTIFF": file.is_geotiff}
        conventions = tuple(kind for kind, applies in kinds.items() if applies)
        entries = []
        for number, series in enumerate(file.series):
            page = series.keyframe
            chunks = (1,) * (series.ndim - len(page.chunks)) + tuple(page.chunks)
            codecs = () if page.compression == 1 else (page.compression.name.lower(),)
            entries.append(
                Entry(str(number), series.shape, str(series.dtype), chunks, codecs, conventions)
            )
    return Inventory("TIFF", entries)
