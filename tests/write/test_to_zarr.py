import errno
import itertools
import os
import shutil
import subprocess
import sys
from collections import Counter

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import tensorstore
import zarr
from dask.local import get_sync
from hypothesis import strategies as st
from zarr.storage import LocalStore, MemoryStore, ZipStore

import dask_zarrops as zo
from dask_zarrops.storage.backends.local import LocalBackend
from tests.support.arrays import (
    LAYOUTS,
    assert_same,
    assert_same_bits,
    chunk_shapes,
    layout_arguments,
    noise,
    regions,
    saved,
    stored_arrays,
)
from tests.support.fuzzing import fuzzed
from tests.support.stores import Watched, assert_plain_zarr, files_in, watched

SQUARE = np.arange(1, 64 * 64 + 1, dtype="i4").reshape(64, 64)
both_modes = pytest.mark.parametrize("sizes", ["compute", "stage"])


def read(place, **options):
    return zarr.open_array(place, mode="r", **options)[...]


def failing(x, block=(1, 1)):
    def checked(values, block_id):
        if block_id == block:
            raise RuntimeError("boom")
        return values

    return x.map_blocks(checked, meta=x._meta)


@fuzzed(stored_arrays(layouts=["zstd", "sharded"]), st.sampled_from(list(LAYOUTS)), st.data())
def test_any_source_into_any_layout(stored, layout, data):
    values, array = stored
    region = data.draw(regions(values.shape))
    x = data.draw(
        st.sampled_from(
            [da.from_zarr(array), da.from_array(values, data.draw(chunk_shapes(values.ndim)))]
        )
    )[region]
    store, chunks = MemoryStore(), tuple(data.draw(st.integers(1, 4)) for _ in values.shape)
    zo.to_zarr(x, store, **layout_arguments(layout, chunks))
    assert_same_bits(read(store), values[region])


@fuzzed(stored_arrays(wild=False), st.data())
def test_any_region_of_an_existing_array(stored, data):
    values, array = stored
    region = data.draw(regions(values.shape, steps=(1, 1, 2), integers=True))
    values[region] = new = noise(values[region].shape, values.dtype, 5) * values.dtype.type(
        data.draw(st.booleans())
    )
    zo.to_zarr(da.from_array(np.asarray(new), data.draw(st.integers(1, 4))), array, region=region)
    assert_same_bits(array[...], values)


@fuzzed(
    stored_arrays(layouts=["zstd"], wild=False), st.sampled_from(["compute", "stage"]), st.data()
)
def test_any_mask(stored, sizes, data):
    values, array = stored
    x = data.draw(
        st.sampled_from(
            [da.from_zarr(array), da.from_array(values, data.draw(chunk_shapes(values.ndim)))]
        )
    )
    limit, axis = (
        data.draw(st.sampled_from([-100, 0, 15, 100])),
        data.draw(st.integers(0, values.ndim - 1)),
    )
    line = tuple(slice(None) if a == axis else 0 for a in range(values.ndim))
    select = data.draw(
        st.sampled_from(
            [
                lambda a: a[a > limit],
                lambda a: a.T[limit < a.T] * 2,
                lambda a: (a * 2)[np.flip(a) > limit],
                lambda a: a[(*[slice(None)] * axis, a[line] > limit)],
                lambda a: np.unique(a),
                lambda a: np.nonzero(a > limit)[0],
            ]
        )
    )
    store, lazy = MemoryStore(), select(x)
    zo.to_zarr(lazy, store, sizes=sizes)
    assert_same(read(store), select(values))
    assert np.isnan(lazy.shape).any()


def test_the_geneticists_code(tmp_path, plugin):
    data = np.random.default_rng(0).integers(1, 10, size=1000)
    x = da.from_array(data)
    dask.compute(da.to_zarr(x[x > 5], url=tmp_path / "a", compute=False, component="/data"))
    x[x > 5].to_zarr(tmp_path / "b")
    assert_same(zarr.open_group(tmp_path / "a")["data"][:], data[data > 5])
    assert_same(read(tmp_path / "b"), data[data > 5])
    assert_plain_zarr(tmp_path / "a")


