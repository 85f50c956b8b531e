"""The jobs that experts tune for. Importing them does not load Numba."""

from typing import NamedTuple

import numpy as np
import xarray as xr


def by_random(array, groups, *axes):
    """Return xarray's ``groupby`` of a dask array, by seeded labels along some axes."""
    labelled = xr.DataArray(array)
    labels = np.random.default_rng(0).integers(0, groups, [array.shape[axis] for axis in axes])
    dims = [labelled.dims[axis] for axis in axes]
    return labelled.groupby(xr.DataArray(labels, dims=dims, name="label"))


def anomaly(array, by):
    return array.groupby(by) - array.groupby(by).mean()


class Job(NamedTuple):
    title: str
    variable: str | None
    """Of the climate data. None for the volume."""
    build: object
    by_hand: str
    """The name of the same job in that module."""


def _histogram(x):
    return np.histogram(x, 255, (0, 65535))[0]


MEAN = Job('`sst.mean("time")`', "sst", lambda sst: sst.mean("time"), "mean")
CLIMATOLOGY = Job(
    "monthly climatology", "t2m", lambda t2m: t2m.groupby("time.month").mean(), "climatology"
)
JOBS = [
    Job("histogram of `x`", None, _histogram, "histogram"),
    Job("`x.max(axis=0)`", None, lambda x: x.max(axis=0), "projection"),
    MEAN,
    CLIMATOLOGY,
    Job(
        "rolling mean, then its maximum",
        "t2m",
        lambda t2m: t2m.rolling(time=30).mean().max("time"),
        "hottest_month",
    ),
    Job(
        "monthly anomaly's spread",
        "t2m",
        lambda t2m: anomaly(t2m, "time.month").std("time"),
        "anomaly_spread",
    ),
    Job("loading `t2m`", "t2m", lambda t2m: t2m, "load"),
]
