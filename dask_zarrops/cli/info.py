"""The ``info`` command."""

import json

import click

from dask_zarrops.cli import parsing
from dask_zarrops.frontends.inventory import Entry, inventory_of
from dask_zarrops.kernels.blocks import Shape
from dask_zarrops.tables import printable, text_table

_JSON_VERSION = 1


def describe(path: str, as_json: bool, storage: tuple[tuple[str, str], ...]) -> None:
    kind, entries = inventory_of(path, parsing.storage_options(storage))
    if as_json:
        arrays = [entry._asdict() for entry in entries]
        click.echo(json.dumps({"version": _JSON_VERSION, "kind": kind, "arrays": arrays}))
        return
    count = "1 array" if len(entries) == 1 else f"{len(entries):,} arrays"
    click.echo(f"{printable(path)}: {kind}, {count}")
    if entries:
        header = ["array", "shape", "dtype", "chunks", "codecs", "convention"]
        click.echo(f"\n{text_table([header, *map(_row, entries)], align='<')}")


def _row(entry: Entry) -> list[str]:
    chunks = _sizes(entry.chunks)
    if entry.shards:
        chunks += f" in shards of {_sizes(entry.shards)}"
    lists = (", ".join(words) or "-" for words in (entry.codecs, entry.conventions))
    return [entry.path or ".", _sizes(entry.shape), entry.dtype, chunks, *lists]


def _sizes(shape: Shape | None) -> str:
    return "x".join(map(str, shape or ())) or "-"
