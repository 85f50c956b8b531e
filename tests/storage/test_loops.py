"""One contract for the compiled read loop and Python's."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zlib
from collections import defaultdict

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import dask_zarrops as zo
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import bits_of
from dask_zarrops.planner import axes, windows
from dask_zarrops.storage.backends.local import LocalBackend
from dask_zarrops.storage.codecs import symbols
from dask_zarrops.storage.loops import compiled, folders, python
from dask_zarrops.storage.loops.packs import chunks_in, packs
from dask_zarrops.storage.opening import find_array
from tests.support.arrays import assert_same, chunk_shapes, noise, regions, saved
from tests.support.stores import files_in, is_chunk

COMPILED = ["raw", "zstd", "blosc", "gzip", "dotted", "transposed", "sharded", "index first"]
COMPILED += ["v2 blosc", "v2 fortran", "v2 nested"]
DATA = noise((16, 20), "u2") + 1
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other wheels may hide the symbols")


@pytest.fixture(params=["compiled", "Python"])
def loop(request):
    with dask.config.set(
        {"zarrops.min-compile-size": 0 if request.param == "compiled" else 1 << 60}
    ):
        yield request.param


def read_by(loop, path, region):
    """The values, sorted, and the meter."""
    array, meter = find_array(path).stored(), defaultdict(float)
    dtype = array.layout.dtype
    if loop == "windows":
        tile = tuple(2 * length for length in array.layout.chunk_shape)
        blocks = [
            block.flatten() for _, block in chunks_in(array, region, tile, meter, Backend.COMPILED)
        ]
        return np.sort(bits_of(np.concatenate(blocks))), meter
    table = (
        Backend.COMPILED.kernels_for(np.empty(0)).ValueTable(dtype.itemsize)
        if loop == "counting"
        else None
    )
    actual = packs(
        array,
        region,
        array.layout.object_shape,
        meter,
        Backend.GENERIC if loop == "Python" else Backend.COMPILED,
        table,
    )
    parts = [np.empty(0, dtype), *(np.resize(values, count) for count, values in actual)]
    if table:
        totals = table.totals()
        parts.append(np.arange(totals.size).astype(f"u{dtype.itemsize}").repeat(totals).view(dtype))
    return np.sort(bits_of(np.concatenate(parts))), meter


@pytest.mark.parametrize("loop", ["Python", "compiled", "counting"])
@given(data=st.data())
def test_any_region_gives_zarrs_values(loop, data):
    shape = tuple(data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=3)))
    dtypes = ["?", "u1", "i2", "f2", *["u4", "f8"] * (loop != "counting")]
    values = noise(shape, data.draw(st.sampled_from(dtypes)), wild=True)
    values[data.draw(regions(shape, steps=(1,)))] = 1
    index = data.draw(regions(shape, steps=(1, 1, 1, 2)))
    region = tuple(range(length)[part] for length, part in zip(shape, index))
    options = {"fill_value": 1, "config": {"write_empty_chunks": data.draw(st.booleans())}}
    with tempfile.TemporaryDirectory(prefix="100%d") as path, pytest.MonkeyPatch.context() as patch:
        patch.setattr(python, "PACK_BYTES", data.draw(st.sampled_from([1, 100, 1 << 20])))
        patch.setattr(compiled, "MAX_RUN", data.draw(st.sampled_from([3, 4096])))
        patch.setattr(folders, "_MIN_CHUNKS", data.draw(st.sampled_from([1, 2, 16])))
        layout = data.draw(st.sampled_from(COMPILED))
        saved(path, values, data.draw(chunk_shapes(len(shape))), layout, **options)
        if all(region):
            actual, meter = read_by(loop, path, region)
            assert_same(actual, np.sort(bits_of(values[index]), None))
            is_dense = all(len(part) == 1 or part.step == 1 for part in region)
            if sys.platform == "linux":
                assert meter["compiled-chunks"] == meter["decoded-chunks"] * (
                    loop != "Python" and is_dense
                )


@on_linux
@given(data=st.data())
def test_windows_of_several_arrays_keep_each_value_in_its_place(data):
    shape = tuple(data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=4)))
    index = data.draw(regions(shape, steps=(1, 1, -1)))
    axis = data.draw(st.integers(0, len(shape) - 1))
    with tempfile.TemporaryDirectory() as path, pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "MAX_RUN", data.draw(st.sampled_from([3, 4096, 4096])))
        patch.setattr(compiled, "MAX_CALL_BYTES", data.draw(st.sampled_from([1, 1 << 20])))
        patch.setattr(folders, "_MIN_CHUNKS", data.draw(st.sampled_from([1, 16])))
        patch.setattr(axes, "WINDOW_BYTES", data.draw(st.sampled_from([1, 200, 1 << 20])))
        patch.setattr(windows, "_SMALL_BYTES", data.draw(st.sampled_from([1, 1 << 20])))
        expected, lazy = 1, 1
        for number in range(data.draw(st.integers(1, 2))):
            values = noise(shape, data.draw(st.sampled_from(["u1", "i2", "i8"])), seed=number)
            values[data.draw(regions(shape, steps=(1,)))] = 1
            chunks, layout = (
                data.draw(chunk_shapes(len(shape))),
                data.draw(st.sampled_from(COMPILED)),
            )
            saved(f"{path}/{number}", values, chunks, layout, fill_value=1)
            expected, lazy = expected * values, lazy * da.from_zarr(f"{path}/{number}")
        with dask.config.set({"zarrops.min-compile-size": 0}), zo.profile() as measured:
            assert_same(zo.sum(lazy[index], axis).compute(), expected[index].sum(axis))
        if compiled.MAX_RUN > 3 and measured.chunks["decoded"]:
            assert measured.loop == "compiled"


@on_linux
@pytest.mark.parametrize("layout", COMPILED)
def test_the_profile_says_which_loop_ran(tmp_path, layout, loop):
    saved(tmp_path, DATA, (4, 6), layout)
    with zo.profile() as measured:
        actual = dask.compute(zo.histogram(tmp_path, 5, (0, 50))[0]), zo.max(tmp_path).compute()
    assert_same(actual[0][0], np.histogram(DATA, 5, (0, 50))[0])
    assert (actual[1], measured.loop) == (DATA.max(), loop)
    assert f"{loop} loop" in repr(measured)
    assert measured.bytes["covered"] == 2 * DATA.nbytes


@pytest.mark.parametrize("layout", ["blosc", "zstd", "gzip", "v2 fortran"])
@pytest.mark.parametrize("fault", ["hidden", "different"])
def test_a_decoder_that_fails_its_probe_is_not_used(tmp_path, monkeypatch, layout, fault):
    saved(tmp_path, DATA, (4, 6), layout)
    for name, library in symbols._LIBRARIES.items():
        spoilt = library._replace(symbols=("no_such_symbol",))
        if fault == "different":
            spoilt = library._replace(encode=lambda data, part=library: part.encode(data[::-1]))
        monkeypatch.setitem(symbols._LIBRARIES, name, spoilt)
    monkeypatch.setattr(symbols, "decoder_for", symbols.decoder_for.__wrapped__)
    actual, meter = read_by("compiled", tmp_path, (range(16), range(20)))
    assert_same(actual, np.sort(DATA, None))
    assert not meter["compiled-chunks"]


@on_linux
@pytest.mark.parametrize("layout", ["gzip", "v2 fortran"])
def test_python_inflates_with_libdeflate_too(tmp_path, monkeypatch, layout):
    saved(tmp_path, DATA, (4, 6), layout)
    monkeypatch.delattr(zlib, "decompressobj")
    assert_same(read_by("Python", tmp_path, (range(16), range(20)))[0], np.sort(DATA, None))


def damaged(data, random):
    kind, at = random.integers(5), random.integers(len(data))
    if kind == 0:
        return data[:at]
    if kind == 1:
        return data + random.bytes(at % 40 + 1)
    at = [at, at % 24, len(data) - 1 - at % 72][kind - 2] % len(data)
    spoilt = random.choice([random.bytes(1), b"\xff" * 4, b"\xff" * 8, bytes(4)]) or b"\0"
    return data[:at] + spoilt + data[at + len(spoilt) :]


UNCHECKED_INDEX = {
    "chunks": (16, 40),
    "compressors": None,
    "serializer": zarr.codecs.ShardingCodec(
        chunk_shape=(8, 20),
        codecs=[zarr.codecs.BytesCodec(), zarr.codecs.BloscCodec()],
        index_codecs=[zarr.codecs.BytesCodec()],
    ),
}


@pytest.mark.parametrize(
    "layout", ["raw", "zstd", "blosc", "gzip", "v2 fortran", "sharded", "unchecked"]
)
def test_damage_gives_the_same_named_error_or_value_in_both_loops(tmp_path, layout):
    values, random = noise((16, 40), "u2") // 8 + 1, np.random.default_rng(0)
    if layout == "unchecked":
        zarr.create_array(tmp_path, data=values, **UNCHECKED_INDEX)
    else:
        saved(tmp_path, values, (8, 20), layout)
    key = next(filter(is_chunk, files_in(tmp_path)))
    whole, errors = (tmp_path / key).read_bytes(), 0

    def outcome(loop):
        try:
            return read_by(loop, tmp_path, (range(16), range(40)))[0].size
        except zo.ChunkError as error:
            return key in str(error)

    for _ in range(150):
        (tmp_path / key).write_bytes(damaged(whole, random))
        actual = {outcome(loop) for loop in ("Python", "compiled", "counting", "windows")}
        assert actual in ({True}, {values.size})
        errors += actual == {True}
    assert errors > 20


@pytest.mark.parametrize("key", ["c/1/2", "c/1", "c"])
@pytest.mark.parametrize(
    "make", [lambda path: path.symlink_to("gone"), lambda path: path.symlink_to(path), os.mkfifo]
)
@pytest.mark.parametrize("chunks", [(4, 6), (4, 1)])
@pytest.mark.parametrize("axis", [None, 0])
def test_what_only_looks_absent_is_an_error(tmp_path, loop, key, make, chunks, axis):
    saved(tmp_path, DATA, chunks)
    (shutil.rmtree if (tmp_path / key).is_dir() else os.unlink)(tmp_path / key)
    make(tmp_path / key)
    with pytest.raises(zo.ChunkError, match="c"):
        zo.sum(tmp_path, axis).compute()


@pytest.mark.parametrize("axis", [None, 0])
def test_a_deleted_array_is_not_taken_for_fill(tmp_path, loop, axis):
    saved(tmp_path / "a", DATA, (4, 1))
    lazy = zo.sum(tmp_path / "a", axis)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(zo.SourceNotFoundError):
        lazy.compute()


@pytest.mark.parametrize(
    "options", [{}, {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}}]
)
def test_the_chunks_below_a_missing_folder_are_skipped_together(
    tmp_path, loop, monkeypatch, options
):
    array = zarr.create_array(
        tmp_path, shape=(40, 100, 200), chunks=(2, 2, 2), dtype="u2", fill_value=3, **options
    )
    array[7, 50, 90] = 9
    expected, asked, fetch = np.full(array.shape, 3, "u2"), [], LocalBackend.fetch
    expected[7, 50, 90] = 9
    monkeypatch.setattr(
        LocalBackend,
        "fetch",
        lambda self, requests: fetch(self, (asked.append(r) or r for r in requests)),
    )
    with zo.profile() as measured, dask.config.set({"zarrops.batch-size": "1 GiB"}):
        assert zo.sum(tmp_path).compute() == expected.sum()
    assert measured.chunks == {"decoded": 1, "written": 0, "skipped": 99_999}
    with dask.config.set({"zarrops.batch-size": "1 GiB"}):
        assert_same(zo.max(tmp_path, axis=1).compute(), expected.max(axis=1))
        assert_same(
            zo.median(tmp_path, axis=0, region=np.s_[6:9]).compute(), np.median(expected[6:9], 0)
        )
    assert len(asked) < 1000


def test_histograms_that_share_a_read_keep_their_own_bins(tmp_path, loop, plugin):
    values = np.repeat(noise(300, "i2"), 200) + noise(60_000, "?")
    x = da.from_zarr(saved(tmp_path, values, (7000,)))
    jobs = [
        lambda xp, x: xp.histogram(x, 3, (-20, 50))[0],
        lambda xp, x: xp.histogram(x, 7, (0, 33))[0],
    ]
    for more in (
        [],
        [lambda xp, x: x.sum()],
        [lambda xp, x: xp.histogram(x[x != 4], 2, (0, 50))[0]],
    ):
        actual = dask.compute(*(job(da, x) for job in jobs + more))
        for ours, job in zip(actual, jobs + more):
            assert_same(ours, job(np, values))


@pytest.mark.slow
def test_ctrl_c_stops_the_compiled_loop_within_a_second(tmp_path):
    array = zarr.create_array(
        tmp_path,
        shape=(20_000, 1 << 20),
        chunks=(1, 1 << 20),
        dtype="u2",
        chunk_key_encoding={"name": "v2"},
    )
    array[0] = noise(1 << 20, "u2")
    for number in range(1, 20_000):
        os.link(tmp_path / "0.0", tmp_path / f"{number}.0")
    code = f"""
import dask, dask_zarrops as zo
dask.config.set({{"scheduler": "sync", "zarrops.batch-size": "100 GiB", "zarrops.min-compile-size": 0}})
with zo.profile() as warm_up:  # It must do all the compiling, which swallows an interrupt now and then.
    zo.histogram({str(tmp_path)!r}, 9, (0, 50), region=(slice(20),))[0].compute()
print(warm_up.loop, flush=True)
try:
    zo.histogram({str(tmp_path)!r}, 9, (0, 50))[0].compute()
except KeyboardInterrupt:
    print("stopped", flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "compiled\n"
        time.sleep(0.5)
        run.send_signal(signal.SIGINT)
        started = time.monotonic()
        assert run.stdout.readline() == "stopped\n"
        assert time.monotonic() - started < 1
