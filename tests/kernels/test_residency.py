"""Where work on CuPy blocks runs, and how often the host waits for it."""

import subprocess
import sys
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
import zarr

import dask_zarrops as zo
from dask_zarrops.execute.scans import tasks
from dask_zarrops.kernels.blocks import to_host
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


DAYS, ZONES = np.arange(64) % 5, np.arange(64 * 6).reshape(64, 6) // 50

# Each job with its copies to the host, for uint16 and for float64. A pass takes one, or two if its
# result has no fixed length. So does finding the labels that are on a device.
JOBS = {
    "histogram": (lambda x: zo.histogram(x, 9, (0, 50))[0], 1, 1),
    "weighted histogram": (lambda x: zo.histogram(x, 9, (0, 50), weights=x)[0], 1, 1),
    "the same with no range": (lambda x: zo.histogram(x, 9, weights=x)[0], 1, 2),
    "histogram with a condition": (lambda x: zo.histogram(x, 9, (0, 50), where=x > 4)[0], 1, 1),
    "histogram with no range": (lambda x: zo.histogram(x, 9, ignore=3)[0], 1, 2),
    "histograms of columns": (lambda x: zo.histogram(x, 4, (0, 50), axis=0, ignore=3)[0], 1, 1),
    "sum": (zo.sum, 1, 1),
    "std": (zo.std, 1, 1),
    "max": (lambda x: zo.max(x, skipna=True), 1, 1),
    "means of columns": (lambda x: zo.mean(x, axis=0, ignore=3), 1, 1),
    "variances of columns": (lambda x: zo.var(x, axis=0), 1, 1),
    "minima of columns": (lambda x: zo.min(x, axis=0), 1, 1),
    "value counts": (lambda x: zo.value_counts(x, ignore=3)[1], 1, 2),
    "median": (lambda x: zo.median(x, ignore=3), 1, 3),
    "medians of columns": (lambda x: zo.median(x, axis=0), 1, 1),
    "means by day": (lambda x: zo.groupby(x, DAYS, axis=0).mean(), 1, 1),
    "medians by day": (lambda x: zo.groupby(x, DAYS, axis=0).median(), 1, 1),
    "std by zone": (lambda x: zo.groupby(x, ZONES).std(), 1, 1),
    "histograms by zone": (lambda x: zo.groupby(x, ZONES).histogram(4, (0, 50))[0], 1, 1),
    "medians by zone": (lambda x: zo.groupby(x, ZONES).median(), 3, 3),
    "maxima by device labels": (lambda x: zo.groupby(x, x > 9).max(), 2, 2),
    "regionprops": (lambda x: zo.regionprops(ZONES, x)["centroid-0"], 1, 1),
    "the same by device labels": (lambda x: zo.regionprops((x > 9).astype("u4"), x)["area"], 3, 3),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["u2", "f8"])
