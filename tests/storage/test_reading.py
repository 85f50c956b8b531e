import json
import os
import shutil
import zipfile

import dask
import dask.array as da
import numcodecs
import numpy as np
import pytest
import zarr
import zarr.codecs.numcodecs
from zarr.storage import LocalStore

import dask_zarrops as zo
from dask_zarrops.storage.opening import find_array
from tests.support.arrays import LAYOUTS, assert_same, noise, saved
from tests.support.stores import Watched, files_in, is_chunk, watched

DATA = noise((30, 40), "u2") + 1


def counts_of(source, **options):
    return zo.histogram(source, 10, (0, 100), **options)[0].compute()


def expected(data=DATA):
    return np.histogram(data, 10, (0, 100))[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_from_disk(tmp_path, layout, small_batches):
    saved(tmp_path, DATA, (7, 9), layout)
    assert_same(counts_of(tmp_path), expected())
    assert_same(counts_of(tmp_path, region=np.s_[3:25:2, 11]), expected(DATA[3:25:2, 11]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "damage", ["truncated", "emptied", "a folder", "a broken link", "too short a chunk"]
)
def test_a_damaged_chunk_is_named(tmp_path, layout, damage):
    saved(tmp_path / "a", DATA, (7, 9), layout)
    key = next(filter(is_chunk, files_in(tmp_path / "a")))
    file = tmp_path / "a" / key
    content = file.read_bytes()
    file.unlink()
    if damage == "a folder":
        file.mkdir()
    elif damage == "a broken link":
        file.symlink_to(tmp_path / "gone")
    elif damage == "too short a chunk":
        saved(tmp_path / "b", DATA, (3, 9), layout)
        shutil.copy(tmp_path / "b" / key, file)
    else:
        file.write_bytes(content[:-9] if damage == "truncated" else b"")
    with pytest.raises(zo.ChunkError) as caught:
        counts_of(tmp_path / "a")
    assert str(caught.value).startswith(f"cannot read '{key}' in {tmp_path / 'a'}: ")


def test_a_chunk_folder_behind_a_broken_link_is_not_fill(tmp_path):
    saved(tmp_path, DATA, (7, 9))
    shutil.rmtree(tmp_path / "c/2")
    (tmp_path / "c/2").symlink_to(tmp_path / "unmounted")
    with pytest.raises(zo.ChunkError, match="c/2/0.*link"):
        counts_of(tmp_path)


def test_a_failing_store_is_named_and_a_passing_fault_is_retried():
    array, store = watched(DATA, (15, 20))
    faults = [ConnectionResetError("dropped")] * 2

    def fail(operation, key):
        if key == "c/1/0" and faults:
            raise faults.pop()

    store.fail = fail
    assert_same(counts_of(array), expected())
    faults[:] = [PermissionError("denied")]
    with pytest.raises(zo.ChunkError, match="c/1/0.*PermissionError: denied"):
        counts_of(array)


def test_a_store_deleted_after_planning_is_not_fill(tmp_path):
    saved(tmp_path / "a", DATA, (7, 9))
    lazy = zo.histogram(tmp_path / "a")[0]
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(zo.SourceNotFoundError, match="deleted"):
        lazy.compute()


def test_a_store_deleted_mid_scan_is_not_fill(tmp_path):
    array, store = watched(DATA, (1, 40), folder=tmp_path / "a")
    store.fail = lambda _, key: key == "c/20/0" and shutil.rmtree(tmp_path / "a")
    with pytest.raises(zo.SourceNotFoundError):
        counts_of(array)


def test_edge_padding_is_never_counted(tmp_path):
    array = saved(tmp_path, DATA, (7, 9))
    document = json.loads((tmp_path / "zarr.json").read_text())
    (tmp_path / "zarr.json").write_text(json.dumps({**document, "shape": [25, 31]}))
    assert_same(counts_of(tmp_path), expected(array[:25, :31]))


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": ">u2"},
        {"fill_value": None},
        {"filters": [numcodecs.Shuffle(2)]},
        {"filters": [numcodecs.Delta("u2")]},
    ],
)
def test_format_2_oddities(tmp_path, options):
    array = zarr.create_array(
        tmp_path, **{"dtype": "u2", **options}, shape=(40, 40), chunks=(10, 10), zarr_format=2
    )
    array[:30] = DATA
    whole = np.concatenate([DATA, np.zeros((10, 40), "u2")])
    for source in (tmp_path, da.from_zarr(tmp_path), da.from_zarr(tmp_path).map_blocks(np.copy)):
        assert_same(counts_of(source), expected(whole))


