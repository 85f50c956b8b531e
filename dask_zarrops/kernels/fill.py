"""The empty-chunk check."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import (
    Block,
    DType,
    HostArray,
    bits_of,
    flattened,
    host_values,
    on_device,
)
from dask_zarrops.kernels.casts import LossyCastError, cast
from dask_zarrops.kernels.cuda.counting import all_equal
from dask_zarrops.kernels.cuda.residency import beside

_SLAB_BYTES = 1 << 16
_DEVICE_SLAB_BYTES = 1 << 24


def is_fill(block: Any, fill_value: Any) -> bool:
    """Whether every element of a block has exactly the bits of ``fill_value``.

    Looks at a few elements, then scans and stops at the first difference, without making a
    temporary of the block's size. -0.0 is not 0.0, and a NaN matches only the same NaN.

    Parameters
    ----------
    block : array_like
        A NumPy or CuPy array of any dtype, shape and strides. Anything else is read once with
        ``np.asarray``. Masked elements count as fill.
    fill_value : scalar or None
        Converted to the block's dtype. None means zero, as in Zarr format 2.

    Examples
    --------
    >>> import numpy as np
    >>> is_fill(np.zeros((4, 4)), 0), is_fill(np.array([0.0, -0.0]), 0)
    (True, False)
    """
    if not isinstance(block, np.ndarray | np.generic) and not on_device(block):
        block = np.asarray(block)
    if block.size == 0:
        return True
    fill = _converted(host_values(fill_value), block.dtype)
    if fill is None:
        return False
    if on_device(block):
        with beside(block):
            return _device_is_fill(block, fill)
    if isinstance(block, np.ma.MaskedArray):
        slabs = _slabs(block.reshape(block.shape or 1), _SLAB_BYTES)
        return all(_host_is_fill(slab.compressed(), fill) for slab in slabs)
    return _host_is_fill(np.asarray(block), fill)


def _converted(fill_value: Any, dtype: DType) -> HostArray | None:
    """The fill value as a one-element array, or None if no element could equal it."""
    fill = np.zeros(1, dtype)
    if fill_value is None and dtype.kind != "O":
        return fill
    try:
        if type(fill_value) is int and dtype.kind in "iu":  # Most calls, for which a cast is slow.
            limits = np.iinfo(dtype)
            return np.array([fill_value], dtype) if limits.min <= fill_value <= limits.max else None
        if dtype.names or dtype.kind in "OV":  # A tuple or bytes, which only assignment takes.
            fill[0] = fill_value
            return fill
        raw = np.array([fill_value])
        if dtype.kind in "mM" and raw.dtype.kind in "OSU":
            raw = raw.astype(dtype.kind + "8")
        if raw.shape == (1,) and (raw.dtype.kind not in "SU" or dtype.kind in "SUT"):
            return cast(raw, dtype)
        return raw.astype(dtype).reshape(1)  # Text such as "NaN", as metadata has it.
    except LossyCastError:
        return None
    except (OverflowError, ValueError, TypeError) as error:
        raise TypeError(f"fill_value {fill_value!r} is not a value of dtype {dtype}") from error


def _host_is_fill(block: HostArray, fill: HostArray) -> bool:
    dtype = block.dtype
    if block.size == 0:
        return True
    if dtype.names:  # Padding between fields is not data.
        return all(_field_is_fill(block[name], fill[name]) for name in dtype.names)
    if dtype.kind in "OT" or dtype.char in "gG":
        return all(_values_equal(slab, fill) for slab in _slabs(_compact(block), _SLAB_BYTES))
    element, flat, last = fill.tobytes(), block.flat, block.size - 1
    for place in (last // 2, 0, last, last // 3):
        if flat[place : place + 1].tobytes() != element:
            return False
    block = _compact(block)
    pattern = element * min(block.size, max(1, _SLAB_BYTES // dtype.itemsize))
    # bytes.startswith is a memcmp that takes any buffer, so contiguous data is never copied.
    if block.flags.c_contiguous:
        data, step = block.reshape(-1).view(np.uint8).data, len(pattern)
        return all(pattern.startswith(data[at : at + step]) for at in range(0, len(data), step))
    slabs = _slabs(block, _SLAB_BYTES)
    return all(pattern.startswith(np.ascontiguousarray(s).view(np.uint8).data) for s in slabs)


def _field_is_fill(field: HostArray, fill: HostArray) -> bool:
    places = np.ndindex(fill.shape[1:])
    return all(_host_is_fill(field[(..., *at)], fill[(slice(None), *at)]) for at in places)


def _values_equal(slab: HostArray, fill: HostArray) -> bool:
    """Compare with the fill by value, for dtypes whose bytes are pointers or hold padding."""
    if slab.dtype.kind == "O":
        expected = fill[0]
        return all(type(v) is type(expected) and repr(v) == repr(expected) for v in slab.flat)
    if slab.dtype.kind == "T":
        return bool((slab == fill).all())
    return all(
        (((a == b) | ((a != a) & (b != b))) & (np.signbit(a) == np.signbit(b))).all()
        for a, b in ((slab.real, fill.real), (slab.imag, fill.imag))
    )


def _device_is_fill(block: Block, fill: HostArray) -> bool:
    if block.dtype.itemsize > 8:
        return _device_is_fill(block.real, fill.real) and _device_is_fill(block.imag, fill.imag)
    block = _compact(block)
    slabs = [block] if block.flags.c_contiguous else _slabs(block, _DEVICE_SLAB_BYTES)
    word = bits_of(fill.copy())[0]
    return all(all_equal(bits_of(flattened(slab)), word) for slab in slabs)


def _compact(block: Block) -> Block:
    """A view of the same elements in memory order, without broadcast repeats."""
    if block.flags.c_contiguous:
        return block.reshape(-1)
    steps = (
        slice(0, 1) if s == 0 else slice(None, None, 1 if s > 0 else -1) for s in block.strides
    )
    block = block[tuple(steps)]
    return block.transpose(sorted(range(block.ndim), key=lambda axis: -block.strides[axis]))


def _slabs(block: Block, max_bytes: int) -> Iterator[Block]:
    row_bytes = block.nbytes // len(block)
    if row_bytes > max_bytes and block.ndim > 1:
        for row in block:
            yield from _slabs(row, max_bytes)
    else:
        rows = max(1, max_bytes // row_bytes)
        yield from (block[start : start + rows] for start in range(0, len(block), rows))
