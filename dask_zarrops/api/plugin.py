"""Turning the plugin on and off."""

import sys
import threading
import warnings
from typing import Any

import dask
from dask.array.core import Array
from dask.base import dont_optimize

from dask_zarrops.api.writing import patch
from dask_zarrops.execute.relayout.scratch import stop_watching_for_scratch
from dask_zarrops.frontends import dask_array
from dask_zarrops.frontends.graph.hook import Hook

optimize = Hook()

_KEY = "array_optimize"
_ABSENT = object()
_replaced: list[Any] = []
"""While the plugin is on: the hook that was installed, and the setting that it replaced."""
_lock = threading.RLock()
_contexts: set["Enabled"] = set()
"""Those that are open, in any thread."""


class Enabled:
    """What :func:`enable` returns. As a context, it ends by undoing that call."""

    def __init__(self, was_on: bool) -> None:
        self._was_on = was_on

    def __enter__(self) -> None:
        with _lock:
            if not _replaced:  # Another thread's context has just ended.
                self._was_on = _turn_on()
            _contexts.add(self)

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _contexts.discard(self)
            if self._was_on:
                return
            for context in _contexts:  # The last to end turns it off.
                context._was_on = False
            if not _contexts:
                disable()

    def __repr__(self) -> str:
        return "<dask-zarrops is enabled>"


def enable() -> Enabled:
    """Fuse reductions of Zarr arrays in unchanged Dask code, and make ``to_zarr`` safe.

    Sets Dask's ``array_optimize`` hook, chained to any that is there, and wraps
    ``dask.array.to_zarr`` for the calls that it would refuse or corrupt. Works as a context
    manager too. Arrays of the ``dask-array`` package are fused as well. Warns if Dask is in a
    mode that never calls the hook.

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
    with _lock:
        return Enabled(_turn_on())


def _turn_on() -> bool:
    """Says whether it was on already."""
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
    dask_array.install()
    return was_on


def disable() -> None:
    """Put back everything that :func:`enable` changed.

    Examples
    --------
    >>> _ = enable()
    >>> disable()
    """
    with _lock:
        patch.uninstall()
        dask_array.uninstall()
        stop_watching_for_scratch()
        if not _replaced:
            return
        hook, before = _replaced
        if dask.config.config.get(_KEY) is hook:
            if before is _ABSENT:
                del dask.config.config[_KEY]
            else:
                dask.config.config[_KEY] = before
        _replaced.clear()


def is_enabled() -> bool:
    return isinstance(Array.__dask_optimize__, Hook)


def bypassing_mode() -> str | None:
    """If Dask is in a mode that never calls the hook, a sentence that says which."""
    if dask.config.get("array.query-planning", None):
        return "Dask's array.query-planning mode never calls the array_optimize hook"
    # xarray imports the package wherever it is installed, and uses it only once it is registered.
    adapter = sys.modules.get("dask_array.xarray")
    unused = "xarray" in sys.modules and not (adapter and adapter.isactive())
    if "dask_array" in sys.modules and not unused and not dask_array.is_tested():
        versions = ", ".join(dask_array.TESTED_VERSIONS)
        return f"This version of dask-array is not one that has been tested ({versions})"
    return None
