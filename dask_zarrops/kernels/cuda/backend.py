"""The kernels for CuPy blocks. Each runs on the block's device, and copies back only its result."""

# ruff: noqa: F401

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
from dask_zarrops.kernels.cuda.groups import (
    add_by_group,
    add_outlines,
    collect_in_spans,
    count_in_spans,
    find_spans,
)
from dask_zarrops.kernels.cuda.labels import grouped
from dask_zarrops.kernels.cuda.listing import collect, distinct, select_keys
from dask_zarrops.kernels.generic import (
    Roller,
    fill_forward,
    find_runs,
    first_extremes,
    look_up,
    mark_new,
    run_totals,
)
