"""The ``zarrops`` command. Nothing heavy is imported until a command runs."""

from dask_zarrops.cli.commands import main

__all__ = ["main"]
