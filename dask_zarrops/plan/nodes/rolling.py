"""A statistic of the window that ends at each position along an axis."""

from dataclasses import dataclass
from functools import cached_property

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import DType
from dask_zarrops.kernels.rolling import RollingStatistic
from dask_zarrops.plan.nodes.carried import Carried, Stepper
from dask_zarrops.plan.sources import digest


@dataclass(frozen=True, eq=False)
class Rolling(Carried):
    """A rolling statistic. Its first windows are shorter, since nothing comes before position 0."""

    statistic: RollingStatistic

    @property
    def name(self) -> str:
        return f"rolling {self.statistic.kind}"

    @cached_property
    def token(self) -> str:
        return digest(self.view.token, self.axis, self.statistic, self.partition)

    @property
    def dtype(self) -> DType:
        return self.statistic.dtype

    @property
    def rounds_otherwise(self) -> bool:
        return self.dtype.kind == "f" and self.statistic.kind not in ("min", "max")

    @property
    def lead(self) -> int:
        return self.statistic.length - 1

    @property
    def line_bytes(self) -> int:
        return self.statistic.line_bytes

    def stepper(self, lines: int, backend: Backend) -> Stepper:
        return backend.host_kernels.Roller(self.statistic, lines)
