"""One rule for missing values, packing and dimension names, in ``to_zarr`` and ``copy``."""

import tempfile

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import strategies as st

import dask_zarrops as zo
from tests.support.arrays import assert_same, chunk_shapes, regions
from tests.support.fuzzing import fuzzed

REAL = np.array([[280, 0, np.nan], [-7.5, 300, 281.5]])
PACKINGS = [
    {"dtype": "i2", "scale_factor": 0.5, "add_offset": 270.0, "_FillValue": -9999},
    {"dtype": "i4", "scale_factor": 0.25, "_FillValue": 7},
    {
        "dtype": "i2",
        "scale_factor": 0.5,
        "add_offset": -99.0,
        "_Unsigned": "true",
        "_FillValue": -1,
    },
    {"dtype": "f4", "_FillValue": -9999.0},
    {},
]
either_write = pytest.mark.parametrize("write", [zo.to_zarr, zo.copy])


def dataset(path, values=REAL, packing=PACKINGS[0], **options):
    xr.Dataset({"v": (("y", "x"), values)}).to_zarr(path, encoding={"v": packing}, **options)
    return f"{path}/v"


def real_values(path, name="v"):
    return xr.open_zarr(path)[name].values


def like_gdal(path, zarr_format, missing, values):
    attributes = {"_CRS": {"wkt": "LOCAL_CS[]"}}
    names = {"dimension_names": ["x"]} if zarr_format == 3 else {}
    attributes |= {} if names else {"_ARRAY_DIMENSIONS": ["x"]}
    group = zarr.create_group(path, zarr_format=zarr_format)
    group.create_array("v", data=values, fill_value=missing, attributes=attributes, **names)
    zarr.consolidate_metadata(path)


@fuzzed(*[st.sampled_from(PACKINGS), st.sampled_from([2, 3])] * 2, st.data())
def test_random_sources_into_packed_targets(packing, zarr_format, other, other_format, data):
    expected = REAL[::-1] + 1
    region = data.draw(regions(REAL.shape, steps=(1,)))
    expected[region] = REAL[region]
    with tempfile.TemporaryDirectory() as folder:
        chunked = {**packing, "chunks": data.draw(chunk_shapes(2))}
        target = dataset(f"{folder}/t", REAL[::-1] + 1, chunked, zarr_format=zarr_format)
        path = dataset(f"{folder}/s", REAL[region], other, zarr_format=other_format)
        source, decode = data.draw(
            st.sampled_from(
                [
                    (path, None),
                    (xr.open_zarr(f"{folder}/s").v, None),
                    (xr.open_zarr(f"{folder}/s", mask_and_scale=False).v.T, None),
                    (da.from_array(REAL[region], 1), True),
                    (np.ma.masked_invalid(REAL[region]), True),
                ]
            )
        )
        zo.to_zarr(source, target, region=region, decode=decode)
        np.testing.assert_array_equal(real_values(f"{folder}/t"), expected)


@either_write
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("target_format", [2, 3])
def test_a_lone_array_keeps_its_meaning_in_a_group(write, packing, zarr_format, target_format):
    dataset("g", zarr_format=target_format)
    write(dataset("s", packing=packing, zarr_format=zarr_format), "g/w")
    np.testing.assert_array_equal(real_values("g", "w"), REAL)
    assert zo.mean("g/w", skipna=True).compute() == pytest.approx(np.nanmean(REAL))


def test_decode_says_which_values_a_new_array_stores():
    zo.to_zarr(dataset("s"), "real", decode=True)
    zo.to_zarr(xr.open_zarr("s", mask_and_scale=False).v, "opened", decode=True)
    np.testing.assert_array_equal(zarr.open_array("opened")[:], REAL)
    zo.to_zarr("s/v", "stored")
    np.testing.assert_array_equal(zarr.open_array("real")[:], REAL)
    assert_same(zarr.open_array("stored")[:], zarr.open_array("s/v")[:])


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_path_is_repacked_for_an_existing_target(packing):
    zo.to_zarr(dataset("s", packing=packing), dataset("t", REAL + 1), mode="r+")
    np.testing.assert_array_equal(real_values("t"), REAL)


def test_a_bare_array_is_stored_values_only_in_the_stored_dtype():
    target = dataset("t")
    with pytest.raises(zo.TargetError, match="decode=True.*decode=False"):
        zo.to_zarr(np.ones((2, 3)), target, mode="r+")
    np.testing.assert_array_equal(real_values("t"), REAL)
    for values, options in [
        (np.full((2, 3), 2, "i2"), {}),
        (np.full((2, 3), 4.0), {"decode": False}),
    ]:
        zo.to_zarr(values, target, mode="r+", **options)
        assert (real_values("t") == 270 + values / 2).all()


