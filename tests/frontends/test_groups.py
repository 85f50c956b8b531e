"""xarray's groupby and resample through flox, and medians and quantiles along axes."""

from importlib.util import find_spec

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import strategies as st
from zarr.storage import MemoryStore

import dask_zarrops as zo
from tests.support.arrays import assert_same, chunk_shapes, noise, saved, stored_arrays
from tests.support.chains import assert_fused_like_stock, views
from tests.support.fuzzing import fuzzed
from tests.support.grouping import codes_for
from tests.support.stores import Watched, watched

SHAPE = (26, 5, 6)


@pytest.fixture(scope="module")
def flox():
    return pytest.importorskip("flox")


@pytest.fixture(autouse=True, scope="module")
def without_numbagg():
    """Stock would take minutes to compile it for every reduction and dtype."""
    with xr.set_options(use_numbagg=False), pytest.MonkeyPatch.context() as patch:
        patch.setattr("dask.array.reductions.HAS_NUMBAGG", False, raising=False)
        if find_spec("flox"):
            patch.setattr("flox.core.HAS_NUMBAGG", False)
        yield


def dataset(chunks, store=None):
    cube = np.where(noise(SHAPE, "?"), np.nan, noise(SHAPE, "f8"))
    cube[:, 0, :2] = cube[:4] = np.nan
    variables = {"a": cube, "n": noise(SHAPE, "i2", 1), "single": cube.astype("f4")}
    times = pd.date_range("2001-01-01", periods=29, freq="23D").delete([7, 8, 9])
    ds = xr.Dataset(
        {name: (("time", "y", "x"), v) for name, v in variables.items()}, {"time": times}
    )
    store = store or MemoryStore()
    ds.to_zarr(store, encoding={name: {"chunks": chunks} for name in variables}, consolidated=False)
    zones = np.where(codes_for(SHAPE[1:], 0, 4) == 2, np.nan, codes_for(SHAPE[1:], 0, 4))
    return xr.open_zarr(store, consolidated=False).assign_coords(
        zone=(("y", "x"), zones), x=np.arange(6)
    )


VARIABLES = [
    lambda ds: ds.a,
    lambda ds: ds.single,
    lambda ds: ds.n,
    lambda ds: ds.n > 0,
    lambda ds: ds.a.where(ds.n > 0).transpose("y", "x", "time"),
    lambda ds: ds[["a", "n"]].isel(time=slice(2, None)),
]
GROUPINGS = [
    lambda v: v.groupby("time.month"),
    lambda v: v.groupby("time.season"),
    lambda v: v.groupby("time.year"),
    lambda v: v.groupby("zone"),
    lambda v: v.groupby(["time.year", "time.month"]),
    lambda v: v.groupby_bins("x", [0, 2, 2.5, 4]),
    lambda v: v.resample(time="MS"),
    lambda v: v.resample(time="QS"),
]
REDUCTIONS = [
    *((name, {}) for name in ("sum", "mean", "var", "std", "min", "max", "count")),
    *((name, {"skipna": False}) for name in ("sum", "mean", "std", "max")),
    ("sum", {"min_count": 2}),
    ("var", {"ddof": 1}),
]


@fuzzed(
    chunk_shapes(3),
    st.sampled_from(VARIABLES),
    st.sampled_from(GROUPINGS),
    st.sampled_from(REDUCTIONS),
    st.sampled_from([None, "map-reduce", "cohorts"]),
)
def test_random_xarray_groupings(chunks, variable, grouping, reduction, method):
    pytest.importorskip("flox")
    result = getattr(grouping(variable(dataset(chunks))), reduction[0])(
        method=method, **reduction[1]
    )
    arrays = result.values() if isinstance(result, xr.Dataset) else [result]
    assert_fused_like_stock([array.data for array in arrays])


@fuzzed(
    st.sampled_from(VARIABLES[:3]),
    st.sampled_from(GROUPINGS),
    st.sampled_from(
        [
            *REDUCTIONS,
            ("median", {}),
            ("median", {"skipna": False}),
            ("quantile", {"q": 0.3}),
            ("quantile", {"q": [0.1, 1]}),
        ]
    ),
)
def test_groups_that_lie_within_blocks(variable, grouping, reduction):
    pytest.importorskip("flox")
    array = variable(dataset((3, 2, 4)))
    whole = {dim: -1 for one in grouping(array).groupers for dim in one.group.dims}
    array = array.copy(data=array.variable.chunk(whole).data)
    result = getattr(grouping(array), reduction[0])(**reduction[1])
    assert_fused_like_stock([result.data], of_singles=array.dtype == np.float32)


