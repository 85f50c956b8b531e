"""The steps that follow a small result, which are done on the whole of it."""

from itertools import combinations

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from dask.callbacks import Callback
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops.config import current_settings
from dask_zarrops.frontends.graph.choosing.chooser import decide
from tests.support.arrays import assert_same, noise, saved
from tests.support.fuzzing import fuzzed
from tests.support.stores import watched

DAYS = 300
VALUES = noise((DAYS, 6, 4), "i2")


def daily(days_in_a_block=1):
    """A small result with many tiny blocks."""
    x = da.from_zarr(saved({}, VALUES, (30, 2, 4)))
    return x.rechunk({0: days_in_a_block}).sum(axis=1)


def labelled(series):
    return xr.DataArray(series, dims=["time", "channel"])


@pytest.mark.parametrize(
    "after",
    [
        lambda s: labelled(s / 2).rolling(time=30, center=True).mean().data,
        lambda s: da.pad(s, ((5, 2), (0, 0)), constant_values=7).rechunk(100),
        lambda s: da.stack([s, -s], axis=1)[::-1].rechunk(-1),
        lambda s: da.concatenate([s, da.zeros((9, 4)), s / 2]).rechunk(50),
        lambda s: (s[:, None, 2] * 2).rechunk(-1),
    ],
)
def test_moves_after_a_small_result_take_a_task_each(after):
    lazy = after(daily())
    expected = lazy.compute()
    with zo.enable():
        (report,) = zo.explain(lazy).results
        assert_same(lazy.compute(), expected)
    assert report.fused
    assert report.tasks_after < DAYS


@pytest.mark.parametrize(
    ("part", "stocks_chunks"), [(np.s_[:40], 6), (np.s_[7, 1], 3), (np.s_[[3, 1, 2]], 3)]
)
def test_a_part_reads_no_more_than_on_stock(plugin, part, stocks_chunks):
    lazy = (daily()[part] + 1).rechunk(-1)
    with zo.profile() as measured:
        assert_same(np.asarray(lazy.compute()), np.asarray(VALUES.sum(axis=1)[part] + 1))
    assert measured.chunks["decoded"] <= stocks_chunks


@pytest.mark.parametrize(
    "then",
    [lambda r: r.sum(axis=0), lambda r: (r + 1).max(), da.std, lambda r: r.cumsum(0).max(axis=0)],
)
def test_a_result_that_is_also_reduced_is_read_once(plugin, then):
    array, store = watched(VALUES, (30, 6, 4))
    lazy = da.from_zarr(array).sum(axis=1)
    assert zo.explain(lazy, then(lazy)).results[0].scans
    found = dask.compute(lazy, then(lazy))
    assert store.passes == 1
    assert_same(found[0], VALUES.sum(axis=1))
    np.testing.assert_allclose(found[1], then(da.from_array(found[0])).compute())


@pytest.mark.parametrize(("task_memory", "is_fused"), [("64 KiB", True), ("1 MiB", False)])
def test_only_a_small_result_waits_for_a_reduction_of_itself(task_memory, is_fused):
    calls = da.from_zarr(saved({}, noise((4000, 10, 2), "i1"), (100, 10, 2))).sum(axis=2)
    spread = abs(calls - calls.mean()).max()
    with dask.config.set({"zarrops.task-memory": task_memory}):
        keys = [calls.__dask_keys__(), spread.__dask_keys__()]
        decisions = decide(spread.dask, keys, current_settings())
    assert calls.name in decisions.fusions
    assert (spread.name in decisions.fusions) == is_fused


def test_one_element_of_a_whole_result_is_a_scalar(plugin):
    series = daily()
    _, element = dask.compute(series, series[7, 1])
    assert type(element) is np.int64
    assert element == VALUES[7, :, 1].sum()


@st.composite
def moved(draw, series):
    for _ in range(draw(st.integers(1, 4))):
        axis = draw(st.integers(0, series.ndim - 1))
        index = (*[slice(None)] * axis, draw(st.slices(series.shape[axis])))
        width = [(draw(st.integers(0, 3)), 1) if a == axis else (0, 0) for a in range(series.ndim)]
        choices = [
            series[index],
            series[None],
            series.rechunk({axis: 17}),
            da.concatenate([series, series * 0.5], axis),
            da.stack([series, series + 1], axis),
            da.pad(series, width, constant_values=3),
            series.T,
            da.swapaxes(series, 0, axis),
            series - series.max(axis=axis, keepdims=True),
            series * series.any(),
        ]
        after = choices[draw(st.integers(0, len(choices) - 1))]
        series = after if after.size else series
    return series


