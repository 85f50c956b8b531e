import os
import shutil
import sys
import warnings
from contextlib import contextmanager

import numpy as np
import pytest

from dask_zarrops.kernels.cuda import launch


def real_cupy():
    """With ZARROPS_REQUIRE_GPU set, a missing device is a failure and not a skip."""
    give_up = pytest.fail if os.environ.get("ZARROPS_REQUIRE_GPU") else pytest.skip
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import cupy
        cupy.zeros(1)
    except (ImportError, RuntimeError) as error:
        give_up(f"no CUDA device: {str(error).strip().splitlines()[0]}")
    return cupy


@contextmanager
def module_for(back_end):
    if back_end != "emulated":
        yield np if back_end == "cpu" else real_cupy()
        return
    if not shutil.which("g++"):
        pytest.skip("emulating the CUDA kernels needs g++")
    from tests.support import emulated_cupy

    caches = launch.describe_device, launch._kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", emulated_cupy)
        for cache in caches:
            cache.cache_clear()
        yield emulated_cupy
    for cache in caches:
        cache.cache_clear()
