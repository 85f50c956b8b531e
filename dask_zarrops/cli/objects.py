"""The ``labels`` command."""

import csv
import json
import os
import sys
from contextlib import nullcontext
from typing import TextIO

import click
import numpy as np

from dask_zarrops.api.stats.groups.regionprops import regionprops
from dask_zarrops.api.stats.operands import options_for
from dask_zarrops.cli import parsing, saving
from dask_zarrops.cli.running import scheduled, watched
from dask_zarrops.config import current_settings
from dask_zarrops.frontends.opening import open_numbers
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.tables import printable

_JSON_VERSION = 1


def measure(
    labels_path: str,
    image: str | None,
    decode: bool | None,
    as_json: bool,
    output: str | None,
    scheduler: str | None,
    profile: bool,
    storage: tuple[tuple[str, str], ...],
) -> None:
    options = parsing.storage_options(storage)
    if output:
        output = os.path.expanduser(output)
        as_json |= output.lower().endswith(".json")
        if not (as_json or output.lower().endswith(".csv")):
            raise click.UsageError("--output must end in .csv or .json")
        saving.check_file(output)
    sources = [
        open_numbers(path, current_settings(), options_for(path, options))
        for path in filter(None, (labels_path, image))
    ]
    total = sum(int(np.prod(source.shape)) * source.dtype.itemsize for source in sources)
    with scheduled(scheduler), watched("measuring", total, profile):
        table = regionprops(labels_path, image, decode=decode, storage_options=options).compute()
    with (
        open(output, "w", newline="", encoding="utf-8")
        if output
        else nullcontext(sys.stdout) as file
    ):
        (_write_json if as_json else _write_csv)(table, file)
    if output:
        click.echo(f"Saved {table['label'].size:,} objects to {printable(output)}")


def _write_csv(table: dict[str, HostArray], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(table)
    writer.writerows(zip(*(column.tolist() for column in table.values())))


def _write_json(table: dict[str, HostArray], file: TextIO) -> None:
    """Write the columns, with null for NaN and the infinities, which JSON lacks."""
    columns = {
        name: np.ma.masked_array(column, ~np.isfinite(column)).tolist()
        for name, column in table.items()
    }
    print(json.dumps({"version": _JSON_VERSION, **columns}, allow_nan=False), file=file)
