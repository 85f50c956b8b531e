import numpy as np
import pytest
import xarray as xr
import zarr

import dask_zarrops as zo
from tests.support.arrays import assert_same
from tests.write.conventions.test_netcdf import EVERYTHING

ENCODING = {
    "packed": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -9999},
    "marked": {"_FillValue": -1.5},
}


def test_a_change_of_format_and_back(zarr_format):
    ds = EVERYTHING.assign(zeros=("x", [0, 0, 0]), spectrum=("x", [1j, 0, 2]))
    ds.to_zarr("a", zarr_format=zarr_format, encoding=ENCODING)
    zo.copy("a", "b", zarr_format=5 - zarr_format, verify=True)
    zo.copy("b", "c", zarr_format=zarr_format, verify=True)
    for path in "bc":
        xr.testing.assert_identical(xr.open_zarr(path).load(), xr.open_zarr("a").load())


def test_a_lone_array_keeps_its_fill_unless_xarray_would_mask_it():
    for name, names, fill in [("bare", None, 2), ("named", ["x"], None)]:
        zarr.create_array(name, data=np.arange(3), fill_value=2, dimension_names=names)
        zo.copy(name, f"{name}-copy", zarr_format=2)
        assert zarr.open(f"{name}-copy").fill_value == fill
        assert zo.sum(f"{name}-copy").compute() == 3
    EVERYTHING.to_zarr("a", zarr_format=2, encoding=ENCODING)
    zo.copy("a/packed", "c", zarr_format=3)
    assert zo.sum("c", decode=True, skipna=True).compute() == 3.5


@pytest.mark.parametrize(
    ("changes", "chunks", "shards"),
    [
        ({"chunks": {"t": -1, "x": 2}}, [(8, 2), (8, 2, 2), (2,)], [None] * 3),
        (
            {"chunks": {"z": 1}, "where": {"t": np.arange(8) < 5}},
            [(1, 6), (1, 1, 6), (1,)],
            [None] * 3,
        ),
        (
            {"chunks": {"t": -1}, "where": {"t": np.arange(8) < 5}},
            [(5, 6), (5, 2, 6), (2,)],
            [None] * 3,
        ),
        ({"shards": {"t": 4}}, [(1, 6), (1, 2, 6), (2,)], [(4, 6), (4, 2, 6), None]),
        (
            {"chunks": {"t": 3, "x": 4}, "shards": {"t": -1}},
            [(3, 4), (3, 2, 4), (2,)],
            [(9, 8), (9, 2, 8), None],
        ),
    ],
)
def test_chunks_and_shards_by_name(changes, chunks, shards):
    values = np.arange(96.0).reshape(8, 2, 6)
    ds = xr.Dataset(
        {"a": (("t", "x"), values[:, 0]), "b": (("t", "z", "x"), values), "c": ("z", [1, 2])}
    )
    ds.chunk(t=1).to_zarr("a")
    zo.copy("a", "b", **changes)
    assert [zarr.open(f"b/{name}").chunks for name in "abc"] == chunks
    assert [zarr.open(f"b/{name}").shards for name in "abc"] == shards
    xr.testing.assert_identical(xr.open_zarr("b").load(), ds.isel(changes.get("where", {})))


def test_sizes_that_do_not_fit():
    EVERYTHING[["floats", "no_coordinate", "scalar"]].to_zarr("a")
    with pytest.warns(zo.NotCarriedWarning, match="keep their own: no_coordinate;"):
        zo.copy("a", "b", chunks=(2,))
    with pytest.raises(ValueError, match="named 'time'; the names are: x, y"):
        zo.copy("a", "c", chunks={"time": 2})
    with pytest.raises(ValueError, match="must be positive"):
        zo.copy("a", "c", shards={"x": 0})


@pytest.mark.parametrize("decoded", [True, False])
@pytest.mark.parametrize("name", ["packed", "marked", "no_coordinate", "scalar"])
def test_a_dataarray_keeps_its_names_and_attributes(name, decoded, zarr_format):
    EVERYTHING.to_zarr("a", encoding=ENCODING)
    array = xr.open_zarr("a", mask_and_scale=decoded)[name].assign_attrs(gain=np.float32(2))
    zarr.create_group("b", zarr_format=zarr_format)
    zo.to_zarr(array, "b", name, attributes={"by": "me"})
    expected = EVERYTHING[name].variable.copy()
    expected.attrs = {"gain": 2, "by": "me"}
    xr.testing.assert_identical(xr.open_zarr("b", consolidated=False)[name].variable, expected)


def test_to_zarr_by_name_and_what_it_cannot_keep():
    array = EVERYTHING.no_coordinate.assign_attrs(odd={1, 2})
    with pytest.warns(zo.NotCarriedWarning, match="'odd'"):
        zo.to_zarr(array, "a", chunks={"x": 1}, shards={"x": -1})
    assert (zarr.open("a").chunks, zarr.open("a").shards) == ((1, 2), (3, 2))
    with pytest.raises(zo.SourceError, match=r"zo.copy\(ds"):
        zo.to_zarr(EVERYTHING, "b")


@pytest.mark.parametrize(
    ("dtype", "missing"), [("i2", np.nan), ("u1", -9999), ("i4", 0.5), ("?", -9), ("M8[ns]", -1)]
)
def test_a_missing_value_that_no_value_equals_masks_nothing(dtype, missing, zarr_format):
    values = np.array([0, 241, 1]).astype(dtype)
    zarr.create_group("a", zarr_format=zarr_format)
    with pytest.warns(zo.NotCarriedWarning, match="its missing value"):
        zo.to_zarr(xr.DataArray(values, dims="x", attrs={"_FillValue": missing}), "a", "v")
    assert_same(xr.open_zarr("a", consolidated=False).v.values, values)


def test_a_dataarray_is_written_as_another_dtype(zarr_format):
    zarr.create_group("a", zarr_format=zarr_format)
    plain = xr.DataArray([0.0, -1, 2], dims="x")
    zo.to_zarr(plain, "a", "plain", dtype="i2")
    zo.to_zarr(plain.assign_attrs(_FillValue=-1.0), "a", "marked", dtype="i2")
    written = xr.open_zarr("a", consolidated=False)
    assert_same(written.plain.values, np.array([0, -1, 2], "i2"))
    assert_same(written.marked.values, np.array([0, np.nan, 2], "f4"))


@pytest.mark.parametrize("scale", [np.float32(0.1), np.int16(2)])
def test_a_narrow_scale_is_reported(scale):
    with pytest.warns(zo.NotCarriedWarning, match=f"the {scale.dtype} type of its scale"):
        zo.to_zarr(xr.DataArray([1, 2], dims="x", attrs={"scale_factor": scale}), "a")


def test_no_chunk_is_absent_once_the_fill_value_is_gone():
    """Format 2 leaves such a chunk undefined, and zarr 2 reads it as uninitialised memory."""
    group = zarr.create_group("a")
    group.create_array("v", shape=(7,), chunks=(2,), dtype="u2", dimension_names=["x"])[:2] = 5
    zo.copy("a", "b", zarr_format=2, verify=True)
    copied = zarr.open("b/v")
    assert (copied.fill_value, copied.nchunks_initialized) == (None, 4)
