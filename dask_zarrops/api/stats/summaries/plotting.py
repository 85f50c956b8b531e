"""A summary's histogram on Matplotlib axes."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.tables import printable

_MAX_MARKED = 4
_MAX_NAMED = 16


class Curve(NamedTuple):
    label: str
    counts: HostArray
    window: tuple[float, float]
    threshold: float


def from_matplotlib(module: str) -> Any:
    try:
        return import_module(f"matplotlib.{module}")
    except ImportError as error:
        raise ImportError("a plot needs matplotlib: install the plot extra") from error


def draw(axes: Any, curves: Sequence[Curve], edges: HostArray, is_named: bool) -> None:
    edges = edges.astype(float)
    finite = edges[np.isfinite(edges)]
    edges = edges.clip(finite.min(), finite.max()) if finite.size else np.arange(edges.size)
    is_alone = len(curves) == 1
    steps = [axes.stairs(curve.counts, edges, fill=is_alone) for curve in curves]
    legend = [(step, curve.label) for step, curve in zip(steps, curves)]
    legend = legend if is_named and len(curves) <= _MAX_NAMED else []
    if 0 < len(curves) <= _MAX_MARKED:
        limits = axes.get_xlim()
        for step, curve in zip(steps, curves):
            _mark(axes, curve, "black" if is_alone else step.get_edgecolor())
        axes.set_xlim(limits)
        line = from_matplotlib("lines").Line2D
        legend += [
            (line([], [], color="black", linestyle=style, linewidth=1), name)
            for style, name in [("--", "window"), (":", "Otsu's threshold")]
        ]
    if any(curve.counts.any() for curve in curves):
        axes.set_yscale("log")
    if (edges % 1 == 0.5).all():
        axes.xaxis.set_major_locator(from_matplotlib("ticker").MaxNLocator(integer=True))
    axes.set(xlabel="value", ylabel="count")
    if legend:
        # Labels are set afterwards: the legend would hide one that starts with an underscore.
        shown = axes.legend([handle for handle, _ in legend], ["-"] * len(legend))
        for text, (_, label) in zip(shown.get_texts(), legend):
            text.set(text=printable(label), parse_math=False)


def _mark(axes: Any, curve: Curve, colour: Any) -> None:
    for value, style in zip((*curve.window, curve.threshold), ("--", "--", ":")):
        if np.isfinite(float(value)):
            axes.axvline(float(value), color=colour, linestyle=style, linewidth=1)
