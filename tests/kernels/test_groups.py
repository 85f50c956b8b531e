"""What both host back ends must do with labels, against plain loops."""

import pickle

import numpy as np
import pytest

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.batches import Batch, Moments, Targets
from dask_zarrops.kernels.blocks import accumulator_for, merge_at
from dask_zarrops.kernels.generic import groups
from dask_zarrops.kernels.generic.labels import by_run
from dask_zarrops.kernels.keys import KeySpans
from tests.support.arrays import assert_same, noise


@pytest.fixture(params=Backend)
def kernels(request):
    return request.param.kernels_for(np.zeros(1))


@pytest.mark.parametrize("dtype", ["?", "u1", "i4", "u8", "f4", "M8[D]", "U2"])
@pytest.mark.parametrize("row_length", [1, 7, 210])
def test_runs_end_at_each_change_and_each_row(kernels, dtype, row_length):
    labels = (noise((70,), "u1") % 3).repeat(3).astype(dtype)
    starts = [at for at in range(210) if at % row_length == 0 or labels[at] != labels[at - 1]]
    found, own = kernels.find_runs(labels, row_length)
    assert found.tolist() == [*starts, 210]
    assert_same(own, labels[starts])


@pytest.mark.parametrize("dtype", ["u1", "i8"])
def test_new_labels_are_given_once_and_marked(kernels, dtype):
    table = np.array([-2, 0, -2, -1, -2, -2], "i4")
    new = kernels.mark_new(np.array([5, 1, 0, 5, 3, 0, 2], dtype), table, -2)
    assert sorted(new.tolist()) == [0, 2, 5]
    assert np.flatnonzero(table == -2).tolist() == [4]
    assert table[[1, 3]].tolist() == [0, -1]


@pytest.mark.parametrize("dtype", ["u2", "i8", "f4"])
@pytest.mark.parametrize("shape", [(37, 1, 1100), (2, 19, 1100), (2, 19, 2048)])
@pytest.mark.parametrize("run_length", [1, 5, 1024])
def test_rows_that_share_labels_and_runs_that_pass_strips(kernels, dtype, shape, run_length):
    """The labels vary along the first axis and the last. The int64 sums overflow."""
    values = noise(shape, dtype, wild=dtype == "i8")
    slots = np.random.default_rng(0).integers(-1, 4, (shape[0], 1, shape[2]))
    slots = slots.repeat(run_length, axis=2)[..., : shape[2]]
    cells = (1, shape[1], 1)
    batch = Batch((values,), shape, Targets(cells, (0, 0, 0), cells), labels=slots)
    batch = kernels.grouped(batch, lambda own, _: own)
    totals, counts = np.zeros((2, 4, shape[1]), accumulator_for(values.dtype))
    greatest, moments = np.full(totals.shape, values.min()), Moments(*np.zeros((3, totals.size)))
    kernels.add_sums(batch, totals.reshape(-1), counts.reshape(-1), skipna=False)
    kernels.add_extremes(batch, greatest.reshape(-1), True, False)
    kernels.add_moments(batch, moments, False)
    for slot in np.unique(slots[slots >= 0]):
        over = {"axis": (0, 2), "where": np.broadcast_to(slots == slot, shape)}
        expected = values.sum(dtype=totals.dtype, **over)
        assert totals[slot].tolist() == (pytest.approx if dtype == "f4" else list)(
            expected.tolist()
        )
        assert (counts[slot] == (slots == slot).sum()).all()
        assert_same(greatest[slot], values.max(initial=values.min(), **over))
        variances = (moments.squares / moments.weights.clip(1)).reshape(4, -1)
        np.testing.assert_allclose(variances[slot], values.astype(float).var(**over))


@pytest.mark.parametrize("shape", [(300, 40, 2), (2, 9000, 3), (20, 30_000, 1)])
def test_a_batch_of_several_strips(kernels, monkeypatch, shape):
    monkeypatch.setattr(groups, "_STRIP_VALUES", 5000)
    values, where = noise(shape, "f8"), noise(shape, "?")
    slots = np.random.default_rng(0).integers(-1, 3, (1, shape[1], 1))
    cells = (shape[0], 1, shape[2])
    batch = Batch((values,), shape, Targets(cells, (0, 0, 0), cells), where=where, labels=slots)
    batch = kernels.grouped(batch, lambda own, _: own)
    totals, least = np.zeros((3, shape[0], shape[2])), np.full((3, shape[0], shape[2]), np.inf)
    moments = Moments(*np.zeros((3, totals.size)))
    kernels.add_sums(batch, totals.reshape(-1), None, skipna=False)
    kernels.add_extremes(batch, least.reshape(-1), False, False)
    kernels.add_moments(batch, moments, False)
    for slot in range(3):
        members = np.ma.masked_array(values, ~(where & (slots == slot)))
        np.testing.assert_allclose(totals[slot], members.sum(1).filled(0), atol=1e-9)
        assert_same(least[slot], members.min(1).filled(np.inf))
        squares = (members.var(1) * members.count(1)).filled(0)
        np.testing.assert_allclose(moments.squares.reshape(totals.shape)[slot], squares)


