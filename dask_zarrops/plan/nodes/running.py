"""Running sums and products, and filling gaps with the last value."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import DType, HostArray
from dask_zarrops.kernels.rolling import RunningTotals
from dask_zarrops.plan.nodes.carried import Carried, Stepper
from dask_zarrops.plan.sources import digest


@dataclass(frozen=True, eq=False)
class Running(Carried):
    """``cumsum`` or ``cumprod``, rounded as stock's are, so that a test of the total agrees too.

    Stock starts afresh in each of its blocks, and then adds the total of those before.
    """

    is_product: bool
    skipna: bool
    total_dtype: DType
    restarts: tuple[int, ...]
    """Where stock's blocks begin."""
    is_sequential: bool = True
    """Whether stock adds up its blocks' totals in order too, and not as a tree."""

    @property
    def name(self) -> str:
        return "cumprod" if self.is_product else "cumsum"

    @cached_property
    def token(self) -> str:
        options = self.is_product, self.skipna, self.dtype, self.restarts, self.is_sequential
        return digest(self.view.token, self.axis, options, self.partition)

    @property
    def dtype(self) -> DType:
        return self.total_dtype

    @property
    def lead(self) -> int:
        return self.shape[self.axis] - 1

    @property
    def line_bytes(self) -> int:
        return 2 * self.dtype.itemsize

    @property
    def rounds_otherwise(self) -> bool:
        return self.dtype.kind == "f" and not self.is_sequential

    @cached_property
    def _restarts(self) -> HostArray:
        return np.array(self.restarts, np.int64)

    def stepper(self, lines: int, backend: Backend) -> Stepper:
        # Adding to -0.0 keeps the sign of a zero, as stock does in its first block.
        earlier, recent = np.full((2, lines), 1 if self.is_product else -0.0, self.dtype)
        totals = RunningTotals(earlier, recent, self._restarts, self.is_product, self.skipna)
        return partial(backend.host_kernels.run_totals, totals)


@dataclass(frozen=True, eq=False)
class Filling(Carried):
    """``ffill``: each NaN becomes the last value, unless that is over ``limit`` positions back."""

    limit: int

    name = "ffill"

    @cached_property
    def token(self) -> str:
        return digest(self.view.token, self.axis, self.limit, self.partition)

    @property
    def dtype(self) -> DType:
        return self.view.dtype

    @property
    def lead(self) -> int:
        return self.limit

    @property
    def line_bytes(self) -> int:
        return self.dtype.itemsize + 8

    def stepper(self, lines: int, backend: Backend) -> Stepper:
        fill_forward = backend.host_kernels.fill_forward
        latest, ages = np.full(lines, np.nan, self.dtype), np.zeros(lines, np.int64)
        return lambda _, rows: fill_forward(rows, latest, ages, self.limit)
