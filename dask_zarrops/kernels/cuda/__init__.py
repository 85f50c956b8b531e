"""The kernels for CuPy blocks. Each runs on the block's device, and copies back only its result."""

from dask_zarrops.kernels.cuda.cells import add_extremes, add_moments, add_sums
from dask_zarrops.kernels.cuda.counting import (
    ValueTable,
    add_at,
    compress,
    count_keys,
    count_slots,
    find_slots,
    with_extremes,
)
from dask_zarrops.kernels.cuda.groups import find_spans
from dask_zarrops.kernels.cuda.listing import distinct, select_keys
from dask_zarrops.kernels.generic.groups import find_runs, mark_new

__all__ = [
    "ValueTable",
    "add_at",
    "add_extremes",
    "add_moments",
    "add_sums",
    "compress",
    "count_keys",
    "count_slots",
    "distinct",
    "find_runs",
    "find_slots",
    "find_spans",
    "mark_new",
    "select_keys",
    "with_extremes",
]
