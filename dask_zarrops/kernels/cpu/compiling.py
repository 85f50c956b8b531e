"""Compiling loops with Numba: without the GIL, on first use, and cached on disk."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from threading import get_ident
from time import perf_counter
from typing import Any

import numba
from numba.core import entrypoints, event
from numba.core.caching import IndexDataCacheFile
from numba.core.ccallback import CFunc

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
    return lambda function: _with_cache(numba.njit(nogil=True, **options)(function))


def compiled_for_c(signature: Any, function: Callable[..., Any]) -> Any:
    """Compile a function now, so that it can be called by its ``address``."""
    callback = _with_cache(CFunc(function, (signature.args, signature.return_type), {}, {}))
    callback.compile()
    return callback


def _with_cache(loop: Any) -> Any:
    with suppress(RuntimeError):  # If no folder is writable, each process compiles for itself.
        loop.enable_caching()
        loop._cache._cache_file = _FilesByKey(loop._cache)
    return loop


class _FilesByKey:
    """Keeps each compiled version of a loop in files that are named after it.

    Numba numbers them in turn, in one index. Two processes that compile at once then take the same
    number, and from then on the loop for one dtype is silently run on another.
    """

    def __init__(self, cache: Any) -> None:
        self._folder, self._name = cache.cache_path, cache._impl.filename_base
        self._stamp = cache._impl.locator.get_source_stamp()

    def load(self, key: object) -> Any:
        return self._files_for(key).load(key)

    def save(self, key: object, data: object) -> None:
        self._files_for(key).save(key, data)

    def _files_for(self, key: object) -> Any:
        description = repr((key, self._stamp, numba.__version__)).encode()
        name = f"{self._name}.{blake2b(description, digest_size=12).hexdigest()}"
        return IndexDataCacheFile(self._folder, name, self._stamp)
