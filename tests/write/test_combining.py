"""Copying many files, a Dataset, netCDF-3 and TIFF."""

import os

import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import psutil
import pytest
import tifffile
import xarray as xr
import zarr
from click.testing import CliRunner

import dask_zarrops as zo
from dask_zarrops.cli import main
from dask_zarrops.storage.encoder import ObjectWriter
from tests.support.arrays import assert_same, noise

TIME = pd.date_range("2001-12-20", periods=30)
WHOLE = xr.Dataset(
    {
        "t": (("time", "y", "x"), noise((30, 20, 30), "i2") / 4 + 280, {"units": "K"}),
        "bounds": (("time", "two"), np.stack([TIME, TIME + pd.Timedelta("12h")], 1)),
    },
    {"time": TIME, "y": np.arange(20.0), "name": ("y", [f"é{n}" for n in range(20)])},
    {"title": "days"},
)
WHOLE.t[3, 4] = np.nan
PACKED = {
    "dtype": "i2",
    "scale_factor": 0.25,
    "add_offset": 280.0,
    "_FillValue": -999,
    "zlib": True,
}
PACKED["chunksizes"] = (1, 20, 30)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(*parts, packings=(PACKED,) * 3):
    parts = parts or [WHOLE.isel(time=slice(at, at + 12)) for at in (0, 12, 24)]
    for number, (part, packing) in enumerate(zip(parts, packings)):
        part.to_netcdf(f"{number}.nc", encoding={"t": packing})
    return [f"{number}.nc" for number in reversed(range(len(parts)))]


def loaded(path="all.zarr"):
    return xr.open_zarr(path, chunks=None).load()


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_files_packed_alike_stay_packed(zarr_format):
    with zo.profile() as measured:
        zo.copy(files(), "all.zarr", zarr_format=zarr_format, verify=True)
    xr.testing.assert_identical(loaded(), WHOLE)
    stored = zarr.open_array("all.zarr/t")
    assert (stored.dtype, stored.chunks) == (np.int16, (1, 20, 30))
    assert measured.chunks["decoded"] == 30


def test_files_packed_differently_keep_their_values():
    far = WHOLE.isel(time=slice(12, None)).pipe(
        lambda ds: ds.assign(t=ds.t.copy(data=ds.t + 20_000))
    )
    first = WHOLE.isel(time=slice(12))
    zo.copy(files(first, far, packings=[PACKED, PACKED | {"add_offset": 20_280.0}]), "all.zarr")
    assert_same(loaded().t.values, np.concatenate([first.t, far.t]))


def test_a_pattern_the_command_and_changes_on_the_way():
    files()
    zo.copy(
        "*.nc",
        "all.zarr",
        chunks={"time": 7},
        where={"y": [3, 17, 4], "x": np.arange(30) > 9},
        verify=True,
    )
    xr.testing.assert_identical(loaded(), WHOLE.isel(y=[3, 17, 4], x=slice(10, None)))
    assert [zarr.open_array(f"all.zarr/{name}").chunks[0] for name in ("t", "time")] == [7, 30]
    np.save("days.npy", [29, 0])
    result = CliRunner().invoke(main, "copy 2.nc 0.nc 1.nc b.zarr --where time=days.npy")
    assert result.exit_code == 0, result.output
    xr.testing.assert_identical(loaded("b.zarr"), WHOLE.isel(time=[29, 0]))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (WHOLE.isel(time=slice(8, 20)), "overlap or disagree"),
        (WHOLE.isel(time=slice(11, 20)), "has 2001-12-31 00:00:00 twice"),
        (WHOLE.isel(time=slice(12)), "overlap or disagree"),
        (WHOLE.isel(time=slice(14)), "overlap or disagree"),
        (WHOLE.isel(time=slice(12, 20)).drop_vars("bounds"), "only one of them has bounds"),
        (WHOLE.isel(time=slice(12, 20)).drop_vars("bounds").convert_calendar("noleap"), "noleap"),
        (WHOLE.isel(time=slice(12, 20)).assign_coords(y=WHOLE.y + 0.5), "overlap or disagree"),
        (
            WHOLE.isel(time=slice(12, 20)).pipe(lambda d: d.assign(t=d.t.assign_attrs(units="C"))),
            "'C'",
        ),
    ],
)
def test_files_that_do_not_fit_are_named(second, message):
    with pytest.raises(zo.SourceError, match=message) as raised:
        zo.copy(files(WHOLE.isel(time=slice(12)), second), "all.zarr")
    assert "0.nc" in str(raised.value)
    assert "1.nc" in str(raised.value)
    assert not os.path.exists("all.zarr")


