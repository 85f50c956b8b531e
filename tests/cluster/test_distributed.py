"""A real cluster: the scheduler and each worker in a process of its own."""

import os
import shutil
import signal
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import zarr
from distributed import get_task_stream, performance_report, secede, wait
from distributed.shuffle._exceptions import P2PConsistencyError
from hypothesis import strategies as st
from zarr.storage import LocalStore, MemoryStore

import dask_zarrops as zo
from tests.support.arrays import assert_same, noise, saved
from tests.support.chains import assert_fused_like_stock, chains
from tests.support.fuzzing import fuzzed
from tests.support.grouping import assert_like_skimage, blobs, by_group
from tests.support.servers import cluster
from tests.support.stores import assert_plain_zarr

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]
DATA = noise((48, 40), "f4")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster"), dashboard=True) as client:
        yield client


@pytest.fixture
def client(running):
    running.wait_for_workers(2, timeout=90)
    with running.as_current(), dask.config.set(scheduler=running):
        yield running


@pytest.fixture
def path(tmp_path):
    saved(tmp_path / "x", DATA, (6, 8), dimension_names=["y", "x"])
    return tmp_path / "x"


def scan_tasks(client, describe):
    return client.run_on_scheduler(
        lambda dask_scheduler: [
            describe(dask_scheduler, t)
            for t in dask_scheduler.tasks.values()
            if t.prefix.name == "zarr-histogram"
        ]
    )


def test_every_function(client, path, tmp_path):
    x = da.from_zarr(path)
    for source in (path, x.map_blocks(np.copy), x.map_blocks(np.copy).persist()):
        lazy = (
            zo.histogram(source, 7)[0],
            zo.median(source, axis=0),
            zo.quantile(source, [0.3]),
            zo.value_counts(source)[1],
        )
        expected = (
            np.histogram(DATA, 7)[0],
            np.median(DATA, 0),
            np.quantile(DATA, [0.3]),
            np.unique(DATA, return_counts=True)[1],
        )
        for ours, theirs in zip(dask.compute(*lazy), expected):
            assert_same(ours, theirs)
        assert zo.summarize(source).compute().max == DATA.max()
    assert zo.histogram2d(path, x + 1)[0].sum().compute() == DATA.size
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("d", data=DATA, chunks=(6, 8), compression="gzip")
    zo.copy(tmp_path / "a.h5/d", tmp_path / "copied", verify=True)
    zo.copy(path, tmp_path / "rows", where={"y": x[:, 0] > 0})
    for sizes in ("compute", "stage"):
        zo.to_zarr(x[x > 5], tmp_path / sizes, sizes=sizes, compute=False).compute()
        assert_same(zarr.open_array(tmp_path / sizes)[:], DATA[DATA > 5])
    assert_same(zarr.open_array(tmp_path / "copied")[:], DATA)
    assert_same(zarr.open_array(tmp_path / "rows")[:], DATA[DATA[:, 0] > 0])


def test_random_chains(client, path):
    @fuzzed(st.data(), examples=0.25)
    def check(data):
        with dask.config.set({"array.rechunk.method": "tasks"}):
            results = data.draw(chains(da.from_zarr(path)[:12, :16]))
        assert_fused_like_stock(*results)

    check()


def test_selections_and_stages(client, path, small_batches):
    x, months = da.from_zarr(path), np.arange(len(DATA)) % 4
    climatology = da.stack([x[months == month].mean(0) for month in range(4)])
    with dask.config.set({"array.rechunk.method": "tasks"}):
        assert_fused_like_stock([(x - climatology[months]).std(0)])
        assert_fused_like_stock([x[[40, 3, 3, 17]].max(1), x.vindex[[1, 30], [7, 2]].sum()])
        assert_fused_like_stock([(x - x.mean(1, keepdims=True)).max(1).sum()])


@pytest.mark.parametrize("function", [np.sort, lambda block: block[:1].astype("f8")])
def test_an_unknown_function_as_declared_or_not(client, path, function):
    lazy = da.from_zarr(path).map_blocks(function, dtype="f4").max(0)
    expected = lazy.compute(scheduler="sync")
    with zo.enable():
        assert zo.explain(lazy).results[0].fused
        assert_same(lazy.compute(), expected)


