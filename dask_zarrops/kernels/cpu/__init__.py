"""The kernels as Numba loops, for NumPy blocks."""

from dask_zarrops.kernels.cpu.cells import add_extremes, add_moments, add_sums
from dask_zarrops.kernels.cpu.counting import (
    ValueTable,
    add_at,
    compress,
    count_keys,
    count_slots,
    distinct,
    find_slots,
    select_keys,
)
from dask_zarrops.kernels.cpu.groups import find_runs, find_spans, mark_new
from dask_zarrops.kernels.generic.counting import with_extremes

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
