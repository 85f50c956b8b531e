"""The ``copy`` command."""

import os
from typing import Any

import click
import numpy as np
from dask.utils import format_bytes

from dask_zarrops.api.writing.copying import copy
from dask_zarrops.cli import parsing
from dask_zarrops.cli.running import scheduled, watched
from dask_zarrops.config import current_settings
from dask_zarrops.frontends.opening import open_source


def run_copy(
    sources: tuple[str, ...],
    target: str,
    where: tuple[tuple[str, str], ...],
    scheduler: str | None,
    profile: bool,
    storage: tuple[tuple[str, str], ...],
    **options: Any,
) -> None:
    storage_options = parsing.storage_options(storage)
    masks = {name: _mask(path, storage_options) for name, path in where}
    source = sources[0] if len(sources) == 1 else sources
    arguments = {name: value for name, value in options.items() if value is not None}
    with scheduled(scheduler), watched("copying", 0, profile) as measured:
        copy(source, target, where=masks or None, storage_options=storage_options, **arguments)
    done = "Copied and verified" if options["verify"] else "Copied"
    click.echo(
        f"{done}: {measured.chunks['written']:,} chunks, "
        f"{format_bytes(measured.bytes['written'])} stored, in {measured.wall_seconds:.1f} s"
    )


def _mask(path: str, storage_options: Any) -> Any:
    try:
        if path.endswith(".npy"):
            mask = np.load(os.path.expanduser(path), allow_pickle=False)
        else:
            mask = open_source(path, current_settings(), storage_options).as_array()
        if mask.dtype.kind not in "biu" or mask.ndim != 1:
            raise ValueError(f"{path} is {mask.dtype} of shape {mask.shape}")
    except (ValueError, OSError, EOFError) as error:
        raise ValueError(f"{parsing.WHERE_TAKES}; {error}") from None
    return mask
