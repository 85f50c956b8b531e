"""The README's chart, from the tables that the suites print: ``python -m benchmarks.chart TABLES PNG``."""

import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

KINDS = {
    "whole analyses": {
        '`anomaly(t2m, "time.month").std': "spread of monthly anomalies",
        "`t2m.rolling(": "greatest 30-day mean",
        "`((t2m - 278.15)": "degree days",
        "`x.argmax(": "height map",
        "`xr.corr(": "correlation map",
        "`t2m.isel(lat=slice(30)).polyfit": "trend map",
    },
    "along axes": {
        "`x.max(axis=0)`": "maximum projection",
        '`ds.sst.mean("time")`': "mean over time",
        '`ds.t2m.std("time")`': "standard deviation over time",
        "`ds.sst.weighted(": "area-weighted mean",
        "a Dataset of": "means of products of two arrays",
        "`da.histogram(t2m[": "histogram under a condition",
        "`((nir - red)": "greatest NDVI",
        "`(gt > 0)": "allele counts",
    },
    "groups and quantiles": {
        '`ds.t2m.groupby("time': "daily climatology",
        "`ds.t2m.resample(": "monthly means",
        "`ds.t2m.groupby(zone)": "zonal means",
        "`ds.t2m.chunk(": "percentile map",
        "`s2.red.where(": "cloud-free median",
    },
    "any other graph": {
        "`x[:128]": "loading a slice",
        "`x.map_blocks(": "a function of your own",
        "`(t2m - t2m.mean(": "spread of anomalies",
        '`(ds[["u"]] * 2)': "writing a Dataset",
        "three levels of": "image pyramid",
    },
}
"""How each job's row begins, and what the chart calls it."""


def speed_ups(tables, start):
    """Ours over stock, as it is printed; and tuned Dask's, where the table has it."""
    row = rf"^\| {re.escape(start)}[^|]*(?:\| [\d.]+ m?s ){{1,2}}\| ([\d.]+)×[^|]*\|(?: ([\d.]+)×)?"
    ((ours, over_tuned),) = re.findall(row, tables, re.M)
    return ours, float(ours) / float(over_tuned) if over_tuned else None


def draw(tables, path):
    figure = Figure(figsize=(8, 6.4), dpi=110, layout="constrained")
    axes = figure.add_subplot()
    for kind, jobs in KINDS.items():
        texts, tuned = zip(*(speed_ups(tables, start) for start in jobs))
        bars = axes.barh([*jobs.values()], [*map(float, texts)], label=kind)
        axes.bar_label(bars, [f"{text}×" for text in texts], padding=3)
        if all(tuned):
            axes.barh([*jobs.values()], tuned, height=0.3, color="black", label="tuned Dask")
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.08, y=0.02)
    axes.invert_yaxis()
    axes.set_xlabel("speed with zo.enable(), over the same code without it")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(KINDS) + 1, fontsize=9, frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    draw(Path(sys.argv[1]).read_text(), sys.argv[2])
