"""When a process changes over to the compiled kernels."""

from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest

import dask_zarrops as zo
from dask_zarrops.kernels import workloads
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.workloads import Workload
from tests.support.arrays import assert_same, noise, saved

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture(autouse=True)
def process(monkeypatch):
    """One that has done nothing yet."""
    process = SimpleNamespace(is_loaded=False)
    monkeypatch.setattr(workloads, "_ledger", workloads._Ledger())
    monkeypatch.setattr(workloads, "is_loaded", lambda: process.is_loaded)
    return process


def backends(workload, tasks, job="job"):
    return [workload.choose_backend(workload.size_bytes / tasks, (job, n)) for n in range(tasks)]


@pytest.mark.parametrize(
    ("size", "weight", "backend"),
    [
        (15 * GIB, 1, Backend.GENERIC),
        (16 * GIB, 1, Backend.COMPILED),
        (GIB, 4, Backend.GENERIC),
        (4 * GIB, 4, Backend.COMPILED),
    ],
)
def test_only_a_job_that_repays_the_loading_starts_with_it(size, weight, backend):
    assert backends(Workload(size, 32 * MIB, weight=weight), 4) == [backend] * 4


def test_a_worker_goes_by_the_work_that_it_has_had():
    found = backends(Workload(100 * GIB, 32 * MIB, is_on_cluster=True), 100)
    assert found == [Backend.GENERIC] * 16 + [Backend.COMPILED] * 84


def test_the_work_of_many_jobs_adds_up():
    found = [backends(Workload(GIB, 32 * MIB), 1, job) for job in range(17)]
    assert found == [[Backend.GENERIC]] * 16 + [[Backend.COMPILED]]


def test_a_small_job_neither_loads_nor_counts(process):
    small = Workload(31 * MIB, 32 * MIB)
    assert {backend for _ in range(600) for backend in backends(small, 1)} == {Backend.GENERIC}
    assert backends(Workload(GIB, 32 * MIB), 1) == [Backend.GENERIC]
    process.is_loaded = True
    assert backends(small, 1) == [Backend.GENERIC]
    assert backends(Workload(32 * MIB, 32 * MIB), 1) == [Backend.COMPILED]


@pytest.mark.parametrize("is_on_cluster", [False, True])
def test_a_least_size_of_zero_always_compiles(is_on_cluster):
    assert backends(Workload(1, 0, is_on_cluster), 1) == [Backend.COMPILED]


JOBS = {
    "one pass": lambda x: x.max(axis=0),
    "several passes": lambda x: zo.quantile(x, np.linspace(0, 1, 9)),
    "blocks": lambda x: x + 1,
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_is_compiled_from_its_second_run_on(tmp_path, job):
    values = noise((64, 128, 256), "f4")
    x = da.from_zarr(saved(tmp_path / "x", values, (8, 64, 64)))
    runs = []
    with zo.enable(), dask.config.set({"zarrops.min-compile-size": "1 MiB"}):
        for _ in range(2):
            with zo.profile() as measured:
                runs.append((JOBS[job](x).compute(), measured))
    (first, cold), (second, warm) = runs
    assert (cold.loop, warm.loop) == ("Python", "compiled")
    assert_same(first, second)


def test_another_job_with_the_same_first_stage_is_still_a_first_run(tmp_path):
    x = da.from_zarr(saved(tmp_path / "x", noise((64, 128, 256), "f4"), (8, 64, 64)))
    settings = {"zarrops.min-compile-size": "1 MiB"}
    with zo.enable(), dask.config.set(settings), zo.profile() as measured:
        x.mean().compute()
        (x - x.mean()).max().compute()
    assert measured.loop == "Python"
