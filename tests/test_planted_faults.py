"""The fuzzers are only worth having if they fail when the product is wrong."""

import numpy as np
import pytest

from dask_zarrops.kernels import cpu, loops
from dask_zarrops.reducers.histogram import Histogram
from dask_zarrops.reducers.moments import Moments
from dask_zarrops.scan import tasks
from dask_zarrops.storage.encoder import ObjectWriter
from tests.rewrite import test_fuzz
from tests.stats import test_histograms, test_quantiles
from tests.write import test_to_zarr


def raising(_):
    def broken(*_):
        raise RuntimeError("planted")

    return broken


def without_the_last(merge):
    return lambda self, states: merge(self, states[: max(1, len(states) - 1)])


def slightly_more(function):
    return lambda values: (lambda count, total: (count, total * (1 + 3e-5)))(*function(values))


def of_all_but_one(loop):
    return lambda words, lanes: loop(words[1:], lanes)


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
    "a merge drops moments": (Moments, "merge", without_the_last, CHAINS),
    "a merge drops counts": (
        Histogram,
        "merge",
        without_the_last,
        test_histograms.test_any_layout_and_region_gives_numpys_answer,
    ),
    "a sum is out by 3 in 100,000": (cpu, "count_and_sum", slightly_more, CHAINS),
    "the counting loop skips a word": (loops, "count_words16", of_all_but_one, CHAINS),
    "the mask kernel is broken": (loops, "compress", raising, CHAINS),
    "old chunks outlive a write of fill": (
        ObjectWriter,
        "put",
        unless_none,
        test_to_zarr.test_any_region_of_an_existing_array,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    owner, name, spoil, fuzzer = FAULTS[fault]
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises((AssertionError, RuntimeError)), np.errstate(all="ignore"):
        fuzzer.until_it_fails()
