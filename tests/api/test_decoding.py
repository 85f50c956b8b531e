"""Packed arrays and HDF5 paths as sources."""

import sys
import warnings

import dask
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import dask_zarrops as zo
from tests.support.arrays import assert_same

VALUES = np.where(np.arange(60) % 7, np.arange(60) / 2 + 270, np.nan).reshape(6, 10)
PACKED = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 270.0, "_FillValue": -9999}
BY, LABELS = np.arange(10) % 2, np.arange(60).reshape(6, 10) // 5
STATISTICS = {
    **{
        name: getattr(zo, name)
        for name in ("sum", "mean", "var", "std", "min", "max", "count", "median")
    },
    "along": lambda x, **o: zo.mean(x, 0, skipna=True, **o),
    "weights": lambda x, **o: zo.sum(np.ones((6, 10)), 1, weights=x, **o),
    "quantile": lambda x, **o: zo.quantile(x, 0.3, skipna=True, **o),
    "percentile": lambda x, **o: zo.percentile(x, 30, skipna=True, **o),
    "histogram": lambda x, **o: zo.histogram(x, 5, (0, 300), **o)[0],
    "histogram2d": lambda x, **o: zo.histogram2d(x, x, 5, [(0, 300)] * 2, **o)[0],
    "histogramdd": lambda x, **o: zo.histogramdd([x], 5, [(0, 300)], **o)[0],
    "value_counts": lambda x, **o: zo.value_counts(x, **o)[0],
    "summarize": lambda x, **o: zo.summarize(x, **o).mean,
    "groupby": lambda x, **o: zo.groupby(x, BY, **o).mean(skipna=True),
    "by": lambda x, **o: zo.groupby(LABELS, x, **o).labels,
    "regionprops": lambda x, **o: zo.regionprops(LABELS, x, **o)["intensity_max"],
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, ds = tmp_path_factory.mktemp("packed"), xr.Dataset({"p": (("y", "x"), VALUES)})
    ds.to_netcdf(folder / "nc", encoding={"p": {**PACKED, "chunksizes": (4, 4), "zlib": True}})
    for zarr_format in (2, 3):
        ds.to_zarr(folder / str(zarr_format), zarr_format=zarr_format, encoding={"p": PACKED})
    return [folder / "nc/p", folder / "2/p", zarr.open_array(folder / "3/p")]


@pytest.mark.parametrize("name", STATISTICS)
def test_every_statistic(paths, name):
    def computed(x, **options):
        return dask.compute(STATISTICS[name](x, **options))[0]

    for x in paths:
        for options in ({}, {"decode": True}):
            np.testing.assert_allclose(computed(x, **options), computed(VALUES), rtol=1e-12)
        np.testing.assert_allclose(computed(x, decode=False), computed(paths[2][:]))


@pytest.mark.parametrize(
    "attributes",
    [{"_Unsigned": "true", "_FillValue": -1}, {"missing_value": [3, 4]}, {"add_offset": 2}],
)
def test_as_xarray_decodes_it(tmp_path, attributes):
    values = np.int8([-1, -2, 3, 4, 5])
    zarr.create_group(tmp_path).create_array(
        "v", data=values, attributes=attributes, dimension_names=["x"]
    )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=values).attrs.update(attributes)
        with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
            expected = xr.decode_cf(xr.Dataset({"v": ("x", values, attributes)})).v.values
            for x in tmp_path / "v", tmp_path / "a.h5/v", file["v"]:
                assert_same(zo.max(x, ()).compute(), expected)