@pytest.mark.parametrize("func", ["nansum", "nanvar", "nanmax"])
@pytest.mark.parametrize("method", ["map-reduce", "cohorts"])
def test_labels_that_are_too_scattered_to_sort(flox, tmp_path, func, method):
    size = 200_000
    zarr.create_array(tmp_path, data=noise((2, size), "f8"), chunks=(2, size // 4))
    labels = np.random.default_rng(0).integers(-1, 9, size) + np.arange(size) // (size // 2) * 10
    options = {"expected_groups": np.arange(20), "fill_value": -1, "method": method}
    result, _ = flox.groupby_reduce(da.from_zarr(tmp_path), labels, func=func, **options)
    assert_fused_like_stock([result], decodes_as_explained=True)


@pytest.mark.parametrize("groups", [127, 128, 129, 32_767, 32_768])
@pytest.mark.parametrize("method", ["map-reduce", "blockwise"])
def test_the_last_group_that_a_narrow_code_can_hold(flox, groups, method):
    """The first block's codes fit a byte, and some values are in no group."""
    labels = np.arange(groups, dtype=float).repeat(3)
    labels[1::6] = np.nan
    x = da.from_zarr(saved({}, noise((2, labels.size), "f8"), (2, 3 * max(50, groups // 4))))
    result, _ = flox.groupby_reduce(x, labels, func="nansum", method=method)
    assert_fused_like_stock([result])


def test_graphs_made_for_numbagg(flox, monkeypatch):
    pytest.importorskip("numbagg")

    def results(array):
        months = array.groupby("time.month")
        grouped = [getattr(months, name)(**options) for name, options in REDUCTIONS]
        return [result.data for result in (*grouped, array.chunk(time=-1).quantile(0.9, "time"))]

    array = dataset((3, 2, 4)).a
    expected = [lazy.compute() for lazy in results(array)]  # flox names ignore ddof.
    monkeypatch.setattr("flox.core.HAS_NUMBAGG", True)
    monkeypatch.setattr("dask.array.reductions.HAS_NUMBAGG", True, raising=False)
    with xr.set_options(use_numbagg=True), zo.enable():
        for lazy, wanted in zip(results(array), expected, strict=True):
            assert zo.explain(lazy).results[0].fused
            np.testing.assert_allclose(lazy.compute(), wanted, atol=1e-9)


def test_a_small_part_of_a_result_reads_no_more_than_on_stock(flox):
    array = dataset((1, 5, 6), store := Watched()).a
    parts = [
        array.resample(time="QS").median().isel(time=2),
        array.groupby("time.year").mean(method="cohorts").isel(year=1, y=[1, 0]),
        array.median(("y", "x")).isel(time=9),
        array.mean(("y", "x")).isel(time=[5, 9]),
    ]
    for part in parts:
        store.reset()
        expected, reads = part.compute(), sum(store.gets.values())
        store.reset()
        with zo.enable():
            xr.testing.assert_allclose(part.compute(), expected)
        assert 0 < sum(store.gets.values()) <= reads
    assert zo.explain(parts[0].data).results[0].fused
    for others in ([array.mean().data], []):
        wanted = parts[2] if others else array.median(("y", "x"))[1:]
        assert all(result.fused for result in zo.explain(wanted.data, *others).results)


def test_a_fill_that_widens_an_extreme_is_stocks(flox, plugin):
    x = da.from_zarr(saved({}, np.arange(5, 9, dtype="u1"), (2,)))
    options = {"fill_value": np.nan, "min_count": 0, "expected_groups": np.arange(3)}
    result, _ = flox.groupby_reduce(x, np.array([1, 1, 2, 2]), func="min", **options)
    assert_same(result.compute(), result.compute(optimize_graph=False))


def test_resampling_block_by_block(flox):
    array = dataset((3, 2, 4)).a.chunk(time=xr.groupers.TimeResampler("YS"))
    assert_fused_like_stock([array.resample(time="QS").mean(method="blockwise").data])
    assert_fused_like_stock([array.resample(time="QS").median().data])


@pytest.mark.parametrize("method", ["map-reduce", "cohorts", "blockwise"])
@pytest.mark.parametrize(
    "options",
    [
        {"func": "nanmax", "fill_value": -5},
        {"func": "sum", "fill_value": 9, "min_count": 2},
        {"func": "any", "fill_value": False},
        {"func": "count", "fill_value": -1},
    ],
)
def test_floxs_own_function_with_fills_and_absent_groups(flox, method, options):
    data = noise((4, 12), "?" if options["func"] == "any" else "i4")
    by = np.array([3, 3, 0, 0, 1, 9, 9, 1, 4, 6, 6, 6])
    x = da.from_zarr(saved({}, data, (2, 4)))
    result, _ = flox.groupby_reduce(x, by, expected_groups=np.arange(8), method=method, **options)
    assert_fused_like_stock([result])


def test_labels_that_dask_computes(flox):
    x, by = da.from_zarr(saved({}, noise((4, 12), "f8"), (2, 4))), da.arange(12, chunks=4) % 5
    result, _ = flox.groupby_reduce(x, by, expected_groups=np.arange(6), func="mean", fill_value=0)
    assert_fused_like_stock([result])


def test_what_does_not_match_is_left_with_a_reason(flox, plugin):
    x, by = da.from_zarr(saved({}, noise((4, 12), "f8"), (2, 4))), np.arange(12) % 3
    own = flox.Aggregation("sum", chunk="max", combine="max", fill_value=-np.inf)
    cases = {
        "caller's own": flox.groupby_reduce(x, by, func=own),
        "not one that can be fused": flox.groupby_reduce(x, by, func="argmax"),
        "not known beforehand": flox.groupby_reduce(x, da.from_array(by, 4), func="sum"),
        "not reduced": flox.groupby_reduce(
            x, np.tile(by, (4, 1)), func="sum", axis=1, fill_value=0
        ),
    }
    for words, (result, _) in cases.items():
        (report,) = zo.explain(result).results
        assert not report.fused
        assert words in report.reasons[0]
        assert_same(result.compute(), result.compute(optimize_graph=False))


def test_a_dataset_is_read_once(flox, plugin):
    if dask.__version__ == "2025.4.0":
        pytest.skip("that Dask hands each Dataset to the hook separately")
    ds = dataset((3, 5, 6), store := Watched())
    store.reset()
    dask.compute(ds.groupby("time.month").mean(), ds.groupby("time.month").std())
    assert store.passes == 1


QUANTILES = [
    *(
        lambda x, axis, keepdims, f=f: f(x, axis, keepdims=keepdims)
        for f in (da.median, da.nanmedian)
    ),
    *(
        lambda x, axis, keepdims, f=f, q=q, m=m: f(x, q, axis, method=m, keepdims=keepdims)
        for f in (da.quantile, da.nanquantile)
        for q, m in [(0.9, "linear"), ([0, 0.33, 1], "linear"), (0.4, "nearest"), ([0.5], "hazen")]
    ),
]


@fuzzed(stored_arrays(["u1", "i4", "f4", "f8"], ("zstd",), False), st.data())
def test_random_quantiles(drawn, data):
    values, array = drawn
    if values.dtype.kind == "f":
        array[...] = np.where(noise(values.shape, "?", 2), np.nan, values)
    x = data.draw(views(da.from_zarr(array)))
    axes = data.draw(st.lists(st.integers(0, x.ndim - 1), min_size=1, unique=True))
    result = data.draw(st.sampled_from(QUANTILES))(x, tuple(axes), data.draw(st.booleans()))
    assert_fused_like_stock([result], of_singles=x.dtype == np.float32)


@pytest.mark.parametrize("name", ["a", "n", "single"])
def test_xarrays_medians_and_quantiles_read_once(name):
    array = dataset((3, 5, 6), store := Watched())[name]
    whole = array.drop_vars("zone").chunk(time=-1, y=2)
    for result in (
        array.median("time"),
        whole.quantile(0.9, "time"),
        whole.quantile([0.1, 0.5], ("time", "x"), skipna=False),
    ):
        assert_fused_like_stock([result.data], of_singles=name == "single")
        store.reset()
        with zo.enable():
            result.compute()
        assert store.passes == 1


def test_a_neighbour_of_no_weight_may_be_infinite():
    x, _ = watched(np.array([[1, 2, np.inf], [-np.inf, 5, 6]], "f4"), (1, 2))
    assert_fused_like_stock([da.nanquantile(da.from_zarr(x), 0.5, axis=1)])


def test_weighted_quantiles_are_left_alone():
    x = da.from_zarr(saved({}, noise((3, 4), "f8"), (2, 2)))
    if "weights" not in da.quantile.__code__.co_varnames or dask.__version__ < "2026":
        pytest.skip("this Dask cannot take weights")
    result = da.quantile(x, 0.5, 1, method="inverted_cdf", weights=np.arange(4))
    assert "weights" in zo.explain(result).results[0].reasons[0]


@pytest.mark.parametrize("by", ["time.month", "time.season", "time.dayofweek"])
@pytest.mark.parametrize("task_memory", ["80 KiB", "1 MiB"])  # One month fits, or a year does.
def test_grouped_quantiles_of_maps_take_some_groups_in_each_task(flox, by, task_memory):
    values = noise((730, 9, 11), "f8")
    values[5:50, 2] = np.nan
    maps = da.from_zarr(saved(MemoryStore(), values, (4, 9, 11)))
    array = xr.DataArray(maps, {"time": pd.date_range("2001", periods=730)}, ("time", "y", "x"))
    groups = array.chunk(time=-1).groupby(by)
    results = [groups.median().data, groups.quantile([0.1, 0.7], skipna=False)[:, 1:].data]
    with dask.config.set({"zarrops.task-memory": task_memory, "zarrops.batch-size": "64 KiB"}):
        for result in results:
            assert_fused_like_stock([result], decodes_as_explained=True)
        with zo.enable(), zo.profile() as measured:
            results[0].compute()
    if by == "time.month":
        assert not measured.bytes.get("spilled")
        assert measured.bytes["decoded"] < 1.5 * values.nbytes


@pytest.mark.parametrize("function", ["median", "nanmedian", "quantile", "nanquantile"])
def test_a_quantile_without_axes_has_stocks_type(function):
    x = da.from_zarr(saved({}, np.arange(40.0), (8,)))
    lazy = getattr(da, function)(x, *[0.3] * function.endswith("quantile"), axis=0)
    expected = lazy.compute()
    with zo.enable():
        assert zo.explain(lazy).results[0].fused
        found = lazy.compute()
    assert (type(found), found) == (type(expected), pytest.approx(expected))
