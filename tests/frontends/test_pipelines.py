"""Whole analyses: selections, anomalies and chains of reductions."""

import cProfile
import pstats
from contextlib import nullcontext
from math import inf
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from dask.diagnostics import Callback
from dask.utils import key_split
from hypothesis import note
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops.config import current_settings
from dask_zarrops.frontends.graph.hook import fused
from dask_zarrops.planner.costs import comparison as cost
from dask_zarrops.planner.costs import outlines
from tests.support.arrays import assert_same, noise, saved, stored_arrays
from tests.support.chains import assert_fused_like_stock, pipelines
from tests.support.fuzzing import fuzzed, programs_for_all
from tests.support.stores import Watched, watched

pytestmark = pytest.mark.filterwarnings(
    "ignore::RuntimeWarning"
)  # Stock's, of series that are all NaN.

DAYS = 400
FAIR_REASONS = "steps along an axis in a row", "each block waits only for its own result"


@fuzzed(
    stored_arrays(["u1", "i2", "i8", "f8"], ["zstd", "sharded"], wild=False), st.data(), examples=3
)
def test_random_pipelines(stored, data):
    results = data.draw(pipelines(da.from_zarr(stored[1])))
    note(f"chunks {stored[1].chunks}; {[[*map(key_split, r.dask.layers)] for r in results]}")
    programs = programs_for_all if data.draw(st.booleans()) else nullcontext
    with pytest.MonkeyPatch.context() as patch, programs():
        patch.setattr(cost, "_NEGLIGIBLE", inf)  # Fuse even what stock would do sooner.
        patch.setattr(outlines, "_PLANNING_TASKS", 0)
        # An unknown function is not fused if it would be called twice for a block.
        has_function = any("plus_neighbours" in name for r in results for name in r.dask.layers)
        text = repr(zo.explain(*results))
        may_refuse = has_function or any(reason in text for reason in FAIR_REASONS)
        assert_fused_like_stock(results, may_refuse=may_refuse, decodes_as_explained=True)


@pytest.fixture
def store():
    return Watched()


@pytest.fixture
def ds(store):
    pytest.importorskip("flox")
    names, shape = ("time", "lat", "lon"), (DAYS, 6, 12)
    fields = {name: (names, noise(shape, "f8", seed)) for seed, name in enumerate("uv")}
    fields["u"][1][:, 2, 3:7] = np.nan
    places = {"lat": np.linspace(-75, 75, 6), "lon": np.arange(12) * 30.0}
    data = xr.Dataset(fields, {"time": pd.date_range("2001", periods=DAYS), **places})
    encoding = {name: {"chunks": (20, 6, 6)} for name in fields}
    data.to_zarr(store, encoding=encoding, consolidated=False)
    opened = xr.open_zarr(store, consolidated=False)
    store.reset()
    return opened


def anomaly(array, by="time.month"):
    return array.groupby(by) - array.groupby(by).mean()


def stations(*values):
    return xr.DataArray(list(values), dims="station")


def eddies(ds):
    u, v = (wind - wind.mean("lon") for wind in (ds.u, ds.v))
    return (u * v).mean("lon").groupby("time.month").mean()


