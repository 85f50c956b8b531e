"""Arrays of the dask-array package, against that package by itself."""

import subprocess
import sys
from importlib.util import find_spec

import dask
import numpy as np
import pytest
from dask._expr import Expr

import dask_zarrops as zo
from dask_zarrops.frontends import dask_array as adapter
from tests.support.arrays import noise, saved

pytestmark = pytest.mark.skipif(not find_spec("dask_array"), reason="dask-array is not installed")
VALUES = noise((24, 10, 12), "f8")
VALUES[3, 4] = np.nan


@pytest.fixture
def dx():
    import dask_array

    return dask_array


@pytest.fixture
def x(dx, tmp_path):
    return dx.from_zarr(saved(tmp_path / "x", VALUES, (5, 4, 12)))


def computed(*results):
    """Return the values under the plugin, and how many times our scans covered the array."""
    with zo.enable(), zo.profile() as measured:
        values = dask.compute(*results) if len(results) > 1 else (results[0].compute(),)
    for ours, theirs in zip(values, dask.compute(*results), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-9)
    return measured.bytes.get("covered", 0) / VALUES.nbytes


JOBS = {
    "max": lambda dx, x: x.max(axis=0),
    "slices": lambda dx, x: x[2:, ::-2, 3].T.sum(axis=1, keepdims=True),
    "steps": lambda dx, x: dx.nanstd(abs(x - 1).astype("f4").rechunk(7), axis=(0, 2), ddof=1),
    "where": lambda dx, x: dx.where(x > 0, x, dx.zeros_like(x)).mean(),
    "a list": lambda dx, x: dx.nanmean(x[[7, 2, 19]], axis=0),
    "joined": lambda dx, x: dx.stack([x, dx.concatenate([x[9:], x[:9]])]).min(axis=(0, 1)),
    "weights": lambda dx, x: (x * np.arange(10)[:, None]).sum(axis=(1, 2)),
    "two stages": lambda dx, x: dx.nanvar(x - dx.nanmean(x, axis=0)[None], axis=1),
    "histogram": lambda dx, x: dx.histogram(x, 7, (-2, 2))[0],
    "any": lambda dx, x: (x > 1).any(axis=2),
    "before an unknown step": lambda dx, x: dx.cumsum(x.mean(axis=0), axis=1),
}


@pytest.mark.parametrize("name", JOBS)
def test_it_fuses(dx, x, name):
    result = JOBS[name](dx, x)
    assert computed(result) > 0
    assert zo.explain(result).results[0].fused


def test_results_share_one_read(x):
    assert computed(x.max(axis=0), x.min(axis=0), x.sum()) == 1


def test_what_follows_an_unknown_step_runs_as_it_would(dx, x):
    result = dx.cumsum(x, axis=0).max() + x.min()
    assert computed(result) == 0
    assert "CumReduction is not a step" in str(zo.explain(result))


def test_an_untested_version_is_left_alone(x, monkeypatch):
    monkeypatch.setattr(adapter, "TESTED_VERSIONS", ("0",))
    monkeypatch.delitem(sys.modules, "xarray", raising=False)
    with pytest.warns(UserWarning, match="has been tested"):
        assert computed(x.max()) == 0


def test_persist_and_disable(x):
    with zo.enable():
        kept = [x.sum(axis=0).persist(), *dask.persist(x.sum(axis=0))]
    assert Expr.simplify.__module__ == "dask._expr"
    for array in kept:
        np.testing.assert_allclose((array[1:] + 1).compute(), VALUES.sum(axis=0)[1:] + 1)


def test_a_store_into_its_own_source(dx, tmp_path):
    array = saved(tmp_path, VALUES, (5, 4, 12))
    x = dx.from_zarr(array)
    with zo.enable():
        dx.store(x - dx.nanmean(x, axis=0), array, lock=False)
    np.testing.assert_allclose(array[:], VALUES - np.nanmean(VALUES, axis=0))


def test_the_functions_read_for_themselves(x):
    with zo.profile() as measured:
        np.testing.assert_allclose(
            zo.median(x[1:] + 1, skipna=True).compute(), np.nanmedian(VALUES[1:] + 1)
        )
    assert measured.chunks["decoded"]


@pytest.mark.slow
def test_under_xarray_and_on_a_cluster(tmp_path):
    """It cannot be turned off again in xarray, so it has a process of its own."""
    code = f"""
import dask, dask_array.xarray, distributed, numpy as np, xarray as xr, dask_zarrops as zo
values = np.random.default_rng(0).random((2, 30, 8))
values[:, 3] = np.nan
data = xr.Dataset({{name: (("t", "y"), own) for name, own in zip("ab", values)}})
data.to_zarr({str(tmp_path)!r}, encoding={{name: {{"chunks": (4, 5)}} for name in "ab"}}, consolidated=False)
dask_array.xarray.register()
ds = xr.open_zarr({str(tmp_path)!r}, consolidated=False)
def check():
    for job in lambda ds: ds.mean("t"), lambda ds: (ds.a.where(ds.b > 0.5) - ds.a.mean("t")).sum("y").max():
        for compute in lambda lazy: lazy.compute(), lambda lazy: dask.compute(lazy)[0]:
            with zo.enable(), zo.profile() as measured:
                xr.testing.assert_allclose(compute(job(ds)), job(data))
            assert measured.bytes["covered"] and zo.explain(job(ds)).results[0].fused
check()
with distributed.Client(n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None):
    check()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
