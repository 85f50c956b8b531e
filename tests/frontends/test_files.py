"""netCDF, HDF5, references and images under the plugin, each against its own library."""

import gc
import json
import os
import sys
import warnings
from pathlib import Path

import dask
import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr
import zarr
from zarr.codecs import numcodecs as v3

import dask_zarrops as zo
from dask_zarrops.kernels import cpu
from dask_zarrops.storage.hdf5 import lookups
from tests.support.arrays import assert_same, noise, saved
from tests.support.servers import cluster

VALUES = noise((12, 9, 11), "i2")
ENGINES = pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
DEFLATED = {"zlib": True, "shuffle": True, "chunksizes": (2, 4, 11)}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Stock's, of slices of NaN.


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[0, "1 GiB"], ids=["compiled", "Python"])
def loop(request):
    with dask.config.set({"zarrops.min-compile-size": request.param}):
        yield request.param


def written(path, values=VALUES, first_day=0, **encoding):
    time = pd.Timestamp("2001") + pd.to_timedelta(first_day + np.arange(len(values)), "D")
    xr.Dataset({"t": (("time", "y", "x"), values)}, {"time": time}).to_netcdf(
        path, encoding={"t": DEFLATED | encoding}
    )
    return path


def assert_like_the_library(x, is_direct=True):
    """In each way of reading: packs, windows, several inputs, and blocks."""
    results = [x.max(), x.sum(axis=0), (x[1:] - x[:-1]).min(axis=-1), x[::2, ..., ::-1] + 1]
    for lazy in results if x.ndim > 1 else results[:2]:
        expected = lazy.compute()
        with zo.enable(), zo.profile() as measured:
            found = lazy.compute()
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=1e-6)
        assert measured.bytes["decoded"] or is_direct is None, zo.explain(lazy)
        assert is_direct in (None, bool(measured.chunks["decoded"]))
    return measured


@ENGINES
def test_each_file_keeps_its_own_packing(engine, loop):
    for number, scale in enumerate([0.5, 0.25, 0.125]):
        values = np.where(VALUES > 30, np.nan, VALUES * scale + number)
        packing = {"scale_factor": scale, "add_offset": number, "_FillValue": -999 - number}
        written(f"{number}.nc", values, 12 * number, dtype="i2", **packing)
    with xr.open_mfdataset("*.nc", engine=engine, chunks={"time": 4}) as ds:
        assert_like_the_library(da.nan_to_num(ds.t.data))
        lazy = ds.t.groupby("time.month").mean()
        with zo.enable(), zo.profile() as measured:
            found = lazy.compute()
        xr.testing.assert_allclose(found, lazy.compute())
    assert measured.chunks["decoded"] == 3 * 6 * 3
    assert (measured.loop == "compiled") == (loop == 0 and sys.platform == "linux")


@ENGINES
@pytest.mark.parametrize(
    ("encoding", "is_direct"),
    [
        ({"shuffle": False}, True),
        ({"zlib": False, "shuffle": False}, True),
        ({"dtype": "f8"}, True),
        ({"fletcher32": True}, False),
        ({"zlib": False, "shuffle": False, "chunksizes": None, "contiguous": True}, False),
        ({"chunksizes": (12, 9, 11)}, False),
    ],
)
def test_layouts_of_netcdf(engine, encoding, is_direct, loop):
    with xr.open_dataset(written("a.nc", **encoding), engine=engine) as ds:
        assert_like_the_library(ds.t.chunk(time=2).data, is_direct)
        assert_like_the_library(ds.t[1::2, 3].chunk(time=1).data, is_direct=None)


@ENGINES
def test_groups_renamed_variables_and_records_never_written(engine):
    with netCDF4.Dataset("a.nc", "w") as file:
        group = file.createGroup("g")
        group.createDimension("t", None)
        group.createDimension("x", 11)
        group.createDimension("y", 3)
        for name, rows in {"y": 9, "short": 5}.items():
            variable = group.createVariable(name, "i2", ("t", "x"), zlib=True, chunksizes=(2, 11))
            variable[2:rows] = VALUES[0, 2:rows]
    with xr.open_dataset("a.nc", group="g", engine=engine) as ds:
        assert_like_the_library(ds.y.variable.chunk({"t": 4}).data)
        assert_like_the_library(ds.short.chunk(t=4).data, is_direct=False)


def test_netcdf_3_is_fused_with_the_library_reading():
    xr.Dataset({"t": (("z", "y", "x"), VALUES)}).to_netcdf("a.nc", format="NETCDF3_CLASSIC")
    with xr.open_dataset("a.nc", chunks={"z": 5}) as ds:
        assert_like_the_library(ds.t.data, is_direct=False)