def test_what_changes_no_number_needs_no_xarray(tmp_path, monkeypatch):
    xr.Dataset({"f": ("x", [1.0, np.nan])}).to_zarr(tmp_path / "a")
    named = {"_ARRAY_DIMENSIONS": ["x"]}
    zarr.create_array(tmp_path / "b", data=np.arange(3), zarr_format=2, attributes=named)
    monkeypatch.setitem(sys.modules, "xarray", None)
    assert [zo.count(tmp_path / path).compute() for path in ("a/f", "b")] == [1, 3]
    with pytest.raises(TypeError, match="decode must be"):
        zo.count(tmp_path / "b", decode="yes")


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("missing", [0, -9999])
def test_gdals_fill_value_is_missing(tmp_path, zarr_format, missing):
    values = np.int16([4, missing, 8])
    options = {"fill_value": missing, "attributes": {"_CRS": {}}, "zarr_format": zarr_format}
    zarr.create_array(tmp_path, data=values, **options)
    assert zo.mean(tmp_path, skipna=True).compute() == 6
    assert zo.sum(tmp_path, decode=False).compute() == values.sum()


@pytest.mark.parametrize(
    ("path", "attributes", "dimension"),
    [
        ("a", {}, None),
        ("a", {"vcf_zarr_version": "0.4"}, "samples"),
        ("0", {"multiscales": [{"datasets": [{"path": "0"}]}]}, "x"),
        ("s/image", {"multiscales": [{"datasets": [{"path": "s/image"}]}]}, "x"),
    ],
)
def test_fill_values_of_other_conventions_are_data(tmp_path, path, attributes, dimension):
    names = {"_ARRAY_DIMENSIONS": [dimension]} if dimension else {}
    group = zarr.create_group(tmp_path / "g", zarr_format=2, attributes=attributes)
    array = group.create_array(path, data=np.int8([-1, 2, -1]), fill_value=-1, attributes=names)
    zo.copy(array, tmp_path / "lone")
    for x in (array, tmp_path / "g" / path, tmp_path / "lone"):
        assert_same(zo.min(x).compute(), np.int8(-1))


def test_a_missing_label_is_background_and_a_missing_condition_fails(tmp_path):
    marked = zarr.create_array(
        tmp_path, data=np.uint8([1, 255, 2, 0]), attributes={"_FillValue": 255}
    )
    assert zo.regionprops(marked).compute()["label"].tolist() == [1, 2]
    assert zo.regionprops(marked, decode=False).compute()["label"].tolist() == [1, 2, 255]
    assert zo.sum(np.arange(4), where=marked).compute() == 2
    assert zo.sum(np.arange(4), where=marked, decode=False).compute() == 3


@pytest.mark.parametrize(
    "selected",
    [
        lambda x, **options: zo.histogram(x, 1, **options)[0].sum(),
        lambda x, **options: zo.value_counts(x, **options)[1].sum(),
        lambda x, **options: zo.groupby(x, [0] * 4, **options).count().sum(),
        lambda x, **options: zo.summarize(x, **options).count,
        lambda x, **options: zo.quantile(x, 1, **options),
    ],
)
def test_every_statistic_leaves_out_a_missing_condition(selected):
    marked = zarr.create_array({}, data=np.uint8([1, 255, 2, 0]), attributes={"_FillValue": 255})
    x = np.array([1, 3, 2, 4])
    assert selected(x, where=marked).compute() == 2
    assert selected(x, where=marked, decode=False).compute() == 3


@pytest.mark.parametrize(("dimension", "missing"), [("variants", -9), ("x", 0)])
def test_what_xarray_masks_in_its_own_format_2_store_is_missing(tmp_path, dimension, missing):
    dataset = xr.Dataset({"v": (dimension, [1, np.nan, 3])})
    dataset.to_zarr(tmp_path, zarr_format=2, encoding={"v": {"dtype": "i2", "_FillValue": missing}})
    assert zo.mean(tmp_path / "v", skipna=True).compute() == 2


def test_unsigned_as_hdf5_spells_it(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("v", data=np.int8([1, -56])).attrs["_Unsigned"] = np.bytes_("true")
    assert zo.max(tmp_path / "a.h5/v").compute() == 200


def test_a_histogram_finds_its_range_among_the_values_that_are_not_missing(paths):
    expected = np.histogram(VALUES[~np.isnan(VALUES)], 4)
    for result, right in zip(dask.compute(*zo.histogram(paths[1], 4)), expected):
        assert_same(result, right)
