"""The kernels as Numba loops, for NumPy blocks."""

# ruff: noqa: F401

from dask_zarrops.kernels.cpu.along import Roller, fill_forward, first_extremes, run_totals
from dask_zarrops.kernels.cpu.cells import add_extremes, add_moments, add_sums
from dask_zarrops.kernels.cpu.counting import (
    ValueTable,
    add_at,
    compress,
    count_keys,
    count_slots,
    distinct,
    find_slots,
    look_up,
    select_keys,
)
from dask_zarrops.kernels.cpu.groups import find_runs, find_spans, mark_new
from dask_zarrops.kernels.generic import (
    add_by_group,
    add_outlines,
    collect,
    collect_in_spans,
    count_in_spans,
    grouped,
    with_extremes,
)