def test_along_axes_over_several_arrays(client, path, small_batches):
    x, weights = da.from_zarr(path), np.arange(1.0, DATA.shape[1] + 1)
    with dask.config.set({"array.rechunk.method": "tasks"}):
        assert_fused_like_stock(
            [(x * weights).std(0), (x - x.mean(0)).max(1), (x + x[::-1]).sum(0)]
        )
    np.testing.assert_allclose(
        zo.mean(path, 1, weights=weights).compute(), np.average(DATA, 1, weights)
    )


def test_a_p2p_rechunk_vanishes_or_is_left_in_place(client, path, plugin):
    x = da.from_zarr(path).rechunk((48, 2), method="p2p")
    with get_task_stream() as stream:
        assert x.max().compute() == DATA.max()
    assert not any("rechunk" in str(task["key"]) for task in stream.data)
    assert zo.median(x.map_blocks(np.sort)).compute() == np.median(DATA)


def test_the_hook_uses_the_clients_settings_and_scans_queue(client, path, plugin):
    with dask.config.set({"zarrops.batch-size": "128 KiB"}):
        held = da.histogram(da.from_zarr(path), 5, (0, 9))[0].persist()
    wait(held)
    assert scan_tasks(client, lambda scheduler, task: scheduler.is_rootish(task)) == [True] * 16


@pytest.mark.parametrize("enabled", [False, True])
def test_annotations_are_kept(client, path, enabled, small_batches):
    if enabled:
        zo.enable()
    with dask.annotate(retries=3):
        lazy = zo.histogram(path, 6, (0, 9))[0]
    held = lazy.persist()
    wait(held)
    assert scan_tasks(client, lambda _, task: task.retries).count(3) >= 10


def test_persisting_sharing_and_toggling_give_no_key_two_tasks(client, path):
    x = da.from_zarr(path)
    h, ours = da.histogram(x, 4, (0, 9))[0], zo.histogram(path, 3)[0]
    before = len(client.log_file.read_text())
    with zo.enable():
        held = h.persist(), ours.persist()
        wait(held)
        found = dask.compute(h, x.max(), ours, zo.median(path))
    assert_same(h.compute(), found[0])
    assert_same(ours.compute(), found[2])
    assert "run_spec" not in client.log_file.read_text()[before:]


def test_a_store_that_workers_cannot_see_is_an_error(client, tmp_path):
    with pytest.raises(zo.SourceNotFoundError, match="memory of another process"):
        zo.median(saved({}, DATA, (6, 8))).compute()
    for compute in (True, False):
        with pytest.raises(zo.SourceNotFoundError, match="memory of another process"):
            dask.compute(zo.to_zarr(da.ones(4), MemoryStore(), compute=compute))
    # The same path names a different folder in each process.
    saved(tmp_path / "x", DATA, (6, 8))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        with pytest.raises(zo.SourceNotFoundError, match="cannot see"):
            zo.median("/proc/self/cwd/x").compute()
        with pytest.raises(zo.WriteError, match="cannot see"):
            zo.to_zarr(da.ones(4), Killing("relative"))


