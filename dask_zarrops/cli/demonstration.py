"""The ``demo`` command."""

import tempfile
from collections.abc import Callable
from time import perf_counter
from typing import Any

import click
import dask
import dask.array as da
import numpy as np
from dask.utils import format_bytes
from zarr.codecs import BloscCodec

from dask_zarrops.api.plugin import enable
from dask_zarrops.api.stats.histograms import histogram
from dask_zarrops.api.writing.to_zarr import to_zarr
from dask_zarrops.cli.drawing import bars
from dask_zarrops.cli.sample import volume
from dask_zarrops.tables import text_table

_BINS, _RANGE = 255, (0, 65535)


def run_demo(size_mib: int) -> None:
    data = volume((2 * size_mib, 512, 512))
    with tempfile.TemporaryDirectory(prefix="zarrops-demo-") as folder:
        path = f"{folder}/volume.zarr"
        click.echo(f"Making a {format_bytes(data.nbytes)} uint16 volume of noisy blobs ...")
        to_zarr(data, path, compressors=BloscCodec(cname="lz4"))

        def stock() -> Any:
            return da.histogram(da.from_zarr(path), bins=_BINS, range=_RANGE)[0].compute()

        def fused() -> Any:
            return histogram(path, _BINS, _RANGE)[0].compute()

        with dask.config.set({"zarrops.min-compile-size": 0}):  # As for a far larger volume.
            _, first_seconds = _timed(fused)
            runs = {"stock Dask": _timed(stock), "zo.histogram": _timed(fused)}
            with enable():
                runs["stock code, zo.enable()"] = _timed(stock)
    expected, stock_seconds = runs["stock Dask"]
    if not all(np.array_equal(counts, expected) for counts, _ in runs.values()):
        raise RuntimeError("the counts differ from stock Dask's; please report this")
    rows = [
        [name, f"{seconds:.3f}", f"{stock_seconds / seconds:.1f}x"]
        for name, (_, seconds) in runs.items()
    ]
    click.echo(f"\n{bars(expected, np.linspace(*_RANGE, _BINS + 1))}\n")
    click.echo(text_table([["", "seconds", "speed"], *rows]))
    click.echo(
        "\nAll three give the same counts. "
        f"The first call, which loads or compiles the kernels, took {first_seconds:.1f} s.\n"
        "The manual's ratio is for 1 GiB on 2 threads. Opening the array and planning take the same "
        "few milliseconds at any size, so a smaller volume gains less. It also depends on the processor."
    )


def _timed(function: Callable[[], Any]) -> tuple[Any, float]:
    started = perf_counter()
    return function(), perf_counter() - started
