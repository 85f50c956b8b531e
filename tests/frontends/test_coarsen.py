import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import strategies as st

import dask_zarrops as zo
from tests.support.arrays import assert_same, noise, regions, saved, stored_arrays
from tests.support.blocks import assert_read_like_stock
from tests.support.chains import assert_fused_like_stock
from tests.support.fuzzing import fuzzed

REDUCTIONS = [np.mean, np.sum, np.min, np.max, np.nanmean, np.nansum, np.nanmin, np.nanmax, da.mean]
DATA = noise((24, 30), "u2")


@pytest.fixture
def x():
    return da.from_zarr(saved({}, DATA, (4, 6)))


@fuzzed(
    stored_arrays(
        ["?", "u1", "i1", "u2", "i4", "u8", "i8", "f4", "f8"], ["zstd", "sharded"], wild=False
    ),
    st.data(),
    examples=4,
)
def test_random_coarsenings(stored, data):
    values, array = stored
    if values.dtype.kind == "f":
        array[...] = np.where(noise(values.shape, "?", 3), np.nan, values)
    x = da.from_zarr(array)
    x = data.draw(st.sampled_from([x, x, x[::-1], x.T, x.map_blocks(np.sort)]))
    for _ in range(data.draw(st.integers(1, 2))):
        factors = {axis: data.draw(st.integers(1, min(4, n))) for axis, n in enumerate(x.shape)}
        trims = any(n % factors[axis] for axis, n in enumerate(x.shape)) or data.draw(st.booleans())
        x = da.coarsen(data.draw(st.sampled_from(REDUCTIONS)), x, factors, trim_excess=trims)
        later = data.draw(
            st.sampled_from([x, x.rechunk(3), x.rechunk(-1), x[data.draw(regions(x.shape))]])
        )
        x = later if later.size and 0 not in sum(later.chunks, ()) else x
    assert zo.explain(x).results[0].coarsenings
    assert_read_like_stock(x, rtol=2e-6 if values.dtype == "f4" else 1e-14)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
@pytest.mark.parametrize("factor", [1, 2, 16, 17, 300])
def test_extreme_integers_give_numpys_very_values(dtype, factor):
    limits = (False, True) if dtype == "?" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = np.array(limits, dtype).repeat(factor * factor).reshape(2 * factor, factor)
    x, factors = da.from_zarr(saved({}, values, values.shape)), {0: factor, 1: factor}
    for results in ([np.sum], [np.mean] * (dtype[-1] != "8"), [np.min, np.max]):
        assert_read_like_stock(*(da.coarsen(own, x, dict(factors)) for own in results))
    assert_read_like_stock(da.coarsen(np.sum, x, factors, dtype="u1"))


def test_a_level_of_a_pyramid_is_one_task_for_each_chunk_written(x, tmp_path, plugin):
    level = da.coarsen(np.mean, x, {0: 2, 1: 2}).astype("u2").rechunk((4, 6))
    lazy = level.to_zarr(tmp_path / "a", compute=False)
    (report,) = zo.explain(lazy).results
    assert (report.fused, report.reasons, report.tasks_after) == (True, (), 1 + 2 * 9)
    with zo.profile() as measured:
        lazy.compute()
    assert (measured.chunks["decoded"], measured.chunks["written"]) == (30, 9)
    assert_same(
        zarr.open_array(tmp_path / "a")[:], DATA.reshape(12, 2, 15, 2).mean((1, 3)).astype("u2")
    )


@pytest.mark.parametrize("fill", [7, np.nan])
def test_absent_chunks(fill):
    array = zarr.create_array({}, shape=(24, 30), chunks=(4, 6), dtype="f4", fill_value=fill)
    array[5:9, 7] = 1
    for reduction in (np.nansum, np.nanmean, np.max):
        assert_read_like_stock(
            da.coarsen(reduction, da.from_zarr(array), {0: 2, 1: 3})[::2], rtol=1e-6
        )


def test_other_blocks_and_reductions_get_stocks_function(x):
    assert_read_like_stock(da.coarsen(np.mean, da.ma.masked_greater(x, 9), {0: 2}))
    assert_read_like_stock(da.coarsen(np.mean, x.astype("f2"), {0: 2}))
    lazy = da.coarsen(np.median, x, {0: 2})
    assert_read_like_stock(lazy)
    assert "only mean, sum" in repr(zo.explain(lazy))


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize("method", ["mean", "sum", "min", "max"])
@pytest.mark.parametrize(
    ("boundary", "side"), [("trim", "left"), ("trim", "right"), ("pad", "left")]
)
def test_xarray(tmp_path, dtype, method, boundary, side):
    values = DATA if dtype == "u2" else np.where(DATA > 15, np.nan, DATA).astype(dtype)
    xr.Dataset({"v": (("y", "x"), values)}).chunk(y=10, x=12).to_zarr(tmp_path, consolidated=False)
    windows = xr.open_zarr(tmp_path, consolidated=False).v.coarsen(
        y=5, x=4, boundary=boundary, side=side
    )
    takes_skipna = not xr.__version__.startswith("2026.9.")  # That release raises a TypeError.
    for options in ({}, {"skipna": False})[: 1 + takes_skipna]:
        lazy = getattr(windows, method)(**options).data
        (report,) = zo.explain(lazy).results
        assert (bool(report.coarsenings), report.reasons) == (True, ())
        assert assert_read_like_stock(lazy, rtol=1e-6).seconds["kernel"] > 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Stock's, of windows that are all NaN.
@pytest.mark.parametrize("method", ["mean", "sum", "min", "max"])
@pytest.mark.parametrize(("boundary", "windows"), [("exact", {"x": 3}), ("pad", {"y": 5, "x": 4})])
def test_xarrays_coarsening_is_a_step_before_a_reduction(method, boundary, windows):
    values = np.where(DATA % 3, DATA, np.nan)
    field = xr.DataArray(da.from_zarr(saved({}, values, (10, 12))), dims=["y", "x"])
    coarse = getattr(field.coarsen(windows, boundary=boundary), method)()
    assert_fused_like_stock([coarse.std("y").data])


@pytest.mark.parametrize("chunks", [(24, 30), (1, 30), (4, 30), (4, 6)])
@pytest.mark.parametrize(
    "shape", [(12, 2, 30), (2, 12, 30), (24, 5, 6), (6, 4, 5, 6), (24, 2, 3, 5)]
)
def test_only_axes_that_a_reshape_has_split_off_are_taken_for_windows(plugin, chunks, shape):
    x = da.from_zarr(saved({}, DATA, chunks)).reshape(shape)
    for axes in (0, 1, -1, (1, -1), (0, -1)):
        expected = DATA.reshape(shape).max(axes).sum(0)
        assert_same(np.asarray(x.max(axes).sum(0).compute()), np.asarray(expected))
