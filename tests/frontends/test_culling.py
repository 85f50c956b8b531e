"""No chunk is read that stock would cull, wherever in a chain the selection comes."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops.config import current_settings
from dask_zarrops.frontends.graph.choosing.chooser import decide
from tests.support.arrays import noise, saved
from tests.support.chains import pipelines
from tests.support.fuzzing import fuzzed
from tests.support.stores import watched

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Stock's, of series of NaN.


def assert_reads_no_other_chunk(results, store):
    expected, stocks_chunks = dask.compute(*results, scheduler="sync"), set(store.gets)
    store.reset()
    with zo.enable():
        found = dask.compute(*results, scheduler="sync")
    assert set(store.gets) <= stocks_chunks
    for ours, stocks in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, stocks, rtol=1e-9, atol=1e-9)
    return stocks_chunks


NODES = {
    "reduction": lambda x: x.mean(axis=1, keepdims=True),
    "anomaly": lambda x: x - x.mean(axis=1, keepdims=True),
    "rolling": lambda x: xr.DataArray(x).rolling(dim_0=2, min_periods=1).max().data,
    "two nodes": lambda x: x.cumsum(axis=1).max(axis=1, keepdims=True),
    "points": lambda x: x.vindex[:, [0, 5]].transpose(1, 0, 2),
    "overlap": lambda x: x.map_overlap(lambda block: block + 1, {1: 1}, "none", meta=x._meta),
}
SELECTIONS = {
    "lists": lambda y: y[[39, 1, 1]][:, :, [0, 23]],
    "steps": lambda y: y[::-19, :, ::20],
    "points": lambda y: y.vindex[[39, 0, 20], :, [0, 23, 9]],
}


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("node", NODES)
def test_a_selection_after_a_node_skips_the_chunks_between(node, selection):
    array, store = watched(noise((40, 6, 24), "f8"), (2, 6, 4))
    lazy = SELECTIONS[selection](NODES[node](da.from_zarr(array))).max()
    assert zo.explain(lazy).results[0].fused
    assert len(assert_reads_no_other_chunk([lazy], store)) < array.nchunks / 4


@fuzzed(st.data(), examples=0.5)
def test_random_pipelines(data):
    chunks = data.draw(st.tuples(st.integers(1, 3), st.integers(2, 4)))
    array, store = watched(noise((12, 8), "i2"), chunks)
    assert_reads_no_other_chunk(data.draw(pipelines(da.from_zarr(array))), store)


PARTS = {
    "rolling": lambda r: xr.DataArray(r).rolling(dim_0=3).mean()[:2].data,
    "overlap": lambda r: r.map_overlap(np.cumsum, {0: 1}, boundary="periodic", axis=0)[:1],
    "diagonal": da.diag,
    "trace": da.trace,
    "einsum": lambda r: da.einsum("ii->i", r),
    "product": lambda r: (r @ r)[:2, :2],
    "points": lambda r: r.vindex[[0, 9, 19], [0, 9, 19]],
}
REDUCTIONS = {
    "sum": lambda x: x.sum(axis=0),
    "reordered": lambda x: x[:, [*range(12, 20), *range(12)]].transpose(0, 2, 1).max(axis=0),
    "two stages": lambda x: (x - x.mean(axis=0)).std(axis=0),
    "function": lambda x: x.map_blocks(lambda block: block + 1, meta=x._meta).sum(axis=0),
}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_a_reduction_is_fused_for_just_the_blocks_that_are_used(small_batches, reduction, part):
    array, store = watched(noise((4, 20, 20), "f8"), (2, 4, 4))
    reduced = REDUCTIONS[reduction](da.from_zarr(array))
    lazy = PARTS[part](reduced)
    assert len(assert_reads_no_other_chunk([lazy], store)) < array.nchunks
    assert decide(lazy.dask, lazy.__dask_keys__(), current_settings()).fusions


def dated(x):
    return xr.DataArray(x, {"time": pd.date_range("2001", periods=len(x))}, ("time", "y", "x"))


def anomaly(field):
    return field.groupby("time.month") - field.groupby("time.month").mean()


FUSED_BY_BLOCK = {
    **{name: REDUCTIONS[name] for name in ("sum", "reordered", "two stages")},
    "months": lambda x: dated(x).resample(time="MS").mean().data,
    "medians": lambda x: dated(x).chunk(time=-1).groupby("time.month").median().data,
    "anomaly": lambda x: anomaly(dated(x)).std("time").data,
    "rolling": lambda x: dated(x).rolling(time=3).mean().max("time").data,
}
HANDED_BACK = {
    **FUSED_BY_BLOCK,
    "function": REDUCTIONS["function"],
    "daily anomaly": lambda x: anomaly(dated(x)).mean("x").data,
    "groups of an anomaly": lambda x: anomaly(dated(x)).resample(time="MS").max().data,
    "overlap": lambda x: x.map_overlap(np.negative, {0: 1}, "reflect", meta=x._meta),
}
LAST_BLOCKS = {
    "to_delayed": lambda lazy: lazy.to_delayed().flat[-1],
    "optimize": lambda lazy: dask.optimize(lazy)[0].blocks[(-1,) * lazy.ndim],
}


@pytest.mark.parametrize("way", LAST_BLOCKS)
@pytest.mark.parametrize("job", HANDED_BACK)
def test_one_block_of_a_graph_that_was_only_optimised(job, way):
    pytest.importorskip("flox")
    array, store = watched(noise((120, 20, 8), "f8"), (10, 4, 4))
    lazy = HANDED_BACK[job](da.from_zarr(array))
    expected, stocks_chunks = LAST_BLOCKS[way](lazy).compute(), set(store.gets)
    store.reset()
    with zo.enable(), zo.profile() as measured:
        np.testing.assert_allclose(LAST_BLOCKS[way](lazy).compute(), expected)
    assert set(store.gets) <= stocks_chunks
    assert len(stocks_chunks) < array.nchunks / 4
    assert measured.chunks["decoded"] or job not in FUSED_BY_BLOCK


def test_blocks_far_smaller_than_the_chunks_do_not_each_decode_one(tmp_path, plugin):
    pytest.importorskip("flox")
    array = saved(tmp_path, noise((365, 64, 64), "f4"), (30, 64, 64))
    index = anomaly(dated(da.from_zarr(array))).mean(("y", "x")).data
    with zo.profile() as measured:
        dask.optimize(index)[0].compute()
    assert 0 < measured.chunks["decoded"] <= 3 * array.nchunks


def test_results_that_were_optimised_together_read_only_their_own_arrays(plugin):
    (one, _), (other, store) = (watched(noise((8, 8), "f8", seed), (4, 4)) for seed in (0, 1))
    x, y = map(da.from_zarr, (one, other))
    total, _ = dask.optimize(x.sum(), (x * y).sum())
    assert total.compute() == pytest.approx(noise((8, 8), "f8", 0).sum())
    assert not store.gets


@pytest.mark.parametrize("reduction", ["mean", "median"])
def test_other_months_in_each_place(reduction):
    pytest.importorskip("flox")
    array, store = watched(noise((120, 8, 8), "f8"), (1, 4, 4))
    field = dated(da.from_zarr(array))
    months = getattr(field.chunk(time=(31, 28, 31, 30)).resample(time="MS"), reduction)().data
    lazy = months.vindex[[0, 3], [0, 7], [0, 7]]
    assert len(assert_reads_no_other_chunk([lazy], store)) == 61
    assert decide(lazy.dask, lazy.__dask_keys__(), current_settings()).fusions


@pytest.mark.parametrize("has_times", [False, True])
def test_an_anomaly_at_stations_takes_the_climatology_of_only_those(has_times):
    pytest.importorskip("flox")
    array, store = watched(noise((48, 12, 12), "f8"), (1 if has_times else 24, 4, 4))
    months = {"month": ("time", np.arange(48) % 12)}
    field = xr.DataArray(da.from_zarr(array), months, ("time", "y", "x"))
    anomaly = field.groupby("month") - field.groupby("month").mean()
    stations = xr.DataArray([1, 10], dims="station")
    where = dict.fromkeys(["y", "x", *["time"] * has_times], stations)
    lazy = anomaly.isel(where).std().data
    assert len(assert_reads_no_other_chunk([lazy], store)) <= 8
    (report,) = zo.explain(lazy).results
    assert has_times or [scan.label for scan in report.scans] == ["grouped mean", "var"]


def test_two_scattered_parts_of_one_result_have_no_key_for_two_tasks(plugin):
    """A cluster that runs both at once would take the first's task for the second's."""
    values = noise((4, 8, 8), "f8")
    reduced = REDUCTIONS["function"](da.from_zarr(saved({}, values, (2, 4, 4))))
    parts = [reduced.vindex[[0, 7], columns] for columns in ([0, 7], [7, 0])]
    graphs = [zo.optimize(part.dask, part.__dask_keys__()) for part in parts]
    checks = [{key for key in graph if "zarr-check" in str(key)} for graph in graphs]
    assert all(checks)
    assert checks[0].isdisjoint(checks[1])


def plus_one(x):
    return x.map_overlap(lambda block: block + 1, {0: 1}, "reflect", meta=x._meta)


@pytest.mark.parametrize(
    "part",
    [
        lambda x: plus_one(x)[41:121],
        lambda x: plus_one(plus_one(x)).T[:, 41:121],
        lambda x: plus_one(x).blocks[::5],
        lambda x: xr.DataArray(x).rolling(dim_0=3).mean().data.map_blocks(lambda b: b + 1)[41:121],
    ],
)
def test_a_slab_has_no_block_that_stock_culls(tmp_path, part):
    """Our reader gives no blocks of a watched store, so the other chunks are spoiled instead."""
    array, store = watched(noise((160, 8), "f8"), (2, 4), folder=tmp_path)
    expected = part(da.from_zarr(array)).compute()
    unread = [
        p for p in tmp_path.glob("c/*/*") if p.relative_to(tmp_path).as_posix() not in store.gets
    ]
    for path in unread:
        path.write_bytes(b"spoiled")
    with zo.enable(), zo.profile() as measured:
        np.testing.assert_allclose(part(da.from_zarr(tmp_path)).compute(), expected)
    assert unread
    assert measured.chunks["decoded"]
