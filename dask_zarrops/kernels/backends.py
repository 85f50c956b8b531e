"""Which kernels serve a block."""

from enum import Enum
from functools import cache
from importlib import import_module
from time import perf_counter
from types import ModuleType
from typing import TYPE_CHECKING

from dask_zarrops.kernels.blocks import Block, on_device
from dask_zarrops.kernels.cuda.residency import copy_back
from dask_zarrops.metrics import note_loading

if TYPE_CHECKING:
    from dask_zarrops.kernels.protocol import Kernels


class Backend(Enum):
    """The kernels of a job's NumPy blocks. CuPy blocks always get their own."""

    GENERIC = "generic"
    """Array functions, which need no time to load: see ``workloads``."""
    COMPILED = "compiled"
    """Numba's loops, and the compiled read loop."""

    @property
    def is_compiled(self) -> bool:
        return self is Backend.COMPILED

    def kernels_for(self, block: Block) -> "Kernels":
        if on_device(block):
            return _cuda()
        return self.host_kernels if block.dtype.itemsize <= 8 else _generic()

    @property
    def host_kernels(self) -> "Kernels":
        """The kernels for NumPy blocks of up to 64 bits."""
        return _cpu() if self.is_compiled else _generic()

    def settle(self) -> None:
        """Make the changes to this task's states that kernels have put off."""
        copy_back()


@cache
def _generic() -> "Kernels":
    from dask_zarrops.kernels import generic

    return generic


@cache
def _cuda() -> "Kernels":
    from dask_zarrops.kernels.cuda import backend

    return backend


@cache
def _cpu() -> "Kernels":
    started = perf_counter()
    from dask_zarrops.kernels import cpu

    note_loading(perf_counter() - started)
    return cpu


def is_loaded() -> bool:
    """Whether this process has imported the compiled kernels."""
    return bool(_cpu.cache_info().currsize)


@cache
def read_loop() -> ModuleType:
    """Return the module of the compiled read loop. Numba is loaded only now."""
    _cpu()
    return import_module("dask_zarrops.kernels.cpu.reading_loops")
