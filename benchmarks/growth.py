"""From 1 to 10 GiB, on threads and on a cluster. The larger volume is the smaller one ten times."""

import tempfile
from time import perf_counter

import dask
import dask.array as da
import numpy as np
import zarr

import dask_zarrops as zo
from benchmarks.harness import (
    check,
    in_new_process,
    load_kernels,
    peak_mib,
    ratio,
    row,
    seconds,
    table,
)
from benchmarks.volumes import LZ4, stored, tiled
from benchmarks.writing import THRESHOLD
from tests.support.servers import cluster

JOBS = ("histogram", "quantiles", "float32 quantiles", "masked write")


def job(name, path, target, repeats=1):
    """Its answer, scaled so that it does not depend on the number of repeats."""
    if name == "histogram":
        return zo.histogram(path, 255, (0, 65535))[0].compute() // repeats
    if name.endswith("quantiles"):
        return zo.quantile(path, [0.01, 0.5, 0.999], method="inverted_cdf").compute()
    x = da.from_zarr(path)
    zo.to_zarr(x[x > THRESHOLD], target, compressors=LZ4, overwrite=True)
    written = zarr.open_array(target)
    return np.array([written.size // repeats, written[:1000].sum(), written[-1000:].sum()])


def _sources(bench, name):
    base = stored(bench, "float32" if name.startswith("float32") else "lz4")
    depth, *plane = zarr.open_array(base).shape
    return base, tiled(bench, base, (10 * depth, *plane))[0]


def _on_threads(bench, name, path, repeats):
    arguments = name, _sources(bench, name)[0], bench.fresh("warm.zarr")
    warm = f"from benchmarks.growth import job; job{arguments!r}"
    return (
        *in_new_process(
            warm, f"result = job({name!r}, {path!r}, {bench.fresh('out.zarr')!r}, {repeats})"
        ),
        "",
    )


def _on_cluster(bench, client, name, path, repeats):
    with dask.config.set(scheduler=client):
        job(name, _sources(bench, name)[0], bench.fresh("warm.zarr"))
        client.run(_forget_peak)
        target, started = bench.fresh("out.zarr"), perf_counter()
        result = job(name, path, target, repeats)
        took = perf_counter() - started
    spilled = client.run(
        lambda dask_worker: sum(
            v for k, v in dask_worker.digests_total.items() if "disk-write" in k and "bytes" in k
        )
    )
    return took, max(client.run(peak_mib).values()), result, f"{sum(spilled.values()):.0f} B"


def _forget_peak():
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")


def run(bench):
    table(
        "From 1 GiB to 10 GiB",
        "job",
        "where",
        "time",
        "time for 10 GiB over 1",
        "peak memory",
        "spilled",
    )
    large = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in JOBS:
            large[name, "threads"] = _grown(
                bench, name, "threads", lambda *arguments: _on_threads(bench, *arguments)
            )
        with cluster(folder) as client:
            client.run(load_kernels)
            for name in JOBS:
                large[name, "cluster"] = _grown(
                    bench,
                    name,
                    "cluster",
                    lambda *arguments: _on_cluster(bench, client, *arguments),
                )
    table("Two single-threaded workers on 10 GiB", "job", "share of the threaded speed")
    for name in JOBS:
        row(name, ratio(large[name, "threads"] / large[name, "cluster"]))
    bench.fresh("out.zarr")


def _grown(bench, name, where, measure):
    one, ten = (
        measure(name, path, repeats) for path, repeats in zip(_sources(bench, name), (1, 10))
    )
    check(name, ten[2], one[2])
    row(
        name,
        where,
        f"{seconds(one[0])}, {seconds(ten[0])}",
        ratio(ten[0] / one[0]),
        f"{one[1]}, {ten[1]} MiB",
        ten[3],
    )
    return ten[0]
