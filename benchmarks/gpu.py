"""Whole jobs on a CUDA device, against stock Dask with CuPy's blocks and against CuPy alone."""

from contextlib import nullcontext
from functools import partial

import dask
import dask.array as da
import numpy as np
import zarr

import dask_zarrops as zo
from benchmarks import gpu_kernels
from benchmarks.harness import ratio, row, seconds, table
from benchmarks.volumes import LZ4, stored
from dask_zarrops.cli.sample import blobs
from dask_zarrops.kernels.blocks import host_values
from dask_zarrops.kernels.cuda.launch import require_cupy


def run(bench):
    cupy = require_cupy()
    gpu_kernels.run(bench)
    run_resident(bench, cupy)
    _stores(bench, cupy)


def run_resident(bench, cupy):
    arrays = _arrays(bench, cupy)
    _unchanged(bench, *map(_in_blocks, arrays[:2]))
    _functions(bench, cupy, *arrays)


def _arrays(bench, cupy):
    """Return a volume as uint16 and as float32, and the labels of its cubes."""
    shape, count = ((4, 16, 16), 2) if bench.small else ((64, 512, 512), 32)
    tile = cupy.asarray(blobs(shape, (0,)))
    floats = cupy.concatenate([tile + np.float32(number / 7) for number in range(count)])
    z, y, x = (cupy.arange(length, dtype=np.uint32) // 16 for length in floats.shape)
    return floats.astype(np.uint16), floats, (z[:, None, None] * 32 + y[:, None]) * 32 + x


def _in_blocks(array):
    blocks = da.from_array(array, (min(64, len(array) // 2), -1, -1), name=False, asarray=False)
    return blocks.persist()


def _computed(build, plugin=False, device="auto"):
    with zo.enable() if plugin else nullcontext(), dask.config.set({"zarrops.device": device}):
        return host_values(dask.compute(build())[0])


def _race(bench, contenders, **options):
    bench.race(contenders, turns=1, **options)  # CuPy compiles each kernel at its first use.
    return bench.race(contenders, patience=1, **options)


def _unchanged(bench, shorts, floats):
    jobs = {
        "histogram of uint16": lambda: da.histogram(shorts, 256, (0, 65536))[0],
        "histogram of float32": lambda: da.histogram(floats, 256, (0, 16384))[0],
        "`mean` of uint16": shorts.mean,
        "`max` of uint16": shorts.max,
        "`sum` of float32": floats.sum,
        "`max` of float32": floats.max,
        "`std`": floats.std,
        "`nanmean`": partial(da.nanmean, floats),
        "`min`, `max`, `mean` and `std` together": lambda: (
            floats.min(),
            floats.max(),
            floats.mean(),
            floats.std(),
        ),
        "`(x > 200).sum()`": lambda: (floats > 200).sum(),
        "`x[x > 200].mean()`": lambda: floats[floats > 200].mean(),
        "`mean(axis=0)`, which is left to stock": partial(floats.mean, axis=0),
    }
    table("Dask's reductions of blocks on the device", "job", "stock", "plugin", "over stock")
    for title, build in jobs.items():
        took = _race(bench, {n: partial(_computed, build, n == "on") for n in ("off", "on")})
        row(title, seconds(took["off"]), seconds(took["on"]), ratio(took["off"] / took["on"]))


def _functions(bench, cupy, whole_shorts, whole_floats, cubes):
    shorts, floats, labels = map(_in_blocks, (whole_shorts, whole_floats, cubes))

    def means_by_label():
        return cupy.bincount(cubes.ravel(), whole_floats.ravel()) / cupy.bincount(cubes.ravel())

    jobs = {
        "`median` of uint16": (partial(zo.median, shorts), partial(cupy.median, whole_shorts)),
        "`median` of float32": (partial(zo.median, floats), partial(cupy.median, whole_floats)),
        "`value_counts` of labels": (
            lambda: zo.value_counts(labels)[1],
            lambda: cupy.unique(cubes, return_counts=True)[1],
        ),
        "`groupby(...).mean()` by labels": (
            lambda: zo.groupby(floats, labels).mean(),
            means_by_label,
        ),
        "`mean(axis=0)`": (partial(zo.mean, floats, 0), partial(whole_floats.mean, 0, np.float64)),
        "`std` of each plane": (partial(zo.std, floats, (1, 2)), partial(whole_floats.std, (1, 2))),
        "`max(axis=0)` of uint16": (partial(zo.max, shorts, 0), partial(whole_shorts.max, 0)),
    }
    table("The functions on blocks on the device", "job", "CuPy in one piece", "ours", "over CuPy")
    for title, (ours, by_hand) in jobs.items():
        took = _race(bench, {"cupy": partial(_computed, by_hand), "ours": partial(_computed, ours)})
        row(title, seconds(took["cupy"]), seconds(took["ours"]), ratio(took["cupy"] / took["ours"]))


def _stores(bench, cupy):
    table("Between a store and the device", "job", "stock", "ours", "over stock")
    x = da.from_zarr(stored(bench, "lz4"))
    sent = x.map_blocks(cupy.asarray)

    def histogram(array, **options):
        return _computed(lambda: da.histogram(array, 256, (0, 65536))[0], **options)

    ours = {
        "a histogram after `map_blocks(cupy.asarray)`": partial(histogram, sent, plugin=True),
        "the same with `device: gpu` instead": partial(histogram, x, plugin=True, device="gpu"),
        "the same on the CPU": partial(histogram, x, plugin=True),
    }
    took = _race(bench, {"stock": partial(histogram, sent), **ours})
    for title in ours:
        row(title, seconds(took["stock"]), seconds(took[title]), ratio(took["stock"] / took[title]))
    for title, name in ("writing the volume", "lz4"), ("with 15 chunks in 16 empty", "sparse"):
        took = _writing(bench, cupy, da.from_zarr(stored(bench, name)))
        row(title, *map(seconds, took.values()), ratio(took["stock"] / took["ours"]))


def _writing(bench, cupy, source):
    resident, path = source.map_blocks(cupy.asarray).persist(), bench.fresh("from-device.zarr")
    copied = resident.map_blocks(cupy.asnumpy, meta=source._meta)
    contenders = {
        "stock": partial(copied.to_zarr, path, compressors=LZ4),
        "ours": partial(zo.to_zarr, resident, path, compressors=LZ4),
    }
    return bench.race(
        contenders,
        expected=source[::7].compute(),
        before=partial(bench.fresh, "from-device.zarr"),
        answer=lambda _: zarr.open_array(path)[::7],
        turns=2,
    )
