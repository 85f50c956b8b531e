"""Everyday reductions along axes and over several arrays, from opening the store to the NumPy result."""

import tempfile
from contextlib import nullcontext
from functools import partial
from importlib import import_module

import dask
import dask.array as da
import h5py
import numpy as np
import xarray as xr
import zarr

import dask_zarrops as zo
from benchmarks import datasets
from benchmarks.harness import THREADS, in_new_process, load_kernels, ratio, row, seconds, table
from benchmarks.peers import decode_only
from benchmarks.volumes import LZ4, stored, tiled
from tests.support.servers import cluster


def _weighted(ds):
    return ds.sst.weighted(np.cos(np.deg2rad(ds.lat))).mean(("lat", "lon"))


def _products(ds):
    return xr.Dataset({"uu": ds.u**2, "vv": ds.v**2, "uv": ds.u * ds.v}).mean("time")


def _windy(ds):
    return da.histogram(ds.t2m.data[ds.u.data > 5], 100, (220, 330))[0]


def _ndvi(s2):
    red, nir = s2.red.astype("f4"), s2.nir.astype("f4")
    return ((nir - red) / (nir + red)).max("time")


JOBS = [
    ("`x.max(axis=0)`", "x", [""], lambda x: x.max(axis=0)),
    ('`ds.sst.mean("time")`', "ds", ["sst"], lambda ds: ds.sst.mean("time")),
    ('`ds.t2m.std("time")`', "ds", ["t2m"], lambda ds: ds.t2m.std("time")),
    ('`ds.sst.weighted(cos_lat).mean(("lat", "lon"))`', "ds", ["sst"], _weighted),
    ('a Dataset of `u**2`, `v**2` and `u*v`, `.mean("time")`', "ds", ["u", "v"], _products),
    ("`da.histogram(t2m[u > 5], 100, (220, 330))`", "ds", ["t2m", "u"], _windy),
    ('`((nir - red) / (nir + red)).max("time")`', "s2", ["nir", "red"], _ndvi),
    ("`(gt > 0).sum(axis=(1, 2))`", "gt", [""], lambda gt: (gt > 0).sum(axis=(1, 2))),
    ("`max(axis=0)` of the volume in 64 KiB chunks", "small", [""], lambda x: x.max(axis=0)),
]


def paths_in(bench):
    return {
        "x": stored(bench, "half"),
        "small": stored(bench, "small"),
        "ds": datasets.climate(bench),
        "s2": datasets.satellite(bench),
        "gt": f"{datasets.genotypes(bench)}/gt",
        "nc": datasets.yearly_files(bench),
        "virtual": datasets.virtual(bench),
        "h5": datasets.hdf5_volume(bench, stored(bench, "half")),
    }


def opened(data, path):
    if data == "nc":
        return xr.open_mfdataset(path, chunks={"time": 30})
    if data == "virtual":
        return da.from_zarr(path, chunks=(30, -1, -1))
    if data == "h5":
        dataset = h5py.File(path)["raw"]
        return da.from_array(dataset, dataset.chunks)
    return xr.open_zarr(path) if data in ("ds", "s2") else da.from_zarr(path)


def computed(build, data, path, plugin):
    with zo.enable() if plugin else nullcontext():
        result = build(opened(data, path)).compute()
    return np.asarray(result.to_dataarray() if isinstance(result, xr.Dataset) else result)


def run(bench):
    # Stock is timed with all the help that it can have.
    for name in () if bench.small else ("flox", "numbagg"):
        import_module(name)
    paths = paths_in(bench)
    table(
        "Along axes and over several arrays",
        "job",
        "time",
        "over stock",
        "floor",
        "time over floor",
    )
    for title, data, arrays, build in JOBS:
        path = paths[data]
        contenders = {
            name: partial(computed, build, data, path, name == "hook") for name in ("stock", "hook")
        }
        contenders["floor"] = lambda path=path, arrays=arrays: [
            decode_only(f"{path}/{a}") for a in arrays
        ]
        took = bench.race(contenders)
        gain, floor = ratio(took["stock"] / took["hook"]), took["floor"]
        row(title, seconds(took["hook"]), gain, seconds(floor), ratio(took["hook"] / floor))
    _every_layout(bench)
    _ten_times_longer(bench, paths)