def kill_this_worker_once(marker):
    try:
        os.close(os.open(marker, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


class Killing(LocalStore):
    """Kills the first worker that touches one chunk."""

    def _touch(self, key):
        if key in ("c/5/2", "c/3"):
            kill_this_worker_once(f"{self.root}.killed")

    async def get(self, key, *args, **kwargs):
        self._touch(key)
        return await super().get(key, *args, **kwargs)

    async def set(self, key, value):
        self._touch(key)
        await super().set(key, value)


def test_killing_a_worker_during_a_scan(client, path, small_batches):
    assert_same(zo.histogram(Killing(path), 7)[0].compute(), np.histogram(DATA, 7)[0])
    assert Path(f"{path}.killed").exists()


def test_killing_a_worker_during_steps_along_an_axis(client, path, plugin, small_batches):
    def job(x):
        totals = np.lib.stride_tricks.sliding_window_view(x, 20, 0).max(axis=-1).cumsum(0, "f8")
        return totals.argmax(axis=0)

    lazy = job(da.from_zarr(zarr.open_array(Killing(path))))
    assert zo.explain(lazy).results[0].fused
    assert_same(lazy.compute(), job(DATA))
    assert Path(f"{path}.killed").exists()


@pytest.mark.parametrize("name", ["mean", "median", "regionprops"])
def test_killing_a_worker_during_a_groupby(client, path, tmp_path, small_batches, name):
    labels = blobs(DATA.shape, 30)
    saved(tmp_path / "labels", labels, (12, 10))
    if name == "regionprops":
        found = zo.regionprops(tmp_path / "labels", Killing(path)).compute()
        assert_like_skimage(found, labels, DATA.astype(float))
    else:
        found = getattr(zo.groupby(Killing(path), tmp_path / "labels"), name)().compute()
        expected = by_group(getattr(np, name), DATA, labels, (0, 1), np.unique(labels))
        np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert Path(f"{path}.killed").exists()


@pytest.mark.parametrize("job", ["function", "groups", "hook", "copy"])
def test_killing_a_worker_during_a_change_of_layout(client, path, tmp_path, plugin, job):
    """No worker could make the scratch folder, so a scan must not ask for one."""
    months, small = np.arange(48) % 5, {"zarrops.task-memory": 256, "zarrops.batch-size": 64}
    with dask.config.set(small):
        if job == "copy":
            zo.copy(Killing(path), tmp_path / "a", chunks=(48, 1))
            assert_plain_zarr(tmp_path / "a")
            found, expected = zarr.open_array(tmp_path / "a")[:], DATA
        else:
            with dask.config.set({"zarrops.scratch": path / "zarr.json"}):
                lazy = {
                    "function": lambda: zo.median(Killing(path), axis=0, ignore=1000),
                    "groups": lambda: zo.groupby(Killing(path), months, 0).median(),
                    "hook": lambda: da.median(da.from_zarr(zarr.open_array(Killing(path))), axis=0),
                }[job]()
                assert zo.explain(lazy).results[0].scans[0].scratch_bytes
                try:
                    found = lazy.compute()
                except P2PConsistencyError:  # Dask's restart of a shuffle can lose a race.
                    found = lazy.compute()
                expected = np.median(DATA, axis=0)
    if job == "groups":
        expected = by_group(np.median, DATA, months, (0,), range(5))
    assert_same(found, expected)
    assert Path(f"{path}.killed").exists()


def test_a_change_of_layout_suits_the_scheduler_that_runs_it(client, tmp_path, plugin):
    values = noise((16, 24, 30), "f4")
    saved(tmp_path / "x", values, (1, 24, 30))
    with dask.config.set({"zarrops.task-memory": "8 KiB", "zarrops.scratch": tmp_path / "s"}):
        lazy = da.median(da.from_zarr(tmp_path / "x"), axis=0)
        with dask.config.set(scheduler="threads"):
            found = [lazy.compute(scheduler=client), client.compute(lazy).result()]
        assert not (tmp_path / "s").exists()
        found.append(lazy.compute(scheduler="threads"))
    assert (tmp_path / "s").exists()
    assert all((own == np.median(values, axis=0)).all() for own in found)


def computed_after_seceding(held):
    secede()
    return held[0].compute(scheduler="sync")


@pytest.mark.parametrize("ending", ["whole", "part", "failure", "nested"])
def test_scratch_that_was_planned_without_the_cluster_is_removed(client, tmp_path, ending):
    values, scratch = noise((16, 24, 30), "f4"), tmp_path / "s"
    saved(tmp_path / "x", values, (1, 24, 30))
    small = {"zarrops.task-memory": "2 KiB", "zarrops.batch-size": "1 KiB"}
    with dask.config.set({**small, "zarrops.scratch": scratch}, scheduler="threads"):
        lazy = zo.median(tmp_path / "x", axis=0)
    if ending == "failure":
        (tmp_path / "x/c/9/0/0").write_bytes(b"damaged")
        with pytest.raises(zo.ChunkError):
            lazy.compute()
    elif ending == "nested":
        found = client.submit(computed_after_seceding, [lazy]).result()
        assert_same(found, np.median(values, axis=0))
    else:
        found = (lazy.blocks[0, 0] if ending == "part" else lazy).compute()
        assert (found.size < lazy.size) == (ending == "part")
        assert_same(found, np.median(values, axis=0)[: len(found), : found.shape[1]])
    assert_emptied(scratch)


@pytest.mark.parametrize("is_in_work_area", [False, True])
def test_a_lazy_write_that_fails_leaves_no_slabs(client, tmp_path, is_in_work_area):
    values = noise((16, 24, 30), "f4")
    saved(tmp_path / "x", values, (1, 24, 30))
    scratch = None if is_in_work_area else tmp_path / "s"
    small = {"zarrops.task-memory": "2 KiB", "zarrops.batch-size": "1 KiB"}
    write = partial(zo.to_zarr, tmp_path / "x", tmp_path / "a", chunks=(16, 4, 4), compute=False)
    with dask.config.set({**small, "zarrops.scratch": scratch}):
        lazy = write()
        assert zo.explain(lazy).results[0].scans[0].scratch_bytes
        whole = (chunk := tmp_path / "x/c/9/0/0").read_bytes()
        chunk.write_bytes(b"damaged")
        with pytest.raises(zo.ChunkError):
            lazy.compute()
        assert_emptied(scratch or next(tmp_path.glob("a/.zarrops/partial-*")))
        chunk.write_bytes(whole)
        write(resume=True).compute()
    assert_same(zarr.open_array(tmp_path / "a")[:], values)


def test_scratch_outlives_the_worker_that_made_it(tmp_path):
    values, scratch = noise((16, 24, 30), "f4"), tmp_path / "s"

    def last_map():
        secede()
        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        return values[-1:]

    x = da.from_array(values, (1, 24, 30))
    with cluster(tmp_path) as own:
        own.get_task_stream()
        late = own.submit(last_map)
        x = da.concatenate([x[:-1], da.from_delayed(late, (1, 24, 30), "f4")])
        with dask.config.set({"zarrops.task-memory": "1 KiB", "zarrops.scratch": scratch}):
            future = own.compute(zo.median(x, axis=0))
        while not (scratch.exists() and list(scratch.glob("*/values-*"))):
            time.sleep(0.05)
        (maker,) = (
            event["worker"]
            for event in own.get_task_stream()
            if str(event["key"]).startswith("zarr-scratch")
        )
        own.retire_workers([maker])
        time.sleep(1)
        (tmp_path / "go").touch()
        assert_same(future.result(), np.median(values, axis=0))
        assert_emptied(scratch)


def assert_emptied(folder):
    deadline = time.monotonic() + 30
    while list(folder.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not list(folder.iterdir())


def test_reads_coarsenings_and_stores_under_the_hook(client, path, tmp_path, plugin):
    x = da.from_zarr(path)
    lazy = da.coarsen(np.max, x[3:] - x.min(), {0: 3}).map_blocks(np.negative)
    expected = lazy.compute(scheduler="sync", optimize_graph=False)
    target = saved(tmp_path / "a", 0 * expected, (2,) * x.ndim, shards=(6,) * x.ndim)
    with zo.profile() as measured:
        da.store(lazy, target, lock=False)
    assert_same(target[:], expected)
    assert measured.chunks["decoded"] == 2 * x.npartitions
    assert measured.chunks["written"]


def test_storing_a_persisted_array_into_its_source(client, path, plugin):
    x = da.from_zarr(path)
    da.store((x[::-1] - x.min()).persist(), zarr.open_array(path), lock=False)
    assert_same(zarr.open_array(path)[:], DATA[::-1] - DATA.min())


def test_killing_a_worker_during_a_store(client, path, tmp_path, plugin):
    def copied(block):
        kill_this_worker_once(tmp_path / "killed")
        return block

    x = da.from_zarr(path)
    target = saved(tmp_path / "a", 0 * DATA, (7,) * x.ndim)
    da.store(x.map_blocks(copied, meta=x._meta), target, lock=False)
    assert (tmp_path / "killed").exists()
    assert_same(target[:], DATA)


def test_icechunk_merges_its_workers_writes_under_the_hook(client, path, tmp_path, plugin):
    icechunk = pytest.importorskip("icechunk")
    store_dask = import_module("icechunk.dask").store_dask
    repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path / "r")))
    source, session = da.from_zarr(path) + 1, repository.writable_session("main")
    zarr.create_array(
        session.store, name="v", shape=DATA.shape, chunks=source.chunksize, dtype="f4"
    )
    session.commit("created")
    session = repository.writable_session("main")
    target = zarr.open_array(session.fork().store, path="v")
    session.merge(store_dask(sources=[source], targets=[target]))
    session.commit("stored")
    found = zarr.open_array(repository.readonly_session("main").store, path="v", mode="r")
    assert_same(found[:], DATA + 1)


