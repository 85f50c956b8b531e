import gc
import os
import signal
from pathlib import Path

import dask
import pytest
from hypothesis import HealthCheck, settings

import dask_zarrops as zo
from dask_zarrops.kernels.backends import Backend
from tests.support import devices

settings.register_profile(
    "seeded",
    derandomize="ZARROPS_FRESH_SEEDS" not in os.environ,
    database=None,
    deadline=None,
    print_blob=True,
    max_examples=int(os.environ.get("ZARROPS_EXAMPLES", 30)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell's background jobs ignore Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Spare each full garbage collection the modules and the tests, which is a tenth of the time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def plugin_left_off():
    yield
    zo.disable()


@pytest.fixture
def plugin():
    with zo.enable():
        yield


@pytest.fixture
def small_batches():
    """Many tasks and a deep tree, even for a small array."""
    with dask.config.set({"zarrops.batch-size": "256 KiB", "zarrops.split-every": 2}):
        yield


@pytest.fixture(scope="session")
def corpus():
    folder = os.environ.get("ZARROPS_CORPUS")
    if not folder:
        pytest.skip("ZARROPS_CORPUS does not name the corpus of public Zarr stores")
    return Path(folder)


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def cupy(request):
    """CuPy on a real device, or its stand-in that runs the same kernels on the CPU."""
    with devices.module_for(request.param) as module:
        yield module


@pytest.fixture(
    params=[
        "generic",
        "cpu",
        pytest.param("emulated", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def backend(request):
    return request.param


@pytest.fixture
def xp(backend):
    """The array module of each back end."""
    with devices.module_for("cpu" if backend == "generic" else backend) as module:
        yield module


@pytest.fixture
def kernels(backend, xp):
    return (Backend.GENERIC if backend == "generic" else Backend.COMPILED).kernels_for(xp.zeros(1))
