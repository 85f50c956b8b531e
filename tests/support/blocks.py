"""Seeing whether zarr's own indexing did the work."""

import warnings
from collections import Counter
from contextlib import contextmanager

import dask
import numpy as np
import pytest
import zarr

import dask_zarrops as zo


@contextmanager
def indexing_by_zarr():
    """Counts the reads of some values, and the writes, that go through ``zarr.Array``."""
    counts, (get, put) = Counter(), (zarr.Array.__getitem__, zarr.Array.__setitem__)

    def getting(array, index):
        found = get(array, index)
        counts["reads"] += bool(np.size(found))
        return found

    def putting(array, index, values):
        counts["writes"] += 1
        put(array, index, values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zarr.Array, "__getitem__", getting)
        patch.setattr(zarr.Array, "__setitem__", putting)
        yield counts


def assert_read_like_stock(*results, by_zarr=False, rtol=0):
    """Gives the profile of the run under the plugin."""
    with warnings.catch_warnings(action="ignore"):
        expected = dask.compute(*results, scheduler="sync", optimize_graph=False)
        with zo.enable(), indexing_by_zarr() as counts, zo.profile() as measured:
            found = dask.compute(*results)
    assert bool(counts["reads"]) == by_zarr
    for ours, theirs in zip(found, expected, strict=True):
        assert (type(ours), ours.shape, ours.dtype) == (type(theirs), theirs.shape, theirs.dtype)
        if rtol and ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=100 * rtol)
        else:
            np.testing.assert_array_equal(ours, theirs)
    return measured
