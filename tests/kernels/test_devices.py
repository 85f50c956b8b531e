"""The public functions on CuPy blocks."""

import sys

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from dask.array.dispatch import to_cupy_dispatch

import dask_zarrops as zo
from dask_zarrops.kernels.blocks import on_device, to_host
from tests.support.arrays import assert_same, assert_same_bits, noise, saved


def resident(cupy, data, chunks):
    return da.from_array(data, chunks).map_blocks(cupy.asarray, meta=cupy.asarray(data[:0, :0]))


def everything(x, weights):
    summary = zo.summarize(x, q=(0.1, 0.5), ignore=3)
    lazy = [
        zo.histogram(x, 9)[0],
        zo.histogram(x, 5, (0, 9), axis=0)[0],
        zo.quantile(x, [0.3, 0.99]),
        *zo.value_counts(x),
    ]
    lazy += [zo.histogram(x, 7, weights=weights)[0], zo.histogram2d(x, weights, 3)[0]]
    *arrays, summary = dask.compute(*lazy, summary)
    return [*arrays, summary.quantiles, summary.histogram.values(), summary.min, summary.count], (
        summary.mean,
        summary.std,
    )


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "f4", "f8"])
def test_results_equal_the_cpus(cupy, dtype):
    data, weights = noise((60, 4), dtype), noise((60, 4), "i2", seed=1)
    exact, moments = everything(resident(cupy, data, (30, 4)), weights)
    expected, expected_moments = everything(data, weights)
    for ours, theirs in zip(exact, expected, strict=True):
        assert_same(ours, theirs)
    assert moments == pytest.approx(expected_moments)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_reductions_equal_the_cpus(cupy, dtype, axis):
    def reductions(x):
        options = {"axis": axis, "where": noise((60, 1), "u1") > 3, "ignore": 3}
        lazy = [function(x, axis=axis) for function in (zo.sum, zo.std, zo.min, zo.median)]
        lazy += [function(x, weights=np.arange(1, 5), **options) for function in (zo.mean, zo.var)]
        return dask.compute(
            *lazy,
            zo.count(x, **options),
            zo.max(x, axis, ignore=3),
            zo.histogram(x, 3, **options)[0],
        )

    data = noise((60, 4), dtype)
    for ours, theirs in zip(reductions(resident(cupy, data, (30, 2))), reductions(data)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-9, strict=True)


def test_a_bare_device_array_and_a_mix_of_blocks(cupy):
    data = noise((40, 30), "u2")
    assert_same(
        zo.histogram(cupy.asarray(data)[::2].T, 5)[0].compute(), np.histogram(data[::2], 5)[0]
    )
    mixed = da.from_array(data, 20).map_blocks(
        lambda b, block_id: cupy.asarray(b) if block_id[0] else b, meta=data[:0]
    )
    assert zo.median(mixed).compute() == np.median(data)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize("device", ["auto", "cpu", "gpu"])
def test_the_device_setting(cupy, dtype, device, monkeypatch):
    from dask_zarrops.kernels.cuda.launch import Device

    launches, run = [], Device.run
    monkeypatch.setattr(
        Device, "run", lambda *args, **kwargs: launches.append(run(*args, **kwargs))
    )
    monkeypatch.setattr("dask_zarrops.storage.loops.python.PACK_BYTES", 1)
    data = noise((64, 30), dtype)
    expected = np.histogram(data, 9, (0, 50))[0]
    with dask.config.set({"zarrops.device": device}):
        assert_same(zo.histogram(saved({}, data, (4, 30)), 9, (0, 50))[0].compute(), expected)
        assert bool(launches) == (device == "gpu")
        launches.clear()
        assert_same(zo.histogram(resident(cupy, data, 32), 9, (0, 50))[0].compute(), expected)
        assert bool(launches) == (device != "cpu")


