"""The CUDA kernels on one block, against CuPy's own functions and the copy bandwidth."""

from functools import partial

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
    table("Kernels", "one block", "ours", "over CuPy", "share of copy bandwidth")
    noisy = blobs((8, 16, 16) if bench.small else (64, 512, 512), (0,)).ravel()
    skewed = np.where(noisy > np.quantile(noisy, 0.95), noisy, 100)
    for dtype in WORKLOADS:
        for title, data in [("noisy", noisy), ("95% one value", skewed)]:
            host = (data.clip(0, 255) if dtype == "uint8" else data).astype(dtype)
            repeats = 1 if bench.small else (1 << 30) // host.nbytes
            _histogram(bench, cupy, f"histogram of {dtype}, {title}", host, repeats)
    empty = cupy.zeros(2048 if bench.small else 1 << 28, np.float32)
    ours, peer = partial(zo.is_fill, empty, 0), lambda: bool((empty == 0).all())
    _row(bench, "`is_fill` of an empty block", empty, ours, peer, expected=True)


def _histogram(bench, cupy, title, host, repeats):
    bins, limits = WORKLOADS[host.dtype.name]
    block = cupy.concatenate([cupy.asarray(host)] * repeats)
    found = bins_for(bins, limits, host.dtype)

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

    def peer():
        return cupy.histogram(block, bins, limits)[0].get()

    _row(bench, title, block, ours, peer, np.histogram(host, bins, limits)[0] * repeats)


def _row(bench, title, block, ours, peer, expected):
    spare = block.copy()

    def copied():
        spare[...] = block
        spare[:1].get()

    took = bench.race({"ours": ours, "peer": peer, "floor": copied}, expected, turns=15)
    share = took["floor"] / 2 / took["ours"]  # A copy moves each byte twice.
    row(title, seconds(took["ours"]), ratio(took["peer"] / took["ours"]), f"{share:.0%}")
