"""Steps along an axis: rolling windows, running totals, rims, positions of extremes and trends."""

import operator
import warnings
from itertools import cycle, product
from math import inf

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from dask.array.lib.stride_tricks import sliding_window_view
from dask.array.reductions import cumreduction
from dask.callbacks import Callback

import dask_zarrops as zo
from dask_zarrops.planner.costs import comparison
from tests.support.arrays import assert_same, noise, saved
from tests.support.chains import assert_fused_like_stock
from tests.support.stores import watched

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Stock's, of slices of NaN.

SHAPE, CHUNKS = (90, 6, 20), (4, 3, 20)
MIN_COMPILES = [0, "1 GiB"]
BOTH_BACK_ENDS = pytest.mark.parametrize("min_compile", MIN_COMPILES, ids=["compiled", "generic"])


def cases(in_turn, **options):
    """Every combination of the options, each with the next of the values ``in_turn``."""
    ((name, values),) = in_turn.items()
    rows = [(*row, value) for row, value in zip(product(*options.values()), cycle(values))]
    return pytest.mark.parametrize([*options, name], rows, ids=str)


@pytest.fixture(autouse=True)
def in_many_tasks(monkeypatch):
    monkeypatch.setattr(comparison, "_NEGLIGIBLE", inf)
    with dask.config.set({"zarrops.batch-size": "32 KiB"}):
        yield


def with_gaps(dtype="f8", seed=0):
    values = noise(SHAPE, dtype, seed)
    if values.dtype.kind == "f":
        values[np.random.default_rng(seed).random(SHAPE) < 0.1] = np.nan
        values[:, 1, 2], values[20:50, 4], values[:3, 0] = np.nan, np.nan, np.nan
    return values


def labelled(values, chunks=CHUNKS):
    places = {
        "time": pd.date_range("2001", periods=len(values)),
        "lat": np.linspace(0, 1, values.shape[1]) ** 2,
        "lon": np.arange(float(values.shape[2])),
    }
    return xr.DataArray(da.from_zarr(saved({}, values, chunks)), places, list(places))


def assert_blocks_like_stock(lazy, step):
    with warnings.catch_warnings(action="ignore"):
        expected = lazy.compute(optimize_graph=False)
    assert any(step in text for text in zo.explain(lazy).results[0].blocks_read), zo.explain(lazy)
    with zo.enable():
        found = lazy.compute()
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def assert_step_like_stock(array, step):
    """Before reductions along and across its axis, and as blocks."""
    assert_fused_like_stock([array.max("time").data], decodes_as_explained=True)
    assert_fused_like_stock([array.sum("lat").data], decodes_as_explained=True)
    assert_blocks_like_stock(array.data, step)


ROLLINGS = [
    {"time": 11},
    {"time": 6, "center": True, "min_periods": 2},
    {"lon": 3, "center": True, "min_periods": 1},
]
STEPS_THAT_ROUND = {
    "rolling mean": lambda array: array.rolling(time=30, min_periods=5).mean(),
    "rolling std": lambda array: array.rolling(time=7).std(),
    "running total": lambda array: array.cumsum("time"),
    "running total by a tree": lambda array: array.copy(
        data=da.nancumsum(array.data, 0, method="blelloch")
    ),
    "mean along the last axis": lambda array: array.mean("lon"),
    "sum along another": lambda array: array.sum("lat"),
    "spread": lambda array: array.std("lat"),
    "coarsening": lambda array: array.coarsen(lat=20, lon=2).mean(),
}


@cases(
    name=["sum", "mean", "var", "std", "min", "max", "count"],
    use_bottleneck=[False, True],
    min_compile=MIN_COMPILES,
    in_turn={"options": ROLLINGS},
)
def test_xarrays_rolling(min_compile, use_bottleneck, name, options):
    if use_bottleneck:
        pytest.importorskip("bottleneck")
    with xr.set_options(use_bottleneck=use_bottleneck):
        rolled = getattr(labelled(with_gaps()).rolling(**options), name)()
    with dask.config.set({"zarrops.min-compile-size": min_compile}):
        if use_bottleneck and name == "std":  # Its own rounding errors show after the root.
            rolled = rolled**2
        assert_step_like_stock(rolled, "rolling")


