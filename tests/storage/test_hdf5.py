"""Raw chunks are read only where that gives what h5py gives."""

import ctypes
import itertools
import os
import subprocess
import sys
import zlib
from functools import partial

import dask.array as da
import h5py
import hdf5plugin
import numpy as np
import pytest
import zarr

import dask_zarrops as zo
from dask_zarrops.storage.array import StoredArray
from dask_zarrops.storage.hdf5 import datasets
from tests.support.arrays import assert_same, saved

VALUES = np.arange(1, 100, dtype="i4").reshape(9, 11)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copied(source, **options):
    zo.copy(source, "out", overwrite=True, **options)
    return zarr.open("out")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("maxshape", [None, *itertools.product([20, None], repeat=2)])
@pytest.mark.parametrize(
    "options", [{}, {"compression": "gzip", "shuffle": True}, {"fill_time": "never"}]
)
def test_every_kind_of_chunk_index(libver, maxshape, options):
    with h5py.File("a.h5", "w", libver=libver) as file:
        x = file.create_dataset(
            "x", (9, 11), "i4", chunks=(2, 3), maxshape=maxshape, fillvalue=7, **options
        )
        x[:4], x[6:, 3:] = VALUES[:4], VALUES[6:, 3:]
    with h5py.File("a.h5") as file:
        assert_same(copied("a.h5/x")[:], file["x"][:])


def test_partial_chunks_that_are_stored_unfiltered():
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((2, 3))
    properties.set_shuffle()
    dont_filter_partial_chunks = 2
    library = ctypes.CDLL(h5py.h5p.__file__)
    assert library.H5Pset_chunk_opts(ctypes.c_int64(properties.id), dont_filter_partial_chunks) >= 0
    with h5py.File("a.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(VALUES.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I32LE, space, properties))[:] = (
            VALUES
        )
    assert_same(copied("a.h5/x", zarr_format=2)[:], VALUES)


@pytest.mark.parametrize("name", ["run", "group/data", "soft"])
def test_links_to_a_file_with_the_same_names(name):
    with h5py.File("run.h5", "w") as file:
        file.create_dataset("data", data=VALUES, chunks=(2, 3))
        file["soft"] = VALUES * 0
    with h5py.File("master.h5", "w") as file:
        file.create_dataset("data", data=-VALUES, chunks=(2, 3))
        file["run"], file["group"] = (h5py.ExternalLink("run.h5", path) for path in ("/data", "/"))
        file["soft"] = h5py.SoftLink("/group/data")
    assert_same(copied(f"master.h5/{name}")[:], VALUES)
    assert_same(copied("master.h5")[name][:], VALUES)
    with h5py.File("master.h5") as file:
        assert_same(copied(file[name])[:], VALUES)


def test_an_open_file_whose_name_now_means_another(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    for path, values in [("a.h5", VALUES), ("other/a.h5", -VALUES)]:
        with h5py.File(path, "w") as file:
            file["x"] = values
    with h5py.File("a.h5") as file:
        monkeypatch.chdir("other")
        with pytest.raises(zo.SourceError, match="not the file that h5py has open"):
            copied(file["x"])


def test_loops_of_links_are_reported():
    with h5py.File("a.h5", "w") as file:
        file["x"], file["one"], file["two"] = VALUES, h5py.SoftLink("/two"), h5py.SoftLink("/one")
        file["self"] = h5py.ExternalLink("a.h5", "/")
    with pytest.warns(zo.NotCarriedWarning, match="(?s)one.*self.*two"):
        assert list(copied("a.h5")) == ["x"]
    with pytest.raises(zo.SourceNotFoundError):
        copied("a.h5/one")


@pytest.mark.parametrize(
    ("file_name", "name", "missing"),
    [
        ("frames.h5", "x", None),
        ("gone.h5", "x", "gone.h5"),
        ("frames.h5", "y", "y in"),
        (".", "inner", "lost.h5"),
    ],
)
def test_a_virtual_dataset_with_a_missing_source(tmp_path, file_name, name, missing):
    def virtual(*source):
        layout = h5py.VirtualLayout(VALUES.shape, "i4")
        layout[:] = h5py.VirtualSource(*source, VALUES.shape)
        return layout

    (tmp_path / "run").mkdir()
    with h5py.File("run/frames.h5", "w") as file:
        file["x"] = VALUES
    with h5py.File("run/master.h5", "w") as file:
        file.create_virtual_dataset("inner", virtual("lost.h5", "x"))
        file.create_virtual_dataset("stack", virtual(file_name, name))
    if missing is None:
        assert_same(copied("run/master.h5/stack", verify=True)[:], VALUES)
        return
    with h5py.File("run/master.h5") as file:
        for source in ("run/master.h5/stack", file["stack"]):
            for use in (zo.median, partial(zo.to_zarr, url="out"), copied):
                with pytest.raises(zo.SourceError, match=missing):
                    use(source)
    assert not (tmp_path / "out").exists()
    with pytest.warns(zo.NotCarriedWarning, match=missing):
        assert "stack" not in copied("run/master.h5")


@pytest.mark.parametrize("source", ["a.h5/x", "a.zarr"])
@pytest.mark.parametrize("where", [None, {"y": np.arange(9) % 4 > 0}])
def test_verify_does_not_trust_our_reader(monkeypatch, source, where):
    def dropping_a_chunk(self, *arguments, **options):
        return (
            (k, c, None if k in ("1.1", "c/1/1") else d)
            for k, c, d in pieces(self, *arguments, **options)
        )

    saved("a.zarr", VALUES, (2, 3), dimension_names=["y", "x"])
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(2, 3)).dims[0].label = "y"
    assert_same(copied(source, verify=True, where=where)[:], VALUES[where["y"] if where else ...])
    pieces = StoredArray.pieces
    monkeypatch.setattr(StoredArray, "pieces", dropping_a_chunk)
    with pytest.raises(zo.WriteError, match="verification failed"):
        copied(source, verify=True, where=where)


