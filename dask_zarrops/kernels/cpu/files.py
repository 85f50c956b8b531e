"""Reading many small files in one call, without the GIL. POSIX only.

From Python each open, read and close hands the GIL over, and with two threads that costs more
than the system calls do.
"""

import os

import numpy as np
from numba import types

from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.cpu.compiling import compiled

_open = types.ExternalFunction("open", types.int32(types.uintp, types.int32))
_read = types.ExternalFunction("read", types.intp(types.int32, types.uintp, types.uintp))
_close = types.ExternalFunction("close", types.int32(types.int32))


@compiled()
def _read_each(names: HostArray, flags: int, slots: HostArray, sizes: HostArray) -> None:
    at = 0
    for file in range(sizes.size):
        descriptor = _open(names[at:].ctypes.data, flags)
        while names[at]:
            at += 1
        at += 1
        size, more = 0, -1
        if descriptor >= 0:
            slot = slots[file]
            while size < slot.size:
                more = _read(descriptor, slot[size:].ctypes.data, slot.size - size)
                if more <= 0:
                    break
                size += more
            _close(descriptor)
        sizes[file] = size if more == 0 else -1


def read_small_files(paths: list[str], max_bytes: int) -> list[memoryview | None]:
    """Each file's content; None if it is larger than ``max_bytes`` or anything went wrong."""
    names = np.frombuffer(os.fsencode("\0".join([*paths, ""])), np.uint8)
    slots, sizes = np.empty((len(paths), max_bytes + 1), np.uint8), np.empty(len(paths), np.intp)
    _read_each(names, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK, slots, sizes)
    data, width = slots.reshape(-1).data, max_bytes + 1
    return [
        None if n < 0 else data[i * width : i * width + n] for i, n in enumerate(sizes.tolist())
    ]
