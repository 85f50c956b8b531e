import copy
import operator
import pickle
import threading

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from dask.array.optimization import optimize as stock_optimize
from dask.diagnostics import Callback
from dask.task_spec import Task, TaskRef

import dask_zarrops as zo
from dask_zarrops.frontends.graph.tracing import steps
from tests.support.arrays import assert_same, noise, saved
from tests.support.chains import assert_fused_like_stock
from tests.support.stores import watched

DATA = noise((24, 30), "u2")


@pytest.fixture
def x(tmp_path):
    saved(tmp_path / "x", DATA, (5, 8), dimension_names=["y", "x"])
    return da.from_zarr(tmp_path / "x")


def scanned(function):
    """What the function gives, and whether one of our scans ran meanwhile."""
    with zo.profile() as measured:
        result = function()
    return result, measured.bytes["covered"] > 0


def test_the_microscopists_code(tmp_path, plugin):
    array, store = watched(DATA, (5, 8))
    images = da.from_zarr(array)[6:19, :16].rechunk((4, 16))
    h, _ = da.histogram(images, bins=255, range=[0, 65535])
    _, fused = scanned(lambda: da.to_zarr(h, tmp_path / "h"))
    assert fused
    assert_same(
        zarr.open_array(tmp_path / "h")[:], np.histogram(DATA[6:19, :16], 255, (0, 65535))[0]
    )
    assert store.gets == {f"c/{i}/{j}": 1 for i in (1, 2, 3) for j in (0, 1)}


def test_several_ends_share_one_read(plugin):
    array, store = watched(DATA, (5, 8))
    x = da.from_zarr(array)
    found = dask.compute(x.min(), x.T.max(), x.mean(), x.std(), (x * 2)[x > 9].sum())
    assert found == pytest.approx(
        (DATA.min(), DATA.max(), DATA.mean(), DATA.std(), 2 * DATA[DATA > 9].sum())
    )
    assert store.passes == 1


@pytest.mark.parametrize(
    "run",
    [
        lambda h: h.persist().compute(),
        lambda h: h.to_delayed()[0].compute(),
        lambda h: dask.delayed(np.copy)(h).compute(),
        lambda h: xr.DataArray(h).compute().values,
        lambda h: h.store(out := np.zeros(5, int)) or out,
    ],
)
def test_every_way_to_compute(x, plugin, run):
    found, fused = scanned(lambda: run(da.histogram(x, 5, (0, 50))[0]))
    assert fused
    assert_same(found, np.histogram(DATA, 5, (0, 50))[0])


@pytest.mark.parametrize("built_with_plugin", [False, True])
def test_a_lazy_range(x, built_with_plugin):
    if built_with_plugin:
        zo.enable()
    h, edges = da.histogram(x, 5, (x.min(), x.max()))
    zo.enable()
    assert zo.explain(h).results[0].fused
    found = dask.compute(h, edges, x.min())
    assert_same(found[0], np.histogram(DATA, 5)[0])
    assert found[2] == DATA.min()


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_xarray_reductions(tmp_path, dtype):
    xr.Dataset({"v": (("y", "x"), DATA.astype(dtype))}).chunk(7).to_zarr(
        tmp_path, consolidated=False
    )
    v = xr.open_zarr(tmp_path, consolidated=False).v.isel(y=slice(3, 20))
    assert_fused_like_stock(
        [r.data for r in (v.min(), v.sum(), v.mean(), v.std(), v.where(v > 5).max())]
    )


def test_a_dataset_of_an_array_and_its_histogram(x, plugin):
    y = x + 1
    found = dask.compute(
        xr.Dataset({"y": (("a", "b"), y), "h": ("bin", da.histogram(y, 5, (0, 50))[0])})
    )[0]
    assert_same(found.y.values, DATA + 1)
    assert_same(found.h.values, np.histogram(DATA + 1, 5, (0, 50))[0])


def annotated(x):
    with dask.annotate(retries=2):
        return x + 1


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: x.map_blocks(np.sort, meta=np.ma.empty(0)).sum(), "sort is not a step"),
        (lambda x: x.topk(2).max(), "topk_aggregate: this reduction is not one that can be fused"),
        (lambda x: annotated(x).sum(), "annotated"),
        (lambda x: x.persist().sum(), "persisted"),
        (lambda x: x.mean() + x.cumsum(0, "f2").max(), "another consumer"),
        (lambda x: x.reshape(4, 6, 30).sum(axis=0), "after a reshape"),
        (lambda x: (x.ravel() + x.T.ravel()).sum(), "reshaped or masked differently"),
        (lambda x: (x[:, None] + x[None]).sum(), "all broadcast"),
        (lambda x: da.einsum("ij,ij->i", x, x), "accumulates in uint16"),
        (
            lambda x: (x * da.ma.masked_less(da.arange(30), 3)).sum(axis=0),
            "masked_less is not a step that can be fused",
        ),
        (lambda x: x.ravel()[[3, 1, 1, 9]].sum(), "indexed after a reshape"),
        (lambda x: x.ravel()[5:].sum(), "after a reshape"),
        (lambda x: x.ravel().argmax(), "a position after a reshape"),
        (lambda x: (x * 1j).sum(), "complex"),
        (lambda x: da.moment(x, 3), "not one that"),
        (lambda x: da.unique(x, return_index=True)[1], "indices"),
        (lambda x: da.from_array(saved({}, DATA, (5, 8)), lock=threading.Lock()).sum(), "lock"),
        (lambda x: da.from_array(DATA, 7).sum(), "memory"),
        (lambda x: x + 1, "no reduction"),
    ],
)
def test_what_is_left_alone_and_why(x, build, reason):
    lazy = build(x)
    expected = lazy.compute()
    zo.enable()
    (report,) = zo.explain(lazy).results
    assert not report.fused
    assert reason in " ".join(report.reasons)
    assert not any("a rule failed" in text for text in report.reasons)
    found, fused = scanned(lazy.compute)
    assert not fused
    assert_same(found, expected)