def test_a_dataset_that_changes_before_its_tasks_run(monkeypatch):
    def then_replaced(*arguments):
        actual = dataset_array(*arguments)
        with h5py.File("b.h5", "w") as file:
            file.create_dataset("x", data=VALUES.view("f4"), chunks=(2, 3))
        os.replace("b.h5", "a.h5")
        return actual

    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(2, 3))
    dataset_array = datasets.dataset_array
    monkeypatch.setattr(datasets, "dataset_array", then_replaced)
    with pytest.raises(zo.DataChangedError):
        copied("a.h5/x")


def test_an_edge_chunk_that_inflates_to_far_too_much(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", (6,), "i8", chunks=(4,), compression="gzip")
        dataset.id.write_direct_chunk((4,), zlib.compress(bytes(1 << 24)))
    with pytest.raises(zo.ChunkError):
        zo.copy(tmp_path / "a.h5/a", tmp_path / "b", chunks=(2,))


def test_a_missing_virtual_source_is_taken_as_fill_only_through_from_array(tmp_path):
    layout = h5py.VirtualLayout((4,), "i4")
    layout[:] = h5py.VirtualSource("gone.h5", "a", (4,))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_virtual_dataset("a", layout)
        with pytest.warns(zo.NotCarriedWarning, match="gone.h5"):
            zo.to_zarr(da.from_array(dataset), tmp_path / "b")
    assert_same(zarr.open_array(tmp_path / "b")[:], np.zeros(4, "i4"))


@pytest.mark.parametrize(
    "options", [{}, {"chunks": (2, 3), "compression": "gzip"}, hdf5plugin.Zstd()]
)
def test_a_path_is_a_source_for_every_function(options):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("raw/x", data=VALUES, **options).dims[0].label = "y"
    x = "a.h5/raw/x"
    assert_same(zo.sum(x, "y", weights=x, where=x).compute(), (VALUES**2).sum(0))
    assert_same(
        zo.median(x, region=np.s_[1::2, 3:], axis=0).compute(), np.median(VALUES[1::2, 3:], 0)
    )
    assert_same(zo.groupby(x, x).max().compute(), VALUES.ravel())
    assert "a.h5/raw/x" in str(zo.explain(zo.histogram(x)[0]))
    zo.to_zarr(x, "out", chunks={"y": 4})
    assert_same(zarr.open("out")[:], VALUES)
    with pytest.raises(zo.SourceError, match="is a group.*: raw/x"):
        zo.sum("a.h5")


@pytest.mark.slow
def test_filter_plugins_are_loaded_or_named():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=VALUES, **hdf5plugin.Bitshuffle())
    code = "import sys, dask_zarrops as zo; {}; print(zo.max('a.h5/x').compute(scheduler='{}'))"
    ran = [
        subprocess.run([sys.executable, "-c", code.format(*words)], capture_output=True, text=True)
        for words in [("pass", "processes"), ("sys.modules['hdf5plugin'] = None", "sync")]
    ]
    assert ran[0].stdout == "99\n"
    assert "lacks its filter bitshuffle; install hdf5plugin" in ran[1].stderr


def test_text_that_is_not_utf8_is_reported_and_the_rest_is_copied():
    with h5py.File("a.h5", "w") as file:
        file["x"], file["unit"], file[b"\xb5"] = VALUES, b"\xb5m", 1
        file.create_dataset("many", data=[b"ok", b"\xff"], dtype=h5py.string_dtype(), chunks=(1,))
        file["x"].attrs[b"\xb5"], file["x"].attrs["unit"] = 1, np.bytes_(b"\xb5m")
    with pytest.warns(
        zo.NotCarriedWarning, match="(?s)many: bytes.*unit: bytes.*'unit'.*that name"
    ):
        actual = copied("a.h5", verify=True)
    assert (actual["unit"][()], actual["many"][:].tolist()) == ("\\xb5m", ["ok", "\\xff"])
    assert_same(actual["x"][:], VALUES)
