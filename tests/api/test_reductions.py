"""sum, mean, var, std, min, max and count, against NumPy."""

import tracemalloc
import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import strategies as st

import dask_zarrops as zo
from tests.support.arrays import assert_same, chunk_shapes, noise, regions, saved, stored_arrays
from tests.support.fuzzing import fuzzed
from tests.support.stores import watched

NAMES = ["sum", "mean", "var", "std", "min", "max", "count"]
CUBE = noise((6, 7, 8), "f4")


def numpys(name, values, axis, keepdims, valid, weights, skipna, ddof):
    """From the definitions, in float64; the dtype is checked apart."""
    valid = valid & (values == values) if skipna or name == "count" else valid
    over = {"axis": axis, "keepdims": keepdims}
    if name == "count":
        return valid.sum(**over)
    if name in ("min", "max"):
        ends = np.array(
            [
                values.min(initial=0, where=values == values),
                values.max(initial=0, where=values == values),
            ]
        )
        result = getattr(np, name)(values, where=valid, initial=ends[int(name == "min")], **over)
        return result if valid.any(**over).all() else np.where(valid.any(**over), result, np.nan)
    weights = np.broadcast_to(True if weights is None else weights, values.shape)
    if name == "sum" and np.result_type(values, weights).kind != "f":
        dtype = (values * weights).sum().dtype
        return (values.astype(dtype) * weights.astype(dtype)).sum(where=valid, **over)
    values, weights = values.astype(float), weights.astype(float)
    if name == "sum":
        return (values * weights).sum(where=valid, **over)
    size = weights.sum(axis, where=valid, keepdims=True)
    mean = (values * weights).sum(axis, where=valid, keepdims=True) / size
    size = size.reshape(valid.sum(**over).shape)
    if name == "mean":
        return mean.reshape(size.shape)
    spread = (weights * (values - mean) ** 2).sum(where=valid, **over) / np.maximum(size - ddof, 0)
    return np.sqrt(spread) if name == "std" else spread


@st.composite
def sources_of(draw, values):
    kind = (
        draw(st.sampled_from(["zarr", "zarr", "view", "dask", "numpy"])) if values.ndim else "numpy"
    )
    if kind == "numpy":
        return values
    chunks = draw(chunk_shapes(values.ndim))
    if kind == "dask":
        return da.from_array(values, chunks)
    if kind == "view":
        return da.from_zarr(saved({}, values.T[::-1], chunks))[::-1].T
    return saved({}, values, chunks, draw(st.sampled_from(["zstd", "sharded", "transposed"])))


@st.composite
def broadcast_shapes(draw, shape):
    return tuple(draw(st.sampled_from([n, n, 1])) for n in shape)[
        draw(st.integers(0, len(shape))) :
    ]


def check_against_numpy(stored, data, place=lambda values, array, data: array):
    values, array = stored
    name, options = data.draw(st.sampled_from(NAMES)), {}
    valid, weights = np.ones(values.shape, bool), None
    if data.draw(st.booleans()):
        mask = noise(data.draw(broadcast_shapes(values.shape)), "?", 3)
        valid, options["where"] = valid & ~mask, data.draw(sources_of(np.asarray(~mask)))
    if name in NAMES[:4] and data.draw(st.booleans()):
        dtype = data.draw(st.sampled_from(["u1", "i4", "f4", "f8"]))
        weights = np.asarray(abs(noise(data.draw(broadcast_shapes(values.shape)), dtype, 5)) + 1)
        options["weights"], weights = (
            data.draw(sources_of(weights)),
            np.broadcast_to(weights, values.shape),
        )
    if data.draw(st.booleans()):
        options["ignore"], valid = (0, 7), valid & (values != 0) & (values != 7)
    source = place(values, array, data)
    if data.draw(st.booleans()):
        region = options["region"] = data.draw(regions(values.shape, integers=True))
        values, valid = np.asarray(values[region]), np.asarray(valid[region])
        weights = None if weights is None else np.asarray(weights[region])
    axes = (
        st.lists(st.sampled_from(range(values.ndim)), unique=True).map(tuple)
        if values.ndim
        else st.none()
    )
    axis, keepdims = data.draw(st.none() | axes), data.draw(st.booleans())
    skipna = name != "count" and options.setdefault("skipna", data.draw(st.booleans()))
    ddof = (
        options.setdefault("ddof", data.draw(st.sampled_from([0, 0.5])))
        if name in ("var", "std")
        else 0
    )
    with np.errstate(all="ignore"):
        expected = np.asarray(numpys(name, values, axis, keepdims, valid, weights, skipna, ddof))
    try:
        lazy = getattr(zo, name)(source, axis, keepdims=keepdims, **options)
        result = np.asarray(lazy.compute())
    except ValueError as error:
        assert name in ("min", "max")
        assert "no values" in str(error)
        assert not values.size or (values.dtype.kind != "f" and not valid.any(axis).all())
        return
    assert (
        (result.shape, result.dtype) == (lazy.shape, lazy.dtype) == (expected.shape, result.dtype)
    )
    if result.dtype.kind != "f" or name in ("min", "max"):
        return np.testing.assert_array_equal(result, expected)
    with np.errstate(all="ignore"):
        rounding = max(4 * float(np.finfo(result.dtype).eps), 1e-12)
        size = np.abs(values.astype(float)).max(initial=1, where=np.isfinite(values))
        slack = 1e-12 * size ** (1 + (name == "var"))
        np.testing.assert_allclose(result, expected.astype(result.dtype), rtol=rounding, atol=slack)


