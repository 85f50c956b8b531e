import itertools
import warnings
import weakref

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops.reducers.quantiles import search
from dask_zarrops.reducers.quantiles.methods import METHODS
from tests.support.arrays import (
    REAL_DTYPES,
    WIDE_DTYPES,
    assert_same,
    chunk_shapes,
    noise,
    saved,
    stored_arrays,
)
from tests.support.fuzzing import fuzzed
from tests.support.stores import watched

QS = st.lists(st.sampled_from([0.0, 0.25, 0.5, 1.0]) | st.floats(0, 1), max_size=5)


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return function(*args, **kwargs)


def overflows_numpy(values):
    return (
        values.dtype.kind == "i"
        and int(values.max()) - int(values.min()) > np.iinfo(values.dtype).max
    )


@fuzzed(
    stored_arrays(REAL_DTYPES[1:], layouts=["zstd", "sharded"]),
    QS,
    st.sampled_from(METHODS),
    st.data(),
)
def test_every_method_gives_numpys_answer(stored, q, method, data):
    values, array = stored
    method = "lower" if overflows_numpy(values) else method
    skipna = data.draw(st.booleans()) and not np.isnan(values).all()
    source = data.draw(
        st.sampled_from([array, da.from_array(values, data.draw(chunk_shapes(values.ndim)))])
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "MAX_COUNTERS", data.draw(st.sampled_from([4, 1 << 21])))
        lazy = zo.quantile(source, q, method=method, skipna=skipna)
        result = lazy.compute()
    assert_same(
        result,
        quietly(np.quantile, values[values == values] if skipna else values, q, method=method),
    )
    assert (lazy.shape, lazy.dtype) == (result.shape, result.dtype)


@fuzzed(stored_arrays(layouts=["zstd", "v2 fortran"]), st.data())
def test_median_along_axes(stored, data):
    values, array = stored
    axis = data.draw(st.none() | st.sets(st.integers(0, values.ndim - 1), min_size=1).map(tuple))
    assert_same(zo.median(array, axis=axis).compute(), quietly(np.median, values, axis))


def test_a_skewed_volume_in_many_chunks():
    data = np.random.default_rng(0).lognormal(4, 1.5, (32, 40, 40)).clip(0, 65535).astype("u2")
    data[:8] = 0
    x, q = da.from_zarr(saved({}, data, (8, 10, 10))), [1, 50, 99, 99.9]
    assert_same(zo.percentile(x.ravel(), q).compute(), np.percentile(data, q))
    assert zo.percentile(x[x > 0], 99).compute() == np.percentile(data[data > 0], 99)
    assert zo.median(da.arange(36).reshape(6, 6).rechunk(3)).compute() == 17.5


def test_scalar_and_nested_q_keep_their_shape_and_dtype():
    data = noise(101, "f4")
    result = zo.quantile(data, 0.333).compute()
    assert (result.dtype, result) == (np.float32, pytest.approx(np.quantile(data, 0.333)))
    assert_same(zo.quantile(data, [[0.1], [0.9]]).compute(), np.quantile(data, [[0.1], [0.9]]))
    assert zo.quantile(data.astype("g"), 0.5).compute() == np.median(data)


def test_integers_beyond_two_to_the_53_and_gaps_that_overflow():
    data = np.array([2**63 + 1, 2**63 + 3, 2**64 - 1], "u8")
    assert zo.quantile(data, 0.5, method="lower").compute() == 2**63 + 3
    assert zo.quantile(np.array([-128, 127], "i1"), 0.25).compute() == -64.25


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_large_groups_are_searched_each_on_its_own(dtype):
    data = np.stack(
        [np.full(70_000, 3), *np.random.default_rng(0).normal(0, 1e6, (2, 70_000))]
    ).astype(dtype)
    array = saved({}, data, (2, 20_000), dimension_names=["c", "x"])
    assert_same(
        zo.quantile(array, [0.1, 0.6], axis="x").compute(), np.quantile(data, [0.1, 0.6], axis=1)
    )


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
def test_a_thousand_quantiles(dtype, monkeypatch):
    monkeypatch.setattr(search, "MAX_COUNTERS", 1 << 15)
    data = np.random.default_rng(0).lognormal(10, 2, 50_000).astype(dtype)
    q = np.linspace(0, 1, 1000)
    assert_same(zo.quantile(saved({}, data, (9000,)), q).compute(), np.quantile(data, q))