SELECTIONS = {
    "sel": lambda u: u.sel(time=u.time.dt.season == "DJF"),
    "isel": lambda u: u.isel(time=[7, 390, 7, 21], lon=[11, 0]),
    "sortby": lambda u: u.assign_coords(lon=(u.lon + 180) % 360 - 180).sortby("lon"),
    "roll": lambda u: u.roll(lon=5),
    "reindex": lambda u: u.reindex(lon=[0, 15, 330]),
    "drop": lambda u: u.where(u.lat > 0, drop=True),
    "shuffle": lambda u: u.groupby("time.month").shuffle_to_chunks(),
    "points": lambda u: u.sel(lat=stations(70, -70, 9), lon=stations(5, 300, 99), method="nearest"),
    "anomaly": anomaly,
    "daily anomaly": lambda u: anomaly(u, "time.dayofyear"),
    "loaded": lambda u: u.groupby("time.month") - u.groupby("time.month").mean().compute(),
    "zonal anomaly": lambda u: u - u.mean("lon"),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_each_step_fuses_before_a_reduction(ds, name):
    selected = SELECTIONS[name](ds.u + 1)
    assert_fused_like_stock([selected.std("time").data, abs(selected).max().data])


@pytest.mark.parametrize("name", SELECTIONS)
def test_each_step_in_the_functions(ds, name):
    selected = SELECTIONS[name](ds.u)
    expected = np.nanmedian(selected.values, selected.get_axis_num("time"))
    lazy = zo.median(selected, axis="time", skipna=True)
    assert zo.explain(lazy).results[0].fused
    np.testing.assert_allclose(lazy.compute(), expected, atol=1e-12)


@pytest.mark.parametrize("name", SELECTIONS)
def test_each_step_down_to_a_save(ds, tmp_path, name):
    selected = SELECTIONS[name](ds.u).chunk(time=20).drop_encoding().to_dataset(name="u")
    with zo.enable():
        selected.to_zarr(tmp_path, consolidated=False)
    xr.testing.assert_allclose(xr.open_zarr(tmp_path, consolidated=False), selected.compute())


@pytest.mark.parametrize("name", SELECTIONS)
@pytest.mark.parametrize("chunks", [20, 7])
def test_each_step_saved_by_to_zarr(ds, tmp_path, name, chunks):
    selected = SELECTIONS[name](ds.u).chunk(time=chunks).data
    with zo.profile() as measured:
        zo.to_zarr(selected, tmp_path)
    np.testing.assert_allclose(zarr.open_array(tmp_path)[:], selected.compute(), atol=1e-12)
    if name in ("sel", "sortby", "zonal anomaly") and chunks == 20:
        assert measured.chunks["decoded"]


def test_the_functions_fuse_an_earlier_stage_with_the_plugin_off(ds, tmp_path):
    ds.to_zarr(
        tmp_path / "source", consolidated=False
    )  # A watched store's blocks are left to zarr.
    lazy = anomaly(xr.open_zarr(tmp_path / "source", consolidated=False).v)
    with zo.profile() as measured:
        spread = zo.std(lazy, axis="time").compute()
    assert measured.chunks["decoded"] == 2 * 40
    np.testing.assert_allclose(spread, lazy.std("time"))
    with zo.profile() as measured:
        zo.to_zarr(lazy.chunk(time=20).data, tmp_path / "target")
    assert measured.chunks["decoded"] == 2 * 40
    np.testing.assert_allclose(zarr.open_array(tmp_path / "target")[:], lazy, atol=1e-12)


def test_the_functions_read_for_an_unknown_function_with_the_plugin_off(tmp_path):
    ranks = da.from_zarr(saved(tmp_path, noise((40, 8), "f4"), (1, 8))).map_blocks(
        np.argsort, dtype=np.intp
    )
    with zo.profile() as measured:
        assert_same(zo.sum(ranks, axis=0).compute(), ranks.sum(axis=0).compute())
    assert measured.chunks["decoded"] == 40


@pytest.mark.parametrize(
    ("build", "passes", "chunks"),
    [
        (lambda ds: ds.u.sel(time=ds.time.dt.month == 3).mean("time"), 1, 6),
        (lambda ds: ds.u.groupby("time.month").median(), 1, 40),
        (lambda ds: anomaly(ds.u).std("time"), 2, 40),
        (lambda ds: anomaly(ds.u).isel(lat=1, lon=1).max(), 2, 20),
        (lambda ds: anomaly(ds.u).chunk(time=20), 2, 40),
        (lambda ds: (ds.u - ds.u.mean("time")).isel(lat=1, lon=1).max(), 1, 20),
        (eddies, 1, 80),
    ],
)
def test_what_is_read(ds, store, build, passes, chunks):
    try:
        lazy = build(ds)
    except pd.errors.InvalidIndexError:
        pytest.skip("with these releases of xarray and flox, stock cannot build a grouped median")
    expected = lazy.compute()
    store.reset()
    with zo.enable():
        (report,) = zo.explain(lazy.data).results
        xr.testing.assert_allclose(lazy.compute(), expected)
    assert report.fused
    assert all(scan.chunks == chunks for scan in report.scans)
    assert (store.passes, len(store.gets)) == (passes, chunks)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("total", [da.sum, zo.sum])
def test_a_list_in_no_order_decodes_each_chunk_once(plugin, total, axis):
    values, order = noise((600, 40), "i4"), np.random.default_rng(0).integers(0, 600, 1000)
    array, store = watched(values, (20, 40))
    with dask.config.set({"zarrops.task-memory": "48 KiB", "zarrops.batch-size": "16 KiB"}):
        sums = total(da.from_zarr(array)[order], axis=axis)
        assert_same(sums.compute(), values[order].sum(axis))
        assert (store.passes, len(store.gets)) == (1, 30)
        assert_same(sums[5:30].compute(), values[order].sum(axis)[5:30])


@pytest.mark.parametrize("by", ["month", "dayofyear"])
def test_a_stored_climatology_is_read_once(ds, store, by):
    kept = Watched()
    groups = ds.v.groupby(f"time.{by}")
    groups.mean().compute().to_dataset().to_zarr(kept, consolidated=False)
    climatology = xr.open_zarr(kept, consolidated=False).v
    twice = xr.concat([ds.v, ds.v.assign_coords(time=ds.time + pd.Timedelta(days=DAYS))], "time")
    spread = (twice.groupby(f"time.{by}") - climatology).std("time")
    with dask.config.set({"zarrops.batch-size": "64 KiB"}):
        assert_fused_like_stock([spread.data], beside="its store")
        kept.reset()
        with zo.enable():
            spread.compute()
    assert kept.passes == 1


def test_a_saved_anomaly_skips_the_tasks_that_spread_its_climatology(tmp_path):
    names = {"dimension_names": ["time", "x"]}
    saved(tmp_path, noise((DAYS, 8), "f4"), (20, 8), **names)
    time = {"time": pd.date_range("2001", periods=DAYS)}
    array = xr.DataArray(da.from_zarr(tmp_path), time, dims=["time", "x"])
    pytest.importorskip("flox")
    (report,) = zo.explain(anomaly(array).chunk(time=20).data).results
    assert report.tasks_before > 3 * DAYS
    assert report.tasks_after < DAYS / 4


def test_no_task_is_handed_a_whole_large_climatology(ds):
    handed = []

    def note(key, graph, state):
        if key[0].startswith("zarr-var"):
            values = (state["cache"][other] for other in graph[key].dependencies)
            handed.append(sum(value.nbytes for value in values if isinstance(value, np.ndarray)))

    spread = anomaly(ds.u, "time.dayofyear").std("time")
    with zo.enable(), dask.config.set({"zarrops.task-memory": "64 KiB"}), Callback(pretask=note):
        ours = spread.compute()
    xr.testing.assert_allclose(ours, spread.compute())
    assert 0 < max(handed) <= 64 << 10 < ds.u.nbytes / 3


def empty(shape, chunks):
    return da.from_zarr(
        zarr.create_array({}, shape=shape, chunks=chunks, dtype="f4"), name=uuid4().hex
    )


def iterated(x):
    for _ in range(30):
        x = x - x.mean(axis=0) / 2
    return [x.std()]


def smoothed(x):
    for _ in range(12):
        x = x + da.roll(x, 1, 0)
    return [x.sum()]


def regions(movie):
    return [movie[:, at : at + 5, at : at + 5].mean(axis=(1, 2)) for at in range(30)]


@pytest.mark.parametrize(
    ("results", "reason"),
    [
        (lambda: iterated(empty((2048, 2048), (512, 512))), "computed again for each of 31"),
        (
            lambda: regions(empty((40, 512, 512), (20, 512, 512))),
            "one of many slices",
        ),
        (lambda: smoothed(empty((40, 4), (20, 4))), "for each of many shifts"),
        (lambda: [empty((2, 9000, 4), (1, 1, 4))[0][5].sum()], "so little of its array"),
        (lambda: [empty((10**6,), (10**5,))[np.arange(10**6) % 3 > 0].sum()], "many indices"),
        (lambda: [empty((10**6,), (10**5,)).vindex[np.arange(10**5) * 7].sum()], "many indices"),
        (lambda: [x - x.mean() for x in [empty((10, 10), (5, 5))]], "its blocks are kept"),
    ],
)
def test_the_plugin_stands_aside_where_stock_is_as_fast(monkeypatch, results, reason):
    monkeypatch.undo()
    for report in zo.explain(*results()).results:
        assert not report.fused
        assert reason in report.reasons[0]


def slices_of_many_arrays(count):
    x = da.concatenate([empty((4, 20), (2, 10)) for _ in range(count)])
    return da.stack([x[at : at + 4].mean(axis=0) for at in range(0, len(x), 4)])


def sum_of_many_sums(count):
    x = empty((2 * count, 20), (2, 10))
    return sum(x[at : at + 2].sum(axis=0) for at in range(0, len(x), 2))


@pytest.mark.parametrize("build", [slices_of_many_arrays, sum_of_many_sums])
def test_planning_takes_work_in_proportion_to_the_graph(build):
    def calls_for(count):
        lazy, profile = build(count), cProfile.Profile()
        profile.runcall(fused, lazy.dask, lazy.__dask_keys__(), current_settings())
        return pstats.Stats(profile).total_calls

    assert calls_for(280) < 4.4 * calls_for(70)


def test_variables_under_one_mask_share_it_only_as_far_as_they_fit():
    mask, *arrays = (empty((512, 512), (512, 512)) for _ in range(41))
    means = [da.nanmean(da.where(mask > 0, array, np.nan)) for array in arrays]
    with dask.config.set({"zarrops.task-memory": "32 MiB"}):
        scans = [report.scans[0] for report in zo.explain(*means).results]
    assert all(scan.bytes_per_task <= 32 << 20 for scan in scans)
    assert max(scan.shared_with for scan in scans) > 1


@pytest.mark.parametrize("count", [2, 7, 20])
def test_maps_that_share_a_read_stay_within_task_memory(count):
    x = empty((400, 1024, 1024), (10, 256, 256))
    maps = [(x > level).sum(axis=0) for level in range(count)]
    with dask.config.set({"zarrops.task-memory": "32 MiB"}):
        scans = [report.scans[0] for report in zo.explain(*maps).results]
    assert {scan.shared_with for scan in scans} == {count - 1}
    assert all(scan.bytes_per_task <= 32 << 20 for scan in scans)


def test_a_node_that_two_carried_boxes_use_is_counted_for_each():
    x = da.from_zarr(saved({}, np.ones((3, 5, 7)), (9, 9, 2))).prod(1, keepdims=True)
    twice = da.concatenate([x, x + 1], 1).cumsum(0).cumprod(0)
    with dask.config.set({"zarrops.batch-size": 16}), pytest.MonkeyPatch.context() as patch:
        patch.setattr(cost, "_NEGLIGIBLE", inf)
        assert_fused_like_stock([twice.var((0, 1))], may_refuse=True, decodes_as_explained=True)


def test_a_viewers_cache_keeps_whole_chunks(plugin):
    pytest.importorskip("cachey")
    from dask.cache import Cache

    x = da.from_zarr(saved({}, noise((16, 64, 64), "u2"), (16, 32, 32)))
    with dask.config.set({"optimization.fuse.active": False}), Cache(1e9), zo.profile() as measured:
        for z in range(16):
            x[z].compute()
    assert measured.chunks["decoded"] == 4


def test_a_take_that_was_tampered_with_is_noticed(plugin):
    values = noise((12, 8), "u2")
    taken = da.from_zarr(saved({}, values, (4, 4)))[[1, 2, 3, 0, 9, 8, 10, 11]]
    tasks = taken.dask.layers[taken.name].mapping
    tasks[taken.name, 1, 1] = tasks[taken.name, 0, 1].substitute({}, key=(taken.name, 1, 1))
    assert not zo.explain(taken.sum()).results[0].fused
    assert taken.sum().compute() == taken.sum().compute(optimize_graph=False)


@pytest.mark.parametrize(
    ("index", "value", "is_fused"),
    [
        (np.s_[3:15, 2], 5, True),
        (np.s_[14:2:-1], np.nan, True),
        (np.s_[:, :], 5, True),
        (np.s_[::2], 5, False),
        (np.s_[::8], 5, False),
        (np.s_[[1, 9]], 5, False),
        (np.s_[0], np.arange(8), False),
        (np.s_[0], np.ma.masked, False),
    ],
)
def test_assignments(index, value, is_fused):
    x = da.from_zarr(saved({}, noise((20, 8), "f4"), (4, 4)))
    changed = x.copy()
    changed[index] = value
    for lazy in (x + changed).max(axis=1), changed.max(axis=1), changed[3:9]:
        expected = lazy.compute()
        with zo.enable():
            assert_same(lazy.compute(), expected)
    assert zo.explain((x - changed).max()).results[0].fused == is_fused


@pytest.mark.parametrize(("count", "is_fused"), [(2, True), (40, False)])
def test_many_small_crops_of_the_same_chunks_are_left_to_stock(count, is_fused):
    movie = empty((200, 256, 256), (20, 256, 256))
    means = [movie[:, at : at + 4, at : at + 4].mean(axis=(1, 2)) for at in range(0, 6 * count, 6)]
    for report in zo.explain(*means).results:
        assert report.fused == is_fused
        assert is_fused or "would decode each chunk 40 times" in report.reasons[0]


def test_the_means_of_many_channels_share_a_scan(monkeypatch):
    monkeypatch.undo()
    image = empty((2048, 2048, 40), (128, 128, 40))
    for report in zo.explain(*(image[..., channel].mean() for channel in range(40))).results:
        assert report.fused
        assert report.scans[0].shared_with
