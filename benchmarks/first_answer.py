"""Whole processes on a few MiB, with no compiled kernels on disk."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import dask.array as da

import dask_zarrops as zo
from benchmarks.harness import ratio, row, seconds, table
from benchmarks.volumes import LZ4, stored

OPTIONAL = "cupy", "numbagg", "pandas", "scipy", "sparse", "xarray"
"""Dask imports these if they are there, which would make every process slower than on a plain install."""

SCRIPT = """
import dask.array as da
{setup}
x = da.from_zarr({path!r})
print(x.max(axis=0).compute().sum(), da.histogram(x, 255, (0, 65535))[0].compute(), x[2].compute())
"""


def run(bench):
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
    for title, name, peer, other, most in [
        ("`zarrops summarize`", "summarize", imports, "import", 1.4),
        ("the same with a wrong path", "wrong", imports, "import", None),
        ("a script with the plugin on", "plugin", "the same with it off", "stock", 1),
    ]:
        row(title, seconds(took[name]), peer, ratio(took[name] / took[other], most=most))
