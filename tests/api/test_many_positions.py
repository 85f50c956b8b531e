"""Histograms, quantiles and summaries for every pixel."""

import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import strategies as st
from skimage.filters import threshold_otsu

import dask_zarrops as zo
from dask_zarrops.reducers.quantiles import choosing as quantiles
from tests.support.arrays import assert_same, noise, saved, stored_arrays
from tests.support.fuzzing import fuzzed
from tests.support.stores import watched


@pytest.mark.parametrize("dtype", ["u2", "f4"])
@pytest.mark.parametrize("limits", [(0, 40), None])
def test_a_histogram_for_each_pixel_in_many_blocks(dtype, limits):
    values = noise((30, 40, 50), dtype)
    with dask.config.set({"zarrops.task-memory": "32 KiB", "zarrops.batch-size": "64 KiB"}):
        lazy = zo.histogram(saved({}, values, (10, 20, 10)), 9, limits, axis=0)
    counts, edges = dask.compute(*lazy)
    assert lazy[0].npartitions > 4
    assert_same(edges, np.histogram_bin_edges(values, 9, limits))
    assert_same(
        counts,
        np.apply_along_axis(lambda v: np.histogram(v, edges)[0], 0, values).transpose(1, 2, 0),
    )


@fuzzed(
    stored_arrays(["u1", "i2", "i4", "u8", "f4"], ["zstd"], wild=False, min_dims=2),
    st.booleans(),
    st.booleans(),
    examples=0.5,
)
def test_a_summary_for_each_position(stored, has_samples, is_limited):
    values, array = stored
    where = noise(values.shape, "u1", 1) > 6
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        if not has_samples:
            patch.setattr(quantiles, "_MAX_SAMPLED", 0)
            patch.setattr(quantiles, "_MAX_SAMPLED_BYTES", 0)
        limits = (0, 30) if is_limited else None
        summary = zo.summarize(
            array, q=[0.25, 0.5], bins=5, range=limits, axis=0, where=where
        ).compute()
        kept = np.where(where, values.astype(float), np.nan)
        for name in ("min", "max", "mean", "std"):
            np.testing.assert_allclose(
                getattr(summary, name), getattr(np, f"nan{name}")(kept, 0), atol=1e-12
            )
        np.testing.assert_allclose(
            summary.quantiles, np.nanquantile(kept, [0.25, 0.5], 0), atol=1e-5
        )
    assert_same(summary.count, where.sum(0))
    assert_same(summary.missing, (~where).sum(0))
    for at in np.ndindex(values.shape[1:]):
        series = values[:, *at][where[:, *at]]
        assert_same(
            summary.histogram.values()[at], np.histogram(series, summary.histogram.edges)[0]
        )
        if series.size and series.dtype.kind != "f":
            assert summary.otsu[at] == threshold_otsu(series.astype(int))


def test_a_summary_too_large_to_wait_for_its_range_takes_a_pass_for_it():
    values = noise((400, 30, 30), "f4")
    array, store = watched(values, (400, 10, 10))
    with dask.config.set({"zarrops.max-state-size": "1 MiB"}):
        summary = zo.summarize(array, bins=4, axis=0).compute()
    assert store.passes == 2
    assert_same(summary.histogram.edges, np.histogram_bin_edges(values, 4))
    np.testing.assert_allclose(summary.quantiles[1], np.median(values, 0), atol=1e-5)


def test_a_summary_that_would_not_fit_is_refused():
    with pytest.raises(zo.LimitError, match="max-state-size.*come in blocks"):
        zo.summarize(da.zeros((10, 2000, 2000)), axis=0)


def test_weighted_and_joint_histograms_have_small_plans(tmp_path):
    for name in "ab":
        zarr.create_array(
            tmp_path / name, shape=(13_000, 8192, 8192), chunks=(64, 128, 128), dtype="u2"
        )
    a, b = tmp_path / "a", tmp_path / "b"
    for lazy in (
        zo.histogram(a, weights=b),
        zo.histogram(a, weights=np.ones(8192)),
        zo.histogram2d(a, b, 9, [(0, 9)] * 2),
    ):
        assert len(lazy[0].dask) < 5000


def test_the_columns_of_a_table_are_read_together():
    table = noise((500, 3), "f4")
    array, store = watched(table, (100, 3))
    limits = [(-20, 50)] * 3
    assert_same(zo.histogramdd(array, 4, limits)[0].compute(), np.histogramdd(table, 4, limits)[0])
    assert store.passes == 1
