"""What is taken of each rolling window, and the state of running totals."""

from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from dask_zarrops.kernels.blocks import DType, HostArray

RollingKind: TypeAlias = Literal["sum", "mean", "var", "min", "max"]


class RollingStatistic(NamedTuple):
    kind: RollingKind
    length: int
    dtype: DType
    """Of the result. The values are cast to it first."""
    skipna: bool = False
    min_count: int = 0
    """A window with fewer values is NaN, so it is 0 unless the dtype is a float."""
    ddof: float = 0

    @property
    def identity(self) -> np.generic:
        """The value that changes no sum, or no extreme."""
        if self.kind not in ("min", "max"):
            return self.dtype.type(0)
        if self.dtype.kind == "f":
            return self.dtype.type(np.inf if self.kind == "min" else -np.inf)
        limits = np.iinfo(self.dtype)
        return self.dtype.type(limits.max if self.kind == "min" else limits.min)

    @property
    def total_dtype(self) -> DType:
        """The dtype that its values are merged in."""
        adds_floats = self.dtype.kind == "f" and self.kind not in ("min", "max")
        return np.dtype(np.float64) if adds_floats else self.dtype

    @property
    def needs_counts(self) -> bool:
        return self.kind in ("mean", "var") or self.min_count > 0

    @property
    def takes_only_whole_windows(self) -> bool:
        return self.min_count == self.length

    @property
    def line_bytes(self) -> int:
        """The size of the state for one line of values."""
        each = 24 if self.kind == "var" else self.dtype.itemsize + self.needs_counts
        return (self.length + 3) * each


class RunningTotals(NamedTuple):
    """Sums or products so far, for each line. They start afresh in each of stock's blocks."""

    earlier: HostArray
    """Of the blocks before this one."""
    recent: HostArray
    restarts: HostArray
    """The positions at which blocks begin."""
    is_product: bool
    skipna: bool