@pytest.mark.parametrize("dtype", ["u1", "i8"])
@pytest.mark.parametrize("name", ["sum", "mean", "std", "max", "count"])
def test_rolling_values_that_have_no_nan(dtype, name):
    array = labelled(with_gaps(dtype))
    with xr.set_options(use_bottleneck=False):
        rolled = getattr(array.rolling(time=5, min_periods=3), name)()
    assert_fused_like_stock([(rolled + array).max("time").data], of_singles=True)


@cases(
    name=["sum", "nansum", "mean", "nanmean", "var", "nanstd", "min", "nanmax", "any", "all"],
    min_compile=MIN_COMPILES,
    in_turn={"window": [(0, 9), (0, 90), (2, 4), (0, 1), (0, 5)]},
)
def test_sliding_windows(min_compile, name, window):
    axis, length = window
    x = da.from_zarr(saved({}, with_gaps().round(), CHUNKS))
    rolled = getattr(da, name)(abs(sliding_window_view(x, length, axis)), axis=-1)
    with dask.config.set({"zarrops.min-compile-size": min_compile}):
        assert_fused_like_stock([da.nansum(rolled, axis=1)], decodes_as_explained=True)
        assert_blocks_like_stock(rolled, "rolling")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("step", STEPS_THAT_ROUND)
def test_a_value_that_is_computed_twice_has_the_same_bits(plugin, step, dtype):
    """``r == r.max()`` relies on that. The two may be computed in other boxes, and on other back ends."""
    values = 280 + np.random.default_rng(0).standard_normal((90, 40, 60)).astype(dtype)
    values[::7, 3], values[40:45, :, 5] = np.nan, np.nan
    result = STEPS_THAT_ROUND[step](labelled(values, (10, 40, 60)))
    with dask.config.set({"zarrops.min-compile-size": 0}):
        greatest = result.max("time").values
    with dask.config.set({"zarrops.batch-size": "1 MiB"}):
        np.testing.assert_array_equal(result.max("time").values, greatest)
        np.testing.assert_array_equal(result[:, 1:2].max("time").values, greatest[1:2])
        assert ((result == result.max("time")).any("time").values == (greatest == greatest)).all()
        # The blocks as a result of their own, and as the input of a function that we do not know.
        for blocks in (result.data, result.data.map_blocks(lambda block, block_id=None: block)):
            found, ours = dask.compute(blocks, result.max("time").data)
            np.testing.assert_array_equal(np.nanmax(found, axis=0), ours)


@BOTH_BACK_ENDS
@pytest.mark.parametrize("use_bottleneck", [False, True])
@pytest.mark.parametrize("name", ["mean", "var"])
@pytest.mark.parametrize("outlier", [np.inf, 1e300, np.nan])
@pytest.mark.parametrize("series", [2, 16])
def test_an_outlier_reaches_only_its_own_windows(
    plugin, min_compile, use_bottleneck, name, outlier, series
):
    if use_bottleneck:
        pytest.importorskip("bottleneck")
    values = 1e6 + np.random.default_rng(0).random((5000, 1, series))
    expected = getattr(np, name)(np.lib.stride_tricks.sliding_window_view(values, 7, 0), -1)
    values[100] = outlier
    with (
        xr.set_options(use_bottleneck=use_bottleneck),
        dask.config.set({"zarrops.min-compile-size": min_compile}),
    ):
        found = getattr(labelled(values, (2500, 1, series)).rolling(time=7), name)().values[6:]
    reached = np.isin(np.arange(len(found)), range(94, 101))
    np.testing.assert_allclose(found[~reached], expected[~reached], rtol=1e-8)
    assert not (found[reached] < 1e299).any()


def test_a_window_costs_one_read_of_each_chunk(plugin):
    array, store = watched(with_gaps(), CHUNKS)
    rolled = sliding_window_view(da.from_zarr(array), 40, 0).mean(axis=-1).max(axis=0)
    rolled.compute()
    assert (store.passes, len(store.gets)) == (1, 23 * 2)


