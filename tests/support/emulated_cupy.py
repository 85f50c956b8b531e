"""A stand-in for the part of CuPy that the package uses, and as strict as CuPy is.

It has two devices, and an array can be worked on only while its own is current. Results stay on the
device even if they have no axes, and never mix with NumPy's arrays. It has only CuPy's dtypes and
functions, and its casts take subnormals for zero. It records each time that the host would wait.
"""

import threading
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tests.support import emulated_kernels

ATTRIBUTES = {
    "MultiProcessorCount": 1,
    "MaxThreadsPerBlock": 4,
    "MaxSharedMemoryPerBlockOptin": 128 << 10,
}
METHODS = "all any argmax argmin astype copy max min ravel reshape sum transpose view"
FUNCTIONS = """
    all amax amin any arange ascontiguousarray broadcast_to concatenate count_nonzero einsum empty_like
    histogram max min ndim ones ones_like result_type searchsorted shape sum take tensordot transpose
    take_along_axis unique where zeros
    absolute add bitwise_and bitwise_or bitwise_xor divide equal fmax fmin greater greater_equal invert
    isinf isnan left_shift less less_equal logical_and maximum minimum multiply not_equal right_shift
    subtract
"""
_VIEWS = "transpose", "view", "broadcast_to", "ndim", "result_type", "shape"
_MISSING_OPTIONS = {"where", "initial"}

copied_to_host, copied_to_device = [], []
"""The bytes in each copy."""
waits = []
"""What made the host wait for a device."""
launched, launch_streams = [], []


class _Current(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], ([None], [None])


_current = _Current()


def forget():
    for record in (copied_to_host, copied_to_device, waits, launched, launch_streams):
        record.clear()


class Device:
    attributes = ATTRIBUTES

    def __init__(self, number=None):
        self.id = _current.devices[-1] if number is None else number

    def __enter__(self):
        _current.devices.append(self.id)
        return self

    def __exit__(self, *_):
        _current.devices.pop()


def _inner(value, is_read=True):
    if isinstance(value, ndarray):
        if is_read and value.device.id != Device().id:
            raise ValueError("The device where the array resides is not the current device")
        return value._values
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (tuple, list):
        return type(value)(_inner(item, is_read) for item in value)
    return value


def _outer(value, device=None):
    if isinstance(value, np.ndarray | np.generic):
        return ndarray(np.asarray(value), device)
    return tuple(map(_outer, value)) if isinstance(value, tuple) else value


def _on_device(function, name=None):
    name = name or function.__name__

    def call(*args, **kwargs):
        if _MISSING_OPTIONS & kwargs.keys():
            raise TypeError(f"CuPy's {name} takes no {_MISSING_OPTIONS & kwargs.keys()}")
        if name == "unique":
            waits.append(name)
        is_view = name in _VIEWS or (name == "reshape" and args[0].flags.c_contiguous)
        options = {key: _inner(value) for key, value in kwargs.items()}
        found = function(*_inner(args, not is_view), **options)
        return _outer(found, getattr(args[0], "device", None) if is_view else None)

    return call


def _flushed(values):
    if values.dtype not in (np.float32, np.complex64):
        return values
    with np.errstate(all="ignore"):
        return np.where(abs(values) < np.finfo("f4").tiny, values * 0, values)


def _astype(values, dtype, **options):
    if values.dtype == dtype:
        return values.astype(dtype, **options)
    return _flushed(_flushed(values).astype(dtype))


