from contextlib import nullcontext
from functools import partial

import dask
import dask.array as da
import numpy as np
import zarr

import dask_zarrops as zo
from benchmarks.harness import ratio, row, seconds, table, task_count
from benchmarks.volumes import stored

PATTERNS = {
    "histogram": lambda x: [da.histogram(x, 255, (0, 65535))[0]],
    "explicit edges": lambda x: [da.histogram(x, np.geomspace(1, 65535, 100))[0]],
    "min": lambda x: [x.min()],
    "sum": lambda x: [x.sum()],
    "std": lambda x: [x.std()],
    "nanmean": lambda x: [da.nanmean(x)],
    "count_nonzero": lambda x: [da.count_nonzero(x)],
    "steps": lambda x: [(x.clip(110, 200) * 0.5 + 1).max()],
    "unique": lambda x: [da.unique(x[:32])],
    "bincount": lambda x: [da.bincount(x[:32].astype("i4").ravel())],
}


def computed(build, path, plugin):
    with zo.enable() if plugin else nullcontext():
        return dask.compute(*build(da.from_zarr(path)))


def both(bench, build, path):
    return bench.race(
        {name: partial(computed, build, path, name == "hook") for name in ("stock", "hook")}
    )


def run(bench):
    path = stored(bench, "lz4")
    crop = tuple(slice(n // 50, n - n // 50) for n in bench.shape)

    def cropped(x):
        h, _ = da.histogram(x[crop].rechunk((100, 200, 200)), bins=255, range=[0, 65535])
        da.to_zarr(h, target := bench.fresh("histogram.zarr"))
        return [zarr.open_array(target)[:]]

    table(
        "Unchanged code under the hook, uint16",
        "code",
        "time",
        "over stock",
        "share of stock's tasks",
    )
    for title, timed, counted in [
        (
            "crop, rechunk, histogram, `to_zarr`",
            cropped,
            lambda x: PATTERNS["histogram"](x[crop].rechunk((100, 200, 200))),
        ),
        ("`histogram(x[x > 0])`", *[lambda x: PATTERNS["histogram"](x[x > 0])] * 2),
        ("min, max, mean and std", *[lambda x: [x.min(), x.max(), x.mean(), x.std()]] * 2),
    ]:
        took, lazy = both(bench, timed, path), counted(da.from_zarr(path))
        before = task_count(*lazy)
        with zo.enable():
            after = task_count(*lazy)
        row(
            title,
            seconds(took["hook"]),
            ratio(took["stock"] / took["hook"]),
            ratio(after / before),
        )
    _every_dtype(bench)


def _every_dtype(bench):
    table("The least gain of ten patterns, by dtype", "dtype", "slowest pattern", "over stock")
    for dtype in ("uint8", "lz4", "int32", "int64", "float32", "float64"):
        path, gains = stored(bench, dtype), {}
        for title, build in PATTERNS.items():
            took = both(bench, lambda x, build=build: build(x[:64, :512]), path)
            gains[title] = took["stock"] / took["hook"]
        slowest = min(gains, key=gains.get)
        row(dtype.replace("lz4", "uint16"), slowest, ratio(gains[slowest]))
