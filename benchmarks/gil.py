"""The share of the tasks' time that holds the GIL, which caps the number of threads that can help.

A timer interrupts the process 5,000 times a second. Its handler is a C function, so it runs at once, and
asks Python whether the interrupted thread has the GIL. Both counts come from the same run.
"""

import ctypes
import gc
import signal
from contextlib import contextmanager

import dask
import numba
import numpy as np
from dask.callbacks import Callback
from numba.extending import intrinsic

_INTERVAL = 2e-4
_counts = np.zeros(3, np.int64)
"""Whether a task is running; then the samples within tasks without the GIL, and with it."""
_has_gil = numba.types.ExternalFunction("PyGILState_Check", numba.int32())


@intrinsic
def _counts_pointer(_):
    """Numba would make a copy of a global array."""
    kind = numba.types.CPointer(numba.int64)

    def generate(context, builder, *_):
        address = context.get_constant(numba.intp, _counts.ctypes.data)
        return builder.inttoptr(address, context.get_value_type(kind))

    return kind(), generate


@numba.cfunc("void(intc)")
def _sample(_):
    counts = _counts_pointer()
    counts[1 + _has_gil()] += counts[0]


@contextmanager
def _sampling():
    set_handler = ctypes.CDLL(None).signal
    set_handler.argtypes = ctypes.c_int, ctypes.c_void_p
    set_handler(signal.SIGALRM, _sample.address)
    signal.setitimer(signal.ITIMER_REAL, _INTERVAL, _INTERVAL)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def share_held(compute, samples=10_000):
    """Call a function that computes with Dask, on this thread alone, until there are enough samples."""
    in_tasks = Callback(pretask=lambda *_: _counts.put(0, 1), posttask=lambda *_: _counts.put(0, 0))
    with dask.config.set(scheduler="sync"):
        for _ in range(2):  # The kernels are loaded by the second run.
            compute()
        gc.collect()  # Or a collection of all that has been imported would fall in some task.
        _counts[:] = 0
        with _sampling(), in_tasks:
            while _counts.sum() < samples:
                compute()
    return _counts[2] / _counts[1:].sum()
