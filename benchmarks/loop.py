"""The compiled read loop: on small, costly and absent chunks, and under the GIL."""

from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
import zarr

import dask_zarrops as zo
from benchmarks import datasets, experts, gil, peers
from benchmarks.harness import ratio, row, seconds, table
from benchmarks.jobs import JOBS
from benchmarks.volumes import stored, tiled

# The volume and the bins.
WORKLOADS = {
    "Blosc-LZ4, 2 MiB chunks": ("lz4", 255),
    "64 KiB chunks": ("small", 255),
    "gzip": ("gzip", 255),
    "a bin for each value": ("lz4", 65535),
    "noise that fills the range": ("noise", 255),
}


def _histogram(path, bins):
    return zo.histogram(path, bins, (0, 65535))[0].compute()


def run(bench):
    table("Histogram by the compiled loop", "workload", "time", "over the peer", "time over floor")
    for title, (name, bins) in WORKLOADS.items():
        path = stored(bench, name)
        contenders = {
            "ours": partial(_histogram, path, bins),
            "peer": partial(peers.tensorstore_histogram, path, bins, (0, 65535)),
        }
        if name != "gzip":  # The floor has only Blosc and Zstd.
            contenders["floor"] = partial(peers.decode_only, path)
        took = bench.race(contenders, turns=9, patience=2)
        row(
            title,
            seconds(took["ours"]),
            ratio(took["peer"] / took["ours"]),
            ratio(took["ours"] / took["floor"]) if "floor" in took else "",
        )
    path = bench.fresh("absent.zarr")
    zarr.create_array(path, shape=(40 * 32, 50 * 32, 50 * 32), chunks=(32, 32, 32), dtype="u2")
    took = bench.race({"ours": partial(_histogram, path, 255)})
    row("100,000 absent chunks", seconds(took["ours"]), "", "")
    _under_the_gil(bench)


def _ten_times_longer(bench, job, path):
    """The job's input, with chunk files that are hard links to those at this path."""
    array = zarr.open_array(path := f"{path}/{job.variable}" if job.variable else path)
    length = 10 * array.cdata_shape[0] * array.chunks[0]
    values = da.from_zarr(tiled(bench, path, (length, *array.shape[1:]))[0])
    time = {"time": pd.date_range("1990", periods=length)}
    return xr.DataArray(values, time, ("time", "lat", "lon")) if job.variable else values


def _under_the_gil(bench):
    table(
        "The share of the tasks' time that holds the GIL", "job", "share", "at ten times the length"
    )
    for job in JOBS[: 1 if bench.small else None]:
        path = datasets.climate(bench) if job.variable else stored(bench, "half")
        inputs = [experts.opened(job, path, "ours")]
        if job.by_hand != "load":  # That would take 3 GB, and go through Dask's blocks.
            inputs.append(_ten_times_longer(bench, job, path))
        with zo.enable():
            computes = [partial(np.asarray, job.build(array)) for array in inputs]
            shares = [
                gil.share_held(compute, 100 if bench.small else 10_000) for compute in computes
            ]
        row(job.title, *(f"{share:.1%}" for share in shares), *[""] * (2 - len(shares)))
