"""Windows, macOS and object stores, by simulation."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import dask.array as da
import numpy as np
import psutil
import pytest
import xarray as xr
import zarr
from zarr.buffer.cpu import Buffer
from zarr.storage import LocalStore, MemoryStore, WrapperStore

import dask_zarrops as zo
from dask_zarrops.storage.backends import system
from dask_zarrops.storage.backends.places import Kind, Overlap, Place
from tests.support.arrays import assert_same, saved
from tests.support.stores import Watched, files_in

A = np.arange(1, 65)
ON_WINDOWS = """
import os, shutil, sys, tempfile, dask, dask.array as da, dask.dataframe, distributed, numba, numpy as np, psutil, zarr
import dask_zarrops as zo, dask_zarrops.cli, backports.zstd
os.chdir(sys.argv[1])
for name in "O_CLOEXEC O_NONBLOCK O_NOFOLLOW chown fchmod getuid geteuid pread".split():
    delattr(os, name)
sys.modules["fcntl"] = None
shutil._use_fd_functions, shutil._rmtree_impl = False, shutil._rmtree_unsafe  # As shutil chooses there.
access, opening, makedirs = os.access, os.open, os.makedirs
def windows_access(path, mode, follow_symlinks=True):
    assert follow_symlinks
    return access(path, mode)
def windows_open(path, *more, **options):
    if os.path.isdir(path) and sys._getframe(1).f_globals["__name__"].startswith("dask_zarrops"):
        raise PermissionError(13, "Permission denied")
    return opening(path, *more, **options)
def windows_makedirs(path, mode=0o777, **options):
    assert mode != 0o700 or "zarrops-new" not in str(path), "it would replace the access list"
    return makedirs(path, mode, **options)
os.access, os.open, os.makedirs = windows_access, windows_open, windows_makedirs
numba.njit(lambda: 1)()  # The compiler is set up for this machine, whatever it is told later.
sys.platform = "win32"
dask.config.set({"zarrops.min-compile-size": 0})
values = np.arange(2**14, dtype="u2") % 7
zarr.create_group("g"), zarr.consolidate_metadata("g")
zo.to_zarr(values, "g/a", chunks=(256,))
zo.to_zarr(da.from_zarr("g/a") + 1, "g/a", overwrite=True)
zo.to_zarr(da.from_zarr("g/a") * 2, "g/a", mode="r+")
zo.copy("g", "h", verify=True)
with zo.enable(), zo.profile() as measured:
    assert da.from_zarr("h/a").sum().compute() == zo.sum("h/a").compute() == 2 * (values + 1).sum()
print(measured.loop, sorted(os.listdir("g")))
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_reading_and_writing_without_what_windows_lacks(tmp_path):
    pytest.importorskip("backports.zstd")
    shown = subprocess.check_output([sys.executable, "-c", ON_WINDOWS, tmp_path], text=True)
    assert shown.strip() == "Python ['a', 'zarr.json']"


@pytest.mark.parametrize("name", ["replace", "rename", "unlink"])
def test_a_file_that_windows_holds_briefly_is_tried_again(monkeypatch, name):
    change, refused = getattr(os, name), set()

    def held_once(*paths, **options):
        if not options and paths not in refused:
            refused.add(paths)
            raise type("Held", (PermissionError,), {"winerror": 32})()
        return change(*paths, **options)

    saved("a", A, (16,))
    monkeypatch.setattr(os, name, held_once)
    monkeypatch.setattr(system, "exchange", lambda *_: False)
    zo.to_zarr(-A, "a", overwrite=True)
    assert refused
    assert_same(zarr.open_array("a")[:], -A)


def test_macos_is_asked_to_empty_the_drives_cache(monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    fcntl = SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, command: calls.append(command))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    system.sync_listing(".")
    assert calls == [51]


class IgnoresCase(WrapperStore):
    async def get(self, key, *arguments, **options):
        return await self._store.get(key.lower(), *arguments, **options)

    async def set(self, key, value):
        await self._store.set(key.lower(), value)

    async def delete(self, key):
        await self._store.delete(key.lower())


def test_members_that_differ_by_case_are_refused_only_where_they_would_collide():
    group = zarr.create_group("g")
    group["T"], group["t"] = A, -A
    with pytest.raises(zo.TargetError, match="'t' would overwrite 'T'"):
        zo.copy("g", IgnoresCase(MemoryStore(objects := {})))
    assert not objects
    zo.copy("g", "h")
    zo.to_zarr(A + 1, "h/t", overwrite=True)
    assert_same(zarr.open_array("h/T")[:], A)


def test_an_overwrite_does_not_replace_a_member_of_another_case():
    group = zarr.create_group(store := IgnoresCase(MemoryStore()))
    group["t"] = A
    with pytest.raises(zo.TargetError, match="'T' would overwrite 't'"):
        zo.to_zarr(-A, store, "T", overwrite=True)
    assert_same(group["t"][:], A)


def test_a_folder_by_another_spelling_is_known_to_hold_its_members(monkeypatch):
    monkeypatch.setattr(os.path, "samefile", lambda one, other: one.lower() == other.lower())
    group, member = Place.of_file("/Data/G"), Place.of_file("/data/g/a")
    assert group.overlap(member) == member.overlap(group) == Overlap.CERTAIN


