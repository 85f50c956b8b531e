"""The kernels as plain array functions: the reference, and what small jobs use."""

# ruff: noqa: F401

from dask_zarrops.kernels.generic.along import fill_forward, first_extremes, run_totals
from dask_zarrops.kernels.generic.cells import add_extremes, add_moments, add_sums
from dask_zarrops.kernels.generic.counting import (
    ValueTable,
    add_at,
    collect,
    compress,
    count_keys,
    count_slots,
    distinct,
    find_slots,
    look_up,
    select_keys,
    with_extremes,
)
from dask_zarrops.kernels.generic.groups import (
    add_by_group,
    add_outlines,
    collect_in_spans,
    count_in_spans,
    find_runs,
    find_spans,
    mark_new,
)
from dask_zarrops.kernels.generic.labels import grouped
from dask_zarrops.kernels.generic.rolling import Roller
