"""Where work on CuPy blocks runs, and how often the host waits for it."""

import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import zarr

import dask_zarrops as zo
from tests.kernels.test_devices import everything, resident
from tests.support import devices, emulated_cupy
from tests.support.arrays import assert_same, assert_same_bits, noise, saved


@pytest.fixture
def stand_in():
    with devices.module_for("emulated") as module:
        yield module


def on_two_devices(cupy, data, chunks):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two devices")

    def placed(block, block_id):
        with cupy.cuda.Device((1 + sum(block_id)) % 2):
            return cupy.asarray(block)

    return da.from_array(data, chunks).map_blocks(placed, meta=cupy.asarray(data[:0, :0]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize(
    "job",
    [
        lambda x: zo.histogram(x, 9, (0, 50))[0],
        lambda x: zo.histogram(x, 9, (0, 50), weights=x)[0],
        lambda x: zo.sum(x),
        lambda x: zo.std(x),
        lambda x: zo.max(x, skipna=True),
        lambda x: zo.mean(x, axis=0, ignore=3),
    ],
)
def test_a_task_takes_several_blocks_and_copies_back_once(stand_in, dtype, job):
    data, records = noise((64, 6), dtype), []
    for count in (2, 8):
        x = resident(stand_in, data, (64 // count, 6)).persist()
        lazy = job(x)
        stand_in.forget()
        np.testing.assert_allclose(lazy.compute(), job(data).compute(), rtol=1e-6)
        assert stand_in.waits == ["get", "synchronize"]
        assert None not in stand_in.launch_streams
        records.append(list(stand_in.copied_to_device))
    assert records[0] == records[1]


@pytest.mark.slow
def test_uploaded_chunks_share_one_state(stand_in, monkeypatch):
    monkeypatch.setattr("dask_zarrops.storage.loops.python.PACK_BYTES", 1)
    data = noise((64, 30), "f4")
    with dask.config.set({"zarrops.device": "gpu"}):
        lazy = zo.histogram(saved({}, data, (4, 30)), 9, (0, 50))[0]
    stand_in.forget()
    assert_same(lazy.compute(), np.histogram(data, 9, (0, 50))[0])
    assert (len(stand_in.launched), len(stand_in.copied_to_host)) == (16, 1)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_statistics_run_on_each_blocks_own_device(cupy, dtype):
    data, weights = noise((60, 4), dtype), noise((60, 4), "i2", seed=1)
    other = on_two_devices(cupy, weights[::-1], (15, 4))[::-1]
    exact, moments = everything(on_two_devices(cupy, data, (15, 4)), other)
    expected, expected_moments = everything(data, weights)
    for ours, theirs in zip(exact, expected, strict=True):
        assert_same(ours, theirs)
    assert moments == pytest.approx(expected_moments)


@pytest.mark.parametrize("options", [{"chunks": (7, 9)}, {"dtype": "i8"}, {"sizes": "stage"}])
def test_writes_run_on_each_blocks_own_device(cupy, tmp_path, options):
    data = noise((20, 30), "i2")
    x, keep = on_two_devices(cupy, data, (5, 10)), data[:, 0] > 0
    zo.to_zarr(x[da.from_array(keep, 5)], tmp_path / "a", **options)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a")[:], data[keep])
    zo.to_zarr(x[:, 1:], target := saved({}, data, (7, 9)), region=np.s_[:, :-1])
    assert_same(target[:, :-1], data[:, 1:])


def test_device_scalars_as_arguments(cupy, tmp_path):
    data = noise((20, 30), "f4")
    block = cupy.asarray(data)
    low, high, half = block.min(), block.max(), cupy.asarray(np.array(0.5))
    assert_same(zo.histogram(block, 5, (low, high))[0].compute(), np.histogram(data, 5)[0])
    assert zo.histogram2d(block, block, 3, [(low, high)] * 2)[0].compute().sum() == data.size
    assert_same(zo.quantile(block, [half]).compute(), np.quantile(data, [0.5]))
    assert zo.quantile(block, half).compute() == np.quantile(data, np.array(0.5))
    assert zo.count(block, ignore=(low, high)).compute() == data.size - 2
    assert (
        zo.summarize(block, q=half, range=(low, high), ignore=low).compute().count == data.size - 1
    )
    assert zo.is_fill(np.full(3, data.max()), high)
    zo.to_zarr(block, tmp_path / "a", fill_value=high)
    zo.copy(tmp_path / "a", tmp_path / "b", fill_value=low)
    assert [zarr.open_array(tmp_path / n).fill_value for n in "ab"] == [data.max(), data.min()]


@pytest.mark.parametrize(("source", "target"), [("f4", "f8"), ("f8", "f4"), ("c8", "c16")])
def test_a_cast_in_a_write_keeps_subnormals(cupy, tmp_path, source, target):
    data = np.array([[0, 1e-45, -1e-40, 1]], source)
    zo.to_zarr(resident(cupy, data, 2), tmp_path / "a", dtype=target)
    assert_same_bits(zarr.open_array(tmp_path / "a")[:], data.astype(target))
    with pytest.raises(ValueError, match="do not all fit"):
        zo.to_zarr(resident(cupy, data, 2), tmp_path / "b", dtype="i4")


@pytest.mark.slow
@pytest.mark.parametrize("error", [ImportError, RuntimeError, emulated_cupy.CompileException])
def test_a_missing_toolkit_is_a_device_error(stand_in, monkeypatch, error):
    def refuse(*_):
        raise error("libnvrtc.so: no such file")

    monkeypatch.setattr(stand_in.RawModule, "get_function", refuse)
    with pytest.raises(zo.DeviceError, match=r"libnvrtc.*cuda12"):
        zo.sum(stand_in.asarray(np.arange(5)), axis=0).compute()


@pytest.mark.slow
def test_the_stand_in_has_nothing_that_cupy_lacks():
    code = f"""
import cupy
print([name for name in {emulated_cupy.FUNCTIONS.split()} if not hasattr(cupy, name)],
      [name for name in {emulated_cupy.METHODS.split()} if not hasattr(cupy.ndarray, name)],
      cupy.cuda.compiler.CompileException.__name__)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if "No module named 'cupy'" in run.stderr:
        pytest.skip("CuPy is not installed")
    assert run.stdout.strip() == "[] [] CompileException", run.stderr


@pytest.mark.slow
def test_the_stand_in_is_strict(stand_in):
    with stand_in.cuda.Device(1):
        far = stand_in.asarray(np.arange(3))
    for refused in (lambda: far + 1, lambda: stand_in.asarray(np.array(["a"]))):
        with pytest.raises(ValueError, match=r"device|dtype"):
            refused()
    near = stand_in.asarray(far)
    for refused in (lambda: np.asarray(near.max()), lambda: np.add.reduceat(near, [0])):
        with pytest.raises(TypeError):
            refused()
    assert not stand_in.asarray(np.array([1e-45], "f4")).astype("f8").any()


def test_a_block_that_is_cast_on_its_device_and_reduced_on_the_host(cupy):
    data = noise((8, 6), "i4")
    x = resident(cupy, data, 4).map_blocks(
        lambda block: block, meta=cupy.asarray(np.empty((0, 0), "i8"))
    )
    with dask.config.set({"zarrops.device": "cpu"}):
        assert zo.sum(x).compute() == data.sum()


@pytest.mark.slow
def test_what_waits_on_the_device_is_bounded(stand_in, monkeypatch):
    monkeypatch.setattr("dask_zarrops.kernels.residency._MAX_PENDING_BYTES", 20_000)
    data = noise((2, 4, 16), "f4")
    with dask.config.set({"zarrops.device": "gpu"}):
        lazy = zo.histogram(saved({}, data, (2, 4, 2)), 30, (0, 50), axis=0)[0]
    stand_in.forget()
    assert_same(lazy.compute(), zo.histogram(data, 30, (0, 50), axis=0)[0].compute())
    assert max(stand_in.copied_to_host) < 40_000
