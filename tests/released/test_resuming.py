"""Writes that the last release left unfinished, made by that release's own code from the history."""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

from tests.support.arrays import assert_same, saved
from tests.support.stores import assert_plain_zarr

RELEASE = "a52dfde"
VALUES = np.where(np.arange(1024) % 32 > 7, np.arange(1024), 0).reshape(32, 32)
KINDS = ["new", "overwrite", "own source", "existing", "stage", "path", "copy", "filter", "hdf5"]
WRITES = """
import json, os, sys, dask, dask.array as da, numpy as np, zarr, dask_zarrops as zo
resume, puts, rename = sys.argv[1] == "resume", {}, os.replace
def counting(partial, path):
    if "/c/" in path or "/staged/" in path:
        puts[kind] = puts.get(kind, 0) + 1
        if not resume and puts[kind] > 30:
            raise KeyboardInterrupt
    rename(partial, path)
os.replace = counting
dask.config.set({"scheduler": "sync", "zarrops.batch-size": "256 KiB"})
x = da.from_zarr("source")
for kind, write in {
    "new": lambda: zo.to_zarr(x + 0, kind, resume=resume),
    "overwrite": lambda: zo.to_zarr(x.map_blocks(np.copy), kind, overwrite=True, resume=resume),
    "own source": lambda: zo.to_zarr(-da.from_zarr(kind), kind, overwrite=True, resume=resume),
    "existing": lambda: zo.to_zarr(x, zarr.open_array(kind), resume=resume),
    "stage": lambda: zo.to_zarr(x[x[:, 0] == 0], kind, sizes="stage", resume=True),
    "path": lambda: zo.to_zarr("source", kind, resume=resume),
    "copy": lambda: zo.copy("source", kind, resume=resume),
    "filter": lambda: zo.copy("source", kind, where={"y": np.ones(32, bool)}, resume=resume),
    "hdf5": lambda: zo.copy("source.h5/x", kind, resume=resume),
}.items():
    try:
        write()
    except KeyboardInterrupt:
        pass
print(json.dumps([zo.__file__, puts]))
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
def test_writes_interrupted_under_the_last_release_resume(tmp_path, released):
    def run(word, **environment):
        command = [sys.executable, "-c", WRITES, word]
        return json.loads(subprocess.check_output(command, cwd=work, env=os.environ | environment))

    work = tmp_path / "work"
    saved(work / "source", VALUES, (4, 4), dimension_names=["y", "x"])
    for kind in ("overwrite", "own source", "existing"):
        saved(work / kind, -VALUES, (4, 4))
    with h5py.File(work / "source.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(4, 4))
    code, _ = run("first", PYTHONPATH=str(released))
    assert code.startswith(str(released))
    assert len(list(work.rglob("progress.json"))) == len(KINDS)
    _, puts = run("resume")
    for kind in KINDS:
        assert_same(zarr.open_array(work / kind)[:], VALUES)
        assert_plain_zarr(work / kind)
        assert 0 < puts[kind] < (112 if kind == "stage" else 48), kind
