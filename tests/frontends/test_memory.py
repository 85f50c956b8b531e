"""A task stays within ``task-memory``, for chains of steps that each hold arrays of their own."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.callbacks import Callback
from dask.utils import key_split

import dask_zarrops as zo

TASK_BYTES = 8 << 20
SHAPE, CHUNKS = (384, 128, 64), (32, 64, 64)
"""Sixteen chunks fill a task, and the array does not fit one."""


@pytest.fixture(scope="module")
def field(tmp_path_factory):
    values = np.random.default_rng(0).random(SHAPE, "f4")
    values[values < 0.05] = np.nan
    time, path = {"time": pd.date_range("2001", periods=SHAPE[0])}, tmp_path_factory.mktemp("field")
    layout = {"chunks": CHUNKS, "compressors": None}
    dataset = xr.Dataset({"field": (("time", "y", "x"), values)}, time)
    dataset.to_zarr(path, mode="w", encoding={"field": layout})
    return xr.open_zarr(path).field


class LargestTask(Callback):
    """Finds the most that one of our tasks allocates, under the synchronous scheduler."""

    peak_bytes = 0

    def _pretask(self, *_):
        tracemalloc.start()

    def _posttask(self, key, *_):
        if key_split(key).startswith("zarr-"):
            self.peak_bytes = max(self.peak_bytes, tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()


JOBS = {
    "gaps filled": lambda a: a[a.time.dt.day != 7].reindex(time=a.time).ffill("time").mean("time"),
    "rolling mean": lambda a: a.rolling(time=30).mean().max("time"),
    "rolling spread": lambda a: a.rolling(time=30, min_periods=3).std().mean("time"),
    "rolled twice": lambda a: a.rolling(time=5).sum().rolling(time=9).max().mean("time"),
    "differences": lambda a: a.diff("time").std("time"),
    "repeats": lambda a: a[np.arange(len(a)).repeat(3)].std("time"),
    "monthly spread": lambda a: a.groupby("time.month").std(),
    "many periods": lambda a: a.resample(time="2D").mean(),
    "zonal scores": lambda a: ((a - a.mean("x")) / a.std("x")).max("time"),
    "median": lambda a: da.median(a.data, axis=0),
    "overlap": lambda a: a.data.map_overlap(np.negative, 1, "reflect", dtype="f4").sum(axis=0),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("min_compile", [0, "1 GiB"], ids=["compiled", "generic"])
@pytest.mark.parametrize("job", JOBS)
def test_a_task_stays_within_its_memory(plugin, field, job, min_compile):
    limits = {"zarrops.task-memory": TASK_BYTES, "zarrops.min-compile-size": min_compile}
    with dask.config.set(limits, scheduler="sync", num_workers=1):
        lazy = JOBS[job](field)
        assert zo.explain(lazy).results[0].fused
        lazy.compute()  # Loads and compiles what it needs.
        with LargestTask() as largest:
            lazy.compute()
    assert 0 < largest.peak_bytes <= TASK_BYTES
