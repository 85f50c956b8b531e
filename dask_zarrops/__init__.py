"""Fused, exact statistics and safe writes for Zarr arrays larger than memory."""

from importlib import import_module

import lazy_loader

from dask_zarrops import config as config

__version__ = "0.2.0"

# The names in __init__.pyi are loaded on first use, so that `zarrops --help` stays quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def dask_setup(client: object) -> None:
    """Called by ``distributed`` when its ``client.preload`` setting names this package."""
    import_module(f"{__name__}.api.plugin").enable()
