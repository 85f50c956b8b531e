import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops.reducers.quantiles.methods import METHODS
from tests.support.arrays import assert_same, chunk_shapes, noise, regions, saved, stored_arrays
from tests.support.fuzzing import fuzzed
from tests.support.grouping import LABEL_KINDS, by_group, codes_for, or_nan
from tests.support.stores import watched

DTYPES = ["u1", "i2", "i4", "u8", "f4", "f8", "?"]
FORMS = {
    "stored": lambda values, chunks: saved({}, values, chunks),
    "memory": lambda values, chunks: values,
    "blocks": lambda values, chunks: da.from_array(values, chunks),
}


@st.composite
def groupings(draw, dtypes=DTYPES, wild=False):
    """The groups, and a function that gives NumPy's answer for them."""
    data, stored = draw(stored_arrays(dtypes, ("zstd",), wild))
    if data.dtype.kind == "f" and draw(st.booleans()):
        stored[...] = data = np.where(noise(data.shape, "?", 5), np.nan, data)
    axes = draw(st.lists(st.integers(0, data.ndim - 1), min_size=1, unique=True))
    codes = codes_for(
        [data.shape[a] for a in axes], draw(st.integers(0, 9)), draw(st.sampled_from([1, 3, 11]))
    )
    by = draw(st.sampled_from(list(LABEL_KINDS.values())))(codes)
    form = draw(st.sampled_from(["stored", "memory", "memory", "blocks", "masked"]))
    if form == "masked":
        by, form = np.ma.masked_array(by, codes == 4), draw(st.sampled_from(["memory", "blocks"]))
    label_source = FORMS[form](by, draw(chunk_shapes(len(axes))))
    x = draw(st.sampled_from([stored, stored, stored, data, da.from_array(data, 4)]))
    options, valid = {}, np.ones(data.shape, bool)
    if draw(st.booleans()):
        options["where"] = valid = ~noise(data.shape, "?", 3)
    if draw(st.booleans()):
        options["ignore"], valid = 1, valid & (data != 1)
    if not draw(st.integers(0, 3)):
        region = options["region"] = draw(regions(data.shape))
        if data[region].size:
            data, valid, by = data[region], valid[region], by[tuple(region[a] for a in axes)]
        else:
            del options["region"]
    present = np.ma.compressed(by)
    labels = np.unique(present[present == present])
    if labels.size > 1 and not draw(st.integers(0, 3)):
        options["labels"] = (labels := labels[1:])[::-1]
    groups = zo.groupby(x, label_source, axes, **options)
    assert_same(np.asarray(groups.labels), labels)
    return groups, data.dtype, lambda function: by_group(function, data, by, axes, labels, valid)


def assert_like(lazy, expected, dtype, exact=False):
    """A result without values is NaN in ``expected``, and an error where there is no NaN."""
    assert lazy.dtype == dtype
    if dtype.kind != "f" and expected.dtype.kind == "f" and np.isnan(expected).any():
        with pytest.raises(ValueError, match="no values"):
            lazy.compute()
        return
    result = lazy.compute()
    assert result.dtype == dtype
    assert all(n != n or n == m for n, m in zip(lazy.shape, result.shape, strict=True))
    if not expected.size:
        assert not result.size
    elif exact or dtype.kind != "f":
        assert_same(result, expected.astype(dtype))
    else:
        np.testing.assert_allclose(
            result, expected, rtol=20 * np.finfo(dtype).eps, atol=1e-11, strict=False
        )
        assert result.shape == expected.shape


@fuzzed(
    groupings(),
    st.sampled_from(["sum", "mean", "var", "std", "min", "max"]),
    st.booleans(),
    examples=3,
)
def test_reductions_equal_numpys(drawn, name, skipna):
    groups, dtype, expected = drawn
    function = getattr(np, "nan" * skipna + name)
    options = {"dtype": float} if dtype.kind == "f" and name not in ("min", "max") else {}
    exact = lambda values: function(values, **options)  # noqa: E731
    reference = expected(exact if name == "sum" else or_nan(exact))
    assert_like(getattr(groups, name)(skipna=skipna), reference, function(np.ones(1, dtype)).dtype)
    assert_like(groups.count(), expected(lambda values: (values == values).sum()), np.dtype(int))


@fuzzed(groupings(DTYPES[:-1]), st.booleans())
def test_histograms_equal_numpys(drawn, density):
    groups, _, expected = drawn
    counts, edges = groups.histogram(4, (-5, 30), density)
    reference = expected(lambda values: np.histogram(values, 4, (-5, 30), density)[0])
    assert_like(counts, reference, np.dtype(float if density else int))
    assert_same(edges.astype(float), np.linspace(-5, 30, 5))


