"""The one rule for changing dtype: numbers may round to a float, and all else must convert back."""

from numbers import Number
from typing import Any

import numpy as np

from dask_zarrops.kernels.blocks import Block, DType, HostArray, namespace, on_device
from dask_zarrops.kernels.cuda.residency import beside

_NUMBERS = "biufc"


class LossyCastError(ValueError):
    pass


def cast(values: Block, dtype: DType) -> Block:
    """The values in another dtype. Raises LossyCastError if that would change any of them.

    Floats on a device are converted on the host, and stay there.
    """
    if values.dtype == dtype:
        return values
    if values.size > 1 and not on_device(values) and not any(values.strides):
        return np.broadcast_to(cast(values[(slice(1),) * values.ndim], dtype), values.shape)
    if values.dtype.kind == "O" and dtype.kind == "T":
        try:
            return values.astype(np.dtypes.StringDType(coerce=False)).astype(dtype)
        except ValueError as error:
            raise TypeError("an array of objects can be stored only if all are strings") from error
    if on_device(values) and (values.dtype.kind in "fc" or dtype.kind not in _NUMBERS):
        with beside(values):  # CuPy takes subnormals for zero, and has only numbers.
            return cast(values.get(), dtype)
    try:
        with np.errstate(all="ignore"), beside(values):
            converted = _exactly(values, dtype)
    except (OverflowError, ValueError):
        converted = None
    if converted is None:
        raise LossyCastError(
            f"the {values.dtype} values do not all fit the dtype {dtype}; "
            "convert them with astype first if they are meant to be cut"
        )
    return converted


def as_declared(block: Any, dtype: DType) -> Block:
    """A Dask block as a NumPy, masked or CuPy array of the dtype that its array declares."""
    if not on_device(block) and not np.ma.isMaskedArray(block):
        block = np.asarray(block.todense() if hasattr(block, "todense") else block)
    if block.dtype == dtype or dtype.kind in "OT":
        return block
    try:
        if not np.ma.isMaskedArray(block):
            return cast(block, dtype)
        shown, data = ~np.ma.getmaskarray(block), np.zeros(block.shape, dtype)
        data[shown] = cast(block.data[shown], dtype)
        return np.ma.masked_array(data, block.mask)
    except LossyCastError:
        raise TypeError(
            f"the dask array declares dtype {dtype}, but a block holds {block.dtype} values "
            "that do not fit it; correct the dtype given to map_blocks or from_delayed"
        ) from None


def same_bits(one: HostArray, other: HostArray) -> bool:
    """Whether two arrays of one shape and dtype have the same bits."""
    if one.dtype.names:  # Padding between fields is not data.
        return all(same_bits(one[name], other[name]) for name in one.dtype.names)
    if one.dtype.kind in "OT":
        return np.array_equal(one, other)
    return one.tobytes() == other.tobytes()


def _exactly(values: Block, dtype: DType) -> Block | None:
    kind = values.dtype.kind
    if values.dtype.names and dtype.names:
        converted = np.zeros(values.shape, dtype)
        for old, new in zip(values.dtype.names, dtype.names, strict=True):
            if values[old].shape != converted[new].shape:
                return None
            converted[new] = cast(values[old], dtype[new].base)
        return converted
    if kind == "O" and dtype.kind in "fc" and all(isinstance(v, Number) for v in values.flat):
        return _exactly(values.astype(complex), dtype)
    if kind == "c" and dtype.kind != "c" and dtype.kind in _NUMBERS + "mM":
        return None if values.imag.any() else _exactly(values.real, dtype)
    if kind in _NUMBERS and dtype.kind in _NUMBERS:
        return _number(values, dtype)
    if (kind in "mM" and dtype.kind in "iu") or (kind in "iu" and dtype.kind in "mM"):
        ticks = _number(values.astype(np.int64) if kind in "mM" else values, _plain(dtype))
        return None if ticks is None else ticks.astype(dtype)
    converted = values.astype(dtype)
    back = converted.astype(values.dtype)
    same = (back == values) | ((back != back) & (values != values))
    return converted if np.all(same) else None


def _plain(dtype: DType) -> DType:
    return np.dtype(np.int64) if dtype.kind in "mM" else dtype


def _number(values: Block, dtype: DType) -> Block | None:
    converted = values.astype(dtype)
    if not values.size or np.can_cast(values.dtype, dtype):
        return converted
    if dtype.kind in "fc":
        isinf = namespace(values).isinf
        if not isinf(converted).any():
            return converted
        pairs = [(converted.real, values.real), (converted.imag, values.imag)]
        return None if any((isinf(new) & ~isinf(old)).any() for new, old in pairs) else converted
    # Python compares integers and floats exactly, where NumPy would round one of them.
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not (low <= values.min().item() and values.max().item() <= high):
        return None
    return converted if values.dtype.kind != "f" or (converted == values).all() else None