def test_no_file_is_dropped_for_beginning_where_another_does():
    parts = (WHOLE.isel(time=slice(*ends)) for ends in [(0, 12), (0, 12), (12, 30)])
    with pytest.raises(zo.SourceError, match="1.nc and .*0.nc overlap"):
        zo.copy(files(*parts), "all.zarr")


def test_the_files_are_closed_even_after_an_error():
    zo.copy(files(), "all.zarr")
    with pytest.raises(zo.TargetExistsError) as raised:
        zo.copy(files(), "all.zarr")
    assert raised.traceback
    assert not [file for file in psutil.Process().open_files() if os.getcwd() in file.path]


def test_limits_of_packed_values_are_not_put_on_real_ones():
    limited = WHOLE.assign(t=WHOLE.t.assign_attrs(valid_range=[-500, 500]))
    limited.to_netcdf("t.nc", encoding={"t": PACKED})
    with xr.open_dataset("t.nc") as dataset:
        with pytest.warns(zo.NotCarriedWarning, match="t: its valid_range"):
            zo.copy(dataset, "all.zarr")
        assert "valid_range" in dataset.t.attrs
    assert loaded().t.attrs == {"units": "K"}


def test_a_variable_that_zarr_cannot_hold_is_named():
    with pytest.raises(zo.SourceError, match="y_bins has interval"):
        zo.copy(WHOLE.t.groupby_bins("y", 2).mean().to_dataset(), "all.zarr")


@pytest.mark.parametrize(
    ("kind", "lost"), [("CLASSIC", 8), ("64BIT_OFFSET", 8), ("64BIT_DATA", 9000)]
)
def test_a_netcdf_3_file_that_is_cut_short_is_refused(kind, lost):
    with netCDF4.Dataset("cut.nc", "w", format=f"NETCDF3_{kind}") as file:
        file.createDimension("x", 5000)
        file.createVariable("v", "f4", "x")[:] = 1
    os.truncate("cut.nc", os.path.getsize("cut.nc") - lost)
    with pytest.raises(zo.SourceError, match="cut.nc"):
        zo.copy("cut.nc", "all.zarr")


def test_missing_damaged_and_repeated_files_are_named():
    paths = files()
    with pytest.raises(zo.SourceNotFoundError, match="gone.nc"):
        zo.copy([*paths, "gone.nc"], "all.zarr")
    with pytest.raises(zo.SourceError, match="0.nc is listed twice"):
        zo.copy([*paths, "0.nc"], "all.zarr")
    os.truncate("1.nc", 3000)
    with pytest.raises(zo.SourceError, match="1.nc"):
        zo.copy(paths, "all.zarr")


@pytest.mark.parametrize("source", [files, lambda: WHOLE, lambda: WHOLE.chunk(time=3)])
def test_resuming(monkeypatch, source):
    def failing(self, *arguments):
        calls.append(1)
        if len(calls) == 2:
            raise RuntimeError("boom")
        return write(self, *arguments)

    calls, write, source = [], ObjectWriter.write, source()
    monkeypatch.setattr(ObjectWriter, "write", failing)
    with pytest.raises(RuntimeError, match="boom"):
        zo.copy(source, "all.zarr", chunks={"time": 3})
    with pytest.raises(FileNotFoundError):
        zarr.open_group("all.zarr", mode="r")
    with pytest.raises(zo.TargetError, match="differs"):
        zo.copy(WHOLE.assign(t=WHOLE.t + 1), "all.zarr", chunks={"time": 3}, resume=True)
    zo.copy(source, "all.zarr", chunks={"time": 3}, resume=True)
    xr.testing.assert_identical(loaded(), WHOLE)


def test_a_dataset_is_saved_with_the_values_that_it_has_now():
    with xr.open_mfdataset(files()) as ds:
        ds.t.data = ds.t.data * 1000  # Its encoding could not hold these.
        ds["anomaly"], ds["warm"], ds["mean"] = ds.t - ds.t.mean("time"), ds.t > 28e4, ds.t.mean()
        zo.copy(ds, "all.zarr", verify=False)
        xr.testing.assert_allclose(loaded(), ds.compute())
    assert zarr.open_array("all.zarr/warm").dtype == bool


def test_a_dataset_over_its_own_store():
    zo.copy(WHOLE, "all.zarr", chunks={"time": 5})
    zo.copy(xr.open_zarr("all.zarr").isel(time=slice(None, None, -1)), "all.zarr", overwrite=True)
    xr.testing.assert_identical(loaded(), WHOLE.isel(time=slice(None, None, -1)))