@pytest.mark.parametrize(
    ("value", "packing", "message"),
    [
        (1e9, PACKINGS[0], "do not all fit the target"),
        (1.75, PACKINGS[1], "stored as the target's missing value"),
    ],
)
def test_a_value_that_a_packing_cannot_hold_is_refused(value, packing, message):
    target = dataset("t", packing=packing)
    with pytest.raises(ValueError, match=message):
        zo.to_zarr(xr.DataArray(np.full((2, 3), value), dims=("y", "x")), target, mode="r+")
    np.testing.assert_array_equal(real_values("t"), REAL)


def test_dimensions_go_by_name_and_times_are_not_stored_as_ticks():
    square = np.arange(4.0).reshape(2, 2)
    zo.to_zarr(xr.DataArray(square, dims=("x", "y")), dataset("t", square, {}), mode="r+")
    assert_same(real_values("t"), square.T)
    with pytest.raises(zo.TargetError, match="has the dimensions"):
        zo.to_zarr(xr.DataArray(square, dims=("x", "z")), "t/v", mode="r+")
    days = np.array([["2020-01-01", "2020-01-03"]], "M8[ns]")
    with pytest.raises(zo.TargetError, match="days since"):
        zo.to_zarr(days, dataset("times", days, {}), mode="r+")


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        ("f4", {}, np.nan),
        ("f4", {"fill_value": 0}, 0),
        ("i2", {"fill_value": -1}, -1),
        ("M8[s]", {}, "NaT"),
    ],
)
@pytest.mark.parametrize("write", [zo.to_zarr, lambda x, *args, **more: x.to_zarr(*args, **more)])
def test_masked_elements(write, dtype, options, expected, plugin):
    masked = np.ma.masked_array(np.array([5, 6, 0]).astype(dtype), [0, 1, 0])
    write(da.from_array(masked, 2, asarray=False), "a", **options)
    assert_same(zarr.open_array("a")[:], masked.filled(np.array(expected).astype(dtype)))


def test_masked_integers_need_something_to_mark_them():
    masked = np.ma.masked_equal(np.int16([[1, 2, 0]] * 2), 2)
    for target in ("new", zarr.create_array("old", shape=(2, 3), dtype="i2")):
        with pytest.raises(ValueError, match="pass the fill_value"):
            zo.to_zarr(masked, target)
        zo.to_zarr(masked, target, fill_value=9)
    assert zarr.open_array("new")[0].tolist() == zarr.open_array("old")[0].tolist() == [1, 9, 0]
    zo.to_zarr(masked, dataset("t"), mode="r+")
    np.testing.assert_array_equal(real_values("t")[0], [270.5, np.nan, 270])


@pytest.mark.parametrize("target_format", [2, 3])
@pytest.mark.parametrize("missing", [0, -9999])
def test_gdals_missing_value_stays_the_fill_value(zarr_format, target_format, missing):
    like_gdal("g", zarr_format, missing, np.int16([4, missing, 8]))
    zo.copy("g", "group", zarr_format=target_format)
    zo.copy("g/v", "lone", zarr_format=target_format)
    zo.to_zarr(xr.open_zarr("g").v, "opened", zarr_format=target_format)
    zo.to_zarr("g/v", "path", zarr_format=target_format)
    assert {zarr.open(path).fill_value for path in ("group/v", "lone", "path")} == {missing}
    for path in ("group/v", "lone", "opened", "path"):
        assert zo.mean(path, skipna=True).compute() == 6, path
    zo.to_zarr(np.array([np.nan, 1, 2]), "g/v", mode="r+")
    assert zarr.open("g/v")[:].tolist() == [missing, 1, 2]


def test_a_gdal_array_without_a_missing_value_does_not_gain_zero():
    like_gdal("floats", 2, None, np.float32([0, 2]))
    zo.copy("floats", "a", zarr_format=3)
    assert zo.mean("a/v", skipna=True).compute() == 1
    like_gdal("integers", 2, None, np.int16([0, 2]))
    with pytest.raises(zo.TargetError, match="fill_value that does not occur"):
        zo.copy("integers", "b", zarr_format=3)


@pytest.mark.filterwarnings("ignore:variable 'v' has multiple fill values")
def test_a_fill_value_of_the_callers_does_not_unmask_the_missing_one(zarr_format):
    dataset("s", zarr_format=zarr_format)
    zo.copy("s", "t", zarr_format=2, fill_value=1234)
    assert zarr.open("t/v").fill_value == 1234
    np.testing.assert_array_equal(real_values("t"), REAL)


@either_write
@pytest.mark.parametrize("consolidated", [True, False])
@pytest.mark.parametrize("values", [np.arange(5), np.array(0)])
def test_an_array_without_names_keeps_its_dataset_readable(
    write, zarr_format, consolidated, values
):
    dataset("g", zarr_format=zarr_format, consolidated=consolidated)
    write(zarr.create_array({}, data=values), "g/extra")
    opened = xr.open_zarr("g", consolidated=consolidated)
    assert_same(opened.extra.values, values)
    np.testing.assert_array_equal(opened.v, REAL)


