import os
import pickle
import warnings

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import tensorstore
import xarray as xr
import zarr
from hypothesis import strategies as st
from zarr.storage import LocalStore, MemoryStore

import dask_zarrops as zo
from dask_zarrops.storage.hdf5.opening import hdf5_hierarchy
from tests.support.arrays import LAYOUTS, assert_same, assert_same_bits, noise, saved, stored_arrays
from tests.support.fuzzing import fuzzed
from tests.support.stores import Watched, assert_plain_zarr, files_in, is_chunk, watched

DATA = noise((30, 40), "u2") + 8


@fuzzed(stored_arrays(), st.data())
def test_any_array_with_any_changes(stored, data):
    values, array = stored
    changes = data.draw(
        st.sampled_from(
            [
                {},
                {"chunks": (4,) * values.ndim},
                {"zarr_format": 2},
                {"zarr_format": 3},
                {"compressors": None},
            ]
        )
    )
    target = MemoryStore()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", zo.NotCarriedWarning)
        zo.copy(array, target, verify=True, **changes)
    copied = zarr.open_array(target)
    assert_same_bits(copied[...], values)
    assert_same_bits(
        np.array(copied.fill_value, values.dtype), np.array(array.fill_value, values.dtype)
    )
    assert changes or copied.metadata == array.metadata


@pytest.mark.parametrize(
    "layout", ["raw", "zstd", "blosc", "gzip", "crc32c", "sharded", "index first", "v2 blosc"]
)
def test_the_same_layout_moves_bytes_and_drops_stored_fill(tmp_path, layout):
    data = DATA.copy()
    data[:20] = 7
    array = saved(
        tmp_path / "a",
        data,
        (10, 10),
        layout,
        fill_value=7,
        attributes={"a": [1]},
        config={"write_empty_chunks": True},
    )
    with zo.profile() as measured:
        zo.copy(tmp_path / "a", tmp_path / "b")
    assert (measured.chunks["decoded"], measured.chunks["written"]) == (0, 4)
    assert zarr.open_array(tmp_path / "b").metadata == array.metadata
    assert_same(zarr.open_array(tmp_path / "b")[:], data)
    assert len(list(filter(is_chunk, files_in(tmp_path / "b")))) == (2 if array.shards else 4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_truncated_source_chunk_is_not_copied(tmp_path, layout):
    saved(tmp_path / "a", DATA, (10, 10), layout)
    file = tmp_path / "a" / next(filter(is_chunk, files_in(tmp_path / "a")))
    file.write_bytes(file.read_bytes()[:-6])
    with pytest.raises(zo.ChunkError):
        zo.copy(tmp_path / "a", tmp_path / "b")
    assert not {"zarr.json", ".zarray"} & {*os.listdir(tmp_path / "b")}


@pytest.mark.parametrize("chunks", [(3, 40), (30, 4), (7, 7)])
def test_rechunking_decodes_each_chunk_once(chunks):
    array, store = watched(DATA, (10, 10))
    zo.copy(array, target := MemoryStore(), chunks=chunks)
    assert store.passes == 1
    assert_same(zarr.open_array(target)[:], DATA)


def test_verify_catches_a_store_that_loses_a_chunk(tmp_path):
    class Lossy(Watched):
        async def set(self, key, value):
            if key != "c/1/1":
                await super().set(key, value)

    with pytest.raises(zo.WriteError, match="verification failed.*c/1/1"):
        zo.copy(saved({}, DATA, (10, 10)), Lossy(LocalStore(tmp_path)), verify=True)
    assert files_in(tmp_path) == []


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_group_opens_only_when_complete_and_resumes(tmp_path, zarr_format):
    dataset = xr.Dataset(
        {"a": (("y", "x"), DATA), "name": ("y", [f"é{i}" for i in range(30)])}, attrs={"title": "t"}
    )
    dataset.chunk(10).to_zarr(tmp_path / "a", zarr_format=zarr_format)
    target = Watched(LocalStore(tmp_path / "b"))
    target.fail = lambda operation, key: (
        operation == "set" and key in ("a/c/2/2", "a/2.2") and 1 / 0
    )
    with pytest.raises(zo.WriteError):
        zo.copy(tmp_path / "a", target)
    assert not any(
        name.endswith(("zarr.json", ".zarray", ".zgroup")) for name in files_in(tmp_path / "b")
    )
    target.fail = lambda *_: None
    zo.copy(tmp_path / "a", target, resume=True, verify=True)
    assert set(target.sets.values()) == {1}
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "b", consolidated=True).load(), dataset)
    assert_plain_zarr(tmp_path / "b")


