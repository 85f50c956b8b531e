import json
import pickle
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import strategies as st
from matplotlib.figure import Figure
from skimage.filters import threshold_otsu
from uhi.typing.plottable import PlottableHistogram

import dask_zarrops as zo
from tests.support.arrays import assert_same, noise, saved, stored_arrays
from tests.support.fuzzing import fuzzed
from tests.support.stores import watched


@fuzzed(
    stored_arrays(layouts=["zstd", "sharded"]),
    st.sampled_from([None, (0, 10)]),
    st.sampled_from([None, 7]),
)
def test_summary_against_numpy(stored, limits, ignore):
    values, array = stored
    summary = zo.summarize(array, q=(0.9, 0.1), bins=8, range=limits, ignore=ignore).compute()
    valid = values[(values == values) & (values != ignore)]
    valid = valid.view("u1") if valid.dtype == bool else valid
    assert (summary.count, summary.missing) == (valid.size, values.size - valid.size)
    counts, edges = summary.histogram.to_numpy()
    assert counts.sum() + summary.outside == valid.size
    assert json.loads(json.dumps(summary.to_dict(), allow_nan=False))["version"] == 1
    if valid.size:
        assert (summary.min, summary.max) == (valid.min(), valid.max())
    if valid.size and np.abs(valid.astype(float)).max() < 1000:
        assert_same(counts, np.histogram(valid, edges)[0])
        assert_same(edges, np.histogram_bin_edges(valid, 8, limits))
        assert (summary.below, summary.above) == (
            (valid < edges[0]).sum(),
            (valid > edges[-1]).sum(),
        )
        assert_same(summary.quantiles, np.quantile(valid, [0.9, 0.1]))
        assert (summary.mean, summary.std) == pytest.approx(
            (valid.mean(dtype=float), valid.std(dtype=float))
        )


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i4", "f8"])
@pytest.mark.parametrize("seed", range(3))
def test_otsu_is_scikit_images(dtype, seed):
    random = np.random.default_rng(seed)
    data = np.concatenate([random.normal(40, 9, 200_000), random.normal(150, 30, 60_000)]).clip(
        0, 255
    )
    data = (data * (1 if dtype == "u1" else 100)).astype(dtype)
    assert zo.summarize(data).compute().otsu == pytest.approx(threshold_otsu(data), rel=1e-12)


def test_everything_in_one_pass_with_values_outside_the_range_reported():
    data = noise((30, 30), "u2") * 50
    array, store = watched(data, (8, 8))
    summary = zo.summarize(array, range=(0, 255)).compute()
    assert store.passes == 1
    assert summary.above == summary.outside == (data > 255).sum() > 0
    assert_same(summary.histogram.values(), np.histogram(data, 256, (0, 255))[0])


def test_moments_are_stable_far_from_zero(small_batches):
    data = 1e9 + noise(100_000, "f8")
    assert zo.summarize(saved({}, data, (1000,)), q=()).compute().std == pytest.approx(
        data.std(), rel=1e-9
    )


@pytest.mark.parametrize(
    "data", [np.empty(0, "u2"), np.full(4, np.nan), np.ma.masked_all(4, "i4"), np.empty((0, 2))]
)
def test_no_valid_values(data):
    summary = zo.summarize(data).compute()
    assert (summary.count, summary.missing, summary.to_dict()["mean"]) == (0, data.size, None)
    assert "count" in repr(summary)


@pytest.mark.parametrize(
    "data",
    [
        [1, np.inf],
        [-1.7e308, 1.7e308],
        [2**62, 2**62 + 1],
        np.array([1, 1.001], "f2"),
        [True, False],
    ],
)
def test_ranges_that_numpy_has_no_edges_for(data):
    summary = zo.summarize(data).compute()
    assert summary.histogram.values().sum() == np.isfinite(data).sum()
    assert (summary.min, summary.max) == (min(data), max(data))


@pytest.mark.parametrize("shape", [(2, 3, 50), (2, 1, 70_000)])
def test_kept_axes(shape):
    data = noise(shape, "f4")
    summary = pickle.loads(
        pickle.dumps(zo.summarize(xr.DataArray(data, dims=list("tcx")), axis="x", bins=4).compute())
    )
    assert_same(summary.quantiles, np.quantile(data, summary.q, axis=2))
    assert_same(summary.max, data.max(axis=2))
    assert (
        summary.histogram.values().shape
        == tuple(map(len, summary.histogram.axes))
        == (*shape[:2], 4)
    )
    assert isinstance(summary.histogram, PlottableHistogram)
    assert summary.histogram.axes[2][0] == tuple(summary.histogram.edges[:2])
    assert summary._repr_html_().count("<tr>") == repr(summary).count("\n") + 1


