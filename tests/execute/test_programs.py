"""Whole scans as compiled programs, against stock Dask on real stores."""

import gc
import shutil
import tempfile
import tracemalloc
from contextlib import contextmanager, nullcontext
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops import metrics
from dask_zarrops.execute.scans import feeding
from dask_zarrops.execute.scans.programs import routines, streams
from dask_zarrops.plan.nodes.reduce import Reduce
from dask_zarrops.planner import windows
from dask_zarrops.storage.loops.windows import WindowChunks
from tests.support.chains import assert_fused_like_stock
from tests.support.fuzzing import fuzzed, programs_for_all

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
    "anomaly": lambda ds: anomaly(ds.u).std("time"),
    "rolling": lambda ds: ds.u.rolling(time=9, min_periods=2).mean().max("time"),
    "centred, cropped": lambda ds: ds.u.rolling(time=9, center=True).mean()[30:, 2:].max("time"),
    "rolling, kept": lambda ds: ds.u.rolling(time=9).mean().max("lon"),
    "rolling, by group": lambda ds: ds.u.rolling(time=9).mean().groupby("time.month").max(),
    "rolling along lat": lambda ds: ds.u.rolling(lat=3).mean().max("time"),
    "rolling spread": lambda ds: ds.u.rolling(time=9).std().max("time"),
    "rolling, less a map": lambda ds: (ds.u.rolling(time=9).mean() - ds.v.mean("time")).max("time"),
    "cumsum": lambda ds: (ds.u.cumsum("time") * 2).max("time"),
    "ffill": lambda ds: ds.u.ffill("time").mean("time"),
    "rolling anomaly": lambda ds: anomaly(ds.u).rolling(time=9).mean().max("time"),
    "a stored map": lambda ds: ds.u.where(ds.v.isel(time=3) > 0).mean("time"),
}
NOT_IN_ROUTINES = {"backwards", "differences", "rolling along lat", "rolling, less a map"}

NESTED = {
    "of a mean": lambda u, v: da.nanmean(u, axis=2).max(axis=0),
    "of a spread": lambda u, v: da.nanstd(u * v, axis=(1, 2), ddof=1).max(),
    "of a maximum": lambda u, v: da.nanmax(u, axis=1).sum(axis=0),
    "of a count": lambda u, v: (u > v).sum(axis=2).max(axis=1),
    "of any": lambda u, v: (u > 2).any(axis=2).sum(axis=0),
    "less its mean": lambda u, v: da.nanstd(u - da.nanmean(u, axis=2, keepdims=True), axis=0),
    "of a crop": lambda u, v: da.nanmean(u[:, 1:9, 3:37], axis=2)[5:-8, 2:].max(axis=0),
    "of one row": lambda u, v: da.nanmean(u, axis=2)[:, 4].max(),
    "weighted": lambda u, v: da.nansum(u * np.arange(40, dtype="f4"), axis=2).max(axis=0),
    "eddies": lambda u, v: da.nanmean(
        (u - da.nanmean(u, axis=2)[..., None]) * (v - da.nanmean(v, axis=2)[..., None]), axis=2
    ).mean(axis=0),
}


def anomaly(array):
    return array.groupby("time.month") - array.groupby("time.month").mean()


@pytest.fixture
def without_python(monkeypatch):
    """Only a routine can then read a program's windows. A padding has nothing to read."""

    def blocks_in(box, inputs, *others):
        assert not inputs
        return feeding.blocks_in(box, inputs, *others)

    monkeypatch.setattr(streams, "blocks_in", blocks_in)


@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("name", JOBS)
def test_jobs(tmp_path, name, has_gaps, request):
    if name not in NOT_IN_ROUTINES:
        request.getfixturevalue("without_python")
    pytest.importorskip("bottleneck" if name == "ffill" else "flox")
    result = JOBS[name](saved(tmp_path, has_gaps)).data
    with by_programs(), dask.config.set({"zarrops.batch-size": "64 KiB"}):
        assert_fused_like_stock([result], decodes_as_explained=True)


@pytest.mark.parametrize("has_gaps", [False, True])
@pytest.mark.parametrize("name", NESTED)
def test_nested_reductions(tmp_path, name, has_gaps, monkeypatch, without_python):
    saved(tmp_path, has_gaps, dtype="f4")
    result = NESTED[name](da.from_zarr(tmp_path / "u"), da.from_zarr(tmp_path / "v"))
    if not has_gaps:  # The reader evaluates a node where its chunks are absent.
        monkeypatch.setattr(Reduce, "evaluate", None)
    with by_programs(), dask.config.set({"zarrops.batch-size": "128 KiB"}):
        assert_fused_like_stock([result], decodes_as_explained=True)


@pytest.mark.parametrize("most", [1, 7])
@pytest.mark.parametrize("name", ["two arrays", "a stored map", "rolling"])
def test_windows_that_are_listed_a_few_at_a_time(tmp_path, name, most, monkeypatch, without_python):
    monkeypatch.setattr(windows, "_CACHED_BYTES", 1)
    monkeypatch.setattr(routines, "MAX_RUN", most)
    result = JOBS[name](saved(tmp_path, has_gaps=True)).data
    with by_programs():
        assert_fused_like_stock([result], decodes_as_explained=True)


def test_variables_of_one_netcdf_file(tmp_path, without_python):
    encoding = {name: {"chunksizes": CHUNKS, "zlib": True, "dtype": "f4"} for name in "uv"}
    ds = saved(tmp_path / "zarr").drop_encoding()
    ds.to_netcdf(tmp_path / "uv.nc", engine="h5netcdf", encoding=encoding)
    with xr.open_dataset(
        tmp_path / "uv.nc", engine="h5netcdf", chunks={"time": 28, "lat": -1, "lon": -1}
    ) as ds:
        for result in (ds.u - ds.v).max("time"), (ds.u - ds.v.max("lon")).max("time"):
            with by_programs():
                assert_fused_like_stock([result.data])


