"""From maps to series, for quantiles and for writes."""

import shutil
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops.reducers.quantiles.samples import Sample
from dask_zarrops.storage.encoder import ObjectWriter
from tests.support.arrays import assert_same, noise, saved
from tests.support.grouping import by_group, codes_for
from tests.support.stores import Watched, assert_plain_zarr, watched

DATA = noise((60, 24, 30), "f4")
MAPS, SERIES = (2, 24, 30), (60, 4, 6)
SMALL = {"zarrops.task-memory": "16 KiB", "zarrops.batch-size": "2 KiB"}


@pytest.fixture
def scratch(tmp_path):
    """Small tasks, and a temporary directory that has to end up empty."""
    (folder := tmp_path / "scratch").mkdir()
    with dask.config.set({**SMALL, "temporary-directory": str(folder)}):
        yield folder
    assert not list(folder.iterdir())


@settings(max_examples=settings().max_examples // 3)
@given(
    st.sampled_from(["f4", "i2", "u8"]),
    st.sampled_from([MAPS, (1, 24, 30), (7, 13, 30), (60, 24, 2)]),
    st.sampled_from([None, np.s_[3:, ::-1, 1:28:2]]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["stored", "blocks", "masked"]),
)
def test_quantiles_equal_numpys(dtype, chunks, region, has_where, skipna, form):
    data, axis = noise(DATA.shape, dtype), 2 if chunks[0] == 60 else 0
    data[:9], valid = 0, ~noise(data.shape, "?", 1) | (not has_where)
    if dtype == "f4":
        data[40, ::5] = np.nan
    x = saved({}, data, chunks) if form == "stored" else da.from_array(data, chunks)
    where = valid if has_where and form != "masked" else None
    if form == "masked":
        x = da.ma.masked_array(x, ~valid)
    where = where if where is None or form == "blocks" else saved({}, where, chunks)
    with dask.config.set({**SMALL, "zarrops.task-memory": "4 KiB"}):
        lazy = zo.quantile(
            x, [0, 0.5], method="lower", axis=axis, where=where, region=region, skipna=skipna
        )
        assert zo.explain(lazy).results[0].scans[0].scratch_bytes
    data, valid = (np.moveaxis(a[region or ...], axis, -1) for a in (data, valid))
    valid = valid & ((data == data) | (not skipna))
    rows = np.sort(np.where(valid, data, np.inf))
    expected = np.stack(
        [rows[..., 0], np.take_along_axis(rows, (valid.sum(-1)[..., None] - 1) // 2, -1)[..., 0]]
    )
    expected[:, (valid & (data != data)).any(-1) | ~valid.any(-1)] = np.nan
    assert_same(lazy.compute(), expected.astype(dtype))


def test_a_quantile_reads_each_chunk_once_and_says_what_it_spills(scratch):
    x, store = watched(DATA, MAPS)
    lazy = zo.median(x, axis=0)
    (scan,) = zo.explain(lazy).results[0].scans
    assert (scan.passes, scan.scratch_bytes, scan.bytes_to_read) == (1, DATA.nbytes, DATA.nbytes)
    assert "scratch" in repr(zo.explain(lazy))
    for turn in (1, 2):
        assert_same(lazy.compute(), np.median(DATA, axis=0))
        assert store.passes == turn
    assert_same(
        lazy.blocks[0, 0].compute(),
        np.median(DATA, axis=0)[: lazy.chunks[0][0], : lazy.chunks[1][0]],
    )


def test_a_few_decodings_need_no_scratch():
    x, store = watched(DATA, MAPS)
    with dask.config.set({"zarrops.task-memory": DATA.nbytes * 3 // 4}):
        lazy = zo.median(x, axis=0)
    assert not zo.explain(lazy).results[0].scans[0].scratch_bytes
    assert_same(lazy.compute(), np.median(DATA, axis=0))
    assert store.passes == 2


def test_groups_and_the_hook_change_layout_too(scratch, plugin):
    (x, store), months = watched(DATA, MAPS), codes_for((60,), 0, 4)
    expected = by_group(np.median, DATA, months, (0,), np.unique(months))
    cases = [
        (zo.groupby(x, months, 0).median(), expected),
        (zo.groupby(x, saved({}, months, (7,)), 0).median(), expected),
        (da.median(da.from_zarr(x), axis=0), np.median(DATA, axis=0)),
    ]
    for lazy, wanted in cases:
        store.reset()
        assert_same(lazy.compute(), wanted)
        assert store.passes == 1


@pytest.mark.parametrize("error", [OSError("down"), KeyboardInterrupt()])
def test_scratch_is_removed_after_a_failure(scratch, error):
    def fail(block):
        assert any(scratch.iterdir())
        raise error

    lazy = zo.median(saved({}, DATA, MAPS), axis=0).map_blocks(lambda block: block)
    x = da.from_array(DATA, MAPS)
    x = da.concatenate([x, x[:2].map_blocks(fail, meta=x._meta)])
    with pytest.raises(type(error)):
        dask.compute(zo.median(x, axis=0), lazy, scheduler="sync")


def test_scratch_is_removed_where_dask_runs_no_callbacks(scratch):
    part = zo.median(saved({}, DATA, MAPS), axis=0).blocks[0, 0]
    assert part.size < DATA[0].size
    assert_same(part.compute(callbacks=[]), dask.delayed(lambda: part.compute())().compute())


@pytest.mark.slow
def test_a_pool_of_processes(scratch, tmp_path):
    saved(tmp_path / "x", DATA, MAPS)
    with dask.config.set({"zarrops.scratch": scratch}):
        found = zo.median(tmp_path / "x", axis=0).compute(scheduler="processes", num_workers=2)
    assert_same(found, np.median(DATA, axis=0))


def test_room_is_checked_before_anything_is_read(scratch, tmp_path, monkeypatch):
    x, store = watched(DATA, MAPS)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=DATA.nbytes - 1))
    with pytest.raises(zo.LimitError, match=r"needs 168.75 kiB.*zarrops\.scratch"):
        zo.median(x, axis=0).compute()
    assert not store.passes
    with pytest.warns(UserWarning, match="more room.*slower"):
        zo.copy(x, tmp_path / "a", chunks=SERIES)
    assert_same(zarr.open_array(tmp_path / "a")[:], DATA)


WRITES = {
    "copy": lambda x, path, **more: zo.copy(x, path, chunks=SERIES, **more),
    "shards": lambda x, path, **more: zo.copy(x, path, chunks=(20, 2, 3), shards=SERIES, **more),
    "view": lambda x, path, **more: zo.to_zarr(da.from_zarr(x).rechunk(SERIES), path, **more),
    "blocks": lambda x, path, **more: zo.to_zarr(
        da.from_zarr(x).map_blocks(np.copy), path, chunks=SERIES, **more
    ),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_write_reads_each_chunk_once(scratch, tmp_path, write, is_elsewhere):
    data = DATA.copy()
    data[10:30] = 0
    x, store = watched(data, MAPS)
    with (
        dask.config.set({"zarrops.scratch": scratch if is_elsewhere else None}),
        zo.profile() as measured,
    ):
        WRITES[write](x, tmp_path / "a")
    assert store.passes == 1
    assert 0 < measured.bytes["spilled"] <= data.nbytes
    assert_same(zarr.open_array(tmp_path / "a")[:], data)
    assert_plain_zarr(tmp_path / "a")


def test_a_region_of_an_existing_array_and_a_lazy_write(scratch, tmp_path):
    x, store = watched(DATA, MAPS)
    target = saved(tmp_path / "a", np.ones((63, 30, 33), "f8"), SERIES)
    lazy = zo.to_zarr(x, target, region=np.s_[2:62, 5:29, 3:], compute=False)
    assert zo.explain(lazy).results[0].scans[0].scratch_bytes == DATA.nbytes
    lazy.compute()
    assert store.passes == 1
    assert_same(target[:], np.pad(DATA, [(2, 1), (5, 1), (3, 0)], constant_values=1).astype("f8"))
    assert_plain_zarr(tmp_path / "a")


def test_a_group_and_a_copy_in_place(scratch, tmp_path):
    group = zarr.create_group(tmp_path / "g")
    for name in "ab":
        group.create_array(name, data=DATA + ord(name), chunks=MAPS)
    zo.copy(tmp_path / "g", tmp_path / "g", chunks=SERIES, overwrite=True, verify=True)
    for name, array in zarr.open_group(tmp_path / "g").arrays():
        assert array.chunks == SERIES
        assert_same(array[:], DATA + ord(name))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("error", [OSError("down"), KeyboardInterrupt()])
def test_an_interrupted_write_leaves_no_slabs_and_resumes(scratch, tmp_path, write, error):
    x, target = saved({}, DATA, MAPS), Watched(zarr.storage.LocalStore(tmp_path / "a"))
    slabs, original = [], ObjectWriter.put

    def put(self, numbers, data):
        slabs.extend((tmp_path / "a").rglob("values-*"))
        if sum(target.sets.values()) >= 12:
            raise error
        original(self, numbers, data)

    with pytest.MonkeyPatch.context() as patch, dask.config.set(scheduler="sync"):
        patch.setattr(ObjectWriter, "put", put)
        with pytest.raises(type(error)):
            WRITES[write](x, target)
    assert slabs
    assert not list((tmp_path / "a").rglob("values-*"))
    WRITES[write](x, target, resume=True)
    assert set(target.sets.values()) == {1}
    assert_same(zarr.open_array(tmp_path / "a")[:], DATA)
    assert_plain_zarr(tmp_path / "a")


@pytest.mark.parametrize("kept", [(0,), (1,), (0, 2)])
def test_series_longer_than_the_cache_are_transposed_in_strips(kept):
    values = noise((40, 9000, 3) if 0 in kept else (9000, 40, 3), "f4")
    axis = tuple({0, 1, 2} - set(kept))
    rows = [own for own, _ in Sample((0, 0, 0), kept, values, None, None).rows()]
    assert len(rows) > 1
    assert_same(np.concatenate(rows), values.transpose(*kept, *axis).reshape(-1, rows[0].shape[1]))