@fuzzed(st.data(), st.booleans())
def test_any_moves_give_stocks_values(data, is_also_wanted):
    series = daily(25)
    results = [data.draw(moved(series)), *[series] * is_also_wanted]
    expected = dask.compute(*results, optimize_graph=False)
    with zo.enable(), dask.config.set({"zarrops.batch-size": "32 MiB"}):
        for ours, stocks in zip(dask.compute(*results), expected):
            assert_same(ours, stocks)


def by_week(series):
    return labelled(series).groupby(xr.DataArray(np.arange(DAYS) // 7 % 9, dims="time"))


REDUCTIONS = {
    "mean": lambda s: s.mean(axis=0),
    "std": lambda s: da.nanstd(s, axis=1, ddof=1),
    "extremes": lambda s: s.T.max(axis=1, keepdims=True) - s.min(),
    "count": lambda s: (s > 3).sum(),
    "argmax": lambda s: s.T.argmax(axis=1),
    "histogram": lambda s: da.histogram(s, 5, (-50, 50))[0],
    "anomaly": lambda s: abs(s - s.mean(axis=0)).max(axis=1).sum(),
    "groups": lambda s: by_week(s).mean().data,
    "chain": lambda s: by_week(s).max().std("channel").data,
}


@pytest.mark.parametrize("min_compile", [0, "1 GiB"])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_of_a_small_result_take_a_few_tasks_each(name, min_compile):
    series = daily(4)
    results = series, REDUCTIONS[name](series)
    expected, tasks = dask.compute(*results), []
    with zo.enable(), dask.config.set({"zarrops.min-compile-size": min_compile}):
        with Callback(pretask=lambda key, *_: tasks.append(key)):
            found = dask.compute(*results)
        assert not zo.explain(*results).results[1].reasons
        assert zo.explain(dask.delayed(np.sum)(results[1])).results[0].scans
    assert len(tasks) < DAYS / 4
    assert type(found[1]) is type(expected[1])
    for ours, stocks in zip(found, expected):
        np.testing.assert_allclose(ours, stocks, strict=True)


def test_xarrays_objects_are_gathered_from_wholes_and_share_no_memory():
    series = labelled(daily(4))
    unfused = xr.DataArray(da.ones(5, chunks=2), dims="other")
    results = series, xr.Dataset({"a": series, "b": series, "c": unfused, "d": series.max()})
    expected, tasks = dask.compute(*results), []
    with zo.enable(), Callback(pretask=lambda key, *_: tasks.append(key)):
        array, dataset = dask.compute(*results)
    assert len(tasks) < DAYS / 4
    xr.testing.assert_identical(array, expected[0])
    xr.testing.assert_identical(dataset, expected[1])
    for one, other in combinations([array, dataset.a, dataset.b], 2):
        assert not np.shares_memory(one.values, other.values)


@pytest.mark.parametrize(
    "after",
    [
        lambda s: s.T,
        lambda s: s.T.rechunk(-1),
        lambda s: (s.T * 2).rechunk((2, 60)),
        lambda s: s.rechunk(50).T + 1,
        lambda s: da.concatenate([s.T, s.T]),
        lambda s: s.T.T.rechunk(-1),
    ],
)
def test_a_function_gets_blocks_in_stocks_memory_order(after):
    def is_in_c_order(block):
        return np.full(block.shape, block.flags.c_contiguous)

    lazy = after(daily(25))
    results = lazy, lazy.map_blocks(is_in_c_order, dtype=bool)
    expected = dask.compute(*results)
    with zo.enable():
        values, orders = dask.compute(*results)
    assert_same(orders, expected[1])
    assert_same(values, expected[0])
    assert values.flags.c_contiguous


@pytest.mark.parametrize("lie", [np.ma.masked_less(np.arange(4), 2), np.arange(4) / 2])
def test_an_operand_that_is_not_as_declared_gives_stocks_answer(lie):
    series = daily(10)
    operand = da.from_delayed(dask.delayed(lie), (4,), "i8")
    results = series, (series * operand).sum(axis=0)
    expected = dask.compute(*results)[1]
    with zo.enable():
        found = dask.compute(*results)[1]
    assert (type(found), found.tolist()) == (type(expected), expected.tolist())


def test_a_long_chain_of_steps_stays_whole(plugin):
    series = lazy = daily()
    for _ in range(300):
        lazy = (lazy + series).T.T
    assert zo.explain(lazy).results[0].tasks_after < 10 * DAYS
    assert_same(lazy.compute(), 301 * VALUES.sum(axis=1))
