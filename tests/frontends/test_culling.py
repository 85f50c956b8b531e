"""No chunk is read that stock would cull, wherever in a chain the selection comes."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import strategies as st

import dask_zarrops as zo
from tests.support.arrays import noise
from tests.support.chains import pipelines
from tests.support.fuzzing import fuzzed
from tests.support.stores import watched

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Stock's, of series of NaN.


def assert_reads_no_other_chunk(results, store):
    expected, stocks_chunks = dask.compute(*results, scheduler="sync"), set(store.gets)
    store.reset()
    with zo.enable():
        found = dask.compute(*results, scheduler="sync")
    assert set(store.gets) <= stocks_chunks
    for ours, stocks in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, stocks, rtol=1e-9, atol=1e-9)
    return stocks_chunks


NODES = {
    "reduction": lambda x: x.mean(axis=1, keepdims=True),
    "anomaly": lambda x: x - x.mean(axis=1, keepdims=True),
    "rolling": lambda x: xr.DataArray(x).rolling(dim_0=2, min_periods=1).max().data,
    "two nodes": lambda x: x.cumsum(axis=1).max(axis=1, keepdims=True),
    "points": lambda x: x.vindex[:, [0, 5]].transpose(1, 0, 2),
    "overlap": lambda x: x.map_overlap(lambda block: block + 1, {1: 1}, "none", meta=x._meta),
}
SELECTIONS = {
    "lists": lambda y: y[[39, 1, 1]][:, :, [0, 23]],
    "steps": lambda y: y[::-19, :, ::20],
    "points": lambda y: y.vindex[[39, 0, 20], :, [0, 23, 9]],
}


@pytest.mark.parametrize("selection", SELECTIONS)
@pytest.mark.parametrize("node", NODES)
def test_a_selection_after_a_node_skips_the_chunks_between(node, selection):
    array, store = watched(noise((40, 6, 24), "f8"), (2, 6, 4))
    lazy = SELECTIONS[selection](NODES[node](da.from_zarr(array))).max()
    assert zo.explain(lazy).results[0].fused
    assert len(assert_reads_no_other_chunk([lazy], store)) < array.nchunks / 4


@fuzzed(st.data(), examples=0.5)
def test_random_pipelines(data):
    chunks = data.draw(st.tuples(st.integers(1, 3), st.integers(2, 4)))
    array, store = watched(noise((12, 8), "i2"), chunks)
    assert_reads_no_other_chunk(data.draw(pipelines(da.from_zarr(array))), store)