def test_flox_under_the_hook(client, path):
    flox = pytest.importorskip("flox")
    for method in ("map-reduce", "cohorts"):
        result, _ = flox.groupby_reduce(
            da.from_zarr(path), np.arange(40) // 3, func="nanmax", method=method
        )
        assert_fused_like_stock([result])


@pytest.mark.parametrize("sizes", ["compute", "stage"])
def test_killing_a_worker_during_a_write(client, path, tmp_path, sizes):
    x = da.from_zarr(path)
    zo.to_zarr(x[x > 0], Killing(tmp_path / "a"), sizes=sizes, chunks=(100,))
    assert (tmp_path / "a.killed").exists()
    assert_same(zarr.open_array(tmp_path / "a")[:], DATA[DATA > 0])
    assert_plain_zarr(tmp_path / "a")


def test_cancelling_leaves_nothing_that_looks_finished(client, tmp_path):
    x = da.ones(200, chunks=1).map_blocks(lambda block: time.sleep(0.05) or block, meta=np.empty(0))
    future = client.compute(zo.to_zarr(x, tmp_path / "a", compute=False))
    while not (tmp_path / "a/c").exists():
        time.sleep(0.02)
    future.cancel()
    while client.run_on_scheduler(
        lambda dask_scheduler: any("zarr-write" in str(key) for key in dask_scheduler.tasks)
    ):
        time.sleep(0.05)
    with pytest.raises(zo.SourceNotFoundError, match="not finished"):
        zo.median(tmp_path / "a")


