import itertools

import dask
import dask.array as da
import numpy as np
import pytest
import zarr

import dask_zarrops as zo
from dask_zarrops.storage.backends import store as stores
from tests.support.arrays import assert_same

icechunk = pytest.importorskip("icechunk")
A = np.arange(1, 65)


@pytest.fixture
def repository(tmp_path):
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        yield icechunk.Repository.create(icechunk.in_memory_storage())
    assert list(tmp_path.glob("zarrops*")) == []


def committed(repository, session, path):
    session.commit("test")
    return zarr.open(repository.readonly_session("main").store, path=path, mode="r")


@pytest.mark.parametrize("sizes", ["compute", "stage"])
@pytest.mark.parametrize("compute", [True, False])
@pytest.mark.parametrize("path", ["", "g/a"])
def test_writing_and_overwriting(repository, sizes, compute, path):
    x = da.from_array(A, 8)
    for limit, source in [(0, x), (40, x * (x > 50))]:
        session = repository.writable_session("main")
        options = {"sizes": sizes, "compute": compute, "chunks": (5,), "overwrite": bool(limit)}
        dask.compute(zo.to_zarr(source[x > limit], session.store, path, **options))
        assert_same(committed(repository, session, path)[:], source.compute()[limit:])


def test_a_region_and_its_own_source(repository):
    session = repository.writable_session("main")
    z = zarr.create_array(session.store, name="a", data=A, chunks=(4,), shards=(8,))
    zo.to_zarr(da.from_zarr(zarr.open_array(session.store, path="a"))[::-1], z)
    zo.to_zarr(A[:9] * 0, z, region=np.s_[3:12])
    expected = np.where((A > 3) & (A <= 12), 0, A[::-1])
    with pytest.raises(zo.TargetError, match="is a source"):
        zo.to_zarr(da.from_zarr(z), session.store, "a", overwrite=True)
    assert_same(committed(repository, session, "a")[:], expected)


def test_copying_a_group_in_and_out(repository, tmp_path):
    zarr.create_group(tmp_path / "g", zarr_format=2).create_array("raw/a", data=A, chunks=(4,))
    zarr.consolidate_metadata(tmp_path / "g")
    session = repository.writable_session("main")
    for overwrite in (False, True):
        zo.copy(tmp_path / "g", session.store, verify=True, overwrite=overwrite)
    zo.copy(committed(repository, session, ""), tmp_path / "back", verify=True)
    assert_same(zarr.open_array(tmp_path / "back/raw/a")[:], A)


def test_a_failed_write_leaves_no_array(repository):
    store = repository.writable_session("main").store
    with pytest.raises(ZeroDivisionError):
        zo.to_zarr(da.ones(4).map_blocks(lambda _: 1 / 0, meta=np.empty(0)), store, "a")
    with pytest.raises(zo.SourceNotFoundError):
        zo.median(zarr.storage.StorePath(store, "a"))


def test_what_is_refused(repository):
    session = repository.writable_session("main")
    for options, message in [({"resume": True}, "resumed"), ({"zarr_format": 2}, "format 3")]:
        with pytest.raises(zo.TargetError, match=message):
            zo.to_zarr(A, session.store, "a", **options)
    for store in (session.store, session.fork().store):
        with (
            dask.config.set(scheduler="processes"),
            pytest.raises(zo.TargetError, match="store_dask"),
        ):
            zo.to_zarr(A, store, "a")
    assert not session.has_uncommitted_changes


def test_sessions_that_print_alike_are_different_sources(repository):
    first = repository.writable_session("main")
    zarr.create_array(first.store, name="a", shape=(8,), chunks=(4,), dtype="i4")
    first.commit("empty")
    a, b = (zarr.open_array(repository.writable_session("main").store, path="a") for _ in "ab")
    a[:], b[:] = 5, 7
    assert dask.compute(zo.median(a), zo.median(b)) == (5, 7)
    with zo.enable():
        assert dask.compute(da.from_zarr(a).max(), da.from_zarr(b).max()) == (5, 7)


def test_staged_blocks_are_private_and_can_finish_an_update(repository, tmp_path, monkeypatch):
    z = zarr.create_array(repository.writable_session("main").store, name="a", data=A, chunks=(4,))
    put, puts = stores._Uploads.put, itertools.count()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(stores._Uploads, "put", lambda *args: put(*args) or 1 / (next(puts) != 5))
        zo.to_zarr(da.from_zarr(z) + 100, z)
    assert [folder.stat().st_mode & 0o777 for folder in tmp_path.glob("zarrops-*")] == [0o700]
    zo.to_zarr(None, z, resume=True)
    assert_same(z[:], A + 100)
