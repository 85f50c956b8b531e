"""Applying a mask to one block, which Dask hands over or the task reads for itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from dask_zarrops.allocator import reusing_memory
from dask_zarrops.execute.reading import ViewReader
from dask_zarrops.kernels.backends import kernels_for
from dask_zarrops.kernels.blocks import Block, HostArray, flattened, namespace, on_device, to_host
from dask_zarrops.kernels.residency import beside
from dask_zarrops.metrics import metered
from dask_zarrops.plan.expressions import Evaluator, Expr, Input
from dask_zarrops.plan.grids import Partition
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.partition import batch_count, share
from dask_zarrops.write.sizes.tiling import Extent, Runs


@dataclass(frozen=True, eq=False)
class MaskedView:
    """Data and an element mask that are both views. A task can then take several blocks, by number."""

    data: ArrayView
    mask: ArrayView
    blocks: Partition
    split: int
    compiled: bool

    def batches(self, batch_bytes: int) -> list[range]:
        total = prod(self.blocks.counts)
        count = batch_count(prod(self.data.shape) * self.data.dtype.itemsize, total, batch_bytes)
        return [share(total, count, number) for number in range(count)]

    def lengths(self, numbers: Sequence[int]) -> list[Extent]:
        with reusing_memory():
            return [run_lengths(self._read(self.mask, number), self.split) for number in numbers]

    def runs(self, number: int) -> Runs:
        views = self.data, self.mask
        if given := shared_input(*views):
            stored = self._read(ArrayView.filled(given, self.data.shape, given.dtype), number)
            data, mask = (evaluated(view.segments[0].expression, stored) for view in views)
        else:
            data, mask = (self._read(view, number) for view in views)
        return runs_of(data, mask, self.split, self.compiled)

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


def _plain_mask(mask: Any) -> Block:
    """NumPy indexes by a masked array's data, whatever is masked."""
    return mask if on_device(mask) else np.asarray(mask)


def run_lengths(mask: Any, split: int) -> Extent:
    """How many elements a block's mask keeps at each position on the axes before ``split``."""
    mask = _plain_mask(mask)
    with beside(mask):
        rows = mask.reshape(prod(mask.shape[:split]), prod(mask.shape[split:]))
        if on_device(rows):
            return tuple(to_host(rows.sum(axis=1)).tolist())
    return tuple(int(np.count_nonzero(row)) for row in rows)


def _selected(values: Any, mask: Block, compiled: bool) -> Block:
    if values.shape != mask.shape:
        raise IndexError(
            f"a mask of shape {mask.shape} does not fit a block of shape {values.shape}"
        )
    if type(values) is not np.ndarray or values.dtype.kind not in "biuf":
        return _indexed(values, 0, mask)
    return kernels_for(values, compiled).compress(flattened(values), flattened(to_host(mask)))


def runs_of(values: Any, mask: Any, split: int, compiled: bool) -> Runs:
    return Runs(_selected(values, _plain_mask(mask), compiled), run_lengths(mask, split))


def filtered(values: Any, mask: Any, axis: int, compiled: bool) -> Block:
    mask = _plain_mask(mask)
    return _selected(values, mask, compiled) if values.ndim == 1 else _indexed(values, axis, mask)


def _indexed(values: Any, axis: int, mask: Block) -> Block:
    with beside(values):
        mask = namespace(values).asarray(mask) if on_device(values) else to_host(mask)
        return values[(*[slice(None)] * axis, mask)]
