"""Whole analyses, unchanged: selections, anomalies, chains of reductions and steps along an axis."""

import os
import tempfile
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from statistics import geometric_mean

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from scipy.ndimage import uniform_filter

import dask_zarrops as zo
from benchmarks.axes import opened, paths_in
from benchmarks.harness import in_new_process, load_kernels, peak_mib, ratio, row, seconds, table
from benchmarks.jobs import anomaly
from benchmarks.tuning import blocks_for, tuned
from benchmarks.volumes import tiled
from tests.support.servers import cluster


def area_mean(array):
    return array.weighted(np.cos(np.deg2rad(array.lat))).mean(("lat", "lon"))


def _winter(ds, _):
    return ds.t2m.sel(time=ds.time.dt.season == "DJF").mean("time")


def _box(ds, _):
    wrapped = ds.t2m.assign_coords(lon=(ds.lon + 180) % 360 - 180).sortby("lon")
    return area_mean(wrapped.sel(lat=slice(20, 70), lon=slice(-60, 40)))


def _stations(ds, _):
    places = np.random.default_rng(0).uniform((-85, 0), (85, 360), (200, 2))
    lat, lon = (xr.DataArray(along, dims="station") for along in places.T)
    return ds.t2m.sel(lat=lat, lon=lon, method="nearest")