def test_the_profile_and_the_performance_report(client, path, tmp_path):
    pytest.importorskip("bokeh")
    with zo.profile() as measured:
        zo.histogram(path, 5, (0, 9))[0].compute()
        zo.to_zarr(da.from_zarr(path) + 1, tmp_path / "b")
    assert all(measured.seconds.values())
    assert (measured.chunks["decoded"], measured.chunks["written"]) == (80, 40)
    wanted = {f"zarr-{name}" for name in (*measured.seconds, "fetched-bytes", "skipped-chunks")}
    deadline = time.monotonic() + 30
    while wanted - {
        key[2]
        for key in client.run_on_scheduler(
            lambda dask_scheduler: list(dask_scheduler.cumulative_worker_metrics)
        )
        if len(key) == 4
    }:
        assert time.monotonic() < deadline
        time.sleep(0.2)
    with performance_report(tmp_path / "report.html"):
        zo.histogram(path, 4, (0, 9))[0].compute()
    assert all(
        word in (tmp_path / "report.html").read_text() for word in ("zarr-histogram", "zarr-decode")
    )


DASHBOARD_DATA = (
    "JSON.stringify([...(window.Bokeh?.documents[0]?.all_models ?? [])].filter(m => m.data)"
    ".map(m => [m.data instanceof Map ? [...m.data] : m.data]))"
)


def test_the_live_dashboard_shows_our_tasks_and_metrics(client, path, small_batches):
    pytest.importorskip("bokeh")
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the path")
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page()
        held = zo.histogram(path, 11, (0, 9))[0].persist()
        wait(held)
        for view, words in [
            ("status", ["zarr-histogram", "zarr-merge"]),
            ("individual-fine-performance-metrics", ["zarr-decode", "zarr-kernel"]),
        ]:
            page.goto(f"{client.dashboard_url}/{view}")
            page.wait_for_function(
                f"{words}.every(word => {DASHBOARD_DATA}.includes(word))", timeout=60_000
            )
            assert not page.evaluate(f"{DASHBOARD_DATA}.includes('zarr-quantum')")


def test_a_relative_path_means_the_workers_folder(client, tmp_path, monkeypatch, plugin):
    for folder in ("scheduler", "workers"):
        saved(tmp_path / folder / "a", DATA * (folder == "scheduler"), (8, 8))
    monkeypatch.chdir(tmp_path / "scheduler")
    target = zarr.open_array("a")
    before = client.run(os.getcwd), client.run_on_scheduler(os.getcwd)
    client.run(os.chdir, tmp_path / "workers")
    client.run_on_scheduler(os.chdir, tmp_path / "scheduler")
    try:
        da.store(da.ones_like(DATA), target, lock=False)
        assert da.from_zarr(target).max().compute() == 1
    finally:
        client.run(os.chdir, next(iter(before[0].values())))
        client.run_on_scheduler(os.chdir, before[1])
    assert_same(target[:], DATA)
    assert (zarr.open_array(tmp_path / "workers/a")[:] == 1).all()
