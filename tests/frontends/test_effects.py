"""A function that may write to the array that a graph reads gets stock's values."""

import operator
import os

import dask
import dask.array as da
import numba
import numpy as np
import pytest
import scipy.ndimage
import xarray as xr
import zarr

import dask_zarrops as zo
from tests.support.arrays import saved

VALUES = np.arange(64.0) ** 2


def span_of(block_info):
    return slice(*block_info[0]["array-location"][0])


def by_a_closure(target):
    def put(block, block_info=None):
        target[span_of(block_info)] = block
        return block

    return put


def by_a_path_from_the_environment(_):
    def put(block, block_info=None):
        zarr.open_array(os.environ["TARGET"])[span_of(block_info)] = block
        return block

    return put


def by_an_import(_):
    def put(block, block_info=None):
        import os

        import zarr

        zarr.open_array(os.environ["TARGET"])[span_of(block_info)] = block
        return block

    return put


def disguised_as_numpys(target):
    def put(block, block_info=None):
        operator.setitem(target, span_of(block_info), block)
        return block

    put.__module__ = "numpy"
    return put


def through_numba(target):
    def put(block, span):
        target[span] = block

    compiled = numba.jit(put, forceobj=True)
    return lambda block, block_info=None: compiled(block, span_of(block_info)) or block


class ByAnObject:
    def __init__(self, target):
        self.put = target.__setitem__

    def __call__(self, block, block_info=None):
        self.put(span_of(block_info), block)
        return block


@pytest.mark.parametrize(
    "writer",
    [
        *(by_a_closure, by_a_path_from_the_environment, by_an_import),
        *(disguised_as_numpys, through_numba, ByAnObject),
    ],
)
@pytest.mark.parametrize(
    "change",
    [
        lambda x: (x - x.mean())[::-1],
        lambda x: (x / (x - x.min()).max())[::-1],
        lambda x: x.rechunk(-1)[::-1].rechunk(8),
    ],
)
def test_changing_a_source_in_place(tmp_path, monkeypatch, writer, change, plugin):
    target = saved(tmp_path, VALUES, (8,))
    monkeypatch.setenv("TARGET", str(tmp_path))
    expected = change(da.from_array(VALUES, 8)).compute()
    lazy = change(da.from_zarr(target)).map_blocks(writer(target), meta=VALUES[:0])
    with zo.profile() as measured:
        lazy.compute(scheduler="sync")
    np.testing.assert_allclose(target[:], expected)
    assert measured.chunks["decoded"] == 8


@pytest.mark.parametrize(
    "handle", [dask.delayed, lambda target: dask.delayed(zarr.open_array)(target.store)]
)
def test_a_target_that_reaches_the_function_through_the_graph(tmp_path, handle, plugin):
    def put(block, target, block_info=None):
        target[span_of(block_info)] = block
        return block

    target = saved(tmp_path, VALUES, (8,))
    x = da.from_zarr(target)
    (x - x.mean())[::-1].map_blocks(put, handle(target), meta=VALUES[:0]).compute(scheduler="sync")
    np.testing.assert_allclose(target[:], (VALUES - VALUES.mean())[::-1])


def test_a_second_scan_does_not_follow_a_function_that_may_write(tmp_path, plugin):
    target = saved(tmp_path, VALUES, (8,))
    x = da.from_zarr(target)
    wiped = x.mean().map_blocks(lambda mean: target.__setitem__(..., 0) or mean, meta=x._meta)
    spread = (x - x.mean()).max()
    assert "may write to its array" in repr(zo.explain(wiped, spread))
    assert dask.compute(wiped, spread, scheduler="sync")[1] == VALUES.max() - VALUES.mean()


def test_a_function_that_waits_for_every_scan_stops_none(tmp_path):
    x = da.from_zarr(saved(tmp_path, VALUES, (8,)))
    logged = (x - x.mean()).max().map_blocks(lambda value: os.getpid() and value, meta=x._meta)
    assert len(zo.explain(logged).results[0].scans) == 2


@pytest.mark.parametrize(
    "function",
    [
        np.sort,
        lambda block: np.tanh(block) * 2,
        scipy.ndimage.laplace,
        numba.njit(lambda block: block + 1),
    ],
)
def test_a_function_that_can_reach_no_store_does_not_stop_a_second_read(tmp_path, function):
    x = da.from_zarr(saved(tmp_path, VALUES, (8,)))
    assert zo.explain((x - x.mean()).map_blocks(function)).results[0].reads_again


@pytest.mark.parametrize(
    "step",
    [
        lambda a: a.fillna(0),
        lambda a: np.exp(a).cumsum("t"),
        lambda a: a.rolling(t=3).mean(),
        lambda a: a.interp(t=[0.5, 9.5]),
        lambda a: a.sortby("t", ascending=False),
        lambda a: a.where(a > 0).to_dataset().to_zarr({}, compute=False, consolidated=False),
    ],
)
def test_xarrays_own_steps_do_not_stop_a_second_read(tmp_path, step):
    dataset = xr.Dataset({"v": (("t", "x"), VALUES.reshape(16, 4))}, {"t": np.arange(16.0)})
    dataset.chunk(t=4).to_zarr(tmp_path)
    v = xr.open_zarr(tmp_path).v
    result = step((v - v.mean()).rename("v"))
    assert "may write" not in repr(zo.explain(getattr(result, "data", result)))