def _cohort(gt, _):
    random = np.random.default_rng(0)
    mask = random.random(gt.shape[0]) < 0.5
    samples = np.sort(random.choice(gt.shape[1], gt.shape[1] // 4, replace=False))
    return (gt[mask][:, samples] > 0).sum(axis=(1, 2))


def _saved(ds, target):
    anomalies = anomaly(ds.sst, "time.month").chunk(time=10).drop_encoding()
    anomalies.to_dataset(name="sst").to_zarr(target, consolidated=False)
    return f"{target}/sst"


def _eddies(ds, _):
    u, v = (wind - wind.mean("lon") for wind in (ds.u, ds.v))
    return (u * v).mean("lon").groupby("time.month").mean()


def dosage(block):
    return block[..., 0] + block[..., 1]


def smoothed(block):
    return uniform_filter(block, 3)


def _vorticity(ds, _):
    return (ds.v.differentiate("lon") - ds.u.differentiate("lat")).std("time")


def _season(ds, _):
    return ((ds.t2m - 278.15).clip(min=0).cumsum("time") < 5000).sum("time")


JOBS = [
    ('`t2m.sel(time=season == "DJF").mean("time")`', "ds", _winter),
    ("longitudes wrapped by `sortby`, a box, `area_mean`", "ds", _box),
    ('200 stations by `sel(..., method="nearest")`', "ds", _stations),
    ("`(gt[mask][:, samples] > 0).sum(axis=(1, 2))`", "gt", _cohort),
    (
        '`t2m.groupby("time.month").median()`',
        "ds",
        lambda ds, _: ds.t2m.groupby("time.month").median(),
    ),
    (
        '`anomaly(t2m, "time.month").std("time")`',
        "ds",
        lambda ds, _: anomaly(ds.t2m, "time.month").std("time"),
    ),
    (
        '`area_mean(anomaly(sst, "time.dayofyear"))`',
        "ds",
        lambda ds, _: area_mean(anomaly(ds.sst, "time.dayofyear")),
    ),
    ('`anomaly(sst, "time.month").chunk(time=10)`, saved', "ds", _saved),
    ("`(gt < 0).any(axis=2).sum(axis=1)`", "gt", lambda gt, _: (gt < 0).any(axis=2).sum(axis=1)),
    ("`u` and `v` less their zonal means, the product's zonal mean, by month", "ds", _eddies),
    (
        "`gt.map_blocks(dosage, drop_axis=2).sum(axis=0)`",
        "gt",
        lambda gt, _: gt.map_blocks(dosage, drop_axis=2, dtype=gt.dtype).sum(axis=0),
    ),
    (
        '`t2m.rolling(time=30).mean().max("time")`',
        "ds",
        lambda ds, _: ds.t2m.rolling(time=30).mean().max("time"),
    ),
    (
        '`u.rolling(time=5).sum().resample(time="YS").max()`',
        "ds",
        lambda ds, _: ds.u.rolling(time=5).sum().resample(time="YS").max(),
    ),
    ('`(v.differentiate("lon") - u.differentiate("lat")).std("time")`', "ds", _vorticity),
    ('`((t2m - 278.15).clip(min=0).cumsum("time") < 5000).sum("time")`', "ds", _season),
    (
        "`(x[:128].map_overlap(smoothed, 1) > 400).sum()`",
        "x",
        lambda x, _: (x[:128].map_overlap(smoothed, 1, "reflect") > 400).sum(),
    ),
    ("`x.argmax(axis=0)`", "x", lambda x, _: x.argmax(axis=0)),
    ('`t2m.idxmax("time")`', "ds", lambda ds, _: ds.t2m.idxmax("time").astype(np.int64)),
    ('`xr.corr(u, v, "time")`', "ds", lambda ds, _: xr.corr(ds.u, ds.v, "time")),
    (
        '`t2m.isel(lat=slice(30)).polyfit("time", 1)`',
        "ds",
        lambda ds, _: ds.t2m.isel(lat=slice(30)).polyfit("time", 1).polyfit_coefficients,
    ),
    (
        'netCDF files: `t2m.groupby("time.month").mean()`',
        "nc",
        lambda ds, _: ds.t2m.groupby("time.month").mean(),
    ),
    (
        "HDF5: `da.histogram(raw, 255, (0, 65535))`",
        "h5",
        lambda raw, _: da.histogram(raw, 255, (0, 65535))[0],
    ),
    ("virtual Zarr: `t2m.mean(axis=0)`", "virtual", lambda t2m, _: t2m.mean(axis=0)),
]


def _in_larger_blocks(data, path):
    if data == "ds":
        return xr.open_zarr(path, chunks={"time": blocks_for(zarr.open_array(f"{path}/t2m"))[0]})
    if data == "h5":
        dataset = h5py.File(path)["raw"]
        return da.from_array(dataset, blocks_for(dataset))
    if data in ("x", "gt"):
        return da.from_zarr(path, chunks=blocks_for(zarr.open_array(path)))
    return opened(data, path)  # Its blocks have thirty chunks already.


def done(job, data, path, target, contender):
    """Return the job's values, or the path that it saved them to."""
    context = {"stock": nullcontext, "tuned": tuned, "plugin": zo.enable}[contender]
    with context():
        result = job((_in_larger_blocks if contender == "tuned" else opened)(data, path), target)
        return result if isinstance(result, str) else np.asarray(result.compute())


def _values(result):
    return zarr.open_array(result)[:] if isinstance(result, str) else result


def run(bench):
    # Stock is timed with all the help that it can have.
    for name in () if bench.small else ("flox", "numbagg"):
        import_module(name)
    paths, target = paths_in(bench), bench.fresh("out.zarr")
    table("Pipelines", "job", "stock", "plugin", "over stock", "over tuned Dask")
    gains = []
    for title, data, job in JOBS:
        contenders = {
            name: partial(done, job, data, paths[data], target, name)
            for name in ("stock", "plugin", "tuned")
        }
        before = partial(bench.fresh, "out.zarr")
        took = bench.race(contenders, before=before, answer=_values, rounding=1e-3, patience=3)
        gains.append([took[name] / took["plugin"] for name in ("stock", "tuned")])
        times = seconds(took["stock"]), seconds(took["plugin"])
        row(title, *times, *map(ratio, gains[-1]))
    row("geometric mean", "", "", *map(ratio, map(geometric_mean, zip(*gains))))
    if not bench.small:
        _ten_times_longer(bench, f"{paths['ds']}/t2m")


LONG_JOBS = {
    "the spread of monthly anomalies": lambda t2m: anomaly(t2m, "time.month").std("time"),
    "the greatest 30-day mean": lambda t2m: t2m.rolling(time=30).mean().max("time"),
    "days until a sum is reached": lambda t2m: (t2m.cumsum("time") < 1e5).sum("time"),
}


def long_job(title, path):
    """For daily maps of any number."""
    maps = da.from_zarr(path)
    time = {"time": pd.date_range("1990", periods=len(maps))}
    return LONG_JOBS[title](xr.DataArray(maps, time, ("time", "lat", "lon")))


def _ten_times_longer(bench, path):
    """The longer record's chunk files are hard links to the shorter one's."""
    array = zarr.open_array(path)
    length = array.cdata_shape[0] * array.chunks[0]
    records = path, tiled(bench, path, (10 * length, *array.shape[1:]))[0]
    table("Peak memory, and at ten times the length", "job", "two threads", "each of two workers")
    setup = "from benchmarks.pipelines import long_job; zo.enable()"
    for title in LONG_JOBS:
        calls = (f"long_job({title!r}, {record!r}).compute()" for record in records)
        threads, workers = [in_new_process(setup, call)[1] for call in calls], []
        with tempfile.TemporaryDirectory() as folder, cluster(folder) as client, zo.enable():
            client.run(load_kernels)
            for record in records:
                long_job(title, record).compute(scheduler=client)
                workers.append(max(map(peak_mib, client.run(os.getpid).values())))
        row(title, *(f"{short}, {long} MiB" for short, long in (threads, workers)))
