import hashlib
import tracemalloc
from functools import partial
from timeit import repeat

import dask.array as da
import numpy as np
import zarr

import dask_zarrops as zo
from benchmarks.harness import check, in_new_process, ratio, row, seconds, table
from benchmarks.volumes import LZ4, stored

THRESHOLD = 125
"""Keeps about a seventh of the volume."""


def digest(path):
    """Of an array's values, read by zarr."""
    array, hashed = zarr.open_array(path, mode="r"), hashlib.md5()
    rows = max(1, 2**26 * array.shape[0] // max(1, array.size))
    for start in range(0, array.shape[0], rows):
        hashed.update(array[start : start + rows].tobytes())
    return hashed.hexdigest()


def race_writes(bench, contenders):
    target = bench.fresh("out.zarr")
    writes = {name: partial(write, target) for name, write in contenders.items()}
    return bench.race(
        writes, before=lambda: bench.fresh("out.zarr"), answer=lambda _: digest(target)
    )


def stock_masked(lazy, target, chunks):
    lazy.compute_chunk_sizes().rechunk(chunks).to_zarr(target, compressors=LZ4)


def genotypes(bench, rows):
    path = bench.folder / f"genotypes-{rows}.zarr"
    if not (path / "zarr.json").exists():

        def calls(block, block_id):
            random = np.random.default_rng(block_id)
            return (random.random(block.shape, "f4") < random.beta(0.3, 3, (len(block), 1))).astype(
                "i1"
            )

        zo.to_zarr(
            da.empty((rows, 250), chunks=(10_000, 250)).map_blocks(
                calls, meta=np.empty((0, 0), "i1")
            ),
            path,
            compressors=LZ4,
        )
    return str(path)


def run(bench):
    path = stored(bench, "lz4")

    def masked():
        x = da.from_zarr(path)
        return x[x > THRESHOLD]

    table("Writing", "workload", "time", "over stock")
    took = race_writes(
        bench,
        {
            "stock": lambda target: stock_masked(masked(), target, 2**21),
            "compute": lambda target: zo.to_zarr(masked(), target, compressors=LZ4),
            "stage": lambda target: zo.to_zarr(masked(), target, compressors=LZ4, sizes="stage"),
        },
    )
    row("`x[x > t]`", seconds(took["compute"]), ratio(took["stock"] / took["compute"]))
    row(
        'the same with `sizes="stage"`',
        seconds(took["stage"]),
        ratio(took["stock"] / took["stage"]),
    )
    writers = {"stock": da.to_zarr, "ours": zo.to_zarr}
    took = race_writes(
        bench,
        {
            n: lambda target, w=w: w(da.from_zarr(path), target, compressors=LZ4)
            for n, w in writers.items()
        },
    )
    row("known sizes, from Zarr", seconds(took["ours"]), ratio(took["stock"] / took["ours"]))
    resident = da.from_zarr(path).persist()
    took = race_writes(
        bench,
        {n: lambda target, w=w: w(resident, target, compressors=LZ4) for n, w in writers.items()},
    )
    row("known sizes, from memory", seconds(took["ours"]), ratio(took["stock"] / took["ours"]))
    _row_filter(bench)
    _fill_check()


def _row_filter(bench):
    counts = (20_000, 40_000) if bench.small else (400_000, 4_000_000)
    paths = [genotypes(bench, rows) for rows in counts]
    keep = np.random.default_rng(0).random(counts[1]) < 0.3

    def filtered():
        return da.from_zarr(paths[1])[da.from_array(keep, 10_000)]

    took = race_writes(
        bench,
        {
            "stock": lambda target: stock_masked(filtered(), target, (10_000, 250)),
            "ours": lambda target: zo.to_zarr(filtered(), target, compressors=LZ4),
        },
    )
    row(
        f"row filter, {counts[1]:,} × 250 int8",
        seconds(took["ours"]),
        ratio(took["stock"] / took["ours"]),
    )
    table("Memory of the row filter", "rows", "peak")
    for rows, path in zip(counts, paths):
        target = bench.fresh("out.zarr")
        setup = f"x = da.from_zarr({path!r}); keep = da.random.default_rng(0).random(len(x), chunks=10_000) < 0.3"
        _, peak, kept = in_new_process(
            setup, f"zo.to_zarr(x[keep], {target!r}); result = keep.sum().compute()"
        )
        check("row filter", zarr.open_array(target).shape, (kept, 250))
        row(f"{rows:,}", f"{peak} MiB")


def _fill_check():
    empty = np.full((1, 1, 64, 512, 512), 0, "u2")
    empty[...] = 0  # Real pages, not the kernel's shared page of zeros.
    noisy = np.random.default_rng(0).poisson(20, empty.shape).astype("u2")
    table(
        "The fill check on a (1, 1, 64, 512, 512) chunk",
        "chunk",
        "time",
        "over `np.array_equal`",
        "allocated",
    )
    for title, block in [("with data", noisy), ("empty", empty)]:
        calls = (
            partial(zo.is_fill, block, 0),
            partial(np.array_equal, block, np.broadcast_to(np.uint16(0), block.shape)),
        )
        check(title, calls[0](), calls[1]())
        ours, theirs = (min(repeat(call, number=5, repeat=10)) / 5 for call in calls)
        tracemalloc.start()
        calls[0]()
        allocated = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        row(title, seconds(ours), ratio(theirs / ours), f"{allocated / 1024:.0f} KiB")
