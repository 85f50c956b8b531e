"""``--output``: a result as CSV or as Zarr."""

import csv
import os
from typing import Any

import numpy as np

from dask_zarrops.api.stats.summaries.plate_summary import PlateSummary
from dask_zarrops.api.stats.summaries.summary import Summary
from dask_zarrops.cli.drawing import histograms_of
from dask_zarrops.storage.backends.paths import locate_target
from dask_zarrops.tables import printable


def check_file(path: str) -> None:
    """Refuse before the scan what would fail after it."""
    folder = os.path.dirname(os.path.abspath(path))
    if os.path.isdir(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise OSError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")


def check_output(path: str, overwrite: bool, storage_options: Any) -> None:
    if is_csv(path):
        check_file(path)
    else:
        from dask_zarrops.write.commit.new import holds_zarr

        holds_zarr(locate_target(path, storage_options), overwrite)


def save(
    summary: Summary, fields: dict[str, Any], path: str, overwrite: bool, storage_options: Any
) -> None:
    """Save a summary as CSV, or as a Zarr array of the counts with ``fields`` for attributes."""
    if not is_csv(path):
        from dask_zarrops.api.writing.to_zarr import to_zarr

        attributes = {
            name: value for name, value in fields.items() if name not in ("counts", "histogram")
        }
        attributes["edges"] = fields.get("histogram", fields)["edges"]
        counts = summary.histogram.values()
        to_zarr(
            counts,
            path,
            storage_options=storage_options,
            overwrite=overwrite,
            attributes=attributes,
        )
        return
    rows = _statistic_rows(summary) if "quantiles" in fields else _bin_rows(summary)
    _write_csv(path, rows)


def save_plate(summary: PlateSummary, path: str) -> None:
    """Save a plate's table as CSV. Each row ends with its channel's window for the whole plate."""
    table, windows = summary.table, summary.windows
    columns = (
        map(_as_text, c.tolist()) if c.dtype.kind == "U" else c.tolist() for c in table.values()
    )
    rows = ([*row, *windows[name]] for row, name in zip(zip(*columns), table["channel"]))
    _write_csv(path, [[*table, "plate window low", "plate window high"], *rows])


def _write_csv(path: str, rows: list[list[Any]]) -> None:
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def is_csv(path: str) -> bool:
    return path.lower().endswith(".csv")


def _as_text(label: str) -> str:
    """Keep a spreadsheet from running a name as a formula, and a terminal from obeying it."""
    label = printable(label)
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label


def _bin_rows(summary: Summary) -> list[list[Any]]:
    histograms, edges = histograms_of(summary, summary.histogram), summary.histogram.edges.tolist()
    names = [_as_text(label) for label, _ in histograms] if np.ndim(summary.count) else ["count"]
    columns = (counts.tolist() for _, counts in histograms)
    return [["from", "to", *names], *map(list, zip(edges, edges[1:], *columns))]


def _statistic_rows(summary: Summary) -> list[list[Any]]:
    rows = ([name, *np.ravel(values).tolist()] for name, values in summary.statistics())
    return [["statistic", *map(_as_text, summary.labels)], *rows]