def test_a_target_may_replace_the_source_but_not_nest_with_it(tmp_path):
    zarr.create_group(tmp_path / "g").create_array("a", data=DATA)
    for source, target in [("g/a", "g"), ("g", "g/a"), ("g/a", "g/a/inner")]:
        with pytest.raises(zo.TargetError, match="inside"):
            zo.copy(tmp_path / source, tmp_path / target, overwrite=True)
    zo.copy(tmp_path / "g", tmp_path / "g", overwrite=True, chunks=(4, 4))
    assert zarr.open_array(tmp_path / "g/a").chunks == (4, 4)
    assert_same(zarr.open_array(tmp_path / "g/a")[:], DATA)


@pytest.mark.parametrize("name", ["1kg_2020_chrM.vcz", "chr22.vcz", "sample.vcz.zip"])
def test_filtering_vcf_zarr(corpus, tmp_path, name):
    path = corpus / "vcztools" / name
    source = zarr.open_group(
        zarr.storage.ZipStore(path) if name.endswith("zip") else path, mode="r"
    )
    position = source["variant_position"]
    where = {
        "variants": da.from_zarr(position) % 2 == 0,
        "samples": np.arange(source["sample_id"].shape[0]) != 1,
    }
    zo.copy(path, tmp_path / "out", where=where, verify=True)
    masks, copied, lengths = dask.compute(where)[0], zarr.open_group(tmp_path / "out"), set()
    for key, array in source.arrays():
        expected, names = array[...], array.attrs["_ARRAY_DIMENSIONS"]
        for axis, dimension in enumerate(names):
            expected = expected[(*[slice(None)] * axis, masks.get(dimension, slice(None)))]
        if key != "region_index":  # That is rebuilt.
            np.testing.assert_array_equal(copied[key][...], expected)
        assert (copied[key].attrs, copied[key].compressors) == (array.attrs, array.compressors)
        lengths |= {copied[key].chunks[0]} if names[0] == "variants" else set()
    assert len(lengths) == 1
    assert (
        xr.open_zarr(tmp_path / "out", consolidated=False).sizes["variants"]
        == masks["variants"].sum()
    )


