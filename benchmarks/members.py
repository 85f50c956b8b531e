"""Ten times as many small arrays should take ten times as long."""

import os
import shutil
from pathlib import Path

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


def _stack(path, count):
    planes = da.stack([da.from_zarr(path / str(number)) for number in range(count)])
    return lambda target: zo.to_zarr(planes, target), lambda target: zarr.open_array(target)[-1]


def _copy(path, count):
    def last_member(target):
        return zarr.open_array(target, path=str(count - 1))[:]

    return lambda target: zo.copy(path, target), last_member


def _race(bench, job, count):
    """Ten jobs of ``count`` members against one of ten times as many, so that both run as long."""
    folder = Path(bench.fresh("out"))

    def contender(members, times):
        write, last_member = job(_group(bench, members), members)

        def run():
            for turn in range(times):
                write(folder / str(turn))
            return last_member

        return run

    def answer(last_member):
        check(
            "chunks",
            sum(name == "0" for *_, names in os.walk(folder) for name in names),
            20 * count,
        )
        return last_member(folder / "0")

    contenders = {"few": contender(count, 10), "many": contender(10 * count, 1)}
    took = bench.race(contenders, PLANE, before=lambda: bench.fresh("out"), answer=answer)
    return took["few"] / 10, took["many"]


def run(bench):
    table("Ten times the members", "job", "members", "time", "time for many over few")
    for title, job, count in [("write a stack", _stack, 200), ("copy a group", _copy, 800)]:
        count = 2 if bench.small else count
        few, many = _race(bench, job, count)
        times = f"{seconds(few)}, {seconds(many)}"
        row(title, f"{count:,}, {10 * count:,}", times, ratio(many / few))
    bench.fresh("out")