@fuzzed(
    groupings(DTYPES[:-1]) | groupings(["f4", "f8", "u2", "u4"], wild=True),
    st.sampled_from([0.9, [0, 0.3, 0.5, 1], None]),
    st.sampled_from(METHODS),
    st.booleans(),
    examples=3,
)
def test_quantiles_equal_numpys(drawn, q, method, skipna):
    groups, dtype, expected = drawn

    def quantiles(values):
        values = values[values == values] if skipna else values
        if not values.size:
            return np.full(np.shape(q), np.nan)
        return np.median(values) if q is None else np.quantile(values, q, method=method)

    lazy = (
        groups.median(skipna=skipna)
        if q is None
        else groups.quantile(q, method=method, skipna=skipna)
    )
    reference = expected(quantiles)
    reference = np.moveaxis(reference, -1, 0) if np.ndim(q) else reference
    assert_like(lazy, reference, np.asarray(quantiles(np.ones(2, dtype))).dtype, exact=True)


@pytest.mark.parametrize("dtype", ["u2", "i4", "f4", "f8"])
def test_large_groups_are_searched_in_bounded_memory(dtype):
    data = noise((60, 500), dtype, wild=dtype != "i4")
    data[:20] = 0
    by = codes_for(data.shape, 1, 40)
    x, store = watched(data, (20, 250))
    with dask.config.set({"zarrops.task-memory": "8 KiB"}), np.errstate(all="ignore"):
        result = (
            zo.groupby(x, saved({}, by, (20, 250)))
            .quantile([0.1, 0.5, 0.93], skipna=True)
            .compute()
        )
        expected = np.array([np.nanquantile(data[by == n], [0.1, 0.5, 0.93]) for n in range(6)])
    assert_same(result, expected.T)
    assert 2 < store.passes <= 1 + 2 * data.itemsize


@pytest.mark.parametrize("name", ["sum", "mean", "var", "std", "min", "max", "count", "histogram"])
def test_labels_that_are_not_known_take_one_pass(name, small_batches):
    x, values = watched(noise((40, 60), "f4"), (8, 20))
    by, labels = watched(codes_for((40, 60), 0, 7), (8, 10))
    groups = zo.groupby(x, by)
    lazy = groups.histogram(3, (0, 9))[0] if name == "histogram" else getattr(groups, name)()
    assert (values.passes, labels.passes) == (0, 0)
    assert np.isnan(lazy.shape[0])
    assert len(lazy.compute()) == 6
    assert (values.passes, labels.passes) == (1, 1)


def test_statistics_and_labels_share_a_read_under_the_plugin(plugin):
    x, values = watched(noise((40, 60), "f4"), (8, 20))
    by, labels = watched(codes_for((40, 60), 0, 7), (8, 20))
    groups = zo.groupby(x, by)
    dask.compute(groups.labels, groups.mean(), groups.max())
    assert (values.passes, labels.passes) == (1, 1)


def test_a_climatology_too_large_for_a_task_is_cut_between_groups():
    data, days = noise((360, 16, 16), "f4"), np.arange(360) % 120
    x, store = watched(data, (5, 16, 16))
    with dask.config.set({"zarrops.task-memory": "64 KiB"}):
        lazy = zo.groupby(x, days, 0).max()
    assert zo.explain(lazy).results[0].scans[0].bytes_to_read == data.nbytes
    assert_same(lazy.compute(), data.reshape(3, 120, 16, 16).max(0).transpose(1, 2, 0))
    assert store.passes == 1


def test_a_million_labels():
    by = np.random.default_rng(0).permutation(10**6).astype("u8").repeat(2) * 10**12
    data = np.arange(by.size)
    groups = zo.groupby(saved({}, data, (250_000,)), saved({}, by, (500_000,)))
    labels, sums, medians = dask.compute(groups.labels, groups.sum(), groups.median())
    assert_same(labels, np.arange(10**6, dtype="u8") * 10**12)
    assert_same(sums, data.reshape(-1, 2).sum(axis=1)[by[::2].argsort()])
    assert_same(medians, sums / 2)


