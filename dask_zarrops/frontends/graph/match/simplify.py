"""Steps before a reduction that its kernel can do by itself, in the same loop."""

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from dask.array import chunk

from dask_zarrops.kernels.blocks import DType, native
from dask_zarrops.plan.aggregations import Terms
from dask_zarrops.plan.expressions import Call, Constant, Evaluator, Expr
from dask_zarrops.plan.views import ArrayView, Segment

_NOT = (operator.invert, np.invert, np.logical_not)


def without_zeroed_nans(view: ArrayView) -> ArrayView | None:
    """Return ``x``, if the view is ``x`` with zero for NaN, as in xarray's sums and ``fillna(0)``."""
    values = inside(view, lambda expression: before_filling(expression, 0))
    return values if values and values.dtype == view.dtype and view.dtype.kind == "f" else None


def before_filling(expression: Expr, fill: object) -> Expr | None:
    """Return ``x``, if the expression is ``x`` with ``fill`` for NaN."""
    if not (arguments := arguments_of(expression, np.where)):
        return None
    test, filler, values = arguments
    if negated := arguments_of(test, *_NOT):
        test, filler, values = negated[0], values, filler
    tested = arguments_of(test, np.isnan)
    is_fill = isinstance(filler, Constant) and filler.value == fill
    return values if tested and is_fill and tested[0].token == values.token else None


def tested_for_nan(view: ArrayView) -> ArrayView | None:
    """Return ``x``, if the view is ``~isnan(x)``, whose sum is how xarray counts."""
    values = inside(view, before_testing)
    return values if values and values.dtype.kind == "f" else None


def before_testing(expression: Expr) -> Expr | None:
    """Return ``x``, if the expression is ``~isnan(x)``."""
    negated = arguments_of(expression, *_NOT)
    return argument_of(negated[0], np.isnan) if negated else None


def is_nan(expression: Expr) -> bool:
    return isinstance(expression, Constant) and bool(expression.value != expression.value)


def with_where(terms: Terms[ArrayView]) -> Terms[ArrayView]:
    """Turn ``where(condition, x, nan)`` into ``x`` under a condition, for a reduction that skips NaN."""

    def argument(number: int) -> Callable[[Expr], Expr | None]:
        def inner(expression: Expr) -> Expr | None:
            arguments = arguments_of(expression, np.where)
            return arguments[number] if arguments and is_nan(arguments[2]) else None

        return inner

    (view,) = terms.columns
    condition, values = inside(view, argument(0)), inside(view, argument(1))
    if condition and values and (condition.dtype, values.dtype) == (np.dtype(bool), view.dtype):
        return replace(terms, columns=(values,), where=condition)
    return terms


def without_widening(view: ArrayView) -> ArrayView:
    """Return integers as they were before a cast that changes none, as in ``count_nonzero``."""
    values = inside(view, lambda expression: argument_of(expression, chunk.astype))
    is_safe = values and view.dtype.kind in "iu" and np.can_cast(values.dtype, view.dtype)
    return values if values and is_safe else view


def arguments_of(expression: Expr, *functions: object) -> tuple[Expr, ...]:
    """Return an expression's arguments if it calls one of these functions, and otherwise none."""
    if isinstance(expression, Call) and expression.operation.function in functions:
        return expression.arguments
    return ()


def argument_of(expression: Expr, function: object) -> Expr | None:
    """Return an expression's first argument, if it calls this function."""
    return next(iter(arguments_of(expression, function)), None)


def inside(view: ArrayView, inner: Callable[[Expr], Expr | None]) -> ArrayView | None:
    """Return the view of what ``inner`` picks from each segment, if all have a part of one dtype."""
    segments = []
    for segment in view.segments:
        if (expression := inner(segment.expression)) is None or isinstance(expression, Constant):
            return None
        segments.append(Segment(segment.box, expression))
    dtypes = {dtype_of(segment.expression) for segment in segments}
    return ArrayView(tuple(segments), view.shape, dtypes.pop()) if len(dtypes) == 1 else None


def dtype_of(expression: Expr) -> DType:
    with np.errstate(all="ignore"):
        return Evaluator(lambda read: np.empty(0, native(read.dtype)), 1).array(expression).dtype