def test_long_windows_are_cut_across_to_fit_a_task():
    maps = zarr.create_array({}, shape=(4000, 720, 1440), chunks=(10, 720, 1440), dtype="f4")
    rolled = sliding_window_view(da.from_zarr(maps), 60, 0, automatic_rechunk=False).mean(axis=-1)
    with dask.config.set({"zarrops.batch-size": "32 MiB", "zarrops.task-memory": "256 MiB"}):
        (scan,) = zo.explain(rolled.max(axis=0)).results[0].scans
    assert 60 * 4 * 720 * 1440 > 128 << 20
    assert scan.bytes_per_task < 2 * (256 << 20)
    assert scan.bytes_to_read <= 5 * maps.nbytes


@cases(
    name=["cumsum", "nancumsum", "cumprod", "nancumprod"],
    method=["sequential", "blelloch"],
    min_compile=MIN_COMPILES,
    in_turn={"line": [("f8", 0), ("u1", 0), ("f8", 2), ("?", 1), ("f8", 0)]},
)
def test_running_totals(min_compile, method, name, line):
    dtype, axis = line
    values = with_gaps(dtype)
    x = da.from_zarr(saved({}, 1 + values / 500 if dtype == "f8" else values, CHUNKS))
    totals = getattr(da, name)(x, axis, method=method)
    with dask.config.set({"zarrops.min-compile-size": min_compile}):
        for result in da.nanmax(totals, axis=0), da.nanmin(totals[::-7], axis=2):
            assert_fused_like_stock([result], decodes_as_explained=True)


@BOTH_BACK_ENDS
@pytest.mark.parametrize("function", [da.cumsum, da.nancumsum])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_running_sum_has_stocks_signs_of_zero(min_compile, function, axis):
    values = np.random.default_rng(0).choice([-0.0, 0.0, np.nan], (8, 8), p=[0.9, 0.05, 0.05])
    totals = function(da.from_zarr(saved({}, values, (3, 3))), axis)
    with dask.config.set({"zarrops.min-compile-size": min_compile}):
        assert_fused_like_stock([da.signbit(totals).sum(axis=1 - axis)])


@BOTH_BACK_ENDS
def test_a_running_sum_is_stocks_to_the_last_bit(min_compile):
    totals = da.from_zarr(saved({}, noise((500, 1, 30), "f4"), (7, 1, 30))).cumsum(0).max(axis=1)
    expected = totals.compute()
    with zo.enable(), dask.config.set({"zarrops.min-compile-size": min_compile}):
        assert zo.explain(totals).results[0].fused
        assert_same(totals.compute(), expected)


@pytest.mark.parametrize(
    ("shape", "chunks", "settings", "is_fused"),
    [
        ((10**8,), (10**7,), {"num_workers": 1}, True),
        ((10**8,), (10**7,), {"num_workers": 2}, False),
        ((1000, 500, 500), (10, 500, 500), {"num_workers": 2}, True),
        ((1000, 500, 500), (10, 500, 500), {"num_workers": 16}, False),
        ((1000, 500, 500), (100, 500, 500), {"scheduler": "distributed"}, False),
        ((1000, 500, 500), (100, 100, 100), {"scheduler": "distributed"}, True),
        ((1000, 500, 500), (100, 100, 100), {"num_workers": 16}, True),
    ],
)
def test_a_running_total_is_left_to_stock_if_it_would_keep_one_of_many_threads_busy(
    shape, chunks, settings, is_fused
):
    x = da.from_zarr(zarr.create_array({}, shape=shape, chunks=chunks, dtype="f4"))
    with dask.config.set(settings | {"zarrops.batch-size": "32 MiB"}):
        (report,) = zo.explain(x.cumsum(0).max(0)).results
    assert report.fused == is_fused
    reason = "max: its running state would leave too much of the array to one thread"
    assert list(report.reasons) == ([] if is_fused else [reason])


def test_a_running_sum_of_whole_series_is_read_as_blocks():
    assert_blocks_like_stock(labelled(with_gaps(), (90, 3, 5)).cumsum("time").data, "cumsum")