@pytest.mark.parametrize("dtype", ["f8", "i4", "M8[s]"])
def test_merging_at_places_gives_numpy_one_dtype_object(dtype):
    """It takes its quick loop only then, and a pickle's dtype is a copy."""
    state, values = (
        np.zeros(3, dtype),
        pickle.loads(pickle.dumps(np.array([5, 1, 3]).astype(dtype))),
    )

    class Watching:
        def at(self, state, places, values):
            assert values.dtype is state.dtype
            np.maximum.at(state, places, values)

    merge_at(Watching(), state, np.array([2, 0, 2]), values)
    assert_same(state, np.array([1, 0, 5]).astype(dtype))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("run_length", [1, 5])
@pytest.mark.parametrize("skipna", [False, True])
def test_scattered_labels_and_runs_agree_on_missing_and_infinite_values(
    kernels, run_length, skipna
):
    random, shape, cells = np.random.default_rng(0), (4, 2000), (4, 1)
    values, where = 1e6 + random.normal(size=shape), random.random(shape) < 0.8
    values[1, ::97], values[2, 5::700], values[3] = np.nan, np.inf, 0.1
    slots = random.integers(-1, 6, (1, shape[1] // run_length)).repeat(run_length, axis=1)
    batch = Batch((values,), shape, Targets(cells, (0, 0), cells), where=where, labels=slots)
    batch = kernels.grouped(batch, lambda own, _: own)
    assert batch.groups.are_single_values == (run_length == 1)
    totals, counts = np.zeros((2, 24))
    least, moments = np.full(24, np.inf), Moments(*np.zeros((3, 24)))
    kernels.add_sums(batch, totals, counts, skipna)
    kernels.add_extremes(batch, least, False, skipna)
    kernels.add_moments(batch, moments, skipna)
    valid = where & ~np.isnan(values) if skipna else where
    members = [values[row][valid[row] & (slots[0] == n)] for n in range(6) for row in range(4)]
    assert counts.tolist() == list(map(len, members))
    np.testing.assert_array_equal(least, list(map(np.min, members)))
    np.testing.assert_allclose(totals, list(map(np.sum, members)), rtol=1e-12)
    variances = moments.squares / moments.weights
    np.testing.assert_allclose(variances, list(map(np.var, members)), rtol=1e-8, atol=1e-20)


@pytest.mark.parametrize("kept", [(), (2,), (1, 2)])
@pytest.mark.parametrize("slots", [[2, 2, -1, 0, 0, 2], [1] * 6, [0, 1, 2, 0, 1, 2]])
def test_maps_that_each_have_one_label(kernels, kept, slots):
    shape, slots = (6, 90, 100), np.reshape(slots, (-1, 1, 1))
    values = noise(shape, "f4")
    values[noise(shape, "u1", 1) > 50] = np.nan
    cells = tuple(length if axis in kept else 1 for axis, length in enumerate(shape))
    batch = Batch((values,), shape, Targets(cells, (0, 0, 0), cells), labels=slots)
    batch = kernels.grouped(batch, lambda own, _: own)
    assert by_run(batch)
    totals, counts = np.zeros((2, 3, *cells))
    greatest, moments = np.full(totals.shape, np.nan, "f4"), Moments(*np.zeros((3, totals.size)))
    kernels.add_sums(batch, totals.reshape(-1), counts.reshape(-1), skipna=True)
    kernels.add_extremes(batch, greatest.reshape(-1), True, True)
    kernels.add_moments(batch, moments, True)
    for slot in range(3):
        where = (slots == slot) & (values == values)
        over = {"axis": tuple({0, 1, 2} - {*kept}), "keepdims": True, "where": where}
        count = np.ones(shape).sum(**over)
        np.testing.assert_array_equal(counts[slot], count)
        np.testing.assert_allclose(totals[slot], values.sum(dtype=float, **over), atol=1e-9)
        assert_same(greatest[slot], np.fmax.reduce(values, initial=np.nan, **over))
        squares = ((values - totals[slot] / count.clip(1)) ** 2).sum(**over)
        np.testing.assert_allclose(moments.squares.reshape(totals.shape)[slot], squares, atol=1e-9)


@pytest.mark.parametrize("dtype", ["u1", "u4", "u8"])
def test_a_key_is_found_only_in_its_own_cells_spans(kernels, dtype):
    top = np.iinfo(dtype).max
    owners, lows, highs = [0, 0, 0, 2, 3], [0, 5, 20, 3, 9], [0, 9, top, 6, 9]
    spans = KeySpans(np.searchsorted(owners, range(6)), *np.array([lows, highs], dtype))
    pairs = [(cell, key) for cell in range(5) for key in [*range(22), top]]
    expected = [
        next((n for n in range(5) if owners[n] == cell and lows[n] <= key <= highs[n]), -1)
        for cell, key in pairs
    ]
    cells, keys = zip(*pairs)
    assert kernels.find_spans(np.array(keys, dtype), np.array(cells), spans).tolist() == expected
