"""The two back ends' rolling windows and running totals have the same bits, however the rows are divided."""

from itertools import pairwise

import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.rolling import RollingStatistic, RunningTotals
from tests.support.arrays import noise

ROWS = 70


def rolled(backend, statistic, position, rows, cuts):
    roller = backend.host_kernels.Roller(statistic, rows.shape[1])
    ends = pairwise(sorted({0, *cuts, len(rows)}))
    with np.errstate(all="ignore"):
        return np.concatenate([roller(position + start, rows[start:stop]) for start, stop in ends])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("kind", ["sum", "mean", "var", "max"])
@given(
    length=st.sampled_from([1, 2, 5, 30, 300]),
    lines=st.sampled_from([1, 9, 600]),
    position=st.integers(0, 40),
    skipna=st.booleans(),
    min_count=st.sampled_from([0, 1, 2, 3, 5, 30]),
    cuts=st.lists(st.integers(0, ROWS), max_size=6),
    gaps=st.sampled_from([0, 0.002, 0.2]),
)
def test_same_bits(kind, dtype, length, lines, position, skipna, min_count, cuts, gaps):
    random = np.random.default_rng(length)
    rows = (280 + random.standard_normal((ROWS, lines))).astype(dtype)
    rows[random.random(rows.shape) < gaps] = np.nan
    rows[random.random(rows.shape) < gaps / 10] = np.inf
    statistic = RollingStatistic(kind, length, np.dtype(dtype), skipna, min_count, ddof=1)
    expected = rolled(Backend.COMPILED, statistic, position, rows, [])
    lead = length - 1 if position else 0
    for backend in Backend:
        found = rolled(backend, statistic, position, rows, cuts)
        np.testing.assert_array_equal(found[lead:], expected[lead:], strict=True)


@pytest.mark.parametrize("backend", Backend)
@pytest.mark.parametrize("dtype", ["i1", "u8", "f4"])
@pytest.mark.parametrize("is_product", [False, True])
@pytest.mark.parametrize("order", "CF")
def test_running_totals_have_stocks_bits_in_either_layout(backend, dtype, is_product, order):
    values, restarts = noise((40, 5), dtype), np.array([0, 7, 7, 16, 39])
    if dtype == "f4":
        values = 1 + values / 1000
        values[::9, 1] = np.nan
    blocks = da.from_array(values, chunks=((7, 9, 23, 1), 5))
    expected = (da.nancumprod if is_product else da.nancumsum)(blocks, axis=0, dtype=dtype)
    totals = RunningTotals(*np.full((2, 5), is_product, dtype), restarts, is_product, True)
    found = [
        backend.host_kernels.run_totals(totals, start, np.array(values[start:stop], order=order))
        for start, stop in [(0, 10), (10, 16), (16, 40)]
    ]
    np.testing.assert_array_equal(np.concatenate(found), expected.compute(), strict=True)
