"""Graphs that keep their blocks: plain reads, unknown functions, stores and pyramids."""

import threading
from contextlib import nullcontext
from functools import partial

import dask.array as da
import numpy as np
import zarr
from dask.array.optimization import optimize as stock_optimize
from dask.base import collections_to_expr

import dask_zarrops as zo
from benchmarks.axes import opened, paths_in
from benchmarks.harness import in_new_process, ratio, row, seconds, table
from benchmarks.peers import decode_only
from benchmarks.volumes import LZ4, tiled
from benchmarks.writing import digest


def own_function(block):
    return block[:, ::4, ::4] // 2


def _mapped(x, _):
    chunks = (x.chunks[0], *(tuple(-(-n // 4) for n in sizes) for sizes in x.chunks[1:]))
    return x.map_blocks(own_function, chunks=chunks, dtype=x.dtype).compute()


def _anomaly(ds, _):
    return (ds.t2m - ds.t2m.mean("time")).std(("lat", "lon")).values


def _doubled(ds, target):
    (ds[["u"]] * 2).to_zarr(target, consolidated=False)
    return [f"{target}/u"]


def _pyramid(x, target):
    """Each level is made from the one stored before it."""
    chunks, levels = x.chunksize, [f"{target}/{level}" for level in (1, 2, 3)]
    for level in levels:
        halved = da.coarsen(np.mean, x, {0: 2, 1: 2, 2: 2}, trim_excess=True)
        halved.astype("u2").rechunk(chunks).to_zarr(level, compressors=LZ4)
        x = da.from_zarr(level)
    return levels


def _coarser(ds, _):
    return ds.sst.coarsen(lat=4, lon=4, boundary="trim").mean().values


JOBS = [
    ("`x[:128].compute()`", "x", None, lambda x, _: x[:128].compute()),
    ("`x.map_blocks(own_function)`", "x", "", _mapped),
    ('`(t2m - t2m.mean("time")).std(("lat", "lon"))`', "ds", "t2m", _anomaly),
    ('`(ds[["u"]] * 2).to_zarr(path)`', "ds", "u", _doubled),
    ("three levels of `da.coarsen(np.mean, ...)`, each stored", "x", "", _pyramid),
    ("`ds.sst.coarsen(lat=4, lon=4).mean()`", "ds", "sst", _coarser),
]


def _done(job, data, path, target, plugin):
    with zo.enable() if plugin else nullcontext():
        return job(opened(data, path), target)


def _answer(found):
    return [digest(path) for path in found] if isinstance(found, list) else found


def run(bench):
    paths, target = paths_in(bench), bench.fresh("out.zarr")
    table("Any graph", "job", "time", "over stock", "floor", "time over floor")
    for title, data, array, job in JOBS:
        contenders = {
            name: partial(_done, job, data, paths[data], target, name == "hook")
            for name in ("stock", "hook")
        }
        if array is not None:
            contenders["floor"] = partial(decode_only, f"{paths[data]}/{array}")
        took = bench.race(contenders, before=partial(bench.fresh, "out.zarr"), answer=_answer)
        floor = took.get("floor")
        over_floor = (seconds(floor), ratio(took["hook"] / floor)) if floor else ("", "")
        row(title, seconds(took["hook"]), ratio(took["stock"] / took["hook"]), *over_floor)
    _needed_twice(bench, paths["x"])
    _overhead(bench, paths["x"])


def _needed_twice(bench, path):
    """The longer array's chunk files are hard links to the shorter one's."""
    shape = zarr.open_array(path).shape
    longer = tiled(bench, path, (10 * shape[0], *shape[1:]))[0]
    job = "result = (x - x.mean()).map_blocks(lambda block: block[:1]).max().compute()"
    table("A source that is needed twice", "route", "peak memory", "at ten times the size")
    for title, setup in {"stock": "", "hook": "zo.enable()"}.items():
        peaks = (
            in_new_process(f"x = da.from_zarr({own!r}); {setup}", job)[1] for own in (path, longer)
        )
        row(title, *(f"{peak:,} MiB" for peak in peaks))


def _as_computed(lazy):
    """The graph and the keys that ``compute`` hands to the hook."""
    finalized = collections_to_expr(lazy).finalize_compute()
    return finalized.hlg, finalized.__dask_keys__()


def _overhead(bench, path):
    array = zarr.open_array(path)
    x, plain = da.from_zarr(array), da.ones(array.shape, chunks=array.chunks)
    locked = da.from_array(array, array.chunks, lock=threading.Lock(), name=False)
    shape = array.shape if bench.small else (2304, 8192, 8192)
    large, target = (
        zarr.create_array(bench.fresh(name), shape=shape, chunks=array.chunks, dtype="u2")
        for name in ("in.zarr", "out.zarr")
    )
    large = da.from_zarr(large)
    halves = dict.fromkeys(range(3), 2)
    table("The time to optimise", "graph", "chunks", "the hook's own time over stock's")
    for title, source, build in [
        ("no Zarr", plain, lambda x: (x + x[::-1]).std()),
        ("Zarr under a lock", locked, lambda x: x.rechunk((100, 200, 200)).sum()),
        ("an unknown function", x, lambda x: x.map_blocks(np.sort).sum()),
        ("an unknown function", large, lambda x: x.map_blocks(np.sort).sum()),
        ("the same after a crop", large, lambda x: x[1:, 5:].map_blocks(np.sort)),
        ("the same after a rechunk", large, lambda x: x.rechunk(100).map_blocks(np.sort)),
        ("a source needed twice", large, lambda x: (x - x.mean()).map_blocks(np.sort)),
        ("`da.coarsen`", large, lambda x: da.coarsen(np.mean, x, halves).astype("u2")),
        ("`da.store`", large, lambda x: da.store(x * 2, target, False, compute=False)),
    ]:
        graph, keys = _as_computed(build(source))
        alone = type(zo.optimize)(previous=lambda dsk, keys: dsk)
        took = bench.race(
            {"hook": partial(alone, graph, keys), "stock": partial(stock_optimize, graph, keys)},
            answer=lambda found: found is not None,
            turns=1 if source is large else 5,
        )
        row(title, f"{source.npartitions:,}", ratio(took["hook"] / took["stock"]))
