import os
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
from hypothesis import strategies as st

from tests.support.arrays import chunk_shapes, stored_arrays
from tests.support.chains import assert_fused_like_stock, chains
from tests.support.fuzzing import fuzzed


@fuzzed(
    stored_arrays(
        ["u1", "i1", "u2", "i2", "u4", "i8", "f4", "f8"], ["zstd", "sharded"], wild=False
    ),
    st.data(),
)
def test_random_chains(stored, data):
    values, array = stored
    if values.dtype.kind == "f" and data.draw(st.booleans()):
        array[(0,) * values.ndim] = np.nan
    chunks = data.draw(st.sampled_from([None, -1]) | chunk_shapes(values.ndim))
    x = (
        da.from_zarr(array, chunks=chunks, inline_array=data.draw(st.booleans()))
        if chunks
        else da.from_array(array, 4)
    )
    assert_fused_like_stock(*data.draw(chains(x)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["1", "2"])
def test_on_other_hash_seeds(seed):
    here = os.path.dirname(__file__)
    tests = [
        f"{__file__}::test_random_chains",
        f"{here}/test_hook.py::test_a_dataset_of_an_array_and_its_histogram",
    ]
    environment = {**os.environ, "PYTHONHASHSEED": seed, "ZARROPS_EXAMPLES": "20"}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout
