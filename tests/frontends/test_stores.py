"""``da.store`` and xarray's ``to_zarr`` under the hook."""

import threading

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from dask.graph_manipulation import bind
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops.execute import threads
from tests.support.arrays import LAYOUTS, assert_same, chunk_shapes, noise, saved, stored_arrays
from tests.support.blocks import indexing_by_zarr
from tests.support.fuzzing import fuzzed
from tests.support.stores import assert_plain_zarr, files_in, watched

DATA = noise((24, 30), "u2") + 1
THREADS = {"scheduler": "threads", "num_workers": 8}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(threads, "PIECE_BYTES", 100)


def writes_by_zarr(*arguments, lock=False, **options):
    with zo.enable(), indexing_by_zarr() as counts:
        da.store(*arguments, lock=lock, **THREADS, **options)
    return counts["writes"]


@st.composite
def places(draw, shape):
    """A region that Dask takes, and the part of it that is filled."""
    region, filled = [], []
    for axis, length in enumerate(shape):
        start = draw(st.integers(0, length - 1))
        step = draw(st.sampled_from([1, 1, 1, 2, 5]))
        stop = draw(st.integers(start + 1, length))
        is_picked = axis and not draw(st.integers(0, 5))
        region.append(
            start if is_picked else slice(start, draw(st.sampled_from([stop, None])), step)
        )
        filled.append(start if is_picked else slice(start, stop, step))
    return tuple(region), tuple(filled)


@pytest.mark.filterwarnings("ignore")
@fuzzed(
    stored_arrays(["?", "u1", "i4", "f4", "f8"], list(LAYOUTS), wild=False), st.data(), examples=3
)
def test_random_stores(stored, data):
    expected, target = stored
    expected = expected.copy()
    region, filled = data.draw(places(expected.shape))
    values = noise(
        expected[filled].shape, data.draw(st.sampled_from(["u1", "i8", expected.dtype])), 5
    )
    values[: data.draw(st.integers(0, 3))] = target.fill_value or 0
    chunks = data.draw(chunk_shapes(values.ndim))
    source = (
        da.from_zarr(saved({}, values, chunks))
        if data.draw(st.booleans())
        else da.from_array(values, chunks)
    )
    lazy = da.store(source, target, lock=False, regions=region, compute=False)
    (report,) = zo.explain(lazy).results
    with zo.enable(), indexing_by_zarr() as counts:
        lazy.compute(**THREADS)
    assert bool(counts["writes"]) == ("codecs are run by zarr" in repr(report))
    expected[filled] = values
    assert_same(target[...].astype(expected.dtype), expected)


@pytest.mark.parametrize("blocks", [(1, 30), (5, 7), (12, 10), (24, 30)])
@pytest.mark.parametrize("dtype", ["u2", "M8[s]"])
def test_each_object_is_written_once_even_where_zarr_does_it(blocks, dtype):
    target, store = watched(np.zeros_like(DATA, dtype), (4, 5), shards=(12, 10))
    assert writes_by_zarr(da.from_array(DATA.astype(dtype), blocks), target)
    assert list(store.sets.values()) == [1] * 6
    assert_same(target[:], DATA.astype(dtype))


def test_several_stores_that_share_objects(tmp_path):
    target = saved(tmp_path / "a", 0 * DATA, (12, 10))
    handles = [zarr.open_array(tmp_path / "a") for _ in range(23)]
    rows = [da.from_array(DATA[n : n + 1], 10) for n in range(23)]
    with zo.profile() as measured:
        assert not writes_by_zarr(rows, handles, regions=[(slice(n, n + 1),) for n in range(23)])
    assert measured.chunks["written"] >= 6
    assert_same(target[:23], DATA[:23])
    assert not target[23].any()
    assert_plain_zarr(tmp_path / "a")


def test_a_store_that_waits_for_another(tmp_path, plugin):
    target = saved(tmp_path, 0 * DATA, (12, 10))
    first = da.store(da.from_array(DATA, 7), target, lock=False, compute=False)
    later = da.store(
        bind(da.ones((5, 30), chunks=4, dtype="u2"), first), target, lock=False, compute=False
    )
    dask.compute(first, later, **THREADS)
    assert_same(target[:], np.where(np.arange(24)[:, None] < 5, 1, DATA).astype("u2"))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_with_regions_and_appends(tmp_path, zarr_format, plugin):
    values = np.where(DATA > 40, np.nan, DATA).astype("f4")
    ds = xr.Dataset({"v": (("t", "x"), da.from_array(values, (1, 30)))})
    options = {"store": tmp_path / "a", "safe_chunks": False, "consolidated": False}
    packing = {"v": {"chunks": (5, 30), "dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    with indexing_by_zarr() as counts, dask.config.set(THREADS):
        ds.isel(t=slice(13)).to_zarr(**options, encoding=packing, zarr_format=zarr_format)
        ds.isel(t=slice(13, None)).to_zarr(**options, append_dim="t", compute=False).compute()
        (ds.isel(t=slice(3, 17)) * 2).to_zarr(**options, region={"t": slice(3, 17)})
    values[3:17] *= 2
    assert not counts["writes"]
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "a", consolidated=False).v, values)
    assert_plain_zarr(tmp_path / "a")


@pytest.mark.parametrize("write_empty", [False, True])
def test_chunks_of_fill_are_deleted_or_written_as_the_array_says(tmp_path, write_empty):
    target = saved(tmp_path, DATA, (12, 10), config={"write_empty_chunks": write_empty})
    assert not writes_by_zarr(da.zeros((12, 30), chunks=10, dtype="u2"), target)
    assert len(files_in(tmp_path / "c")) == (6 if write_empty else 3)
    assert not target[:12].any()


