import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import strategies as st

import dask_zarrops as zo
from tests.support.arrays import (
    REAL_DTYPES,
    assert_same,
    chunk_shapes,
    noise,
    regions,
    saved,
    stored_arrays,
)
from tests.support.fuzzing import fuzzed
from tests.support.stores import watched

BINS = st.one_of(
    st.tuples(
        st.integers(1, 40),
        st.sampled_from(
            [(0, 10), (-20.5, 33.3), (7, 7), (0, 255), (np.float32(0.1), np.float32(9))]
        ),
    ),
    st.tuples(
        st.lists(st.integers(-40, 40) | st.floats(-40, 40), min_size=2, max_size=6).map(sorted),
        st.none(),
    ),
)


def numpy_histogram(data, *args, **kwargs):
    with np.errstate(all="ignore"):
        return np.histogram(data.view("u1") if data.dtype == bool else data, *args, **kwargs)


@fuzzed(stored_arrays(), BINS, st.data())
def test_any_layout_and_region_gives_numpys_answer(stored, binning, data):
    values, array = stored
    region = data.draw(st.none() | regions(values.shape, integers=True))
    ignore, density = data.draw(st.sampled_from([None, 0, 7, -1, np.nan])), data.draw(st.booleans())
    source = data.draw(
        st.sampled_from(
            [
                array,
                da.from_zarr(array),
                da.from_array(values, data.draw(chunk_shapes(values.ndim))),
                values,
            ]
        )
    )
    kept = np.asarray(values[region or ...])
    kept = kept if ignore is None else kept[kept != ignore]
    counts, edges = zo.histogram(source, *binning, density=density, region=region, ignore=ignore)
    expected = numpy_histogram(kept, *binning, density=density)
    assert_same(edges, expected[1])
    assert_same(counts.compute(), expected[0])
    assert (counts.shape, counts.dtype) == (expected[0].shape, expected[0].dtype)


@fuzzed(stored_arrays(wild=False), st.integers(1, 20), st.data())
def test_kept_axes_with_the_datas_own_range(stored, bins, data):
    values, array = stored
    region = data.draw(regions(values.shape))
    axis = tuple(data.draw(st.sets(st.integers(0, values.ndim - 1))))
    source = data.draw(
        st.sampled_from(
            [
                array,
                da.from_array(values, data.draw(chunk_shapes(values.ndim))),
                da.from_zarr(array).T.T,
            ]
        )
    )
    counts, edges = dask.compute(*zo.histogram(source, bins, axis=axis, region=region))
    values = values[region]
    assert_same(edges, numpy_histogram(values, bins)[1])
    rows = np.moveaxis(values, axis, range(-len(axis), 0))
    assert counts.shape == (*rows.shape[: values.ndim - len(axis)], bins)
    for at in np.ndindex(counts.shape[:-1]):
        assert_same(counts[at], numpy_histogram(np.asarray(rows[at]), edges)[0])


def test_no_range():
    counts, edges = zo.histogram(da.from_array(np.array([1, 2, 9])), bins=2)
    assert isinstance(edges, da.Array)
    assert (counts.compute().tolist(), edges.compute().tolist()) == ([2, 1], [1, 5, 9])


@pytest.mark.parametrize(("dtype", "passes"), [("u1", 1), ("i2", 1), ("i4", 2), ("f4", 2)])
@pytest.mark.parametrize("weighted", [False, True])
def test_passes_without_a_range(dtype, passes, weighted):
    data = noise((20, 20), dtype)
    array, store = watched(data, (5, 5))
    weights = np.arange(20.0) if weighted else None
    counts, edges = dask.compute(*zo.histogram(array, 6, weights=weights))
    expected = np.histogram(
        data, 6, weights=np.broadcast_to(weights, data.shape) if weighted else None
    )
    assert store.passes == passes
    assert_same(counts, expected[0])
    assert_same(edges, expected[1])


@pytest.mark.parametrize("dtype", ["f4", "f8", "g"])
def test_values_on_every_edge_and_either_side(dtype):
    edges = np.histogram_bin_edges(np.empty(0, dtype), 255, (0.1, 77.7))
    data = np.concatenate(
        [edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf)]
    ).astype(dtype)
    assert_same(
        zo.histogram(data, 255, (0.1, 77.7))[0].compute(), np.histogram(data, 255, (0.1, 77.7))[0]
    )


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", "f4"])
def test_counts_past_two_to_the_32(tmp_path, dtype):
    array = zarr.create_array(
        tmp_path,
        shape=(2**17, 2**17),
        chunks=(2**10, 2**10),
        shards=(2**15, 2**15),
        dtype=dtype,
        fill_value=3,
    )
    array[0, :5] = 1
    with dask.config.set({"zarrops.batch-size": "64 GiB"}):
        assert zo.histogram(tmp_path, 2, (0, 4))[0].compute().tolist() == [5, 2**34 - 5]


def test_a_nan_weight_stays_in_its_bin():
    counts, _ = zo.histogram([0, 1, 2, 3], [0, 1, 2, 3, 4], weights=[2, np.nan, 4, 8])
    assert_same(counts.compute(), np.array([2, np.nan, 4, 8]))


@pytest.mark.parametrize(
    ("dtype", "result"), [("?", "i8"), ("u2", "i8"), ("u8", "u8"), ("f4", "f4"), ("c16", "c16")]
)
def test_weights_are_added_without_overflow(dtype, result):
    weights = np.full(1000, 60000).astype(dtype)
    counts, _ = zo.histogram(np.zeros(1000), 1, (0, 1), weights=da.from_array(weights, 300))
    assert_same(counts.compute(), np.array([1000 * weights[0].item()], result))


