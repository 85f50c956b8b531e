"""Running kernels.cu on CPU threads, through cuda_shim.h."""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from dask_zarrops.kernels.cuda import launch

SHIM = Path(__file__).with_name("cuda_shim.h")


class _Launch(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_uint)
            for name in ("x", "y", "threads", "shared_bytes", "flush_subnormals")
        ),
        ("arguments", ctypes.c_void_p),
        ("sizes", ctypes.c_void_p),
        ("count", ctypes.c_uint),
    )


def built(code, flags):
    """A shared library in which ``run_N`` runs the Nth instantiation. It is cached by content."""
    entries = (
        f'extern "C" bool run_{n}(Launch* l) {{ return run(&{name}, *l); }}'
        for n, name in enumerate(sorted(launch.INSTANTIATIONS))
    )
    text = "\n".join([SHIM.read_text(), code, *entries])
    digest = hashlib.sha256(repr((text, flags)).encode()).hexdigest()[:16]
    library = Path(tempfile.gettempdir(), f"zarrops-emulated-{os.getuid()}-{digest}.so")
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        command = [
            "g++",
            "-std=c++20",
            "-shared",
            "-fPIC",
            "-pthread",
            "-fno-strict-aliasing",
            *flags,
        ]
        subprocess.run(
            [*command, "-x", "c++", "-", "-o", partial], input=text, text=True, check=True
        )
        partial.replace(library)
    return library


@cache
def _library(code):
    return ctypes.CDLL(built(code, os.environ.get("ZARROPS_EMULATOR_FLAGS", "-O0").split()))


def entry_for(code, name):
    entry = _library(code)[f"run_{sorted(launch.INSTANTIATIONS).index(name)}"]
    entry.restype = ctypes.c_bool
    return entry


def run(entry, name, grid, block, arguments, shared_bytes):
    """The arguments are NumPy's arrays and scalars."""
    cells = [
        np.array(np.uintp(a.ctypes.data) if isinstance(a, np.ndarray) else a) for a in arguments
    ]
    places = np.array([cell.ctypes.data for cell in cells], np.uintp)
    sizes = np.array([cell.itemsize for cell in cells], np.uintc)
    # The CPU's flag flushes doubles as well, which a GPU does not.
    flush = "<f32" in name and arguments[0].dtype == np.float32 and "f32, f64" not in name
    described = _Launch(
        *grid, *block, shared_bytes, flush, places.ctypes.data, sizes.ctypes.data, len(cells)
    )
    assert entry(ctypes.byref(described)), f"{name}: wrong arguments, or too little shared memory"