@pytest.mark.parametrize("lock", [False, True])
@pytest.mark.parametrize(
    ("file_options", "options", "is_direct"),
    [
        ({}, {"compression": "gzip", "shuffle": True}, True),
        ({"userblock_size": 1024}, {"compression": "gzip"}, True),
        ({"libver": "latest"}, {"maxshape": (None, None, 11)}, True),
        ({"libver": "latest"}, {"maxshape": (12, None, 11)}, False),
        ({}, {"fill_time": "never"}, False),
        ({}, {"compression": "lzf"}, False),
        ({}, {"scaleoffset": 0}, False),
    ],
)
def test_h5py_datasets_with_absent_chunks(file_options, options, is_direct, lock, loop):
    with h5py.File("a.h5", "w", **file_options) as file:
        x = file.create_dataset("g/x", VALUES.shape, "i2", chunks=(2, 4, 5), fillvalue=7, **options)
        x[:4], x[6:, 4:] = VALUES[:4], VALUES[6:, 4:]
    with h5py.File("a.h5") as file:
        assert_like_the_library(da.from_array(file["g/x"], (4, 4, 10), lock=lock), is_direct)


def test_a_chunk_that_skipped_its_filter_and_links_to_another_file():
    with h5py.File("b.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(2, 9, 11), compression="gzip")
    with h5py.File("a.h5", "w") as file:
        x = file.create_dataset("x", data=VALUES + 1, chunks=(2, 9, 11), compression="gzip")
        x.id.write_direct_chunk((2, 0, 0), VALUES[:2].tobytes(), filter_mask=1)
        file["linked"] = h5py.ExternalLink("b.h5", "x")
    with h5py.File("a.h5") as file:
        assert_like_the_library(da.from_array(file["x"], 4), is_direct=False)
        assert_like_the_library(da.from_array(file["linked"], (4, -1, -1)))
    with xr.open_dataset("a.h5", engine="h5netcdf", phony_dims="sort") as ds:
        assert_like_the_library(ds.linked.chunk(2).data, is_direct=False)


def test_a_file_that_is_open_for_writing_stays_with_its_library():
    with h5py.File("a.h5", "w") as file:
        x = da.from_array(file.create_dataset("x", data=VALUES, chunks=(2, 9, 11)), 2)
        assert "open for writing" in zo.explain(x.sum()).results[0].reasons[0]
        by_path = zo.sum("a.h5/x")
        file["x"][0] = 0
        assert by_path.compute() == VALUES[1:].sum()
    with xr.open_dataset(written("a.nc"), mode="a", chunks={}) as ds:
        assert "open for writing" in zo.explain(ds.t.sum().data).results[0].reasons[0]


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf", "h5py"])
def test_a_file_that_is_replaced_gives_the_values_that_were_opened(engine, plugin):
    if engine == "h5py":
        x = da.from_array((file := h5py.File(written("a.nc")))["t"], 4)
    else:
        x = (file := xr.open_dataset(written("a.nc"), engine=engine, chunks={})).t.data
    os.rename("a.nc", "old.nc")
    os.rename(written("new.nc", VALUES + 1), "a.nc")
    with h5py.File("a.nc"):
        assert x.sum().compute() == VALUES.sum()
    file.close()


def test_a_file_that_is_rewritten_at_once_is_looked_up_again(plugin):
    for values in VALUES, VALUES[::-1].copy():
        with xr.open_dataset(written("a.nc", values), chunks={}) as ds:
            assert_same(ds.t.max("x").values, values.max(axis=2))


def test_many_files_are_each_looked_up_once_and_none_stays_open(monkeypatch, plugin):
    for number in range(12):
        os.utime(written(f"{number:02}.nc", first_day=12 * number), (0, number))
    indexed, index_of = [], lookups.layouts.index_of
    monkeypatch.setattr(lookups.layouts, "index_of", lambda *a: indexed.append(1) or index_of(*a))
    with xr.set_options(file_cache_maxsize=3), xr.open_mfdataset("*.nc") as ds:
        assert (ds.t - ds.t.mean("time")).max().compute() == (VALUES - VALUES.mean(0)).max()
        assert ds.t.sum().compute() == 12 * VALUES.sum()
        assert sum(file.path.endswith(".nc") for file in psutil.Process().open_files()) <= 3
    assert len(indexed) == 12


@ENGINES
def test_the_hook_does_not_open_the_files(engine):
    with xr.open_dataset(written("a.nc"), engine=engine, chunks={}) as ds:
        lazy = ds.t.sum("time").data
    os.remove("a.nc")
    assert zo.explain(lazy).results[0].fused
    assert any("zarr-sum" in str(key) for key in zo.optimize(lazy.dask, lazy.__dask_keys__()))
    with zo.enable(), pytest.raises(zo.ChunkError, match="a.nc"):
        lazy.compute()


@pytest.mark.parametrize("encoding", [{}, {"fletcher32": True}])
def test_a_damaged_chunk_is_an_error_that_names_the_file(encoding, loop, plugin):
    with h5py.File(written("a.nc", **encoding)) as file:
        chunk = file["t"].id.get_chunk_info(3)
    with open("a.nc", "r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        file.write(bytes(8))
    with xr.open_dataset("a.nc", chunks={}) as ds, pytest.raises(zo.ChunkError, match="a.nc/t"):
        ds.t.mean("time").compute()


def test_saving_to_another_file_still_reads_twice(plugin):
    with xr.open_dataset(written("a.nc"), chunks={}) as ds, zo.profile() as measured:
        (ds.t - ds.t.mean("time")).to_netcdf("b.nc")
    assert measured.chunks["decoded"] == 2 * 6 * 3
    np.testing.assert_allclose(xr.load_dataarray("b.nc"), VALUES - VALUES.mean(0), atol=1e-12)


@ENGINES
def test_the_corpus(corpus, engine):
    checked = 0
    for path in sorted((corpus.parent / "netcdf-corpus").rglob("*.nc")):
        with warnings.catch_warnings(action="ignore"):
            options = {"phony_dims": "sort"} if engine == "h5netcdf" else {}
            with xr.open_dataset(path, engine=engine, decode_cf=False, chunks={}, **options) as ds:
                arrays = [
                    v.data for v in ds.data_vars.values() if v.dtype.kind in "iuf" and v.size > 1
                ]
                results = [(x.max(axis=0), x[::-1]) for x in arrays[::4]]
                expected = dask.compute(results)
                with zo.enable():
                    np.testing.assert_equal(dask.compute(results), expected)
                checked += len(results)
    assert checked > 30


@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not")
@pytest.mark.parametrize(
    ("codecs", "is_compiled"),
    [
        (lambda: [v3.Shuffle(elementsize=2), v3.Zlib(level=1)], True),
        (lambda: [v3.Zstd(level=1)], True),
        (lambda: [v3.Blosc(cname="lz4")], True),
        (lambda: [v3.GZip(level=1)], True),
        (lambda: [v3.Shuffle(elementsize=4), v3.Zlib(level=1)], False),
        (lambda: [v3.Shuffle(elementsize=2), v3.Zlib(level=1), v3.Fletcher32()], False),
        (lambda: [v3.LZ4(), v3.CRC32()], False),
    ],
)
def test_numcodecs_in_format_3(codecs, is_compiled, plugin):
    array = saved("a", VALUES, (2, 4, 5), compressors=codecs())
    with dask.config.set({"zarrops.min-compile-size": 0}), zo.profile() as measured:
        assert_same(da.from_zarr(array).max(axis=0).compute(), VALUES.max(axis=0))
    assert (measured.loop == "compiled") == (is_compiled and sys.platform == "linux")
    zo.to_zarr(VALUES[::-1], array)
    assert_same(array[:], VALUES[::-1])


def by_kerchunk(path):
    references = pytest.importorskip("kerchunk.hdf").SingleHdf5ToZarr(path, inline_threshold=0)
    Path("a.json").write_text(json.dumps(references.translate()))
    references.close()
    return xr.open_dataset("a.json", engine="kerchunk", chunks={"time": 4})


def by_virtualizarr(path):
    parser = pytest.importorskip("virtualizarr.parsers").HDFParser()
    stores = {"file://": pytest.importorskip("obstore.store").LocalStore()}
    registry = pytest.importorskip("obspec_utils.registry").ObjectStoreRegistry(stores)
    return xr.open_zarr(parser(Path(path).as_uri(), registry), consolidated=False, zarr_format=3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opening", [by_kerchunk, by_virtualizarr])
def test_references_to_a_file(opening):
    path = os.path.abspath(written("a.nc", VALUES / 2, dtype="i2", scale_factor=0.5, _FillValue=7))
    x = opening(path).t.data
    assert_like_the_library(da.nan_to_num(x))
    os.remove(path)
    with zo.enable(), pytest.raises(zo.ChunkError, match="a.nc"):
        x.sum().compute()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"version": "0.4"}, {"version": "0.5", "chunks_per_shard": 2}])
