import ast
import os
import pickle
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from click.testing import CliRunner

import dask_zarrops as zo
from dask_zarrops.cli import main
from tests.support.arrays import noise, saved
from tests.support.servers import cluster

PACKAGE = Path(zo.__file__).parent
LAYERS = [
    "allocator config errors metrics tables",
    "kernels",
    "storage",
    "reducers",
    "plan",
    "planner",
    "execute",
    "write",
    "frontends",
    "api",
    "cli xarray",
]


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        check=True,
        capture_output=True,
        text=True,
    ).stdout.strip()


def test_imports_point_down_the_layers():
    height = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    for file in PACKAGE.rglob("*.py"):
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text())):
            if own in height and isinstance(node, ast.ImportFrom):
                package, _, module = node.module.partition(".")
                assert (
                    package != "dask_zarrops"
                    or height.get(module.partition(".")[0], 0) <= height[own]
                ), file
                assert package != "dask" or not module.startswith("_") or own == "frontends", file


def test_importing_and_help_load_nothing_heavy():
    code = """
import sys, dask_zarrops, dask_zarrops.cli, dask
dask_zarrops.cli.main(["copy", "--help"], standalone_mode=False)
print(sorted({"numba", "cupy", "distributed", "xarray", "matplotlib", "zarr", "rich"} & sys.modules.keys()),
      dask.config.get("array_optimize", None), dask.config.get("zarrops.split-every"))
"""
    assert python(code, DASK_ZARROPS__SPLIT_EVERY="3").endswith("[] None 3")


def test_a_wrong_path_is_reported_before_the_heavy_imports(tmp_path):
    code = f"""
import sys, dask_zarrops.cli
for command in ["summarize"], ["labels"], ["copy"]:
    paths = [{str(tmp_path / "a")!r}, "b"][: 1 + (command == ["copy"])]
    assert dask_zarrops.cli.main(command + paths, standalone_mode=False) == 1
print(sorted({{"dask.array", "zarr"}} & sys.modules.keys()))
"""
    assert python(code) == "[]"


@pytest.mark.parametrize("spelling", ["a/.zarray", "a/zarr.json", "no/../a", "a/"])
def test_odd_spellings_of_a_path_pass_that_check(tmp_path, spelling):
    saved(tmp_path / "a", np.arange(4), (2,))
    assert CliRunner().invoke(main, ["summarize", f"{tmp_path}/{spelling}"]).exit_code == 0


def test_small_jobs_never_import_numba(tmp_path):
    saved(tmp_path / "a", noise((8, 128, 256), "u2"), (8, 16, 16))
    code = f"""
import os, sys
sys.modules |= {{"sparse": None, "numbagg": None}}  # Dask imports these, and they import Numba.
import dask.array as da, dask_zarrops as zo, dask_zarrops.cli
os.chdir({str(tmp_path)!r})
dask_zarrops.cli.main(["summarize", "a"], standalone_mode=False)
unwanted = {{"distributed", "rich"}} & sys.modules.keys()
zo.enable()
x = da.from_zarr("a")
da.compute(x.std(axis=0), da.histogram(x / 2, 9, (0, 9))[0], da.from_zarr("a", chunks=-1))
zo.to_zarr(x[x > 9], "b"), zo.copy("a", "c"), zo.groupby("a", "a").median().compute()
print(sorted(unwanted | {{"numba"}} & sys.modules.keys()))
"""
    assert python(code).endswith("[]")


def test_the_version_is_the_installed_one_and_heads_the_changelog():
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text("utf-8")
    newest = next(line for line in changelog.splitlines() if line.startswith("## "))
    assert zo.__version__ == version("dask-zarrops") == newest.removeprefix("## ")


def test_every_public_name_is_there_and_has_an_example():
    for name in zo.__all__:
        value = getattr(zo, name)
        assert value.__doc__
        assert isinstance(value, type) or name == "optimize" or ">>>" in value.__doc__


@pytest.mark.slow
def test_kernels_compile_when_no_cache_folder_is_writable():
    code = """
from numba.core import caching
for locator in caching.CacheImpl._locator_classes:
    locator.from_function = classmethod(lambda *_: None)
import numpy as np, dask_zarrops as zo
from numba.core import event
with event.install_recorder("numba:compile") as compiling:
    median = zo.median(np.arange(50_001, dtype="u2")).compute()
print(median, bool(compiling.buffer))
"""
    assert python(code, DASK_ZARROPS__MIN_COMPILE_SIZE="0") == "25000.0 True"


@pytest.mark.slow
def test_enabling_from_configuration_alone(tmp_path):
    with cluster(tmp_path, workers=1) as client:
        code = f"import distributed, dask.array as da; distributed.Client('{client.scheduler.address}')"
        code += "; print(da.Array.__dask_optimize__)"
        assert python(code, DASK_DISTRIBUTED__CLIENT__PRELOAD="['dask_zarrops']").startswith("Hook")


@pytest.mark.parametrize(
    "scheduler", ["sync", "threads", pytest.param("processes", marks=pytest.mark.slow)]
)
def test_profile_on_local_schedulers(tmp_path, scheduler):
    data = noise((100, 50), "u2")
    data[:10] = 0
    saved(tmp_path / "a", data, (1, 50))
    with dask.config.set(scheduler=scheduler, num_workers=2), zo.profile() as measured:
        zo.to_zarr(da.from_zarr(tmp_path / "a"), tmp_path / "b")
    assert measured.chunks == {"decoded": 90, "written": 90, "skipped": 20}
    assert measured.bytes["decoded"] == 9000
    assert all(measured.seconds.values())
    assert "chunks too small" in repr(measured)
    assert "chunks too small" in measured._repr_html_()


def test_the_profile_names_a_slow_codec(tmp_path):
    saved(tmp_path, noise(2**20, "u2"), (2**18,), "v2 bz2")
    with zo.profile() as idle:
        np.zeros(1)
    with zo.profile() as measured:
        zo.median(tmp_path).compute()
    assert idle.bottleneck is None
    assert measured.advice.startswith("codec-bound")


def test_every_error_keeps_its_type_on_the_way_from_a_worker():
    from distributed.core import error_message

    for name in zo.__all__:
        if name.endswith("Error"):
            received = error_message(getattr(zo, name)("why"))["exception"].data
            received = pickle.loads(received) if isinstance(received, bytes) else received
            assert (type(received), str(received)) == (getattr(zo, name), "why")


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_freed_memory_is_reused_only_while_a_task_runs():
    code = """
from resource import getrusage
from dask_zarrops.allocator import reusing_memory
def faults():
    before = getrusage(0).ru_minflt
    for _ in range(20):
        b"x" * int(1e6 + _)
    return getrusage(0).ru_minflt - before
with reusing_memory():
    inside = faults()
print(faults() > 5 * inside)
"""
    assert python(code, MALLOC_TRIM_THRESHOLD_="65536") == "True"


def test_no_phase_is_blamed_for_time_that_went_elsewhere(tmp_path):
    with zo.profile() as measured:
        zo.sum(saved(tmp_path, noise((40, 40), "u2"), (20, 20))).compute()
    measured.wall_seconds = 2 + 4 * sum(measured.seconds.values())
    assert measured.advice.startswith("most of the time went elsewhere")
