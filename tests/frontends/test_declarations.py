"""What a graph declares, or passes to a known function, never changes a result."""

import operator
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import strategies as st

import dask_zarrops as zo
from tests.support.arrays import assert_same, noise, saved, stored_arrays
from tests.support.chains import assert_fused_like_stock
from tests.support.fuzzing import fuzzed

DATA = noise((12, 10), "f4")
LIES = {
    "wider": lambda y: y.map_blocks(lambda block: block * np.float64(0.3), meta=y._meta),
    "narrower": lambda y: y.map_blocks(lambda block: block.astype("i1"), meta=y._meta),
    "a ufunc": lambda y: y.map_blocks(np.multiply, np.float64(0.3), meta=y._meta),
    "swapped": lambda y: y.map_blocks(lambda block: block.astype(">f8"), meta=y._meta),
    "one value": lambda y: y.map_blocks(np.max, keepdims=True, meta=y._meta),
    "a number": lambda y: y.map_blocks(lambda block: block.size / 7, meta=y._meta),
    "masked": lambda y: y.map_blocks(np.ma.masked_greater, 9, meta=y._meta),
    "delayed": lambda y: da.from_delayed(dask.delayed(np.full)(y.shape, 0.3), y.shape, y.dtype),
    "relabelled": lambda y: da.Array(
        (y / 7).astype("f8").dask, (y / 7).astype("f8").name, y.chunks, "f4"
    ),
}
AFTER_A_LIE = [
    lambda y: y,
    lambda y: y.persist(),
    lambda y: y[[0] * len(y)].rechunk(y.chunks) if y.ndim else y,
    lambda y: y.max(axis=0),
    lambda y: -y,
]
ENDS = [
    lambda x: x.max(),
    lambda x: x.min(axis=0),
    lambda x: x.sum(axis=-1),
    lambda x: x.std(),
    lambda x: da.histogram(x, 5, (-20, 20))[0],
    lambda x: da.median(x, axis=0),
    lambda x: da.unique(x),
]


@pytest.fixture
def x():
    return da.from_zarr(saved({}, DATA, (4, 5)))


@pytest.fixture(params=[0, "32 MiB"], ids=["compiled", "generic"])
def either_kernels(request):
    with dask.config.set({"zarrops.min-compile-size": request.param}):
        yield


def assert_as_stock(lazy, expected=None):
    expected = lazy.compute() if expected is None else expected
    with zo.enable():
        found = lazy.compute()
    assert (type(found), found.dtype, found.shape) == (
        type(expected),
        expected.dtype,
        expected.shape,
    )
    assert_same(np.ma.getmaskarray(found), np.ma.getmaskarray(expected))
    np.testing.assert_allclose(np.ma.filled(found, 0), np.ma.filled(expected, 0), 1e-5, 1e-4)


def reasons_for(lazy):
    return " ".join(zo.explain(lazy).results[0].reasons)


@pytest.mark.filterwarnings("ignore")
@fuzzed(stored_arrays(["u1", "i2", "f4"], ["zstd"], wild=False), st.data(), examples=3)
def test_random_wrong_declarations(stored, data):
    values, array = stored
    x = da.from_zarr(array)
    y = data.draw(st.sampled_from([x, da.from_array(values[::-1], x.chunks), x[0]]))
    lie, step = data.draw(st.sampled_from(sorted(LIES))), data.draw(st.sampled_from(AFTER_A_LIE))
    combine, end = (
        data.draw(st.sampled_from([np.add, np.maximum])),
        data.draw(st.sampled_from(ENDS)),
    )
    try:
        lazy = end(combine(x, step(LIES[lie](y))))
        expected = lazy.compute(scheduler="sync", optimize_graph=False)
    except (ValueError, TypeError, IndexError, AttributeError):  # Stock has no answer to keep.
        return
    assert_as_stock(lazy, expected)


@pytest.mark.parametrize("lie", sorted(LIES.keys() - {"delayed"}))
def test_an_operand_that_is_not_as_declared(x, lie, either_kernels):
    lazy = (x - LIES[lie](da.from_array(DATA[::-1], (4, 5)))).max(axis=0)
    assert "may not be what they declare" in reasons_for(lazy)
    assert_as_stock(lazy)


@pytest.mark.parametrize(
    "operand",
    [
        lambda x: x.mean(axis=0),
        lambda x: da.median(x, axis=0),
        lambda x: da.cos(da.linspace(0, 1, 10, chunks=5)),
        lambda x: da.random.default_rng(0).random(10, chunks=5),
        lambda x: da.from_array(DATA[0], 5, asarray=False, lock=True),
        lambda x: x.max(axis=0)[[3, 1, 1, 0, 9, 2, 2, 2, 5, 4]].rechunk(5),
        lambda x: x.std(axis=0).persist(),
        lambda x: zo.mean(x, axis=0).rechunk(5),
        lambda x: xr.DataArray(x).weighted(xr.DataArray(np.arange(12.0))).mean("dim_0").data,
    ],
)
def test_an_operand_that_is_proved_is_still_fused(x, operand):
    assert_fused_like_stock([(x - operand(x)).max(axis=1)], of_singles=True)


