"""xarray reads a copy of a netCDF-4 file as it reads the file."""

import json
import sys
import warnings
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import dask_zarrops as zo
from tests.support.arrays import assert_same

TIMES = np.array(["2020-01-01", "2020-03-01", "NaT"], "M8[ns]")
EVERYTHING = xr.Dataset(
    {
        "floats": ("x", [1.0, np.nan, 0.0], {"units": "K", "valid_range": [0.0, 9.0]}),
        "packed": ("x", [0.0, np.nan, 3.5]),
        "marked": ("x", np.float32([0, np.nan, 2])),
        "default_fill": ("x", np.uint8([0, 128, 255])),
        "no_coordinate": (("x", "y"), np.arange(6).reshape(3, 2)),
        "flags": ("x", [True, False, True]),
        "words": ("x", np.array(["µ", "", "three"], object)),
        "chars": ("x", np.array([b"ab", b"", b"c"])),
        "when": ("x", TIMES),
        "scalar": 0,
    },
    {"x": [0, 20, 30], "name": ("x", ["a", "b", "c"])},
    {"title": "é"},
)
ENCODING = {
    "packed": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -9999, "zlib": True},
    "marked": {"missing_value": np.float32(1e20), "_FillValue": None},
}


def assert_reads_alike(path, zarr_format, group=None, **changes):
    zo.copy(path, "copy", zarr_format=zarr_format, verify=True, overwrite=True, **changes)
    xr.testing.assert_identical(
        xr.open_zarr("copy", group=group, chunks=None).load(), xr.load_dataset(path, group=group)
    )
    for name in ("zarr.json", ".zattrs", ".zarray", ".zmetadata"):
        for file in Path("copy").rglob(name):
            json.loads(file.read_text(), parse_constant=pytest.fail)


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_what_xarray_writes(engine, zarr_format):
    EVERYTHING.to_netcdf("a", engine=engine, encoding=ENCODING)
    assert_reads_alike("a", zarr_format)
    assert_reads_alike("a", zarr_format, chunks={"x": 2})


def test_groups_short_variables_and_renamed_ones(zarr_format):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("t", None)
        file.createDimension("n", 2)
        file.createVariable("t", "i4", ("t",))[:] = range(7)
        file.createVariable("n", "i4", ("t",))[:] = range(7)
        inner = file.createGroup("inner")
        for name, options in {"late": {"fill_value": -1}, "unmasked": {"zlib": True}}.items():
            inner.createVariable(name, "f4", ("t", "n"), chunksizes=(2, 2), **options)[:3] = 5
        inner.createVariable("never", "i2", ("t",))
        inner.createVariable("words", str, ("t",))[0] = "one"
    assert_reads_alike("a.nc", zarr_format)
    assert_reads_alike("a.nc", zarr_format, group="inner")
    assert zo.sum("a.nc/n", "t").compute() == 21
    assert zo.count("a.nc/inner/late", "t", decode=True).compute().tolist() == [3, 3]


def test_what_json_cannot_hold_is_reported(zarr_format):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("x", 2)
        file.createVariable("p", "i2", ("x",))[:] = [1, 2]
        file["p"].setncatts({"scale_factor": np.float32(0.1), "actual_range": [0, np.inf]})
        file.createVariable("f", "f4", ("x",))[:] = [1, np.nan]
        file["f"].missing_value = np.float32("nan")
    with pytest.warns(zo.NotCarriedWarning, match="(?s)actual_range.*p: the float32 type"):
        zo.copy("a.nc", "copy", zarr_format=zarr_format)
    xr.testing.assert_allclose(xr.open_zarr("copy").load(), xr.load_dataset("a.nc"))
    assert zarr.open("copy/p").attrs["actual_range"] == [0, "Infinity"]
    assert zo.max("a.nc/p", decode=True).compute() == xr.load_dataset("a.nc").p.max()


def test_without_the_extra_it_is_plain_hdf5_and_says_so(monkeypatch):
    EVERYTHING[["floats"]].to_netcdf("a.nc")
    monkeypatch.setitem(sys.modules, "h5netcdf", None)
    with pytest.warns(zo.NotCarriedWarning, match="netcdf extra"):
        zo.copy("a.nc", "copy")
    assert_same(zarr.open("copy/floats")[:], EVERYTHING.floats.values)


@pytest.mark.slow
def test_public_files(corpus, zarr_format):
    paths = [
        p for p in corpus.resolve().parent.glob("netcdf-corpus/*/*.nc") if p.stat().st_size < 1e5
    ]
    if not paths:
        pytest.skip("there is no netcdf-corpus beside ZARROPS_CORPUS")
    for path in paths:
        with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
            assert_reads_alike(path, zarr_format)


def test_plain_hdf5_with_a_fill_value_attribute(zarr_format):
    with h5py.File("a.h5", "w") as file:
        file["v"] = [0.0, -1.0]
        file["v"].dims[0].label, file["v"].attrs["_FillValue"] = "x", [-1.0]
    zo.copy("a.h5", "copy", zarr_format=zarr_format)
    assert_same(xr.open_zarr("copy", consolidated=False).v.values, np.array([0, np.nan]))


def test_unwritten_records_without_a_fill_value_are_reported():
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("t", None)
        file.createVariable("long", "i4", ("t",), fill_value=False)[:3] = 1
        file.createVariable("short", "i4", ("t",), fill_value=False)[:1] = 1
    with pytest.warns(zo.NotCarriedWarning, match=r"over:\n  /short: .*never written[^\n]*$"):
        zo.copy("a.nc", "copy")
    assert_same(zarr.open("copy/short")[:], np.array([1, 0, 0], "i4"))
