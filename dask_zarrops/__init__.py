"""Fused, exact statistics and safe writes for Zarr arrays larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dask_zarrops import config as config
from dask_zarrops.errors import (
    ChunkError,
    DataChangedError,
    DeviceError,
    LimitError,
    NotCarriedWarning,
    SourceError,
    SourceNotFoundError,
    TargetError,
    TargetExistsError,
    WriteError,
    ZarropsError,
)

if TYPE_CHECKING:
    from dask_zarrops.explanation import explain
    from dask_zarrops.kernels.fill import is_fill
    from dask_zarrops.plugin import disable, enable, optimize
    from dask_zarrops.profiling import profile
    from dask_zarrops.stats.counts import value_counts
    from dask_zarrops.stats.histograms import histogram, histogram2d, histogramdd
    from dask_zarrops.stats.quantiles import median, percentile, quantile
    from dask_zarrops.stats.summarize import summarize
    from dask_zarrops.stats.summary import Summary
    from dask_zarrops.write.copy.function import copy
    from dask_zarrops.write.to_zarr import to_zarr

__version__ = "0.1.0"

# Loaded on first use, so that importing the package and `zarrops --help` stay quick.
_HOMES = {
    "Summary": "stats.summary",
    "copy": "write.copy.function",
    "disable": "plugin",
    "enable": "plugin",
    "explain": "explanation",
    "histogram": "stats.histograms",
    "histogram2d": "stats.histograms",
    "histogramdd": "stats.histograms",
    "is_fill": "kernels.fill",
    "median": "stats.quantiles",
    "optimize": "plugin",
    "percentile": "stats.quantiles",
    "profile": "profiling",
    "quantile": "stats.quantiles",
    "summarize": "stats.summarize",
    "to_zarr": "write.to_zarr",
    "value_counts": "stats.counts",
}

__all__ = [
    "ChunkError",
    "DataChangedError",
    "DeviceError",
    "LimitError",
    "NotCarriedWarning",
    "SourceError",
    "SourceNotFoundError",
    "Summary",
    "TargetError",
    "TargetExistsError",
    "WriteError",
    "ZarropsError",
    "copy",
    "disable",
    "enable",
    "explain",
    "histogram",
    "histogram2d",
    "histogramdd",
    "is_fill",
    "median",
    "optimize",
    "percentile",
    "profile",
    "quantile",
    "summarize",
    "to_zarr",
    "value_counts",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def dask_setup(client: object) -> None:
    """Called by ``distributed`` when its ``client.preload`` setting names this package."""
    import_module(f"{__name__}.plugin").enable()
