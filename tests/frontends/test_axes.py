"""Reductions along axes and over several arrays, under the hook."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops.planner.costs import comparison
from tests.support.arrays import chunk_shapes, noise, saved, stored_arrays
from tests.support.chains import REDUCTIONS, assert_fused_like_stock, views
from tests.support.fuzzing import fuzzed
from tests.support.stores import Watched, watched

CUBE = noise((6, 7, 8), "f4")
COMBINATIONS = [
    lambda x, y: x + y,
    lambda x, y: x.astype("f4") * y,
    lambda x, y: da.where(y > 3, x, np.nan),
    lambda x, y: da.where(da.isin(y, [1, 2, 7]), 0, x),
    lambda x, y: da.maximum(x, y),
    lambda x, y: (x > y) ^ (y > 0),
    lambda x, y: da.concatenate([x, da.broadcast_to(y, x.shape).astype(x.dtype)]),
]


@st.composite
def operands_for(draw, shape):
    """Another array that broadcasts to this shape: stored with chunks of its own, or in memory."""
    own = tuple(draw(st.sampled_from([n, n, 1])) for n in shape)[
        draw(st.integers(0, len(shape) - 1)) :
    ]
    values = noise(own, draw(st.sampled_from(["u1", "i4", "f8"])), draw(st.integers(0, 9)))
    kind, chunks = (
        draw(st.sampled_from(["stored", "reversed", "numpy", "computed"])),
        draw(chunk_shapes(len(own))),
    )
    if kind == "reversed":
        return da.from_zarr(saved({}, values.T[::-1], chunks))[::-1].T
    if kind == "stored":
        return da.from_zarr(saved({}, values, chunks, draw(st.sampled_from(["zstd", "sharded"]))))
    return (
        da.from_array(values, chunks).map_blocks(np.copy)
        if kind == "computed"
        else da.asarray(values)
    )


@st.composite
def reductions_of(draw, x):
    name = draw(st.sampled_from(REDUCTIONS))
    options = {
        "axis": tuple(draw(st.lists(st.sampled_from(range(x.ndim)), min_size=1, unique=True)))
    }
    if name != "count_nonzero":
        options |= {
            "keepdims": draw(st.booleans()),
            "split_every": draw(st.sampled_from([None, 2])),
        }
    if name[-3:] in ("var", "std") and draw(st.booleans()):
        options["ddof"] = 1
    if name[-3:] in ("sum", "ean") and draw(st.booleans()):
        options["dtype"] = "i2" if name == "sum" and x.dtype.kind != "f" else "f8"
    return getattr(da, name)(x, **options)


@fuzzed(
    stored_arrays(["?", "u1", "i2", "u4", "f4", "f8"], ["zstd", "sharded"], wild=False),
    st.data(),
    examples=2,
)
def test_random_expressions_along_random_axes(stored, data):
    values, array = stored
    if values.dtype.kind == "f":
        array[...] = np.where(noise(values.shape, "?", 2), np.nan, values)
    x = da.from_zarr(array)
    x = data.draw(views(x.astype("u1") if x.dtype == bool else x))
    for _ in range(data.draw(st.integers(0, 2))):
        x = x.astype("u1") if x.dtype == bool else x
        x = data.draw(st.sampled_from(COMBINATIONS))(x, data.draw(operands_for(x.shape)))
    assert_fused_like_stock(data.draw(st.lists(reductions_of(x), min_size=1, max_size=3)))


XARRAY_STEPS = [
    lambda ds: ds.a,
    lambda ds: ds.packed,
    lambda ds: ds.a * ds.b,
    lambda ds: ds.a.where(ds.land),
    lambda ds: ds.b.where(~ds.b.isin([3, 8, 9])),
    lambda ds: ds.a.fillna(0),
    lambda ds: ds.a.fillna(ds.b),
    lambda ds: ds.packed - ds.packed.mean("t"),
    lambda ds: ds.a.transpose("x", "t", "y") * np.cos(ds.y),
    lambda ds: ds.a.isel(t=slice(1, None), x=slice(None, None, 2)),
    lambda ds: ds[["a", "b", "packed"]],
]
XARRAY_REDUCTIONS = [
    *(
        lambda v, dims, ds, n=name: getattr(v, n)(dims)
        for name in ("sum", "mean", "std", "min", "max", "count")
    ),
    lambda v, dims, ds: v.mean(dims, skipna=False),
    lambda v, dims, ds: v.sum(dims, min_count=2),
    lambda v, dims, ds: (v > 5).any(dims),
    lambda v, dims, ds: v.weighted(np.cos(ds.y / 9)).mean(dims),
    lambda v, dims, ds: v.weighted(np.cos(ds.y / 9)).sum(dims),
    lambda v, dims, ds: v.weighted(ds.area).mean(dims),
]


def dataset(store, chunks=((2, 3, 4),) * 3):
    cube = np.where(noise(CUBE.shape, "?"), np.nan, CUBE)
    variables = {"a": cube, "b": noise(CUBE.shape, "u1", 1), "packed": cube.round().astype("f8")}
    ds = xr.Dataset(
        {name: (("t", "y", "x"), v) for name, v in variables.items()}, {"y": np.arange(7.0)}
    )
    ds["land"], ds["area"] = (("y", "x"), noise((7, 8), "?", 4)), ("y", np.arange(1.0, 8))
    encoding = {name: {"chunks": own} for name, own in zip(variables, chunks)}
    encoding["packed"] |= {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -999}
    ds.to_zarr(store, encoding=encoding, consolidated=False)
    return xr.open_zarr(store, consolidated=False)


@fuzzed(
    st.tuples(*[chunk_shapes(3)] * 3),
    st.sampled_from(XARRAY_STEPS),
    st.sampled_from(XARRAY_REDUCTIONS),
    st.lists(st.sampled_from("tyx"), min_size=1, unique=True),
)
def test_random_xarray_code(chunks, step, reduction, dims):
    ds = dataset(zarr.storage.MemoryStore(), chunks)
    result = reduction(step(ds), dims, ds)
    arrays = result.values() if isinstance(result, xr.Dataset) else [result]
    assert_fused_like_stock([array.data for array in arrays], beside="weight")


def test_each_array_is_read_once_however_many_results_use_it(plugin):
    ds = dataset(store := Watched(), [(2, 3, 4), (3, 7, 2), (6, 2, 8)])
    store.reset()
    results = (
        xr.Dataset({"aa": ds.a**2, "ab": ds.a * ds.b, "b": ds.b}).mean("t"),
        ds.a.max(("y", "x")),
        ds.b.sum(),
    )
    dask.compute(*(v.data for v in (*results[0].values(), *results[1:])))
    assert store.passes == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda x: [(x[1:] - x[:-1]).max(0)],
        lambda x: [(x[..., 0] * x[..., 1]).sum(1), x[..., 2].mean()],
        lambda x: [x.T.mean(0), x[::-1].sum(0), x[None].min()],
        lambda x: [(x - np.arange(8)).std((0, 1)), da.average(x, 1, np.arange(7))],
        lambda x: [
            da.histogram(x, 5, (0, 9), weights=x / 2)[0],
            da.einsum("ijk,j->ki", x, np.arange(7.0)),
        ],
    ],
)
def test_uses_of_the_same_chunks_share_them(build):
    array, store = watched(CUBE, (2, 3, 4))
    results = build(da.from_zarr(array))
    assert_fused_like_stock(results)
    store.reset()
    with zo.enable():
        dask.compute(*results)
    assert store.passes == 1


@pytest.mark.parametrize("chunks", [(2, 3, 4), (5, 7, 3)])
def test_a_mask_from_another_array(chunks):
    a, b = (
        da.from_zarr(saved({}, CUBE, (2, 3, 4))),
        da.from_zarr(saved({}, noise(CUBE.shape, "i2", 1), chunks)),
    )
    assert_fused_like_stock(
        [da.histogram(a[b > 0], 5, (0, 9))[0], a[b > 0].mean(), (2 ** b[(b >= 0) & (b < 9)]).sum()]
    )


@pytest.mark.parametrize(("batch", "passes"), [("32 MiB", 1), (256, 2)])
def test_an_anomaly_is_read_once_if_a_task_can_hold_whole_series(
    monkeypatch, plugin, batch, passes
):
    monkeypatch.setattr(
        comparison, "_NEGLIGIBLE", np.inf
    )  # So small an array would be left to stock.
    array, store = watched(CUBE, (2, 3, 4))
    x = da.from_zarr(array)
    with dask.config.set({"zarrops.batch-size": batch}):
        spread = (x - x.mean(0)).std((1, 2)).compute()
    np.testing.assert_allclose(spread, (CUBE - CUBE.mean(0)).std((1, 2)), rtol=1e-6)
    assert store.passes == passes


def test_a_slice_of_a_result_reads_only_its_tiles(plugin):
    array, store = watched(noise((4, 8, 2**16), "u1"), (1, 1, 2**16))
    with dask.config.set({"zarrops.batch-size": "256 KiB"}):
        (da.from_zarr(array).max(0) + 1)[0].compute()
    assert len(store.gets) == 4


def test_equal_results_do_not_share_a_block(plugin):
    def changed_in_place(block):
        block += 1
        return block

    x = da.from_zarr(saved({}, np.ones((4, 4), "u1"), (2, 4)))
    found = dask.compute(x.sum(0).map_blocks(changed_in_place), x.sum(0, keepdims=True))
    assert [array.tolist() for array in found] == [[5] * 4, [[4] * 4]]


def test_an_operand_from_delayed_may_be_masked(plugin):
    x = da.from_zarr(saved({}, np.arange(6), (2,)))
    masked = da.from_delayed(dask.delayed(np.ma.masked_less)(np.arange(6), 3), (6,), int)
    assert (x + masked).sum().compute() == 24
    assert zo.sum(x, weights=masked).compute() == 50


def test_an_infinite_weight_spoils_what_it_does_in_stock():
    x = da.from_zarr(saved({}, np.array([[np.nan, 1], [2, 3]]), (1, 2)))
    weights = np.array([np.inf, 1])
    zeroed = da.where(da.isnan(x), 0, x)
    assert_fused_like_stock([da.einsum("ij,j->i", own, weights) for own in (zeroed, ~da.isnan(x))])


@pytest.mark.filterwarnings("ignore:Increasing number of chunks")
def test_grids_that_cut_across_each_other_are_left_to_stock():
    maps, series = (
        da.from_zarr(zarr.create_array({}, shape=(2048,) * 3, chunks=chunks, dtype="f4"))
        for chunks in [(64, 2048, 2048), (2048, 256, 256)]
    )
    with dask.config.set({"array.chunk-size": "1 GiB"}):
        (report,) = zo.explain((maps * series).sum()).results
    assert not report.fused
    assert "would be decoded" in report.reasons[0]


def test_explain_uses_the_users_words_and_names_what_would_help():
    ds = dataset(zarr.storage.MemoryStore())
    x = ds.a.data

    def sharpen(block, block_info):
        return block

    lazy = (
        ds.a.weighted(ds.y).mean("y"),
        x.map_blocks(sharpen, dtype="c8").std(0),
        da.percentile(x.ravel(), 50),
        da.median(x, 0),
    )
    text = (
        repr(zo.explain(*lazy[1:]))
        + repr(zo.explain(lazy[0]))
        + repr(zo.explain(da.einsum("ijk,ijk,ijk", x, x, x)))
    )
    assert "var: sharpen is not a step" in text
    assert "dask_zarrops.percentile is exact" in text
    assert "dask_zarrops.median" in text
    assert not any(word in text for word in ("einsum", "_pass_extra", "moment", "_agg", "_skip"))
