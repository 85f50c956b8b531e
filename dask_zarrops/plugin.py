"""Turning the plugin on and off."""

import sys
import warnings
from typing import Any

import dask
import dask.array as da
from dask.base import dont_optimize

from dask_zarrops.rewrite.hook import Hook
from dask_zarrops.write import patch

optimize = Hook()

_KEY = "array_optimize"
_ABSENT = object()
_replaced: list[Any] = []
"""While the plugin is on: the hook that was installed, and the setting that it replaced."""


class Enabled:
    """What :func:`enable` returns. As a context, it ends by undoing that call."""

    def __init__(self, was_on: bool) -> None:
        self._was_on = was_on

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if not self._was_on:
            disable()

    def __repr__(self) -> str:
        return "<dask-zarrops is enabled>"


def enable() -> Enabled:
    """Fuse reductions of Zarr arrays in unchanged Dask code, and make ``to_zarr`` safe.

    Sets Dask's ``array_optimize`` hook, chained to any that is there, and wraps
    ``dask.array.to_zarr`` for the calls that it would refuse or corrupt. Works as a context
    manager too. Warns if Dask is in a mode that never calls the hook.

    Examples
    --------
    >>> import dask.array as da, numpy as np, zarr
    >>> x = da.from_zarr(zarr.create_array({}, data=np.arange(6), chunks=(2,)))
    >>> with enable():
    ...     print(x[x > 3].sum().compute())
    9
    """
    if bypass := bypassing_mode():
        warnings.warn(f"{bypass}, so dask-zarrops will not fuse its graphs", stacklevel=2)
    was_on = bool(_replaced)
    before = dask.config.config.get(_KEY, _ABSENT)
    if not isinstance(before, Hook):
        previous: Any = None if before is _ABSENT else before or dont_optimize
        if previous is not None and not callable(previous):
            raise TypeError(f"dask.config's {_KEY} must be a callable, not {before!r}")
        hook = Hook(previous) if previous else optimize
        dask.config.config[_KEY] = hook
        _replaced[:] = hook, before
    elif not was_on:
        _replaced[:] = before, before
    patch.install()
    return Enabled(was_on)


def disable() -> None:
    """Put back everything that :func:`enable` changed.

    Examples
    --------
    >>> _ = enable()
    >>> disable()
    """
    patch.uninstall()
    if _replaced and dask.config.config.get(_KEY) is _replaced[0]:
        if _replaced[1] is _ABSENT:
            del dask.config.config[_KEY]
        else:
            dask.config.config[_KEY] = _replaced[1]
    _replaced.clear()


def is_enabled() -> bool:
    return isinstance(da.Array.__dask_optimize__, Hook)


def bypassing_mode() -> str | None:
    if dask.config.get("array.query-planning", None):
        return "Dask's array.query-planning mode never calls the array_optimize hook"
    if "dask_array" in sys.modules:
        return "The dask-array package never calls the array_optimize hook"
    return None
