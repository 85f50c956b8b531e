from time import perf_counter
from timeit import timeit

import dask
import numba
import numpy as np
import zarr

import dask_zarrops as zo
from benchmarks.harness import THREADS, ratio, row, seconds, table
from benchmarks.volumes import stored
from dask_zarrops.metrics import metered

Q = [1, 50, 99.9]


def loaded(path):
    return zarr.open_array(path, mode="r")[:]


def run(bench):
    import fastpercentile

    numba.set_num_threads(min(THREADS, numba.config.NUMBA_NUM_THREADS))
    table("Statistics", "workload", "time", "compared with", "ratio")
    for name, title in [
        ("lz4", "three percentiles, uint16"),
        ("float32", "three percentiles, float32"),
    ]:
        path = stored(bench, name)
        took = bench.race(
            {
                "peer": lambda path=path: fastpercentile.percentile(loaded(path), Q),
                "ours": lambda path=path: zo.percentile(path, Q).compute(),
            }
        )
        row(
            title,
            seconds(took["ours"]),
            "speed over loading and fastpercentile",
            ratio(took["peer"] / took["ours"]),
        )
    path = stored(bench, "lz4")
    took = bench.race(
        {
            "histogram": lambda: zo.histogram(path, 256, (0, 65535))[0].compute(),
            "ours": lambda: zo.summarize(path, range=(0, 65535)).compute().histogram.values(),
        }
    )
    row(
        "`summarize`, uint16",
        seconds(took["ours"]),
        "time over `zo.histogram`",
        ratio(took["ours"] / took["histogram"]),
    )
    labels = stored(bench, "labels")
    took = bench.race(
        {
            "peer": lambda: np.unique(loaded(labels), return_counts=True),
            "ours": lambda: dask.compute(*zo.value_counts(labels)),
        }
    )
    found = len(zo.value_counts(labels)[0].compute())
    row(
        f"`value_counts`, {found:,} uint32 labels",
        seconds(took["ours"]),
        "speed over loading and `np.unique`",
        ratio(took["peer"] / took["ours"]),
    )
    _metering(bench)


def _metering(bench):
    """The cost is too small to see between two runs, so it is counted from its parts."""
    table("Metering", "workload", "share of thread time")
    with metered() as meter:

        def one_timer():
            started = perf_counter()
            meter["calibration"] += perf_counter() - started
            meter["calibration"] += 1

        timer_seconds = timeit(one_timer, number=10**5) / 10**5
    for name, title in [("lz4", "2 MiB chunks"), ("small", "64 KiB chunks")]:
        lazy = zo.histogram(stored(bench, name), 255, (0, 65535))[0]
        with zo.profile() as measured:
            lazy.compute()
        share = 3 * timer_seconds * measured.chunks["decoded"] / (THREADS * measured.wall_seconds)
        row(title, f"{share:.2%}")
