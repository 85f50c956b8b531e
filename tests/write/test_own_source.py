"""However a graph reaches its target, the old data is read before it is changed."""

import functools
import operator
import os
import shutil
import subprocess
import sys
import uuid
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.dirfs import DirFileSystem
from zarr.experimental.cache_store import CacheStore
from zarr.storage import FsspecStore, LocalStore, LoggingStore, MemoryStore, WrapperStore

import dask_zarrops as zo
from dask_zarrops.storage.backends.paths import locate
from dask_zarrops.storage.backends.places import Overlap
from tests.support.arrays import assert_same, saved
from tests.support.servers import http_server
from tests.support.stores import assert_plain_zarr

A = np.arange(1, 65)
held = {}


@pytest.fixture(autouse=True)
def one_task_at_a_time():
    with dask.config.set(scheduler="sync"):
        yield


def by_slices(read):
    blocks = (dask.delayed(read)(slice(i, i + 4)) for i in range(0, 64, 4))
    return da.concatenate([da.from_delayed(block, (4,), A.dtype) for block in blocks])


class Reader:
    def __init__(self, array):
        self.array = array

    def read(self, span):
        return self.array[span]


class Renaming(WrapperStore):
    async def get(self, key, prototype, byte_range=None):
        return await self._store.get(key.replace("alias/", "a/"), prototype, byte_range)


def from_a_global(z, _):
    held["z"] = z
    return by_slices(lambda span: held["z"][span])


def through_a_linked_chunk_folder(z, path):
    other = path.parent / "other"
    zarr.create_array(other, shape=z.shape, chunks=z.chunks, dtype=z.dtype)
    (other / "c").symlink_to(path / "c")
    return da.from_zarr(other)


def opened(store, **options):
    return da.from_zarr(zarr.open_array(store, mode="r", **options))


def asynchronous_files():
    return AsyncFileSystemWrapper(fsspec.filesystem("file"), asynchronous=True)


def by_text(text):
    return by_slices(lambda span: zarr.open_array(text, mode="r")[span])


def linked(path):
    (link := path.parents[1] / "latest").symlink_to(path)
    return str(link)


def through_linked_chunks(_, path):
    shutil.copytree(path, other := path.parents[1] / "other", copy_function=os.symlink)
    (other / "zarr.json").unlink()
    shutil.copy(path / "zarr.json", other)
    return da.from_zarr(other)