def test_images_opened_by_ngff_zarr(options, loop):
    ngff = pytest.importorskip("ngff_zarr")
    pyramid = ngff.to_multiscales(ngff.to_ngff_image(VALUES), [], chunks=4)
    ngff.to_ngff_zarr("a.ome.zarr", pyramid, **options)
    assert_like_the_library(ngff.from_ngff_zarr("a.ome.zarr").images[0].data)


@pytest.mark.parametrize("layout", ["blosc", "crc32c", "sharded", "transposed", "v2 blosc"])
@pytest.mark.parametrize(
    "pipeline", ["zarrs.ZarrsCodecPipeline", "zarr.core.codec_pipeline.FusedCodecPipeline"]
)
def test_other_codec_pipelines(pipeline, layout):
    module, _, name = pipeline.rpartition(".")
    if not hasattr(pytest.importorskip(module), name):
        pytest.skip("this zarr has no such pipeline")
    values = np.where(np.arange(12)[:, None, None] < 4, 0, VALUES).astype("i2")
    saved("a", values, (2, 4, 5), layout)
    with (
        zarr.config.set({"codec_pipeline.path": pipeline}),
        warnings.catch_warnings(action="ignore"),
    ):
        array = zarr.open_array("a", mode="r+")
        assert_like_the_library(x := da.from_zarr(array))
        assert zo.explain(x).results[0].blocks_read
        with zo.enable():
            da.store(da.from_array(VALUES, 4), array, lock=False)
        assert_same(array[:], VALUES)


