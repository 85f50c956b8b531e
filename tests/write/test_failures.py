"""What an interrupted write leaves, and that finishing it loses and mixes nothing."""

import asyncio
import errno
import itertools
import json
import os
import socket
import threading
import time
import uuid
from contextlib import contextmanager, nullcontext
from pathlib import Path

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import LocalStore, WrapperStore

import dask_zarrops as zo
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.write.commit import swap
from tests.support.arrays import assert_same, saved
from tests.support.stores import assert_plain_zarr, files_in

A = np.arange(1, 65).reshape(8, 8)


@pytest.fixture(autouse=True)
def in_a_folder_one_task_at_a_time(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with dask.config.set(scheduler="sync"):
        yield


@contextmanager
def disk_full_after(count, folder="/c/"):
    replace, seen = os.replace, itertools.count()

    def limited(source, target):
        if folder in str(target) and next(seen) >= count:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(zo.WriteError, match="No space"):
        patch.setattr(os, "replace", limited)
        yield


UPDATES = {
    "a sum": lambda v: v + 100,
    "an anomaly": lambda v: (v - v.min())[::-1],
    "a function": lambda v: v.copy(data=v.data.map_blocks(lambda block: block * 3)),
}


@pytest.mark.parametrize("update", UPDATES)
def test_a_half_applied_update_is_finished_although_xarrays_names_have_changed(update):
    original = xr.DataArray(A, dims=("y", "x")).chunk(2)
    original.to_dataset(name="v").to_zarr("g")
    with disk_full_after(5):
        zo.to_zarr(UPDATES[update](xr.open_zarr("g").v), "g/v", mode="r+")
    name = xr.open_zarr("g").v.data.name
    os.utime("g", (1, 1))
    assert xr.open_zarr("g").v.data.name != name
    zo.to_zarr(UPDATES[update](xr.open_zarr("g").v), "g/v", mode="r+", resume=True)
    assert_same(zarr.open_array("g/v")[:], UPDATES[update](original).values)
    assert_plain_zarr(Path("g"))


@pytest.mark.parametrize("region", [None, np.s_[1:7, 3:]])
def test_no_other_call_takes_the_place_of_a_half_applied_update(region):
    target, box = saved("a", A, (2, 2)), region or np.s_[:, :]
    x = da.from_zarr(target)[box]
    with disk_full_after(5):
        zo.to_zarr(x + 100, target, region=region)
    for other in [
        lambda: zo.to_zarr(x + 200, target, region=region, resume=True),
        lambda: zo.to_zarr(x[::-1] + 100, target, region=region, resume=True),
        lambda: zo.to_zarr(x + 100, target, region=region),
        lambda: zo.to_zarr(x * 2 + 50, target, region=region, resume=True),
        lambda: zo.to_zarr(A[box], target, region=region),
        lambda: zo.to_zarr(A[:4], target, region=np.s_[:4]),
        lambda: zo.to_zarr(x, "a", overwrite=True),
        lambda: zo.copy("a", "a", overwrite=True),
    ]:
        with pytest.raises(zo.TargetError, match=r"only copy.*to_zarr\(None") as refusal:
            other()
        assert "delete" not in str(refusal.value)
    zo.to_zarr(None, target, resume=True)
    expected = A.copy()
    expected[box] += 100
    assert_same(target[:], expected)
    assert_plain_zarr(Path("a").absolute())
    with pytest.raises(zo.TargetError, match="no update of .* is half done"):
        zo.to_zarr(None, target, region=region, resume=True)


def adding(number):
    return lambda x: x.map_blocks(lambda block: block + number)


@pytest.mark.parametrize(
    ("update", "other"), [(lambda x: (x + 1) * 2, lambda x: x * 2 + 1), (adding(1), adding(9))]
)
def test_a_similar_update_is_not_taken_for_the_interrupted_one(update, other):
    target = saved("a", A, (2, 2))
    with disk_full_after(5):
        zo.to_zarr(update(da.from_zarr(target)), target)
    with pytest.raises(zo.TargetError, match="differs"):
        zo.to_zarr(other(da.from_zarr(target)), target, resume=True)


def test_an_update_is_finished_after_an_append():
    target = saved("a", A, (3, 3))
    with disk_full_after(2):
        zo.to_zarr(da.from_zarr(target) + 100, target)
    target.append(-A)
    zo.to_zarr(None, "a", resume=True)
    assert_same(target[:], np.concatenate([A + 100, -A]))


def test_an_update_stops_in_time_for_a_rival_that_shares_no_lock():
    def rival_begins(block):
        Path("a/.zarrops-at-0-0_0-0-ab").mkdir(exist_ok=True)
        return block + 1

    target = saved("a", A, (2, 2))
    with pytest.raises(zo.TargetError, match="has changed nothing"):
        zo.to_zarr(da.from_zarr(target).map_blocks(rival_begins, meta=A[:0]), target)
    assert_same(target[:], A)
    assert not list(Path("a").rglob("staged"))


def test_staged_blocks_of_uneven_and_empty_shapes_find_their_places():
    target = saved("a", A, (2, 2))
    x = da.from_zarr(target).rechunk(((3, 0, 5), (0, 6, 2, 0)))
    with disk_full_after(3):
        zo.to_zarr(x.map_blocks(np.negative), target)
    zo.to_zarr(None, "a", resume=True)
    assert_same(target[:], -A)


def test_staged_blocks_reach_the_disk_before_the_first_chunk_is_replaced(monkeypatch):
    target, events, replace = saved("a", A, (4, 4)), [], os.replace
    monkeypatch.setattr(LocalBackend, "flush", lambda area: events.append(files_in(area.path)))
    monkeypatch.setattr(os, "replace", lambda *paths: events.append(paths[1]) or replace(*paths))
    zo.to_zarr(da.from_zarr(target) + 1, target)
    first_chunk = next(n for n, event in enumerate(events) if "/c/" in event)
    assert any("staged/3" in event for event in events[:first_chunk] if isinstance(event, list))


WRITES = {
    "copy": lambda source, **options: zo.copy(source, "t", **options),
    "recoded": lambda source, **options: zo.copy(source, "t", compressors=None, **options),
    "view": lambda source, **options: zo.to_zarr(da.from_zarr(source) + 0, "t", **options),
    "blocks": lambda s, **options: zo.to_zarr(da.from_zarr(s).map_blocks(np.copy), "t", **options),
    "staged": lambda s, resume=True: zo.to_zarr(
        da.from_zarr(s)[da.ones(8, chunks=2, dtype=bool)],
        "t",
        sizes="stage",
        resume=resume,
        chunks=(2, 2),
    ),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("is_local", [True, False])
@pytest.mark.parametrize("second_version", [-A, A * (A > 40)], ids=["rewritten", "chunks deleted"])
def test_resuming_never_mixes_two_versions_of_a_source(write, is_local, second_version):
    source = saved("s" if is_local else f"memory://{uuid.uuid4().hex}", A, (2, 2))
    time.sleep(0.05)
    with disk_full_after(9):
        WRITES[write](source)
    source[:] = second_version
    WRITES[write](source, resume=True)
    assert_same(zarr.open_array("t")[:], second_version)


def test_a_source_that_has_not_changed_is_not_read_again():
    saved("s", A, (2, 2))
    time.sleep(0.05)
    with disk_full_after(9):
        zo.to_zarr("s", "t")
    with zo.profile() as measured:
        zo.to_zarr("s", "t", resume=True)
    assert measured.chunks["decoded"] < 16


def test_a_source_that_changes_between_a_lazy_resume_and_its_computation():
    source = saved("s", A, (2, 2))
    time.sleep(0.05)
    with disk_full_after(9):
        zo.to_zarr("s", "t")
    lazy = zo.to_zarr("s", "t", resume=True, compute=False)
    source[:] = -A
    with pytest.raises(zo.TargetError, match="changed since the call"):
        lazy.compute()


def load_row(place, block_id):
    return np.load(place.format(block_id[0]) if "{}" in place else f"{place}/{block_id[0]}.npy")[
        None
    ]


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize("named", ["each file", "rows", "rows/{}.npy"])
def test_resuming_notices_changed_files_that_tasks_open(named, is_swapped):
    def write(**options):
        if named == "each file":
            rows = [dask.delayed(np.load, pure=True)(f"rows/{n}.npy") for n in range(4)]
            x = da.stack([da.from_delayed(row, (8,), A.dtype) for row in rows])
        else:
            x = da.map_blocks(load_row, named, chunks=((1,) * 4, (8,)), meta=A[:0])
        zo.to_zarr(x, "t", **options)

    def save(folder, values):
        os.makedirs(folder, exist_ok=True)
        for n in range(4):
            np.save(f"{folder}/{n}.npy", values[n])

    save("rows", A)
    save("next", -A)
    time.sleep(0.05)
    with disk_full_after(2):
        write()
    if is_swapped:
        os.rename("rows", "old")
        os.rename("next", "rows")
    else:
        save("rows", -A)
    write(resume=True)
    assert_same(zarr.open_array("t")[:], -A[:4])


def test_resuming_notices_a_changed_source_of_a_virtual_dataset():
    with h5py.File("part.h5", "w") as part, h5py.File("all.h5", "w") as whole:
        part["v"], layout = A, h5py.VirtualLayout(A.shape, A.dtype)
        layout[:] = h5py.VirtualSource(part["v"])
        whole.create_virtual_dataset("v", layout)
    with disk_full_after(9):
        zo.copy("all.h5/v", "t", chunks=(2, 2))
    with h5py.File("part.h5", "r+") as part:
        part["v"][:] = -A
    zo.copy("all.h5/v", "t", chunks=(2, 2), resume=True)
    assert_same(zarr.open_array("t")[:], -A)


def test_a_record_that_cannot_be_matched_is_refused_and_a_fresh_call_clears_it():
    """The first version of the record had no phase, and no list of keys beside it."""
    os.makedirs("t/.zarrops")
    os.makedirs("t/c/9")
    Path("t/.zarrops/progress.json").write_text(
        '{"version": 1, "fingerprint": "f", "attempt": "a"}'
    )
    Path("t/c/9/9").write_bytes(b"chunk")
    with pytest.raises(zo.TargetError, match="release does.*without resume to start afresh"):
        zo.to_zarr(A, "t", resume=True)
    zo.to_zarr(A, "t")
    assert files_in("t") == ["c/0/0", "zarr.json"]


@pytest.mark.filterwarnings("ignore:Object at .* is not recognized")
@pytest.mark.parametrize("exchanges", [True, False])
@pytest.mark.parametrize("step", ["swap_in", "dispose_of_old"])
def test_work_folders_are_never_members_of_the_group(monkeypatch, step, exchanges):
    zarr.create_group("g").create_array("v", data=A)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(swap, step, lambda *_: 1 / 0)
        if not exchanges:
            patch.setattr(LocalBackend, "exchange", lambda *_: False)
        zo.to_zarr(-A, "g/v", overwrite=True)
    assert list(Path("g").glob(".v.zarrops-*/*/zarr.json"))
    assert [name for name, _ in zarr.open_group("g").members(max_depth=None)] == ["v"]
    zo.to_zarr(A + 1, "g/v", overwrite=True)
    assert sorted(os.listdir("g")) == ["v", "zarr.json"]


class Pausing(WrapperStore):
    """Holds the first write of a chunk until it is released."""

    def __init__(self, store):
        super().__init__(store)
        self.is_waiting, self.release = threading.Event(), threading.Event()

    async def set(self, key, value):
        if key == "c/0" and not self.is_waiting.is_set():
            self.is_waiting.set()
            while not self.release.is_set():
                await asyncio.sleep(0.01)
        await self._store.set(key, value)


@pytest.mark.parametrize("later", [np.s_[4:], np.s_[:4]], ids=["beside", "the same"])
@pytest.mark.parametrize("by_path", [False, True])
def test_a_write_whose_request_is_under_way_is_not_taken_over(later, by_path):
    target = zarr.create_array(store := Pausing(LocalStore("a")), shape=(8,), dtype=A.dtype)
    earlier = threading.Thread(
        target=zo.to_zarr, args=(A[0, :4], target), kwargs={"region": np.s_[:4]}
    )
    earlier.start()
    try:
        assert store.is_waiting.wait(30)
        with pytest.raises(zo.TargetError, match="right now"):
            zo.to_zarr(A[1, :4], "a" if by_path else target, region=later)
    finally:
        store.release.set()
        earlier.join()
    assert target[:].tolist() == [1, 2, 3, 4, 0, 0, 0, 0]
    zo.to_zarr(A[1, :4], target, region=later)
    assert_same(target[later], A[1, :4])
    assert_plain_zarr(Path("a").absolute())


@pytest.mark.parametrize(
    ("host", "pid", "age", "is_live"),
    [
        ("elsewhere", 1, 60, True),
        ("elsewhere", 1, 3600, False),
        (socket.gethostname(), os.getppid(), 0, True),
        (socket.gethostname(), 2**22 + 1, 0, False),
    ],
    ids=["recent", "run out", "running here", "killed here"],
)
def test_a_lease_counts_until_its_process_is_known_to_be_gone(host, pid, age, is_live):
    target = saved("a", A, (8, 8))
    (folder := Path("a/.zarrops-at-0-0_0-0-ab/leases")).mkdir(parents=True)
    lease = {"version": 1, "host": host, "pid": pid, "time": time.time() - age}
    (folder / "1").write_text(json.dumps(lease))
    with pytest.raises(zo.TargetError) if is_live else nullcontext():
        zo.to_zarr(-A, target)
    assert_same(target[:], A if is_live else -A)