def test_arrays_with_different_chunks(tmp_path, without_python):
    values = np.random.default_rng(0).normal(size=SHAPE)
    u, v = (
        da.from_zarr(zarr.create_array(tmp_path / str(n), data=values + n, chunks=chunks))
        for n, chunks in enumerate([CHUNKS, (20, 3, 40)])
    )
    with by_programs():
        assert_fused_like_stock([(u * v)[3:].sum(axis=0)], decodes_as_explained=True)


def _drawn_array(draw, path, shape):
    """Whole numbers and NaN, with some chunks absent, in any order of axes."""
    values = np.random.default_rng(draw(st.integers(0, 9))).integers(0, 9, shape).astype("f4")
    values[values == 8] = np.nan
    values[: draw(st.integers(0, 6)), : draw(st.integers(0, 9))] = 3
    chunks = tuple(draw(st.integers(2, length)) for length in shape)
    array = zarr.create_array(
        path,
        data=values,
        chunks=chunks,
        shards=draw(st.sampled_from([None, tuple(2 * length for length in chunks)])),
        fill_value=3,
        filters=[zarr.codecs.TransposeCodec(order=draw(st.permutations(range(len(shape)))))],
    )
    return da.from_zarr(array)


@fuzzed(st.data())
def test_any_nesting_of_reductions(data):
    draw, reductions = data.draw, st.sampled_from([da.nansum, da.nanmax, da.min, da.count_nonzero])
    with tempfile.TemporaryDirectory() as folder, programs_for_all():
        x, other = (_drawn_array(draw, Path(folder, name), (12, 9, 10)) for name in "xy")
        x = draw(st.sampled_from([x, x * other, x + other[4], (x - other)[3:, 1:-2, 2:]]))
        for _ in range(draw(st.integers(0, 3))):
            axis = draw(st.integers(0, x.ndim - 1))
            reduced = draw(reductions)(x, axis)
            x = reduced if x.ndim > 1 and draw(st.booleans()) else x - da.expand_dims(reduced, axis)
        result = draw(reductions)(x, draw(st.integers(0, x.ndim - 1)))
        assert_fused_like_stock([result], may_refuse=True, decodes_as_explained=True)


def test_a_routines_buffers_are_freed_with_its_task(tmp_path, without_python):
    values = np.random.default_rng(0).normal(size=(8, 500, 500)).astype("f4")
    x = da.from_zarr(zarr.create_array(tmp_path, data=values, chunks=(1, 500, 500)))
    result = (x - x.mean(axis=2, keepdims=True)).max()
    with by_programs(), zo.enable():
        result.compute()
        gc.disable()
        tracemalloc.start()
        try:
            result.compute()
            assert tracemalloc.get_traced_memory()[0] < values[0].nbytes
        finally:
            tracemalloc.stop()
            gc.enable()


def _peak_bytes(result):
    with dask.config.set({"zarrops.min-compile-size": 0}, scheduler="sync"), zo.enable():
        result.compute()
        tracemalloc.start()
        try:
            result.compute()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def test_a_running_total_over_many_arrays_holds_one_at_a_time(tmp_path, without_python):
    values = np.ones((8, 200, 700), "f4")
    arrays = [
        da.from_zarr(zarr.create_array(tmp_path / str(n), data=values, chunks=values.shape))
        for n in range(12)
    ]
    assert _peak_bytes(da.concatenate(arrays).cumsum(axis=0).max(axis=0)) < 10 * values.nbytes


def test_a_nested_spread_of_few_values_takes_little_memory(tmp_path):
    values = np.ones((2, 1000, 1000), "f4")
    x = da.from_zarr(zarr.create_array(tmp_path, data=values, chunks=values.shape))
    assert _peak_bytes(x.std(axis=0).max()) < 6 * values.nbytes


def test_a_nested_reduction_does_not_fill_in_absent_windows(tmp_path, monkeypatch, without_python):
    array = zarr.create_array(
        tmp_path, shape=(6, 1000, 1000), chunks=(1, 1000, 1000), dtype="f4", fill_value=2
    )
    array[3] = 5
    monkeypatch.delattr(WindowChunks, "complete")
    with by_programs(), zo.enable(), zo.profile() as measured:
        assert da.from_zarr(array).max(axis=2).sum().compute() == 1000 * (5 * 2 + 5)
    assert (measured.chunks["decoded"], measured.chunks["skipped"]) == (1, 5)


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


def test_the_read_loop_runs_it_and_names_a_damaged_chunk(tmp_path, without_python):
    saved(tmp_path)
    x = da.from_zarr(tmp_path / "u")
    with by_programs(), zo.enable():
        np.testing.assert_array_equal(x.max(axis=0), zarr.open_array(tmp_path / "u")[:].max(axis=0))
        (tmp_path / "u/c/4/1/1").write_bytes(b"not a chunk")
        with pytest.raises(zo.ChunkError, match="c/4/1/1"):
            x.max(axis=0).compute()


@pytest.mark.parametrize("lost", ["", "c"])
def test_an_array_that_is_deleted_is_not_read_as_fill(tmp_path, lost, without_python):
    saved(tmp_path)
    u, v = (da.from_zarr(tmp_path / name) for name in "uv")
    shutil.rmtree(tmp_path / "u" / lost)
    (tmp_path / "u/zarr.json").unlink(missing_ok=True)
    for result in u.max(axis=0), (u * v).max(axis=0):
        with programs_for_all(), zo.enable(), pytest.raises(zo.SourceNotFoundError):
            result.compute()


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
