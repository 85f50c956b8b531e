"""Seeded data that looks like fluorescence microscopy, for the demo and the benchmarks."""

import dask.array as da
import numpy as np

from dask_zarrops.kernels.blocks import HostArray

CAMERA_OFFSET = 100


def blobs(shape: tuple[int, ...], seed: tuple[int, ...]) -> HostArray:
    """Bright Gaussian blobs on a dim background, with shot noise, over a camera offset; float32."""
    random = np.random.default_rng(seed)
    light = np.full(shape, 20, np.float32)
    for _ in range(max(1, light.size // 350_000)):
        centre, radius = random.uniform(0, shape), random.uniform(3, 9)
        box = tuple(
            slice(max(0, int(c - 4 * radius)), min(n, int(c + 4 * radius)))
            for c, n in zip(centre, shape)
        )
        distance = sum((axis - c) ** 2 for axis, c in zip(np.ogrid[box], centre))
        light[box] += random.uniform(300, 12_000) * np.exp(-distance / (2 * radius**2))
    # At 20 photons and more, Poisson noise is close to this, and this is much quicker to draw.
    noise = random.standard_normal(shape, np.float32) * np.sqrt(light)
    return np.clip(CAMERA_OFFSET + light + noise, 0, 65535)


def volume(
    shape: tuple[int, ...], dtype: str = "uint16", block: tuple[int, ...] = (64, 128, 128)
) -> da.Array:
    def made(empty: HostArray, block_id: tuple[int, ...] = ()) -> HostArray:
        return blobs(empty.shape, (2024, *block_id)).astype(dtype)

    return da.empty(shape, chunks=block, dtype=dtype).map_blocks(
        made, meta=np.empty((0,) * len(shape), dtype)
    )