@both_modes
def test_few_rows_get_one_sensible_chunk(tmp_path, sizes):
    x = da.from_array(SQUARE, (2, 64))
    zo.to_zarr(x[x[:, 0] % 7 == 1], tmp_path / "a", sizes=sizes)
    assert zarr.open_array(tmp_path / "a").chunks == (10, 64)
    assert_plain_zarr(tmp_path / "a")


@both_modes
def test_a_dataframe(tmp_path, sizes):
    frame = dd.from_pandas(pd.DataFrame(SQUARE[:, :2], columns=["a", "b"]), 5)
    zo.to_zarr(frame[frame.a > 2000].to_dask_array(), tmp_path, sizes=sizes)
    assert_same(read(tmp_path), SQUARE[SQUARE[:, 0] > 2000, :2])


@pytest.mark.parametrize("rows", [False, True])
def test_sizes_come_from_the_mask_alone(tmp_path, rows):
    array, store = watched(SQUARE, (8, 8))
    mask = SQUARE[:, 0] % 3 == 0 if rows else SQUARE % 3 == 0
    lazy = zo.to_zarr(
        da.from_zarr(array).map_blocks(np.copy)[da.from_array(mask, 8)],
        tmp_path / "a",
        compute=False,
    )
    assert not store.gets
    assert not (tmp_path / "a").exists()
    lazy.compute()
    assert store.passes == 1
    assert_same(read(tmp_path / "a"), SQUARE[mask])