@pytest.mark.parametrize("shards", [None, (20, 8)])
def test_genotypes_are_read_once_and_only_where_rows_survive(shards):
    store = Watched()
    group = zarr.create_group(store)
    quality = np.where(np.arange(100) // 20 == 2, 0, np.arange(100) % 3)
    calls = noise((100, 8), "i1")
    group.create_array("quality", data=quality + 1, chunks=(10,), dimension_names=["variants"])
    for name in ("genotype", "depth"):
        group.create_array(
            name, data=calls, chunks=(10, 4), shards=shards, dimension_names=["variants", "samples"]
        )
    store.reset()
    zo.copy(store, target := MemoryStore(), where={"variants": da.from_zarr(group["quality"]) > 1})
    reads = {key: count for key, count in store.gets.items() if key.startswith("genotype")}
    assert shards or reads == {
        f"genotype/c/{i}/{j}": 1 for i in range(10) for j in (0, 1) if i not in (4, 5)
    }
    assert store.gets["quality/c/0"] == 2
    assert_same(zarr.open_group(target)["depth"][:], calls[quality > 0])
    zo.copy(store, target, where={"variants": quality < 0}, overwrite=True)
    assert zarr.open_group(target)["depth"].shape == (0, 8)


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"rows": np.ones(30, bool)}, "names are: x, y"),
        ({"y": np.ones(29, bool)}, "length 30"),
        ({"y": np.ones(30)}, "boolean"),
    ],
)
def test_bad_masks(tmp_path, where, message):
    with pytest.raises(ValueError, match=message):
        zo.copy(saved({}, DATA, (7, 7), dimension_names=["y", "x"]), tmp_path / "a", where=where)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("dtype", ["<u2", ">f4"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "gzip"},
        {"compression": "gzip", "shuffle": True},
        {"shuffle": True},
        {"compression": "lzf", "fletcher32": True},
    ],
)
def test_an_hdf5_dataset(tmp_path, options, dtype, zarr_format):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset(
            "raw/volume", (50, 40), dtype, chunks=(10, 16), fillvalue=7, **options
        )
        dataset[:30], dataset[30:40] = DATA, 7
        dataset.attrs.update(unit="µm", spacing=np.array([0.5, 2]), code=np.bytes_("ab"))
        dataset.dims[0].label, dataset.dims[1].label = "y", "x"
        expected = dataset[:]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", zo.NotCarriedWarning)
        zo.copy(tmp_path / "a.h5/raw/volume", tmp_path / "b", verify=True, zarr_format=zarr_format)
    assert bool(caught) == (
        "fletcher32" in options or (options == {"shuffle": True} and zarr_format == 3)
    )
    copied = zarr.open_array(tmp_path / "b")
    assert_same_bits(copied[:], expected)
    # xarray would mask a format 2 fill value, so that copy has none, and stores every chunk.
    fill, stored = (7, 9) if zarr_format == 3 else (None, 15)
    assert (copied.chunks, copied.fill_value) == ((10, 16), fill)
    assert dict(copied.attrs).items() >= {"unit": "µm", "spacing": [0.5, 2], "code": "ab"}.items()
    assert len(list(filter(is_chunk, files_in(tmp_path / "b")))) == stored
    if zarr_format == 3:
        read_back = tensorstore.open(
            {"driver": "zarr3", "kvstore": f"file://{tmp_path}/b"}
        ).result()
        assert_same_bits(read_back.read().result(), expected)
        assert read_back.domain.labels == ("y", "x")


def test_a_whole_hdf5_file_and_what_it_cannot_carry(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["title"] = "scan"
        file["x"], file["g/scalar"], file["g/flags"] = np.arange(40.0), 2.5, DATA > 20
        file["g/image"], file["empty"] = DATA, np.empty((0, 2))
        file["names"] = np.array(["é", "", "b"], h5py.string_dtype())
        file["codes"], file["table"] = np.array([b"ab", b"c"]), np.ones(3, "i2,f8")
        file["x"].make_scale()
        file["g/image"].dims[1].attach_scale(file["x"])
        file["g"].attrs["pointer"] = file["x"].ref
        file["g/loop"], file["broken"] = file["g"], h5py.SoftLink("/gone")
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))
        with pytest.warns(zo.NotCarriedWarning) as caught:
            zo.copy(file, tmp_path / "b", verify=True)
        group = zarr.open_group(tmp_path / "b")
        for name in ("x", "g/scalar", "g/flags", "g/image", "empty", "codes", "table"):
            np.testing.assert_array_equal(group[name][...], file[name][...])
    for name in ("pointer", "g/loop", "broken", "ragged"):
        assert name in str([warning.message for warning in caught])
    assert (group["names"][:].tolist(), group.attrs["title"]) == (["é", "", "b"], "scan")
    assert group["g/image"].metadata.dimension_names == ("phony_dim_30", "x")
    assert pickle.loads(
        pickle.dumps(hdf5_hierarchy(str(tmp_path / "a.h5"), "").arrays["x"])
    ).layout.shape == (40,)
    with pytest.raises(zo.SourceNotFoundError, match="it holds"):
        zo.copy(tmp_path / "a.h5/typo", tmp_path / "c")