@pytest.mark.parametrize(
    ("data", "passes"),
    [
        (noise(4000, "u2"), 1),
        (noise(4000, "i1"), 1),
        (np.full(4000, 2.5), 1),
        (noise(4000, "f4"), 2),
        (noise(4000, "f8"), 2),
        (noise(4000, "i8"), 2),
    ],
)
def test_passes_are_as_few_as_the_data_allows(data, passes):
    array, store = watched(data, (500,))
    for source in (array, da.from_zarr(array).map_blocks(np.copy)):
        store.reset()
        assert_same(zo.quantile(source, [0.2, 0.7]).compute(), np.quantile(data, [0.2, 0.7]))
        assert store.passes == passes


def test_no_block_is_kept_between_passes():
    alive, most = [], []

    def block(empty, block_id):
        values = noise(empty.shape, "f8", block_id[0])
        alive.append(weakref.ref(values))
        most.append(sum(reference() is not None for reference in alive))
        return values

    x = da.empty(40 * 100, chunks=100).map_blocks(block, meta=np.empty(0))
    result = zo.median(x).compute(scheduler="sync")
    assert len(alive) == 80
    assert max(most) <= 3
    assert result == np.median(x.compute())


@pytest.mark.parametrize("statistic", [zo.median, zo.summarize, lambda x: zo.histogram(x)[0]])
def test_data_that_changes_between_passes_raises(statistic):
    calls = itertools.count()
    x = da.empty(400, chunks=100).map_blocks(
        lambda b: noise(100, "f8") + 1000 * (next(calls) // 4), meta=np.empty(0)
    )
    with pytest.raises(zo.DataChangedError, match="between two passes"):
        statistic(x).compute()


def test_no_values():
    assert np.isnan(zo.median(np.zeros(5, "i4"), ignore=0).compute())
    assert np.isnan(zo.quantile([np.nan], 0.5, skipna=True).compute())
    with pytest.raises(ValueError, match="no values"):
        zo.quantile(np.zeros(5, "i4"), 0.5, ignore=0, method="lower").compute()


@pytest.mark.parametrize(
    "arguments", [{"q": 50}, {"q": np.nan}, {"q": "half"}, {"q": 0.5, "method": "exact"}]
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match="must be"):
        zo.quantile([1], **arguments)


def test_any_number_of_kept_positions_is_cut_into_tiles():
    median = zo.median(da.ones((100, 5000, 5000), chunks=(100, 100, 100)), axis=0)
    assert median.shape == (5000, 5000)
    assert (median[:10, -10:].compute() == 1).all()


@pytest.mark.parametrize("form", ["stored", "blocks", "reshaped", "selected"])
@pytest.mark.parametrize("task_memory", ["64 KiB", "128 MiB"])
def test_many_quantiles_are_sorted_if_they_fit_a_task(form, task_memory):
    values, q = noise((150, 200), "f4"), np.linspace(0, 1, 101)
    values[::7, 3] = np.nan
    x = (
        da.from_array(values, (40, 70))
        if form == "blocks"
        else da.from_zarr(saved({}, values, (40, 70)))
    )
    x = {"reshaped": x[::-1].ravel(), "selected": x[x == x]}.get(form, x)
    with dask.config.set({"zarrops.task-memory": task_memory}):
        lazy = zo.quantile(x, q, skipna=True)
    assert_same(lazy.compute(), np.nanquantile(values, q))
    if form == "stored":
        assert (zo.explain(lazy).results[0].scans[0].passes == 1) is (task_memory == "128 MiB")


@pytest.mark.parametrize("dtype", ["u1", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("length", [1, 2, 3, 6, 7])
def test_many_rows_of_a_few_values(dtype, length):
    values = noise((3000, length), dtype)
    if values.dtype.kind == "f":
        signalling = (np.array(np.inf, dtype).view(f"u{values.itemsize}") + 1).view(dtype)
        for seed, odd in enumerate([np.nan, signalling, np.inf, -np.inf]):
            values[np.random.default_rng(seed).random(values.shape) < 0.1] = odd
    x, qs = saved({}, values, (1500, length)), np.linspace(0, 1, 13)
    for skipna, oracle in (True, np.nanquantile), (False, np.quantile):
        found = zo.quantile(x, qs, axis=1, method="lower", skipna=skipna).compute()
        np.testing.assert_array_equal(found, quietly(oracle, values, qs, axis=1, method="lower"))
