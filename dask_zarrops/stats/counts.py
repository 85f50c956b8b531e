"""``value_counts``."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from dask.array.core import Array

from dask_zarrops.config import current_settings
from dask_zarrops.reducers.distinct import Distinct, Table
from dask_zarrops.rewrite.results import lazy_array
from dask_zarrops.scan.passes import Answers
from dask_zarrops.stats.sources import Options, open_source, scanned


@dataclass(frozen=True)
class _ValueCounts:
    reducer: Distinct
    passes: int = 1

    def reducers(self, answers: Answers) -> Distinct:
        return self.reducer

    def result(self, answers: Answers) -> Table:
        return answers[0][0].state

    def state_bytes(self, count: int) -> int:
        return self.reducer.state_bytes(count)


def value_counts(
    x: Any, *, region: Any = None, ignore: Any = None, storage_options: Options = None
) -> tuple[Array, Array]:
    """Every distinct value and how often it occurs, in one scan.

    Parameters
    ----------
    x, region, ignore, storage_options
        As in :func:`histogram`.

    Returns
    -------
    values, counts : dask.array.Array
        Sorted by value, of unknown length. All NaNs count as one value, which comes last.

    Raises
    ------
    LimitError
        When computed, if there are more than ``zarrops.max-distinct`` values.

    Examples
    --------
    >>> import dask
    >>> dask.compute(*value_counts([[7, -1], [7, 7]]))
    (array([-1,  7]), array([1, 3]))
    """
    settings = current_settings()
    source = open_source(x, settings, storage_options).cropped(region)
    statistic = _ValueCounts(Distinct(source.dtype, settings.max_distinct))
    graph, key = scanned("unique", statistic, source, (), ignore)
    return (
        lazy_array(graph, key, "values", itemgetter(0), (np.nan,), source.dtype),
        lazy_array(graph, key, "counts", itemgetter(1), (np.nan,), np.dtype(np.int64)),
    )
