"""Blocks that stay in the graph come from our reader."""

import operator
import shutil
import sys
import threading
import time

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from dask.diagnostics import Callback
from hypothesis import strategies as st
from zarr.codecs import BloscCodec, TransposeCodec
from zarr.storage import LocalStore, ZipStore

import dask_zarrops as zo
from dask_zarrops.execute import slicer, threads
from dask_zarrops.storage.backends.store import StoreBackend
from dask_zarrops.storage.codecs import compressors, symbols
from tests.support.arrays import assert_same, chunk_shapes, noise, saved, stored_arrays
from tests.support.blocks import assert_read_like_stock, indexing_by_zarr
from tests.support.chains import views
from tests.support.fuzzing import fuzzed
from tests.support.stores import watched

DATA = noise((24, 30), "u2")
DIRECT = ["raw", "zstd", "blosc", "gzip", "crc32c", "big-endian", "transposed", "sharded"]
DIRECT += ["index first", "dotted", "v2 blosc", "v2 fortran", "v2 nested"]


@pytest.fixture
def x(tmp_path):
    saved(tmp_path / "x", DATA, (4, 6))
    return da.from_zarr(tmp_path / "x")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Blocks of a few chunks are shared between threads."""
    for module in (slicer, threads):
        monkeypatch.setattr(module, "PIECE_BYTES", 100)
        monkeypatch.setattr(module, "THREADS", 3)


def unknown(block):
    return np.sort(block)


def in_place(block):
    block[...] = block[::-1] + (block > 3)
    return block


def decodings(*results):
    return assert_read_like_stock(*results).chunks["decoded"]


@fuzzed(
    stored_arrays(["?", "u1", "i2", "i8", "f4", "f8"], DIRECT, wild=False), st.data(), examples=3
)
def test_random_views_under_unknown_functions(stored, data):
    values, array = stored
    chunks = data.draw(st.sampled_from([None, -1]) | chunk_shapes(values.ndim))
    x = da.from_zarr(array, chunks=chunks, inline_array=data.draw(st.booleans()))
    x = x.astype("u1") if values.dtype == bool else x
    ends = st.sampled_from(
        [
            lambda v: v,
            lambda v: v.map_blocks(unknown),
            lambda v: v.map_overlap(unknown, depth={0: 1}, boundary="reflect"),
            lambda v: v.cumsum(0),
            lambda v: (v - v.max(axis=0)).map_blocks(unknown),
            lambda v: v[[0, -1, 0]],
        ]
    )
    count = data.draw(st.integers(1, 2))
    assert_read_like_stock(*(data.draw(ends)(data.draw(views(x))) for _ in range(count)))


@fuzzed(stored_arrays(["u1", "i4", "f4"], DIRECT, wild=False), st.data())
def test_a_function_may_change_its_block(stored, data):
    values, array = stored
    x = da.from_zarr(array, chunks=data.draw(chunk_shapes(values.ndim)))
    view = data.draw(st.sampled_from([x, x[::-1], x + 1, x.T, x.astype(x.dtype), x.rechunk(3)]))
    for _ in range(2):
        assert_read_like_stock(view.map_blocks(in_place, meta=view._meta))


@pytest.mark.parametrize(
    "options", [{}, {"zarr_format": 2, "order": "F"}, {"config": {"order": "F"}}]
)
@pytest.mark.parametrize(
    "build", [lambda x: x, lambda x: x * 2, lambda x: x.T, lambda x: x.rechunk((8, 12)), np.real]
)
def test_a_block_is_writable_and_in_stocks_order(options, build):
    values = DATA[:22, :28].copy()
    values[:8] = 0
    lazy, seen = build(da.from_zarr(saved({}, values, (4, 6), **options))), []

    def look(block, block_id):
        flags = block.flags
        seen.append(
            (block_id, block.dtype, flags.writeable, flags.c_contiguous, flags.f_contiguous)
        )
        return block

    looking = lazy.map_blocks(look, meta=lazy._meta)
    assert_read_like_stock(looking)
    assert sorted(seen[: len(seen) // 2]) == sorted(seen[len(seen) // 2 :])


def test_a_block_owns_its_memory(x, plugin):
    assert all(block.flags.owndata for block in dask.compute(*x[:22].to_delayed().ravel()))


def test_steps_and_slices_are_folded_in_and_only_their_chunks_read(x):
    lazy = ((x + 1)[5:11, :12] * 2).map_blocks(unknown)
    assert decodings(lazy) == 4
    (report,) = zo.explain(lazy).results
    assert report.blocks_read[0].endswith("x[5:11, 0:12], with add, multiply")
    assert report.tasks_after == 1 + 2 * 4
    assert "blocks  " in repr(zo.explain(lazy))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: [x.rechunk((24, 1))],
        lambda x: [(x + 1).rechunk((5, 7)) * 2],
        lambda x: [(x + 1).map_blocks(unknown), (x * 2).map_blocks(unknown)],
        lambda x: [x[1:] - x[:-1]],
        lambda x: [da.concatenate([x, x])],
        lambda x: [x, x.sum()],
    ],
)
def test_no_chunk_is_decoded_more_often_than_by_stock(x, build):
    assert decodings(*build(x)) == 30


def test_a_slice_of_one_large_block_that_is_not_folded_reads_only_its_chunks(tmp_path, plugin):
    x = da.from_zarr(saved(tmp_path, DATA, (4, 6), zarr_format=2, order="F"), chunks=-1)
    for index in [np.s_[5, 7], np.s_[5:7, None, 7], np.s_[[5, 4], 7]]:
        assert_same(x[index].compute(), DATA[index])
    picked = x.map_blocks(operator.getitem, ([5, 1], slice(0, 6)), chunks=(2, 6), dtype="u2")
    assert_same(picked.compute(), DATA[[5, 1], :6])


def test_a_plane_of_a_large_stack_costs_only_its_own_array():
    stack = da.stack([da.from_zarr(saved({}, DATA + n, (12, 30))) for n in range(20)])
    assert len(zo.explain(stack[7]).results[0].blocks_read) == 1
    assert decodings(stack[7]) == 2


def test_xarray_with_packed_values(tmp_path):
    values = np.where(DATA > 30, np.nan, DATA / 2)
    packing = {"v": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1, "chunks": (4, 6)}}
    xr.Dataset({"v": (("y", "x"), values)}).to_zarr(tmp_path, encoding=packing, consolidated=False)
    v = xr.open_zarr(tmp_path, consolidated=False).v
    assert_read_like_stock(v.data, v.isel(y=slice(3, 9)).data.map_blocks(unknown))
    assert_read_like_stock(v.where(v > 3).fillna(1).data.map_blocks(in_place, meta=v.data._meta))


def test_a_zip_file(tmp_path):
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        saved(store, DATA, (4, 6))
    with ZipStore(tmp_path / "a.zip") as store:
        assert_read_like_stock(da.from_zarr(zarr.open_array(store, mode="r")))


def test_a_damaged_chunk_is_named_and_a_deleted_array_is_not_fill(x, tmp_path, plugin):
    (tmp_path / "x/c/2/3").write_bytes(b"damaged")
    with pytest.raises(zo.ChunkError, match="c/2/3"):
        x.map_blocks(unknown).compute()
    shutil.rmtree(tmp_path / "x")
    with pytest.raises(zo.SourceNotFoundError):
        x.compute()


def test_the_metadata_is_not_fetched_for_every_block(plugin, monkeypatch):
    x, keys, get = da.from_zarr(saved({}, DATA * (DATA > 50), (4, 6))), [], StoreBackend._get
    monkeypatch.setattr(StoreBackend, "_get", lambda *a: keys.append(a[2].key) or get(*a))
    started = time.time()
    x.compute(scheduler="sync")
    at_once = 2 * threads.THREADS  # Each thread may ask twice before any has had an answer.
    assert 1 <= keys.count("zarr.json") <= at_once * (1 + int(time.time() - started))


class Subclassed(LocalStore):
    pass


@pytest.mark.parametrize(
    ("opening", "reason"),
    [
        (lambda path: watched(DATA, (4, 6))[0], "Watched"),
        (lambda path: saved(Subclassed(path), DATA, (4, 6)), "Subclassed"),
        (lambda path: saved(path, DATA.astype(">u2"), (4, 6), zarr_format=2), ">u2"),
        (lambda path: saved(path, DATA.astype(">u2"), (4, 6)), ">u2"),
        (lambda path: saved(path, DATA.astype("M8[s]"), (4, 6)), "not numeric"),
        (lambda path: saved(path, DATA, (4, 6), "v2 bz2"), "codecs"),
    ],
)
def test_what_is_not_shown_equal_stays_stock(tmp_path, opening, reason):
    x = da.from_zarr(opening(tmp_path))
    assert_read_like_stock(x[1:], by_zarr=True)
    assert reason in " ".join(zo.explain(x).results[0].reasons)


@pytest.mark.parametrize(
    "setting", [{"ndbuffer": "zarr.buffer.gpu.NDBuffer"}, {"async.timeout": 9}]
)
def test_other_settings_of_zarr_stay_stock(x, setting):
    with zarr.config.set(setting):
        assert not zo.explain(x).results[0].blocks_read
    assert zo.explain(x).results[0].blocks_read


def test_the_hook_opens_and_lists_nothing(x, tmp_path):
    target = zarr.create_array(tmp_path / "a", shape=x.shape, chunks=(5, 5), dtype="f8")
    lazy, events = da.store(x[::-1] - x.mean(), target, lock=False, compute=False), []
    watching = [True]

    def audit(event, arguments):
        if (
            watching
            and event in ("open", "os.scandir", "os.listdir")
            and str(tmp_path) in str(arguments[0])
        ):
            events.append(event)

    sys.addaudithook(audit)
    tasks = zo.optimize(lazy.dask, lazy.__dask_keys__())
    watching.clear()
    assert not events
    assert any("zarr-write" in str(key) for key in tasks)


def most_blocks_held(lazy):
    held = [0]

    def note(key, result, graph, state, worker):
        held.append(
            sum(np.shape(v) == (4, 6) for v in state["cache"].values() if isinstance(v, np.ndarray))
        )

    with Callback(posttask=note):
        lazy.compute(num_workers=4)
    return max(held)


@pytest.mark.parametrize(
    "centred",
    [
        lambda x: x - x.mean(),
        lambda x: (x - x.mean(axis=0)) / x.std(axis=0),
        lambda x: (x + x) / x.max(),
    ],
)
def test_a_source_that_is_needed_twice_is_read_again(tmp_path, centred):
    x = da.from_zarr(saved(tmp_path, noise((240, 12), "u2"), (4, 6)))
    lazy = centred(x).map_blocks(unknown).topk(1, axis=0)
    assert assert_read_like_stock(lazy, rtol=1e-12).chunks["decoded"] == 240
    assert zo.explain(lazy).results[0].reads_again
    assert "second time" in repr(zo.explain(lazy))
    assert most_blocks_held(lazy) >= 60
    zo.enable()
    assert most_blocks_held(lazy) <= 16


def test_the_second_read_waits_for_the_reduction(x, plugin, monkeypatch):
    lazy, order, finished = x.map_overlap(unknown, depth=1) - x.mean(), [], threading.Event()
    read = slicer.BlockSlicer.__getitem__
    monkeypatch.setattr(
        slicer.BlockSlicer, "__getitem__", lambda *a: order.append(finished.is_set()) or read(*a)
    )
    with (
        Callback(posttask=lambda key, *_: "mean_agg" in str(key) and finished.set()),
        dask.config.set({"optimization.fuse.active": False}),
    ):
        lazy.compute(num_workers=8)
    assert order == [True] * 30


def test_blocks_are_kept_where_reading_again_is_dear_or_useless(x, monkeypatch):
    whole_rows = da.from_zarr(saved({}, DATA, (4, 30)))
    lazy = whole_rows - whole_rows.mean(axis=1, keepdims=True)
    assert "its own result" in zo.explain(lazy).results[0].reasons[0]
    monkeypatch.setattr("dask_zarrops.storage.backends.local.LocalBackend.is_remote", True)
    assert "remote and only" in zo.explain(x - x.mean()).results[0].reasons[0]
    assert assert_read_like_stock(x - x.mean(), rtol=1e-12).chunks["decoded"] == 30
    with dask.config.set({"zarrops.task-memory": 500}):
        assert zo.explain(x - x.mean()).results[0].reads_again


@pytest.mark.parametrize("through_a_link", [False, True])
@pytest.mark.parametrize(
    "change", [lambda x: x[::-1] - x.min(), lambda x: x[4:] + x[:-4], lambda x: x[1:]]
)
def test_an_array_that_is_changed_in_place_is_read_as_stock_reads_it(
    tmp_path, change, through_a_link, plugin
):
    values = noise((400, 6), "i4")
    target = saved(tmp_path / "a", values, (4, 6))
    (tmp_path / "link").symlink_to(tmp_path / "a")
    changed = change(da.from_zarr(tmp_path / ("link" if through_a_link else "a")))
    lazy = da.store(changed.rechunk(4), target, lock=False, compute=False)
    with indexing_by_zarr() as counts, zo.profile() as measured:
        lazy.compute()
    assert not counts.total()
    assert measured.chunks["decoded"] <= 101
    assert_same(target[: len(changed)], change(values))


@pytest.mark.parametrize(
    "change", [lambda x: x[::-1] - x.min(), lambda x: x.rechunk(-1)[::-1].rechunk(4)]
)
def test_blocks_that_go_on_to_a_later_graph_are_read_once_and_early(tmp_path, change, plugin):
    values = noise((40, 4), "i4")
    target = saved(tmp_path, values, (4, 4))
    x = da.from_zarr(target)
    expected = change(x).compute()
    (first_block,) = dask.optimize(change(x).blocks[0])
    with zo.profile() as measured:
        assert_same(first_block.compute(), expected[:4])
    assert measured.chunks["decoded"] == 10
    da.store(*dask.optimize(change(x)), target, lock=False, scheduler="sync")
    assert_same(target[:], expected)


def test_our_own_writer_reads_its_source_again_too(tmp_path, plugin):
    values = noise((240, 12), "u2")
    x = da.from_zarr(saved(tmp_path / "x", values, (4, 6)))
    with zo.profile() as measured:
        zo.to_zarr(x - x.mean(), tmp_path / "a")
    assert measured.chunks["decoded"] == 240
    np.testing.assert_allclose(zarr.open_array(tmp_path / "a")[:], values - values.mean())


def test_compute_decodes_straight_into_its_result(x, plugin):
    keys = []
    with Callback(pretask=lambda key, *_: keys.append(key)):
        found = (x[1:, ::-1] + 1).compute()
    assert_same(found, DATA[1:, ::-1] + 1)
    assert len(keys) <= 2  # One task, and the alias that Dask's fusion leaves.
    assert (found.flags.writeable, found.flags.owndata) == (True, True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shards": (16, 256, 512)},
        {"zarr_format": 2, "order": "F"},
        {"filters": [TransposeCodec(order=(1, 0, 2))]},
    ],
    ids=["plain", "sharded", "Fortran", "transposed"],
)
@pytest.mark.parametrize(
    "index", [..., np.s_[3:-2], np.s_[:, 5:], np.s_[::2], np.s_[::-1], np.s_[:, 1]]
)
def test_whole_cut_and_absent_chunks_are_loaded_into_place(tmp_path, plugin, options, index):
    values = noise((30, 256, 512), "u2")
    values[8:12] = 0
    x = da.from_zarr(saved(tmp_path / "large", values, (4, 256, 512), **options))
    assert_same(x[index].compute(), values[index])


def test_a_large_blosc_chunk_is_shared_between_threads(tmp_path, plugin, monkeypatch):
    values = noise((64, 128, 128), "u2")
    saved(tmp_path / "one", values, values.shape, compressors=BloscCodec(blocksize=1 << 16))
    threads, decodes = [], symbols.decodes
    symbols.decoder_for("blosc")
    monkeypatch.setattr(compressors, "_BYTES_PER_THREAD", 1 << 19)
    monkeypatch.setattr(compressors, "CPU_COUNT", 3)
    monkeypatch.setattr(symbols, "decodes", lambda *own: threads.append(own[3]) or decodes(*own))
    assert_same(zo.max(tmp_path / "one", 0).compute(), values.max(0))
    assert set(threads) == {3}
    chunk = tmp_path / "one/c/0/0/0"
    data = chunk.read_bytes()
    chunk.write_bytes(data[:16] + b"\xff" * 64 + data[80:])
    with pytest.raises(zo.ChunkError, match="c/0/0/0"):
        zo.max(tmp_path / "one", 0).compute()
