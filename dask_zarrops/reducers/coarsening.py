"""A statistic of each small window of a block. No window spans blocks, so there is no state."""

from dataclasses import dataclass
from math import prod
from typing import Literal, TypeAlias

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray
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

    def accepts(self, block: object) -> bool:
        if type(block) is not np.ndarray or not block.size or not _is_plain(block.dtype):
            return False
        dtype = self._dtype_for(block.dtype)
        adds_integers = self.kind == "sum" and dtype.kind in "iu" and block.dtype.kind != "f"
        return _is_plain(dtype) and (self._is_extreme or dtype.kind == "f" or adds_integers)

    def __call__(self, block: HostArray, axes: tuple[int, ...]) -> HostArray:
        """A new array, without the axes that run through each window."""
        dtype = self._dtype_for(block.dtype)
        with np.errstate(all="ignore"):
            if self._is_extreme:
                found = reduced_windows(block, axes, _EXTREMES[self.kind, self.skipna], dtype)
            else:
                found = self._sum_or_mean(block, axes, dtype)
            return found.astype(dtype, copy=found.base is not None)

    @property
    def _is_extreme(self) -> bool:
        return self.kind in ("min", "max")

    def _dtype_for(self, values: DType) -> DType:
        return self.dtype or getattr(np, self.kind)(np.zeros(1, values)).dtype

    def _sum_or_mean(self, block: HostArray, axes: tuple[int, ...], dtype: DType) -> HostArray:
        size = prod(block.shape[axis] for axis in axes)
        count: HostArray | int = size
        if self.skipna and block.dtype.kind == "f" and (missing := np.isnan(block)).any():
            count = reduced_windows(~missing, axes, np.add, np.min_scalar_type(size))
            block = np.where(missing, 0, block)
        total = reduced_windows(block, axes, np.add, _accumulator(block.dtype, size, dtype))
        return total if self.kind == "sum" else np.divide(total, count, dtype=np.float64)


def _is_plain(dtype: DType) -> bool:
    return dtype.isnative and (dtype.kind in "biu" or dtype in (np.float32, np.float64))


def _accumulator(values: DType, count: int, result: DType) -> DType:
    """For integers the narrowest that cannot overflow, so that a mean is NumPy's to the last bit."""
    if values.kind != "f":
        farthest = 1 if values.kind == "b" else np.iinfo(values).min or np.iinfo(values).max
        if (exact := np.min_scalar_type(farthest * count)).kind in "iu":
            return exact
    return np.dtype(np.float64) if result.kind == "f" else result
