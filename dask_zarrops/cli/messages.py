"""Errors and warnings, worded for the command line."""

import click

from dask_zarrops.tables import printable

_AS_OPTIONS = {
    "overwrite=True": "--overwrite",
    "without resume": "without --resume",
    "with region=": "with --region",
}


def one_line(message: str) -> str:
    for python, option in _AS_OPTIONS.items():
        message = message.replace(python, option)
    return printable(" ".join(line.strip() for line in message.strip().splitlines()))


def warn(message: str) -> None:
    for line in f"Warning: {message}".splitlines():
        click.echo(printable(line), err=True)
