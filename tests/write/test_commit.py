"""What an overwrite may delete, what it must keep, and what it checks first."""

import json
import os
import uuid
from unittest.mock import Mock

import dask
import dask.array as da
import fsspec
import numpy as np
import pytest
import zarr
from zarr.storage import LocalStore, MemoryStore, WrapperStore

import dask_zarrops as zo
from dask_zarrops.write.commit.workspace import Workspace
from tests.support.arrays import assert_same, saved
from tests.support.stores import Watched, assert_plain_zarr, files_in, is_chunk

A = np.arange(1, 65)
either_store = pytest.mark.parametrize(
    "store_at", [LocalStore, lambda path: WrapperStore(LocalStore(path))], ids=["folder", "store"]
)


def read(place, **options):
    return zarr.open_array(place, mode="r", **options)[...]


@either_store
@pytest.mark.parametrize("layout", ["zstd", "dotted", "v2 blosc"])
@pytest.mark.parametrize(
    "name",
    ["2024", "2024.01.15", "results/1", "download.partial", "c.016", "x/zarr.json", "my.zarrops"],
)
def test_files_that_only_look_like_chunks_stop_an_overwrite(tmp_path, store_at, layout, name):
    saved(tmp_path, A, (4,), layout)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(zo.TargetExistsError, match=name):
        zo.to_zarr(A * 0, store_at(tmp_path), overwrite=True)
    assert_same(read(tmp_path), A)


def test_a_link_of_the_users_stops_an_overwrite(tmp_path):
    saved(tmp_path / "a", A, (4,))
    (tmp_path / "a/raw").symlink_to(tmp_path)
    with pytest.raises(zo.TargetExistsError, match="raw"):
        zo.to_zarr(A, tmp_path / "a", overwrite=True)


@either_store
def test_litter_and_files_added_meanwhile_are_kept(tmp_path, store_at):
    def adding(block):
        (tmp_path / "a/notes.txt").write_text("mine")
        return block

    saved(tmp_path / "a", A, (4,))
    (tmp_path / "a/.DS_Store").write_text("view")
    x = da.zeros(3).map_blocks(adding, meta=np.empty(0))
    zo.to_zarr(x, store_at(tmp_path / "a"), overwrite=True)
    assert files_in(tmp_path) == ["a/.DS_Store", "a/notes.txt", "a/zarr.json"]


def test_an_unfinished_write_does_not_make_other_files_ours(tmp_path):
    store = Watched(LocalStore(tmp_path))
    store.fail = lambda operation, key: (operation, key) == ("set", "c/9") and 1 / 0
    with pytest.raises(zo.WriteError):
        zo.to_zarr(A, store, chunks=(4,))
    (tmp_path / "2024").write_text("mine")
    with pytest.raises(zo.TargetExistsError, match="2024"):
        zo.to_zarr(A, tmp_path)


@pytest.mark.parametrize(("name", "match"), [("q[1]", "q1"), ("q*", "qq"), ("q?", "qq")])
@pytest.mark.parametrize("write", [zo.to_zarr, lambda *args, **kw: da.to_zarr(*args, **kw)])
def test_a_path_is_never_a_pattern(name, match, write, plugin):
    root = f"memory://{uuid.uuid4().hex}"
    for each in (name, match):
        zo.to_zarr(A, f"{root}/{each}", chunks=(4,))
    write(da.zeros(64, chunks=4, dtype=int), f"{root}/{name}", overwrite=True)
    assert_same(read(f"{root}/{match}"), A)
    left = [key for key in fsspec.filesystem("memory").find(root) if f"/{name}/" in key]
    assert [key.rpartition("/")[2] for key in left] == ["zarr.json"]


