"""Making the node for rolling windows."""

from math import prod

import numpy as np

from dask_zarrops.config import Settings
from dask_zarrops.errors import LimitError
from dask_zarrops.kernels.backends import Backend
from dask_zarrops.kernels.blocks import HostArray
from dask_zarrops.kernels.rolling import RollingStatistic
from dask_zarrops.plan.expressions import Evaluator
from dask_zarrops.plan.nodes.rolling import Rolling
from dask_zarrops.plan.sources import Codes
from dask_zarrops.plan.views import ArrayView
from dask_zarrops.planner.staging import partition_along


def rolled(
    view: ArrayView, axis: int, statistic: RollingStatistic, settings: Settings
) -> ArrayView:
    """Return the statistic of the window that ends at each position."""
    if statistic.line_bytes > settings.task_bytes:
        raise LimitError("one of its rolling windows is over zarrops.task-memory")
    if view.inputs:
        return ArrayView.of(Rolling(view, axis, partition_along(view, axis, settings), statistic))
    # Constants are rolled now. They are how xarray counts the values of an array that has no NaN.
    line = ArrayView.of(Codes(_rolled_line(view, axis, statistic, settings)))
    return line.spread([0 if a == axis else None for a in range(len(view.shape))], view.shape)


def _rolled_line(
    view: ArrayView, axis: int, statistic: RollingStatistic, settings: Settings
) -> HostArray:
    length = view.shape[axis]
    is_alike = all(
        prod(map(len, s.box)) * length == prod(view.shape) * len(s.box[axis]) for s in view.segments
    )
    if not is_alike or 8 * length > settings.batch_bytes // 4:
        raise LimitError("it counts rolling windows along too long an axis")
    values = np.empty((length, 1), statistic.dtype)
    for segment in view.segments:
        span = segment.box[axis]
        values[span.start : span.stop] = Evaluator(np.asarray, 1).array(segment.expression)
    return Backend.GENERIC.host_kernels.Roller(statistic, 1)(0, values)[:, 0]
