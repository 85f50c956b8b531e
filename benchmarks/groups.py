"""Climatologies, zonal means, objects and quantiles for each pixel; and from maps to series."""

import os
from functools import partial

import dask.array as da
import flox
import numpy as np
import xarray as xr
import zarr
from skimage.measure import regionprops_table

import dask_zarrops as zo
from benchmarks import datasets
from benchmarks.axes import computed, paths_in
from benchmarks.harness import in_new_process, ratio, row, seconds, table
from benchmarks.peers import decode_only
from benchmarks.volumes import tiled


def jobs(zones):
    """Each with its title, its data and the arrays that it reads."""
    zone = xr.DataArray(zones, dims=("lat", "lon"), name="zone")
    on_t2m = {
        '`ds.t2m.groupby("time.dayofyear").mean()`': lambda t2m: t2m.groupby(
            "time.dayofyear"
        ).mean(),
        '`ds.t2m.resample(time="MS").mean()`': lambda t2m: t2m.resample(time="MS").mean(),
        "`ds.t2m.groupby(zone).mean()`": lambda t2m: t2m.groupby(zone).mean(),
        '`ds.t2m.chunk(time=-1, lat=30).quantile(0.9, "time")`': lambda t2m: t2m.chunk(
            time=-1, lat=30
        ).quantile(0.9, "time"),
    }
    for title, build in on_t2m.items():
        yield title, "ds", ["t2m"], lambda ds, build=build: build(ds.t2m)
    title = '`s2.red.where(~s2.scl.isin([3, 8, 9])).median("time")`'
    yield (
        title,
        "s2",
        ["red", "scl"],
        lambda s2: s2.red.where(~s2.scl.isin([3, 8, 9])).median("time"),
    )


def run(bench):
    paths = paths_in(bench)
    table(
        "By group, and quantiles for each pixel",
        "job",
        "time",
        "over stock",
        "floor",
        "time over floor",
    )
    zones = datasets.zones(
        *zarr.open_array(f"{paths['ds']}/t2m").shape[1:], 9 if bench.small else 900
    )
    for title, data, arrays, build in jobs(zones):
        contenders = {
            name: partial(computed, build, data, paths[data], name == "ours")
            for name in ("stock", "ours")
        }
        _compare(bench, title, contenders, [f"{paths[data]}/{name}" for name in arrays])
    _by_label(bench, paths["x"])
    _many_quantiles(bench, f"{paths['ds']}/t2m")
    _maps_to_series(bench, f"{paths['ds']}/t2m")


def _compare(bench, title, contenders, read):
    took = bench.race({**contenders, "floor": lambda: [decode_only(path) for path in read]})
    gain, floor = ratio(took["stock"] / took["ours"]), took["floor"]
    row(title, seconds(took["ours"]), gain, seconds(floor), ratio(took["ours"] / floor))


def _by_label(bench, path):
    x = zarr.open_array(path)
    labels = datasets.objects(bench, x.shape, x.chunks)

    def with_flox():
        return flox.groupby_reduce(da.from_zarr(path), da.from_zarr(labels), func="mean")[
            0
        ].compute()

    contenders = {"stock": with_flox, "ours": lambda: zo.groupby(path, labels).mean().compute()}
    _compare(bench, "`zo.groupby(x, labels).mean()`, against flox", contenders, [path, labels])
    names = [
        "label",
        "area",
        "bbox",
        "centroid",
        *(f"intensity_{n}" for n in ("mean", "std", "min", "max")),
    ]
    contenders = {
        "stock": lambda: (*regionprops_table(zarr.open_array(labels)[:], x[:], names).values(),),
        "ours": lambda: (*zo.regionprops(labels, path).compute().values(),),
    }
    _compare(
        bench,
        "`zo.regionprops(labels, x)`, against loading and scikit-image",
        contenders,
        [path, labels],
    )


def _many_quantiles(bench, path):
    table("1,001 quantiles of `t2m`", "axis", "time", "over loading and `np.quantile`")
    q = np.linspace(0, 1, 1001)
    for axis, region in {None: (), 0: np.s_[:, :30], (1, 2): np.s_[:200]}.items():
        took = bench.race(
            {
                "numpy": lambda a=axis, r=region: np.quantile(zarr.open_array(path)[r], q, axis=a),
                "ours": lambda a=axis, r=region: zo.quantile(path, q, axis=a, region=r).compute(),
            }
        )
        row(f"`{axis}`", seconds(took["ours"]), ratio(took["numpy"] / took["ours"]))


def _maps_to_series(bench, path):
    """The longer arrays' chunk files are hard links to the first one's."""
    table(
        "From maps to series",
        "job",
        "size",
        "time",
        "time for the larger over the smaller",
        "peak memory",
    )
    array, target = zarr.open_array(path), bench.fresh("series.zarr")
    length = array.cdata_shape[0] * array.chunks[0]
    sources = [tiled(bench, path, (times * length, *array.shape[1:]))[0] for times in (3, 30)]
    sizes = ", ".join(f"{zarr.open_array(source).nbytes / 1e9:.2f} GB" for source in sources)
    setup = f"import zarr, tempfile; zo.copy, zo.quantile; tempfile.tempdir = {str(bench.folder)!r}"
    for title, code in {
        "`zo.quantile(x, 0.9, axis=0)`": "zo.quantile({0!r}, 0.9, axis=0).compute()",
        "`zo.copy(x, chunks=(-1, 6, 6))`": "zo.copy({0!r}, {1!r}, chunks=(-1, 6, 6))",
    }.items():
        runs = []
        for source in sources:
            os.sync()
            runs.append(in_new_process(setup, code.format(source, target)))
            bench.fresh("series.zarr")
        (short, low, _), (long, high, _) = runs
        row(
            title,
            sizes,
            f"{seconds(short)}, {seconds(long)}",
            ratio(long / short),
            f"{low}, {high} MiB",
        )