class ndarray(NDArrayOperatorsMixin):
    __module__ = "cupy"
    __array_priority__ = 100

    def __init__(self, values, device=None):
        if values.dtype.char not in "?bhilqBHILQefdFD" or not values.dtype.isnative:
            raise ValueError(f"Unsupported dtype {values.dtype}")
        self._values, self.device = values, device or Device()
        self._stream = _current.streams[self.device.id][-1]
        self._waits_before = self._stream and self._stream.waits

    def __getattr__(self, name):
        if name in ("dtype", "shape", "ndim", "size", "nbytes", "itemsize", "strides", "flags"):
            return getattr(self._values, name)
        if name in ("real", "imag", "T"):
            return _outer(getattr(self._values, name), self.device)
        if name not in METHODS.split():
            raise AttributeError(name)
        method = _on_device(_astype if name == "astype" else getattr(np.ndarray, name), name)
        return lambda *args, **kwargs: method(self, *args, **kwargs)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data)

    def get(self):
        made_on, now_on = self._stream, _current.streams[self.device.id][-1]
        if made_on not in (None, now_on) and made_on.waits == self._waits_before:
            raise RuntimeError("this copy would race with the stream that makes the array")
        copied_to_host.append(self.nbytes)
        waits.append("get")
        return self._values.copy()

    def item(self):
        return self.get().item()

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        if method != "__call__" or ufunc.__name__ not in FUNCTIONS.split():
            return NotImplemented
        return _on_device(ufunc)(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function.__name__ not in FUNCTIONS.split():
            return NotImplemented
        return _on_device(function)(*args, **kwargs)

    def __getitem__(self, index):
        entries = index if isinstance(index, tuple) else (index,)
        arrays = [entry for entry in entries if isinstance(entry, ndarray | np.ndarray)]
        waits.extend("mask" for array in arrays if array.dtype == bool)
        own = tuple(entry if isinstance(entry, np.ndarray) else _inner(entry) for entry in entries)
        return _outer(_inner(self, bool(arrays))[own], self.device)

    def __setitem__(self, index, values):
        _inner(self)[_inner(index)] = _inner(values)

    def __len__(self):
        return len(self._values)

    def __bool__(self):
        return bool(self.get())

    def __float__(self):
        return float(self.get())

    def __int__(self):
        return int(self.get())

    def __reduce__(self):
        return asarray, (self._values,)


def array(values, dtype=None):
    """On the current device, wherever it comes from."""
    if isinstance(values, ndarray):
        made_on, now_on = values._stream, cuda.get_current_stream()
        is_pending = made_on and made_on.waits == values._waits_before
        if is_pending and made_on is not now_on and made_on not in now_on.follows:
            raise RuntimeError("this copy would race with the stream that makes the array")
        return ndarray(np.array(values._values, dtype))
    copied_to_device.append((copy := np.array(values, dtype)).nbytes)
    return ndarray(copy.astype(copy.dtype.newbyteorder("=")))


def asarray(values):
    is_here = isinstance(values, ndarray) and values.device.id == Device().id
    return values if is_here else array(values)


def empty(shape, dtype):
    values = np.empty(shape, dtype)
    values.reshape(-1).view(np.uint8)[:] = 0xA5
    return ndarray(values)


globals().update(
    {
        name: _on_device(getattr(np, name))
        for name in FUNCTIONS.split()
        if name not in ("all", "any", "max", "min", "sum")
    }
)


class Stream:
    def __init__(self, non_blocking=False):
        self._device, self.waits, self.follows = Device().id, 0, set()

    def __enter__(self):
        if self._device != Device().id:
            raise RuntimeError("This stream was not created on the current device")
        _current.streams[self._device].append(self)

    def __exit__(self, *_):
        _current.streams[self._device].pop()

    def record(self):
        return self

    def wait_event(self, event):
        self.follows.add(event)

    def synchronize(self):
        waits.append("synchronize")
        self.waits += 1


class CompileException(Exception):
    pass


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=lambda: _current.streams[Device().id][-1] or Stream(),
    alloc_pinned_memory=bytearray,
    runtime=SimpleNamespace(getDeviceCount=lambda: 2),
    compiler=SimpleNamespace(CompileException=CompileException),
)


class RawModule:
    def __init__(self, code, options, name_expressions):
        self._code = code

    def get_function(self, name):
        return _Kernel(name, emulated_kernels.entry_for(self._code, name))


class _Kernel:
    max_dynamic_shared_size_bytes = 48 << 10

    def __init__(self, name, entry):
        self._name, self._entry, self._device = name, entry, Device().id

    def __call__(self, grid, block, arguments, shared_mem=0):
        most = ATTRIBUTES["MaxSharedMemoryPerBlockOptin"]
        assert shared_mem <= self.max_dynamic_shared_size_bytes <= most
        assert self._device == Device().id
        for own in arguments:
            assert (
                own.flags.c_contiguous if isinstance(own, ndarray) else isinstance(own, np.generic)
            )
        launched.append(self._name)
        launch_streams.append(_current.streams[self._device][-1])
        emulated_kernels.run(self._entry, self._name, grid, block, _inner(arguments), shared_mem)
