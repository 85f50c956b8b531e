"""Timing, checking and printing."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np
from dask.highlevelgraph import HighLevelGraph

from dask_zarrops.kernels.backends import Backend

THREADS = 2
ROOT = Path(__file__).parents[1]


@dataclass
class Bench:
    folder: Path
    small: bool

    @property
    def shape(self):
        """1 GiB of uint16."""
        return (64, 128, 256) if self.small else (512, 1024, 1024)

    def fresh(self, name):
        """A path with nothing at it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return str(self.folder / name)

    def race(
        self,
        contenders,
        expected=None,
        before=lambda: None,
        answer=lambda found: found,
        turns=5,
        rounding=0,
        patience=6,
    ):
        """The best seconds of each, in turns: five runs, or fewer once it has had ``patience`` seconds.

        Each gets two at least, since its first may be spent compiling.
        Every answer must equal ``expected``, or else the first contender's. Floats may differ by
        ``rounding`` too, as a small difference of large float32 values does.
        """
        runs = {name: [] for name in contenders}
        for turn in range(1 if self.small else turns):
            for name, function in contenders.items():
                if turn > 1 and sum(runs[name]) > patience:
                    continue
                before()
                started = perf_counter()
                found = function()
                runs[name].append(perf_counter() - started)
                if not str(name).startswith("floor"):
                    found = answer(found)
                    expected = found if expected is None else expected
                    check(name, found, expected, rounding)
        return {name: min(seconds) for name, seconds in runs.items()}


def check(name, found, expected, rounding=0):
    if isinstance(expected, tuple):
        for ours, theirs in zip(found, expected, strict=True):
            check(name, ours, theirs, rounding)
    elif np.asarray(expected).dtype.kind == "f":
        # Stock adds in float32, so a sum of both signs is right only to the size of its terms.
        rounding += 1e-8 * np.abs(expected).max(where=np.isfinite(expected), initial=0)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=rounding, err_msg=str(name))
    elif name == "tuned":
        # In other blocks a float32 total rounds otherwise, and a few cross a threshold a day apart.
        assert np.mean(found != expected) < 1e-3
        assert np.abs(found - expected).max() <= 1
    else:
        np.testing.assert_array_equal(found, expected, err_msg=name)


def table(title, *header):
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def ratio(value):
    return f"{value:.0f}×" if value >= 20 else f"{value:.1f}×" if value >= 3 else f"{value:.2f}×"


def seconds(value):
    return f"{value:.2f} s" if value >= 0.1 else f"{1000 * value:.3g} ms"


def task_count(*arrays):
    """Return the number of tasks that ``compute`` would run."""
    graph = HighLevelGraph.merge(*(array.dask for array in arrays))
    return len(arrays[0].__dask_optimize__(graph, [array.__dask_keys__() for array in arrays]))


def load_kernels():
    """As a process does by itself once it has had enough work."""
    return Backend.COMPILED.host_kernels.__name__


def peak_mib(process="self"):
    """A process's highest resident memory. Unlike getrusage, it forgets the parent's."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) // 1024


def in_new_process(setup, timed, is_cold=False, **environment):
    """Seconds for ``timed``, the process's peak MiB, and whatever it left in ``result``.

    Unless it ``is_cold``, it uses the compiled kernels whatever its size, so that sizes can be compared.
    """
    if not is_cold:
        environment["DASK_ZARROPS__MIN_COMPILE_SIZE"] = "0"
    code = f"""
import json, time, dask, dask.array as da, numpy as np, dask_zarrops as zo
from benchmarks.harness import peak_mib
dask.config.set(num_workers={THREADS})
result = None
{setup}
started = time.perf_counter()
{timed}
print(json.dumps([time.perf_counter() - started, peak_mib(), np.asarray(result).tolist()]))
"""
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT, env={**os.environ, **environment}
    )
    return json.loads(output.splitlines()[-1])
