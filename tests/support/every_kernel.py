"""Launch every instantiation on the emulator. Two arguments replace one text of the source by another."""

import sys

import numpy as np

from dask_zarrops.kernels.batches import Batch, Targets
from dask_zarrops.kernels.blocks import Filtered, Receiver
from dask_zarrops.kernels.cuda import backend as cuda
from dask_zarrops.kernels.cuda import cells as cell_kernels
from dask_zarrops.kernels.cuda import counting, launch
from dask_zarrops.kernels.cuts import cuts_for
from dask_zarrops.kernels.keys import KeyCounts, KeyRanges, KeySpans, key_limits, to_keys
from tests.support import emulated_cupy as cupy

UNUSED = Receiver(0, lambda *_: None)


def launch_all():
    data = np.random.default_rng(0).integers(0, 50, 3001)
    for size in (1, 2):
        cuda.ValueTable(size).add(narrow := cupy.asarray(data.astype(f"u{size}")))
        cuda.distinct(narrow, UNUSED)
    for size in (1, 2, 4, 8):
        bits = data.astype(f"u{size}")
        counting.all_equal(cupy.asarray(bits), bits[0])
    for dtype in map(np.dtype, ("u4", "i4", "u8", "i8", "f4", "f8")):
        values = cupy.asarray(data.astype(dtype))
        for edges in (np.linspace(0, 50, 6), np.geomspace(1, 50, 9), np.linspace(0, 50, 200_000)):
            cuts = cuts_for(edges, dtype)
            cuda.count_slots(values, cuts, np.zeros(cuts.slots, np.int64))
            slots = cuda.find_slots(values, cuts)
        cuda.add_at(slots, values, np.zeros(cuts.slots, f"{dtype.kind}8"))
        cuda.with_extremes(values, lambda *_: None)
        cell_kernels.deviations(values, cell_kernels.deviations(values))
        ranges = KeyRanges(*np.array(key_limits(dtype), f"u{dtype.itemsize}")[:, None], 16)
        cuda.count_keys(values, ranges, KeyCounts.empty(ranges))
        cuda.select_keys(values, ranges, 1000, UNUSED)
        cuda.distinct(cuda.compress(values, values != 3), UNUSED)
        keys, cells = to_keys(values), cupy.asarray(data.astype("u4") % 2)
        ends = np.array([[0, 0], key_limits(dtype)[::-1]], keys.dtype)
        cuda.find_spans(keys, cells, KeySpans(np.arange(3), *ends))
        batch = Batch(
            (values,), data.shape, Targets.one(0, 1), member_cells=Filtered(cells, cells >= 0)
        )
        cuda.add_extremes(batch, np.zeros(2, dtype), True, False)


if __name__ == "__main__":
    sys.modules["cupy"] = cupy
    code = launch.source().replace(*sys.argv[1:]) if sys.argv[1:] else launch.source()
    launch.source = lambda: code
    launch_all()
    assert set(cupy.launched) == launch.INSTANTIATIONS
