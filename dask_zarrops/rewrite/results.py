"""The collections that the public functions return."""

from collections.abc import Callable
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask._task_spec import Task, TaskRef
from dask.array.optimization import optimize as stock_optimize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_zarrops.kernels.blocks import DType
from dask_zarrops.rewrite.hook import optimize_keeping_annotations


class _StockKeepingAnnotations:
    """Equal to the stock optimiser, because ``dask.compute`` groups collections by optimiser and
    returns the results out of order when two groups are interleaved."""

    def __call__(self, dsk: Any, keys: Any, **kwargs: Any) -> Any:
        return optimize_keeping_annotations(dsk, keys, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is stock_optimize or isinstance(other, _StockKeepingAnnotations)

    def __hash__(self) -> int:
        return hash(stock_optimize)


def _array_optimizer(_: object) -> Callable[..., Any]:
    configured = da.Array.__dask_optimize__
    return _StockKeepingAnnotations() if configured is stock_optimize else configured


class ArrayDelayed(Delayed):
    """A Delayed that is optimised together with dask arrays, so that it can share their reads."""

    __slots__ = ()
    __dask_optimize__ = property(_array_optimizer)


class AnnotatedArray(da.Array):
    """A result made under ``dask.annotate``."""

    __slots__ = ()
    __dask_optimize__ = property(_array_optimizer)


def lazy_array(
    graph: HighLevelGraph,
    key: str,
    label: str,
    pick: Callable[[Any], Any],
    shape: tuple[float, ...],
    dtype: DType,
) -> da.Array:
    """An array of one block, which ``pick`` takes from the value of ``key``."""
    name = f"zarr-{label}-{key.rpartition('-')[2]}"
    block = (name, *(0,) * len(shape))
    layer = MaterializedLayer({block: Task(block, pick, TaskRef(key))})
    graph = HighLevelGraph({**graph.layers, name: layer}, {**graph.dependencies, name: {key}})
    kind = AnnotatedArray if dask.get_annotations() else da.Array
    return kind(graph, name, tuple((n,) for n in shape), meta=np.empty((0,) * len(shape), dtype))
