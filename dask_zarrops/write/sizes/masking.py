"""Applying a mask to one block, which Dask hands over or the task reads for itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.execute.reading import ViewReader
from dask_zarrops.kernels.blocks import Block, HostArray
from dask_zarrops.kernels.moving import masked, run_lengths
from dask_zarrops.kernels.workloads import Workload
from dask_zarrops.metrics import metered
from dask_zarrops.plan.expressions import Evaluator, Expr, Input
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.partition import batch_count, share
from dask_zarrops.write.sizes.tiling import PieceExtent, Runs


@dataclass(frozen=True, eq=False)
class MaskedView:
    """Data and an element mask that are both views. A task can then take several blocks, by number."""

    data: ArrayView
    mask: ArrayView
    blocks: Partition
    split: int
    workload: Workload

    def batches(self, batch_bytes: int) -> list[range]:
        total = prod(self.blocks.counts)
        count = batch_count(prod(self.data.shape) * self.data.dtype.itemsize, total, batch_bytes)
        return [share(total, count, number) for number in range(count)]

    def lengths(self, numbers: Sequence[int]) -> list[PieceExtent]:
        with reusing_memory():
            return [run_lengths(self._read(self.mask, number), self.split) for number in numbers]

    def runs(self, number: int) -> Runs:
        views = self.data, self.mask
        if common_input := shared_input(*views):
            stored = self._read(
                ArrayView.filled(common_input, self.data.shape, common_input.dtype), number
            )
            data, mask = (evaluated(view.segments[0].expression, stored) for view in views)
        else:
            data, mask = (self._read(view, number) for view in views)
        return runs_of(data, mask, self.split, self.workload)

    def _read(self, view: ArrayView, number: int) -> HostArray:
        index = tuple(map(int, np.unravel_index(number, self.blocks.counts)))
        with metered() as meter:
            return ViewReader(view).read(self.blocks.box(index), meter)


def shared_input(data: ArrayView, mask: ArrayView) -> Input | None:
    """The one input of both, as in ``x[x > 5]``, so that one read serves them."""
    inputs = [*data.inputs, *mask.inputs]
    is_shared = len(data.segments) == len(mask.segments) == 1 and len(inputs) == 2
    return inputs[0] if is_shared and inputs[0].token == inputs[1].token else None


def evaluated(expression: Expr, values: Block) -> Block:
    return Evaluator(lambda _: values, values.ndim).array(expression)


def runs_of(values: Any, mask: Any, split: int, workload: Workload) -> Runs:
    return Runs(masked(values, mask, None, workload), run_lengths(mask, split))
