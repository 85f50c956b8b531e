"""What kind of block this is, and where it lives."""

import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Block: TypeAlias = Any
"""A NumPy or CuPy array."""

HostArray: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

SHORT_ROW = 16
"""With fewer values along the last axis, starting a loop for each row costs more than the row."""


@dataclass(frozen=True, eq=False)
class Filtered:
    """``values[keep]`` of two flat CuPy arrays, which the CUDA kernels take in place of a block.

    To make that array, the host would have to wait for its length.
    """

    values: Block
    keep: Block

    @property
    def size(self) -> int:
        """With the values that are not kept."""
        return self.values.size

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def device(self) -> Any:
        return self.values.device

    def view(self, dtype: DType | str) -> "Filtered":
        return Filtered(self.values.view(dtype), self.keep)

    def astype(self, dtype: DType | type) -> "Filtered":
        return Filtered(self.values.astype(dtype), self.keep)

    def __getitem__(self, span: slice) -> "Filtered":
        return Filtered(self.values[span], self.keep[span])


class Receiver(NamedTuple):
    """Takes a result of unknown length. A device gives one result for all calls with equal keys."""

    key: Hashable
    use: Callable[..., object]


def arrays_in(block: Block) -> tuple[Block, ...]:
    """The array itself, or the two of a ``Filtered``."""
    return (block.values, block.keep) if isinstance(block, Filtered) else (block,)


def on_device(block: object) -> bool:
    """Whether this is a CuPy array or a ``Filtered``. Never imports CuPy."""
    return (cupy := sys.modules.get("cupy")) is not None and isinstance(
        block, (getattr(cupy, "ndarray", ()), Filtered)
    )


def namespace(block: Block) -> Any:
    """``cupy`` or ``numpy``."""
    return sys.modules["cupy"] if on_device(block) else np


def to_host(block: Block) -> HostArray:
    return block.get() if on_device(block) else block


def host_values(argument: Any) -> Any:
    """An argument with NumPy's arrays and scalars for any of CuPy's, in lists and tuples too."""
    if on_device(argument):
        return argument.get()[()]
    if type(argument) not in (list, tuple) or "cupy" not in sys.modules:
        return argument
    return type(argument)(map(host_values, argument))


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_narrow(dtype: DType) -> bool:
    """Whether a table with a counter for every possible value is small."""
    return dtype.itemsize <= 2


def suits_device(dtype: DType) -> bool:
    """Whether CuPy has this numeric dtype, as it does all but the long doubles."""
    return dtype.char not in "gG"


def bits_of(block: Block) -> Block:
    """The same memory as unsigned integers."""
    return block.view(f"u{block.dtype.itemsize}")


def broadcast(block: Block, shape: Shape) -> Block:
    """As ``np.broadcast_to``, which takes some microseconds even where there is nothing to do."""
    return block if block.shape == shape else np.broadcast_to(block, shape)


def flattened(block: Block) -> Block:
    """The block in the form that kernels take, in C order, copied only if need be."""
    flat = namespace(block).ascontiguousarray(block, dtype=native(block.dtype)).reshape(-1)
    if flat.dtype == bool:
        return _as_zero_or_one(flat)
    if on_device(flat):
        aligned = flat.data.ptr % flat.dtype.itemsize == 0
        return flat if aligned else flat.view("u1").copy().view(flat.dtype)
    return flat if flat.flags.aligned else flat.copy()


def _as_zero_or_one(flags: Block) -> Block:
    """NumPy takes any byte but zero for True, and other programs store 255. Kernels read the bytes."""
    if on_device(flags) or flags.view("u1").max(initial=0) > 1:
        return flags.view("u1") != 0
    return flags


def unrepeated(block: Block) -> Block:
    """A view with length 1 along each axis that only repeats one value."""
    if all(block.strides):
        return block
    return block[(*(slice(None if stride else 1) for stride in block.strides), ...)]


def accumulator_for(*dtypes: DType) -> DType:
    """The dtype of at least 64 bits in which products of these are added."""
    common = np.result_type(*dtypes)
    if common.kind in "biu":
        return np.dtype(np.uint64 if common == np.uint64 else np.int64)
    return np.result_type(common, np.float64)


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


def better_of(greatest: bool, skipna: bool) -> np.ufunc:
    """Return the ufunc that gives the greater or the lesser of two values."""
    if skipna:
        return np.fmax if greatest else np.fmin
    return np.maximum if greatest else np.minimum


def cut(array: Block, box: Sequence[range]) -> Block:
    """Return a box of the shape that the array broadcasts to."""
    spans = [slice(s.start, s.stop) if n > 1 else slice(None) for s, n in zip(box, array.shape)]
    return array[(*spans, ...)]


def merge_at(merge: np.ufunc, state: HostArray, places: Any, values: ArrayLike) -> None:
    """As ``merge.at(state, places, values)``, with the values cast to the state's dtype.

    NumPy takes thirty times as long unless both have the very same dtype object. Equal dtypes that
    come from zarr or from pickles are different objects, and only a view is sure to change that.
    """
    merge.at(state, places, np.asarray(values, state.dtype).view(state.dtype))