@BOTH_BACK_ENDS
@pytest.mark.parametrize("name", ["ffill", "bfill"])
@pytest.mark.parametrize("limit", [None, 2, 13])
def test_filling_gaps(min_compile, name, limit):
    pytest.importorskip("bottleneck")
    with (
        xr.set_options(use_bottleneck=True, use_numbagg=False),
        dask.config.set({"zarrops.min-compile-size": min_compile}),
    ):
        filled = getattr(labelled(with_gaps()), name)("time", limit)
        for result in filled.sum("time"), filled.mean("lon"):
            assert_fused_like_stock([result.data], decodes_as_explained=True)


STEPS_ALONG = {
    "rolling": lambda u: u.rolling(time=9, center=True, min_periods=1).mean(),
    "cumsum": lambda u: u.cumsum("time"),
    "differentiate": lambda u: u.differentiate("lat"),
}
NEIGHBOURS = {
    "itself": lambda u: u.rolling(time=3).max(),
    "another axis": lambda u: u.rolling(lat=2).sum(),
    "anomaly": lambda u: u - u.mean("time"),
    "zonal mean": lambda u: u.mean("lon"),
    "difference": lambda u: u.diff("time"),
    "list": lambda u: u.isel(time=[80, 3, 4, 40, 41, 42, 43, 44, 45, 46]),
    "flip": lambda u: u.isel(time=slice(None, None, -1)),
    "points": lambda u: u.isel(lat=xr.Variable("p", [0, 5, 0]), lon=xr.Variable("p", [3, 19, 4])),
}


@pytest.mark.parametrize("other", NEIGHBOURS)
@pytest.mark.parametrize("name", ["rolling", "cumsum"])
def test_each_step_before_and_after_others(name, other):
    u, step, neighbour = labelled(with_gaps()), STEPS_ALONG[name], NEIGHBOURS[other]
    for chain in step(neighbour(u)), neighbour(step(u)):
        assert_fused_like_stock([chain.std("time").data], decodes_as_explained=True)


@pytest.mark.parametrize("by", ["time.month", "time.dayofweek"])
@pytest.mark.parametrize("name", STEPS_ALONG)
def test_each_step_before_groups(name, by):
    pytest.importorskip("flox")
    grouped = STEPS_ALONG[name](labelled(with_gaps())).groupby(by).max()
    assert_fused_like_stock([grouped.data], decodes_as_explained=True)


@pytest.mark.parametrize("name", STEPS_ALONG)
def test_each_step_in_the_functions(tmp_path, name):
    lazy = STEPS_ALONG[name](labelled(with_gaps()))
    np.testing.assert_allclose(zo.max(lazy, axis="time", skipna=True), lazy.max("time"))
    zo.to_zarr(lazy, tmp_path)
    np.testing.assert_allclose(zarr.open_array(tmp_path)[:], lazy, atol=1e-9)


def test_a_rolling_mean_saved_over_its_source(plugin, tmp_path):
    array = saved(tmp_path, noise(SHAPE, "f8"), CHUNKS)
    with xr.set_options(use_bottleneck=False):
        rolling = xr.DataArray(da.from_zarr(array)).rolling(dim_0=3, min_periods=1).mean().data
    expected = rolling.compute(optimize_graph=False)
    zo.to_zarr(rolling, array)
    np.testing.assert_allclose(array[:], expected)


def blurred(block):
    return sum(np.roll(block, shift, axis) for shift in (-1, 1) for axis in range(block.ndim))


@cases(
    boundary=["none", "reflect", "nearest", "periodic", 7],
    in_turn={"depth": [{1: 3, 2: 1}, 1, {0: 2}]},
)
def test_rims(boundary, depth):
    x = da.from_zarr(saved({}, noise((24, 18, 15), "i4"), (4, 6, 5)))
    filtered = x.map_overlap(blurred, depth, boundary)
    assert_fused_like_stock([filtered.max(axis=0)], decodes_as_explained=True)
    assert_fused_like_stock([da.overlap.overlap(x, depth, boundary).sum(axis=1)])
    assert_blocks_like_stock(filtered, "MemoryStore")


