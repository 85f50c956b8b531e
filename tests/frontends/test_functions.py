"""A function that we do not know, between the read and a reduction."""

import gc
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops.execute.fetching import Fetcher
from tests.support.arrays import assert_same, noise, saved, stored_arrays
from tests.support.chains import PIPELINE_STEPS, assert_fused_like_stock
from tests.support.fuzzing import fuzzed

DATA = noise((24, 30, 2), "i2")


@pytest.fixture
def x():
    return da.from_zarr(saved({}, DATA, (5, 8, 2)))


def calls_and_results(build, plugin):
    """What a function was called with, in a fixed order, and what was computed."""
    calls = []

    def function(block, *others, block_info=None, **keywords):
        arrays = [(a.shape, a.dtype.str, a.tobytes()) for a in (block, *others) if np.ndim(a)]
        calls.append(repr((arrays, block_info and block_info[0], keywords)))
        return block - block.min()

    results = build(function)
    calls.clear()
    with zo.enable() if plugin else dask.config.set():
        computed = dask.compute(*results)
    return sorted(calls), computed, zo.explain(*results).results


def assert_called_as_stock(build, is_fused=None):
    stock_calls, expected, _ = calls_and_results(build, plugin=False)
    calls, computed, reports = calls_and_results(build, plugin=True)
    # After a selection we may need fewer blocks than stock does.
    assert Counter(calls) <= Counter(stock_calls) if is_fused is None else calls == stock_calls
    for ours, theirs in zip(computed, expected):
        assert_same(np.asarray(ours), np.asarray(theirs))
    if is_fused is not None:
        assert bool(reports[0].scans and not reports[0].reasons) == is_fused, reports[0]


@pytest.mark.parametrize(
    "build",
    [
        lambda x, f: [x.map_blocks(f, dtype="i2").sum(axis=0)],
        lambda x, f: [(x[3:, [9, 1, 20]] + 1).rechunk(4).map_blocks(f, dtype="i2")[2:9].max()],
        lambda x, f: [x.map_blocks(f, x[::-1].rechunk(x.chunks), 7, dtype="i2", scale=3).sum()],
        lambda x, f: [x.map_blocks(f, dtype="i2").map_blocks(f, dtype="i2").any(axis=2).sum(1)],
        lambda x, f: [(y := x.map_blocks(f, dtype="i2")).min(), (y > 5).sum(axis=1)],
        lambda x, f: [da.histogram(x.map_blocks(f, dtype="i2")[[20, 3, 4]], 5, (0, 99))[0]],
    ],
)
def test_it_is_called_once_for_each_block_with_stocks_arguments(x, build):
    assert_called_as_stock(lambda function: build(x, function), is_fused=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda y: [(y - y.max()).sum()],
        lambda y: [y.sum(), y],
        lambda y: [y[:, :9].sum(), y[:, 5:].sum()],
        lambda y: [(y[1:] - y[:-1]).sum()],
    ],
)
def test_it_is_left_to_dask_rather_than_called_twice(x, build):
    assert_called_as_stock(lambda f: build(x.map_blocks(f, dtype="i2")), is_fused=False)


@fuzzed(stored_arrays(["i8"], ["zstd"], wild=False), st.data())
def test_whatever_follows_it(stored, data):
    drawn = []

    def build(function):
        replayed = iter(list(drawn))

        def draw(strategy):
            if (value := next(replayed, draw)) is draw:
                drawn.append(value := data.draw(strategy))
            return value

        y = da.from_zarr(stored[1]).map_blocks(function, dtype="i8")
        for step in draw(st.lists(st.sampled_from(PIPELINE_STEPS), max_size=3)):
            after = step(draw, y, draw(st.integers(0, y.ndim - 1)))
            y = y if 0 in sum(after.chunks, ()) else after
        return [y.sum(axis=draw(st.integers(0, y.ndim - 1)))]

    assert_called_as_stock(build)


def test_axes_that_it_drops_and_adds(x):
    dosage = x.map_blocks(lambda block: block[..., 0] + block[..., 1], drop_axis=2, dtype="i2")
    rows = x.map_blocks(lambda block: block.max(axis=1), drop_axis=1, dtype="i2")
    pairs = x.map_blocks(lambda b: np.stack([b, -b]), new_axis=0, chunks=((2,), *x.chunks))
    for mapped in (dosage, rows, pairs):
        assert_fused_like_stock([mapped.sum(axis=0)])


