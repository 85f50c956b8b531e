"""The fuzzers are only worth having if they fail when the product is wrong."""

import numpy as np
import pytest

from dask_zarrops.execute import fetching
from dask_zarrops.execute.scans import tasks
from dask_zarrops.kernels.cpu import cell_loops, counting_loops
from dask_zarrops.plan.positions import covering
from dask_zarrops.reducers.histogram import Histogram
from dask_zarrops.reducers.moments import Spread
from dask_zarrops.storage.encoder import ObjectWriter
from tests.api import test_histograms, test_quantiles, test_reductions
from tests.frontends import test_axes, test_fuzz
from tests.write import test_to_zarr


def raising(_):
    def broken(*_):
        raise RuntimeError("planted")

    return broken


def without_the_last(merge):
    return lambda self, states: merge(self, states[: max(1, len(states) - 1)])


def slightly_more(loop):
    def spoilt(values, where, weights, offsets, totals, *others):
        loop(values, where, weights, offsets, totals, *others)
        if totals is not None and totals.dtype.kind == "f":
            totals *= 1 + 3e-5

    return spoilt


def without_the_condition(loop):
    return lambda values, where, *others: loop(values, None, *others)


def never_reversed(within):
    return lambda positions, span: covering(within(positions, span))


def of_all_but_one(loop):
    return lambda values, *others: loop(values[1:], *others)


def unless_none(put):
    return lambda self, numbers, data: data is not None and put(self, numbers, data)


CHAINS = test_fuzz.test_random_chains
FAULTS = {
    "no merge works": (tasks, "merge", raising, CHAINS),
    "no merge works in a function": (
        tasks,
        "merge",
        raising,
        test_quantiles.test_median_along_axes,
    ),
    "a merge drops moments": (Spread, "combine", without_the_last, CHAINS),
    "a merge drops counts": (
        Histogram,
        "combine",
        without_the_last,
        test_histograms.test_any_layout_and_region_gives_numpys_answer,
    ),
    "a sum is out by 3 in 100,000": (cell_loops, "sum_rows", slightly_more, CHAINS),
    "the counting loop skips a value": (counting_loops, "count_values", of_all_but_one, CHAINS),
    "the mask kernel is broken": (counting_loops, "compress", raising, CHAINS),
    "no merge works along an axis": (
        tasks,
        "merge",
        raising,
        test_axes.test_random_expressions_along_random_axes,
    ),
    "a kernel ignores where": (
        cell_loops,
        "sum_columns",
        without_the_condition,
        test_reductions.test_any_axes_weights_and_condition,
    ),
    "a reversed operand is read forwards": (
        fetching,
        "_within",
        never_reversed,
        test_reductions.test_an_operand_that_runs_the_other_way,
    ),
    "old chunks outlive a write of fill": (
        ObjectWriter,
        "put",
        unless_none,
        test_to_zarr.test_any_region_of_an_existing_array,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    owner, name, spoil, fuzzer = FAULTS[fault]
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises((AssertionError, RuntimeError)), np.errstate(all="ignore"):
        fuzzer.until_it_fails()
