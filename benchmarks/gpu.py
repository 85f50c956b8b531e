"""Resident blocks on a CUDA device, against CuPy's own histogram and the copy bandwidth."""

import numpy as np

import dask_zarrops as zo
from benchmarks.harness import ratio, row, seconds, table
from dask_zarrops.cli.sample import blobs
from dask_zarrops.kernels.cuda import backend as cuda
from dask_zarrops.kernels.cuda.launch import require_cupy
from dask_zarrops.reducers.bins import bins_for

# The bins and the range.
WORKLOADS = {
    "uint8": (64, (0, 256)),
    "uint16": (256, (0, 65536)),
    "float32": (256, (0, 16384)),
}


def run(bench):
    cupy = require_cupy()
    table(
        "GPU", "block", "kernel", "over `cupy.histogram`", "share of copy bandwidth", "through Dask"
    )
    noisy = blobs((8, 16, 16) if bench.small else (64, 512, 512), (0,)).ravel()
    skewed = np.where(noisy > np.quantile(noisy, 0.95), noisy, 100)
    for dtype in WORKLOADS:
        for title, data in [("noisy", noisy), ("95% one value", skewed)]:
            host = (data.clip(0, 255) if dtype == "uint8" else data).astype(dtype)
            repeats = 1 if bench.small else (1 << 30) // host.nbytes
            _block(bench, cupy, f"{dtype}, {title}", host, repeats)


def _block(bench, cupy, title, host, repeats):
    bins, limits = WORKLOADS[host.dtype.name]
    block = cupy.concatenate([cupy.asarray(host)] * repeats)
    spare, found = block.copy(), bins_for(bins, limits, host.dtype)

    def ours():
        slots = np.zeros(bins + 2, np.int64)
        if host.dtype.kind == "f":
            cuda.count_slots(block, found.cuts, slots)
        else:
            (values := cuda.ValueTable(host.itemsize)).add(block)
            totals = values.totals()
            present = np.flatnonzero(totals)
            np.add.at(slots, found.cuts.slots_of(present.astype(host.dtype)), totals[present])
        return slots[1:-1]

    def copied():
        spare[...] = block
        spare[:1].get()

    lazy = zo.histogram(block, bins, limits)[0]
    contenders = {
        "ours": ours,
        "peer": lambda: cupy.histogram(block, bins, limits)[0].get(),
        "dask": lazy.compute,
        "floor": copied,
    }
    took = bench.race(contenders, expected=np.histogram(host, bins, limits)[0] * repeats)
    # A copy moves each byte twice.
    share = ratio(took["floor"] / 2 / took["ours"])
    row(
        title,
        seconds(took["ours"]),
        ratio(took["peer"] / took["ours"]),
        share,
        seconds(took["dask"]),
    )
