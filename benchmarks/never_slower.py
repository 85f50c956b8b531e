"""Jobs with little to gain, where the plugin has to decide that quickly and stand aside."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import flox
import numpy as np
import zarr
from dask.cache import Cache

import dask_zarrops as zo
from benchmarks.harness import ratio, row, seconds, table
from benchmarks.volumes import LZ4


def _stored(bench, name, shape, chunks, dtype="f4"):
    path = bench.folder / f"plain-{name}.zarr"
    if not (path / "done").exists():
        random = np.random.default_rng(sum(name.encode()))
        values = (100 + 10 * random.standard_normal(shape, "f4")).astype(dtype)
        zarr.create_array(bench.fresh(path.name), data=values, chunks=chunks, compressors=LZ4)
        Path(path, "done").touch()
    return da.from_zarr(path)


def _tiles(x):
    image = x[0]
    return np.stack([image[0, z % x.shape[2], :200, :200].compute() for z in range(32)])


def _scrolling(x):
    with dask.config.set({"optimization.fuse.active": False}), Cache(1e9):
        return np.stack([x[z].compute()[:8] for z in range(x.shape[0])])


def _one_by_one(arrays):
    return np.array([array.mean().compute() for array in arrays[:60]])


def _centred(arrays):
    return np.stack(dask.compute(*[array - array.mean() for array in arrays]))


def _regions(movie):
    corners = np.random.default_rng(0).integers(0, movie.shape[1] - 10, (100, 2)).tolist()
    means = [movie[:, i : i + 10, j : j + 10].mean(axis=(1, 2)) for i, j in corners]
    return np.stack(dask.compute(*means))


def _iterated(x):
    for _ in range(30):
        x = x - x.mean(axis=0) / 2
    return x.std().compute()


def _stepped(x):
    for step in range(100):
        x = x * 0.99 + step
    return x.mean().compute()


def _many_groups(x):
    groups = x.size // 4
    labels = np.random.default_rng(0).integers(0, groups, x.size)
    sums, _ = flox.groupby_reduce(
        x, labels, func="sum", expected_groups=np.arange(groups), fill_value=0
    )
    return sums.compute()


def _masked(x):
    return x[np.random.default_rng(0).random(x.size) < 0.5].mean().compute()


def _sampled(x):
    return x[np.random.default_rng(0).integers(0, x.size, x.size // 8)].mean().compute()


def jobs(bench):
    """Return each job's title, its function and its input."""
    side, count, planes, frames = (64, 4, 2, 20) if bench.small else (1024, 150, 64, 400)
    image = _stored(bench, "image", (2, 2, 32, side, side), (1, 1, 1, side // 4, side // 4), "u2")
    volume = _stored(bench, "volume", (planes, side, side), (32, side // 8, side // 8), "u2")
    tiny = [_stored(bench, f"tiny-{n}", (100, 100), (50, 50)) for n in range(count)]
    movie = _stored(
        bench, "movie", (frames, side // 2, side // 2), (20, side // 4, side // 4), "u2"
    )
    matrix = _stored(bench, "matrix", (2 * side, 2 * side), (side // 2, side // 2))
    series = _stored(bench, "series", (4 * side**2,), (side**2 // 2,))
    block = _stored(bench, "block", (32, side, side), (32, side, side))
    return [
        ("32 small tiles of an array that was already indexed", _tiles, image),
        ("scrolling through planes of 3-D chunks, under Dask's cache", _scrolling, volume),
        ("the mean of each of 60 tiny arrays, in a loop", _one_by_one, tiny),
        ("`a - a.mean()` of 150 tiny arrays, in one `compute`", _centred, tiny),
        ("the means of 100 small regions of one movie", _regions, movie),
        ("`x = x - x.mean(axis=0) / 2`, thirty times", _iterated, matrix),
        ("200 elementwise steps in a row", _stepped, matrix),
        ("`flox.groupby_reduce` with a million groups in random order", _many_groups, series),
        ("half of a long series by a mask in memory, then its mean", _masked, series),
        ("a random sample of a long series, then its mean", _sampled, series),
        ("one large chunk, reduced along an axis", lambda x: x.mean(axis=0).compute(), block),
    ]


def done(job, source, plugin):
    with zo.enable() if plugin else nullcontext():
        return job(source)


def run(bench):
    table("Never slower", "job", "stock", "plugin", "over stock")
    for title, job, source in jobs(bench):
        contenders = {n: partial(done, job, source, n == "plugin") for n in ("stock", "plugin")}
        # The two sides are close, so the quick jobs need many turns to tell them apart.
        took = bench.race(contenders, turns=51, rounding=1e-3, patience=12)
        gain = took["stock"] / took["plugin"]
        row(title, seconds(took["stock"]), seconds(took["plugin"]), ratio(gain))