def test_neighbouring_blocks_share_their_chunks_and_are_each_made_once(plugin):
    x = da.from_zarr(saved({}, noise((64, 64), "i4"), (4, 4)))
    corners = []

    def noted(block, block_id=None):
        corners.append(block_id)
        return block

    total = x.map_overlap(noted, 1, "none", meta=x._meta).sum()
    with zo.profile() as measured:
        assert total.compute() == x.compute().sum()
    assert sorted(corners) == list(np.ndindex(16, 16))
    assert 256 < measured.chunks["decoded"] - 256 < 2.25 * 256


def test_differences_along_axes():
    u = labelled(with_gaps())
    assert_fused_like_stock([(u.differentiate("lon") - u.differentiate("lat")).std("time").data])
    assert_fused_like_stock([abs(da.gradient(u.data[:88], axis=0, edge_order=2)).sum(axis=1)])
    assert_fused_like_stock([u.integrate("lat").data, u.fillna(0).integrate("lon").data])


VIEWS = {
    "plain": lambda x: x,
    "flipped": lambda x: x[::-1, :, ::-2],
    "transposed": lambda x: x.transpose(2, 0, 1),
    "picked": lambda x: x[[70, 2, 2, 33, 8]],
}


@cases(
    name=["argmin", "argmax", "nanargmin", "nanargmax"],
    dtype=["u1", "f4"],
    min_compile=MIN_COMPILES,
    in_turn={"view": [*VIEWS, "flipped"]},
)
def test_positions_of_extremes_are_numpys(plugin, min_compile, view, name, dtype):
    values = np.random.default_rng(0).integers(0, 4, SHAPE).astype(dtype)
    if dtype == "f4":
        values[::3, ::2, 1::4], values[10:, 1, 3], values[:, 5, 5] = np.nan, -np.inf, np.inf
    values[8:16] = 0  # Absent chunks.
    x, values = VIEWS[view](da.from_zarr(saved({}, values, CHUNKS))), VIEWS[view](values)
    for axis in None, 0, 1, 2:
        expected, lazy = getattr(np, name)(values, axis), getattr(da, name)(x, axis)
        ours = getattr(zo, name.removeprefix("nan"))
        with dask.config.set({"zarrops.min-compile-size": min_compile}):
            assert zo.explain(lazy).results[0].fused
            assert_same(lazy.compute(), expected)
            for source in x, x.map_blocks(np.array):
                assert_same(ours(source, axis, skipna="nan" in name).compute(), expected)


def test_a_slice_of_nan_has_no_extreme(plugin):
    x = labelled(with_gaps()).data
    with pytest.raises(ValueError, match="All NaN slice encountered"):
        da.nanargmax(x, axis=0).compute()
    with pytest.raises(ValueError, match="all its values are NaN or masked"):
        zo.argmin(x, axis=0, skipna=True).compute()


def test_what_argmax_takes():
    masked = np.ma.masked_greater([[1, 9, 3], [8, 2, 2]], 7)
    assert zo.argmax(da.from_array(masked, 2), axis=1).compute().tolist() == [2, 1]
    assert zo.argmax(np.float32(3)).compute() == 0
    u = labelled(noise(SHAPE, "i2"))
    assert_same(zo.argmin(u, "lat").compute(), u.values.argmin(1))
    assert zo.argmax(u.data.reshape(-1, 20).T).compute() == u.values.reshape(-1, 20).T.argmax()
    with pytest.raises(TypeError, match="one number, one dimension name or None"):
        zo.argmax(u, (0, 1))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        zo.argmax(u.data[u.data > 0])
    with pytest.raises(ValueError, match="a reduced axis is empty"):
        zo.argmax(u[:0], 0)


def test_argmax_of_device_blocks(cupy):
    values = noise((12, 10), "f4")
    x = da.from_array(values, 5).map_blocks(cupy.asarray)
    for axis in None, 0:
        assert_same(zo.argmax(x, axis).compute(), values.argmax(axis))


@pytest.mark.parametrize("name", ["idxmin", "idxmax"])
@pytest.mark.parametrize("dimension", ["time", "lat"])
def test_coordinates_of_extremes_take_one_pass(name, dimension):
    array, store = watched(with_gaps(), CHUNKS)
    lazy = getattr(labelled(with_gaps()).copy(data=da.from_zarr(array)), name)(dimension)
    expected = lazy.compute()
    store.reset()
    with zo.enable():
        assert zo.explain(lazy.data).results[0].reasons == ()
        xr.testing.assert_identical(lazy.compute(), expected)
    assert store.passes == 1