def test_an_overwrite_without_names_keeps_the_old_ones():
    zo.to_zarr(REAL + 1, dataset("g"), overwrite=True)
    assert xr.open_zarr("g").v.dims == ("y", "x")


@either_write
def test_a_dimension_of_another_length_is_refused_but_not_in_a_pyramid(write):
    longer = zarr.create_array({}, data=np.ones((2, 4), "u2"), dimension_names=["y", "x"])
    dataset("g")
    with pytest.raises(zo.TargetError, match="'x' has length 3"):
        write(longer, "g/w")
    assert list(xr.open_zarr("g")) == ["v"]
    zarr.create_group("p").create_array("0", shape=(4, 8), dtype="u2", dimension_names=["y", "x"])
    write(longer, "p/1")
    assert zarr.open("p/1").shape == (2, 4)


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("n", xr.DataArray([0, 1], dims="x")),
        ("x", xr.DataArray(0)),
        ("n", xr.DataArray([0], dims="s")),
    ],
)
def test_what_would_clash_in_an_unconsolidated_group_of_integers_is_refused(
    name, added, zarr_format
):
    xr.Dataset({"a": ("x", [1, 2, 3]), "s": 1}).to_zarr(
        "g", consolidated=False, zarr_format=zarr_format
    )
    with pytest.raises(zo.TargetError, match="xarray could no longer open"):
        zo.to_zarr(added, f"g/{name}")


def test_a_pyramid_of_floats_is_written_level_by_level(zarr_format):
    group = zarr.create_group("p", zarr_format=zarr_format)
    for level in range(2):
        zo.to_zarr(np.ones(8 >> level), f"p/{level}", dimension_names=["x"])
    assert group["1"].shape == (4,)


def test_times_given_by_path_keep_their_units():
    days = np.array([["2020-01-01", "NaT"]], "M8[ns]")
    zo.to_zarr(dataset("g", days, {}), "g/w")
    assert_same(real_values("g", "w"), days)
    with pytest.raises(zo.TargetError, match="days since 2020"):
        zo.to_zarr(dataset("later", days + np.timedelta64(9, "D"), {}), "g/v", mode="r+")


def test_the_callers_fill_value_for_masked_elements(zarr_format):
    masked = np.ma.masked_equal(np.int16([[1, 2, 0]] * 2), 2)
    dataset("g", zarr_format=zarr_format)
    zo.to_zarr(masked, "g/m", dimension_names=["y", "x"], fill_value=-9)
    np.testing.assert_array_equal(real_values("g", "m")[0], [1, np.nan, 0])
    zo.to_zarr(masked, "g/v", mode="r+", decode=True, fill_value=-99)
    assert zarr.open("g/v")[0, 1] == -99
    with pytest.raises(ValueError, match="do not all fit"):
        zo.to_zarr(masked, "g/m", mode="r+", fill_value=np.nan)


@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_a_netcdf4_variable_keeps_its_mask():
    xr.Dataset({"v": ("x", [1, np.nan])}).to_netcdf("a.nc", encoding={"v": {"_FillValue": 0}})
    with pytest.importorskip("netCDF4").Dataset("a.nc") as file:
        zo.to_zarr(file["v"], "a")
    np.testing.assert_array_equal(zarr.open("a")[:], [1, np.nan])


def test_hdf5_with_dimension_scales_opens_in_xarray(zarr_format):
    with h5py.File("a.h5", "w") as file:
        file["x"], file["version"] = np.arange(3.0), 3
        file["x"].make_scale("x")
        file.create_dataset("rain", data=np.arange(6).reshape(2, 3), fillvalue=4)
        file["square"], file["other"], file["long"] = (
            np.eye(3),
            np.zeros((4, 3), "u1"),
            np.arange(5),
        )
        for name in ("rain", "square", "other", "long"):
            file[name].dims[file[name].ndim - 1].attach_scale(file["x"])
        file["bare"], file["inner/bare"] = np.zeros((2, 2), "i2"), np.arange(7)
        zo.copy(file, "a", zarr_format=zarr_format, verify=True)
        opened = xr.open_zarr("a", consolidated=False)
        for name in file.keys() - {"inner"}:
            assert_same(opened[name].values, file[name][...])
    assert opened.rain.dims == ("phony_dim_2", "x")
    assert xr.open_zarr("a", group="inner", consolidated=False).bare.size == 7


def test_absent_dates_without_a_fill_value_stay_nat():
    dates = np.array(["2020-01-01", "NaT"], "M8[s]")
    zarr.create_array(
        "a", shape=(2,), dtype=dates.dtype, chunks=(1,), zarr_format=2, fill_value=None
    )[:1] = dates[:1]
    zo.copy("a", "b", zarr_format=3, verify=True)
    assert_same(zarr.open_array("b")[:], dates)
