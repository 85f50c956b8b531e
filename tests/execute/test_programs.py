"""Whole scans as compiled programs, against stock Dask on real stores."""

import shutil
from contextlib import contextmanager, nullcontext

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import dask_zarrops as zo
from dask_zarrops import metrics
from dask_zarrops.storage.loops.compiled import CompiledLoop
from tests.support.chains import assert_fused_like_stock
from tests.support.fuzzing import programs_for_all

SHAPE, CHUNKS = (100, 10, 40), (7, 6, 16)


@contextmanager
def by_programs():
    before = metrics.process_totals()[1].get("programs", 0)
    with programs_for_all():
        yield
    assert metrics.process_totals()[1].get("programs", 0) > before


def saved(path, has_gaps=False, **encoding):
    values = np.random.default_rng(0).normal(size=(2, *SHAPE))
    values[:, 20:23, 1], values[:, :, 2, 3:9] = np.nan, np.nan
    days = {"time": pd.date_range("2001", periods=SHAPE[0]), "lat": np.linspace(-60, 60, 10)}
    fields = {name: (("time", "lat", "lon"), own) for name, own in zip("uv", values)}
    encodings = {name: {"chunks": CHUNKS, **encoding} for name in fields}
    xr.Dataset(fields, days).to_zarr(path, encoding=encodings, consolidated=False, zarr_format=3)
    if has_gaps:
        shutil.rmtree(path / "u/c/3")
        for lost in ("0/0/0", "5/1/2", "14/0/1"):
            (path / "u/c" / lost).unlink()
    return xr.open_zarr(path, consolidated=False)


JOBS = {
    "mean": lambda ds: ds.u.mean("time"),
    "of a crop": lambda ds: ds.u[3:-5, 1:, 5:37].max("time"),
    "of one latitude": lambda ds: ds.u.isel(lat=7).mean("time"),
    "backwards": lambda ds: ds.u[:, ::-1, ::2].max("time"),
    "rows": lambda ds: abs(ds.u).max(["lat", "lon"]),
    "weighted": lambda ds: ds.u.weighted(np.cos(np.deg2rad(ds.lat))).mean(["lat", "lon"]),
    "masked": lambda ds: ds.u.where(ds.v > 0).mean("time"),
    "two arrays": lambda ds: (ds.u * ds.v).std("lon"),
    "differences": lambda ds: ds.u.diff("time").std("time"),
    "groups": lambda ds: ds.u.groupby("time.dayofweek").mean(),
    "anomaly": lambda ds: (ds.u.groupby("time.month") - ds.u.groupby("time.month").mean()).std(
        "time"
    ),
    "rolling": lambda ds: ds.u.rolling(time=9, min_periods=2).mean().max("time"),
    "centred, cropped": lambda ds: ds.u.rolling(time=9, center=True).mean()[30:, 2:].max("time"),
    "rolling, kept": lambda ds: ds.u.rolling(time=9).mean().max("lon"),
    "rolling, by group": lambda ds: ds.u.rolling(time=9).mean().groupby("time.month").max(),
    "rolling along lat": lambda ds: ds.u.rolling(lat=3).mean().max("time"),
    "rolling spread": lambda ds: ds.u.rolling(time=9).std().max("time"),
    "rolling, less a map": lambda ds: (ds.u.rolling(time=9).mean() - ds.v.mean("time")).max("time"),
    "cumsum": lambda ds: (ds.u.cumsum("time") * 2).max("time"),
    "ffill": lambda ds: ds.u.ffill("time").mean("time"),
}


@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("name", JOBS)
def test_jobs(tmp_path, name, has_gaps):
    pytest.importorskip("bottleneck" if name == "ffill" else "flox")
    result = JOBS[name](saved(tmp_path, has_gaps)).data
    with by_programs(), dask.config.set({"zarrops.batch-size": "64 KiB"}):
        assert_fused_like_stock([result], decodes_as_explained=True)


@pytest.mark.parametrize("name", ["mean", "rolling"])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -999},
        {"shards": (28, 12, 32)},
        {"filters": [zarr.codecs.TransposeCodec(order=(2, 0, 1))]},
        {"serializer": zarr.codecs.BytesCodec(endian="big")},
    ],
    ids=["packed", "sharded", "transposed", "big-endian"],
)
def test_encodings(tmp_path, name, encoding):
    result = JOBS[name](saved(tmp_path, **encoding)).data
    with by_programs():
        assert_fused_like_stock([result])


def test_the_read_loop_runs_it_and_names_a_damaged_chunk(tmp_path, monkeypatch):
    monkeypatch.delattr(CompiledLoop, "blocks")
    saved(tmp_path)
    x = da.from_zarr(tmp_path / "u")
    with by_programs(), zo.enable():
        np.testing.assert_array_equal(x.max(axis=0), zarr.open_array(tmp_path / "u")[:].max(axis=0))
        (tmp_path / "u/c/4/1/1").write_bytes(b"not a chunk")
        with pytest.raises(zo.ChunkError, match="c/4/1/1"):
            x.max(axis=0).compute()


def test_a_rolling_mean_has_the_same_bits_with_and_without_a_program(tmp_path):
    rolled = saved(tmp_path).u.rolling(time=9).mean()
    with zo.enable():
        plain = rolled.max("time").values
        with by_programs():
            np.testing.assert_array_equal(rolled.max("time").values, plain)


def test_a_step_that_no_program_has_is_left_to_numpy(tmp_path):
    result = (abs(saved(tmp_path).u) ** 0.7).round(2).mean("time").data
    before = metrics.process_totals()[1].get("programs", 0)
    with programs_for_all():
        assert_fused_like_stock([result])
    assert metrics.process_totals()[1].get("programs", 0) == before


@pytest.mark.parametrize("programs", [programs_for_all, nullcontext])
def test_the_square_of_a_mask_is_a_number(tmp_path, programs):
    values = np.random.default_rng(0).normal(size=(1000, 600))
    x = da.from_zarr(zarr.create_array(tmp_path, data=values, chunks=(500, 600)))
    with programs():
        assert_fused_like_stock([((x > 0) ** 2 + (x > -1) ** 2).sum()])


def test_rolling_over_a_few_lines(tmp_path):
    values = np.random.default_rng(0).normal(size=(64, 6))
    x = da.from_zarr(zarr.create_array(tmp_path, data=values, chunks=(16, 3)))
    with by_programs():
        assert_fused_like_stock(
            [xr.DataArray(x, dims=("t", "y")).rolling(t=5).mean().mean("t").data]
        )
