"""However the values are split up and merged, every reducer gives the same."""

import copy
import pickle
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_zarrops.kernels.keys import KeyRanges, key_limits
from dask_zarrops.reducers.base import Reducer, RowReducer, Several
from dask_zarrops.reducers.bins import bins_for
from dask_zarrops.reducers.distinct import Distinct, Unique
from dask_zarrops.reducers.histogram import Histogram, JointHistogram, WeightsByValue
from dask_zarrops.reducers.moments import ColumnExtremes, Count, Extremes, Moments, WrappingSum
from dask_zarrops.reducers.ranks import CollectKeys, CountKeys
from tests.support.arrays import noise

F4, I4, U1 = map(np.dtype, ("f4", "i4", "u1"))
EVERY_KEY = KeyRanges(*(np.array([end], "u4") for end in key_limits(F4)), 8)
BINS = bins_for(7, (-5, 30), F4)
REDUCERS = [
    (Count(), F4),
    (Extremes(F4), F4),
    (Extremes(F4, finite=True), F4),
    (Moments(), I4),
    (WrappingSum(I4), I4),
    (Histogram(BINS), F4),
    (Distinct(F4), F4),
    (Unique(F4), F4),
    (CountKeys(EVERY_KEY), F4),
    (CollectKeys(EVERY_KEY), F4),
    (Several((Count(), None, Extremes(I4))), I4),
    (ColumnExtremes((F4, F4)), F4),
    (JointHistogram((BINS, BINS), None), F4),
    (WeightsByValue(U1, U1), U1),
]


def state_of(reducer, values, repeated=False):
    state = reducer.start()
    if isinstance(reducer, RowReducer):
        state = reducer.update(state, [values, values.copy()]) if values.size else state
    elif repeated:
        state = reducer.update_repeated(state, *np.unique(values, return_counts=True))
    elif values.size:
        state = reducer.update(state, values)
    return pickle.loads(pickle.dumps(reducer.seal(state)))


def assert_alike(found, expected):
    if isinstance(expected, tuple | list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_alike(ours, theirs)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=1e-12, abs=1e-6)
    else:
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("reducer", "dtype"), REDUCERS, ids=lambda value: type(value).__name__)
@settings(max_examples=15)
@given(st.data())
def test_merging_is_associative_and_commutative_and_has_an_identity(reducer, dtype, data):
    values = noise(data.draw(st.integers(0, 400)), dtype, data.draw(st.integers(0, 99)), wild=True)
    values = values + dtype.type(0)  # One zero, since np.unique would merge the two.
    cuts = sorted(data.draw(st.lists(st.integers(0, values.size), max_size=5)))
    spans = data.draw(st.permutations(list(pairwise([0, *cuts, values.size]))))
    states = [state_of(reducer, values[a:b], data.draw(st.booleans())) for a, b in spans]
    states.append(state_of(reducer, values[:0]))
    while len(states) > 1:
        at = data.draw(st.integers(0, len(states) - 2))
        group = states[at : at + data.draw(st.integers(2, 4))]
        before = copy.deepcopy(group)
        states[at : at + len(group)] = [reducer.merge(group)]
        assert_alike(group, before)
    assert_alike(states[0], state_of(reducer, values))


def test_no_reducer_is_left_out():
    def concrete(kind):
        own = {kind} if not kind.__abstractmethods__ else set()
        return own.union(*map(concrete, kind.__subclasses__()))

    assert concrete(Reducer) == {type(reducer) for reducer, _ in REDUCERS}
