"""The compiled read loop: against the release before it, on absent chunks, and under the GIL."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import zarr

from benchmarks import datasets, peers
from benchmarks.harness import ROOT, THREADS, ratio, row, seconds, table
from benchmarks.volumes import stored, tiled

EARLIER = "a52dfde"

# The volume and the bins; the least speed over that release and over the peer; the most over the floor.
WORKLOADS = {
    "Blosc-LZ4, 2 MiB chunks": ("lz4", 255, 1.5, None, 1.2),
    "64 KiB chunks": ("small", 255, 2.2, 2, None),
    "gzip": ("gzip", 255, 1.8, None, None),
    "a bin for each value": ("lz4", 65535, 1, None, None),
    "noise that fills the range": ("noise", 255, 1, None, None),
}

_SERVING = f"""
import json, sys, dask, dask_zarrops as zo
dask.config.set(num_workers={THREADS})
for line in sys.stdin:
    counts = eval(line).compute()
    print(json.dumps(counts.tobytes().hex()), flush=True)
"""

# The first run loads the kernels, and the garbage of those imports is collected before the next ones.
_SAMPLED = """
import gc, dask_zarrops as zo
path = {path!r}
def run():
    ({job}).compute(scheduler="sync")
def sampled():
    for _ in range(3):
        run()
run()
gc.collect()
sampled()
"""


@contextmanager
def serving(revision):
    """A function that computes an expression in another process, with the package at a revision."""
    with tempfile.TemporaryDirectory() as folder:
        if revision:
            archive = subprocess.check_output(
                ["git", "archive", revision, "dask_zarrops"], cwd=ROOT
            )
            subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", _SERVING], cwd=folder, **pipes) as process:

            def computed(expression):
                print(expression, file=process.stdin, flush=True)
                return np.frombuffer(bytes.fromhex(json.loads(process.stdout.readline())), "i8")

            yield computed


def run(bench):
    header = "workload", "time", f"over {EARLIER}", "over the peer", "time over floor"
    table("Histogram by the compiled loop", *header)
    # A small run has no need of the repository's history.
    with serving(None) as now, serving(None if bench.small else EARLIER) as earlier:
        for title, (name, bins, over_earlier, over_peer, over_floor) in WORKLOADS.items():
            path = stored(bench, name)
            job = f"zo.histogram({path!r}, {bins}, (0, 65535))[0]"
            contenders = {"now": partial(now, job), "earlier": partial(earlier, job)}
            if over_peer:
                contenders["peer"] = partial(peers.tensorstore_histogram, path, bins, (0, 65535))
            if over_floor:
                contenders["floor"] = partial(peers.decode_only, path)
            took = bench.race(contenders, turns=15)
            row(
                title,
                seconds(took["now"]),
                ratio(took["earlier"] / took["now"], over_earlier),
                ratio(took["peer"] / took["now"], over_peer) if over_peer else "",
                ratio(took["now"] / took["floor"], most=over_floor) if over_floor else "",
            )
        path = bench.fresh("absent.zarr")
        zarr.create_array(path, shape=(40 * 32, 50 * 32, 50 * 32), chunks=(32, 32, 32), dtype="u2")
        job = f"zo.histogram({path!r}, 255, (0, 65535))[0]"
        took = bench.race({"now": partial(now, job), "earlier": partial(earlier, job)})
        row(
            "100,000 absent chunks",
            seconds(took["now"]),
            ratio(took["earlier"] / took["now"]),
            "",
            "",
        )
    if not bench.small:
        _under_the_gil(bench)


def _under_the_gil(bench):
    table("The share of the scan tasks' time that holds the GIL", "job", "share")
    histogram, t2m = "zo.histogram(path, 255, (0, 65535))[0]", f"{datasets.climate(bench)}/t2m"
    for title, path, job in [
        ("histogram, 2 MiB chunks", stored(bench, "lz4"), histogram),
        ("histogram, 64 KiB chunks", stored(bench, "small"), histogram),
        ("maximum", stored(bench, "lz4"), "zo.max(path)"),
        ("float32 histogram", stored(bench, "float32"), histogram),
        ("maximum along the first axis", stored(bench, "lz4"), "zo.max(path, 0)"),
        ("mean over time", t2m, "zo.mean(path, 0)"),
    ]:
        array = zarr.open_array(path)
        length = array.cdata_shape[0] * array.chunks[0]
        longer = tiled(bench, path, (10 * length, *array.shape[1:]))[0]
        code = _SAMPLED.format(path=longer, job=job)
        held, everything = (_samples(code, option) for option in ("--gil", "--idle"))
        row(title, f"{held / everything:.1%} (< 5%{', MISSED' * (held >= 0.05 * everything)})")


def _samples(code, option):
    """How many of py-spy's samples fall within a scan's task, once the kernels are loaded."""
    with tempfile.TemporaryDirectory() as folder:
        spy = os.path.join(os.path.dirname(sys.executable), "py-spy")
        options = [option, "--rate=250", "--format=raw", f"--output={folder}/samples"]
        command = [spy, "record", *options, "--", sys.executable, "-c", code]
        # It may report an error for a process that has simply ended.
        subprocess.run(command, cwd=ROOT, capture_output=True, check=False)
        lines = Path(folder, "samples").read_text().splitlines()
    in_tasks = (line for line in lines if "sampled (" in line and "scan_box" in line)
    return sum(int(line.rpartition(" ")[2]) for line in in_tasks)
