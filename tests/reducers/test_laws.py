"""However the values are split up and merged, every reducer gives the same."""

import copy
import pickle
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_zarrops.api.stats.summaries.summarizing import DrawnHistogram
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.batches import Batch, BatchPlace, Targets
from dask_zarrops.kernels.keys import KeyRanges, key_limits
from dask_zarrops.reducers.base import Reducer
from dask_zarrops.reducers.bins import bins_for
from dask_zarrops.reducers.distinct import Distinct, Unique
from dask_zarrops.reducers.extremes import Greatest, Least, Ranges
from dask_zarrops.reducers.groups import search
from dask_zarrops.reducers.groups.grouping import Labelling
from dask_zarrops.reducers.groups.labelled import ByLabel
from dask_zarrops.reducers.groups.objects import Outliner
from dask_zarrops.reducers.histogram import Histogram
from dask_zarrops.reducers.moments import Spread
from dask_zarrops.reducers.places import Locator
from dask_zarrops.reducers.products import Multiplier
from dask_zarrops.reducers.quantiles.narrowing import KeySpanList
from dask_zarrops.reducers.quantiles.ranks import CollectKeys, CountKeys
from dask_zarrops.reducers.quantiles.samples import Samples
from dask_zarrops.reducers.sums import Adder, Counter
from dask_zarrops.reducers.trends import Factoriser
from tests.support.arrays import noise

CELLS = 3
F4, I4, I8, U1 = map(np.dtype, ("f4", "i4", "i8", "u1"))
EVERY_KEY = KeyRanges(*(np.array([end], "u4") for end in key_limits(F4)), 8)
BINS = bins_for(7, (-5, 30), F4)
LABELS = noise((1, 100), I4).repeat(4, axis=1) % 5
POSITIVE = Labelling(I4, None, 4, 10, 1 << 20, only_positive=True)
SPANS = KeySpanList(np.arange(6), EVERY_KEY.lows.repeat(6), EVERY_KEY.highs.repeat(6), np.ones(6))
GROUPED = (ByLabel, search._Pass)
REDUCERS = [
    (Counter(skipna=True), F4),
    (Adder(I8, False, I8), I4),
    (Adder(np.dtype(float), True, I4), I4),
    (Least(F4, True), F4),
    (Greatest(F4, False), F4),
    (Ranges((F4,), finite=True), F4),
    (Locator(F4, True, False, (CELLS, 400), (1,)), F4),
    (Locator(F4, False, True, (CELLS, 400), (1,)), F4),
    (Multiplier(I8, False), I4),
    (Spread(True), I4),
    (Histogram((BINS,)), F4),
    (DrawnHistogram((bins_for(5, (-5, 30), I4),)), I4),
    (Distinct(F4), F4),
    (Distinct(U1), U1),
    (Unique(F4), F4),
    (CountKeys(EVERY_KEY), F4),
    (CollectKeys((EVERY_KEY, None, EVERY_KEY), np.dtype("u4"), (10**6,) * 3), F4),
    (Samples(F4, 400, True), F4),
    (
        ByLabel(
            (Adder(I8, False, I8), Spread(True), Histogram((bins_for(7, (-5, 30), I4),))),
            POSITIVE,
        ),
        I4,
    ),
    (ByLabel((Outliner(1), Least(F4, True)), POSITIVE), F4),
    (search._CountBuckets(np.array([1, 3], I4), 2 * CELLS, SPANS, 8), F4),
    (search._Collect(np.array([1, 3], I4), 2 * CELLS, SPANS), F4),
]


def state_of(reducer, whole, span, repeated=False, backend=Backend.GENERIC):
    """``whole`` has a row for each cell."""
    state, values, corner = reducer.start(CELLS), whole[:, slice(*span)], (0, span[0])
    labels = LABELS[:, slice(*span)] if isinstance(reducer, GROUPED) else None
    if values.size and repeated and reducer.takes_weights and labels is None:
        for cell, row in enumerate(values):
            distinct, counts = np.unique(row, return_counts=True)
            targets = Targets.one(cell, CELLS)
            reducer.update(
                state,
                Batch((distinct[None],), (1, counts.size), targets, None, counts[None], backend),
            )
    elif values.size:
        targets, place = (
            Targets((CELLS, 1), (0, 0), (CELLS, 1)),
            BatchPlace(corner, corner, values.shape, (0,)),
        )
        reducer.update(
            state,
            Batch((values,), values.shape, targets, backend=backend, labels=labels, place=place),
        )
    return pickle.loads(pickle.dumps(reducer.compact(state)))


def assert_alike(found, expected):
    if isinstance(expected, tuple | list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_alike(ours, theirs)
    elif np.asarray(expected).dtype == float:
        np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-6)
    else:
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(("reducer", "dtype"), REDUCERS, ids=lambda value: type(value).__name__)
@settings(max_examples=settings().max_examples // 3)
@given(st.data())
def test_merging_is_associative_and_commutative_and_has_an_identity(reducer, dtype, data):
    size = data.draw(st.integers(0, 400))
    values = noise((CELLS, size), dtype, data.draw(st.integers(0, 99)), wild=True)
    values = values + dtype.type(0)  # One zero, since np.unique would merge the two.
    cuts = sorted(data.draw(st.lists(st.integers(0, size), max_size=5)))
    spans = data.draw(st.permutations(list(pairwise([0, *cuts, size]))))
    with np.errstate(all="ignore"):
        ways = st.tuples(st.booleans(), st.sampled_from(Backend))
        states = [state_of(reducer, values, span, *data.draw(ways)) for span in spans]
        states.append(state_of(reducer, values, (0, 0)))
        while len(states) > 1:
            at = data.draw(st.integers(0, len(states) - 2))
            group = states[at : at + data.draw(st.integers(2, 4))]
            before = copy.deepcopy(group)
            states[at : at + len(group)] = [reducer.combine(group)]
            assert_alike(group, before)
        both = states[0], state_of(reducer, values, (0, size))
    if isinstance(reducer, Samples):
        both = [list(reducer.sorted_rows(state)) for state in both]
    if isinstance(reducer, search._Collect):
        both = [sorted(zip(*state)) for state in both]
    assert_alike(*both)


def test_a_fit_is_the_same_from_parts_in_any_order():
    """It goes along the first axis, and the others along the last."""
    design, values = np.vander(np.linspace(0, 1, 60), 3), noise((60, CELLS), "f8")
    values[::7, 1] = np.nan
    reducer, targets = Factoriser(design), Targets((1, CELLS), (0, 0), (1, CELLS))

    def state_between(start, stop):
        state, rows = reducer.start(CELLS), values[start:stop]
        place = BatchPlace((start, 0), (start, 0), rows.shape, (1,))
        reducer.update(state, Batch((rows,), rows.shape, targets, place=place))
        return state

    last = reducer.combine([state_between(31, 60), reducer.start(CELLS)])
    merged = reducer.combine([last, state_between(0, 1), state_between(1, 31)])
    assert_alike(merged, state_between(0, 60))


def test_no_reducer_is_left_out():
    def concrete(kind):
        own = {kind} if not kind.__abstractmethods__ else set()
        return own.union(*map(concrete, kind.__subclasses__()))

    tried = [own for reducer, _ in REDUCERS for own in (reducer, *getattr(reducer, "inner", ()))]
    assert concrete(Reducer) == {Factoriser, *map(type, tried)}
