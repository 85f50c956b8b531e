"""A statistic of each small window of a block. No window spans blocks, so there is no state."""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Literal, TypeAlias

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray, Shape
from dask_zarrops.kernels.generic.windows import reduced_windows

Kind: TypeAlias = Literal["mean", "sum", "min", "max"]

_EXTREMES = {
    ("min", False): np.minimum,
    ("min", True): np.fmin,
    ("max", False): np.maximum,
    ("max", True): np.fmax,
}


@dataclass(frozen=True)
class WindowStatistic:
    kind: Kind
    skipna: bool
    dtype: DType | None = None
    """Of the result; by default NumPy's."""

    def accepts(self, values: DType) -> bool:
        if not _is_plain(values) or not _is_plain(dtype := self.dtype_for(values)):
            return False
        adds_integers = self.kind == "sum" and dtype.kind in "iu" and values.kind != "f"
        return self._is_extreme or dtype.kind == "f" or adds_integers

    def dtype_for(self, values: DType) -> DType:
        return self.dtype or _numpys_dtype(self.kind, values)

    def coarsened(self, block: HostArray, factors: Shape) -> HostArray:
        """Without whatever is left over at the end of each axis."""
        pairs = [(length // factor, factor) for length, factor in zip(block.shape, factors)]
        kept = block[tuple(slice(count * factor) for count, factor in pairs)]
        windows = kept.reshape([length for pair in pairs for length in pair])
        return self.along(windows, tuple(range(1, windows.ndim, 2)))

    def along(self, block: HostArray, axes: tuple[int, ...]) -> HostArray:
        """A new array, without the axes that run through each window."""
        dtype = self.dtype_for(block.dtype)
        with np.errstate(all="ignore"):
            if self._is_extreme:
                found = reduced_windows(block, axes, _EXTREMES[self.kind, self.skipna], dtype)
            else:
                found = self._sum_or_mean(block, axes, dtype)
            return found.astype(dtype, copy=found.base is not None)

    @property
    def _is_extreme(self) -> bool:
        return self.kind in ("min", "max")

    def _sum_or_mean(self, block: HostArray, axes: tuple[int, ...], dtype: DType) -> HostArray:
        size = prod(block.shape[axis] for axis in axes)
        count: HostArray | int = size
        if self.skipna and block.dtype.kind == "f" and (missing := np.isnan(block)).any():
            count = reduced_windows(~missing, axes, np.add, np.min_scalar_type(size))
            block = np.where(missing, 0, block)
        total = reduced_windows(block, axes, np.add, _accumulator(block.dtype, size, dtype))
        return total if self.kind == "sum" else np.divide(total, count, dtype=np.float64)


@cache
def _numpys_dtype(kind: Kind, values: DType) -> DType:
    return getattr(np, kind)(np.zeros(1, values)).dtype


def _is_plain(dtype: DType) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or dtype in (np.float32, np.float64))


def _accumulator(values: DType, count: int, result: DType) -> DType:
    """For integers the narrowest that cannot overflow, so that a mean is NumPy's to the last bit."""
    if values.kind != "f":
        farthest = 1 if values.kind == "b" else np.iinfo(values).min or np.iinfo(values).max
        if (exact := np.min_scalar_type(farthest * count)).kind in "iu":
            return exact
    return np.dtype(np.float64) if result.kind == "f" else result