def test_an_overwrite_keeps_the_folders_mode_and_group(tmp_path):
    def seeing(block):
        modes.append((tmp_path / ".a.zarrops-new").stat().st_mode & 0o7777)
        return block

    saved(tmp_path / "a", A, (4,))
    modes, group = [], 4242 if os.geteuid() == 0 else os.getgroups()[-1]
    os.chown(tmp_path / "a", -1, group)
    os.chmod(tmp_path / "a", 0o2750)
    zo.to_zarr(da.ones(3).map_blocks(seeing, meta=np.empty(0)), tmp_path / "a", overwrite=True)
    status = (tmp_path / "a").stat()
    assert (status.st_mode & 0o7777, status.st_gid, modes) == (0o2750, group, [0o2750])
    assert (tmp_path / "a/c/0").stat().st_gid == group


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_consolidated_metadata_changes_for_one_member_along_both_paths(tmp_path, zarr_format):
    for name in "gh":
        group = zarr.create_group(tmp_path / name, zarr_format=zarr_format)
        group.create_array("other", data=A)
    group.create_array("real", data=A[:8])
    (tmp_path / "g/a").symlink_to(tmp_path / "h/real")
    for name in "gh":
        zarr.consolidate_metadata(tmp_path / name)
    zarr.open_array(tmp_path / "g/other").attrs["unpublished"] = True
    zo.to_zarr(A, tmp_path / "g", "a", overwrite=True)
    assert_same(zarr.open_consolidated(tmp_path / "g")["a"][:], A)
    assert_same(zarr.open_consolidated(tmp_path / "h")["real"][:], A)
    assert dict(zarr.open_consolidated(tmp_path / "g")["other"].attrs) == {}


@pytest.mark.parametrize("local", [True, False])
def test_members_written_together_are_all_consolidated(tmp_path, local):
    root = str(tmp_path) if local else f"memory://{uuid.uuid4().hex}"
    zarr.create_group(root).create_group("old").create_array("v", data=A)
    zarr.consolidate_metadata(root)
    names = [f"v{n}" for n in range(12)]
    dask.compute([zo.to_zarr(A, f"{root}/{name}", compute=False) for name in names], num_workers=6)
    zo.to_zarr(A, f"{root}/old", overwrite=True)
    zo.to_zarr(A, root, "deep/er/v")
    listed = dict(zarr.open_consolidated(root).members(max_depth=None))
    assert listed.keys() == {*names, "old", "deep", "deep/er", "deep/er/v"}


@pytest.mark.parametrize("local", [True, False])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_lazy_write_never_replaces_another_array(tmp_path, local, overwrite):
    place = tmp_path / "a" if local else MemoryStore()
    first, second = (
        zo.to_zarr(da.ones(3), place, overwrite=overwrite, compute=False) for _ in "12"
    )
    first.compute()
    saved(place, A, (4,), overwrite=True)
    for lazy in (first, second):
        with pytest.raises(zo.TargetExistsError):
            lazy.compute()
    assert_same(read(place), A)


def test_a_target_whose_metadata_has_changed(tmp_path):
    z = saved(tmp_path, A, (4,))
    lazy = zo.to_zarr(A + 1, z, compute=False)
    saved(tmp_path, A, (2,), overwrite=True)
    for write in (lazy.compute, lambda: zo.to_zarr(A + 1, z)):
        with pytest.raises(zo.TargetError, match="open it again"):
            write()
    assert_same(read(tmp_path), A)


def test_a_target_that_changes_between_tasks(tmp_path):
    def resizing(block):
        document = json.loads((tmp_path / "zarr.json").read_text())
        (tmp_path / "zarr.json").write_text(json.dumps(document | {"data_type": "float64"}))
        return block

    z = saved(tmp_path, A, (4,))
    with pytest.raises(zo.WriteError, match="open it again"):
        zo.to_zarr(da.from_array(A, 64).map_blocks(resizing, meta=A[:0]), z)


def test_a_target_that_has_grown_keeps_what_was_appended(tmp_path):
    z = saved(tmp_path, A[:10], (4,))
    zarr.open_array(tmp_path).append(A[10:])
    zo.to_zarr(A[:8] * 2, z, region=np.s_[:8])
    zo.to_zarr(A[8:10] * 2, z, region=np.s_[8:])
    assert_same(read(tmp_path), np.where(A <= 10, 2 * A, A))


def test_a_target_that_grows_into_a_chunk_after_the_call(tmp_path):
    lazy = zo.to_zarr(A[:10] * 2, saved(tmp_path, A[:10], (4,)), compute=False)
    zarr.open_array(tmp_path).append(A[10:])
    with pytest.raises(zo.TargetError, match="open it again"):
        lazy.compute()
    assert_same(read(tmp_path), A)


@pytest.fixture
def a_block_a_chunk():
    with dask.config.set({"zarrops.batch-size": 32 * A.itemsize, "scheduler": "sync"}):
        yield


