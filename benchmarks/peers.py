"""Other ways to the same histogram, and the floor under all of them."""

import os
from concurrent.futures import ThreadPoolExecutor

import numcodecs
import numpy as np
import tensorstore
import zarr

from benchmarks.harness import THREADS


def tensorstore_histogram(path, bins, limits):
    """Tensorstore feeding ihist, or fast-histogram for floats, in blocks of about 8 MiB."""
    import fast_histogram
    import ihist

    limit = {"limit": THREADS}
    context = {"data_copy_concurrency": limit, "file_io_concurrency": limit}
    array = tensorstore.open(
        {"driver": "zarr3", "kvstore": f"file://{path}", "context": context}
    ).result()
    depth = 128 // array.dtype.numpy_dtype.itemsize
    boxes = [
        np.s_[z : min(z + depth, array.shape[0]), y : y + 128, x : min(x + 512, array.shape[2])]
        for z in range(0, array.shape[0], depth)
        for y in range(0, array.shape[1], 128)
        for x in range(0, array.shape[2], 512)
    ]

    def counted(box):
        block = array[box].read().result().reshape(-1)
        if block.dtype.kind == "f":
            return fast_histogram.histogram1d(block, bins, limits).astype(np.int64)
        return ihist.histogram(block, parallel=False).astype(np.int64)

    with ThreadPoolExecutor(THREADS) as pool:
        counts = sum(pool.map(counted, boxes))
    return (
        counts
        if len(counts) == bins
        else np.histogram(np.arange(65536), bins, limits, weights=counts)[0]
    )


def decode_only(path):
    """Read every file and decode it into a reused buffer."""
    array = zarr.open_array(path, mode="r")
    codec = numcodecs.Zstd() if "ZstdCodec" in repr(array.compressors) else numcodecs.Blosc()
    slots = int(np.prod(array.shards) // np.prod(array.chunks)) if array.shards else 0

    def decode(files):
        out = np.empty(array.chunks, array.dtype)
        for file in files:
            with open(file, "rb", buffering=0) as stream:
                data = memoryview(stream.read())
            spans = (
                np.frombuffer(data[-16 * slots - 4 : -4], "<u8").reshape(-1, 2).tolist()
                if slots
                else [(0, len(data))]
            )
            for start, size in spans:
                if size < 2**63:
                    codec.decode(data[start : start + size], out)

    files = [os.path.join(top, name) for top, _, names in os.walk(f"{path}/c") for name in names]
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(decode, [files[n::THREADS] for n in range(THREADS)]))
