"""Dask's own array tests, and xarray's tests of Dask, with the plugin on: ``python -m tests.dask_suite [--all]``.

This module is also the pytest plugin that turns it on.
"""

import os
import sys
import tempfile
from importlib.resources import files

import pytest

import dask_zarrops as zo

MODULES = ["array_core", "optimization", "xarray"]
XARRAYS_MODULE = "xarray.tests." + (
    "backends.test_zarr" if (files("xarray") / "tests/backends").is_dir() else "test_backends"
)
"""Its tests of Zarr, which the newest xarray for Python 3.11 keeps with those of all other formats."""
XARRAY_ON_ZARR = "TestZarrRegionAuto or TestZarrDirectoryStore and (dask or chunk or append or region or compute)"
CHOSEN = f"""
    (not test_array_core or zarr or store or persist or delayed or optimiz)
    and not test_shard_encoding_with_dask[2]
    and (not {XARRAYS_MODULE.rpartition(".")[2]}.py or ({XARRAY_ON_ZARR}))
""".replace("\n", " ")
"""The hook passes over graphs that touch no Zarr, so the rest is left to ``--all``.

The one test that is named fails without the plugin too.
"""

EXPECTED_TO_DIFFER = {
    "test_to_zarr_unknown_chunks_raises": "expects the refusal of unknown chunk sizes",
    "test_compute_chunk_sizes_warning_fixes_to_zarr": "expects the same refusal",
    "test_zarr_risky_shards_warns": "expects a warning of the data loss that the writer prevents",
}


@pytest.fixture(autouse=True)
def plugin_on():
    with zo.enable():
        yield


def pytest_collection_modifyitems(items):
    for item in items:
        if reason := EXPECTED_TO_DIFFER.get(item.originalname):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
        if item.originalname == "test_nanquantile_all_nan":  # It counts on Dask's pytest settings.
            item.add_marker(pytest.mark.filterwarnings("error:All-NaN:RuntimeWarning"))


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = os.getcwd()
    sys.path.insert(0, os.getcwd())
    names = [f"dask.array.tests.test_{name}" for name in MODULES]
    everything = ["dask.array.tests", "xarray.tests.test_weighted", "xarray.tests.test_coarsen"]
    names = [
        *("xarray.tests.test_dask", XARRAYS_MODULE),
        *(everything if "--all" in sys.argv else [*names, "-k", CHOSEN]),
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # Away from this project's pytest settings.
        options = ["-q", "-n2", "-rfEx", "-m", "not slow and not gpu", "--disable-warnings"]
        sys.exit(pytest.main([*options, "-p", "tests.dask_suite", "--pyargs", *names]))