@pytest.mark.parametrize("changed", [False, True])
def test_numpy_input_resumes_and_never_mixes_two_arrays(tmp_path, changed, a_block_a_chunk):
    store = Watched(LocalStore(tmp_path / "a"))
    store.fail = lambda operation, key: operation == "set" and len(store.sets) == 14 and 1 / 0
    with pytest.raises(zo.WriteError):
        zo.to_zarr(A, store, chunks=(4,))
    store.fail, values = lambda *_: None, np.where(changed & (A < 9), 0, A)
    done = set(filter(is_chunk, files_in(tmp_path / "a")))
    store.reset()
    zo.to_zarr(values, store, chunks=(4,), resume=True)
    assert_same(read(store), values)
    assert done
    assert done.intersection(store.sets) <= ({"c/0", "c/1"} if changed else set())
    assert_plain_zarr(tmp_path / "a")


@pytest.mark.filterwarnings("ignore:When slicing a Dask array of unknown chunks")
def test_an_element_mask_after_a_row_filter_is_in_c_order_or_refused(tmp_path):
    values = A[:24].reshape(6, 4)
    rows = (x := da.from_array(values, (3, 2)))[x[:, 0] > 1]
    for wrong in (rows[rows > 6], rows[rows > 6] * 2):
        with pytest.raises(zo.TargetError, match="compute_chunk_sizes"):
            zo.to_zarr(wrong, tmp_path / "a")
    whole_rows = (x := x.rechunk((3, 4)))[x[:, 0] > 1]
    for name, right in {"a": whole_rows, "b": rows.compute_chunk_sizes()}.items():
        zo.to_zarr(right[right > 6], tmp_path / name)
        assert_same(read(tmp_path / name), A[6:24])


def test_a_member_takes_its_groups_format_or_warns(tmp_path):
    zarr.create_group(tmp_path / "g", zarr_format=2).create_array("a", data=A)
    zarr.consolidate_metadata(tmp_path / "g")
    zo.to_zarr(da.from_zarr(tmp_path / "g/a") + 1, tmp_path / "g/a", overwrite=True)
    assert_same(zarr.open_group(tmp_path / "g")["a"][:], A + 1)
    zo.copy(saved({}, A, (4,)), tmp_path / "g/b")
    assert_same(zarr.open_group(tmp_path / "g")["b"][:], A)
    with pytest.warns(UserWarning, match="pass zarr_format=2"):
        zo.copy(saved({}, A, (4,)), tmp_path / "g/c", zarr_format=3)


@pytest.mark.parametrize("wrap", [str, LocalStore])
def test_two_dots_after_a_link_mean_what_the_system_means(tmp_path, wrap):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/inner")
    saved(tmp_path / "a", A, (4,))
    zo.to_zarr(A + 1, wrap(tmp_path / "link/../a"), overwrite=True)
    assert_same(read(tmp_path / "a"), A)
    assert_same(read(tmp_path / "real/a"), A + 1)


def test_a_lazy_overwrite_notices_another_array_of_the_same_layout():
    zo.to_zarr(A, store := zarr.storage.MemoryStore())
    lazy = zo.to_zarr(A + 1, store, overwrite=True, compute=False)
    zo.to_zarr(A + 7, store, overwrite=True)
    with pytest.raises(zo.TargetExistsError, match="written since"):
        lazy.compute()
    assert_same(read(store), A + 7)


@pytest.mark.parametrize("exists", [False, True])
def test_resuming_a_finished_write_with_other_values_in_memory(tmp_path, monkeypatch, exists):
    def interrupted():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Workspace, "remove", Mock(side_effect=KeyboardInterrupt))
            zo.to_zarr(values, target, **options)

    values, target = np.arange(1, 9), tmp_path / "a"
    options = {} if exists else {"overwrite": True}
    if exists:
        target = zarr.create_array(target, shape=(8,), chunks=(4,), dtype=values.dtype)
    interrupted()
    with pytest.raises(zo.TargetError, match="was complete, and this one has other values"):
        zo.to_zarr(values * 100, target, resume=True, **options)
    interrupted()
    zo.to_zarr(values, target, resume=True, **options)
    assert zarr.open_array(tmp_path / "a")[:].tolist() == values.tolist()
