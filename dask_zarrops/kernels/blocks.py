"""What kind of block this is, where it lives, and which kernels serve it."""

import sys
from functools import cache
from importlib import import_module
from time import perf_counter
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dask_zarrops.metrics import note_loading

Block: TypeAlias = Any
"""A NumPy or CuPy array."""

HostArray: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]


def on_device(block: object) -> bool:
    """Whether this is a CuPy array. Never imports CuPy."""
    return isinstance(block, getattr(sys.modules.get("cupy"), "ndarray", ()))


def namespace(block: Block) -> Any:
    """``cupy`` or ``numpy``."""
    return sys.modules["cupy"] if on_device(block) else np


def kernels_for(block: Block) -> Any:
    """The module ``cuda`` or ``cpu``. Both take flat, contiguous, native-endian blocks."""
    return _kernel_module("cuda" if on_device(block) else "cpu")


@cache
def _kernel_module(name: str) -> Any:
    started = perf_counter()
    module = import_module(f"{__package__}.{name}")
    note_loading(perf_counter() - started)
    return module


def to_host(block: Block) -> HostArray:
    return block.get() if on_device(block) else block


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_narrow(dtype: DType) -> bool:
    """Whether a table with a counter for every possible value is small."""
    return dtype.itemsize <= 2


def bits_of(block: Block) -> Block:
    """The same memory as unsigned integers."""
    return block.view(f"u{block.dtype.itemsize}")


def flattened(block: Block) -> Block:
    """The block in the form that kernels take, in C order, copied only if need be."""
    flat = namespace(block).ascontiguousarray(block, dtype=native(block.dtype)).reshape(-1)
    if on_device(flat):
        aligned = flat.data.ptr % flat.dtype.itemsize == 0
        return flat if aligned else flat.view("u1").copy().view(flat.dtype)
    return flat if flat.flags.aligned else flat.copy()


def differs_from(values: Block, unwanted: Any) -> Block:
    """``values != unwanted``, with NaN equal to NaN.

    Compares bits where it can, since CuPy's own comparison takes subnormals for zero.
    """
    if unwanted != unwanted:
        return values == values
    if not on_device(values) or values.dtype.kind != "f":
        return values != unwanted
    cast = np.array([unwanted]).astype(values.dtype)
    if cast[0] != unwanted:
        return namespace(values).ones(values.shape, bool)
    if unwanted == 0:
        return (bits_of(values) << 1) != 0
    return bits_of(values) != bits_of(cast)[0]
