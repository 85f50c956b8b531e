"""Products."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from dask_zarrops.kernels.batches import Batch
from dask_zarrops.kernels.blocks import DType, HostArray, accumulator_for, to_host
from dask_zarrops.kernels.generic.cells import valid_in
from dask_zarrops.reducers.base import VALUES, DenseReducer, Progress, Reducers, Result, Statistic


@dataclass(frozen=True)
class Multiplier(DenseReducer[HostArray]):
    """Multiplies each cell's values. Integers wrap round, as NumPy's do."""

    dtype: DType
    skipna: bool

    takes_weights = False

    @property
    def depends_on_order(self) -> bool:
        return self.dtype.kind in "fc"

    def start(self, cells: int) -> HostArray:
        return np.ones(cells, self.dtype)

    def update(self, state: HostArray, batch: Batch) -> None:
        values = batch.values
        if (valid := valid_in(batch, self.skipna)) is not None:
            values = np.where(valid, values, values.dtype.type(1))
        products = batch.expanded(values).prod(batch.reduced, self.dtype, keepdims=True)
        cells = batch.targets.view_of(state)
        cells *= to_host(products)

    def combine(self, states: Sequence[HostArray]) -> HostArray:
        return reduce(np.multiply, states)

    def nbytes(self, cells: int) -> int:
        return self.dtype.itemsize * cells


@dataclass(frozen=True)
class Product(Statistic):
    dtype: DType
    skipna: bool

    label = "prod"

    def first(self) -> Reducers:
        return (Multiplier(accumulator_for(self.dtype), self.skipna),)

    def result(self, progress: Progress) -> Result:
        return Result({VALUES: progress.of(Multiplier).astype(self.dtype, copy=False)})