@pytest.mark.parametrize(
    "guard",
    [
        lambda x: ~da.isnan(x).any(axis=0),
        lambda x: ~da.isnan(x[::-1, ::-1]).all(axis=0),
        lambda x: ~da.isinf(x).all(axis=0) & (x[0] > 0),
    ],
)
def test_other_guards_than_idxmaxs_are_kept(guard):
    x = da.from_zarr(saved({}, with_gaps(), CHUNKS))
    assert_fused_like_stock([da.nanargmax(da.where(guard(x), x, 0), axis=0)], may_refuse=True)


@pytest.mark.parametrize("dtype", ["f8", "i2"])
def test_products(dtype):
    x = da.from_zarr(saved({}, with_gaps(dtype), CHUNKS))
    x = 1 + x / 500 if dtype == "f8" else x
    assert_fused_like_stock([x.prod(axis=0), da.nanprod(x, axis=(1, 2)), da.nanprod(x[:2])])


@pytest.mark.parametrize("function", [xr.cov, xr.corr])
def test_correlations_take_two_passes(function):
    (one, store), (two, _) = (watched(with_gaps(seed=seed), CHUNKS) for seed in (0, 1))
    u, v = (xr.DataArray(da.from_zarr(array), dims=["time", "y", "x"]) for array in (one, two))
    lazy = function(u, v, "time")
    assert_fused_like_stock([lazy.data])
    store.reset()
    with zo.enable():
        lazy.compute()
    assert store.passes == 2


@pytest.mark.filterwarnings("ignore:Polyfit may be poorly conditioned")
@pytest.mark.parametrize(
    "select",
    [lambda u: u, lambda u: u[:, 2], lambda u: u.transpose("lon", ...)],
)
@pytest.mark.parametrize("degree", [0, 1, 3])
def test_trends(select, degree):
    values = with_gaps()
    values[1:, 5, 0], values[2:, 5, 1], values[8:, 5, 2] = np.nan, np.nan, np.nan
    array = select(labelled(values, (4, 3, 8)).assign_coords(time=np.arange(90.0)))
    fit = array.polyfit("time", degree, full=True)[["polyfit_coefficients", "polyfit_residuals"]]
    expected = fit.compute()
    with zo.enable():
        assert zo.explain(fit.polyfit_coefficients.data).results[0].fused
        xr.testing.assert_allclose(fit.compute(), expected, rtol=1e-8, atol=1e-9)
        if array.ndim == 3:
            part = {"lat": 4, "lon": slice(9, 12)}
            xr.testing.assert_allclose(fit.isel(part).compute(), expected.isel(part), rtol=1e-8)


def test_a_trend_of_dates_in_a_short_stretch_is_as_accurate_as_stocks():
    values = np.full((4000, 1, 2), np.nan)
    values[-30:] = (280 + 0.01 * np.arange(30))[:, None, None]
    fit = labelled(values, (500, 1, 2)).polyfit("time", 1).polyfit_coefficients
    expected = fit.compute()
    with zo.enable():
        xr.testing.assert_allclose(fit.compute(), expected, rtol=1e-9, atol=0)


def test_too_few_values_for_a_trend_warn_as_in_stock(plugin):
    values = noise((9, 1, 2), "f8")
    values[1:, 0, 0] = np.nan
    with pytest.warns(np.exceptions.RankWarning):
        labelled(values, (3, 1, 2)).polyfit("time", 1).compute()


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: sliding_window_view(x, (2, 2), (0, 1)).sum((3, 4)), "more than one axis"),
        (lambda x: sliding_window_view(x, 2, 0).sum(1), "another axis than their own"),
        (lambda x: sliding_window_view(x, 2, 0), "not reduced by a sum, mean, spread or extreme"),
        (lambda x: x.astype("f2").cumsum(0), "accumulates in float16"),
        (
            lambda x: cumreduction(np.cumsum, np.maximum, 0, x, 0),
            "does not join its blocks as Dask's own does",
        ),
        (
            lambda x: cumreduction(np.cumsum, operator.add, 1, x, 0),
            "does not join its blocks as Dask's own does",
        ),
        (lambda x: da.cumsum(x), "indexed after a reshape"),
    ],
)
def test_what_is_left_to_stock(build, reason):
    lazy = da.nanmax(build(labelled(with_gaps()).data))
    assert reason in zo.explain(lazy).results[0].reasons[0]
    expected = lazy.compute()
    with zo.enable():
        np.testing.assert_allclose(lazy.compute(), expected)


