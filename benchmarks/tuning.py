"""Dask as an expert tunes it: the zarrs pipeline, blocks of eight chunks, flox and bottleneck."""

from contextlib import contextmanager
from math import prod

import xarray as xr
import zarr

from benchmarks.harness import THREADS

_CHUNKS_IN_A_BLOCK = 8
_MAX_BLOCK_BYTES = 128 << 20


@contextmanager
def tuned():
    settings = {"codec_pipeline.path": "zarrs.ZarrsCodecPipeline", "threading.max_workers": THREADS}
    with zarr.config.set(settings), xr.set_options(use_bottleneck=True):
        yield


def blocks_for(array):
    """Chunks are joined from the last axis on, as far as Dask's usual size of a block."""
    size = prod(array.chunks) * array.dtype.itemsize
    room, block = max(1, min(_CHUNKS_IN_A_BLOCK, _MAX_BLOCK_BYTES // size)), list(array.chunks)
    for axis in reversed(range(array.ndim)):
        times = min(room, -(-array.shape[axis] // block[axis]))
        block[axis], room = block[axis] * times, room // times
    return tuple(block)