def test_the_hook_sends_device_blocks_to_our_kernels(cupy, plugin):
    data = noise((40, 30), "f4")
    x = resident(cupy, data, 20)
    lazy = da.histogram(x, 9, (0, 50))[0], x.max(), x.sum()
    assert all(result.on_device for result in zo.explain(*lazy).results)
    counts, greatest, total = dask.compute(*lazy)
    assert on_device(counts)
    assert_same(to_host(counts), np.histogram(data, 9, (0, 50))[0])
    assert (to_host(greatest), to_host(total)) == (data.max(), pytest.approx(data.sum(dtype="f8")))


def test_the_hook_takes_the_blocks_of_to_backend(cupy, plugin, monkeypatch):
    monkeypatch.setitem(to_cupy_dispatch._lookup, np.ndarray, cupy.asarray)
    data = noise((40, 30), "f4")
    # As ``to_backend("cupy")`` does, whose registration needs all of CuPy.
    x = da.from_array(data, 20).map_blocks(to_cupy_dispatch, meta=cupy.asarray(data[:0, :0]))
    assert [result.on_device for result in zo.explain(x.max()).results] == [True]
    assert to_host(x.max().compute()) == data.max()


@pytest.mark.parametrize(
    "options", [{}, {"chunks": (8, 8), "shards": (16, 16)}, {"chunks": (12, 20)}]
)
def test_writing_device_blocks(cupy, tmp_path, options):
    data = np.zeros((32, 32), "f4")
    data[0, 0], data[9, 9], data[31, 31] = -0.0, 1e-45, 5
    zo.to_zarr(resident(cupy, data, 8), tmp_path / "a", **options)
    assert_same_bits(zarr.open_array(tmp_path / "a")[:], data)


@pytest.mark.parametrize("sizes", ["compute", "stage"])
def test_writing_a_mask_of_device_blocks(cupy, tmp_path, sizes):
    data = noise((20, 30), "i2")
    x = resident(cupy, data, (5, 30))
    zo.to_zarr(x[x > 5], tmp_path / "a", sizes=sizes)
    assert_same(zarr.open_array(tmp_path / "a")[:], data[data > 5])


def test_only_chunks_with_data_reach_the_host_and_only_once(cupy, tmp_path):
    if not hasattr(cupy, "copied_to_host"):
        pytest.skip("only the emulator counts copies")
    data = np.zeros((64, 64), "u2")
    data[40, 3] = 1
    cupy.copied_to_host.clear()
    zo.to_zarr(resident(cupy, data, 32), tmp_path / "a", chunks=(16, 16))
    assert [size for size in cupy.copied_to_host if size > 4] == [16 * 16 * 2]


@pytest.mark.gpu
def test_zarr_with_gpu_buffers(tmp_path):
    from tests.support.devices import real_cupy

    real_cupy()
    data = noise((40, 30), "u2")
    saved(tmp_path / "a", data, (8, 8))
    with zarr.config.enable_gpu(), zo.enable():
        x = da.from_zarr(tmp_path / "a")
        assert_same(zo.histogram(x, 5)[0].compute(), np.histogram(data, 5)[0])
        assert to_host(x.sum().compute()) == data.sum()
        assert (
            zo.median(x.map_blocks(lambda block: block + 1, dtype="u2")).compute()
            == np.median(data) + 1
        )


@pytest.mark.parametrize("missing", ["cupy", "device"])
def test_gpu_without_one_is_a_clear_error(missing, monkeypatch):
    from types import SimpleNamespace

    no_device = SimpleNamespace(
        cuda=SimpleNamespace(runtime=SimpleNamespace(getDeviceCount=lambda: 0))
    )
    with dask.config.set({"zarrops.device": "gpu"}):
        lazy = zo.median(np.arange(5))
    monkeypatch.setitem(sys.modules, "cupy", None if missing == "cupy" else no_device)
    with pytest.raises(
        zo.DeviceError, match="not installed" if missing == "cupy" else "no CUDA device"
    ):
        lazy.compute()