@st.composite
def arrays(draw):
    """With NaNs, infinities and extreme integers, but no float whose square overflows."""
    values, array = draw(stored_arrays(layouts=["zstd", "sharded", "v2 fortran"]))
    if values.dtype.kind == "f" and draw(st.booleans()):
        array[...] = values = np.where(noise(values.shape, "?", 7), np.nan, values)
    if values.dtype == np.float64:
        array[...] = values = np.where(np.isfinite(values) & (abs(values) > 1e99), 3, values)
    return values, array


@fuzzed(arrays(), st.data(), examples=4)
def test_any_axes_weights_and_condition(stored, data):
    check_against_numpy(stored, data)


@fuzzed(arrays(), st.data())
def test_any_other_kind_of_source(stored, data):
    check_against_numpy(stored, data, lambda values, _, data: data.draw(sources_of(values)))


@fuzzed(chunk_shapes(2), chunk_shapes(2), st.sampled_from([None, 0, 1]), examples=0.5)
def test_an_operand_that_runs_the_other_way(chunks, other_chunks, axis):
    values, weights = noise((13, 11), "i4"), noise((13, 11), "u1", 1)
    backwards = da.from_zarr(saved({}, weights[::-1, ::-1], other_chunks))[::-1, ::-1]
    result = zo.sum(saved({}, values, chunks), axis, weights=backwards).compute()
    np.testing.assert_array_equal(result, (values * weights).sum(axis))


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u8", "f2", "f4", "f8"])
def test_numpys_dtypes(dtype):
    values = noise((4, 3), dtype)
    for name in NAMES[:6]:
        assert getattr(zo, name)(values, 0).dtype == getattr(np, name)(values, 0).dtype
    for weights in (np.ones((4, 3), weight_dtype) for weight_dtype in ("u1", "f4", "f8")):
        assert zo.sum(values, weights=weights).dtype == (values * weights).sum().dtype
        assert zo.mean(values, weights=weights).dtype == np.average(values, weights=weights).dtype