def test_an_hdf5_chunk_stored_without_its_filter(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("d", data=DATA, chunks=(15, 40), compression="gzip")
        dataset.id.write_direct_chunk((15, 0), DATA[15:].tobytes(), filter_mask=1)
    zo.copy(tmp_path / "a.h5/d", tmp_path / "b")
    assert_same(zarr.open_array(tmp_path / "b")[:], DATA)


def test_other_files_are_reported_and_never_lost_in_place(tmp_path):
    zarr.create_group(tmp_path / "a").create_array("v", data=DATA)
    saved(tmp_path / "a/orphans/w", DATA, (9, 9))
    with pytest.warns(zo.NotCarriedWarning, match="orphans"):
        zo.copy(tmp_path / "a", tmp_path / "b")
    with pytest.raises(zo.TargetError, match="would lose orphans"):
        zo.copy(tmp_path / "a", tmp_path / "a", overwrite=True)


@pytest.mark.parametrize(
    ("changes", "chunks", "shards"),
    [
        ({"chunks": 4}, (4, 4), (16, 16)),
        ({"chunks": (7, -1)}, (7, 40), (14, 40)),
        ({"chunks": None}, (7, 7), (14, 14)),
        ({"shards": 10}, (5, 5), (10, 10)),
        ({"shards": None}, (7, 7), None),
    ],
)
def test_every_way_to_spell_chunks(changes, chunks, shards):
    zo.copy(saved({}, DATA, (7, 7), "sharded"), target := MemoryStore(), **changes)
    copied = zarr.open_array(target)
    assert (copied.chunks, copied.shards) == (chunks, shards)
    assert_same(copied[:], DATA)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_reads_converted_hdf5_as_it_was_meant(tmp_path, zarr_format):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["plain"] = np.arange(3)
        file.create_dataset("packed", data=np.array([0, -9, 2], "i2"), fillvalue=-9)
        file["packed"].attrs.update(_FillValue=np.array([-9], "i2"), scale_factor=np.array([2.0]))
        file["plain"].dims[0].label = file["packed"].dims[0].label = "x"
    zo.copy(tmp_path / "a.h5", tmp_path / "b", zarr_format=zarr_format)
    dataset = xr.open_zarr(tmp_path / "b", consolidated=False)
    assert_same(dataset.plain.values, np.arange(3))
    np.testing.assert_array_equal(dataset.packed.values, [0, np.nan, 4])


def test_an_hdf5_file_held_in_memory_is_refused(tmp_path):
    with (
        h5py.File(tmp_path / "a.h5", "w", driver="core") as file,
        pytest.raises(zo.SourceError, match="core"),
    ):
        zo.copy(file, tmp_path / "b")


def test_verifying_a_member_that_is_all_fill(tmp_path):
    zarr.create_group(tmp_path / "a").create_array("empty", shape=(4,), dtype="u1", fill_value=3)
    zo.copy(tmp_path / "a", tmp_path / "b", verify=True)
    assert zarr.open(tmp_path / "b/empty")[:].tolist() == [3] * 4


def test_a_zlib_chunk_with_bytes_after_its_stream(tmp_path):
    zarr.create_array(
        tmp_path / "a", data=DATA, zarr_format=2, compressors={"id": "zlib", "level": 1}
    )
    with open(tmp_path / "a/0.0", "ab") as chunk:
        chunk.write(bytes(8))
    zo.copy(tmp_path / "a", tmp_path / "b", zarr_format=3)
    assert_same(zarr.open(tmp_path / "b")[:], DATA)


def test_zarrs_warning_is_not_repeated_for_each_array(tmp_path):
    group = zarr.create_group(tmp_path / "a", zarr_format=2)
    for length in range(1, 6):
        group.create_array(f"names{length}", data=np.array([b"x"] * 4, f"S{length}"))
    with warnings.catch_warnings(record=True, action="default") as caught:
        zo.copy(tmp_path / "a", tmp_path / "b", zarr_format=3, chunks=2)
    assert [type(each.message).__name__ for each in caught].count(
        "UnstableSpecificationWarning"
    ) == 1
