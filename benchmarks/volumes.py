"""The benchmarks' data, made once for each folder."""

import itertools
import os

import dask.array as da
import numpy as np
import zarr
from zarr.codecs import BloscCodec, GzipCodec, ZstdCodec

import dask_zarrops as zo
from dask_zarrops.cli.sample import volume

CHUNKS = (64, 128, 128)
LZ4 = BloscCodec(cname="lz4")


def stored(bench, name):
    path = bench.folder / f"{name}.zarr"
    if not (path / "zarr.json").exists():
        array, options = _recipe(bench, name)
        zo.to_zarr(array, path, **{"compressors": LZ4, **options})
    return str(path)


def _recipe(bench, name):
    half = (bench.shape[0] // 2, *bench.shape[1:])
    if name == "lz4":
        return volume(bench.shape), {}
    if name == "noise":
        return da.random.default_rng(0).integers(0, 2**16, half, "u2", chunks=(64, 128, 128)), {}
    if name == "half":
        return volume(half), {}
    if name == "float32":
        return volume(half, "float32", (32, 128, 128)), {}
    if name == "labels":
        return da.empty(half, chunks=(32, 128, 128)).map_blocks(
            _labels, half, meta=np.empty((0, 0, 0), "u4")
        ), {}
    base = da.from_zarr(stored(bench, "lz4"))
    if name == "sparse":
        return base.map_blocks(_one_in_sixteen, meta=base._meta), {}
    if name in ("uint8", "int32", "int64", "float64"):
        return base[: len(base) // 4].astype(name), {}
    return base, {
        "zstd": {"compressors": ZstdCodec()},
        "sharded": {"chunks": (64, 64, 64), "shards": (128, 256, 256)},
        "gzip": {"compressors": GzipCodec(level=1)},
        "small": {"chunks": (32, 32, 32)},
    }[name]


def _one_in_sixteen(block, block_id):
    return (
        block
        if (block_id[0] + 3 * block_id[1] + 5 * block_id[2]) % 16 == 0
        else np.zeros_like(block)
    )


def _labels(block, shape, block_info):
    """10,000 cells with wavy borders and scattered numbers."""
    z, y, x = np.ogrid[tuple(slice(*span) for span in block_info[0]["array-location"])]
    places = (
        z + 3 * np.sin(x / 7 + y / 11),
        y + 5 * np.sin(x / 5 + z / 9),
        x + 5 * np.sin(y / 6 + z / 4),
    )
    cell = [
        (at * count // length).astype(int) % count
        for at, count, length in zip(places, (16, 25, 25), shape)
    ]
    return (
        np.random.default_rng(0)
        .choice(2**31, (16, 25, 25), replace=False)
        .astype("u4")[tuple(cell)]
    )


def tiled(bench, source, shape):
    """A larger array whose chunk files are hard links to the source's, and each file's number of uses."""
    array = zarr.open_array(source, mode="r")
    path = bench.folder / f"tiled-{os.path.basename(source)}-{'x'.join(map(str, shape))}.zarr"
    counts = [length // size for length, size in zip(shape, array.chunks)]
    files = list(np.ndindex(array.cdata_shape))
    if not (path / "zarr.json").exists():
        bench.fresh(path.name)
        for at, file in zip(np.ndindex(*counts), itertools.cycle(files)):
            link = path.joinpath("c", *map(str, at))
            link.parent.mkdir(parents=True, exist_ok=True)
            os.link(os.path.join(source, "c", *map(str, file)), link)
        zarr.create_array(
            path, shape=shape, chunks=array.chunks, dtype=array.dtype, compressors=array.compressors
        )
    repeats, rest = divmod(int(np.prod(counts)), len(files))
    assert not rest
    return str(path), repeats