@pytest.mark.parametrize("name", JOBS)
def test_a_task_waits_no_more_often_for_many_blocks_than_for_few(stand_in, dtype, name):
    job, *copies = JOBS[name]
    data, records = noise((64, 6), dtype), []
    for count in (2, 8):
        lazy = job(resident(stand_in, data, (64 // count, 6)).persist())
        stand_in.forget()
        np.testing.assert_allclose(lazy.compute(), job(data).compute(), rtol=1e-6)
        assert stand_in.waits.count("get") == copies[dtype == "f8"]
        assert set(stand_in.waits) == {"get", "synchronize"}
        assert stand_in.waits.count("synchronize") <= copies[dtype == "f8"]
        assert None not in stand_in.launch_streams
        records.append((list(stand_in.waits), sum(stand_in.copied_to_device)))
    assert records[0] == records[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["minima of columns", "std by zone", "regionprops", "value counts"]
)
def test_only_the_state_is_copied_back(stand_in, name):
    sizes = []
    for count in (2, 8):
        lazy = JOBS[name][0](resident(stand_in, noise((64, 6), "i4") % 7, (64 // count, 6)))
        stand_in.forget()
        lazy.compute()
        sizes.append(sum(stand_in.copied_to_host))
    assert sizes[0] == sizes[1] < 64 * 6 * 4


@pytest.mark.parametrize("dtype", ["u4", "i8", "f4"])
@pytest.mark.parametrize("distinct", [4, 5, 16, 17, 60])
def test_distinct_values_that_outgrow_the_tables(cupy, monkeypatch, dtype, distinct):
    monkeypatch.setattr("dask_zarrops.kernels.cuda.listing._TABLE_ROOMS", (4, 16))
    data = (np.arange(120) % distinct).astype(dtype).reshape(20, 6)
    found = dask.compute(*zo.value_counts(resident(cupy, data, (5, 6))))
    for ours, theirs in zip(found, np.unique(data, return_counts=True)):
        assert_same(ours, theirs)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_list_with_too_little_room_means_that_the_data_changed(cupy, grouped):
    data, passes = 1 + np.arange(400, dtype="f8").reshape(40, 10) / 1000, []

    def changing(block):
        passes.append(None)
        return cupy.asarray(block if len(passes) == 1 else np.full_like(block, 1.2))

    data[0, 0] = np.nan
    x = da.from_array(data, -1).map_blocks(changing, meta=cupy.asarray(data[:0, :0]))
    median = zo.groupby(x, data < 0).median if grouped else partial(zo.median, x)
    with pytest.raises(zo.DataChangedError):
        median(skipna=True).compute()


@pytest.mark.slow
@pytest.mark.parametrize("is_stored", [True, False])
def test_uploaded_chunks_share_one_state(stand_in, monkeypatch, is_stored):
    monkeypatch.setattr("dask_zarrops.storage.loops.python.PACK_BYTES", 1)
    data = noise((64, 30), "f4")
    with dask.config.set({"zarrops.device": "gpu"}):
        x = saved({}, data, (8, 30)) if is_stored else da.from_array(data, (8, 30))
        lazy = zo.histogram(x, 9, (0, 50))[0]
    stand_in.forget()
    assert_same(lazy.compute(), np.histogram(data, 9, (0, 50))[0])
    assert (len(stand_in.launched), stand_in.waits) == (8, ["get", "synchronize"])


@pytest.mark.slow
def test_the_blocks_of_a_boolean_index_share_a_task(stand_in):
    x = resident(stand_in, data := noise((64, 6), "i4"), (8, 6))
    stand_in.forget()
    assert zo.sum(x[x > 3]).compute() == data[data > 3].sum()
    assert stand_in.waits.count("get") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "job"),
    [
        ("gpu", lambda host, x: zo.median(host, axis=0)),
        ("gpu", lambda host, x: zo.sum(host.astype("g"))),
        ("gpu", lambda host, x: zo.groupby(host, ZONES).sum()),
        ("cpu", lambda host, x: zo.sum(x)),
        ("auto", lambda host, x: zo.sum((y := x.map_blocks(to_host, meta=host._meta))[y > 0])),
    ],
)
def test_blocks_that_stay_on_the_cpu_keep_a_task_each(stand_in, device, job):
    data = noise((64, 6), "f8")
    with dask.config.set({"zarrops.device": device}):
        lazy = job(da.from_array(data, (8, 6)), resident(stand_in, data, (8, 6)))
    functions = [getattr(task, "func", None) for task in lazy.dask.values()]
    assert (functions.count(tasks.scan_box), functions.count(tasks.scan_blocks)) == (8, 0)


@pytest.mark.parametrize("device", ["auto", "gpu"])
def test_a_long_double_operand_keeps_the_job_on_the_cpu(cupy, device):
    data, weights = noise((8, 6), "f8"), np.arange(6, dtype="g")
    with dask.config.set({"zarrops.device": device}):
        for x in data, resident(cupy, data, 4):
            assert zo.sum(x, weights=weights).compute() == pytest.approx((data * weights).sum())


@pytest.mark.slow
def test_bare_device_labels_do_not_pull_stored_data_to_the_device(stand_in):
    data, by = noise((64, 6), "i4"), stand_in.asarray(ZONES)
    stand_in.forget()
    with dask.config.set({"zarrops.batch-size": 256}):
        found = zo.groupby(saved({}, data, (8, 6)), by).sum().compute()
    assert found.tolist() == np.bincount(ZONES.ravel(), data.ravel()).tolist()
    assert (stand_in.copied_to_device, stand_in.waits) == ([], ["get"])


@pytest.mark.slow
def test_an_operand_on_another_device_costs_no_wait_for_each_block(stand_in):
    def far(block):
        with stand_in.cuda.Device(1):
            return stand_in.asarray(block.T.copy()).T

    x = resident(stand_in, data := noise((64, 6), "i4"), (8, 6))
    lazy = zo.sum(x, weights=da.from_array(data, (8, 6)).map_blocks(far, meta=x._meta))
    stand_in.forget()
    assert lazy.compute() == (data * data).sum()
    assert stand_in.waits == ["get", "synchronize", "synchronize"]


@pytest.mark.slow
def test_a_task_that_is_full_of_blocks_does_not_copy_back_early(stand_in):
    data = noise((64, 6), "i4")
    with dask.config.set({"zarrops.task-memory": data.nbytes // 8}):
        lazy = zo.value_counts(resident(stand_in, data, (8, 6)), ignore=3)[1]
    stand_in.forget()
    assert lazy.compute().sum() == (data != 3).sum()
    assert stand_in.waits.count("get") == 2


@pytest.mark.parametrize("dtype", ["i2", "f8"])
def test_unique_of_uploaded_chunks_under_the_plugin(cupy, dtype):
    data = noise((20, 30), dtype, wild=True)
    with dask.config.set({"zarrops.device": "gpu"}), zo.enable():
        lazy = da.unique(da.from_zarr(saved({}, data, (5, 10))))
        assert zo.explain(lazy).results[0].scans
        np.testing.assert_array_equal(lazy.compute(), np.unique(data), strict=True)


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
    monkeypatch.setattr("dask_zarrops.storage.loops.python.PACK_BYTES", 1)
    data = noise((64, 1024), "i4") % 9
    with dask.config.set({"zarrops.device": "gpu", "zarrops.task-memory": "4 KiB"}):
        lazy = zo.value_counts(saved({}, data, (4, 1024)))[1]
    stand_in.forget()
    assert_same(lazy.compute(), np.unique(data, return_counts=True)[1])
    # The third chunk of 16 KiB passes eight times task-memory.
    assert stand_in.launched.count("append_pairs<u64>") == 6
