"""Against the best that an expert can set up: tuned Dask, dask-array, eager xarray and loops by hand."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib import import_module

import dask
import dask.array as da
import numpy as np
import xarray as xr
import zarr

import dask_zarrops as zo
from benchmarks import by_hand, datasets
from benchmarks.harness import THREADS, ratio, row, seconds, table
from benchmarks.jobs import CLIMATOLOGY, JOBS, MEAN
from benchmarks.tuning import blocks_for, tuned
from benchmarks.volumes import stored

LIBRARIES = "tuned Dask", "dask-array", "eager"


def opened(job, path, contender):
    if job.variable:
        array = zarr.open_array(f"{path}/{job.variable}")
        chunks = {"ours": {}, "eager": None}.get(contender, {"time": blocks_for(array)[0]})
        return xr.open_zarr(path, chunks=chunks)[job.variable]
    if contender == "ours":
        return da.from_zarr(path)
    array = zarr.open_array(path)
    if contender == "eager":
        return array[:]
    module = import_module("dask_array") if contender == "dask-array" else da
    return module.from_array(array, chunks=blocks_for(array))


def _sample(values):
    """Enough to compare, and little to send between processes."""
    return values[::37].copy() if values.nbytes > 32 << 20 else values


def done(number, path, contender):
    job = JOBS[number]
    # flox does not take dask-array's arrays, and in memory xarray is quicker without it.
    options = {"use_flox": contender in ("ours", "tuned Dask")}
    with zo.enable() if contender == "ours" else tuned(), xr.set_options(**options):
        return _sample(np.asarray(job.build(opened(job, path, contender))))


def _start_dask_array():
    dask.config.set(num_workers=THREADS)
    import_module("dask_array.xarray").register()


@contextmanager
def _dask_array():
    """It cannot be turned off again in xarray, so it has a process of its own."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _start_dask_array) as pool:
        yield lambda *arguments: pool.submit(done, *arguments, "dask-array").result()


def _race(bench, title, job, path, elsewhere):
    number, array = JOBS.index(job), f"{path}/{job.variable or ''}"
    contenders = {name: partial(done, number, path, name) for name in ("ours", *LIBRARIES)}
    contenders["dask-array"] = partial(elsewhere, number, path)
    contenders["by hand"] = lambda: _sample(getattr(by_hand, job.by_hand)(array))
    contenders["floor: building"] = lambda: job.build(opened(job, path, "ours"))
    took = bench.race(contenders, turns=15, rounding=1e-3, patience=4)
    row(
        title,
        *(seconds(took[name]) for name in ("ours", *LIBRARIES, "by hand")),
        ratio(min(map(took.get, LIBRARIES)) / took["ours"]),
        ratio((took["ours"] - took["floor: building"]) / took["by hand"]),
    )


def run(bench):
    for name in () if bench.small else ("flox", "numbagg", "bottleneck"):
        import_module(name)
    header = "ours", *LIBRARIES, "by hand", "over the fastest library", "time over that by hand"
    with _dask_array() as elsewhere:
        table("Against the experts", "job", *header)
        for job in JOBS:
            path = datasets.climate(bench) if job.variable else stored(bench, "half")
            _race(bench, job.title, job, path, elsewhere)
        table("Other stores", "job", *header)
        for kind in datasets.VARIANTS:
            for job in (MEAN, CLIMATOLOGY) if kind == "large chunks" else (MEAN,):
                _race(bench, f"{job.title}, {kind}", job, datasets.variant(bench, kind), elsewhere)