def test_weights_broadcast_by_shape_and_by_name(tmp_path):
    data, area = noise((4, 6, 6), "f4"), np.cos(np.arange(6.0))
    array = saved(tmp_path / "a", data, (2, 4, 3), dimension_names=["time", "lat", "lon"])
    saved(tmp_path / "w", area[:, None], (5, 1))
    full = np.broadcast_to(area[:, None], data.shape)
    for weights in (area[:, None], xr.DataArray(area, dims="lat"), tmp_path / "w"):
        counts, _ = zo.histogram(
            array, 5, (0, 30), weights=weights, axis=("lat", "lon"), region=np.s_[1:, 2:]
        )
        expected = [
            np.histogram(d[2:], 5, (0, 30), weights=w[2:])[0] for d, w in zip(data[1:], full[1:])
        ]
        np.testing.assert_allclose(counts.compute(), expected)


def test_unknown_chunk_sizes_with_empty_blocks():
    data = np.sort(noise(200, "f8"))
    x = da.from_array(data, 20)
    counts, _ = zo.histogram(x[x > 5], 4, weights=(2 * x)[x > 5])
    np.testing.assert_allclose(
        counts.compute(), np.histogram(data[data > 5], 4, weights=2 * data[data > 5])[0]
    )


def test_masked_elements_are_left_out():
    data = np.ma.masked_greater(noise((9, 9), "i4"), 4)
    for source in (data, da.from_array(data, 4)):
        assert_same(zo.histogram(source, 5)[0].compute(), np.histogram(data.compressed(), 5)[0])


@fuzzed(st.lists(st.sampled_from(REAL_DTYPES[1:]), min_size=1, max_size=3), st.data())
def test_histogramdd(dtypes, data):
    columns = [noise((6, 10), dtype, seed) for seed, dtype in enumerate(dtypes)]
    bins = [data.draw(st.integers(1, 5) | st.just([-3, 0, 0.5, 20])) for _ in dtypes]
    ranges = [data.draw(st.sampled_from([None, (0, 12.5)])) for _ in dtypes]
    weights, density = (
        data.draw(st.sampled_from([None, noise((6, 10), "u1", 9)])),
        data.draw(st.booleans()),
    )
    sources = [saved({}, columns[0], data.draw(chunk_shapes(2)))]
    sources += [da.from_array(column, data.draw(chunk_shapes(2))) for column in columns[1:]]
    counts, edges = dask.compute(*zo.histogramdd(sources, bins, ranges, density, weights))
    with np.errstate(all="ignore"):
        expected = np.histogramdd(
            [c.ravel() for c in columns],
            bins,
            ranges,
            density,
            None if weights is None else weights.ravel(),
        )
    assert_same(counts, expected[0])
    for ours, theirs in zip(edges, expected[1], strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("bins", [4, [2, 3], [0, 5, 9, 30], [[0, 1, 50], 3]])
def test_histogram2d_and_a_table_of_samples(bins):
    table = noise((50, 2), "f8")
    expected = np.histogram2d(*table.T, bins)
    for ours, theirs in zip(dask.compute(*zo.histogram2d(*table.T, bins)), expected, strict=True):
        assert_same(ours, theirs)
    assert_same(zo.histogramdd(saved({}, table, (7, 1)), expected[1:])[0].compute(), expected[0])


def test_joint_edges_have_the_dtype_of_the_stacked_columns():
    columns = [noise(9, dtype) for dtype in ("u1", "i1", "f2")]
    assert_same(zo.histogramdd(columns, 3)[1][0].compute(), np.histogramdd(columns, 3)[1][0])


def test_a_lazy_range_and_a_zero_dimensional_array():
    x = da.arange(10, chunks=3)
    assert zo.histogram(x, 2, (x.min(), x.max()))[0].compute().tolist() == [5, 5]
    assert zo.histogram(saved({}, np.array(3.0), ()), 2, (0, 4))[0].compute().tolist() == [0, 1]
    assert zo.histogram(np.empty((0, 3)), 2)[1].compute().tolist() == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"bins": 0}, ValueError, "positive"),
        ({"bins": 2.5}, TypeError, "integer"),
        ({"bins": "auto"}, ValueError, "not supported"),
        ({"bins": [3, 1]}, ValueError, "monotonic"),
        ({"bins": [1, np.nan]}, ValueError, "NaN"),
        ({"bins": [[1, 2]]}, ValueError, "1-D"),
        ({"bins": 10**12}, zo.LimitError, "max-bins"),
        ({"range": (3, 1)}, ValueError, "range"),
        ({"range": (0, np.inf)}, ValueError, "not finite"),
        ({"range": 5}, ValueError, "pair"),
        ({"range": ("a", "b")}, ValueError, "pair"),
        ({"bins": 1000, "range": (1, 1 + 1e-15)}, ValueError, "Too many bins"),
        ({"weights": np.ones(5)}, ValueError, "broadcast"),
        ({"axis": 2}, np.exceptions.AxisError, "out of bounds"),
        ({"axis": "t"}, ValueError, "no names"),
        ({"region": np.s_[:, :, :]}, IndexError, "3 entries"),
        ({"region": ([0, 1],)}, TypeError, "slices"),
        ({"ignore": "0"}, TypeError, "ignore"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(arguments, error, message):
    with pytest.raises(error, match=message):
        zo.histogram(np.ones((3, 4)), **arguments)


def test_nan_without_a_range_says_what_to_do():
    with pytest.raises(ValueError, match="not finite; pass range="):
        zo.histogram([1, np.nan])[0].compute()
    assert zo.histogram([1, np.nan], 1, ignore=np.nan)[0].compute().tolist() == [1]
