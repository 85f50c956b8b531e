"""A job's first run, in a new process with no compiled kernels on disk."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import dask.array as da
import zarr
from dask.utils import format_bytes

import dask_zarrops as zo
from benchmarks import datasets
from benchmarks.harness import in_new_process, ratio, row, seconds, table
from benchmarks.jobs import JOBS
from benchmarks.volumes import LZ4, stored, tiled

OPTIONAL = "cupy", "numbagg", "pandas", "scipy", "sparse", "xarray"
"""Dask imports these if they are there, which would make every process slower than on a plain install."""

SCRIPT = """
import dask.array as da
{setup}
x = da.from_zarr({path!r})
print(x.max(axis=0).compute().sum(), da.histogram(x, 255, (0, 65535))[0].compute(), x[2].compute())
"""


# Jobs, each with the share of its array that it takes. The smallest are just over `min-compile-size`,
# and the last two are the smallest that load the kernels at once.
FIRST_RUNS = [(number, share) for number in range(6) for share in (0.13, 1)] + [(0, 8), (1, 32)]

# Jobs that suit the generic kernels least: each with its array, and its code.
AWKWARD = {
    "spreads by a speckled map of classes": ("t2m", "by_random(array, 12, 1, 2).std()"),
    "sums of `gt` by scattered cohorts": ("gt", "by_random(array, 20, 1).sum()"),
    "means of a series by random labels": ("series", "by_random(array, 100, 0).mean()"),
    "the peak of a series' running total": ("series", "array.cumsum(0).max()"),
    "running counts along the last axis": ("t2m", "(array > 280).cumsum(2).max(0)"),
    "medians of rows of five": ("table", "da.median(array, axis=1)"),
}

# Stock would spend longer compiling numbagg than we do our kernels.
_IMPORTS = """
import sys; sys.modules["numbagg"] = None
import distributed, flox.xarray, xarray as xr
from benchmarks.jobs import JOBS, by_random
"""
_CLUSTER = """
client = distributed.Client(
    n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, silence_logs=50
)
"""
_ENABLING = "zo.enable(); result = time.perf_counter() - started"
_OPENING = """
job = JOBS[{number}]
array = xr.open_zarr({path!r})[job.variable] if job.variable else da.from_zarr({path!r})
array = array[: round({share} * len(array))]
"""


def run(bench):
    _whole_processes(bench)
    if not bench.small:
        _first_runs(bench)


def _first_runs(bench):
    gains = "over stock", "counting our import", "the same on two workers"
    table("First runs", "job", "size", "stock", "plugin", *gains)
    for number, share in FIRST_RUNS:
        job = JOBS[number]
        path = datasets.climate(bench) if job.variable else stored(bench, "half")
        array = zarr.open_array(f"{path}/{job.variable or ''}")
        if share > 1:
            path = tiled(bench, path, (share * array.shape[0], *array.shape[1:]))[0]
        setup = _OPENING.format(number=number, path=path, share=min(share, 1))
        _first_run(job.title, share * array.nbytes, setup, "job.build(array)")
    paths = {
        "t2m": f"{datasets.climate(bench)}/t2m",
        "gt": f"{datasets.genotypes(bench)}/gt",
        "series": datasets.series(bench),
        "table": datasets.table(bench),
    }
    for title, (name, code) in AWKWARD.items():
        setup = f"array = da.from_zarr({paths[name]!r})\n"
        _first_run(title, zarr.open_array(paths[name]).nbytes, setup, code)


def _first_run(title, size_bytes, setup, code):
    def timed(cluster, start):
        with tempfile.TemporaryDirectory() as cache:
            script = _IMPORTS + cluster + setup, f"{start}\n{code}.compute()"
            return in_new_process(*script, is_cold=True, NUMBA_CACHE_DIR=cache)

    stock = timed("", "")[0]
    with_import, _, importing = timed("", _ENABLING)
    plugin = with_import - importing
    on_workers = timed(_CLUSTER, "")[0] / timed(_CLUSTER, _ENABLING)[0]
    gains = stock / plugin, stock / with_import, on_workers
    row(title, format_bytes(round(size_bytes)), seconds(stock), seconds(plugin), *map(ratio, gains))


def _whole_processes(bench):
    path = bench.fresh("few.zarr")
    values = da.from_zarr(stored(bench, "lz4"))[:32, :256, :256]
    zo.to_zarr(values, path, chunks=(8, 64, 64), compressors=LZ4)
    command = "-m", "dask_zarrops", "summarize"
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as hiding:
        for name in OPTIONAL:
            Path(hiding, f"{name}.py").write_text("raise ImportError")

        def python(*arguments, status=0):
            environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "PYTHONPATH": hiding}
            done = subprocess.run(
                [sys.executable, *arguments], env=environment, capture_output=True
            )
            assert done.returncode == status, done.stderr
            return done.stdout

        commands = {
            "import": partial(python, "-c", "import dask.array, zarr"),
            "summarize": partial(python, *command, path),
            "wrong": partial(python, *command, f"{path}-not", status=1),
        }
        setups = {"stock": "", "plugin": "import dask_zarrops; dask_zarrops.enable()"}
        scripts = {
            name: partial(python, "-c", SCRIPT.format(setup=setup, path=path))
            for name, setup in setups.items()
        }
        took = bench.race(commands, answer=lambda _: 0, turns=9) | bench.race(scripts, turns=9)
        assert not any(files for _, _, files in os.walk(cache))
    table(
        "In a new process, on 4 MiB in 64 chunks", "run", "time", "compared with", "time over that"
    )
    imports = "importing dask.array and zarr"
    for title, name, peer, other in [
        ("`zarrops summarize`", "summarize", imports, "import"),
        ("the same with a wrong path", "wrong", imports, "import"),
        ("a script with the plugin on", "plugin", "the same with it off", "stock"),
    ]:
        row(title, seconds(took[name]), peer, ratio(took[name] / took[other]))
