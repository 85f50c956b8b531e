"""A stand-in for the part of CuPy that the package uses, running kernels.cu through cuda_shim.h.

Like CuPy's, its arrays refuse to turn into NumPy arrays or to mix with them. It counts the bytes
that cross to the host.
"""

import ctypes
import hashlib
import os
import subprocess
import tempfile
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dask_zarrops.kernels.cuda import launch

SHIM = Path(__file__).with_name("cuda_shim.h")
ATTRIBUTES = {
    "MultiProcessorCount": 1,
    "MaxThreadsPerBlock": 4,
    "MaxSharedMemoryPerBlockOptin": 128 << 10,
}
copied_to_host = []
launched = []


def _inner(value):
    if isinstance(value, ndarray):
        return value._values
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(map(_inner, value)) if type(value) in (tuple, list) else value


def _outer(value):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value))
    return tuple(map(_outer, value)) if isinstance(value, tuple) else value


def _on_device(function):
    def call(*args, **kwargs):
        return _outer(function(*_inner(args), **{k: _inner(v) for k, v in kwargs.items()}))

    return call


class Device(nullcontext):
    id, attributes = 0, ATTRIBUTES


class ndarray(NDArrayOperatorsMixin):
    __module__ = "cupy"
    __array_priority__ = 100
    device = Device()

    def __init__(self, values):
        self._values = values

    def __getattr__(self, name):
        if name in ("dtype", "shape", "ndim", "size", "nbytes", "itemsize", "strides", "flags"):
            return getattr(self._values, name)
        if name in ("real", "imag", "T"):
            return _outer(getattr(self._values, name))
        if name in (
            "all",
            "any",
            "astype",
            "copy",
            "max",
            "min",
            "ravel",
            "reshape",
            "sum",
            "transpose",
            "view",
        ):
            return _on_device(getattr(self._values, name))
        raise AttributeError(name)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data)

    def get(self):
        copied_to_host.append(self.nbytes)
        return self._values.copy()

    def set(self, values, stream):
        stream.pending.append((self._values, values))

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return _on_device(getattr(ufunc, method))(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return _on_device(function)(*args, **kwargs)

    def __getitem__(self, index):
        return _outer(self._values[index if isinstance(index, np.ndarray) else _inner(index)])

    def __setitem__(self, index, values):
        self._values[_inner(index)] = _inner(values)

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self._values)

    def __reduce__(self):
        return asarray, (self._values,)


def array(values, dtype=None):
    return ndarray(np.array(values._values if isinstance(values, ndarray) else values, dtype))


def asarray(values):
    return values if isinstance(values, ndarray) else array(values)


def empty(shape, dtype):
    values = np.empty(shape, dtype)
    values.reshape(-1).view(np.uint8)[:] = 0xA5
    return ndarray(values)


ascontiguousarray, isinf, ones, unique, zeros = map(
    _on_device, (np.ascontiguousarray, np.isinf, np.ones, np.unique, np.zeros)
)


# Dask looks these up when it first meets a CuPy block.
concatenate, einsum, take, tensordot = map(
    _on_device, (np.concatenate, np.einsum, np.take, np.tensordot)
)


histogram = _on_device(np.histogram)


class Stream:
    """Copies happen as late as they may, so using a buffer too early gives wrong values."""

    def __init__(self, non_blocking=False):
        self.pending = []

    def record(self):
        return object()

    def wait_event(self, event):
        pass

    def synchronize(self):
        while self.pending:
            np.copyto(*self.pending.pop(0))


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=Stream,
    alloc_pinned_memory=bytearray,
    runtime=SimpleNamespace(getDeviceCount=lambda: 1),
)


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


class RawModule:
    def __init__(self, code, options, name_expressions):
        self._library = _library(code)

    def get_function(self, name):
        return _Kernel(name, self._library[f"run_{sorted(launch.INSTANTIATIONS).index(name)}"])


class _Kernel:
    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, name, entry):
        self._name, self._entry = name, entry
        entry.restype = ctypes.c_bool

    def __call__(self, grid, block, arguments, shared_mem=0):
        assert (
            shared_mem
            <= self.max_dynamic_shared_size_bytes
            <= ATTRIBUTES["MaxSharedMemoryPerBlockOptin"]
        )
        assert all(
            a.flags.c_contiguous if isinstance(a, ndarray) else isinstance(a, np.generic)
            for a in arguments
        )
        launched.append(self._name)
        cells = [np.array(np.uintp(a.data.ptr) if isinstance(a, ndarray) else a) for a in arguments]
        places = np.array([cell.ctypes.data for cell in cells], np.uintp)
        sizes = np.array([cell.itemsize for cell in cells], np.uintc)
        # The CPU's flag flushes doubles as well, which a GPU does not.
        flush = (
            "<f32" in self._name
            and arguments[0].dtype == np.float32
            and "f32, f64" not in self._name
        )
        described = _Launch(
            *grid, *block, shared_mem, flush, places.ctypes.data, sizes.ctypes.data, len(cells)
        )
        assert self._entry(ctypes.byref(described)), (
            f"{self._name}: wrong arguments, or too little shared memory"
        )
