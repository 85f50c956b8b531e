"""309 GB, with every chunk present and decoded. Its files are hard links to the 1 GiB volume's."""

import gc
from time import perf_counter

import dask.array as da
import numpy as np
import zarr
from dask.array.optimization import optimize as stock_optimize
from zarr.storage import MemoryStore

import dask_zarrops as zo
from benchmarks.harness import check, in_new_process, row, seconds, table
from benchmarks.histogram import stock
from benchmarks.volumes import CHUNKS, stored, tiled


def timed(function):
    gc.collect()
    started = perf_counter()
    return function(), perf_counter() - started


def planned(lazy, optimize=stock_optimize):
    return len(optimize(lazy.dask, lazy.__dask_keys__()))


def run(bench):
    base = stored(bench, "lz4")
    path, repeats = tiled(bench, base, (128, 256, 512) if bench.small else (2304, 8192, 8192))
    expected = stock(base) * repeats
    planned(zo.histogram(base, 255, (0, 65535))[0])  # The first call imports the package's modules.
    table("Planning a histogram", "array and route", "time", "tasks")
    tasks, took = timed(lambda: planned(zo.histogram(path, 255, (0, 65535))[0]))
    row("309 GB, `zo.histogram`", seconds(took), f"{tasks:,}")
    petabyte = zarr.create_array(
        MemoryStore(), shape=(50_000, 100_000, 100_000), chunks=CHUNKS, dtype="u2"
    )
    tasks, took = timed(lambda: planned(zo.histogram(petabyte, 255, (0, 65535))[0]))
    row("1 PB, `zo.histogram`", seconds(took), f"{tasks:,}")
    lazy, took = timed(lambda: da.histogram(da.from_zarr(path), 255, (0, 65535))[0])
    row("309 GB, Dask building its own graph", seconds(took), "")
    for title, optimize in [
        ("then the hook", zo.optimize),
        ("or stock optimisation", stock_optimize),
    ]:
        tasks, took = timed(lambda optimize=optimize: planned(lazy, optimize))
        row(title, seconds(took), f"{tasks:,}")
    table("Running it on 309 GB", "route", "time", "decoded per second", "peak memory")
    size = np.prod(zarr.open_array(path).shape) * 2
    for title, setup, call in [
        ("`zo.histogram`", "", f"zo.histogram({path!r}, 255, (0, 65535))"),
        (
            "unchanged code under the hook",
            "zo.enable()",
            f"da.histogram(da.from_zarr({path!r}), 255, (0, 65535))",
        ),
    ]:
        code = f"with zo.profile() as p: result = {call}[0].compute()\nassert p.bytes['decoded'] == {size}"
        took, peak, counts = in_new_process(setup, code)
        check(title, counts, expected)
        row(title, seconds(took), f"{size / took / 1e9:.2f} GB", f"{peak} MiB")
