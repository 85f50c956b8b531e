import platform
import sys
import tempfile
from importlib import import_module, metadata
from pathlib import Path

import click
import dask

from benchmarks.harness import THREADS, Bench, load_kernels

SUITES = [
    "histogram",
    "loop",
    "shortcuts",
    "first_answer",
    "rewrites",
    "axes",
    "groups",
    "graphs",
    "pipelines",
    "experts",
    "never_slower",
    "statistics",
    "writing",
    "copying",
    "remote",
    "growth",
    "members",
    "full_size",
]


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice([*SUITES, "libraries", "gpu"]))
@click.option("--data", type=click.Path(path_type=Path), help="Keep the volumes here, for reuse.")
@click.option("--small", is_flag=True, help="Tiny sizes, to check that the benchmarks still run.")
def main(suites, data, small):
    """Run the suites; by default all but libraries and gpu."""
    if small:
        sys.modules["numbagg"] = None  # Stock would spend most of the run compiling it.
    versions = (f"{name} {metadata.version(name)}" for name in ("dask", "zarr", "numpy", "numba"))
    print(f"Python {platform.python_version()}, {', '.join(versions)}; {THREADS} threads")
    load_kernels()
    with tempfile.TemporaryDirectory() as temporary, dask.config.set(num_workers=THREADS):
        bench = Bench((data or Path(temporary)).absolute() / ("small" if small else "full"), small)
        for name in suites or SUITES:
            import_module(f"benchmarks.{name}").run(bench)


if __name__ == "__main__":
    main()