SHAPES = {
    "cubes": ((128, 256, 512), (64, 128, 128)),
    "planes": ((64, 512, 512), (1, 512, 512)),
    "series": ((1024, 128, 128), (1024, 16, 16)),
    "three channels": ((2048, 2048, 3), (512, 512, 3)),
    "one channel each": ((2048, 2048, 3), (1024, 1024, 1)),
    "one large chunk": ((64, 512, 512), (64, 512, 512)),
}
REDUCTIONS = ["max", "nanmax", "sum", "nanmean", "std", "any"]


def _every_layout(bench):
    table(
        "The least gain of six reductions along each axis",
        "chunks",
        "slowest",
        "over stock",
        "median gain",
    )
    volume = zarr.open_array(stored(bench, "half"))[:64].ravel()
    for title, (shape, chunks) in SHAPES.items():
        if bench.small:
            shape, chunks = (tuple(max(min(n, 3), n // 32) for n in own) for own in (shape, chunks))
        gains = {}
        for dtype in ("uint8", "int32", "float32")[: 1 if bench.small else None]:
            values = volume[: np.prod(shape)].reshape(shape).astype(dtype)
            zo.to_zarr(values, path := bench.fresh("layout.zarr"), chunks=chunks, compressors=LZ4)
            for name, axis in ((name, axis) for name in REDUCTIONS for axis in range(3)):
                build = partial(getattr(da, name), axis=axis)
                contenders = {
                    n: partial(computed, build, "x", path, n == "hook") for n in ("stock", "hook")
                }
                took = bench.race(contenders, turns=3)
                gains[f"{dtype} `{name}(axis={axis})`"] = took["stock"] / took["hook"]
        slowest = min(gains, key=gains.get)
        row(title, slowest, ratio(gains[slowest]), ratio(np.median([*gains.values()])))


def _ten_times_longer(bench, paths):
    """The longer array's chunk files are hard links to the shorter one's."""
    table(
        "Ten times the reduced axis",
        "job",
        "peak memory",
        "growth",
        "over what `explain` says",
        "two workers' share of the threaded speed",
    )
    jobs = [
        ("`x.max(axis=0)`", paths["x"], "x.max(axis=0)"),
        ("`x.std(axis=0)`", paths["x"], "x.std(axis=0)"),
        ("`nanmean(sst, axis=0)`", f"{paths['ds']}/sst", "da.nanmean(x, axis=0)"),
    ]
    with tempfile.TemporaryDirectory() as folder, cluster(folder) as client:
        client.run(load_kernels)
        for title, path, code in jobs[: 1 if bench.small else None]:
            array = zarr.open_array(path)
            length = array.cdata_shape[0] * array.chunks[0]
            longer = tiled(bench, path, (10 * length, *array.shape[1:]))[0]
            (_, short), (before, peak) = (_peaks(path, own, code) for own in (path, longer))
            lazy = eval(code, {"x": da.from_zarr(longer), "da": da})
            (report,) = zo.explain(lazy).results
            said = (THREADS * report.scans[0].bytes_per_task + 2 * report.result_bytes) / 2**20
            with zo.enable(), dask.config.set(scheduler="threads"):
                took = bench.race(
                    {n: partial(lazy.compute, scheduler=n) for n in ("threads", client)}
                )
            share = ratio(took["threads"] / took[client])
            row(
                title,
                f"{short}, {peak} MiB",
                f"{peak - before} MiB",
                ratio((peak - before) / said),
                share,
            )


def _peaks(small, path, code):
    """A new process's peak MiB once its kernels are loaded, and after the job."""
    setup = f"""
import warnings; warnings.simplefilter("ignore"); zo.enable()
x = da.from_zarr({small!r})[:2, :64, :64]
with dask.config.set({{"zarrops.min-compile-size": 0}}): ({code}).compute()
x, result = da.from_zarr({path!r}), peak_mib()
"""
    _, peak, before = in_new_process(setup, f"({code}).compute()")
    return before, peak
