"""xarray's ``rolling`` as one node.

Without bottleneck it fills each NaN, rolls, rolls a count of the values too, masks the windows that have
too few, and for a mean divides. These rules put those steps together again as they are traced.
"""

import operator
from dataclasses import replace

import numpy as np
from dask.array import chunk, reductions

from dask_zarrops.frontends.graph.match.simplify import (
    arguments_of,
    before_filling,
    before_testing,
    dtype_of,
    is_nan,
)
from dask_zarrops.kernels.rolling import RollingStatistic
from dask_zarrops.plan.expressions import Call, Constant, Expr, Input
from dask_zarrops.plan.nodes.rolling import Rolling
from dask_zarrops.plan.views import ArrayView, Segment


def without_filling(
    view: ArrayView, statistic: RollingStatistic
) -> tuple[ArrayView, RollingStatistic]:
    """Return a statistic that skips NaN, in place of one of values in which NaN was filled and padded."""
    is_of_floats = view.dtype == statistic.dtype and view.dtype.kind == "f"
    if statistic.skipna or statistic.kind not in ("sum", "min", "max") or not is_of_floats:
        return view, statistic
    fill, segments = statistic.identity, []
    for segment in view.segments:
        expression = segment.expression
        values = before_filling(expression, fill)
        if isinstance(expression, Constant) and expression.value == fill:
            values = Constant(np.full(1, np.nan, view.dtype))
        if values is None or dtype_of(values) != view.dtype:
            return view, statistic
        segments.append(Segment(segment.box, values))
    return replace(view, segments=tuple(segments)), statistic._replace(skipna=True)


def with_counts_folded(view: ArrayView) -> ArrayView:
    """Return the same values, with the last step done by a rolling node if one can."""
    if not any(view.leads):
        return view
    return view.mapped(lambda step: _masked(step) or _divided(step) or step, view.dtype)


def _masked(expression: Expr) -> Expr | None:
    """Fold ``where(count >= n, rolled, nan)``, where ``rolled`` may be the root of a variance."""
    if not (masking := _masking_in(expression)):
        return None
    counts, least, values = masking
    root = arguments_of(values, reductions._sqrt, np.sqrt)
    rolled = _rolled_beside(counts, root[0] if root else values)
    if rolled is None or rolled.dtype != dtype_of(expression):
        return None
    node = _node_of(rolled)
    statistic = node.statistic._replace(min_count=max(least, node.statistic.min_count))
    folded = replace(rolled, source=replace(node, statistic=statistic))
    return Call(values.operation, (folded,)) if root and isinstance(values, Call) else folded


def _divided(expression: Expr) -> Expr | None:
    """Fold ``sum / where(count >= n, count, nan)``, where the sum is masked in the same way."""
    if not (arguments := arguments_of(expression, operator.truediv)):
        return None
    if not (masking := _masking_in(_before_casts(arguments[1]))):
        return None
    counts, least, divisor = masking
    sums = _rolled_beside(counts, arguments[0])
    if sums is None or _before_casts(divisor).token != counts.token:
        return None
    node = _node_of(sums)
    if (node.statistic.kind, node.statistic.min_count) != ("sum", least):
        return None
    means = replace(node, statistic=node.statistic._replace(kind="mean"))
    return replace(sums, source=means) if sums.dtype == dtype_of(expression) else None


def _masking_in(expression: Expr) -> tuple[Expr, int, Expr] | None:
    """Return ``count``, ``n`` and ``x`` of ``where(count >= n, x, nan)``."""
    arguments = arguments_of(expression, np.where)
    if not (
        arguments and is_nan(arguments[2]) and (test := arguments_of(arguments[0], operator.ge))
    ):
        return None
    least = test[1].value if isinstance(test[1], Constant) else None
    return (test[0], int(least), arguments[1]) if isinstance(least, int | np.integer) else None


def _before_casts(expression: Expr) -> Expr:
    """Look through casts to the floats that hold any count exactly."""
    while (cast := arguments_of(expression, chunk.astype)) and dtype_of(expression).char in "fd":
        (expression,) = cast
    return expression


def _rolled_beside(counts: Expr, rolled: Expr) -> Input | None:
    """Return ``rolled`` if it skips NaN, and ``counts`` has the number of values in its windows."""
    if not (isinstance(counts, Input) and isinstance(rolled, Input)):
        return None
    counter, node = counts.source, rolled.source
    if not (isinstance(counter, Rolling) and isinstance(node, Rolling) and node.statistic.skipna):
        return None
    counting = RollingStatistic("sum", node.statistic.length, np.dtype(np.int64))
    is_in_step = (counts.positions, counts.axes) == (rolled.positions, rolled.axes)
    if not is_in_step or (counter.axis, counter.statistic) != (node.axis, counting):
        return None
    flags, values = counter.view.segments, node.view.segments
    return rolled if len(flags) == len(values) and all(map(_marks_values, flags, values)) else None


def _marks_values(flags: Segment, values: Segment) -> bool:
    if flags.box != values.box:
        return False
    if isinstance(flags.expression, Constant):
        return not flags.expression.value and is_nan(values.expression)
    tested = before_testing(flags.expression)
    return tested is not None and tested.token == values.expression.token


def _node_of(rolled: Input) -> Rolling:
    assert isinstance(rolled.source, Rolling)
    return rolled.source
