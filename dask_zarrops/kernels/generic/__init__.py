"""The kernels as plain array functions: the reference, and what small jobs use."""

from dask_zarrops.kernels.generic.cells import add_extremes, add_moments, add_sums
from dask_zarrops.kernels.generic.counting import (
    ValueTable,
    add_at,
    compress,
    count_keys,
    count_slots,
    distinct,
    find_slots,
    select_keys,
    with_extremes,
)
from dask_zarrops.kernels.generic.groups import find_runs, find_spans, mark_new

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
