"""Costly steps on one 8- or 16-bit input, as unpacking is, done once for each value that it can have.

The table is made by the steps themselves, so looking a value up gives the same bits as they would.
"""

from dataclasses import dataclass, field

import numpy as np

from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import DType, HostArray, is_narrow, native
from dask_zarrops.plan.expressions import Call, Evaluator, Expr, Operation, inputs_of
from dask_zarrops.plan.sources import DaskBlocks

_MAX_REMEMBERED = 32


@dataclass(frozen=True, eq=False)
class _Table:
    token: str
    dtype: DType
    results: HostArray

    def __dask_tokenize__(self) -> object:
        return self.token

    def __call__(self, values: HostArray) -> HostArray:
        values = np.asarray(values, self.dtype)
        return Backend.COMPILED.host_kernels.look_up(self.results, values)


@dataclass(frozen=True, eq=False)
class Lookups:
    """The tables of one task. NumPy's own lookup is slower than the steps, so it needs the loops."""

    backend: Backend = Backend.GENERIC
    _known: dict[str, Expr] = field(default_factory=dict)

    def rewritten(self, expression: Expr) -> Expr:
        """Return an expression with a lookup in place of each largest part that is worth one."""
        if len(self._known) > _MAX_REMEMBERED:
            self._known.clear()
        return self._rewritten(expression) if self.backend.is_compiled else expression

    def _rewritten(self, expression: Expr) -> Expr:
        if not (isinstance(expression, Call) and expression.is_costly):
            return expression
        if expression.token not in self._known:
            self._known[expression.token] = _looked_up(expression) or Call(
                expression.operation, tuple(map(self._rewritten, expression.arguments))
            )
        return self._known[expression.token]


def _looked_up(call: Call) -> Call | None:
    operand, *others = inputs_of([call])
    dtype = native(operand.dtype)
    if others or dtype.kind not in "iu" or not is_narrow(dtype):
        return None
    if isinstance(operand.source, DaskBlocks):  # They may be on a device.
        return None
    every_value = np.arange(1 << 8 * dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)
    try:
        results = Evaluator(lambda _: every_value, 1).array(call)
    except (ArithmeticError, ValueError):  # For a value that may never occur.
        return None
    if results.shape != every_value.shape or results.dtype.char not in "?bBhHiIlLqQefd":
        return None
    return Call(Operation(_Table(call.token, dtype, results), "look up"), (operand,))
