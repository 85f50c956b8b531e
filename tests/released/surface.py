"""What programs can see of the package, as JSON: ``python -m tests.released.surface``."""

import inspect
import json
import tempfile

import dask
import dask.array as da
import numpy as np
import zarr
from click.testing import CliRunner
from dask.diagnostics import Callback
from dask.utils import key_split
from distributed.metrics import context_meter

import dask_zarrops as zo
from dask_zarrops.cli import main

DOCUMENTED_TASKS = (
    "histogram quantile summary min scan merge read filter size check stage write verify commit"
)


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, repr(p.default)] for p in listed]


def public(value):
    return sorted(name for name in dir(value) if not name.startswith("_"))


def tasks_and_metrics(folder):
    tasks, labels = set(), set()
    with (
        dask.config.set({"scheduler": "sync", "zarrops.batch-size": 64}),
        Callback(pretask=lambda key, *_: tasks.add(key_split(key))),
        context_meter.add_callback(lambda label, _, unit: labels.add(f"{label} {unit}")),
        zo.enable(),
    ):
        path, x = f"{folder}/a", da.from_zarr(f"{folder}/a")
        for lazy in zo.histogram(path), zo.median(path), zo.summarize(path), zo.value_counts(path):
            dask.compute(lazy, optimize_graph=False)
        dask.compute(x.min())
        dask.compute(x.min(), x.max())
        for sizes in ("compute", "stage"):
            zo.to_zarr(x[x > 2], f"{folder}/{sizes}", sizes=sizes, compute=False).compute(
                optimize_graph=False
            )
        zo.to_zarr(x[x > 2], f"{folder}/eager")
        zo.copy(path, f"{folder}/b", verify=True)
        with dask.config.set({"optimization.fuse.active": False}):
            zo.to_zarr(x[x > 2], f"{folder}/unfused")
    return sorted(tasks & {f"zarr-{word}" for word in DOCUMENTED_TASKS.split()}), sorted(labels)


def surface():
    values = {name: getattr(zo, name) for name in zo.__all__}
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/a"
        zarr.create_array(path, data=np.arange(-3, 13).clip(0), chunks=(4,))
        summary, explanation = zo.summarize(path).compute(), zo.explain(zo.median(path))
        tasks, metrics = tasks_and_metrics(folder)
        printed = {
            command: sorted(json.loads(CliRunner().invoke(main, [command, path, "--json"]).stdout))
            for command in ("histogram", "summarize")
        }
    with zo.profile() as measured:
        pass
    return {
        "names": sorted(values),
        "signatures": {n: parameters(v) for n, v in values.items() if inspect.isfunction(v)},
        "bases": {
            name: [base.__name__ for base in value.__mro__]
            for name, value in values.items()
            if isinstance(value, type)
        },
        "attributes": {
            "Summary": public(summary),
            "Summary.histogram": public(summary.histogram),
            "explain": public(explanation),
            "explain.results": public(explanation.results[0]),
            "explain.results.scans": public(explanation.results[0].scans[0]),
            "profile": public(measured),
        },
        "profile": {
            name: sorted(getattr(measured, name)) for name in ("seconds", "bytes", "chunks")
        },
        "settings": dask.config.get("zarrops"),
        "flags": {
            name: {
                # An argument that takes any number of values also takes one.
                option.opts[0]: [*option.opts, f"takes {abs(option.nargs)}"]
                for option in command.params
            }
            for name, command in main.commands.items()
        },
        "tasks": tasks,
        "metrics": metrics,
        "printed": printed,
        "Summary.to_dict": summary.to_dict(),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