ROUTES = {
    "optimised": lambda z, _: dask.optimize(da.from_zarr(z, inline_array=True) + 0)[0],
    "a partial": lambda z, _: by_slices(functools.partial(operator.getitem, z)),
    "a closure": lambda z, _: by_slices(lambda span: z[span]),
    "a method": lambda z, _: by_slices(Reader(z).read),
    "a global": from_a_global,
    "a keyword": lambda z, _: da.arange(64, chunks=4).map_blocks(
        lambda i, arrays: arrays[0][i], arrays=[z], dtype=A.dtype
    ),
    "a path": lambda _, path: by_slices(lambda span, p=str(path): zarr.open_array(p)[span]),
    "a group": lambda _, p: by_slices(lambda span, g=zarr.open_group(p.parent): g["a"][span]),  # noqa: B008
    "a store": lambda z, _: by_slices(
        lambda span, s=z.store: zarr.open_array(s, path=z.path)[span]
    ),
    "a link's path": lambda _, p: by_text(linked(p)),
    "a cached URL": lambda _, p: by_text(f"simplecache::file://{p}"),
    "a local URL": lambda _, p: by_text(f"local://{p}"),
    "a path in two parts": lambda _, p: by_slices(
        lambda span, top=str(p.parents[1]): zarr.open_array(top, path="g/a")[span]
    ),
    "a path that is worked out": lambda _, p: by_slices(
        lambda span, spelled=str(p)[::-1]: zarr.open_array(spelled[::-1])[span]
    ),
    "an array of paths": lambda _, p: by_slices(
        lambda span, paths=np.array([str(p)]): zarr.open_array(str(paths[0]))[span]  # noqa: B008
    ),
    "a weak reference": lambda z, _: by_slices(lambda span, r=weakref.ref(z): r()[span]),  # noqa: B008
    "linked chunks": through_linked_chunks,
    "xarray": lambda _, p: xr.open_zarr(p.parent, consolidated=False).a.data,
    "a wrapper": lambda _, p: opened(LoggingStore(LocalStore(p, read_only=True), "ERROR")),
    "a cache": lambda _, p: opened(
        CacheStore(LocalStore(p, read_only=True), cache_store=MemoryStore())
    ),
    "simplecache": lambda _, p: da.from_zarr(f"simplecache::file://{p}"),
    "a directory file system": lambda _, p: opened(
        FsspecStore(DirFileSystem(str(p.parent), asynchronous_files(), asynchronous=True), path="a")
    ),
    "other keys": lambda _, p: opened(Renaming(LocalStore(p.parent, read_only=True)), path="alias"),
    "a linked chunk folder": through_a_linked_chunk_folder,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("under_plugin", [False, True])
def test_reversing_an_array_into_itself(tmp_path, route, under_plugin):
    group = zarr.create_group(tmp_path / "g")
    z = group.create_array("a", data=A, chunks=(4,), dimension_names=["x"])
    x = ROUTES[route](z, tmp_path / "g/a")[::-1]
    if under_plugin:
        with zo.enable(), dask.config.set({"array.chunk-size": "32 B"}):
            da.to_zarr(x, z)
    else:
        zo.to_zarr(x, z)
    assert_same(z[:], A[::-1])
    assert_plain_zarr(tmp_path / "g/a")


def test_a_dict_that_a_task_opens_as_a_store():
    z = zarr.create_array(objects := {}, data=A, chunks=(4,))
    zo.to_zarr(by_slices(lambda span: zarr.open_array(objects)[span])[::-1], z)
    assert_same(z[:], A[::-1])


def test_an_array_that_a_task_only_holds_is_not_certainly_read(plugin):
    z = zarr.create_array(store := MemoryStore(), data=A, chunks=(4,))
    x = da.from_array(A, 4).map_blocks(lambda block: block + z.shape[0])
    da.to_zarr(x, store, overwrite=True)
    assert_same(zarr.open_array(store)[:], A + A.size)


def test_what_a_lazy_write_returns_can_be_computed_twice(tmp_path, plugin):
    z = zarr.create_array(tmp_path, data=A, chunks=(4,))
    stored = da.to_zarr(da.from_zarr(z) + 1, z, compute=False, return_stored=True, order="C")
    assert (stored.max().compute(), stored.min().compute()) == (A.max() + 1, A.min() + 1)


def test_a_server_may_be_serving_the_target(tmp_path):
    z = saved(tmp_path / "a", A, (4,))
    with http_server(tmp_path) as server:
        zo.to_zarr(da.from_zarr(f"{server.url}/a")[::-1], z)
    assert_same(z[:], A[::-1])


@pytest.mark.slow
def test_an_array_of_the_dask_array_package(tmp_path):
    pytest.importorskip("dask_array")
    z = saved(tmp_path / "a", A, (4,))
    code = f"""
import dask_array, zarr, dask_zarrops as zo
z = zarr.open_array({str(tmp_path / "a")!r})
assert zo.median(dask_array.from_zarr(z) + 1).compute() == 33.5
zo.to_zarr(dask_array.from_zarr(z)[::-1], z)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert_same(z[:], A[::-1])


def test_in_doubt_an_overwrite_is_staged_and_a_copy_is_refused():
    store = MemoryStore()
    zarr.create_array(store, name="a", data=A, chunks=(4,))
    alias = zarr.open_array(Renaming(store), path="alias", mode="r")
    with pytest.raises(zo.TargetError, match="another way to reach it"):
        zo.copy(alias, zarr.storage.StorePath(store, "a"), overwrite=True)
    lazy = zo.to_zarr(da.from_zarr(alias)[::-1] + 1, store, "a", overwrite=True, compute=False)
    lazy.compute()
    with pytest.raises(zo.TargetError, match="twice"):
        lazy.compute()
    assert_same(zarr.open_array(store, path="a")[:], A[::-1] + 1)
    assert not any("zarrops" in key for key in store._store_dict)


def test_a_cache_does_not_hide_the_source_of_an_overwrite(tmp_path):
    url = f"memory://{uuid.uuid4().hex}"
    saved(url, A, (4,))
    options = {"simplecache": {"cache_storage": str(tmp_path)}}
    with pytest.raises(zo.TargetError, match="is a source"):
        zo.to_zarr(
            da.from_zarr(f"simplecache::{url}", storage_options=options), url, overwrite=True
        )


@pytest.mark.parametrize(
    ("one", "other", "overlap"),
    [
        ("memory://a/b", "memory://a/b/", Overlap.CERTAIN),
        ("memory://a/b", "simplecache::memory://a", Overlap.CERTAIN),
        ("memory://a/b", "memory://a/bc", Overlap.NONE),
        ("memory://a/b", "/a/b", Overlap.NONE),
        ("http://127.0.0.1:1/a", "/b", Overlap.POSSIBLE),
        ("http://127.0.0.1:1/a", "memory://a", Overlap.NONE),
    ],
)
def test_what_is_proved_of_two_places(one, other, overlap):
    one, other = locate(one).place, locate(other).place
    assert one.overlap(other) == other.overlap(one) == overlap


def test_one_bucket_by_two_libraries():
    pytest.importorskip("s3fs")
    stores = pytest.importorskip("obstore.store")
    endpoint = "http://127.0.0.1:1"
    theirs = stores.S3Store(
        "b", prefix="a", endpoint=endpoint, access_key_id="x", secret_access_key="x"
    )
    options = {"endpoint_url": endpoint, "key": "x", "secret": "x"}
    assert locate(theirs).place.overlap(locate("s3://b/a", options).place) == Overlap.POSSIBLE
    assert locate(theirs).place.overlap(locate("s3://b/c", options).place) == Overlap.NONE


def test_a_write_from_another_array_is_not_staged(tmp_path):
    group = zarr.create_group(tmp_path)
    source, target = (group.create_array(name, data=A, chunks=(4,)) for name in "ab")
    lazy = zo.to_zarr(by_slices(lambda span: source[span] + 1), target, compute=False)
    assert not any("zarr-stage" in str(key) for key in lazy.dask)
    assert sorted(os.listdir(tmp_path / "b")) == ["c", "zarr.json"]


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("scheduler", ["sync", pytest.param("processes", marks=pytest.mark.slow)])
def test_a_lazy_write_into_its_source_is_applied_once(tmp_path, local, scheduler):
    z = saved(
        LocalStore(tmp_path / "a") if local else WrapperStore(LocalStore(tmp_path / "a")), A, (16,)
    )
    lazy = zo.to_zarr(da.from_zarr(z) + 1, z, compute=False)
    lazy.compute(scheduler=scheduler, num_workers=2)
    with pytest.raises(zo.TargetError, match="twice"):
        lazy.compute(scheduler=scheduler, num_workers=2)
    assert_same(z[:], A + 1)
    assert_plain_zarr(tmp_path / "a")


def test_a_half_applied_write_can_only_be_resumed(tmp_path):
    class FailsOnce(WrapperStore):
        faults = [PermissionError("denied")]  # noqa: RUF012

        async def set(self, key, value):
            if key == "c/9" and self.faults:
                raise self.faults.pop()
            await super().set(key, value)

    saved(tmp_path / "a", A, (4,))
    z = zarr.open_array(FailsOnce(LocalStore(tmp_path / "a")))
    x = da.from_zarr(z) + 100
    with pytest.raises(zo.WriteError, match="denied"):
        zo.to_zarr(x, z)
    with pytest.raises(zo.TargetError, match="twice.*resume=True"):
        zo.to_zarr(x, z)
    with pytest.raises(zo.TargetError, match="half done"):
        zo.to_zarr(x[:8], z, region=np.s_[:8])
    zo.to_zarr(x, z, resume=True)
    assert_same(z[:], A + 100)
    assert_plain_zarr(tmp_path / "a")


def test_enabling_from_several_threads():
    def flip(_):
        for _ in range(300):
            with zo.enable():
                assert da.to_zarr is not stock
                assert dask.config.get("array_optimize") is zo.optimize

    stock, interval = da.to_zarr, sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(flip, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert da.to_zarr is stock
    assert "array_optimize" not in dask.config.config