def test_a_mounted_bucket_may_be_that_bucket(monkeypatch):
    mount = SimpleNamespace(mountpoint="/mnt/lab", fstype="fuse.s3fs")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    bucket = Place(Kind.BUCKETS, "", "lab/a.zarr")
    assert Place.of_file("/mnt/lab/a.zarr").overlap(bucket) == Overlap.POSSIBLE
    assert Place.of_file("/home/a.zarr").overlap(bucket) == Overlap.NONE


@pytest.mark.parametrize("write", [zo.to_zarr, lambda x, target: da.store(x, target, lock=False)])
def test_a_chunk_folder_on_another_disk(monkeypatch, write, plugin):
    def within_one_disk(source, target):
        if Path(source).resolve().is_relative_to(other) != Path(target).resolve().is_relative_to(
            other
        ):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return replace(source, target)

    target, replace = zarr.create_array("a", shape=(64,), chunks=(16,), dtype=A.dtype), os.replace
    (other := Path("other").resolve()).mkdir()
    os.symlink(other, "a/c")
    monkeypatch.setattr(os, "replace", within_one_disk)
    write(da.from_array(A, 16), target)
    assert_same(target[:], A)
    assert (files_in(other), files_in("a")) == (["0", "1", "2", "3"], ["zarr.json"])


def test_folder_markers_are_in_nobodys_way():
    group = zarr.create_group(store := MemoryStore(objects := {}), path="g")
    group["a"] = A
    markers = ["g/", "g/a/", "g/a/c/", "g/new/", "g/a_$folder$"]
    objects |= dict.fromkeys(markers, Buffer.from_bytes(b""))
    zo.to_zarr(-A, store, "g/a", overwrite=True)
    zo.to_zarr(A, store, "g/new")
    zo.copy(group, "h")
    assert_same(zarr.open_array("h/a")[:], -A)
    assert_same(zarr.open_array("h/new")[:], A)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("wrap", [str, lambda path: WrapperStore(LocalStore(path))])
def test_a_store_with_only_consolidated_metadata(zarr_format, wrap, plugin):
    values = np.array([1, 2, np.nan, np.nan])
    original = xr.Dataset({"v": ("t", values), "empty": ("t", values * np.nan)})
    original.chunk(2).to_zarr("s", zarr_format=zarr_format)
    for path in [*Path("s").glob("*/.z*"), *Path("s").glob("*/zarr.json")]:
        path.unlink()
    Path("s/empty").rmdir()
    xr.testing.assert_identical(xr.open_zarr(wrap("s")).load(), original)
    assert xr.open_zarr(wrap("s")).v.sum() == zo.sum("s/v", skipna=True).compute() == 3
    zo.copy(wrap("s"), "copy", verify=True)
    xr.testing.assert_identical(xr.open_zarr("copy").load(), original)
    group = zarr.open_consolidated(wrap("s"))
    zo.to_zarr(values[::-1], group["v"])
    da.store(da.from_array(values, 2), group["empty"], lock=False)
    np.testing.assert_array_equal([group["v"][:][::-1], group["empty"][:]], [values, values])
    with pytest.raises(zo.TargetExistsError, match="already exists"):
        zo.to_zarr(values, wrap("s"), "v")
    zo.to_zarr(values + 1, wrap("s"), "v", overwrite=True)
    np.testing.assert_array_equal(xr.open_zarr("s").v, values + 1)
    zo.copy("copy", wrap("s"), overwrite=True)
    xr.testing.assert_identical(xr.open_zarr("s").load(), original)


def test_a_deleted_member_of_a_consolidated_group_is_still_an_error(plugin):
    xr.Dataset(dict.fromkeys("uvw", ("t", A))).chunk().to_zarr("s")
    opened = xr.open_zarr("s")
    shutil.rmtree("s/u")
    shutil.rmtree("s/v")
    with pytest.raises(zo.SourceNotFoundError):
        opened.v.sum().compute()


def test_a_refusal_to_read_the_parent_is_an_error_unless_it_is_no_group():
    def refusing(operation, key):
        if operation == "get" and key in ("g/zarr.json", "plain/zarr.json"):
            raise PermissionError("denied")

    store = Watched()
    zarr.create_group(store, path="g")["a"] = A
    zarr.create_array(zarr.storage.StorePath(store, "plain/other"), data=A)
    del store._store._store_dict["plain/zarr.json"]
    store.fail = refusing
    with pytest.raises(zo.WriteError, match="denied.*consolidated metadata"):
        zo.to_zarr(A[:3], zarr.storage.StorePath(store, "g/a"), overwrite=True)
    assert_same(zarr.open_array(store, path="g/a")[:], A)
    zo.to_zarr(A, zarr.storage.StorePath(store, "plain/a"))


def test_the_members_of_each_group_are_consolidated_together():
    ones = ("x", np.ones(2))
    tree = {"a": xr.Dataset({"u": ones}), "b": xr.Dataset({"w": ones})}
    xr.DataTree.from_dict(tree).to_zarr("t")
    zo.to_zarr(xr.DataArray(np.ones(2), dims="x"), "t/a/new")
    listing = json.loads(Path("t/zarr.json").read_text())["consolidated_metadata"]
    assert list(listing["metadata"]) == ["a", "b", "a/u", "a/new", "b/w"]


def test_a_streamed_zstd_frame_with_a_long_window():
    zstd = pytest.importorskip("backports.zstd")
    saved("a", A, (64,))
    stream = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    Path("a/c/0").write_bytes(stream.compress(A.tobytes()) + stream.flush())
    assert zo.sum("a").compute() == A.sum()
