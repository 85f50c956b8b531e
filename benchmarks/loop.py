"""The compiled read loop: on small, costly and absent chunks, and under the GIL."""

from functools import partial

import numpy as np
import zarr

import dask_zarrops as zo
from benchmarks import datasets, experts, gil, peers
from benchmarks.harness import ratio, row, seconds, table
from benchmarks.jobs import JOBS
from benchmarks.volumes import stored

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


def _under_the_gil(bench):
    table("The share of the tasks' time that holds the GIL", "job", "share")
    for job in JOBS[: 1 if bench.small else None]:
        path = datasets.climate(bench) if job.variable else stored(bench, "half")
        with zo.enable():
            lazy = job.build(experts.opened(job, path, "ours"))
            share = gil.share_held(partial(np.asarray, lazy), 100 if bench.small else 10_000)
        row(job.title, f"{share:.1%}")
