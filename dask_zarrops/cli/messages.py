"""Errors and warnings, worded for the command line."""

from collections.abc import Callable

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


def warning_printer() -> Callable[..., None]:
    """Return a ``warnings.showwarning`` that does not repeat itself.

    zarr words its warnings anew for each array's dtype, so one from each line of its code is shown.
    """
    shown: set[object] = set()

    def show(message: object, category: type, filename: str, line_number: int, *_: object) -> None:
        is_zarrs = category.__module__.startswith("zarr.")
        key = (category, filename, line_number) if is_zarrs else str(message)
        if key not in shown:
            shown.add(key)
            for line in f"Warning: {_with_options(str(message))}".splitlines():
                click.echo(printable(line), err=True)

    return show
