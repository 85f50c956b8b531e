"""``x.zarrops``, against xarray and NumPy in memory."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.callbacks import Callback

import dask_zarrops as zo
import dask_zarrops.xarray

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of slices of NaN.


@pytest.fixture(scope="module")
def loaded():
    random = np.random.default_rng(0)
    values = 280 + 5 * random.standard_normal((100, 4, 6))
    values[random.random(values.shape) < 0.1] = values[:, 0, 0] = np.nan
    variables = {
        "t": (("time", "lat", "lon"), values, {"units": "K"}),
        "visits": (("lon", "time"), random.integers(0, 9, (6, 100), "i2")),
        "height": (("lat", "lon"), random.random((4, 6)), {"units": "m"}),
    }
    coordinates = {
        "time": pd.date_range("2001", periods=100),
        "lat": ("lat", np.arange(4.0), {"units": "degrees_north"}),
        "zone": (("lat", "lon"), random.integers(0, 3, (4, 6))),
        "level": 850,
    }
    return xr.Dataset(variables, coordinates, {"title": "weather"})


@pytest.fixture(scope="module")
def stored(loaded, tmp_path_factory):
    path = tmp_path_factory.mktemp("accessor") / "a.zarr"
    loaded.chunk(time=30, lon=4).to_zarr(path, consolidated=False)
    return xr.open_zarr(path, consolidated=False)


@pytest.fixture(autouse=True)
def as_the_accessor_does():
    with xr.set_options(keep_attrs=True, use_flox=False, use_numbagg=False):
        yield


def assert_alike(result, expected):
    result = result.compute()
    xr.testing.assert_allclose(result, expected.transpose(*result.dims), rtol=1e-12)
    assert (result.attrs, getattr(result, "name", 0)) == (
        expected.attrs,
        getattr(expected, "name", 0),
    )


@pytest.mark.parametrize("dim", [None, ..., "time", ("lon", "lat")])
@pytest.mark.parametrize("q", [0.3, [0.1, 1]])
def test_quantiles_across_chunks(stored, loaded, q, dim):
    result, expected = stored.t.zarrops.quantile(q, dim), loaded.t.quantile(q, dim)
    assert result.dims == expected.dims
    assert result.level == 850  # xarray's own drops it, though its other reductions do not.
    assert_alike(
        result.drop_vars(["level", "zone"], errors="ignore"),
        expected.drop_vars(["level", "zone"], errors="ignore"),
    )
    assert_alike(stored.t.zarrops.median(dim), loaded.t.median(dim))


def test_nan_can_be_kept_and_any_method_chosen(stored, loaded):
    assert_alike(stored.t.zarrops.median("lon", skipna=False), loaded.t.median("lon", skipna=False))
    result = stored.t.zarrops.quantile(0.4, "time", method="lower")
    np.testing.assert_array_equal(result, np.nanquantile(loaded.t, 0.4, 0, method="lower"))


def test_a_dataset_keeps_what_lacks_the_dimension_and_drops_text(stored, loaded):
    with_text = stored.assign(name=("time", np.full(100, "a")))
    assert_alike(with_text.zarrops.median("time"), loaded.median("time"))
    in_stored_order = [name for name in stored if name != "height"]  # A store lists in any order.
    assert list(with_text.zarrops.histogram(3, dim="time")) == in_stored_order


@pytest.mark.parametrize("limits", [None, (270, 290)])
def test_histograms(stored, loaded, limits):
    result = stored.t.zarrops.histogram(5, limits, "time").compute()
    _, edges = np.histogram(loaded.t.values[loaded.t.notnull()], 5, limits)
    assert (result.dims, result.name) == (("lat", "lon", "t_bin"), "t")
    np.testing.assert_array_equal(
        result,
        np.apply_along_axis(lambda v: np.histogram(v, edges)[0], 0, loaded.t.values).transpose(
            1, 2, 0
        ),
    )
    np.testing.assert_array_equal([result.t_bin_left, result.t_bin_right], [edges[:-1], edges[1:]])
    np.testing.assert_allclose(result.t_bin, (edges[:-1] + edges[1:]) / 2)
    assert (result.t_bin.units, result.lat.units, result.attrs) == (
        "K",
        "degrees_north",
        {"long_name": "count"},
    )


def test_weights_line_up_by_name(stored, loaded):
    result = stored.t.zarrops.histogram(4, (260, 300), weights=stored.lat)
    weights = loaded.lat.broadcast_like(loaded.t)
    np.testing.assert_allclose(
        result, np.histogram(loaded.t, 4, (260, 300), weights=weights.values)[0]
    )


def test_summaries(stored, loaded):
    result = stored.t.zarrops.summarize("time", q=[0.25, 0.5]).compute()
    for name in ("min", "max", "mean", "std"):
        assert_alike(result[name], getattr(loaded.t, name)("time").rename(name))
    np.testing.assert_array_equal(
        [result["count"], result.missing], [loaded.t.count("time"), loaded.t.isnull().sum("time")]
    )
    np.testing.assert_allclose(result.quantiles, loaded.t.quantile([0.25, 0.5], "time"))
    everything = stored.zarrops.summarize().compute()
    assert (everything.visits_max, everything.visits_max.dtype) == (loaded.visits.max(), "i2")
    assert (everything.height_count, everything.attrs) == (24, loaded.attrs)


@pytest.mark.parametrize(
    ("group", "dim"),
    [("time.month", None), ("time.season", "lon"), ("time.month", ...), ("zone", None)],
)
def test_groups(stored, loaded, group, dim):
    ours, theirs = stored.t.zarrops.groupby(group), loaded.t.groupby(group)
    reduced = dim if dim in (None, ...) else ["time", dim]
    result, expected = ours.median(dim), theirs.median(reduced)
    assert result.dims == expected.dims
    assert_alike(result, expected)
    result = ours.quantile([0.1, 0.9], dim)
    np.testing.assert_allclose(result, theirs.quantile([0.1, 0.9], reduced).transpose(*result.dims))
    np.testing.assert_array_equal(ours.histogram(7, dim=dim).sum("t_bin"), theirs.count(reduced))


def test_groups_of_a_dataset_and_labels_that_do_not_occur(stored, loaded):
    result = stored.zarrops.groupby("time.month", labels=[2, 12]).median().compute()
    expected = loaded[["t", "visits"]].groupby("time.month").median().reindex(month=[2, 12])
    for name in ("t", "visits"):
        assert_alike(result[name], expected[name])
    xr.testing.assert_identical(result.height, loaded.height)


def test_nothing_is_read_until_it_is_computed_and_then_only_once(stored):
    with Callback(start=lambda *_: pytest.fail("it computed")):
        lazy = [
            stored.t.zarrops.histogram(dim="time"),
            stored.t.zarrops.summarize("lon"),
            stored.t.zarrops.groupby("time.month").quantile(0.9),
        ]
    assert all(map(dask.is_dask_collection, lazy))
    with zo.profile() as measured:
        stored.visits.zarrops.summarize("time").compute()
    assert measured.chunks["decoded"] == stored.visits.data.npartitions


def test_bad_arguments(stored):
    with pytest.raises(ValueError, match="no dimension 'tme'; the dimensions are"):
        stored.t.zarrops.median("tme")
    with pytest.raises(ValueError, match=r"not of shape \(1, 1\)"):
        stored.t.zarrops.quantile([[0.5]])
    with pytest.raises(ValueError, match="labels' dimensions"):
        stored.height.zarrops.groupby(stored.time.dt.month)
