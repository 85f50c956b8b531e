"""Work areas that the last release left, made by that release's own code from the history."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr

import dask_zarrops as zo
from tests.support.arrays import assert_same, saved
from tests.support.stores import assert_plain_zarr

RELEASE = "17ff0f4"
VALUES = np.arange(1, 65).reshape(8, 8)
INTERRUPTED = """
import os, dask, dask.array as da, xarray as xr, zarr, dask_zarrops as zo
from dask_zarrops.storage.backends.local import LocalBackend
replace, rename = os.replace, os.rename
def five_chunks(partial, path):
    puts.extend([path] * ("/c/" in path))
    if len(puts) > 5:
        raise KeyboardInterrupt
    replace(partial, path)
def killed_between_renames(path, new_path):
    rename(path, new_path)
    print(zo.__file__, flush=True)
    os._exit(0)
os.replace = five_chunks
dask.config.set(scheduler="sync")
for write in [
    lambda: zo.to_zarr(da.from_zarr("same") + 100, "same", mode="r+"),
    lambda: zo.to_zarr(da.from_zarr("other") + 100, "other", mode="r+"),
    lambda: zo.to_zarr(xr.open_zarr("g").v + 100, "g/v", mode="r+"),
    lambda: zo.to_zarr(da.from_zarr("aside") + 100, "aside", overwrite=True),
]:
    puts = []
    try:
        write()
    except KeyboardInterrupt:
        pass
os.replace, os.rename, LocalBackend.exchange = replace, killed_between_renames, lambda *_: False
zo.to_zarr(-da.from_zarr("swapped"), "swapped", overwrite=True)
"""


@pytest.fixture
def released(tmp_path):
    command = ["git", "archive", RELEASE, "dask_zarrops"]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"the history does not reach {RELEASE}")
    (tmp_path / "released").mkdir()
    subprocess.run(["tar", "-x", "-C", tmp_path / "released"], input=archive.stdout, check=True)
    return tmp_path / "released"


@pytest.mark.slow
def test_what_the_last_release_left_is_finished_or_put_back(tmp_path, released, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    for name in ("same", "other", "aside", "swapped"):
        saved(name, VALUES, (2, 2))
    xr.Dataset({"v": (("y", "x"), VALUES)}).chunk(2).to_zarr("g")
    environment = os.environ | {"PYTHONPATH": str(released)}
    code = subprocess.check_output([sys.executable, "-c", INTERRUPTED], env=environment, text=True)
    assert code.startswith(str(released))
    assert len(list(work.rglob("progress.json"))) == 5

    with warnings.catch_warnings(
        action="ignore"
    ):  # Dask's name for it may or may not have changed.
        zo.to_zarr(da.from_zarr("same") + 100, "same", mode="r+", resume=True)
    with pytest.raises(zo.TargetError, match="only copy"):
        zo.to_zarr(da.from_zarr("other") + 100, "other", mode="r+")
    zo.to_zarr(None, "other", resume=True)
    os.utime("g", (1, 1))
    with pytest.warns(UserWarning, match="finishing the interrupted update"):
        zo.to_zarr(xr.open_zarr("g").v + 100, "g/v", mode="r+", resume=True)
    zo.to_zarr(da.from_zarr("aside") + 100, "aside", overwrite=True)
    with pytest.raises(zo.TargetExistsError):
        zo.to_zarr(VALUES, "swapped")
    zo.to_zarr(da.from_zarr("swapped") + 100, "swapped", overwrite=True)
    for name in ("same", "other", "g/v", "aside", "swapped"):
        assert_same(zarr.open_array(name)[:], VALUES + 100)
        assert_plain_zarr(work / name)