def test_apply_ufunc(x):
    spread = xr.apply_ufunc(
        np.ptp,
        xr.DataArray(x, dims=["a", "b", "c"]),
        input_core_dims=[["c"]],
        kwargs={"axis": -1},
        dask="parallelized",
        output_dtypes=["i2"],
    )
    assert_fused_like_stock([spread.mean("a").data])


def test_it_may_change_its_block(x):
    def doubled(block):
        block *= 2
        return block

    lazy = (x.map_blocks(doubled, dtype="i2") - x).sum()
    with zo.enable():
        assert zo.explain(lazy).results[0].fused
        assert lazy.compute() == DATA.sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda block: block / 4,
        lambda block: block.astype("u1"),
        lambda block: np.ma.masked_less(block, 0),
        lambda block: block[:1],
        lambda block: block / 4 if block[0, 0, 0] > 0 else block,
    ],
)
@pytest.mark.parametrize("reduce", [da.max, lambda y: (y * 100).mean(axis=0)])
def test_a_block_that_is_not_as_declared_gives_stocks_answer(x, function, reduce):
    lazy = reduce(x.map_blocks(function, meta=x._meta))
    expected = lazy.compute()
    with zo.enable():
        assert zo.explain(lazy).results[0].fused
        computed = lazy.compute()
    assert (type(computed), computed.dtype) == (type(expected), expected.dtype)
    np.testing.assert_allclose(computed, expected, rtol=1e-12)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_lazy_mask_along_an_axis_is_not_taken_for_a_function(x, axis):
    """Its blocks are never as its layer declares, so the job would always be computed again."""
    index = (slice(None),) * axis
    lazy = x[(*index, da.take(x, 0, 1 - axis)[:, 0] > 0)].sum(axis)
    expected = DATA[(*index, DATA.take(0, 1 - axis)[:, 0] > 0)].sum(axis)
    with zo.enable():
        (report,) = zo.explain(lazy).results
        assert report.reasons == ("sum: it is indexed along an axis by a lazy mask",)
        assert_same(lazy.compute(), expected)


def test_falling_back_holds_no_more_blocks_than_before(plugin):
    x = da.from_zarr(saved({}, noise((240, 12), "u2"), (4, 6)))
    lazy = (x - x.mean()).map_blocks(lambda block: block[:1]).max()
    with zo.profile() as measured:
        assert lazy.compute() == pytest.approx(lazy.compute(optimize_graph=False))
    assert measured.chunks["decoded"] >= 3 * 120  # The mean twice, and the blocks once more.


def test_it_stays_a_task_if_its_source_is_overwritten(plugin):
    array = saved({}, DATA, (5, 8, 2))
    x = da.from_zarr(array)
    total = x.map_blocks(np.abs, dtype="f8").map_blocks(np.sort).sum()
    stored = da.store(x[:0:-1][:1], array, lock=False, compute=False)
    assert not zo.explain(total, stored).results[0].fused


def test_it_runs_under_the_users_handling_of_errors(x, plugin):
    lazy = x.map_blocks(lambda block: block / 0, meta=np.empty((0, 0, 0))).sum()
    assert zo.explain(lazy).results[0].fused
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        lazy.compute(scheduler="sync")


def test_it_sees_a_transposed_block_as_it_lies_in_memory(x, plugin):
    lazy = x.T.map_blocks(lambda block: block.ravel("K").reshape(block.shape)).sum(0)
    assert_same(lazy.compute(), lazy.compute(optimize_graph=False))


def test_its_error_reaches_the_caller(x, plugin):
    with pytest.raises(ZeroDivisionError):
        x.map_blocks(lambda block: 1 // 0, meta=x._meta).sum().compute()


def test_one_that_may_touch_files_stays_a_task(x, tmp_path):
    def logged(block):
        np.save(tmp_path / "last", block)
        return block

    (report,) = zo.explain(x.map_blocks(logged, dtype="i2").sum()).results
    assert report.reasons == ("sum: logged may read or write files, so it stays a task",)


def test_a_scan_that_stops_at_an_undeclared_block_leaves_no_buffers_to_the_collector(x, plugin):
    lazy = x.map_blocks(lambda block: block[:1], dtype=x.dtype).max()
    gc.collect()
    gc.disable()
    try:
        lazy.compute(scheduler="sync")
        assert not any(type(held) is Fetcher for held in gc.get_objects())
    finally:
        gc.enable()
