"""Ten times as many small arrays should take ten times as long."""

import shutil

import dask.array as da
import numpy as np
import zarr

import dask_zarrops as zo
from benchmarks.harness import check, ratio, row, seconds, table

PLANE = np.random.default_rng(0).poisson(100, (32, 32)).astype("u2")


def _group(bench, count):
    """A group whose members are copies of one plane."""
    path = bench.folder / f"members-{count}.zarr"
    if not path.exists():
        zarr.create_group(path).create_array("0", data=PLANE, chunks=(16, 32))
        for number in range(1, count):
            shutil.copytree(path / "0", path / str(number))
    return path


def _stack(bench, count):
    path = _group(bench, count)
    planes = da.stack([da.from_zarr(path / str(number)) for number in range(count)])

    def write():
        zo.to_zarr(planes, target)
        return target

    target = bench.fresh("out.zarr")
    return bench.race(
        {"ours": write},
        np.stack([PLANE] * count),
        before=lambda: bench.fresh("out.zarr"),
        answer=lambda written: zarr.open_array(written)[:],
    )["ours"]


def _copy(bench, count):
    path, target = _group(bench, count), bench.fresh("out.zarr")

    def last_member(_):
        check("members", len(list(bench.folder.glob("out.zarr/*/c/1/0"))), count)
        return zarr.open_array(target, path=str(count - 1))[:]

    return bench.race(
        {"ours": lambda: zo.copy(path, target)},
        PLANE,
        before=lambda: bench.fresh("out.zarr"),
        answer=last_member,
    )["ours"]


def run(bench):
    table("Ten times the members", "job", "members", "time", "time for many over few")
    for title, measure, count in [("write a stack", _stack, 200), ("copy a group", _copy, 800)]:
        count = 2 if bench.small else count
        few, many = measure(bench, count), measure(bench, 10 * count)
        times = f"{seconds(few)}, {seconds(many)}"
        row(title, f"{count:,}, {10 * count:,}", times, ratio(many / few, most=13))
    bench.fresh("out.zarr")