def test_absent_chunks_are_constant_work():
    shape, chunks = (1 << 17, 1 << 17), (1 << 14, 1 << 14)
    x, by = (
        zarr.create_array({}, shape=shape, chunks=chunks, dtype="u1", fill_value=n) for n in (3, 0)
    )
    groups = zo.groupby(x, by)
    assert_same(groups.sum().compute(), np.array([3 << 34], "u8"))
    assert_same(groups.median().compute(), np.array([3.0]))
    assert zo.regionprops(by, x).compute()["label"].size == 0


def test_an_absent_chunk_under_labels_that_vary():
    data, by = np.full((3, 40, 50), 2, "i2"), codes_for((40, 50), 0, 9)
    data[:, :20] = noise((3, 20, 50), "i2")
    groups = zo.groupby(saved({}, data, (3, 20, 50), fill_value=2), by)
    for name in ("sum", "var", "max"):
        expected = by_group(getattr(np, name), data, by, (1, 2), range(6))
        np.testing.assert_allclose(getattr(groups, name)().compute(), expected)


def test_by_is_lined_up_by_dimension_name():
    data, zones = noise((4, 5, 6), "f8"), codes_for((6, 4), 0, 3)
    x = saved({}, data, (2, 2, 2), dimension_names=["t", "y", "x"])
    expected = by_group(np.sum, data, zones, (2, 0), np.unique(zones))
    for by in (
        xr.DataArray(zones, dims=("x", "t")),
        saved({}, zones, (3, 3), dimension_names=["x", "t"]),
    ):
        np.testing.assert_allclose(zo.groupby(x, by).sum().compute(), expected)


def test_xarrays_own_labels():
    times = pd.date_range("2001-01-20", periods=30, freq="5D")
    array = xr.DataArray(noise((30, 3), "f8"), {"time": times}, ("time", "x")).chunk(time=7)
    for by in (array.time.dt.month, array.time.dt.season, array.time.dt.floor("30D")):
        groups, expected = zo.groupby(array, by), array.compute().groupby(by).median()
        assert groups.labels.tolist() == expected[by.name].values.tolist()
        assert_same(groups.median().compute(), expected.values.T)


@pytest.mark.parametrize(
    "by",
    [
        ["b", None, "a", "b"],
        pd.Series(["b", None, "a", "b"]),
        pd.Categorical(["b", None, "a", "b"]),
    ],
)
def test_missing_strings_belong_to_no_group(by):
    groups = zo.groupby([1, 2, 4, 8], by)
    assert (groups.labels.tolist(), groups.sum().compute().tolist()) == (["a", "b"], [4, 9])


def test_stored_strings_of_any_length():
    by = zarr.create_array({}, shape=(4,), chunks=(3,), dtype=str)
    by[:] = ["north", "", "south", "north"]
    groups = zo.groupby(saved({}, np.array([1, 2, 4, 8]), (2,)), by)
    assert groups.labels.compute().tolist() == ["", "north", "south"]
    assert groups.sum().compute().tolist() == [2, 9, 4]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("by", "labels", "sums"),
    [
        (np.array([1, 44, 1], "u1"), [300, 1, -1], [0, 5, 0]),
        (np.array([2**63 + 1, 2**63, 7], "u8"), [7, 2**63 + 1], [4, 1]),
        (np.array([0.1, 0.2, 0.1], "f4"), [0.1], [5]),
        (np.array(["a", "b", "a"]), ["ab", "b"], [0, 2]),
        (np.array(["2001", "2002", "2001"], "M8[s]"), ["2001-01-01"], [5]),
        (np.array([1, 2, 3]), [], []),
    ],
)
def test_chosen_labels_need_not_occur_or_have_the_dtype(form, by, labels, sums):
    groups = zo.groupby(saved({}, np.array([1, 2, 4]), (2,)), FORMS[form](by, (2,)), labels=labels)
    assert groups.sum().compute().tolist() == sums


def test_a_histogram_finds_one_range_for_all_groups():
    data, by = noise((5, 40), "f4"), np.arange(40) // 3 % 6
    for label_source in (by, saved({}, by, (7,))):
        counts, edges = dask.compute(
            *zo.groupby(saved({}, data, (2, 9)), label_source).histogram(5)
        )
        assert_same(edges, np.histogram_bin_edges(data, 5))
        assert_same(
            counts, by_group(lambda v, e=edges: np.histogram(v, e)[0], data, by, (1,), range(6))
        )


def test_cupy_blocks(cupy):
    data, by = noise((6, 40), "f4"), np.arange(40) // 3 % 6
    groups = zo.groupby(da.from_array(data, (3, 20)).map_blocks(cupy.asarray), by)
    assert_same(groups.max().compute(), by_group(np.max, data, by, (1,), range(6)))
    assert_same(groups.median().compute(), by_group(np.median, data, by, (1,), range(6)))