FILTERS = {
    "bitround": [("BitRound", {"keepbits": 4})],
    "delta": [("Delta", {"dtype": "f4"})],
    "packed": [
        ("FixedScaleOffset", {"offset": 3, "scale": 9, "dtype": "f4", "astype": "i2"}),
        ("Delta", {"dtype": "i2"}),
    ],
    "quantized": [("Quantize", {"digits": 1, "dtype": "f4"})],
    "narrowed": [("AsType", {"encode_dtype": "f2", "decode_dtype": "f4"})],
}


@pytest.mark.filterwarnings("ignore:Numcodecs codecs")
@pytest.mark.parametrize("layout", ["2", "2 F", "3", "3 lz4", "3 transposed"])
@pytest.mark.parametrize("filters", FILTERS)
def test_filtered_values_are_zarrs(tmp_path, filters, layout):
    codecs = numcodecs if layout[0] == "2" else zarr.codecs.numcodecs
    chain = [getattr(codecs, name)(**config) for name, config in FILTERS[filters]]
    options = {
        "2 F": {"order": "F"},
        "3 lz4": {"compressors": zarr.codecs.numcodecs.LZ4()},
        "3 transposed": {"filters": [*chain, zarr.codecs.TransposeCodec(order=(1, 0))]},
    }.get(layout, {})
    if (
        layout == "3 transposed"
        and filters in ("delta", "packed")
        and zarr.__version__.startswith("3.1.")
    ):
        pytest.skip("this zarr cannot transpose what Delta has flattened")
    options = {"filters": chain, "zarr_format": int(layout[0]), **options}
    array = zarr.create_array(tmp_path, data=DATA / np.float32(7), chunks=(7, 9), **options)
    np.testing.assert_array_equal(zo.max(tmp_path, axis=0).compute(), array[:].max(axis=0))


@pytest.mark.parametrize(
    "layout", ["raw", "zstd", "blosc", "gzip", "crc32c", "v2 blosc", "sharded"]
)
def test_stored_all_fill_chunks_are_not_decoded(tmp_path, layout):
    data = np.full((256, 64), 9, "u2")
    data[0, 0] = 50
    saved(tmp_path, data, (64, 64), layout, fill_value=9, config={"write_empty_chunks": True})
    with zo.profile() as measured:
        assert_same(counts_of(tmp_path), expected(data))
    assert (measured.chunks["decoded"], measured.chunks["skipped"]) == (1, 3)


def test_shards_are_fetched_whole_or_by_merged_ranges():
    array, store = watched(DATA, (5, 5), shards=(30, 20))
    counts_of(array)
    assert store.ranges == [None, None]
    store.reset()
    assert_same(counts_of(array, region=np.s_[:10, :10]), expected(DATA[:10, :10]))
    assert store.gets == {"c/0/0": 2}
    store.reset()
    with dask.config.set({"zarrops.batch-size": 400}):
        assert_same(counts_of(array), expected())
    assert None not in store.ranges


def test_chunks_outside_a_region_are_not_fetched():
    array, store = watched(DATA, (5, 5))
    counts_of(array, region=np.s_[::20, 7])
    assert set(store.gets) == {"c/0/1", "c/4/1"}


