"""Histograms drawn in the terminal and in image files."""

import shutil
import sys
from typing import Any

import numpy as np

from dask_zarrops.api.stats.summaries.plotting import from_matplotlib
from dask_zarrops.api.stats.summaries.summary import PlottableHistogram, Summary, drawn_histogram
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.tables import number_text, printable, text_table

MAX_ROWS = 16
MAX_DRAWN = 8
_EIGHTHS = " ▏▎▍▌▋▊▉"


def bars(counts: HostArray, edges: HostArray, of_integers: bool = False) -> str:
    """Draw a histogram as text. Neighbouring bins share a row, and empty ends are left out.

    Edges ``of_integers`` lie halfway between them, and a row shows the first and last that it holds.
    """
    used = np.flatnonzero(counts)
    if not used.size:
        return "no values in the range"
    first, stop = int(used[0]), int(used[-1]) + 1
    step = -(-(stop - first) // MAX_ROWS)
    stop = len(counts) if of_integers and step > 1 else stop
    starts = range(first, int(used[-1]) + 1, step)
    spans = [(start, min(start + step, stop)) for start in starts]
    totals = [int(counts[a:b].sum()) for a, b in spans]
    ends = [(edges[a], edges[b]) for a, b in spans]
    ends = [(int(a + 0.5), int(b - 0.5)) for a, b in ends] if of_integers else ends
    titles = ["value"] if of_integers and all(a == b for a, b in ends) else ["from", "to"]
    rows = [
        ["", *map(number_text, limits[: len(titles)]), f"{n:,}"] for limits, n in zip(ends, totals)
    ]
    header, *lines = text_table([["", *titles, "count"], *rows]).splitlines()
    width = max(10, min(60, shutil.get_terminal_size().columns - len(header) - 3))
    logarithmic = max(totals) > 100 * np.median([total for total in totals if total])
    lengths = np.log1p(totals) if logarithmic else np.array(totals, float)
    drawn = (
        f"{line}  {_bar(width * length / lengths.max())}".rstrip()
        for line, length in zip(lines, lengths)
    )
    return "\n".join([f"{header}  (log scale)" if logarithmic else header, *drawn])


def _bar(cells: float) -> str:
    eighths = int(np.ceil(8 * cells))
    if not (sys.stdout.encoding or "").lower().startswith("utf"):
        return "#" * -(-eighths // 8)
    return "█" * (eighths // 8) + _EIGHTHS[eighths % 8]


def histograms_of(summary: Summary, histogram: PlottableHistogram) -> list[tuple[str, HostArray]]:
    counts = histogram.values()
    return list(zip(summary.labels, counts.reshape(-1, counts.shape[-1])))


def all_bars(summary: Summary) -> str:
    drawn = drawn_histogram(summary)
    histograms, parts = histograms_of(summary, drawn), []
    for label, counts in histograms[:MAX_DRAWN]:
        title = f"{printable(label)}\n" if np.ndim(summary.count) else ""
        parts.append(title + bars(counts, drawn.edges, of_integers=drawn is not summary.histogram))
    if (more := len(histograms) - MAX_DRAWN) > 0:
        parts.append(f"... and {more:,} more; --json and --output have them all")
    return "\n\n".join(parts)


def new_figure() -> Any:
    return from_matplotlib("figure").Figure(figsize=(7, 4), dpi=120, layout="constrained")


def save_plot(summary: Summary, title: str, path: str) -> None:
    figure = new_figure()
    summary.plot(figure.add_subplot()).set_title(printable(title), parse_math=False)
    figure.savefig(path)


def check_format(path: str) -> None:
    formats = new_figure().canvas.get_supported_filetypes()
    if path.rpartition(".")[2].lower() not in formats:
        raise ValueError(f"--plot needs a file name that ends in one of: {', '.join(formats)}")