@pytest.mark.parametrize("first_share", [0, 0.5])
def test_a_mask_drawn_afresh(tmp_path, first_share):
    draws = itertools.count()
    x = da.arange(1000, chunks=100)
    mask = x.map_blocks(
        lambda b: (
            np.random.default_rng(n := next(draws)).random(100) < (first_share if n < 10 else 0.5)
        ),
        meta=np.empty(0, bool),
    )
    with pytest.raises(zo.DataChangedError, match='sizes="stage"'):
        zo.to_zarr(x[mask], tmp_path / "a")
    with pytest.raises(zo.DataChangedError, match='sizes="stage"'):
        zo.to_zarr(x[mask].compute_chunk_sizes(), tmp_path / "a")
    assert os.listdir(tmp_path) == []
    before = next(draws)
    with dask.config.set(scheduler="sync"):
        zo.to_zarr(x[mask], tmp_path / "a", sizes="stage", compute=False).compute()
    assert next(draws) == before + 11
    drawn = [
        np.flatnonzero(np.random.default_rng(before + n).random(100) < 0.5) for n in range(1, 11)
    ]
    stored = read(tmp_path / "a")
    assert np.all(np.diff(stored) > 0)
    assert sorted((stored[stored // 100 == n] % 100).tolist() for n in range(10)) == sorted(
        d.tolist() for d in drawn
    )


@pytest.mark.parametrize(
    "options",
    [{"chunks": (32, 32)}, {"shards": (32, 32)}, {"shards": (20, 20)}, {"chunks": (10, 7)}],
)
def test_objects_larger_than_the_blocks_have_one_writer(options, plugin):
    store = Watched()
    da.to_zarr(da.from_array(SQUARE, 8), store, **options)
    assert_same(read(store), SQUARE)
    assert set(store.sets.values()) == {1}


def test_an_existing_shard_larger_than_dasks_chunk_size(plugin):
    array, store = watched(SQUARE * 0, (8, 8), shards=(64, 32))
    with dask.config.set({"array.chunk-size": "1 KiB"}):
        da.to_zarr(da.from_array(SQUARE, 8), array)
    assert_same(array[:], SQUARE)
    assert store.sets == {"c/0/0": 1, "c/0/1": 1}


@pytest.mark.parametrize("atomic", [True, False])
def test_overwriting_ones_own_source(tmp_path, plugin, atomic, monkeypatch):
    if not atomic:
        monkeypatch.setattr(LocalBackend, "exchange", lambda *_: False)
    saved(tmp_path / "a", SQUARE, (8, 8))
    lazy = (da.from_zarr(tmp_path / "a")[::-1] + 100).to_zarr(
        tmp_path / "a", overwrite=True, compute=False
    )
    assert_same(read(tmp_path / "a"), SQUARE)
    lazy.compute()
    with pytest.raises(zo.TargetError, match="twice"):
        lazy.compute()
    (da.from_zarr(tmp_path / "a") + 1).to_zarr(tmp_path / "a", overwrite=True)
    assert_same(read(tmp_path / "a"), SQUARE[::-1] + 101)
    assert_plain_zarr(tmp_path / "a")


def test_a_store_that_cannot_swap_refuses_to_overwrite_its_source():
    array, store = watched(SQUARE, (8, 8))
    with pytest.raises(zo.TargetError, match="is a source"):
        zo.to_zarr(da.from_zarr(array) + 1, store, overwrite=True)
    assert_same(read(store), SQUARE)
    zo.to_zarr(da.zeros((9, 9), dtype="u1"), store, mode="w")
    assert_same(read(store), np.zeros((9, 9), "u1"))


def test_writing_into_the_array_that_is_read(tmp_path, plugin):
    array = saved(tmp_path / "a", SQUARE, (8, 8))
    da.to_zarr(da.from_zarr(array).T, array)
    assert_same(array[:], SQUARE.T)
    assert_plain_zarr(tmp_path / "a")


def test_what_is_not_zarr_is_never_deleted(tmp_path, plugin):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis/draft.txt").write_text("years of work")
    x = da.ones(3)
    for target in (tmp_path, tmp_path / "thesis", tmp_path / "thesis/draft.txt"):
        with pytest.raises(zo.TargetExistsError, match="left as it is"):
            da.to_zarr(x, target, overwrite=True)
    zo.to_zarr(x, tmp_path / "thesis", component="ones")
    with pytest.raises(zo.TargetExistsError, match="draft.txt"):
        zo.to_zarr(x, tmp_path / "thesis", overwrite=True)
    assert (tmp_path / "thesis/draft.txt").read_text() == "years of work"


def test_safe_calls_are_only_stores(tmp_path, plugin):
    x, array = da.from_array(SQUARE, 16), saved(tmp_path / "existing", SQUARE, (8, 8))
    with zo.profile() as measured:
        da.to_zarr(x, str(tmp_path / "a"))
        x.to_zarr(str(tmp_path / "a"), overwrite=True)
        da.to_zarr(x[:16], array, region=np.s_[3:19, :])
    assert measured.bytes["planned"] == 0 < measured.chunks["written"]
    assert_same(read(tmp_path / "a"), SQUARE)
    zo.disable()
    with pytest.raises(ValueError, match="unknown chunk sizes"):
        x[x > 0].to_zarr(tmp_path / "b")


@pytest.mark.parametrize(
    ("value", "fill"),
    [
        (np.float32(-0.0), 0),
        (np.complex64(complex(0, -0.0)), 0),
        (np.array(0x7FC00005, "u4").view("f4"), np.nan),
    ],
)
@pytest.mark.parametrize("options", [{}, {"shards": (8,)}, {"zarr_format": 2}])
def test_bits_that_equal_the_fill_are_kept(value, fill, options):
    store, data = MemoryStore(), np.full(8, value)
    zo.to_zarr(da.from_array(data, 4), store, fill_value=fill, **options)
    assert_same_bits(read(store), data)


def test_empty_chunks_cost_no_request_unless_an_old_one_may_exist():
    store = Watched()
    zo.to_zarr(da.zeros((64, 64), chunks=8), store)
    assert not store.sets
    assert not store.deletes
    zo.to_zarr(
        da.zeros((64, 64), chunks=8), store, overwrite=True, config={"write_empty_chunks": True}
    )
    assert len(store.sets) == 64
    zo.to_zarr(da.zeros((8, 64), chunks=8), zarr.open_array(store), region=np.s_[:8])
    assert len(store.deletes) == 8


class Slow:
    shape, ndim, dtype, reads = (8, 8), 2, SQUARE.dtype, Counter()

    def __init__(self, at):
        self.at = at

    def __array__(self, dtype=None, copy=None):
        self.reads[self.at] += 1
        return SQUARE[:8, :8]


def test_a_lazy_array_like_is_read_once(tmp_path):
    x = da.empty((16, 16), chunks=8).map_blocks(lambda _, block_id: Slow(block_id), meta=SQUARE[:0])
    zo.to_zarr(x, tmp_path, chunks=(5, 5))
    assert list(Slow.reads.values()) == [1] * 4
    assert_same(read(tmp_path), np.tile(SQUARE[:8, :8], (2, 2)))


@pytest.mark.parametrize(
    "layout",
    [
        "raw",
        "zstd",
        "blosc",
        "gzip",
        "crc32c",
        "big-endian",
        "transposed",
        "sharded",
        "index first",
        "v2 blosc",
        "v2 fortran",
    ],
)
def test_tensorstore_reads_it_back(tmp_path, layout):
    data = np.where(SQUARE > 2000, SQUARE, 7)
    zo.to_zarr(
        da.from_array(data, 9),
        tmp_path,
        fill_value=7,
        attributes={"unit": "µm"},
        dimension_names=["y", "x"],
        **layout_arguments(layout, (10, 12)),
    )
    driver = "zarr" if layout.startswith("v2") else "zarr3"
    stored = tensorstore.open({"driver": driver, "kvstore": f"file://{tmp_path}"}).result()
    assert_same(stored.read().result(), data)
    assert zarr.open_array(tmp_path).attrs["unit"] == "µm"
    assert stored.domain.labels == ("y", "x") or zarr.open_array(tmp_path).attrs[
        "_ARRAY_DIMENSIONS"
    ] == ["y", "x"]


@both_modes
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", [object, "U4", "S4", np.dtypes.StringDType(), "M8[D]"])
def test_strings_and_dates(tmp_path, dtype, zarr_format, sizes):
    data = np.array(["1999", "", "2001", "2024", "", "", "1888"]).astype(dtype)
    keep = np.array([1, 1, 0, 1, 1, 1, 1], bool)
    zo.to_zarr(
        da.from_array(data, 2)[da.from_array(keep, 2)],
        tmp_path,
        sizes=sizes,
        chunks=(3,),
        zarr_format=zarr_format,
    )
    assert read(tmp_path).tolist() == data[keep].tolist()


def test_masked_becomes_fill_and_other_objects_are_refused(tmp_path, plugin):
    data = np.ma.masked_greater(SQUARE, 100)
    da.from_array(data, 9, asarray=False).to_zarr(tmp_path / "a", fill_value=-1)
    assert_same(read(tmp_path / "a"), data.filled(-1))
    with pytest.raises(TypeError, match="strings"):
        zo.to_zarr(da.from_array(np.array(["a", None]), 1), tmp_path / "b")


@pytest.mark.parametrize("data", [np.array(5), np.empty((0, 3)), np.arange(5, dtype=">i2")])
def test_odd_shapes_and_byte_orders(tmp_path, data):
    zo.to_zarr(data, tmp_path)
    np.testing.assert_array_equal(read(tmp_path), data)


@pytest.mark.parametrize("compute", [True, False])
def test_return_stored(tmp_path, compute):
    x = da.from_array(SQUARE, 9)
    stored = zo.to_zarr(x[x > 9], tmp_path / "a", compute=compute, return_stored=True)
    assert (tmp_path / "a").exists() == compute
    assert stored.sum().compute() == SQUARE[SQUARE > 9].sum()


def test_a_zip_store_and_a_format_2_parent(tmp_path):
    with ZipStore(tmp_path / "a.zip", mode="w") as store:
        x = da.from_array(SQUARE, 20)
        zo.to_zarr(x[x > 9], store)
    assert zo.value_counts(tmp_path / "a.zip")[0].compute().tolist() == SQUARE[SQUARE > 9].tolist()
    group = zarr.create_group(tmp_path / "g", zarr_format=2)
    zo.to_zarr(SQUARE, tmp_path / "g", component="raw/image")
    assert_same(group["raw"]["image"][:], SQUARE)


def test_refusals_change_nothing(tmp_path):
    array = saved(tmp_path / "a", SQUARE, (8, 8))
    before = files_in(tmp_path)
    for target, options, error in [
        (tmp_path / "a", {}, FileExistsError),
        (tmp_path / "a", {"component": "inner"}, zo.TargetError),
        (tmp_path / "b", {"component": "../a", "overwrite": True}, zo.TargetError),
        (tmp_path / "b", {"mode": "r"}, ValueError),
        (tmp_path / "b", {"sizes": "guess"}, ValueError),
        (tmp_path / "b", {"chunk": 5}, TypeError),
        (tmp_path / "b", {"shape": (3, 3)}, zo.TargetError),
        (tmp_path / "b", {"chunks": (10**6, 10**6)}, zo.LimitError),
        (array, {"region": np.s_[:5]}, zo.TargetError),
        (array, {"chunks": (2, 2)}, zo.TargetError),
        (zarr.open_array(tmp_path / "a", mode="r"), {}, zo.TargetError),
    ]:
        with pytest.raises(error):
            zo.to_zarr(da.zeros((64, 64)), target, **options)
    assert files_in(tmp_path) == before
    assert_same(array[:], SQUARE)


@both_modes
def test_every_task_may_run_twice(tmp_path, sizes):
    def twice(graph, keys, **_):
        def doubled(node, *values):
            node(known := dict(zip(node.dependencies, values)))
            return node(known)

        nodes = dict(graph.__dask_graph__())
        tasks = {
            k: dask.task_spec.Task(
                k, lambda *v, n=n: doubled(n, *v), *map(dask.task_spec.TaskRef, n.dependencies)
            )
            for k, n in nodes.items()
        }
        return get_sync(tasks, keys)

    x = da.from_array(SQUARE, 16)
    for overwrite in (False, True):
        lazy = zo.to_zarr(
            x[x % 3 == overwrite],
            tmp_path / "a",
            sizes=sizes,
            chunks=(100,),
            overwrite=overwrite,
            compute=False,
        )
        lazy.compute(scheduler=twice)
        lazy.compute()
        assert_same(read(tmp_path / "a"), SQUARE[overwrite == SQUARE % 3])
        assert_plain_zarr(tmp_path / "a")


def test_a_failed_overwrite_keeps_the_old_array_and_a_failed_stage_leaves_nothing(tmp_path):
    saved(tmp_path / "a", SQUARE, (8, 8))
    x = failing(da.from_array(-SQUARE, 8))
    with pytest.raises(RuntimeError, match="boom"):
        zo.to_zarr(x, tmp_path / "a", overwrite=True)
    assert_same(read(tmp_path / "a"), SQUARE)
    for name in "ab":
        with pytest.raises(RuntimeError, match="boom"):
            zo.to_zarr(x[x < 0], tmp_path / name, overwrite=True, sizes="stage")
    assert os.listdir(tmp_path) == ["a"]
    assert_same(read(tmp_path / "a"), SQUARE)


def test_a_failing_store_leaves_no_array_and_can_be_resumed(tmp_path):
    store = Watched(LocalStore(tmp_path / "a"))
    x = da.from_array(np.where(SQUARE > 512, SQUARE, 0), 8)

    def fail(operation, key):
        if (operation, key) == ("set", "c/4/4"):
            raise OSError(errno.EIO, "bad sector")

    store.fail = fail
    with pytest.raises(zo.WriteError, match="c/4/4.*bad sector"):
        zo.to_zarr(x, store)
    with pytest.raises(zo.SourceNotFoundError, match="not finished"):
        zo.histogram(store)
    store.fail = lambda *_: None
    for other, options in [(x + 1, {}), (x, {"chunks": (4, 4)})]:
        with pytest.raises(zo.TargetError, match="differs"):
            zo.to_zarr(other, store, resume=True, **options)
    zo.to_zarr(x, store, resume=True)
    assert (len(store.sets), set(store.sets.values())) == (56, {1})
    assert_same(read(store), x.compute())
    assert_plain_zarr(tmp_path / "a")


def test_resuming_with_another_batch_size_names_the_setting(tmp_path):
    store = Watched(LocalStore(tmp_path))
    x = da.from_array(SQUARE, 8)

    def write(batch_size):
        with dask.config.set({"zarrops.batch-size": batch_size}):
            zo.to_zarr(x[x > 5], store, sizes="stage", resume=True)

    store.fail = lambda operation, key: (operation, key) == ("set", "c/0") and 1 / 0
    with pytest.raises(zo.WriteError):
        write("4 KiB")
    store.fail = lambda *_: None
    with pytest.raises(zo.TargetError, match="zarrops.batch-size.*with the settings that it had"):
        write("1 MiB")
    write("4 KiB")
    assert_same(read(store), SQUARE[SQUARE > 5])


def test_a_fresh_write_clears_an_unfinished_one_and_a_newer_record_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match="boom"), dask.config.set(scheduler="sync"):
        zo.to_zarr(failing(da.from_array(SQUARE, 8), (4, 4)), tmp_path / "a")
    record = tmp_path / "a/.zarrops/progress.json"
    record.write_text(record.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(zo.TargetError, match="version 2"):
        zo.to_zarr(da.from_array(SQUARE, 8), tmp_path / "a", resume=True)
    (tmp_path / "a/notes.txt").write_text("mine")
    with pytest.raises(zo.TargetExistsError, match="notes.txt"):
        zo.to_zarr(da.zeros(1), tmp_path / "a")
    (tmp_path / "a/notes.txt").unlink()
    zo.to_zarr(da.zeros((64, 64), chunks=8), tmp_path / "a")
    assert files_in(tmp_path / "a") == ["zarr.json"]


def test_a_target_deleted_mid_write_is_an_error(tmp_path):
    def deleting(values, block_id):
        if block_id == (4, 4):
            shutil.rmtree(tmp_path / "a")
        return values

    with pytest.raises(zo.WriteError, match="deleted"), dask.config.set(scheduler="sync"):
        zo.to_zarr(da.from_array(SQUARE, 8).map_blocks(deleting, meta=SQUARE[:0]), tmp_path / "a")
    assert os.listdir(tmp_path) == []


def test_a_swap_killed_halfway_is_undone(tmp_path):
    saved(tmp_path / ".a.zarrops-old", SQUARE, (8, 8))
    with pytest.raises(FileExistsError):
        zo.to_zarr(SQUARE * 0, tmp_path / "a")
    assert_same(read(tmp_path / "a"), SQUARE)


KILLED = """
import os, signal, sys, dask, dask.array as da, numpy as np, zarr, dask_zarrops as zo
folder, kind, resume = sys.argv[1], sys.argv[2], sys.argv[3] == "resume"
def logged(values):
    with open(f"{folder}/{sys.argv[3]}.log", "a") as log:
        log.write(".")
    if not resume and os.path.getsize(log.name) == 40:
        os.kill(os.getpid(), signal.SIGKILL)
    return values
x = da.from_zarr(f"{folder}/source").map_blocks(logged, meta=np.empty((0, 0), "i4"), name="logged-1")
target = zarr.open_array(f"{folder}/a") if kind == "existing" else f"{folder}/a"
options = {"overwrite": {"overwrite": True}, "stage": {"sizes": "stage"}}.get(kind, {})
with dask.config.set(scheduler="sync"):
    x = x[da.from_zarr(f"{folder}/source")[:, 0] >= 0] if kind == "stage" else x
    zo.to_zarr(x, target, resume=resume, **options)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["new", "overwrite", "existing", "stage"])
def test_a_killed_write_resumes(tmp_path, tmp_path_factory, kind):
    data = np.where(SQUARE % 64 > 16, SQUARE, 0)
    saved(tmp_path / "source", data, (8, 8))
    if kind in ("overwrite", "existing"):
        saved(tmp_path / "a", -SQUARE, (8, 8))
    # Its function has the text ".", so a change in the working folder counts as one of a source.
    empty = tmp_path_factory.mktemp("empty")
    command = [sys.executable, "-c", KILLED, tmp_path, kind]
    assert subprocess.run([*command, "first"], cwd=empty).returncode == -9
    if kind == "overwrite":
        assert_same(read(tmp_path / "a"), -SQUARE)
    elif kind != "existing":
        with pytest.raises(FileNotFoundError):
            read(tmp_path / "a")
    subprocess.run([*command, "resume"], cwd=empty, check=True)
    assert_same(read(tmp_path / "a"), data)
    assert_plain_zarr(tmp_path / "a")
    assert 25 <= (tmp_path / "resume.log").stat().st_size <= 27


FULL_DISK = """
import errno, os, subprocess, sys, numpy as np, zarr, dask.array as da, dask_zarrops as zo
disk = sys.argv[1]
old, new = np.arange(1000), da.from_array(np.random.default_rng(0).random((64, 4096)), (1, 4096))
zo.to_zarr(old, f"{disk}/a")
try:
    zo.to_zarr(new, f"{disk}/a", overwrite=True)
    sys.exit("the write did not fail")
except zo.WriteError as error:
    assert error.errno == errno.ENOSPC, error
assert (zarr.open_array(f"{disk}/a")[:] == old).all()
subprocess.run(["mount", "-o", "remount,size=8m", disk], check=True)
zo.to_zarr(new, f"{disk}/a", overwrite=True, resume=True)
assert (zarr.open_array(f"{disk}/a")[:] == new.compute()).all() and os.listdir(disk) == ["a"]
"""


@pytest.mark.slow
def test_a_full_disk(tmp_path):
    in_private_mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none "$0" && exec "$@"',
        tmp_path,
    ]
    if not shutil.which("unshare") or subprocess.run([*in_private_mount, "true"]).returncode:
        pytest.skip("cannot mount a small file system")
    subprocess.run([*in_private_mount, sys.executable, "-c", FULL_DISK, tmp_path], check=True)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("local", [True, False])
def test_consolidated_metadata_above_is_kept_true(tmp_path, zarr_format, local):
    store = LocalStore(tmp_path) if local else MemoryStore()
    zarr.create_group(store, zarr_format=zarr_format, attributes={"a": 1}).create_array(
        "g/v", data=SQUARE
    )
    zarr.consolidate_metadata(store)
    zo.to_zarr(np.arange(3.0), store, "g/v", overwrite=True)
    zo.to_zarr(
        np.arange(2), *([tmp_path / "g/w"] if local else [store, "g/w"]), zarr_format=zarr_format
    )
    group = zarr.open_consolidated(store)
    assert (group["g/v"][:].tolist(), group["g/w"][:].tolist(), group.attrs["a"]) == (
        [0, 1, 2],
        [0, 1],
        1,
    )


@pytest.mark.parametrize("name", ["notes.txt", "v/notes.txt", "raw/a.tif"])
def test_other_files_inside_a_store_stop_an_overwrite(tmp_path, name):
    zarr.create_group(tmp_path).create_array("v", data=SQUARE)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(zo.TargetExistsError, match=name):
        zo.to_zarr(SQUARE, tmp_path, overwrite=True)


def test_a_plain_folder_of_arrays_is_not_replaced(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(2,), dtype="u1")
    with pytest.raises(zo.TargetExistsError, match="a.zarr"):
        zo.to_zarr(SQUARE, tmp_path, overwrite=True)


@both_modes
def test_rows_and_then_columns(tmp_path, sizes):
    x = da.from_array(SQUARE, 7)
    zo.to_zarr(x[x[:, 0] > 99][:, x[0] > 3], tmp_path, sizes=sizes)
    assert_same(read(tmp_path), SQUARE[SQUARE[:, 0] > 99][:, SQUARE[0] > 3])


@pytest.mark.parametrize(
    ("values", "dtype"), [([1, 300], "u1"), ([-1], "u8"), ([0.5], "i4"), (["GGGGG"], "U4")]
)
def test_values_that_do_not_fit_are_an_error(values, dtype):
    for source in (np.array(values), saved({}, np.array(values), (1,))):
        with pytest.raises(ValueError, match="do not all fit"):
            zo.to_zarr(source, MemoryStore(), dtype=dtype)
    zo.to_zarr(np.array([0.0, 255.0]), store := MemoryStore(), dtype="u1")
    assert read(store).tolist() == [0, 255]


def test_region_writes_run_together_unless_they_share_a_chunk(tmp_path):
    array, x = saved(tmp_path / "a", SQUARE * 0, (8, 8)), da.from_array(SQUARE, 8)

    def write(rows, source=x):
        return zo.to_zarr(source[rows], array, region=rows, compute=False)

    def interrupting(rows):
        def block(values, block_id):
            if block_id == (1, 4):
                write(rows).compute()
            return values

        return x.map_blocks(block, meta=SQUARE[:0])

    with dask.config.set(scheduler="sync"):
        zo.to_zarr(interrupting(np.s_[16:])[:16], array, region=np.s_[:16])
        assert_same(array[:], SQUARE)
        with pytest.raises(zo.WriteError, match="another write"):
            zo.to_zarr(interrupting(np.s_[13:])[:13], array, region=np.s_[:13])
    assert_plain_zarr(tmp_path / "a")
