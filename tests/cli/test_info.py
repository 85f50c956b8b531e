"""``zarrops info``."""

import json
import shutil

import numpy as np
import pytest
import tifffile
import xarray as xr
import zarr
from click.testing import CliRunner

from dask_zarrops.cli import main
from dask_zarrops.cli.examples import make_examples


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    make_examples(str(folder := tmp_path_factory.mktemp("info")))
    rain = xr.Dataset({"rain": ("time", np.zeros(5, "f4"))})
    rain.to_netcdf(folder / "old.nc", engine="scipy")
    rain.to_netcdf(folder / "new.nc", engine="h5netcdf")
    planes = np.zeros((5, 32, 48), "u1")
    tifffile.imwrite(folder / "a.ome.tif", planes, tile=(16, 16), compression="zlib")
    zarr.create_array(folder / "sharded", shape=(9, 8), chunks=(2, 2), shards=(4, 8), dtype="f2")
    for chunks in folder.glob("**/c"):  # They are not needed.
        shutil.rmtree(chunks)
    return folder


def info(*arguments):
    return CliRunner().invoke(main, ["info", *map(str, arguments)])


@pytest.mark.parametrize(
    ("name", "kind", "row"),
    [
        ("volume.zarr", "Zarr 3, 1 array", ". 16x128x128 uint16 8x64x64 zstd xarray"),
        ("sharded", "Zarr 3, 1 array", ". 9x8 float16 2x2 in shards of 4x8 zstd -"),
        (
            "plate.ome.zarr",
            "Zarr 3, OME-Zarr plate, 8 arrays",
            "B/2/1/0 2x2x128x128 uint16 1x8x64x64 zstd OME-Zarr image",
        ),
        (
            "weather.zarr",
            "Zarr 2, 4 arrays",
            "t2m 1095x36x72 int16 30x36x72 blosc-lz4 xarray, packed",
        ),
        (
            "calls.vcz",
            "Zarr 2, VCF-Zarr, 11 arrays",
            "call_genotype 2000x100x2 int8 250x100x2 blosc-lz4 VCF-Zarr",
        ),
        ("scan.h5", "HDF5, 1 array", "raw/volume 16x128x128 uint16 8x64x64 deflate -"),
        (
            "weather.nc/t2m",
            "netCDF-4, 1 array",
            "t2m 1095x36x72 int16 30x36x72 deflate netCDF, packed",
        ),
        ("old.nc", "netCDF-3, 1 array", "rain 5 float32 - - netCDF"),
        ("a.ome.tif", "TIFF, 1 array", "0 5x32x48 uint8 1x16x16 adobe_deflate OME-TIFF"),
    ],
)
def test_every_kind_of_source(folder, name, kind, row):
    lines = [" ".join(line.split()) for line in info(folder / name).output.splitlines()]
    assert lines[0].endswith(f": {kind}")
    assert row in lines


def test_json(folder):
    printed = json.loads(info(folder / "sharded", "--json").output)
    (array,) = printed["arrays"]
    assert (printed["version"], array["chunks"], array["shards"]) == (1, [2, 2], [4, 8])


def test_an_array_that_cannot_be_read_is_listed_and_its_name_stays_text(tmp_path):
    zarr.create_group(tmp_path).create_array("a\x1b[31m", shape=(3,), dtype="u1")
    (document,) = tmp_path.glob("*/zarr.json")
    document.write_text(document.read_text().replace("zstd", "unheard-of"))
    assert " ".join(info(tmp_path).output.split()).endswith("a\\x1b[31m 3 uint8 3 unheard-of -")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("info scan.h5/other", "has no array at or under 'other'; it holds raw/volume"),
        ("summarize scan.h5/raw/vol", "it holds raw/volume"),
        ("summarize new.nc", "add one of its arrays to the path: rain"),
        ("summarize new.nc/time", "it holds rain"),
        ("summarize plate.ome.zarr --axis z", "for --axis, add one well and field to the path"),
    ],
)
def test_a_wrong_member_is_answered_with_the_right_ones(folder, monkeypatch, line, advice):
    monkeypatch.chdir(folder)
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code != 0
    assert result.stderr.endswith(f"{advice}\n")


def test_every_store_of_the_corpus(corpus):
    roots = [
        path.parent
        for name in ("zarr.json", ".zgroup", ".zarray")
        for path in corpus.glob(f"*/*/{name}")
    ]
    assert roots
    assert [(root, result.output) for root in roots if (result := info(root)).exit_code] == []
