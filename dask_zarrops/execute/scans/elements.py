"""Evaluating expressions and boolean indexes on a part of a scan's inputs."""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import Block, HostArray, Shape, broadcast, flattened
from dask_zarrops.plan.expressions import Evaluator, Expr, Input


class Elements:
    """Some elements of the inputs, and what has been computed from them.

    If they come from a table, ``repeats`` has how often each occurred.
    """

    def __init__(
        self,
        read: Callable[[Input], Block],
        shape: Shape,
        repeats: HostArray | None,
        backend: Backend,
        uses: Mapping[str, int],
    ) -> None:
        self.shape, self.repeats, self._backend = shape, repeats, backend
        self.array, self._uses = Evaluator(read, len(shape), uses).array, uses
        self._selected: dict[str, Elements] = {}

    @property
    def count(self) -> int:
        return prod(self.shape) if self.repeats is None else int(self.repeats.sum())

    def selected(self, condition: Expr) -> "Elements":
        """Return the elements that pass a condition, as one row."""
        if condition.token not in self._selected:
            keep = self.array(condition)
            if keep.size == 1:
                count = prod(self.shape) if keep else 0
            else:
                count = int(np.count_nonzero(keep := self._flat(keep)))

            def compressed(block: Block) -> Block:
                if block.size == 1:
                    return block.reshape(1, 1)
                flat = self._flat(block)
                if keep.size == 1:
                    return flat[None, :count]
                return self._backend.kernels_for(flat).compress(flat, keep)[None]

            array, repeats = self.array, None if self.repeats is None else compressed(self.repeats)
            self._selected[condition.token] = Elements(
                lambda operand: compressed(array(operand)),
                (1, count),
                repeats,
                self._backend,
                self._uses,
            )
        return self._selected[condition.token]

    def forget(self) -> None:
        """Break the cycle through ``selected``, so that the arrays are freed at once."""
        while self._selected:
            self._selected.popitem()[1].forget()

    def _flat(self, block: Block) -> Block:
        return flattened(broadcast(block, self.shape))
