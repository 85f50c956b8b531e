"""What each shortcut gains: a job that it is for, timed with it and without."""

import sys
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import dask
import dask.array as da
import numpy as np
import xarray as xr

import dask_zarrops as zo
from benchmarks import datasets
from benchmarks.harness import in_new_process, ratio, row, seconds, table
from benchmarks.jobs import anomaly, by_random
from benchmarks.volumes import stored
from dask_zarrops.kernels import generic
from dask_zarrops.kernels.strips import deep_strips
from dask_zarrops.plan.nodes.carried import Cursor

NEVER = sys.maxsize


class Shortcut(NamedTuple):
    title: str
    job: str
    name: str
    """Of what is replaced to turn it off, within the package."""
    replacement: object


def _jobs(bench):
    ds, x = xr.open_zarr(datasets.climate(bench)), da.from_zarr(stored(bench, "half"))
    gt = da.from_zarr(f"{datasets.genotypes(bench)}/gt")
    packed = xr.open_mfdataset(datasets.yearly_files(bench), chunks={"time": 30}).t2m
    large = xr.open_zarr(datasets.variant(bench, "large chunks")).sst
    labels, small = da.from_zarr(stored(bench, "labels")), da.from_zarr(stored(bench, "small"))
    scl = xr.open_zarr(datasets.satellite(bench)).scl
    series = xr.DataArray(da.from_zarr(datasets.series(bench)), dims="time")
    table_of_five = da.from_zarr(datasets.table(bench))
    wrapped = np.roll(np.arange(ds.lon.size), 9)
    random = np.random.default_rng(0)
    is_chosen, samples = random.random(len(gt)) < 0.5, random.random(gt.shape[1]) < 0.2
    by_label = by_random(series.data[: series.size // 4], 100, 0)
    doubles = da.from_zarr(f"{datasets.variant(bench, 'float64')}/sst")[:60]
    one_block = series.data[: series.size // 4].rechunk(-1)
    index = anomaly(ds.t2m, "time.month").mean(("lat", "lon"))
    zonal = ds.t2m.data.mean(axis=2)
    by_class = by_random(ds.t2m.data[:120], 12, 1, 2)
    by_patch = by_random(ds.t2m.data[:365].rechunk(-1), ds.t2m[0].size, 1, 2)
    warm_so_far = (ds.t2m.data[:360] > 280).cumsum(axis=2)
    return {
        "maxima by very many labels, before the kernels load": by_patch.max(),
        "running counts, before the kernels load": warm_so_far.max(axis=0),
        "means of a table by random labels": by_random(table_of_five, 100, 0).mean(),
        "means by a speckled map of classes": by_random(ds.t2m.data, 12, 1, 2).mean(),
        "sums of a series by random labels": by_label.sum(),
        "float64 sums by a speckled map, before the kernels load": by_random(
            doubles, 12, 1, 2
        ).sum(),
        "spreads by a speckled map, before the kernels load": by_class.std(),
        "sums by cohort, before the kernels load": by_random(gt[:5000], 20, 1).sum(),
        "running totals too small for the kernels": ds.u.data[:120].cumsum(axis=0).max(axis=0),
        "medians of five neighbours, with gaps": da.nanmedian(table_of_five, axis=1),
        "sums of one block by random labels": by_random(one_block, 100, 0).sum(),
        "zonal means, and their mean": da.concatenate([zonal, zonal.mean(axis=0)[None]]),
        "zonal means, transposed": zonal.T,
        "zonal means, weighted": zonal * np.cos(np.deg2rad(ds.lat.values)),
        "`dask.compute` of an index": SimpleNamespace(compute=lambda: dask.compute(index)[0]),
        "a smoothed index of anomalies": index.rolling(time=30, center=True).mean(),
        "an anomaly's spread": anomaly(ds.t2m, "time.month").std("time"),
        "a product of two arrays": (ds.u * ds.v).mean("time"),
        "zonal anomalies": (ds.u - ds.u.mean("lon")).std("time"),
        "a masked count too small for the kernels": ds.t2m[:120]
        .where(ds.u[:120] > 0)
        .count("time"),
        "groups too small for the kernels": ds.t2m[:60].groupby("time.month").std(),
        "a rolling mean of a series": series.rolling(time=100).mean().max(),
        "running totals along the last axis": ds.u.data.cumsum(axis=2).max(axis=0),
        "a rolling mean": ds.t2m.rolling(time=30).mean().max("time"),
        "`idxmax`": ds.t2m.idxmax("time").astype(np.int64),
        "`argmax` of packed values": packed.argmax("time"),
        "a masked array's `argmax`": ds.t2m.where(ds.t2m > 0).argmax("time"),
        "a mean of one large chunk": large[: large.chunks[0][0]].mean("time"),
        "a histogram": da.histogram(x, 255, (0, 65535))[0],
        "a histogram of floats": da.histogram(ds.t2m.data, 255, (200, 330))[0],
        "a histogram of small chunks": da.histogram(small, 255, (0, 65535))[0],
        "distinct labels": da.unique(labels[:64], return_counts=True)[1],
        "`any` over ploidy": (gt < 0).any(axis=2).sum(axis=1),
        "sums by allele": gt.sum(axis=(0, 1)),
        "`isin`": scl.isin([3, 8, 9]).sum("time"),
        "a projection": x.max(axis=0),
        "loading": ds.t2m,
        "a product, with one array's longitudes wrapped": (ds.u.data[..., wrapped] * ds.v.data).sum(
            0
        ),
        "half the variants of a fifth of the samples": (gt[is_chosen][:, samples] > 0).sum(
            axis=(1, 2)
        ),
        "a sum too small for the kernels": ds.t2m[:120].sum("time"),
        "`count_nonzero`": da.count_nonzero(x > 300, axis=0),
        "every second row of small chunks": small[:128, ::2].max(axis=0),
        "a maximum": x.max(),
    }


def _cast_twice(cursor, position, block, advance=Cursor.advance):
    return advance(cursor, position, np.asarray(block, cursor._node.dtype))


SHORTCUTS = [
    Shortcut("programs", "an anomaly's spread", "execute.scans.tasks.MIN_PROGRAM_VALUES", NEVER),
    Shortcut("routines", "a product of two arrays", "execute.scans.programs.streams.Routine", None),
    Shortcut(
        "nodes in a routine",
        "zonal anomalies",
        "execute.scans.programs.routines.add_reduction",
        None,
    ),
    Shortcut(
        "no counts for whole windows",
        "a rolling mean",
        "kernels.rolling.RollingStatistic.takes_only_whole_windows",
        False,
    ),
    Shortcut(
        "rolling a few lines in turn",
        "a rolling mean of a series",
        "kernels.cpu.along._FEW_LINES",
        0,
    ),
    Shortcut(
        "totals a line at a time",
        "running totals along the last axis",
        "kernels.cpu.along._are_lines_contiguous",
        lambda _: False,
    ),
    Shortcut(
        "chunks side by side",
        "a histogram of small chunks",
        "execute.scans.tasks.can_be_packed",
        lambda *_: False,
    ),
    Shortcut(
        "a mask as a condition",
        "a masked count too small for the kernels",
        "frontends.graph.match.simplify.with_where",
        lambda terms: terms,
    ),
    Shortcut(
        "a run of one group as a batch",
        "groups too small for the kernels",
        "kernels.generic.labels._LONG_RUN",
        NEVER,
    ),
    Shortcut(
        "scattered labels one by one",
        "means by a speckled map of classes",
        "kernels.generic.labels._SHORT_RUN",
        0,
    ),
    Shortcut(
        "scattered labels not sorted",
        "sums of a series by random labels",
        "planner.axes._MANY_FALLS",
        NEVER,
    ),
    Shortcut(
        "narrow codes",
        "sums of a series by random labels",
        "frontends.graph.layers.flox._dtype_for",
        lambda _: np.dtype(np.int64),
    ),
    Shortcut(
        "codes that are in order",
        "sums of a series by random labels",
        "frontends.graph.layers.flox._is_identity",
        lambda _: False,
    ),
    Shortcut(
        "narrow labels sorted by radix",
        "sums of one block by random labels",
        "kernels.generic.labels.is_narrow",
        lambda _: False,
    ),
    Shortcut(
        "one dtype object for `ufunc.at`",
        "float64 sums by a speckled map, before the kernels load",
        "kernels.generic.groups.merge_at",
        lambda merge, *arguments: merge.at(*arguments),
    ),
    Shortcut(
        "cells renumbered without a sort",
        "spreads by a speckled map, before the kernels load",
        "kernels.generic.groups._renumbered",
        lambda cells, _: np.unique(cells, return_inverse=True),
    ),
    Shortcut(
        "members in strips",
        "sums by cohort, before the kernels load",
        "kernels.generic.groups._STRIP_VALUES",
        NEVER,
    ),
    Shortcut(
        "members' short axes first",
        "sums by cohort, before the kernels load",
        "kernels.generic.groups.SHORT_ROW",
        0,
    ),
    Shortcut(
        "strips that take several cells of a group",
        "maxima by very many labels, before the kernels load",
        "kernels.generic.groups.deep_strips",
        lambda shape, varying, size, _: deep_strips(shape, varying, size, 0),
    ),
    Shortcut(
        "no program for short rows of groups",
        "means of a table by random labels",
        "execute.scans.cells.SHORT_ROW",
        2,
    ),
    Shortcut(
        "one copy for a cast and a total",
        "running counts, before the kernels load",
        "plan.nodes.carried.Cursor.advance",
        _cast_twice,
    ),
    Shortcut(
        "totals a row at a time",
        "running totals too small for the kernels",
        "kernels.generic.along.SHORT_STEP",
        NEVER,
    ),
    Shortcut(
        "sorting by exchanges",
        "medians of five neighbours, with gaps",
        "reducers.quantiles.samples._FEW_VALUES",
        0,
    ),
    Shortcut(
        "counting by `einsum`",
        "medians of five neighbours, with gaps",
        "reducers.quantiles.samples._row_counts",
        lambda marks: marks.sum(axis=1),
    ),
    Shortcut(
        "the compiled read loop",
        "a histogram of small chunks",
        "storage.loops.compiled._MAX_CHUNK_BYTES",
        0,
    ),
    Shortcut(
        "threads for one Blosc chunk",
        "a mean of one large chunk",
        "storage.codecs.compressors._BYTES_PER_THREAD",
        NEVER,
    ),
    Shortcut(
        "tables of 16-bit values",
        "a histogram",
        "execute.scans.accumulator._is_worth_a_table",
        lambda _: False,
    ),
    Shortcut(
        "counting a run at once",
        "a histogram",
        "execute.scans.accumulator._class_ends",
        lambda _: None,
    ),
    Shortcut(
        "edges by arithmetic",
        "a histogram of floats",
        "kernels.cuts._linspace_parameters",
        lambda *_: None,
    ),
    Shortcut(
        "looking up unpacked values",
        "`argmax` of packed values",
        "execute.lookups._looked_up",
        lambda _: None,
    ),
    Shortcut(
        "`where` with nothing to mask",
        "a masked array's `argmax`",
        "plan.expressions._where",
        np.where,
    ),
    Shortcut(
        "pairs of bytes",
        "`any` over ploidy",
        "kernels.generic.cells._layers",
        lambda block, axis: np.split(block, block.shape[axis], axis),
    ),
    Shortcut(
        "short rows by layers",
        "`any` over ploidy",
        "kernels.generic.cells._has_short_rows",
        lambda *_: False,
    ),
    Shortcut(
        "short rows moved",
        "sums by allele",
        "kernels.cpu.cells._with_long_rows",
        lambda batch: batch,
    ),
    Shortcut("NumPy's extremes", "a maximum", "kernels.cpu.cells._LONG_ROW", NEVER),
    Shortcut(
        "`isin` by comparing", "`isin`", "frontends.graph.layers.elementwise._FEW_ELEMENTS", 0
    ),
    Shortcut(
        "xarray's rolling as one node",
        "a rolling mean",
        "frontends.graph.tracing.steps.with_counts_folded",
        lambda view: view,
    ),
    Shortcut(
        "`idxmax` in one pass",
        "`idxmax`",
        "frontends.graph.match.places._without_guard",
        lambda *_: None,
    ),
    Shortcut(
        "a small result in one task",
        "a projection",
        "frontends.graph.rewriting.wholes.Wholes.suits",
        lambda *_: False,
    ),
    Shortcut(
        "moves after a small result",
        "a smoothed index of anomalies",
        "frontends.graph.rewriting.wholes._MOVES",
        (),
    ),
    Shortcut(
        "transposing a small result",
        "zonal means, transposed",
        "frontends.graph.rewriting.recipes.transposed_order",
        None,
    ),
    Shortcut(
        "single blocks beside a small result",
        "zonal means, weighted",
        "frontends.graph.rewriting.wholes.block_count",
        lambda _: NEVER,
    ),
    Shortcut(
        "a small result handed to `compute` whole",
        "`dask.compute` of an index",
        "frontends.graph.rewriting.wholes.Wholes._gather",
        lambda *_: None,
    ),
    Shortcut(
        "reductions of a small result",
        "zonal means, and their mean",
        "frontends.graph.rewriting.wholes.is_worth_planning",
        lambda _: False,
    ),
    Shortcut(
        "a result's blocks for its reduction",
        "zonal means, and their mean",
        "frontends.graph.choosing.chooser._Chooser._reduced_again",
        lambda *_: set(),
    ),
    Shortcut("reading into the result", "loading", "planner.costs.comparison._MAX_TASKS_IN_ONE", 0),
    Shortcut("a hash table", "distinct labels", "kernels.cpu.distinct", generic.distinct),
    Shortcut(
        "picked runs as slices",
        "a product, with one array's longitudes wrapped",
        "plan.positions._LONG_RUN",
        NEVER,
    ),
    Shortcut(
        "rows picked from a crop",
        "half the variants of a fifth of the samples",
        "plan.positions._would_be_copied_whole",
        lambda _: False,
    ),
    Shortcut(
        "NaN skipped by the sum",
        "a sum too small for the kernels",
        "frontends.graph.match.simplify.without_zeroed_nans",
        lambda _: None,
    ),
    Shortcut(
        "no cast before a sum",
        "`count_nonzero`",
        "frontends.graph.match.simplify.without_widening",
        lambda view: view,
    ),
    Shortcut(
        "small files in one call",
        "every second row of small chunks",
        "storage.backends.local._SMALL_BYTES",
        0,
    ),
]


def _computed(lazy):
    result = lazy.compute()
    return np.asarray(getattr(result, "values", result))


def _without(shortcut, lazy):
    with mock.patch(f"dask_zarrops.{shortcut.name}", shortcut.replacement):
        return _computed(lazy)


def run(bench):
    import_module("flox")
    table("Shortcuts", "shortcut", "job", "with it", "without, over that")
    jobs = _jobs(bench)
    for shortcut in SHORTCUTS:
        lazy = jobs[shortcut.job]
        contenders = {
            "with": partial(_computed, lazy),
            "without": partial(_without, shortcut, lazy),
        }
        is_generic = shortcut.job.endswith("before the kernels load")
        with (
            zo.enable(),
            dask.config.set({"zarrops.min-compile-size": NEVER} if is_generic else {}),
        ):
            if not bench.small:  # Compiling would use up a contender's turns.
                bench.race(contenders, turns=1, rounding=1e-3)
            took = bench.race(contenders, turns=9, rounding=1e-3, patience=2)
        row(
            shortcut.title,
            shortcut.job,
            seconds(took["with"]),
            ratio(took["without"] / took["with"]),
        )
    if not bench.small:
        _allocator(bench)


def _allocator(bench):
    """In a process that is set up as ``distributed`` sets up its workers."""
    setup = f"""
import xarray as xr, dask_zarrops.allocator
zo.enable()
ds = xr.open_zarr({datasets.climate(bench)!r})
job = ds.t2m.where(ds.u > 0).argmax("time", skipna=False)
job.compute()
"""
    off = "dask_zarrops.allocator._count = lambda _: None"
    with_it, without = (
        min(
            in_new_process(code, "job.compute()", MALLOC_TRIM_THRESHOLD_="65536")[0]
            for _ in range(3)
        )
        for code in (setup, setup + off)
    )
    row(
        "reusing freed memory",
        "a masked `argmax` on a worker",
        seconds(with_it),
        ratio(without / with_it),
    )