def test_verify_compares_a_datasets_blocks(monkeypatch):
    write = ObjectWriter.write
    monkeypatch.setattr(
        ObjectWriter, "write", lambda self, box, block: write(self, box, block[::-1])
    )
    with pytest.raises(zo.WriteError, match="verification failed"):
        zo.copy(
            WHOLE[["t"]].drop_vars(["time", "y", "name"]).chunk(time=3), "all.zarr", verify=True
        )


def test_objects_that_are_not_text_are_refused():
    with pytest.raises((zo.SourceError, ValueError), match="odd"):
        zo.copy(xr.Dataset({"odd": ("x", np.array([{}, "a"], object))}), "all.zarr")


@pytest.mark.parametrize("kind", ["NETCDF3_CLASSIC", "NETCDF3_64BIT"])
def test_netcdf_3(kind):
    packing = {name: PACKED[name] for name in ("dtype", "scale_factor", "add_offset", "_FillValue")}
    WHOLE.to_netcdf("a.nc", format=kind, encoding={"t": packing})
    zo.copy("a.nc", "all.zarr", verify=True)
    xr.testing.assert_identical(loaded(), xr.load_dataset("a.nc"))
    assert_same(zo.max("a.nc/t", "time", skipna=True).compute(), WHOLE.t.max("time").values)
    with pytest.raises(zo.SourceError, match="is a group.*: t"):
        zo.max("a.nc")


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zlib", "tile": (16, 16)}, {"byteorder": ">", "bigtiff": True}]
)
def test_tiff(options):
    values = noise((6, 40, 50), "u2")
    tifffile.imwrite("it's.tif", values, metadata={"axes": "ZYX"}, **options)
    zo.copy("it's.tif", "a.zarr", verify=True, where={"z": [5, 0]})
    assert_same(zarr.open_array("a.zarr")[:], values[[5, 0]])
    assert_same(zo.median("it's.tif", axis="z").compute(), np.median(values, 0))


def test_what_a_tiff_loses_is_reported_and_a_damaged_one_is_named():
    with tifffile.TiffWriter("a.ome.tif") as file:
        file.write(np.ones((80, 90), "u1"))
        file.write(np.ones((4, 5), "u1"))
    with pytest.warns(zo.NotCarriedWarning, match=r"(?s)2 images.*ome metadata"):
        zo.copy("a.ome.tif", "a.zarr")
    tifffile.imwrite("b.tif", noise((400, 500), "u2"), compression="zlib")
    os.truncate("b.tif", 5000)
    with pytest.raises(zo.ZarropsError, match="b.tif"):
        zo.sum("b.tif").compute()


def test_tiny_chunks_are_joined_unless_the_caller_chose_them():
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("time", None)
        file.createDimension("two", 2)
        file.createVariable("bounds", "f8", ("time", "two"))[:] = values = noise((300, 2), "f8")
    for chunks, expected in (None, (300, 2)), ({"time": 1}, (1, 2)):
        zo.copy("a.nc", "a.zarr", chunks=chunks, overwrite=True, verify=True)
        assert zarr.open_array("a.zarr/bounds").chunks == expected
        assert_same(zarr.open_array("a.zarr/bounds")[:], values)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_table_with_text_columns(zarr_format):
    rows = [("abc", 1.0), ("µm long", 2.0), ("", 3.0)]
    with h5py.File("a.h5", "w") as file:
        file["markers"] = np.array(rows, [("name", h5py.string_dtype()), ("score", "f4")])
    zo.copy("a.h5", "a.zarr", zarr_format=zarr_format, verify=True)
    assert zarr.open_array("a.zarr/markers")[:].tolist() == rows


@pytest.mark.parametrize("indices", [[3, 17, 4], [1, 5, 29], [-1, 2, 2], [], da.arange(3)[::-1]])
def test_where_takes_indices(indices):
    values = noise((30, 8), "i4")
    source = zarr.create_array("a", data=values, chunks=(7, 3), dimension_names=["row", "column"])
    zo.copy(source, "b", where={"row": indices, "column": [7, 0]}, verify=True)
    assert_same(zarr.open_array("b")[:], values[np.asarray(indices, int)][:, [7, 0]])


@pytest.mark.parametrize(
    ("indices", "message"),
    [([4], "outside 'row'"), ([0, 1, 1, 0], "must be boolean"), ([0.5], "indices")],
)
def test_bad_indices(indices, message):
    source = zarr.create_array({}, data=np.arange(4), dimension_names=["row"])
    with pytest.raises((IndexError, ValueError), match=message):
        zo.copy(source, "b", where={"row": indices})
