"""Groups and objects of CuPy blocks, against the same on the CPU."""

import dask
import dask.array as da
import numpy as np
import pytest

import dask_zarrops as zo
from tests.kernels.test_devices import resident
from tests.kernels.test_residency import on_two_devices
from tests.support.arrays import assert_same, noise, saved

SHAPE, CHUNKS = (12, 10), (4, 5)


def statistics(groups, skipna=False):
    exact = [
        groups.count(),
        groups.histogram(4, (-5, 30))[0],
        groups.quantile([0.2, 0.5], method="lower", skipna=skipna),
    ]
    exact += [groups.min(skipna=skipna), groups.max(skipna=skipna), groups.labels]
    return dask.compute(exact, [f(skipna=skipna) for f in (groups.sum, groups.mean, groups.std)])


def assert_alike(found, expected):
    for ours, theirs in zip(found[0], expected[0], strict=True):
        assert_same(ours, theirs)
    for ours, theirs in zip(found[1], expected[1], strict=True):
        np.testing.assert_allclose(
            ours, theirs, rtol=1e-3 if ours.itemsize == 2 else 1e-6, strict=True
        )


def labels_of(shape):
    return np.random.default_rng(1).integers(-1, 4, shape)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f2", "u4", "i8", "f4", "f8"])
def test_every_dtype_by_labels_on_the_device(cupy, dtype):
    data, by = noise(SHAPE, dtype), labels_of(SHAPE)
    groups = zo.groupby(resident(cupy, data, CHUNKS), resident(cupy, by, CHUNKS))
    assert_alike(statistics(groups), statistics(zo.groupby(data, by)))


@pytest.mark.parametrize("skipna", [False, True])
@pytest.mark.parametrize("axis", [0, 1, (0, 1)])
def test_nans_infinities_subnormals_and_empty_groups(cupy, skipna, axis):
    data = noise(SHAPE, "f4")
    by = labels_of(np.take(SHAPE, axis))
    data[0, :3], data[5, 5], data[7:9] = np.nan, np.inf, np.float32(1e-44) * np.arange(-4, 6)
    options = {
        "axis": axis,
        "labels": [0, 1, 3, 99],
        "where": noise((12, 1), "u1") > 3,
        "ignore": 7,
    }
    groups = zo.groupby(resident(cupy, data, CHUNKS), by, **options)
    assert_alike(statistics(groups, skipna), statistics(zo.groupby(data, by, **options), skipna))


@pytest.mark.parametrize("dtype", ["u1", "i4", "u8", "i8"])
def test_the_ends_of_the_dtype(cupy, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    data, by = np.array([[low, low, high, high, low, high]], dtype), [[0, 0, 1, 1, 2, 2]]
    groups = zo.groupby(resident(cupy, data, 3), by)
    assert groups.min().compute().tolist() == [low, high, low]
    assert groups.max().compute().tolist() == [low, high, high]


LABELS = {
    "floats": np.array([np.nan, -0.0, 0.0, 1e-45, -np.inf], "f4"),
    "large": np.array([2**64 - 1, 2**63, 0, 5, 2**63 + 1], "u8"),
    "booleans": np.array([True, False, True, True, False]),
    "strings": np.array(["b", "a", "", "bb", "a"]),
    "dates": np.array(["NaT", "2020-01-02", "2020-01-01", "1960", "NaT"], "M8[D]"),
    "masked": np.ma.masked_equal([3, 1, 4, 1, 5], 4),
}


@pytest.mark.parametrize("kind", LABELS)
def test_lazy_labels_of_any_kind_wherever_they_are(cupy, kind):
    data, by = noise(SHAPE, "i4"), LABELS[kind][labels_of(SHAPE)]
    expected = statistics(zo.groupby(data, da.from_array(by, CHUNKS, asarray=False)))
    placed = [(resident(cupy, data, CHUNKS), da.from_array(by, CHUNKS, asarray=False))]
    if kind in ("floats", "large", "booleans"):
        placed.append((data, resident(cupy, by, CHUNKS)))
    for x, labels in placed:
        assert_alike(statistics(zo.groupby(x, labels)), expected)


@pytest.mark.parametrize("region", [None, np.s_[2:9, 1:]])
def test_bare_device_labels_stay_there(cupy, region):
    data, by = noise(SHAPE, "f4"), labels_of(SHAPE)
    with dask.config.set({"zarrops.batch-size": 64}):
        groups = zo.groupby(cupy.asarray(data), cupy.asarray(by), region=region)
        lazy = groups.sum()
    assert_alike(statistics(groups), statistics(zo.groupby(data, by, region=region)))
    if hasattr(cupy, "forget"):
        cupy.forget()
        lazy.compute()
        assert set(cupy.copied_to_device) == {np.unique(by).nbytes}


def test_blocks_on_the_host_and_on_two_devices(cupy):
    data, by = noise(SHAPE, "f8"), np.arange(120).reshape(SHAPE) // 11
    expected = statistics(zo.groupby(data, by))
    spread = on_two_devices(cupy, data, CHUNKS), on_two_devices(cupy, by[::-1], CHUNKS)[::-1]
    assert_alike(statistics(zo.groupby(*spread)), expected)
    mixed = da.concatenate([data[:4], data[4:8], data[8:]]).map_blocks(
        lambda block, block_id: cupy.asarray(block) if block_id[0] == 1 else block,
        meta=cupy.asarray(data[:0, :0]),
    )
    assert_alike(statistics(zo.groupby(mixed, by)), expected)


@pytest.mark.parametrize("dtype", ["u2", "f4", "i8"])
def test_quantiles_of_large_groups_in_several_passes(cupy, monkeypatch, dtype):
    monkeypatch.setattr("dask_zarrops.kernels.cuda.placement._GROUPED_VALUES", 700)
    data, by = noise((60, 50), dtype, wild=True), labels_of((60, 50))
    with dask.config.set({"zarrops.task-memory": "8 KiB"}):
        groups = zo.groupby(resident(cupy, data, (30, 50)), resident(cupy, by, (30, 50)))
        found = groups.quantile([0.1, 0.7], method="lower", skipna=True).compute()
    quantiles = [np.nanquantile(data[by == n], [0.1, 0.7], method="lower") for n in range(-1, 4)]
    assert_same(found, np.transpose(quantiles))


@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize("labels_on_device", [False, True])
def test_regionprops(cupy, monkeypatch, channels, labels_on_device):
    monkeypatch.setattr("dask_zarrops.kernels.cuda.placement._GROUPED_VALUES", 16)
    image, labels = noise(SHAPE + channels, "u2"), labels_of(SHAPE).cumsum(axis=0) // 3
    given = resident(cupy, labels, CHUNKS) if labels_on_device else labels
    found = zo.regionprops(given, resident(cupy, image, CHUNKS + channels)).compute()
    expected = zo.regionprops(labels, image).compute()
    assert list(found) == list(expected)
    for name, column in expected.items():
        np.testing.assert_allclose(found[name], column, atol=1e-12, strict=True)


def test_no_object_at_all(cupy):
    assert not zo.regionprops(cupy.asarray(np.zeros(SHAPE, "u2"))).compute()["label"].size


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_the_device_setting(cupy, device):
    data, by = noise(SHAPE, "f4"), labels_of(SHAPE)
    expected = statistics(zo.groupby(data, by))
    with dask.config.set({"zarrops.device": device}):
        for x in saved({}, data, CHUNKS), resident(cupy, data, CHUNKS):
            assert_alike(statistics(zo.groupby(x, resident(cupy, by, CHUNKS))), expected)