@pytest.mark.parametrize("chunks", [{}, None])
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_data_array_gives_its_decoded_values_in_one_pass(tmp_path, chunks, zarr_format):
    data = noise((20, 30), "i2") * 0.5 + 10
    data[3] = np.nan
    encoding = {
        "v": {
            "dtype": "i2",
            "scale_factor": 0.5,
            "add_offset": 10.0,
            "_FillValue": -999,
            "chunks": (7, 7),
        }
    }
    xr.Dataset({"v": (("y", "x"), data)}).to_zarr(
        tmp_path, encoding=encoding, zarr_format=zarr_format, consolidated=False
    )
    lazy = zo.summarize(xr.open_zarr(tmp_path, chunks=chunks, consolidated=False).v[2:])
    (scan,) = zo.explain(lazy).results[0].scans
    summary = lazy.compute()
    assert (scan.passes, summary.missing, summary.quantiles[1]) == (1, 30, np.nanmedian(data[2:]))


@fuzzed(stored_arrays(layouts=["zstd", "v2 blosc"]))
def test_value_counts(stored):
    values, array = stored
    for ours, theirs in zip(
        dask.compute(*zo.value_counts(array)), np.unique(values, return_counts=True)
    ):
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("data", "values", "counts"),
    [
        (np.array([0, 7, 2**53 + 1], "u8"), [0, 7, 2**53 + 1], [1, 1, 1]),
        (np.array([-1, 0, 1]), [-1, 0, 1], [1, 1, 1]),
        (np.array([np.nan, 1, -np.nan]), [1, np.nan], [1, 2]),
    ],
)
def test_labels_that_dask_cannot_count(data, values, counts):
    result = dask.compute(*zo.value_counts(da.from_array(data, 2)))
    assert_same(result[0], np.array(values, data.dtype))
    assert result[1].tolist() == counts


def test_300_labels_take_one_scan_and_too_many_are_refused():
    array, store = watched(np.arange(3000, dtype="u4") % 300, (500,))
    assert zo.value_counts(array)[1].compute().tolist() == [10] * 300
    assert store.passes == 1
    with (
        dask.config.set({"zarrops.max-distinct": 299}),
        pytest.raises(zo.LimitError, match="max-distinct"),
    ):
        zo.value_counts(array)[1].compute()


@pytest.mark.parametrize(("dtype", "passes"), [("u2", 1), ("f4", 2)])
def test_statistics_share_their_reads_under_the_plugin(plugin, dtype, passes):
    data = noise((30, 30), dtype)
    array, store = watched(data, (8, 8))
    x = da.from_zarr(array)
    lazy = (
        zo.histogram(array, 5)[0],
        zo.summarize(array),
        zo.median(array, ignore=3),
        zo.value_counts(array)[1],
    )
    counts, median, tally, summary = dask.compute(lazy[0], *lazy[2:], lazy[1])
    assert store.passes == passes
    assert_same(counts, np.histogram(data, 5)[0])
    assert (summary.count, median, tally.sum()) == (900, np.median(data[data != 3]), 900)
    store.reset()
    assert dask.compute(x.max(), zo.median(x[x > 3])) == (data.max(), np.median(data[data > 3]))
    assert store.passes == passes


@pytest.mark.parametrize("dtype", ["bool", "u1", "i2", "i4", "u8"])
@pytest.mark.parametrize("top", [3, 200, 30_000])
@pytest.mark.parametrize("limits", [None, (0.5, 700)])
def test_integers_are_plotted_in_bins_of_whole_widths(tmp_path, dtype, top, limits):
    values = np.random.default_rng(0).integers(0, top, 600_000).astype(dtype)
    zo.to_zarr(values, tmp_path / "a", chunks=(200_000,))
    summary = zo.summarize(tmp_path / "a", range=limits).compute()
    axes = summary.plot(Figure().add_subplot())
    counts, edges, _ = axes.patches[0].get_data()
    widths = np.diff(edges)
    assert (edges % 1 == 0.5).all()
    assert len(widths) <= 256
    assert len({*widths[: -1 if limits else None]}) == 1
    assert counts.tolist() == np.histogram(values.astype(int), edges)[0].tolist()
    assert counts.sum() == summary.count - summary.outside
    assert [line.get_xdata()[0] for line in axes.lines] == [*summary.window, summary.otsu]
    expected = np.histogram(values.astype(int), 256, limits)[0]
    assert summary.to_dict()["histogram"]["counts"] == expected.tolist()


def test_one_channel_or_position_of_a_summary():
    values = np.arange(24.0).reshape(2, 3, 4) ** 2
    options = {"range": (0, 600), "bins": 4}
    summary = zo.summarize(values, axis=2, **options).compute()
    assert summary[1, 2].to_dict() == zo.summarize(values[1, 2], **options).compute().to_dict()
    assert summary[-1].to_dict() == zo.summarize(values[1], axis=1, **options).compute().to_dict()
    named = replace(summary[0], channels=("DAPI", "GFP", "GFP"))
    assert named["DAPI"].max == 9
    for key in "GFP", "dapi":
        with pytest.raises(KeyError, match="the channels are"):
            named[key]
    with pytest.raises(TypeError, match="one whole array"):
        named["DAPI"][0]