def test_a_task_that_was_tampered_with_is_noticed(x, plugin):
    sliced = x[1:]
    tasks = sliced.dask.layers[sliced.name].mapping
    one = sliced.name, 2, 1
    tasks[one] = Task(one, operator.getitem, TaskRef((x.name, 2, 1)), np.s_[:1, :])
    total = sliced.sum()
    assert not zo.explain(total).results[0].fused
    assert total.compute() == total.compute(optimize_graph=False) != DATA[1:].sum()


def test_a_rule_that_fails_falls_back_and_shows(x, plugin, monkeypatch):
    monkeypatch.setattr(steps, "_stepped", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in repr(zo.explain((x + 1).sum()))
    assert (x + 1).sum().compute() == (DATA + 1).sum()


def test_no_layer_of_the_users_graph_is_changed(x, plugin):
    total = x[x > 3].sum()
    before = (
        {name: (layer, len(layer)) for name, layer in total.dask.layers.items()},
        copy.deepcopy(total.dask.dependencies),
    )
    total.compute()
    assert (
        {name: (layer, len(layer)) for name, layer in total.dask.layers.items()},
        total.dask.dependencies,
    ) == before


def test_enable_chains_nests_and_restores(x):
    calls, stock = [], da.to_zarr

    def earlier(dsk, keys, **kwargs):
        calls.append(keys)
        return stock_optimize(dsk, keys, **kwargs)

    with dask.config.set(array_optimize=earlier):
        with zo.enable():
            with zo.enable():
                pass
            assert scanned(x.sum().compute) == (DATA.sum(), True)
        assert calls
        assert dask.config.get("array_optimize") is earlier
    assert "array_optimize" not in dask.config.config
    assert da.to_zarr is dask.array.core.to_zarr is stock


def test_the_hook_alone_and_its_settings_when_pickled(x):
    with dask.config.set({"array_optimize": zo.optimize, "zarrops.split-every": 3}):
        assert scanned(x.sum().compute) == (DATA.sum(), True)
        sent = pickle.dumps(zo.optimize)
    assert pickle.loads(sent).settings.split_every == 3
    assert hash(pickle.loads(sent)) == hash(pickle.loads(sent))


def test_expression_mode_is_warned_of():
    with (
        dask.config.set({"array.query-planning": True}),
        pytest.warns(UserWarning, match="never calls"),
    ):
        zo.enable()


def test_explain_runs_nothing_and_escapes_names(tmp_path):
    array, store = watched(DATA, (5, 8), folder=tmp_path / "<b>&\x1b[31m")
    x = da.from_zarr(array)
    with Callback(pretask=lambda *_: pytest.fail("a task ran")):
        explanation = zo.explain((x[:10] + 1).max(), x[:10].min(), zo.median(array))
    first, _, last = explanation.results
    assert not store.gets
    assert (first.scans[0].chunks, first.scans[0].bytes_to_read, first.scans[0].shared_with) == (
        8,
        640,
        1,
    )
    assert first.tasks_after < first.tasks_before
    assert last.scans[0].chunks == 20
    assert "&lt;b&gt;&amp;" in explanation._repr_html_()
    assert "\x1b" not in repr(explanation)
    assert "The plugin is off" in repr(explanation)


def test_explain_gives_the_size_of_a_large_result(tmp_path):
    x = da.from_zarr(zarr.create_array({}, shape=(4, 512, 1024), chunks=(2, 64, 64), dtype="u2"))
    large, small = zo.explain(x.mean(axis=0)), zo.explain(x.mean(axis=(0, 1)))
    assert [own.results[0].result_bytes for own in (large, small)] == [4 << 20, 8 << 10]
    assert "4.00 MiB, held twice" in repr(large)
    assert "held twice" not in repr(small)
    assert "it is a write" in repr(zo.explain(zo.to_zarr(x, tmp_path / "a", compute=False)))


def test_disable_leaves_no_callback(tmp_path):
    maps = da.from_zarr(saved(tmp_path, noise((16, 128, 128), "f4"), (1, 128, 128)))
    with zo.enable(), dask.config.set({"zarrops.task-memory": "32 KiB"}):
        da.median(maps, axis=0).compute()
        assert Callback.active
    assert not Callback.active