def test_too_many_labels_are_refused():
    x = saved({}, np.arange(50), (10,))
    with dask.config.set({"zarrops.max-labels": 49}):
        with pytest.raises(zo.LimitError, match=r"more than 49 labels.*max-labels"):
            zo.groupby(x, np.arange(50))
        with pytest.raises(zo.LimitError, match=r"more than 49 labels.*max-labels"):
            zo.groupby(x, x).sum().compute()


@pytest.mark.skipif(np.dtype("g").itemsize <= 8, reason="a long double is a float64 here")
def test_quantiles_of_long_doubles_are_sorted_or_refused_at_the_call():
    x, by = np.arange(12, dtype="g").reshape(3, 4), [0, 0, 1, 1]
    assert_same(zo.groupby(x, by).median().compute(), np.median(x.reshape(3, 2, 2), axis=2))
    with pytest.raises(TypeError, match=r"up to 64 bits, not float\d+.*astype"):
        zo.groupby(x[0], by).median()


@pytest.mark.parametrize(
    ("by", "options", "error", "words"),
    [
        (np.zeros(3), {}, ValueError, r"shape \(3,\).*axis="),
        (np.zeros(3), {"axis": (0, 1)}, ValueError, "shape"),
        (np.zeros((2, 3, 4)), {}, ValueError, "shape"),
        (np.zeros(4, complex), {}, TypeError, "complex"),
        (np.array(5), {}, ValueError, "shape"),
        (np.zeros(4), {"axis": 2}, np.exceptions.AxisError, "out of bounds"),
        (np.zeros(4), {"labels": ["a"]}, TypeError, "by holds float64"),
        (np.zeros(4), {"labels": [[1]]}, ValueError, "1-D"),
        (np.zeros(4), {"region": (0, 0)}, ValueError, "use a slice"),
        (np.array([1, "a", 2, "b"], object), {}, TypeError, "cannot be sorted"),
    ],
)
def test_bad_labels_are_refused_at_the_call(by, options, error, words):
    with pytest.raises(error, match=words):
        zo.groupby(np.zeros((3, 4)), by, **options)


WITH_GAPS = ["b", np.nan, "a", "b"]


@pytest.mark.parametrize(
    ("by", "labels"),
    [
        (pd.Series([2**60 + 2, None, 2**60 + 1, 2**60 + 2], dtype="Int64"), [2**60 + 1, 2**60 + 2]),
        (pd.Categorical([2**60 + 2, None, 2**60 + 1, 2**60 + 2]), [2**60 + 1, 2**60 + 2]),
        ([2**63 + 2, np.nan, 2**63 + 1, 2**63 + 2], [2**63 + 1, 2**63 + 2]),
        (WITH_GAPS, ["a", "b"]),
        (pd.Categorical(WITH_GAPS), ["a", "b"]),
        (np.array(WITH_GAPS, np.dtypes.StringDType(na_object=np.nan)), ["a", "b"]),
        (np.array(["b", None, "a", "b"], np.dtypes.StringDType(na_object=None)), ["a", "b"]),
        (da.from_array(np.array(WITH_GAPS, object), 3), ["a", "b"]),
        (da.from_array(np.array(["b", None, "a", "b"], object), 1), ["a", "b"]),
    ],
)
def test_missing_labels_change_none_of_the_others(by, labels):
    groups = zo.groupby([1, 2, 4, 8], by)
    result = dask.compute(groups.labels, groups.sum(), groups.median())
    assert [part.tolist() for part in result] == [labels, [4, 9], [4, 4.5]]


def test_a_date_is_not_cut_to_the_unit_of_the_labels():
    days = np.array(["2000-01-01", "2000-01-02"], "M8[D]")
    groups = zo.groupby([1, 2], days, labels=["2000-01-01T12:00", "2000-01-02"])
    assert groups.sum().compute().tolist() == [0, 2]


def test_no_positions_still_have_every_group():
    groups = zo.groupby(np.zeros((0, 3)), saved({}, np.array([1, 1, 2]), (2,)))
    assert groups.sum().compute().shape == groups.median().compute().shape == (0, 2)


@pytest.mark.parametrize("by", [None, 3, {"a": 1}, "t.month"])
def test_by_must_be_labels(by):
    with pytest.raises(TypeError, match="by must be"):
        zo.groupby(xr.DataArray([1, 2], {"t": pd.date_range("2000", periods=2)}), by)