def test_the_pickle_codec_is_never_run(tmp_path):
    saved(tmp_path, DATA, (7, 9), "v2 blosc")
    document = json.loads((tmp_path / ".zarray").read_text())
    (tmp_path / ".zarray").write_text(json.dumps({**document, "compressor": {"id": "pickle"}}))
    with pytest.raises(zo.SourceError, match="pickle"):
        zo.histogram(tmp_path)


def test_an_enormous_chunk_is_refused_before_it_is_allocated():
    with pytest.raises(zo.LimitError, match="max-chunk-size"):
        zo.histogram(zarr.create_array({}, shape=(10**6, 10**6), chunks=(10**6, 10**6), dtype="u2"))


@pytest.mark.skipif(zarr.__version__.startswith("3.1."), reason="zarr 3.1 has no rectilinear grids")
def test_a_rectilinear_grid_is_read_through_zarr(tmp_path):
    with zarr.config.set({"array.rectilinear_chunks": True}):
        array = zarr.create_array(
            tmp_path, shape=DATA.shape, chunks=[[10, 20], [15, 25]], dtype="u2"
        )
        array[:] = DATA
        assert_same(counts_of(tmp_path), expected())


@pytest.mark.parametrize(
    "form",
    [
        "{}/",
        "~/{name}",
        "file://{}",
        "{uri}",
        "{}/zarr.json",
        "./{name}",
        "{}.zip",
        "{}-in.zip",
        "{}-in.zip/{name}/zarr.json",
    ],
)
def test_paths_as_people_type_them(tmp_path, monkeypatch, form):
    path = tmp_path / "résumé [1] 50%.zarr"
    saved(LocalStore(path), DATA, (7, 9))
    shutil.make_archive(str(path), "zip", path)
    shutil.make_archive(f"{path}-in", "zip", tmp_path, path.name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    before = files_in(tmp_path)
    assert_same(counts_of(form.format(path, name=path.name, uri=path.as_uri())), expected())
    assert files_in(tmp_path) == before


def test_what_is_not_an_array_is_refused_at_the_call_and_nothing_is_created(tmp_path):
    group = zarr.create_group(tmp_path / "g")
    group.create_array("raw/volume", shape=(2,), dtype="u1")
    group.create_array("names", shape=(2,), dtype=str)
    group.create_array("waves", shape=(2,), dtype="c8")
    zarr.create_array(tmp_path / "plain/a", shape=(2,), dtype="u1")
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/zarr.json").write_text("{")
    with zipfile.ZipFile(tmp_path / "empty.zip", "w"):
        pass
    for source, message in [
        (tmp_path / "typo", "no Zarr array at .*typo"),
        (tmp_path / "g", "is a group.*names, raw/volume, waves"),
        (group, "is a group"),
        (tmp_path / "g/raw/volum/0", "no Zarr array at .*raw holds volume$"),
        (tmp_path / "g/names/c", "end the path at the array .*names$"),
        (tmp_path / "plain", "add one of its members to the path: a$"),
        (tmp_path / "g/names", "real numbers"),
        (tmp_path / "g/waves", "complex64"),
        (tmp_path / "notes.txt", "is a file"),
        (tmp_path / "bad", "not valid JSON"),
        (tmp_path / "empty.zip", "no Zarr array"),
        ("nonsense://x", "cannot open"),
        (None, "real numbers"),
    ]:
        with pytest.raises(zo.SourceError, match=message):
            zo.histogram(source)
    assert not os.path.exists(tmp_path / "typo")


def test_one_place_has_one_address(tmp_path):
    saved(tmp_path / "a", DATA, (7, 9))
    (tmp_path / "link").symlink_to(tmp_path / "a")
    forms = tmp_path / "link", f"file://{tmp_path}/a", Watched(LocalStore(tmp_path / "a"))
    assert len({find_array(form).location.place.path for form in forms}) == 1