@pytest.mark.parametrize("blocks", [(12, 10), (5, 7)])
@pytest.mark.parametrize(
    "odd",
    [
        lambda block: block.view(np.recarray),
        lambda block: block[0, 0],
        lambda block: block[:0],
        lambda block: block * 1000.5,
        lambda block: None if block[0, 0] % 2 else block,
    ],
)
def test_blocks_that_are_not_as_declared_are_stored_as_by_stock(blocks, odd):
    ours, theirs = (saved({}, DATA[::-1], (12, 10)) for _ in range(2))
    source = da.from_array(DATA % 60, blocks).map_blocks(odd, meta=DATA[:0])
    da.store(source, theirs, scheduler="sync")
    writes_by_zarr(source, ours)
    assert_same(ours[:], theirs[:])


class CountingLock:
    def __init__(self):
        self.count, self._lock = 0, threading.Lock()
        self.release = self._lock.release

    def acquire(self):
        self._lock.acquire()
        self.count += 1


def test_a_lock_and_return_stored_are_left_to_stock(plugin):
    x, target, lock = da.from_array(DATA, (12, 10)), saved({}, 0 * DATA, (12, 10)), CountingLock()
    assert writes_by_zarr(x, target, lock=lock) == lock.count == 6
    assert "lock=False" in repr(zo.explain(da.store(x, target, compute=False)))
    for compute in (True, False):
        stored = da.store(x + compute, target, lock=False, return_stored=True, compute=compute)
        assert_same(stored.compute(), DATA + compute)


def test_only_the_blocks_that_are_computed_are_stored(plugin):
    target = saved({}, 0 * DATA, (12, 10))
    da.store(da.from_array(DATA, 5), target, lock=False, compute=False).blocks[0, 1].compute()
    assert np.array_equal(np.argwhere(target[:])[[0, -1]], [[0, 5], [4, 9]])


@pytest.mark.parametrize("region", [np.s_[-24:, :], np.s_[:, :, :]])
def test_what_stock_refuses_is_still_refused(region, plugin):
    with pytest.raises((ValueError, NotImplementedError, IndexError)):
        da.store(da.from_array(DATA, 12), saved({}, DATA, (12, 10)), lock=False, regions=region)


def test_a_read_only_target_is_not_written(tmp_path, plugin):
    saved(tmp_path, DATA, (12, 10))
    with pytest.raises(ValueError, match="read-only"):
        da.store(da.ones_like(DATA), zarr.open_array(tmp_path, mode="r"), lock=False)


def test_annotations_stay_with_the_write():
    with dask.annotate(retries=3):
        lazy = da.store(
            da.from_array(DATA, 5), saved({}, DATA, (12, 10)), lock=False, compute=False
        )
    graph = zo.optimize(lazy.dask, lazy.__dask_keys__())
    (writing,) = (layer for name, layer in graph.layers.items() if name.startswith("zarr-write"))
    assert writing.annotations == {"retries": 3}


def test_icechunk_on_threads():
    icechunk = pytest.importorskip("icechunk")
    repository = icechunk.Repository.create(icechunk.in_memory_storage())
    session = repository.writable_session("main")
    target = saved(session.store, 0 * DATA, (4, 5), shards=(12, 10))
    assert not writes_by_zarr(da.from_array(DATA * (DATA > 60), 5), target)
    assert not writes_by_zarr(da.from_array(DATA[:20], 5), target)
    session.commit("stored")
    found = zarr.open_array(repository.readonly_session("main").store, mode="r")
    with zo.enable(), indexing_by_zarr() as counts:
        assert_same(da.from_zarr(found)[:20].compute(), DATA[:20])
    assert not counts["reads"]


@pytest.mark.filterwarnings("ignore")
@fuzzed(st.sampled_from(["zstd", "sharded", "v2 blosc", "v2 bz2"]), st.data(), examples=2)
def test_random_appends_through_handles_that_remember_older_shapes(layout, data):
    store, expected = zarr.storage.MemoryStore(), DATA[:0, :3]
    saved(store, DATA[:1, :3], data.draw(chunk_shapes(2)), layout)
    appends = []
    for rows in data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4)):
        start, expected = len(expected), DATA[: len(expected) + rows, :3]
        (handle := zarr.open_array(store)).resize(expected.shape)
        source = da.from_array(expected[start:], data.draw(chunk_shapes(2)))
        appends.append(
            da.store(source, handle, lock=False, regions=np.s_[start:, :], compute=False)
        )
    appends = data.draw(st.permutations(appends))
    with zo.enable():
        for together in [appends] if data.draw(st.booleans()) else zip(appends):
            dask.compute(*together, **THREADS)
    assert_same(zarr.open_array(store)[:], expected)


def test_what_lies_beyond_a_shrunken_edge_does_not_come_back(tmp_path):
    target = saved(tmp_path, DATA[0], (30,))
    target.resize((10,))
    assert not writes_by_zarr(da.from_array(DATA[1, :10]), target)
    target.resize((30,))
    assert not target[10:].any()


@pytest.mark.parametrize("reads", [False, True])
def test_a_relative_path_is_resolved_when_the_task_runs(tmp_path, monkeypatch, plugin, reads):
    for folder, values in [("planned", DATA * 0), ("run", DATA)]:
        saved(tmp_path / folder / "a", values, (12, 10))
    monkeypatch.chdir(tmp_path / "planned")
    array = zarr.open_array("a")
    lazy = (
        da.from_zarr(array).max()
        if reads
        else da.ones_like(DATA).store(array, lock=False, compute=False)
    )
    (optimized,) = dask.optimize(lazy)
    monkeypatch.chdir(tmp_path / "run")
    result = optimized.compute()
    assert result == DATA.max() if reads else (array[:] == 1).all()
    assert not zarr.open_array(tmp_path / "planned/a")[:].any()
