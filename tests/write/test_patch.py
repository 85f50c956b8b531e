"""Under the plugin, ``da.to_zarr`` behaves as stock does wherever stock is right."""

import inspect
from contextlib import nullcontext

import dask
import dask.array as da
import numpy as np
import pytest
import zarr

import dask_zarrops as zo
from tests.support.arrays import assert_same, saved

VALUES = np.arange(64) * 1.5
TAKES_CHUNKS = "mode" in inspect.signature(da.to_zarr).parameters
new_dask = pytest.mark.skipif(not TAKES_CHUNKS, reason="older Dask takes neither chunks nor dtype")


def overwriting(path, **options):
    saved(path, VALUES * 0, (8,))
    return da.to_zarr(da.from_array(VALUES, 4), str(path), overwrite=True, **options)


def masked(path, **options):
    return da.to_zarr(da.ma.masked_less(da.from_array(VALUES, 4), 0), str(path), **options)


def sharing_chunks(path, **options):
    return da.to_zarr(da.from_array(VALUES, 4), str(path), chunks=(16,), dtype="i1", **options)


def among_other_files(path, **options):
    path.mkdir()
    (path / "README").write_text("mine")
    return masked(path, **options)


def into_itself(path, **options):
    z = saved(path, np.arange(64, dtype="i2"), (64,))
    return da.to_zarr(da.from_zarr(z) * 1.5, z, **options)


@pytest.mark.parametrize("compute", [True, False])
@pytest.mark.parametrize("return_stored", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        overwriting,
        masked,
        among_other_files,
        into_itself,
        pytest.param(sharing_chunks, marks=new_dask),
    ],
)
def test_return_type_casting_and_side_effects(tmp_path, call, compute, return_stored):
    def observed(path, context):
        with context, dask.config.set(scheduler="sync"):
            result = call(path, compute=compute, return_stored=return_stored)
            before = zarr.open_array(path)
            before.attrs["units"], seen = "m", before[:]
            computed = result.compute() if result is not None else None
        after = zarr.open_array(path)
        stored = computed.tolist() if return_stored else None
        kind = type(result), getattr(result, "shape", None)
        return kind, seen.tolist(), stored, after[:].tolist(), after.metadata

    assert observed(tmp_path / "ours", zo.enable()) == observed(tmp_path / "stock", nullcontext())


def test_the_function_itself_refuses_what_stock_would_cut(tmp_path):
    z = saved(tmp_path, np.arange(64), (64,))
    with pytest.raises(ValueError, match="do not all fit"):
        zo.to_zarr(da.from_zarr(z) * 1.5, z)
    assert_same(z[:], np.arange(64))


def test_blocks_of_another_dtype_are_cast_as_stock_does(tmp_path, plugin):
    x = da.arange(32, chunks=4).map_blocks(lambda block: block / 2, dtype=int)
    stored = da.to_zarr(x, tmp_path, chunks=(16,), return_stored=True)
    assert stored.chunks == x.chunks
    np.testing.assert_array_equal(stored.compute(), np.arange(32) // 2)