@pytest.mark.parametrize("compiled", [0, "1 GiB"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_small_spread_far_from_zero(compiled, axis):
    values = 1e9 + np.random.default_rng(0).normal(size=(600, 500))
    with dask.config.set({"zarrops.min-compile-size": compiled}):
        result = zo.var(saved({}, values, (64, 128)), axis).compute()
    np.testing.assert_allclose(result, values.var(axis), rtol=1e-6)


@pytest.mark.parametrize(("skipna", "oracle"), [(False, np.var), (True, np.nanvar)])
def test_too_few_values_for_ddof(skipna, oracle):
    values = np.array([[1.0, 2.0], [1.0, 5.0]])
    for ddof in (1, 2, 3):
        with warnings.catch_warnings(action="ignore"):
            expected = oracle(values, 0, ddof=ddof)
        assert_same(zo.var(values, 0, ddof=ddof, skipna=skipna).compute(), expected)


def test_a_negative_weight_gives_no_variance():
    assert np.isnan(zo.var([1, 2, 4], weights=[1, -1, 3]).compute())


def test_masked_blocks_and_unknown_sizes():
    masked = np.ma.masked_less(CUBE, 0)
    np.testing.assert_allclose(zo.mean(masked, (0, 2)).compute(), masked.mean((0, 2)), rtol=1e-6)
    x = da.from_zarr(saved({}, CUBE, (2, 3, 4)))
    rows, elements = x[x[:, 0, 0] > -5], x[x > 0]
    assert_same(
        zo.max(rows, 0, where=rows < 50).compute(),
        CUBE[CUBE[:, 0, 0] > -5].max(0, where=CUBE[CUBE[:, 0, 0] > -5] < 50, initial=-99),
    )
    assert zo.count(elements, keepdims=True).compute().tolist() == [(CUBE > 0).sum()]
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        zo.sum(rows, 1)


def test_operands_line_up_by_name(tmp_path):
    saved(tmp_path, CUBE, (2, 3, 4), dimension_names=["t", "y", "x"])
    weights = xr.DataArray(np.arange(1.0, 8), dims="y")
    land = xr.DataArray(noise((8, 7), "?"), dims=("x", "y"))
    expected = (
        xr.DataArray(CUBE, dims=("t", "y", "x")).where(land).weighted(weights).mean(("y", "x"))
    )
    np.testing.assert_allclose(
        zo.mean(tmp_path, ("y", "x"), weights=weights, where=land).compute(), expected
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis": 3}, np.exceptions.AxisError, "out of bounds"),
        ({"axis": (0, 0)}, ValueError, "repeated"),
        ({"axis": "z"}, ValueError, "no single dimension named 'z'"),
        ({"axis": 0.5}, TypeError, "integer"),
        ({"weights": np.ones(6)}, ValueError, r"shape \(6,\) do.* not broadcast to \(6, 7, 8\)"),
        ({"where": np.ones((1, 6, 7, 8), bool)}, ValueError, "not broadcast"),
        ({"where": np.ones(8)}, TypeError, "booleans"),
        (
            {"where": xr.DataArray(np.ones((8, 8), bool), dims=("x", "w"))},
            ValueError,
            "not all among",
        ),
        ({"weights": ["a"]}, TypeError, "real numbers"),
        ({"weights": xr.DataArray(np.ones(8), dims="w")}, ValueError, "not all among"),
        ({"ignore": [1]}, TypeError, "ignore must be"),
        ({"ddof": "1"}, TypeError, "ddof"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(options, error, message):
    with pytest.raises(error, match=message):
        zo.var(saved({}, CUBE, (2, 3, 4), dimension_names=["t", "y", "x"]), **options)


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_large_result_comes_in_blocks_and_goes_straight_to_zarr(tmp_path, in_memory):
    values = noise((5, 200, 300), "u2")
    array, store = watched(values, (1, 50, 50))
    with dask.config.set({"zarrops.task-memory": "64 KiB", "zarrops.batch-size": "256 KiB"}):
        lazy = zo.mean(values if in_memory else array, 0)
        zo.to_zarr(lazy, tmp_path)
    assert lazy.npartitions >= 15
    assert store.passes == (not in_memory)
    assert_same(zarr.open_array(tmp_path)[:], values.mean(0))


def test_weights_that_could_be_misread_are_refused():
    x = xr.DataArray(np.arange(6), {"x": range(6)})
    with pytest.raises(ValueError, match="'x' coordinates of weights"):
        zo.sum(x, weights=x[::-1])
    with pytest.raises(ValueError, match="fit both axis 0 and the last"):
        zo.mean(np.eye(3), 0, weights=[1, 0, 0])


def test_a_chunk_with_more_cells_than_fit_a_task():
    values = noise((3, 100, 100), "f8")
    with dask.config.set({"zarrops.task-memory": "16 KiB"}):
        lazy = zo.std(saved({}, values, (1, 100, 100)), 0)
    (scan,) = zo.explain(lazy).results[0].scans
    assert scan.bytes_to_read >= 15 * values.nbytes
    np.testing.assert_allclose(lazy.compute(), values.std(0), atol=1e-12)


def test_absent_chunks_are_constant_work():
    array = zarr.create_array(
        {}, shape=(2**22, 2**12, 4), chunks=(2**18, 2**8, 4), dtype="f4", fill_value=3
    )
    with dask.config.set({"zarrops.max-chunk-size": "8 GiB"}):
        assert zo.sum(array, (0, 1)).compute().tolist() == [3 * 2**34] * 4


@pytest.mark.parametrize(
    "job",
    [
        lambda x: zo.mean(x, 0),
        lambda x: zo.std(x, 0, weights=np.arange(512.0)),
        lambda x: zo.histogram(x[:, :64], 50, (0, 50), axis=0)[0],
    ],
)
def test_memory_is_flat_and_near_what_explain_says(tmp_path, job):
    def peak(length):
        values = np.broadcast_to(noise((512, 512), "f4"), (length, 512, 512))
        lazy = job(da.from_zarr(saved(tmp_path / str(length), values, (2, 512, 512), "raw")))
        tracemalloc.start()
        lazy.compute(scheduler="sync")
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes, zo.explain(lazy).results[0].scans[0].bytes_per_task

    with dask.config.set({"zarrops.min-compile-size": 0}):
        peak(34)  # Loads the kernels, some of which only a job of about this size needs.
        (short, said), (long, said_for_long) = peak(32), peak(320)
    assert long < 1.5 * short
    assert said / 2 < short < 2 * said
    assert said_for_long / 2 < long < 2 * said_for_long


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "u8", "f2", "f4", "f8"])
def test_the_compiled_kernels_agree_with_the_generic_ones(dtype):
    values = noise((12, 300), dtype)
    if values.dtype.kind == "f":
        values[noise(values.shape, "u1", 1) > 40] = np.nan
    array, where = saved({}, values, (6, 300)), noise(values.shape, "u1", 2) > 4

    def everything(size):
        with dask.config.set({"zarrops.min-compile-size": size}):
            return dask.compute(
                *(
                    getattr(zo, name)(
                        array,
                        axis,
                        where=condition,
                        **({} if name == "count" else {"skipna": True}),
                    )
                    for name in NAMES
                    for axis in (0, 1)
                    for condition in (None, where)
                )
            )

    for ours, theirs in zip(everything(0), everything("1 GiB"), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-12, strict=True)
