"""Histograms drawn in the terminal and in image files."""

import shutil
import sys
from importlib import import_module
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.stats.summary import Summary
from dask_zarrops.tables import number_text, printable, text_table

MAX_ROWS = 16
MAX_DRAWN = 8
_EIGHTHS = " ▏▎▍▌▋▊▉"


def bars(counts: HostArray, edges: HostArray) -> str:
    """Neighbouring bins share a row. Empty bins at the ends are left out."""
    used = np.flatnonzero(counts)
    if not used.size:
        return "no values in the range"
    first, stop = int(used[0]), int(used[-1]) + 1
    step = -(-(stop - first) // MAX_ROWS)
    spans = [(start, min(start + step, stop)) for start in range(first, stop, step)]
    totals = [int(counts[a:b].sum()) for a, b in spans]
    rows = [
        ["", number_text(edges[a]), number_text(edges[b]), f"{n:,}"]
        for (a, b), n in zip(spans, totals)
    ]
    header, *lines = text_table([["", "from", "to", "count"], *rows]).splitlines()
    width = max(10, min(60, shutil.get_terminal_size().columns - len(header) - 3))
    logarithmic = max(totals) > 100 * np.median([total for total in totals if total])
    lengths = np.log1p(totals) if logarithmic else np.array(totals, float)
    drawn = (
        f"{line}  {_bar(width * length / lengths.max())}".rstrip()
        for line, length in zip(lines, lengths)
    )
    return "\n".join([header + "  (log scale)" * bool(logarithmic), *drawn])


def _bar(cells: float) -> str:
    eighths = int(np.ceil(8 * cells))
    if not (sys.stdout.encoding or "").lower().startswith("utf"):
        return "#" * -(-eighths // 8)
    return "█" * (eighths // 8) + _EIGHTHS[eighths % 8]


def histograms_of(summary: Summary) -> list[tuple[str, HostArray]]:
    counts = summary.histogram.values()
    return list(zip(summary.labels, counts.reshape(-1, counts.shape[-1])))


def all_bars(summary: Summary) -> str:
    found, titled = histograms_of(summary), np.ndim(summary.count) > 0
    parts = [
        f"{printable(label)}\n" * titled + bars(counts, summary.histogram.edges)
        for label, counts in found[:MAX_DRAWN]
    ]
    if len(found) > MAX_DRAWN:
        parts.append(f"... and {len(found) - MAX_DRAWN:,} more; --json and --output have them all")
    return "\n\n".join(parts)


def new_figure() -> Any:
    try:
        return import_module("matplotlib.figure").Figure(
            figsize=(7, 4), dpi=120, layout="constrained"
        )
    except ImportError as error:
        raise ImportError("--plot needs matplotlib: install the plot extra") from error


def save_plot(summary: Summary, title: str, path: str) -> None:
    figure, found = new_figure(), histograms_of(summary)
    axes = figure.add_subplot()
    edges = summary.histogram.edges.astype(float)
    finite = edges[np.isfinite(edges)]
    edges = edges.clip(finite.min(), finite.max()) if finite.size else np.arange(edges.size)
    lines = [axes.stairs(counts, edges, fill=len(found) == 1) for _, counts in found]
    if summary.histogram.values().any():
        axes.set_yscale("log")
    axes.set(xlabel="value", ylabel="count")
    axes.set_title(printable(title), parse_math=False)
    if np.ndim(summary.count) and len(found) <= 2 * MAX_DRAWN:
        # Labels are set afterwards: the legend would hide one that starts with an underscore.
        for text, (label, _) in zip(axes.legend(lines, ["-"] * len(lines)).get_texts(), found):
            text.set(text=printable(label), parse_math=False)
    figure.savefig(path)


def check_format(path: str) -> None:
    formats = new_figure().canvas.get_supported_filetypes()
    if path.rpartition(".")[2].lower() not in formats:
        raise ValueError(f"--plot needs a file name that ends in one of: {', '.join(formats)}")
