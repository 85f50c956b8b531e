"""Errors and warnings, worded for the command line."""

import click

from dask_zarrops.tables import printable

_AS_OPTIONS = {
    "overwrite=True": "--overwrite",
    "without resume": "without --resume",
    "with region=": "with --region",
    "decode=False": "--raw",
}


def _with_options(message: str) -> str:
    for python, option in _AS_OPTIONS.items():
        message = message.replace(python, option)
    return message


def one_line(message: str) -> str:
    lines = _with_options(message).strip().splitlines()
    return printable(" ".join(line.strip() for line in lines))


def warn(message: str) -> None:
    for line in f"Warning: {_with_options(message)}".splitlines():
        click.echo(printable(line), err=True)