@pytest.mark.parametrize("method", ["sequential", "blelloch"])
def test_totals_are_fused_whatever_their_hash(monkeypatch, method):
    """A scheduler may hash functions otherwise than its client, as where only one has dask-array."""
    with monkeypatch.context() as patch:
        patch.setattr("dask.array.reductions.tokenize", lambda *_: "0" * 32)
        totals = da.nancumsum(labelled(with_gaps()).data, 0, method=method)
    assert_fused_like_stock([totals.max(axis=0)])


def test_a_graph_that_stock_has_computed_is_still_fused():
    rolled = sliding_window_view(labelled(with_gaps()).data, 5, 0).sum(axis=-1).max(axis=0)
    rolled.compute()
    assert_fused_like_stock([rolled])


@pytest.mark.parametrize("step", [1, -1])
def test_the_longest_run_as_xclim_finds_it(step):
    pytest.importorskip("bottleneck")
    is_hot = (labelled(with_gaps()) > 5).astype("f4")[::step]
    totals = is_hot.cumsum("time")
    at_breaks = totals.where(is_hot == 0)
    at_breaks[{"time": 0}] = 0
    with xr.set_options(use_bottleneck=True, use_numbagg=False):
        lengths = (totals - at_breaks.ffill("time"))[::step]
    longest = lengths.where(is_hot[::step].shift(time=step, fill_value=0) == 0).max("time").data
    assert_fused_like_stock([longest], decodes_as_explained=True)
    (scan,) = zo.explain(longest).results[0].scans
    assert scan.bytes_to_read < 6 * with_gaps().nbytes


@pytest.mark.parametrize(
    "build",
    [
        lambda u: u.rolling(time=0).mean(),
        lambda u: u.rolling(time=5, min_periods=0).mean(),
        lambda u: sliding_window_view(u.data, 91, 0).sum(-1),
        lambda u: u.data.cumsum(3),
        lambda u: u.data.argmax(3),
        lambda u: u.data.map_overlap(blurred, {1: 7}, "none"),
    ],
)
def test_bad_windows_and_axes_get_stocks_errors(build):
    u = labelled(with_gaps())
    with pytest.raises(ValueError) as stocks:
        build(u).max().compute()
    with zo.enable(), pytest.raises(stocks.type) as ours:
        build(u).max().compute()
    assert str(ours.value) == str(stocks.value)


def test_whole_series_in_each_chunk():
    pytest.importorskip("bottleneck")
    u = labelled(with_gaps(), (90, 3, 5)).assign_coords(time=np.arange(90.0))
    with xr.set_options(use_bottleneck=True, use_numbagg=False):
        assert_fused_like_stock([u.ffill("time").sum("lat").data, u.bfill("time").sum("time").data])
    assert_fused_like_stock([u.polyfit("time", 1).polyfit_coefficients.data])


def test_the_plan_of_an_overlap_does_not_grow_with_the_axis():
    x = da.from_zarr(zarr.create_array({}, shape=(10**10,), chunks=(10**7,), dtype="u1"))
    assert zo.explain(x.map_overlap(blurred, 1, "reflect").max()).results[0].fused
    (reason,) = zo.explain(da.overlap.overlap(x, 1, "none").max()).results[0].reasons
    assert "too long an axis" in reason


def test_dask_compute_of_xarray_objects_is_planned_as_their_own_compute_is(plugin):
    rolled, sizes = labelled(with_gaps()).rolling(time=7).std(), []
    with Callback(start=lambda graph: sizes.append(len(graph))):
        rolled.compute()
        for lazy in rolled, rolled.variable, rolled.to_dataset(name="rolled"):
            dask.compute(lazy)
    assert sizes == sizes[:1] * 4
