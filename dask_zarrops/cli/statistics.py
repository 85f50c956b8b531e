"""The ``histogram`` and ``summarize`` commands."""

import json
import os
from math import prod
from typing import Any

import click
import numpy as np

from dask_zarrops.api.stats.operands import Operands
from dask_zarrops.api.stats.summaries.plate_summary import PlateSummary
from dask_zarrops.api.stats.summaries.plates import Plate
from dask_zarrops.api.stats.summaries.summarize import lazy_plate_summary, lazy_summary
from dask_zarrops.api.stats.summaries.summary import Summary
from dask_zarrops.cli import drawing, parsing, saving
from dask_zarrops.cli.running import scheduled, watched
from dask_zarrops.config import current_settings
from dask_zarrops.errors import IsPlateError, TargetError
from dask_zarrops.frontends.opening import open_numbers
from dask_zarrops.storage.backends.paths import locate_target
from dask_zarrops.storage.backends.places import Overlap
from dask_zarrops.tables import printable

_WINDOW_QUANTILES = (0.001, 0.999)
_HISTOGRAM_FIELDS = (
    "version",
    "dtype",
    "count",
    "missing",
    "min",
    "max",
    "below",
    "above",
    "outside",
)


def report(
    path: str,
    q: list[float] | None,
    bins: Any,
    limits: Any,
    region: Any,
    axis: tuple[list[int | str], ...],
    ignore: Any,
    decode: bool | None,
    as_json: bool,
    output: str | None,
    overwrite: bool,
    plot: str | None,
    explain: bool,
    scheduler: str | None,
    profile: bool,
    storage: tuple[tuple[str, str], ...],
) -> None:
    """Compute a summary, and print, plot or save it. With no ``q``, only the histogram is reported."""
    options = parsing.storage_options(storage)
    axes = [name for names in axis for name in names] if axis else None
    try:
        opened = open_numbers(path, current_settings(), options, decode)
    except IsPlateError:
        if q is None:
            raise
        if axes:
            raise click.UsageError(
                "a plate is summarised by field and channel; for --axis, add one well and field "
                "to the path"
            ) from None
        if output and not saving.is_csv(output):
            raise click.UsageError("for a plate, --output must end in .csv") from None
        plate = Plate.at(path, current_settings(), region, decode, options)
        (source,) = plate.sources.columns
        lazy = lazy_plate_summary(plate, ignore, q, bins, limits)
    else:
        operands = Operands.of([opened], axes, region, ignore)
        source = operands.first
        window = _WINDOW_QUANTILES if source.channels else ()
        quantiles = window if q is None else q
        lazy = lazy_summary(operands, quantiles, bins, limits, exact_otsu=q is not None)
    arrays = source.view.stored if source.view else []
    output, plot = (name and os.path.expanduser(name) for name in (output, plot))
    if output:
        saving.check_output(output, overwrite, options)
        target = locate_target(output, options).place
        if any(target.overlap(array.location.place) is Overlap.CERTAIN for array in arrays):
            raise TargetError("--output would replace the source; write to another path")
    if plot:
        saving.check_file(plot)
        drawing.check_format(plot)
    goes_on = bool(as_json or output or plot or profile)
    if explain:
        from dask_zarrops.api.explanation import explain as explained

        click.echo(repr(explained(lazy)), err=goes_on)
        if not goes_on:
            return
    with (
        scheduled(scheduler),
        watched("reading", prod(source.shape) * source.dtype.itemsize, profile),
    ):
        summary = lazy.compute()
    if isinstance(summary, PlateSummary):
        return _report_plate(summary, path, as_json, output, plot)
    fields = summary.to_dict() if q is not None else _histogram_fields(summary)
    name = arrays[0].location.label if arrays else ""
    click.echo(
        json.dumps(fields, allow_nan=False)
        if as_json
        else _text(summary, name, source.shape, q is not None)
    )
    if outside := int(np.sum(summary.outside)):
        share = outside / np.sum(summary.count)
        click.echo(
            f"{outside:,} values ({share:.1%}) fall outside the histogram's range", err=as_json
        )
    if plot:
        title = "/".join(name.split("/")[-2:]) if source.channels else os.path.basename(name)
        drawing.save_plot(summary, title, plot)
    if output:
        saving.save(summary, fields, output, overwrite, options)


def _report_plate(
    summary: PlateSummary, path: str, as_json: bool, output: str | None, plot: str | None
) -> None:
    if as_json:
        click.echo(json.dumps(summary.to_dict(), allow_nan=False))
    else:  # A table that is saved is shortened on the screen.
        click.echo(summary.text(is_whole=not output))
    if plot:
        drawing.save_plot(summary.plate, os.path.basename(path.rstrip("/")), plot)
    if output:
        saving.save_plate(summary, output)


def _histogram_fields(summary: Summary) -> dict[str, Any]:
    everything = summary.to_dict()
    names = (*_HISTOGRAM_FIELDS, *(("channels", "window") if summary.channels else ()))
    return {name: everything[name] for name in names} | everything["histogram"]


def _text(summary: Summary, name: str, shape: tuple[int, ...], in_full: bool) -> str:
    lines = repr(summary).splitlines()
    if not in_full:
        lines = [line for line in lines if not line.startswith(("otsu ", "q "))]
    return "\n".join([f"{printable(name)}  {shape}", "", *lines, "", drawing.all_bars(summary)])