def _anomaly(v):
    return (v.groupby("time.month") - v.groupby("time.month").mean()).std("time")


@pytest.mark.parametrize(
    "job",
    [
        lambda v: v.mean().compute(),
        lambda v: (v[::2] + 1).compute(),
        lambda v: _anomaly(v).compute(),
        lambda v: v.idxmax("time").compute(),
        lambda v: v.chunk(time=-1).median("time").compute(),
        lambda v: v.data.map_blocks(np.sin).sum().compute(),
        lambda v: da.lib.stride_tricks.sliding_window_view(v.data, 3, 0).max(-1).sum().compute(),
        lambda v: v.drop_encoding().to_dataset().to_zarr("a.zarr", mode="w", zarr_format=2),
        lambda v: zo.quantile(v, 0.5).compute(),
        lambda v: zo.copy(v.to_dataset(), "b.zarr", overwrite=True),
        lambda v: zo.to_zarr(v.data[v.data > 5], "c.zarr", overwrite=True),
        lambda v: str(zo.explain(v.mean().data)),
    ],
)
def test_a_file_is_closed_as_soon_as_nothing_refers_to_it(job):
    """While it is open, xarray gives its old values to whoever opens that name."""
    time = {"time": pd.date_range("2001", periods=12, freq="10D")}
    array = xr.DataArray(VALUES.astype("f4"), time, ("time", "y", "x"), name="v")
    array.to_netcdf("v.nc", encoding={"v": DEFLATED})
    with zo.enable():
        job(xr.open_dataset("v.nc", chunks={}).v)  # Imports leave cycles of their own.
        gc.collect()
        gc.disable()
        try:
            job(xr.open_dataset("v.nc", chunks={}).v)
            still_open = [file.path for file in psutil.Process().open_files()]
        finally:
            gc.enable()
    assert os.path.realpath("v.nc") not in still_open


def test_unsigned_values_are_fused():
    xr.DataArray(-VALUES, attrs={"_Unsigned": "true"}, name="v").to_netcdf("v.nc")
    with xr.open_dataset("v.nc", chunks={}) as dataset, zo.enable():
        greatest = dataset.v.max("dim_0").data
        assert zo.explain(greatest).results[0].fused
        assert_same(greatest.compute(), (-VALUES).view("u2").max(axis=0))


@pytest.mark.slow
def test_netcdf_files_on_a_cluster(tmp_path):
    time = {"time": pd.date_range("2001", periods=12, freq="10D")}
    array = xr.DataArray(VALUES.astype("f8"), time, ("time", "y", "x"), name="v")
    for start in (0, 6):
        array[start : start + 6].to_netcdf(f"{start}.nc", encoding={"v": DEFLATED})
    with cluster(tmp_path), zo.enable(), xr.open_mfdataset("*.nc") as both:
        with zo.profile() as measured:
            xr.testing.assert_allclose(_anomaly(both.v).compute(), _anomaly(array))
        assert measured.chunks["decoded"] >= 18


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2"])
@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_packed_values_are_looked_up_to_the_last_bit(monkeypatch, dtype, real):
    every = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dtype=dtype)
    packing = {"scale_factor": real(0.0137), "add_offset": real(271.3), "_FillValue": every[3]}
    xr.DataArray(np.stack([every, every[::-1]]), attrs=packing, name="v").to_netcdf("v.nc")
    calls, look_up = [], cpu.look_up
    monkeypatch.setattr(cpu, "look_up", lambda *given: calls.append(1) or look_up(*given))
    with xr.open_dataset("v.nc", chunks={"dim_0": 1}) as dataset:
        results = [
            (np.sqrt(dataset.v) / 3).max("dim_0"),
            (dataset.v - dataset.v[:, ::-1]).min("dim_0"),
            dataset.v.cumsum("dim_0").max("dim_0"),
        ]
        for result in results:
            expected = result.compute().values
            with zo.enable(), dask.config.set({"zarrops.min-compile-size": 0}):
                assert_same(result.compute().values, expected)
            assert calls
            calls.clear()
