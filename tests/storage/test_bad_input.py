"""Metadata and chunks that are wrong, stale or hostile get a quick error, in bounded memory."""

import json
import os
import tracemalloc

import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr
from zarr import codecs
from zarr.storage import LocalStore, WrapperStore

import dask_zarrops as zo
from dask_zarrops.storage.codecs.shards import Sharding
from tests.support.arrays import assert_same, saved
from tests.support.stores import files_in, is_chunk

A = np.arange(1024, dtype="u2")
COMPRESSORS = ["blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"]
has_strict_reads = pytest.mark.skipif(zarr.__version__.startswith("3.1."), reason="needs zarr 3.2")


def counts(source):
    return zo.histogram(source, 4, (0, 1024))[0].compute().tolist()


def assert_refused_in_little_memory(job, path, content):
    job()
    (path / next(filter(is_chunk, files_in(path)))).write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(zo.ChunkError):
            job()
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def bombs():
    zeros = bytes(48 << 20)
    settings = {"lzma": {"preset": 0}}
    return {
        n: bytes(numcodecs.get_codec({"id": n, **settings.get(n, {})}).encode(zeros))
        for n in COMPRESSORS
    }


@pytest.mark.parametrize("name", COMPRESSORS)
@pytest.mark.parametrize("filters", [None, [numcodecs.Delta("u2")]])
def test_a_chunk_that_decodes_to_far_too_much(tmp_path, bombs, name, filters):
    compressor = numcodecs.get_codec({"id": name})
    zarr.create_array(tmp_path, data=A, zarr_format=2, compressors=compressor, filters=filters)
    assert counts(tmp_path) == [256] * 4
    assert_refused_in_little_memory(lambda: counts(tmp_path), tmp_path, bombs[name])


@pytest.mark.parametrize("name", ["gzip", "zstd"])
def test_one_behind_a_small_first_frame(tmp_path, bombs, name):
    compressor = numcodecs.get_codec({"id": name})
    zarr.create_array(tmp_path, data=A, zarr_format=2, compressors=compressor)
    (tmp_path / "0").write_bytes(compressor.encode(A[:9]) + compressor.encode(A[9:]))
    assert counts(tmp_path) == [256] * 4
    assert_refused_in_little_memory(
        lambda: counts(tmp_path), tmp_path, compressor.encode(A[:9]) + bombs[name]
    )


def test_one_inside_another_compressor(tmp_path, bombs):
    saved(tmp_path, A, (1024,), "two compressors")
    assert_refused_in_little_memory(
        lambda: counts(tmp_path), tmp_path, numcodecs.Blosc().encode(bombs["gzip"])
    )


def test_one_inside_a_compressed_shard(tmp_path, bombs):
    inner = codecs.ShardingCodec(
        chunk_shape=(512,), codecs=[codecs.BytesCodec(), codecs.GzipCodec()]
    )
    zarr.create_array(tmp_path, data=A, chunks=(1024,), serializer=inner)
    shard = Sharding((2,), "<u8", True, True).assemble({(0,): bombs["gzip"]})
    assert_refused_in_little_memory(
        lambda: counts(tmp_path), tmp_path, numcodecs.Zstd().encode(shard)
    )


def test_a_chunk_that_claims_billions_of_strings(tmp_path):
    zarr.create_array(tmp_path / "a", shape=(2,), dtype=str, compressors=None)[:] = ["x", "y"]
    assert_refused_in_little_memory(
        lambda: zo.copy(tmp_path / "a", tmp_path / "b", overwrite=True),
        tmp_path / "a",
        b"\xff" * 12,
    )


@pytest.mark.parametrize(
    "make", [os.mkfifo, lambda file: (file.touch(), os.truncate(file, 1 << 36))]
)
def test_a_pipe_or_a_vast_file_in_place_of_a_chunk(tmp_path, make):
    saved(tmp_path, A, (32,))
    (tmp_path / "c/3").unlink()
    make(tmp_path / "c/3")
    with pytest.raises(zo.ChunkError, match="c/3"):
        counts(tmp_path)