@pytest.mark.parametrize(
    "operand",
    [
        lambda y: y.map_blocks(np.median, axis=0, keepdims=True, dtype="f4"),
        lambda y: da.Array({("cut", 0): (operator.getitem, DATA, 0)}, "cut", ((10,),), "i4"),
    ],
)
def test_a_known_function_does_not_prove_a_declaration(x, operand):
    assert_as_stock((x - operand(da.from_array(DATA, (4, 5)))).max())


def test_the_functions_never_take_a_wrong_declaration_into_a_kernel(x, either_kernels):
    weights = da.from_array(np.arange(10, dtype="i8"), 5).map_blocks(np.copy, dtype="f4")
    assert zo.sum(x, weights=weights).compute() == pytest.approx((DATA * np.arange(10)).sum())
    with pytest.raises(TypeError, match="declares dtype int32"):
        zo.sum(x, weights=x[0].map_blocks(lambda row: row + 0.25, dtype="i4")).compute()


def reduced(x, chunk=np.sum, aggregate=np.sum, **options):
    return da.reduction(x, chunk, aggregate, **{"dtype": "f8", "split_every": 2, **options})


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda x: reduced(x, aggregate=partial(np.sum, initial=5)), "not one that can be fused"),
        (lambda x: reduced(x, combine=partial(np.sum, initial=5)), "not one that can be fused"),
        (lambda x: reduced(x, chunk=partial(np.sum, initial=5)), "not one that can be fused"),
        (lambda x: reduced(x, aggregate=partial(np.sum, where=False)), "not one that can be fused"),
        (lambda x: x.astype(">f4").max(axis=0), "astype gives >f4 values"),
        (
            lambda x: (x.reshape(-1, 1) + da.ones((120, 3), chunks=(40, 3))).sum(),
            "reshaped or masked",
        ),
        (
            lambda x: da.blockwise(np.add, "ij", x[:4, :4], "ij", x[:4, :4], "ji", dtype="f4").max(
                0
            ),
            "pairs its blocks otherwise than their elements",
        ),
        (
            lambda x: da.blockwise(np.add, "ij", x[:4, :4], "ij", x[0, :4], "i", dtype="f4").max(0),
            "pairs its blocks otherwise than their elements",
        ),
    ],
)
def test_arguments_that_are_not_reproduced(x, build, reason):
    assert reason in reasons_for(build(x))
    assert_as_stock(build(x))


def test_isin_of_values_that_are_wrongly_said_to_be_unique(x):
    assert_as_stock(da.isin(x.round(), np.arange(-30.0, 30, 2), assume_unique=True).sum())


def test_blocks_keep_the_byte_order_that_was_asked_for(x):
    assert_as_stock(x.astype(">f4").view("u1"))


def test_a_constant_block_wraps_round_as_an_array_does():
    x = da.from_zarr(saved({}, np.uint8([[5, 6]]), (1, 1)))
    assert_as_stock(da.concatenate([x, da.zeros_like(x)]) - 1)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda m: zo.sum(m),
        lambda m: zo.mean(m, axis=0),
        lambda m: zo.var(m, axis=1),
        lambda m: zo.max(m, axis=1) == zo.min(m, axis=1),
        lambda m: zo.sum(np.ones((300, 200)), weights=m),
        lambda m: zo.sum(np.ones((300, 200)), where=m),
        lambda m: zo.histogram(m, 2, (0, 1))[0],
        lambda m: zo.value_counts(m)[1],
        lambda m: zo.median(m, axis=0, method="lower").astype(int),
        lambda m: zo.groupby(m, np.arange(200) // 50).sum(),
        lambda m: zo.groupby(np.ones((300, 200)), m).count(),
        lambda m: zo.summarize(m).mean,
    ],
)
def test_true_counts_once_however_it_is_stored(tmp_path, statistic, either_kernels):
    stored = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 255, 255]), (300, 200))
    stored[:100] = 255
    expected = statistic(stored != 0).compute()
    for mask in (stored.view(bool), saved(tmp_path, stored.view(bool), (150, 200))):
        np.testing.assert_allclose(statistic(mask).compute(), expected, 1e-12)


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_huge_equal_values_do_not_vary(axis, either_kernels):
    huge = saved({}, np.full((64, 512), 2.0**600), (32, 256))
    assert not zo.var(huge, axis).compute().any()
    assert not zo.groupby(huge, np.arange(512) // 128).var().compute().any()
