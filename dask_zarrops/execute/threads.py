"""Sharing one large block's decoding or encoding between threads, as zarr does.

Otherwise a graph of a few large blocks would leave cores idle that stock uses.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import current_thread
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

PIECE_BYTES = 2 << 20
THREADS = min(CPU_COUNT, 16)
_NAME = "zarrops-piece"


@contextmanager
def threads_for(work_bytes: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Give a ``map`` that uses threads if there is enough work. Those start no more of their own."""
    count = min(THREADS, work_bytes // PIECE_BYTES)
    if count < 2 or current_thread().name.startswith(_NAME):
        yield map
        return
    with ThreadPoolExecutor(count, _NAME, partial(np.seterr, **np.geterr())) as pool:
        yield pool.map