def grid(*sizes):
    return {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": sizes}}}


@pytest.mark.parametrize("job", [counts, lambda path: zo.copy(path, f"{path}-copy")])
@pytest.mark.parametrize(
    "change",
    [
        *(
            {"shape": shape}
            for shape in ([10**30], [10**18], [-1], [1.5], "x", None, [1] * 99, [4, 4])
        ),
        *(grid(*sizes) for sizes in ([0], [-4], [10**30], [], ["x"])),
        *(
            {name: value}
            for name in ("codecs", "data_type", "chunk_grid")
            for value in (None, [], 7)
        ),
        {"shape": [2**40] * 2, **grid(2**14, 2**14)},
        {"attributes": [1]},
        {"zarr_format": "3"},
        {"fill_value": {}},
        {
            "data_type": {"name": "fixed_length_utf32", "configuration": {"length_bytes": 2**30}},
            "fill_value": "",
        },
        "[" * 100_000,
        "[]",
    ],
    ids=lambda change: str(change)[:40],
)
def test_bad_metadata(tmp_path, job, change):
    saved(tmp_path / "a", A, (4,))
    file = tmp_path / "a/zarr.json"
    file.write_text(
        change if isinstance(change, str) else json.dumps(json.loads(file.read_text()) | change)
    )
    with pytest.raises((zo.SourceError, zo.LimitError)):
        job(tmp_path / "a")
    assert os.listdir(tmp_path) == ["a"]


def test_a_small_region_of_a_vast_array_is_fine(tmp_path):
    zarr.create_array(tmp_path, shape=(2**40, 2**40), chunks=(8, 8), dtype="u1", fill_value=3)
    assert zo.median(tmp_path, region=np.s_[:20, :20]).compute() == 3


@pytest.mark.parametrize("wrap", [str, lambda path: WrapperStore(LocalStore(path))])
def test_groups_that_link_to_themselves(tmp_path, wrap):
    zarr.create_group(tmp_path / "g").create_group("inner").create_array("a", data=A)
    for name, goal in [("one", "."), ("two", "..")]:
        (tmp_path / "g/inner" / name).symlink_to(goal)
    with pytest.raises(zo.SourceError, match="links back"):
        zo.copy(wrap(tmp_path / "g"), tmp_path / "h")
    with pytest.raises(zo.SourceError, match="is a group"):
        counts(wrap(tmp_path / "g"))


@pytest.mark.parametrize("options", [{}, {"shards": (512,)}, {"zarr_format": 2}])
@pytest.mark.parametrize(
    ("values", "chunks"),
    [(A.view("f2"), (256,)), (A, (128,)), (A[:512], (256,))],
    ids=["dtype", "chunks", "shape"],
)
def test_a_source_replaced_between_the_call_and_compute(tmp_path, options, values, chunks):
    saved(tmp_path / "a", A, (256,), **options)
    lazy = zo.median(tmp_path / "a"), zo.to_zarr(tmp_path / "a", tmp_path / "b", compute=False)
    saved(tmp_path / "a", values, chunks, overwrite=True, **options)
    for job in lazy:
        with pytest.raises(zo.DataChangedError, match="open it again"):
            job.compute()


def test_a_source_that_has_only_grown_or_gained_attributes(tmp_path, plugin):
    z = saved(tmp_path, A, (100,))
    lazy = da.from_zarr(tmp_path).sum()
    z.append(A)
    z.attrs["units"] = "m"
    assert lazy.compute() == A.sum()


@has_strict_reads
@pytest.mark.parametrize("layout", ["zstd", "sharded"])
def test_read_missing_chunks_false(tmp_path, layout):
    saved(
        tmp_path / "a",
        np.where(A < 128, 0, A),
        (128,),
        layout,
        config={"write_empty_chunks": layout == "zstd"},
    )
    strict = zarr.open_array(tmp_path / "a").with_config({"read_missing_chunks": False})
    assert counts(strict) == [256] * 4
    (tmp_path / "a/c/2").unlink()
    for job in (counts, lambda source: zo.copy(source, {}), lambda source: zo.to_zarr(source, {})):
        with pytest.raises(zo.ChunkError, match="c/2.*read_missing_chunks"):
            job(strict)
        with zarr.config.set({"array.read_missing_chunks": False}), pytest.raises(zo.ChunkError):
            job(tmp_path / "a")
    with zo.enable(), pytest.raises(zarr.errors.ChunkNotFoundError):
        da.from_zarr(strict).sum().compute()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("codec", "fill"),
    [(numcodecs.FixedScaleOffset(0, 10, "f4", "u2"), np.nan), (numcodecs.AsType("u1", "f4"), 0.5)],
)
def test_a_filter_that_encodes_the_fill_value_like_real_values(tmp_path, codec, fill):
    values = np.array([0, 0, 0, 0, 1, 2, 3, 4], "f4")
    zarr.create_array(
        tmp_path / "a", data=values, chunks=(4,), fill_value=fill, filters=[codec], zarr_format=2
    )
    assert zo.summarize(tmp_path / "a").compute().mean == 1.25
    zo.copy(tmp_path / "a", tmp_path / "b")
    assert_same(zarr.open_array(tmp_path / "b")[:], values)
