"""Compiling loops with Numba: without the GIL, on first use, and cached on disk."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any

import numba
from numba.core import entrypoints, event

from dask_zarrops.metrics import note_loading


class _CompileTimer(event.Listener):
    """Numba holds this lock, re-entrantly, while it compiles a loop or loads one from disk."""

    def __init__(self) -> None:
        self._starts: defaultdict[int, list[float]] = defaultdict(list)

    def on_start(self, _: Any) -> None:
        self._starts[get_ident()].append(perf_counter())

    def on_end(self, _: Any) -> None:
        starts = self._starts[get_ident()]
        if starts and (started := starts.pop()) and not starts:
            note_loading(perf_counter() - started)


event.register("numba:compiler_lock", _CompileTimer())
entrypoints.init_all()  # Numba would do it in the first call, where it would look like kernel time.


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    return partial(_cached_if_possible, partial(numba.njit, nogil=True, **options))


def compiled_for_c(signature: Any, function: Callable[..., Any]) -> Any:
    """Compile a function now, so that it can be called by its ``address``."""
    return _cached_if_possible(partial(numba.cfunc, signature), function)


def _cached_if_possible(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    try:
        return decorator(cache=True)(function)
    except RuntimeError:  # No folder is writable, so compile in each process.
        return decorator()(function)
